"""Work that many variables share is done once. The references add up every joint state."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import log_softmax, logsumexp, sigmoid
from jax.scipy import stats

import sumout
from sumout._discover.discover import Discovered
from sumout._execute.choose import choose_executor
from sumout._graph.builder import LogValues
from sumout._graph.factors import FactorGroup, Pattern
from sumout._graph.variables import Block, Variables
from sumout._ir.program import trace
from sumout._marginal.summations import Summations
from sumout._optimize.sums import counted_sum

ROWS = 200
RNG = np.random.default_rng(0)
SEEN, X = RNG.integers(2, size=(ROWS, 12)), RNG.normal(size=ROWS)
THETA = RNG.uniform(0.1, 0.9, 12)
WHATEVER_IT_COSTS = {
    "_optimize.columns._MIN_SEARCHED": 0,
    "_optimize.counting._COUNTS_PER_GATHER": 1e9,
    "_optimize.counting._PRODUCTS_PER_GATHER": 1e9,
    "_plan.same_scope._GATHER_COST": 0,
    "_plan.same_scope.MIN_SAVING": 0,
    "_plan.shared_work.MIN_SAVING": 0,
    "_plan.shared_work._MIN_PATTERNED": 8,
    "_plan.shared_work._MIN_SHARE": 0,
    "_plan.shared_work._TERM_COST": 0,
    "_plan.shared_work._VARIABLE_COST": 100,
}
NEVER = {
    "_optimize.columns._MIN_SEARCHED": np.inf,
    "_plan.same_scope.MIN_SAVING": np.inf,
    "_plan.shared_work.MIN_SAVING": np.inf,
}


def force(monkeypatch, thresholds):
    for name, value in thresholds.items():
        monkeypatch.setattr(f"sumout.{name}", value)


def random_graph(seed):
    """Three rows of five variables with factors alike, some of them patterned, repeated or not shared."""
    rng = np.random.default_rng(seed)
    sizes, groups = rng.integers(2, 4, 5), []
    for _ in range(rng.integers(4, 7)):
        scope = rng.permutation(5)[: rng.integers(1, 4)]
        shape, repeats, pattern = tuple(sizes[scope].tolist()), rng.integers(1, 3), None
        if rng.random() < 0.4:
            entries = np.union1d(0, np.flatnonzero(rng.random(np.prod(shape)) < 0.5))
            distinct, classes = np.unique(rng.integers(3, size=len(entries)), return_inverse=True)
            pattern = Pattern(entries, classes, len(distinct))
        scopes = np.tile(3 * scope + np.arange(3)[:, None], (repeats, 1))
        distinct, columns = np.unique(
            rng.integers(rng.choice([1, 1, 2]), size=len(scopes)), return_inverse=True
        )
        groups.append(FactorGroup(scopes, columns, shape, len(distinct), (), pattern))
    tables = [rng.normal(size=(*group.stored_shape, group.width)) for group in groups]
    for table in tables:
        others = table.reshape(-1, table.shape[-1])[1:]
        others[rng.random(others.shape) < 0.15] = -np.inf
    return Variables(tuple(Block(f"v{i}", int(n), (3,)) for i, n in enumerate(sizes))), groups, tables


def brute_force(variables, groups, tables):
    states = np.array(list(itertools.product(*(range(block.size) for block in variables.blocks))))
    scores, marginals, read = np.zeros((3, len(states))), [np.zeros_like(x) for x in tables], []
    for i, (group, table) in enumerate(zip(groups, tables, strict=True)):
        padded = np.pad(table.reshape(-1, group.width), ((0, 1), (0, 0)), constant_values=-np.inf)
        for scope, column in zip(group.scopes, group.columns, strict=True):
            entries = np.ravel_multi_index(states[:, scope // 3].T, group.shape)
            entries = group.pattern.spread(group.shape).ravel()[entries] if group.pattern else entries
            scores[scope[0] % 3] += padded[entries, column]
            read.append((i, scope[0] % 3, entries, column))
    totals = np.logaddexp.reduce(scores, 1)
    for i, row, entries, column in read if np.isfinite(totals).all() else ():
        flat = marginals[i].reshape(-1, groups[i].width)
        flat[:, column] += np.bincount(entries, np.exp(scores[row] - totals[row]), len(flat) + 1)[:-1]
    return totals.sum(), marginals


def summations(variables, groups, tables, executor=None):
    leaves, structure = jax.tree.flatten((LogValues(0.0, None, tables, [None] * len(tables)), []))
    program = trace(lambda *given: [np.zeros(()), *given], leaves[1:])
    found = Discovered(variables, groups, [], [], program, structure)
    return Summations(found, lambda tree: choose_executor(tree, np.dtype(float), None, executor))


@pytest.mark.parametrize("seed", range(24))
def test_generated_graphs(seed, monkeypatch):
    force(monkeypatch, WHATEVER_IT_COSTS if seed % 8 else NEVER)
    variables, groups, tables = random_graph(seed)
    program, executor = summations(variables, groups, tables, "xla" if seed % 12 == 1 else None).total
    total, marginals = jax.jit(jax.value_and_grad(lambda x: executor.total(program.evaluate(x)[0].tables)))(
        tables
    )
    want, wanted = brute_force(variables, groups, tables)
    np.testing.assert_allclose(total, want, rtol=1e-12)
    for got, other in zip(marginals, wanted, strict=True) if np.isfinite(want) else ():
        np.testing.assert_allclose(got, other, atol=1e-12)


def test_the_generated_graphs_reach_every_reduction(monkeypatch):
    force(monkeypatch, WHATEVER_IT_COSTS)
    reduced = [summations(*random_graph(seed)).reduced for seed in range(24)]
    notes = [note for graph in reduced for note in graph.notes]
    assert all(sum(note.startswith(start) for note in notes) >= 10 for start in ("sum out", "add up"))


def series(z, t):
    """The middle variable's factors are shared. A parameter of 0 makes entries and whole sums zero."""
    first, second = jnp.log(t[:4].reshape(2, 2)), jnp.log(t[4:8].reshape(2, 2))
    return first[z[:, 0], z[:, 1]] + second[z[:, 1], z[:, 2]] - (X - t[8] * z[:, 0] - z[:, 2]) ** 2


