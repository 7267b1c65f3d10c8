"""Scan as a JAX loop.

PyTensor hands each recurrent state a buffer whose first rows are its initial values, and writes the
steps after them, wrapping round. What comes back is the last rows, as many as the buffer has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.scan.op import Scan, ScanInfo

from sumout.pytensor._graph import Graph
from sumout.pytensor._lower.nodes import lower
from sumout.pytensor._lower.ops import PaddedScan, original
from sumout.pytensor._registry import Conversion, plans
from sumout.pytensor._trace import PASSED, Call, NeedsHostError
from sumout.pytensor._values import Value, cast, namespace

# Each unrolled step is compiled apart, so a longer scan whose shapes change is left to the host.
_MOST_UNROLLED_STEPS = 32


def _split[T](items: Sequence[T], *counts: int) -> list[list[T]]:
    """Groups of these lengths, and then the rest."""
    ends = np.cumsum([0, *counts]).tolist()
    return [list(items[start:stop]) for start, stop in zip(ends, [*ends[1:], None], strict=True)]


class Operands(NamedTuple):
    """The inputs of a Scan after its number of steps."""

    sequences: list[Any]
    gradients: list[Any]
    """Buffers that are read and written at several taps. Only gradients of scans have them."""
    recurrent: list[Any]
    untraced: list[Any]
    mapped_lengths: list[Any]
    invariant: list[Any]

    @classmethod
    def of(cls, info: ScanInfo, inputs: Sequence[Any]) -> "Operands":
        recurrent = info.n_mit_sot + info.n_sit_sot
        counts = info.n_seqs, info.n_mit_mot, recurrent, info.n_untraced_sit_sot, info.n_nit_sot
        return cls(*_split(inputs, *counts))


class State(NamedTuple):
    windows: list[list[Value]]
    """The rows of each gradient buffer that this step and the last both reach."""
    recent: list[list[Value]]
    """The latest values of each recurrent state, oldest first."""
    untraced: list[Value]


class Iteration(NamedTuple):
    """What one run of the body gives."""

    state: State
    finished: list[Value]
    """The row that left each window."""
    rows: list[Value]
    """This step's value of each recurrent output, then of each mapped one."""
    stop: Value | None
    status: Value | None


@plans(Scan, PaddedScan)
def plan_scan(node: Apply) -> Conversion | None:
    op = original(node.op)
    info = op.info
    body = Graph.lowered(op.fgraph.inputs, op.fgraph.outputs)
    outer = Operands.of(info, range(1, len(node.inputs)))
    carried = len(body.inputs) - info.n_seqs - info.n_non_seqs
    sources: list[Any] = [*outer.sequences, *[None] * carried, *outer.invariant]
    needed = [sources[i] for i in body.static]
    is_ragged = any(i < info.n_seqs for i in body.static)
    if None in needed or (info.as_while and (is_ragged or info.n_mit_mot)):
        return None
    static = (0, *outer.mapped_lengths, *needed)
    rule = partial(_scan, body, is_ragged)
    return Conversion(rule, static, is_ragged or body.static_is_data, folds="for shapes", inner=(body,))


def _scan(body: Graph, is_ragged: bool, call: Call, steps: Value, *inputs: Value) -> list[Value]:
    info = original(call.op).info
    loop = _ScanRun(call, info, body, int(steps), Operands.of(info, inputs))
    if loop.steps < 0:
        raise IndexError(f"Scan was asked to run for negative number of step {steps}")
    for position, sequence in enumerate(loop.operands.sequences):
        if len(sequence) < steps:
            raise ValueError(f"Sequence {position} has shape {sequence.shape}, too short for {steps} steps.")
    if loop.steps == 0:
        return loop.without_steps()
    if info.as_while:
        return loop.until_stopped()
    if not is_ragged:
        return loop.scanned()
    if loop.steps > _MOST_UNROLLED_STEPS:
        if (regular := _with_related_sequences(original(call.op), body, loop.sequences)) is not None:
            return replace(loop, body=regular).scanned()
        if not call.trace.standalone:
            raise NeedsHostError("A shape changes from step to step, and the scan is too long to unroll.")
    return loop.unrolled()


def _with_related_sequences(op: Scan, body: Graph, sequences: list[Value]) -> Graph | None:
    """The body with its static sequences as offsets from one of them, if that makes its shapes fixed.

    PyTensor's rewrites give the bounds of `x[t : t + 3]` a sequence each, which hides the window's width.
    """
    first, *others = related = [i for i in body.static if i < op.info.n_seqs]
    if any(sequences[i].dtype != np.int64 or sequences[i].ndim != 1 for i in related):
        return None
    inputs = [x.type() for x in body.inputs]
    replacements = list(inputs)
    for i in others:
        offsets = np.unique(sequences[i] - sequences[first])
        if len(offsets) > 1:
            return None
        replacements[i] = inputs[first] + pt.constant(offsets[0], dtype="int64")
    regular = Graph(inputs, lower(op.fgraph.inputs, op.fgraph.outputs, replacements, staged=False))
    return regular if set(regular.static) <= set(body.static) - set(related) else None


