"""Densities on which a shortcut in arithmetic gives a wrong number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import bernoulli, norm
from scipy.special import logsumexp

from sumout import Discrete, marginalize
from tests.support.brute import all_states, assert_exact

Y = np.linspace(-1, 2, 5)


def forward_backward(move, fit):
    """The log normaliser and the marginals of a chain, in log space."""
    alpha, beta = np.zeros_like(fit), np.zeros_like(fit)
    for t in range(1, len(fit)):
        alpha[t] = np.logaddexp.reduce((alpha[t - 1] + fit[t - 1])[:, None] + move, 0)
        beta[-1 - t] = np.logaddexp.reduce(move + fit[-t] + beta[-t], 1)
    total = logsumexp(alpha[-1] + fit[-1])
    return total, np.exp(alpha + fit + beta - total)


def chain_of(fit):
    def logp(z, move, fit):
        return move[z[:-1], z[1:]].sum() + fit[np.arange(len(z)), z].sum()

    return marginalize(logp, Discrete(fit.shape[1], len(fit)))


def test_underflow_falls_back_for_the_whole_batch(optimized):
    with np.errstate(divide="ignore"):
        move = np.log([[0.99, 0.01], [0.0, 1.0]])
    gradual = np.array([[-1.0, 0.0]] * 800 + [[0.0, -1.0]] * 1600)
    thousands_apart = 5000 * np.random.default_rng(0).normal(size=gradual.shape)
    fits = np.stack([gradual, thousands_apart, gradual / 100])
    run = jax.jit(jax.vmap(jax.value_and_grad(chain_of(gradual), 1), (None, 0)))
    for batch in (fits, fits[[2, 2, 2]]):
        for fit, value, marginals in zip(batch, *run(move, batch), strict=True):
            total, want = forward_backward(move, fit)
            np.testing.assert_allclose(value, total, rtol=1e-12)
            np.testing.assert_allclose(marginals, want, atol=1e-6)


def test_float32_on_a_long_chain(float32, optimized):
    rng = np.random.default_rng(0)
    move, fit = np.log(rng.dirichlet(np.ones(3), 3)), -rng.exponential(size=(100_000, 3))
    value, (counts, marginals) = jax.value_and_grad(chain_of(fit), (0, 1))(move, fit)
    total, want = forward_backward(move, fit)
    assert value.dtype == np.float32
    np.testing.assert_allclose(value, total, rtol=2e-6)
    np.testing.assert_allclose(marginals, want, atol=1e-4)
    np.testing.assert_allclose(counts.sum(1), want[:-1].sum(0), rtol=1e-4)


@pytest.mark.parametrize("mixing", [1, 1e-3])
def test_float32_does_not_drift_in_log_space(float32, optimized, mixing):
    rng = np.random.default_rng(0)
    move, fit = np.log(np.eye(3) + mixing * rng.dirichlet(np.ones(3), 3)), np.zeros((100_000, 3))
    move[0, 1], fit[5, 1:] = -np.inf, -200  # The message after this step underflows.
    counts, marginals = jax.grad(chain_of(fit), (0, 1))(move, fit)
    marginals = np.asarray(marginals, float)
    np.testing.assert_allclose(marginals.sum(1), 1, rtol=2e-6)
    np.testing.assert_allclose(counts.sum(1), marginals[:-1].sum(0), rtol=2e-6)


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize("means_are_data", [False, True])
def test_float32_with_many_terms_on_one_label(float32, optimized, labels, means_are_data):
    rng = np.random.default_rng(0)
    group, y = rng.integers(labels, size=100_000), rng.integers(2, size=100_000).astype(np.float32)
    means = np.array([0.3, 0.7], np.float32)

    def logp(z, given):
        return norm.logpdf(y, jnp.asarray(means if means_are_data else given)[z[group]]).sum()

    fits = [np.bincount(group, -0.5 * ((y.astype(float) - mean) ** 2 + np.log(2 * np.pi))) for mean in means]
    want = np.logaddexp(*fits).sum()
    np.testing.assert_allclose(marginalize(logp, Discrete(2, labels))(means), want, rtol=2e-6)


def test_float32_running_sum_of_data(float32):
    cost = np.random.default_rng(0).choice(np.float32([0.1, 0.7]), 100_000)
    marginal = marginalize(lambda z: jnp.cumsum(cost * z).mean(), Discrete(2))
    np.testing.assert_allclose(marginal(), cost.cumsum(dtype=float).mean(), rtol=2e-6)
    marginal = marginalize(lambda z: jnp.cumsum(cost)[99_990 + z], Discrete(2))
    np.testing.assert_allclose(marginal(), logsumexp(cost.cumsum(dtype=float)[99_990:][:2]), rtol=2e-6)


def nan_behind_a_guard(z, a):
    return jnp.where(jnp.all(z * a > 0), norm.logpdf(Y, 0, z * a).sum(), -np.inf)


def nan_that_passes_the_guard(z, a):
    return jnp.where(jnp.all(z[1:] > 0), norm.logpdf(Y, 0, z * a).sum(), -np.inf)


def guard_on_a_parameter_alone(z, a):
    return jnp.where(jnp.all(z >= 0) & (a < 0), jnp.log(-a) + (z * jnp.log(-a)).sum(), -np.inf)


def guard_chosen_by_a_state(z, a):
    return jnp.where(z[0] == 1, jnp.where(jnp.all(z[1:] == 0), a, -np.inf), a * z.sum())


def guard_in_a_mixture(z, a):
    return jnp.logaddexp(jnp.where(jnp.all(z > 0), a * z @ Y, -np.inf), -1.0)


def guard_with_weight_zero(z, a):
    return 0 * jnp.where(jnp.all(z > 0), a * z @ Y, -np.inf)


def log_of_a_constraint(z, a):
    return jnp.log(jnp.all(z[1:] >= z[:-1]) * 1.0) + a * z @ Y


def count_that_wraps(z, a):
    wrapped = (60 * z).astype(jnp.int8).sum(dtype=jnp.int8).astype(float)
    return a * wrapped / 100 + (z.astype(jnp.uint8).sum(dtype=jnp.uint8) - 1).astype(float) / 100


def count_as_a_flag(z, a):
    return a * z.sum().astype(bool) + (a * z).sum().astype(int) + z.sum() // 2


def count_times_minus_infinity(z, a):
    return a * z @ Y + jnp.where(z.sum() > 0, z.sum() * -np.inf, 0)


@pytest.mark.parametrize(
    "logp",
    [
        nan_behind_a_guard,
        nan_that_passes_the_guard,
        guard_on_a_parameter_alone,
        guard_chosen_by_a_state,
        guard_in_a_mixture,
        guard_with_weight_zero,
        log_of_a_constraint,
        count_that_wraps,
        count_as_a_flag,
        count_times_minus_infinity,
    ],
)
def test_laziness_keeps_machine_arithmetic(logp):
    assert_exact(logp, Discrete(2, 5), 0.7)


def test_second_derivatives_past_impossible_states(optimized):
    seen = np.array([0, 1, 0, 1, 1])
    marginal = marginalize(lambda z, p: bernoulli.logpmf(seen, z * p).sum(), Discrete(2, 5))
    by_hand = lambda p: 3 * jnp.log(p) + 2 * jnp.log(2 - p)
    for transform in (jax.jacfwd, jax.hessian):
        np.testing.assert_allclose(transform(marginal)(0.3), transform(by_hand)(0.3))


def test_a_zero_that_a_parameter_causes_is_never_dropped():
    slope = jax.grad(marginalize(lambda z, p: jnp.log(jnp.where(z == 1, 3 * p, 1 - p)), Discrete(2)))(0.0)
    assert np.isnan(slope) or np.isclose(slope, 2)


@jax.custom_jvp
def slope_from_elsewhere(x, other):
    return jnp.round(x)


slope_from_elsewhere.defjvp(lambda x, dx: (jnp.round(x[0]), dx[0] * jnp.cos(x[1])))


@jax.custom_vjp
def reversed_gradient(x, other):
    return x


reversed_gradient.defvjp(lambda x, other: (x, other), lambda other, g: (-g * jnp.flip(other), None))


@pytest.mark.parametrize("function", [slope_from_elsewhere, reversed_gradient])
def test_rules_are_kept_with_what_they_read(function):
    def logp(z, a):
        return (function(a * Y * z, jnp.roll(z, 1) * 1.0) + lax.stop_gradient(a * z + a * z[0])).sum()

    states = all_states(Discrete(2, 5))
    want = jax.grad(lambda a: jax.nn.logsumexp(jax.vmap(logp, (0, None))(states, a)))(0.7)
    np.testing.assert_allclose(jax.grad(marginalize(logp, Discrete(2, 5)))(0.7), want)
