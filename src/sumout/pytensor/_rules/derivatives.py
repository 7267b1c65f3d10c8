"""Give JAX the derivative that PyTensor defines for a node."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import pytensor
import pytensor.tensor as pt
from jax.custom_derivatives import SymbolicZero
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import Elemwise

from sumout.pytensor._graph import Graph
from sumout.pytensor._trace import Call, Trace, numpy_semantics
from sumout.pytensor._values import Value, is_concrete, is_inexact

# The node's outputs, and anything beside them that has no derivative.
type Forward = Callable[..., tuple[list[Value], Any]]


def with_graph_derivative(call: Call, forward: Forward, inputs: Sequence[Value]) -> tuple[list[Value], Any]:
    """`forward(*inputs)`, differentiated as PyTensor differentiates the node."""
    traced = [i for i, value in enumerate(inputs) if not is_concrete(value)]
    if not call.trace.standalone or not any(is_inexact(call.node.inputs[i]) for i in traced):
        return forward(*inputs)
    if isinstance(call.op, Elemwise) and len(call.node.outputs) == 1:
        return _elementwise(call, forward)(*map(jnp.asarray, inputs))
    return _in_reverse(call, forward, inputs, traced)


def _evaluate(inputs: list[Variable], outputs: list[Variable], values: Sequence[Value]) -> list[Value]:
    with numpy_semantics():  # The checks have run with the node itself.
        return Trace(standalone=True, hook=lambda value, _: value).run(Graph.lowered(inputs, outputs), values)


def _elementwise(call: Call, forward: Forward) -> Callable[..., Any]:
    """For an element-wise Op: a JVP from its partial derivatives, which JAX can also transpose."""
    function = jax.custom_jvp(lambda *values: forward(*values))

    def jvp(primals: Sequence[Value], tangents: Sequence[Value]) -> tuple[Any, Any]:
        [result], extra = function(*primals)
        vectors = [pt.vector(dtype=x.type.dtype) for x in call.node.inputs]
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        partials = pytensor.grad(call.op(*vectors).sum(), [vectors[i] for i in moving])
        partials = _evaluate(vectors, partials, [x.ravel() for x in jnp.broadcast_arrays(*primals)])
        terms = [
            partial.reshape(result.shape) * tangents[i] for i, partial in zip(moving, partials, strict=True)
        ]
        tangent = sum(terms, jnp.zeros_like(result)).astype(result.dtype)
        no_tangent = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jax.dtypes.float0), extra)
        return ([result], extra), ([tangent], no_tangent)

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _in_reverse(call: Call, forward: Forward, inputs: Sequence[Value], traced: list[int]) -> Any:
    """For any other Op: a `custom_vjp` whose backward pass is the graph that `pytensor.grad` gives."""
    node = call.node
    known = [None if i in traced else value for i, value in enumerate(inputs)]

    def merged(values: Sequence[Value]) -> list[Value]:
        given = dict(zip(traced, values, strict=True))
        return [given.get(i, value) for i, value in enumerate(known)]

    def backward(saved: tuple[Sequence[Value], list[Value]], cotangents: Any) -> tuple[Value, ...]:
        values, results = saved
        variables = [x.clone() if isinstance(x, Constant) else x.type() for x in node.inputs]
        outputs = node.clone_with_new_inputs(variables).outputs
        smooth = [i for i, x in enumerate(outputs) if is_inexact(x)]
        seeds = {outputs[i]: outputs[i].type() for i in smooth}
        moving = [i for i in traced if is_inexact(variables[i])]
        found = pytensor.grad(
            None, [variables[i] for i in moving], known_grads=seeds, disconnected_inputs="ignore"
        )
        given = dict(zip([*variables, *outputs], [*merged(values), *results], strict=True))
        given |= {seeds[outputs[i]]: cotangents[0][i] for i in smooth}
        given = {x: value for x, value in given.items() if not isinstance(x, Constant)}
        gradients = dict(zip(moving, _evaluate(list(given), found, list(given.values())), strict=True))
        return tuple(jnp.asarray(gradients[i], variables[i].dtype) if i in moving else None for i in traced)

    function: Any = jax.custom_vjp(lambda *values: forward(*merged(values)))

    def saving(*values: Value) -> tuple[Any, Any]:
        results, extra = function(*values)
        return (results, extra), (values, results)

    function.defvjp(saving, backward)
    return function(*(inputs[i] for i in traced))
