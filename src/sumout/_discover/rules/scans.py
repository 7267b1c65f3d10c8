"""A scan, carry by carry. Once a carry is known at every step, the body runs on all steps at once."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._discover import linear
from sumout._discover.align import is_level, widen
from sumout._discover.lazy import Value, force, reads_variables, size_of
from sumout._discover.rebind import by_colour, call_plain, joint_slots, stand_in
from sumout._discover.rules import copies, indexing
from sumout._discover.rules.cumulative import running_sum
from sumout._discover.rules.protocol import Interpreting
from sumout._discover.table import Table, filled
from sumout._ir import axes, views
from sumout._ir.carries import accumulates, only_write
from sumout._ir.program import Program, Step, through_carries, trace
from sumout._ir.source import current_origin, describe
from sumout.errors import IntractableError

MAX_UNROLLED_STEPS = 2000


def scan(interpreter: Interpreting, step: Step, values: list[Value]) -> list[Any]:
    view = views.scan_view(step.eqn.params)
    consts, start, xs = view.split_inputs(values)
    if view.length == 0:
        return [*start, *(filled(0, kind.dtype, kind.shape) for kind in step.result_types[view.num_carry :])]

    def in_time_order(value: Value) -> Value:
        return linear.rows(value, np.arange(view.length)[::-1]) if view.reverse else value

    loop = _Loop(interpreter, step.bodies[0], view.length, consts, start, [in_time_order(x) for x in xs])
    wanted = [i for i, var in enumerate(step.outputs) if var is not None]
    for group in loop.groups(wanted):
        loop.resolve(group, wanted)
    results: list[Any] = [*loop.end, *[None] * (len(step.outputs) - view.num_carry)]
    stacked = [i for i in wanted if i >= view.num_carry]
    for i, value in zip(stacked, loop.at_every_step(stacked), strict=True):
        results[i] = in_time_order(value)
    return results


class _Loop:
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
        self.batched = self._batched(body)

    def _batched(self, body: Program) -> Program:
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
        return self.interpreter.run(self.batched.keeping(outputs), inputs or self.inputs)

    def resolve(self, group: list[int], wanted: list[int]) -> None:
        own, start = [self.first + c for c in group], [self.start[c] for c in group]
        read = frozenset().union(*(self.body.sources[c] for c in group))
        others = sorted(read.difference(own))
        if all(size_of(value) == 0 for value in start):
            found = [filled(0, value.dtype, (self.length + 1, *value.shape)) for value in start]
            return self._set_history(group, found)
        if read.isdisjoint(own):
            return self._set_steps(group[0], self.at_every_step(group)[0])
        is_count = len(group) == 1 and not others and dtypes.is_integer(start[0].dtype)
        if is_count and not reads_variables(start[0]) and accumulates(self.batched.keeping(group), own[0]):
            return self._accumulate(group[0])  # in NumPy, where running the loop would compile it
        if not any(map(reads_variables, [*start, *(self.inputs[i] for i in others)])):
            tables = [force(value) for value in (*start, *(self.inputs[i] for i in others))]
            return self._set_history(group, call_plain(self._as_scan(group, others), tables))
        readers = {i for c in self.groups(wanted) for i in c}.union(wanted).difference(group)
        is_unread = len(group) == 1 and not any(own[0] in self.body.sources[i] for i in readers)
        if is_unread and (write := only_write(self.body.keeping(group), own[0])) is not None:
            return self._fill_buffer(group[0], write)
        batched = self.batched.keeping(group)
        if len(group) == 1 and accumulates(batched, own[0]):
            return self._accumulate(group[0])
        if len(group) == 1 and accumulates(batched, own[0], "or"):
            return self._accumulate(group[0], negated=True)
        history: Sequence[Value] | None = copies.history(self.interpreter, batched, self.inputs, own, start)
        if history is None:
            with contextlib.suppress(IntractableError):
                history = self._state_by_state(group, others)
        return self._set_history(group, history or self._unrolled(group, others))

    def _set_history(self, group: list[int], history: Sequence[Value]) -> None:
        """From each carry's value at the start and after every step."""
        for c, values in zip(group, history, strict=True):
            self.inputs[self.first + c] = linear.rows(values, np.arange(self.length))
            self.end[c] = linear.rows(values, self.length)

    def _set_steps(self, carry: int, after: Value) -> None:
        first = linear.stretch(self.start[carry], (1, *after.shape[1:]))
        later = [linear.rows(after, np.arange(self.length - 1))] if self.length > 1 else []
        self.inputs[self.first + carry] = linear.join([first, *later], 0)
        self.end[carry] = linear.rows(after, self.length - 1)

    def _accumulate(self, carry: int, negated: bool = False) -> None:
        """A running total; or, of flags, a running `and`, or an `or` if negated."""
        start, inputs = self.start[carry], list(self.inputs)
        is_flag = dtypes.is_bool(start.dtype)
        inputs[self.first + carry] = filled(is_flag and not negated, start.dtype, (self.length, *start.shape))
        convert = functools.partial(linear.violations, negated=negated) if is_flag else linear.number
        first, terms = convert(start), convert(self.at_every_step([carry], inputs)[0])
        after = linear.add(linear.stretch(first, terms.shape), running_sum(terms, 0))
        end = linear.add(first, linear.total(terms, [0]))
        self._set_steps(carry, linear.flags(after, negated) if is_flag else after)
        self.end[carry] = linear.flags(end, negated) if is_flag else end

    def _fill_buffer(self, carry: int, write: Step) -> None:
        """Nothing reads the carry during the loop, so all its writes are one scatter."""
        operands = self.body.computing([var for var in write.inputs[1:] if var is not None])
        indices, updates = axes.indices_and_updates(
            write, self.interpreter.run(self._batched(operands), self.inputs)
        )
        view = axes.indexing(write).repeated(self.length)
        self.end[carry] = indexing.write(
            write.name, self.start[carry], view, [force(x) for x in indices], updates
        )

    def _as_scan(self, group: list[int], others: list[int]) -> Any:
        """A function from the group's start and the other inputs that it reads to its history."""
        body = self.body.keeping(group)

        def run(*values: Array) -> list[Array]:
            start, given = list(values[: len(group)]), dict(zip(others, values[len(group) :], strict=True))

            def advance(carry: list[Array], row: dict[int, Array]) -> tuple[list[Array], list[Array]]:
                inputs = {**given, **row, **{self.first + c: x for c, x in zip(group, carry, strict=True)}}
                return body(*map(inputs.get, range(len(self.inputs)))), carry

            rows = {i: x for i, x in given.items() if i >= self.first}
            end, before = lax.scan(advance, start, rows, self.length)
            return [lax.concatenate([x, last[None]], 0) for x, last in zip(before, end, strict=True)]

        return run

    def _state_by_state(self, group: list[int], others: list[int]) -> list[Table] | None:
        """Run the loop itself in each state, if the steps bring in no new variables."""
        given = {i: force(self.inputs[i]) for i in others}
        inputs: list[Any] = [given.get(i) for i in range(len(self.inputs))]
        for i, table in given.items():
            if i >= self.first:
                if not is_level(table, [0]):
                    return None
                slots = tuple(slot._replace(ids=slot.ids[0]) for slot in widen(table, [0]).slots)
                inputs[i] = stand_in(slots, table.shape[1:], table.dtype)
        start = [force(self.start[c]) for c in group]
        positions = [self.first + c for c in group]
        settled = settle(self.interpreter, self.body.keeping(group), inputs, positions, start)
        reads = [[slot._replace(ids=slot.ids[None]) for slot in table.slots] for table in settled]
        return by_colour(self._as_scan(group, others), [*start, *given.values()], reads)

    def _unrolled(self, group: list[int], others: list[int]) -> list[Value]:
        body, history = self.body.keeping(group), [[self.start[c] for c in group]]
        for t in range(self.length):
            # Coupling that grows with each step is refused well before this, and with a better message.
            if t == 64 and self.length > MAX_UNROLLED_STEPS:
                raise IntractableError(
                    f"A loop carries a value that reads the discrete variables of all earlier steps, at\n    "
                    f"{describe(current_origin())}\nSuch a loop is unrolled, up to {MAX_UNROLLED_STEPS:,} "
                    f"steps, and this one has {self.length:,}. Carry only recent states and running totals, "
                    "or write the recurrence as a weighted sum."
                )
            inputs = {i: self.inputs[i] if i < self.first else linear.rows(self.inputs[i], t) for i in others}
            inputs.update((self.first + c, value) for c, value in zip(group, history[-1], strict=True))
            history.append(self.interpreter.run(body, [inputs.get(i) for i in range(len(self.inputs))]))
        return [
            linear.join([linear.stretch(x, (1, *x.shape)) for x in own], 0)
            for own in zip(*history, strict=True)
        ]


def settle(
    interpreter: Interpreting,
    body: Program,
    inputs: Sequence[Any],
    positions: Sequence[int],
    start: Sequence[Table],
) -> list[Table]:
    """Stand-ins for the carries at these positions, with every variable that any step can bring them."""
    inputs, carry = list(inputs), [stand_in(table.slots, table.shape, table.dtype) for table in start]

    def count(tables: Sequence[Table]) -> int:
        return sum(int((np.broadcast_to(s.ids, t.shape) >= 0).sum()) for t in tables for s in t.slots)

    while True:
        for i, table in zip(positions, carry, strict=True):
            inputs[i] = table
        after = interpreter.values_only().sketch(body, inputs)
        wider = [stand_in(joint_slots([a, b]), a.shape, a.dtype) for a, b in zip(carry, after, strict=True)]
        if count(wider) == count(carry):
            return carry
        carry = wider
