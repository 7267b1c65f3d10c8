"""Move the elements of tables, and add elements up."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sumout._base.arrays import (
    Shape,
    along,
    broadcast,
    concatenate,
    members,
    reshape,
    shrink,
    sum_axes,
    sum_into,
    take,
    transpose,
    unique_rows,
)
from sumout._discover.align import apply, choose, require_few, widen
from sumout._discover.slots import relaid
from sumout._discover.table import (
    Slot,
    Table,
    at_runs,
    filled,
    merged_runs,
    plain,
    require_room,
    run_index,
    runs_from,
    runs_of,
    tidy,
    trimmed,
    whole,
)
from sumout._ir.elementwise import ADD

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


def ids_at(slot: Slot, coordinates: Coordinates, ndim: int) -> np.ndarray:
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
    slots = tuple(slot._replace(ids=ids_at(slot, coordinates, len(shape))) for slot in table.slots)
    require_room(slots, math.prod(table.slot_sizes) * column.size, not table.known)
    if column.size == math.prod(table.run_counts) and (column.ravel() == np.arange(column.size)).all():
        values = reshape(table.values, (*table.slot_sizes, *column.shape))
    else:
        values = take(by_column(table), column)
    values = broadcast(values, (*table.slot_sizes, *counts))
    return tidy(trimmed(Table(values, shape, slots, runs, table.origin)))


def rows(table: Table, positions: np.ndarray | int) -> Table:
    """`table[positions]`."""
    return pick(table, *row_coordinates(table.shape, positions))


def row_coordinates(shape: Shape, positions: np.ndarray | int) -> tuple[Coordinates, Shape]:
    positions = np.asarray(positions)
    result = (*positions.shape, *shape[1:])
    first = positions.reshape(positions.shape + (1,) * (len(shape) - 1))
    return [first, *grid(result)[positions.ndim :]], result


def grid(shape: Shape) -> list[np.ndarray]:
    return [along(np.arange(size), axis, len(shape)) for axis, size in enumerate(shape)]


def unravel(elements: np.ndarray, shape: Shape) -> Coordinates:
    return [elements] if len(shape) == 1 else np.unravel_index(elements, shape) if shape else []


def pick_flat(table: Table, elements: np.ndarray) -> Table:
    return pick(table, unravel(elements, table.shape), elements.shape)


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


def sum_level(table: Table, axes: Sequence[int]) -> Table:
    """Sum along axes on which `is_level` holds, and keep them at size 1."""
    table = widen(table, axes)
    values, lead = table.values, len(table.slots)
    for axis in axes:
        if len(table.runs[axis]) < table.shape[axis]:
            counts = np.diff(table.runs[axis], append=table.shape[axis]).astype(table.dtype)
            values = values * along(counts, lead + axis, values.ndim)
    with np.errstate(all="ignore"):
        values = sum_axes(values, [lead + axis for axis in axes])
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(table.shape))
    runs = tuple(range(1) if axis in axes else own for axis, own in enumerate(table.runs))
    return tidy(Table(values, shape, table.slots, runs))


def ranks(targets: np.ndarray) -> np.ndarray:
    """How many earlier entries have the same target."""
    order = np.argsort(targets, kind="stable")
    rank = np.empty(len(targets), int)
    rank[order] = np.arange(len(targets)) - np.searchsorted(targets[order], targets[order])
    return rank


def layers(sources: np.ndarray, targets: np.ndarray, shape: Shape) -> Iterator[np.ndarray]:
    """Arrays of `shape` with each target's first source, its second, and so on; then -1."""
    rank = ranks(targets)
    for chosen in members(rank, rank.max() + 1) if len(rank) else ():
        layer = np.full(math.prod(shape), -1)
        layer[targets[chosen]] = sources[chosen]
        yield layer.reshape(shape)


def summed(table: Table, sources: np.ndarray, targets: np.ndarray, shape: Shape) -> Table:
    """Zeros of `shape`, with the flat elements `sources` added at the flat `targets`."""
    result = filled(0, table.dtype, shape)
    if not len(sources):
        return result
    coordinates = unravel(sources, table.shape)
    ids = [np.broadcast_to(ids_at(slot, coordinates, 1), sources.shape) for slot in table.slots]
    if table.slots:
        variables, found = table.slots[0].variables, np.stack(ids)
        pairs = np.unique((targets * len(variables) + found)[found >= 0])
        require_few(variables, *np.divmod(pairs, len(variables)))
    # Elements with the same target and variables add up without any widening.
    kinds, which = unique_rows(np.column_stack([targets, *ids]))
    if len(kinds) < len(sources):
        columns = np.broadcast_to(columns_at(table, coordinates, 1), sources.shape)
        values = sum_into(by_column(table), columns, which, (len(kinds),))
        slots = tuple(s._replace(ids=kinds[:, 1 + i].astype(np.int32)) for i, s in enumerate(table.slots))
        table = Table(values, (len(kinds),), slots, whole((len(kinds),)))
        sources, targets = np.arange(len(kinds)), kinds[:, 0]
    zero = result
    for layer in layers(sources, targets, shape):
        term = choose(plain(layer >= 0), zero, pick_flat(table, np.asarray(layer.clip(0))))
        result = term if result is zero else apply(ADD, result, term)
    return result