@dataclass
class _ScanRun:
    """One run of a Scan. Each way to run it returns the Op's outputs, whose first axis is the step."""

    call: Call
    info: ScanInfo
    body: Graph
    steps: int
    operands: Operands

    def __post_init__(self) -> None:
        self.taps = self.info.tap_array[self.info.n_mit_mot :]
        self.depths = [-min(taps) for taps in self.taps] + [0] * self.info.n_nit_sot
        self.lengths = [*map(len, self.operands.recurrent), *map(int, self.operands.mapped_lengths)]
        self.sequences = [sequence[: self.steps] for sequence in self.operands.sequences]
        # A window slides down each gradient buffer. The rows ahead of it enter as one more sequence.
        pairs = zip(self.info.mit_mot_in_slices, self.info.mit_mot_out_slices, strict=True)
        self.reaches = [max(*reads, *writes) - min(reads) for reads, writes in pairs]
        for buffer, reach in zip(self.operands.gradients, self.reaches, strict=True):
            self.sequences.append(buffer[reach : reach + self.steps])

    def start(self) -> State:
        def first_rows(buffers: list[Value], counts: list[int]) -> list[list[Value]]:
            return [[buffer[row] for row in range(n)] for buffer, n in zip(buffers, counts, strict=False)]

        operands = self.operands
        windows = first_rows(operands.gradients, self.reaches)
        return State(windows, first_rows(operands.recurrent, self.depths), operands.untraced)

    def advance(self, state: State, items: Sequence[Value]) -> Iteration:
        info = self.info
        items, entering = _split(items, info.n_seqs)
        windows = [[*window, row] for window, row in zip(state.windows, entering, strict=True)]
        reads = zip(windows, info.mit_mot_in_slices, strict=True)
        tapped = [window[tap - min(taps)] for window, taps in reads for tap in taps]
        tapped += [recent[tap] for recent, taps in zip(state.recent, self.taps, strict=True) for tap in taps]
        arguments = [*items, *tapped, *state.untraced, *self.operands.invariant]
        results, status = self.call.trace.run_inner(self.body, arguments)
        counts = info.n_mit_mot_outs, len(self.lengths), info.n_untraced_sit_sot
        written, rows, untraced, stop = _split(results, *counts)
        writes = [(i, tap) for i, taps in enumerate(info.mit_mot_out_slices) for tap in taps]
        for (i, tap), value in zip(writes, written, strict=True):
            windows[i][tap - min(info.mit_mot_in_slices[i])] = _like(entering[i], value)
        recent = [[*old[1:], _like(old[0], new)] for old, new in zip(state.recent, rows, strict=False)]
        rows[: len(recent)] = [values[-1] for values in recent]
        state = State([window[1:] for window in windows], recent, untraced)
        return Iteration(
            state, [window[0] for window in windows], rows, cast(stop[0], bool) if stop else None, status
        )

    def traced_once(self, state: State) -> tuple[Callable[..., Iteration], Iteration]:
        """`advance`, and the shapes of its result. Tracing twice would double with each level of nesting."""
        advance = jax.jit(self.advance, inline=True)
        items = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in self.sequences]
        return advance, advance.eval_shape(state, items)

    def without_steps(self) -> list[Value]:
        operands = self.operands
        mapped = self.call.node.outputs[len(self.info.tap_array) :][: self.info.n_nit_sot]
        traces = [*operands.recurrent, *(np.zeros((0,) * x.type.ndim, x.type.dtype) for x in mapped)]
        lengths = [len(trace) for trace in traces if self.info.as_while]
        return [*operands.gradients, *traces, *operands.untraced, *lengths]

    def scanned(self) -> list[Value]:
        """A known number of steps of one shape, as a `lax.scan`."""
        start = self.start()
        advance, kinds = self.traced_once(start)
        # An output of which only the last steps are wanted is carried, so that its memory does not grow.
        stacked = [i for i, length in enumerate(self.lengths) if length > max(self.depths[i], 1)]
        last_only = [i for i in range(len(start.recent), len(self.lengths)) if i not in stacked]

        def step(carry: Any, items: list[Value]) -> tuple[Any, Any]:
            state, finished, rows, _, status = advance(carry[0], items)
            carry = state, [rows[i] for i in last_only], self.call.trace.joined(carry[2], status)
            return carry, (finished, [rows[i] for i in stacked])

        last = [jnp.zeros_like(kinds.rows[i]) for i in last_only]
        carry = start, last, None if kinds.status is None else PASSED
        (state, last, status), (finished, stacks) = jax.lax.scan(step, carry, self.sequences, self.steps)
        self.call.trace.record(status)
        rows = {i: jnp.stack(values) for i, values in enumerate(state.recent) if i not in stacked}
        rows |= {i: value[None] for i, value in zip(last_only, last, strict=True)}
        rows |= {i: self._after_initial(i, stack) for i, stack in zip(stacked, stacks, strict=True)}
        return self._results(state, finished, [rows[i] for i in range(len(self.lengths))])

    def unrolled(self) -> list[Value]:
        """Each step is traced on its own, so shapes may follow from the items of concrete sequences."""
        state, history = self.start(), []
        for i in range(self.steps):
            state, finished, rows, _, status = self.advance(state, [x[i] for x in self.sequences])
            self.call.trace.record(status)
            history.append((finished, rows))
        finished, stacks = jax.tree.map(lambda *rows: jnp.stack(rows), *history)
        return self._results(state, finished, [self._after_initial(i, x) for i, x in enumerate(stacks)])

    def _after_initial(self, output: int, stack: Value) -> Value:
        if self.depths[output] == 0 or self.lengths[output] <= self.steps:
            return stack
        return jnp.concatenate([self.operands.recurrent[output][: self.depths[output]], stack])

    def _results(self, state: State, finished: list[Value], traces: list[Value]) -> list[Value]:
        gradients = [
            jnp.concatenate([done, *(row[None] for row in window), buffer[len(done) + len(window) :]])
            for done, window, buffer in zip(finished, state.windows, self.operands.gradients, strict=True)
        ]
        return [*gradients, *map(_last_rows, traces, self.lengths), *state.untraced]

    def until_stopped(self) -> list[Value]:
        """The outputs of a `PaddedScan`. Each trace is a ring buffer, which is put in order at the end."""
        start = self.start()
        advance, kinds = self.traced_once(start)
        mapped = list(zip(kinds.rows, self.lengths, strict=True))[len(start.recent) :]
        buffers = [*self.operands.recurrent, *(jnp.zeros((n, *row.shape), row.dtype) for row, n in mapped)]

        def running(carry: Any) -> Value:
            count, _, _, stop, status = carry
            return (count < self.steps) & ~stop & (status is None or status == PASSED)

        def step(carry: Any) -> Any:
            count, state, buffers, _, _ = carry
            result = advance(state, [_row(sequence, count) for sequence in self.sequences])
            writes = zip(buffers, self.depths, result.rows, strict=True)
            buffers = [_with_row(x, (count + depth) % len(x), row) for x, depth, row in writes]
            return count + 1, result.state, buffers, result.stop, result.status

        carry = np.int64(0), start, buffers, np.False_, None if kinds.status is None else PASSED
        if self.call.trace.standalone:  # A `while_loop` has no reverse derivative.
            carry, _ = jax.lax.scan(
                lambda old, _: (jax.lax.cond(running(old), step, lambda same: same, old), None),
                carry,
                length=self.steps,
            )
        else:
            carry = jax.lax.while_loop(running, step, carry)
        count, state, buffers, _, status = carry
        self.call.trace.record(status)
        traces, lengths = [], []
        for buffer, depth in zip(buffers, self.depths, strict=True):
            size, written = len(buffer), count + depth
            wraps = size < self.steps + depth
            traces.append(jnp.roll(buffer, -jnp.where(written > size, written, 0), 0) if wraps else buffer)
            lengths.append(jnp.where(written >= size, size, jnp.maximum(size - self.steps + count, 0)))
        return [*traces, *state.untraced, *lengths]


def _row(buffer: Value, position: Value) -> Value:
    return jax.lax.dynamic_index_in_dim(buffer, position, keepdims=False, allow_negative_indices=False)


def _with_row(buffer: Value, position: Value, row: Value) -> Value:
    return jax.lax.dynamic_update_index_in_dim(buffer, row, position, 0, allow_negative_indices=False)


def _like(old: Value, new: Value) -> Value:
    """A state's new value as its buffer would store it."""
    new = cast(new, old.dtype)
    return new if new.shape == old.shape else namespace(new).broadcast_to(new, old.shape)


def _last_rows(trace: Value, length: int) -> Value:
    if length <= len(trace):
        return trace[len(trace) - length :]
    return jnp.concatenate([trace, jnp.zeros((length - len(trace), *trace.shape[1:]), trace.dtype)])
