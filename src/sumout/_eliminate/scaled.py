"""Sweeps along regular paths in probability space: no exp or log inside the loop.

This can underflow where log space does not. `is_exact` says whether it did.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._arrays import Array, Shape, broadcast, contract, cut, reshape
from sumout._eliminate.batch import all_in_batch
from sumout._eliminate.chain import Chain, Potentials, spread

# XLA fuses a sum that is written out term by term, and runs a short `reduce` several times slower.
_MAX_WRITTEN_OUT = 16
# Up to this many entries, the steady table's marginal is added up inside the loop.
_MAX_RUNNING_TOTAL = 128
# A running total of float32 drifts on longer paths than this.
_MAX_FLOAT32_STEPS = 1024


class Forward(NamedTuple):
    """As in log space; then the potentials as weights, and what the backward sweep and the check need.

    `received` has the message into each position, before it was multiplied by its entry in `scales`.
    """

    message: Array
    offset: Array
    steady: Array
    varying: Array
    received: Array
    scales: Array
    last: Array
    least: Array


def _folded(combine: Callable[[Array, Array], Array], shape: Shape, *factors: Array) -> Array | None:
    """The product of the factors, reduced to `shape` term by term; None if there are too many terms."""
    full = np.broadcast_shapes(*(factor.shape for factor in factors))
    axes = [axis for axis, size in enumerate(shape) if size < full[axis]]
    if math.prod(full[axis] for axis in axes) > _MAX_WRITTEN_OUT:
        return None

    def entry(factor: Array, index: tuple[int, ...]) -> Array:
        for axis, i in zip(axes, index, strict=True):
            factor = cut(factor, axis, i, i + 1) if factor.shape[axis] > 1 else factor
        return factor

    indices = itertools.product(*(range(full[axis]) for axis in axes))
    terms = [functools.reduce(lax.mul, [entry(factor, index) for factor in factors]) for index in indices]
    return broadcast(functools.reduce(combine, terms), shape)


def _summed(shape: Shape, left: Array, right: Array | None = None) -> Array:
    folded = _folded(lax.add, shape, *([left] if right is None else [left, right]))
    if folded is not None:
        return folded
    return contract(left, jnp.ones((1,) * left.ndim, left.dtype) if right is None else right, shape)


def _multiplier(steady: Array, given: Shape, shape: Shape) -> Callable[[Array, Array], Array]:
    """From a position and x, `_summed(shape, that position's steady table, x)`."""
    if steady.shape[-2] > 1:
        return lambda position, x: _summed(shape, _at(steady, position), x)
    table = jnp.squeeze(steady, -2)
    summed = [axis for axis, size in enumerate(table.shape) if shape[axis] < size]
    if math.prod(table.shape[axis] for axis in summed) <= _MAX_WRITTEN_OUT or not (
        math.prod(given) * math.prod(shape) == table.size and all(given[axis] > 1 for axis in summed)
    ):
        return lambda position, x: _summed(shape, table, x)
    # A matrix is best laid out, once, with its summed axis last.
    matrix = jnp.moveaxis(table, summed, range(-len(summed), 0)).reshape(math.prod(shape), math.prod(given))
    matrix = lax.optimization_barrier(matrix)
    return lambda position, x: jnp.dot(matrix, x.ravel(), precision="highest").reshape(shape)


def _weights(logs: Array, count: int) -> tuple[Array, Array]:
    """Exponentials that peak at 1 over the first `count` axes; and their shift, without those axes."""
    top = _folded(lax.max, (*[1] * count, *logs.shape[count:]), logs)
    top = logs.max(tuple(range(count)), keepdims=True) if top is None else top
    top = jnp.where(jnp.isfinite(top), top, 0)
    return jnp.exp(logs - top), top.reshape(logs.shape[count:])


def _scan(body: Callable, start: object, rows: object, length: int, reverse: bool = False) -> tuple:
    """`lax.scan` with a body that also takes the position. Axes of size 1 slow a loop, so it drops them."""
    (carry, carry_tree), (xs, row_tree) = jax.tree.flatten(start), jax.tree.flatten(rows)
    results = []

    def restored(flat: list[Array]) -> object:
        return jax.tree.unflatten(
            carry_tree, (reshape(x, like.shape) for x, like in zip(flat, carry, strict=True))
        )

    def squeezed(state: tuple[Array, list[Array]], row: list[Array]) -> tuple[Any, Any]:
        position, flat = state
        row = [reshape(x, like.shape[1:]) for x, like in zip(row, xs, strict=True)]
        after, result = body(position, restored(flat), jax.tree.unflatten(row_tree, row))
        results.append(jax.tree.map(jax.typeof, result))
        flat = [x.squeeze() for x in jax.tree.leaves(after)]
        return ((lax.sub if reverse else lax.add)(position, np.uint32(1)), flat), jax.tree.map(
            jnp.squeeze, result
        )

    first = np.uint32(length - 1 if reverse else 0), [x.squeeze() for x in carry]
    flat_rows = [x.reshape(length, *(size for size in x.shape[1:] if size > 1)) for x in xs]
    (_, end), ys = lax.scan(squeezed, first, flat_rows, length, reverse)
    return restored(end), jax.tree.map(lambda y, like: y.reshape(length, *like.shape), ys, results[-1])


def _at(varying: Array, position: Array) -> Array:
    return lax.dynamic_index_in_dim(varying, position, varying.ndim - 2, keepdims=False)


def _laid_shape(chain: Chain, varying: Array) -> Shape:
    """The shape of a position's weights: the message before, times the varying potential."""
    linked = tuple(size if axis in chain.link else 1 for axis, size in enumerate(chain.axes))
    return (*np.broadcast_shapes(linked, varying.shape[:-2]), chain.paths)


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
    through = _multiplier(steady, _laid_shape(chain, varying), (1, *chain.message_shape))
    single = (*[1] * (len(chain.axes) - 1), chain.paths)

    # XLA repeats a product in every result that reads it, so a step's only use of its own is to carry it.
    def advance(position: Array, carry: tuple[Array, Array], active: Array) -> tuple[object, object]:
        received, least = carry
        scale = _scale_for(_summed(single, received))
        weights = spread(received * scale, chain.link, chain.axes) * _at(varying, position)
        sent = _if_active(active, through(position, weights)[0], 1)
        return (sent, jnp.minimum(least, received)), (received, scale)

    ones = jnp.ones(chain.message_shape, varying.dtype)
    (last, least), (received, scales) = _scan(advance, (ones, ones), chain.active, chain.length)
    halvings = -_exponent(scales.reshape(chain.length, chain.paths)).astype(last.dtype)
    logs = math.log(2) * halvings + varying_top + steady_top
    total = _summed(single, last)
    offset = _if_active(chain.active, logs, 0).sum(0) + jnp.log(total.ravel())
    return Forward(
        jnp.log(last / total), offset, steady, varying, received, scales, last, jnp.minimum(least, last)
    )


