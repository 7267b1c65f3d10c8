"""A tree as the native library runs it: its steps, the tiles that they are cut into, and their memory.

A source is a factor group's table, or the messages of one size, with a column for each node that sends one;
every part has its own messages.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sumout._base.labels import members, numbered, unique_rows
from sumout._base.text import counted, format_shape
from sumout._execute.native.inflows import find_inflows
from sumout._execute.native.schedule import StepOrder, make_schedule, spans
from sumout._plan.sparsity import Sparsity
from sumout._plan.tree import EliminationTree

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


class MessageSources(NamedTuple):
    """The sources that hold messages; and by step, its source, or -1, and its first node's column."""

    sources: np.ndarray
    target: np.ndarray
    column: np.ndarray


class Plan:
    """For a tree with nodes, whose groups with patterns are those that `sparsity` uses.

    Arrays are by step, and `sources` are records of `cpp/plan.h`. `variables` are in the order in which they
    are summed out, and `doubles` counts the working memory. Raises IntractableError if a table or an index
    would not fit 32 bits.
    """

    def __init__(self, tree: EliminationTree, sparsity: Sparsity) -> None:
        if (largest := int(max(sparsity.work(tree.sizes).max(), tree.sizes[:, 0].sum()))) > _MAX_WORD:
            raise tree.refusal(largest)
        self.tree, self.sparsity = tree, sparsity
        shapes, shape_of = unique_rows(
            sparsity.by_node([terms.inner for terms in sparsity.terms], tree.sizes)
        )
        self.inflows = find_inflows(tree, sparsity, shapes, shape_of)
        self.schedule = schedule = make_schedule(tree, sparsity, self.inflows, shape_of)
        self.variables = tree.order[schedule.nodes].astype(np.int32)
        self.step_of = np.empty(len(tree.order), np.int32)  # by node
        self.step_of[schedule.nodes] = np.repeat(np.arange(len(schedule.starts)), schedule.lengths)

        first = schedule.nodes[schedule.starts]
        self.shapes, self.kind = shapes[shape_of[first]], sparsity.kind[first]
        self.states, self.entries = tree.sizes[first, 0], sparsity.entries(tree.sizes)[first].astype(int)
        self.rows = np.where(schedule.rows, tree.sizes[first], 1).prod(1)
        with_terms = np.array([*(terms.held for terms in sparsity.terms), 0])[self.kind]
        self.size = np.where(self.kind < 0, self.states * self.entries, with_terms)
        # Beside a matrix, a node's arrays are over its rows or its message, and never over both.
        self.held = np.where(schedule.matrix >= 0, np.maximum(self.rows, self.entries), self.size)
        tile = _tile_lengths(self.size)
        self.dense_tile = np.where(self.size * tile > _MAX_TILE_ENTRIES, 1, tile)
        beside_matrix = _tile_lengths(self.held).clip(_MIN_MATRIX_TILE)
        self.tile = np.where(schedule.matrix >= 0, beside_matrix, self.dense_tile)

        self.messages = _place_messages(schedule, self.entries, tree.parent[first] < 0, len(tree.groups))
        self.sources = self._sources_of_groups()
        self.tape, self.doubles = self._memory()

    @property
    def parts(self) -> int:
        return int(self.schedule.part[-1]) + 1

    @property
    def message_doubles(self) -> int:
        """Those of `doubles` that hold messages. Adjoints need as many again."""
        return self.parts * int(self.messages.sources[:, :2].prod(1).sum())

    def _sources_of_groups(self) -> np.ndarray:
        part_of, records = self.schedule.part[self.step_of], []
        for i, group in enumerate(self.tree.groups):
            if len(group.columns) == group.width and np.bincount(group.columns).max(initial=0) == 1:
                readers = _ONE_NODE
            else:
                readers = _MANY_PARTS if self.parts > 1 and spans(self.inflows, i, part_of) else _ONE_PART
            records.append((math.prod(group.stored_shape), group.width, group.width, 1, readers))
        return np.array(records, int).reshape(-1, 5)

    def _memory(self) -> tuple[int, int]:
        """In doubles: the tape of one part, which its forward sweep leaves for the backward one; and all."""
        schedule, entries, held, tile, sources = (
            self.schedule,
            self.entries,
            self.held,
            self.tile,
            self.sources,
        )
        lengths, has_matrix = schedule.lengths, schedule.matrix >= 0
        lanes = np.where((lengths > 1) & (tile > 1), -(-lengths // 8) * 8, lengths)
        by_node = np.where(
            has_matrix & schedule.is_chain & (entries > 4), 2 * (entries + 7), held + entries + 1
        )
        by_node = np.where(self.kind < 0, by_node, held + entries + 48)
        kept = np.bincount(schedule.part, by_node * lanes + (2 * entries + 32) * -(-lengths // tile)).max()
        tape = int(min(kept, _MAX_TAPE, self.tree.variables.budget // 32 // self.parts))

        largest_tile = np.maximum(
            held * np.minimum(tile, lanes), self.size * np.minimum(self.dense_tile, lanes)
        )
        matrices = np.unique(schedule.matrix, return_index=True)[1][int(not has_matrix.all()) :]
        is_alone = schedule.is_chain | (self.dense_tile == 1) | (lengths < _TILE_LENGTHS[0])
        each_part = (
            tape
            + _TILE_ARRAYS * largest_tile.max()
            + _MATRIX_ARRAYS * (self.rows * entries)[matrices].sum()
            + 2 * _WINDOW * sources[sources[:, 1] >= 4 * _WINDOW, 0].sum() * is_alone.any()
            + sources[sources[:, 4] == _MANY_PARTS, :2].prod(1).sum()
        )
        return tape, int(each_part) * self.parts + self.message_doubles

    def steps_in_words(self) -> Iterator[str]:
        """Steps of one shape and method are described together."""
        schedule = self.schedule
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


def _tile_lengths(entries: np.ndarray) -> np.ndarray:
    return _TILE_LENGTHS[np.searchsorted(_TILE_LENGTHS[1:], _TILE_ENTRIES // entries, "right")]


def _place_messages(
    schedule: StepOrder, entries: np.ndarray, is_root: np.ndarray, groups: int
) -> MessageSources:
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
    return MessageSources(
        np.column_stack([sizes, width, *strides, np.full(len(sizes), _ONE_NODE)]), target, column
    )
