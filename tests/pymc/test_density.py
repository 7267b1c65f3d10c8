"""The marginal model's density and its derivatives, against brute force."""

import gc

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.blocking import DictToArrayBijection
from pymc.model.transform.optimization import freeze_dims_and_data
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph

import sumout
import sumout.pymc
from tests.pymc import models
from tests.pymc.reference import PYTHON, BruteForce, compiled, point_of


def logp_and_gradient(model, point):
    if not model.continuous_value_vars:
        return compiled(model, model.logp())(point), np.zeros(0)
    return compiled(model, [model.logp(), model.dlogp()])(point)


def assert_matches_brute_force(model, marginal, values):
    point, exact = point_of(model, list(values)), BruteForce(model, values)
    value, gradient = logp_and_gradient(marginal, point)
    np.testing.assert_allclose(value, exact.total(point), rtol=1e-9)
    rng = np.random.default_rng(1)
    direction = {x.name: rng.normal(size=point[x.name].shape) for x in marginal.continuous_value_vars}
    ahead, behind = (
        exact.total(point | {name: point[name] + step * x for name, x in direction.items()})
        for step in (1e-5, -1e-5)
    )
    slope = gradient @ np.concatenate([[], *direction.values()], axis=None)
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-5, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("build", models.MODELS)
def test_value_and_gradient(build):
    model, values = build()
    marginal = sumout.pymc.marginalize(model)
    assert not marginal.discrete_value_vars
    assert_matches_brute_force(model, marginal, values)


def test_nested_checks_do_not_couple_rows():
    model, _ = models.nested_checks(300)
    assert sumout.pymc.marginalize(model, memory_budget=2**20).free_RVs[0].name == "sigma"


@pytest.mark.parametrize("name", ["total", "marked"])
def test_some_variables_only(name):
    model, values = models.nested_counts()
    marginal = sumout.pymc.marginalize(model, name)
    assert len(marginal.discrete_value_vars) == 2
    assert_matches_brute_force(model, marginal, {name: values[name]})


@pytest.mark.parametrize("values", [range(2, 7), [9, 2, 4]])
def test_given_support(values):
    with pm.Model() as model:
        n = pm.Poisson("n", pm.HalfNormal("rate", 5))
        seen = pm.Binomial("seen", n, 0.5)
        pm.Normal("y", seen, observed=2.0)
    marginal = sumout.pymc.marginalize(model, support={"n": values})
    assert_matches_brute_force(model, marginal, {"n": values, "seen": range(10)})


def test_nan_outside_a_variables_own_bounds_is_harmless():
    def build(floor):
        with pm.Model() as model:
            n = pm.DiscreteUniform("n", 0, 3)
            k = pm.DiscreteUniform("k", 0, n)
            pm.Potential("rest", pm.Normal("b") * pt.sqrt(pt.maximum(n - k, floor)))
        return model

    assert_matches_brute_force(build(0), sumout.pymc.marginalize(build(-9)), {"n": range(4), "k": range(4)})


def test_hessian():
    model, _ = models.occupancy()
    marginal, point = sumout.pymc.marginalize(model), point_of(model)
    hessian = compiled(marginal, marginal.d2logp(negate_output=False))(point)
    gradient, flat = compiled(marginal, marginal.dlogp()), DictToArrayBijection.map(point)

    def at(step):
        return gradient(DictToArrayBijection.rmap(flat._replace(data=flat.data + step)))

    np.testing.assert_allclose(hessian, [(at(h) - at(-h)) / 2e-5 for h in 1e-5 * np.eye(2)], rtol=1e-6)


def test_changed_data_give_the_new_answer():
    model, values = models.occupancy()
    marginal, point = sumout.pymc.marginalize(model), point_of(model)
    logp = compiled(marginal, marginal.logp())
    before = logp(point)
    pm.set_data({"site": [0, 1, 1, 2, 2], "seen": [1, 0, 1, 0, 0]}, marginal)
    np.testing.assert_allclose(logp(point), BruteForce(model, values).total(point))
    pm.set_data({"site": [2, 1], "seen": [1, 1]}, model)
    np.testing.assert_allclose(logp(point), BruteForce(model, values).total(point))
    pm.set_data({"site": [0, 0, 1, 2, 2], "seen": [1, 0, 0, 0, 0]}, model)
    assert logp(point) == before


def test_changed_data_change_sizes_and_supports():
    with pm.Model(coords={"row": [0]}) as model:
        top = pm.Data("top", [2], dims="row")
        pm.Potential("tilt", pm.Normal("b") * pm.DiscreteUniform("k", 0, top, dims="row"))
    marginal = sumout.pymc.marginalize(model)
    logp, point = compiled(marginal, marginal.logp()), point_of(model)
    pm.set_data({"top": [1, 4]}, marginal, coords={"row": [0, 1]})
    np.testing.assert_allclose(logp(point), BruteForce(model, {"k": range(5)}).total(point))


def test_names_dims_transforms_and_starts_are_kept():
    model, _ = models.mixture()
    names, start = list(model.named_vars), model.initial_point()
    marginal = sumout.pymc.marginalize(model)
    assert type(marginal) is pm.Model
    assert list(marginal.named_vars) == ["y_data", "mu", "sigma", "gap", "y", "summed_out(z, y)"]
    assert [x.name for x in marginal.value_vars] == ["mu", "sigma_log__"]
    assert marginal.named_vars_to_dims == {"y_data": ("row",), "mu": ("kind",), "y": ("row",)}
    assert marginal.coords == model.coords
    np.testing.assert_equal(marginal.initial_point(), {name: start[name] for name in ("mu", "sigma_log__")})
    assert [x.name for x in model.named_vars.values()] == names
    assert "y ~ Normal" in marginal.str_repr()


