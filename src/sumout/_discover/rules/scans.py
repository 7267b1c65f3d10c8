"""A scan, carry by carry. Once a carry is known at every step, the body runs on all steps at once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._discover import linear, logic, moves, recurrence
from sumout._discover.align import is_level, widen
from sumout._discover.lazy import (
    Number,
    Value,
    force,
    is_known_throughout,
    number,
    reads_variables,
    size_of,
    slots_under,
    violations,
)
from sumout._discover.rebind import Function, by_colour, call_plain, joint_slots, stand_in
from sumout._discover.rules import copied, indexing
from sumout._discover.rules.cumulative import running_sum
from sumout._discover.rules.protocol import Interpreting
from sumout._discover.table import Table, filled
from sumout._graph.refusals import Cause, refuse
from sumout._ir import axes, views
from sumout._ir.carries import accumulates, is_reset, only_write
from sumout._ir.program import Program, Step, substituted, through_carries, trace
from sumout._ir.source import current_origin, describe
from sumout.errors import IntractableError

# Each step is analysed and compiled on its own, so a longer loop would take too long.
MAX_UNROLLED_STEPS = 2000


def scan(interpreter: Interpreting, step: Step, values: list[Value]) -> list[Any]:
    view = views.scan_view(step.eqn.params)
    consts, start, xs = view.split_inputs(values)
    if view.length == 0:
        return [*start, *(filled(0, kind.dtype, kind.shape) for kind in step.result_types[view.num_carry :])]

    def in_time_order(value: Value) -> Value:
        return moves.rows(value, np.arange(view.length)[::-1]) if view.reverse else value

    loop = _Loop(interpreter, step.bodies[0], view.length, consts, start, [in_time_order(x) for x in xs])
    for group in loop.groups(step.wanted):
        loop.resolve(group, step.wanted)
    results: list[Any] = [*loop.end, *[None] * (len(step.outputs) - view.num_carry)]
    stacked = [i for i in step.wanted if i >= view.num_carry]
    for i, value in zip(stacked, loop.at_every_step(stacked), strict=True):
        results[i] = in_time_order(value)
    return results


class _Carries(NamedTuple):
    """Carries that feed each other: their numbers, their positions among the body's inputs and their start.

    `others` has the positions of the other inputs that they read, all of which are resolved.
    """

    carries: list[int]
    positions: list[int]
    start: list[Value]
    others: list[int]
    reads_itself: bool
    is_read: bool  # by another carry or result, during the loop


class _Loop:
    """A scan whose carries become known, group by group, at all steps."""

    def __init__(
        self,
        interpreter: Interpreting,
        body: Program,
        length: int,
        consts: list[Value],
        start: list[Value],
        xs: list[Value],
    ) -> None:
        self.interpreter, self.body, self.length, self.start = interpreter, body, length, start
        self.first = len(consts)
        # The body's inputs, all but the consts with a leading axis of steps; None until resolved.
        self.inputs: list[Any] = [*consts, *[None] * len(start), *xs]
        self.end: list[Any] = [None] * len(start)
        stacked = [jax.ShapeDtypeStruct((length, *value.shape), value.dtype) for value in start]
        self.examples = [*consts, *stacked, *xs]
        self.batched = self.batch(body)
        self.reused: dict[int, Value] = {}

    def batch(self, body: Program) -> Program:
        """The same program on all steps at once."""
        in_axes = tuple(None if i < self.first else 0 for i in range(len(self.inputs)))
        return trace(jax.vmap(body.without_branches, in_axes, axis_size=self.length), self.examples)

    def groups(self, wanted: list[int]) -> list[list[int]]:
        """The carries that are needed, in sets that feed each other, each after those that it reads."""
        count = len(self.start)
        reads = [
            {i - self.first for i in own} & set(range(count))
            for own in through_carries(self.body.sources, self.first, count, keep_start=True)
        ]
        needed = sorted(set().union(*(reads[i] for i in wanted)), key=lambda c: len(reads[c]))
        found = dict.fromkeys(tuple(sorted(d for d in reads[c] if c in reads[d])) for c in needed)
        return [list(group) for group in found]

    def at_every_step(self, outputs: Sequence[int], inputs: Sequence[Any] | None = None) -> list[Value]:
        program = self.batched.keeping(outputs).given(list(self.reused))
        return self.interpreter.run(program, [*(inputs or self.inputs), *self.reused.values()])

    def resolve(self, carries: list[int], wanted: list[int]) -> None:
        """Find the carries' values at every step, by the first of the `_STRATEGIES` that applies."""
        positions = [self.first + c for c in carries]
        read = frozenset().union(*(self.body.sources[c] for c in carries))
        readers = {i for group in self.groups(wanted) for i in group}.union(wanted).difference(carries)
        group = _Carries(
            carries,
            positions,
            [self.start[c] for c in carries],
            others=sorted(read.difference(positions)),
            reads_itself=not read.isdisjoint(positions),
            is_read=any(not self.body.sources[i].isdisjoint(positions) for i in readers),
        )
        for strategy in _STRATEGIES:
            if strategy(self, group):
                return

    def inputs_of(self, group: _Carries, carries: Sequence[Any], others: Mapping[int, Any]) -> list[Any]:
        """The body's inputs: the group's carries, the others by position, and None for those not read."""
        return substituted([others.get(i) for i in range(len(self.inputs))], group.positions, carries)

    def set_history(self, group: _Carries, history: Sequence[Value], reuse: bool = False) -> bool:
        """From each carry's values, of shape `(length + 1, ...)`: at the start and after every step.

        With `reuse`, what reads a carry's new value takes it from there, so it is not defined twice.
        """
        for c, values in zip(group.carries, history, strict=True):
            self.inputs[self.first + c] = moves.rows(values, np.arange(self.length))
            self.end[c] = moves.rows(values, self.length)
            if reuse and any(self.batched.outputs[c] in step.outputs for step in self.batched.steps):
                self.reused[self.batched.outputs[c]] = moves.rows(values, 1 + np.arange(self.length))
        return True

    def set_steps(self, carry: int, after: Value) -> bool:
        """From one carry's values after every step."""
        later = [moves.rows(after, np.arange(self.length - 1))] if self.length > 1 else []
        self.inputs[self.first + carry] = moves.prepended(self.start[carry], *later)
        self.end[carry] = moves.rows(after, self.length - 1)
        return True

    def as_scan(self, group: _Carries) -> Function:
        """A function from the group's start and the other inputs that it reads to its history."""
        body, count = self.body.keeping(group.carries), len(group.carries)

        def run(*values: Array) -> list[Array]:
            start, given = list(values[:count]), dict(zip(group.others, values[count:], strict=True))

            def advance(carry: list[Array], row: dict[int, Array]) -> tuple[list[Array], list[Array]]:
                return body(*self.inputs_of(group, carry, given | row)), carry

            rows = {i: x for i, x in given.items() if i >= self.first}
            end, before = lax.scan(advance, start, rows, self.length)
            return [lax.concatenate([x, last[None]], 0) for x, last in zip(before, end, strict=True)]

        return run


