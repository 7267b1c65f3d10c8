"""Encode a scheduled tree as the array of 32-bit words that `cpp/plan.h` reads.

The words are sections, each its length and then its records, whose fields are in the order of the structs
there. A source is a factor group's table, or the messages of one size, with a column for each node that
sends one; every part has its own messages. A step's inflows say which columns each of its nodes reads.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import members, numbered, unique_rows
from sumout._base.text import counted, format_shape
from sumout._execute.native.inflows import Inflows, find_inflows, with_row_layouts
from sumout._execute.native.pieces import encode_terms
from sumout._execute.native.schedule import Schedule, make_schedule, spans
from sumout._plan.sparsity import Sparsity
from sumout._plan.tree import EliminationTree

_VERSION = 4
_MAX_WORD = 2**31 - 1
_ONE_NODE, _ONE_PART, _MANY_PARTS = range(3)
# Smaller messages are stored with the node last, as tables are, so that a vector holds several nodes'.
_MIN_ENTRIES_STORED_TOGETHER = 17
# A tile's arrays should stay in the first-level cache, and a larger table's within this many entries.
_TILE_ENTRIES, _MAX_TILE_ENTRIES = 2048, 2**19
# Odd multiples of a vector keep a tile's rows from competing for the same cache sets.
_TILE_LENGTHS = np.array([8, 24, 56, 120, 248])
# Each tile adds to all of its matrix's marginals, so it should be long even where that is large.
_MIN_MATRIX_TILE = 56
# Past this many values, to compute a tile's weights again costs less than to fetch fresh pages for them.
_MAX_TAPE = 2**21
# A tile needs about this many arrays of its tables' size, and a shared matrix this many of its own.
_TILE_ARRAYS, _MATRIX_ARRAYS = 4, 8
# A node alone reads and writes a wide table through a copy of this many columns.
_WINDOW = 16


@dataclass(frozen=True, eq=False)
class Plan:
    """`variables` are in the order in which they are summed out, and `doubles` counts the working memory."""

    tree: EliminationTree
    sparsity: Sparsity
    words: np.ndarray
    variables: np.ndarray
    doubles: int
    schedule: Schedule | None

    def steps_in_words(self) -> Iterator[str]:
        """Steps of one shape and method are described together."""
        if (schedule := self.schedule) is None:
            return
        sizes, lengths = self.tree.sizes[schedule.nodes[schedule.starts]], schedule.lengths
        terms = self.sparsity.kind[schedule.nodes[schedule.starts]]
        counts = np.array([*(len(own.inputs) for own in self.sparsity.terms), 0])[terms]
        first, kind = numbered([*sizes.T, schedule.is_chain, schedule.matrix >= 0, counts])
        variables = members(np.repeat(kind, lengths), len(first))
        for i in np.argsort(first):
            step, own = first[i], lengths[kind == i]
            if schedule.is_chain[step]:
                at_most = "up to " if own.min() < own.max() else ""
                how = f"as {counted(len(own), 'chain')} of {at_most}{own.max():,}" + ", scaled" * bool(
                    terms[step] < 0
                )
            elif own.max() > 1:
                how = "side by side" + (f" in {len(own):,} batches" if len(own) > 1 else "")
            else:
                how = "one at a time" if len(own) > 1 else "alone"
            how += ", by matrix products" if schedule.matrix[step] >= 0 else ""
            shape = format_shape([sizes[step, 0], *(n for n in sizes[step, 1:] if n > 1)])
            names = self.tree.variables.describe(self.variables[variables[i]])
            listed = f", as {counted(int(counts[step]), 'term')} each" if counts[step] else ""
            yield f"sum out {names} {how}; tables of {shape}{listed}"


class _Messages(NamedTuple):
    """The sources that hold messages; and by step, its source, or -1, and its first node's column."""

    sources: np.ndarray
    target: np.ndarray
    column: np.ndarray


