"""Nodes that sum a list of terms, against plain elimination of the same tables in full."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sumout._execute.native import library, plan
from sumout._plan import sparsity
from tests.execute.native.graphs import Graph, eliminate, joined, random_tables, score, windows
from tests.execute.native.test_kernels import VALUES, all_queries


def where(possible, classes=0):
    return np.where(possible, classes, -1)


def band(a, b):
    return where((b >= a) & (b < a + 3), 3 * a + b - a)


def stay_or_jump(a, b):
    return 1 * (a == b)


def ordered(a, b):
    return where(a < b + (a == 0))


def addition(a, b, c):
    return where(a + b == c)


def countdown(left, length, after):
    return where(after == np.where(left == 0, length, left - 1))


def chain(states, count, length, classes, columns="own", offsets=(0, 1)):
    grid = np.arange(count * length).reshape(count, length)
    return Graph(
        [states] * grid.size, [(windows(grid, offsets), columns, classes), (windows(grid, [0]), "own")]
    )


def totals(length, count=1, is_markov=False):
    """Partial sums of coins."""
    z = np.arange(count * length).reshape(count, length)
    s = z.size + np.arange(count * (length + 1)).reshape(count, -1)
    sums = np.stack([s[:, :-1], z, s[:, 1:]], -1).reshape(-1, 3)
    factors = [(sums, "shared", addition), (windows(z, [0]), "own"), (s[:, [0, -1]].reshape(-1, 1), "own")]
    return Graph([2] * z.size + [length + 1] * s.size, factors + [(windows(z, [0, 1]), "shared")] * is_markov)


def spells(steps, longest):
    z, length, left = np.arange(3 * steps).reshape(3, steps)
    factors = [
        (np.column_stack([left[:-1], length[1:], left[1:]]), "shared", countdown),
        (np.column_stack([z[:-1], left[:-1], z[1:]]), "shared"),
        (np.column_stack([z, length]), "shared"),
        (z[:, None], "own"),
    ]
    return Graph([3] * steps + [longest] * 2 * steps, factors)


def labelled(graph, size=3):
    label = len(graph.sizes)
    return Graph([*graph.sizes, size], [*graph.factors, ([[label, t] for t in range(label)], "own")])


def scattered(a, b):
    return where((7 * a + 3 * b * b) % 5 == 0, (a * b) % 11)


GRAPHS = {
    "band": chain(21, 1, 12, band),
    "bands_side_by_side": chain(9, 11, 4, band, "shared"),
    "stay_or_jump": chain(19, 1, 70, stay_or_jump),
    "jumps_side_by_side": chain(12, 9, 3, stay_or_jump),
    "jumps_with_a_label": labelled(chain(13, 1, 8, stay_or_jump)),
    "ordered": chain(17, 1, 4, ordered, "shared"),
    "ordered_backwards": chain(17, 1, 4, lambda a, b: ordered(b, a), "shared"),
    "scattered": chain(23, 2, 8, scattered, offsets=(1, 0)),
    "sum_of_two": Graph([11, 14, 24], [([[0, 1, 2]], "own", addition), ([[0]], "own"), ([[1]], "own")]),
    "total": totals(17),
    "totals_side_by_side": totals(17, 10),
    "total_of_a_chain": totals(9, is_markov=True),
    "spells": spells(8, 9),
    "two_patterns": Graph(
        [10] * 5, [(windows(range(5), [0, 1]), "own", band), (windows(range(5), [0, 1]), "own", ordered)]
    ),
}


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(sparsity, "_cost", lambda terms: 0)
    monkeypatch.setattr(sparsity, "_cost_without_terms", lambda inner: 0)


def in_full(tree, tables):
    """The tree and the tables without their patterns."""
    full = [
        np.append(table, np.full((1, group.width), -np.inf), 0)[group.pattern.spread(group.shape)]
        if group.pattern
        else table
        for group, table in zip(tree.groups, tables, strict=True)
    ]
    groups = tuple(dataclasses.replace(group, pattern=None) for group in tree.groups)
    return dataclasses.replace(tree, groups=groups), full


def by_class(group, adjoint):
    if group.pattern is None:
        return adjoint
    logs = np.full((group.pattern.size, group.width), -np.inf)
    np.logaddexp.at(logs, group.pattern.classes, adjoint.reshape(-1, group.width)[group.pattern.entries])
    return logs


def assert_exact(executor, all_tables, monkeypatch, instruction_sets=None):
    runs = []
    for name in instruction_sets or library.instruction_sets():
        monkeypatch.setattr(library, "instruction_sets", lambda name=name: (name,))
        runs.append(jax.jit(functools.partial(all_queries, executor)).lower(all_tables[0]).compile())
    for tables in all_tables:
        tree, full = in_full(executor.tree, tables)
        with np.errstate(over="ignore"):
            want, highest = eliminate(tree, full), eliminate(tree, full, np.maximum).total
        wanted = list(map(by_class, executor.tree.groups, want.adjoints))
        for run in runs:
            total, gradient, adjoints, marginals, (best, mode) = run(tables)
            np.testing.assert_allclose(total, want.total, rtol=1e-12, atol=1e-12)
            for table, marginal, adjoint, logs in zip(tables, gradient, adjoints, wanted, strict=True):
                np.testing.assert_allclose(adjoint, logs, rtol=1e-11, atol=1e-8)
                np.testing.assert_allclose(marginal, np.exp(logs + table), rtol=1e-8, atol=1e-60)
            np.testing.assert_allclose(joined(marginals), want.marginals, rtol=1e-8, atol=1e-60)
            found = score(tree, full, joined(mode)[None])[0]
            np.testing.assert_allclose([best, found], highest, rtol=1e-12, atol=1e-12)


def possible_tables(tree, spread, impossible):
    """Random tables in which the first class of every pattern, and so the state of all zeros, is possible."""
    tables = random_tables(tree, 0, spread, impossible)
    for group, table in zip(tree.groups, tables, strict=True):
        if group.pattern:
            table[group.pattern.classes[0]] = spread / 2
    return tables


@pytest.mark.parametrize("name", GRAPHS)
def test_queries_match_plain_elimination(name, forced, monkeypatch):
    executor = GRAPHS[name].executor()
    assert executor.tree.sparsity.terms
    assert_exact(executor, [possible_tables(executor.tree, *values) for values in VALUES], monkeypatch)


@pytest.mark.parametrize("name", ["stay_or_jump", "spells"])
def test_with_no_room_on_the_tape(name, forced, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_TAPE", 0)
    executor = GRAPHS[name].executor()
    assert_exact(executor, [possible_tables(executor.tree, *values) for values in VALUES[1:3]], monkeypatch)


@st.composite
def patterned_graphs(draw):
    sizes = draw(st.lists(st.integers(1, 9), min_size=3, max_size=5))
    scope = st.lists(st.integers(0, len(sizes) - 1), min_size=1, max_size=3, unique=True)
    rng, factors = np.random.default_rng(draw(st.integers(0, 99))), []
    for own in draw(st.lists(scope, min_size=1, max_size=5)):
        shape = [sizes[v] for v in own]
        classes = rng.choice([-1, 0, 1, 2], shape, p=rng.dirichlet([0.3] * 4))
        classes.flat[0] = 0
        factors.append(([own], "own", *[lambda *_, classes=classes: classes] * draw(st.booleans())))
    return Graph(sizes, factors)


def test_generated_patterns(forced, monkeypatch):
    @settings(max_examples=20)
    @given(patterned_graphs())
    def check(graph):
        executor = graph.executor()
        all_tables = [possible_tables(executor.tree, *values) for values in VALUES[1:3]]
        assert_exact(executor, all_tables, monkeypatch, library.instruction_sets()[-1:])

    check()


@pytest.mark.parametrize("name", ["jumps_with_a_label", "bands_side_by_side", "total", "spells"])
def test_draws_have_the_variables_marginals(name, forced):
    executor, count = GRAPHS[name].executor(), 3000
    tables = possible_tables(executor.tree, 1, 0.1)
    tree, full = in_full(executor.tree, tables)
    draws = joined(executor.sample(tables, jax.random.split(jax.random.key(0), count))[1], 1)
    assert np.isfinite(score(tree, full, draws)).all()
    for group, table, adjoint in zip(tree.groups, full, eliminate(tree, full).adjoints, strict=True):
        if group.width == len(group.scopes):
            seen, mean = np.zeros(table.shape), count * np.exp(table + adjoint)
            np.add.at(seen, (*np.moveaxis(draws[:, group.scopes], -1, 0), group.columns), 1)
            assert min(stats.poisson.sf(seen - 1, mean).min(), stats.poisson.cdf(seen, mean).min()) > 1e-7


@pytest.mark.parametrize("name", ["band", "stay_or_jump", "jumps_side_by_side", "total"])
def test_infinities_and_nan_are_as_in_full_tables(name, forced):
    executor = GRAPHS[name].executor()
    run = jax.jit(lambda t: (*executor.factor_marginals(t), executor.mode(t)[0]))
    for group, place, value in [
        (0, (0, 0), np.nan),
        (1, (-1, 1), np.nan),
        (1, (-1, 1), np.inf),
        (1, (..., 1), -np.inf),
        (0, ..., -np.inf),
    ]:
        tables = random_tables(executor.tree)
        tables[group][place] = value
        want = np.nan if value == np.inf and "jump" not in name else value
        total, gradient, best = run(tables)
        np.testing.assert_array_equal([total, best], want)
        np.testing.assert_array_equal(joined(gradient), 0 if want == -np.inf else np.nan)


def test_copies_in_float32_under_vmap(forced, float32):
    counts, one = np.array([2, 1, 5]), chain(12, 1, 8, stay_or_jump).tree()
    executor = chain(12, 3, 8, stay_or_jump).executor(dtype=np.float32, copies=np.repeat(counts, 8))
    batch = [[x.astype(np.float32) for x in random_tables(executor.tree, seed)] for seed in range(2)]
    totals, gradients = jax.vmap(executor.factor_marginals)(list(map(np.stack, zip(*batch, strict=True))))
    for total, gradient, tables in zip(totals, gradients[1], batch, strict=True):
        parts = zip(*(np.split(table.astype(float), 3, 1) for table in tables), strict=True)
        answers = [eliminate(*in_full(one, own)) for own in parts]
        np.testing.assert_allclose(total, counts @ [x.total for x in answers], rtol=1e-6)
        want = np.concatenate([n * x.marginals for n, x in zip(counts, answers, strict=True)])
        np.testing.assert_allclose(gradient.T.ravel(), want, rtol=1e-6)
