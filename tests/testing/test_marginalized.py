"""The debugging tools and `check_transforms` on marginalized densities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import sumout
from sumout.testing import check_transforms
from tests.debug.intercept.test_find_nan import blamed

Y = np.array([-1.2, 0.3, 2.1, 1.7, -0.4])
MU = np.array([-1.0, 2.0])
LOG_A = np.log([[0.9, 0.1], [0.3, 0.7]])
STATES = sumout.Discrete(2, shape=len(Y))


def mixture(z, mu, variance, y):
    scale = jnp.sqrt(variance)  # blame
    return norm.logpdf(y, mu[z], scale[z]).sum()


def chain(z, mu, variance, y, log_a):
    return mixture(z, mu, variance, y) + log_a[z[:-1], z[1:]].sum()


def chain_in_a_loop(z, mu, variance, y, log_a):
    def step(previous, now):
        state, value = now
        scale = jnp.sqrt(variance[state])  # blame
        return state, log_a[previous, state] + norm.logpdf(value, mu[state], scale)

    return lax.scan(step, z[0], (z[1:], y[1:]))[1].sum()


MODELS = [(mixture, (Y,)), (chain, (Y, LOG_A)), (chain_in_a_loop, (Y, LOG_A))]


@pytest.mark.parametrize(("logp", "rest"), MODELS)
def test_find_nan(logp, rest):
    m = sumout.marginalize(logp, STATES)
    assert sumout.find_nan(m)(MU, np.ones(2), *rest) is None
    assert blamed(jax.jit(jax.grad(m)), MU, np.array([1.0, -1.0]), *rest).primitive == "sqrt"
    y = np.where(np.arange(5) == 3, np.nan, Y)
    origin = sumout.find_nan(m)(MU, np.ones(2), y, *rest[1:])
    assert (origin.argument, origin.element) == ("args[2]", (3,))


def test_find_nan_passes_over_impossible_states():
    def logp(z, s, shift):
        unused = jnp.log(z * s - 0.5)
        used = jnp.sqrt(z + shift)  # blame
        return jnp.where(z == 1, unused + used, -jnp.inf).sum()

    m = sumout.marginalize(logp, STATES)
    assert sumout.find_nan(m)(1.0, -0.5) is None
    assert blamed(m, 1.0, -2.0).operands == (-1.0,)


def test_a_nan_that_no_parameter_reaches_is_blamed_on_its_first_use():
    def logp(z, mu):
        weight = jnp.log(z - 0.5)
        return (weight + mu * z).sum()  # blame

    assert "constant" in str(blamed(sumout.marginalize(logp, STATES), 1.0))


def test_find_nan_in_closed_over_data():
    y = np.array([1, 2, np.nan, 4, 5])

    def logp(z, mu):
        residual = y - mu[z]  # blame
        return -(residual**2).sum()

    blamed(sumout.marginalize(logp, STATES), MU)


def test_find_nan_in_the_backward_pass():
    def logp(z, mu):
        size = jnp.linalg.norm(mu)  # blame
        return (size * z).sum()

    blamed(jax.grad(sumout.marginalize(logp, STATES)), np.zeros(2))


def test_jit_makes_index_data_static():
    traces = []

    def logp(z, mu, group, y, counts):
        traces.append(1)
        return (counts * norm.logpdf(y, mu[z[group]])).sum()

    def by_hand(mu, group, y, counts):
        terms = counts[:, None] * stats.norm.logpdf(y[:, None], mu)
        return sum(np.logaddexp(*terms[group == g].sum(0)) for g in range(40))

    fast = sumout.jit(sumout.marginalize(logp, sumout.Discrete(2, shape=40)))
    rng = np.random.default_rng(0)
    group, y, counts = rng.integers(40, size=100), rng.normal(size=100), rng.integers(3, size=100)
    for labels in (group, group[::-1]):
        assert_allclose(fast(MU, labels, y, counts), by_hand(MU, labels, y, counts))
    assert fast.static_leaves(MU, group, y, counts) == ["args[1]"]
    traces.clear()
    assert_allclose(fast(MU + 1, group.copy(), -y, counts + 1), by_hand(MU + 1, group, -y, counts + 1))
    assert not traces


def test_the_density_survives_transforms():
    check_transforms(sumout.marginalize(chain, STATES), MU, np.array([0.5, 2.0]), Y, LOG_A)


def test_the_posterior_survives_transforms():
    m = sumout.marginalize(mixture, STATES)

    def posterior(key, *args):
        return m.marginals(*args), m.mode(*args), m.sample(key, *args)

    check_transforms(posterior, jax.random.key(0), MU, np.array([0.5, 2.0]), Y, skip="remat")


def test_index_data_are_held_fixed():
    m = sumout.marginalize(lambda z, mu, group: mu[z[group]].sum(), sumout.Discrete(2, shape=40))
    check_transforms(m, MU, np.arange(60) % 40, only=("jit", "vmap"))