def test_start_of_a_child_follows_the_start_of_the_summed_variable():
    model, _ = models.continuous_child()
    marginal = sumout.pymc.marginalize(model)
    assert marginal.initial_point().keys() == {"mu", "x_interval__"}
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3, shape=3, initval=np.array([1, 0, 1]))
        pm.Normal("x", 10 * z + pm.DiscreteUniform("k", 0, 4 + z))
    np.testing.assert_equal(sumout.pymc.marginalize(model).initial_point(), {"x": model.initial_point()["x"]})


def test_forward_draws_still_follow_the_story():
    with pm.Model() as model:
        pm.Normal("y", 100 * pm.Bernoulli("z", 0.25), observed=0)
    draws = pm.draw(sumout.pymc.marginalize(model)["y"], 1000, random_seed=0, mode="FAST_COMPILE")
    assert abs((draws > 50).mean() - 0.25) < 0.05


def test_unchecked_bounds():
    with pm.Model(check_bounds=False) as model:
        z = pm.Categorical("z", pm.HalfNormal("weights", shape=2))
        pm.Normal("y", z, observed=0.3)
    assert_matches_brute_force(model, sumout.pymc.marginalize(model), {"z": range(2)})


def test_pickled_model():
    model, values = models.occupancy()
    assert_matches_brute_force(
        model, cloudpickle.loads(cloudpickle.dumps(sumout.pymc.marginalize(model))), values
    )


@pytest.mark.parametrize("lags", [1, 2])
def test_discrete_markov_chain(lags):
    extras = pytest.importorskip("pymc_extras.distributions")
    with pm.Model() as model:
        move = pm.math.softmax(pm.Normal("move", shape=(2,) * (lags + 1)), axis=-1)
        first = pm.Bernoulli.dist(0.3)
        z = extras.DiscreteMarkovChain(
            "z", P=move, init_dist=first, n_lags=lags, shape=4, initval=np.zeros(4, int)
        )
        pm.Normal("y", z, observed=[0.1, 1.2, 0.8, -0.3])
    assert_matches_brute_force(model, sumout.pymc.marginalize(model), {"z": range(2)})


def test_model_without_discrete_variables():
    with pm.Model() as model:
        pm.Normal("y", pm.HalfNormal("x"), observed=1)
    assert_matches_brute_force(model, sumout.pymc.marginalize(model), {})


def test_changed_sparse_data():
    model, values = models.sparse_data()
    marginal = sumout.pymc.marginalize(model)
    (design,) = marginal.potentials[0].owner.inputs[1:]
    design.set_value(2 * design.get_value())
    assert_matches_brute_force(model, marginal, values)


@pytest.mark.parametrize("hold", [lambda name, x: x, pm.Data])
def test_observations_replaced_afterwards_are_refused_but_copies_work(hold):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * pm.Bernoulli("z", 0.4), observed=hold("data", models.Y))
    marginal = sumout.pymc.marginalize(model)
    with pytest.raises(sumout.errors.SumoutError, match="to the original model"):
        pm.observe(marginal, {"y": models.Y + 1}).logp()
    assert_matches_brute_force(model, freeze_dims_and_data(marginal.copy()), {"z": range(2)})


def test_vectorized_on_the_default_backend():
    model, _ = models.multivariate()
    marginal, points = sumout.pymc.marginalize(model), np.array([0.5, 2.0])
    total, shared, batch = marginal.potentials[0], marginal["shared"], pt.vector()
    batched = vectorize_graph(total, {shared: batch, marginal["mu"]: pt.constant(np.eye(2))})
    function = pytensor.function([batch], batched, mode="NUMBA")
    gc.collect()
    one_by_one = [total.eval({shared: x, marginal["mu"]: np.eye(2)}, mode=PYTHON) for x in points]
    np.testing.assert_allclose(function(points), one_by_one)


def test_a_deterministic_replaced_afterwards_is_refused_and_otherwise_costs_nothing():
    with pm.Model() as model:
        slope = pm.Deterministic("slope", pt.exp(pm.Normal("b")) * pm.Data("x", models.Y))
        pm.Normal("y", pm.Deterministic("mean", 1 + slope) * pm.Bernoulli("z", 0.4), observed=models.Y)
    marginal = sumout.pymc.marginalize(model)
    assert_matches_brute_force(model, marginal, {"z": range(2)})
    function = marginal.compile_fn([marginal.logp(), marginal.dlogp()], mode=Mode("py", "fast_run"))
    assert "replaced" not in pytensor.dprint(function.f, file="str")
    replaced = pm.do(marginal, {"slope": np.ones(3)})
    with pytest.raises(ValueError, match="`slope` was replaced"):
        compiled(replaced, replaced.logp())({"b": 0.3})


def test_pymc_does_not_search_the_summed_variables_for_densities(monkeypatch):
    """It would take time that doubles with each stack of earlier variables."""
    with pm.Model() as model:
        z = [pm.Bernoulli("z0", pm.Beta("p", 1, 1))]
        z.append(pm.Bernoulli("z1", 0.5 * z[0] + 0.2))
        pm.Normal("y", pm.math.stack(z), observed=[0.1, 0.8])
    marginal = sumout.pymc.marginalize(model)
    monkeypatch.setattr("pymc.logprob.tensor.assume_valued_outputs", lambda _: pytest.fail("It searched."))
    assert marginal.logp().ndim == 0