def _laid(chain: Chain, messages: Array) -> Array:
    return jax.vmap(lambda message: spread(message, chain.link, chain.axes))(messages)


def is_exact(chain: Chain, potentials: Potentials, swept: Forward) -> Array:
    """Whether every entry of every message was far above the smallest float, or truly zero.

    All weights are at most 1, so underflow moves an entry by at most the smallest float per term.
    """
    limits, dtype = jnp.finfo(swept.last.dtype), swept.last.dtype
    floor = 4 * math.prod(chain.axes) * float(limits.tiny) / float(limits.eps)

    def zeros_are_true() -> Array:
        large = jnp.concatenate([swept.received[1:], swept.last[None]]) >= floor
        reached = (_laid(chain, swept.received) > 0) & jnp.moveaxis(potentials.varying > -jnp.inf, -2, 0)
        allowed = jnp.moveaxis(potentials.steady > -jnp.inf, -2, 0)
        routes = _summed(large[:, None].shape, reached.astype(dtype), allowed.astype(dtype))
        return (large | (routes[:, 0] == 0)).all()

    all_large = all_in_batch((swept.least >= floor).all())
    return jnp.isfinite(swept.offset).all() & lax.cond(all_large, lambda: True, zeros_are_true)


def backward(chain: Chain, swept: Forward, marginal: Array) -> Potentials:
    """From the last message's marginal, the marginals of both potentials.

    The sweep carries each message's marginal over its value, which `is_exact` keeps in range.
    """
    steady, dtype = swept.steady, marginal.dtype
    back = _multiplier(steady, (1, *chain.message_shape), _laid_shape(chain, swept.varying))
    accurate = dtype.itemsize >= 8 or chain.length <= _MAX_FLOAT32_STEPS
    table_shape = (*steady.shape[:-2], steady.shape[-1])
    is_small = math.prod(table_shape[:-1]) <= _MAX_RUNNING_TOTAL
    in_loop = steady.shape[-2] == 1 and accurate and (is_small or chain.paths > 1)
    running = (*table_shape[:-1], chain.paths) if is_small else table_shape
    own_shape = (*swept.varying.shape[:-2], chain.paths)
    # A potential on the received message's variables has its marginal, which is at hand a step later.
    is_delayed = all(size == 1 or axis in chain.link for axis, size in enumerate(own_shape[:-1]))

    def recorded(found: Array, position: Array, *factors: Array) -> Array:
        return lax.dynamic_update_index_in_dim(found, _summed(own_shape, *factors), position, found.ndim - 2)

    def retreat(position: Array, carry: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[object, object]:
        (ratio, sent, counts, found), (received, scale, active) = carry, row
        if is_delayed:  # The first write, past the end, lands on the last position and is replaced.
            found = recorded(found, position + 1, spread(ratio * sent, chain.link, chain.axes))
        ratio, weights = _if_active(active, ratio, 0)[None], _at(swept.varying, position)
        laid, pull = jax.vjp(lambda message: spread(message, chain.link, chain.axes), received * scale)
        ahead = back(position, ratio) * weights
        # Where a message is zero its ratio could grow without bound, and is never needed.
        before = jnp.where(received > 0, pull(_summed(laid.shape, ahead))[0] * scale, 0)
        if not is_delayed:
            found = recorded(found, position, ahead, laid)
        if in_loop:
            return (before, received, counts + _summed(running, laid * weights, ratio), found), None
        return (before, received, None, found), (laid * weights, ratio)

    ratio = jnp.where(swept.last > 0, marginal / swept.last, 0)
    start = ratio, swept.last, jnp.zeros(running, dtype) if in_loop else None, jnp.zeros_like(swept.varying)
    rows = (swept.received, swept.scales, chain.active)
    (ratio, sent, counts, found), stored = _scan(retreat, start, rows, chain.length, reverse=True)
    if is_delayed:
        found = recorded(found, 0, spread(ratio * sent, chain.link, chain.axes))
    if in_loop:
        counts = _summed(table_shape, counts)[..., None, :]
    else:
        counts = jnp.moveaxis(contract(stored[0], stored[1], (steady.shape[-2], *table_shape)), 0, -2)
    return Potentials(counts * steady, found)
