"""Rewrites hold in machine arithmetic, state by state, also at sizes that brute force cannot reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.special import logsumexp

from sumout import Discrete, IntractableError, marginalize
from tests.support.brute import all_states, assert_exact

BAND, WEIGHTS = np.eye(4) + np.eye(4, k=1), np.array([1.0, 0.0, 2.0, 0.5])
Y = np.array([0.5, np.nan, 1.0, 0.2])


def logpow(y, log_x):
    return jnp.where((log_x == -np.inf) & (y <= 0), 0, y * log_x)


def reset_in_a_loop(z, t):
    def step(total, row):
        return jnp.where(row[1] > 0, total + jnp.log(t * (row[0] - 0.5)), -np.inf), None

    return lax.scan(step, 0.0, (jnp.append(z, 1), jnp.append(1, z)))[0]


# Exact under `jit` too.
STRUCTURAL = {
    "nansum": lambda z, t: jnp.where(
        jnp.all(z > 0), -jnp.nansum((Y - t * (BAND @ jnp.log(z))) ** 2), -np.inf
    ),
    "comparison": lambda z, t: t * (BAND @ jnp.log(z) > 0.5).sum(),
    "guard": lambda z, t: jnp.where(jnp.all(z > 0), t * (WEIGHTS @ jnp.log(z)), -np.inf),
    "convolution": lambda z, t: t * (jnp.convolve(jnp.log(z), WEIGHTS[:3]) > 0.1).sum(),
    "kernel": lambda z, t: t * (jnp.convolve(WEIGHTS, jnp.log(z[:2])) > 0.1).sum(),
    "logpow": lambda z, t: logpow(np.array([1.0, 0]), jnp.log(z[:2] * (t + z[2:]))).sum(),
    "weights of both signs": lambda z, t: (lambda x: 2 * x - x)(jnp.log(t * z).sum()),
    "unsigned": lambda z, t: lax.dynamic_slice(t * WEIGHTS, [z[0].astype(np.uint64) - np.uint64(1)], [1])[0],
    "reset in a loop": reset_in_a_loop,
    "empty group": lambda z, t: (
        jnp.zeros(3).at[np.array([0, 0, 2, 2])].add(z + 1.0) @ jnp.log(t - np.array([0, 0.3, 0]))
    ),
}
# Which states have an infinity shows only at run time.
AT_RUN_TIME = {
    "comparison": lambda z, t: (BAND @ jnp.log(t * z) > -1.0).sum() * 1.0,
    "element-wise": lambda z, t: jnp.nansum(np.eye(4)[0] * jnp.log(t * z + z[0]) + 1).clip(-9),
    "scale": lambda z, t: jnp.where(z.sum() > 0, z.sum() * jnp.log(t - 0.3), 0.0),
    "scale in one state": lambda z, t: (1 + z[1:].sum()) * jnp.log(t * z[0] / 2),
    "infinite sparse matrix": lambda z, t: jnp.isnan((BAND / (t - 0.3)) @ (z + 1)).sum() * 1.0,
}


@pytest.mark.parametrize("name", STRUCTURAL)
def test_an_infinity_stays_in_its_state(name):
    assert_exact(STRUCTURAL[name], Discrete(3, 4), 0.3)


@pytest.mark.parametrize("name", AT_RUN_TIME)
def test_a_shortcut_that_meets_an_infinity_is_redone_or_nan(name):
    logp, support = AT_RUN_TIME[name], Discrete(3, 4)
    want, marginal = (
        logsumexp(jax.vmap(logp, (0, None))(all_states(support), 0.3)),
        marginalize(logp, support),
    )
    assert np.isfinite(want)
    np.testing.assert_allclose(marginal(0.3), want)
    assert np.isnan(jitted := jax.jit(marginal)(0.3)) or np.isclose(jitted, want)


def test_a_failed_shortcut_that_is_too_large_to_redo_names_its_line():
    band = np.eye(60) + np.eye(60, k=1)
    marginal = marginalize(lambda z, t: (band @ jnp.log(z + t) > 0).sum() * 1.0, Discrete(2, 60))
    assert np.isfinite(marginal(0.5))
    with pytest.raises(IntractableError, match=r"(?s)an infinity or a NaN multiplies.*band @ jnp.log"):
        marginal(0.0)


@pytest.mark.parametrize("n", [4, 300])
@pytest.mark.parametrize("as_parameter", [False, True])
def test_a_large_penalty_on_a_count(float32, n, as_parameter):
    fit = np.sin(np.arange(2.0 * n)).reshape(n, 2)

    def logp(z, big):
        ordered = (z[1:] >= z[:-1]).sum() - (n - 1)
        return jnp.asarray(fit)[np.arange(n), z].sum() + (big if as_parameter else 1e9) * ordered

    want = logsumexp([fit[:k, 0].sum() + fit[k:, 1].sum() for k in range(n + 1)])
    np.testing.assert_allclose(marginalize(logp, Discrete(2, n))(1e9), want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("rate", [0.3, np.linspace(0.1, 0.5, 199), 1e7])
def test_differences_of_dates(float32, rate):
    def logp(z, rate):
        return jnp.where(z[1:] >= z[:-1], -rate * (z[1:] - z[:-1]), -np.inf).sum()

    wait, alpha = np.arange(5) - np.arange(5)[:, None], np.zeros(5)
    for r in np.broadcast_to(rate, 199):
        alpha = logsumexp(alpha[:, None] + np.where(wait >= 0, -r * wait, -np.inf), 0)
    np.testing.assert_allclose(
        marginalize(logp, Discrete(5, 200, 20_240_101))(rate), logsumexp(alpha), rtol=1e-4
    )


@pytest.mark.parametrize("n", [4, 40])
def test_fractions_that_cancel(float32, n):
    marginal = marginalize(lambda z, t: t * ((z * 0.5).sum() - n / 2) - 0.3 * z.sum(), Discrete(2, n))
    np.testing.assert_allclose(marginal(1e8 / 3), -0.3 * n, rtol=1e-5)


def test_a_loop_over_a_total_whose_variables_cancel():
    def logp(z, t):
        zero = (z[:-1] + z[1:]) - (z[1:] + z[:-1])
        return t * z[0] + lax.scan(lambda c, x: (jnp.cos(c + x), None), t, zero)[0]

    assert_exact(logp, Discrete(3, 4), 0.3)


def test_an_object_that_is_changed_in_place():
    class Data:
        def __init__(self):
            self.y, self.nested = np.array([0.1, 0.9]), {"shift": [0.0]}

    marginal = marginalize(
        lambda z, data: -((data.y + data.nested["shift"][0] - z) ** 2).sum(), Discrete(2, 2)
    )
    data = Data()
    for change in (lambda: None, lambda: data.y.fill(3), lambda: data.nested["shift"].insert(0, 1.0)):
        change()
        y = data.y + data.nested["shift"][0]
        np.testing.assert_allclose(marginal(data), np.logaddexp(-(y**2), -((y - 1) ** 2)).sum())
