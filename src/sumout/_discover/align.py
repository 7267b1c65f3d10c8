"""Compute on tables element by element, and line their variables up along axes."""

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from sumout._base.arrays import shrink
from sumout._discover.hidden import revealed_together
from sumout._discover.slots import Place, common_layout, layout_of, place_slot
from sumout._discover.table import Slot, Table, require_room, tidy, trimmed
from sumout._graph.refusals import Cause, refuse
from sumout._graph.variables import Variables, joint_states
from sumout._ir.elementwise import SELECT, Elementwise
from sumout._ir.source import current_origin, describe

# A large table that is wide, or far outgrows its operands, is left to XLA even if it is known. That need
# not store it, and a model that is past the budget is then refused before anything is allocated.
_LARGE, _WIDE, _MAX_GROWTH = 2**22, math.log(4096), 64
# So is one of which the budget could not hold this many, as the analysis keeps several at once.
_HOST_TABLES = 8


def apply(op: Elementwise, *tables: Table) -> Table:
    """An element-wise function of tables of one shape."""
    tables = tuple(revealed_together(tables))
    layout = common_layout(tables)
    is_large = layout.entries > _LARGE
    require_room(layout.slots, layout.entries, is_large or not all(x.known for x in tables))
    if is_large and layout.slots and not layout.slots[0].variables.fits(_HOST_TABLES * layout.entries):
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
    """Whether each slot stands for one variable all along these axes; or, where terms may merge, for none."""
    if table.slots and table.slots[0].graph.as_written:
        return all((slot.ids == slot.ids.max(tuple(axes), keepdims=True)).all() for slot in table.slots)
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
        places = [place_slot(slot, slots) for slot in collapsed]
    else:
        slots, places = _packed(table, axes)
    layout = layout_of([table], slots, [places])
    require_room(slots, layout.entries, not table.known)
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
