"""Ops that map another Op over arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar import Composite, ScalarOp
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from sumout.pytensor._graph import Graph, perform
from sumout.pytensor._registry import Conversion, Rule, inherited, plans, stock_rule
from sumout.pytensor._rules import scalar
from sumout.pytensor._trace import PASSED, Call
from sumout.pytensor._values import Value, is_concrete


def _common_shape(variables: Sequence[Variable], values: Sequence[Value], ndim: int) -> tuple[int, ...]:
    """The common length of each leading axis. Only an axis declared to have length 1 may be stretched."""
    shape = np.broadcast_shapes(*(value.shape[:ndim] for value in values))
    for variable, value in zip(variables, values, strict=True):
        forbid_runtime_broadcast(variable.type.shape[:ndim], value.shape[:ndim], shape)
    return shape


def forbid_runtime_broadcast(declared: Sequence[Any], actual: Sequence[int], target: Sequence[int]) -> None:
    """Refuse to stretch an axis of the `actual` shape to `target`, unless it is `declared` of length 1."""
    for promised, length, wanted in zip(declared[::-1], actual[::-1], target[::-1], strict=False):
        if length == 1 and wanted != 1 and promised != 1:
            raise ValueError(
                "Runtime broadcasting not allowed: an axis has length 1 but is not declared to. "
                "If broadcasting was intended, use `specify_broadcastable` on that input."
            )


def _scalar_rule(op: ScalarOp, node: Apply) -> Rule | None:
    if (rule := inherited(scalar.rules, op)) is not None:
        return rule
    if isinstance(op, Composite | ScalarLoop):
        body = Graph.lowered(op.fgraph.inputs, op.fgraph.outputs)
        if body.callback_ops():
            return None
        if isinstance(op, ScalarLoop):
            return partial(_scalar_loop, body, op.is_while)
        return lambda call, *inputs: call.trace.run(body, inputs)
    return stock_rule(op, node)


@plans(ScalarOp)
def plan_scalar(node: Apply) -> Conversion | None:
    scalar_rule = _scalar_rule(node.op, node)
    if scalar_rule is None:
        return None
    if scalar_rule in scalar.from_users:
        return Conversion(scalar_rule, folds="never", falls_back=False)

    def rule(call: Call, *inputs: Value) -> Value:
        # Inside a Composite the values are whole arrays, which `perform` would not take.
        is_known = all(is_concrete(x) and x.ndim == 0 for x in inputs)
        return perform(node, inputs) if is_known else scalar_rule(call, *inputs)

    return Conversion(rule, folds="for shapes")


@plans(Elemwise)
def plan_elemwise(node: Apply) -> Conversion | None:
    scalar_rule = _scalar_rule(node.op.scalar_op, node)
    if scalar_rule is None:
        return None

    def rule(call: Call, *inputs: Value) -> list[Value]:
        shape = _common_shape(node.inputs, inputs, node.outputs[0].type.ndim)
        # As scalars, constants become literals that XLA simplifies.
        results = scalar_rule(call, *(x.reshape(()) if is_concrete(x) and x.size == 1 else x for x in inputs))
        results = results if isinstance(results, list | tuple) else [results]
        return [x if np.shape(x) == shape else jnp.broadcast_to(x, shape) for x in results]

    if scalar_rule in scalar.from_users:
        return Conversion(rule, folds="never", falls_back=False)
    has_loop_in_python = isinstance(node.op.scalar_op, Composite | ScalarLoop)
    return Conversion(rule, folds="for shapes" if has_loop_in_python else "always")


def _scalar_loop(body: Graph, stops: bool, call: Call, steps: Value, *inputs: Value) -> list[Value]:
    """All elements loop together, and each keeps its state once it has finished."""
    if not stops:
        steps = call.check(
            steps, [steps >= 0], ValueError("ScalarLoop does not have a termination condition.")
        )
    shape = np.broadcast_shapes(steps.shape, *(x.shape for x in inputs))
    carried = len(body.outputs) - stops

    def running(state: Any) -> Value:
        step, done, _, _ = state
        return (step < steps) & ~done

    def advance(state: Any) -> Any:
        step, done, carry, status = state
        active = running(state)
        results, failure = call.trace.run_inner(body, [*carry, *inputs[carried:]])
        carry = [jnp.where(active, new, old) for new, old in zip(results, carry, strict=False)]
        done = done | (active & results[-1]) if stops else done
        return step + 1, done, carry, call.trace.joined(status, failure)

    start = (
        np.int64(0),
        jnp.zeros(shape, bool),
        [jnp.broadcast_to(x, shape) for x in inputs[:carried]],
        PASSED,
    )
    known_failures = len(call.trace.failures)
    _, done, carry, status = jax.lax.while_loop(lambda state: running(state).any(), advance, start)
    call.trace.record(status if len(call.trace.failures) > known_failures else None)
    return [*carry, done] if stops else carry


@plans(Blockwise)
def plan_blockwise(node: Apply) -> Conversion | None:
    ndim = node.op.batch_ndim(node)
    inputs = [pt.tensor(dtype=x.type.dtype, shape=x.type.shape[ndim:]) for x in node.inputs]
    core = Graph.lowered(inputs, node.op.core_op.make_node(*inputs).outputs)
    varies = any(not all(node.inputs[i].type.broadcastable[:ndim]) for i in core.static)
    if varies or core.callback_ops():
        return None
    rule = partial(_blockwise, core, ndim)
    return Conversion(rule, core.static, core.static_is_data, folds="for shapes", inner=(core,))


def _blockwise(core: Graph, ndim: int, call: Call, *inputs: Value) -> list[Value]:
    """The core graph under one `vmap` for each of the `ndim` leading axes."""
    batch = _common_shape(call.node.inputs, inputs, ndim)

    def over(axis: int, *values: Value) -> tuple[list[Value], Value]:
        if axis == ndim:
            return call.trace.run_inner(core, values)
        mapped = [None if value.shape[0] == 1 else 0 for value in values]
        values = tuple(x.reshape(x.shape[1:]) if x.shape[0] == 1 else x for x in values)
        return jax.vmap(partial(over, axis + 1), mapped, axis_size=batch[axis])(*values)

    results, status = over(0, *inputs)
    call.trace.record(None if status is None else call.trace.pooled(status))
    return results
