"""Messages along one Markov chain in any semiring: what its adjoints and its open ends need.

The plan's sweeps give marginals, in one direction and from one start. These run either way, from many
starts at once, and can be differentiated by JAX. Tables are laid out as in `markov`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, broadcast, usual_promotion
from sumout._base.batching import all_in_batch
from sumout._base.semiring import LOG, REAL, Semiring, finite_max, safe_log
from sumout.algebra._chain_graph import Markov
from sumout.algebra._products import matrix_product

_MIN_MATRIX_STATES = 12
_MAX_STRETCHES = 25
# Weights with a fallback double the code to compile, which fewer steps than this do not repay.
_MIN_SCALED_STEPS = 32


class Pass(NamedTuple):
    """One pass of messages along a chain, from its first state or in `reverse` from its last.

    A `vmap` runs `starts` first messages through the same tables; with several, a step is a matrix product.
    Without `every`, only the final message is kept.
    """

    chain: Markov
    semiring: Semiring
    reverse: bool = False
    starts: int = 1
    every: bool = True

    @property
    def states(self) -> int:
        return math.prod(self.chain.sizes)

    @property
    def suits_dot(self) -> bool:
        return self.states >= (_MIN_MATRIX_STATES if self.starts == 1 else _MIN_MATRIX_STATES // 2)

    def along[T](self, earlier: T, later: T) -> list[T]:
        """Two things that the pass meets in this order, in the order of time."""
        return [later, earlier] if self.reverse else [earlier, later]


def messages(run: Pass, start: Array, *tables: Array) -> Array:
    """The total of all that the pass meets before each of the `length + 1` states.

    Marginals cannot give these: they are zero wherever a table is, and the adjoint there is not.
    """
    start = broadcast(start, run.chain.sizes)
    is_long = run.chain.length * run.starts >= _MIN_SCALED_STEPS and run.chain.length > 1
    if run.semiring is LOG and is_long and start.dtype.itemsize >= 4 and run.states > 1:
        return _scaled_if_exact(run, start, tables)
    return _plain(run, start, tables)


def _plain(run: Pass, start: Array, tables: Sequence[Array]) -> Array:
    return _in_stretches(lambda *given: (_in_semiring(*given), np.True_), run, start, tables)[0]


def _in_stretches(
    kernel: Callable[..., tuple[Array, Array]], run: Pass, start: Array, tables: Sequence[Array]
) -> tuple[Array, Array]:
    """Run a kernel that gives a final message and a flag.

    With as many starts as states, it costs no more to multiply out stretches of the chain side by side,
    and a batch of matrix products can use every core.
    """
    (length, sizes), semiring = run.chain, run.semiring
    count = min(math.isqrt(length), _MAX_STRETCHES)
    if run.every or run.reverse or count < 3 or not run.starts >= run.states > 1:
        return kernel(run, start, tables)
    span, rest = divmod(length, count)
    each = run._replace(chain=Markov(span, sizes), starts=run.states)
    same = np.eye(run.states, dtype=bool).reshape(-1, *sizes)
    identity = jnp.where(same, semiring.one, semiring.zero).astype(start.dtype)

    def multiplied_out(stretch: list[Array]) -> tuple[Array, Array]:
        return jax.vmap(lambda row: kernel(each, row, stretch))(identity)

    stretches = [x if len(x) == 1 else x[: count * span].reshape(count, span, *x.shape[1:]) for x in tables]
    products, flags = jax.vmap(multiplied_out, ([None if len(x) == 1 else 0 for x in tables],))(stretches)
    tails = [x if len(x) == 1 else x[count * span :] for x in tables]
    tail = broadcast(functools.reduce(semiring.times.combine, tails), (rest, *sizes, *sizes))
    steps = jnp.concatenate([products.reshape(count, *sizes, *sizes), tail])
    last, flag = kernel(run._replace(chain=Markov(count + rest, sizes)), start, [steps])
    return last, flag & jnp.all(flags)


def accumulated(run: Pass, sources: Array, *tables: Array) -> Array:
    """As `messages`, where a row of `sources` is added at each state. It is their adjoint."""
    sources = broadcast(sources, (run.chain.length + 1, *run.chain.sizes))
    start, inflow = (sources[-1], sources[:-1]) if run.reverse else (sources[0], sources[1:])
    return _in_semiring(run, start, tables, inflow)


def _in_semiring(run: Pass, start: Array, tables: Sequence[Array], inflow: Array | None = None) -> Array:
    (length, sizes), semiring, states = run.chain, run.semiring, run.states
    count, times = len(sizes), semiring.times.combine
    summed = tuple(range(count, 2 * count) if run.reverse else range(count))
    laid = sum(run.along(sizes, (1,) * count), ())

    def through(message: Array, factors: list[Array]) -> Array:
        if run.starts > 1 and semiring in (LOG, REAL) and run.suits_dot:
            matrix = broadcast(functools.reduce(times, factors), 2 * sizes).reshape(states, states)
            if semiring is REAL:
                return _times_matrix(run, message.ravel(), matrix).reshape(sizes)
            matrix = matrix if run.reverse else matrix.T
            return matrix_product(LOG, message.reshape(1, 1, states), matrix[None]).reshape(sizes)
        table = functools.reduce(times, sorted([message.reshape(laid), *factors], key=jnp.size))
        return broadcast(semiring.sum(table, summed), sizes)

    def advance(message: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        message, shift = through(message, [_at(table, row[0]) for table in tables]), None
        if inflow is not None:
            message = semiring.plus.combine(message, row[1])
        elif semiring is LOG and states:
            # Keeping messages near zero keeps their differences accurate along a long chain.
            shift = finite_max(message, tuple(range(count)))
            message -= shift
        return message, (message if run.every else None, shift)

    if not length:
        return start[None] if run.every else start
    last, (found, shifts) = lax.scan(advance, start, (_steps(run), inflow), reverse=run.reverse)
    if not run.every:
        return last if shifts is None else last + shifts.sum(0)
    if shifts is not None:
        found += lax.cumsum(shifts, 0, reverse=run.reverse)
    return jnp.concatenate(run.along(start[None], found))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scaled_if_exact(run: Pass, start: Array, tables: Sequence[Array]) -> Array:
    found, exact = _in_stretches(_scaled, run, start, tables)
    return lax.cond(all_in_batch(exact), lambda: found, lambda: _in_semiring(run, start, tables))


@_scaled_if_exact.defjvp
@usual_promotion()
def _by_the_same_route(run: Pass, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Weights that underflowed would put NaN in the derivatives, even if their result were thrown away.
    scaled = functools.partial(_in_stretches, _scaled, run)
    exact = all_in_batch(scaled(*lax.stop_gradient(primals))[1])
    fallback = jax.checkpoint(functools.partial(_plain, run))
    return jax.jvp(
        lambda *given: lax.cond(exact, lambda *x: scaled(*x)[0], fallback, *given), primals, tangents
    )


def _scaled(run: Pass, start: Array, tables: Sequence[Array]) -> tuple[Array, Array]:
    """The pass on weights in place of their logs; and whether nothing underflowed.

    Tables on the state that a step leads to wait for the next step, so that a message is checked just
    after the matrix has mixed it, and evidence can be as sharp as it likes.
    """
    (length, sizes), states, dtype = run.chain, run.states, start.dtype
    near, far, matrix = _by_role(run, tables, dtype)
    waiting = run.along(jnp.zeros_like(far[:1]), far[1:] if run.reverse else far[:-1])
    diagonal = near + jnp.concatenate(waiting)
    first_top, diagonal_top = finite_max(start.ravel(), 0), finite_max(diagonal, 1)
    first, diagonal, top = start.ravel() - first_top, diagonal - diagonal_top, finite_max(matrix, (1, 2))
    # Two numbers above the floor have a product that does not underflow.
    floor = 2 * math.sqrt(float(jnp.finfo(dtype).tiny)) * states
    # Large matrices are best exponentiated as they are used, while they are in the cache.
    early = jnp.exp(matrix - top) if len(matrix) == 1 or not run.suits_dot else None

    def advance(carry: tuple[Array, Array], row: tuple[Array, Array, Array]) -> tuple[Any, Any]:
        (message, smallest), (step, weights, is_mild) = carry, row
        own = jnp.exp(_at(matrix, step) - _at(top, step)) if early is None else _at(early, step)
        total = _total(lax.stop_gradient(message))
        total = jnp.where(total == 0, 1, total)
        # The derivative by a zero could grow without bound, and is never needed.
        sent = _times_matrix(run, jnp.where(message == 0, 0, message) * (weights / total), own)
        smallest = jnp.minimum(smallest, jnp.where((sent == 0) & is_mild, floor, lax.stop_gradient(sent)))
        return (sent, smallest), (sent if run.every else None, total)

    rows = (_steps(run), jnp.exp(diagonal), _all_above(diagonal, floor**0.5, 1))
    carry = jnp.exp(first), jnp.ones(states, dtype)
    (last, smallest), (found, totals) = lax.scan(advance, carry, rows, reverse=run.reverse)
    # A zero is a true one if no weight was small enough to underflow.
    exact = jnp.isfinite(last).all() & lax.cond(
        all_in_batch((smallest > floor).all()),
        lambda: True,
        lambda: (smallest >= floor).all() & _all_above(first, floor) & _all_above(matrix - top, floor**0.5),
    )
    shifts = jnp.log(totals) + diagonal_top.ravel() + top.ravel()
    if not run.every:
        last = safe_log(last) + far[0 if run.reverse else -1] + (shifts.sum() + first_top)
        return last.reshape(sizes), exact
    found = safe_log(found) + far + (lax.cumsum(shifts, 0, reverse=run.reverse) + first_top)[:, None]
    return jnp.concatenate(run.along(start[None], found.reshape(length, *sizes))), exact


def _steps(run: Pass) -> np.ndarray:
    return np.arange(run.chain.length, dtype=np.uint32)


def _at(table: Array, step: Array) -> Array:
    """Under `vmap`, a table that a scan slices for itself is copied first."""
    return table[0] if len(table) == 1 else lax.dynamic_index_in_dim(table, step, keepdims=False)


def _by_role(run: Pass, tables: Sequence[Array], dtype: np.dtype) -> tuple[Array, Array, Array]:
    """Sums of the log tables: on the state that a step leaves, on the one it leads to, and on both."""
    (length, sizes), count = run.chain, len(run.chain.sizes)
    previous, current = (jnp.zeros((length, *sizes), dtype) for _ in range(2))
    matrix = jnp.zeros((1, *sizes, *sizes), dtype)
    for table in tables:
        before, after = table.shape[1 : 1 + count], table.shape[1 + count :]
        if math.prod(after) == 1:
            previous += table.reshape(len(table), *before)
        elif math.prod(before) == 1:
            current += table.reshape(len(table), *after)
        else:
            matrix += table
    near, far = run.along(previous.reshape(length, -1), current.reshape(length, -1))
    return near, far, matrix.reshape(-1, run.states, run.states)


def _all_above(logs: Array, weight: float, axis: int | None = None) -> Array:
    """Whether every possible entry has at least this weight."""
    return ((logs >= math.log(weight)) | (logs == -jnp.inf)).all(axis)


def _total(message: Array) -> Array:
    return functools.reduce(jnp.add, list(message)) if len(message) < _MIN_MATRIX_STATES else message.sum()


def _times_matrix(run: Pass, message: Array, matrix: Array) -> Array:
    matrix = matrix.T if run.reverse else matrix
    if run.suits_dot:
        return jnp.dot(message, matrix, precision="highest")
    # XLA fuses a short sum that is written out, and runs it several times faster.
    return functools.reduce(jnp.add, [weight * row for weight, row in zip(message, matrix, strict=True)])
