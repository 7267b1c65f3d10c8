"""Plans for filtering, where each factor has a time and a question is given only the factors so far.

A node of an elimination tree is complete once its subtree has all its factors, and has been asked all its
questions. From then on its message stands for that subtree. A slice is what is left at one time in one
component: the factors so far, and the messages, that join incomplete nodes. The slices of a chain each have
one variable. All slices together are a factor graph, on copies of the variables, that any executor can run.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sumout._base.labels import members, ragged_arange, unique_rows
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables
from sumout._plan import greedy
from sumout._plan.interaction import interaction_graph
from sumout._plan.order import Order
from sumout._plan.tree import EliminationTree, earliest, tree_of
from sumout.errors import IntractableError

# An order that follows time may visit this many times the table entries of the best one, or this many in all.
_MAX_EXTRA_WORK, _SMALL_WORK = 256, 2**22
# Slices with no more than this many times the tree's entries are not worth a search for smaller ones.
_SMALL_SLICES = 4


class Question(NamedTuple):
    """Sets of variables, of (n, axes), each within one factor or alone, and the time of each."""

    scopes: np.ndarray
    times: np.ndarray


def latest(times: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """For each vertex, the latest of the `times` of those from which it can be reached, itself included."""
    count, end = len(times), times.max(initial=0) + 1
    # The shortest path from one more vertex, whose edge to each is the shorter the later that is.
    lengths = np.append(np.zeros(len(tails)), end - times)
    edges = np.append(tails, np.full(count, count)), np.append(heads, np.arange(count))
    graph = sparse.csr_array((lengths, tuple(x.astype(np.int32) for x in edges)), shape=(count + 1,) * 2)
    return end - csgraph.dijkstra(graph, indices=count)[:count].astype(int)


def latest_below(tree: EliminationTree, times: np.ndarray) -> np.ndarray:
    """For each node, the latest of the variables' `times` in its subtree."""
    children = np.flatnonzero(tree.parent >= 0)
    return latest(times[tree.order], children, tree.parent[children])


def with_hidden(times: np.ndarray, groups: Sequence[FactorGroup]) -> np.ndarray:
    """The variables' times, with each hidden one no earlier than those that define it."""
    scopes = [group.scopes for group in groups if group.defines]
    if not scopes:
        return times
    heads = np.concatenate([np.repeat(x[:, -1], x.shape[1] - 1) for x in scopes])
    return latest(times, np.concatenate([x[:, :-1].ravel() for x in scopes]), heads)


def homes(tree: EliminationTree, group: FactorGroup) -> np.ndarray:
    """The node whose table each factor joins."""
    return earliest(tree.node_of[group.scopes])


def message_groups(tree: EliminationTree) -> list[tuple[FactorGroup, np.ndarray]]:
    """The messages that read variables as groups of factors, each with the nodes that send them."""
    senders, found = np.flatnonzero(tree.parent >= 0), []
    patterns = [*(terms.sent for terms in tree.sparsity.terms), None]
    kind = np.array([-1 if x is None else i for i, x in enumerate(patterns)])[tree.sparsity.kind[senders]]
    shapes, which = unique_rows(np.column_stack([kind, tree.sizes[senders, 1:]]))
    for (own, *sizes), some in zip(shapes.tolist(), members(which, len(shapes)), strict=False):
        shape, nodes = tuple(size for size in sizes if size > 1), senders[some]
        scopes = tree.order[tree.scopes[nodes, 1 : 1 + len(shape)]]
        found.append(
            (FactorGroup(scopes, np.arange(len(nodes)), shape, len(nodes), pattern=patterns[own]), nodes)
        )
    return found


def in_order_of(times: np.ndarray, best: EliminationTree) -> EliminationTree:
    """The tree that sums out the variables by their `times`; or the `best` one, if that is far cheaper."""
    variables, ids = best.variables, np.arange(len(best.variables))
    if not len(ids):
        return best
    graph = interaction_graph(variables, best.groups, ids)
    order = np.lexsort((np.diff(graph.indptr), times))
    limits = greedy.Limits(
        max(_MAX_EXTRA_WORK * best.work, _SMALL_WORK), variables.budget // variables.bytes_for(1)
    )
    found = greedy.in_order(graph, variables.sizes[ids], greedy.patterned(best.groups), order, limits)
    if found.is_complete:
        with contextlib.suppress(IntractableError):
            return tree_of(variables, best.groups, Order(found.order, found.counts, found.neighbours))
    return best


class TimedGroup(NamedTuple):
    """A group of factors or messages, each of which is in the slices from `first` to before `last`.

    With `restarts`, each stands for the product of its run so far, and the flags show where a run starts.
    """

    group: FactorGroup
    first: np.ndarray
    last: np.ndarray
    restarts: np.ndarray | None = None

    @property
    def copies(self) -> int:
        return int((self.last - self.first).sum())


