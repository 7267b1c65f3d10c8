"""Samplers on a model whose posterior quadrature gives."""

import logging

import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats

import sumout.pymc
from tests.pymc import models
from tests.pymc.reference import PYTHON, compiled, point_of

Y = np.array([0.2, 2.5, 3.1, -0.4, 1.6])
GRID = np.linspace(-8, 8, 2001)
JOINT = np.stack([0.6 * stats.norm.pdf(Y, 0 * GRID[:, None]), 0.4 * stats.norm.pdf(Y, GRID[:, None])])
WEIGHTS = (weights := stats.norm.pdf(GRID, 2, 1) * JOINT.sum(0).prod(1)) / weights.sum()
SHORT = {"draws": 400, "tune": 200, "chains": 2, "random_seed": 0, "progressbar": False}
BRIEF = SHORT | {"draws": 20, "tune": 20, "chains": 1}


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"row": list("abcde")}) as model:
        shift = pm.Normal("shift", 2, pm.Data("spread", 1.0))
        z = pm.Bernoulli("z", 0.4, dims="row")
        pm.Deterministic("twice", 2 * shift)
        pm.Deterministic("count", z.sum())
        pm.Normal("y", z * shift, observed=Y, dims="row")
    return model


@pytest.fixture(scope="module")
def marginal(model):
    return sumout.pymc.marginalize(model)


def assert_is_posterior(trace):
    shift = trace.posterior["shift"].values
    mean = WEIGHTS @ GRID
    np.testing.assert_allclose(
        [shift.mean(), shift.std()], [mean, np.sqrt(WEIGHTS @ (GRID - mean) ** 2)], atol=0.12
    )
    np.testing.assert_array_equal(trace.observed_data["y"], Y)


def test_sample(model, caplog):
    with model, caplog.at_level(logging.INFO, "pymc"):
        trace = sumout.pymc.sample(
            **SHORT, discard_tuned_samples=False, initvals={"z": np.ones(5), "shift": 1}
        )
        predicted = pm.sample_posterior_predictive(trace, progressbar=False, compile_kwargs={"mode": PYTHON})
    assert_is_posterior(trace)
    posterior = trace.posterior
    np.testing.assert_allclose(
        posterior["z"].mean(["chain", "draw"]), WEIGHTS @ (JOINT[1] / JOINT.sum(0)), atol=0.06
    )
    np.testing.assert_array_equal(posterior["count"], posterior["z"].sum("row"))
    np.testing.assert_array_equal(posterior["twice"], 2 * posterior["shift"])
    assert trace.warmup_posterior["z"].shape == (2, 200, 5)
    assert {"diverging", "energy", "lp", "tree_depth", "acceptance_rate", "step_size"} <= set(
        trace.sample_stats
    )
    assert trace.constant_data["spread"] == 1
    assert "at least 4 chains" in caplog.text
    assert abs((predicted.posterior_predictive["y"] - posterior["z"] * posterior["shift"]).std() - 1) < 0.1


def test_sample_is_seeded_and_warns_of_divergences(caplog):
    with pm.Model(), caplog.at_level(logging.WARNING, "pymc"):
        pm.Potential(
            "wall", pm.math.switch(pm.HalfNormal("x") * (1 + pm.Bernoulli("z", 0.5)) < 0.5, 0, -np.inf)
        )
        first, again = (
            sumout.pymc.sample(50, tune=50, chains=1, random_seed=3, progressbar=False, var_names="z")
            for _ in range(2)
        )
    assert list(first.posterior) == ["z"]
    assert first.posterior.equals(again.posterior) and first.sample_stats["lp"].equals(
        again.sample_stats["lp"]
    )
    assert "divergences" in caplog.text


def test_sample_without_continuous_variables():
    model, _ = models.only_discrete()
    pm.Deterministic("fixed", 2 * pm.Data("data", 3.0, model=model), model=model)
    posterior = sumout.pymc.sample(20, tune=None, chains=None, model=model, progressbar=False).posterior
    counts = posterior["inner::counts"]
    assert counts.shape == (4, 20, 3) and (counts.values.sum(-1) == 2).all()
    assert (posterior["inner::fixed"] == 6).all()


@pytest.mark.filterwarnings("error:Support point")
def test_sample_with_named_axes():
    model, _ = models.named_axes()
    trace = sumout.pymc.sample(model=model, **BRIEF)
    marginal, last = sumout.pymc.marginalize(model), trace.posterior.isel(chain=0, draw=-1)
    point = {"mu": last["mu"].values, "centre": last["centre"].values}
    logp = compiled(marginal, marginal.logp())(point | {"sigma_log__": np.log(last["sigma"].values)})
    np.testing.assert_allclose(trace.sample_stats["lp"][0, -1], logp)
    assert trace.posterior["z"].dims == ("chain", "draw", "row")


def test_sample_gives_the_log_likelihood_that_idata_kwargs_ask_for(model):
    trace = sumout.pymc.sample(model=model, **BRIEF, idata_kwargs={"log_likelihood": True})
    shift = trace.posterior["shift"].values[..., None]
    expected = np.log(0.6 * stats.norm.pdf(Y) + 0.4 * stats.norm.pdf(Y, shift))
    np.testing.assert_allclose(trace.log_likelihood["y"], expected)


