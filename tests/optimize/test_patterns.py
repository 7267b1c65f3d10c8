"""Tables whose entries are mostly impossible or equal, against brute force."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

import sumout
from sumout._marginal.leave_one_out import LeaveOneOutScores
from tests.optimize import transitions
from tests.support.brute import all_states, assert_exact

SUPPORT = sumout.Discrete(transitions.STATES, transitions.STEPS + 1)
NEXT = np.roll(np.eye(4), 1, 1)


@contextlib.contextmanager
def patterns(always=True, executor="native"):
    """Use patterns wherever there are any, or never, whatever they cost."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUMOUT_EXECUTOR", executor)
        for name in ("_MIN_ENTRIES", "_MIN_WORK", "_MIN_SAVING"):
            patch.setattr(f"sumout._optimize.patterns.find.{name}", 0 if always else np.inf)
        patch.setattr("sumout._plan.sparsity._cost", lambda terms: 0)
        patch.setattr("sumout._graph.builder._FEW_FACTORS", 0)
        patch.setattr("sumout._execute.choose._TERM_COST", 0)
        yield


def brute(logp):
    return lambda theta: jax.nn.logsumexp(jax.vmap(logp, (0, None))(all_states(SUPPORT), theta))


def assert_chain_is_exact(seed, always, executor):
    theta = np.random.default_rng(seed).normal(size=transitions.PARAMETERS)
    with patterns(always, executor):
        assert_exact(transitions.chain(seed), SUPPORT, theta, posterior=True)


@settings(max_examples=5)
@given(st.integers(0, 10**6), st.sampled_from([(True, "native"), (True, "xla"), (False, "native")]))
def test_generated_chains(seed, options):
    assert_chain_is_exact(seed, *options)


def _stay(theta):
    return jax.nn.sigmoid(theta)[..., None]


def _written(theta, i, j):
    d = np.arange(len(i))
    stay = jax.nn.sigmoid(theta)
    return (
        jnp.zeros((*theta.shape, len(d))).at[:, d, d].set(stay).at[:, d[1:] - 1, d[1:]].add(1 - stay[:, 1:])
    )


def _normalised(theta, i, j):
    weights = jnp.exp(theta)[:, None] * (abs(i - j) < 2)
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("matrices", "found"),
    [
        (lambda theta, i, j: _stay(theta) * (i == j) + (1 - _stay(theta)) * (j == i + 1), "399 of 40,000"),
        (lambda theta, i, j: jax.nn.softmax(jnp.where(abs(i - j) < 2, theta[:, None], -jnp.inf)), "598 of"),
        (lambda theta, i, j: _stay(theta[:, :1]) * (i == j) + 0.001, "with 2 distinct values"),
        (_written, "399 of 40,000"),
        (_normalised, "598 of 40,000"),
    ],
)
def test_tables_that_would_not_fit_are_never_made(matrices, found):
    def logp(z, theta):
        return jnp.log(matrices(theta, *np.indices((200, 200)))[np.arange(999), z[:-1], z[1:]]).sum()

    marginal = sumout.marginalize(logp, sumout.Discrete(200, 1000), memory_budget=2**27)
    assert found in str(marginal.explain(np.zeros((999, 200))))


def test_a_table_without_a_pattern_is_still_refused():
    def logp(z, theta):
        return jnp.sin(theta * z[:-1] + z[1:] ** 1.5).sum()

    with pytest.raises(sumout.IntractableError, match="200 x 200"):
        sumout.marginalize(logp, sumout.Discrete(200, 1000), memory_budget=2**27)(np.zeros(999))


def test_a_partly_known_condition_rules_entries_out_of_another_factor():
    def logp(z, labels, theta):
        step = jnp.diff(z)
        legal = (step == 0) | (step == 1) | (step == 2) & (labels[z[1:]] != labels[z[:-1]])
        return jnp.where(legal.all(), theta[z[:-1], z[1:]].sum(), -jnp.inf)

    def explain(labels):
        text = str(sumout.marginalize(logp, sumout.Discrete(40, 50)).explain(labels, np.zeros((40, 40))))
        assert text.count("117 of 1,600 entries are possible") == text.count("shape 40 x 40") == 1

    jax.eval_shape(explain, np.arange(40))


