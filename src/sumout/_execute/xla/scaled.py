"""Sweeps along regular paths in probability space: no exp or log inside the loop.

This can underflow where log space does not. `is_exact` says whether it did.

A step works with the values that it has just computed, and only hands its carry to the product. Any other
use makes XLA copy the carry, which stalls the processor for longer than the whole step takes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, Shape, contract, cut, folded, pad
from sumout._base.batching import all_in_batch
from sumout._execute.xla.chain import Chain, Potentials, spread
from sumout._execute.xla.loops import ONE, accumulated, loop, multiplier, once, read, summed, written

# Up to this many entries, the steady table's marginal is added up inside the loop: for one path, for many.
_MAX_RUNNING_TOTAL = 49, 128


class Forward(NamedTuple):
    """As in log space; then the potentials as weights, and what the backward sweep and the check need.

    `laid` has the message into each position, times its entry in `scales`, laid over the table. It
    includes the varying potential if that is narrow, and has a spare last row. The first scale is 1, but is
    held as 0: that makes the backward sweep's last result zero, which goes with the spare row.
    """

    message: Array
    offset: Array
    steady: Array
    varying: Array
    laid: Array
    scales: Array
    last: Array
    least: Array


def _multiplier(steady: Array, given: Shape, shape: Shape) -> Callable[[Array, Array], Array]:
    """From a position and x, `summed(shape, that position's steady table, x)`."""
    if steady.shape[-2] > 1:
        return lambda position, x: summed(shape, read(steady, position, -2), x)
    multiply = multiplier(jnp.squeeze(steady, -2), given, shape)
    return lambda position, x: multiply(x)


def _weights(logs: Array, count: int) -> tuple[Array, Array]:
    """Exponentials that peak at 1 over the first `count` axes; and their shift, without those axes."""
    top = folded(lax.max, (*[1] * count, *logs.shape[count:]), logs)
    top = logs.max(tuple(range(count)), keepdims=True) if top is None else top
    top = jnp.where(jnp.isfinite(top), top, 0)
    return jnp.exp(logs - top), top.reshape(logs.shape[count:])


def _weights_shape(chain: Chain, varying: Array) -> Shape:
    """The shape of a position's weights: the message before, times the varying potential."""
    linked = tuple(size if axis in chain.link else 1 for axis, size in enumerate(chain.axes))
    return (*np.broadcast_shapes(linked, varying.shape[:-2]), chain.paths)


def _is_narrow(chain: Chain, varying: Array) -> bool:
    """Whether the varying potential reads only the variables of the message before."""
    return all(size == 1 or axis in chain.link for axis, size in enumerate(varying.shape[:-2]))


def _all_weights(chain: Chain, swept: Forward) -> Array:
    """Each position's weights, and then a spare row."""
    if _is_narrow(chain, swept.varying):
        return swept.laid
    return swept.laid * pad(jnp.moveaxis(swept.varying, -2, 0), 0, 0, 1)


def _if_active(active: Array | None, values: Array, otherwise: float) -> Array:
    return values if active is None else jnp.where(active, values, otherwise)


def _exponent(values: Array) -> Array:
    """The floor of the base-2 logarithm of positive normal floats."""
    limits = jnp.finfo(values.dtype)
    return (lax.bitcast_convert_type(values, f"int{limits.bits}") >> limits.nmant) - (limits.maxexp - 1)


def _scale_for(total: Array) -> Array:
    """The power of 2 that brings the total into [1/2, 1): exact, and it needs no division and no log."""
    limits = jnp.finfo(total.dtype)
    return lax.bitcast_convert_type((limits.maxexp - 2 - _exponent(total)) << limits.nmant, total.dtype)


