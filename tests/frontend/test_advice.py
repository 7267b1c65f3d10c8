"""Each front end's words for a sum that is too large or slow."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from numpyro.infer.util import log_density

import sumout.numpyro
import sumout.pymc
from sumout._marginal import explain

WEIGHTS = np.random.default_rng(0).normal(size=40)


def selection(count):
    used = numpyro.sample("used", dist.Bernoulli(0.5).expand([count]))
    label = numpyro.sample("label", dist.Bernoulli(numpyro.sample("p", dist.Beta(2, 2))).expand([50]))
    numpyro.sample("y", dist.Cauchy(used @ WEIGHTS[:count] + label), obs=jnp.linspace(0, 1, 50))


def pymc_selection(count):
    with pm.Model() as model:
        used, label = pm.Bernoulli("used", 0.5, shape=count), pm.Bernoulli("label", 0.5, shape=50)
        pm.Cauchy("y", used @ WEIGHTS[:count] + label, 1, observed=np.linspace(0, 1, 50))
    return model


def test_pymc_is_told_what_to_sum_out():
    model = pymc_selection(40)
    with pytest.raises(sumout.IntractableError, match=r"`summed_out=\['label'\]`") as caught:
        sumout.pymc.marginalize(model)
    assert "in `support`" not in str(caught.value.__notes__)
    assert sumout.pymc.explain(model, ["label"]).variables == 50


def test_numpyro_is_told_what_to_sum_out():
    with pytest.raises(sumout.IntractableError, match=r"`var_names=\['label'\]`"):
        sumout.numpyro.explain(selection, 40)
    assert sumout.numpyro.explain(sumout.numpyro.marginalize(selection, ["label"]), 40).variables == 50


def test_a_slow_model_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(explain, "_SLOW_WORK", 10)
    marginal = sumout.numpyro.marginalize(selection)
    for _ in range(2):
        jax.eval_shape(lambda p: log_density(marginal, (2,), {}, {"p": p})[0], 0.5)
    sumout.pymc.marginalize(pymc_selection(2))
    assert caplog.text.count("Sampling will be slow") == 2


def test_variables_that_are_left_out_are_shown():
    with pymc_selection(2) as model:
        pm.Poisson("next_year", 1 + model["label"])
    assert "nothing observed depends on them\n  next_year\n" in str(sumout.pymc.explain(model))