def test_sample_sums_an_unbounded_variable_or_leaves_it_to_pymc():
    with pm.Model(), pytensor.config.change_flags(mode="FAST_COMPILE"):
        z = pm.Bernoulli("z", 0.5)
        pm.Normal("y", pm.Poisson("n", 3) + 100 * z, 1, observed=104)
        summed = sumout.pymc.sample(**BRIEF).posterior  # Narrow ranges end in the valley before n = 104.
        left = sumout.pymc.sample(**BRIEF, summed_out="z", compile_kwargs={"mode": PYTHON}).posterior
    for posterior in (summed, left):
        assert (posterior["z"] == 1).all() and abs(posterior["n"].mean() - 4) < 2


def test_an_interrupt_during_recovery_keeps_the_sampled_draws(model, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("sumout._frontend.posterior.map_draws", interrupt)
    with pytest.warns(UserWarning, match="recover"):
        posterior = sumout.pymc.sample(model=model, **BRIEF).posterior
    assert list(posterior) == ["shift", "twice"]


def test_an_error_after_sampling_holds_the_draws(model, monkeypatch):
    def fail(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr("sumout._frontend.posterior.map_draws", fail)
    with pytest.raises(MemoryError) as caught:
        sumout.pymc.sample(model=model, **BRIEF)
    assert caught.value.trace.posterior["shift"].shape == (1, 20)


def without_gradient_below(edge, name):
    """Below the edge the term `name` takes the square root of 0, whose derivative is infinite."""
    with pm.Model() as model:
        x, z = pm.Normal("x"), pm.Bernoulli("z", 0.5)
        root = pm.math.sqrt(abs(above := pm.math.tanh(x - edge)) + above)
        pm.Normal("first", z + x, 5, observed=0.5)
        pm.Normal("summed", z + (root if name == "summed" else x), 5, observed=0.5)
        pm.Normal("last", z + x, 5, observed=0.5)
        pm.Normal("other", root if name == "other" else x, 5, observed=0.5)
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [("summed", {}), ("other", {}), ("summed", {"nuts_sampler": "pymc", "compile_kwargs": {"mode": PYTHON}})],
)
def test_a_gradient_that_fails_during_the_run_names_the_term(name, options):
    message = rf"`{name}` \(test_sampling.py:\d+\) has a finite log density, but .* `x` is not finite"
    with pytest.warns(UserWarning, match=message), pytensor.config.change_flags(mode="FAST_COMPILE"):
        trace = sumout.pymc.sample(
            model=without_gradient_below(-1, name), **BRIEF | {"draws": 100}, **options
        )
    assert trace.posterior["z"].shape == (1, 100)


def test_a_gradient_that_fails_at_the_start_names_the_term():
    with pytest.raises(pm.exceptions.SamplingError, match=r"`summed` \(.*\) has a finite log density"):
        sumout.pymc.sample(model=without_gradient_below(10, "summed"), **BRIEF)


@pytest.mark.parametrize("name", ["y", "other"])
def test_a_failed_start_names_the_term(name):
    with pm.Model() as model:
        p = pm.Beta("p", 1, 1)
        pm.Binomial("y", pm.DiscreteUniform("n", 0, 3), p, observed=7 if name == "y" else 1)
        pm.Bernoulli("other", p, observed=7 if name == "other" else 1)
    with pytest.raises(
        pm.exceptions.SamplingError, match=rf"`{name}` \(test_sampling.py:\d+\) has log density -inf"
    ):
        sumout.pymc.sample(model=model)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_pymc_sampler_in_forked_processes(marginal):
    options = {"cores": 2, "mp_ctx": "fork", "nuts_sampler": "pymc", "compile_kwargs": {"mode": PYTHON}}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        assert_is_posterior(pm.sample(model=marginal, **SHORT, **options))


def test_numpyro_sampler(model):
    trace = sumout.pymc.sample(
        model=model, **SHORT, nuts_sampler="numpyro", nuts={"chain_method": "vectorized"}
    )
    assert_is_posterior(trace)
    assert trace.posterior["z"].dims == ("chain", "draw", "row")


def test_nutpie_sampler_on_the_default_backend(marginal):
    assert_is_posterior(pm.sample(model=marginal, **SHORT, nuts_sampler="nutpie"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_find_map(marginal):
    found = pm.find_MAP(model=marginal, progressbar=False, compile_kwargs={"mode": PYTHON})
    np.testing.assert_allclose(found["shift"], GRID[WEIGHTS.argmax()], atol=0.01)


@pytest.mark.parametrize("mode", ["JAX", "SUMOUT"])
def test_jax_backends_are_never_stale(mode):
    model, _ = models.occupancy()
    marginal, point = sumout.pymc.marginalize(model), point_of(model)
    outputs = [marginal.logp(), marginal.dlogp()]
    function, reference = marginal.compile_fn(outputs, mode=mode), compiled(marginal, outputs)
    np.testing.assert_allclose(np.hstack(function(point)), np.hstack(reference(point)))
    pm.set_data({"seen": [0, 0, 0, 1, 1]}, marginal)
    if mode == "JAX":
        with pytest.raises(Exception, match="data have changed"):
            np.hstack(function(point))
    else:
        np.testing.assert_allclose(np.hstack(function(point)), np.hstack(reference(point)))
