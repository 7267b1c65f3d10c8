"""Sums and products that elimination and the algebra share. None divides, so all are exact at zero."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_tuple

from sumout._base.arrays import Array, is_known, take

type Axes = int | tuple[int, ...]
type Combine = Callable[[Array, Array], Array]


def finite_max(values: Array, axes: Axes) -> Array:
    """A shift for log-space arithmetic: the maximum where it is finite, else zero. Axes are kept."""
    axes = normalize_axis_tuple(axes, values.ndim)
    return lax.expand_dims(finite_or_zero(lax.reduce_max(lax.stop_gradient(values), axes)), axes)


def finite_or_zero(values: Array) -> Array:
    return lax.select(lax.is_finite(values), values, lax.full_like(values, 0))


def safe_log(values: Array) -> Array:
    """The logarithm, with zero derivatives at zero."""
    zero = lax.eq(values, np.zeros((), values.dtype))
    logs = lax.log(lax.select(zero, lax.full_like(values, 1), values))
    return lax.select(zero, lax.full_like(values, -np.inf), logs)


def logsumexp(values: Array, axes: Axes) -> Array:
    """Derivatives of every order are zero, not NaN, where all the terms are minus infinity."""
    axes = normalize_axis_tuple(axes, values.ndim)
    top = finite_or_zero(lax.reduce_max(lax.stop_gradient(values), axes))
    weights = lax.exp(lax.sub(values, lax.expand_dims(top, axes)))
    return lax.add(safe_log(total(weights, axes)), top)


def total(values: Array, axes: Axes) -> Array:
    """`jnp.sum` of floats. Like the rest here it uses `lax`, which traces several times faster."""
    if values.dtype.itemsize < 4:  # Narrow floats need a wider accumulator.
        return jnp.sum(values, axes)
    return lax.reduce_sum(values, normalize_axis_tuple(axes, values.ndim))


def all_but_each(combine: Combine, unit: float, values: Array, groups: Array) -> Array:
    """For each column of `values`, of (..., n), the other columns with its label in `groups` combined."""
    xp, count = np if is_known(groups) else jnp, len(groups)
    most = int(np.bincount(groups).max(initial=0)) if is_known(groups) else count
    if most < 2:
        return jnp.full_like(values, unit)
    order, units = xp.argsort(groups, stable=True), jnp.asarray(unit, values.dtype)
    values, groups = take(values, order), groups[order]
    # How many columns of its group lie to the left of each column, and to the right.
    index = np.arange(count)
    room = index - xp.searchsorted(groups, groups), xp.searchsorted(groups, groups, "right") - 1 - index

    def shifted(sides: Sequence[Array], by: Array) -> list[Array]:
        return [jnp.where(room[i] >= by, jnp.roll(sides[i], (by, -by)[i], -1), units) for i in (0, 1)]

    def doubled(power: Array, sides: list[Array]) -> list[Array]:
        """From the `2**power` nearest columns on each side, combined, to twice as many."""
        return list(map(combine, sides, shifted(sides, 1 << power)))

    sides = shifted([values, values], 1)
    left, right = lax.fori_loop(0, (most - 2).bit_length(), doubled, sides) if most > 2 else sides
    return take(combine(left, right), xp.argsort(order))
