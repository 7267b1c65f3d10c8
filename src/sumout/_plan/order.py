"""Choose the order in which variables are summed out.

Most models have an order that adds no edges, and whole-array checks find it. Only what remains is
searched one variable at a time.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sumout._base.arrays import ragged_arange
from sumout._graph.factors import FactorGroup, Variables
from sumout._plan import greedy
from sumout.errors import IntractableError

# The search runs on a piece of this many variables first, so that a hopeless graph is refused quickly.
_TRIAL_SIZE = 3000
# A sweep repeats one pattern and so runs faster per entry than an irregular order.
_SWEEP_ADVANTAGE = 3
_MAX_NEIGHBOURS = 62


class Order(NamedTuple):
    """Variables in order; and for each in turn, the later ones that share its table."""

    variables: np.ndarray
    counts: np.ndarray
    neighbours: np.ndarray


def refusal(
    variables: Variables, groups: Sequence[FactorGroup], ids: np.ndarray, entries: int
) -> IntractableError:
    """The error for a table over `ids`, with the source lines of the factors that couple them."""
    touching = [group for group in groups if np.isin(group.scopes, ids).any()]
    coupling = [group for group in touching if len(group.shape) > 1] or touching
    return variables.refusal(ids, entries, [line for group in coupling for line in group.lines][:4])


def choose_order(variables: Variables, groups: Sequence[FactorGroup], ids: np.ndarray) -> Order:
    """`ids` has the variables to sum out, ascending; the factors read no others."""
    graph = _interaction_graph(len(variables), groups)
    if len(ids) < len(variables):
        graph = graph[ids][:, ids]
    # Some table has at least as many other variables as there are edges for each variable.
    if not variables.fits(entries := 2 ** (graph.nnz // (2 * len(ids)) + 1)) and graph.nnz:
        hub = int(np.diff(graph.indptr).argmax())
        raise refusal(variables, groups, ids[np.append(graph[[hub]].indices, hub)], entries)
    parts: list[Order] = []

    def remove(order: np.ndarray, going: np.ndarray) -> None:
        nonlocal graph, ids
        if going.any():
            later = _later_neighbours(graph, order)[np.flatnonzero(going[order])]
            parts.append(Order(ids[order[going[order]]], np.diff(later.indptr), ids[order[later.indices]]))
            staying = np.flatnonzero(~going)
            graph, ids = graph[staying][:, staying], ids[staying]

    while len(ids):
        for sweep in _SWEEPS:
            if len(ids):
                order = sweep(variables, graph, ids)
                remove(order, _in_component_without_fill(graph, order))
        leaves = _leaves(graph, ids, len(variables), groups)
        if 8 * leaves.sum() <= len(ids):
            break
        remove(np.argsort(~leaves, kind="stable"), leaves)
    if len(ids):
        found = _search(variables, graph, ids)
        if not variables.fits(found.entries):
            raise refusal(variables, groups, ids[found.widest], found.entries)
        parts.append(Order(ids[found.order], found.counts, ids[found.neighbours]))
    result = Order(*(np.concatenate([np.zeros(0, int), *(part[i] for part in parts)]) for i in range(3)))
    if result.counts.max(initial=0) > _MAX_NEIGHBOURS:
        worst = int(result.counts.argmax())
        widest = result.neighbours[result.counts[:worst].sum() :][: result.counts[worst]]
        widest = np.append(widest, result.variables[worst])
        raise refusal(variables, groups, widest, np.prod(variables.sizes[widest], dtype=object))
    return result


def _interaction_graph(count: int, groups: Sequence[FactorGroup]) -> sparse.csr_array:
    pairs = [g.scopes[:, pair] for g in groups for pair in itertools.combinations(range(len(g.shape)), 2)]
    first, second = np.concatenate([np.zeros((0, 2), np.int32), *pairs]).astype(np.int32).T
    graph = sparse.csr_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return (graph + graph.T).tocsr()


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
    """An order adds no edge if each variable's first later neighbour is joined to its others."""
    later, count = _later_neighbours(graph, order), len(order)
    rows = np.repeat(np.arange(count), np.diff(later.indptr))
    parents = later.indices[later.indptr[rows]].astype(np.int64)
    others = parents != later.indices
    edges, needed = rows * count + later.indices, (parents * count + later.indices)[others]
    missing = edges[np.searchsorted(edges, needed).clip(max=len(edges) - 1)] != needed
    if not missing.any():
        return np.ones(count, bool)
    component = csgraph.connected_components(graph, directed=False)[1]
    return ~np.isin(component, component[order[rows[others][missing]]])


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


