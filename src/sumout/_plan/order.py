"""Choose the order in which variables are summed out.

Most models have an order that adds no edges, and whole-array checks find it. Only what remains is
searched one variable at a time.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sumout._base.arrays import ragged_arange
from sumout._graph.factors import FactorGroup, Pattern
from sumout._graph.refusals import FEW_VARIABLES, Cause, refuse
from sumout._graph.variables import Variables, joint_states
from sumout._plan import greedy
from sumout._plan.sweeps import SWEEPS, breadth_first
from sumout.errors import IntractableError

# The search runs on a piece of this many variables first, so that a hopeless graph is refused quickly.
_TRIAL_SIZE = 3000
# A sweep repeats one pattern and so runs faster per entry than an irregular order.
_SWEEP_ADVANTAGE = 3
# A sweep with no more table entries than this for each variable is not worth a search for a better order.
_CHEAP_WORK = 32
# Edges join the graph this many at a time, so that a dense one is refused before it is all built.
_CHUNK = 2**22
# A variable with more neighbours than this is not tried as a leaf of a pattern.
_MAX_LEAF_DEGREE = 8


class Order(NamedTuple):
    """Variables in order; and for each in turn, the later ones that share its table."""

    variables: np.ndarray
    counts: np.ndarray  # how many neighbours each has
    neighbours: np.ndarray  # end to end


def refusal(
    variables: Variables, groups: Sequence[FactorGroup], ids: np.ndarray, entries: int
) -> IntractableError:
    """The error for tables of this many entries, the widest over `ids`, with the lines that couple them."""
    touching = [group for group in groups if np.isin(group.scopes, ids).any()]
    coupling = [group for group in touching if len(group.shape) > 1] or touching
    is_wide = not variables.fits(joint_states(variables.sizes[ids]))
    cause = Cause.WIDE_TABLE if is_wide else Cause.MANY_TABLES
    if len(ids) > max([FEW_VARIABLES, *(len(group.shape) for group in touching)]):
        cause = Cause.DENSE_GRAPH
    return refuse(cause, variables, ids, entries, [line for group in coupling for line in group.lines][:4])


def choose_order(variables: Variables, groups: Sequence[FactorGroup], ids: np.ndarray) -> Order:
    """`ids` has the variables to sum out, ascending; the factors read no others."""
    graph = _interaction_graph(variables, groups, ids)
    parts: list[Order] = []

    def remove(order: np.ndarray, going: np.ndarray) -> None:
        nonlocal graph, ids
        if going.any():
            later = _later_neighbours(graph, order)[np.flatnonzero(going[order])]
            parts.append(Order(ids[order[going[order]]], np.diff(later.indptr), ids[order[later.indices]]))
            staying = np.flatnonzero(~going)
            graph, ids = graph[staying][:, staying], ids[staying]

    patterned = [greedy.Patterned(g.scopes, _runs(g.pattern)) for g in groups if g.pattern is not None]
    if wide := [own.among(ids).scopes.ravel() for own in patterned if own.scopes.shape[1] > 2]:
        # A variable that only one pattern reads leaves it few classes, so it goes before those that it joins.
        leaves = _with_joined_neighbours(graph, np.bincount(np.concatenate(wide), minlength=len(ids)) == 1)
        remove(np.argsort(~leaves, kind="stable"), leaves)
    while len(ids):
        tried: list[np.ndarray] = []
        for sweep in SWEEPS:
            if len(ids) and _is_new(order := sweep(variables, graph, ids), tried):
                remove(order, _in_component_without_fill(graph, order))
        if not len(ids) or 8 * (leaves := _leaves(graph, ids, len(variables), groups)).sum() <= len(ids):
            break
        remove(np.argsort(~leaves, kind="stable"), leaves)
    if len(ids) > _TRIAL_SIZE:
        _refuse_dense_minor(variables, groups, graph, ids)
    if len(ids):
        attempts = list(_attempts(variables, graph, ids, [own.among(ids) for own in patterned]))
        best = min((a for a in attempts if a.is_complete), key=lambda a: a.work, default=attempts[-1])
        best = best.renumbered(ids)
        if not best.is_complete:
            raise refusal(variables, groups, best.widest, best.held)
        parts.append(Order(best.order, best.counts, best.neighbours))
    return Order(*map(np.concatenate, zip(*parts, strict=True)))


def _runs(pattern: Pattern) -> int:
    """How many stretches of equal entries it has along its last axis, which is about its number of terms."""
    return 1 + int(np.count_nonzero((np.diff(pattern.entries) != 1) | (np.diff(pattern.classes) != 0)))


def _is_new(order: np.ndarray, tried: list[np.ndarray]) -> bool:
    tried.append(order)
    return not any(np.array_equal(order, earlier) for earlier in tried[:-1])


def _joined(first: np.ndarray, second: np.ndarray, count: int) -> sparse.csr_array:
    """The symmetric adjacency matrix of the pairs."""
    pairs = first.astype(np.int32), second.astype(np.int32)
    graph = sparse.csr_array((np.ones(len(first), bool), pairs), shape=(count, count))
    return (graph + graph.T).tocsr()


def _interaction_graph(
    variables: Variables, groups: Sequence[FactorGroup], ids: np.ndarray
) -> sparse.csr_array:
    """Two of the variables `ids` are adjacent if one factor reads both."""
    every = np.arange(len(variables))
    graph = sparse.csr_array((len(every), len(every)), dtype=bool)
    for edges in _edges(groups):
        graph += _joined(edges[:, 0], edges[:, 1], len(every))
        _refuse_if_dense(variables, groups, graph, every, every)
    return graph if len(ids) == len(every) else graph[ids][:, ids]


def _edges(groups: Sequence[FactorGroup]) -> Iterator[np.ndarray]:
    """The pairs of variables that factors read, in arrays of about (_CHUNK, 2)."""
    waiting, count = list[np.ndarray](), 0
    for group in groups:
        pairs = itertools.combinations(range(len(group.shape)), 2)
        for pair, start in itertools.product(pairs, range(0, len(group.scopes), _CHUNK)):
            waiting.append(group.scopes[start : start + _CHUNK, pair])
            if (count := count + len(waiting[-1])) >= _CHUNK:
                yield np.concatenate(waiting)
                waiting, count = [], 0
    if waiting:
        yield np.concatenate(waiting)


def _refuse_if_dense(
    variables: Variables,
    groups: Sequence[FactorGroup],
    graph: sparse.csr_array,
    ids: np.ndarray,
    vertex: np.ndarray,
) -> None:
    """`vertex` has the graph's vertex for each of the variables `ids`.

    In any part of a graph, some table has at least as many other variables as there are edges per vertex.
    """
    crowded = np.flatnonzero(np.diff(graph.indptr) >= math.log2(variables.budget / variables.bytes_for(2)))
    if len(crowded) and (edges := graph[crowded][:, crowded].nnz // 2):
        inside = ids[np.isin(vertex, crowded)]
        entries = int(variables.sizes[inside].min()) ** (edges // len(crowded) + 1)
        if not variables.fits(entries):
            raise refusal(variables, groups, inside, entries)


def _refuse_dense_minor(
    variables: Variables, groups: Sequence[FactorGroup], graph: sparse.csr_array, ids: np.ndarray
) -> None:
    """Merging neighbours never makes a graph harder to eliminate, and it makes a sparse random one dense."""
    vertex, rng = np.arange(len(ids)), np.random.default_rng(0)
    while graph.nnz:
        # Each vertex merges with its neighbour of least degree, which keeps the merged sets small.
        count, degree = graph.shape[0], np.diff(graph.indptr)
        by_degree, joined = np.argsort(degree + rng.random(count)), np.flatnonzero(degree)
        partner = by_degree[np.minimum.reduceat(np.argsort(by_degree)[graph.indices], graph.indptr[joined])]
        count, merged = csgraph.connected_components(_joined(joined, partner, count), directed=False)
        first, second = np.repeat(merged, degree), merged[graph.indices]
        graph, vertex = _joined(first[first < second], second[first < second], count), merged[vertex]
        _refuse_if_dense(variables, groups, graph, ids, vertex)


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
    for sweep in SWEEPS:
        if _is_new(order := sweep(variables, graph, ids), tried):
            # A later sweep has to be clearly better than an earlier one.
            yield (
                attempt := greedy.in_order(graph, sizes, patterned, order, greedy.Limits(least * 3 / 4, held))
            )
            least = attempt.work if attempt.is_complete else least
            if len(ids) > _TRIAL_SIZE and least <= _CHEAP_WORK * len(ids):
                return
    limits = greedy.Limits(least / _SWEEP_ADVANTAGE, held)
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
