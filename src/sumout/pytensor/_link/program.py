"""Run a graph's stages in order, and move to the host what JAX turns out unable to run."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytensor
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.scalar import ScalarType

from sumout.pytensor._graph import Graph, conversion_of
from sumout.pytensor._link.compiled import CannotCompile, CompiledStage
from sumout.pytensor._link.staging import Staging
from sumout.pytensor._registry import Conversion
from sumout.pytensor._values import Value, is_array

RECOMPILATIONS_BEFORE_WARNING = 10

_LIBRARIES = str(Path(__file__).parents[2]), str(Path(pytensor.__file__ or "").parent)


class StagePlan:
    """A staged graph. `run` takes a list of its inputs' values to a list of its outputs'."""

    def __init__(self, graph: Graph, on_recompile: Callable[[set[Variable]], None]) -> None:
        self.staging = staging = Staging(graph)
        constants = list(dict.fromkeys(x for x in graph.outputs if isinstance(x, Constant)))
        self._constants = [x.data for x in constants]
        made = [x for stage in staging.stages for x in stage.graph.outputs]
        slots = {x: i for i, x in enumerate([*graph.inputs, *constants, *made])}

        def report(changed: list[Variable]) -> None:
            on_recompile({source for x in changed for source in staging.sources(x)})

        self.compiled = {
            stage: CompiledStage(stage.graph, report) for stage in staging.stages if stage.compiled
        }
        self._steps = [
            (
                self.compiled[stage].run if stage.compiled else stage.graph.run_on_host,
                [slots[x] for x in stage.graph.inputs],
            )
            for stage in staging.stages
        ]
        # A compiled stage's result is new. Any other output may be a view of an input or of another one.
        fresh = {x for stage in staging.stages if stage.compiled for x in stage.graph.outputs}
        self._outputs = [slots[x] for x in graph.outputs]
        self._finishes = []
        for position, x in enumerate(graph.outputs):
            if isinstance(x.type, ScalarType):
                self._finishes.append((position, np.dtype(x.type.dtype).type))
            elif x not in fresh:
                self._finishes.append((position, np.array if is_array(x) else copy.deepcopy))
            fresh.discard(x)
        self.run: Callable[[list[Value]], list[Value]] = self._run_stages
        if len(staging.stages) == 1 and not self._finishes:
            only = staging.stages[0].graph
            if (only.inputs, only.outputs) == (graph.inputs, graph.outputs):
                self.run = self._steps[0][0]  # The usual case, at no overhead.

    def _run_stages(self, arguments: list[Value]) -> list[Value]:
        values = arguments + self._constants
        for step, inputs in self._steps:
            values += step([values[i] for i in inputs])
        results = [values[i] for i in self._outputs]
        for position, finish in self._finishes:
            results[position] = finish(results[position])
        return results


class StagedFunction:
    """What a compiled `pytensor.function` runs: a plan, which is replaced if JAX fails on a node."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.graph = Graph.lowered(inputs, outputs, staged=True)
        self.plan = StagePlan(self.graph, self._count_recompilation)
        self.fallbacks: dict[Apply, str] = {}
        """Why JAX could not run a node as first planned."""
        self._recompilations: Counter[Variable] = Counter()
        self._has_warned = False

    def __call__(self, arguments: list[Value]) -> list[Value]:
        try:
            return self.plan.run(arguments)
        except CannotCompile as error:
            failure = error  # Handled outside, so that it is not shown as the context of the user's error.
        return self._recover(failure, arguments)

    def _recover(self, failure: CannotCompile, arguments: list[Value]) -> list[Value]:
        """Run a call that JAX could not, and keep the new plan only if the call succeeds.

        So a mistake in the arguments raises what the Python backend raises, and slows no later call.
        """
        before: dict[Apply, Conversion] = {}
        reasons: dict[Apply, str] = {}
        try:
            while not conversion_of(node := failure.node).on_host:
                before.setdefault(node, conversion_of(node))
                reasons[node] = str(failure.__cause__).partition("\n")[0]
                node.tag.conversion = _fallback(conversion_of(node))
                plan = StagePlan(Graph(self.graph.inputs, self.graph.outputs), self._count_recompilation)
                try:
                    results = plan.run(arguments)
                except CannotCompile as error:
                    failure = error
                else:
                    self.plan = plan
                    self.fallbacks |= reasons
                    before.clear()
                    return results
            raise failure.__cause__ or failure
        finally:
            for changed, conversion in before.items():
                changed.tag.conversion = conversion

    def _count_recompilation(self, causes: set[Variable]) -> None:
        self._recompilations.update(causes)
        frequent = [x for x in self.graph.inputs if self._recompilations[x] >= RECOMPILATIONS_BEFORE_WARNING]
        if frequent and not self._has_warned:
            self._has_warned = True
            names = ", ".join(
                repr(x.name) if x.name else f"number {self.graph.inputs.index(x)}" for x in frequent
            )
            warnings.warn(
                f"This function keeps recompiling, because input {names} changes a shape between calls. "
                "Pad to a few fixed sizes, or use another mode for it; sumout.pytensor.explain(function) "
                "shows what is static.",
                skip_file_prefixes=_LIBRARIES,
                stacklevel=2,
            )


def _fallback(conversion: Conversion) -> Conversion:
    if conversion.condition is not None and conversion.condition not in conversion.static:
        return replace(conversion, static=(conversion.condition, *conversion.static))
    return replace(conversion, on_host=True)
