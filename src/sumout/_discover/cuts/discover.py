"""Discover a factor graph in which sequences of cuts are summed over by their segments.

A survey runs the density with every comparison of a cut and a row unknown, and finds from the remaining
factors which cuts are in order. In the analysis that follows, the comparisons of a row with all the cuts of a
sequence read one variable: the number of cuts before that row. The factors are then rewritten, by `chain`
or by `segments`, into a graph that needs no tie between the cuts and those counts.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, Shape, along, is_known, shrink
from sumout._base.labels import members, unique_rows
from sumout._discover.cuts import thresholds
from sumout._discover.cuts.chain import CutChain
from sumout._discover.cuts.forms import Forms, compact
from sumout._discover.cuts.order import Bounds, cut_bounds, implied_bounds, sequences
from sumout._discover.cuts.replaced import Replaced
from sumout._discover.cuts.segments import Segments
from sumout._discover.cuts.thresholds import Thresholding
from sumout._discover.discover import Discovered, discover
from sumout._discover.rebind import stand_in
from sumout._discover.table import Slot, Table
from sumout._graph.builder import Factors, GraphBuilder, LogValues
from sumout._graph.factors import FactorGroup
from sumout._graph.readout import Readout
from sumout._graph.variables import Variables
from sumout._ir import axes, views
from sumout._ir.primitives import ORDERINGS
from sumout._ir.program import Program, Step

# Finding forms takes time that grows with the square of the number of variables that may be cuts.
_MAX_CUTS = 2048
# A comparison with fewer elements than this for each variable that reaches it is not of cuts.
_MIN_ROWS_FOR_EACH = 2
# Tables of rows by the cuts' joint states are cheap enough up to this many entries.
MIN_ENTRIES = 10_000
# To list an entry of a sweep takes the room of this many table entries.
_ROOM_OF_ENTRY = 4


class NoCutsError(Exception):
    """The density has no cuts, or reads them in a way that neither rewrite covers."""


def possible_cuts(program: Program, variables: Variables) -> list[int]:
    """A quick test: the blocks with many states that reach a comparison with many times their elements.

    There are none if a table of all the comparisons by all their joint states would be small.
    """
    found, room, rows, least = list[int](), _MAX_CUTS, 0, thresholds.MIN_THRESHOLDS
    reads: dict[int | None, set[int]] = {
        program.inputs[i]: {i} for i, x in enumerate(variables.blocks) if x.size >= least
    }
    counts = [math.prod(block.shape) for block in variables.blocks]
    for step in program.steps if reads else ():
        if not (blocks := set[int]().union(*(reads.get(var, ()) for var in step.inputs))):
            continue
        reads.update((var, blocks) for var in step.outputs if var is not None)
        # Where each element reads variables of its own, these are states, as in a chain that a loop builds.
        if (compared := _compared(step)) >= _MIN_ROWS_FOR_EACH * sum(counts[i] for i in blocks):
            for i in sorted(blocks.difference(found)):
                if 0 < counts[i] <= room and compared >= least * counts[i]:
                    found, room, rows = sorted([*found, i]), room - counts[i], max(rows, compared)
    states = math.prod(variables.blocks[i].size ** math.prod(variables.blocks[i].shape) for i in found)
    return found if rows * states >= MIN_ENTRIES else []


def _compared(step: Step) -> int:
    """How many elements the step puts in order with others."""
    if step.name in ORDERINGS:
        return step.result_types[0].size
    if step.name == "scatter-add":
        return step.result_types[0].size * step.operand_types[2].size if step.result_types[0].ndim == 1 else 0
    if (search := axes.sorted_search(step)) is not None:
        return step.result_types[0].size * step.operand_types[0].shape[search.axis]
    inner = sum(_compared(own) for body in step.bodies for own in body.steps)
    return inner * views.scan_view(step.eqn.params).length if step.name == "scan" else inner


def discover_cuts(
    program: Program, like: GraphBuilder, lows: Sequence[int], names: Sequence[str], blocks: Sequence[int]
) -> tuple[GraphBuilder, Discovered, list[Readout]]:
    """As `discover`, on a new graph like this one. Only the `blocks` may be cuts. Raises NoCutsError."""
    starts = like.variables.starts
    survey = _Survey(like, {v: lows[i] for i in blocks for v in range(starts[i], starts[i + 1])})
    discover(program, survey, lows, names, interpreter=Thresholding(survey, cuts=survey))
    graph = _Counting(survey, like.variables)
    found = discover(program, graph, lows, names, interpreter=Thresholding(graph, cuts=graph))
    return graph, found, graph.readouts


class _Survey(GraphBuilder):
    """Keeps no factor, but notes the variables that they read, and the states that they rule out."""

    def __init__(self, like: GraphBuilder, lows: dict[int, int]) -> None:
        super().__init__(like.variables, like.dtype, like.shortcuts)
        self.forms, self.tested, self.read = Forms(self, lows), set[int](), set[int]()
        self._possible: dict[int, np.ndarray] = {}

    def flags(self, ids: np.ndarray, flips: np.ndarray, first: np.ndarray, shape: Shape) -> Table:
        self.tested.update(np.unique(ids[ids >= 0]).tolist())
        return stand_in((), shape, bool)

    def implied(self, difference: Table) -> Table:
        return difference

    def can_be_negative(self, difference: Table) -> bool:
        return False  # The search that asks is unknown here in any case.

    def add_factors(
        self, group: FactorGroup, values: Array, guarded: bool = False, pool: bool = True
    ) -> None:
        self.read.update(np.unique(group.scopes).tolist())
        if len(group.shape) == 1 and is_known(values):
            mine = np.isin(group.scopes[:, 0], list(self.forms.of))
            for variable, column in zip(group.scopes[mine, 0].tolist(), group.columns[mine], strict=True):
                self._possible[variable] = self._possible.get(variable, True) & (values[:, column] != -np.inf)

    def bounds(self) -> dict[int, tuple[int, int]]:
        found = {}
        for variable, low in self.forms.lows.items():
            states = np.flatnonzero(self._possible.get(variable, np.ones(self.variables.sizes[variable])))
            found[variable] = (low + int(states[0]), low + int(states[-1])) if len(states) else (low, low)
        return found


class _Counting(GraphBuilder):
    """Gives comparisons the variables that count cuts, and rewrites the factors when it is built."""

    def __init__(self, survey: _Survey, given: Variables) -> None:
        super().__init__(survey.variables, survey.dtype, survey.shortcuts)
        self.forms, self._given, self._factors = survey.forms, given, list[Factors]()
        bounds = survey.bounds()
        self._sequences = sequences(self.forms, survey.tested, survey.read, bounds)
        if not self._sequences:
            raise NoCutsError
        self.forms.graph, self.forms.is_closed = self, True
        self.readouts: list[Readout] = []
        # By variable, with a last entry for -1: its least value, and its first and last possible states.
        self._lows = np.zeros(len(self.variables) + 1, int)
        self._lows[list(self.forms.lows)] = list(self.forms.lows.values())
        self._implied = self._states(implied_bounds(self.forms, self._sequences, bounds))
        self._possible = self._states(bounds | cut_bounds(self._sequences))
        # By cut: its rank and its sequence's length; and of the counts, the first, the stride and the range.
        self._places = np.zeros((len(self.variables) + 1, 6), int)
        self._counts = []
        for own in self._sequences:
            positions, count = own.positions, len(own.cuts)
            if not self.variables.fits((own.length + 1) ** 2 * count * len(positions)):
                raise NoCutsError
            self._counts.append(self.add_hidden("cuts so far", own.length + 1, (len(positions) + 1, count)))
            ranks, firsts = np.arange(own.length), self._counts[-1][0, :, None]
            place = np.broadcast_arrays(ranks, own.length, firsts, count, positions[0], positions[-1])
            self._places[own.cuts] = np.stack(place, -1)

    def _states(self, bounds: Bounds) -> np.ndarray:
        states = np.stack([0 * self._lows, self.variables.sizes - 1])
        for variable, values in bounds.items():
            states[:, variable] = np.clip(np.array(values) - self._lows[variable], 0, states[1, variable])
        return states

    def flags(self, ids: np.ndarray, flips: np.ndarray, first: np.ndarray, shape: Shape) -> Table | None:
        rank, length, start, stride, low, high = np.moveaxis(self._places[ids], -1, 0)
        if (length[ids >= 0] == 0).any():
            return None
        counts = np.where(
            ids >= 0, start + stride * (np.clip(self._lows[ids] + flips, low, high + 1) - low), -1
        )
        states = along(np.arange(length.max() + 1), 0, 1 + len(shape))
        has_flipped = (np.minimum(states, length) <= rank) & (ids >= 0)
        slot = Slot(shrink(counts.astype(np.int32)), len(states), self)
        return compact(has_flipped != first, shape, (slot,))

    def implied(self, difference: Table) -> Table:
        return _clipped(difference, self._implied)

    def can_be_negative(self, difference: Table) -> bool:
        return bool((_clipped(difference, self._possible).values < 0).any())

    def add_factors(
        self, group: FactorGroup, values: Array, guarded: bool = False, pool: bool = True
    ) -> None:
        if group.shape:
            self._factors.append(Factors(group, values, guarded, pool))
        else:
            super().add_factors(group, values, guarded)

    def build(self) -> tuple[Variables, list[FactorGroup], LogValues]:
        factors, self._factors = self._factors, []
        graph = GraphBuilder(self._given, self.dtype)
        pairs = zip(self._sequences, self._counts, strict=True)
        ways = [_cheapest(Replaced(own, counts, self.forms, factors, graph)) for own, counts in pairs]
        for kept in _remaining(factors, ways, len(self.variables), len(self._given)):
            graph.add_factors(*kept)
        for way in ways:
            way.add()
            self.readouts += way.replaced.readouts
        variables, groups, values = graph.build()
        self.could_hide = False
        return variables, groups, super().build()[2]._replace(tables=values.tables, marked=values.marked)


def _clipped(table: Table, states: np.ndarray) -> Table:
    """For a table of at most one slot. `states` has each variable's first and last."""
    if not table.slots:
        return table
    slot = table.slots[0]
    clipped = np.clip(along(np.arange(slot.size), 0, 1 + slot.ids.ndim), *states[:, slot.ids])
    return compact(np.take_along_axis(table.spread(), clipped, 0), table.shape, table.slots)


