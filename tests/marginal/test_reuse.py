"""New integer data are analysed again only where they decide structure or give copies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sumout

RNG = np.random.default_rng(0)
MOVE, EMIT = RNG.normal(size=(3, 3)), RNG.normal(size=(3, 4))


class Counted:
    def __init__(self, logp, support):
        self.traces, self.logp, self.support = 0, logp, support
        self.m = sumout.marginalize(self, support)

    def __call__(self, *args):
        self.traces += 1
        return self.logp(*args)

    def closed_over(self, parameter, *data):
        return sumout.marginalize(lambda z, x: self.logp(z, x, *data), self.support), parameter


def padded(z, move, words, lengths):
    live = jnp.arange(z.shape[1]) < lengths[:, None]
    moves = jnp.where(live[:, 1:], move[z[:, :-1], z[:, 1:]], 0)
    return moves.sum() + jnp.where(live, jnp.asarray(EMIT)[z, words], jnp.log(z == 0)).sum()


def test_new_lengths_and_labels_share_the_first_analysis():
    counted, traces = Counted(padded, sumout.Discrete(3, (4, 6))), []
    for _ in range(3):
        data = RNG.integers(4, size=(4, 6)), RNG.integers(1, 7, size=4)
        own, move = counted.closed_over(MOVE, *data)
        np.testing.assert_array_equal(counted.m.mode(MOVE, *data), own.mode(move))
        np.testing.assert_allclose(counted.m.marginals(MOVE, *data), own.marginals(move), atol=1e-12)
        np.testing.assert_allclose(counted.m(MOVE, *data), own(move))
        traces.append(counted.traces)
    assert traces[0] == traces[-1]


def test_labels_are_shared_beside_indices_that_are_not():
    def logp(z, emit, item, labels):
        return emit[z[item], labels].sum()

    counted, item, traces = Counted(logp, sumout.Discrete(3, 40)), RNG.integers(40, size=90), []
    for index in (item, item, item, item[::-1]):
        own, emit = counted.closed_over(EMIT, index, labels := RNG.integers(4, size=90))
        np.testing.assert_allclose(counted.m.marginals(EMIT, index, labels), own.marginals(emit))
        traces.append(counted.traces)
    assert traces[1] == traces[2] < traces[3]


@pytest.mark.parametrize("gain", ["structure", "copies"])
def test_data_that_make_the_sum_cheaper_stay_data(gain):
    def logp(z, emit, data):
        if gain == "copies":
            return emit[z, data].sum()
        return jnp.where(data[:, None] == data, emit[z[:, None], z], 0).sum()

    counted = Counted(logp, sumout.Discrete(3, 400 if gain == "copies" else 14))
    for _ in range(3):
        before, data = (
            counted.traces,
            RNG.permutation(counted.support.shape[0]) % (4 if gain == "copies" else 7),
        )
        (counted.m if gain == "copies" else counted.m.mode)(EMIT, data)
        assert counted.traces > before


def test_numpy_arithmetic_on_the_data_is_kept():
    m = sumout.marginalize(lambda z, x: (z * (x / 7)).sum(), sumout.Discrete(2, 2))
    for data in np.int32([[1, 2], [3, 5]]):
        np.testing.assert_allclose(m.marginals(data)[:, 1], 1 / (1 + np.exp(-data / 7)), rtol=1e-13)
    with jax.enable_x64(False):
        m = sumout.marginalize(lambda z, x: (z * (x * x > 0)).sum() - z.sum() / 2, sumout.Discrete(2, 2))
        for data in ([0, 1], [0, 2**16]):
            assert m.mode(np.array(data)).tolist() == [0, 1]
