"""Sweeps along regular paths in probability space, with no exp or log inside the loop.

This can underflow where log space does not. `is_exact` says whether it did.

A step works with the values that it has just computed, and only hands its carry to the product. Any other
use makes XLA copy the carry, which takes longer than the rest of the step.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, Shape, contract, cut, pad, sum_to
from sumout._base.semiring import escaped_underflow, finite_or_zero
from sumout._execute.xla.chain import ChainLayout, Potentials, if_active, spread
from sumout._execute.xla.cpu import on_cpu, once, reduced, summed

# Up to this many entries, the steady table's marginal is added up inside the loop: for one path, for many.
_MAX_RUNNING_TOTAL = 49, 128
# An unsigned position needs no code for negative indices.
_ZERO, _ONE = np.uint32(0), np.uint32(1)


class ScaledForward(NamedTuple):
    """A forward sweep's result, as in log space, and what the backward sweep and the check need."""

    message: Array  # (*message axes, paths), in log space
    offset: Array  # (paths,)
    steady: Array  # the potentials' exponentials, which peak at 1
    varying: Array
    # (length + 1, *axes, paths): the message into each position times its scale, laid over the table, and
    # times the varying potential if that is narrow. The last row is spare.
    laid: Array
    # (length + 1, paths). The first is held as 0, so that the backward sweep puts zeros in the spare row.
    scales: Array
    last: Array  # the last message, not normalised
    least: Array  # the least value that each entry of a message took


def _read(values: Array | None, position: Array, axis: int = 0) -> Array:
    """A position past the end reads the last. So an axis of size 1 serves every position."""
    if values is None or values.shape[axis] == 1:
        return values if values is None else jnp.squeeze(values, axis)
    return lax.dynamic_index_in_dim(values, position, axis % values.ndim, keepdims=False)


def _written(values: Array, position: Array, row: Array, axis: int = 0) -> Array:
    return lax.dynamic_update_index_in_dim(values, row, position, axis % values.ndim)


def _weights(logs: Array, count: int) -> tuple[Array, Array]:
    """Exponentials that peak at 1 over the first `count` axes; and their shift, without those axes."""
    top = finite_or_zero(reduced(lax.max, logs, count))
    return jnp.exp(logs - top), top.reshape(logs.shape[count:])


def _weights_shape(chain: ChainLayout, varying: Array) -> Shape:
    """The shape of a position's weights: the message before, times the varying potential."""
    linked = tuple(size if axis in chain.link else 1 for axis, size in enumerate(chain.axes))
    return (*np.broadcast_shapes(linked, varying.shape[:-2]), chain.paths)


def _is_narrow(chain: ChainLayout, varying: Array) -> bool:
    """Whether the varying potential reads only the variables of the message before."""
    return all(size == 1 or axis in chain.link for axis, size in enumerate(varying.shape[:-2]))


def _all_weights(chain: ChainLayout, swept: ScaledForward) -> Array:
    """Each position's weights, and then a spare row."""
    if _is_narrow(chain, swept.varying):
        return swept.laid
    return swept.laid * pad(jnp.moveaxis(swept.varying, -2, 0), 0, 0, 1)


def _exponent(values: Array) -> Array:
    """The floor of the base-2 logarithm of positive normal floats."""
    limits = jnp.finfo(values.dtype)
    return (lax.bitcast_convert_type(values, f"int{limits.bits}") >> limits.nmant) - (limits.maxexp - 1)


def _scale_for(total: Array) -> Array:
    """The power of 2 that brings the total into [1/2, 1): exact, and it needs no division and no log."""
    limits = jnp.finfo(total.dtype)
    return lax.bitcast_convert_type((limits.maxexp - 2 - _exponent(total)) << limits.nmant, total.dtype)


