import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.discover.fuzz import check
from tests.discover.programs import OPERATIONS, SUPPORT, Density
from tests.support.brute import assert_exact


@settings(max_examples=8)
@given(st.lists(st.sampled_from(OPERATIONS), min_size=2, max_size=5), st.integers(0, 10_000))
def test_generated_programs_match_brute_force(operations, seed):
    theta = np.append(np.random.default_rng(seed).normal(size=4), 0)
    assert_exact(Density(operations, seed), SUPPORT, theta, posterior=True)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
@example(943)  # the log of a product, within a sum that is centred
@example(965)  # the same, behind a mask
def test_generated_programs_with_hazards(seed):
    check(seed)


@settings(max_examples=12)
@given(st.integers(-(10**6), -1))
@example(-514)  # a refusal by the sparse XLA executor
@example(-400)  # a centred total behind a mask that reads it
def test_generated_programs_on_whole_numbers(seed):
    check(seed)
