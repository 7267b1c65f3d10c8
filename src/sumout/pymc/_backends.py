"""Run the Ops of the sum under Numba, PyTensor's JAX backend and sumout's linker."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify

from sumout.errors import SumoutError
from sumout.pymc._op import Curvature, Sum, SumAndGradient, SummedOut
from sumout.pytensor._registry import Conversion, plans
from sumout.pytensor._trace import Call
from sumout.pytensor._values import is_traced


@numba_funcify.register(SummedOut)
def _for_numba(op: SummedOut, node: Apply, **options: Any) -> Callable[..., Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")  # That is how it reaches JAX.
        return generate_fallback_impl(op, node, **options)


@plans(Sum, SumAndGradient, Curvature)
def _for_sumout(node: Apply) -> Conversion:
    def rule(call: Call, *inputs: Any) -> list[Any]:
        return op.in_jax(op.evaluators.for_data(inputs[op.data]).summation, inputs)

    op = node.op
    return Conversion(rule, tuple(range(op.data.start, op.data.stop)), folds="never", falls_back=False)


@jax_funcify.register(SummedOut)
def _for_stock_jax(op: SummedOut, node: Apply, **options: Any) -> Callable[..., Any]:
    def function(*inputs: Any) -> Any:
        # This backend traces shared variables. Their values now are taken as the data, and checked later.
        given = inputs[op.data]
        shared = op.evaluators.joint.data
        data = [own.get_value() if is_traced(x) else x for x, own in zip(given, shared, strict=True)]
        for x, value in zip(given, data, strict=True):
            if is_traced(x):
                jax.debug.callback(_require, jnp.array_equal(x, value, equal_nan=True))
        results = op.in_jax(op.evaluators.for_data(data).summation, inputs)
        results = [x.astype(output.type.dtype) for x, output in zip(results, node.outputs, strict=True)]
        return results[0] if len(results) == 1 else results

    return function


def _require(is_unchanged: Any) -> None:
    if not np.all(is_unchanged):
        raise SumoutError(
            "The data have changed since PyTensor's JAX backend compiled this function. Compile it again, or "
            "use the default backend or `mode='SUMOUT'`, which follow `pm.set_data`."
        )
