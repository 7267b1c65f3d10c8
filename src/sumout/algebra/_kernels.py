"""The array work of pointwise terms, reductions and contractions. Each term is one cached call."""

import functools
import math

import jax
import jax.numpy as jnp

from sumout import dtypes
from sumout._base.arrays import Array, Shape
from sumout._base.semiring import all_but_each
from sumout.algebra._monoids import Monoid, Semiring, merged_last
from sumout.algebra._names import Layout, lay_out
from sumout.algebra._products import multiplier

# A contraction is a matrix product once its table has this many entries, and this many times its operands'.
_MIN_MATRIX_WORK = 2**14
_MIN_MATRIX_SIDE = 8


def common(semiring: Semiring, *arrays: Array) -> list[Array]:
    """The arrays in one dtype of the semiring."""
    dtype = dtypes.common(*arrays)
    return [semiring.cast(values.astype(dtype)) for values in arrays]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def combine(monoid: Monoid, layouts: tuple[Layout, ...], ndim: int, left: Array, right: Array) -> Array:
    """Combine entry by entry, with each operand's axes at the places, among `ndim`, in its layout."""
    return monoid.combine(lay_out(left, layouts[0], ndim), lay_out(right, layouts[1], ndim))


@functools.partial(jax.jit, static_argnums=(0, 1))
def reduce(monoid: Monoid, axes: Layout, values: Array) -> Array:
    return monoid.reduce(values, axes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def leave_one_out(monoid: Monoid, axes: Layout, values: Array) -> Array:
    """For each entry, the product of the others along the axes."""
    others = all_but_each(monoid.combine, monoid.unit, merged_last(monoid.cast(values), axes))
    others = others.reshape(*others.shape[:-1], *(values.shape[axis] for axis in axes))
    return jnp.moveaxis(others, tuple(range(-len(axes), 0)), axes)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def contract(
    semiring: Semiring, layouts: tuple[Layout, ...], shape: Shape, summed: int, left: Array, right: Array
) -> Array:
    """The product laid out in `shape` and summed over its first `summed` axes, which both operands have."""
    left, right = common(
        semiring, *(lay_out(x, at, len(shape)) for x, at in zip((left, right), layouts, strict=True))
    )
    if summed and math.prod(shape) >= max(_MIN_MATRIX_WORK, _MIN_MATRIX_SIDE * max(left.size, right.size)):
        return _as_matrices(semiring, shape, summed, left, right)
    product = semiring.times.combine(left, right)
    return semiring.sum(product, tuple(range(summed))) if summed else product


def _as_matrices(semiring: Semiring, shape: Shape, summed: int, left: Array, right: Array) -> Array:
    kept = range(summed, len(shape))
    rows = [axis for axis in kept if right.shape[axis] == 1]
    columns = [axis for axis in kept if left.shape[axis] == 1 and axis not in rows]
    batch = [axis for axis in kept if axis not in rows + columns]
    order = [*batch, *rows, *columns]
    count, inner = math.prod(shape[axis] for axis in batch), math.prod(shape[:summed])
    left, right = (x.transpose(*order, *range(summed)).reshape(count, -1, inner) for x in (left, right))
    product = multiplier(semiring, right)(left).reshape([shape[axis] for axis in order])
    return lay_out(product, tuple(axis - summed for axis in order), len(kept))
