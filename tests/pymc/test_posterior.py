"""`recover`, `marginals`, `mode` and `log_likelihood`, against brute force."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import sumout
from sumout.pymc import log_likelihood, marginalize, marginals, mode, recover
from tests.pymc import models
from tests.pymc.reference import BruteForce, point_of, trace_at


def test_recover_draws_jointly_and_adds_deterministics():
    model, values = models.mixture()
    point, exact = point_of(model), BruteForce(model, values)
    trace = trace_at(model, point, draws=1500, chains=2)
    posterior = recover(trace, model=model, random_seed=0, progressbar=False).posterior
    z = posterior["z"].values
    frequencies = [(z == state).all(-1).mean() for state in exact.stacked("z")]
    np.testing.assert_allclose(frequencies, exact.weights(point), atol=0.03)
    assert posterior["z"].dims == posterior["centre"].dims == ("chain", "draw", "row")
    assert list(posterior["row"].values) == ["a", "b", "c"]
    np.testing.assert_array_equal(posterior["centre"], point["mu"][z])
    np.testing.assert_array_equal(posterior["count"], z.sum(-1))
    assert "z" not in trace.posterior


def test_seeds_thinned_traces_and_shapes_that_depend_on_a_draw():
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("p", 2, 2), shape=20)
        pm.Deterministic("chosen", pt.arange(20)[pt.eq(z, 1)][-1])
    posterior = trace_at(model, point_of(model), draws=10).posterior.to_dataset().isel(draw=slice(1, None, 3))
    first, again = (recover(posterior, model, 1, progressbar=False) for _ in range(2))
    xr.testing.assert_equal(first, again)
    assert list(first["draw"].values) == [1, 4, 7]
    assert len(np.unique(first["z"].values[0], axis=0)) == 3
    np.testing.assert_array_equal(first["chosen"], (first["z"].values * np.arange(20)).max(-1))


def test_imputed_values_join_the_observed_ones():
    model, _ = models.imputed()
    posterior = recover(trace_at(model, point_of(model), draws=20), model, 0, progressbar=False).posterior
    np.testing.assert_array_equal(posterior["x"][..., 1:], posterior["x_unobserved"])
    assert (posterior["x"][..., 0] == 1).all()


def test_marginals_and_mode():
    model, values = models.two_change_points()
    point, exact = point_of(model), BruteForce(model, values)
    trace, weights = trace_at(model, point, draws=2), exact.weights(point)
    found, best = marginals(trace, model, progressbar=False), mode(trace, model, progressbar=False)
    for name, own in values.items():
        assert list(found[f"{name}_state"].values) == list(own)
        np.testing.assert_allclose(
            found[name][0, 1], weights @ (exact.stacked(name)[:, None] == own), atol=1e-12
        )
        assert best[name][0, 1] == exact.states[weights.argmax()][name]


def test_variables_that_the_trace_has_are_conditioned_on():
    model, values = models.nested_counts()
    point = point_of(model, ["marked"]) | {"total": np.array(3), "caught": np.array(1)}
    found = marginals(trace_at(model, point), model, progressbar=False)
    assert list(found) == ["marked"]
    np.testing.assert_allclose(
        found["marked"][0, 0], BruteForce(model, {"marked": values["marked"]}).weights(point)
    )


def test_labels_for_new_data():
    model, _ = models.mixture()
    point = point_of(model)
    trace = recover(trace_at(model, point), model, progressbar=False)
    pm.set_data({"y_data": [40.0, -40.0]}, model, coords={"row": ["d", "e"]})
    posterior = recover(trace, model, progressbar=False).posterior
    assert posterior["z"].sel(row=["d", "e"]).values.tolist() == [[[1, 0]]]


@pytest.mark.parametrize("build", [models.occupancy, models.chain_by_scan, models.bounds_by_element])
def test_log_likelihood(build):
    model, values = build()
    point = point_of(model)
    found = log_likelihood(trace_at(model, point, draws=2), model, progressbar=False).log_likelihood
    np.testing.assert_allclose(found["y"][0, 1], BruteForce(model, values).leave_one_out(point, "y"))


def test_log_likelihood_of_observations_that_read_no_discrete_variable():
    model, values = models.imputed()
    with model:
        model.add_coord("pair", [0, 1])
        pm.Normal("other", model["b"], observed=[0.1, 0.2], dims="pair")
    point, exact = point_of(model), BruteForce(model, values)
    with pytest.raises(
        sumout.SumoutError, match=r"`x_observed`.* feed .*var_names=\['y_observed', 'other'\]"
    ):
        log_likelihood(trace_at(model, point), model)
    found = log_likelihood(trace_at(model, point), model, var_names=["y", "other"], progressbar=False)
    assert found.log_likelihood["other"].dims == ("chain", "draw", "pair")
    for name in ("y_observed", "other"):
        np.testing.assert_allclose(found.log_likelihood[name][0, 0], exact.leave_one_out(point, name))


def _from_data(series, mean):
    data = pm.Data("series", series)
    pm.Normal("y", mean * data[:-1], observed=data[1:])


def _from_lagged_array(series, mean):
    pm.Normal("y", mean * series[:-1], observed=series[1:])


def _from_binary_array(series, mean):
    flags = (series > 0).astype(int)
    pm.Bernoulli("y", logit_p=pt.stack([-mean, mean])[flags[:-1]], observed=flags[1:])


def _from_centred_slice(series, mean):
    flags = (series > 0).astype(int)
    pm.Bernoulli("y", logit_p=mean * pm.Data("centred", flags - 0.5)[:-1], observed=flags[1:])


def _from_ar(series, mean):
    pm.AR("y", [mean], init_dist=pm.Normal.dist(), observed=series)


def _from_scan(series, mean):
    def walk(mean, size):
        def step(rng, last, mean):
            return pm.Normal.dist(mean * last, rng=rng, return_next_rng=True)

        start = [pt.random.shared_rng(seed=0), pt.zeros(())]
        return pytensor.scan(step, None, start, [mean], n_steps=len(series), return_updates=False)[1]

    pm.CustomDist("y", mean, dist=walk, observed=series)


@pytest.mark.parametrize(
    "observe", [_from_data, _from_lagged_array, _from_binary_array, _from_centred_slice, _from_ar, _from_scan]
)
def test_autoregressions_are_not_leave_one_out(observe):
    with pm.Model() as model:
        observe(np.random.default_rng(0).normal(size=12), pm.Normal("rho") * pm.Bernoulli("z", 0.5))
    with pytest.raises(sumout.SumoutError, match=r"observations of `y`.*does not leave it out"):
        log_likelihood(trace_at(model, {"rho": np.array(0.5)}), model)


def test_a_draw_without_a_posterior_names_the_term():
    model, _ = models.occupancy()
    trace = trace_at(model, point_of(model), draws=2)
    pm.set_data({"seen": [2, 0, 0, 0, 0]}, model)
    with pytest.raises(
        sumout.ImpossibleModelError, match=r"chain 0, draw 0: `y` \(models.py:\d+\) has log density -inf"
    ):
        recover(trace, model, progressbar=False)


def test_a_trace_that_does_not_fit():
    model, _ = models.mixture()
    trace = trace_at(model, point_of(model))
    with pytest.raises(ValueError, match="no draws of `sigma`"):
        recover(trace.posterior.to_dataset().drop_vars("sigma"), model)
    with pytest.raises(ValueError, match="`mu` has a length of 1 along `kind` in the trace, but of 2"):
        recover(trace.isel(kind=[0]), model)
    with pytest.raises(ValueError, match=r"`mu` has shape \(2,\) in the model, but \(1,\)"):
        recover(trace.posterior.to_dataset().isel(kind=[0]).drop_vars("kind"), model)
    with pytest.raises(ValueError, match="`chain` and `draw`"):
        recover(trace.isel(chain=0), model)
    with pytest.raises(TypeError, match="`trace` must be"):
        recover({"mu": 0}, model)
    with pytest.raises(ValueError, match="original"):
        recover(trace, marginalize(model))


def test_a_longer_model_says_what_to_drop_from_the_trace():
    with pm.Model(coords={"year": range(9)}) as model:
        pm.Bernoulli("z", pm.Beta("p", 1, 1), dims="year")
    trace = xr.Dataset({"p": (("chain", "draw"), [[0.5]]), "old": (("chain", "draw", "year"), [[[0] * 8]])})
    with pytest.raises(ValueError, match=r"length of 8 along `year` .* of 9 .*drop_vars\(\['old'\]\)"):
        recover(trace.assign_coords(year=range(8)), model, progressbar=False)


def test_draws_are_matched_to_the_model_by_their_labels():
    model, _ = models.mixture()
    posterior = trace_at(model, point_of(model)).posterior.to_dataset()
    expected, found = (marginals(x, model, progressbar=False) for x in (posterior, posterior.sortby("kind")))
    xr.testing.assert_equal(found, expected)
    with pytest.raises(ValueError, match="`mu` has the label 'other' along `kind`"):
        marginals(posterior.assign_coords(kind=["low", "other"]), model, progressbar=False)


def test_log_likelihood_beside_sparse_data():
    model, values = models.sparse_data()
    point = point_of(model)
    found = log_likelihood(trace_at(model, point), model, progressbar=False).log_likelihood["y"]
    np.testing.assert_allclose(found[0, 0], BruteForce(model, values).leave_one_out(point, "y"))


def test_log_likelihood_with_a_scale_for_each_row():
    y = np.random.default_rng(0).normal(size=(60, 2))
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", shape=2)
        pm.Normal("y", 0, sigma[pm.Bernoulli("z", 0.5, shape=len(y))][:, None], observed=y)
    point = point_of(model)
    each = stats.norm.pdf(y, 0, np.exp(point["sigma_log__"])[:, None, None])
    expected = np.log(each.prod(-1, keepdims=True).sum(0) / each[..., ::-1].sum(0))
    found = log_likelihood(trace_at(model, point), model, progressbar=False).log_likelihood["y"]
    np.testing.assert_allclose(found[0, 0], expected)
