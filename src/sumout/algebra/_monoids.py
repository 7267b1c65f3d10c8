"""Monoids and semirings on arrays, and the built-in ones."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from sumout import dtypes
from sumout._base.semiring import Axes, Combine, finite_or_zero, logsumexp, safe_log


def logaddexp(left: Array, right: Array) -> Array:
    """`logsumexp` of two arrays that broadcast, with the same derivatives at minus infinity."""
    top = finite_or_zero(lax.stop_gradient(dtypes.as_float(jnp.maximum(left, right))))
    return safe_log(jnp.exp(left - top) + jnp.exp(right - top)) + top


@dataclass(frozen=True, eq=False)
class Monoid:
    """An associative and commutative operation with a unit.

    `cast` gives an array a dtype that holds the unit and any total. `reducer` is a faster way to
    combine along axes than in pairs.
    """

    name: str
    combine: Combine
    unit: float
    cast: Callable[[Array], Array] = dtypes.as_float
    reducer: Callable[[Array, Axes], Array] | None = None

    def reduce(self, values: Array, axes: Axes) -> Array:
        values = self.cast(values)
        if self.reducer is not None:
            return self.reducer(values, axes)
        values = merged_last(values, axes)
        while (length := values.shape[-1]) != 1:
            units = jnp.full((*values.shape[:-1], length % 2 if length else 2), self.unit, values.dtype)
            values = self.combine(*jnp.split(jnp.concatenate([values, units], -1), 2, -1))
        return values[..., 0]


def merged_last(values: Array, axes: Axes) -> Array:
    """Move the axes to the end, as one."""
    axes = (axes,) if isinstance(axes, int) else axes
    values = jnp.moveaxis(values, axes, tuple(range(-len(axes), 0)))
    return lax.collapse(values, values.ndim - len(axes))


def widen(values: Array) -> Array:
    """Bools and narrow integers as the default integer, so that arithmetic treats them as numbers."""
    if dtypes.is_integral(values.dtype) and values.dtype != dtypes.default_int():
        return dtypes.convert(values, dtypes.default_int())
    return values


def _inexact(values: Array) -> Array:
    return values if dtypes.is_inexact(values.dtype) else dtypes.as_float(values)


def _on_numbers(combine: Combine) -> Combine:
    return lambda left, right: combine(widen(left), widen(right))


def _truth(values: Array) -> Array:
    return dtypes.convert(values, bool)


ADD = Monoid("add", _on_numbers(jnp.add), 0.0, _inexact, jnp.sum)
MUL = Monoid("mul", _on_numbers(jnp.multiply), 1.0, _inexact, jnp.prod)
LOGADDEXP = Monoid("logaddexp", logaddexp, -math.inf, reducer=logsumexp)
MAXIMUM = Monoid(
    "max", _on_numbers(jnp.maximum), -math.inf, reducer=functools.partial(jnp.max, initial=-math.inf)
)
MINIMUM = Monoid(
    "min", _on_numbers(jnp.minimum), math.inf, reducer=functools.partial(jnp.min, initial=math.inf)
)
OR = Monoid("or_", jnp.logical_or, False, _truth, jnp.any)
AND = Monoid("and_", jnp.logical_and, True, _truth, jnp.all)


@dataclass(frozen=True, eq=False)
class Semiring:
    """Two monoids, of which `times` distributes over `plus`.

    `zero` is the unit of `plus` among the semiring's values, which are only those at or above it if it
    is `nonnegative`. `to_log` turns a value into the log weight that sampling and decoding read.
    """

    plus: Monoid
    times: Monoid
    zero: float
    to_log: Callable[[Array], Array] | None = None
    nonnegative: bool = False

    @property
    def name(self) -> str:
        return f"({self.plus.name}, {self.times.name})"

    @property
    def one(self) -> float:
        return self.times.unit

    def cast(self, values: Array) -> Array:
        return self.times.cast(self.plus.cast(values))

    def sum(self, values: Array, axes: Axes) -> Array:
        result = self.plus.reduce(values, axes)
        return result if values.size or not result.size else jnp.full_like(result, self.zero)


def _log_of_weight(values: Array) -> Array:
    return safe_log(dtypes.as_float(values))


REAL = Semiring(ADD, MUL, 0.0, _log_of_weight)
LOG = Semiring(LOGADDEXP, ADD, -math.inf, dtypes.as_float)
MAX = Semiring(MAXIMUM, ADD, -math.inf, dtypes.as_float)
MIN = Semiring(MINIMUM, ADD, math.inf, lambda values: -dtypes.as_float(values))
MAX_MUL = Semiring(MAXIMUM, MUL, 0.0, _log_of_weight, nonnegative=True)
BOOLEAN = Semiring(OR, AND, False, lambda values: _log_of_weight(_truth(values)))
