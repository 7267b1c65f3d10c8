"""Messages along one Markov chain, by a plain scan in any semiring: for its adjoints and its open ends.

An executor cannot give these. Its adjoints are normalised, and are the product of the messages from both
sides; the algebra keeps the two apart, also where the total is zero. Tables are as in `_chain_graph`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, Shape, broadcast
from sumout._base.batching import all_in_batch
from sumout._base.semiring import finite_max
from sumout.algebra._chain_graph import ChainShape
from sumout.algebra._monoids import LOG, REAL, Semiring
from sumout.algebra._products import multiplier, underflow_floor

# A step with this many multiplications repays the overhead of a matrix product.
_MIN_MATRIX_WORK = 512
# More stretches than this side by side leave the cache.
_MAX_STRETCHES = 25


class Pass(NamedTuple):
    """One pass of messages along a chain, from its first state or in `reverse` from its last.

    A `vmap` runs `starts` first messages through the same tables. Without `every`, only the final message
    is kept.
    """

    chain: ChainShape
    semiring: Semiring
    reverse: bool = False
    starts: int = 1
    every: bool = True

    @property
    def states(self) -> int:
        return math.prod(self.chain.sizes)


def messages(run: Pass, start: Array, *tables: Array) -> Array:
    """The total of all that the pass meets before each state: (length + 1, *sizes), or the last row alone."""
    start, count = broadcast(start, run.chain.sizes), min(math.isqrt(run.chain.length), _MAX_STRETCHES)
    if not (run.every or run.reverse) and count > 2 and run.starts >= run.states > 1:
        tables = (_multiplied_out(run, count, tables),)
        run = run._replace(chain=ChainShape(len(tables[0]), run.chain.sizes))
    return _scan(run, start, tables)


def accumulated(run: Pass, sources: Array, *tables: Array) -> Array:
    """As `messages`, where a row of `sources`, of (length + 1, *sizes), is added at each state."""
    sources = broadcast(sources, (run.chain.length + 1, *run.chain.sizes))
    start, inflow = (sources[-1], sources[:-1]) if run.reverse else (sources[0], sources[1:])
    return _scan(run, start, tables, inflow)


def _multiplied_out(run: Pass, count: int, tables: Sequence[Array]) -> Array:
    """The table of a shorter chain with the same product: `count` stretches, then the steps left over.

    With as many starts as states this costs no more, and a batch of matrix products can use every core.
    """
    (length, sizes), semiring = run.chain, run.semiring
    span, rest = divmod(length, count)
    each = run._replace(chain=ChainShape(span, sizes), starts=run.states)
    stretches = [
        x[None, None] if len(x) == 1 else x[: count * span].reshape(count, 1, span, *x.shape[1:])
        for x in tables
    ]
    products = (_log_products if semiring is LOG else _products)(each, count, stretches)
    tail = functools.reduce(semiring.times.combine, [x if len(x) == 1 else x[count * span :] for x in tables])
    return jnp.concatenate([products.reshape(count, *2 * sizes), broadcast(tail, (rest, *2 * sizes))])


def _products(run: Pass, count: int, stretches: Sequence[Array]) -> Array:
    """The product of each stretch's steps: (count, states, *sizes)."""
    same = np.eye(run.states, dtype=bool).reshape(-1, *run.chain.sizes)
    identity = jnp.where(same, run.semiring.one, run.semiring.zero).astype(stretches[0].dtype)
    return _scan(run, broadcast(identity, (count, *identity.shape)), stretches)


