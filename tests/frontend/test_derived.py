"""Probabilities of the integers that a model computes from its discrete variables, against brute force."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import sumout.numpyro
import sumout.pymc
from tests.pymc.reference import BruteForce, point_of, trace_at


def population():
    with pm.Model(coords={"site": ["a", "b"]}) as model:
        old, new = pm.Binomial("old", 2, 0.6, dims="site"), pm.Bernoulli("new", 0.3, dims="site")
        total = pm.Deterministic("total", old + new, dims="site")
        pm.Binomial("seen", total, pm.Beta("p", 2, 2), observed=[1, 0], dims="site")
        pm.Deterministic("everywhere", total.sum())
        pm.Deterministic("is_empty", pt.eq(total, 0), dims="site")
        pm.Deterministic("sign", 2.0 * new - 1, dims="site")
        pm.Deterministic("rank", pt.argsort(pm.Normal("mean", shape=3))[old], dims="site")
        pm.Deterministic("half", old / 2)
        pm.Deterministic("odds", model["p"] / (1 - model["p"]))
    return model


def test_pymc_deterministics():
    model = population()
    point, exact = point_of(model), BruteForce(model, {"old": range(3), "new": range(2)})
    old, new = exact.stacked("old"), exact.stacked("new")
    wanted = {
        "new": new,
        "total": old + new,
        "everywhere": (old + new).sum(1),
        "is_empty": old + new == 0,
        "sign": 2 * new - 1,
        "rank": np.argsort(point["mean"])[old],
    }
    found = sumout.pymc.marginals(trace_at(model, point, 2), model, var_names=wanted, progressbar=False)
    assert set(found) == set(wanted) and found["total"].dims == ("chain", "draw", "site", "total_state")
    for name, values in wanted.items():
        np.testing.assert_array_equal(found[f"{name}_state"], np.unique(values))
        expected = np.tensordot(exact.weights(point), values[..., None] == np.unique(values), 1)
        np.testing.assert_allclose(found[name][0, 1], expected, atol=1e-12, err_msg=name)


def test_a_count_of_many_variables():
    with pm.Model() as model:
        pm.Deterministic("count", pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=100).sum())
    trace = trace_at(model, point_of(model))
    found = sumout.pymc.marginals(trace, model, var_names="count", progressbar=False)["count"]
    np.testing.assert_allclose(found[0, 0], stats.binom.pmf(range(101), 100, trace.posterior["p"].item()))


@pytest.mark.parametrize(("name", "problem"), [("half", "not whole numbers"), ("odds", "that reads one")])
def test_pymc_refuses_other_deterministics(name, problem):
    model = population()
    with pytest.raises(ValueError, match=problem):
        sumout.pymc.marginals(trace_at(model, point_of(model)), model, var_names=name, progressbar=False)


def counts(seen):
    with numpyro.plate("site", 2):
        old, new = numpyro.sample("old", dist.Binomial(2, 0.6)), numpyro.sample("new", dist.Bernoulli(0.6))
        total = numpyro.deterministic("total", old + new)
        numpyro.sample("seen", dist.Poisson(total + numpyro.sample("noise", dist.Exponential())), obs=seen)


def test_numpyro_deterministic_sites():
    seen, noise = jnp.array([2, 0]), np.array([0.3, 0.5])
    found = sumout.numpyro.marginals(counts, {"noise": noise}, seen, var_names="total", progress_bar=False)
    joint = stats.binom.pmf(range(4), 3, 0.6) * stats.poisson.pmf(seen[:, None], noise[:, None] + range(4))
    assert list(found) == ["total"]
    np.testing.assert_allclose(found["total"], joint / joint.sum(1, keepdims=True))


def test_a_numpyro_model_keeps_its_own_keywords():
    def named(var_names):
        numpyro.sample(var_names, dist.Bernoulli(0.25))

    np.testing.assert_allclose(sumout.numpyro.marginals(named, {}, var_names="z")["z"], [0.75, 0.25])
    with pytest.warns(UserWarning, match="`var_names` goes to the model"):
        assert list(sumout.numpyro.marginals(lambda **more: named(**more), {}, var_names="z")) == ["z"]
