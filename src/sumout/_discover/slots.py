"""Lay tables over common slots."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Array, Shape, along, broadcast, concatenate, cut, reshape, shrink, transpose
from sumout._base.indexing import index_dtype, take
from sumout._discover.table import (
    Runs,
    Slot,
    Table,
    at_runs,
    merged_runs,
    require_room,
    require_trackable,
    runs_of,
)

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
    slots = list(tables[0].slots)
    if len(given := [slot for table in tables for slot in table.slots]) > 1:
        require_trackable(given, math.prod(map(max, zip(*(slot.ids.shape for slot in given), strict=True))))
    places: list[list[Place]] = [list(range(len(slots)))]
    places += [[place_slot(slot, slots) for slot in table.slots] for table in tables[1:]]
    return layout_of(tables, slots, places)


def layout_of(tables: Sequence[Table], slots: Sequence[Slot], places: list[list[Place]]) -> Layout:
    """With runs that are fine enough for the tables, and for places that differ by element."""
    shape, options = tables[0].shape, [table.runs for table in tables]
    options += [runs_of(place, shape) for own in places for place in own if not isinstance(place, int)]
    runs = tuple(merged_runs([own[axis] for own in options], size) for axis, size in enumerate(shape))
    return Layout(shape, tuple(slots), runs, places)


def place_slot(slot: Slot, slots: list[Slot]) -> Place:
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
    columns = table.without_slots(np.arange(stride, dtype=kind).reshape(table.run_counts))
    parts = [(columns.refined(runs), np.True_)]
    for slot, place in reversed(list(zip(table.slots, places, strict=True))):
        place = np.asarray(place) if isinstance(place, int) else at_runs(place, runs)
        for i in range(len(sizes)):
            if (there := place == i).any():
                parts.append(
                    (along(np.arange(sizes[i], dtype=kind).clip(max=slot.size - 1) * stride, i, ndim), there)
                )
        stride *= slot.size
    shape = np.broadcast_shapes((1,) * ndim, *(x.shape for part in parts for x in part))
    require_room(table.slots, math.prod(shape))
    index: np.ndarray = np.zeros(shape, kind)
    for offsets, there in parts:
        np.add(index, offsets, out=index, where=there)
    return take(reshape(table.values, (table.values.size,)), index)
