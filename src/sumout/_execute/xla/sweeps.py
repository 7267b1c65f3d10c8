"""Run a plan: forward for the log normaliser, and back for marginals, the mode and draws."""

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

from sumout._base.arrays import Array, take, usual_promotion
from sumout._base.batching import all_in_batch
from sumout._execute.xla import logspace, scaled
from sumout._execute.xla.batches import Plan, Step
from sumout._execute.xla.chain import Potentials
from sumout._execute.xla.potentials import assemble
from sumout._execute.xla.sharding import spread_last_axis

type Factors = Sequence[Potentials]
# Computes the tables anew, so that large ones need not be kept for a fallback that seldom runs.
type Again = jax.tree_util.Partial | None

_MIN_RECOMPUTED_BYTES = 2**23


class Swept(NamedTuple):
    """A forward sweep: the semiring's total, and what each step read and computed."""

    total: Array
    messages: dict[int, Array]
    potentials: list[Potentials]
    steps: list[Any]


def _assembled(step: Step, dtype: np.dtype, sources: Mapping[int, Array]) -> Potentials:
    return assemble(
        [inflow for inflow in step.inflows if inflow.source in sources], step.chain, sources, dtype
    )


def from_factors(plan: Plan, dtype: np.dtype, tables: Sequence[Array]) -> list[Potentials]:
    """Each step's potentials before any message joins them."""
    sources = dict(enumerate(tables))
    if plan.mesh is not None:
        # Data in long format are added up by a scatter, which XLA splits only if its updates are split.
        long = {x.source for step in plan.steps for x in step.inflows if len(x.columns) > step.variables.size}
        sources |= {i: spread_last_axis(sources[i], plan.mesh) for i in long & sources.keys()}
    found = [_assembled(step, dtype, sources) for step in plan.steps]
    return [Potentials(*(spread_last_axis(x, plan.mesh) for x in own)) for own in found]


def _joined(step: Step, own: Potentials, messages: Mapping[int, Array]) -> Potentials:
    return Potentials(*map(jnp.add, own, _assembled(step, own.varying.dtype, messages))) if messages else own


def _received(step: Step, messages: Mapping[int, Array]) -> dict[int, Array]:
    return {inflow.source: messages[inflow.source] for inflow in step.inflows if inflow.source in messages}


def forward(
    plan: Plan, dtype: np.dtype, factors: Factors, maximize: bool = False, fast: bool = False
) -> Swept:
    result = Swept(jnp.zeros((), dtype), {}, [], [])
    for source, (step, own) in enumerate(zip(plan.steps, factors, strict=True), len(plan.groups)):
        potentials = _joined(step, own, _received(step, result.messages))
        swept: Any
        if fast and step.scaled:
            swept = scaled.forward(step.chain, potentials)
        else:
            swept = logspace.forward(step.chain, potentials, maximize)
        result = result._replace(total=result.total + step.counted(swept.offset).sum())
        result.messages[source] = swept.message
        result.potentials.append(potentials)
        result.steps.append(swept)
    return result


def _backward(plan: Plan, factors: Factors, swept: Swept) -> tuple[Array, list[Potentials]]:
    """The log normaliser and its gradient, which is the marginal of each entry of the factors."""
    dtype, first, found = swept.total.dtype, len(plan.groups), []
    marginals: dict[int, list[Array]] = {source: [] for source in swept.messages}
    for i, step in reversed(list(enumerate(plan.steps))):
        chain, roots = step.chain, step.roots
        if roots.any():
            # A message with no variables sits at the first entry, and has probability 1.
            first_entry = np.arange(math.prod(chain.axes[1:])).reshape(*chain.axes[1:], 1) == 0
            seed = first_entry if roots.all() else first_entry & roots
            marginals[first + i].append(
                jnp.broadcast_to(step.counted(seed.astype(dtype)), chain.message_shape)
            )
        marginal = functools.reduce(jnp.add, marginals[first + i])
        if isinstance(swept.steps[i], scaled.Forward):
            joint = scaled.backward(chain, swept.steps[i], marginal)
        else:
            joint = logspace.backward(chain, swept.potentials[i], swept.steps[i], marginal)
        pull = jax.vjp(functools.partial(_joined, step), factors[i], _received(step, swept.messages))[1]
        own, shares = pull(joint)
        found.append(own)
        for source, share in shares.items():
            marginals[source].append(share)
    return swept.total, found[::-1]


def _scaled_if_exact[T](
    plan: Plan,
    dtype: np.dtype,
    factors: Factors,
    again: Again,
    finish: Callable[[Factors, Swept], T],
    like: T,
) -> T:
    """`finish` of the scaled sweep, or of the one in log space. Its result has the shapes of `like`."""
    if not any(step.scaled for step in plan.steps):
        return finish(factors, forward(plan, dtype, factors))
    factors = lax.optimization_barrier(factors)  # exp vectorises only when it reads its logs in order.
    swept = forward(plan, dtype, factors, fast=True)
    exact = [
        scaled.is_exact(step.chain, potentials, result)
        for step, potentials, result in zip(plan.steps, swept.potentials, swept.steps, strict=True)
        if step.scaled
    ]

    def in_log_space(state: tuple[Array, Any]) -> tuple[bool, Any]:
        # The barrier keeps XLA from moving this work out of the loop.
        source = lax.optimization_barrier((state[0], again or factors))[1]
        own = from_factors(plan, dtype, source()) if again else source
        return True, _flat(finish(own, forward(plan, dtype, own)))

    # A loop that runs at most once leaves the usual result in place, where a cond would copy it.
    usual = all_in_batch(jnp.stack(exact).all()), _flat(finish(factors, swept))
    result = lax.while_loop(lambda state: ~state[0], in_log_space, usual)[1]
    return _shaped(result, like)


