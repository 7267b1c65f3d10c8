"""A known value that is carried from step to step, as a chain of hidden variables.

Their states are the values that the steps can reach. Those are found by running all the steps at once on a
guess at them, and following its transitions from the start, until none leaves the guess in time to count.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sumout import dtypes
from sumout._base.arrays import along
from sumout._discover import movement, moves
from sumout._discover.table import Slot, Table, trimmed, uniform
from sumout._graph.builder import GraphBuilder
from sumout._graph.ties import Definition
from sumout._ir.source import current_origin, describe
from sumout.errors import IntractableError

type Advance = Callable[[list[Table]], Sequence[Table]]

# Whole numbers that keep leaving the guess, as a count does, widen it by this many times its span.
_GROWTH = 3
_MAX_GUESSES = 24
# Values that lie far apart, as those of a weighted average do, multiply with each step. Past this many, stop.
_MAX_SCATTERED = 4096


def history(graph: GraphBuilder, start: Sequence[Table], length: int, advance: Advance) -> list[Table] | None:
    """The carries at the start and after each step; None if they are not known, or take too many values.

    `advance` takes the carries before every step, with a leading axis of `length`, and gives them after it.
    A carry with more than the graph's `most_values` keeps those that are nearest to its start.
    """
    if not graph.hides or not all(x.known and dtypes.is_numpy_real(x.dtype) for x in start):
        return None
    reached, is_whole = _search(graph, start, length, advance)
    if reached is None:
        return None
    carries = _as_variables(graph, start, reached, length)
    with graph.paused():
        after = _advanced(carries, advance)
    for first, later, carry, codes in zip(start, after, carries, reached, strict=True):
        if carry.slots:
            _define(carry.slots[0], moves.prepended(first, later), codes, is_whole)
    return carries


def _search(
    graph: GraphBuilder, start: Sequence[Table], length: int, advance: Advance
) -> tuple[list[np.ndarray] | None, bool]:
    """The codes of each carry's values, and whether those are all that it can reach."""
    guesses = [np.unique(_codes(table.values)) for table in start]
    cut, most_values = None, graph.most_values
    for attempt in range(_MAX_GUESSES):
        try:
            with graph.trying():
                carries = _as_variables(graph, start, guesses, length)
                after = _advanced(carries, advance)
        except IntractableError:
            break
        if not all(table.known for table in after):
            break
        reached, steps = _reached(start, carries, after, guesses, length)
        kept = list(map(np.intersect1d, reached, guesses))
        if sum(map(len, kept)) == sum(map(len, reached)):
            return kept, True
        if any(
            len(own) > _MAX_SCATTERED and not _spacing(own, x.dtype)
            for own, x in zip(reached, start, strict=True)
        ):
            return None, False
        growth = min(_GROWTH, length / steps - 1) if attempt > 1 else 0
        guesses = [
            _widened(own, guess, x.dtype, growth)
            for own, guess, x in zip(reached, guesses, start, strict=True)
        ]
        if most_values is not None and min(map(len, kept)) > 1:
            cut = kept
            if max(map(len, guesses)) > most_values:
                break
    return cut, False


def _codes(values: np.ndarray) -> np.ndarray:
    """Integers in the values' order, which tell -0.0 from 0.0."""
    if not dtypes.is_inexact(values.dtype):
        return values.astype(np.int64)
    bits = values.astype(np.float64).view(np.int64)
    return np.where(bits < 0, bits ^ (2**63 - 1), bits)


def _values(codes: np.ndarray, dtype: Any) -> np.ndarray:
    if not dtypes.is_inexact(dtype):
        return codes.astype(dtype)
    return np.where(codes < 0, codes ^ (2**63 - 1), codes).view(np.float64).astype(dtype)


def _as_variables(
    graph: GraphBuilder, start: Sequence[Table], codes: Sequence[np.ndarray], length: int
) -> list[Table]:
    tables = []
    for table, own in zip(start, codes, strict=True):
        shape = (length + 1, *table.shape)
        ids = graph.add_hidden("carry", len(own), shape) if len(own) > 1 else np.full((1,) * len(shape), -1)
        values = along(_values(own, table.dtype), 0, 1 + len(shape))
        tables.append(trimmed(Table(values, shape, (Slot(ids, len(own), graph),), uniform(shape))))
    return tables