def _log_products(run: Pass, count: int, stretches: Sequence[Array]) -> Array:
    """As `_products`, but out of log space unless an entry of a product comes near underflow.

    No row of a step's weights adds up to more than one, so what underflows on the way stays negligible.
    """
    sizes, table = run.chain.sizes, functools.reduce(jnp.add, stretches)
    table = broadcast(table, (*table.shape[:3], *2 * sizes))
    states = tuple(range(3, table.ndim))
    top = finite_max(table, states)
    weights = jnp.exp(table - top)
    most = lax.stop_gradient(
        weights.sum(states[len(sizes) :], keepdims=True).max(states, keepdims=True, initial=1)
    )
    products = _products(run._replace(semiring=REAL), count, [weights / most])
    shift = broadcast(top + jnp.log(most), (count, 1, run.chain.length, *top.shape[3:])).sum(2)
    return lax.cond(
        all_in_batch((products >= underflow_floor(products.dtype)).all() & jnp.isfinite(products).all()),
        lambda: jnp.log(products) + shift.reshape(count, *[1] * (products.ndim - 1)),
        lambda: _products(run, count, stretches),
    )


def _scan(run: Pass, start: Array, tables: Sequence[Array], inflow: Array | None = None) -> Array:
    """`start` may have leading axes of (stretches, starts). The tables then have (stretches or 1, 1)."""
    if not run.chain.length:
        return start[None] if run.every else start
    through = _stepper(run, tables, start.shape)

    def advance(message: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        message, shift = through(message, row[0]), None
        if inflow is not None:
            message = run.semiring.plus.combine(message, row[1])
        elif run.semiring is LOG and run.states:
            # Keeping messages near zero keeps their differences accurate along a long chain.
            shift = finite_max(message, tuple(range(-len(run.chain.sizes), 0)))
            message -= shift
        return message, (message if run.every else None, shift)

    steps = np.arange(run.chain.length, dtype=np.uint32)
    last, (rows, shifts) = lax.scan(advance, start, (steps, inflow), reverse=run.reverse)
    if not run.every:
        return last if shifts is None else last + shifts.sum(0)
    if shifts is not None:
        rows += lax.cumsum(shifts, 0, reverse=run.reverse)
    return jnp.concatenate([rows, start[None]] if run.reverse else [start[None], rows])


def _stepper(run: Pass, tables: Sequence[Array], shape: Shape) -> Callable[[Array, Array], Array]:
    """The function from a message of this shape, and a step's number, to the next message."""
    sizes, semiring, time = run.chain.sizes, run.semiring, len(shape) - len(run.chain.sizes)
    before, after = tuple(range(time, len(shape))), tuple(range(len(shape), len(shape) + len(sizes)))
    summed, kept = (after, before) if run.reverse else (before, after)
    # Tables on one state alone stay out of the matrix, which may then be the same at every step.
    near, far, both = list[Array](), list[Array](), list[Array]()
    for table in tables:
        reads_kept, reads_summed = (any(table.shape[1 + a] != 1 for a in axes) for axes in (kept, summed))
        (near if not reads_kept else both if reads_summed else far).append(table)
    batch = np.broadcast_shapes(*(table.shape[:time] for table in both))

    def product(factors: Sequence[Array], step: Array, *first: Array) -> Array:
        # Under `vmap`, a table that a scan slices for itself is copied first.
        rows = (lax.dynamic_index_in_dim(x, step if x.shape[time] > 1 else 0, time, False) for x in factors)
        return functools.reduce(semiring.times.combine, [*first, *rows])

    def multiplier_at(step: Array) -> Callable[[Array], Array]:
        matrix = broadcast(product(both, step), (*batch, *2 * sizes)).transpose(*range(time), *kept, *summed)
        return multiplier(semiring, matrix.reshape(-1, run.states, run.states))

    as_matrix = both and semiring in (LOG, REAL) and run.starts * run.states**2 >= _MIN_MATRIX_WORK
    steady = multiplier_at(0) if as_matrix and all(table.shape[time] == 1 for table in both) else None

    def through(message: Array, step: Array) -> Array:
        message = product(near, step, lax.expand_dims(message, kept))
        if as_matrix:
            rows = message.reshape(math.prod(batch), -1, run.states)
            sent = (steady or multiplier_at(step))(rows).reshape(shape)
        else:
            sent = broadcast(semiring.sum(product(both, step, message), summed), shape)
        return product(far, step, lax.expand_dims(sent, summed)).reshape(shape)

    return through
