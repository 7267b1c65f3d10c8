"""Run a program on tables: one rule for each family of primitives."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sumout import dtypes
from sumout._base.arrays import along
from sumout._discover import folds, linear, logic, moves
from sumout._discover.align import apply, is_level
from sumout._discover.hidden import hidden
from sumout._discover.lazy import (
    All,
    Sum,
    Value,
    force,
    is_all,
    is_data,
    number,
    reads_variables,
    size_of,
    violations,
)
from sumout._discover.rebind import along_core, call_plain
from sumout._discover.rules import control, custom, indexing, products, scans
from sumout._discover.rules.cancelling.run import run_cancelling
from sumout._discover.rules.cumulative import running, running_sum
from sumout._discover.sparsity import with_zeros
from sumout._discover.table import Table, plain
from sumout._graph.builder import GraphBuilder
from sumout._graph.variables import Variables
from sumout._ir import axes
from sumout._ir.carries import moved_operands
from sumout._ir.elementwise import MAXIMUM, MINIMUM, MULTIPLY, op_of
from sumout._ir.intervals import extremes
from sumout._ir.primitives import (
    CUMULATIVE,
    ELEMENTWISE,
    LINEAR,
    MOVES,
    PASSIVE,
    READS,
    REARRANGING,
    REDUCTIONS,
    WINDOWS,
    WRITES,
)
from sumout._ir.program import Program, Step, eagerly, zeros


@dataclass(frozen=True)
class Interpreter:
    """The default graph is empty, and serves for tables that read no variable."""

    graph: GraphBuilder = field(default_factory=lambda: GraphBuilder(Variables(()), dtypes.default_float()))
    keeps_rules: bool = True

    def values_only(self) -> "Interpreter":
        return replace(self, keeps_rules=False)

    def sketch(self, program: Program, inputs: Sequence[Any]) -> list[Table]:
        with self.graph.paused():
            return [force(value) for value in self.run(program, inputs)]

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Value]:
        return run_cancelling(self, program, inputs)

    def apply(self, step: Step, values: list[Value]) -> Sequence[Value]:
        if all(math.prod(kind.shape) == 0 for kind in step.result_types):
            return [plain(zeros(kind)) for kind in step.result_types]
        values = [plain(zeros(value)) if size_of(value) == 0 else value for value in values]
        results = self._dispatch(step, values)
        if step.name in _COMBINING:
            results = [hidden(x) if isinstance(x, Table) else x for x in results]
        if self.graph.met_infinity is not None and _may_hide_nan(step, values):
            for table in (x.forced if isinstance(x, Sum) else x for x in values):
                if isinstance(table, Table) and not table.known and dtypes.is_inexact(table.dtype):
                    self.graph.keep_nan(table.values)
        traced = frozenset().union(*(value.traced for value in values if isinstance(value, Table)))
        if traced:
            return [_from_traced(result, traced) for result in results]
        return results

    def _dispatch(self, step: Step, values: list[Value]) -> Sequence[Value]:
        if step.name == "iota":
            return [_iota(step)]
        if step.name == "cond" and is_data(values[0]):
            return control.cond(self, step, values)
        if not any(map(reads_variables, values)):
            tables = [force(value) for value in values]
            if not _gains_from_rule(step, tables):
                return _as_written(step, tables)
        if step.name in PASSIVE:
            return values
        if step.name in _WITH_BODIES:
            return _WITH_BODIES[step.name](self, step, values)
        if step.name in RULES and (result := RULES[step.name](step, *values)) is not None:
            return [result]
        if step.name in ELEMENTWISE:
            values = [moves.stretch(x, step.result_types[0].shape) for x in values]
            return [with_zeros(step.name, values, _elementwise(step, values))]
        if step.name in REARRANGING and (order := axes.rearrangement(step)) is not None:
            return [moves.rearrange(values[0], order, step.result_types[0].shape)]
        if step.name in MOVES:
            return [_move(step, values[0], i) for i in range(len(step.outputs))]
        if (lanes := axes.lanes(step)) is not None:
            return along_core(step.bind, [force(value) for value in values], *lanes)
        return custom.call(self, step, values)


def on_data(step: Step, operands: Iterable[np.ndarray]) -> list[Table]:
    """The results of a step on known arrays. The rules use NumPy, and keep equal elements shared."""
    return [force(value) for value in Interpreter().apply(step, [plain(x) for x in operands])]


def _may_hide_nan(step: Step, values: Sequence[Value]) -> bool:
    """Whether a NaN in an operand can change a result without making it NaN, as in a comparison or a sort."""
    if step.name in ("cond", "custom_jvp_call") and any(map(reads_variables, values)):
        return False  # Their bodies are run step by step.
    is_arithmetic = step.name in ELEMENTWISE or step.name in LINEAR or step.name in _CARRY_NAN
    stays_inexact = all(dtypes.is_inexact(kind.dtype) for kind in step.result_types)
    return not (stays_inexact and (is_arithmetic or moved_operands(step) is not None))


def _from_traced(value: Value, traced: frozenset[str]) -> Value:
    return replace(value, traced=traced) if isinstance(value, Table) and not value.known else value


def _gains_from_rule(step: Step, tables: Sequence[Table]) -> bool:
    """For operands that read no variable: whether a rule saves a compilation, or keeps elements shared."""
    if not all(dtypes.is_numeric(x.dtype) for x in (*tables, *step.result_types)):
        return False
    if step.name in ELEMENTWISE or step.name == "broadcast_in_dim":
        return True
    if any(size_of(table) == 0 for table in tables) and step.name != "concatenate":
        return False
    known = all(table.known for table in tables)
    if step.name in PASSIVE or step.name in ("pad", "scatter-add") or axes.scatter_sets(step):
        return known
    if step.name in READS:
        return all(table.known for table in tables[1:])
    shares = any(table.is_compact and not table.known for table in tables)
    if step.name in REARRANGING or step.name in MOVES or step.name in _KEEP_SHARING:
        return known or shares
    return shares and (step.name == "triangular_solve" or axes.lanes(step) is not None)


def _as_written(step: Step, tables: Sequence[Table]) -> list[Table]:
    results = call_plain(step.bind, tables)
    # A loop may count steps beside its other work, and the count may be an index later.
    known = {i for i, table in enumerate(tables) if table.known}
    from_data = [i for i, own in enumerate(step.sources()) if i in step.wanted and own <= known]
    if from_data and len(known) < len(tables):
        found = eagerly(lambda: step.bind(*(x.dense() if x.known else zeros(x) for x in tables)), [])
        return [plain(found[i]) if i in from_data else result for i, result in enumerate(results)]
    return results


def _iota(step: Step) -> Table:
    kind, axis = step.result_types[0], axes.named_axis(step)
    return plain(
        np.broadcast_to(along(np.arange(kind.shape[axis]).astype(kind.dtype), axis, kind.ndim), kind.shape)
    )


def _elementwise(step: Step, values: list[Value]) -> Value:
    name, op, dtype = step.name, op_of(step), step.result_types[0].dtype
    if name == "select_n":
        return logic.select(*values)
    if name == "convert_element_type":
        return linear.cast(values[0], dtype, op)
    if name == "log" and isinstance(values[0], All):
        return logic.log_of_flags(values[0])
    with_zero = name in ("eq", "ne", "gt") and is_all(values[1], 0)
    if with_zero and (flags := logic.compare_with_zero(values[0], name == "eq")) is not None:
        return flags
    if dtypes.is_bool(dtype):
        if name in ("and", "or", "min", "max"):
            return logic.conjoin(values[0], values[1], name in ("or", "max"), op)
        if name == "not":
            return logic.invert(values[0])
    if name == "stop_gradient":
        return values[0] if isinstance(values[0], All) else linear.stop_gradient(values[0])
    if dtypes.is_numeric(dtype) and not dtypes.is_bool(dtype) and all(x.dtype == dtype for x in values):
        terms = [number(value) for value in values]
        if name in ("add", "add_any", "mul"):
            return (linear.multiply if name == "mul" else linear.add)(*terms)
        if name in ("sub", "div"):
            return (linear.subtract if name == "sub" else linear.divide)(terms[0], terms[1], op)
        if name == "neg":
            return linear.negate(terms[0])
    return apply(op, *map(force, values))


def _move(step: Step, value: Value, result: int) -> Any:
    kind = step.result_types[result]
    if step.outputs[result] is None or math.prod(kind.shape) == 0:
        return plain(zeros(kind))
    return moves.pick(value, axes.coordinates(step, result), kind.shape)


def _join(step: Step, *values: Value) -> Value:
    axis = axes.named_axis(step)
    if step.name == "stack":
        order = [*range(axis), None, *range(axis, len(values[0].shape))]
        values = tuple(moves.rearrange(value, order) for value in values)
    return moves.join(values, axis)


def _pad(step: Step, operand: Value, padding: Value) -> Value:
    shape = step.result_types[0].shape
    positions = [along(own, axis, len(shape)) for axis, own in enumerate(axes.padded_positions(step))]
    return indexing.padded(operand, padding, positions, shape)


def _gather(step: Step, operand: Value, *indices: Value) -> Value:
    return indexing.gather(operand, axes.indexing(step), [force(index) for index in indices])


def _scatter(step: Step, operand: Value, *rest: Value) -> Value | None:
    if not axes.is_plain_write(step):
        return None
    indices, updates = axes.indices_and_updates(step, rest)
    return indexing.write(step.name, operand, axes.indexing(step), [force(x) for x in indices], updates)


def _reduce(step: Step, value: Value) -> Value | None:
    if dtypes.is_bool(value.dtype):
        return _reduce_flags(step, value)
    table, worked = force(value), axes.worked_axes(step)
    folds_up = step.name in _FOLDS and folds.can_fold(table) and not is_level(table, worked)
    return folds.fold(_FOLDS[step.name], table, worked) if folds_up else None


def _accumulate(step: Step, value: Value) -> Value | None:
    return running(_FOLDS[step.name], force(value), axes.worked_axes(step)[0], axes.runs_backwards(step))


def _reduce_flags(step: Step, value: Value) -> Value:
    negated = step.name in ("reduce_or", "reduce_max")
    return logic.flags(linear.total(violations(value, negated), axes.worked_axes(step)), negated)


def _reduce_window(step: Step, value: Value) -> Value | None:
    count = len(value.shape)
    window = tuple(range(count, 2 * count))
    if step.name == "reduce_window_sum":
        return linear.total(number(products.patches(value, 0, axes.window_positions(step))), window)
    if dtypes.is_bool(value.dtype):
        return None
    low, high = extremes(value.dtype)
    is_max = step.name == "reduce_window_max"
    patches = force(products.patches(value, low if is_max else high, axes.window_positions(step)))
    lanes = tuple(range(count))
    return along_core(lambda x: [x.max(window) if is_max else x.min(window)], [patches], lanes, lanes)[0]


_FOLDS = {
    **dict.fromkeys(["reduce_prod", "cumprod"], MULTIPLY),
    **dict.fromkeys(["reduce_max", "cummax"], MAXIMUM),
    **dict.fromkeys(["reduce_min", "cummin"], MINIMUM),
}
# Their results may take fewer values than their operands have joint states.
_COMBINING = ELEMENTWISE | READS | REDUCTIONS | CUMULATIVE | {"argmax", "argmin", "dot_general", "sort"}
_CARRY_NAN = frozenset({"conv_general_dilated", "dot_general", "reduce_max", "reduce_min", "reduce_prod"})
_KEEP_SHARING = frozenset({"concatenate", "stack", "reduce_sum", "cumsum", "dot_general", "custom_jvp_call"})
_WITH_BODIES: dict[str, Callable[..., Sequence[Value]]] = {
    "scan": scans.scan,
    "while": control.while_loop,
    "cond": control.cond,
}
# A rule takes the step and its operands, and gives its result; or None, to leave it to the general rules.
RULES: dict[str, Callable[..., Value | None]] = {
    **dict.fromkeys(["concatenate", "stack"], _join),
    "pad": _pad,
    **dict.fromkeys(READS, _gather),
    **dict.fromkeys(WRITES, _scatter),
    "reduce_sum": lambda step, x: linear.total(number(x), axes.worked_axes(step)),
    **dict.fromkeys(["reduce_and", "reduce_or", "reduce_min", "reduce_max", "reduce_prod"], _reduce),
    **dict.fromkeys(["cumprod", "cummax", "cummin"], _accumulate),
    "cumsum": lambda step, x: running_sum(number(x), axes.worked_axes(step)[0], axes.runs_backwards(step)),
    "dot_general": lambda step, x, y: products.dot(x, y, axes.dot(step), step.result_types[0].dtype),
    "triangular_solve": lambda step, a, b: products.solve(
        step.bind, force(a), force(b), axes.right_hand_sides(step)
    ),
    "conv_general_dilated": lambda step, x, y: products.convolve(
        x, y, axes.convolution(step), step.result_types[0].dtype
    ),
    **dict.fromkeys(WINDOWS, _reduce_window),
}
