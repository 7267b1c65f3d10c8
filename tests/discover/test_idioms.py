import jax.numpy as jnp
import numpy as np
import pytest

import sumout
from tests.discover.idioms import NARROW, WIDE
from tests.support.brute import assert_exact

THETA = np.random.default_rng(0).normal(size=12)


@pytest.mark.parametrize("logp", [*NARROW, *WIDE])
def test_matches_brute_force(logp):
    assert_exact(logp, sumout.Discrete(3, 6), THETA)


@pytest.mark.parametrize("logp", NARROW)
def test_tables_stay_small(logp):
    assert sumout.marginalize(logp, sumout.Discrete(3, 60)).explain(THETA).largest_table <= NARROW[logp]


@pytest.mark.parametrize("length", [60, 100_000])
@pytest.mark.parametrize("logp", WIDE)
def test_refusal_names_the_variables_and_the_line(logp, length):
    with pytest.raises(sumout.IntractableError, match=r"(?s)z\[0\].*needs .*idioms\.py:\d+.*memory_budget"):
        sumout.marginalize(logp, sumout.Discrete(3, length))(THETA)


def test_very_many_known_writes_are_refused_before_each_gets_a_variable():
    with pytest.raises(sumout.IntractableError, match=r"z\[1\]"):
        sumout.marginalize(
            lambda z: jnp.zeros(3).at[z].set(np.arange(len(z))).sum(), sumout.Discrete(3, 10**5)
        )()
