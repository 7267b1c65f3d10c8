"""A minibatch whose rows have labels of their own, and the uses that would be biased."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import sumout.pymc
from tests.pymc.reference import compiled, trace_at

pytestmark = pytest.mark.filterwarnings("ignore:total_size not provided")
X = np.linspace(-1, 1, 40)


def batched(mean=lambda z, group: z, more=lambda z, x: None):
    with pm.Model() as model:
        x, y, group = pm.Minibatch(X, 2 * X, np.arange(40) % 4, batch_size=4)
        b = pm.Flat("b")
        z = pm.Bernoulli("z", pm.math.sigmoid(x), shape=4)
        pm.Normal("y", mean(z, group) * b, observed=y, total_size=40)
        more(z, x)
    return model, x


def test_the_marginal_of_the_batch_is_scaled_with_its_prior():
    model, x = batched(more=lambda z, x: pm.Normal("again", z, observed=x, total_size=40))
    marginal = sumout.pymc.marginalize(model)
    function, seen = compiled(marginal, [marginal.logp(), x]), set()

    def exact(b, x):
        ways = [
            stats.logistic.cdf(x * (2 * z - 1)) * stats.norm.pdf([2 * x - z * b, x - z]).prod(0)
            for z in (0, 1)
        ]
        return 10 * np.log(sum(ways)).sum()

    for _ in range(3):
        value, rows = function({"b": 0.7})
        np.testing.assert_allclose(value, exact(0.7, rows))
        seen.add(value.item())
    assert len(seen) > 1
    with pytest.raises(sumout.SumoutError, match="all the rows"):
        sumout.pymc.recover(trace_at(model, {"b": 0.7}), model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": lambda z, group: z[[0, 1, 1, 3]]}, "link the rows 1 and 2"),
        ({"mean": lambda z, group: z.max()}, "link the rows 0 and 1"),
        ({"mean": lambda z, group: z[group]}, "link the rows|the batch decides"),
        ({"more": lambda z, x: pm.Potential("tilt", 0.5 * z)}, "`tilt`.*no observation"),
        ({"more": lambda z, x: pm.Normal("again", z, observed=x)}, "`again`.*not scaled as `y`"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(sumout.SumoutError, match=message):
        sumout.pymc.marginalize(batched(**options)[0])
