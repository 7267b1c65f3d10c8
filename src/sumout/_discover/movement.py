"""Move the elements of tables, and find the variables and the column that an element has."""

import math
from collections.abc import Sequence

import numpy as np

from sumout._base.arrays import Shape, broadcast, concatenate, reshape, shrink, transpose
from sumout._base.indexing import take
from sumout._discover.slots import relaid
from sumout._discover.table import (
    Slot,
    Table,
    at_runs,
    merged_runs,
    require_room,
    run_index,
    runs_from,
    runs_of,
    tidy,
    trimmed,
)

type Coordinates = Sequence[np.ndarray]


def rearrange(table: Table, axes: Sequence[int | None], shape: Shape) -> Table:
    """Result axis `i` is `axes[i]`, or new. Axes of size 1 may be left out or stretched."""
    if shape == table.shape and list(axes) == list(range(len(shape))):
        return table
    axes = [None if axis is None or table.shape[axis] == 1 else axis for axis in axes]
    kept = [axis for axis in axes if axis is not None]
    order, lead = list(range(len(table.shape))), len(table.slots)
    for position, axis in zip(sorted(kept), kept, strict=True):
        order[position] = axis

    def moved(array: np.ndarray, lead: int) -> np.ndarray:
        sizes = (*array.shape[:lead], *(1 if axis is None else array.shape[lead + axis] for axis in axes))
        return reshape(transpose(array, [*range(lead), *(lead + axis for axis in order)]), sizes)

    slots = tuple(slot._replace(ids=moved(slot.ids, 0)) for slot in table.slots)
    runs = tuple(runs_from([0], n) if a is None else table.runs[a] for a, n in zip(axes, shape, strict=True))
    zeros = table.zeros and table.zeros._replace(where=moved(table.zeros.where, 0))
    return Table(moved(table.values, lead), shape, slots, runs, table.origin, zeros=zeros)


def _ids_at(slot: Slot, coordinates: Coordinates, ndim: int) -> np.ndarray:
    """The slot's variable at these coordinates, as an array with `ndim` axes."""
    if slot.ids.size == 1:
        return slot.ids.reshape((1,) * ndim)
    return np.asarray(
        slot.ids[tuple(c if n > 1 else 0 for c, n in zip(coordinates, slot.ids.shape, strict=True))]
    )


def columns_at(table: Table, coordinates: Coordinates, ndim: int) -> np.ndarray:
    """Where these elements are among the flattened runs."""
    column = np.zeros((1,) * ndim, int)
    for runs, positions in zip(table.runs, coordinates, strict=True):
        if len(runs) > 1:
            column = column * len(runs) + run_index(runs, positions)
    return np.asarray(column)


def by_column(table: Table) -> np.ndarray:
    """The values with the shape `(*slot_sizes, columns)`, a column for each distinct element."""
    return reshape(table.values, (*table.slot_sizes, math.prod(table.run_counts)))


def pick(table: Table, coordinates: Coordinates, shape: Shape) -> Table:
    """The elements at these coordinates, one array for each axis, which broadcast to `shape`."""
    column = columns_at(table, coordinates, len(shape))
    runs = runs_of(column, shape)
    column, counts = at_runs(column, runs), tuple(map(len, runs))
    slots = tuple(slot._replace(ids=_ids_at(slot, coordinates, len(shape))) for slot in table.slots)
    require_room(slots, math.prod(table.slot_sizes) * column.size, not table.known)
    if column.size == math.prod(table.run_counts) and (column.ravel() == np.arange(column.size)).all():
        values = reshape(table.values, (*table.slot_sizes, *column.shape))
    else:
        values = take(by_column(table), column)
    values = broadcast(values, (*table.slot_sizes, *counts))
    return tidy(trimmed(Table(values, shape, slots, runs, table.origin)))


def unravel(elements: np.ndarray, shape: Shape) -> Coordinates:
    return [elements] if len(shape) == 1 else np.unravel_index(elements, shape) if shape else []


def pick_flat(table: Table, elements: np.ndarray) -> Table:
    return pick(table, unravel(elements, table.shape), elements.shape)


def scopes_at(table: Table, elements: np.ndarray) -> np.ndarray:
    """The variable in each slot of each flat element, or -1; of shape (elements, slots)."""
    where, scopes = unravel(elements, table.shape), np.empty((len(elements), len(table.slots)), np.int32)
    for i, slot in enumerate(table.slots):
        scopes[:, i] = _ids_at(slot, where, 1)
    return scopes


def flat_columns(table: Table, elements: np.ndarray) -> np.ndarray:
    """For each flat element, its column in `by_column`."""
    return np.broadcast_to(columns_at(table, unravel(elements, table.shape), 1), len(elements))


def join(tables: Sequence[Table], axis: int) -> Table:
    """Concatenate. The parts share slots, since each element needs only its own."""
    if len(tables) == 1:
        return tables[0]
    sizes: list[int] = []
    places = [_share_slots(table, sizes) for table in tables]
    starts = np.cumsum([0, *(table.shape[axis] for table in tables)]).tolist()
    shape = (*tables[0].shape[:axis], starts[-1], *tables[0].shape[axis + 1 :])
    runs = [
        merged_runs([t.runs[a] for t in tables], n) if a != axis else range(n) for a, n in enumerate(shape)
    ]
    if sum(len(table.runs[axis]) for table in tables) < starts[-1]:
        found = (
            start + i for table, start in zip(tables, starts, strict=False) for i in table.runs[axis][:9]
        )
        runs[axis] = runs_from(found, starts[-1])
    slots = tuple(_joined_slot(tables, places, i, size, axis) for i, size in enumerate(sizes))
    require_room(slots, math.prod(sizes) * math.prod(map(len, runs)), not any(x.known for x in tables))
    parts = []
    for table, own in zip(tables, places, strict=True):
        along_axis = range(table.shape[axis]) if isinstance(runs[axis], range) else table.runs[axis]
        mine = [*runs[:axis], along_axis, *runs[axis + 1 :]]
        parts.append(broadcast(relaid(table, own, tuple(sizes), mine), (*sizes, *map(len, mine))))
    return tidy(Table(concatenate(parts, len(sizes) + axis), shape, slots, tuple(runs)))


def _share_slots(table: Table, sizes: list[int]) -> list[int]:
    places: list[int] = []
    for slot in table.slots:
        free = [i for i in range(len(sizes)) if i not in places]
        places.append(min(free, key=lambda i: abs(sizes[i] - slot.size), default=len(sizes)))
        sizes[places[-1] : places[-1] + 1] = [max([slot.size, *sizes[places[-1] : places[-1] + 1]])]
    return places


def _joined_slot(tables: Sequence[Table], places: list[list[int]], which: int, size: int, axis: int) -> Slot:
    found = [
        t.slots[own.index(which)] if which in own else None for t, own in zip(tables, places, strict=True)
    ]
    present = [slot for slot in found if slot is not None]
    shape = np.max([slot.ids.shape for slot in present], 0).tolist()
    parts = [
        np.broadcast_to(
            np.int32(-1) if slot is None else slot.ids, (*shape[:axis], table.shape[axis], *shape[axis + 1 :])
        )
        for table, slot in zip(tables, found, strict=True)
    ]
    return Slot(shrink(np.concatenate(parts, axis)), size, present[0].graph)
