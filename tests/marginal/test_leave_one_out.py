import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import bernoulli, norm
from scipy.special import logsumexp

from sumout import Discrete
from sumout._marginal.leave_one_out import LeaveOneOutScores
from tests.support.brute import all_states

RNG = np.random.default_rng(0)
Y, MOVE = RNG.normal(size=8), jnp.asarray(RNG.normal(size=(3, 3)))
SITE, SEEN = np.array([0, 0, 0, 0, 1, 2, 2, 3]), np.array([0, 1, 0, 0, 1, 0, 0, 0])


def chain(z, a):
    return MOVE[z[:-1], z[1:]].sum(), norm.logpdf(Y[:6], a * z)


def occupancy(z, a):
    return a * z.sum(), {"y": bernoulli.logpmf(SEEN, z[SITE] * 0.4), "other": norm.logpdf(Y, a)}


def far_outlier(z, a):
    return a * z.sum(), norm.logpdf(np.array([0.3, 1e9, 0.1]), z[0] * np.array([1, 1e9, 1]))


def irregular(z, a):
    first, second = np.array([0, 1, 2, 4, 4, 5, 3, 1]), np.array([3, 0, 4, 1, 5, 2, 3, 2])
    both = jnp.concatenate([z["small"], z["large"]])
    return MOVE[both[:-2], both[2:]].sum(), norm.logpdf(Y, a * both[first] - both[second])


@pytest.mark.parametrize(
    ("logp", "support"),
    [
        (chain, Discrete(3, 6)),
        (occupancy, Discrete(2, 4)),
        (far_outlier, Discrete(2, 2)),
        (irregular, {"small": Discrete(2, 3), "large": Discrete(3, 3)}),
    ],
)
def test_matches_leaving_each_term_out(logp, support):
    rest, pointwise = jax.vmap(logp, (0, None))(all_states(support), 0.7)
    terms = np.concatenate(jax.tree.leaves(pointwise), 1)
    without = [logsumexp(rest + np.delete(terms, i, 1).sum(1)) for i in range(terms.shape[1])]
    found = LeaveOneOutScores(logp, support)(0.7)
    assert jax.tree.structure(found) == jax.tree.structure(pointwise)
    want = logsumexp(rest + terms.sum(1)) - np.array(without)
    np.testing.assert_allclose(np.concatenate(jax.tree.leaves(found)), want, atol=1e-10)


def test_chains_that_share_transitions_varying_in_time():
    y, moves = RNG.normal(size=(2, 4)), jnp.asarray(RNG.normal(size=(3, 2, 2)))

    def logp(z, a):
        return moves[np.arange(3), z[:, :-1], z[:, 1:]].sum(), norm.logpdf(y, a * z).ravel()

    test_matches_leaving_each_term_out(logp, Discrete(2, y.shape))
