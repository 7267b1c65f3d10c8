"""Choose the order in which variables are summed out.

Most models have an order that adds no edges, and whole-array checks find it. Only what remains is
searched one variable at a time.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sumout._base.labels import ragged_arange
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Variables
from sumout._plan import greedy
from sumout._plan.interaction import interaction_graph, refusal, refuse_dense_minor
from sumout._plan.regular import REGULAR_ORDERS, breadth_first

# The search runs on a piece of this many variables first, so that a hopeless graph is refused quickly.
_TRIAL_SIZE = 3000
# A regular order repeats one pattern, and so runs faster per entry than one from the search.
_REGULAR_ADVANTAGE = 3
# A regular order with no more table entries than this for each variable is not worth a search.
_CHEAP_WORK = 32
# A variable with more neighbours than this is not tried as a leaf of a pattern.
_MAX_LEAF_DEGREE = 8


class Order(NamedTuple):
    """Variables in order; and for each in turn, the later ones that share its table."""

    variables: np.ndarray
    counts: np.ndarray  # how many neighbours each has
    neighbours: np.ndarray  # end to end


def choose_order(variables: Variables, groups: Sequence[FactorGroup], ids: np.ndarray) -> Order:
    """`ids` has the variables to sum out, ascending; the factors read no others."""
    graph = interaction_graph(variables, groups, ids)
    parts: list[Order] = []

    def remove(order: np.ndarray, going: np.ndarray) -> None:
        nonlocal graph, ids
        if going.any():
            later = _later_neighbours(graph, order)[np.flatnonzero(going[order])]
            parts.append(Order(ids[order[going[order]]], np.diff(later.indptr), ids[order[later.indices]]))
            staying = np.flatnonzero(~going)
            graph, ids = graph[staying][:, staying], ids[staying]

    patterned = greedy.patterned(groups)
    if wide := [own.among(ids).scopes.ravel() for own in patterned if own.scopes.shape[1] > 2]:
        # A variable that only one pattern reads leaves it few classes, so it goes before those that it joins.
        leaves = _with_joined_neighbours(graph, np.bincount(np.concatenate(wide), minlength=len(ids)) == 1)
        remove(np.argsort(~leaves, kind="stable"), leaves)
    while len(ids):
        tried: list[np.ndarray] = []
        for regular in REGULAR_ORDERS:
            if len(ids) and _is_new(order := regular(variables, graph, ids), tried):
                remove(order, _in_component_without_fill(graph, order))
        if not len(ids) or 8 * (leaves := _leaves(graph, ids, len(variables), groups)).sum() <= len(ids):
            break
        remove(np.argsort(~leaves, kind="stable"), leaves)
    if len(ids) > _TRIAL_SIZE:
        refuse_dense_minor(variables, groups, graph, ids)
    if len(ids):
        attempts = list(_attempts(variables, graph, ids, [own.among(ids) for own in patterned]))
        best = min((a for a in attempts if a.is_complete), key=lambda a: a.work, default=attempts[-1])
        best = best.renumbered(ids)
        if not best.is_complete:
            raise refusal(variables, groups, best.widest, best.held)
        parts.append(Order(best.order, best.counts, best.neighbours))
    return Order(*map(np.concatenate, zip(*parts, strict=True)))


def _is_new(order: np.ndarray, tried: list[np.ndarray]) -> bool:
    tried.append(order)
    return not any(np.array_equal(order, earlier) for earlier in tried[:-1])


def _later_neighbours(graph: sparse.csr_array, order: np.ndarray) -> sparse.csr_array:
    """Row `i` has the ranks, ascending, of the neighbours that come after the `i`th variable."""
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    rows, columns = np.repeat(rank, np.diff(graph.indptr)), rank[graph.indices]
    keep = rows < columns
    later = sparse.csr_array((np.ones(keep.sum(), bool), (rows[keep], columns[keep])), shape=graph.shape)
    later.sort_indices()
    return later


def _in_component_without_fill(graph: sparse.csr_array, order: np.ndarray) -> np.ndarray:
    """For each variable, whether the order adds no edge to its component.

    That is so if each variable's first later neighbour is joined to its others.
    """
    later, count = _later_neighbours(graph, order), len(order)
    rows = np.repeat(np.arange(count), np.diff(later.indptr))
    parents = later.indices[later.indptr[rows]].astype(np.int64)
    others = parents != later.indices
    edges, needed = rows * count + later.indices, (parents * count + later.indices)[others]
    missing = edges[np.searchsorted(edges, needed).clip(max=len(edges) - 1)] != needed
    if not missing.any():
        return np.ones(count, bool)
    component = csgraph.connected_components(graph, directed=False)[1]
    return np.bincount(component[order[rows[others][missing]]], minlength=count)[component] == 0


def _with_joined_neighbours(graph: sparse.csr_array, candidates: np.ndarray) -> np.ndarray:
    """Which of the candidates have neighbours that are all adjacent, so that they add no edge."""
    degree = np.diff(graph.indptr)
    candidates = candidates & (degree <= _MAX_LEAF_DEGREE)
    owners = np.repeat(own := np.flatnonzero(candidates), pairs := degree[own] ** 2)
    first, second = (
        graph.indices[graph.indptr[owners] + i] for i in divmod(ragged_arange(pairs), degree[owners])
    )
    if (once := first < second).any():
        candidates[owners[once][~graph[first[once], second[once]]]] = False
    return candidates


def _leaves(
    graph: sparse.csr_array, ids: np.ndarray, count: int, groups: Sequence[FactorGroup]
) -> np.ndarray:
    """Variables whose neighbours all lie in one of their factors: these can always go first."""
    present, arity = np.zeros(count, bool), np.ones(count, int)
    present[ids] = True
    for group in groups:
        remaining = np.repeat(present[group.scopes].sum(1), len(group.shape))
        np.maximum.at(arity, group.scopes.ravel(), remaining)
    return np.diff(graph.indptr) < arity[ids]


def _attempts(
    variables: Variables, graph: sparse.csr_array, ids: np.ndarray, patterned: Sequence[greedy.Patterned]
) -> Iterator[greedy.Attempt]:
    """Ever better orders; or, if none fits, only ones that were cut short."""
    sizes, held = variables.sizes[ids], variables.budget // variables.bytes_for(1)
    least, tried = math.inf, list[np.ndarray]()
    for regular in REGULAR_ORDERS:
        if _is_new(order := regular(variables, graph, ids), tried):
            # A later order has to be clearly better than an earlier one.
            yield (
                attempt := greedy.in_order(graph, sizes, patterned, order, greedy.Limits(least * 3 / 4, held))
            )
            least = attempt.work if attempt.is_complete else least
            if len(ids) > _TRIAL_SIZE and least <= _CHEAP_WORK * len(ids):
                return
    limits = greedy.Limits(least / _REGULAR_ADVANTAGE, held)
    if len(ids) > _TRIAL_SIZE:
        piece = np.sort(breadth_first(graph, np.array([len(ids) // 2]))[:_TRIAL_SIZE])
        within = [own.among(piece) for own in patterned]
        trial = greedy.min_fill(graph[piece][:, piece], sizes[piece], within, limits)
        if not trial.is_complete:
            yield trial.renumbered(piece)
            return
        if patterned and trial.work * len(ids) / len(piece) > 2 * limits.work:
            return
    # The search holds a set for each variable, which costs as much as several references.
    if not variables.entries_to_track(graph.nnz + 4 * len(ids)):
        yield greedy.min_fill(graph, sizes, patterned, limits)
