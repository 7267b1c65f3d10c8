"""Discrete distributions. Each refuses what its NumPy or SciPy sampler refuses."""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.tensor.random import basic

from sumout import dtypes
from sumout.pytensor._random import counts, standard
from sumout.pytensor._random.draw import Draw, samples
from sumout.pytensor._values import Value, cast, integers, namespace

_LARGEST_RATE = 2.0**63 - 10 * 2.0**31.5  # NumPy's limit.
# Up to this many, the comparisons are written out one by one, which XLA fuses.
_MOST_CATEGORIES_TO_COMPARE = 32
# Over at most this many integers, 64 random bits favour none by more than a factor of 1 + 2**-40.
_WIDEST_FOR_64_BITS = 2**24


def require_probability(draw: Draw, p: Value) -> None:
    draw.require((p >= 0) & (p <= 1), "p < 0, p > 1 or p is NaN")


def require_count(draw: Draw, n: Value, name: str = "n") -> Value:
    draw.require(n > -1, f"{name} < 0")
    return namespace(n).trunc(n)


@samples(basic.BernoulliRV)
def _bernoulli(draw: Draw, p: Value) -> Value:
    require_probability(draw, p)
    return standard.uniform(draw.key, draw.shape) < p


@samples(basic.GeometricRV)
def _geometric(draw: Draw, p: Value) -> Value:
    draw.require((p > 0) & (p <= 1), "p <= 0, p > 1 or p is NaN")
    return jnp.maximum(jnp.ceil(standard.exponential(draw.key, draw.shape) / -jnp.log1p(-p)), 1)


def _poisson_from(draw: Draw, key: jax.Array, rate: Value) -> Value:
    draw.require((rate >= 0) & (rate <= _LARGEST_RATE), "the rate is negative, too large or NaN")
    return counts.poisson(key, draw.shape, rate)


@samples(basic.PoissonRV)
def _poisson(draw: Draw, rate: Value) -> Value:
    return _poisson_from(draw, draw.key, rate)


@samples(basic.NegBinomialRV)
def _negative_binomial(draw: Draw, n: Value, p: Value) -> Value:
    draw.require((n > 0) & (p > 0) & (p <= 1), "n must be positive and 0 < p <= 1")
    first, second = draw.keys(2)
    return _poisson_from(draw, second, standard.gamma(first, draw.shape, n) * (1 - p) / p)


@samples(basic.BinomialRV)
def _binomial(draw: Draw, n: Value, p: Value) -> Value:
    require_probability(draw, p)
    return counts.binomial(draw.key, draw.shape, require_count(draw, n), p)


@samples(basic.BetaBinomialRV)
def _beta_binomial(draw: Draw, n: Value, a: Value, b: Value) -> Value:
    is_count = (n >= 0) & (n == namespace(n).trunc(n))
    draw.require(is_count & (a > 0) & (a < np.inf) & (b > 0), "n must be a count, a and b positive")
    first, second = draw.keys(2)
    p = standard.beta(first, draw.shape, a, b)
    return counts.binomial(second, draw.shape, n, p)


@samples(basic.HyperGeometricRV)
def _hypergeometric(draw: Draw, good: Value, bad: Value, n: Value) -> Value:
    good, bad = require_count(draw, good, "ngood"), require_count(draw, bad, "nbad")
    n = require_count(draw, n)
    draw.require(n <= good + bad, "ngood + nbad < nsample")
    draw.require((good < 1e9) & (bad < 1e9), "both ngood and nbad must be less than 1000000000")
    return counts.hypergeometric(draw.key, draw.shape, good, bad, n)


