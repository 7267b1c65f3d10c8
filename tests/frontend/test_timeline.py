"""Filtering and one-step-ahead scores in both front ends, against sums over all paths."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp, softmax

import sumout.numpyro
import sumout.pymc

RNG = np.random.default_rng(0)
STEPS, A = 4, 0.9
Y = RNG.normal(size=(STEPS, 2))
MOVE, TILT = RNG.dirichlet([2, 2], (2, 2)), RNG.normal(size=(2, 2))
TRACE = xr.Dataset({"a": (("chain", "draw"), [[A]])})
QUIET = {"progressbar": False}


class Paths:
    """Every state of binary `z` of (steps, series) and of a label, under a prior and terms like `z`."""

    def __init__(self, prior, terms, series=1):
        rows = np.array(list(itertools.product(range(2), repeat=STEPS * series + 1)))
        self.z, self.label = rows[:, 1:].reshape(-1, STEPS, series), rows[:, :1, None]
        self.prior = prior(self.z, self.label).sum((1, 2))
        self.terms = terms(self.z, self.label)

    def given(self, steps):
        return self.prior + self.terms[:, :steps].sum((1, 2))

    def filtered(self):
        p = np.stack([softmax(self.given(t + 1)) @ self.z[:, t] for t in range(STEPS)])
        return np.stack([1 - p, p], -1).squeeze()

    def scores(self):
        past = np.stack([self.given(t) for t in range(STEPS)], 1)[..., None]
        return (logsumexp(past + self.terms, 0) - logsumexp(past, 0)).squeeze()

    def joint_scores(self):
        return np.diff([logsumexp(self.given(t)) for t in range(STEPS + 1)])


def lagged(x, lag=1):
    """Along the last axis but one, after zeros."""
    return np.concatenate([np.zeros_like(x[..., :lag, :]), x[..., :-lag, :]], -2)


def moves(z, label):
    return np.log(MOVE[label, lagged(z), z])


def plain_moves(z, _):
    return moves(z, 0)


def emissions(z, _):
    return stats.norm.logpdf(Y[:, : z.shape[-1]], A * z)


def switching(z, _):
    return stats.norm.logpdf(Y, A * z * lagged(Y) + z)


def assert_close(got, want):
    np.testing.assert_allclose(np.squeeze(got), want, atol=1e-10)


def yearly(label=0, shape=()):
    z = [np.zeros(shape, int)]
    for t in range(STEPS):
        z.append(pm.Categorical(f"z{t}", pt.as_tensor(MOVE)[label, z[-1]]))
    return pm.Deterministic("z", pt.stack(z[1:]), dims=("year", "site")[: 1 + len(shape)])


def new_model():
    return pm.Model(coords={"year": range(2000, 2000 + STEPS), "site": ["a", "b"]})


def test_pymc_autoregressions_that_share_a_label():
    with new_model() as model:
        z = yearly(pm.Bernoulli("label", 0.5), (2,))
        pm.Normal("y", (pm.Normal("a") * z * lagged(Y) + z).T, observed=Y.T, dims=("site", "year"))
    paths = Paths(moves, switching, 2)
    found = sumout.pymc.filtered(TRACE, model, dim="year", var_names=["z", "label"], **QUIET)
    assert found["z"].dims == ("chain", "draw", "year", "site", "z_state")
    assert_close(found["z"], paths.filtered())
    assert_close(found["label"][..., 1], softmax(paths.given(STEPS)) @ paths.label.ravel())
    assert_close(sumout.pymc.log_likelihood(TRACE, model, given_past="year", **QUIET)["y"], paths.scores().T)
    by_year = sumout.pymc.log_likelihood(TRACE, model, given_past="year", by="year", **QUIET)["y"]
    assert by_year.dims == ("chain", "draw", "year")
    assert_close(by_year, paths.joint_scores())


def test_pymc_missing_observations_and_a_prior_that_does_not_sum_to_one():
    is_missing = np.arange(STEPS) == 1
    with new_model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        z = pm.Bernoulli("z", 0.5, dims="year")
        pm.Potential("tilt", pt.as_tensor(TILT)[z[:-1], z[1:]].sum())
        pm.Normal("y", pm.Normal("a") * z, observed=np.where(is_missing, np.nan, Y[:, 0]), dims="year")
    paths = Paths(lambda z, _: TILT[z[:, :-1], z[:, 1:]], lambda z, _: emissions(z, _) * ~is_missing[:, None])
    trace = TRACE.assign(y_unobserved=(("chain", "draw", "missing"), [[[5.0]]]))
    assert_close(sumout.pymc.filtered(trace, model, dim="year", **QUIET)["z"], paths.filtered())
    scores = sumout.pymc.log_likelihood(trace, model, given_past="year", **QUIET)["y_observed"]
    assert_close(scores, paths.scores()[~is_missing])


def test_pymc_observations_without_the_dim_follow_their_variables():
    with new_model() as model:
        z, a = yearly(), pm.Normal("a")
        for t in range(STEPS):
            pm.Normal(f"y{t}", a * z[t], observed=Y[t, 0])
    found = sumout.pymc.filtered(TRACE, model, dim="year", var_names="z", **QUIET)["z"]
    assert_close(found, Paths(plain_moves, emissions).filtered())
    with pytest.raises(ValueError, match="stack them"):
        sumout.pymc.filtered(TRACE, model, dim="year", **QUIET)


def test_pymc_refusals():
    with new_model() as model:
        z = pm.Bernoulli("z", 0.5, dims="year")
        pm.MvNormal("y", pm.Normal("a") * z, np.eye(STEPS) + 1, observed=Y[:, 0], dims="year")
    with pytest.raises(sumout.SumoutError, match="one log density for all"):
        sumout.pymc.filtered(TRACE, model, dim="year", **QUIET)
    with pytest.raises(ValueError, match="must name a dim"):
        sumout.pymc.log_likelihood(TRACE, model, given_past="month", **QUIET)
    with new_model() as model:
        z = pm.Bernoulli("z", 0.5, dims="year")
        pm.Potential("y", pm.logp(pm.Normal.dist(pm.Normal("a") * z), Y[:, 0]).sum())
    with pytest.raises(sumout.SumoutError, match="no observation"):
        sumout.pymc.filtered(TRACE, model, dim="year", **QUIET)


def series(y):
    a, label = numpyro.sample("a", dist.Normal()), numpyro.sample("label", dist.Bernoulli(0.5))

    def step(before, value):
        with numpyro.plate("site", 2):
            z = numpyro.sample("z", dist.Categorical(jnp.asarray(MOVE)[label, before[0]]))
            return (z, numpyro.sample("y", dist.Normal(a * z * before[1] + z), obs=value)), None

    scan(step, (jnp.zeros(2, int), jnp.zeros(2)), y)


def ask(function, model, *args, **kwargs):
    return function(model, {"a": A}, *args, progress_bar=False, **kwargs)


def test_numpyro_autoregressions_that_share_a_label():
    paths = Paths(moves, switching, 2)
    assert_close(ask(sumout.numpyro.filtered, series, Y)["z"], paths.filtered())
    assert_close(ask(sumout.numpyro.log_likelihood, series, Y, given_past=True)["y"], paths.scores())
    by_site = ask(sumout.numpyro.log_likelihood, series, Y, given_past=True, by="site")["y"]
    assert_close(by_site, paths.scores().sum(0))


def test_numpyro_second_order_chain_in_reverse_with_missing_observations():
    is_seen = np.arange(STEPS) != 2

    def model(y, seen):
        def step(before, x):
            z = numpyro.sample("z", dist.Categorical(jnp.asarray(MOVE)[before]))
            numpyro.sample("y", dist.Normal(A * z), obs=x[0], obs_mask=x[1])
            return (before[1], z), None

        scan(step, (0, 0), (y, seen), reverse=True)

    paths = Paths(lambda z, _: moves(z, lagged(z, 2)), lambda z, _: emissions(z, _) * is_seen[:, None])
    given = model, {"y_unobserved": np.full(STEPS, 5.0)}, Y[::-1, 0], is_seen[::-1]
    assert_close(sumout.numpyro.filtered(*given, progress_bar=False)["z"], paths.filtered())
    scores = sumout.numpyro.log_likelihood(*given, given_past=True, progress_bar=False)
    assert_close(scores["y_observed"], paths.scores()[::-1])


def test_numpyro_first_step_apart_and_observations_after_the_scan():
    def model(y):
        def step(before, _):
            name, before = ("first", 0) if before is None else ("z", before)
            z = numpyro.sample(name, dist.Categorical(jnp.asarray(MOVE)[0, before]))
            return z, z

        numpyro.sample("y", dist.Normal(A * scan(step, None, None, STEPS)[1]), obs=y)

    paths, found = Paths(plain_moves, emissions), ask(sumout.numpyro.filtered, model, Y[:, 0])
    assert_close(np.concatenate([found["first"], found["z"]]), paths.filtered())
    assert_close(ask(sumout.numpyro.log_likelihood, model, Y[:, 0], given_past=True)["y"], paths.scores())


def test_numpyro_refusals():
    def model(y, in_scan):
        draw = lambda *_: (None, numpyro.sample("z", dist.Bernoulli(0.5).expand([] if in_scan else [STEPS])))
        z = (scan(draw, None, y) if in_scan else draw())[1]
        numpyro.sample("y", dist.Normal(z).to_event(), obs=y)

    with pytest.raises(ValueError, match="as a scan"):
        ask(sumout.numpyro.filtered, model, Y[:, 0], False)
    with pytest.raises(sumout.SumoutError, match="several steps"):
        ask(sumout.numpyro.filtered, model, Y[:, 0], True)
    with pytest.raises(TypeError, match="must be True"):
        ask(sumout.numpyro.log_likelihood, series, Y, given_past="year")


def test_counts_without_bounds_are_filtered_in_a_range_that_holds_each_step():
    # The last count rules out all but small populations, which the first leaves open.
    seen, chance, values = np.array([1, 2]), np.array([0.005, 0.99]), np.arange(600)
    terms = stats.binom.logpmf(seen[:, None], values, chance[:, None])
    want = softmax(stats.geom.logpmf(values + 1, 0.06) + terms.cumsum(0), 1)

    def in_numpyro():
        n = numpyro.sample("n", dist.Geometric(0.06))

        def step(_, x):
            numpyro.sample("y", dist.Binomial(numpyro.deterministic("now", n + 0 * x[0]), x[1]), obs=x[0])
            return None, None

        scan(step, None, (seen, chance))

    with pm.Model(coords={"t": range(2)}) as model:
        now = pm.Deterministic("now", (pm.Geometric("n", 0.06) - 1) * np.ones(2, int), dims="t")
        pm.Binomial("y", now, chance, observed=seen, dims="t")
    for got in (
        sumout.pymc.filtered(TRACE, model, dim="t", var_names="now", **QUIET)["now"].values[0, 0],
        sumout.numpyro.filtered(in_numpyro, {}, var_names="now", progress_bar=False)["now"],
    ):
        assert_close(got[:, :400], want[:, :400])


def test_counts_that_nothing_observed_reads_do_not_count():
    def in_numpyro():
        def step(z, y):
            z = numpyro.sample("z", dist.Categorical(jnp.asarray(MOVE[0])[z]))
            numpyro.sample("hatched", dist.Binomial(numpyro.sample("eggs", dist.Poisson(1.0 + z)), 0.5))
            numpyro.sample("y", dist.Normal(A * z), obs=y)
            return z, None

        scan(step, 0, Y[:, 0])

    with new_model() as model:
        z = yearly()
        pm.Binomial("hatched", pm.Poisson("eggs", 1 + z, dims="year"), 0.5, dims="year")
        pm.Normal("y", A * z, observed=Y[:, 0], dims="year")
    want = Paths(plain_moves, emissions)
    assert_close(sumout.numpyro.filtered(in_numpyro, {}, progress_bar=False)["z"], want.filtered())
    assert_close(sumout.pymc.log_likelihood(TRACE, model, given_past="year", **QUIET)["y"], want.scores())
    with pytest.warns(UserWarning, match="z0 stay at their draws"):
        sumout.pymc.log_likelihood(TRACE.assign(z0=TRACE.a > 0), model, given_past="year", **QUIET)
    # A variable's parents are summed out too, if the trace lacks them.
    last = sumout.pymc.marginals(TRACE, model, var_names=f"z{STEPS - 1}", **QUIET)
    assert_close(last[f"z{STEPS - 1}"], want.filtered()[-1])
