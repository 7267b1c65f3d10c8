"""The array work of pointwise terms, reductions and contractions.

A kernel is written once, on the operations of its first argument. Traced floats get those of `Equations`,
and other arrays those of `_Arrays` under `jit`. Either way a term is one cached call.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import lax

from sumout import dtypes
from sumout._base.arrays import Array, Shape, cut
from sumout._base.semiring import Monoid, Semiring
from sumout.algebra import _equations as equations
from sumout.algebra._equations import COMBINES, REDUCES, resized
from sumout.algebra._names import Layout, lay_out
from sumout.algebra._products import matrix_product

# A contraction is a matrix product once its table has this many entries, and this many times its operands'.
_MIN_MATRIX_WORK = 2**14
_MIN_MATRIX_SIDE = 8


class _Arrays:
    """The operations of `Equations`, for any monoid and any arrays."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype

    reshape = staticmethod(lax.reshape)
    transpose = staticmethod(lax.transpose)
    lay_out = staticmethod(lay_out)
    cut = staticmethod(cut)

    def join(self, first: Array, second: Array, axis: int) -> Array:
        return lax.concatenate([first, second], axis)

    def unit(self, monoid: Monoid, shape: Shape) -> Array:
        return lax.full(shape, monoid.unit, self.dtype)

    def combine(self, monoid: Monoid, left: Array, right: Array) -> Array:
        return monoid.combine(left, right)

    def reduce(self, monoid: Monoid, values: Array, axes: Layout) -> Array:
        return monoid.reduce(values, axes)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_arrays(
    kernel: Callable[..., Array],
    options: tuple[Hashable, ...],
    domain: Monoid | Semiring | None,
    *arrays: Array,
) -> Array:
    """`domain` casts the arrays first."""
    cast = arrays if domain is None else common(domain, *arrays)
    return kernel(_Arrays(cast[0].dtype), *options, *cast)


def combine(monoid: Monoid, layouts: tuple[Layout, ...], ndim: int, left: Array, right: Array) -> Array:
    if monoid in COMBINES and equations.suit(left, right):
        return equations.call(_combine, (monoid, layouts, ndim), left, right)
    return _on_arrays(_combine, (monoid, layouts, ndim), None, left, right)


def _combine(on: Any, monoid: Monoid, layouts: tuple[Layout, ...], ndim: int, left: Any, right: Any) -> Any:
    return on.combine(monoid, on.lay_out(left, layouts[0], ndim), on.lay_out(right, layouts[1], ndim))


def reduce(monoid: Monoid, axes: Layout, values: Array) -> Array:
    if monoid in REDUCES and equations.suit(values):
        return equations.call(_reduce, (monoid, axes), values)
    return _on_arrays(_reduce, (monoid, axes), None, values)


def _reduce(on: Any, monoid: Monoid, axes: Layout, values: Any) -> Any:
    return on.reduce(monoid, values, axes)


def leave_one_out(monoid: Monoid, axes: Layout, values: Array) -> Array:
    """For each entry, the product of the others along the axes. No division, so zeros are exact."""
    if monoid in COMBINES and equations.suit(values):
        return equations.call(_leave_one_out, (monoid, axes), values)
    return _on_arrays(_leave_one_out, (monoid, axes), monoid, values)


def _leave_one_out(on: Any, monoid: Monoid, axes: Layout, values: Any) -> Any:
    """Multiply halves up a tree, and hand each half the product of its siblings on the way down."""
    shape, axis = values.shape, min(axes)
    later = [other for other in range(axis, len(shape)) if other not in axes]
    order, length = [*range(axis), *sorted(axes), *later], math.prod(shape[each] for each in axes)
    moved = on.transpose(values, order)
    single = (*shape[:axis], 1, *(shape[other] for other in later))
    level, siblings = on.reshape(moved, resized(single, axis, length)), []
    while length > 1:
        half = (length + 1) // 2
        first, second = on.cut(level, axis, 0, half), on.cut(level, axis, half, length)
        if length % 2:
            second = on.join(second, on.unit(monoid, single), axis)
        siblings.append((first, second, length))
        level, length = on.combine(monoid, first, second), half
    others = on.unit(monoid, level.shape)
    for first, second, length in reversed(siblings):
        others = on.join(on.combine(monoid, others, second), on.combine(monoid, others, first), axis)
        others = on.cut(others, axis, 0, length)
    return on.transpose(on.reshape(others, moved.shape), sorted(range(len(order)), key=order.__getitem__))


def contract(
    semiring: Semiring, layouts: tuple[Layout, ...], shape: Shape, summed: int, left: Array, right: Array
) -> Array:
    """The product laid out in `shape` and summed over its first `summed` axes, which both operands have."""
    options, largest = (semiring, layouts, len(shape), summed), max(map(math.prod, (left.shape, right.shape)))
    if summed and math.prod(shape) >= max(_MIN_MATRIX_WORK, _MIN_MATRIX_SIDE * largest):
        return _as_matrices(*options, left, right)
    if semiring.times in COMBINES and semiring.plus in REDUCES and equations.suit(left, right):
        return equations.call(_contract, options, left, right)
    return _on_arrays(_contract, options, semiring, left, right)


def _contract(
    on: Any, semiring: Semiring, layouts: tuple[Layout, ...], ndim: int, summed: int, left: Any, right: Any
) -> Any:
    product = _combine(on, semiring.times, layouts, ndim, left, right)
    if not (axes := tuple(range(summed))):
        return product
    return semiring.sum(product, axes) if 0 in product.shape else on.reduce(semiring.plus, product, axes)


def common(domain: Monoid | Semiring, *arrays: Array) -> list[Array]:
    """The arrays in one dtype of the monoid or semiring."""
    dtype = dtypes.common(*arrays)
    return [domain.cast(values.astype(dtype)) for values in arrays]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _as_matrices(
    semiring: Semiring, layouts: tuple[Layout, ...], ndim: int, summed: int, left: Array, right: Array
) -> Array:
    left, right = common(semiring, lay_out(left, layouts[0], ndim), lay_out(right, layouts[1], ndim))
    shape, kept = np.broadcast_shapes(left.shape, right.shape), range(summed, ndim)
    rows = [axis for axis in kept if right.shape[axis] == 1]
    columns = [axis for axis in kept if left.shape[axis] == 1 and axis not in rows]
    batch = [axis for axis in kept if axis not in rows + columns]
    order = [*batch, *rows, *columns]
    count, inner = math.prod(shape[axis] for axis in batch), math.prod(shape[:summed])
    left, right = (x.transpose(*order, *range(summed)).reshape(count, -1, inner) for x in (left, right))
    product = matrix_product(semiring, left, right).reshape([shape[axis] for axis in order])
    return lay_out(product, tuple(axis - summed for axis in order), len(kept))
