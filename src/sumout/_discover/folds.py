"""Totals, products and extremes of known tables along axes, by way of hidden partial results."""

import math
from collections.abc import Sequence

import numpy as np

from sumout._base.arrays import Shape
from sumout._discover import movement
from sumout._discover.align import apply, choose
from sumout._discover.hidden import hidden
from sumout._discover.table import Table, filled, plain
from sumout._ir.axes import other_axes
from sumout._ir.elementwise import ADD, Op

# Up to this many elements are taken in turn, so that totals over the same first few share their partial
# results, as those of a Python loop do. More are taken in pairs, which needs fewer steps and smaller tables.
MAX_IN_TURN = 64


def can_fold(table: Table) -> bool:
    return table.known and bool(table.slots) and table.slots[0].graph.hides


def fold(op: Op, table: Table, axes: Sequence[int]) -> Table:
    """Combine the elements along axes, which go, by an associative `op`."""
    kept = other_axes(len(table.shape), axes)
    shape = (math.prod(table.shape[a] for a in axes), *(table.shape[a] for a in kept))
    grid = movement.grid(shape)
    places = dict(zip(axes, np.unravel_index(grid[0].ravel(), [table.shape[a] for a in axes]), strict=True))
    places = {a: x.reshape(grid[0].shape) for a, x in places.items()} | dict(zip(kept, grid[1:], strict=True))
    table = movement.pick(table, [places[axis] for axis in range(len(table.shape))], shape)
    if shape[0] <= MAX_IN_TURN:
        return in_turn(op, table)[-1]
    while (count := table.shape[0]) > 1:
        left, right = (movement.rows(table, np.arange(i, count - count % 2, 2)) for i in (0, 1))
        rest = [movement.rows(table, np.array([count - 1]))] if count % 2 else []
        table = movement.join([hidden(apply(op, left, right)), *rest], 0)
    return movement.rows(table, 0)


def in_turn(op: Op, table: Table) -> list[Table]:
    """The first row, the first two combined, and so on."""
    results = [movement.rows(table, 0)]
    for i in range(1, table.shape[0]):
        results.append(hidden(apply(op, results[-1], movement.rows(table, i))))
    return results


def summed(table: Table, sources: np.ndarray, targets: np.ndarray, shape: Shape) -> Table:
    """Zeros of `shape`, with the flat elements `sources` added at the flat `targets`."""
    if not can_fold(table):
        return movement.summed(table, sources, targets, shape)
    layers = np.stack(list(movement.layers(sources, targets, shape)))
    terms = choose(
        plain(layers >= 0), filled(0, table.dtype, layers.shape), movement.pick_flat(table, layers.clip(0))
    )
    return fold(ADD, terms, [0])
