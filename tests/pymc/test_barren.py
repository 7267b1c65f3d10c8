"""Variables that nothing observed depends on are left out of the sum, and drawn afterwards."""

import numpy as np
import pymc as pm
import pymc.dims
import pytensor.tensor as pt
import pytest
from scipy import stats

import sumout.pymc
from tests.pymc.reference import BruteForce, compiled, point_of, trace_at

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
COUNTS = np.array([3, np.nan, 0, 7])
RATES = np.array([1.0, 6.0])


def logp(model, point, **options):
    marginal = sumout.pymc.marginalize(model, **options)
    return compiled(marginal, marginal.logp())(point)


@pytest.mark.parametrize(
    "outcome",
    [
        lambda rate, **kwargs: pm.Poisson("y", rate, **kwargs),
        lambda rate, **kwargs: pm.ZeroInflatedNegativeBinomial("y", 0.8, rate, 2.0, **kwargs),
    ],
)
def test_missing_counts_are_as_if_their_rows_were_dropped(outcome):
    def build(rows):
        with pm.Model() as model:
            z = pm.Bernoulli("z", 0.4, shape=4)
            outcome(pt.exp(pm.Normal("b") + z)[rows], observed=COUNTS[rows])
        return model

    model, dropped = build(np.arange(4)), build(np.array([0, 2, 3]))
    np.testing.assert_allclose(
        logp(model, {"b": 0.3}), BruteForce(dropped, {"z": range(2)}).total({"b": 0.3})
    )
    trace = trace_at(model, {"b": 0.3}, draws=3)
    drawn = sumout.pymc.recover(trace, model, 0, progressbar=False).posterior
    np.testing.assert_array_equal(drawn["y"][0, :, [0, 2, 3]], [[3, 0, 7]] * 3)
    np.testing.assert_array_equal(drawn["y"][..., 1], drawn["y_unobserved"][..., 0])
    assert list(sumout.pymc.marginals(trace, model, progressbar=False)) == ["z"]


def test_future_steps_follow_their_parents():
    with pm.Model() as model:
        z, growth = pm.Bernoulli("z", 0.5), pm.HalfNormal("growth")
        pm.Poisson("y", pt.as_tensor(RATES)[z], observed=3)
        first = pm.Poisson("first", pt.as_tensor(RATES)[z])
        kept = pm.Binomial("kept", first, 0.5)
        pm.Deterministic("lost", first - kept)
        pm.Poisson("second", growth * kept)
    trace = trace_at(model, {"growth_log__": np.log(3.0)}, draws=2000)
    drawn = sumout.pymc.recover(trace, model, 0, progressbar=False).posterior
    weights = stats.poisson.pmf(3, RATES) / stats.poisson.pmf(3, RATES).sum()
    np.testing.assert_allclose(drawn["second"].mean(), 1.5 * weights @ RATES, rtol=0.07)
    np.testing.assert_allclose(drawn["first"].where(drawn["z"] == 1).mean(), 6, rtol=0.05)
    assert (drawn["lost"] == drawn["first"] - drawn["kept"]).all() and (drawn["lost"] >= 0).all()
    assert drawn.equals(sumout.pymc.recover(trace, model, 0, progressbar=False).posterior)
    assert "first" not in str(sumout.pymc.explain(model)).partition("Plan")[2]


def test_a_variable_with_named_dimensions_is_drawn_afresh():
    with pm.Model(coords={"row": range(3)}) as model:
        pymc.dims.Poisson("y", pymc.dims.math.exp(pymc.dims.Normal("b")), dims="row")
    drawn = sumout.pymc.recover(trace_at(model, {"b": 3.0}, draws=300), model, 0, progressbar=False)
    np.testing.assert_allclose(drawn.posterior["y"].var("draw"), np.exp(3), rtol=0.3)


def test_an_outcome_that_reads_every_variable_couples_none():
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=80)
        pm.Normal("y", z, observed=np.linspace(0, 1, 80))
        pm.Poisson("outcome", pt.exp(z @ np.linspace(-1, 1, 80) / 9))
    assert sumout.pymc.explain(model).factors == 160


def _invalid_in_one_state(z):
    return pm.Binomial("k", 2, 0.6 * z)


def _invalid_after_another(z):
    return pm.Binomial("k", pm.Binomial("n", 2, 0.3 * z) - 1, 0.5)


def _invalid_component(z):
    return pm.Mixture("k", [0.3, 0.7], [pm.Bernoulli.dist(0.6 * z), pm.Binomial.dist(2, 0.5)])


def _read_by_a_potential(z):
    return pm.Potential("tilt", 1.0 * pm.Binomial("k", 2, 0.3 * z))


@pytest.mark.parametrize(
    "make", [_invalid_in_one_state, _invalid_after_another, _invalid_component, _read_by_a_potential]
)
def test_what_does_not_sum_to_one_still_counts(make):
    with pm.Model() as model:
        z = pm.DiscreteUniform("z", 0, 2)
        pm.Normal("y", z + pm.Normal("b"), observed=1.0)
        make(z)
    point, values = point_of(model), {rv.name: range(3) for rv in model.discrete_value_vars}
    brute = BruteForce(model, values)
    np.testing.assert_allclose(logp(model, point), brute.total(point))
    found = sumout.pymc.marginals(trace_at(model, point), model, progressbar=False)["k"].sel(k_state=1)
    np.testing.assert_allclose(found.item(), brute.weights(point) @ (brute.stacked("k") == 1))


def test_a_given_support_keeps_its_meaning():
    with pm.Model() as model:
        pm.Binomial("k", 5, 0.1)
    np.testing.assert_allclose(logp(model, {}), 0)
    np.testing.assert_allclose(
        logp(model, {}, support={"k": [0, 2, 3, 4, 5]}), np.log1p(-stats.binom.pmf(1, 5, 0.1))
    )


def test_sample_keeps_the_names_of_a_trace():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=COUNTS)
    trace = sumout.pymc.sample(
        300,
        tune=200,
        chains=1,
        model=model,
        random_seed=0,
        progressbar=False,
        idata_kwargs={"log_likelihood": True},
    )
    assert set(trace.posterior) == {"rate", "y", "y_unobserved"}
    np.testing.assert_allclose(trace.posterior["y_unobserved"].mean(), 3, atol=0.4)
    expected = stats.poisson.logpmf([3, 0, 7], trace.posterior["rate"].values[..., None])
    np.testing.assert_allclose(trace.log_likelihood["y_observed"], expected)
