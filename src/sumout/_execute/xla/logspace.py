"""Sweeps along a batch of paths in log space: always exact, for any layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import MIN_TUNED, Array, along, broadcast, sum_to
from sumout._base.semiring import finite_max, finite_or_zero, safe_log
from sumout._execute.xla.chain import ChainLayout, Potentials, if_active, spread, spread_each, strides_for
from sumout._execute.xla.cpu import reduced


class LogForward(NamedTuple):
    """The last message plus its path's offset is the path's result. Messages peak at zero."""

    message: Array  # (*message axes, paths)
    offset: Array  # (paths,)
    incoming: Array  # (length, *message axes, paths): the message into each position


class Position(NamedTuple):
    """What a sweep reads at one position; all but the first are None where the chain does not vary."""

    varying: Array
    steady: Array | None
    strides: Array | None
    active: Array | None
    sizes: Array | None


def positions(chain: ChainLayout, potentials: Potentials) -> Position:
    """What the sweep reads, stacked along a first axis of positions."""
    strides = None if chain.link.ndim == 1 else strides_for(chain.link, chain.axes[1:], chain.axes)
    steady = jnp.moveaxis(potentials.steady, -2, 0) if potentials.is_timed else None
    return Position(jnp.moveaxis(potentials.varying, -2, 0), steady, strides, chain.active, chain.sizes)


def steady_at(potentials: Potentials, at: Position) -> Array:
    """As (*axes, paths). It joins the varying part only here, since their sum over a chain is far larger."""
    return jnp.squeeze(potentials.steady, -2) if at.steady is None else at.steady


def sweep(
    chain: ChainLayout, body: Callable, start: Any, rows: Any, reverse: bool = False
) -> tuple[Any, Any]:
    """`lax.scan`, without the loop when there is a single position."""
    if chain.length > 1:
        return lax.scan(body, start, rows, reverse=reverse)
    end, result = body(start, jax.tree.map(lambda x: x[0], rows))
    return end, jax.tree.map(lambda x: x[None], result)


def linked(chain: ChainLayout, message: Array, at: Position) -> Array:
    """The message before, laid over the table."""
    if at.strides is None:
        return spread(message, chain.link, chain.axes)
    return spread_each(message, at.strides, chain.axes)


def without_padding(chain: ChainLayout, table: Array, at: Position) -> Array:
    """The table as (*axes, paths), with minus infinity at the states that only pad it."""
    table = broadcast(table, (*chain.axes, chain.paths))
    if at.sizes is not None:
        for axis, size in enumerate(chain.axes):
            real = along(np.arange(size), axis, table.ndim) < at.sizes[:, axis]
            table = jnp.where(real, table, -jnp.inf)
    return table


def _table(chain: ChainLayout, potentials: Potentials, incoming: Array, at: Position) -> Array:
    table = at.varying
    if chain.length > 1:
        table = steady_at(potentials, at) + table + linked(chain, incoming, at)
    return without_padding(chain, table, at)


def _over_states(combine: Callable[[Array, Array], Array], values: Array, count: int = 1) -> Array:
    return reduced(combine, values, count, unroll=values.size >= MIN_TUNED)


def _exponentials(table: Array) -> tuple[Array, Array, Array]:
    """Weights that peak at 1 along axis 0, their sum, and the log of the factor taken out of them."""
    top = finite_or_zero(_over_states(lax.max, lax.stop_gradient(table)))
    weights = lax.exp(table - top)
    return weights, _over_states(lax.add, weights), top


def _summed_out(table: Array, maximize: bool) -> Array:
    if maximize:
        return table.max(0)
    _, total, top = _exponentials(table)
    return (safe_log(total) + top)[0]


def forward(chain: ChainLayout, potentials: Potentials, maximize: bool) -> LogForward:
    def advance(incoming: Array, at: Position) -> tuple[Array, tuple[Array, Array]]:
        message = _summed_out(_table(chain, potentials, incoming, at), maximize)
        # Keeping messages near zero keeps their differences accurate along a long path.
        offset = _over_states(lax.max, lax.stop_gradient(message), message.ndim - 1)
        message = message - finite_or_zero(offset)
        return if_active(at.active, message), (incoming, if_active(at.active, offset.ravel()))

    start = jnp.zeros(chain.message_shape, potentials.varying.dtype)
    message, (incoming, offsets) = sweep(chain, advance, start, positions(chain, potentials))
    return LogForward(message, offsets.sum(0), incoming)


def added(total: Array, excess: Array | None, term: Array) -> tuple[Array, Array | None]:
    """With the `excess` that rounding has put in the total so far, this is Kahan's compensated sum."""
    if excess is None:
        return total + term, None
    term -= excess
    after = total + term
    return after, (after - total) - term


