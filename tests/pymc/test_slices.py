"""Slices by a discrete variable, against PyMC's own density and gradient in every state."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import sumout.pymc
from tests.pymc.reference import BruteForce, compiled, point_of

RNG = np.random.default_rng(0)
Y, X = pt.as_tensor(RNG.normal(size=5)), pt.as_tensor(RNG.normal(size=(5, 3)))


def normal(mean, value, sigma=1.0):
    return pm.logp(pm.Normal.dist(mean, sigma), value)


def likelihoods(k, j, b):
    y = pm.Data("y", Y.data)
    return pt.concatenate([normal(b[:k], y[:k], pt.exp(b)[:k]), normal(b[0], y[k:])])


def between(k, j, b):
    return normal(X[k:j] @ b[:3], Y[k:j]) + Y[:j][k:].sum() + b[k:] @ Y[k:] + (X.T[:, :k] * b[:k]).sum(1)[0]


def two_axes(k, j, b):
    return (X * b[:3])[:k, j:].sum(0) ** 2 + (X * b[0])[k:, 1].sum()


def means_and_lags(k, j, b):
    k = abs(k) // 2 + 1
    return (
        normal(b[0] * Y[k - 1 : -1], Y[k:]).mean()
        + (b * Y)[:k].var()
        + b[pt.as_tensor([0, 4, 1, 1, 99])[:k]].sum()
    )


def writes(k, j, b):
    mean = b[k:].set(b[0])[:j].inc(Y[:j] ** 2)
    return (
        normal(mean, Y).sum()
        + normal(X[k:, 1:].set(b[:2]), X)[j:].sum()
        + normal(pt.concatenate([b[:k], -b[k:]]), Y).sum()
    )


def never_read(k, j, b):
    y, k = pt.as_tensor([np.nan, 0.5, 0.2, 0.1, np.inf]), abs(k) // 2 + 1
    return normal(b[0], y[1:k]).sum() + pt.sqrt((pt.exp(b) * np.array([-1, 1, 1, 1, 1]))[k:]).sum()


def impossible_if_read(k, j, b):
    y = pt.as_tensor([0.5, 0.2, 0.0, -1.0, 0.3])
    return (
        pm.logp(pm.LogNormal.dist(b[0]), y[:k]).sum()
        + normal(b[1], y[k:], pt.as_tensor([0.0, 1, 1, 1, 1])[k:]).sum()
    )


@pytest.mark.parametrize(
    "term", [likelihoods, between, two_axes, means_and_lags, writes, never_read, impossible_if_read]
)
def test_against_brute_force(term):
    with pm.Model() as model:
        k, j = pm.DiscreteUniform("k", -3, 3), pm.DiscreteUniform("j", -1, 1)
        pm.Potential("fit", term(2 * k, 3 * j, pm.Normal("b", shape=5)))
    point, brute = point_of(model), BruteForce(model, {"k": range(-3, 4), "j": range(-1, 2)})
    marginal = sumout.pymc.marginalize(model)
    value, gradient = compiled(marginal, [marginal.logp(), marginal.dlogp()])(point)
    np.testing.assert_allclose(value, brute.total(point))
    step = 1e-6 * RNG.normal(size=5)
    ends = [brute.total({"b": point["b"] + sign * step}) for sign in (1, -1)]
    np.testing.assert_allclose(gradient @ step, (ends[0] - ends[1]) / 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("term", "error", "message"),
    [
        (lambda k: Y[:k:2].sum(), sumout.TracedStructureError, "no step"),
        (lambda k: pt.sort(Y[:k]).sum(), sumout.TracedStructureError, "element-wise"),
        (lambda k: (Y[:k] * Y[k:]).sum(), ValueError, "does not have the length"),
    ],
)
def test_refusals(term, error, message):
    with pm.Model() as model:
        pm.Potential("fit", term(pm.DiscreteUniform("k", 2, 3)))
    with pytest.raises(error, match=f"`fit`.*{message}"):
        sumout.pymc.marginalize(model)
