"""Reductions, sorting and the other Ops that work along an axis."""

from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp
from pytensor.graph.basic import Apply
from pytensor.scalar import basic
from pytensor.tensor import special
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp, SearchsortedOp
from pytensor.tensor.math import Argmax, MulWithoutZeros, NonZeroDimsCAReduce
from pytensor.tensor.sort import ArgSortOp, SortOp

from sumout import dtypes
from sumout.pytensor._registry import Conversion, converts, plans
from sumout.pytensor._trace import Call
from sumout.pytensor._values import Value, cast
from sumout.pytensor._versions import axis_of


def _product_without_zeros(x: Value, axis: tuple[int, ...] | None) -> Value:
    return jnp.where(jnp.any(x != 0, axis), jnp.prod(x, axis, where=x != 0), 0)


_REDUCTIONS: dict[type, Callable[..., Value]] = {
    basic.Add: lambda x, axis: jnp.sum(x, axis, x.dtype),
    basic.Mul: lambda x, axis: jnp.prod(x, axis, x.dtype),
    basic.Maximum: jnp.max,
    basic.Minimum: jnp.min,
    basic.AND: lambda x, axis: jnp.all(x, axis) if x.dtype == bool else jnp.bitwise_and.reduce(x, axis=axis),
    basic.OR: lambda x, axis: jnp.any(x, axis) if x.dtype == bool else jnp.bitwise_or.reduce(x, axis=axis),
    basic.XOR: lambda x, axis: jnp.bitwise_xor.reduce(x, axis=axis),
    MulWithoutZeros: _product_without_zeros,
}


def _is_complex(node: Apply) -> bool:
    return dtypes.is_complex(node.inputs[0].type.dtype)


@plans(CAReduce, NonZeroDimsCAReduce)
def plan_reduction(node: Apply) -> Conversion | None:
    kind = type(node.op.scalar_op)
    is_unordered = kind in (basic.Maximum, basic.Minimum) and _is_complex(node)
    return Conversion(_reduce) if kind in _REDUCTIONS and not is_unordered else None


def _reduce(call: Call, x: Value) -> Value:
    op = call.op
    x = cast(x, op.acc_dtype or call.dtype)
    needs_initial = getattr(op, "initial", False) and x.size == 0
    options = {"initial": op.initial_value(call.dtype)} if needs_initial else {}
    return _REDUCTIONS[type(op.scalar_op)](x, op.axis, **options)


@plans(Argmax)
def plan_argmax(node: Apply) -> Conversion | None:
    return None if _is_complex(node) else Conversion(_argmax)


def _argmax(call: Call, x: Value) -> Value:
    axes = list(range(x.ndim) if call.op.axis is None else call.op.axis)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in kept), prod(x.shape[axis] for axis in axes)]
    return jnp.argmax(jnp.transpose(x, kept + axes).reshape(shape), axis=-1)


@converts(CumOp)
def _cumulate(call: Call, x: Value) -> Value:
    return (jnp.cumsum if call.op.mode == "add" else jnp.cumprod)(cast(x, call.dtype), call.op.axis)


@converts(SortOp, static=slice(1, None))
def _sort(call: Call, x: Value, *axis: Value) -> Value:
    return jnp.sort(x, axis_of(call.op, axis), stable=False)


@converts(ArgSortOp, static=slice(1, None))
def _argsort(call: Call, x: Value, *axis: Value) -> Value:
    return jnp.argsort(x, axis_of(call.op, axis), stable=True)


@converts(SearchsortedOp)
def _searchsorted(call: Call, x: Value, values: Value, sorter: Value = None) -> Value:
    if sorter is not None:
        if sorter.shape != x.shape:
            raise ValueError("sorter.size must equal a.size")
        sorter = call.check(sorter, [sorter >= 0, sorter < x.size], ValueError("Sorter index out of range."))
        x = jnp.asarray(x)[sorter]
    common = dtypes.common_in_numpy(x.dtype, values.dtype)
    return jnp.searchsorted(cast(x, common), cast(values, common), call.op.side)


# PyTensor defines the rest by inner graphs. These forms have better derivatives at infinities and zeros.


@converts(special.Softmax, folds="for shapes")
def _softmax(call: Call, x: Value) -> Value:
    return jax.nn.softmax(cast(x, call.dtype), call.op.axis)


@converts(special.LogSoftmax, folds="for shapes")
def _log_softmax(call: Call, x: Value) -> Value:
    return jax.nn.log_softmax(cast(x, call.dtype), call.op.axis)


@converts(special.LogSumExp, folds="for shapes")
def _logsumexp(call: Call, x: Value) -> Value:
    return jax.nn.logsumexp(cast(x, call.dtype), call.op.axis)


@converts(special.XLogY, special.XLog1PY, folds="for shapes")
def _times_logarithm(call: Call, x: Value, y: Value) -> Value:
    x, y = cast(x, call.dtype), cast(y, call.dtype)
    logarithm, pole = (jnp.log, 0) if isinstance(call.op, special.XLogY) else (jnp.log1p, -1)
    vanishes = (x == 0) & ~((y > pole) & jnp.isfinite(y))
    return x * logarithm(jnp.where(vanishes, pole + 1, y))
