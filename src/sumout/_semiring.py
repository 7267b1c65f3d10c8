"""Semirings, shared by elimination and the named-axis algebra."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

type Axes = int | tuple[int, ...]


def finite_max(values: Array, axes: Axes) -> Array:
    """A shift for log-space arithmetic: the maximum where it is finite, else zero. Axes are kept."""
    top = jnp.max(lax.stop_gradient(values), axes, keepdims=True, initial=-jnp.inf)
    return jnp.where(jnp.isfinite(top), top, 0)


def safe_log(values: Array) -> Array:
    """The logarithm, with zero derivatives at zero."""
    zero = values == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, values)))


def logsumexp(values: Array, axes: Axes) -> Array:
    """Derivatives of every order are zero, not NaN, where all the terms are minus infinity."""
    top = finite_max(values, axes)
    return safe_log(jnp.exp(values - top).sum(axes)) + jnp.squeeze(top, axes)


def softmax(values: Array, axes: Axes) -> Array:
    """Zeros where all the terms are minus infinity."""
    weights = jnp.exp(values - finite_max(values, axes))
    total = weights.sum(axes, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


class Semiring(NamedTuple):
    name: str
    sum: Callable[[Array, Axes], Array]


LOG = Semiring("(logaddexp, add)", logsumexp)
MAX = Semiring("(max, add)", jnp.max)
