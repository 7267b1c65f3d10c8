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
