"""What the structured models share: their record, log densities and the scaled forward algorithm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.scipy.special import gammaln, xlog1py, xlogy


class Model(NamedTuple):
    """`logp(z, params)` is the model as its textbook writes it, and `by_hand(params)` is its log total."""

    size: str
    variables: Any
    logp: Callable
    by_hand: Callable
    params: dict


def bernoulli(y, p):
    return jnp.log(jnp.where(y == 1, p, 1 - p))


def log_choose(n, k):
    """In NumPy, so that it is computed once. Minus infinity where k is not in 0 to n."""
    with np.errstate(divide="ignore"):
        return np.log(scipy.special.comb(n, k))


def binomial(k, n, p):
    possible = (k >= 0) & (k <= n)
    hits, misses = (jnp.where(possible, x, 0) * 1.0 for x in (k, n - k))
    choose = gammaln(hits + misses + 1) - gammaln(hits + 1) - gammaln(misses + 1)
    return jnp.where(possible, choose + xlogy(hits, p) + xlog1py(misses, -p), -jnp.inf)


def poisson(k, rate):
    count = jnp.maximum(k, 0) * 1.0
    return jnp.where(k >= 0, xlogy(count, rate) - rate - gammaln(count + 1), -jnp.inf)


def normal(y, mean, scale):
    return -0.5 * ((y - mean) / scale) ** 2 - jnp.log(scale) - 0.5 * jnp.log(2 * jnp.pi)


def require(condition):
    return jnp.where(condition, 0.0, -jnp.inf).sum()


def forward(first, step, inputs, end=1.0, axis=-1):
    """The log total of a batch of chains, with their states on `axis`.

    `first` has the first step's probabilities, `step(alpha, x)` gives the next, and `end` weighs the last.
    """

    def scaled(alpha, x):
        total = alpha.sum(axis, keepdims=True)
        return step(alpha / total, x), total

    last, totals = jax.lax.scan(scaled, first, inputs)
    return jnp.log(totals).sum() + jnp.log((last * end).sum(axis)).sum()
