"""What primitives do to axes: where elements move, which axes are reduced, and which are batch axes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from sumout._base.arrays import Shape, along, grid
from sumout._ir.primitives import CUMULATIVE, FACTORIZATIONS, READS, REDUCTIONS, WRITES
from sumout._ir.program import Step

type Axes = tuple[int, ...]


def other_axes(ndim: int, axes: Any) -> Axes:
    return tuple(axis for axis in range(ndim) if axis not in axes)


def rearrangement(step: Step) -> list[int | None] | None:
    """For a primitive that only reorders, adds or drops axes: each result axis's operand axis."""
    params, given, shape = step.eqn.params, step.operand_types[0].shape, step.result_types[0].shape
    if step.name == "broadcast_in_dim":
        dims = list(params["broadcast_dimensions"])
        return [dims.index(axis) if axis in dims else None for axis in range(len(shape))]
    if step.name == "transpose":
        return list(params["permutation"])
    if step.name in ("reshape", "squeeze") and (step.name == "squeeze" or params["dimensions"] is None):
        long = [axis for axis, size in enumerate(given) if size != 1]
        if [given[axis] for axis in long] == [size for size in shape if size != 1]:
            return [None if size == 1 else long.pop(0) for size in shape]
    return None


def reshape_coordinates(given: Shape, shape: Shape) -> list[np.ndarray]:
    """For each axis of `given`, the operand's index at every element of a reshape to `shape`.

    Each array broadcasts to `shape`, and has length 1 on the axes along which it does not vary.
    """
    coordinates = []
    for axis, size in enumerate(given):
        stride, flat = math.prod(given[axis + 1 :]), np.zeros((1,) * len(shape), int)
        cuts = {math.prod(shape[a:]) for a in range(len(shape) + 1)}
        low = max(cut for cut in cuts if stride % cut == 0)
        high = min(cut for cut in cuts if cut % (stride * size) == 0)
        for a, n in enumerate(shape):
            if size > 1 and low <= (own := math.prod(shape[a + 1 :])) < high:
                flat = flat + along(np.arange(n) * own, a, len(shape))
        coordinates.append(flat // stride % size)
    return coordinates


def coordinates(step: Step, result: int) -> list[np.ndarray]:
    """For a primitive in `MOVES`: by operand axis, where each element of one result comes from."""
    params, given, shape = step.eqn.params, step.operand_types[0].shape, step.result_types[result].shape
    if step.name == "reshape":
        order = params["dimensions"] or range(len(given))
        found = reshape_coordinates(tuple(given[axis] for axis in order), shape)
        return [found[i] for i in np.argsort(order)]
    at = grid(shape)
    if step.name == "slice":
        strides = params["strides"] or [1] * len(shape)
        return [a + b * i for a, b, i in zip(params["start_indices"], strides, at, strict=True)]
    if step.name == "rev":
        return [shape[axis] - 1 - i if axis in params["dimensions"] else i for axis, i in enumerate(at)]
    if step.name == "tile":
        return [i % size for i, size in zip(at, given, strict=True)]
    if step.name == "split":
        at[params["axis"]] += sum(params["sizes"][:result])
    else:
        at.insert(params["axis"], np.full((1,) * len(shape), result))
    return at


def named_axis(step: Step) -> int:
    return step.eqn.params["axis" if step.name == "stack" else "dimension"]


def padded_positions(step: Step) -> list[np.ndarray]:
    """For `pad`: along each result axis, the operand's position, or -1 in the padding."""
    sizes = zip(step.operand_types[0].shape, step.result_types[0].shape, strict=True)
    return [
        _undilated(np.arange(size) - low, given, interior + 1)
        for (given, size), (low, _, interior) in zip(sizes, step.eqn.params["padding_config"], strict=True)
    ]


def _undilated(position: np.ndarray, size: int, dilation: int) -> np.ndarray:
    return np.where(
        (position >= 0) & (position % dilation == 0) & (position // dilation < size), position // dilation, -1
    )


class Reach(NamedTuple):
    """How a gather or scatter indexes one operand axis: at start + `offset`, for a start in 0..`limit`."""

    start: int | None  # which column of the indices, or which index operand
    offset: np.ndarray
    limit: int


class Indexing(NamedTuple):
    """A gather or a scatter. `shape` is that of the result of the first, and the updates of the second."""

    shape: Shape
    reaches: list[Reach]
    index_axes: list[int | None] | None  # each axis's axis in the indices; None if they are scalars
    clamps: bool
    fill: Any = None

    def repeated(self, count: int) -> "Indexing":
        """The same indexing for a batch of `count` sets of indices, along a new first axis."""
        index_axes = self.index_axes
        return self._replace(
            shape=(count, *self.shape),
            reaches=[reach._replace(offset=reach.offset[None]) for reach in self.reaches],
            index_axes=None if index_axes is None else [0, *(a if a is None else a + 1 for a in index_axes)],
        )


def indexing(step: Step) -> Indexing:
    params, given = step.eqn.params, step.operand_types[0].shape
    reads = step.name in READS
    if step.name.startswith("dynamic"):
        shape = (step.result_types[0] if reads else step.operand_types[1]).shape
        reaches = [Reach(axis, offset, given[axis] - offset.size) for axis, offset in enumerate(grid(shape))]
        return Indexing(shape, reaches, None, True)
    shape = (step.result_types[0] if reads else step.operand_types[2]).shape
    window, dropped, starts, own_batch, index_batch = map(list, params["dimension_numbers"])
    outer = other_axes(len(shape), window)
    moves_with = dict(zip(other_axes(len(given), dropped + own_batch), window, strict=True))
    moves_with.update((axis, outer[i]) for axis, i in zip(own_batch, index_batch, strict=True))
    reaches = []
    for axis, size in enumerate(given):
        offset = np.zeros((1,) * len(shape), int)
        if axis in moves_with:
            offset = along(np.arange(shape[moves_with[axis]]), moves_with[axis], len(shape))
        reaches.append(Reach(starts.index(axis) if axis in starts else None, offset, size - offset.size))
    index_axes = [outer.index(axis) if axis in outer else None for axis in range(len(shape))]
    mode = params["mode"]
    clamps = mode != lax.GatherScatterMode.FILL_OR_DROP if reads else mode == lax.GatherScatterMode.CLIP
    return Indexing(shape, reaches, index_axes, clamps, params.get("fill_value"))


def scatter_sets(step: Step) -> bool:
    """Whether updates replace the operand. `x.at[i].apply(f)` is a scatter that does not."""
    if step.name != "scatter":
        return step.name == "dynamic_update_slice"
    body = step.eqn.params["update_jaxpr"]
    return body is None or body.outvars[0] is body.invars[1]


def is_plain_write(step: Step) -> bool:
    return step.name in WRITES and (step.name != "scatter" or scatter_sets(step))


def indices_and_updates[T](step: Step, others: Sequence[T]) -> tuple[Sequence[T], T]:
    """Split a write's operands after the first, which scatters and dynamic updates order differently."""
    return (others[:-1], others[-1]) if step.name.startswith("scatter") else (others[1:], others[0])


class Dot(NamedTuple):
    """A `dot_general` as a product over (batch, left, right, contracted) axes, summed over the last `count`.

    `left` and `right` give each operand's axis for each of those, or None where it has none.
    """

    left: list[int | None]
    right: list[int | None]
    count: int  # type: ignore[assignment]


def dot(step: Step) -> Dot:
    (left_sum, right_sum), (left_batch, right_batch) = step.eqn.params["dimension_numbers"]
    left = other_axes(step.operand_types[0].ndim, (*left_sum, *left_batch))
    right = other_axes(step.operand_types[1].ndim, (*right_sum, *right_batch))
    return Dot(
        [*left_batch, *left, *[None] * len(right), *left_sum],
        [*right_batch, *[None] * len(left), *right, *right_sum],
        len(left_sum),
    )


def right_hand_sides(step: Step) -> int:
    """For `triangular_solve`: the axis of the second operand along which systems share the matrix."""
    return step.operand_types[1].ndim - (1 if step.eqn.params["left_side"] else 2)


def worked_axes(step: Step) -> Axes:
    """The axes of a reduction or a cumulative operation."""
    params = step.eqn.params
    return tuple(params["axes"]) if "axes" in params else (params["axis"],)


def runs_backwards(step: Step) -> bool:
    return step.eqn.params["reverse"]


def lanes(step: Step) -> tuple[Axes, Axes] | None:
    """The batch axes of the operands and of the results: no element reads another along them."""
    params, ndim = step.eqn.params, step.operand_types[0].ndim
    if step.name in REDUCTIONS or step.name in ("reduce_xor", "argmax", "argmin"):
        kept = other_axes(ndim, params["axes"])
        return kept, tuple(range(len(kept)))
    if step.name in CUMULATIVE or step.name in ("sort", "top_k"):
        kept = other_axes(ndim, [params["dimension" if step.name == "sort" else "axis"] % ndim])
    elif step.name in FACTORIZATIONS:
        kept = tuple(range(ndim - 2))
    elif step.name in ("lu_pivots_to_permutation", "tridiagonal_solve"):
        kept = tuple(range(ndim - 1))
    elif step.name == "fft":
        kept = tuple(range(ndim - len(params["fft_lengths"])))
    elif step.name == "bitcast_convert_type":
        kept = tuple(range(min(ndim, step.result_types[0].ndim)))
    else:
        return None
    return kept, kept


def window_positions(step: Step) -> list[np.ndarray]:
    """For `reduce_window_*`: by axis, the operand's position for (result, window) positions, or -1."""
    keys = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    sizes = (step.operand_types[0].shape, step.result_types[0].shape)
    return [_window(*row) for row in zip(*sizes, *(step.eqn.params[key] for key in keys), strict=True)]


def _window(given: int, size: int, width: int, stride: int, padding: Any, base: int, own: int) -> np.ndarray:
    return _undilated(np.arange(size)[:, None] * stride + np.arange(width) * own - padding[0], given, base)


class Convolution(NamedTuple):
    """Axes in the orders (batch, feature, *space), (out, in, *space) and (batch, feature, *space)."""

    signal: Axes
    kernel: Axes
    result: Axes
    positions: list[np.ndarray]
    feature_groups: int
    batch_groups: int


def convolution(step: Step) -> Convolution:
    params, (given, filters) = step.eqn.params, step.operand_types
    signal, kernel, result = params["dimension_numbers"]
    rows = zip(
        [given.shape[axis] for axis in signal[2:]],
        [step.result_types[0].shape[axis] for axis in result[2:]],
        [filters.shape[axis] for axis in kernel[2:]],
        *(params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")),
        strict=True,
    )
    groups = params["feature_group_count"], params["batch_group_count"]
    return Convolution(signal, kernel, result, [_window(*row) for row in rows], *groups)


class SortedSearch(NamedTuple):
    """Both operands start with the batch axes, and the first is sorted along `axis`."""

    axis: int
    batch_axes: int
    from_right: bool


def sorted_search(step: Step) -> SortedSearch | None:
    """None unless the step is a `searchsorted`."""
    operation = step.eqn.params["_prim"] if step.name == "call_hi_primitive" else None
    if operation is None or type(operation).__name__ != "SearchSorted":
        return None
    return SortedSearch(operation.dimension, operation.batch_dims, operation.side == "right")
