"""The last resort: a node inside a trace calls back to its own `perform`."""

from collections.abc import Sequence

import jax
import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.extra_ops import Unique
from pytensor.tensor.random.op import RandomVariable

from sumout import dtypes
from sumout._base.arrays import Shape
from sumout.pytensor._generators import key_words, wrap_key
from sumout.pytensor._graph import Graph, perform
from sumout.pytensor._registry import Conversion, plans, stock_rule
from sumout.pytensor._rules.derivatives import with_graph_derivative
from sumout.pytensor._trace import Call, NeedsHostError, Trace
from sumout.pytensor._values import (
    Value,
    enters_jax,
    integers,
    is_array,
    is_concrete,
    is_generator,
    is_inexact,
)

_KEY_SHAPE = (2,)


@plans(object)
def plan_without_rule(node: Apply) -> Conversion:
    if not isinstance(node.op, RandomVariable) and (rule := stock_rule(node.op, node)) is not None:
        return Conversion(rule, folds="never")
    if isinstance(node.op, Nonzero | Unique) or not all(map(enters_jax, node.outputs)):
        return Conversion(_call_back, tuple(range(len(node.inputs))), static_is_data=True, on_host=True)
    static = (1,) if isinstance(node.op, RandomVariable) else ()
    may_have_effects = type(node.op).do_constant_folding is not Op.do_constant_folding
    return Conversion(_call_back, static, on_host=True, folds="for shapes" if may_have_effects else "always")


def _call_back(call: Call, *inputs: Value) -> list[Value]:
    """The node's `perform` as a `pure_callback`, with PyTensor's gradient. What it raises fails a check."""
    node = call.node
    shapes = _inferred_shapes(node, inputs) or _probed_shapes(call, inputs)
    kinds = [
        jax.ShapeDtypeStruct(shape, x.type.dtype if is_array(x) else np.uint32)
        for x, shape in zip(node.outputs, shapes, strict=True)
    ]
    traced = [i for i, value in enumerate(inputs) if not is_concrete(value)]
    known = [value if is_concrete(value) else None for value in inputs]
    # An exception cannot cross a compiled program, so it waits here while a flag does.
    errors: list[Exception] = [RuntimeError(f"{node.op} failed on the host.")]

    def on_host(*values: Value) -> tuple[list[Value], np.bool_]:
        given = dict(zip(traced, values, strict=True))
        try:
            results = _perform_with_keys(node, [given.get(i, value) for i, value in enumerate(known)])
            if [np.shape(result) for result in results] != shapes:
                raise NeedsHostError(f"The shape of the result of {node.op} depends on its input values.")
        except Exception as error:
            errors[1:] = errors[1:] or [error]
            blanks = [np.full(k.shape, np.nan if dtypes.is_inexact(k.dtype) else 0, k.dtype) for k in kinds]
            return blanks, np.False_
        return results, np.True_

    def forward(*values: Value) -> tuple[list[Value], Value]:
        arrays = [
            jax.random.key_data(values[i]) if is_generator(node.inputs[i]) else values[i] for i in traced
        ]
        flag = jax.ShapeDtypeStruct((), bool)
        results, passed = jax.pure_callback(on_host, (kinds, flag), *arrays, vmap_method="sequential")
        return [r if is_array(x) else wrap_key(r) for x, r in zip(node.outputs, results, strict=True)], passed

    results, flag = with_graph_derivative(call, forward, inputs)
    passed = flag != 0  # A custom derivative gives the flag a tangent, and the comparison drops it.
    results[-1] = call.check_lazily(results[-1], [passed], lambda: errors.pop() if errors[1:] else errors[0])
    return results


def _perform_with_keys(node: Apply, inputs: Sequence[Value]) -> list[Value]:
    """`perform`, with the data of a key in the place of each generator."""
    inputs = [
        np.random.default_rng(np.asarray(value)) if is_generator(x) else _writable(value)
        for x, value in zip(node.inputs, inputs, strict=True)
    ]
    return [key_words(r) if isinstance(r, np.random.Generator) else r for r in perform(node, inputs)]


def _writable(value: Value) -> Value:
    return value if is_concrete(value) else np.array(value)


def _inferred_shapes(node: Apply, inputs: Sequence[Value]) -> list[Shape] | None:
    """The shapes that the output types or `infer_shape` promise."""
    declared = [x.type.shape if is_array(x) else _KEY_SHAPE for x in node.outputs]
    if not any(None in shape for shape in declared):
        return declared
    if not hasattr(node.op, "infer_shape"):
        return None
    given = [
        tuple(pt.constant(n, dtype="int64") for n in value.shape) if hasattr(x.type, "shape") else None
        for x, value in zip(node.inputs, inputs, strict=True)
    ]
    try:
        inferred = node.op.infer_shape(node, given)
    except (ShapeError, NotImplementedError):
        return None
    arrays = [i for i, x in enumerate(node.outputs) if is_array(x)]
    if any(inferred[i] is None or any(n is None for n in inferred[i]) for i in arrays):
        return None
    vectors = [pt.as_tensor_variable(list(inferred[i]), dtype="int64") for i in arrays]
    values = dict(zip(node.inputs, inputs, strict=True))
    if not set(node.outputs).isdisjoint(ancestors(vectors, blockers=values)):
        return None
    graph = Graph.lowered(list(values), vectors)
    found = Trace(hook=lambda value, _: value).run(graph, list(values.values()))
    if not all(map(is_concrete, found)):
        return None
    known = dict(zip(arrays, map(integers, found), strict=True))
    return [known.get(i, _KEY_SHAPE) for i in range(len(node.outputs))]


def _stand_in(variable: Variable, value: Value) -> Value:
    if is_concrete(value):
        return value
    if not is_array(variable):
        return np.ones(_KEY_SHAPE, np.uint32)
    if is_inexact(variable):
        return np.random.default_rng(0).uniform(0.25, 0.75, value.shape).astype(value.dtype)
    return np.ones(value.shape, value.dtype)


def _probed_shapes(call: Call, inputs: Sequence[Value]) -> list[Shape]:
    """The shapes of a trial run on made-up values. Every real run is checked against them."""
    problem = NeedsHostError(
        f"JAX cannot run {call.op}, and the shape of its result is not known beforehand. Give it an "
        "`infer_shape` method, or a conversion with sumout.pytensor.register_op."
    )
    if not call.trace.standalone:
        raise problem
    stand_ins = [_stand_in(x, value) for x, value in zip(call.node.inputs, inputs, strict=True)]
    try:
        return [np.shape(result) for result in _perform_with_keys(call.node, stand_ins)]
    except Exception as error:
        raise problem from error
