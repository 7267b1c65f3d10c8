"""Interval arithmetic never leaves out a value that an expression can take."""

import itertools
import operator

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from hypothesis import given, settings
from hypothesis import strategies as st

from sumout.pymc._ranges import Range, Ranges

# Each takes NumPy or `pytensor.tensor`, and two vectors.
STEPS = [
    *(lambda xp, a, b, op=op: op(a, b) for op in (operator.add, operator.sub, operator.mul)),
    lambda xp, a, b: a // (abs(b) + 1),
    lambda xp, a, b: a % (abs(b) + 2),
    lambda xp, a, b: xp.maximum(-a, b),
    lambda xp, a, b: xp.clip(a, xp.minimum(b, 1), 2),
    lambda xp, a, b: xp.where(a > b, a, 3 - b),
    lambda xp, a, b: (a / 2).astype("int64") + (b > 0),
    lambda xp, a, b: xp.cumsum(a) - b.sum(),
    lambda xp, a, b: xp.concatenate([a[1:], b[:1]]) + xp.argmax(b),
]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=3)
)
def test_range_covers_every_state(program):
    def run(xp, *values):
        for step, i, j in program:
            values += (step(xp, values[i % len(values)], values[j % len(values)]),)
        return values[-1]

    found = Ranges({}).of(run(pt, pm.DiscreteUniform.dist(-2, 1, shape=2), pm.Bernoulli.dist(0.5, shape=2)))
    states = itertools.product(range(-2, 2), range(-2, 2), range(2), range(2))
    values = np.array([run(np, np.array(state[:2]), np.array(state[2:])) for state in states])
    assert -np.inf < found.low <= values.min() and values.max() <= found.high < np.inf


def test_censored_and_mixed_variables():
    assert Ranges({}).of(pm.Censored.dist(pm.Poisson.dist(3), lower=None, upper=5)) == Range(0, 5)
    assert Ranges({}).of(pm.ZeroInflatedBinomial.dist(0.5, n=7, p=0.5)) == Range(0, 7)


def test_ops_without_a_rule_are_tabulated():
    flags, k = pm.Bernoulli.dist(0.5, shape=2), pm.DiscreteUniform.dist(-1, 3)
    assert Ranges({}).of(pt.dot(np.array([1, 4]), flags)) == Range(0, 5)
    assert Ranges({}).of(pm.Binomial.dist(pt.sqrt(7 + k**2).astype(int), 0.5)) == Range(0, 4)
    for parent in pm.Poisson.dist(2), pm.Normal.dist():
        assert Ranges({}).of(pt.sqr(parent).astype(int)).high == np.inf
