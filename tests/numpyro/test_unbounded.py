"""Sites with no `support`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.contrib.control_flow import scan
from scipy import stats

import sumout
import sumout.numpyro
from tests.numpyro.brute import summed

pytestmark = pytest.mark.filterwarnings("error::sumout.RangeWarning")
SEEN = np.array([21, 30, 26])


def thinned(valid=True):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 0.01))
    with numpyro.plate("sites", 3), numpyro.handlers.mask(mask=valid):
        numpyro.sample("y", dist.Binomial(numpyro.sample("n", dist.Poisson(rate)), 0.1), obs=SEEN)


def test_masked_counts_are_absent():
    found = summed(thinned, (np.array([True, False, True]),), {"rate": 150.0})
    wanted = stats.gamma.logpdf(150, 2, scale=100) + stats.poisson.logpmf(SEEN[::2], 15).sum()
    np.testing.assert_allclose(found, wanted, atol=1e-9)


def test_survivors_and_recruits_in_a_scan():
    def model():
        def year(animals, _):
            survivors = numpyro.sample("S", dist.Binomial(animals, 0.5))
            return survivors + numpyro.sample("G", dist.Poisson(1.0).expand([12])), None

        last, _ = scan(year, numpyro.sample("N0", dist.Poisson(2.0).expand([12])), None, length=2)
        numpyro.sample("y", dist.Binomial(last, 0.5), obs=jnp.full(12, 2))

    np.testing.assert_allclose(summed(model, (), {}), 12 * stats.poisson.logpmf(2, 1.0), atol=1e-9)


def test_a_bound_that_is_a_parameter():
    def model():
        top = numpyro.sample("top", dist.Uniform(0, 100)).astype(int)
        numpyro.factor("f", -0.01 * numpyro.sample("z", dist.DiscreteUniform(0, top)))

    wanted = np.log(np.exp(-0.01 * np.arange(61)).mean() / 100)
    np.testing.assert_allclose(summed(model, (), {"top": 60.5}), wanted, atol=1e-9)


def test_a_given_support_keeps_its_meaning_and_warns_under_jit():
    k = np.arange(64)[:, None]
    with pytest.warns(sumout.RangeWarning, match=r"`n`, 0 to 63.*support=\{'n': range\(0, 1\d\d\)"):
        found = summed(thinned, (), {"rate": 40.0}, support={"n*": range(64)})
    wanted = np.log((stats.poisson.pmf(k, 40) * stats.binom.pmf(SEEN, k, 0.1)).sum(0)).sum()
    np.testing.assert_allclose(found, wanted + stats.gamma.logpdf(40, 2, scale=100))


def test_sample_widens_and_probabilities_start_at_the_least_value():
    options = {"num_warmup": 150, "num_samples": 300, "num_chains": 1, "progress_bar": False}
    draws = sumout.numpyro.sample(thinned, jax.random.key(0), **options)
    np.testing.assert_allclose(draws["rate"].mean(), (2 + SEEN.sum()) / 0.31, atol=8)
    found = sumout.numpyro.marginals(thinned, {"rate": 3000.0}, progress_bar=False)["n"]
    np.testing.assert_allclose(found @ np.arange(found.shape[-1]), SEEN + 2700)


def test_probabilities_of_a_deterministic_start_at_its_least_value():
    def model():
        n = numpyro.sample("n", dist.Poisson(900.0).expand([40]))
        numpyro.sample("y", dist.Binomial(n, 0.5), obs=np.arange(430, 470))
        numpyro.deterministic("more", n[0] + 1)
        numpyro.deterministic("negated", -n[0])

    found = sumout.numpyro.marginals(model, {}, var_names="more", progress_bar=False)["more"]
    np.testing.assert_allclose(found, stats.poisson.pmf(np.arange(len(found)) - 430, 450), atol=1e-10)
    with pytest.raises(sumout.SumoutError, match="`negated` has no least value"):
        sumout.numpyro.marginals(model, {}, var_names="negated", progress_bar=False)