def _spells(z, theta):
    """The second rule reads one more variable than the first, and rules out all that the first does."""
    counts_down = jnp.where((z[:-2] == 0) | (z[1:-1] == z[:-2] - 1), theta[z[:-2]], -jnp.inf)
    differs = jnp.where(z[2:] != z[:-2], jnp.sin(z[2:] * z[1:-1] + z[:-2] * theta[0]), -jnp.inf)
    return counts_down.sum() + differs.sum()


@pytest.mark.parametrize("executor", ["native", "xla"])
def test_a_pattern_joins_one_on_more_variables(executor):
    support, theta = sumout.Discrete(4, 5), np.array([0.3, -1.0, 0.5, 2.0])
    with patterns(executor=executor):
        assert_exact(_spells, support, theta, posterior=True)
        marginal = sumout.marginalize(_spells, support)
        assert str(marginal.explain(theta)).count("entries are possible") == 1
        for bad in (np.nan, np.inf):
            assert np.isnan(marginal(np.append(theta[:3], bad)))


def test_the_gradient_has_its_limit_where_a_possible_entry_is_zero():
    def probability(z, theta):
        return ((theta * np.eye(4) + (1 - theta) * NEXT)[z[:-1], z[1:]] * (1.0 + z[1:])).prod()

    def logp(z, theta):
        return jnp.log((theta * np.eye(4) + (1 - theta) * NEXT)[z[:-1], z[1:]] * (1.0 + z[1:])).sum()

    want = jax.grad(lambda x: jnp.log(jax.vmap(probability, (0, None))(all_states(SUPPORT), x).sum()))
    with patterns():
        np.testing.assert_allclose(
            jax.jit(jax.grad(sumout.marginalize(logp, SUPPORT)))(0.0), jax.jit(want)(0.0)
        )


@pytest.mark.parametrize(
    "logp",
    [
        lambda z, theta: jnp.log(np.eye(4) + jnp.where(NEXT, theta, 1) * np.zeros((4, 4)))[
            z[:-1], z[1:]
        ].sum(),
        lambda z, theta: jnp.where(z[1:] == z[:-1], 0, -jnp.inf).sum() + (theta * (z[1:] > z[:-1])).sum(),
        lambda z, theta: jnp.where(
            (z < 3).all(),
            jnp.log(np.eye(4) * jnp.ones((4, 4)).at[3, 0].set(theta))[z[:-1], z[1:]].sum(),
            -jnp.inf,
        ),
    ],
    ids=["in_a_dropped_entry", "where_another_factor_forbids", "behind_a_guard"],
)
def test_a_nan_counts_as_in_the_full_table(logp):
    with patterns():
        marginal = sumout.marginalize(logp, SUPPORT)
        assert "entries are possible" in str(marginal.explain(1.0))
        for theta in (2.0, np.inf):
            np.testing.assert_allclose(marginal(theta), jax.jit(brute(logp))(theta))


def test_a_custom_rule_survives_in_second_derivatives():
    @jax.custom_jvp
    def doubled_slope(x):
        return jnp.exp(x)

    doubled_slope.defjvps(lambda change, result, x: 2 * result * change)

    def logp(z, theta):
        moves = jnp.where(np.eye(4) + NEXT, doubled_slope(theta * np.arange(16.0).reshape(4, 4) / 9), 1)
        return moves[z[:-1], z[1:]].sum()

    with patterns():
        got = jax.jit(jax.jacfwd(jax.grad(sumout.marginalize(logp, SUPPORT))))(0.3)
    np.testing.assert_allclose(got, jax.jit(jax.jacfwd(jax.grad(brute(logp))))(0.3))


def test_leave_one_out():
    def logp(z, theta):
        moves = jnp.log(_stay(theta) * np.eye(4) + (1 - _stay(theta)) * NEXT)[z[:-1], z[1:]]
        return moves.sum(), jnp.where(z[1:] == z[:-1], -jnp.inf, -(theta[z[1:]] ** 2))

    theta = np.array([0.3, -1.0, 0.5, 2.0])
    rest, pointwise = map(np.asarray, jax.jit(jax.vmap(logp, (0, None)))(all_states(SUPPORT), theta))
    without = [logsumexp(rest + np.delete(pointwise, i, 1).sum(1)) for i in range(3)]
    with patterns():
        got = LeaveOneOutScores(logp, SUPPORT)(theta)
    np.testing.assert_allclose(got, logsumexp(rest + pointwise.sum(1)) - np.array(without))
