"""Cut a graph into steps that run in turn on the host and in JAX.

Steps are numbered: even ones run on the host, odd ones are compiled. Most graphs have only step 1. A
compiled step ends where its result decides a shape or goes into an Op that only the host can run.
"""

from collections import defaultdict
from dataclasses import dataclass

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors, walk
from pytensor.tensor.basic import MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle

from sumout.pytensor._dependence import reads_only_shape
from sumout.pytensor._graph import Graph, conversion_of, is_shape_arithmetic
from sumout.pytensor._lower.ops import Trim, WindowBounds, original
from sumout.pytensor._lower.windows import width_terms
from sumout.pytensor._values import enters_jax

# These only repack their inputs, so the cache may as well be keyed by the inputs themselves.
_REPACKING = (MakeVector, ScalarFromTensor, TensorFromScalar, DimShuffle)


@dataclass(frozen=True)
class Stage:
    graph: Graph
    compiled: bool


def _on_host(step: int) -> int:
    """The first step, from this one on, that runs on the host."""
    return step + step % 2


class Staging:
    """The stages of a graph, in order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.host_nodes = {node for node in graph.nodes if self._needs_host(node)}
        self.arithmetic = self._find_arithmetic()
        # A floating node has no step of its own: each step that needs its value works it out.
        self._floating: set[Variable] = set()
        self._step = dict.fromkeys(graph.inputs, 0)
        for node in graph.nodes:
            self._step.update(dict.fromkeys(node.outputs, self._place(node)))
        self._order = {x: position for position, x in enumerate(self._step)}
        self.stages = self._cut()

    def _needs_host(self, node: Apply) -> bool:
        if reads_only_shape(node):
            return False
        if isinstance(node.op, WindowBounds) or not all(map(enters_jax, node.outputs)):
            return True
        return conversion_of(node).on_host or self.graph.is_shaped_by_data(node)

    def _static_inputs(self, node: Apply) -> list[Variable]:
        return [] if reads_only_shape(node) else [node.inputs[i] for i in conversion_of(node).static]

    def _find_arithmetic(self) -> set[Apply]:
        """The nodes that NumPy evaluates because they lead to a shape."""
        found: set[Apply] = set()
        wanted: set[Variable] = set()
        for node in reversed(self.graph.nodes):
            if reads_only_shape(node):
                continue
            if node in self.host_nodes:
                wanted.update(node.inputs if isinstance(node.op, WindowBounds) else ())
            elif not wanted.isdisjoint(node.outputs) and (
                node.outputs[0] in self.graph.fixed or is_shape_arithmetic(node)
            ):
                found.add(node)
                wanted.update(node.inputs)
            else:
                wanted.update(self._static_inputs(node))
        return found

    def _ready(self, variable: Variable) -> int:
        """The first step that has the variable, traced or not."""
        return 0 if isinstance(variable, Constant) else self._step[variable]

    def _known(self, variable: Variable) -> int:
        """The first step that has the variable's concrete value."""
        return self._ready(variable) if variable in self._floating else _on_host(self._ready(variable))

    def _place(self, node: Apply) -> int:
        ready = max(map(self._ready, node.inputs), default=0)
        if node in self.host_nodes:
            return _on_host(ready)
        if reads_only_shape(node):
            self._floating.update(node.outputs)
            return ready
        if node in self.arithmetic:
            known = max(map(self._known, node.inputs), default=0)
            needs_traced_shape = known % 2 == 1
            if needs_traced_shape or node.outputs[0] in self.graph.fixed or isinstance(node.op, _REPACKING):
                self._floating.update(node.outputs)
            return known
        return max([ready, *map(self._known, self._static_inputs(node))]) | 1

    def _cut(self) -> list[Stage]:
        """From the last step back, each makes the outputs and what later steps read."""
        exports: dict[int, dict[Variable, None]] = defaultdict(dict)
        last = _on_host(max(self._step.values(), default=0))
        for x in self.graph.outputs:
            if x.owner is not None:
                exports[last if x in self._floating else self._step[x]][x] = None
        stages = []
        for step in range(last, -1, -1):
            if outputs := list(exports[step]):
                inputs = self._inputs_of(step, outputs)
                for x in inputs:
                    if x.owner is not None:
                        exports[self._step[x]][x] = None
                stages.append(Stage(Graph(inputs, outputs), compiled=step % 2 == 1))
        return stages[::-1]

    def _inputs_of(self, step: int, outputs: list[Variable]) -> list[Variable]:
        """What a step reads from the arguments and from other steps, to compute these outputs."""

        def is_made_here(x: Variable) -> bool:
            return x.owner is not None and (x in self._floating or self._step[x] == step)

        reached = walk(outputs, lambda x: x.owner.inputs if is_made_here(x) else [])
        inputs = [x for x in reached if not (is_made_here(x) or isinstance(x, Constant))]
        return sorted(inputs, key=self._order.__getitem__)

    def size_inputs(self, variable: Variable) -> set[Variable]:
        """The graph's inputs from which the variable follows by arithmetic on sizes alone."""

        def parents(x: Variable) -> list[Variable]:
            if isinstance(x.owner_op, WindowBounds):
                return [term for term in width_terms(*x.owner.inputs[1:])[0] if term is not None]
            return x.owner.inputs if x.owner in self.arithmetic else []

        return {x for x in walk([variable], parents) if x.owner is None and not isinstance(x, Constant)}

    def sources(self, variable: Variable) -> set[Variable]:
        """The inputs to name when the variable's value or shape keeps changing."""
        return self.size_inputs(variable) or set(ancestors([variable])).intersection(self.graph.inputs)

    def static_inputs(self) -> set[Variable]:
        compiled = [stage.graph for stage in self.stages if stage.compiled]
        return {x for graph in compiled for i in graph.static for x in self.size_inputs(graph.inputs[i])}

    def host_ops(self) -> list[Op]:
        ops: list[Op] = []
        for stage in self.stages:
            if stage.compiled:
                ops += stage.graph.callback_ops()
            else:
                nodes = [node for node in stage.graph.nodes if node in self.host_nodes]
                ops += [node.op for node in nodes if not isinstance(node.op, WindowBounds | Trim)]
        return [original(op) for op in ops]
