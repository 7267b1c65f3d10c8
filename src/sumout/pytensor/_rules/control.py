"""Asserts, branches, and Ops that only change a derivative."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from pytensor import gradient
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.link.jax.ops import JAXOp

from sumout.pytensor._graph import Graph
from sumout.pytensor._lower.ops import ElementwiseCheck, has_own_gradient
from sumout.pytensor._registry import Conversion, converts, plans
from sumout.pytensor._rules.derivatives import with_graph_derivative
from sumout.pytensor._trace import PASSED, Call, NeedsHostError
from sumout.pytensor._values import Value, cast, is_concrete
from sumout.pytensor._versions import LAZY_IF_ELSE, IfElse


@converts(ElementwiseCheck, folds="for shapes")
def _check(call: Call, value: Value, *conditions: Value) -> Value:
    op: ElementwiseCheck = call.op
    return call.check(value, [cast(c, bool) for c in conditions], op.original.exc_type(op.original.msg))


def _require_same_shapes(first: Sequence[Value], second: Sequence[Value]) -> None:
    shapes = [[x.shape for x in branch] for branch in (first, second)]
    if shapes[0] != shapes[1]:
        raise NeedsHostError(
            f"The branches of an ifelse have the shapes {shapes[0]} and {shapes[1]}, so its condition "
            "must be concrete. Set `tag.is_static_jax = True` on the inputs of the condition."
        )


@converts(IfElse, condition=0)
def _if_else(call: Call, condition: Value, *values: Value) -> list[Value]:
    first, second = values[: call.op.n_outs], values[call.op.n_outs :]
    if is_concrete(condition):
        return list(first if condition else second)
    _require_same_shapes(first, second)
    return [jnp.where(cast(condition, bool), a, b) for a, b in zip(first, second, strict=True)]


@plans(LAZY_IF_ELSE)
def plan_lazy_if_else(node: Apply) -> Conversion:
    inner = [branch.fgraph for branch in (node.op.true_branch, node.op.false_branch)]
    branches = tuple(Graph.lowered(graph.inputs, graph.outputs) for graph in inner)
    static = tuple(sorted({1 + i for branch in branches for i in branch.static}))
    is_data = any(branch.static_is_data for branch in branches)
    rule = partial(_lazy_if_else, branches)
    return Conversion(rule, static, is_data, folds="for shapes", condition=0, inner=branches)


def _lazy_if_else(branches: Sequence[Graph], call: Call, condition: Value, *inputs: Value) -> list[Value]:
    """A `lax.cond`, so that only the branch that is taken can fail a check."""
    trace = call.trace
    if is_concrete(condition):
        return trace.run(branches[0 if condition else 1], inputs)
    traced: list[list[Value]] = []

    def run(branch: Graph) -> tuple[list[Value], Value]:
        results, status = trace.run_inner(branch, inputs)
        traced.append(results)
        _require_same_shapes(traced[0], results)
        return results, PASSED if status is None else status

    known_failures = len(trace.failures)
    results, status = jax.lax.cond(cast(condition, bool), *(partial(run, branch) for branch in branches))
    trace.record(status if len(trace.failures) > known_failures else None)
    return results


@plans(OpFromGraph)
def plan_with_own_derivative(node: Apply) -> Conversion | None:
    """Lowering inlines all other inner graphs."""
    if not has_own_gradient(node.op):
        return None
    body = Graph.lowered(node.op.fgraph.inputs, node.op.fgraph.outputs)

    def rule(call: Call, *inputs: Value) -> list[Value]:
        results, status = with_graph_derivative(call, lambda *x: call.trace.run_inner(body, x), inputs)
        call.trace.record(status)
        return results

    return Conversion(rule, body.static, body.static_is_data, folds="for shapes", inner=(body,))


@converts(gradient.ZeroGrad, gradient.DisconnectedGrad)
def _stop_gradient(call: Call, x: Value) -> Value:
    return jax.lax.stop_gradient(x)


@converts(gradient.GradClip, gradient.GradScale, gradient.UndefinedGrad)
def _change_gradient(call: Call, x: Value) -> list[Value]:
    return with_graph_derivative(call, lambda value: ([value], None), [x])[0]


@converts(JAXOp, folds="never")
def _wrapped_function(call: Call, *inputs: Value) -> Value:
    return call.op.perform_jax(*inputs)
