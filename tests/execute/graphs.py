"""Factor graphs with random tables, for the executors' tests."""

import numpy as np
from hypothesis import strategies as st

from sumout._execute.xla.executor import XlaExecutor
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables
from sumout._plan.tree import elimination_tree


def build(sizes, scopes, seed, impossible=0.0):
    rng = np.random.default_rng(seed)
    by_shape = {}
    for scope in scopes:
        by_shape.setdefault(tuple(sizes[v] for v in scope), []).append(scope)
    groups, tables = [], []
    for shape, rows in by_shape.items():
        width = rng.choice([1, len(rows)])
        groups.append(FactorGroup(np.array(rows), np.arange(len(rows)) % width, shape, width))
        table = rng.normal(size=(*shape, width))
        table.reshape(-1, width)[1:][rng.random((table.size // width - 1, width)) < impossible] = -np.inf
        tables.append(table)
    variables = Variables(tuple(Block(f"v{i}", size, ()) for i, size in enumerate(sizes)))
    return XlaExecutor(elimination_tree(variables, groups), np.dtype(float)), tables


@st.composite
def graphs(draw):
    sizes = draw(st.lists(st.integers(2, 3), min_size=3, max_size=9))
    scope = st.lists(st.integers(0, len(sizes) - 1), min_size=1, max_size=3, unique=True)
    return sizes, draw(st.lists(scope, min_size=3, max_size=14)), draw(st.integers(0, 99))


def windows(n, offsets, start=0):
    return [[start + t + k for k in offsets] for t in range(n - max(offsets))]


def partial_k_tree(n, k, seed):
    rng, cliques, scopes = np.random.default_rng(seed), [list(range(k))], []
    for new in range(k, n):
        base = cliques[rng.integers(max(0, len(cliques) - 12), len(cliques))]
        scopes += [[new, old] for old in base if rng.random() < 0.8]
        cliques.append([new, *rng.permutation(base)[1:]])
    return rng.permutation(n)[np.array(scopes)].tolist()


STRUCTURES = {
    "chain": ([3] * 80, windows(80, [0, 1])),
    "many_states": ([40] * 50, windows(50, [1, 0])),
    "second_order": ([3] * 80, windows(80, [0, 1, 2])),
    "strip": ([2] * 120, windows(120, [0, 4]) + [s for s in windows(120, [0, 1]) if s[1] % 4]),
    "ragged": ([3] * 100, windows(30, [0, 1]) + windows(45, [0, 1], 30) + windows(25, [0, 1], 75)),
    "ring": ([2] * 70, [*windows(70, [0, 1]), [69, 0]]),
    "shared_label": ([4] + [2] * 70, [[0, *s] for s in windows(70, [0, 1], 1)]),
    "alternating_sizes": ([2, 4] * 40, windows(80, [0, 2]) + windows(80, [0, 1])[::2]),
    "tree": ([3] * 150, [[v, int(np.random.default_rng(v).integers(v))] for v in range(1, 150)]),
    "irregular": ([2, 3, 2] * 40, partial_k_tree(120, 3, 0)),
}
