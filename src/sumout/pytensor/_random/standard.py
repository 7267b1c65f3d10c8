"""Continuous draws in float64 from which the distributions are built.

Each function returns an array of `shape`, to which its parameters broadcast.
"""

from collections.abc import Callable
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Shape
from sumout.pytensor._random.rejection import LANES, sample_by_rejection
from sumout.pytensor._values import Value, is_concrete

# Below this many draws the time to compile another kernel matters more.
_WORTH_STORING = 1024


def stored(array: Value) -> Value:
    """XLA would otherwise compute the array again in each kernel that reads it, random bits and all."""
    return jax.lax.optimization_barrier(array) if array.size >= _WORTH_STORING else array


def uniform(key: jax.Array, shape: Shape) -> Value:
    """Strictly between 0 and 1, so that its logarithm and its complement's are finite."""
    return jax.random.uniform(key, shape, np.float64) + 2.0**-53


def normal(key: jax.Array, shape: Shape) -> Value:
    return np.sqrt(2) * jax.lax.erf_inv(2 * stored(uniform(key, shape)) - 1)


def exponential(key: jax.Array, shape: Shape) -> Value:
    return -jnp.log(stored(uniform(key, shape)))


def pair(draw: Callable[[jax.Array, Shape], Value], key: jax.Array, shape: Shape) -> list[Value]:
    """Two independent arrays. XLA does not vectorize the halves of one draw of twice the size."""
    return [stored(draw(part, shape)) for part in jax.random.split(key)]


def _propose_gamma(key: jax.Array, shape: Shape, alpha: Value) -> tuple[Value, Value]:
    """Marsaglia and Tsang's method, for alpha of at least 1."""
    first, second = jax.random.split(key)
    x, d = stored(normal(first, shape)), alpha - 1 / 3
    t = x / jnp.sqrt(9 * d)
    log_ratio = x * x / 2 + d * (3 * jnp.log1p(t) - t * (3 + t * (3 + t)))
    return d * (1 + t) ** 3, (t <= -1) | (-exponential(second, shape) > log_ratio)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _gamma_from_one(key: jax.Array, shape: Shape, alpha: Value) -> Value:
    return sample_by_rejection(_propose_gamma, key, shape, [alpha])


@_gamma_from_one.defjvp
def _gamma_jvp(
    shape: Shape, primals: tuple[Value, Value], tangents: tuple[Value, Value]
) -> tuple[Value, Value]:
    key, alpha = primals
    draws = _gamma_from_one(key, shape, alpha)
    return draws, jax.lax.random_gamma_grad(jnp.broadcast_to(alpha, shape), draws) * tangents[1]


def _gamma_parts(key: jax.Array, shape: Shape, alpha: Value) -> tuple[Value, Value]:
    """A gamma draw as a factor and the logarithm of another, which would underflow for a small alpha."""
    if is_concrete(alpha) and np.all(alpha >= 1):
        return _gamma_from_one(key, shape, alpha), 0.0
    first, second = jax.random.split(key)
    is_small = alpha < 1
    boosted = jnp.where(is_small, jnp.abs(alpha) + 1, alpha)  # An invalid alpha must not stall the loop.
    return _gamma_from_one(first, shape, boosted), jnp.where(is_small, -exponential(second, shape) / alpha, 0)


def gamma(key: jax.Array, shape: Shape, alpha: Value) -> Value:
    factor, logarithm = _gamma_parts(key, shape, alpha)
    return factor * jnp.exp(logarithm)


def log_gamma(key: jax.Array, shape: Shape, alpha: Value) -> Value:
    factor, logarithm = _gamma_parts(key, shape, alpha)
    return jnp.log(factor) + logarithm


def beta_log_odds(key: jax.Array, shape: Shape, a: Value, b: Value) -> Value:
    if prod(shape) > LANES:
        first, second = jax.random.split(key)
        return log_gamma(first, shape, a) - log_gamma(second, shape, b)
    # For few draws the time to compile matters more, and one loop for both halves it.
    both = jnp.stack(jnp.broadcast_arrays(a, b, jnp.zeros(shape))[:2])
    first, second = log_gamma(key, (2, *shape), both)
    return first - second


def beta(key: jax.Array, shape: Shape, a: Value, b: Value) -> Value:
    return jax.nn.sigmoid(beta_log_odds(key, shape, a, b))
