import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.discover.programs import OPERATIONS, SUPPORT, density
from tests.support.brute import assert_exact


@settings(max_examples=15)
@given(st.lists(st.sampled_from(OPERATIONS), min_size=2, max_size=5), st.integers(0, 10_000))
def test_generated_programs_match_brute_force(operations, seed):
    theta = np.random.default_rng(seed).normal(size=4)
    assert_exact(density(operations, seed), SUPPORT, theta, posterior=True)
