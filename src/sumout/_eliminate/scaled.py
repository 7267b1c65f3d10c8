"""Sweeps along regular paths in probability space: no exp or log inside the loop.

This can underflow where log space does not. `is_exact` says whether it did.
"""

import math
import string
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sumout._arrays import Array, Shape, broadcast, reshape, sum_to
from sumout._eliminate.batch import all_in_batch
from sumout._eliminate.chain import Chain, Potentials, spread
from sumout._semiring import finite_max

# Multiplying and summing beats a matrix product below this many multiplications.
_MIN_DOT_WORK = 1024


class Forward(NamedTuple):
    """As in log space; then the potentials as weights, and each message before it was rescaled."""

    message: Array
    offset: Array
    steady: Array
    varying: Array
    raw: Array


def _contract(left: Array, right: Array, shape: Shape) -> Array:
    """The product of two arrays of equal rank, summed down to `shape`."""
    full = jnp.broadcast_shapes(left.shape, right.shape, shape)
    if math.prod(full) < max(_MIN_DOT_WORK, 4 * max(left.size, right.size)):
        return broadcast(sum_to(left * right, shape), shape)
    kept = tuple(min(n, max(a, b)) for n, a, b in zip(shape, left.shape, right.shape, strict=True))
    names = (
        "".join(c for c, n in zip(string.ascii_letters, s, strict=False) if n > 1)
        for s in (left.shape, right.shape, kept)
    )
    product = jnp.einsum("{},{}->{}".format(*names), left.squeeze(), right.squeeze(), precision="highest")
    return broadcast(reshape(product, kept), shape)


def _totals(messages: Array, first_axis: int) -> Array:
    return messages.sum(tuple(range(first_axis, messages.ndim - 1)), keepdims=True)


def _reciprocal(values: Array) -> Array:
    return jnp.where(values > 0, 1 / jnp.where(values > 0, values, 1), 0)


def _activity(chain: Chain, ndim: int) -> Array:
    return (
        None if chain.active is None else chain.active.reshape(chain.length, *(1,) * (ndim - 2), chain.paths)
    )


def forward(chain: Chain, potentials: Potentials) -> Forward:
    states = tuple(range(len(chain.axes)))
    steady_top = finite_max(potentials.steady, states)
    varying_top = finite_max(potentials.varying, tuple(axis + 1 for axis in states))
    steady, varying = jnp.exp(potentials.steady - steady_top), jnp.exp(potentials.varying - varying_top)

    def advance(raw: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, active = row
        weights = spread(raw / _totals(raw, 0), chain.link, chain.axes) * weights
        raw = _contract(weights, steady, (1, *chain.message_shape))[0]
        raw = raw if active is None else jnp.where(active, raw, 1)
        return raw, raw

    last, raw = lax.scan(advance, jnp.ones(chain.message_shape, varying.dtype), (varying, chain.active))
    logs = jnp.log(_totals(raw, 1)) + varying_top[:, 0] + steady_top[0]
    logs = logs if chain.active is None else jnp.where(_activity(chain, logs.ndim), logs, 0)
    # The sweep starts from ones, which its first step rescales.
    offset = logs.sum(0).reshape(chain.paths) + math.log(math.prod(chain.axes[1:]))
    return Forward(jnp.log(last / _totals(last, 0)), offset, steady, varying, raw)


def _incoming(chain: Chain, raw: Array) -> Array:
    """The rescaled message before each position, laid over its table."""
    before = jnp.concatenate([jnp.ones_like(raw[:1]), raw[:-1]])
    return jax.vmap(lambda message: spread(message, chain.link, chain.axes))(before / _totals(before, 1))


def is_exact(chain: Chain, potentials: Potentials, swept: Forward) -> Array:
    """Whether every entry of every message is far above the smallest float, or truly zero.

    All weights are at most 1, so underflow moves an entry by at most the smallest float per term.
    """
    limits = jnp.finfo(swept.raw.dtype)
    large = swept.raw >= 4 * math.prod(chain.axes) * float(limits.tiny) / float(limits.eps)

    def zeros_are_true() -> Array:
        reached = (_incoming(chain, swept.raw) > 0) & (potentials.varying > -jnp.inf)
        allowed = (potentials.steady > -jnp.inf)[None]
        routes = _contract(
            reached.astype(swept.raw.dtype), allowed.astype(swept.raw.dtype), large[:, None].shape
        )
        return (large | (routes[:, 0] == 0)).all()

    return jnp.isfinite(swept.offset).all() & lax.cond(
        all_in_batch(large.all()), lambda: True, zeros_are_true
    )


def backward(chain: Chain, swept: Forward, marginal: Array) -> Potentials:
    """From the last message's marginal, the marginals of both potentials.

    The sweep carries each message's marginal over its raw value, which `is_exact` keeps in range.
    """
    weights = _incoming(chain, swept.raw) * swept.varying
    if chain.active is not None:
        weights = jnp.where(_activity(chain, weights.ndim), weights, 0)
    before = jnp.concatenate([jnp.ones_like(swept.raw[:1]), swept.raw[:-1]])
    rescale = jnp.where(before > 0, 1 / _totals(before, 1), 0)
    if chain.active is not None:
        rescale = jnp.where(_activity(chain, rescale.ndim), rescale, 0)

    def retreat(ratio: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        varying, scale = row
        ahead = _contract(swept.steady, ratio[None], weights.shape[1:])
        laid, pull = jax.vjp(lambda message: spread(message, chain.link, chain.axes), ratio)
        return pull(sum_to(ahead * varying, laid.shape))[0] * scale, (ahead, ratio)

    start = marginal * _reciprocal(swept.raw[-1])
    _, (ahead, ratios) = lax.scan(retreat, start, (swept.varying, rescale), reverse=True)
    steady = _contract(weights, ratios[:, None], (1, *swept.steady.shape))[0] * swept.steady
    return Potentials(steady, sum_to(weights * ahead, swept.varying.shape))
