"""The graph of which variables meet in a factor, and the refusal of one that is too dense to sum."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sumout._graph.factors import FactorGroup
from sumout._graph.refusals import FEW_VARIABLES, Cause, refuse
from sumout._graph.variables import Variables, joint_states
from sumout.errors import IntractableError

# Edges join the graph this many at a time, so that a dense one is refused before it is all built.
_CHUNK = 2**22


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


def _joined(first: np.ndarray, second: np.ndarray, count: int) -> sparse.csr_array:
    """The symmetric adjacency matrix of the pairs."""
    pairs = first.astype(np.int32), second.astype(np.int32)
    graph = sparse.csr_array((np.ones(len(first), bool), pairs), shape=(count, count))
    return (graph + graph.T).tocsr()


def interaction_graph(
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


def refuse_dense_minor(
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
