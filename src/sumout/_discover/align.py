"""Lay tables over common slots, and compute on them element by element."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from sumout._base.arrays import (
    Array,
    Shape,
    along,
    broadcast,
    concatenate,
    cut,
    index_dtype,
    reshape,
    shrink,
    take,
    transpose,
)
from sumout._discover.table import (
    Runs,
    Slot,
    Table,
    at_runs,
    merged_runs,
    require_room,
    require_trackable,
    runs_of,
    tidy,
    trimmed,
)
from sumout._graph.refusals import Cause, refuse
from sumout._graph.variables import Variables, joint_states
from sumout._ir.elementwise import SELECT, Op
from sumout._ir.source import current_origin, describe

# A large table that is wide, or far outgrows its operands, is left to XLA even if it is known. That need
# not store it, and a model that is past the budget is then refused before anything is allocated.
_LARGE, _WIDE, _MAX_GROWTH = 2**22, math.log(4096), 64
# So is one of which the budget could not hold this many, as the analysis keeps several at once.
_HOST_TABLES = 8
# Past this many entries for each element, save a slot even if that makes the layout irregular.
_CROWDED = 16

# The common slot that one of a table's own goes to. It may differ by element, with -1 for none.
type Place = int | np.ndarray


class Layout(NamedTuple):
    """Slots and runs that hold several tables of one shape. `places[i][j]` is for slot j of table i."""

    shape: Shape
    slots: tuple[Slot, ...]
    runs: tuple[Runs, ...]
    places: list[list[Place]]

    @property
    def sizes(self) -> Shape:
        return (*(slot.size for slot in self.slots), *map(len, self.runs))

    @property
    def entries(self) -> int:
        return math.prod(self.sizes)

    def values(self, tables: Sequence[Table]) -> list[Array]:
        """For each table, an array that broadcasts to `sizes`."""
        sizes = self.sizes[: len(self.slots)]
        return [relaid(table, own, sizes, self.runs) for table, own in zip(tables, self.places, strict=True)]

    def table(self, values: Array) -> Table:
        return Table(broadcast(values, self.sizes), self.shape, self.slots, self.runs)


def common_layout(tables: Sequence[Table]) -> Layout:
    """For tables of one shape. The first keeps its slots."""
    shape, slots = tables[0].shape, list(tables[0].slots)
    if len(given := [slot for table in tables for slot in table.slots]) > 1:
        require_trackable(given, math.prod(map(max, zip(*(slot.ids.shape for slot in given), strict=True))))
    places: list[list[Place]] = [list(range(len(slots)))]
    places += [[_place(slot, slots) for slot in table.slots] for table in tables[1:]]
    options = [table.runs for table in tables]
    options += [runs_of(place, shape) for own in places for place in own if not isinstance(place, int)]
    runs = tuple(merged_runs([own[axis] for own in options], size) for axis, size in enumerate(shape))
    return Layout(shape, tuple(slots), runs, places)


def _place(slot: Slot, slots: list[Slot]) -> Place:
    """Find room for a slot among the common ones, which this extends."""
    for i, other in enumerate(slots):
        if other.ids is slot.ids or np.array_equal(other.ids, slot.ids):
            return i
    waiting, found = slot.ids >= 0, {}
    for i, other in enumerate(slots):
        if (same := waiting & (other.ids == slot.ids)).any():
            found[i], waiting = same, waiting & ~same

    def settle(i: int, where: np.ndarray) -> None:
        ids = shrink(np.where(where, slot.ids, slots[i].ids))
        slots[i] = Slot(ids, max(slot.size, slots[i].size), slot.graph)
        found[i] = found[i] | where if i in found else where

    if waiting.any():
        preferred = sorted(range(len(slots)), key=lambda i: (i not in found, slots[i].size != slot.size))
        free = next((i for i in preferred if not (waiting & (slots[i].ids >= 0)).any()), None)
        if free is not None:
            settle(free, waiting)
        elif math.prod(other.size for other in slots) >= _CROWDED and _has_gaps(slots, waiting):
            for i in preferred:
                if (gap := waiting & (slots[i].ids < 0)).any():
                    settle(i, gap)
                    waiting = waiting & ~gap
        else:
            found[len(slots)] = waiting
            slots.append(slot._replace(ids=np.where(waiting, slot.ids, -1)) if len(found) > 1 else slot)
    if len(found) == 1:
        return next(iter(found))
    return shrink(sum(((i + 1) * where for i, where in found.items()), np.asarray(-1)))


def _has_gaps(slots: Sequence[Slot], waiting: np.ndarray) -> bool:
    for slot in slots:
        waiting = waiting & (slot.ids >= 0)
    return not waiting.any()


def relaid(table: Table, places: Sequence[Place], sizes: Shape, runs: Sequence[Runs]) -> Array:
    """The values with each slot moved to its place among slots of these sizes."""
    fixed = [place for place in places if isinstance(place, int)]
    if len(set(fixed)) < len(places):
        return _gathered(table, places, sizes, runs)
    values = table.refined(runs)
    for axis, (slot, place) in enumerate(zip(table.slots, fixed, strict=True)):
        if slot.size < sizes[place]:
            last = cut(values, axis, slot.size - 1, slot.size)
            extra = (*last.shape[:axis], sizes[place] - slot.size, *last.shape[axis + 1 :])
            values = concatenate([values, broadcast(last, extra)], axis)
    values = transpose(values, [*np.argsort(fixed).tolist(), *range(len(fixed), values.ndim)])
    return reshape(
        values, (*(n if i in fixed else 1 for i, n in enumerate(sizes)), *values.shape[len(fixed) :])
    )


def _gathered(table: Table, places: Sequence[Place], sizes: Shape, runs: Sequence[Runs]) -> Array:
    """The index is as large as the result, so it is built in place, in the narrowest dtype that XLA takes."""
    stride, ndim, kind = math.prod(table.run_counts), len(sizes) + len(runs), index_dtype(table.values.size)
    columns = Table(np.arange(stride, dtype=kind).reshape(table.run_counts), table.shape, (), table.runs)
    parts = [(columns.refined(runs), np.True_)]
    for slot, place in reversed(list(zip(table.slots, places, strict=True))):
        place = np.asarray(place) if isinstance(place, int) else at_runs(place, runs)
        for i in range(len(sizes)):
            if (there := place == i).any():
                parts.append(
                    (along(np.arange(sizes[i], dtype=kind).clip(max=slot.size - 1) * stride, i, ndim), there)
                )
        stride *= slot.size
    index: np.ndarray = np.zeros(
        np.broadcast_shapes((1,) * ndim, *(x.shape for part in parts for x in part)), kind
    )
    for offsets, there in parts:
        np.add(index, offsets, out=index, where=there)
    return take(reshape(table.values, (table.values.size,)), index)


def apply(op: Op, *tables: Table, layout: Layout | None = None) -> Table:
    """An element-wise function of tables of one shape."""
    layout = layout or common_layout(tables)
    require_room(layout.slots, layout.entries)
    if (
        layout.entries > _LARGE
        and layout.slots
        and not layout.slots[0].variables.fits(_HOST_TABLES * layout.entries)
    ):
        tables = tuple(x.holding(lax.optimization_barrier(x.values)) if x.known else x for x in tables)
    values = layout.values(tables)
    if all(table.known for table in tables):
        is_wide = sum(math.log(slot.size) for slot in layout.slots) > _WIDE
        limit = _LARGE if is_wide else max(_LARGE, _MAX_GROWTH * max(x.size for x in values))
        if layout.entries <= limit:
            return tidy(layout.table(op.now(*values)))
        values = lax.optimization_barrier(values)
    return layout.table(op.device(*values))


def choose(which: Table, *cases: Table) -> Table:
    """`select_n`. Where data pick a case, the other cases' variables do not matter."""
    if which.is_data:
        if which.values.size == 1:
            return cases[int(np.clip(which.values.item(), 0, len(cases) - 1))]
        picked = which.spread()
        cases = tuple(only_at(case, picked == i) if case.slots else case for i, case in enumerate(cases))
    return apply(SELECT, which, *cases)


