"""Identical components are summed out once. The reference sums each row's states by brute force."""

import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import log_sigmoid, log_softmax, logsumexp, sigmoid
from jax.scipy import stats

import sumout
from sumout._base.labels import numbered
from sumout._optimize.distinct import Pooled

ROWS = 400
RNG = np.random.default_rng(0)
THETA = RNG.normal(size=12)
SEEN = RNG.integers(2, size=(ROWS, 3))
GROUP = RNG.integers(3, size=ROWS)
MISSING = np.where(RNG.random(SEEN.shape) < 0.1, np.nan, SEEN)


def latent_classes(z, t, y=SEEN, group=GROUP):
    logits = t[:6].reshape(2, 3)[z[:, 0]] + t[6:9][group][:, None]
    return log_softmax(t[9:11])[z].sum(1) + log_sigmoid(jnp.where(y, logits, -logits)).sum(1)


def chains(z, t, y=SEEN):
    moves = log_softmax(t[:4].reshape(2, 2))[z[:, :-1], z[:, 1:]]
    return moves.sum(1) + stats.poisson.logpmf(y, jnp.exp(t[4:6])[z]).sum(1)


def masked_and_guarded(z, t):
    fit = jnp.where(np.isnan(MISSING), 0, -((MISSING - t[z]) ** 2)).sum(1)
    return jnp.where((z[:, 0] >= SEEN[:, 0]) & (z[:, 1] <= z[:, 2]), fit + t[5] * GROUP, -jnp.inf)


def reduced_inside(z, t):
    best = jax.nn.softplus(t[:3] * SEEN + t[3:5][z[:, :1]]).max(1)
    return jnp.log1p(best + jnp.prod(sigmoid(t[5:8] * SEEN), 1) * z[:, 1]) * jnp.exp(t[8] * SEEN).mean()


def one_row_differs_only_in_its_slope(z, t):
    """The rule reads data that the value does not."""

    @jax.custom_jvp
    def scaled_slope(x):
        return x

    scaled_slope.defjvp(lambda x, dx: (scaled_slope(x[0]), dx[0] * (1 + (np.arange(ROWS) == 7))))
    return scaled_slope(t[z[:, 0]] * SEEN[:, 0])


def by_rows(rows):
    def total(t):
        states = np.array(list(itertools.product(range(2), repeat=3)))
        return logsumexp(jax.vmap(lambda z: rows(jnp.broadcast_to(z, (ROWS, 3)), t))(states), 0).sum()

    return total


def summed_out(rows):
    return sumout.marginalize(lambda z, t: rows(z, t).sum(), sumout.Discrete(2, (ROWS, 3)))


@pytest.mark.parametrize("rows", [latent_classes, chains, reduced_inside, one_row_differs_only_in_its_slope])
def test_value_and_derivatives(rows):
    marginal = summed_out(rows)
    assert "Copies:" in marginal.explain(THETA).text

    def derivatives(f):
        return jax.jit(lambda t: jax.jvp(jax.value_and_grad(f), (t,), (np.cos(THETA),)))(THETA)

    for got, want in zip(*(jax.tree.leaves(derivatives(f)) for f in (marginal, by_rows(rows))), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-10, atol=1e-9)


def test_impossible_states_and_missing_data():
    marginal, reference = summed_out(masked_and_guarded), jax.jit(by_rows(masked_and_guarded))
    assert "Copies:" in marginal.explain(THETA).text
    value, gradient = jax.jit(jax.value_and_grad(marginal))(THETA)
    np.testing.assert_allclose(value, reference(THETA))
    slopes = [(reference(THETA + step) - reference(THETA - step)) / 2e-6 for step in 1e-6 * np.eye(12)]
    np.testing.assert_allclose(gradient, slopes, atol=1e-5)


def test_counts_survive_the_fallback_to_log_space():
    far_apart = THETA * np.array([2000] * 4 + [4] * 8)
    got, want = (jax.jit(jax.value_and_grad(f))(far_apart) for f in (summed_out(chains), by_rows(chains)))
    for own, other in zip(got, want, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-9, atol=1e-8)


