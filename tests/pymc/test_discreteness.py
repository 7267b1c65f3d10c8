"""Variables that are discrete in spite of their dtype, are left free, or are summed out in two goes."""

import functools
import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import sumout
from sumout.pymc import marginalize, marginals
from tests.pymc.reference import BruteForce, compiled, point_of, trace_at

TABLE = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])


def logp(model, point):
    return compiled(model, model.logp())(point)


def short_geometric(p):
    return pm.Truncated.dist(pm.Geometric.dist(p), upper=4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pm.Censored("z", pm.Poisson.dist(3), lower=None, upper=5.0),
        lambda: pm.Censored("z", short_geometric(0.3), lower=2.0, upper=None),
        lambda: pm.Mixture(
            "z", [0.5, 0.5], [short_geometric(0.3), short_geometric(0.6)], default_transform=None
        ),
        lambda: pm.Mixture("z", [0.4, 0.6], [pm.DiracDelta.dist(1.0), pm.DiracDelta.dist(4.0)]),
        lambda: pm.CustomDist("z", 0.3, dist=lambda p, size: pt.floor(pm.Uniform.dist(p, 4.5, size=size))),
    ],
)
def test_a_discrete_variable_with_a_floating_dtype(make):
    with pm.Model() as model:
        pm.Normal("y", make(), 1, observed=2.0)
    marginal = marginalize(model)
    assert not marginal.free_RVs
    np.testing.assert_allclose(logp(marginal, {}), BruteForce(model, {"z": np.arange(6.0)}).total({}))


def test_values_that_are_not_whole_are_refused_and_continuous_ones_left():
    with pm.Model() as model:
        pm.Censored(
            "x", pm.Normal.dist(pm.Bernoulli("z", 0.5)), lower=None, upper=5.0, default_transform=None
        )
        pm.HurdleGamma("amount", 0.5, 2, 2, default_transform=None)
        pm.GaussianRandomWalk("walk", init_dist=pm.Normal.dist(), steps=2)
        pm.AR("ar", [0.5], init_dist=pm.Normal.dist(), steps=2)
        pm.Wald("late", functools.reduce(lambda x, _: pt.sqrt(1 + x), range(1000), pm.Gamma("g", 2, 2)), 1)
        pm.Censored("k", pm.Poisson.dist(3), lower=None, upper=4.5)
    with pytest.raises(sumout.SumoutError, match=r"`k` .*whole numbers"):
        marginalize(model)
    with pytest.raises(ValueError, match=r"It has these: 'z', 'k'\."):
        marginalize(model, "x")


@pytest.mark.parametrize(
    "read",
    [
        lambda z: pm.Categorical("k", pt.constant(TABLE)[z]),
        lambda z: pm.OrderedLogistic("k", 1.5 * z, cutpoints=np.array([0.0, 1.0]), compute_p=False),
        lambda z: pm.Potential(
            "f", pt.constant(TABLE)[z][np.arange(30), -1 - pm.Binomial("k", 2, 0.5, shape=30)]
        ),
    ],
)
def test_a_variable_left_free_that_indexes_what_reads_a_summed_one(read):
    with pm.Model() as model:
        read(pm.Bernoulli("z", 0.25, shape=30))
    k = np.arange(30) % 3
    rows = compiled(model, model.logp(sum=False))
    exact = np.logaddexp(*(sum(rows({"z": np.full(30, z), "k": k})) for z in (0, 1))).sum()
    np.testing.assert_allclose(logp(marginalize(model, "z"), {"k": k}), exact)


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_marginalizing_twice(order):
    with pm.Model() as model:
        w = pm.Deterministic("w", 2 * pm.Normal("x"))
        a = pm.Bernoulli("a", 0.3, shape=40)
        b = pm.Binomial("b", 2, 0.2 + 0.5 * a)
        pm.Normal("y", a + w * b, 1, observed=np.linspace(-1, 2, 40))
        pm.Normal("v", b, 1, observed=pm.Data("data", np.ones(40)))
        pm.Potential("tilt", 0.3 * a)
    once = marginalize(model, order[0])
    with once:
        pm.Potential("later", once["x"] ** 3)
    twice, point = marginalize(once, order[1]), point_of(model)
    assert [rv.name for rv in twice.free_RVs] == ["x"]
    pm.set_data({"data": np.zeros(40)}, model)
    rows = compiled(model, model.logp(sum=False))
    terms = [rows(point | {"a": np.full(40, a), "b": np.full(40, b)}) for a in (0, 1) for b in (0, 1, 2)]
    exact = np.logaddexp.reduce([sum(own[1:]) for own in terms]).sum() + terms[0][0] + point["x"] ** 3
    np.testing.assert_allclose(logp(twice, point), exact)
    trace = trace_at(model, point)
    np.testing.assert_allclose(*(marginals(trace, own, progressbar=False)[order[1]] for own in (once, model)))


@pytest.mark.parametrize(("states", "lags"), [(2, 2), (3, 2), (2, 3)])
def test_joint_initial_states_of_a_chain(states, lags):
    extras = pytest.importorskip("pymc_extras.distributions")
    rng = np.random.default_rng(0)
    start = rng.dirichlet(np.ones(states**lags)).reshape((states,) * lags)
    move, y = rng.dirichlet(np.ones(states), (states,) * lags), rng.normal(size=lags + 1)
    with pm.Model() as model:
        first = extras.JointCategorical.dist(p=start, n_lags=lags)
        pm.Normal(
            "y", extras.DiscreteMarkovChain("z", P=move, init_dist=first, steps=1, n_lags=lags), observed=y
        )
    paths = itertools.product(range(states), repeat=lags + 1)
    exact = sum(start[z[:-1]] * move[z] * stats.norm.pdf(y, z).prod() for z in paths)
    np.testing.assert_allclose(logp(marginalize(model), {}), np.log(exact))