def guarded_series(z, t):
    """`log(t[9] - 0.5)` may be NaN, which counts only in a state that the guard leaves possible."""
    risky = jnp.where(z[:, 0] == 0, jnp.log(t[9] - 0.5), 0) + t[10] * z[:, 0] * z[:, 1]
    return jnp.where((z[:, 0] + z[:, 1] < 2) & (z[:, 0] + t[11] > 0), series(z, t) + risky, -jnp.inf)


def items(z, t):
    """A sum over a data axis."""
    chance = t * (1 + z[:, :1] + z[:, 1:2] * z[:, 2:]) / 3
    return stats.bernoulli.logpmf(SEEN * (np.arange(12) > 0), chance).sum(1) + X * z[:, 0]


def rows_of(logp):
    return sumout.marginalize(lambda z, t: logp(z, t).sum(), sumout.Discrete(2, (ROWS, 3)))


def scores_of(logp, t):
    states = np.array(list(itertools.product(range(2), repeat=3)))
    return jax.vmap(lambda z: logp(jnp.broadcast_to(z, (ROWS, 3)), t))(states), states


def with_values(**values):
    return np.array([values.get(f"t{i}", x) for i, x in enumerate(THETA)])


@pytest.mark.parametrize("thresholds", [WHATEVER_IT_COSTS, NEVER], ids=["shared", "apart"])
@pytest.mark.parametrize("logp", [series, items])
def test_gradients_have_their_limits_at_zeros(logp, thresholds, monkeypatch):
    force(monkeypatch, thresholds)
    marginal, total = rows_of(logp), jax.jit(lambda t: logsumexp(scores_of(logp, t)[0], 0).sum())
    if logp is series:
        assert ("first, into 1 table" in marginal.explain(THETA).text) == (thresholds is not NEVER)
    points = np.stack([THETA, with_values(t0=0), with_values(t0=0, t1=0), with_values(t0=0, t6=0)])
    points = points if logp is series else points[:2]
    for t, value, gradient in zip(
        points, *jax.jit(jax.vmap(jax.value_and_grad(marginal)))(points), strict=True
    ):
        np.testing.assert_allclose(value, total(t), rtol=1e-12)
        slopes = [(4 * total(t + h) - total(t + 2 * h) - 3 * total(t)) / 2e-6 for h in 1e-6 * np.eye(12)]
        np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("logp", [series, items])