def backward(chain: ChainLayout, potentials: Potentials, swept: LogForward, marginal: Array) -> Potentials:
    """From the last message's marginal, of (*message axes, paths), the marginals of both potentials."""
    drifts, count = chain.drifts(marginal.dtype), marginal.ndim - 1
    mass = _over_states(lax.add, marginal, count) if drifts else None

    def retreat(carry: tuple[Array, ...], row: tuple[Array, Position]) -> tuple[Any, Any]:
        (after, tally, excess), (incoming, at) = carry, row
        if mass is not None:  # Every message's marginal has the same total.
            rounded = _over_states(lax.add, after, count)
            after *= mass / jnp.where(rounded == 0, 1, rounded)
        weights, total, _ = _exponentials(_table(chain, potentials, incoming, at))
        joint = if_active(at.active, weights * (after / jnp.where(total == 0, 1, total)))
        laid, pull = jax.vjp(lambda message: linked(chain, message, at), incoming)
        (before,) = pull(sum_to(joint, laid.shape))
        steady, varying = sum_to(joint, tally.shape), sum_to(joint, at.varying.shape)
        if potentials.is_timed:
            return (before, tally, excess), (steady, varying)
        return (before, *added(tally, excess, steady)), (None, varying)

    nothing = jnp.zeros_like(potentials.steady[..., 0, :])
    start = marginal, nothing, nothing if drifts else None
    rows = swept.incoming, positions(chain, potentials)
    (_, tally, _), (steady, varying) = sweep(chain, retreat, start, rows, reverse=True)
    return Potentials(*(jnp.moveaxis(x, 0, -2) for x in (tally[None] if steady is None else steady, varying)))


def decode(
    chain: ChainLayout, potentials: Potentials, swept: LogForward, given: Array, uniforms: Array | None
) -> Array:
    """States of (length, paths), given those (paths, axis) of the last message's variables.

    Each is drawn by inverting one of the `uniforms`; without them it is the most probable.
    """
    strides = strides_for(np.arange(1, len(chain.axes)), chain.axes[1:], chain.axes)[1:]
    links = None if chain.link.ndim == 1 else chain.link

    def retreat(given: Array, row: tuple[Array, Position, Array | None, Array | None]) -> tuple[Array, Array]:
        incoming, at, link, uniform = row
        table = _table(chain, potentials, incoming, at).reshape(chain.axes[0], -1, chain.paths)
        column = (given * strides).sum(1)
        scores = jnp.take_along_axis(table, column[None, None], 1, mode="clip")[:, 0]
        state = (scores.argmax(0) if uniform is None else draw(scores, uniform)).astype(given.dtype)
        # The appended zero is what an axis of padding, -1, reads.
        states = jnp.column_stack([state, given, jnp.zeros_like(state)])
        return states[:, chain.link] if link is None else jnp.take_along_axis(states, link, 1), state

    rows = (swept.incoming, positions(chain, potentials), links, uniforms)
    return sweep(chain, retreat, given, rows, reverse=True)[1]


def draw(scores: Array, uniform: Array) -> Array:
    """A state along axis 0. Rounding in the running sum can never pick an impossible one."""
    weights = jnp.exp(scores - finite_max(scores, 0))
    running = jnp.cumsum(weights, 0)
    passed = (running > uniform * running[-1]) & (weights > 0)
    return jnp.where(passed.any(0), passed.argmax(0), scores.argmax(0))
