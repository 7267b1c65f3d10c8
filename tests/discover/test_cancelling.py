"""Totals that pass through functions that cancel: exact at the edges, and narrow at any length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import one_hot, softmax
from jax.scipy.special import xlog1py, xlogy
from jax.scipy.stats import norm
from scipy.special import logsumexp

import sumout
from sumout._discover.rules.cancelling import pending
from tests.discover.idioms import data, fit
from tests.support.brute import all_states, assert_exact

THETA = np.array([0.3, 0.9, 0.5, 0.2, 0.7, 0.4])


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(pending, "MAX_WRITTEN", 1)


def counts(z):
    return (z[:, None] == np.arange(3)).sum(0)


def by_counts(z, t):
    ones, pairs = (z == 1).sum(), one_hot(z[:-1], 3).T @ one_hot(z[1:], 3)
    moves = xlogy(pairs, softmax(t[:3] * t[3:, None])).sum()
    return xlogy(counts(z), t[:3]).sum() + xlog1py(len(z) - ones, -t[3]) + moves


def counts_with_parameters(z, t):
    return xlogy(counts(z) + t[3:] - 1, t[:3]).sum() + xlogy((t[3] * data(len(z))) @ z, t[4])


def guarded_by_hand(z, t):
    m, log = counts(z), jnp.log(t[:3])
    as_pymc = jnp.where((log == -np.inf) & (m <= 0), jnp.where(m == 0, 0.0, -np.inf), m * log)
    return as_pymc.sum() + (m * jnp.log(jnp.where(m > 0, t[3:], 1))).sum()


def powers(z, t):
    return jnp.log(jnp.prod(t[:3] ** counts(z))) + jnp.log(t[3] * jnp.exp(t[z].sum()) / 2)


def products(z, t):
    pairs = jnp.prod(t[z].reshape(2, -1), 1)
    running = functools.reduce(jnp.multiply, [t[z[i]] + 1 for i in range(len(z))])
    return jnp.log(jnp.sqrt(pairs[::-1]) ** 3 / t[:2]).sum() + jnp.log(running * jnp.all(z[1:] >= z[:-1] - 1))


def negative_factors(z, t):
    return jnp.log(-t[0] * jnp.prod(-t[z]) * -2)


def norms(z, t):
    r = data(len(z)) - t[z]
    length = jnp.linalg.norm(r)
    return (
        norm.logpdf(length, 0, t[3])
        - length * length
        - jnp.sqrt(t[z].sum()) ** 2.0
        - ((0 - length) / t[4]) ** 2
    )


NARROW = [by_counts, counts_with_parameters, guarded_by_hand, powers, products, negative_factors, norms]


def cancels_in_part(z, t):
    product, excess = jnp.prod(t[z]), (z == 1).sum() - 4 * t[3]
    return (
        jnp.sin(jnp.log(product))
        + product
        + jnp.where(excess > 0, -t[4] * excess, 0)
        + jnp.log(jnp.prod(z - 1) ** 2)
    )


def negative_fill(z, t):
    return jnp.log(jnp.prod(jnp.take(jnp.exp(t), z + np.array([0, 0, 9, 9]), mode="fill", fill_value=-2.0)))


def running_counts(z, t):
    so_far = jnp.cumsum(z.astype(float))
    return xlogy(so_far, t[:4]).sum() + xlog1py(9 - so_far, -t[z]).sum()


@pytest.mark.parametrize("logp", [*NARROW, cancels_in_part, negative_fill, running_counts])
def test_matches_brute_force(logp, always):
    assert_exact(lambda z, t: logp(z, t) + fit(z, t), sumout.Discrete(3, 4), THETA)


@pytest.mark.parametrize("logp", NARROW)
def test_tables_stay_small(logp):
    assert sumout.marginalize(logp, sumout.Discrete(3, 40)).explain(THETA).largest_table <= 9


@pytest.mark.parametrize("logp", [by_counts, guarded_by_hand, powers, products])
def test_a_probability_of_zero_or_one(logp, always):
    theta, support = THETA * [0, 1, 1, 5, 1, 1], sumout.Discrete(3, 4)
    if logp is products:
        logp = lambda z, t: jnp.log(jnp.prod(t[z]))
    score = jax.jit(jax.vmap(logp, (0, None)))
    value, gradient = jax.jit(jax.value_and_grad(sumout.marginalize(logp, support)))(theta)
    inwards = 1e-8 * np.array([1, 0.5, -1, -1, 1, 0.3])
    here, near = (logsumexp(score(all_states(support), x)) for x in (theta, theta + inwards))
    np.testing.assert_allclose(value, here)
    np.testing.assert_allclose(gradient @ inwards, near - here, rtol=1e-4)


@pytest.mark.parametrize(
    ("logp", "t"),
    [
        (lambda z, t: jnp.where(z.sum() % 2 == 0, jnp.log(jnp.prod(t[z])), -np.inf), [0.5, -2.0]),
        (lambda z, t: jnp.sqrt(t[z].sum() + 9) ** 2, [0.5, -2.0]),
        (lambda z, t: jnp.sqrt(t[z].sum()) ** 2, [0.5, -2.0]),
    ],
)
def test_signs_that_vary_are_summed_as_written(logp, t, always):
    support, t = sumout.Discrete(2, 4), jnp.array(t)
    expected = logsumexp(jax.vmap(logp, (0, None))(all_states(support), t))
    np.testing.assert_allclose(sumout.marginalize(logp, support)(t), expected)


def test_the_log_of_a_product_less_a_constant_counts_once():
    def logp(z, weight):
        return weight * (jnp.log(jnp.prod(2.0 + z)) - 3)

    m = sumout.marginalize(logp, sumout.Discrete(2, 15))
    np.testing.assert_allclose(m(0.3), 15 * np.log(2**0.3 + 3**0.3) - 0.9)