def make_plan(tree: EliminationTree, sparsity: Sparsity) -> Plan:
    """The groups with patterns must be those that `sparsity` uses.

    Raises IntractableError if a table or an index would not fit 32 bits.
    """
    groups, count = tree.groups, len(tree.order)
    sources = np.array(
        [(math.prod(g.stored_shape), g.width, g.width, 1, _ONE_PART) for g in groups], int
    ).reshape(-1, 5)
    if not count:
        return Plan(
            tree,
            sparsity,
            _encoded([_VERSION, len(groups), 0, 0, 0, 1], sources, *[[]] * 9),
            tree.order,
            0,
            None,
        )
    if (largest := int(max(sparsity.work(tree.sizes).max(), tree.sizes[:, 0].sum()))) > _MAX_WORD:
        raise tree.refusal(largest)
    shapes, shape_of = unique_rows(sparsity.by_node([terms.inner for terms in sparsity.terms], tree.sizes))
    inflows = find_inflows(tree, sparsity, shapes, shape_of)
    schedule = make_schedule(tree, sparsity, inflows, shape_of)
    first, lengths = schedule.nodes[schedule.starts], schedule.lengths
    states, entries = tree.sizes[first, 0], sparsity.entries(tree.sizes)[first].astype(int)
    step_of, rank = np.empty(count, np.int32), np.empty(count, np.int32)
    step_of[schedule.nodes] = np.repeat(np.arange(len(first)), lengths)
    rank[schedule.nodes] = np.arange(count) - np.repeat(schedule.starts, lengths)

    part_of = schedule.part[step_of]
    for i, group in enumerate(groups):
        if len(group.columns) == group.width and np.bincount(group.columns).max(initial=0) == 1:
            sources[i, 4] = _ONE_NODE
        elif schedule.part[-1] and spans(inflows, i, part_of):
            sources[i, 4] = _MANY_PARTS
    messages = _place_messages(schedule, entries, tree.parent[first] < 0, len(groups))
    records, indices, owner, shared = _inflow_records(inflows, schedule, messages, step_of, rank)

    # Beside a matrix, a node's arrays are over its rows or its message, and never over both.
    has_matrix, kind = schedule.matrix >= 0, sparsity.kind[first]
    size = np.where(kind < 0, states * entries, np.array([*(x.held for x in sparsity.terms), 0])[kind])
    rows = np.where(schedule.rows, tree.sizes[first], 1).prod(1)
    held = np.where(has_matrix, np.maximum(rows, entries), size)
    dense_tile = np.where(size * _tile_lengths(size) > _MAX_TILE_ENTRIES, 1, _tile_lengths(size))
    tile = np.where(has_matrix, _tile_lengths(held).clip(_MIN_MATRIX_TILE), dense_tile)
    counts = np.bincount(owner, minlength=len(first))
    # A chain's rows are the entries of its link, which is its first inflow.
    layouts, row_layout = with_row_layouts(inflows, shapes[shape_of[first]], schedule.rows)
    row_layout[schedule.is_chain] = records[(np.cumsum(counts) - counts)[schedule.is_chain], 1]
    steps = np.column_stack(
        [
            *(schedule.starts, lengths, states, entries, tile, dense_tile, messages.target, messages.column),
            *(np.cumsum(counts) - counts, counts, schedule.is_chain, schedule.matrix, shared),
            *(rows, row_layout, kind, np.where(kind < 0, 0, size - entries)),
        ]
    )
    in_part = np.bincount(schedule.part)

    lanes = np.where((lengths > 1) & (tile > 1), -(-lengths // 8) * 8, lengths)
    by_node = np.where(has_matrix & schedule.is_chain & (entries > 4), 2 * (entries + 7), held + entries + 1)
    by_node = np.where(kind < 0, by_node, held + entries + 48)
    kept = np.bincount(schedule.part, by_node * lanes + (2 * entries + 32) * -(-lengths // tile)).max()
    tape = int(min(kept, _MAX_TAPE, tree.variables.budget // 32 // len(in_part)))
    matrices = np.unique(schedule.matrix, return_index=True)[1][int(not has_matrix.all()) :]
    is_alone = schedule.is_chain | (dense_tile == 1) | (lengths < _TILE_LENGTHS[0])
    each_part = (
        tape
        + _TILE_ARRAYS
        * np.maximum(held * np.minimum(tile, lanes), size * np.minimum(dense_tile, lanes)).max()
        + _MATRIX_ARRAYS * (rows * entries)[matrices].sum()
        + messages.sources[:, :2].prod(1).sum()
        + 2 * _WINDOW * sources[sources[:, 1] >= 4 * _WINDOW, 0].sum() * is_alone.any()
        + sources[sources[:, 4] == _MANY_PARTS, :2].prod(1).sum()
    )
    variables = tree.order[schedule.nodes].astype(np.int32)
    words = _encoded(
        [_VERSION, len(groups), count, len(matrices), tape, shapes.shape[1]],
        np.concatenate([sources, messages.sources]),
        layouts,
        np.column_stack([np.cumsum(in_part) - in_part, in_part]),
        steps,
        records,
        indices,
        [] if tree.copies is None else tree.copies[variables],
        *encode_terms(sparsity.terms),
    )
    return Plan(tree, sparsity, words, variables, int(each_part) * len(in_part), schedule)


def _tile_lengths(entries: np.ndarray) -> np.ndarray:
    return _TILE_LENGTHS[np.searchsorted(_TILE_LENGTHS[1:], _TILE_ENTRIES // entries, "right")]


def _encoded(*sections: np.ndarray | list[int]) -> np.ndarray:
    pieces = [piece for section in sections for piece in ([np.size(section)], np.ravel(section))]
    return np.concatenate(pieces, dtype=np.int32, casting="unsafe")


def _place_messages(schedule: Schedule, entries: np.ndarray, is_root: np.ndarray, groups: int) -> _Messages:
    steps = np.flatnonzero(~is_root)
    sizes, which = np.unique(entries[steps], return_inverse=True)
    # A chain has one more column, of zeros, for its first node to read.
    room, block = (schedule.lengths + schedule.is_chain)[steps], numbered([which, schedule.part[steps]])[1]
    order, totals = np.argsort(block, kind="stable"), np.bincount(block, room).astype(int)
    ends = np.empty_like(room)
    ends[order] = np.cumsum(room[order])
    ends -= (np.cumsum(totals) - totals)[block]
    width = np.zeros(len(sizes), int)
    np.maximum.at(width, which, ends)
    target, column = np.full(len(entries), -1), np.zeros(len(entries), int)
    target[steps], column[steps] = groups + which, ends - schedule.lengths[steps]
    together = sizes >= _MIN_ENTRIES_STORED_TOGETHER
    strides = np.where(together, 1, width), np.where(together, sizes, 1)
    return _Messages(
        np.column_stack([sizes, width, *strides, np.full(len(sizes), _ONE_NODE)]), target, column
    )


def _inflow_records(
    inflows: Inflows, schedule: Schedule, messages: _Messages, step_of: np.ndarray, rank: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The records, their lists and their steps; and for each step how many of its records form its matrix."""
    step, position, is_message = step_of[inflows.node], rank[inflows.node], inflows.source < 0
    source, column, senders = inflows.source.copy(), inflows.column.copy(), inflows.column[is_message]
    source[is_message] = messages.target[step_of[senders]]
    column[is_message] = messages.column[step_of[senders]] + rank[senders]

    # One inflow stands for all of a chain's links, and the first node's for each factor of a matrix.
    is_link = np.zeros(len(step), bool)
    is_link[is_message] = step_of[senders] == step[is_message]
    in_matrix = schedule.in_matrix
    links, factors = np.flatnonzero(is_link & (position == 1)), np.flatnonzero(in_matrix & (position == 0))

    rest = np.flatnonzero(~is_link & ~in_matrix)
    # The inflow with the pattern comes last.
    layout = np.where(inflows.has_pattern, 0, inflows.layout)
    first, slot = numbered([step[rest], inflows.has_pattern[rest], source[rest], layout[rest]])
    order = np.argsort(slot * len(rank) + position[rest], kind="stable")
    first, rest, slot = rest[first], rest[order], slot[order]
    counts, nodes, columns = np.bincount(slot), position[rest], column[rest]
    starts = np.cumsum(counts) - counts
    stride = columns[starts + (counts > 1)] - columns[starts]
    within = np.arange(len(rest)) - starts[slot]
    strays = (nodes != within) | (columns != columns[starts][slot] + stride[slot] * within)
    is_listed = (np.bincount(slot, strays) > 0) | (counts != schedule.lengths[step[first]])
    listed = np.where(is_listed, counts, 0)
    offsets, chosen = 2 * (np.cumsum(listed) - listed), is_listed[slot]
    indices, places = np.empty(2 * listed.sum(), np.int32), (offsets[slot] + within)[chosen]
    indices[places], indices[places + listed[slot[chosen]]] = nodes[chosen], columns[chosen]

    def records(which: np.ndarray, *fields: np.ndarray | int) -> np.ndarray:
        return np.column_stack(np.broadcast_arrays(source[which], layout[which], *fields))

    owner = step[np.concatenate([links, first, factors])]
    unordered = [
        records(links, column[links] - 1, 1, -1, 0),
        records(first, columns[starts], stride, np.where(is_listed, counts, -1), offsets),
        records(factors, column[factors], 0, -1, 0),
    ]
    ordered = np.concatenate(unordered)[np.argsort(owner, kind="stable")]
    return ordered, indices, owner, np.bincount(step[factors], minlength=len(schedule.starts))