def test_second_derivatives_and_marginals(logp, monkeypatch):
    force(monkeypatch, WHATEVER_IT_COSTS)
    marginal, (scores, states) = rows_of(logp), jax.jit(scores_of, static_argnums=0)(logp, THETA)
    got, want = (
        jax.jit(lambda t, f=f: jax.jvp(jax.grad(f), (t,), (np.cos(THETA),))[1])(THETA)
        for f in (marginal, lambda t: logsumexp(scores_of(logp, t)[0], 0).sum())
    )
    np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(marginal.marginals(THETA)[..., 1], np.exp(log_softmax(scores, 0)).T @ states)


def test_a_guarded_nan_counts_only_where_a_state_is_possible(monkeypatch):
    force(monkeypatch, WHATEVER_IT_COSTS)
    marginal = rows_of(guarded_series)
    assert "first, into 1 table" in marginal.explain(THETA).text
    assert np.isnan(marginal(with_values(t9=0.1)))
    point = with_values(t9=0.1, t11=0)
    np.testing.assert_allclose(marginal(point), logsumexp(scores_of(guarded_series, point)[0], 0).sum())


def test_observations_in_long_format_are_added_up_by_a_product():
    row, item, y = (
        np.repeat(np.arange(ROWS), 30),
        RNG.integers(4, size=30 * ROWS),
        RNG.integers(2, size=30 * ROWS),
    )
    grid = np.linspace(-2, 2, 60)

    def fit(ability, t):
        return stats.bernoulli.logpmf(y, sigmoid(t[0] * ability - t[1:][item]))

    marginal = sumout.marginalize(
        lambda z, t: fit(jnp.asarray(grid)[z][row], t).sum(), sumout.Discrete(60, ROWS)
    )
    assert "add up 6,000 factors" in marginal.explain(THETA).text
    want = jax.jit(lambda t: logsumexp(fit(grid[:, None], t).reshape(60, ROWS, 30).sum(2), 0).sum())(THETA)
    np.testing.assert_allclose(marginal(THETA), want)


def test_a_count_of_zero_drops_infinities_and_nan():
    values = np.array([[1, -np.inf, np.inf, np.nan], [1, 2, 3, 4]])
    counts = np.array([[2, 1, 0, 0, 1], [0, 3, 0, 1, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 1]])
    want = [[2, -np.inf, np.inf, np.nan, np.nan], [2, 7, 3, 5, 5]]
    np.testing.assert_equal(np.asarray(jax.jit(lambda x: counted_sum(x, counts))(values)), want)


@pytest.mark.parametrize("is_data", [True, False])
def test_the_columns_of_an_irregular_tree_are_stored_in_their_order_of_use(is_data, monkeypatch):
    monkeypatch.setattr("sumout._marginal.reductions._MIN_SCATTERED", 0)
    parent = (np.random.default_rng(0).random(ROWS - 1) * np.arange(1, ROWS)).astype(int)

    def logp(z, t):
        fit = stats.norm.logpdf(X if is_data else X + t[-1] * jnp.cumsum(t[0] * X), t[9 + z])
        return jnp.log(t[:9].reshape(3, 3))[z[parent], z[1:]].sum() + fit.sum()

    native, xla = (sumout.marginalize(logp, sumout.Discrete(3, ROWS), executor=x) for x in ("native", "xla"))
    summations = native._density.analysis([THETA], {}).summations
    assert (summations.total is not summations.whole) == is_data
    got, want = (jax.jit(jax.value_and_grad(x))(THETA) for x in (native, xla))
    np.testing.assert_allclose(np.append(*got), np.append(*want), rtol=1e-10)
