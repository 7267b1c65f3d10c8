"""Ops that make arrays or move their elements about."""

from math import prod

import jax.numpy as jnp
import numpy as np
from pytensor.compile.ops import TypeCastingOp
from pytensor.tensor import basic, extra_ops
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from sumout.pytensor._lower.ops import ForcedStatic, Trim
from sumout.pytensor._registry import converts
from sumout.pytensor._rules.elemwise import forbid_runtime_broadcast
from sumout.pytensor._trace import Call
from sumout.pytensor._values import LARGEST_CONSTANT, Value, cast, integers, is_concrete


@converts(TypeCastingOp, basic.TensorFromScalar, basic.ScalarFromTensor, extra_ops.CpuContiguous)
def _identity(call: Call, x: Value, *ignored: Value) -> Value:
    return x


converts(ForcedStatic, static=[0])(_identity)


@converts(DimShuffle)
def _dimshuffle(call: Call, x: Value) -> Value:
    op = call.op
    x = jnp.squeeze(jnp.transpose(x, [*op.shuffle, *op.drop]), range(len(op.shuffle), x.ndim))
    return jnp.expand_dims(x, op.augment) if op.augment else x


@converts(Reshape, static=[1])
def _reshape(call: Call, x: Value, shape: Value) -> Value:
    if len(shape) != call.op.ndim:
        raise ValueError(
            f"Shape argument to Reshape has length {len(shape)}, but should have {call.op.ndim}."
        )
    return jnp.reshape(x, integers(shape))


@converts(JoinDims)
def _join_dims(call: Call, x: Value) -> Value:
    start, stop = call.op.start_axis, call.op.start_axis + call.op.n_axes
    return x.reshape((*x.shape[:start], prod(x.shape[start:stop]), *x.shape[stop:]))


@converts(SplitDims, static=[1])
def _split_dims(call: Call, x: Value, shape: Value) -> Value:
    return x.reshape((*x.shape[: call.op.axis], *integers(shape), *x.shape[call.op.axis + 1 :]))


@converts(SpecifyShape)
def _specify_shape(call: Call, x: Value, *shape: Value) -> Value:
    fits = [
        cast(wanted, np.int64) == n for n, wanted in zip(x.shape, shape, strict=True) if wanted is not None
    ]
    expected = tuple(int(n) if n is not None and is_concrete(n) else None for n in shape)
    return call.check(x, fits, AssertionError(f"SpecifyShape: Got shape {x.shape}, expected {expected}."))


@converts(basic.Alloc, static=slice(1, None), folds="for shapes")
def _alloc(call: Call, value: Value, *lengths: Value) -> Value:
    shape = integers(lengths)
    forbid_runtime_broadcast(call.node.inputs[0].type.shape, value.shape, shape)
    return (np if is_concrete(value) and prod(shape) <= LARGEST_CONSTANT else jnp).broadcast_to(value, shape)


@converts(basic.AllocEmpty, static=slice(None), folds="for shapes")
def _alloc_empty(call: Call, *lengths: Value) -> Value:
    return jnp.zeros(integers(lengths), call.dtype)


@converts(basic.ARange, static=slice(None), folds="for shapes")
def _arange(call: Call, *bounds: Value) -> Value:
    start, stop, step = (bound.item() for bound in bounds)
    if all(isinstance(bound, int) for bound in (start, stop, step)):
        length = len(range(start, stop, step))
        if length > LARGEST_CONSTANT:
            return start + step * jnp.arange(length)
    return np.arange(start, stop, step, dtype=call.dtype)


@converts(basic.Eye, static=[0, 1], folds="for shapes")
def _eye(call: Call, rows: Value, columns: Value, offset: Value) -> Value:
    if min(rows, columns) < 0:
        raise ValueError("negative dimensions are not allowed")
    return jnp.arange(int(rows))[:, None] + cast(offset, np.int64) == jnp.arange(int(columns))


@converts(extra_ops.Bartlett, static=[0], folds="for shapes")
def _bartlett(call: Call, length: Value) -> Value:
    return np.bartlett(length)


@converts(basic.MakeVector)
def _make_vector(call: Call, *items: Value) -> Value:
    return jnp.stack([cast(item, call.dtype) for item in items])


@converts(basic.Join)
def _join(call: Call, *parts: Value) -> Value:
    return jnp.concatenate([cast(part, call.dtype) for part in parts], call.op.axis)


@converts(basic.Split, static=[1])
def _split(call: Call, x: Value, sizes: Value) -> list[Value]:
    count, length = call.op.len_splits, x.shape[call.op.axis]
    if len(sizes) != count or sizes.sum() != length or (sizes < 0).any():
        raise ValueError(f"Split needs {count} sizes, none negative, that sum to {length}, but got {sizes}.")
    return jnp.split(x, integers(np.cumsum(sizes[:-1])), call.op.axis)


@converts(extra_ops.Repeat, static=[1])
def _repeat(call: Call, x: Value, repeats: Value) -> Value:
    return jnp.take(x, np.repeat(np.arange(x.shape[call.op.axis]), repeats), call.op.axis, mode="clip")


@converts(Trim, static=[1], static_is_data=True)
def _trim(call: Call, padded: Value, length: Value) -> Value:
    return padded[: int(length)]


def diagonal(x: Value, offset: int = 0) -> Value:
    """A strided slice. XLA fuses that and its derivative, as it does not a gather and a scatter."""
    *batch, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    start, count = row * columns + column, max(min(rows - row, columns - column), 0)
    return x.reshape(*batch, rows * columns)[..., start : start + count * (columns + 1) : columns + 1]


@converts(basic.ExtractDiag)
def _extract_diagonal(call: Call, x: Value) -> Value:
    return diagonal(jnp.moveaxis(x, (call.op.axis1, call.op.axis2), (-2, -1)), call.op.offset)


@converts(extra_ops.FillDiagonal)
def _fill_diagonal(call: Call, x: Value, value: Value) -> Value:
    if x.ndim > 2 and len(set(x.shape)) > 1:
        raise ValueError("All dimensions of input must be of equal length")
    return jnp.asarray(x).at[(np.arange(min(x.shape)),) * x.ndim].set(cast(value, x.dtype))


@converts(extra_ops.FillDiagonalOffset)
def _fill_diagonal_offset(call: Call, x: Value, value: Value, offset: Value) -> Value:
    return jnp.where(_eye(call, x.shape[0], x.shape[1], offset), cast(value, x.dtype), x)