def _cheapest(replaced: Replaced) -> CutChain | Segments:
    ways = [way for way in (Segments(replaced), CutChain(replaced)) if replaced.can_take(way.taken)]
    ways = [way for way in ways if replaced.graph.variables.fits(_ROOM_OF_ENTRY * way.work)]
    if not ways:
        raise NoCutsError
    return min(ways, key=lambda way: way.work)


def _remaining(
    factors: Sequence[Factors], ways: Sequence[CutChain | Segments], count: int, given: int
) -> Iterator[Factors]:
    """The factors that no rewrite takes over, with the variables and states of a chain for its counts."""
    number, is_taken = np.where(np.arange(count) < given, np.arange(count), -1), np.zeros(count, bool)
    with_ages = np.full(count, -1)
    for i, way in enumerate(ways):
        is_taken[way.taken] = True
        if isinstance(way, CutChain):
            counts = way.replaced.counts[: len(way.variables)]
            number[counts] = way.variables
            with_ages[counts] = i if len(way.segment) > way.replaced.own.length + 1 else -1
    for whole in factors:
        rows = np.flatnonzero(~is_taken[whole.group.scopes[:, 0]])
        kinds, which = unique_rows(with_ages[whole.group.scopes[rows]])
        if (number[whole.group.scopes[rows]] < 0).any() or (len(kinds) > 1 and not whole.pool):
            raise NoCutsError
        for kind, own in zip(kinds, members(which, len(kinds)) if len(rows) else (), strict=False):
            group, values = whole.group, whole.values
            for axis in np.flatnonzero(kind >= 0).tolist():
                values = (np if is_known(values) else jnp).take(values, ways[kind[axis]].segment, axis)
            scopes, columns = number[group.scopes[rows[own]]].astype(np.int32), group.columns[rows[own]]
            group = replace(group, scopes=scopes, columns=columns, shape=values.shape[:-1])
            # A count has states that no cuts give, in which a NaN must not count.
            yield Factors(group, values, whole.guarded or bool((scopes >= given).any()), whole.pool)