@dataclass(frozen=True, eq=False)
class Slices:
    """The `sources` are the tree's groups and then its `message_groups`. `asked` has questions' slices."""

    tree: EliminationTree
    sources: list[TimedGroup]
    questions: Sequence[Question]
    asked: list[np.ndarray]

    @property
    def entries(self) -> int:
        return sum(source.copies * math.prod(source.group.stored_shape) for source in self.sources)

    def unrolled(self) -> tuple[Variables, list[FactorGroup], list[np.ndarray]]:
        """The copies of the variables; each source's factors on them; and each question's scopes on them."""
        variables, counts = self.tree.variables, [source.last - source.first for source in self.sources]
        rows = [np.repeat(np.arange(len(n)), n) for n in counts]
        scopes = [x.group.scopes[own] for x, own in zip(self.sources, rows, strict=True)]
        slices = [
            x.first[own] + ragged_arange(n) for x, own, n in zip(self.sources, rows, counts, strict=True)
        ]
        scopes, slices = [*scopes, *(x.scopes for x in self.questions)], [*slices, *self.asked]
        # The copies are numbered by their size, since a block has only one, and then slice by slice.
        sizes, kind = np.unique(variables.sizes, return_inverse=True)
        span = len(variables) * (1 + max(int(x.max(initial=0)) for x in self.asked))
        codes = [
            kind[x] * span + at[:, None] * len(variables) + x for x, at in zip(scopes, slices, strict=True)
        ]
        copies = np.unique(np.concatenate([x.ravel() for x in codes]))
        scopes = [np.searchsorted(copies, x).astype(np.int32) for x in codes]
        blocks = tuple(
            Block(
                variables.blocks[variables.block_of(copies[first] % len(variables))].name,
                int(sizes[i]),
                (int(n),),
            )
            for i, first, n in zip(
                *np.unique(copies // span, return_index=True, return_counts=True), strict=True
            )
        )
        groups = [
            replace(x.group, scopes=own, columns=(x.group.columns[row] if x.restarts is None else row))
            for x, own, row in zip(self.sources, scopes, rows, strict=False)
        ]
        return replace(variables, blocks=blocks), groups, scopes[len(groups) :]


def plan_slices(best: EliminationTree, times: Sequence[np.ndarray], questions: Sequence[Question]) -> Slices:
    """`times` has each factor's, by group. None is negative. Raises IntractableError past the budget."""
    variables = best.variables
    done = np.zeros(len(variables), int)
    for scopes, own in [
        *((group.scopes, own) for group, own in zip(best.groups, times, strict=True)),
        *((x.scopes, x.times + 1) for x in questions),
    ]:
        np.maximum.at(done, scopes.ravel(), np.repeat(own, scopes.shape[1]))
    found = _slices(best, times, questions, done)
    if found.entries > _SMALL_SLICES * best.work:
        timed = _slices(in_order_of(done, best), times, questions, done)
        found = min(found, timed, key=lambda x: x.entries + x.tree.work)
    references = sum(source.copies * len(source.group.shape) for source in found.sources)
    if not variables.fits(entries := max(found.entries, variables.entries_to_track(4 * references) or 0)):
        error = best.refusal(entries)
        error.add_note(
            "Filtering keeps, at each step, the variables that later terms still read, and here those are "
            "many. Check that the axis is that of time, and that terms join nearby steps."
        )
        raise error
    return found


def _slices(
    tree: EliminationTree, times: Sequence[np.ndarray], questions: Sequence[Question], done: np.ndarray
) -> Slices:
    complete = latest_below(tree, done)
    origin = tree.root * (
        int(complete.max(initial=0)) + 1
    )  # Each component has a stretch of keys of its own.
    asked = [origin[tree.node_of[x.scopes[:, 0]]] + x.times for x in questions]
    keys = np.unique(np.concatenate(asked))
    sources = []
    for group, start in [
        *zip(tree.groups, times, strict=True),
        *((group, complete[nodes]) for group, nodes in message_groups(tree)),
    ]:
        home = homes(tree, group)
        first, last = (np.searchsorted(keys, origin[home] + x) for x in (start, complete[home]))
        sources.append(_accumulated(TimedGroup(group, first, last)))
    return Slices(tree, sources, questions, [np.searchsorted(keys, x) for x in asked])


def _accumulated(source: TimedGroup) -> TimedGroup:
    """Factors that pile up on the same variables, such as a label of all steps, become a running product."""
    group, count = source.group, len(source.first)
    if source.copies <= 2 * count:
        return source
    which = unique_rows(group.scopes)[1]
    order = np.lexsort((source.first, which))
    first, last, restarts = source.first[order], source.last[order], np.diff(which[order], prepend=-1) != 0
    last[:-1] = np.where(restarts[1:], last[:-1], first[1:])
    group = replace(group, scopes=group.scopes[order], columns=group.columns[order])
    running = TimedGroup(group, first, last, restarts)
    return running if 2 * running.copies < source.copies else source
