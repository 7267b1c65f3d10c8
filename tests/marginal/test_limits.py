"""Gradients where the chain rule meets 0 * inf, against one-sided differences of the brute-force sum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import erfcx, xlogy
from jax.scipy.stats import bernoulli, binom, norm, poisson
from scipy.special import logsumexp

from sumout import Discrete, marginalize
from tests.support.brute import all_states

Y, SEEN = np.array([0.1, 0.9, 2.2, 0.2]), np.array([1, 0, 0, 1])
SUPPORT = Discrete(3, 4)


def ring(p):
    """A transition matrix with entries that are always zero, and others that are zero at p = 0."""
    return (1 - p) * np.eye(3) + p * np.roll(np.eye(3), 1, 1)


def weights(p):
    return jnp.array([p, 0.3, 0.7 - p])


def fit(z, p):
    return norm.logpdf(Y, z + p).sum()


AT_ZERO = {
    "weight": lambda z, p: jnp.log(weights(p)[z]).sum() + fit(z, p),
    "weight and fit in one table": lambda z, p: (jnp.log(weights(p))[z] + norm.logpdf(Y, z + p)).sum(),
    "transition": lambda z, p: jnp.log(ring(p)[z[:-1], z[1:]]).sum() + fit(z, p),
    "counted": lambda z, p: (np.array([1, 2, 1, 3]) * jnp.log(weights(p)[z])).sum(),
    "log1p": lambda z, p: jnp.log1p(weights(p)[z] - 1).sum() + fit(z, p),
    "energy": lambda z, p: -(-jnp.log(weights(p)[z]) + (Y - z) ** 2).sum(),
    "bernoulli": lambda z, p: bernoulli.logpmf(SEEN, weights(p)[z]).sum(),
    "one label for all rows": lambda z, p: bernoulli.logpmf(np.eye(4)[0], weights(p)[z[0]]).sum(),
    "xlogy of a scalar": lambda z, p: xlogy(1.0 * (z == 1), p).sum() + fit(z, p),
    "poisson": lambda z, p: poisson.logpmf(SEEN, weights(p)[z]).sum(),
    "softmax of logs": lambda z, p: jax.nn.log_softmax(jnp.log(weights(p) * 2))[z].sum() + fit(z, p),
    "inner mixture": lambda z, p: jax.nn.logsumexp(
        jnp.log(weights(p)) + norm.logpdf(z[:, None], Y[:3]), 1
    ).sum(),
    "checked to add up to one": lambda z, p: jnp.where(
        jnp.isclose((weights(p) + p * np.eye(3)[0]).sum(), 1, atol=1e-3),
        jnp.log(weights(p)[z]).sum(),
        -np.inf,
    ),
    "logaddexp": lambda z, p: jnp.logaddexp(jnp.log(p) + z, jnp.log1p(-p) - Y * z).sum(),
    "product with logs": lambda z, p: (jnp.log(weights(p)[z[:2], None] + Y * z[0]) @ np.ones(4)).sum(),
}
ANYWHERE = {
    "underflow": lambda z, p: jnp.log(jnp.exp(-((12 / (1 + 7.0 * z)) ** (3 + p)))).sum(),
    "tempered underflow": lambda z, p: (0.3 + p) * jnp.log(jnp.exp(-900 * (z == 0) * (1 + p) - p * z)).sum(),
    "overflow": lambda z, p: -(jnp.exp(900 * (z == 0) + p * z) * (1 + p)).sum(),
    "overflow of the derivative": lambda z, p: norm.logpdf(Y, p, jnp.exp(p - 280 * (z == 0))).sum(),
    "overflow in the branch not taken": lambda z, p: jnp.where(
        z > 0, jnp.log(erfcx(p - 40 * (z == 0))), -p
    ).sum(),
    "normal tail": lambda z, p: jnp.log(norm.cdf(p - 60 * (z == 0) - z)).sum(),
    "cumprod": lambda z, p: bernoulli.logpmf(SEEN, p * jnp.cumprod(z > 0)).sum(),
    "binomial": lambda z, p: binom.logpmf(SEEN, 3, p * jnp.sort(z) / 2).sum(),
    "sort": lambda z, p: jnp.log(jnp.sort(p * z)[1]),
    "cummin": lambda z, p: jnp.log(lax.cummin(p * z)).sum(),
    "root behind a sort": lambda z, p: jnp.log(jnp.sqrt(jnp.sort(p * z)[1])),
    "scan": lambda z, p: jnp.log(lax.scan(lambda c, x: (jnp.tanh(c * x * p), None), 1.0, z)[0]),
    "product": lambda z, p: jnp.log(weights(p) @ (z[:3] * z[3])),
}


def assert_true_gradient(logp, p):
    states = all_states(SUPPORT)
    score = jax.jit(jax.vmap(logp, (0, None)))
    here, near, far = (logsumexp(score(states, p + step)) for step in (0, 1e-6, 2e-6))
    value, gradient = jax.jit(jax.value_and_grad(marginalize(logp, SUPPORT)))(p)
    np.testing.assert_allclose(value, here, rtol=1e-12)
    np.testing.assert_allclose(gradient, (4 * near - far - 3 * here) / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", AT_ZERO)
def test_a_probability_that_a_parameter_makes_zero(name):
    assert_true_gradient(AT_ZERO[name], 0.0)


@pytest.mark.parametrize("name", ANYWHERE)
def test_a_state_that_is_impossible_nearby(name):
    assert_true_gradient(ANYWHERE[name], 0.4)


@pytest.mark.parametrize(
    "logp",
    [
        lambda z, p: 0.5 * jnp.log(weights(p)[z]).sum(),
        lambda z, p: jnp.log(jnp.sqrt(weights(p)[z])).sum(),
        lambda z, p: (z * jnp.sqrt(p) ** 2).sum(),
        lambda z, p: binom.logpmf(SEEN, 3, weights(p)[z]).sum(),  # It returns a constant where p is zero.
        lambda z, p: (z * jax.nn.sigmoid(jnp.log(p))).sum(),
    ],
)
def test_a_limit_that_is_infinite_or_unknown_is_not_dropped(logp):
    assert not np.isfinite(jax.grad(marginalize(logp, SUPPORT))(0.0))


@pytest.mark.parametrize("executor", ["native", "xla"])
def test_a_banded_matrix_as_an_argument(executor, float32, optimized):
    """The data want a forbidden move so much that its derivative overflows."""
    y = np.tile([0.0, 0.0, 2.0, 1.0, 1.0, 0.0], 20)

    def logp(z, move):
        return jnp.log(move[z[:-1], z[1:]]).sum() + norm.logpdf(y, z, 0.05).sum()

    def forward(p):
        alpha, logs = np.zeros(3), np.ma.log(ring(p)).filled(-np.inf)
        for t, x in enumerate(y):
            alpha = (logsumexp(alpha[:, None] + logs, 0) if t else alpha) - 200 * (x - np.arange(3)) ** 2
        return logsumexp(alpha)

    marginal, points = marginalize(logp, Discrete(3, len(y)), executor=executor), np.float32([0.2, 0.6])
    gradients = jax.jit(jax.vmap(jax.grad(lambda p: marginal(ring(p)))))(points)
    want = [(forward(p + 1e-6) - forward(p - 1e-6)) / 2e-6 for p in points.astype(float)]
    np.testing.assert_allclose(gradients, want, rtol=2e-3)


def test_copies_count_in_the_limit():
    seen = np.arange(600) % 3 == 0
    marginal = marginalize(
        lambda z, p: bernoulli.logpmf(seen, jnp.array([p, 0.5])[z]).sum(), Discrete(2, 600)
    )
    assert "Copies" in str(marginal.explain(0.0))
    np.testing.assert_allclose(jax.grad(marginal)(0.0), 200 / 0.5 - 400 / 1.5)


def test_forward_mode_through_a_while_loop():
    def logp(z, p):
        return (z * lax.while_loop(lambda x: x < 1, lambda x: 2 * x, p)).sum()

    want = jax.grad(lambda p: 4 * jax.nn.logsumexp(np.arange(3) * 4 * p))(0.3)
    np.testing.assert_allclose(jax.jacfwd(marginalize(logp, SUPPORT))(0.3), want)


def test_a_test_of_zero_times_infinity():
    def logp(z, p, scale):
        x = np.eye(4)[0] * scale * z
        return jnp.sin(jnp.where(x < 5, x, p * z)).sum()

    want = jax.grad(lambda p: 4 * jax.nn.logsumexp(jnp.sin(p * np.arange(3))))(0.4)
    np.testing.assert_allclose(jax.grad(marginalize(logp, SUPPORT))(0.4, np.inf), want)


def test_missing_data_in_an_argument_of_a_matrix_product():
    x = np.array([[0.5, 1.0], [np.nan, 2.0], [1.0, -1.0], [0.3, 0.2]])

    def logp(z, beta, x):
        return jnp.where(np.array([1, 0, 1, 1], bool), -((x @ beta - z) ** 2), 0).sum()

    gradient = jax.grad(marginalize(logp, SUPPORT))
    np.testing.assert_allclose(gradient(Y[:2], x), gradient(Y[:2], np.nan_to_num(x)))
