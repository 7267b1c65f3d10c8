"""Totals, products and extremes of the elements of tables; of known ones, by hidden partial results."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from sumout._base.arrays import Shape, along, grid, sum_axes
from sumout._base.indexing import sum_into
from sumout._base.labels import members, ranks, unique_rows
from sumout._discover import movement, moves
from sumout._discover.align import apply, choose, require_few, widen
from sumout._discover.hidden import hidden
from sumout._discover.movement import by_column, flat_columns, pick_flat, scopes_at
from sumout._discover.table import Table, filled, plain, tidy, whole
from sumout._ir.axes import other_axes
from sumout._ir.elementwise import ADD, Elementwise

# Up to this many elements are taken in turn, so that totals over the same first few share their partial
# results, as those of a Python loop do. More are taken in pairs, which needs fewer steps and smaller tables.
MAX_IN_TURN = 64


def can_fold(table: Table) -> bool:
    return table.known and bool(table.slots) and table.slots[0].graph.hides


def fold(op: Elementwise, table: Table, axes: Sequence[int]) -> Table:
    """Combine the elements along axes, which go, by an associative `op`."""
    kept = other_axes(len(table.shape), axes)
    shape = (math.prod(table.shape[a] for a in axes), *(table.shape[a] for a in kept))
    first, *rest = grid(shape)
    places = dict(zip(axes, np.unravel_index(first.ravel(), [table.shape[a] for a in axes]), strict=True))
    places = {a: x.reshape(first.shape) for a, x in places.items()} | dict(zip(kept, rest, strict=True))
    table = movement.pick(table, [places[axis] for axis in range(len(table.shape))], shape)
    if shape[0] <= MAX_IN_TURN:
        return in_turn(op, table)[-1]
    while (count := table.shape[0]) > 1:
        left, right = (moves.rows(table, np.arange(i, count - count % 2, 2)) for i in (0, 1))
        last = [moves.rows(table, np.array([count - 1]))] if count % 2 else []
        table = movement.join([hidden(apply(op, left, right)), *last], 0)
    return moves.rows(table, 0)


def in_turn(op: Elementwise, table: Table) -> list[Table]:
    """The first row, the first two combined, and so on."""
    results = [moves.rows(table, 0)]
    for i in range(1, table.shape[0]):
        results.append(hidden(apply(op, results[-1], moves.rows(table, i))))
    return results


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


def layers(sources: np.ndarray, targets: np.ndarray, shape: Shape) -> Iterator[np.ndarray]:
    """Arrays of `shape` with each target's first source, its second, and so on; then -1."""
    rank = ranks(targets)
    for chosen in members(rank, rank.max() + 1) if len(rank) else ():
        layer = np.full(math.prod(shape), -1)
        layer[targets[chosen]] = sources[chosen]
        yield layer.reshape(shape)


def summed(table: Table, sources: np.ndarray, targets: np.ndarray, shape: Shape) -> Table:
    """Zeros of `shape`, with the flat elements `sources` added at the flat `targets`."""
    if can_fold(table):
        return fold(ADD, _terms(table, np.stack(list(layers(sources, targets, shape)))), [0])
    scopes = scopes_at(table, sources)
    if table.slots:
        variables = table.slots[0].variables
        pairs = np.unique((targets[:, None] * len(variables) + scopes)[scopes >= 0])
        require_few(variables, *np.divmod(pairs, len(variables)))
    # Elements with the same target and variables add up without any widening.
    kinds, which = unique_rows(np.column_stack([targets, scopes]))
    if len(kinds) < len(sources):
        values = sum_into(by_column(table), flat_columns(table, sources), which, (len(kinds),))
        slots = tuple(s._replace(ids=kinds[:, 1 + i].astype(np.int32)) for i, s in enumerate(table.slots))
        table = Table(values, (len(kinds),), slots, whole((len(kinds),)))
        sources, targets = np.arange(len(kinds)), kinds[:, 0]
    terms = (_terms(table, layer) for layer in layers(sources, targets, shape))
    return functools.reduce(functools.partial(apply, ADD), terms)


def _terms(table: Table, sources: np.ndarray) -> Table:
    """The flat elements `sources`, with zero where a source is -1."""
    zero = filled(0, table.dtype, sources.shape)
    return choose(plain(sources >= 0), zero, pick_flat(table, np.asarray(sources.clip(0))))
