"""Counts with no `support`, against sums by SciPy that go far beyond any mass."""

import json

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import sumout
import sumout.pymc
from sumout._frontend.terms import Settings
from sumout.pymc._joint import read_joint
from sumout.pymc._summation import SummedJoint
from tests.pymc.reference import compiled

pytestmark = pytest.mark.filterwarnings("error::sumout.RangeWarning")
K = np.arange(1500)
QUIET = {"progressbar": False}


def logp(model, **options):
    marginal = sumout.pymc.marginalize(model, **options)
    return compiled(marginal, marginal.logp())


def draws(**values):
    return xr.Dataset({name: (("chain", "draw"), [x]) for name, x in values.items()})


def thinned(seen, p=0.1):
    with pm.Model() as model:
        animals = pm.Poisson("N", pm.Gamma("rate", 2, 0.01), shape=len(seen))
        pm.Binomial("y", animals, p, observed=seen)
    return model


@pytest.mark.parametrize(
    ("make", "values", "prior"),
    [
        (lambda: pm.Truncated("n", pm.Geometric.dist(0.1), lower=2), K + 2, stats.geom.pmf(K + 1, 0.1)),
        (lambda: pm.ZeroInflatedPoisson("n", 0.5, 400), K, (stats.poisson.pmf(K, 400) + (K == 0)) / 2),
        (
            lambda: pm.CustomDist("n", logp=lambda value: -abs(value) / 2, dtype="int64"),
            K - 750,
            np.exp(-abs(K - 750) / 2),
        ),
    ],
    ids=["geometric", "zero-inflated", "two-sided"],
)
def test_kinds_of_count(make, values, prior):
    with pm.Model() as model:
        pm.Cauchy("y", make(), 50, observed=1.0)
    np.testing.assert_allclose(logp(model)({}), np.log(prior @ stats.cauchy.pdf(1, values, 50)), atol=1e-9)


def open_population(years):
    with pm.Model() as model:
        animals = pm.Poisson("N0", 2.0)
        for t in range(1, years):
            animals = pm.Binomial(f"S{t}", animals, 0.5) + pm.Poisson(f"G{t}", 1.0)
        pm.Binomial("y", animals, 0.5, observed=2)
    return model


def test_one_entry_covers_a_family_and_sums_of_counts_do_not_grow():
    model, support = open_population(5), {"N": range(24), "G*": range(20), "G2": range(21)}
    joint = read_joint(model, model.free_RVs, support, Settings())
    latents = SummedJoint.of_current_data(joint).latents
    assert [len(latents[name].values) for name in ("N0", "G1", "G2", "G4", "S1")] == [24, 20, 21, 20, 24]
    assert latents["S4"].limits == (0, 81) and len(latents["S4"].values) <= 32
    with pytest.raises(ValueError, match="'H\\*' is not a summed-out variable"):
        sumout.pymc.marginalize(model, support={"H*": range(3)})
    np.testing.assert_allclose(logp(open_population(3))({}), stats.poisson.logpmf(2, 1.0), atol=1e-9)


def test_functions_of_a_trace_check_every_draw():
    seen, rates = np.array([4, 9]), [30.0, 300.0, 50.0]
    model, trace = thinned(seen), draws(rate=rates)
    found = sumout.pymc.marginals(trace, model, **QUIET)["N"]
    wanted = stats.poisson.pmf(found["N_state"].values - seen[:, None], 0.9 * np.array(rates)[:, None, None])
    np.testing.assert_allclose(found[0], wanted, atol=1e-10)
    with pytest.warns(sumout.RangeWarning, match=r"`N`, 0 to 199.*support=\{'N': range\(0, [4-6]\d\d\)"):
        sumout.pymc.mode(trace, model, support={"N": range(200)}, **QUIET)


def test_leaving_one_out_needs_more_than_the_posterior():
    """With the one count of a site left out, its animals have their prior."""
    found = sumout.pymc.log_likelihood(draws(rate=[110.0]), thinned([60], 0.99), **QUIET)
    np.testing.assert_allclose(found["y"].item(), stats.poisson.logpmf(60, 108.9), atol=1e-9)


