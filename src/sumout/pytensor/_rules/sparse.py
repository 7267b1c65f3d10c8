"""Products of a concrete sparse matrix with a dense array. Other sparse Ops run in SciPy."""

import jax
import jax.numpy as jnp
from pytensor.graph.basic import Apply
from pytensor.sparse.math import Dot, StructuredDot

from sumout.pytensor._registry import Conversion, plans
from sumout.pytensor._trace import Call
from sumout.pytensor._values import Value, cast, is_array


@plans(Dot, StructuredDot)
def _plan_product(node: Apply) -> Conversion | None:
    left, right = map(is_array, node.inputs)
    if left == right or not is_array(node.outputs[0]):
        return None
    return Conversion(_sparse_times_dense if right else _dense_times_sparse)


def _sparse_times_dense(call: Call, matrix: Value, x: Value) -> Value:
    if matrix.shape[1] != len(x):
        raise ValueError(f"Cannot multiply a sparse matrix of shape {matrix.shape} by shape {x.shape}")
    entries = matrix.tocsr().tocoo()
    weights = cast(entries.data, call.dtype).reshape(-1, *[1] * (x.ndim - 1))
    terms = weights * jnp.asarray(cast(x, call.dtype))[entries.col]
    return jax.ops.segment_sum(terms, entries.row, matrix.shape[0], indices_are_sorted=True)


def _dense_times_sparse(call: Call, x: Value, matrix: Value) -> Value:
    return _sparse_times_dense(call, matrix.T, x.T).T
