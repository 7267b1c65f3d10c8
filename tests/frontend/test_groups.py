"""`log_likelihood(..., by=...)` in both front ends, against a sum by hand."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp

import sumout.numpyro
import sumout.pymc

SITES, P = np.array(["c", "a", "b"]), 0.4
SEEN, NOISE = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]]), np.array([0.3, -0.4, 1.2])
TRACE = xr.Dataset({"p": (("chain", "draw"), [[P, P]])})
BY_VISIT = stats.bernoulli.pmf(SEEN, P * np.arange(2)[:, None, None])


def scores(likelihood):
    """Sites share a good or bad year. `likelihood` has the axes (state, site)."""
    chance = np.array([[0.3], [0.8]])
    sites = np.log((1 - chance) * likelihood[0] + chance * likelihood[1])
    return logsumexp(sites.sum(1)) - logsumexp(sites.sum(1, keepdims=True) - sites, 0)


def occupancy(observe):
    with pm.Model(coords={"site": SITES, "visit": range(3)}) as model:
        observe(pm.Bernoulli("z", 0.3 + 0.5 * pm.Bernoulli("good", 0.5), dims="site"), pm.Uniform("p"))
    return model


def left_out(model, by, **options):
    return sumout.pymc.log_likelihood(TRACE, model, by=by, progressbar=False, **options)


def test_a_dim_leaves_out_all_the_variables_along_it():
    def observe(z, p):
        pm.Bernoulli("seen", z * p, observed=SEEN.T, dims=("visit", "site"))
        pm.Normal("noise", z, observed=NOISE, dims="site")
        pm.Normal("elsewhere", p, observed=[1.0, 2.0])

    model = occupancy(observe)
    found = left_out(model, "site")
    assert list(found) == ["seen+noise"] and list(found["site"].values) == list(SITES)
    expected = scores(BY_VISIT.prod(2) * stats.norm.pdf(NOISE, [[0], [1]]))
    np.testing.assert_allclose(found["seen+noise"][0, 1], expected)
    mixed = left_out(model, {"seen": "site", "noise": SITES})
    xr.testing.assert_allclose(mixed, found)
    with pytest.raises(ValueError, match="`elsewhere` do not lie along `site`"):
        left_out(model, "site", var_names="elsewhere")


def test_long_format():
    rows = np.random.default_rng(0).permutation(9)
    site = rows // 3
    model = occupancy(lambda z, p: pm.Bernoulli("seen", z[pm.Data("at", site)] * p, observed=SEEN.flat[rows]))
    expected = scores(BY_VISIT.prod(2))
    found = left_out(model, pd.Series(SITES[site], name="plot"))["seen"]
    np.testing.assert_allclose(found.sel(plot=SITES)[0, 0], expected)
    np.testing.assert_allclose(left_out(model, "at")["seen"].sel(at=[0, 1, 2])[0, 0], expected)
    for by, problem in [
        ("site", "array with the label of each row"),
        ("plot", "no dim or data"),
        (site[1:], r"labels of shape \(8,\)"),
        (np.where(site, site, np.nan), "none missing"),
        ([None, *SITES[site[1:]]], "none missing"),
    ]:
        with pytest.raises(ValueError, match=problem):
            left_out(model, by)


def test_missing_visits_and_arviz():
    is_missing = np.array([[0, 0, 1], [1, 0, 0], [0, 0, 0]], bool)
    seen = np.ma.masked_array(SEEN, is_missing)
    with pytest.warns(pm.exceptions.ImputationWarning):
        model = occupancy(
            lambda z, p: pm.Bernoulli("seen", z[:, None] * p, observed=seen, dims=("site", "visit"))
        )
    draws = xr.Dataset({"p": (("chain", "draw"), np.linspace(P, P + 0.05, 100).reshape(2, 50))})
    trace = sumout.pymc.log_likelihood(xr.DataTree.from_dict({"posterior": draws}), model, by="site")
    expected = scores(np.where(is_missing, 1, BY_VISIT).prod(2))
    np.testing.assert_allclose(trace.log_likelihood["seen_observed"][0, 0], expected)
    assert az.loo(trace, pointwise=True).elpd_i.dims == ("site",)


def yearly(seen):
    p, good = numpyro.sample("p", dist.Uniform()), numpyro.sample("good", dist.Bernoulli(0.5))

    def step(chance, seen):
        with numpyro.plate("site", 3):
            z = numpyro.sample("z", dist.Bernoulli(chance))
            numpyro.sample("seen", dist.Bernoulli(z * p), obs=seen)
        return 1.0 * z, None

    scan(step, jnp.full(3, 0.3 + 0.5 * good), seen)


@pytest.mark.parametrize("by", ["site", {"seen": np.arange(3)[None]}], ids=["plate", "labels"])
def test_numpyro_sites_with_a_chain_each(by):
    found = sumout.numpyro.log_likelihood(yearly, {"p": np.full(2, P)}, SEEN.T, by=by, progress_bar=False)
    np.testing.assert_allclose(found["seen"], np.tile(scores(BY_VISIT.prod(2)), (2, 1)))


def test_numpyro_names_the_plates():
    with pytest.raises(ValueError, match=r"in no plate `plot`: its plates are \['site'\]"):
        sumout.numpyro.log_likelihood(yearly, {"p": P}, SEEN.T, by="plot")
