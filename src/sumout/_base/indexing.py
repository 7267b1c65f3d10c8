"""Read and add at known indices along the last axis, by slices and padding where those will do."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import (
    MIN_TUNED,
    Array,
    Shape,
    broadcast,
    cut,
    for_totals,
    is_known,
    pad,
    reshape,
    sum_axes,
    transpose,
)
from sumout._base.labels import numbered, ranks

# A scatter adds its terms one by one, which drifts in float32 if more than this many meet.
_MAX_SCATTERED = 64


def affine_form(index: np.ndarray) -> tuple[int, list[int]] | None:
    """The start and strides of an index that steps evenly along each axis."""
    if index.size == 0:
        return None
    start = int(index.flat[0])
    strides = [int(cut(index, a, 1, 2).flat[0]) - start if n > 1 else 0 for a, n in enumerate(index.shape)]
    if int(index.flat[-1]) != start + sum(s * (n - 1) for s, n in zip(strides, index.shape, strict=True)):
        return None
    # From the last axis on, each is checked within the first row of those before it.
    for axis in reversed(range(index.ndim)):
        if not (np.diff(index[(0,) * axis], axis=0) == strides[axis]).all():
            return None
    return start, strides


def strided(values: Array, shape: Shape, start: int, strides: Sequence[int]) -> Array | None:
    """Read the last axis at even steps by slicing and reshaping; None if the steps overlap."""
    lead = values.shape[:-1]
    moving = sorted((a for a, n in enumerate(shape) if n > 1 and strides[a]), key=lambda a: -abs(strides[a]))
    backwards = [a for a in moving if strides[a] < 0]
    start += sum((shape[a] - 1) * strides[a] for a in backwards)
    extent = 1
    for a in reversed(moving):
        if abs(strides[a]) < extent:
            return None
        extent += (shape[a] - 1) * abs(strides[a])
    for a in moving:
        stride = abs(strides[a])
        extent -= (shape[a] - 1) * stride
        first = start - start % stride if start % stride + extent <= stride else start
        values = pad(values, -1, 0, max(0, first + shape[a] * stride - values.shape[-1]))
        values = cut(values, -1, first, first + shape[a] * stride)
        values, start = reshape(values, (*values.shape[:-1], shape[a], stride)), start - first
    values = reshape(cut(values, -1, start, start + 1), values.shape[:-1])
    values = transpose(values, [*range(len(lead)), *(len(lead) + int(i) for i in np.argsort(moving))])
    values = reshape(values, (*lead, *(n if a in moving else 1 for a, n in enumerate(shape))))
    if backwards:
        values = lax.rev(values, [len(lead) + a for a in backwards])
    return broadcast(values, (*lead, *shape))


def take(values: Array, index: Array) -> Array:
    """`values[..., index]` for an index that is in range. A slice is far cheaper than a gather."""
    if is_known(index):
        if is_known(values):
            return np.asarray(values[..., index])
        if index.size == 0:
            return jnp.zeros((*values.shape[:-1], *index.shape), values.dtype)
        form = affine_form(index)
        view = None if form is None else strided(values, index.shape, *form)
        if view is not None:
            return view
        index = index.astype(index_dtype(values.shape[-1]), copy=False)
    return jnp.asarray(values).at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def index_dtype(size: int) -> type:
    return np.int32 if size < 2**31 else np.int64


def sum_into(values: Array, columns: np.ndarray, targets: np.ndarray, shape: Shape) -> Array:
    """Zeros of `shape`, after the leading axes, with `values[..., columns]` added at the flat `targets`."""
    lead, size = values.shape[:-1], math.prod(shape)
    if is_known(values):
        result = np.zeros((size, *lead), for_totals(values.dtype))
        np.add.at(result, targets, np.moveaxis(values[..., columns], -1, 0).astype(result.dtype, copy=False))
        return np.moveaxis(result, 0, -1).reshape(*lead, *shape).astype(values.dtype, copy=False)
    if size == 1:
        return reshape(sum_axes(take(values, columns), [len(lead)]), (*lead, *shape))
    source = np.full(size, -1)
    source[targets] = columns
    source = source.reshape(shape)
    if np.count_nonzero(source >= 0) == len(targets) > 0:
        return _placed(values, source)
    sums = _scattered(jnp.moveaxis(take(values, columns), -1, 0), targets, size)
    if values.size >= MIN_TUNED:  # So that the transpose gathers from memory, and does not compute each time.
        sums = lax.optimization_barrier(sums.ravel()).reshape(sums.shape)
    return reshape(jnp.moveaxis(sums, 0, -1), (*lead, *shape))


def _scattered(rows: Array, targets: np.ndarray, size: int) -> Array:
    """For each of `size` targets, the sum of its rows. Long float32 sums go by way of subtotals."""
    if rows.dtype == np.float32 and np.bincount(targets).max(initial=0) > _MAX_SCATTERED:
        first, subtotal = numbered([targets, ranks(targets) // _MAX_SCATTERED])
        return _scattered(_scattered(rows, subtotal, len(first)), targets[first], size)
    return jax.ops.segment_sum(rows, targets.astype(index_dtype(size)), size, mode="promise_in_bounds")


def _placed(values: Array, source: np.ndarray) -> Array:
    """`values[..., source]`, with zero where the source is -1."""
    shape, bounds = source.shape, []
    for axis in range(source.ndim):
        used = np.flatnonzero((source >= 0).any(tuple(a for a in range(source.ndim) if a != axis)))
        bounds.append((int(used[0]), int(used[-1]) + 1))
        source = cut(source, axis, *bounds[-1])
    if (source < 0).any():
        values, source = pad(values, -1, 0, 1), np.where(source < 0, values.shape[-1], source)
    result = take(values, source)
    for axis, (start, stop) in enumerate(bounds):
        result = pad(result, axis - len(shape), start, shape[axis] - stop)
    return result
