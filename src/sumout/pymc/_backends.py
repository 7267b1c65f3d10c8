"""Run the Ops of the sum under Numba and under PyTensor's JAX backend."""

import hashlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.numba.dispatch.basic import get_numba_type, numba_njit, register_funcify_and_cache_key

from sumout.errors import SumoutError
from sumout.pymc._joint import JointOp
from sumout.pytensor._values import is_traced

_numbered: "weakref.WeakValueDictionary[int, Apply]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _perform(number: int, inputs: tuple[Any, ...]) -> Any:
    node = _numbered[number]
    results = node.op.results(node, inputs)
    return results[0] if len(results) == 1 else tuple(results)


@register_funcify_and_cache_key(JointOp)
def _for_numba(op: Any, node: Apply, **options: Any) -> tuple[Callable[..., Any], str]:
    """Call back into Python. The code holds only the node's number, so Numba can cache the whole graph."""
    node = op.make_node(*(x.type() for x in node.inputs))
    op.evaluators.compiled_nodes.append(node)
    _numbered[number := next(_numbers)] = node
    kinds = [get_numba_type(x.type) for x in node.outputs]
    kind = kinds[0] if len(kinds) == 1 else numba.types.Tuple(kinds)

    @numba_njit
    def summed_out(*inputs: Any) -> Any:
        with numba.objmode(results=kind):
            results = _perform(number, inputs)
        return results

    return summed_out, hashlib.sha256(f"{__name__} {number} {kind}".encode()).hexdigest()


@jax_funcify.register(JointOp)
def _for_stock_jax(op: Any, node: Apply, **options: Any) -> Callable[..., Any]:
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