def test_sample_finds_its_range_and_records_it():
    seen = np.array([21, 30, 26])
    trace = sumout.pymc.sample(300, tune=200, chains=1, random_seed=0, model=thinned(seen), quiet=True)
    np.testing.assert_allclose(trace.posterior["rate"].mean(), (2 + seen.sum()) / 0.31, atol=8)
    low, high = json.loads(trace.posterior.attrs["sumout_ranges"])["N"]
    rate = 0.9 * trace.posterior["rate"].values
    assert stats.poisson.sf(high - 30, rate.max()) + stats.poisson.cdf(low - 22, rate.min()) < 1e-9


def test_a_posterior_without_an_end_stops_at_the_budget():
    with pm.Model() as model:
        log_rate = pm.Flat("log_rate")
        animals = pm.Poisson("N", np.exp(log_rate), shape=8)
        pm.Binomial("y", animals, 0.5 / (1 + np.exp(log_rate)), observed=np.ones(8, int))
    with pytest.raises(sumout.IntractableError, match="`N` has no usable end within the memory budget"):
        sumout.pymc.sample(model=model, memory_budget=2**15, random_seed=0, quiet=True)


def test_the_zero_of_an_inflated_count_is_found_where_the_data_ruled_it_out():
    def inflated(seen):
        with pm.Model() as model:
            animals = pm.ZeroInflatedPoisson("N", 0.6, pm.Gamma("rate", 2, 0.01), shape=len(seen))
            pm.Binomial("y", animals, 0.1, observed=seen)
        return model

    seen, trace = np.arange(280, 320), draws(rate=[3000.0])
    scores = sumout.pymc.log_likelihood(trace, inflated(seen), **QUIET)["y"]
    np.testing.assert_allclose(scores[0, 0], np.log(0.6) + stats.poisson.logpmf(seen, 300), atol=1e-9)
    trace.attrs["sumout_ranges"] = json.dumps({"N": [2200, 3600]})
    assert sumout.pymc.mode(trace, inflated([0]), **QUIET)["N"].item() == 0


def two_modes(detection):
    with pm.Model() as model:
        animals = pm.Mixture("N", [0.5, 0.5], pm.Poisson.dist([2, 600]), shape=40)
        pm.Binomial("y", animals, detection, observed=np.ones(40, int))
    return model


def test_a_far_mode_of_the_prior_counts_once_its_observation_is_left_out():
    found = sumout.pymc.log_likelihood(draws(unused=[0.0]), two_modes(0.5), **QUIET)["y"]
    np.testing.assert_allclose(found, np.log(stats.poisson.pmf(1, [1, 300]).mean()), atol=1e-9)


def test_sample_finds_a_far_mode():
    trace = sumout.pymc.sample(50, chains=1, random_seed=0, model=two_modes(0.01), quiet=True)
    weights = stats.poisson.pmf(1, [0.02, 6])
    np.testing.assert_allclose((trace.posterior["N"] > 100).mean(), weights[1] / weights.sum(), atol=0.04)


def test_a_support_with_gaps_or_within_bounds_is_recorded():
    with pm.Model():
        pm.Normal("y", pm.Binomial("a", 20, 0.5) + pm.Binomial("b", 20, 0.5), observed=7.0)
        with pytest.warns(sumout.RangeWarning):
            trace = sumout.pymc.sample(2, chains=1, support={"a": [2, 4, 8], "b": range(1, 4)}, quiet=True)
        with pytest.warns(sumout.RangeWarning):
            found = sumout.pymc.marginals(trace, **QUIET)
    assert (found.a_state.values.tolist(), found.b_state.values.tolist()) == ([2, 4, 8], [1, 2, 3])


def test_the_sites_of_an_open_population_share_their_transitions():
    seen = np.random.default_rng(0).poisson(3, (3, 60))
    with pm.Model() as model:
        survival, detection = pm.Uniform("p", shape=2)
        animals = [pm.Poisson("N0", 4.0, shape=60)]
        for t in (1, 2):
            animals.append(pm.Binomial(f"S{t}", animals[-1], survival) + pm.Poisson(f"G{t}", 1.0, shape=60))
        pm.Binomial("y", pm.math.stack(animals), detection, observed=seen)
    assert "first, into 2 tables of 32 x 63" in sumout.pymc.explain(model).text
