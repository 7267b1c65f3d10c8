"""What cannot be summed exactly is refused, in the user's own terms."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import Assert

import sumout
from sumout.pymc import marginalize
from tests.pymc import models
from tests.pymc.reference import compiled


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"var_names": ["mu"]}, ValueError, "'mu' is not a discrete, unobserved variable.*'z'"),
        ({"var_names": [3]}, TypeError, "name of a variable"),
        ({"support": {"w": range(2)}}, ValueError, "'w' is not a summed-out variable"),
        ({"support": {"z": 2}}, TypeError, "must be integers"),
        ({"support": {"z": [0.5]}}, TypeError, "must be integers"),
        ({"support": {"z": range(0)}}, ValueError, "empty"),
        ({"support": range(2)}, TypeError, "must be a dict"),
        ({"memory_budget": 0}, ValueError, "memory_budget"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        marginalize(models.mixture()[0], **arguments)


def test_intractable_model_names_the_term_and_its_line():
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("z", 0.5, shape=80) @ np.sqrt(np.arange(80)), observed=1)
    with pytest.raises(sumout.IntractableError, match=r"(?s)z\[1\].*`y` \(test_refusals.py:\d+\)"):
        marginalize(model)


def test_explain_names_variables_and_lines():
    with pm.Model() as model:
        pm.Normal("y", pm.Categorical("z", [0.2, 0.3, 0.5], shape=7), observed=np.arange(7))
        text = str(sumout.pymc.explain())
    assert "z: shape (7,), 3 states" in text and "`y` (test_refusals.py:" in text
    assert str(sumout.pymc.explain(marginalize(model))) == text
    assert sumout.pymc.explain(marginalize(model, executor="xla")).executor == "xla"


def _read(z, mu):
    return mu[z]


def _read_in_scan(z, mu):
    return pytensor.scan(lambda z, mu: mu[z], [z], non_sequences=[mu], return_updates=False)


@pytest.mark.parametrize("read", [_read, _read_in_scan])
def test_a_possible_state_out_of_range(read):
    with pm.Model() as model:
        z = pm.Categorical("z", [0.5, 0.5 - 1e-200, 1e-200], shape=50)
        pm.Normal("y", read(z, pm.Normal("mu", shape=2)), observed=np.zeros(50))
    with pytest.raises(IndexError, match=r"`y` \(test_refusals.py:\d+\).*size 2.*z = \[2"):
        marginalize(model)


def test_an_impossible_state_out_of_range_is_harmless_until_the_data_allow_it():
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Data("p", [0.5, 0.5, 0.0]))
        pm.Potential("tilt", pm.Normal("mu", shape=2)[z])
    marginal = marginalize(model)
    total = compiled(marginal, marginal.potentiallogp)
    np.testing.assert_allclose(total({"mu": np.log([2.0, 4.0])}), np.log(3))
    pm.set_data({"p": [0.5, 0.25, 0.25]}, marginal)
    with pytest.raises(IndexError, match="`tilt`"):
        total({"mu": np.zeros(2)})


def test_an_assert_that_a_parameter_fails():
    with pm.Model() as model:
        mean = pm.Normal("b") * pm.Bernoulli("z", 0.5)
        pm.Normal("y", Assert("too far")(mean, mean < 5), observed=0)
    marginal = marginalize(model)
    logp = compiled(marginal, marginal.logp())
    assert np.isfinite(logp({"b": 1.0}))
    with pytest.raises(AssertionError, match=r"`y`.*too far.*z = 1"):
        logp({"b": 6.0})


def test_a_shape_that_depends_on_a_state():
    with pm.Model() as model:
        pm.Potential("head", pt.prod(pm.Normal("x", shape=4)[: pm.DiscreteUniform("k", 1, 4)]))
    with pytest.raises(sumout.TracedStructureError, match=r"`head`.*pt.where"):
        marginalize(model)


def test_a_transform_that_depends_on_a_state():
    with pm.Model() as model:
        pm.Uniform("x", 0, 1 + pm.Bernoulli("z", 0.5))
    with pytest.raises(sumout.SumoutError, match=r"bounds of `x`.*default_transform"):
        marginalize(model)


def test_minibatches():
    def build(reads_z):
        with pm.Model() as model:
            mean = pm.Normal("b") + pm.Bernoulli("z", 0.5) if reads_z else pm.Normal("b")
            pm.Normal("y", mean, observed=pm.Minibatch(np.arange(9.0), batch_size=3), total_size=9)
            pm.Normal("other", pm.Bernoulli("w", 0.5), observed=0)
        return model

    with pytest.raises(sumout.SumoutError, match=r"minibatch.*`other`.*not scaled as `y`"):
        marginalize(build(True))
    assert "summed_out(w, other)" in marginalize(build(False))
    with pytest.raises(sumout.SumoutError, match="minibatch"):
        sumout.pymc.sample(model=build(False))


def test_a_first_value_that_is_not_finite_names_the_term():
    with pm.Model() as model:
        pm.Binomial("y", pm.DiscreteUniform("n", 0, 3), pm.Beta("p", 1, 1), observed=7)
    with pytest.warns(UserWarning, match=r"`y` \(test_refusals.py:\d+\) has log density -inf"):
        marginalize(model).point_logps(mode="FAST_COMPILE")


def test_a_support_that_is_too_wide_gets_advice():
    with pm.Model() as model:
        n = pm.DiscreteUniform("n", 0, 3)
        pm.Normal("y", pm.Binomial("k", 3 + 500 * n * (n > 3), 0.5, shape=3) @ np.sqrt([2, 3, 5]), observed=2)
    with pytest.raises(sumout.IntractableError, match="`k` is summed over 0 to 1503"):
        sumout.pymc.marginalize(model)
    assert not sumout.pymc.marginalize(model, support={"k": range(4)}).free_RVs
