"""Run a program, holding back the wide steps that a later one may cancel.

Whatever else needs such a step runs it as it was written, and so does forcing a rewritten value.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import is_known
from sumout._discover import linear, moves
from sumout._discover.lazy import Part, Sum, Value, force
from sumout._discover.rules.cancelling import counts, logs, squares
from sumout._discover.rules.cancelling.pending import Pending, Rewritten, as_written, is_wide_sum
from sumout._discover.rules.protocol import Interpreting
from sumout._discover.table import Table, filled, plain
from sumout._ir import rules
from sumout._ir.intervals import Interval, intervals
from sumout._ir.primitives import COMPARISONS
from sumout._ir.program import Program, Step
from sumout._ir.source import current_origin, describe

_ROOT = "the root of a total"


def run_cancelling(interpreter: Interpreting, program: Program, inputs: Sequence[Any]) -> list[Value]:
    results = program.walk(inputs, plain, _Run(interpreter, program).apply)
    return [as_written(interpreter, x) for x in results]


def _feeding(program: Program, values: Iterable[int | None], names: Collection[str]) -> set[Step]:
    """The steps on floats, with these names, that lead to these values through only such steps."""
    wanted, found = set(values), set()
    for step in reversed(program.steps):
        if step.name in names and step.outputs[0] in wanted:
            kinds = step.operand_types[0], step.result_types[0]
            if all(dtypes.is_floating(kind.dtype) and kind.size for kind in kinds):
                found.add(step)
                wanted.update(step.inputs)
    return found


class _Run:
    def __init__(self, interpreter: Interpreting, program: Program) -> None:
        self._interpreter, self._program, steps = interpreter, program, program.steps
        self._under_log = _feeding(program, (x.inputs[0] for x in steps if x.name == "log"), logs.STEPS)
        self._under_square = _feeding(
            program, (x.inputs[0] for x in steps if squares.may_square(x)), squares.STEPS
        )
        self._tested = {var for step in steps if step.name in COMPARISONS for var in step.inputs}
        for step in reversed(steps):
            if step.outputs[0] in self._tested and counts.is_copy(step):
                self._tested.update(step.inputs)

    def apply(self, step: Step, operands: list[Any]) -> Sequence[Value | Pending]:
        operands = [x.value or x if isinstance(x, Pending) else x for x in operands]
        interpreter = self._interpreter
        first = operands[0].kind if operands and isinstance(operands[0], Pending) else None
        if step.name == "log" and isinstance(first, logs.Product) and first.is_large:
            found: Rewritten | None = logs.log_of(interpreter, operands[0], self._is_positive)
            return self._unless_in_doubt(found, step, operands)
        if first is _ROOT and squares.squares(step, operands):
            found = squares.square_of(interpreter, operands[0], self._is_positive)
            return self._unless_in_doubt(found, step, operands)
        if rules.is_xlogy(step) and is_wide_sum(total := as_written(interpreter, operands[0])):
            return self._unless_in_doubt(self._xlogy(step, total, operands[1]), step, operands)
        kind = self._kind(step, operands)
        if kind is None and any(isinstance(x, Pending) for x in operands):
            return self.apply(step, [as_written(interpreter, x) for x in operands])
        if kind is None:
            return interpreter.apply(step, operands)
        pending = Pending(step, operands, kind)
        if isinstance(kind, counts.Homogeneous) and kind.is_complete:
            return self._unless_in_doubt(counts.of_expression(interpreter, pending), step, operands)
        return [pending]

    def _kind(self, step: Step, operands: list[Any]) -> Any:
        """What is known of the result, if the step should wait."""
        kinds = [x.kind for x in operands if isinstance(x, Pending)]
        is_root = step in self._under_square and all(x is _ROOT for x in kinds)
        if is_root and squares.keeps_root(step, operands):
            return _ROOT
        is_factor = step in self._under_log and all(isinstance(x, logs.Product) for x in kinds)
        if is_factor and (product := logs.product(step, operands)):
            return product
        is_tested = any(
            var in self._tested and is_wide_sum(x) for var, x in zip(step.inputs, operands, strict=True)
        )
        return counts.homogeneous(step, operands) if kinds or is_tested else None

    def _xlogy(self, step: Step, total: Value, other: Value | Pending) -> Rewritten | None:
        interpreter, kind = self._interpreter, step.result_types[0]
        body, other = rules.custom_body(step), force(as_written(interpreter, other))

        def at(count: int) -> Table:
            return force(interpreter.run(body, [filled(count, total.dtype, total.shape), other])[0])

        return counts.of_total(moves.stretch(linear.cast(total, kind.dtype), kind.shape), at)

    def _unless_in_doubt(self, found: Rewritten | None, step: Step, operands: list[Any]) -> list[Value]:
        """Doubts that only the parameters can settle make the rewrite a shortcut: NaN if it fails."""
        graph, kind = self._interpreter.graph, step.result_types[0]
        written = functools.partial(as_written, self._interpreter, Pending(step, operands, None))
        doubts = [x for x in found.doubts if not is_known(x) or x.any()] if found else []
        if found is None or any(map(is_known, doubts)) or (doubts and not graph.shortcuts):
            return [written()]
        value = moves.stretch(found.value, kind.shape)
        if doubts:
            fails = jnp.stack([jnp.any(flags) for flags in doubts]).any()
            graph.note_shortcut(fails, describe(current_origin()))
            nan = plain(jnp.where(fails, np.nan, 0).astype(kind.dtype))
            value = linear.add(value, moves.stretch(nan, kind.shape))
        # It is forced as written and not from operands, so it cannot be built at other values of its tables.
        return [Sum(kind.shape, kind.dtype, [Part(value)], [], lambda: force(written()), is_linear=False)]

    def _is_positive(self, var: int | None) -> bool:
        return self._intervals.get(var, Interval()).low >= 0

    @functools.cached_property
    def _intervals(self) -> dict[int | None, Interval]:
        program = self._program
        every = [var for step in program.steps for var in step.outputs if var is not None]
        found = intervals(program.computing(every), [Interval()] * len(program.inputs))
        return dict(zip(every, found, strict=True))
