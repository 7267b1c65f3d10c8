"""Parts for loops over small arrays, in the forms that XLA's CPU backend runs fastest."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import MAX_WRITTEN_OUT, REGISTER, Array, Shape, contract, folded, pad, reshape

# An unsigned position needs no code for negative indices.
ONE = np.uint32(1)


def summed(shape: Shape, left: Array, right: Array | None = None) -> Array:
    """The product of one or two arrays, summed down to `shape`."""
    total = folded(lax.add, shape, *([left] if right is None else [left, right]))
    if total is not None:
        return total
    return contract(left, jnp.ones((1,) * left.ndim, left.dtype) if right is None else right, shape)


def multiplier(table: Array, given: Shape, shape: Shape) -> Callable[[Array], Array]:
    """From x of the `given` shape, `summed(shape, table, x)`. The table is laid out for it once."""
    axes = [axis for axis, size in enumerate(table.shape) if shape[axis] < size]
    rows, columns = math.prod(given), math.prod(shape)
    if not (rows * columns == table.size and all(given[axis] > 1 for axis in axes)) or not axes:
        return lambda x: summed(shape, table, x)
    matrix = jnp.moveaxis(table, axes, range(len(axes))).reshape(rows, columns)
    if rows <= MAX_WRITTEN_OUT:
        matrix = lax.optimization_barrier(matrix)
        return lambda x: summed((1, columns), matrix, x.reshape(rows, 1)).reshape(shape)
    matrix = lax.optimization_barrier(pad(matrix, 1, 0, -columns % REGISTER))  # Whole registers are faster.
    return lambda x: jnp.dot(x.ravel(), matrix, precision="highest")[:columns].reshape(shape)


def once(values: Array) -> Array:
    """XLA would otherwise compute each entry again for every result that reads it."""
    return lax.optimization_barrier(values.squeeze()).reshape(values.shape)


def loop[T](body: Callable[[Array, T], T], start: T, length: int, reverse: bool = False) -> T:
    """Call `body(position, carry)` at each position. Axes of size 1 slow a loop, so it drops them."""
    leaves, tree = jax.tree.flatten(start)

    def restored(flat: list[Array]) -> T:
        return jax.tree.unflatten(
            tree, (reshape(x, like.shape) for x, like in zip(flat, leaves, strict=True))
        )

    def squeezed(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        count, flat = state
        after = body(np.uint32(length - 1) - count if reverse else count, restored(flat))
        return count + ONE, [x.squeeze() for x in jax.tree.leaves(after)]

    first = np.uint32(0), [x.squeeze() for x in leaves]
    return restored(lax.while_loop(lambda state: state[0] < np.uint32(length), squeezed, first)[1])


def accumulated(combine: Callable[[Array, Array], Array], carry: Array, values: Array) -> Array:
    """XLA updates a carry in place only in the shape in which `loop` holds it."""
    return combine(carry.squeeze(), jnp.broadcast_to(values, carry.shape).squeeze()).reshape(carry.shape)


def read(values: Array | None, position: Array, axis: int = 0) -> Array:
    """A position past the end reads the last."""
    return None if values is None else lax.dynamic_index_in_dim(values, position, axis % values.ndim, False)


def written(values: Array, position: Array, row: Array, axis: int = 0) -> Array:
    """XLA writes in place only if the loop does not also read the array."""
    return lax.dynamic_update_index_in_dim(values, row, position, axis % values.ndim)
