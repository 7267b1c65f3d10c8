"""Sites that nothing observed depends on are left out of the sum, and drawn afterwards."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import stats

import sumout.numpyro

KEY, RATES = jax.random.key(0), np.array([1.0, 6.0])


def total(model, **values):
    return log_density(sumout.numpyro.marginalize(model), (), {}, values)[0]


def test_missing_counts():
    counts, seen = np.array([3, 0, 0, 7]), np.array([True, False, True, True])

    def model():
        with numpyro.plate("rows", 4):
            z = numpyro.sample("z", dist.Bernoulli(0.4))
            numpyro.sample("y", dist.Poisson(jnp.asarray(RATES)[z]), obs=counts, obs_mask=seen)

    rows = stats.poisson.pmf(counts[seen, None], RATES) @ [0.6, 0.4]
    np.testing.assert_allclose(total(model), np.log(rows).sum(), rtol=1e-6)
    drawn = sumout.numpyro.recover(model, KEY, {}, num_samples=2000, progress_bar=False)
    assert (drawn["y"][:, seen] == counts[seen]).all()
    np.testing.assert_allclose(drawn["y"][drawn["z"][:, 1] == 1, 1].mean(), 6, rtol=0.05)
    assert list(sumout.numpyro.marginals(model, {}, progress_bar=False)) == ["z"]
    assert list(sumout.numpyro.mode(model, {}, progress_bar=False)) == ["z"]
    pointwise = sumout.numpyro.log_likelihood(model, {}, progress_bar=False)["y_observed"]
    np.testing.assert_allclose(pointwise[seen], np.log(rows), rtol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_future_steps_in_a_scan(reverse):
    def model():
        arrivals = numpyro.sample("arrivals", dist.Exponential(1.0))
        z = numpyro.sample("z", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Poisson(jnp.asarray(RATES)[z]), obs=3)

        def step(animals, _):
            kept = numpyro.sample("kept", dist.Binomial(animals, 0.5))
            new = numpyro.sample("new", dist.Poisson(arrivals + 0.25 * animals))
            return kept + new, numpyro.deterministic("animals", kept + new)

        scan(step, 40 * z, None, length=3, reverse=reverse)

    weights = stats.poisson.pmf(3, RATES) / 2
    np.testing.assert_allclose(total(model, arrivals=2.0), np.log(weights.sum()) - 2, rtol=1e-6)
    drawn = sumout.numpyro.recover(model, KEY, {"arrivals": 2.0}, num_samples=1000, progress_bar=False)
    means = drawn["animals"][drawn["z"] == 1].mean(0)
    np.testing.assert_allclose(means[:: -1 if reverse else 1], [32, 26, 21.5], rtol=0.04)


def _tempered(z):
    with numpyro.handlers.scale(scale=2.0):
        numpyro.sample("k", dist.Bernoulli(0.25 * (z + 1)))


@pytest.mark.parametrize(
    ("outcome", "masses"),
    [
        (lambda z: numpyro.sample("k", dist.Binomial(3 * z - 1, 0.5)), [0, 1]),
        (
            lambda z: numpyro.sample("k", dist.Binomial(numpyro.sample("n", dist.Binomial(2, 0.5)) - z, 0.5)),
            [1, 0.75],
        ),
        (lambda z: numpyro.sample("k", dist.Categorical(jnp.array([0.2, 0.3]) * (z + 1))), [0.5, 1]),
        (lambda z: numpyro.sample("k", dist.Binomial(3 * z - 1, 0.5).mask(np.array([False]))), [1, 1]),
        (_tempered, [0.625, 0.5]),
    ],
)
def test_what_does_not_sum_to_one_still_counts(outcome, masses):
    def model():
        outcome(numpyro.sample("z", dist.Bernoulli(0.4)))

    np.testing.assert_allclose(np.exp(total(model)), np.dot([0.6, 0.4], masses), rtol=1e-6)
    drawn = sumout.numpyro.recover(model, KEY, {}, num_samples=2000, progress_bar=False)
    exact = sumout.numpyro.marginals(model, {}, progress_bar=False)
    np.testing.assert_allclose(drawn["z"].mean(), exact["z"][1], atol=0.04)
    if masses != [1, 1]:
        np.testing.assert_allclose((drawn["k"] == 1).mean(), exact["k"][1], atol=0.04)


@pytest.mark.parametrize("gap", [np.nan, -1])
def test_a_mask_of_the_gaps_is_no_predictor_but_the_series_is(gap):
    counts = np.array([3, 0, gap, 7, 1, 9, 2, gap, 5, 4, 12, 6, 8])

    def model(counts, slope):
        with numpyro.plate("day", len(counts)), numpyro.handlers.mask(mask=counts >= 0):
            filled = jnp.where(counts >= 0, counts, 0)
            z = numpyro.sample("z", dist.Bernoulli(0.5 if slope is None else 1 / (2 + slope * filled)))
            numpyro.sample("y", dist.Poisson(1.0 + 5 * z), obs=filled.astype(int))

    found = sumout.numpyro.log_likelihood(model, {}, counts, None, progress_bar=False)["y"]
    wanted = np.log(stats.poisson.pmf(counts[counts >= 0, None], [1, 6]).mean(1))
    np.testing.assert_allclose(found[counts >= 0], wanted, atol=1e-10)
    with pytest.raises(sumout.SumoutError, match="also feed"):
        sumout.numpyro.log_likelihood(model, {}, counts, 1.0, progress_bar=False)
