"""Matrix products in a semiring, exact however far apart the entries are."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from sumout._base.arrays import Array
from sumout._base.batching import all_in_batch
from sumout._base.semiring import escaped_underflow, finite_max, safe_log
from sumout.algebra._monoids import LOG, REAL, Semiring

# No more than about this many products of entries exist at once.
_CHUNK = 2**22


def multiplier(semiring: Semiring, right: Array) -> Callable[[Array], Array]:
    """From `left` of (batch, row, inner), its product with `right` of (batch, column, inner).

    The result has the shape (batch, row, column). The work on `right` alone is done once.
    """
    if semiring is LOG:
        return _log_multiplier(right)
    return functools.partial(
        _dot if semiring is REAL else functools.partial(_in_chunks, semiring), right=right
    )


def underflow_floor(dtype: DTypeLike) -> float:
    """A sum of weights that reaches this is exact, as are second derivatives, which divide by its square."""
    return float(jnp.finfo(dtype).tiny) ** 0.4


def _dot(left: Array, right: Array) -> Array:
    return lax.dot_general(left, right, (((2,), (2,)), ((0,), (0,))), precision="highest")


def _in_chunks(semiring: Semiring, left: Array, right: Array) -> Array:
    @jax.checkpoint
    def product(rows: Array) -> Array:
        return semiring.sum(semiring.times.combine(rows[..., None, :], right), -1)

    rows, chunk = left.swapaxes(0, 1), max(1, _CHUNK // right.size)
    return (product(rows) if len(rows) <= chunk else lax.map(product, rows, batch_size=chunk)).swapaxes(0, 1)


def _log_multiplier(right: Array) -> Callable[[Array], Array]:
    """A matrix product of weights, unless an entry that is possible comes near underflow."""
    right_top = finite_max(right, 2)
    right_weights = jnp.exp(right - right_top)

    def multiply(left: Array) -> Array:
        left_top = finite_max(left, 2)
        weights = _dot(jnp.exp(left - left_top), right_weights)
        floor = underflow_floor(weights.dtype)

        def routes(_: Array) -> Array:
            return _dot(*((values > -jnp.inf).astype(weights.dtype) for values in (left, right)))

        def scaled() -> Array:
            return safe_log(weights) + left_top + right_top.swapaxes(1, 2)

        exact = jnp.isfinite(weights).all() & escaped_underflow(weights, floor, lambda: weights, routes)
        return lax.cond(all_in_batch(exact), scaled, lambda: _in_chunks(LOG, left, right))

    return multiply
