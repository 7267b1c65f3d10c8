"""Running sums, which stay lazy and cost time linear in their length."""

import math

import numpy as np
from jax import lax

from sumout._base.arrays import Array, broadcast, for_totals, is_known, ragged_arange, sum_into, take
from sumout._discover.align import is_level, widen
from sumout._discover.lazy import Demand, Part, Sum, combined, require_terms, size_of
from sumout._discover.linear import Number
from sumout._discover.movement import unravel
from sumout._discover.table import Table, require_room, tidy


def running_sum(value: Number, axis: int, reverse: bool = False) -> Number:
    def build(table: Table) -> Table:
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