def forward(chain: Chain, potentials: Potentials) -> Forward:
    steady, steady_top = _weights(potentials.steady, len(chain.axes))
    varying, varying_top = _weights(potentials.varying, len(chain.axes))
    through = _multiplier(steady, _weights_shape(chain, varying), (1, *chain.message_shape))
    is_narrow, dtype = _is_narrow(chain, varying), varying.dtype

    def total_of(values: Array) -> Array:
        return summed((*[1] * (values.ndim - 1), chain.paths), values).ravel()

    def laid_at(position: Array, message: Array) -> Array:
        laid = spread(message, chain.link, chain.axes)
        return laid * read(varying, position, -2) if is_narrow else laid

    def advance(position: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        (laid, _, least, doublings, all_laid, scales), following = carry, position + ONE
        sent = through(position, laid if is_narrow else laid * read(varying, position, -2))[0]
        sent = once(_if_active(read(chain.active, position), sent, 1))
        # The scale comes from the step's input, so that the processor can find it beside the product.
        scale = once(_scale_for(total_of(laid)))
        laid = once(laid_at(following, sent * scale))
        least = accumulated(lambda old, new: lax.select(new < old, new, old), least, sent)
        doublings = accumulated(
            jnp.add, doublings, _if_active(read(chain.active, following), _exponent(scale), 0)
        )
        return (
            laid,
            sent,
            least,
            doublings,
            written(all_laid, following, laid),
            written(scales, following, scale),
        )

    ones, rows = jnp.ones(chain.message_shape, dtype), chain.length + 1
    first, scales = laid_at(np.uint32(0), ones), jnp.zeros((rows, chain.paths), dtype)
    laid = written(jnp.zeros((rows, *first.shape), dtype), np.uint32(0), first)
    start = first, ones, ones, jnp.zeros_like(_exponent(scales[0])), laid, scales
    _, last, least, doublings, laid, scales = loop(advance, start, chain.length)
    doublings -= _exponent(scales[-1])
    total, tops = total_of(last), _if_active(chain.active, varying_top + steady_top, 0).sum(0)
    offset = tops - math.log(2) * doublings.astype(dtype) + jnp.log(total)
    return Forward(jnp.log(last / total), offset, steady, varying, laid, scales, last, least)


def is_exact(chain: Chain, potentials: Potentials, swept: Forward) -> Array:
    """Whether every entry of every message was far above the smallest float, or truly zero.

    Potentials are at most 1, and a scaled message adds up to less than the number of table entries. So
    underflow moves an entry by at most a few times the smallest float for each of those.
    """
    limits, dtype = jnp.finfo(swept.last.dtype), swept.last.dtype
    floor = 4 * math.prod(chain.axes) * float(limits.tiny) / float(limits.eps)
    possible = lax.optimization_barrier(potentials.varying > -jnp.inf)  # So the logs need not be kept.

    def zeros_are_true() -> Array:
        shape = (chain.length, 1, *chain.message_shape)
        sent = summed(shape, _all_weights(chain, swept)[:-1], jnp.moveaxis(swept.steady, -2, 0))[:, 0]
        large = jax.vmap(_if_active, (0, 0, None))(chain.active, sent >= floor, True)
        received = jnp.concatenate([jnp.ones_like(large[:1]), large[:-1]])
        reached = jax.vmap(lambda message: spread(message, chain.link, chain.axes))(received)
        reached &= jnp.moveaxis(possible, -2, 0)
        allowed = jnp.moveaxis(potentials.steady > -jnp.inf, -2, 0)
        routes = summed(shape, reached.astype(dtype), allowed.astype(dtype))
        return (large | (routes[:, 0] == 0)).all()

    all_large = all_in_batch((swept.least >= floor).all())
    return jnp.isfinite(swept.offset).all() & lax.cond(all_large, lambda: True, zeros_are_true)


def backward(chain: Chain, swept: Forward, marginal: Array) -> Potentials:
    """From the last message's marginal, the marginals of both potentials.

    The sweep carries each message's marginal over its value, which `is_exact` keeps in range.
    """
    steady, varying, dtype = swept.steady, swept.varying, marginal.dtype
    back = _multiplier(steady, (1, *chain.message_shape), _weights_shape(chain, varying))
    pull = jax.linear_transpose(lambda message: spread(message, chain.link, chain.axes), swept.last)
    table_shape = (*steady.shape[:-2], steady.shape[-1])
    is_small = math.prod(table_shape[:-1]) <= _MAX_RUNNING_TOTAL[chain.paths > 1]
    in_loop = steady.shape[-2] == 1 and not chain.drifts(dtype) and (is_small or chain.paths > 1)
    running = (*table_shape[:-1], chain.paths) if is_small else table_shape
    own_shape, is_narrow = (*varying.shape[:-2], chain.paths), _is_narrow(chain, varying)

    def weights_at(position: Array) -> Array:
        return read(swept.laid, position) * (1 if is_narrow else read(varying, position, -2))

    def tallied(tally: Array, position: Array, ratio: Array) -> Array:
        if in_loop:
            return accumulated(jnp.add, tally, summed(running, weights_at(position), ratio[None]))
        return written(tally, position, ratio)

    def retreat(position: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        (ratio, tally, found), laid = carry, read(swept.laid, position)
        ahead = back(position, ratio[None])
        ahead = once(ahead) if steady.size > 1 else ahead  # With no table, it is only a broadcast.
        ratio = summed(laid.shape, ahead, read(found if is_narrow else varying, position, -2))
        # Where a message is zero its ratio could grow without bound, and is never needed.
        (ratio,) = pull(jnp.where(laid > 0, ratio * read(swept.scales, position), 0))
        before = lax.min(position - ONE, np.uint32(chain.length))  # It wraps round to the spare row.
        ratio = once(_if_active(read(chain.active, before), ratio, 0))
        # No ratio is negative. The test only orders the write after the read, so that it can be in place.
        own = jnp.where(ratio[(0,) * (ratio.ndim - 1)] < 0, 0, summed(own_shape, ahead, weights_at(position)))
        return ratio, tallied(tally, before, ratio), written(found, position, own, -2)

    ratio = jnp.where(swept.last > 0, marginal / swept.last, 0)
    tally = jnp.zeros(running if in_loop else (chain.length + 1, *ratio.shape), dtype)
    # Narrow weights are read once more, and their marginals take their place.
    found = varying if is_narrow else jnp.zeros_like(varying)
    start = ratio, tallied(tally, np.uint32(chain.length - 1), ratio), found
    _, tally, found = loop(retreat, start, chain.length, reverse=True)
    if in_loop:
        counts = summed(table_shape, tally)[None]
    else:
        rows = len(tally) if steady.shape[-2] > 1 else 1
        counts = contract(_all_weights(chain, swept), tally[:, None], (rows, *table_shape))
    return Potentials(jnp.moveaxis(cut(counts, 0, 0, steady.shape[-2]), 0, -2) * steady, found)
