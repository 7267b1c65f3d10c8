"""Several change points, summed over by their segments: against brute force, and full-size recursions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import gammaln
from scipy.special import logsumexp, softmax

from sumout import Discrete, IntractableError, marginalize
from sumout._discover.cuts import discover, thresholds
from sumout._marginal import cheapest
from sumout._marginal.leave_one_out import LeaveOneOutScores
from tests.support.brute import all_states, assert_exact, assert_posterior

N = 9
T, Y = np.arange(N), np.random.default_rng(0).normal(size=N)
MEANS = np.array([0.3, -1.0, 1.2, 0.4])


def guard(condition, value=0.0):
    return jnp.where(condition, value, -jnp.inf)


def by_masks(tau, means):
    edges = jnp.concatenate([jnp.array([0]), tau, jnp.array([N])])
    return sum(jnp.where((edges[k] <= T) & (edges[k + 1] > T), means[k], 0) for k in range(4))


# Each row's mean, from three change points.
MEAN = {
    "counted": lambda tau, means: means[(T[:, None] >= tau).sum(1)],
    "masks": by_masks,
    "nested": lambda tau, means: jnp.select([tau[0] > T, tau[1] > T, tau[2] > T], list(means[:3]), means[3]),
    "searched": lambda tau, means: means[jnp.searchsorted(tau, T)],
    "digitized": lambda tau, means: means[jnp.digitize(T[::-1] * 0.7, tau)],
    "subtracted": lambda tau, means: means[(T[:, None] - tau > 0).sum(1)],
    "stepped": lambda tau, means: means[0] + (T[:, None] > tau - 0.5) @ jnp.diff(means),
    "scattered": lambda tau, means: means[0] + jnp.zeros(N).at[tau].add(means[1:]).cumsum(),
    "scanned": lambda tau, means: lax.map(lambda t: means[(t >= tau).sum()], T),
}
# The change points, and their log prior.
PRIOR = {
    "strict": lambda z, a: (z, guard(jnp.all(z[1:] > z[:-1]))),
    "weak": lambda z, a: (z, guard(jnp.diff(z) >= 0).sum() + jnp.sin(a * z).sum()),
    "falling": lambda z, a: (z[::-1], jnp.log(z[1:] < z[:-1]).sum()),
    "all pairs": lambda z, a: (z, guard(((z[:, None] < z) | np.tri(3, dtype=bool)).all())),
    "least gap": lambda z, a: (z, guard(jnp.diff(z).min() >= 3) + jnp.sin(a * z).sum()),
    "bounded gap": lambda z, a: (z, guard(jnp.all(jnp.diff(z) > 1) & (-(-jnp.diff(z)).min() < 4))),
    "uniform in turn": lambda z, a: (z, guard(z[1:] > z[:-1], -jnp.log(N + a * a - z[:-1])).sum()),
    "prior on gaps": lambda z, a: (z, guard(jnp.diff(z) >= 0, jnp.sin(a * jnp.diff(z))).sum()),
    "lengths": lambda z, a: (jnp.cumsum(z), -gammaln(z + a * a).sum()),
    "long lengths": lambda z, a: (jnp.cumsum(z), guard(z >= 2, jnp.sin(a * z)).sum()),
    "total": lambda z, a: (jnp.cumsum(z), guard(z.sum() == 8, -gammaln(z + a * a).sum())),
}


def generated(count):
    """Every prior and every way to find a segment, in random pairs, by each rewrite and executor."""
    rng = np.random.default_rng(0)
    priors, means = (np.resize(rng.permutation(list(own)), count).tolist() for own in (PRIOR, MEAN))
    return [
        (prior, mean, ("chain", "segments")[i % 2], "xla" if i % 5 == 0 else "native")
        for i, (prior, mean) in enumerate(zip(priors, means, strict=True))
    ]


def terms_of(prior, mean):
    def terms(z, means):
        tau, rest = PRIOR[prior](z, means[0])
        return rest, -((Y - MEAN[mean](tau, means)) ** 2)

    return terms


def summed(terms):
    return lambda *args: sum(x.sum() for x in terms(*args))


@pytest.fixture
def rewrite(monkeypatch):
    """Use cuts at any size; and, once called, the rewrite of that name."""
    monkeypatch.setattr(thresholds, "MIN_THRESHOLDS", 2)
    monkeypatch.setattr(discover, "MIN_ENTRIES", 0)
    monkeypatch.setattr(cheapest, "MIN_COST_FOR_CUTS", 0)
    monkeypatch.setattr(cheapest, "MIN_GAIN", 0)

    def choose(name):
        kind = {"chain": "CutChain", "segments": "Segments"}[name]

        class Free(getattr(discover, kind)):
            work = property(lambda _: 0, lambda *_: None)

        monkeypatch.setattr(discover, kind, Free)

    return choose


def uses_cuts(marginal, *args):
    return "segment among" in str(marginal.explain(*args))


@pytest.mark.parametrize(("prior", "mean", "way", "executor"), generated(22))
def test_generated(prior, mean, way, executor, rewrite):
    rewrite(way)
    logp, support = summed(terms_of(prior, mean)), Discrete(8, 3, low=len(mean) % 2)
    marginal, states = marginalize(logp, support, executor=executor), all_states(support)
    scores = np.asarray(jax.jit(jax.vmap(logp, (0, None)))(states, MEANS))
    assert uses_cuts(marginal, MEANS)
    value, marginals, mode = jax.jit(lambda x: (marginal(x), marginal.marginals(x), marginal.mode(x)))(MEANS)
    np.testing.assert_allclose(value, logsumexp(scores))
    assert_posterior(marginals, mode, support, states, scores)


@pytest.mark.parametrize(("prior", "way"), [("least gap", "chain"), ("lengths", "segments")])
def test_gradient_draws_and_likeliest_states(prior, way, rewrite):
    rewrite(way)
    logp, support = summed(terms_of(prior, "counted")), Discrete(8, 3, low=1)
    marginal, score = assert_exact(logp, support, MEANS), jax.jit(jax.vmap(logp, (0, None)))
    scores, states = score(all_states(support), MEANS), all_states(support)
    draws = marginal.sample(jax.random.key(0), MEANS, sample_shape=4000)
    assert np.isfinite(score(draws, MEANS)).all()
    np.testing.assert_allclose(draws.mean(0), softmax(scores) @ states, atol=0.1)
    np.testing.assert_allclose(score(marginal.top_k(3, MEANS)[0], MEANS), np.sort(scores)[:-4:-1])


@pytest.mark.parametrize("prior", ["weak", "least gap", "total"])
def test_leave_one_out(prior, rewrite):
    def terms(z, means):
        rest, rows = terms_of(prior, "masks")(z, means)
        return rest, guard(rows > -3.5, rows)

    support = Discrete(8, 3, low=1)
    rest, rows = map(np.asarray, jax.jit(jax.vmap(terms, (0, None)))(all_states(support), MEANS))
    others = [logsumexp(rest + np.delete(rows, i, 1).sum(1)) for i in T]
    scores = LeaveOneOutScores(terms, support)
    assert uses_cuts(scores, MEANS) and np.isfinite(others).all() and np.isinf(rows).any()
    np.testing.assert_allclose(scores(MEANS), logsumexp(rest + rows.sum(1)) - others)


@pytest.mark.parametrize("way", ["chain", "segments"])
def test_huge_infinite_and_nan_terms_stay_in_their_states(way, rewrite):
    rewrite(way)
    rows = np.random.default_rng(1).normal(size=(N, 4))
    rows[0, 1:], rows[1, 1], rows[2, 2], rows[6, 1], rows[7, 2] = np.nan, -1e17, -1e17, -np.inf, -1e17
    rows[2, 3] = np.nan  # Only where the change points are too close.

    def logp(z, a):
        return guard(jnp.all(jnp.diff(z) > 1), (rows + a)[T, (T[:, None] >= z).sum(1)].sum())

    support = Discrete(8, 3, low=1)
    marginal, score = marginalize(logp, support), jax.jit(jax.vmap(logp, (0, None)))
    assert uses_cuts(marginal, MEANS)
    np.testing.assert_allclose(marginal(MEANS), logsumexp(score(all_states(support), MEANS)), rtol=1e-12)
    assert np.isnan(marginal(MEANS + np.array([0, np.nan, 0, 0])))


def test_a_rate_of_zero_has_its_limiting_gradient(rewrite):
    rewrite("segments")
    counts = np.array([1, 2, 0, 1, 0, 0, 3, 1, 2])

    def logp(z, rates):
        tau, prior = PRIOR["lengths"](z, 1.0)
        return prior + jax.scipy.stats.poisson.logpmf(counts, MEAN["counted"](tau, rates)).sum()

    gradient = jax.jit(jax.grad(marginalize(logp, Discrete(4, 3, low=1))))
    np.testing.assert_allclose(*(gradient(np.array([1, x, 2, 1.0])) for x in (0, 1e-10)), rtol=1e-6)


def test_other_variables_unordered_cuts_and_several_series(rewrite):
    def with_outliers(z, means):
        errors = Y - MEAN["counted"](z["tau"], means) - jnp.repeat(z["outlier"], 3)
        return guard(z["tau"][1] >= z["tau"][0] + 2) - (errors**2).sum()

    def series(z, means):
        errors = np.stack([Y, -Y]) - means[(T[:, None] >= jnp.cumsum(z, 1)[:, None]).sum(2)]
        return jnp.sin(z * means[:2, None]).sum() - (errors**2).sum()

    for logp, support in [
        (with_outliers, {"tau": Discrete(7, 3), "outlier": Discrete(2, 3)}),
        (series, Discrete(7, (2, 2))),
    ]:
        marginal, states = marginalize(logp, support), all_states(support)
        assert uses_cuts(marginal, MEANS)
        scores = np.asarray(jax.jit(jax.vmap(logp, (0, None)))(states, MEANS))
        np.testing.assert_allclose(marginal(MEANS), logsumexp(scores))
        assert_posterior(marginal.marginals(MEANS), marginal.mode(MEANS), support, states, scores)


@pytest.mark.parametrize(
    "mean",
    [
        MEAN["searched"],  # Nothing sorts the change points.
        lambda tau, means: (T[:, None] >= tau) * (T[:, None] - tau) @ means[:3],
    ],
)
def test_other_uses_of_a_cut_are_summed_as_written(mean, rewrite):
    def logp(z, means):
        return -((Y - mean(z, means)) ** 2).sum()

    marginal, states = marginalize(logp, Discrete(5, 3, low=2)), all_states(Discrete(5, 3, low=2))
    assert not uses_cuts(marginal, MEANS)
    np.testing.assert_allclose(marginal(MEANS), logsumexp(jax.jit(jax.vmap(logp, (0, None)))(states, MEANS)))


def test_ten_change_points_in_many_rows_take_linear_work():
    n, count, least = 10_000, 10, 50
    t, means = np.arange(n), np.arange(count + 1) % 3 / 4
    y = np.random.default_rng(2).normal(means[t * (count + 1) // n])

    def logp(tau, means):
        return guard(jnp.all(jnp.diff(tau) >= least), -((y - means[jnp.digitize(t, tau)]) ** 2).sum())

    before = np.pad(np.cumsum(-((y - means[:, None]) ** 2), 1), ((0, 0), (1, 0)))
    so_far = (before[0] - before[1])[:n]
    for k in range(1, count):
        so_far = np.append([-np.inf] * least, np.logaddexp.accumulate(so_far)[:-least])
        so_far += (before[k] - before[k + 1])[:n]
    marginal = marginalize(logp, Discrete(n, count))
    assert marginal.explain(means).work < 2 * n * (count + 1) ** 2
    np.testing.assert_allclose(marginal(means), logsumexp(so_far) + before[-1, -1])


def test_too_many_pairs_of_change_points_are_refused():
    t = np.arange(3000)

    def logp(lengths, means):
        return (
            jnp.sin(lengths * means[0]).sum()
            + jnp.sin(means[(t[:, None] >= jnp.cumsum(lengths)).sum(1)]).sum()
        )

    with pytest.raises(IntractableError):
        marginalize(logp, Discrete(3000, 3), memory_budget=2**24).explain(MEANS)