@samples(basic.IntegersRV, in_float64=False)
def _integers(draw: Draw, low: Value, high: Value) -> Value:
    low, high = cast(low, np.int64), cast(high, np.int64)
    draw.require((low < high) | (prod(draw.shape) == 0), "low >= high")
    width = cast(high, np.uint64) - cast(low, np.uint64)

    def narrow() -> Value:
        bits = jax.random.bits(draw.key, draw.shape, np.uint64)
        return ((bits >> 32) * width + ((bits & 0xFFFFFFFF) * width >> 32)) >> 32

    def wide() -> Value:
        """The top 64 bits of the width times 128 random bits. With only 64, some values would be favoured."""
        widths = jnp.broadcast_to(width, draw.shape)
        bits, more = (jax.random.bits(key, draw.shape, np.uint64) for key in draw.keys(2))
        finer = jax.lax.mulhi(more, widths)
        return jax.lax.mulhi(bits, widths) + (bits * widths + finer < finer)

    return low + cast(jax.lax.cond(jnp.all(width <= _WIDEST_FOR_64_BITS), narrow, wide), np.int64)


@samples("pymc.distributions.discrete.DiscreteUniformRV", in_float64=False)
def _discrete_uniform(draw: Draw, lower: Value, upper: Value) -> Value:
    return _integers(draw, lower, cast(upper, np.int64) + 1)


@samples(basic.CategoricalRV)
def _categorical(draw: Draw, p: Value) -> Value:
    cumulative = jnp.cumsum(p, -1)
    total = cumulative[..., -1]
    # Rounding in `p` must not open a way past the last category.
    u = standard.uniform(draw.key, draw.shape) * jnp.where(jnp.abs(total - 1) < 1e-4, total, 1)
    if p.shape[-1] <= _MOST_CATEGORIES_TO_COMPARE:
        return sum(cast(cumulative[..., k] < u, np.int64) for k in range(p.shape[-1]))
    if total.size == 1:
        return jnp.searchsorted(cumulative.ravel(), u)
    return (cumulative < u[..., None]).sum(-1)


def _items(draw: Draw, source: Value) -> tuple[int, Value | None]:
    """How many items there are to choose from, and the batched items unless they are just numbered."""
    core = draw.call.op.ndims_params[0]
    if core > 0:
        shape = source.shape[source.ndim - core :]
        return shape[0], jnp.broadcast_to(source, draw.shape + shape)
    if len(np.unique(source)) != 1:
        raise ValueError(f"Every member of a batch must choose from the same number of items, not {source}.")
    return int(source.flat[0]), None


def _take(items: Value | None, order: Value) -> Value:
    if items is None:
        return order
    trailing = items.ndim - order.ndim
    return jnp.take_along_axis(items, order.reshape(order.shape + (1,) * trailing), order.ndim - 1)


def _static_if_count(op: basic.RandomVariable) -> list[int]:
    return [0] if op.ndims_params[0] == 0 else []


@samples(basic.PermutationRV, in_float64=False, static=_static_if_count)
def _permutation(draw: Draw, source: Value) -> Value:
    count, items = _items(draw, source)
    return _take(items, jnp.argsort(jax.random.bits(draw.key, (*draw.shape, max(count, 0)), np.uint64), -1))


@samples(basic.ChoiceWithoutReplacement, in_float64=False, static=lambda op: [*_static_if_count(op), -1])
def _choice_without_replacement(draw: Draw, source: Value, *rest: Value) -> Value:
    """The first items to arrive, if each waits for an exponential time with its weight as the rate."""
    *weights, lengths = rest
    core_shape = integers(lengths[(0,) * (lengths.ndim - 1)])
    (count, items), taken = _items(draw, source), prod(core_shape)
    if taken > count:
        raise ValueError("Cannot take a larger sample than population when replace is False")
    arrivals = standard.exponential(draw.key, (*draw.shape, count))
    for p in weights:
        if p.shape[-1] != count:
            raise ValueError("a and p must have same size")
        tolerance = np.sqrt(np.finfo(dtypes.common_in_numpy(p, 0.5)).eps)
        is_normalized = abs(cast(p, np.float64).sum(-1) - 1) <= tolerance
        draw.require((p >= 0).all(-1) & is_normalized, "p must be non-negative and sum to 1")
        draw.require((p > 0).sum(-1) >= taken, "fewer non-zero entries in p than size")
        arrivals = arrivals / p
    chosen = _take(items, jnp.argsort(arrivals, -1)[..., :taken])
    return chosen.reshape(draw.shape + core_shape + chosen.shape[len(draw.shape) + 1 :])
