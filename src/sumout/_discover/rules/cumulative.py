"""Running sums, which stay lazy and cost time linear in their length; and running products and extremes."""

import math

import numpy as np
from jax import lax

from sumout._base.arrays import Array, broadcast, for_totals, is_known
from sumout._base.indexing import sum_into, take
from sumout._base.labels import ragged_arange
from sumout._discover import folds
from sumout._discover.align import apply, is_level, widen
from sumout._discover.lazy import Demand, Number, Part, Sum, combined, require_terms, size_of
from sumout._discover.movement import unravel
from sumout._discover.moves import rearrange, rows, stack
from sumout._discover.recurrence import history
from sumout._discover.table import Table, require_room, tidy
from sumout._ir.axes import other_axes
from sumout._ir.elementwise import ADD, Elementwise

# So few steps each get a variable with just their own values. More share one set, for a regular chain.
MAX_SEPARATE_STEPS = 12


def running_sum(value: Number, axis: int, reverse: bool = False) -> Number:
    def build(table: Table) -> Table:
        if (found := running(ADD, table, axis, reverse)) is not None:
            return found
        table = widen(table, [axis])
        runs = (*table.runs[:axis], range(table.shape[axis]), *table.runs[axis + 1 :])
        sizes = (*table.slot_sizes, *map(len, runs))
        require_room(table.slots, math.prod(sizes))
        values = _cumsum(broadcast(table.refined(runs), sizes), len(table.slots) + axis, reverse)
        return tidy(Table(values, table.shape, table.slots, runs))

    if isinstance(value, Table) and is_level(value, [axis]):
        return build(value)
    part = Part(value, lambda demand: _pull(demand, value, axis, reverse), value.shape[axis])
    return Sum(value.shape, value.dtype, [part], [value], build)


def running(op: Elementwise, table: Table, axis: int, reverse: bool) -> Table | None:
    """Each element combined with all those before it, by way of hidden variables; None if they fail."""
    if not folds.can_fold(table) or is_level(table, [axis]):
        return None
    length, order = table.shape[axis], [axis, *other_axes(len(table.shape), [axis])]
    steps = np.arange(length)[::-1] if reverse else np.arange(length)
    table = rows(rearrange(table, order), steps)
    if length <= MAX_SEPARATE_STEPS:
        found = [stack(folds.in_turn(op, table))]
    else:
        graph, later = table.slots[0].graph, rows(table, np.arange(1, length))
        found = history(graph, [rows(table, 0)], length - 1, lambda carry: [apply(op, carry[0], later)]) or []
    return rearrange(rows(found[0], steps), np.argsort(order).tolist()) if found else None


def _cumsum(values: Array, axis: int, reverse: bool) -> Array:
    if not is_known(values):
        return lax.cumsum(values, axis, reverse)
    with np.errstate(all="ignore"):
        sums = (np.flip(values, axis) if reverse else values).cumsum(axis, for_totals(values.dtype))
        sums = sums.astype(values.dtype, copy=False)
    return np.flip(sums, axis) if reverse else sums


def _pull(demand: Demand, value: Number, axis: int, reverse: bool) -> Demand:
    position, stride = unravel(demand.elements, value.shape)[axis], math.prod(value.shape[axis + 1 :])
    counts = value.shape[axis] - position if reverse else position + 1
    if counts.sum() <= size_of(value) or demand.reads_variables:
        require_terms(value, int(counts.sum()))
        steps = ragged_arange(counts) * (stride if reverse else -stride)
        return demand.at(
            np.repeat(demand.elements, counts) + steps, np.repeat(np.arange(len(counts)), counts)
        )

    def gathered(values: Array) -> Array:
        placed = sum_into(values, np.arange(len(counts)), demand.elements, value.shape)
        return _cumsum(placed, axis, not reverse)

    elements = np.flatnonzero(gathered(np.ones(len(counts), int)))
    return combined([demand], elements, lambda values: take(gathered(values).ravel(), elements))
