"""The marginal model under NumPyro's own inference, and what it says when that cannot start."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.util import initialize_model
from scipy import stats

import sumout.numpyro
from tests.numpyro.brute import density

KEY = jax.random.key(0)
Y = np.random.default_rng(0).normal(np.arange(40) % 2 * 3.0)


def mixture(y=None):
    shift = numpyro.sample("shift", dist.HalfNormal(5.0))
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    numpyro.deterministic("half", shift / 2)
    with numpyro.plate("rows", 40):
        z = numpyro.sample("z", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Normal(shift * z, scale), obs=y)
    numpyro.deterministic("count", z.sum())


def log_posterior(shift, scale):
    either = stats.norm.pdf(Y, 0, scale[..., None]) + stats.norm.pdf(Y, shift[..., None], scale[..., None])
    return stats.halfnorm.logpdf(shift, scale=5) + np.log(either).sum(-1)


@pytest.mark.filterwarnings("error")
def test_nuts_matches_quadrature():
    samples = sumout.numpyro.sample(
        mixture, KEY, Y, num_warmup=200, num_samples=500, num_chains=3, progress_bar=False
    )
    assert set(samples) == {"shift", "half", "z", "count"} and samples["z"].shape == (3, 500, 40)
    assert len(np.unique(samples["shift"][:, -1])) == 3
    np.testing.assert_allclose(samples["half"], samples["shift"] / 2)
    grid = np.linspace(0, 6, 600)
    exact = np.average(grid, weights=np.exp(log_posterior(grid, np.ones(1))))
    np.testing.assert_allclose(samples["shift"].mean(), exact, atol=0.04)


def test_sampling_a_model_with_discrete_sites_alone():
    def model():
        numpyro.sample("y", dist.Bernoulli(0.1 + 0.8 * numpyro.sample("z", dist.Bernoulli(0.5))), obs=1)

    z = sumout.numpyro.sample(model, KEY, num_warmup=1, num_chains=2, progress_bar=False)["z"]
    assert z.shape == (2, 1000) and abs(z.mean() - 0.9) < 0.03


def test_recovery_reuses_the_analysis_of_the_density(monkeypatch):
    marginal, point = sumout.numpyro.marginalize(mixture), {"shift": 3.0, "scale": 1.0}
    density(marginal, (Y,), point)
    monkeypatch.setattr("sumout._marginal.density.Analysis", None)
    assert sumout.numpyro.mode(mixture, point, Y, progress_bar=False)["count"] == (Y > 1.5).sum()


def test_svi_finds_the_maximum_with_a_param():
    marginal = sumout.numpyro.marginalize(mixture)
    svi = SVI(marginal, AutoDelta(marginal), numpyro.optim.Adam(0.05), Trace_ELBO())
    found = svi.run(KEY, 600, Y, progress_bar=False).params
    grid = np.meshgrid(np.linspace(2, 4, 201), np.linspace(0.5, 1.5, 101))
    best = log_posterior(*grid).argmax()
    np.testing.assert_allclose(
        [found["shift_auto_loc"], found["scale"]], [x.flat[best] for x in grid], atol=0.02
    )


def test_forward_draws_follow_the_marginal():
    y = Predictive(sumout.numpyro.marginalize(mixture), {"shift": jnp.full(200, 10.0)})(KEY)["y"]
    np.testing.assert_allclose((y > 5).mean(), 0.5, atol=0.03)


def test_it_pickles():
    marginal, point = sumout.numpyro.marginalize(mixture), {"shift": 1.0}
    before = density(marginal, (Y,), point)
    assert density(pickle.loads(pickle.dumps(marginal)), (Y,), point) == before


def test_explain_names_sites_and_lines():
    text = str(sumout.numpyro.explain(mixture, Y))
    assert "z: shape (40,), 2 states" in text and 'numpyro.sample("y", dist.Normal(shift * z' in text
    assert sumout.numpyro.explain(sumout.numpyro.marginalize(mixture, executor="xla"), Y).executor == "xla"


def test_a_failed_start_names_the_term():
    def model():
        p = numpyro.sample("p", dist.Uniform())
        n = numpyro.sample("n", dist.DiscreteUniform(0, 3).expand([3]))
        numpyro.sample("seen", dist.Binomial(n, p), obs=jnp.array([1, 4, 2]))

    with pytest.raises(
        RuntimeError, match=r"initial parameters.*`seen` \(.*py:\d+.* log density -inf .* at element \[1\]"
    ):
        initialize_model(KEY, sumout.numpyro.marginalize(model))


def test_a_failed_start_names_the_site_without_a_gradient():
    def model():
        b, z = numpyro.sample("b", dist.Normal()), numpyro.sample("z", dist.Bernoulli(0.5))
        numpyro.factor("kink", (1 + z) * jnp.sqrt(b - jax.lax.stop_gradient(b)))

    with pytest.raises(RuntimeError, match=r"`kink` \(.*test_inference.py:\d+.*gradient in `b` is"):
        initialize_model(KEY, sumout.numpyro.marginalize(model))


def coupled():
    z = numpyro.sample("z", dist.Bernoulli(0.5).expand([60]))
    numpyro.sample("y", dist.Normal(z @ np.sqrt(np.arange(1, 61)), 1), obs=0.0)


def noisy():
    z = numpyro.sample("z", dist.Bernoulli(0.5))
    numpyro.factor("f", z * jax.random.normal(numpyro.prng_key()))


def under_a_plate():
    with numpyro.plate("copies", 2):
        sumout.numpyro.marginalize(mixture)(Y)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (coupled, {}, sumout.IntractableError, r'(?s)z\[0\].*numpyro.sample\("y"'),
        (noisy, {}, sumout.SumoutError, r"`f`.*random numbers"),
        (under_a_plate, {}, sumout.SumoutError, "under a `plate`"),
        (mixture, {"support": {"zz": range(2)}}, ValueError, r"\['zz'\].*\['z'\]"),
        (mixture, {"support": {"z": [0, 0.5]}}, TypeError, "must be integers"),
        (mixture, {"var_names": "shift"}, ValueError, r"\['shift'\].*\['z'\]"),
        ("mixture", {}, TypeError, "must be a function"),
    ],
)
def test_errors_name_the_cause(model, options, error, message):
    with pytest.raises(error, match=message):
        density(sumout.numpyro.marginalize(model, **options), (), {"top": 2.0})
    assert not numpyro.primitives._PYRO_STACK


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['numpyro'] = None; import sumout.numpyro"
    assert (
        'pip install ".[numpyro]"'
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_a_support_that_is_too_wide_gets_advice():
    def model():
        n = numpyro.sample("n", dist.DiscreteUniform(0, 1))
        rest = numpyro.sample("rest", dist.Binomial(1 - n, 0.5))
        k = numpyro.sample("k", dist.Binomial(1 + 2000 * n * rest, 0.5).expand([3]))
        numpyro.sample("y", dist.Normal(k @ np.sqrt([2, 3, 5])), obs=2)

    with pytest.raises(sumout.IntractableError, match="`k` is summed over 0 to 2001"):
        sumout.numpyro.marginalize(model)()