def forward(chain: ChainLayout, potentials: Potentials) -> ScaledForward:
    steady, steady_top = _weights(potentials.steady, len(chain.axes))
    varying, varying_top = _weights(potentials.varying, len(chain.axes))
    is_narrow, dtype = _is_narrow(chain, varying), varying.dtype

    def total_of(values: Array) -> Array:
        return reduced(lax.add, values, values.ndim - 1).ravel()

    def laid_at(position: Array, message: Array) -> Array:
        laid = spread(message, chain.link, chain.axes)
        return laid * _read(varying, position, -2) if is_narrow else laid

    def advance(position: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        (laid, _, least, doublings, all_laid, scales), following = carry, position + _ONE
        weights = laid if is_narrow else laid * _read(varying, position, -2)
        sent = summed((1, *chain.message_shape), _read(steady, position, -2), weights)[0]
        sent = once(if_active(_read(chain.active, position), sent, 1))
        # The scale comes from the step's input, so that the processor can find it beside the product.
        scale = once(_scale_for(total_of(laid)))
        laid = once(laid_at(following, sent * scale))
        least = lax.select(sent < least, sent, least)
        doublings += if_active(_read(chain.active, following), _exponent(scale), 0)
        return (
            laid,
            sent,
            least,
            doublings,
            _written(all_laid, following, laid),
            _written(scales, following, scale),
        )

    ones, rows = jnp.ones(chain.message_shape, dtype), chain.length + 1
    first, scales = laid_at(_ZERO, ones), jnp.zeros((rows, chain.paths), dtype)
    laid = _written(jnp.zeros((rows, *first.shape), dtype), _ZERO, first)
    start = first, ones, ones, jnp.zeros_like(_exponent(scales[0])), laid, scales
    _, last, least, doublings, laid, scales = lax.fori_loop(_ZERO, np.uint32(chain.length), advance, start)
    doublings -= _exponent(scales[-1])
    total, tops = total_of(last), if_active(chain.active, varying_top + steady_top, 0).sum(0)
    offset = tops - math.log(2) * doublings.astype(dtype) + jnp.log(total)
    return ScaledForward(jnp.log(last / total), offset, steady, varying, laid, scales, last, least)


def is_exact(chain: ChainLayout, potentials: Potentials, swept: ScaledForward) -> Array:
    """Whether every entry of every message was far above the smallest float, or truly zero.

    Potentials are at most 1, and a scaled message adds up to less than the number of table entries. So
    underflow moves an entry by at most a few times the smallest float for each of those.
    """
    limits, dtype = jnp.finfo(swept.last.dtype), swept.last.dtype
    floor = 4 * math.prod(chain.axes) * float(limits.tiny) / float(limits.eps)
    possible = lax.optimization_barrier(potentials.varying > -jnp.inf)  # So the logs need not be kept.

    def sums() -> Array:
        return jax.vmap(if_active, (0, 0, None))(chain.active, sent_messages(chain, swept), np.inf)

    def routes(large: Array) -> Array:
        received = jnp.concatenate([jnp.ones_like(large[:1]), large[:-1]])
        reached = jax.vmap(lambda message: spread(message, chain.link, chain.axes))(received)
        reached &= jnp.moveaxis(possible, -2, 0)
        return _sent(chain, reached.astype(dtype), (potentials.steady > -jnp.inf).astype(dtype))

    return jnp.isfinite(swept.offset).all() & escaped_underflow(swept.least, floor, sums, routes)


def sent_messages(chain: ChainLayout, swept: ScaledForward) -> Array:
    """Each position's message, of (length, *message axes, paths), up to a factor."""
    return _sent(chain, _all_weights(chain, swept)[:-1], swept.steady)


def _sent(chain: ChainLayout, weights: Array, steady: Array) -> Array:
    return summed((chain.length, 1, *chain.message_shape), weights, jnp.moveaxis(steady, -2, 0))[:, 0]


def backward(chain: ChainLayout, swept: ScaledForward, marginal: Array) -> Potentials:
    """From the last message's marginal, of (*message axes, paths), the marginals of both potentials.

    The sweep carries the ratio of each message's marginal to its value, which `is_exact` keeps in range.
    """
    steady, varying, dtype = swept.steady, swept.varying, marginal.dtype
    pull = jax.linear_transpose(lambda message: spread(message, chain.link, chain.axes), swept.last)
    table_shape, last = (*steady.shape[:-2], steady.shape[-1]), np.uint32(chain.length - 1)
    is_small = math.prod(table_shape[:-1]) <= _MAX_RUNNING_TOTAL[chain.paths > 1]
    in_loop = steady.shape[-2] == 1 and not chain.drifts(dtype) and (is_small or chain.paths > 1)
    running = (*table_shape[:-1], chain.paths) if is_small else table_shape
    # Narrow weights are read once more, and their marginals can take their place.
    in_place = on_cpu() and _is_narrow(chain, varying)

    def weights_at(position: Array) -> Array:
        return _read(swept.laid, position) * (
            1 if _is_narrow(chain, varying) else _read(varying, position, -2)
        )

    def tallied(tally: Array, position: Array, ratio: Array) -> Array:
        """Add a position to the steady table's counts, or keep its ratio for one product after the loop."""
        if in_loop:
            return tally + summed(running, weights_at(position), ratio[None])
        return _written(tally, position, ratio)

    def retreat(count: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        (ratio, tally, marginals), position = carry, last - count
        ahead = summed(_weights_shape(chain, varying), _read(steady, position, -2), ratio[None])
        ahead = once(ahead) if steady.size > 1 else ahead  # With no table, it is only a broadcast.
        laid = _read(swept.laid, position)
        ratio = summed(laid.shape, ahead, _read(marginals if in_place else varying, position, -2))
        # Where a message is zero its ratio could grow without bound, and is never needed.
        (ratio,) = pull(jnp.where(laid > 0, ratio * _read(swept.scales, position), 0))
        before = lax.min(position - _ONE, last + _ONE)  # It wraps round to the spare row.
        ratio = once(if_active(_read(chain.active, before), ratio, 0))
        row = summed((*varying.shape[:-2], chain.paths), ahead, weights_at(position))
        if in_place:  # No ratio is negative. The test only orders the write after the read.
            row = jnp.where(ratio[(0,) * (ratio.ndim - 1)] < 0, 0, row)
        return ratio, tallied(tally, before, ratio), _written(marginals, position, row, -2)

    ratio = jnp.where(swept.last > 0, marginal / swept.last, 0)
    tally = jnp.zeros(running if in_loop else (chain.length + 1, *ratio.shape), dtype)
    start = ratio, tallied(tally, last, ratio), varying if in_place else jnp.zeros_like(varying)
    _, tally, marginals = lax.fori_loop(_ZERO, last + _ONE, retreat, start)
    if in_loop:
        counts = sum_to(tally, table_shape)[None]
    else:
        rows = len(tally) if steady.shape[-2] > 1 else 1
        counts = contract(_all_weights(chain, swept), tally[:, None], (rows, *table_shape))
    return Potentials(jnp.moveaxis(cut(counts, 0, 0, steady.shape[-2]), 0, -2) * steady, marginals)
