"""The XLA executor's adjoints, against brute force and against its marginals."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

from sumout._execute.xla.executor import XlaExecutor
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables
from sumout._plan.tree import elimination_tree
from tests.execute.graphs import STRUCTURES, build, graphs, windows


def by_brute_force(tree, tables):
    states = np.array(list(itertools.product(*map(range, tree.variables.sizes[:-1]))))
    entries = [
        (i, (*states[:, scope].T, np.full(len(states), column)))
        for i, group in enumerate(tree.groups)
        for scope, column in zip(group.scopes, group.columns, strict=True)
    ]
    terms = np.array([tables[i][index] for i, index in entries])
    total, adjoints = logsumexp(terms.sum(0)), [np.full(table.shape, -np.inf) for table in tables]
    for factor, (i, index) in enumerate(entries):
        np.logaddexp.at(adjoints[i], index, np.delete(terms, factor, 0).sum(0) - total)
    return total, adjoints


@settings(max_examples=8)
@given(graphs(), st.sampled_from([1, 2000]), st.integers(1, 2))
def test_random_graphs_match_brute_force(graph, scale, every):
    sizes, scopes, seed = graph
    executor, tables = build(sizes, scopes + scopes[:2] * 3, seed, impossible=0.3)
    tables, wanted = [scale * table for table in tables], range(len(tables))[::-every]
    total, adjoints = jax.jit(lambda t: executor.adjoints(t, wanted))(tables)
    want_total, want = by_brute_force(executor.tree, tables)
    np.testing.assert_allclose(total, want_total, rtol=1e-12)
    for i, got in zip(wanted, adjoints, strict=True):
        np.testing.assert_allclose(got, want[i], atol=1e-10 * scale)


@pytest.mark.parametrize("name", ["strip", "ragged", "shared_label", "tree"])
def test_an_adjoint_times_its_entry_is_the_marginal(name):
    sizes, scopes = STRUCTURES[name]
    executor, tables = build(sizes, scopes + [[v] for v in range(len(sizes))], len(name), impossible=0.1)
    adjoints = jax.jit(lambda t: executor.adjoints(t, range(len(t))))(tables)[1]
    marginals = jax.jit(executor.factor_marginals)(tables)[1]
    for adjoint, table, marginal in zip(adjoints, tables, marginals, strict=True):
        np.testing.assert_allclose(np.exp(adjoint + table), marginal, atol=1e-11)


def chains(states, length, count, columns, copies=None, dtype=float):
    scopes = np.array([s for i in range(count) for s in windows(length, [0, 1], i * length)])
    size, columns = count * length, np.broadcast_to(columns, (count, length - 1)).ravel()
    groups = [
        FactorGroup(scopes, columns, (states, states), columns.max() + 1),
        FactorGroup(scopes, 0 * columns, (states, states), 2),
        FactorGroup(np.arange(size)[:, None], np.arange(size), (states,), size),
    ]
    tree = elimination_tree(Variables((Block("z", states, (size,)),)), groups, copies)
    tables = [np.random.default_rng(0).normal(size=(*g.shape, g.width)).astype(dtype) for g in groups]
    return XlaExecutor(tree, np.dtype(dtype)), tables


@pytest.mark.parametrize("columns", [0, [[0, 1, 2, 1]], [[0], [1]]], ids=["all", "by time", "by chain"])
def test_shared_tables_with_impossible_entries(columns, optimized):
    executor, tables = chains(2, 5, 2, columns)
    tables[0][0, 1, 0] = tables[1][1, 0, 1] = tables[2][1, 3] = -np.inf
    adjoints = jax.jit(lambda t: executor.adjoints(t, [0, 1, 2]))(tables)[1]
    for got, want in zip(adjoints, by_brute_force(executor.tree, tables)[1], strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)


def test_copies_weigh_each_component():
    (plain, tables), (weighted, _) = (
        chains(2, 5, 2, [[0], [1]]),
        chains(2, 5, 2, [[0], [1]], np.repeat([3, 7], 5)),
    )
    want, got = (jax.jit(lambda t, e=e: e.adjoints(t, [0]))(tables)[1][0] for e in (plain, weighted))
    np.testing.assert_allclose(got, want + np.log([3, 7]))


def test_a_long_chain_keeps_its_table_shared_and_its_float32_accuracy(optimized):
    executor, tables = chains(20, 20_000, 1, 0, dtype=np.float32)
    compiled = jax.jit(lambda t: executor.adjoints(t, [0, 2])).lower(tables).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * tables[2].nbytes
    np.testing.assert_allclose(np.exp(compiled(tables)[1][0] + tables[0]).sum(), 19_999, rtol=1e-5)
