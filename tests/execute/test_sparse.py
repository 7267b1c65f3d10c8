"""The XLA executor for trees with patterns, against plain elimination of the same tables in full."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from scipy import stats

from sumout._execute.expanded import expanding
from sumout._execute.xla import circuit
from sumout._execute.xla.executor import XlaExecutor
from sumout._execute.xla.sparse import SparseExecutor
from tests.execute.native.graphs import eliminate, joined, random_tables, score
from tests.execute.native.test_kernels import VALUES
from tests.execute.native.test_terms import (
    GRAPHS,
    assert_exact,
    chain,
    forced,  # noqa: F401
    in_full,
    patterned_graphs,
    possible_tables,
    stay_or_jump,
)

pytestmark = pytest.mark.usefixtures("forced")


def sparse(tree, dtype=float):
    unused = np.setdiff1d(range(len(tree.groups)), tree.sparsity.source).tolist()
    return expanding(lambda own: SparseExecutor(own, tree.sparsity, dtype), tree, unused)


def assert_exact_on(tree, monkeypatch):
    assert_exact(sparse(tree), [possible_tables(tree, *values) for values in VALUES], monkeypatch, ["any"])


@pytest.mark.parametrize("name", ["jumps_with_a_label", "ordered_backwards", "spells"])
def test_queries_match_plain_elimination(name, monkeypatch):
    assert_exact_on(GRAPHS[name].tree(), monkeypatch)


def test_generated_patterns(monkeypatch):
    @settings(max_examples=3)
    @given(patterned_graphs())
    def check(graph):
        assert_exact_on(graph.tree(), monkeypatch)

    check()


def test_wide_levels_take_several_steps(monkeypatch):
    monkeypatch.setattr(circuit, "_MAX_STEP", 256)
    assert_exact_on(GRAPHS["totals_side_by_side"].tree(), monkeypatch)


def test_draws_have_the_factors_marginals():
    tree, count = GRAPHS["jumps_with_a_label"].tree(), 3000
    tables = possible_tables(tree, 1, 0.1)
    draws = joined(jax.jit(sparse(tree).sample)(tables, jax.random.split(jax.random.key(0), count))[1], 1)
    tree, full = in_full(tree, tables)
    assert np.isfinite(score(tree, full, draws)).all()
    for group, table, adjoint in zip(tree.groups, full, eliminate(tree, full).adjoints, strict=True):
        if group.width == len(group.scopes):
            seen, mean = np.zeros(table.shape), count * np.exp(table + adjoint)
            np.add.at(seen, (*np.moveaxis(draws[:, group.scopes], -1, 0), group.columns), 1)
            assert min(stats.poisson.sf(seen - 1, mean).min(), stats.poisson.cdf(seen, mean).min()) > 1e-7


def test_second_derivatives_match_full_tables():
    tree = GRAPHS["stay_or_jump"].tree()
    tables, direction = possible_tables(tree, 1, 0.2), random_tables(tree, 1)
    dense = expanding(lambda own: XlaExecutor(own, np.dtype(float)), tree, [0])

    def curvature(executor, tables):
        slope = lambda x: sum(map(jnp.vdot, jax.grad(executor.total)(x), direction))
        return jax.grad(slope)(tables)

    got, want = (jax.jit(functools.partial(curvature, x))(tables) for x in (sparse(tree), dense))
    np.testing.assert_allclose(joined(got), joined(want), atol=1e-10)


@pytest.mark.parametrize("name", ["band", "stay_or_jump"])
def test_infinities_and_nan_are_as_in_full_tables(name):
    tree = GRAPHS[name].tree()
    executor = sparse(tree)
    run = jax.jit(lambda t: (*executor.factor_marginals(t), executor.maximum(t)))
    for place, value in [((-1, 1), np.nan), ((-1, 1), np.inf), ((..., 1), -np.inf)]:
        tables = random_tables(tree)
        tables[1][place] = value
        want = np.nan if value == np.inf and name == "band" else value
        total, gradient, best = run(tables)
        np.testing.assert_array_equal([total, best], want)
        np.testing.assert_array_equal(joined(gradient), 0 if want == -np.inf else np.nan)


def test_copies_in_float32_under_vmap(float32):
    counts, one = np.array([2, 1, 5]), chain(12, 1, 8, stay_or_jump).tree()
    tree = chain(12, 3, 8, stay_or_jump).tree(np.repeat(counts, 8))
    batch = [[x.astype(np.float32) for x in random_tables(tree, seed)] for seed in range(2)]
    run = jax.jit(jax.vmap(sparse(tree, np.float32).factor_marginals))
    totals, gradients = run(list(map(np.stack, zip(*batch, strict=True))))
    for total, gradient, tables in zip(totals, gradients[1], batch, strict=True):
        parts = zip(*(np.split(table.astype(float), 3, 1) for table in tables), strict=True)
        answers = [eliminate(*in_full(one, own)) for own in parts]
        np.testing.assert_allclose(total, counts @ [x.total for x in answers], rtol=1e-5)
        want = np.concatenate([n * x.marginals for n, x in zip(counts, answers, strict=True)])
        np.testing.assert_allclose(gradient.T.ravel(), want, rtol=1e-4)