def _empty(loop: _Loop, group: _Carries) -> bool:
    """Carries with no elements."""
    if any(map(size_of, group.start)):
        return False
    return loop.set_history(group, [filled(0, x.dtype, (loop.length + 1, *x.shape)) for x in group.start])


def _overwritten(loop: _Loop, group: _Carries) -> bool:
    """A carry that does not read itself, such as the previous state, is the body's result a step later."""
    return not group.reads_itself and loop.set_steps(group.carries[0], loop.at_every_step(group.carries)[0])


def _counter(loop: _Loop, group: _Carries) -> bool:
    """A count of steps is a running total in NumPy, where running the loop would compile it."""
    start = group.start[0]
    is_count = not group.others and dtypes.is_integer(start.dtype) and not reads_variables(start)
    return is_count and _running_total(loop, group)


def _without_variables(loop: _Loop, group: _Carries) -> bool:
    """Carries that read no discrete variable run as they are written."""
    given = [*group.start, *(loop.inputs[i] for i in group.others)]
    if any(map(reads_variables, given)):
        return False
    return loop.set_history(group, call_plain(loop.as_scan(group), [force(value) for value in given]))


def _buffer(loop: _Loop, group: _Carries) -> bool:
    """If nothing reads a carry during the loop, all its writes are one scatter."""
    is_unread = len(group.carries) == 1 and not group.is_read
    if not is_unread or (write := only_write(loop.body.keeping(group.carries), group.positions[0])) is None:
        return False
    operands = loop.body.computing([var for var in write.inputs[1:] if var is not None])
    indices, updates = axes.indices_and_updates(
        write, loop.interpreter.run(loop.batch(operands), loop.inputs)
    )
    view, indices = axes.indexing(write).repeated(loop.length), [force(x) for x in indices]
    loop.end[group.carries[0]] = indexing.write(write.name, group.start[0], view, indices, updates)
    return True


def _running_total(loop: _Loop, group: _Carries, joiner: str = "and") -> bool:
    """A carry that only adds to itself is a running Sum. Of flags, it counts violations."""
    (carry, *more), position, start = group.carries, group.positions[0], group.start[0]
    body = loop.batched.keeping(group.carries)
    if more or not accumulates(body, position, joiner):
        return False
    if (has_guard := is_reset(body, position)) and not loop.interpreter.graph.shortcuts:
        return False
    is_flag, negated, inputs = dtypes.is_bool(start.dtype), joiner == "or", list(loop.inputs)
    inputs[position] = filled(is_flag and not negated, start.dtype, (loop.length, *start.shape))
    convert = functools.partial(violations, negated=negated) if is_flag else number
    first, terms = convert(start), convert(loop.at_every_step([carry], inputs)[0])

    def finished(total: Number) -> Value:
        return logic.flags(total, negated) if is_flag else logic.reset(total) if has_guard else total

    if loop.interpreter.graph.hides and is_known_throughout(first) and is_known_throughout(terms):
        # With the start as its first term, one chain of hidden totals serves all that read the carry.
        totals = running_sum(moves.prepended(first, terms), 0)
        return loop.set_history(group, [finished(totals)], reuse=True)
    loop.set_steps(carry, finished(linear.add(moves.stretch(first, terms.shape), running_sum(terms, 0))))
    loop.end[carry] = finished(linear.add(first, linear.total(terms, [0])))
    return True


