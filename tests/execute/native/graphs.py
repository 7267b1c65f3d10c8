"""Factor graphs that reach each native kernel, and plain NumPy answers for them."""

import functools
from typing import NamedTuple

import numpy as np

from sumout._execute.choose import choose_executor
from sumout._graph.factors import FactorGroup, Pattern
from sumout._graph.variables import Block, Variables
from sumout._plan.tree import elimination_tree


class Graph(NamedTuple):
    """Each of `factors` is (scopes, columns), or (scopes, "own"), or (scopes, "shared").

    A third item gives a pattern: a function from the states to each entry's class, or -1 if impossible.
    """

    sizes: list
    factors: list

    def tree(self, copies=None, budget=2**32):
        groups = []
        for scopes, columns, *classes in self.factors:
            scopes = np.array(scopes)
            if isinstance(columns, str):
                columns = np.arange(len(scopes)) * (columns == "own")
            shape = tuple(self.sizes[v] for v in scopes[0])
            pattern = pattern_of(classes[0], shape) if classes else None
            groups.append(FactorGroup(scopes, np.array(columns), shape, int(max(columns)) + 1, (), pattern))
        sizes = np.array(self.sizes)
        starts = np.flatnonzero(np.diff(sizes, prepend=0))
        counts = np.diff(starts, append=len(sizes))
        blocks = tuple(Block(f"v{i}", self.sizes[i], (int(n),)) for i, n in zip(starts, counts, strict=True))
        return elimination_tree(Variables(blocks, budget), groups, copies)

    def executor(self, name="native", dtype=float, copies=None):
        return choose_executor(self.tree(copies), np.dtype(dtype), None, name)


def pattern_of(classes, shape):
    flat = np.broadcast_to(classes(*np.indices(shape, sparse=True)), shape).ravel()
    entries = np.flatnonzero(flat >= 0)
    distinct, which = np.unique(flat[entries], return_inverse=True)
    return Pattern(entries, which, len(distinct))


def random_tables(tree, seed=0, spread=1.0, impossible=0.0):
    """Only the joint state of all zeros is sure to be possible."""
    rng, tables = np.random.default_rng(seed), []
    for group in tree.groups:
        table = spread * rng.normal(size=(*group.stored_shape, group.width))
        others = table.reshape(-1, group.width)[1:]
        others[rng.random(others.shape) < impossible] = -np.inf
        tables.append(table)
    return tables


def joined(blocks, leading=0):
    return np.concatenate([np.reshape(x, (*x.shape[:leading], -1)) for x in blocks], -1)


def score(tree, tables, states):
    """The log values of joint states, of (count, variables)."""
    return sum(
        table[(*np.moveaxis(states[:, group.scopes], -1, 0), group.columns)].sum(1)
        for group, table in zip(tree.groups, tables, strict=True)
    )


class Answers(NamedTuple):
    total: float
    adjoints: list
    marginals: np.ndarray


def eliminate(tree, tables, add=np.logaddexp):
    """Variable by variable and back, in log space. Each adjoint comes from the sum of all the other terms."""
    axes = {row[0]: row for row in ([v for v in np.append(tree.order, -1)[s] if v >= 0] for s in tree.scopes)}
    terms, total, sent = {v: [] for v in axes}, 0.0, {}
    adjoints = [np.full(table.shape, -np.inf) for table in tables]

    def join(scope, values, adjoint):
        terms[min(scope, key=tree.node_of.__getitem__)].append((list(scope), values, adjoint))

    def laid(variable, scope, values):
        shape = [tree.variables.sizes[v] if v in scope else 1 for v in axes[variable]]
        return values.transpose(np.argsort([axes[variable].index(v) for v in scope])).reshape(shape)

    def table_of(variable, chosen):
        start = np.zeros(tree.variables.sizes[axes[variable]])
        return functools.reduce(np.add, [laid(variable, *term[:2]) for term in chosen], start)

    for group, table, adjoint in zip(tree.groups, tables, adjoints, strict=True):
        for scope, column in zip(group.scopes, group.columns, strict=True):
            join(scope, table[..., column], adjoint[..., column])
    for variable in tree.order:
        message = add.reduce(table_of(variable, terms[variable]), 0)
        total += (peak := message.max())
        sent[variable] = peak, np.full(message.shape, -np.inf if message.ndim else 0.0)
        if message.ndim:
            join(axes[variable][1:], message - peak, sent[variable][1])
    marginals = {}
    for variable in tree.order[::-1]:
        own, (peak, outside) = terms[variable], sent[variable]
        marginals[variable] = np.exp(table_of(variable, own) - peak + outside).sum(
            tuple(range(1, outside.ndim + 1))
        )
        for i, (scope, values, adjoint) in enumerate(own):
            rest = table_of(variable, own[:i] + own[i + 1 :]) - peak + outside
            rest = np.moveaxis(rest, [axes[variable].index(v) for v in scope], range(len(scope)))
            adjoint[...] = add(adjoint, add.reduce(rest.reshape(*values.shape, -1), -1))
    return Answers(total, adjoints, np.concatenate([marginals[v] for v in sorted(marginals)]))


