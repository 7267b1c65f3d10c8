"""Each option of `pm.sample` does in `sample` what it does there, or is refused before sampling."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import sumout.pymc
from tests.pymc.reference import PYTHON

BRIEF = {"draws": 10, "tune": 20, "chains": 1, "random_seed": 0, "progressbar": False}
ON_HOST = {"compile_kwargs": {"mode": PYTHON}}


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3, shape=2)
        x = pm.Normal("x", 3 * z, 1, initval=[0.0, 1.0])
        pm.Deterministic("noise", pm.Normal.dist())
        pm.Deterministic("noisy_count", z.sum() + pm.Normal.dist())
        pm.Normal("y", x, 1, observed=[2.0, 0.5])
    return model


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"target_accept": 0.9, "nuts": {"target_accept": 0.6}}, "target_accept"),
        ({"nuts": {"target_accept": 1.5}}, "target_accept"),
        ({"nuts": {"blocking": False}}, "blocking"),
        ({"nuts": {"return_raw_trace": True}}, "return_raw_trace"),
        ({"return_inferencedata": False}, "return_inferencedata"),
        ({"random_seed": -1}, "random_seed"),
        ({"random_seed": np.random.RandomState(0)}, "random_seed"),
        ({"draws": 0}, "draws"),
        ({"draws": 1e3}, "draws"),
        ({"chains": 0}, "chains"),
        ({"cores": 0}, "cores"),
        ({"initvals": {"zz": 1}}, "initvals"),
        ({"idata_kwargs": {"log_prior": ["y"]}}, "'y' is not a free variable"),
    ],
)
def test_bad_options_are_refused_by_name(model, options, name):
    with pytest.raises((ValueError, TypeError), match=name):
        sumout.pymc.sample(model=model, **BRIEF | options)


def test_steps_and_backends_must_be_built_for_the_marginal_model(model):
    with model, pytensor.config.change_flags(mode="FAST_COMPILE"):
        for step in (pm.Slice([model["x"]], **ON_HOST), [pm.BinaryGibbsMetropolis([model["z"]], **ON_HOST)]):
            with pytest.raises(ValueError, match=r"`step` was built for the model with `z`"):
                sumout.pymc.sample(**BRIEF, step=step)
        with pytest.raises(ValueError, match="`trace` was built"):
            sumout.pymc.sample(**BRIEF, trace=pm.backends.NDArray())
        step = pm.Slice(model=sumout.pymc.marginalize(), **ON_HOST)
        trace = sumout.pymc.sample(**BRIEF, step=step, var_names=["z"], **ON_HOST)
    assert "nstep_in" in trace.sample_stats and list(trace.posterior) == ["z"]


def test_a_zarr_trace_gets_the_summed_variables(model):
    import zarr
    from pymc.backends.zarr import ZarrTrace

    store = zarr.storage.MemoryStore()
    try:
        backend = ZarrTrace(store)
    except RuntimeError:
        pytest.skip("this PyMC needs an older Zarr than nutpie allows")
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        trace = sumout.pymc.sample(model=model, **BRIEF, trace=backend, cores=1, **ON_HOST)
    stored = xr.open_zarr(store, group="posterior", consolidated=False, mask_and_scale=False)
    for name in ("x", "z"):
        np.testing.assert_array_equal(stored[name], trace.posterior[name])


def test_idata_kwargs_see_the_original_model(model):
    extras = {"log_prior": True, "dims": {"z": ["site"], "y": ["site"]}, "coords": {"site": ["a", "b"]}}
    trace = sumout.pymc.sample(model=model, **BRIEF, idata_kwargs=extras)
    x, z = trace.posterior["x"].values, trace.posterior["z"].values
    np.testing.assert_allclose(trace.log_prior["x"], stats.norm.logpdf(x, 3 * z))
    np.testing.assert_allclose(trace.log_prior["z"], stats.bernoulli.logpmf(z, 0.3))
    np.testing.assert_array_equal(trace.posterior["z"].sel(site="b"), z[..., 1])
    assert trace.observed_data["y"].sel(site="b") == 0.5
    assert trace.posterior["x"].dims == ("chain", "draw", "x_dim_0")


def test_the_seed_reaches_random_deterministics(model):
    first, second = (
        sumout.pymc.sample(model=model, **BRIEF | {"random_seed": seed}, nuts={"sampler": "mclmc"}).posterior
        for seed in (1, 2)
    )
    noises = [
        x for own in (first, second) for x in (own["noise"], own["noisy_count"] - own["z"].sum("z_dim_0"))
    ]
    assert len({round(float(x[0, 0]), 9) for x in noises}) == 4


@pytest.mark.parametrize("per_chain", [False, True])
def test_the_start_of_a_summed_variable_sets_those_of_its_descendants(per_chain):
    with pm.Model(), pytensor.config.change_flags(mode="FAST_COMPILE"):
        z = pm.Categorical("z", [0.6, 0.4])
        pm.Normal("w", pm.Normal("x", pt.as_tensor([0.0, 100.0])[z]))
        options = (
            {"initvals": [{z: 1}, None], "chains": 2, "cores": 1} if per_chain else {"initvals": {"z": 1}}
        )
        posterior = sumout.pymc.sample(**BRIEF | options).posterior
    np.testing.assert_allclose(posterior["w"].mean("draw"), [100, 0][: 1 + per_chain], atol=10)


def test_variables_that_are_not_kept_are_not_stored():
    size, draws = 20_000, 500
    with pm.Model():
        x, z = pm.Normal("x"), pm.Bernoulli("z", 0.3)
        many = pm.Bernoulli("many", 0.25, shape=size)
        pm.Normal("y", x + 3 * z, 1, observed=2.0)
        pm.Deterministic("big", x * pt.arange(size))
        pm.Deterministic("big_z", z * x * pt.arange(size))
        pm.Deterministic("share", many.mean() + x + z)
        tracemalloc.start()
        posterior = sumout.pymc.sample(**BRIEF | {"draws": draws}, var_names=["x", "z", "share"]).posterior
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert list(posterior) == ["x", "z", "share"] and peak < 8 * draws * size / 2
    np.testing.assert_allclose(posterior["share"] - posterior["x"] - posterior["z"], 0.25, atol=0.02)


def test_options_are_checked_when_nothing_is_left_to_sample():
    with pm.Model():
        pm.Bernoulli("z", 0.3)
        with pytest.raises(TypeError, match="`chians` is not an option"):
            sumout.pymc.sample(chians=2)
        with pytest.warns(UserWarning, match="`callback` is not used"):
            sumout.pymc.sample(**BRIEF, callback=print)
