"""Hidden variables for totals, running products and carried integers, against brute force."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import poisson

from sumout import Discrete, marginalize
from sumout._discover import folds
from sumout._discover.rules import cumulative
from sumout._marginal import cheapest
from tests.support.brute import assert_exact

X = np.random.default_rng(0).normal(size=64)
GROUP = np.array([0, 2, 0, 0, 0, 2, 0, 0, 3])


def read(values, a):
    """A term for each element, which reads it in no linear way."""
    values = jnp.ravel(values)
    return jnp.sin(a * values + X[: len(values)]).sum()


def carried(advance, start):
    def logp(z, a):
        end, before = lax.scan(lambda carry, x: (advance(carry, x), carry), start, z)
        return sum(read(x, a) for x in jax.tree.leaves((end, before))) + read(z, a)

    return logp


def never_yet(z, a):
    return sum(jnp.sin(a * jnp.prod(1 - z[:t], 0) + z[t] * z[t - 1]).sum() for t in range(1, len(z)))


def open_population(z, a):
    total, animals = 0.0, z[0, 0]
    for survivors, recruits in z[1:]:
        total += jnp.where(survivors <= animals, (animals - survivors) * -a + jnp.cos(animals), -jnp.inf)
        animals = survivors + recruits
        total += poisson.logpmf(1, a * (animals + 1))
    return total + read(z, a)


def bounded_stock(z, a):
    def step(stock, flows):
        new = stock + flows[0] - flows[1]
        return new, jnp.where((flows[1] <= stock) & (new <= 2), jnp.sin(a * new + flows[1]), -jnp.inf)

    return lax.scan(step, 1, z)[1].sum()


def time_in_state(z, a):
    def step(carry, x):
        state, age = carry
        leaves = jax.nn.sigmoid(a * X[:6].reshape(2, 3))[state, age]  # Later ages take the last column.
        return (x, jnp.where(x == state, age + 1, 0)), jnp.log(jnp.where(x == state, 1 - leaves, leaves))

    return lax.scan(step, (0, 0), z)[1].sum() + read(z, a)


def by_group(z):
    return jax.ops.segment_sum(z, GROUP, 4)


MODELS = {
    "total": (lambda z, a: read(z.sum(), a) + read(z, a), Discrete(2, 9)),
    "mean_by_row": (lambda z, a: read(z.mean(1), a) + read(z, a), Discrete(2, (2, 5))),
    "weighted": (lambda z, a: read(z @ np.array([1, 2, 1, 3, 2, 1, -1, 2]), a) + read(z, a), Discrete(2, 8)),
    "switches": (lambda z, a: read((z[1:] != z[:-1]).sum(), a) + read(z, a), Discrete(3, 6)),
    "counts": (lambda z, a: read(jax.nn.one_hot(z, 3).sum(0), a) + read(z, a), Discrete(3, 7)),
    "by_group": (lambda z, a: read(by_group(z), a) + read(z, a), Discrete(2, 9)),
    "exact_totals": (
        lambda z, a: jnp.where((by_group(z) == np.array([2, 0, 1, 1])).all(), read(z, a), -jnp.inf),
        Discrete(2, 9),
    ),
    "cumsum": (lambda z, a: read(z[0] + jnp.cumsum(z[1:]), a) + read(z, a), Discrete(3, 6, low=-1)),
    "cumprod": (lambda z, a: read(jnp.cumprod(z, 1), a) + read(z, a), Discrete(2, (2, 5))),
    "signed_zeros": (lambda z, a: read(jnp.arctan2(jnp.cumprod(1.0 * z), -1), a), Discrete(3, 5, low=-1)),
    "cummax_reversed": (lambda z, a: read(lax.cummax(z, reverse=True), a) + read(z, a), Discrete(3, 6)),
    "ever": (lambda z, a: read(jnp.cumsum(z) > 0, a) + read(z, a), Discrete(2, 8)),
    "extremes": (lambda z, a: read(z.max() - z.min(), a) + read(z, a), Discrete(3, 6)),
    "never_yet": (never_yet, Discrete(2, (5, 2))),
    "open_population": (open_population, Discrete(4, (3, 2))),
    "countdown": (carried(lambda left, x: jnp.where(left == 0, x, left - 1), 0), Discrete(3, 6)),
    "age": (carried(lambda c, x: (x, jnp.where(x == c[0], c[1] + 1, 0)), (0, 0)), Discrete(2, 8)),
    "stock": (carried(lambda s, x: s + x[0] - x[1], 2), Discrete(2, (4, 2))),
    "queue": (carried(lambda s, x: jnp.maximum(s + x - 1, 0), np.array([0, 2])), Discrete(3, (3, 2))),
    "swapping": (carried(lambda c, x: (c[1] + x, c[0] * x % 3), (1, 0)), Discrete(2, 7)),
    "seen": (carried(lambda seen, x: seen | (x > 1), False), Discrete(3, 6)),
    "wrapping": (carried(lambda s, x: s * 2 + 100 * x.astype(np.int8), np.int8(3)), Discrete(2, 7)),
    "bounded_stock": (bounded_stock, Discrete(3, (4, 2))),
    "far_threshold": (lambda z, a: a * (jnp.cumsum(z) > 11).sum() + read(z, a), Discrete(3, 7)),
    "short_table": (time_in_state, Discrete(2, 9)),
    "nan_out_of_reach": (lambda z, a: a * jnp.log(np.arange(2, 9) - jnp.cumsum(z)).sum(), Discrete(2, 7)),
    "halving": (carried(lambda s, x: jnp.floor(s / 2) + x, 5.0), Discrete(3, 6)),
}


@pytest.mark.parametrize(
    ("name", "as_if_long"),
    [(name, i % 3 > 0) for i, name in enumerate(MODELS)] + [("total", True), ("far_threshold", True)],
)
def test_against_brute_force(name, as_if_long, always_hiding, monkeypatch):
    if as_if_long:
        monkeypatch.setattr(folds, "MAX_IN_TURN", 1)
        monkeypatch.setattr(cumulative, "MAX_SEPARATE_STEPS", 1)
        monkeypatch.setattr(cheapest, "CARRY_SIZES", (2, 6, 12))
    logp, support = MODELS[name]
    marginal = assert_exact(logp, support, 0.7, posterior=True)
    assert "Hidden variables" in str(marginal.explain(0.7))


@pytest.mark.parametrize("name", ["countdown", "never_yet", "seen", "ever", "bounded_stock", "short_table"])
def test_long_models_keep_small_tables(name):
    logp, support = MODELS[name]
    long = Discrete(support.size, (16 if name == "never_yet" else 30, *support.shape[1:]))
    assert marginalize(logp, long).explain(0.7).largest_table <= 256
