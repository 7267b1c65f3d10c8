"""Run a schedule: forward for log Z, and back for the marginals, which are its gradient."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from sumout._base.arrays import Array, usual_promotion
from sumout._base.batching import all_in_batch
from sumout._execute.xla import logspace, scaled
from sumout._execute.xla.chain import Potentials
from sumout._execute.xla.cpu import on_cpu
from sumout._execute.xla.potentials import assemble
from sumout._execute.xla.schedule import Batch, Schedule
from sumout._execute.xla.sharding import spread_last_axis

# Each batch's potentials before any message joins them.
type Factors = Sequence[Potentials]
# Computes the tables anew, so that large ones need not be kept for a fallback that seldom runs.
type Again = jax.tree_util.Partial | None


class Swept(NamedTuple):
    """A forward sweep: the total, the messages by source, and each batch's potentials and own sweep."""

    total: Array
    messages: dict[int, Array]
    potentials: list[Potentials]
    batches: list[Any]


def _assembled(batch: Batch, dtype: np.dtype, sources: Mapping[int, Array]) -> Potentials:
    return assemble([x for x in batch.inflows if x.source in sources], batch.chain, sources, dtype)


def from_factors(schedule: Schedule, tables: Sequence[Array]) -> list[Potentials]:
    sources, mesh = dict(enumerate(tables)), schedule.mesh
    # Data in long format are added up by a scatter, which XLA splits only if its updates are split.
    long = {x.source for b in schedule.batches for x in b.inflows if len(x.columns) > b.variables.size}
    sources |= {i: spread_last_axis(sources[i], mesh) for i in long & sources.keys()}
    factors = [_assembled(batch, schedule.dtype, sources) for batch in schedule.batches]
    return jax.tree.map(lambda values: spread_last_axis(values, mesh), factors)


def _with_messages(batch: Batch, factors: Potentials, messages: Mapping[int, Array]) -> Potentials:
    if not messages:
        return factors
    return Potentials(*map(jnp.add, factors, _assembled(batch, factors.varying.dtype, messages)))


def _received(batch: Batch, messages: Mapping[int, Array]) -> dict[int, Array]:
    return {inflow.source: messages[inflow.source] for inflow in batch.inflows if inflow.source in messages}


def forward(schedule: Schedule, factors: Factors, maximize: bool = False, may_scale: bool = False) -> Swept:
    """Sum the variables out, or with `maximize` take the highest value over them."""
    result = Swept(jnp.zeros((), schedule.dtype), {}, [], [])
    for i, batch in enumerate(schedule.batches):
        potentials = _with_messages(batch, factors[i], _received(batch, result.messages))
        swept: Any
        if may_scale and batch.scaled:
            swept = scaled.forward(batch.chain, potentials)
        else:
            swept = logspace.forward(batch.chain, potentials, maximize)
        result = result._replace(total=result.total + batch.counted(swept.offset).sum())
        result.messages[schedule.groups + i] = swept.message
        result.potentials.append(potentials)
        result.batches.append(swept)
    return result


def _backward(schedule: Schedule, factors: Factors, swept: Swept) -> tuple[Array, list[Potentials]]:
    """log Z, and the marginal of each entry of the factors."""
    of_factors, of_messages = [], {source: list[Array]() for source in swept.messages}
    for i, batch in reversed(list(enumerate(schedule.batches))):
        chain, roots, parts = batch.chain, batch.roots, of_messages[schedule.groups + i]
        if roots.any():
            # A message with no variables sits at the first entry, and has probability 1.
            first_entry = np.arange(math.prod(chain.axes[1:])).reshape(*chain.axes[1:], 1) == 0
            seed = (first_entry if roots.all() else first_entry & roots).astype(swept.total.dtype)
            parts.append(jnp.broadcast_to(batch.counted(seed), chain.message_shape))
        marginal = functools.reduce(jnp.add, parts)
        if isinstance(swept.batches[i], scaled.ScaledForward):
            joint = scaled.backward(chain, swept.batches[i], marginal)
        else:
            joint = logspace.backward(chain, swept.potentials[i], swept.batches[i], marginal)
        pull = jax.vjp(
            functools.partial(_with_messages, batch), factors[i], _received(batch, swept.messages)
        )[1]
        of_batch, shares = pull(joint)
        of_factors.append(of_batch)
        for source, share in shares.items():
            of_messages[source].append(share)
    return swept.total, of_factors[::-1]


