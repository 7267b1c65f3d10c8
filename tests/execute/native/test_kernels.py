"""Every query on graphs that reach each kernel, in each instruction set, against plain elimination."""

import functools
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

from sumout._execute.native import library, plan, schedule
from sumout.errors import IntractableError
from tests.execute.native.graphs import (
    GRAPHS,
    Graph,
    chains,
    eliminate,
    joined,
    random_tables,
    score,
    trees,
    windows,
)

# Spreads of the log values, and shares of them that are impossible. The larger spreads underflow.
VALUES = [(1, 0), (3, 0.3), (250, 0.1), (3000, 0.5)]


def all_queries(executor, tables):
    return (
        executor.total(tables),
        executor.factor_marginals(tables)[1],
        executor.adjoints(tables, range(len(tables)))[1],
        executor.marginals(tables)[1],
        executor.mode(tables),
    )


def assert_answers(tree, tables, answers, want, highest):
    total, factor_marginals, adjoints, marginals, (best, mode) = answers
    np.testing.assert_allclose(total, want.total, rtol=1e-12)
    for table, marginal, adjoint, wanted in zip(
        tables, factor_marginals, adjoints, want.adjoints, strict=True
    ):
        np.testing.assert_allclose(adjoint, wanted, rtol=1e-11, atol=1e-8)
        np.testing.assert_allclose(marginal, np.exp(wanted + table), rtol=1e-8, atol=1e-60)
    np.testing.assert_allclose(joined(marginals), want.marginals, rtol=1e-8, atol=1e-60)
    np.testing.assert_allclose([best, score(tree, tables, joined(mode)[None])[0]], highest, rtol=1e-12)


def assert_exact(executor, all_tables, monkeypatch):
    tree = executor.tree
    with np.errstate(over="ignore"):
        wanted = [(eliminate(tree, t), eliminate(tree, t, np.maximum).total) for t in all_tables]
    for name in library.instruction_sets():
        monkeypatch.setattr(library, "instruction_sets", lambda name=name: (name,))
        run = jax.jit(functools.partial(all_queries, executor))
        for tables, want in zip(all_tables, wanted, strict=True):
            assert_answers(tree, tables, run(tables), *want)


@pytest.mark.parametrize("name", GRAPHS)
def test_queries_match_plain_elimination(name, monkeypatch):
    executor = GRAPHS[name].executor()
    assert_exact(executor, [random_tables(executor.tree, 0, *values) for values in VALUES], monkeypatch)


@pytest.mark.parametrize("graph", [chains(3, 70, 9), chains(5, 5, 70), trees(4, 66, 7, by_branch=True)])
def test_several_parts_with_a_short_tape(graph, monkeypatch):
    monkeypatch.setattr(schedule, "_PART_WORK", 500)
    monkeypatch.setattr(schedule, "_WORK_OF_FULL_VECTORS", 300)
    monkeypatch.setattr(schedule, "_MATRIX_SET_UP", 0)
    monkeypatch.setattr(plan, "_MAX_TAPE", 900)
    executor = graph.executor()
    assert executor.plan.schedule.part[-1] > 0
    assert_exact(executor, [random_tables(executor.tree, 0, *values) for values in VALUES[1:3]], monkeypatch)


