"""Array helpers that use NumPy on known values and stage the cheapest JAX operation on traced ones."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
from jax import lax

type Array = Any  # a NumPy array, or a JAX array or tracer
type Shape = tuple[int, ...]

# Multiplying and summing beats a matrix product below this many multiplications.
_MIN_DOT_WORK = 1024
# XLA fuses a sum that is written out term by term, and runs a short `reduce` several times slower.
MAX_WRITTEN_OUT = 16
# Smaller arrays than this do not repay the longer compilation of such forms.
MIN_TUNED = 2**14
# The float64s in one of the vector registers that XLA uses.
REGISTER = 4
# Rows with more columns than this are cheaper to sort whole than to number column by column.
_MAX_LOOPED_COLUMNS = 64
# A scatter adds its terms one by one, which drifts in float32 if more than this many meet.
_MAX_SCATTERED = 64


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """JAX's strict modes are checks on the user's code, which is traced before this applies."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def is_known(values: Array) -> bool:
    return isinstance(values, np.ndarray | np.generic)


def reshape(values: Array, shape: Sequence[int]) -> Array:
    return values if values.shape == tuple(shape) else values.reshape(shape)


def transpose(values: Array, order: Sequence[int]) -> Array:
    return values if list(order) == sorted(order) else values.transpose(order)


def broadcast(values: Array, shape: Sequence[int]) -> Array:
    if values.shape == tuple(shape):
        return values
    return (np if is_known(values) else jnp).broadcast_to(values, shape)


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    if len(parts) == 1:
        return parts[0]
    return (np if all(map(is_known, parts)) else jnp).concatenate(parts, axis)


def cut(values: Array, axis: int, start: int, stop: int) -> Array:
    if start == 0 and stop == values.shape[axis]:
        return values
    if is_known(values):
        return values[(slice(None),) * (axis % values.ndim) + (slice(start, stop),)]
    return lax.slice_in_dim(values, start, stop, axis=axis)


def pad(values: Array, axis: int, before: int, after: int) -> Array:
    """Add zeros at the ends of one axis."""
    if before == after == 0:
        return values
    widths = [(0, 0, 0)] * values.ndim
    widths[axis] = (before, after, 0)
    if is_known(values):
        return np.pad(values, [width[:2] for width in widths])
    return lax.pad(values, np.zeros((), values.dtype), widths)


def for_totals(dtype: np.dtype) -> np.dtype:
    """NumPy adds most sums term by term, which drifts in float32."""
    return np.dtype(np.float64) if dtype == np.float32 else dtype


def sum_axes(values: Array, axes: Iterable[int]) -> Array:
    """A sum with the array's own dtype, keeping the axes at size 1."""
    axes = tuple(axis for axis in axes if values.shape[axis] != 1)
    if not axes:
        return values
    if is_known(values):
        return values.sum(axes, for_totals(values.dtype), keepdims=True).astype(values.dtype, copy=False)
    return lax.expand_dims(lax.reduce_sum(values, axes), axes)


def sum_to(values: Array, shape: Sequence[int]) -> Array:
    """Undo a broadcast from `shape`."""
    return sum_axes(values, [axis for axis, size in enumerate(shape) if size == 1])


def folded(combine: Callable[[Array, Array], Array], shape: Shape, *factors: Array) -> Array | None:
    """The product of the factors, reduced to `shape` term by term; None if there are too many terms."""
    full = np.broadcast_shapes(*(factor.shape for factor in factors))
    axes = [axis for axis, size in enumerate(shape) if size < full[axis]]
    if math.prod(full[axis] for axis in axes) > MAX_WRITTEN_OUT:
        return None

    def entry(factor: Array, index: tuple[int, ...]) -> Array:
        for axis, i in zip(axes, index, strict=True):
            factor = cut(factor, axis, i, i + 1) if factor.shape[axis] > 1 else factor
        return factor

    indices = itertools.product(*(range(full[axis]) for axis in axes))
    terms = [functools.reduce(lax.mul, [entry(factor, index) for factor in factors]) for index in indices]
    return broadcast(functools.reduce(combine, terms), shape)


