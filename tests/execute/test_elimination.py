"""Plans and sweeps on factor graphs, against brute force and a plain forward algorithm."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

from sumout._execute.xla import sweeps
from sumout._execute.xla.batches import make_plan
from sumout._graph.factors import Block, FactorGroup, Variables
from sumout._plan.tree import elimination_tree

FLOAT = np.dtype(float)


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
    return make_plan(elimination_tree(variables, groups)), tables


def score(plan, tables, states):
    total = jnp.zeros(len(states))
    for group, table in zip(plan.groups, tables, strict=True):
        total += table[(*np.moveaxis(states[:, group.scopes], -1, 0), group.columns)].sum(1)
    return total


@st.composite
def graphs(draw):
    sizes = draw(st.lists(st.integers(2, 3), min_size=3, max_size=9))
    scope = st.lists(st.integers(0, len(sizes) - 1), min_size=1, max_size=3, unique=True)
    return sizes, draw(st.lists(scope, min_size=3, max_size=14)), draw(st.integers(0, 99))


@settings(max_examples=12)
@given(graphs())
def test_random_graphs_match_brute_force(graph):
    plan, tables = build(*graph, impossible=0.15)
    states = np.array(list(itertools.product(*map(range, graph[0]))))
    scores = np.asarray(jax.jit(lambda t: score(plan, t, states))(tables))
    slopes = jax.jit(jax.grad(lambda t: jax.nn.logsumexp(score(plan, t, states))))(tables)

    @jax.jit
    def run(tables):
        value = jax.value_and_grad(lambda t: sweeps.log_total(plan, FLOAT, t))(tables)
        return value, sweeps.marginals(plan, FLOAT, tables)[1], sweeps.mode(plan, FLOAT, tables)[1]

    (value, gradient), marginals, mode = run(tables)
    np.testing.assert_allclose(value, logsumexp(scores), rtol=1e-12)
    for got, want in zip(gradient, slopes, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)
    for column, got in zip(states.T, marginals, strict=True):
        np.testing.assert_allclose(got, np.bincount(column, np.exp(scores - value)), atol=1e-12)
    np.testing.assert_allclose(scores[(states == np.array(mode)).all(1)], scores.max())


def by_plain_elimination(plan, tables):
    """Variable by variable in NumPy, always taking the one with the fewest neighbours."""
    factors = [
        (list(scope), table[..., column])
        for group, table in zip(plan.groups, tables, strict=True)
        for scope, column in zip(group.scopes, group.columns, strict=True)
    ]
    sizes, waiting = plan.variables.sizes, set(range(len(plan.variables)))
    while waiting:
        around = {v: {v} for v in waiting}
        for scope, _ in factors:
            for v in scope:
                around[v].update(scope)
        variable = min(waiting, key=lambda v: len(around[v]))
        union = sorted(around[variable])
        total = np.zeros(sizes[union])
        for scope, values in factors:
            if variable in scope:
                shape = [sizes[v] if v in scope else 1 for v in union]
                total = total + values.transpose(np.argsort(scope)).reshape(shape)
        factors = [factor for factor in factors if variable not in factor[0]]
        factors.append(([v for v in union if v != variable], logsumexp(total, union.index(variable))))
        waiting.remove(variable)
    return sum(values for _, values in factors)


def assert_value_and_slope(plan, tables, value, gradient):
    np.testing.assert_allclose(value, by_plain_elimination(plan, tables), rtol=1e-11)
    direction = [np.random.default_rng(0).normal(size=table.shape) for table in tables]
    ahead, behind = (
        by_plain_elimination(plan, [t + step * d for t, d in zip(tables, direction, strict=True)])
        for step in (1e-6, -1e-6)
    )
    slope = sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True))
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-4)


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


@pytest.mark.parametrize("name", STRUCTURES)
def test_structures_match_plain_elimination(name):
    sizes, scopes = STRUCTURES[name]
    plan, tables = build(sizes, scopes + [[v] for v in range(len(sizes))], seed=len(name), impossible=0.1)
    value, gradient = jax.jit(jax.value_and_grad(lambda t: sweeps.log_total(plan, FLOAT, t)))(tables)
    assert_value_and_slope(plan, tables, value, gradient)
    best, states = jax.jit(lambda t: sweeps.mode(plan, FLOAT, t))(tables)
    np.testing.assert_allclose(score(plan, tables, np.array(states)[None])[0], best)


@pytest.mark.parametrize("lengths", [[12, 12, 12], [12, 12, 14, 11]])
def test_transitions_that_vary_in_time_but_not_between_chains(lengths, optimized):
    rng, ends = np.random.default_rng(0), np.cumsum(lengths)
    scopes = np.array([s for end, n in zip(ends, lengths, strict=True) for s in windows(n, [0, 1], end - n)])
    steps_left = np.concatenate([np.arange(n - 1)[::-1] for n in lengths])
    singles = FactorGroup(np.arange(ends[-1])[:, None], np.arange(ends[-1]), (3,), ends[-1])
    groups = [FactorGroup(scopes, steps_left, (3, 3), max(lengths) - 1), singles]
    plan = make_plan(elimination_tree(Variables((Block("z", 3, (ends[-1],)),)), groups))
    assert plan.steps[0].scaled and plan.steps[0].inflows[0].shared.shape == (max(lengths) - 1, 1)
    run = jax.jit(jax.value_and_grad(lambda t: sweeps.log_total(plan, FLOAT, t)))
    for spread in (1, 2000):  # The second underflows, and falls back to log space.
        tables = [spread * rng.normal(size=(*group.shape, group.width)) for group in groups]
        assert_value_and_slope(plan, tables, *run(tables))


def test_steps_grow_with_the_logarithm_of_a_tree():
    count = 50_000
    parents = (np.random.default_rng(0).random(count - 1) * np.arange(1, count)).astype(int)
    edges = FactorGroup(np.column_stack([parents, np.arange(1, count)]), np.zeros(count - 1, int), (4, 4), 1)
    plan = make_plan(elimination_tree(Variables((Block("z", 4, (count,)),)), [edges]))
    assert len(plan.steps) < 2 * np.log2(count)
    assert plan.work < 3 * 16 * count