@pytest.mark.parametrize("name", ["varying_chain", "varying_second_order"])
def test_a_chain_of_tables_too_large_for_a_tile(name, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_TILE_ENTRIES", 1)
    executor = GRAPHS[name].executor()
    assert_exact(executor, [random_tables(executor.tree, 0, *values) for values in VALUES[1:3]], monkeypatch)


@pytest.mark.skipif(sys.platform != "linux" or "LD_PRELOAD" in os.environ, reason="reads the resident memory")
def test_a_chain_of_large_tables_stays_within_the_memory_that_it_counts():
    executor = Graph([2] * 28, [(windows(range(28), [0, k]), "own") for k in range(1, 20)]).executor()
    assert executor.plan.schedule.is_chain.any()
    tables = jax.device_put(random_tables(executor.tree))
    run = jax.jit(executor.total).lower(tables).compile()

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("the peak cannot be reset")
    before = peak()
    jax.block_until_ready(run(tables))
    assert peak() - before < 8 * executor.plan.doubles


def test_adjoints_count_their_own_copy_of_the_messages():
    executor = chains(4, 1, 5000).executor()
    tree, tables = executor.tree, random_tables(executor.tree)
    just_enough = replace(tree.variables, budget=tree.variables.bytes_for(executor.cost().stored))
    executor.tree = replace(tree, variables=just_enough)
    with pytest.raises(IntractableError, match="budget"):
        executor.adjoints(tables, [0])


def test_a_matrix_with_a_batch_axis_is_one_product_for_each_branch():
    executor = GRAPHS["sites_with_rates"].executor()
    schedule = executor.plan.schedule
    assert schedule.matrix.max() == 2 and (schedule.rows[schedule.matrix >= 0].sum(1) == 2).all()


@pytest.mark.parametrize(("states", "band"), [(2, 2), (4, 2), (12, 12), (70, 2), (70, 70)])
def test_left_to_right_chains_underflow_gradually(states, band, monkeypatch):
    executor, rng = chains(states, 1, 280).executor(), np.random.default_rng(0)
    steps = np.arange(states) - np.arange(states)[:, None]
    move = np.where((steps >= 0) & (steps < band), -1.0 - steps, -np.inf)
    # The data run through the states and then back, so the posterior lies where the filter underflowed.
    truth = np.minimum(np.arange(280), 2 * (279 - np.arange(280)) // 4) * states // 94
    fit = -9.0 * (np.arange(states)[:, None] != truth) + rng.normal(size=(states, 280))
    assert_exact(executor, [[move[..., None], fit]], monkeypatch)


@pytest.mark.parametrize("name", ["chain_3", "chain_10", "varying_chain", "tree", "irregular"])
def test_a_huge_entry_of_an_impossible_state_costs_no_digits(name, monkeypatch):
    executor = GRAPHS[name].executor()
    tree, tables = executor.tree, random_tables(executor.tree)
    if name == "irregular":
        for table in tables:
            table.reshape(-1, table.shape[-1])[1::3] = np.finfo(float).min / 1000
    else:
        tables[0][-1, -1], tables[1][-1] = 1e18, -np.inf
    total, marginals = executor.marginals(tables)
    want = eliminate(tree, tables)
    np.testing.assert_allclose(total, want.total, rtol=1e-12)
    np.testing.assert_allclose(joined(marginals), want.marginals, atol=1e-10)


@pytest.mark.parametrize("name", ["mixture", "chain_3", "chain_10", "varying_chain", "tree", "second_order"])
def test_infinities_and_nan(name):
    executor = GRAPHS[name].executor()
    run = jax.jit(lambda t: (*executor.factor_marginals(t), executor.mode(t)[0], executor.marginals(t)[1]))
    last = (-1,) * len(executor.tree.groups[0].shape)
    for changes, want in [
        ([(0, (*last, 0), np.nan)], np.nan),
        ([(1, (-1, -1), np.nan)], np.nan),
        ([(0, (*last, 0), np.inf)], np.inf),
        ([(1, (-1, -1), np.inf), (0, (*last, ...), -5000)], np.inf),
        ([(0, (*last, 0), np.inf), (1, -1, -np.inf)], np.nan),
        ([(1, (..., -1), -np.inf)], -np.inf),
        ([(0, ..., -np.inf)], -np.inf),
        ([(0, ..., -np.inf), (1, (0, 0), np.nan)], np.nan),
    ]:
        tables = random_tables(executor.tree)
        for group, where, value in changes:
            tables[group][where] = value
        total, gradient, best, marginals = run(tables)
        np.testing.assert_array_equal([total, best], want)
        np.testing.assert_array_equal(joined(gradient), 0 if want == -np.inf else np.nan)
        assert np.isnan(joined(marginals)).all()


@pytest.mark.parametrize(
    "name", ["ratings", "chain_3", "chain_10", "second_order", "tree", "irregular", "ring"]
)
def test_draws_have_the_factors_marginals(name):
    executor, count = GRAPHS[name].executor(), 3000
    tree, tables = executor.tree, random_tables(executor.tree, 0, 1, 0.1)
    draws = joined(executor.sample(tables, jax.random.split(jax.random.key(0), count))[1], 1)
    assert np.isfinite(score(tree, tables, draws)).all()
    for group, table, adjoint in zip(tree.groups, tables, eliminate(tree, tables).adjoints, strict=True):
        seen, expected = np.zeros(table.shape), count * np.exp(table + adjoint)
        np.add.at(seen, (*np.moveaxis(draws[:, group.scopes], -1, 0), group.columns), 1)
        # Factors that share a column are correlated, but their mean varies no more than one of them does.
        sharers = np.bincount(group.columns, minlength=group.width).clip(1)
        scaled, mean = seen / sharers, expected / sharers
        assert (
            stats.poisson.sf(scaled - 1, mean).min() > 1e-7
            and stats.poisson.cdf(scaled + 1, mean).min() > 1e-7
        )