def scaled_if_exact[T](
    schedule: Schedule, factors: Factors, again: Again, finish: Callable[[Factors, Swept], T]
) -> T:
    """`finish` of the scaled sweep, or of the one in log space if that underflows."""
    if not any(batch.scaled for batch in schedule.batches):
        return finish(factors, forward(schedule, factors))
    if on_cpu():  # exp vectorises only when it reads its logs in order.
        factors = lax.optimization_barrier(factors)
    swept = forward(schedule, factors, may_scale=True)
    exact = [
        scaled.is_exact(batch.chain, swept.potentials[i], swept.batches[i])
        for i, batch in enumerate(schedule.batches)
        if batch.scaled
    ]

    def flat(tree: T) -> Any:
        """With all but the paths on one axis, neither sweep makes the other transpose its result."""
        return jax.tree.map(lambda x: x.reshape(-1, *(n for n in x.shape[-1:] if n > 1)), tree)

    def in_log_space(state: tuple[Array, Any]) -> tuple[bool, Any]:
        # The barrier keeps XLA from moving this work out of the loop.
        source = lax.optimization_barrier((state[0], again or factors))[1]
        anew = from_factors(schedule, source()) if again else source
        return True, flat(finish(anew, forward(schedule, anew)))

    # A loop that runs at most once leaves the usual result in place, where a cond would copy it.
    is_exact, usual = all_in_batch(jnp.stack(exact).all()), finish(factors, swept)
    result = lax.while_loop(lambda state: ~state[0], in_log_space, (is_exact, flat(usual)))[1]
    return jax.tree.map(lambda x, like: x.reshape(like.shape), result, usual)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def posterior(schedule: Schedule, factors: Factors, again: Again) -> tuple[Array, list[Potentials]]:
    """log Z, and the marginals in the shapes of the factors."""
    return scaled_if_exact(schedule, factors, again, functools.partial(_backward, schedule))


@posterior.defjvp
@usual_promotion()
def _posterior_jvp(schedule: Schedule, primals: Any, tangents: Any) -> Any:
    # Second derivatives come from log space, where they cannot overflow.
    def in_log_space(factors: Factors) -> list[Potentials]:
        return _backward(schedule, factors, forward(schedule, factors))[1]

    marginals, changes = jax.jvp(in_log_space, primals[:1], tangents[:1])
    total = log_total(schedule, *primals)
    return (total, marginals), (derivative(total, marginals, tangents[0]), changes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_total(schedule: Schedule, factors: Factors, again: Again) -> Array:
    """log Z: the log of the sum, over all joint states, of the product of the factors."""
    return scaled_if_exact(schedule, factors, again, lambda _, swept: swept.total)


@functools.partial(log_total.defjvp, symbolic_zeros=True)
@usual_promotion()
def _log_total_jvp(schedule: Schedule, primals: Any, tangents: Any) -> tuple[Array, Array]:
    total, marginals = posterior(schedule, *primals)
    return total, derivative(total, marginals, tangents[0])


def derivative(
    total: Array, marginals: Sequence[Sequence[Array]], tangents: Sequence[Sequence[Any]]
) -> Array:
    """The tangent of log Z: zero where Z is zero, and NaN where it is infinite or NaN."""
    pairs = zip(itertools.chain(*marginals), itertools.chain(*tangents), strict=True)
    terms = ((p * t).sum() for p, t in pairs if not isinstance(t, SymbolicZero))
    gate = jnp.where(total == -jnp.inf, 0, jnp.where(jnp.isfinite(total), 1, jnp.nan))
    return sum(terms, jnp.zeros_like(total)) * gate.astype(total.dtype)