def _as_numbered(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    return np.arange(len(ids))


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


def _breadth_first(graph: sparse.csr_array, roots: np.ndarray) -> np.ndarray:
    count = graph.shape[0]
    indices, starts = np.append(graph.indices, roots), np.append(graph.indptr, graph.nnz + len(roots))
    joined = sparse.csr_array(
        (np.ones(len(indices)), indices.astype(np.int32), starts.astype(np.int32)), shape=(count + 1,) * 2
    )
    return csgraph.breadth_first_order(joined, count, return_predecessors=False)[1:]


def _towards_a_root(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    """From the far end of each component to the near one. This adds no edge to a tree."""
    count, component = csgraph.connected_components(graph, directed=False)
    order = np.arange(len(ids))[::-1]
    for _ in range(2):
        roots = np.empty(count, int)
        roots[component[order]] = order
        order = _breadth_first(graph, roots)
    return order[::-1]


def _hubs_last(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> np.ndarray:
    degree = np.diff(graph.indptr)
    hub = degree > 2 * np.median(degree) + 2
    rest = np.flatnonzero(~hub)
    swept = rest[_towards_a_root(variables, graph[rest][:, rest], ids[rest])]
    return np.concatenate([swept, np.flatnonzero(hub)[np.argsort(degree[hub], kind="stable")]])


_SWEEPS = (_as_numbered, _large_arrays_first, _by_rows, _by_longest_axis, _towards_a_root, _hubs_last)


def _attempts(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> Iterator[greedy.Attempt]:
    """Ever better orders; or, if none fits, only ones that were cut short."""
    sizes, limit = variables.sizes[ids], variables.budget // variables.bytes_for(1)
    tried: list[np.ndarray] = []
    swept = None
    for sweep in _SWEEPS:
        order = sweep(variables, graph, ids)
        if not any(np.array_equal(order, earlier) for earlier in tried):
            tried.append(order)
            yield (found := greedy.in_order(graph, sizes, order, limit))
            if found.entries <= limit:
                limit, swept = found.entries * 3 // 4, found.entries
                if len(ids) > _TRIAL_SIZE and found.entries <= 32 * len(ids):
                    return
    if swept is not None:
        limit = swept // _SWEEP_ADVANTAGE
    if len(ids) > _TRIAL_SIZE:
        piece = np.sort(_breadth_first(graph, np.array([len(ids) // 2]))[:_TRIAL_SIZE])
        trial = greedy.min_fill(graph[piece][:, piece], sizes[piece], limit)
        if trial.entries > limit:
            yield trial._replace(order=piece[trial.order], widest=piece[trial.widest])
            return
    yield greedy.min_fill(graph, sizes, limit)


def _search(variables: Variables, graph: sparse.csr_array, ids: np.ndarray) -> greedy.Attempt:
    attempts = list(_attempts(variables, graph, ids))
    complete = [found for found in attempts if len(found.order) == len(ids)]
    return min(complete, key=lambda found: found.entries, default=attempts[-1])


def neighbour_matrix(order: Order) -> np.ndarray:
    """Each variable's later neighbours as a row, padded with -1."""
    matrix = np.full((len(order.counts), order.counts.max(initial=0)), -1, np.int32)
    matrix[np.repeat(np.arange(len(matrix)), order.counts), ragged_arange(order.counts)] = order.neighbours
    return matrix
