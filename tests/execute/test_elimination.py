"""Plans and sweeps on factor graphs, against brute force and a plain forward algorithm."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from scipy.special import logsumexp

from sumout import IntractableError
from sumout._execute.xla import cpu, sweeps
from sumout._execute.xla.executor import XlaExecutor
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables
from sumout._plan.tree import elimination_tree
from tests.execute.graphs import STRUCTURES, build, graphs, windows

FLOAT = np.dtype(float)


def score(executor, tables, states):
    total = jnp.zeros(len(states))
    for group, table in zip(executor.tree.groups, tables, strict=True):
        total += table[(*np.moveaxis(states[:, group.scopes], -1, 0), group.columns)].sum(1)
    return total


@settings(max_examples=12)
@given(graphs())
def test_random_graphs_match_brute_force(graph):
    executor, tables = build(*graph, impossible=0.15)
    states = np.array(list(itertools.product(*map(range, graph[0]))))
    scores = np.asarray(jax.jit(lambda t: score(executor, t, states))(tables))
    slopes = jax.jit(jax.grad(lambda t: jax.nn.logsumexp(score(executor, t, states))))(tables)

    @jax.jit
    def run(tables):
        value = jax.value_and_grad(lambda t: executor.total(t))(tables)
        return value, executor.marginals(tables)[1], executor.mode(tables)[1]

    (value, gradient), marginals, mode = run(tables)
    np.testing.assert_allclose(value, logsumexp(scores), rtol=1e-12)
    for got, want in zip(gradient, slopes, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)
    for column, got in zip(states.T, marginals, strict=True):
        np.testing.assert_allclose(got, np.bincount(column, np.exp(scores - value)), atol=1e-12)
    np.testing.assert_allclose(scores[(states == np.array(mode)).all(1)], scores.max())


def by_plain_elimination(executor, tables):
    """Variable by variable in NumPy, always taking the one with the fewest neighbours."""
    factors = [
        (list(scope), table[..., column])
        for group, table in zip(executor.tree.groups, tables, strict=True)
        for scope, column in zip(group.scopes, group.columns, strict=True)
    ]
    sizes, waiting = executor.tree.variables.sizes, set(range(len(executor.tree.variables)))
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


def assert_value_and_slope(executor, tables, value, gradient):
    np.testing.assert_allclose(value, by_plain_elimination(executor, tables), rtol=1e-11)
    direction = [np.random.default_rng(0).normal(size=table.shape) for table in tables]
    ahead, behind = (
        by_plain_elimination(executor, [t + step * d for t, d in zip(tables, direction, strict=True)])
        for step in (1e-6, -1e-6)
    )
    slope = sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True))
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", STRUCTURES)
def test_structures_match_plain_elimination(name):
    sizes, scopes = STRUCTURES[name]
    executor, tables = build(sizes, scopes + [[v] for v in range(len(sizes))], seed=len(name), impossible=0.1)
    value, gradient = jax.jit(jax.value_and_grad(lambda t: executor.total(t)))(tables)
    assert_value_and_slope(executor, tables, value, gradient)
    best, states = jax.jit(lambda t: executor.mode(t))(tables)
    np.testing.assert_allclose(score(executor, tables, np.array(states)[None])[0], best)


@pytest.mark.parametrize("lengths", [[12, 12, 12], [12, 12, 14, 11]])
def test_transitions_that_vary_in_time_but_not_between_chains(lengths, optimized):
    rng, ends = np.random.default_rng(0), np.cumsum(lengths)
    scopes = np.array([s for end, n in zip(ends, lengths, strict=True) for s in windows(n, [0, 1], end - n)])
    steps_left = np.concatenate([np.arange(n - 1)[::-1] for n in lengths])
    singles = FactorGroup(np.arange(ends[-1])[:, None], np.arange(ends[-1]), (3,), ends[-1])
    groups = [FactorGroup(scopes, steps_left, (3, 3), max(lengths) - 1), singles]
    executor = XlaExecutor(elimination_tree(Variables((Block("z", 3, (ends[-1],)),)), groups), FLOAT)
    first = executor.schedule.batches[0]
    assert first.scaled and first.inflows[0].shared.shape == (max(lengths) - 1, 1)
    run = jax.jit(jax.value_and_grad(lambda t: executor.total(t)))
    for spread in (1, 2000):  # The second underflows, and falls back to log space.
        tables = [spread * rng.normal(size=(*group.shape, group.width)) for group in groups]
        assert_value_and_slope(executor, tables, *run(tables))


def test_steps_grow_with_the_logarithm_of_a_tree():
    count = 50_000
    parents = (np.random.default_rng(0).random(count - 1) * np.arange(1, count)).astype(int)
    edges = FactorGroup(np.column_stack([parents, np.arange(1, count)]), np.zeros(count - 1, int), (4, 4), 1)
    executor = XlaExecutor(elimination_tree(Variables((Block("z", 4, (count,)),)), [edges]), FLOAT)
    assert len(executor.cost().steps) < 2 * np.log2(count)
    assert executor.cost().work < 3 * 16 * count


def test_other_backends_get_the_same_answer_without_the_cpu_workarounds(monkeypatch):
    executor, tables = build(*STRUCTURES["chain"], seed=0)
    program = lambda: str(jax.make_jaxpr(lambda t: jax.grad(executor.total)(t))(tables))
    on_cpu = program()
    for module in (cpu, sweeps):
        monkeypatch.setattr(module, "on_cpu", lambda: False)
    assert program().count("optimization_barrier") < on_cpu.count("optimization_barrier")
    assert_value_and_slope(executor, tables, *jax.jit(jax.value_and_grad(executor.total))(tables))


@pytest.mark.parametrize(
    ("states", "scopes"),
    [
        (30, windows(500, [0, 1])),
        (12, [[i, i + 1] for i in range(1499) if i % 3 < 2]),
        (8, [[(i - 1) // 30, i] for i in range(1, 900)]),
    ],
    ids=["chain", "short chains", "tree"],
)
def test_what_the_budget_admits_is_what_xla_allocates(states, scopes, optimized):
    count, scopes = np.max(scopes) + 1, np.array(scopes)
    groups = [
        FactorGroup(scopes, np.zeros(len(scopes), int), (states, states), 1),
        FactorGroup(np.arange(count)[:, None], np.arange(count), (states,), count),
    ]
    within = lambda budget: XlaExecutor(
        elimination_tree(Variables((Block("z", states, (count,)),), budget), groups), FLOAT
    )
    executor, tables = within(2**32), [np.zeros((*group.shape, group.width)) for group in groups]
    queries = jax.grad(executor.total), lambda t: executor.adjoints(t, [0, 1]), executor.mode
    used = max(jax.jit(f).lower(tables).compile().memory_analysis().temp_size_in_bytes for f in queries)
    within(2 * used)
    with pytest.raises(IntractableError):
        within(int(0.95 * used))
