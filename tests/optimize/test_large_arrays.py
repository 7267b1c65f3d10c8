"""The forms that only large arrays take, against the same sums written by hand."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import log_softmax, logsumexp
from jax.scipy.stats import norm

import sumout

THETA = np.random.default_rng(0).normal(size=12)


def assert_same(ours, theirs, *points):
    ours, theirs = (jax.jit(jax.value_and_grad(f)) for f in (ours, theirs))
    for point in points:
        for got, want in zip(ours(point), theirs(point), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-8, atol=1e-6)


def chain(count, length, executor=None):
    y = np.random.default_rng(1).normal(size=(count, length))

    def logp(z, t):
        return t[3:].reshape(3, 3)[z[:, :-1], z[:, 1:]].sum() + norm.logpdf(y, t[z]).sum()

    def by_hand(t):
        def advance(message, fit):
            return logsumexp(message[:, :, None] + t[3:].reshape(3, 3), 1) + fit, None

        fits = norm.logpdf(y.T[..., None], t[:3])
        return logsumexp(jax.lax.scan(advance, fits[0], fits[1:])[0], 1).sum()

    return sumout.marginalize(logp, sumout.Discrete(3, y.shape), executor=executor), by_hand


def test_mixture_with_weights_that_vary(optimized):
    x, y = np.random.default_rng(1).normal(size=(2, 10_000))

    def terms(t):
        return log_softmax(x[:, None] * t[:3] + t[3:6]) + norm.logpdf(y[:, None], t[6:9], jnp.exp(t[9]))

    marginal = sumout.marginalize(
        lambda z, t: terms(t)[np.arange(len(y)), z].sum(), sumout.Discrete(3, len(y))
    )
    assert_same(marginal, lambda t: logsumexp(terms(t), 1).sum(), THETA)
    got, want = (jax.jit(jax.hessian(f))(THETA) for f in (marginal, lambda t: logsumexp(terms(t), 1).sum()))
    np.testing.assert_allclose(got, want, rtol=1e-8, atol=1e-6)


def test_the_fallback_computes_large_tables_again(optimized):
    assert_same(*chain(2000, 100, "xla"), THETA, THETA * np.array([1] * 3 + [2000] * 9))


@pytest.mark.parametrize("count, batch", [(1, None), (1, 2), (5, None)])
def test_no_loop_copies_a_whole_chain(count, batch, optimized):
    """A copy at each step would make the cost quadratic."""
    function, theta = jax.value_and_grad(chain(count, 7001, "xla")[0]), THETA
    if batch:
        function, theta = jax.vmap(function), np.stack([THETA] * batch)
    text = jax.jit(function).lower(theta).compile().as_text()
    computations = {own.split()[0]: own for own in text.split("\n\n") if own.strip()}
    bodies = [computations[name] for name in re.findall(r"body=(%[\w.-]+)", text)]
    innermost = [body for body in bodies if not re.search(r" (while|call)\(", body)]
    assert len(innermost) >= 4
    assert not re.findall(r"\[[\d,]*700[01][\d,]*\]\S* copy\(|%\S*copy\S* = \S*700[01]", "".join(innermost))


@pytest.mark.parametrize("by_chain", [False, True])
def test_transitions_that_vary_in_time_are_not_laid_out_for_each_chain(by_chain, optimized):
    """The fallback's arrays count, since XLA sets them aside whether or not it runs."""
    rng = np.random.default_rng(0)
    y, moves, leanings = (rng.normal(size=shape) for shape in [(40, 30), (29, 20, 20), (40, 20)])

    def logp(z, moves):
        leaning = jnp.asarray(leanings)[np.arange(40)[:, None], z[:, :-1]].sum() if by_chain else 0
        return moves[np.arange(29), z[:, :-1], z[:, 1:]].sum() + leaning - ((y - z / 10) ** 2).sum()

    def by_hand(moves, total=logsumexp):
        def advance(message, row):
            return total((message + by_chain * leanings)[:, :, None] + row[0], 1) + row[1], None

        fits = -((y.T[..., None] - np.arange(20) / 10) ** 2)
        return total(jax.lax.scan(advance, fits[0], (moves, fits[1:]))[0], 1).sum()

    marginal = sumout.marginalize(logp, sumout.Discrete(20, y.shape), executor="xla")
    assert_same(marginal, by_hand, moves, 1000 * moves)
    np.testing.assert_allclose(logp(marginal.mode(moves), moves), by_hand(moves, jnp.max))
    used = jax.jit(jax.grad(marginal)).lower(moves).compile().memory_analysis().temp_size_in_bytes
    assert used < 2 * marginal.explain(moves).memory
