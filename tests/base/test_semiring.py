"""The shared sums and products, against loops in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

from sumout._base.semiring import all_but_each, log_sum_into, segment_logsumexp

LABELS = st.lists(st.integers(0, 3), min_size=1, max_size=13).map(np.array)


def weights(count):
    return np.random.default_rng(count).integers(0, 4, (2, count)).astype(float)


def others_by_loop(values, groups):
    index = np.arange(len(groups))
    return np.stack([values[:, (groups == groups[i]) & (index != i)].prod(1) for i in index], 1)


@settings(max_examples=12)
@given(LABELS)
def test_all_but_each_with_known_traced_and_no_groups(groups):
    values = weights(len(groups))
    run = jax.jit(lambda x, traced: [all_but_each(jnp.multiply, 1, x, g) for g in (groups, traced, None)])
    for got, labels in zip(run(values, groups), (groups, groups, 0 * groups), strict=True):
        np.testing.assert_array_equal(got, others_by_loop(values, labels))


@pytest.mark.parametrize("groups", [None, np.zeros(0, int)])
def test_all_but_each_of_no_columns(groups):
    assert all_but_each(jnp.add, 0, jnp.zeros((2, 0)), groups).shape == (2, 0)


@settings(max_examples=8)
@given(LABELS)
def test_log_sums_by_label_keep_minus_infinity_and_far_values(labels):
    logs = np.where(weights(len(labels)) > 0, 1000 * weights(len(labels)), -np.inf)
    want = np.stack([logsumexp(np.where(labels == i, logs, -np.inf), 1) for i in range(5)], 1)
    both = jax.jit(lambda x: (log_sum_into(x, labels, 5), segment_logsumexp(x.T, labels, 5).T))
    for got in both(logs):
        np.testing.assert_allclose(got, want)
