"""The array work of pointwise terms, reductions and contractions.

Each kernel is jitted, so a term is one cached equation to trace and one dispatch to run.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from sumout import dtypes
from sumout._arrays import Array, broadcast, cut
from sumout._eliminate.products import matrix_product
from sumout._semiring import Monoid, Semiring, flatten_first
from sumout.algebra._names import Layout, lay_out

# A contraction is a matrix product once its table has this many entries, and far more than its operands.
_MIN_MATRIX_WORK = 4096


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def combine(monoid: Monoid, layouts: tuple[Layout, ...], ndim: int, left: Array, right: Array) -> Array:
    return monoid.combine(lay_out(left, layouts[0], ndim), lay_out(right, layouts[1], ndim))


@functools.partial(jax.jit, static_argnums=(0, 1))
def reduce(monoid: Monoid, axes: Layout, values: Array) -> Array:
    return monoid.reduce(values, axes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def leave_one_out(monoid: Monoid, axes: Layout, values: Array) -> Array:
    """For each entry, the product of the others along the axes. No division, so zeros are exact."""
    level, siblings = flatten_first(monoid.cast(values), axes), []
    while len(level) > 1:
        first, second = monoid.halves(level)
        siblings.append((first, second, len(level)))
        level = monoid.combine(first, second)
    others = jnp.full_like(level, monoid.unit)
    for first, second, length in reversed(siblings):
        halves = [monoid.combine(others, second), monoid.combine(others, first)]
        others = cut(lax.concatenate(halves, 0), 0, 0, length)
    others = others.reshape(*(values.shape[axis] for axis in axes), *others.shape[1:])
    return jnp.moveaxis(others, tuple(range(len(axes))), axes)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def contract(
    semiring: Semiring, layouts: tuple[Layout, ...], ndim: int, summed: int, left: Array, right: Array
) -> Array:
    """The product laid out on `ndim` axes and summed over the last `summed`, which both operands have."""
    left, right = lay_out(left, layouts[0], ndim), lay_out(right, layouts[1], ndim)
    left, right = common(semiring, left, right)
    return _sum_of_product(semiring, left, right, summed)


def common(semiring: Semiring, *arrays: Array) -> list[Array]:
    """The arrays in one dtype of the semiring."""
    dtype = dtypes.common(*arrays)
    return [semiring.cast(values.astype(dtype)) for values in arrays]


def _sum_of_product(semiring: Semiring, left: Array, right: Array, summed: int) -> Array:
    shape = jnp.broadcast_shapes(left.shape, right.shape)
    kept = len(shape) - summed
    if not summed:
        return semiring.times.combine(left, right)
    if math.prod(shape) < max(_MIN_MATRIX_WORK, 2 * max(left.size, right.size)):
        return semiring.sum(semiring.times.combine(left, right), tuple(range(kept, len(shape))))

    rows = [axis for axis in range(kept) if right.shape[axis] == 1]
    columns = [axis for axis in range(kept) if left.shape[axis] == 1 and axis not in rows]
    batch = [axis for axis in range(kept) if axis not in rows + columns]
    order = [*batch, *rows, *columns]
    count, inner = math.prod(shape[axis] for axis in batch), math.prod(shape[kept:])
    left, right = (
        broadcast(values, values.shape[:kept] + shape[kept:])
        .transpose(*order, *range(kept, len(shape)))
        .reshape(count, -1, inner)
        for values in (left, right)
    )
    product = matrix_product(semiring, left, right)
    return lay_out(product.reshape([shape[axis] for axis in order]), tuple(order), kept)