def only_at(table: Table, wanted: np.ndarray) -> Table:
    """A table whose other elements are arbitrary, and so need no variables."""
    slots = tuple(slot._replace(ids=np.where(wanted, slot.ids, -1)) for slot in table.slots)
    return trimmed(Table(table.values, table.shape, slots, table.runs))


def _collapsed(slot: Slot, axes: tuple[int, ...]) -> Slot | None:
    ids = slot.ids.max(axes, keepdims=True)
    if ids.shape == slot.ids.shape:
        return slot
    return slot._replace(ids=shrink(ids)) if ((slot.ids == ids) | (slot.ids < 0)).all() else None


def is_level(table: Table, axes: Sequence[int]) -> bool:
    """Whether each slot stands for one variable all along these axes."""
    return all(_collapsed(slot, tuple(axes)) is not None for slot in table.slots)


def level_axes(tables: Sequence[Table], axes: Sequence[int]) -> list[int]:
    """As many of the axes as are level together. A diagonal is level along either of its two."""
    found: list[int] = []
    for axis in axes:
        if all(is_level(table, [*found, axis]) for table in tables):
            found.append(axis)
    return found


def widen(table: Table, axes: Sequence[int]) -> Table:
    """The same table with ids that do not vary along `axes`: a slot for each variable found along them."""
    axes = tuple(axes)
    collapsed = [slot for own in table.slots if (slot := _collapsed(own, axes)) is not None]
    slots: list[Slot] = []
    if len(collapsed) == len(table.slots):
        if all(a is b for a, b in zip(collapsed, table.slots, strict=True)):
            return table
        places = [_place(slot, slots) for slot in collapsed]
    else:
        slots, places = _packed(table, axes)
    options = [table.runs, *(runs_of(place, table.shape) for place in places if not isinstance(place, int))]
    runs = tuple(merged_runs([own[axis] for own in options], size) for axis, size in enumerate(table.shape))
    layout = Layout(table.shape, tuple(slots), runs, [places])
    require_room(slots, layout.entries)
    return layout.table(layout.values([table])[0])


