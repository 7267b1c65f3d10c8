import numpy as np
import pymc as pm
import pytest
from scipy import stats

from sumout.pytensor import jaxify
from tests.pytensor.support import REFERENCE, explained, positive_definite

DISTRIBUTIONS = {
    "Beta": dict(alpha=0.7, beta=2.5),
    "DiscreteUniform": dict(lower=-3, upper=8),
    "MatrixNormal": dict(mu=np.zeros((2, 3)), rowcov=positive_definite(2), colcov=positive_definite(3)),
    "Moyal": dict(mu=1.0, sigma=2.0),
    "Rice": dict(nu=2.0, sigma=1.5),
    "SkewNormal": dict(alpha=-3.0, mu=1.0, sigma=2.0),
    "SkewStudentT": dict(a=2.0, b=4.0, mu=1.0, sigma=2.0),
    "StickBreakingWeights": dict(alpha=2.0, K=3),
    "TruncatedNormal": dict(
        mu=0.0, sigma=1.0, lower=[-1, 50, -np.inf, -np.inf], upper=[2, np.inf, -40, np.inf]
    ),
    "Wald": dict(mu=1.5, lam=3.0, alpha=0.5),
    "Truncated": dict(dist=pm.Poisson.dist(4.5), lower=2, upper=7),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distribution_is_drawn_in_jax(name):
    size = (2000, 4) if name == "TruncatedNormal" else 2000
    variable = getattr(pm, name).dist(**DISTRIBUTIONS[name], size=size)
    function = pm.compile([], variable, random_seed=1, mode="SUMOUT")
    found, expected = (
        function(),
        pm.draw(variable, random_seed=2, mode=REFERENCE.clone(optimizer="fast_compile")),
    )
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (
        stats.ks_2samp(found.reshape(2000, -1), expected.reshape(2000, -1), method="asymp").pvalue.min()
        > 1e-4
    )
    assert not explained(function).host_ops


def test_predictive_sampling_is_seeded_and_follows_new_data():
    options = {"compile_kwargs": {"mode": "SUMOUT"}}
    with pm.Model(coords={"group": range(2)}):
        x = pm.Data("x", np.arange(3.0))
        pm.Normal("y", pm.Normal("w", dims="group").sum() * x, observed=np.zeros(3), shape=x.shape)
        first, again, other = (
            pm.sample_prior_predictive(4, random_seed=s, **options).prior for s in (1, 1, 2)
        )
        pm.set_data({"x": np.arange(5.0)})
        predicted = pm.sample_posterior_predictive(
            first.to_dataset(), predictions=True, progressbar=False, **options
        )
    assert first["w"].equals(again["w"]) and not first["w"].equals(other["w"])
    assert predicted.predictions["y"].shape == (1, 4, 5)


def test_invalid_parameter_gives_minus_infinity_in_a_density():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("scale"), observed=1.0)
    density = jaxify(model.value_vars, model.logp())
    assert density(-1.0) == -np.inf
    np.testing.assert_allclose(density(2.0), stats.norm.logpdf(2) + stats.norm.logpdf(1, 0, 2))
