"""A lowered graph with each node's conversion, and which of its values must be concrete."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.math import Argmax

from sumout.pytensor._dependence import reads_only_shape, value_ancestors
from sumout.pytensor._host import HostNode
from sumout.pytensor._lower.nodes import lower
from sumout.pytensor._lower.ops import ForcedStatic, is_forced_static
from sumout.pytensor._registry import Conversion, planner_of, planners
from sumout.pytensor._values import Value, enters_jax, is_array


def conversion_of(node: Apply) -> Conversion:
    """The node's conversion. Only lowered nodes come here, so the tag is ours to write on."""
    if not hasattr(node.tag, "conversion"):
        planner = planner_of(node.op)
        conversion: Any = (planner and planner(node)) or planners[object](node)
        foreign = {i for i, x in enumerate(node.inputs) if not enters_jax(x) and not isinstance(x, Constant)}
        if foreign:
            static = tuple(sorted({*conversion.static, *foreign}))
            conversion = replace(conversion, static=static, static_is_data=True)
        node.tag.conversion = conversion
    return node.tag.conversion


def perform(node: Apply, inputs: Sequence[Value]) -> list[Value]:
    """Run a lowered node on the host."""
    if not hasattr(node.tag, "host"):
        node.tag.host = HostNode(node)
    return node.tag.host(inputs)


def is_shape_arithmetic(node: Apply) -> bool:
    """Whether the node works on sizes rather than on data, so that NumPy is the place for it."""
    conversion = conversion_of(node)
    if conversion.on_host or conversion.inner or conversion.static_is_data or conversion.folds == "never":
        return False
    if isinstance(node.op, CAReduce | Argmax) and None in node.inputs[0].type.shape:
        return False
    arrays = [x for x in node.inputs if not isinstance(x, Constant)]
    return all(is_array(x) and x.type.ndim <= (2 if "int" in x.type.dtype else 1) for x in arrays)


class Graph:
    """The lowered nodes between some inputs and outputs."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.nodes: list[Apply] = list(toposort(self.outputs, blockers=self.inputs))

    @classmethod
    def lowered(
        cls, inputs: Sequence[Variable], outputs: Sequence[Variable], staged: bool = False
    ) -> "Graph":
        """The lowered copy of a user's graph. It is `staged` if the host may run between its nodes."""
        fresh = [variable.type(name=variable.name) for variable in inputs]
        for old, new in zip(inputs, fresh, strict=True):
            new.tag.is_static_jax = is_forced_static(old)
        return cls(fresh, lower(inputs, outputs, fresh, staged))

    @cached_property
    def concrete(self) -> set[Variable]:
        """The variables that must be concrete while the graph is traced."""
        shapes = [node.inputs[i] for node in self.nodes for i in conversion_of(node).static]
        forced = [x for x in self.inputs if is_forced_static(x) or not enters_jax(x)]
        return value_ancestors([*shapes, *forced], self.inputs)

    @cached_property
    def static(self) -> tuple[int, ...]:
        """The positions of the inputs that must be concrete."""
        return tuple(i for i, variable in enumerate(self.inputs) if variable in self.concrete)

    @cached_property
    def fixed(self) -> set[Variable]:
        """The variables that follow from constants, shapes and what the user made static."""
        fixed = {x for x in self.inputs if is_forced_static(x) and is_array(x)}
        for node in self.nodes:
            if (
                isinstance(node.op, ForcedStatic)
                or reads_only_shape(node)
                or (
                    all(x in fixed or isinstance(x, Constant) for x in node.inputs)
                    and not (conversion_of(node).on_host or conversion_of(node).inner)
                    and all(map(is_array, node.outputs))
                )
            ):
                fixed.update(node.outputs)
        return fixed

    def is_shaped_by_data(self, node: Apply) -> bool:
        """Whether the node's shape follows from values that change between calls, such as a mask's."""
        conversion = conversion_of(node)
        deciders = [node.inputs[i] for i in conversion.static if conversion.static_is_data]
        return not all(x in self.fixed or isinstance(x, Constant) for x in deciders)

    @cached_property
    def static_is_data(self) -> bool:
        """Whether some shape follows from data rather than from sizes."""
        varying = self.concrete - self.fixed
        deciding = [node for node in self.nodes if not varying.isdisjoint(node.outputs)]
        return any(map(self.is_shaped_by_data, self.nodes)) or not all(map(is_shape_arithmetic, deciding))

    def callback_ops(self) -> list[Op]:
        """The Ops, at any depth, that a trace of the graph leaves to the host."""
        ops: list[Op] = []
        for node in self.nodes:
            if not reads_only_shape(node) and self.concrete.isdisjoint(node.outputs):
                conversion = conversion_of(node)
                if conversion.on_host:
                    ops.append(node.op)
                for graph in conversion.inner:
                    ops += graph.callback_ops()
        return ops

    def run_on_host(self, arguments: Sequence[Value]) -> list[Value]:
        values = dict(zip(self.inputs, arguments, strict=True))
        for node in self.nodes:
            results = perform(node, [lookup(values, x) for x in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        return [lookup(values, x) for x in self.outputs]


def lookup(values: dict[Variable, Value], variable: Variable) -> Value:
    return variable.data if isinstance(variable, Constant) else values[variable]
