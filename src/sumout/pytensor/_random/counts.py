"""Poisson, binomial and hypergeometric draws, as float64.

The rejection samplers are Hörmann's PTRS and BTRS and Stadlober's ratio of uniforms. Their tests use
differences of log factorials that stay accurate for large counts.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import gammaln

from sumout._base.arrays import Shape
from sumout.pytensor._random.rejection import sample_by_rejection
from sumout.pytensor._random.standard import pair, stored, uniform
from sumout.pytensor._values import Value, is_concrete

# Below this mean a draw is found by adding up probabilities from zero.
_SMALL_MEAN = 10.0
_TERMS_PER_ROUND = 8
_LAST_TERM = 64  # The tail beyond it is below the resolution of a uniform draw.

_TABLED = np.arange(8.0)
_STIRLING_ERRORS = (
    gammaln(_TABLED + 1) - (_TABLED + 0.5) * np.log(_TABLED + 1) + (_TABLED + 1) - np.log(2 * np.pi) / 2
)


def _stirling_error(k: Value) -> Value:
    """log(k!) less Stirling's approximation to it."""
    r = 1 / (k + 1)
    error = r * (1 / 12 - r * r * (1 / 360 - r * r * (1 / 1260 - r * r / 1680)))
    for small, exact in enumerate(_STIRLING_ERRORS):  # A table look-up would not be vectorized.
        error = jnp.where(k == small, exact, error)
    return error


def _log_factorial_ratio(m: Value, step: Value) -> Value:
    """log((m + step)! / m!)."""
    k = m + step
    leading = (k + 0.5) * jnp.log1p(step / (m + 1)) + step * (jnp.log(m + 1) - 1)
    return leading + _stirling_error(k) - _stirling_error(m)


def _invert(key: jax.Array, shape: Shape, first: Value, ratio: Callable[[Value], Value]) -> Value:
    """Inversion, from the probability of zero and `ratio(k)`, which is P(k) / P(k - 1)."""

    def add_terms(state: Any) -> Any:
        k, mass, total, count = state
        for _ in range(_TERMS_PER_ROUND):
            count = count + (threshold > total)
            k = k + 1
            mass = mass * ratio(k)
            total = total + mass
        return k, mass, total, count

    def unfinished(state: Any) -> Value:
        return (state[0] < _LAST_TERM) & (threshold > state[2]).any()

    # Rounding may leave the total just short of 1.
    threshold = uniform(key, shape) * (1 - 2.0**-48)
    return jax.lax.while_loop(unfinished, add_terms, (np.float64(0), first, first, jnp.zeros(shape)))[3]


def _either(is_small: Value, shape: Shape, small: Callable[[], Value], large: Callable[[], Value]) -> Value:
    """Each element from its own method. A method that no element needs is not run."""

    def if_any(wanted: Value, method: Callable[[], Value]) -> Value:
        if is_concrete(wanted):
            return method() if wanted.any() else jnp.zeros(shape)
        return jax.lax.cond(wanted.any(), method, lambda: jnp.zeros(shape))

    return jnp.where(is_small, if_any(is_small, small), if_any(~is_small, large))


def _hat(key: jax.Array, shape: Shape, a: Value, b: Value, centre: Value) -> tuple[Value, Value]:
    """A transformed-rejection candidate, and a uniform height under the hat there."""
    u, v = pair(uniform, key, shape)
    margin = 0.5 - jnp.abs(u - 0.5)
    return stored(jnp.floor((2 * a / margin + b) * (u - 0.5) + centre)), stored(v / (a / margin**2 + b))


def _propose_poisson(key: jax.Array, shape: Shape, rate: Value) -> tuple[Value, Value]:
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    k, height = _hat(key, shape, -0.059 + 0.02483 * b, b, rate + 0.43)
    excess = k + 1 - rate
    log_mass = excess - k * jnp.log1p(excess / rate) - jnp.log(2 * np.pi * (k + 1)) / 2 - _stirling_error(k)
    return k, (k < 0) | (jnp.log(height * (1.1239 + 1.1328 / (b - 3.4))) > log_mass)


def poisson(key: jax.Array, shape: Shape, rate: Value) -> Value:
    is_small = ~((rate >= _SMALL_MEAN) & (rate < 2.0**63))
    rate = jax.lax.stop_gradient(rate)
    low, high = jnp.where(is_small, rate, 0), jnp.where(is_small, np.nan, rate)  # NaN is accepted at once.
    return _either(
        is_small,
        shape,
        lambda: _invert(key, shape, jnp.exp(-low), lambda k: low * (1 / k)),
        lambda: sample_by_rejection(_propose_poisson, jax.random.fold_in(key, 1), shape, [high]),
    )


def _propose_binomial(key: jax.Array, shape: Shape, n: Value, p: Value) -> tuple[Value, Value]:
    spread = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    k, height = _hat(key, shape, -0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5)
    mode = jnp.floor((n + 1) * p)
    step = k - mode
    log_ratio = (
        step * jnp.log(p / (1 - p)) - _log_factorial_ratio(mode, step) - _log_factorial_ratio(n - mode, -step)
    )
    return k, (k < 0) | (k > n) | (jnp.log(height * (2.83 + 5.1 / b) * spread) > log_ratio)


def binomial(key: jax.Array, shape: Shape, n: Value, p: Value) -> Value:
    is_small = ~((n * p >= _SMALL_MEAN) & (n * (1 - p) >= _SMALL_MEAN) & (n > 0) & (n <= 2.0**63))
    n, p = jax.lax.stop_gradient((n, p))
    rarer = jnp.minimum(p, 1 - p)
    low = jnp.where(is_small, rarer, 0)
    large = [jnp.where(is_small, np.nan, n), rarer]
    count = _either(
        is_small,
        shape,
        lambda: _invert(
            key, shape, jnp.exp(n * jnp.log1p(-low)), lambda k: (n + 1 - k) / k * low / (1 - low)
        ),
        lambda: sample_by_rejection(_propose_binomial, jax.random.fold_in(key, 1), shape, large),
    )
    count = jnp.minimum(count, n)
    return jnp.where(p > 0.5, n - count, count)


def _propose_hypergeometric(
    key: jax.Array, shape: Shape, good: Value, bad: Value, n: Value
) -> tuple[Value, Value]:
    total = jnp.maximum(good + bad, 1)
    mean = n * good / total
    variance = mean * bad / total * (total - n) / jnp.maximum(total - 1, 1)
    width = 2 * np.sqrt(2 / np.e) * jnp.sqrt(variance + 0.5) + 3 - 2 * np.sqrt(3 / np.e)
    u, v = pair(uniform, key, shape)
    k = jnp.floor(mean + 0.5 + width * (v - 0.5) / u)
    mode = jnp.floor((n + 1) * (good + 1) / (good + bad + 2))
    step = k - mode
    cells = [(mode, step), (good - mode, -step), (n - mode, -step), (bad - n + mode, step)]
    log_ratio = -sum(_log_factorial_ratio(*cell) for cell in cells)
    return k, (k < jnp.maximum(0, n - bad)) | (k > jnp.minimum(n, good)) | (2 * jnp.log(u) > log_ratio)


def hypergeometric(key: jax.Array, shape: Shape, good: Value, bad: Value, n: Value) -> Value:
    is_valid = (good >= 0) & (bad >= 0) & (n >= 0) & (n <= good + bad)
    parameters = [jnp.where(is_valid, jax.lax.stop_gradient(x), 0) for x in (good, bad, n)]
    return sample_by_rejection(_propose_hypergeometric, key, shape, parameters)