def test_the_number_of_distinct_parts_is_reported():
    assert f"Copies: 8 of {ROWS} " in summed_out(chains).explain(THETA).text


def test_rows_that_are_equal_only_at_some_parameters_stay_apart():
    marginal = sumout.marginalize(lambda z, t, y: chains(z, t, y).sum(), sumout.Discrete(2, (ROWS, 3)))
    assert "Copies:" not in marginal.explain(THETA, np.zeros((ROWS, 3))).text
    np.testing.assert_allclose(marginal(THETA, SEEN * 1.0), by_rows(chains)(THETA))


def test_a_rule_within_a_rule_that_tells_rows_apart():
    cosine, sine = jax.custom_jvp(lambda x: jnp.cos(x)), jax.custom_jvp(lambda x: jnp.sin(x))
    cosine.defjvps(lambda dx, _, x: -jnp.sin(x) * np.arange(ROWS) * dx)
    sine.defjvps(lambda dx, _, x: cosine(x) * dx)

    def rows(z, t):
        return sine(t[z[:, 0]] * SEEN[:, 0])

    marginal = summed_out(rows)
    np.testing.assert_allclose(jax.grad(marginal)(THETA), jax.jit(jax.grad(by_rows(rows)))(THETA))
    with pytest.raises(sumout.SumoutError, match="floating argument"):
        jax.hessian(marginal)(THETA)


def test_a_rule_within_a_rule_on_a_scalar_and_data():
    scaled = jax.custom_jvp(lambda a, y: jnp.cos(a) * y)
    scaled.defjvps(lambda da, _, a, y: -jnp.sin(a) * y * da, None)
    outer = jax.custom_jvp(lambda x, a: x * jnp.sin(a) * GROUP)
    outer.defjvps(
        lambda dx, _, x, a: dx * jnp.sin(a) * GROUP, lambda da, _, x, a: x * scaled(a, GROUP * 1.0) * da
    )
    test_value_and_derivatives(lambda z, t: outer(t[z[:, 0]] * SEEN[:, 0], t[7]))


def test_probit_rows_are_copies():
    def rows(z, t):
        return stats.norm.logcdf(t[z] * SEEN + t[2]).sum(1)

    marginal = summed_out(rows)
    assert "Copies:" in marginal.explain(THETA).text
    np.testing.assert_allclose(marginal(THETA), jax.jit(by_rows(rows))(THETA))


def test_rules_leak_no_tracer():
    gc.freeze()  # Each check collects garbage, which need not visit what earlier tests left.
    with jax.checking_leaks():
        gradient = jax.grad(summed_out(latent_classes))(THETA)
    gc.unfreeze()
    np.testing.assert_allclose(gradient, jax.jit(jax.grad(by_rows(latent_classes)))(THETA), atol=1e-9)


def test_the_search_for_copies_keeps_to_the_budget():
    def explained(budget):
        support = sumout.Discrete(50, ROWS)
        marginal = sumout.marginalize(
            lambda z, t: jnp.sin(t * z * GROUP).sum(), support, memory_budget=budget
        )
        return marginal.explain(1.0).text

    assert "Copies:" in explained(2_000_000) and "Copies:" not in explained(500_000)


def test_only_discrete_data_are_sorted():
    values = RNG.normal(size=100_000)
    masked, counts = values * (RNG.random(len(values)) < 0.9), np.floor(1000 * values)
    assert Pooled(masked, None, values.shape).count == len(values)
    assert Pooled(counts, None, values.shape).count == len(np.unique(counts))


@pytest.mark.parametrize("width", [3, 300])
def test_rows_are_numbered_in_order(width):
    rows = RNG.integers(-300, 300, size=(5, width))[RNG.integers(5, size=20)]
    _, first, index = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    np.testing.assert_equal(numbered(rows.T), (first, index))
