"""Evaluate a graph with JAX, keeping concrete what can be, and collect its checks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape_i

from sumout._base.arrays import usual_promotion
from sumout.errors import TracedStructureError
from sumout.pytensor._dependence import reads_only_shape
from sumout.pytensor._graph import Graph, conversion_of, lookup, perform
from sumout.pytensor._lower.ops import original
from sumout.pytensor._values import (
    LARGEST_CONSTANT,
    Value,
    as_declared,
    is_array,
    is_concrete,
    is_traced,
    namespace,
)

PASSED = np.int32(0)


class Check(NamedTuple):
    """A run-time check, as a `CheckHook` sees it."""

    op: Op
    """The graph's own Op: a `CheckAndRaise`, an indexing Op, a `RandomVariable`, and so on."""
    conditions: list[Value]
    """Boolean arrays, not reduced, that must be true throughout. Concrete true ones are left out."""
    error: Exception
    """What PyTensor's Python backend raises."""


# Takes the guarded value and its check, and gives the value to go on with. For an assert the
# value is what it passes through, and for an index it is the index array.
type CheckHook = Callable[[Value, Check], Value]


class NeedsHostError(TracedStructureError):
    """With these values the node has no fixed shape, so only the host can run it."""


@contextmanager
def numpy_semantics() -> Iterator[None]:
    """The settings under which rules are written, whatever the user has chosen."""
    with jax.enable_x64(True), usual_promotion():
        yield


@dataclass
class Trace:
    """One evaluation. A status is 0, or the position from 1 in `failures` of the first failed check."""

    standalone: bool = False
    """The result may be differentiated, and there is no host to take over a node that fails to trace."""
    hook: CheckHook | None = None
    status: Value = PASSED
    failures: list[tuple[Apply, Callable[[], Exception]]] = field(default_factory=list)
    stack: list[Apply] = field(default_factory=list)
    """The nodes being evaluated, outermost first. After an error it says where that arose."""

    def run(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        values = dict(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            self.stack.append(node)
            needed = not graph.concrete.isdisjoint(node.outputs)
            results = self._evaluate(node, [lookup(values, x) for x in node.inputs], needed)
            for variable, result in zip(node.outputs, results, strict=True):
                values[variable] = as_declared(variable, result)
            self.stack.pop()
        return [as_declared(x, lookup(values, x)) for x in graph.outputs]

    def _evaluate(self, node: Apply, inputs: list[Value], needed: bool) -> Sequence[Value]:
        """The node's outputs. If they are `needed` for a shape, they are computed now, while tracing."""
        if reads_only_shape(node):
            shape = np.shape(inputs[0])
            return [shape[node.op.i] if isinstance(node.op, Shape_i) else shape]
        conversion = conversion_of(node)
        for position in conversion.static:
            inputs[position] = _concretize(node, position, inputs[position])
        folds = conversion.folds == "always" or (needed and conversion.folds == "for shapes")
        if folds and all(map(is_concrete, inputs)) and (needed or not _expands(node, inputs)):
            return perform(node, inputs)
        with jax.ensure_compile_time_eval() if needed else nullcontext():
            results = conversion.rule(Call(self, node), *inputs)
        return results if isinstance(results, list | tuple) else [results]

    def record(self, status: Value | None) -> None:
        """Take on a status, unless a check has failed already."""
        self.status = self.joined(self.status, status)

    def joined(self, earlier: Value | None, later: Value | None) -> Value:
        """The status of two stages in turn. The PyMC front end overrides this and `pooled`, to count."""
        if later is None:
            return earlier
        if earlier is None or is_concrete(earlier):
            return earlier if earlier else later
        return namespace(earlier).where(earlier != PASSED, earlier, later)

    def pooled(self, statuses: Value) -> Value:
        """The status of a batch, from those of its members."""
        return namespace(statuses).max(statuses, initial=PASSED)

    def run_inner(self, graph: Graph, arguments: Sequence[Value]) -> tuple[list[Value], Value | None]:
        """Run the body of a loop or branch. Its status is handed out, or None if nothing can fail."""
        outer, self.status = self.status, PASSED
        results = self.run(graph, arguments)
        status, self.status = self.status, outer
        return results, None if is_concrete(status) and not status else status


def _expands(node: Apply, inputs: Sequence[Value]) -> bool:
    """Whether small constants would become a large one, which XLA need never hold in memory."""
    if isinstance(node.op, Elemwise):
        size = prod(np.broadcast_shapes(*map(np.shape, inputs)))
    elif isinstance(node.op, Dot):
        size = inputs[0].shape[0] * inputs[1].shape[-1]
    else:
        return False
    return size > max(LARGEST_CONSTANT, *map(np.size, inputs))


def _concretize(node: Apply, position: int, value: Value) -> Value:
    if is_traced(value):
        raise TracedStructureError(
            f"Input {position} of {node.op} decides a shape, but it is traced. "
            "Compute it from shapes, constants and static inputs only."
        )
    return np.asarray(value) if is_array(node.inputs[position]) else value


@dataclass(frozen=True)
class Call:
    """What a rule is given beside its input values."""

    trace: Trace
    node: Apply

    @property
    def op(self) -> Any:
        return self.node.op

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the node's last output, which for a random variable is the draw."""
        return np.dtype(self.node.outputs[-1].type.dtype)

    def check(self, value: Value, conditions: Sequence[Value], error: Exception) -> Value:
        """Require every element of the conditions to be true, and give back the guarded value."""
        return self.check_lazily(value, conditions, lambda: error)

    def check_lazily(
        self, value: Value, conditions: Sequence[Value], error: Callable[[], Exception]
    ) -> Value:
        """As `check`, for an error that is known only once the check has failed."""
        trace = self.trace
        conditions = [c for c in conditions if not (is_concrete(c) and np.all(c))]
        if not conditions:
            return value
        if trace.hook is not None:
            return trace.hook(value, Check(original(self.op), conditions, error()))
        trace.failures.append((trace.stack[0], error))
        by_shape: dict[tuple[int, ...], Value] = {}  # Each reduction is a kernel to compile.
        for condition in conditions:
            shape = np.shape(condition)
            by_shape[shape] = by_shape[shape] & condition if shape in by_shape else condition
        for condition in by_shape.values():
            xp = namespace(condition)
            trace.record(xp.where(xp.all(condition), PASSED, np.int32(len(trace.failures))))
        return value