def _copied(loop: _Loop, group: _Carries) -> bool:
    """Carries whose elements are only moved about are a gather."""
    body = loop.batched.keeping(group.carries)
    history = copied.history(loop.interpreter, body, loop.inputs, group.positions, group.start)
    return history is not None and loop.set_history(group, history)


def _state_by_state(loop: _Loop, group: _Carries) -> bool:
    """If the steps bring in no new variables, the loop itself runs in each of their states."""
    try:
        given = {i: force(loop.inputs[i]) for i in group.others}
        inputs: list[Any] = [given.get(i) for i in range(len(loop.inputs))]
        for i, table in given.items():
            if i >= loop.first:
                if not is_level(table, [0]):
                    return False
                slots = tuple(slot._replace(ids=slot.ids[0]) for slot in widen(table, [0]).slots)
                inputs[i] = stand_in(slots, table.shape[1:], table.dtype)
        start = [force(value) for value in group.start]
        settled = settle(loop.interpreter, loop.body.keeping(group.carries), inputs, group.positions, start)
        reads = [[slot._replace(ids=slot.ids[None]) for slot in table.slots] for table in settled]
        history = by_colour(loop.as_scan(group), [*start, *given.values()], reads)
    except IntractableError:
        return False
    return loop.set_history(group, history)


def _few_values(loop: _Loop, group: _Carries) -> bool:
    """Carries that no parameter changes, and that take few values, are chains of hidden variables."""
    if not loop.interpreter.graph.hides:
        return False
    body, given = loop.batched.keeping(group.carries), {i: force(loop.inputs[i]) for i in group.others}

    def advance(carries: list[Table]) -> list[Table]:
        return loop.interpreter.sketch(body, loop.inputs_of(group, carries, given))

    found = recurrence.history(loop.interpreter.graph, [force(x) for x in group.start], loop.length, advance)
    return found is not None and loop.set_history(group, found, reuse=True)


def _unrolled(loop: _Loop, group: _Carries) -> bool:
    """Anything else is run one step at a time."""
    body, history = loop.body.keeping(group.carries), [group.start]
    for t in range(loop.length):
        # Coupling that grows with each step is refused well before this, and with a better message.
        if t == 64 and loop.length > MAX_UNROLLED_STEPS:
            raise _too_long(loop, history[-1])
        inputs = {
            i: loop.inputs[i] if i < loop.first else moves.rows(loop.inputs[i], t) for i in group.others
        }
        history.append(loop.interpreter.run(body, loop.inputs_of(group, history[-1], inputs)))
    return loop.set_history(group, [moves.stack(steps) for steps in zip(*history, strict=True)])


def _too_long(loop: _Loop, carries: Sequence[Value]) -> IntractableError:
    slots = [slot for value in (*carries, *loop.inputs) if value is not None for slot in slots_under(value)]
    advice = (
        f"Such a loop is unrolled, up to {MAX_UNROLLED_STEPS:,} steps, and this one has {loop.length:,}. "
        "Carry only recent states and running totals, or write the recurrence as a weighted sum."
    )
    ids = np.concatenate([np.zeros(0, int), *(slot.ids.ravel() for slot in slots)])
    return refuse(
        Cause.LONG_LOOP, loop.interpreter.graph.variables, ids, 0, [describe(current_origin())], advice
    )


# From the cheapest on. Each gives False, having changed nothing, if it does not apply to the group.
_STRATEGIES: Sequence[Callable[[_Loop, _Carries], bool]] = (
    _empty,
    _overwritten,
    _counter,
    _without_variables,
    _buffer,
    _running_total,
    functools.partial(_running_total, joiner="or"),
    _copied,
    _state_by_state,
    _few_values,
    _unrolled,
)


def settle(
    interpreter: Interpreting,
    body: Program,
    inputs: Sequence[Any],
    positions: Sequence[int],
    start: Sequence[Table],
) -> list[Table]:
    """Stand-ins for the carries at these positions, with every variable that any step can bring them."""
    carry = [stand_in(table.slots, table.shape, table.dtype) for table in start]

    def count(tables: Sequence[Table]) -> int:
        return sum(int((np.broadcast_to(s.ids, t.shape) >= 0).sum()) for t in tables for s in t.slots)

    while True:
        after = interpreter.values_only().sketch(body, substituted(inputs, positions, carry))
        wider = [stand_in(joint_slots([a, b]), a.shape, a.dtype) for a, b in zip(carry, after, strict=True)]
        if count(wider) == count(carry):
            return carry
        carry = wider
