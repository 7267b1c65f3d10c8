"""An array's value in every state of the few discrete variables that each of its elements reads."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sumout._base.arrays import Array, Shape, bits_of, broadcast, concatenate, cut, is_known, shrink
from sumout._graph.builder import GraphBuilder
from sumout._graph.refusals import FEW_VARIABLES, Cause, refuse
from sumout._graph.variables import Variables
from sumout._ir.source import current_origin, describe

# Where each stretch of equal elements starts along an axis; a range if every element has its own.
type Runs = Sequence[int]

MAX_RUNS = 8
# The search for a pattern works on arrays over a table's states, and is quick up to this many.
_MAX_STATES = 2**22


class Slot(NamedTuple):
    """One leading axis of a table, and the variable that it stands for at each element.

    Where `ids` is -1 the values are constant along the slot. States past a variable's last repeat it.
    """

    ids: np.ndarray
    size: int
    graph: GraphBuilder

    @property
    def variables(self) -> Variables:
        return self.graph.variables


class Zeros(NamedTuple):
    """Elements that are zero whatever the parameters; unless one is infinite, which `failed` then says."""

    where: np.ndarray
    failed: Array = np.False_


@dataclass(eq=False)
class Table:
    """An array of `shape` as a function of discrete variables.

    `values` has the shape `(*slot_sizes, *run_counts)`: an axis for the states of each slot, then one entry
    for each run of equal elements along each axis of `shape`. For `z` of shape (8,) with 3 states, it has the
    shape (3, 1), and the one slot has the ids 0 to 7.

    No element has one variable in two slots. Values are NumPy arrays unless they depend on parameters.
    """

    values: Array
    shape: Shape
    slots: tuple[Slot, ...]
    runs: tuple[Runs, ...]
    origin: Any = field(default_factory=current_origin)
    traced: frozenset[str] = frozenset()  # the traced integer arguments that it comes from
    zeros: Zeros | None = None
    with_all_slots: "Table | None" = None  # a sparse product before its zeros gave up their variables

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def known(self) -> bool:
        return is_known(self.values)

    @property
    def is_data(self) -> bool:
        return self.known and not self.slots

    @property
    def is_compact(self) -> bool:
        return self.run_counts != self.shape

    @property
    def slot_sizes(self) -> Shape:
        return tuple(slot.size for slot in self.slots)

    @property
    def state_axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.slots)))

    @property
    def run_counts(self) -> Shape:
        return tuple(map(len, self.runs))

    @property
    def width(self) -> float:
        """The log of the entries for each element."""
        return sum(map(math.log, self.slot_sizes))

    def holding(self, values: Array) -> "Table":
        """The same slots and runs with other values."""
        return Table(values, self.shape, self.slots, self.runs)

    def without_slots(self, values: Array) -> "Table":
        """The same runs with values, of shape `run_counts`, that read no variable."""
        return Table(values, self.shape, (), self.runs)

    def is_all(self, value: float) -> bool:
        return self.known and bool((self.values == value).all())

    def refined(self, runs: Sequence[Runs]) -> Array:
        """The values with finer runs. An axis with a single run stays at size 1."""
        values = self.values
        for axis, (own, finer) in enumerate(zip(self.runs, runs, strict=True), len(self.slots)):
            if 1 < len(own) < len(finer):
                starts = own if isinstance(finer, range) else np.searchsorted(finer, own)
                values = _repeat(values, np.diff(starts, append=len(finer)), axis)
        return values

    def spread(self) -> Array:
        """The values with every axis either whole or at size 1."""
        return self.refined(whole(self.shape))

    def dense(self) -> Array:
        """The values with the shape `(*slot_sizes, *shape)`."""
        return broadcast(self.spread(), (*self.slot_sizes, *self.shape))


def _repeat(values: Array, counts: np.ndarray, axis: int) -> Array:
    if is_known(values):
        return np.repeat(values, counts, axis)
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    runs = [broadcast(cut(values, axis, i, i + 1), (*before, int(n), *after)) for i, n in enumerate(counts)]
    return concatenate(runs, axis)


def whole(shape: Shape) -> tuple[Runs, ...]:
    return tuple(map(range, shape))


def uniform(shape: Shape) -> tuple[Runs, ...]:
    """The runs of an array whose elements are all alike."""
    return tuple(runs_from([0], size) for size in shape)


def plain(values: Array) -> Table:
    """The table of an array that reads no discrete variable."""
    values = np.asarray(values) if is_known(values) else values
    return tidy(Table(values, values.shape, (), whole(values.shape)))


def filled(value: Any, dtype: Any, shape: Shape) -> Table:
    return plain(np.broadcast_to(np.asarray(value, dtype), shape))


def runs_from(starts: Iterable[int], size: int) -> Runs:
    """Many short runs save less than it costs to expand them."""
    found = tuple(sorted(set(starts)))
    return found if size > 1 and len(found) <= max(1, min(MAX_RUNS, size // 2)) else range(size)


def merged_runs(options: Iterable[Runs], size: int) -> Runs:
    options = list(options)
    if any(len(runs) == size for runs in options):
        return range(size)
    return runs_from((start for runs in options for start in runs), size)


def changes(array: np.ndarray, axis: int) -> list[int] | None:
    """Where the runs of an integer array start along an axis; None if there are too many."""
    if array.shape[axis] == 1 or array.strides[axis] == 0:
        return [0]
    others = tuple(a for a in range(array.ndim) if a != axis)
    # Most arrays are told apart by their first few entries.
    for size in sorted({min(4 * MAX_RUNS, array.shape[axis]), array.shape[axis]}):
        differs = (cut(array, axis, 1, size) != cut(array, axis, 0, size - 1)).any(others)
        if np.count_nonzero(differs) >= MAX_RUNS:
            return None
    return [0, *(np.flatnonzero(differs) + 1).tolist()]


def runs_of(array: np.ndarray, shape: Shape) -> tuple[Runs, ...]:
    """The runs of an integer array that broadcasts to `shape`."""
    found = [changes(array, axis) for axis in range(len(shape))]
    return tuple(range(n) if s is None else runs_from(s, n) for s, n in zip(found, shape, strict=True))


def at_runs(array: np.ndarray, runs: Sequence[Runs]) -> np.ndarray:
    """One entry for each run, from an array whose axes are whole or of size 1."""
    for axis, starts in enumerate(runs):
        if array.shape[axis] > len(starts):
            array = array.take(starts, axis)
    return array


def run_index(runs: Runs, positions: Any) -> Any:
    return positions if isinstance(runs, range) else np.searchsorted(runs, positions, side="right") - 1


def trimmed(table: Table) -> Table:
    """Without the slots, and the states of slots, that no variable needs."""
    values, slots = table.values, []
    for axis, slot in enumerate(table.slots):
        ids = shrink(slot.ids)
        size = int(slot.variables.sizes[ids].max(initial=1))
        values = cut(values, axis, 0, size)
        if size > 1:
            slots.append(Slot(ids, size, slot.graph))
    if len(slots) < len(table.slots):
        values = values.reshape((*(slot.size for slot in slots), *table.run_counts))
    return replace(table, values=values, slots=tuple(slots))


def tidy(table: Table) -> Table:
    """Known values show which elements are alike and which variables matter; drop the rest."""
    if not table.known or table.values.size <= 1:
        return table
    values, runs, lead = table.values, list(table.runs), len(table.slots)
    for axis, size in enumerate(table.shape):
        if (starts := changes(bits_of(values), lead + axis)) is None:
            continue
        if len(fewer := runs_from((runs[axis][i] for i in starts), size)) < len(runs[axis]):
            values, runs[axis] = values[(slice(None),) * (lead + axis) + (starts,)], fewer
    slots, bits = list(table.slots), bits_of(values)
    for axis, slot in enumerate(slots):
        matters = (bits != cut(bits, axis, 0, 1)).any(table.state_axes)
        if not matters.all():
            matters = Table(matters, table.shape, (), tuple(runs)).spread()
            slots[axis] = slot._replace(ids=np.where(matters, slot.ids, -1))
    result = replace(table, values=values, slots=tuple(slots), runs=tuple(runs))
    return result if all(a is b for a, b in zip(slots, table.slots, strict=True)) else trimmed(result)


def require_room(slots: Sequence[Slot], entries: int, is_traced: bool = False) -> None:
    """Refuse a table that is past the budget, naming the variables of its widest element.

    One that `is_traced` takes no room yet, and may never be made if it has a pattern. If the graph allows,
    and the table has few states but many columns, its refusal is only noted.
    """
    if slots and not slots[0].variables.fits(entries):
        ids = np.stack(np.broadcast_arrays(*(slot.ids for slot in slots))).reshape(len(slots), -1)
        widest = ids[:, (ids >= 0).sum(0).argmax()]
        error = refuse(Cause.WIDE_TABLE, slots[0].variables, widest, entries, [describe(current_origin())])
        graph, states = slots[0].graph, math.prod(slot.size for slot in slots)
        has_few_states = (
            len(slots) <= FEW_VARIABLES and states <= _MAX_STATES and graph.variables.fits(states)
        )
        if not (is_traced and has_few_states and graph.postponed is not None):
            raise error
        graph.postponed[:] = graph.postponed or [error]


def require_trackable(slots: Sequence[Slot], count: int) -> None:
    """Refuse to build index arrays for more terms than the budget allows, as all pairs would."""
    if slots and (entries := slots[0].variables.entries_to_track(count)):
        ids = np.concatenate([slot.ids.ravel() for slot in slots])
        raise refuse(Cause.MANY_TERMS, slots[0].variables, ids, entries, [describe(current_origin())])