def windows(grid, offsets):
    """Scopes along the last axis of an array of variables."""
    grid = np.asarray(grid)
    length = grid.shape[-1] - max(offsets)
    return np.stack([grid[..., k : k + length] for k in offsets], -1).reshape(-1, len(offsets))


def chains(states, count, length, columns="shared", offsets=(0, 1)):
    grid = np.arange(count * length).reshape(count, length)
    return Graph([states] * grid.size, [(windows(grid, offsets), columns), (windows(grid, [0]), "own")])


def trees(states, count, nodes, by_branch=False):
    rng, grid = np.random.default_rng(0), np.arange(count * nodes).reshape(count, nodes)
    parents = (rng.random(nodes - 1) * np.arange(1, nodes)).astype(int)
    edges = np.stack([grid[:, parents], grid[:, 1:]], -1).reshape(-1, 2)
    columns = np.tile(np.arange(nodes - 1), count) if by_branch else "shared"
    return Graph([states] * grid.size, [(edges, columns), (windows(grid, [0]), "own")])


def sites_with_rates(sites, states=4, rates=3):
    """A tree of four nodes at each site. Each branch has one table, over the site's rate too."""
    nodes, rate = np.arange(4 * sites).reshape(4, sites), 4 * sites + np.arange(sites)
    branches = np.stack(np.broadcast_arrays(rate, nodes[[2, 2, 3]], nodes[:3]), -1).reshape(-1, 3)
    leaves = np.stack(np.broadcast_arrays(rate, nodes), -1).reshape(-1, 2)
    factors = [(branches, np.repeat(range(3), sites)), (leaves, np.arange(4 * sites) % 5)]
    return Graph([states] * nodes.size + [rates] * sites, factors)


def with_factors(graph, *factors, sizes=()):
    return Graph([*graph.sizes, *sizes], [*graph.factors, *factors])


def irregular(count, seed=0):
    rng, by_shape = np.random.default_rng(seed), {}
    sizes = rng.integers(1, 5, count).tolist()
    for new in range(count):
        scope = rng.permutation([new, *rng.permutation(np.arange(max(0, new - 6), new))[: rng.integers(4)]])
        by_shape.setdefault(tuple(sizes[v] for v in scope), []).append(scope)
    return Graph(sizes, [(rows, rng.integers(len(rows), size=len(rows))) for rows in by_shape.values()])


_RNG = np.random.default_rng(1)
GRAPHS = {
    "mixture": Graph([5] * 301, [(np.arange(301)[:, None], "own"), (np.arange(301)[:, None], "shared")]),
    "ratings": Graph([3] * 40, [(_RNG.integers(40, size=(300, 1)), _RNG.integers(12, size=300))]),
    "one_large_variable": Graph([1001], [([[0]] * 3, "own")]),
    "two_large_variables": Graph([37, 50], [([[1, 0]], "own"), ([[0]], "own")]),
    "chain_2": chains(2, 1, 300),
    "chain_3": chains(3, 1, 300),
    "chain_4": chains(4, 3, 60),
    "chain_10": chains(10, 1, 130, offsets=(1, 0)),
    "chain_43": chains(43, 1, 70),
    "short_chains": chains(2, 37, 6, "own"),
    "short_chains_with_matrix": chains(21, 13, 4),
    "varying_chain": chains(3, 1, 140, "own"),
    "varying_chain_7": chains(7, 2, 40, _RNG.integers(3, size=78)),
    "varying_in_time_alone": chains(5, 11, 40, np.tile(np.arange(39), 11)),
    "second_order": chains(3, 1, 90, offsets=(0, 1, 2)),
    "second_order_2": chains(2, 1, 60, offsets=(2, 0, 1)),
    "varying_second_order": chains(3, 1, 40, "own", offsets=(0, 1, 2)),
    "two_matrices_at_once": with_factors(chains(3, 1, 50), (windows(range(50), [1, 0]), "shared")),
    "gaps": Graph(
        [3] * 90, [(windows(range(90), [0, 1]), "shared"), (_RNG.integers(90, size=(70, 1)), "own")]
    ),
    "shared_label": with_factors(chains(2, 1, 70), ([[70, t] for t in range(70)], "own"), sizes=[4]),
    "ring": with_factors(chains(3, 1, 50), ([[49, 0]], "own")),
    "comb": with_factors(chains(3, 1, 60), ([[t, 60 + t] for t in range(60)], "shared"), sizes=[5] * 60),
    "strip": with_factors(chains(2, 12, 9), (windows(np.arange(108).reshape(12, 9).T, [0, 1]), "shared")),
    "tree": trees(4, 1, 400),
    "tree_19": trees(19, 1, 60),
    "sites_on_a_tree": trees(4, 21, 9, by_branch=True),
    "sites_with_rates": sites_with_rates(67),
    "irregular": irregular(30),
}