def _advanced(carries: Sequence[Table], advance: Advance) -> Sequence[Table]:
    return advance([moves.rows(table, np.arange(table.shape[0] - 1)) for table in carries])


def _reached(
    start: Sequence[Table],
    carries: Sequence[Table],
    after: Sequence[Table],
    guesses: Sequence[np.ndarray],
    length: int,
) -> tuple[list[np.ndarray], float]:
    """Each carry's codes within `length` moves of the start, by way of the guesses; and the most moves."""
    results = [_codes(table.values) for table in after]
    nodes = [np.union1d(guess, own) for guess, own in zip(guesses, results, strict=True)]
    offsets = np.cumsum([1, *map(len, nodes)])  # Node 0 comes before the start.

    def node(carry: int, codes: np.ndarray) -> np.ndarray:
        return np.asarray(offsets[carry] + np.searchsorted(nodes[carry], codes))

    edges = [np.broadcast_arrays(0, node(i, _codes(table.values))) for i, table in enumerate(start)]
    for i, table in enumerate(after):
        sources = [
            along(
                node(j, guesses[j][np.arange(slot.size).clip(max=len(guesses[j]) - 1)]), axis, results[i].ndim
            )
            for axis, slot in enumerate(table.slots)
            for j, carry in enumerate(carries)
            for own in carry.slots
            if ((slot.ids >= own.ids.min()) & (slot.ids <= own.ids.max())).any()
        ]
        # A result that reads no carry follows any start.
        sources = sources or [edges[0][1].ravel()[0]]
        edges += [np.broadcast_arrays(source, node(i, results[i])) for source in sources]
    pairs = tuple(np.concatenate([edge[end].ravel() for edge in edges]) for end in (0, 1))
    transitions = sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape=(offsets[-1],) * 2)
    steps = csgraph.dijkstra(transitions, indices=0, unweighted=True) - 1
    in_time = steps <= length
    found = [own[in_time[first : first + len(own)]] for own, first in zip(nodes, offsets, strict=False)]
    return found, steps[in_time].max()


def _spacing(codes: np.ndarray, dtype: Any) -> int:
    """The step between whole numbers that fill a fair share of their range; or 0 for any other values."""
    values = _values(codes, dtype).astype(float)
    if not ((abs(values) < 2**52) & (values == values.round())).all():
        return 0
    offsets = (values - values[0]).astype(np.int64)
    step = max(1, int(np.gcd.reduce(offsets)))
    return step if offsets[-1] <= 16 * step * len(codes) else 0


def _widened(reached: np.ndarray, guess: np.ndarray, dtype: Any, growth: float) -> np.ndarray:
    """With further whole numbers, evenly spaced, on the sides on which the guess fell short."""
    if not (step := _spacing(reached, dtype)):
        return reached
    low, high = map(int, _values(reached[[0, -1]], dtype))
    span = step * math.ceil(growth * (high - low) / step)
    low, high = low - span * int(reached[0] < guess[0]), high + span * int(reached[-1] > guess[-1])
    return np.union1d(reached, _codes(np.arange(low, high + 1, step).astype(dtype)))


def _define(slot: Slot, table: Table, codes: np.ndarray, is_whole: bool) -> None:
    found = _codes(movement.by_column(table))
    states = np.searchsorted(codes, found).clip(max=len(codes) - 1)
    elements = np.arange(math.prod(table.shape))
    inputs, kinds = movement.scopes_at(table, elements), movement.flat_columns(table, elements)
    # If no value is missing, a transition that leads elsewhere comes too late to be taken. Any state will do.
    maps = states if is_whole else np.where(codes[states] == found, states, -1)
    line = describe(current_origin())
    slot.graph.define(slot.ids, Definition(inputs, kinds, maps, line, is_carried=True, is_cut=not is_whole))
