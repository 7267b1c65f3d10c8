"""Discovery for filtering, where it matters which of the user's terms a factor comes from.

Otherwise a term may be merged into any other that reads its variables, as evidence into the next transition.
Here every `+` on the way to the result keeps its two sides apart. So does a `-` from the running total. Any
other sum of a few variables' terms stays whole, as a transition and its normaliser must.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sumout._base.arrays import shrink
from sumout._discover import moves
from sumout._discover.align import apply
from sumout._discover.interpret import Interpreter
from sumout._discover.lazy import Sum, Value, as_sum, force
from sumout._discover.slots import common_layout
from sumout._discover.table import Table
from sumout._graph.builder import GraphBuilder
from sumout._ir import axes
from sumout._ir.elementwise import op_of
from sumout._ir.primitives import CUMULATIVE, PASSIVE
from sumout._ir.program import Program, Step

_SCALING = frozenset({"mul", "neg", "convert_element_type", *PASSIVE})


@dataclass(frozen=True)
class _AsWritten(Interpreter):
    apart: frozenset[Step] = frozenset()

    def _dispatch(self, step: Step, values: list[Value]) -> Sequence[Value]:
        tables = [x for x in values if isinstance(x, Table) and x.slots and x.dtype.kind in "fi"]
        if step.name in ("add", "sub") and len(tables) == 2:
            left, right = (moves.stretch(x, step.result_types[0].shape) for x in tables)
            if step in self.apart:
                values = [as_sum(left), right]
            elif len(common_layout([left, right]).slots) <= max(2, len(left.slots), len(right.slots)):
                return [apply(op_of(step), left, right)]
        results = super()._dispatch(step, values)
        return [_running(step, values[0], results[0])] if step.name in CUMULATIVE else results


def _running(step: Step, operand: Value, result: Value) -> Value:
    """A cumulative result whose elements read only the variables so far, which traced values do not show."""
    axis, order = axes.worked_axes(step)[0], -1 if axes.runs_backwards(step) else 1

    def narrowed(before: Table, after: Table) -> Table:
        slots = []
        for slot in after.slots:
            is_read = np.zeros(after.shape, bool)
            for own in before.slots:
                is_read |= own.ids == slot.ids
            so_far = np.cumsum(is_read.swapaxes(0, axis)[::order], 0)[::order].swapaxes(0, axis) > 0
            is_later = is_read.any(axis, keepdims=True) & ~so_far
            slots.append(slot._replace(ids=shrink(np.where(is_later, -1, slot.ids))))
        return replace(after, slots=tuple(slots))

    if isinstance(result, Sum):
        build = result.build
        result.build = lambda table: narrowed(table, build(table))
    return narrowed(force(operand), result) if isinstance(result, Table) else result


def interpreter_as_written(graph: GraphBuilder, program: Program, arrays: int) -> Interpreter:
    """For a program whose first inputs are this many `arrays` of variables, and whose first result counts."""
    graph.as_written = True
    varying: set[int | None] = set(program.inputs[:arrays])
    for step in program.steps:
        if not varying.isdisjoint(step.inputs):
            varying.update(var for var in step.outputs if var is not None)
    # The values that are added up, and whether each is the running total.
    is_total: dict[int | None, bool] = {program.outputs[0]: True}
    apart = set()
    for step in reversed(program.steps):
        if not step.outputs or (running := is_total.get(step.outputs[0])) is None:
            continue
        operands = [var for var in step.inputs if var in varying]
        if step.name == "add" or (step.name == "sub" and running):
            apart.add(step)
            is_total |= {step.inputs[1]: False, step.inputs[0]: running}
        elif step.name in _SCALING and len(operands) == 1:
            is_total[operands[0]] = running
        elif step.name == "reduce_sum" or (running and step.name == "div" and operands == [step.inputs[0]]):
            is_total[step.inputs[0]] = False
        elif running and step.name == "select_n":
            is_total |= dict.fromkeys(step.inputs[1:], False)
    return _AsWritten(graph, apart=frozenset(apart))
