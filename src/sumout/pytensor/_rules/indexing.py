"""Reads and writes by index. JAX clamps or drops an index out of bounds, so each one is checked."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.basic import Choose, PermuteRowElements
from pytensor.tensor.extra_ops import RavelMultiIndex, UnravelIndex
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)

from sumout import dtypes
from sumout.pytensor._lower.ops import GetWindow, SetWindow, WindowBounds
from sumout.pytensor._registry import Conversion, converts, plans
from sumout.pytensor._rules.elemwise import forbid_runtime_broadcast
from sumout.pytensor._trace import Call, NeedsHostError
from sumout.pytensor._values import Value, cast, integers, is_concrete, namespace

# XLA evaluates a scatter of constants while it compiles, which takes seconds for the buffer of a scan.
_LARGEST_FOLDED_SCATTER = 2**12


@plans(Subtensor, AdvancedSubtensor, IncSubtensor, AdvancedIncSubtensor)
def plan_indexing(node: Apply) -> Conversion:
    reads = isinstance(node.op, Subtensor | AdvancedSubtensor)
    positions = range(1 if reads else 2, len(node.inputs))
    bounds, masks = [], []
    for entry in unflatten_index_variables(positions, node.op.idx_list):
        if isinstance(entry, slice):
            bounds += [i for i in (entry.start, entry.stop, entry.step) if i is not None]
        elif node.inputs[entry].type.dtype == "bool":
            masks.append(entry)
    return Conversion(_read if reads else _write, (*bounds, *masks), static_is_data=bool(masks))


def _in_bounds(call: Call, index: Value, length: int, axis: int) -> Value:
    index = cast(index, np.int64)
    which = f"index {index}" if is_concrete(index) and index.ndim == 0 else "an index"
    error = IndexError(f"{which} is out of bounds for axis {axis} with size {length}")
    return call.check(index, [(index >= -length) & (index < length)], error)


def _indices(call: Call, x: Value, inputs: Sequence[Value]) -> tuple[Any, ...]:
    """The Op's index into `x`, from its index inputs, with each entry checked against its axis."""
    entries = unflatten_index_variables(inputs, call.op.idx_list)
    arrays = [entry for entry in entries if not isinstance(entry, slice) and entry.dtype != bool]
    selects_nothing = any(array.size == 0 for array in arrays)  # NumPy then checks scalars only.
    found: list[Any] = []
    axis = 0
    for entry in entries:
        if isinstance(entry, slice):
            found.append(slice(*(n if n is None else int(n) for n in (entry.start, entry.stop, entry.step))))
        elif entry.dtype == bool:
            if entry.shape != x.shape[axis : axis + entry.ndim]:
                raise IndexError(
                    f"boolean index of shape {entry.shape} did not match indexed array {x.shape}"
                )
            found.append(entry)
            axis += entry.ndim - 1
        else:
            index = entry if selects_nothing and entry.ndim else _in_bounds(call, entry, x.shape[axis], axis)
            is_alone = sum(not isinstance(other, slice) for other in entries) == 1
            found.append(_simplest(index, x.shape[axis], is_alone))
        axis += 1
    return tuple(found)


def _simplest(index: Value, length: int, is_alone: bool) -> Any:
    """A known index in the form that is cheapest to compile and to run."""
    if not is_concrete(index) or index.size == 0 or not -length <= index.min() <= index.max() < length:
        return jnp.asarray(index)
    if index.ndim == 0:
        return int(index)
    index = cast(index, np.int64) % length
    if is_alone and index.ndim == 1 and (np.diff(index) == 1).all():
        return slice(int(index[0]), int(index[-1]) + 1)
    return index.astype(np.int32) if length < 2**31 else index


def _read(call: Call, x: Value, *inputs: Value) -> Value:
    return jnp.asarray(x)[_indices(call, x, inputs)]


def _is_block(indices: Sequence[Any]) -> bool:
    return all(isinstance(index, slice) and index.step in (None, 1) for index in indices)


def _takes_everything(x: Value, indices: Sequence[Any]) -> bool:
    pairs = zip(x.shape, indices, strict=False)
    return all(isinstance(index, slice) and len(range(n)[index]) == n for n, index in pairs)


def _set_block(x: Value, y: Value, indices: Sequence[slice]) -> Value:
    padded = [*indices, *[slice(None)] * (x.ndim - len(indices))]
    spans = [range(n)[index] for n, index in zip(x.shape, padded, strict=True)]
    block = jnp.broadcast_to(y, [len(span) for span in spans])
    return jax.lax.dynamic_update_slice(x, block, [span.start for span in spans])