def _flat(tree: Any) -> Any:
    """With all but the paths on one axis, neither branch of a cond makes the other transpose."""
    return jax.tree.map(lambda x: x.reshape(-1, *(n for n in x.shape[-1:] if n > 1)), tree)


def _shaped(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, other: x.reshape(jnp.shape(other)), tree, like)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _posterior(plan: Plan, dtype: np.dtype, factors: Factors, again: Again) -> tuple[Array, list[Potentials]]:
    like = jnp.zeros(()), list(factors)
    return _scaled_if_exact(plan, dtype, factors, again, functools.partial(_backward, plan), like)


@_posterior.defjvp
@usual_promotion()
def _posterior_jvp(plan: Plan, dtype: np.dtype, primals: Any, tangents: Any) -> Any:
    # Second derivatives come from log space, where they cannot overflow.
    def in_log_space(factors: Factors) -> list[Potentials]:
        return _backward(plan, factors, forward(plan, dtype, factors))[1]

    found, slopes = jax.jvp(in_log_space, primals[:1], tangents[:1])
    total = _log_total(plan, dtype, *primals)
    return (total, found), (_slope(total, found, tangents[0]), slopes)


def _slope(total: Array, marginals: Sequence[Potentials], tangents: Sequence[Potentials]) -> Array:
    pairs = zip(itertools.chain(*marginals), itertools.chain(*tangents), strict=True)
    slope = sum(((p * t).sum() for p, t in pairs if not isinstance(t, SymbolicZero)), jnp.zeros_like(total))
    gate = jnp.where(total == -jnp.inf, 0, jnp.where(jnp.isfinite(total), 1, jnp.nan))
    return slope * gate.astype(total.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _log_total(plan: Plan, dtype: np.dtype, factors: Factors, again: Again) -> Array:
    return _scaled_if_exact(plan, dtype, factors, again, lambda _, swept: swept.total, jnp.zeros(()))


@functools.partial(_log_total.defjvp, symbolic_zeros=True)
@usual_promotion()
def _log_total_jvp(plan: Plan, dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Array, Array]:
    total, marginals = _posterior(plan, dtype, *primals)
    return total, _slope(total, marginals, tangents[0])


def log_total(plan: Plan, dtype: np.dtype, tables: Sequence[Array], again: Again = None) -> Array:
    """The log of the sum, over all joint states, of the product of the factors."""
    is_large = plan.stored * np.dtype(dtype).itemsize >= _MIN_RECOMPUTED_BYTES
    return _log_total(plan, dtype, from_factors(plan, dtype, tables), again if is_large else None)


def marginals(plan: Plan, dtype: np.dtype, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
    """The log normaliser, and for each array of variables its probabilities along a last axis."""
    total, joint = _posterior(plan, dtype, from_factors(plan, dtype, tables), None)
    states = [p.varying.sum(tuple(range(1, p.varying.ndim - 2))) for p in joint]
    results = []
    for i, block in enumerate(plan.variables.blocks):
        if math.prod(block.shape) == 0:
            results.append(jnp.zeros((*block.shape, block.size), dtype))
            continue
        found = _gather_block(plan, i, states)
        results.append(jnp.moveaxis(found / found.sum(0), 0, -1))
    return total, results


def _gather_block(plan: Plan, which: int, by_step: Sequence[Array]) -> Array:
    """One block's probabilities, of (state, *shape), from arrays of (state, position, path)."""
    block, (start, stop) = plan.variables.blocks[which], plan.variables.starts[which : which + 2]
    location, parts, offset = np.empty(stop - start, int), [], 0
    for step, values in zip(plan.steps, by_step, strict=True):
        ids = step.variables.ravel()
        mine = np.flatnonzero((ids >= start) & (ids < stop))
        if len(mine):
            location[ids[mine] - start] = offset + np.arange(len(mine))
            parts.append(take(values[: block.size].reshape(block.size, -1), mine))
            offset += len(mine)
    return take(jnp.concatenate(parts, -1), location.reshape(block.shape))


def _decode(plan: Plan, swept: Swept, key: Array | None) -> list[Array]:
    # The extra last entry is what -1, no variable, reads.
    states = jnp.zeros(len(plan.variables) + 1, np.int32)
    for i, step in reversed(list(enumerate(plan.steps))):
        uniforms = None
        if key is not None:
            uniforms = jax.random.uniform(jax.random.fold_in(key, i), step.variables.shape, swept.total.dtype)
        found = logspace.decode(
            step.chain, swept.potentials[i], swept.steps[i], states[step.separators], uniforms
        )
        real = np.flatnonzero(step.variables >= 0)
        states = states.at[step.variables.ravel()[real]].set(take(found.ravel(), real), unique_indices=True)
    starts = plan.variables.starts
    return [states[starts[i] : starts[i + 1]].reshape(b.shape) for i, b in enumerate(plan.variables.blocks)]


def mode(plan: Plan, dtype: np.dtype, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
    """The highest log value, and states that reach it together."""
    swept = forward(plan, dtype, from_factors(plan, dtype, lax.stop_gradient(tables)), maximize=True)
    return swept.total, _decode(plan, swept, None)


def sample(plan: Plan, dtype: np.dtype, tables: Sequence[Array], keys: Array) -> tuple[Array, list[Array]]:
    """The log normaliser, and one joint draw for each of a vector of keys."""
    swept = forward(plan, dtype, from_factors(plan, dtype, lax.stop_gradient(tables)))
    return swept.total, jax.vmap(functools.partial(_decode, plan, swept))(keys)