def _packed(table: Table, axes: tuple[int, ...]) -> tuple[list[Slot], list[Place]]:
    variables, ids = table.slots[0].variables, np.stack(np.broadcast_arrays(*(s.ids for s in table.slots)))
    lanes = [1 if axis in axes else size for axis, size in enumerate(ids.shape[1:])]
    lane = np.broadcast_to(np.arange(math.prod(lanes)).reshape(lanes), ids.shape)
    present = ids >= 0
    pairs, first, inverse = np.unique(
        lane[present] * len(variables) + ids[present], return_index=True, return_inverse=True
    )
    owner, member = np.divmod(pairs, len(variables))
    require_few(variables, owner, member)
    # Larger variables first keeps padding small; then by first appearance keeps regular patterns regular.
    order = np.lexsort((first, -variables.sizes[member], owner))
    rank = np.empty(len(pairs), np.int8)
    rank[order] = np.arange(len(pairs)) - np.searchsorted(owner, owner)
    matrix = np.full((rank.max() + 1, math.prod(lanes)), -1, ids.dtype)
    matrix[rank, owner] = member
    places = np.full(ids.shape, -1, np.int8)
    places[present] = rank[inverse]
    graph = table.slots[0].graph
    slots = [Slot(shrink(row.reshape(lanes)), int(variables.sizes[row].max()), graph) for row in matrix]
    return slots, [shrink(place) for place in places]


def require_few(variables: Variables, owner: np.ndarray, member: np.ndarray) -> None:
    """Refuse at once if one element would read too many variables. The pairs must be distinct."""
    if len(owner):
        widest = member[owner == np.bincount(owner, np.log(variables.sizes[member])).argmax()]
        if not variables.fits(entries := joint_states(variables.sizes[widest])):
            raise refuse(Cause.WIDE_TABLE, variables, widest, entries, [describe(current_origin())])
