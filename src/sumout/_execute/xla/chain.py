"""The shape of a batch of paths, and how a smaller table is laid over a path's table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, Shape, along, cut, pad, reshape, transpose

# A running sum of more terms than this needs compensation in float32.
_MAX_FLOAT32_STEPS = 1024


@dataclass(frozen=True, eq=False)
class ChainLayout:
    """`paths` paths of `length` tables with these `axes`. Summing out axis 0 gives the next message.

    `link` gives the table axis for each axis of the message before; it has the shape
    (length, paths, axis) if it varies. Short paths start late, and `active` says where. Small tables
    are padded, and `sizes` (length, paths, axis) has their true shapes.
    """

    axes: Shape
    length: int
    paths: int
    link: np.ndarray
    active: np.ndarray | None = None
    sizes: np.ndarray | None = None

    @property
    def regular(self) -> bool:
        """Whether every position has the same layout, with no padding."""
        return self.link.ndim == 1 and self.sizes is None

    @property
    def message_shape(self) -> Shape:
        return (*self.axes[1:], self.paths)

    def drifts(self, dtype: np.dtype) -> bool:
        """Whether rounding builds up in a total that is carried from one end of a path to the other."""
        return dtype.itemsize < 8 and self.length > _MAX_FLOAT32_STEPS


class Potentials(NamedTuple):
    """The log tables are `steady + varying`, broadcast to (*axes, length, paths).

    `steady` is what positions or paths share. `varying` is full along its first axis and its last two.
    States come first so that work on them vectorises.
    """

    steady: Array
    varying: Array

    @property
    def is_timed(self) -> bool:
        """Whether `steady` varies by position, so that it is the paths that share it."""
        return self.steady.shape[-2] > 1


def if_active(active: Array | None, values: Array, otherwise: float = 0) -> Array:
    """The values, of (..., paths), on the paths that have started."""
    return values if active is None else jnp.where(active, values, otherwise)


def spread(values: Array, place: Sequence[int] | np.ndarray, axes: Shape) -> Array:
    """Move the leading axes to the table axes in `place`. The other table axes get size 1."""
    place, rest = [int(axis) for axis in place], values.shape[len(place) :]
    for source, axis in enumerate(place):
        size = 1 if axis < 0 else axes[axis]
        values = pad(
            cut(values, source, 0, min(size, values.shape[source])),
            source,
            0,
            max(0, size - values.shape[source]),
        )
    order = sorted(range(len(place)), key=place.__getitem__)
    values = transpose(values, [*order, *range(len(place), values.ndim)])
    return reshape(values, (*(n if axis in place else 1 for axis, n in enumerate(axes)), *rest))


def strides_for(place: np.ndarray, shape: Shape, axes: Shape) -> np.ndarray:
    """How far a step along each table axis moves in a flattened source of `shape`."""
    strides = np.zeros((*place.shape[:-1], len(axes)), np.int32)
    for source in range(len(shape)):
        strides += (place[..., source, None] == np.arange(len(axes))) * np.int32(
            math.prod(shape[source + 1 :])
        )
    return strides


def flat_index(strides: Array, axes: Shape) -> Array:
    """The source entry for each table entry and column, from strides of (column, axis)."""
    strides = jnp.asarray(strides)
    steps = (along(np.arange(n, dtype=np.int32), axis, len(axes) + 1) for axis, n in enumerate(axes))
    return sum(step * strides[:, axis] for axis, step in enumerate(steps))


def spread_each(values: Array, strides: Array, axes: Shape) -> Array:
    """Like `spread`, with a layout for each column. Entries in the padding are arbitrary."""
    columns = values.shape[-1]
    index = flat_index(strides, axes).reshape(-1, columns)
    return jnp.take_along_axis(values.reshape(-1, columns), index, 0, mode="clip").reshape(*axes, columns)