def _write(call: Call, x: Value, y: Value, *inputs: Value) -> Value:
    op, indices = call.op, _indices(call, x, inputs)
    if isinstance(op, AdvancedIncSubtensor) and op.idx_list == (0,):
        index = inputs[0]
        if index.ndim == 1 and index.dtype != bool:
            forbid_runtime_broadcast(call.node.inputs[1].type.shape, y.shape, (len(index), *x.shape[1:]))
    if op.set_instead_of_inc and _is_block(indices):
        return _set_block(x, cast(y, x.dtype), indices)
    if x.size > _LARGEST_FOLDED_SCATTER and (is_concrete(y) or not call.trace.standalone):
        y = jax.lax.optimization_barrier(y)
    if op.set_instead_of_inc:
        return jnp.asarray(x).at[indices].set(cast(y, x.dtype))
    if dtypes.is_integral(x.dtype) and dtypes.is_inexact(y.dtype):
        raise NeedsHostError("Adding floats into an array of integers rounds at each step. Cast one of them.")
    x, y = jnp.asarray(x), cast(y, x.dtype)
    if _takes_everything(x, indices):  # jaxlib 0.11.2 aborts on some scatters that have no indices.
        return x + jnp.broadcast_to(y, x.shape)[indices]
    if getattr(op, "ignore_duplicates", False):
        return x.at[indices].set(x[indices] + y)
    return x.at[indices].max(y) if x.dtype == bool else x.at[indices].add(y)


@converts(WindowBounds, static=slice(None))
def _window_bounds(call: Call, *inputs: Value) -> Value:
    raise NeedsHostError("The bounds of a window are clipped on the host.")


@converts(GetWindow, static=[2])
def _window(call: Call, x: Value, start: Value, width: Value) -> Value:
    axis, size = call.op.axis, max(int(width), 0)
    length = x.shape[axis]
    if not call.op.clipped:
        if is_concrete(start):
            return x[(*[slice(None)] * axis, slice(int(start), int(start + width)))]
        # Both bounds count from the same end, and neither is clipped.
        stop = start + int(width)
        fits = ((start >= 0) & (stop >= 0) & (stop <= length)) | (
            (start >= -length) & (start < 0) & (stop < 0)
        )
        error = NeedsHostError(
            f"A slice of length {size} at a traced position does not fit an axis of length {length}, and "
            "clipping it would change a shape. Pad the array, or make the position concrete."
        )
        start = call.check(start, [fits], error)
    return jax.lax.dynamic_slice_in_dim(x, start, min(size, length), axis)


@converts(SetWindow)
def _set_window(call: Call, x: Value, block: Value, start: Value, width: Value) -> Value:
    return jax.lax.dynamic_update_slice_in_dim(x, cast(block, x.dtype), start, call.op.axis)


def _by_mode(call: Call, index: Value, length: int, error: Exception) -> Value:
    index = cast(index, np.int64)
    if call.op.mode == "raise":
        return call.check(index, [(index >= 0) & (index < length)], error)
    return index % length if call.op.mode == "wrap" else namespace(index).clip(index, 0, length - 1)


@converts(Choose)
def _choose(call: Call, index: Value, choices: Value) -> Value:
    index = _by_mode(call, index, len(choices), ValueError("invalid entry in choice array"))
    shape = np.broadcast_shapes(index.shape, choices.shape[1:])
    choices = jnp.broadcast_to(jnp.moveaxis(choices, 0, -1), (*shape, len(choices)))
    return jnp.take_along_axis(choices, jnp.broadcast_to(index, shape)[..., None], -1)[..., 0]


@converts(UnravelIndex, static=[1])
def _unravel_index(call: Call, index: Value, lengths: Value) -> list[Value]:
    shape, index = integers(lengths), cast(index, np.int64)
    error = ValueError(f"an index is out of bounds for array with size {prod(shape)}")
    index = call.check(index, [(index >= 0) & (index < prod(shape))], error)
    step = 1 if call.op.order == "C" else -1
    return list(jnp.unravel_index(index, shape[::step])[::step])


@converts(RavelMultiIndex, static=[-1])
def _ravel_multi_index(call: Call, *inputs: Value) -> Value:
    shape, error = integers(inputs[-1]), ValueError("invalid entry in coordinates array")
    indices = [_by_mode(call, index, n, error) for index, n in zip(inputs[:-1], shape, strict=True)]
    return jnp.ravel_multi_index(indices, shape, mode="clip", order=call.op.order)


@converts(PermuteRowElements)
def _permute_rows(call: Call, x: Value, order: Value) -> Value:
    x, order = jnp.broadcast_arrays(x, _in_bounds(call, order, x.shape[-1], x.ndim - 1))
    if call.op.inverse:
        return jnp.put_along_axis(jnp.zeros_like(x), order, x, -1, inplace=False)
    return jnp.take_along_axis(x, order, -1)