def along(vector: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """The vector, laid along one axis of an array with `ndim` axes."""
    return vector.reshape([len(vector) if a == axis else 1 for a in range(ndim)])


def grid(shape: Shape) -> list[np.ndarray]:
    """For each axis, the positions along it, as an array that broadcasts to `shape`."""
    return [along(np.arange(size), axis, len(shape)) for axis, size in enumerate(shape)]


def bits_of(values: np.ndarray) -> np.ndarray:
    """Compare by bits, so that NaN equals itself and 0.0 differs from -0.0."""
    return values.view(f"u{values.itemsize}") if values.itemsize <= 8 else values


def shrink(array: np.ndarray) -> np.ndarray:
    """Cut every axis along which an integer or boolean array is constant down to size 1."""
    for axis in range(array.ndim):
        if array.shape[axis] > 1:
            first = cut(array, axis, 0, 1)
            if array.strides[axis] == 0 or (
                (cut(array, axis, 1, 2) == first).all() and (array == first).all()
            ):
                array = first
    return array


def unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of an integer matrix, and which of them each row is."""
    if (rows == rows[:1]).all():
        return rows[:1], np.zeros(len(rows), np.intp)
    first, inverse = numbered(rows.T)
    return rows[first], inverse


def numbered(columns: Sequence[np.ndarray] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct rows of integer columns, in order: each number's first row, and each row's."""
    count = len(columns[0])
    if not count:
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    if len(columns) > max(count, _MAX_LOOPED_COLUMNS):
        rows = np.asarray(columns).T
        # Compared as bytes, unsigned big-endian numbers are in their usual order.
        rows = np.ascontiguousarray(rows - rows.min(), f">u{rows.itemsize}")
        whole = rows.view(f"V{rows[0].nbytes}").ravel()
        return np.unique(whole, return_index=True, return_inverse=True)[1:]
    code, span = np.zeros(count, np.int64), 1
    for column in columns:
        low, size = int(column.min()), int(column.max()) - int(column.min()) + 1
        if span * size >= 2**62:
            code, span = np.unique(code, return_inverse=True)[1], count
        if size > 1:
            code, span = code * size + (column.astype(np.int64) - low), span * size
    if span > 2 * count:
        _, first, inverse = np.unique(code, return_index=True, return_inverse=True)
        return first, inverse
    first = np.full(span, count)  # Few codes need no sort.
    np.minimum.at(first, code, np.arange(count))
    return first[first < count], (np.cumsum(first < count) - 1)[code]


def numbered_in_order(columns: Sequence[np.ndarray] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `numbered`, but in the order in which the rows first appear."""
    first, number = numbered(columns)
    order = np.argsort(first)
    return first[order], np.argsort(order)[number]


def are_among(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row of an integer matrix, whether another matrix has it."""
    number = numbered(np.concatenate([others, rows]).T)[1]
    return np.isin(number[len(others) :], number[: len(others)])


def ranks(labels: np.ndarray) -> np.ndarray:
    """For each position, how many earlier ones have its label."""
    order = np.argsort(labels, kind="stable")
    rank = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return rank


def members(labels: np.ndarray, count: int) -> list[np.ndarray]:
    """For each of `count` labels, the positions that hold it, in order."""
    if count == 1:
        return [np.arange(len(labels))]
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels, minlength=count))[:-1])


def ragged_arange(counts: np.ndarray) -> np.ndarray:
    """`arange(c)` for each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def tops(above: np.ndarray) -> np.ndarray:
    """Where each position ends up by following `above`, in which each top points to itself."""
    while not np.array_equal(above, higher := above[above]):
        above = higher
    return above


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


def contract(left: Array, right: Array, shape: Shape) -> Array:
    """The product of two arrays of equal rank, summed down to `shape`."""
    full = np.broadcast_shapes(left.shape, right.shape, shape)
    if math.prod(full) < max(_MIN_DOT_WORK, 4 * max(left.size, right.size)):
        with np.errstate(all="ignore"):
            return broadcast(sum_to(left * right, shape), shape)
    kept = tuple(min(n, max(a, b)) for n, a, b in zip(shape, left.shape, right.shape, strict=True))
    names = (
        "".join(opt_einsum.get_symbol(i) for i, n in enumerate(s) if n > 1)
        for s in (left.shape, right.shape, kept)
    )
    formula = "{},{}->{}".format(*names)
    product: Array
    if is_known(left) and is_known(right):
        product = np.asarray(np.einsum(formula, left.squeeze(), right.squeeze(), optimize=True))
    else:
        product = jnp.einsum(formula, left.squeeze(), right.squeeze(), precision="highest")
    return broadcast(reshape(product, kept), shape)
