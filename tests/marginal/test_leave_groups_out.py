"""Each group's density given the others, against brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import sumout
from sumout._marginal.leave_groups_out import LeaveGroupsOut

SITES, YEARS = 2, 5
RNG = np.random.default_rng(0)
Y, MOVE = RNG.normal(size=(SITES, YEARS)), np.log([[[0.9, 0.1], [0.4, 0.6]], [[0.5, 0.5], [0.2, 0.8]]])
SITE, YEAR = np.indices(Y.shape)
LABELS = {
    "site": SITE,
    "year": YEAR,
    "each": SITE * YEARS + YEAR,
    "folds": RNG.integers(3, size=Y.shape),
    "scattered": RNG.integers(7, size=Y.shape),
}


def panel(is_shared):
    """A chain for each site. Of two observed arrays, one rules states out and the other reads none."""

    def logp(z, scale):
        move = jnp.asarray(MOVE)[z["kind"] * is_shared, z["state"][:, :-1], z["state"][:, 1:]]
        seen = jnp.where((Y > 0.5) & (z["state"] == 0), -jnp.inf, -scale * (Y - z["state"]) ** 2)
        return move.sum(), {"alone": scale * Y[:, 0], "seen": seen}

    return logp, {"kind": sumout.Discrete(2), "state": sumout.Discrete(2, Y.shape)}


def brute_force(logp, labels, count, scale):
    states = np.array(list(itertools.product(range(2), repeat=1 + Y.size)))
    z = {"kind": states[:, 0], "state": states[:, 1:].reshape(-1, *Y.shape)}
    rest, terms = jax.vmap(logp, (0, None))(z, scale)

    def without(group):
        return logsumexp(rest + sum(np.asarray(terms[x])[:, labels[x] != group].sum(1) for x in terms))

    return without(-1) - np.array([without(group) for group in range(count)])


@pytest.mark.parametrize(
    ("by", "is_shared", "executor"),
    [*((by, True, None) for by in LABELS), ("year", False, None), ("folds", False, "xla")],
)
def test_against_brute_force(by, is_shared, executor):
    (logp, support), labels = panel(is_shared), {"alone": LABELS[by][:, 0], "seen": LABELS[by]}
    count = LABELS[by].max() + 2  # The last group is empty.
    scores = LeaveGroupsOut(logp, support, labels, count, executor=executor)
    for scale in (0.7, 900.0):  # At the second, a group's probability underflows.
        np.testing.assert_allclose(scores(scale), brute_force(logp, labels, count, scale), 1e-11, 1e-11)


@pytest.mark.parametrize("layout", ["sites that share a variable", "stretches of a chain"])
def test_work_is_linear_in_the_data(layout):
    def work(count):
        def logp(z, y):
            state = z["state"].ravel() if layout == "stretches of a chain" else z["state"].T
            moves = jnp.asarray(MOVE)[z["kind"], state[:-1], state[1:]]
            return moves.sum(), -((y - z["state"]) ** 2)

        support = {"kind": sumout.Discrete(2), "state": sumout.Discrete(2, (count, 6))}
        scores = LeaveGroupsOut(logp, support, np.indices((count, 6))[0], count)
        assert scores._plan(scores._apart.analysis([np.ones((count, 6))], {})).turn.max() == 0
        return scores.explain(np.ones((count, 6))).work

    assert work(400) < 11 * work(40)


@pytest.mark.parametrize("years", [12, 60])
def test_an_observation_may_be_a_total_over_a_whole_chain(years):
    y = RNG.normal(size=(3, years))

    def logp(z, scale, axis):
        terms = jnp.where((y > 1) & (z["state"] == 0), -jnp.inf, -scale * (y - z["state"]) ** 2)
        return jnp.asarray(MOVE)[z["kind"], z["state"][:, :-1], z["state"][:, 1:]].sum(), terms.sum(axis)

    support = {"kind": sumout.Discrete(2), "state": sumout.Discrete(2, y.shape)}
    whole = LeaveGroupsOut(logp, support, np.arange(3), 3)
    apart = LeaveGroupsOut(logp, support, np.indices(y.shape)[0], 3)
    np.testing.assert_allclose(whole(0.7, 1), apart(0.7, ()))
    assert whole.explain(0.7, 1).largest_table <= 16
