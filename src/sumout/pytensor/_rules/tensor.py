"""Ops that make, move and contract arrays."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from pytensor.compile.ops import TypeCastingOp
from pytensor.gradient import DisconnectedGrad, ZeroGrad
from pytensor.link.jax.ops import JAXOp
from pytensor.tensor import basic, extra_ops
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.fft import IRFFTOp, RFFTOp
from pytensor.tensor.math import Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.signal.conv import Convolve1d, Convolve2d
from pytensor.tensor.sort import ArgSortOp, SortOp

from sumout.pytensor._graph import perform
from sumout.pytensor._registry import converts
from sumout.pytensor._trace import Call
from sumout.pytensor._values import Value, cast, integers


@converts(TypeCastingOp, basic.TensorFromScalar, basic.ScalarFromTensor, extra_ops.CpuContiguous)
def _identity(call: Call, x: Value) -> Value:
    return x


@converts(ZeroGrad, DisconnectedGrad)
def _stop_gradient(call: Call, x: Value) -> Value:
    return lax.stop_gradient(x)


@converts(Shape, Shape_i)
def _shape_of_foreign_value(call: Call, x: Value) -> Value:
    return perform(call.node, [x])


@converts(JAXOp)
def _wrapped_jax_function(call: Call, *inputs: Value) -> Value:
    return call.op.perform_jax(*inputs)


@converts(DimShuffle)
def _dimshuffle(call: Call, x: Value) -> Value:
    op = call.op
    if op.drop:
        x = lax.squeeze(x, op.drop)
    x = lax.transpose(x, [sorted(op.shuffle).index(axis) for axis in op.shuffle])
    return lax.expand_dims(x, op.augment) if op.augment else x


def _reshaped(x: Value, shape: tuple[int, ...]) -> Value:
    # NumPy works out a negative length, or raises its own error, on a view that holds no data.
    return jnp.reshape(x, np.broadcast_to(False, x.shape).reshape(shape).shape)


@converts(Reshape, static=[1])
def _reshape(call: Call, x: Value, shape: Value) -> Value:
    if len(shape) != call.op.ndim:
        raise ValueError(f"Shape argument to Reshape has length {len(shape)}, should be {call.op.ndim}")
    return _reshaped(x, integers(shape))


@converts(JoinDims)
def _join_dims(call: Call, x: Value) -> Value:
    start, stop = call.op.start_axis, call.op.start_axis + call.op.n_axes
    return jnp.reshape(x, (*x.shape[:start], int(np.prod(x.shape[start:stop])), *x.shape[stop:]))


@converts(SplitDims, static=[1])
def _split_dims(call: Call, x: Value, shape: Value) -> Value:
    axis = call.op.axis
    return _reshaped(x, (*x.shape[:axis], *integers(shape), *x.shape[axis + 1 :]))


@converts(SpecifyShape)
def _specify_shape(call: Call, x: Value, *shape: Value) -> Value:
    matches = [length == actual for length, actual in zip(shape, x.shape, strict=True) if length is not None]
    expected = tuple(int(n) if isinstance(n, np.ndarray | np.generic) else None for n in shape)
    error = AssertionError(f"SpecifyShape: Got shape {x.shape}, expected {expected}.")
    if any(isinstance(match, np.bool_) and not match for match in matches):
        raise error
    return call.check(x, matches, error)


@converts(basic.Alloc, static=slice(1, None))
def _alloc(call: Call, x: Value, *shape: Value) -> Value:
    basic.Alloc._check_runtime_broadcast(call.node, x, integers(shape))
    return jnp.broadcast_to(x, integers(shape))


@converts(basic.AllocEmpty, static=slice(None))
def _alloc_empty(call: Call, *shape: Value) -> Value:
    return jnp.zeros(integers(shape), call.dtype)


@converts(basic.ARange, static=slice(None))
def _arange(call: Call, start: Value, stop: Value, step: Value) -> Value:
    if call.dtype.kind == "f" or any(x.dtype.kind == "f" for x in (start, stop, step)):
        return perform(call.node, [start, stop, step])  # NumPy's own rounding
    return int(start) + int(step) * lax.iota(np.int64, len(range(int(start), int(stop), int(step))))


@converts(basic.Eye, static=[0, 1])
def _eye(call: Call, rows: Value, columns: Value, offset: Value) -> Value:
    shape = integers([rows, columns])
    return lax.broadcasted_iota(np.int64, shape, 0) + cast(offset, np.int64) == lax.broadcasted_iota(
        np.int64, shape, 1
    )


@converts(extra_ops.Bartlett, static=[0])
def _bartlett(call: Call, length: Value) -> Value:
    return np.bartlett(length)


@converts(basic.MakeVector)
def _make_vector(call: Call, *items: Value) -> Value:
    return jnp.stack([cast(item, call.dtype) for item in items]) if items else np.zeros(0)


@converts(basic.Join)
def _join(call: Call, *parts: Value) -> Value:
    return jnp.concatenate([cast(part, call.dtype) for part in parts], axis=call.op.axis)


@converts(basic.Split, static=[1])
def _split(call: Call, x: Value, sizes: Value) -> list[Value]:
    if len(sizes) != call.op.len_splits:
        raise ValueError("Length of splits is not equal to n_splits")
    return list(lax.split(x, integers(sizes), axis=call.op.axis % x.ndim))


@converts(extra_ops.Repeat, static=[1])
def _repeat(call: Call, x: Value, repeats: Value) -> Value:
    source = np.repeat(np.arange(x.shape[call.op.axis]), repeats)
    return jnp.asarray(x)[(*[slice(None)] * call.op.axis, source)]


@converts(basic.ExtractDiag)
def _diagonal(call: Call, x: Value) -> Value:
    # `jnp.diagonal` would put a platform-dependent branch into the jaxpr.
    x = jnp.moveaxis(x, (call.op.axis1, call.op.axis2), (-2, -1))
    return x[(..., *_diagonal_indices(*x.shape[-2:], call.op.offset))]


def _diagonal_indices(height: int, width: int, offset: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(max(-offset, 0), min(height, width - offset))
    return rows, rows + offset


@converts(extra_ops.FillDiagonal)
def _fill_diagonal(call: Call, x: Value, value: Value) -> Value:
    if x.ndim > 2 and len(set(x.shape)) > 1:
        raise ValueError("All dimensions of input must be of equal length")
    return jnp.asarray(x).at[(np.arange(min(x.shape)),) * x.ndim].set(cast(value, x.dtype))


@converts(extra_ops.FillDiagonalOffset)
def _fill_diagonal_offset(call: Call, x: Value, value: Value, offset: Value) -> Value:
    return jnp.where(_eye(call, *x.shape, offset), cast(value, x.dtype), x)


@converts(extra_ops.CumOp)
def _cumulative(call: Call, x: Value) -> Value:
    accumulate = jnp.cumsum if call.op.mode == "add" else jnp.cumprod
    return accumulate(cast(x, call.dtype), axis=call.op.axis)


@converts(SortOp)
def _sort(call: Call, x: Value) -> Value:
    return jnp.sort(x, axis=call.op.axis, stable=call.op.kind == "stable")


@converts(ArgSortOp)
def _argsort(call: Call, x: Value) -> Value:
    return jnp.argsort(x, axis=call.op.axis, stable=True)


@converts(Dot, BatchedDot)
def _matmul(call: Call, x: Value, y: Value) -> Value:
    if isinstance(call.op, BatchedDot) and len(x) != len(y):
        raise TypeError("Shapes must match along the first dimension of BatchedDot")
    return jnp.matmul(cast(x, call.dtype), cast(y, call.dtype), precision="highest")


@converts(Einsum)
def _einsum(call: Call, *operands: Value) -> Value:
    return jnp.einsum(call.op.subscripts, *(cast(x, call.dtype) for x in operands), precision="highest")


@converts(Convolve1d, Convolve2d, static=[2])
def _convolve(call: Call, x: Value, kernel: Value, full: Value) -> Value:
    x, kernel = cast(x, call.dtype), cast(kernel, call.dtype)
    if not (x.size and kernel.size):
        raise ValueError("The operands of a convolution cannot be empty")
    if all(a <= b for a, b in zip(x.shape, kernel.shape, strict=True)):
        x, kernel = kernel, x
    if not full and any(a < b for a, b in zip(x.shape, kernel.shape, strict=True)):
        raise ValueError("For 'valid' mode, one must be at least as large as the other in every dimension")
    padding = [(n - 1, n - 1) if full else (0, 0) for n in kernel.shape]
    flipped = jnp.flip(kernel)[None, None]
    return lax.conv_general_dilated(x[None, None], flipped, [1] * x.ndim, padding, precision="highest")[0, 0]


@converts(RFFTOp, static=[1])
def _rfft(call: Call, x: Value, shape: Value) -> Value:
    spectrum = jnp.fft.rfftn(x, s=integers(shape), axes=range(-len(shape), 0))
    return jnp.stack([spectrum.real, spectrum.imag], axis=-1)


@converts(IRFFTOp, static=[1])
def _irfft(call: Call, x: Value, shape: Value) -> Value:
    spectrum = lax.complex(x[..., 0], x[..., 1])
    return jnp.fft.irfftn(spectrum, s=integers(shape), axes=range(-len(shape), 0), norm="forward")
