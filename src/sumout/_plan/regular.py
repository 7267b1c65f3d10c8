"""Regular orders of elimination: those that whole-array operations can make."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sumout._graph.variables import Variables


def _as_numbered(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    return np.arange(len(ids))


def _backwards(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    """This adds no edge to a tree whose parents are numbered before their children."""
    return np.arange(len(ids))[::-1]


def _large_arrays_first(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    return np.argsort(-np.diff(variables.starts)[variables.block_of(ids)], kind="stable")


def _interleaved(variables: Variables, ids: np.ndarray, longest_first: bool) -> np.ndarray:
    """Walk through all the arrays at once, each at the pace that ends them together."""
    progress = []
    for block, count in zip(variables.blocks, np.diff(variables.starts), strict=True):
        axes = np.arange(len(block.shape))
        if longest_first:
            axes = np.argsort([-n for n in block.shape], kind="stable")
        walk = np.arange(1, count + 1).reshape([block.shape[a] for a in axes])
        progress.append(walk.transpose(np.argsort(axes)).ravel() / max(count, 1))
    return np.lexsort((-np.diff(variables.starts)[variables.block_of(ids)], np.concatenate(progress)[ids]))


def _by_rows(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    return _interleaved(variables, ids, longest_first=False)


def _by_longest_axis(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    return _interleaved(variables, ids, longest_first=True)


def breadth_first(graph: sparse.csr_array, roots: np.ndarray) -> np.ndarray:
    count = graph.shape[0]
    indices, starts = np.append(graph.indices, roots), np.append(graph.indptr, graph.nnz + len(roots))
    joined = sparse.csr_array(
        (np.ones(len(indices)), indices.astype(np.int32), starts.astype(np.int32)), shape=(count + 1,) * 2
    )
    return csgraph.breadth_first_order(joined, count, return_predecessors=False)[1:]


def _towards_a_root(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    """From the far end of each component to the near one. This adds no edge to a tree."""
    return breadth_first(graph, _far_ends(graph))[::-1]


def _far_ends(graph: sparse.csr_array) -> np.ndarray:
    """For each component, a vertex that is furthest from its first."""
    count, component = csgraph.connected_components(graph, directed=False)
    roots, backwards = np.empty(count, int), np.arange(len(component))[::-1]
    roots[component[backwards]] = backwards
    order = breadth_first(graph, roots)
    roots[component[order]] = order
    return roots


def _by_levels(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    """By distance from one end; at one distance, those tied more to the side that is gone come first.

    This follows a chain with several variables at each step, however they are numbered.
    """
    level = csgraph.dijkstra(graph, indices=_far_ends(graph), unweighted=True, min_only=True)
    rows = np.repeat(np.arange(len(ids)), np.diff(graph.indptr))
    return np.lexsort((np.bincount(rows, level[rows] - level[graph.indices], len(ids)), -level))


def _hubs_last(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    """Keep the variables with many neighbours, such as a label that a whole chain reads, to the end."""
    degree = np.diff(graph.indptr)
    hub = degree > 2 * np.median(degree) + 2
    rest = np.flatnonzero(~hub)
    others = rest[_towards_a_root(variables, graph[rest][:, rest], ids[rest])]
    return np.concatenate([others, np.flatnonzero(hub)[np.argsort(degree[hub], kind="stable")]])


# Each gives a permutation of the graph's vertices; the simplest first.
REGULAR_ORDERS = (
    _as_numbered,
    _large_arrays_first,
    _by_rows,
    _by_longest_axis,
    _backwards,
    _towards_a_root,
    _hubs_last,
    _by_levels,
)
