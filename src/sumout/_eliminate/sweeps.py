"""Run a plan: forward for the log normaliser, and back for marginals, the mode and draws."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from sumout._arrays import Array, sum_axes, take
from sumout._eliminate import logspace, scaled
from sumout._eliminate.batch import all_in_batch
from sumout._eliminate.chain import Potentials
from sumout._eliminate.plan import Plan, Step
from sumout._eliminate.potentials import assemble
from sumout._semiring import LOG, MAX, Semiring


class Swept(NamedTuple):
    """A forward sweep: the semiring's total, and what each step read and computed."""

    total: Array
    sources: list[Array]
    potentials: list[Potentials]
    steps: list[Any]


class Posterior(NamedTuple):
    """The log normaliser; its gradient by table; and by step, probabilities of (position, state, path)."""

    log_total: Array
    tables: list[Array]
    states: list[Array]


def _inputs(step: Step, sources: Sequence[Array]) -> dict[int, Array]:
    return {inflow.source: sources[inflow.source] for inflow in step.inflows}


def forward(
    plan: Plan, dtype: np.dtype, tables: Sequence[Array], semiring: Semiring, fast: bool = False
) -> Swept:
    sources, total = list(tables), jnp.zeros((), dtype)
    all_potentials, steps = [], []
    for step in plan.steps:
        potentials = assemble(step, _inputs(step, sources), dtype)
        swept: Any
        if fast and step.scaled:
            swept = scaled.forward(step.chain, potentials)
        else:
            swept = logspace.forward(step.chain, potentials, semiring)
        total += swept.offset.sum()
        sources.append(swept.message)
        all_potentials.append(potentials)
        steps.append(swept)
    return Swept(total, sources, all_potentials, steps)


def _backward(plan: Plan, swept: Swept) -> Posterior:
    dtype, first = swept.total.dtype, len(plan.groups)
    marginals: list[list[Array]] = [[] for _ in swept.sources]
    states = []
    for i, step in reversed(list(enumerate(plan.steps))):
        chain, roots = step.chain, (step.separators < 0).all(1)
        if roots.any():
            # A message with no variables sits at the first entry, and has probability 1.
            first_entry = np.arange(math.prod(chain.axes[1:])).reshape(*chain.axes[1:], 1) == 0
            seed = first_entry if roots.all() else first_entry & roots
            marginals[first + i].append(jnp.broadcast_to(seed.astype(dtype), chain.message_shape))
        marginal = functools.reduce(jnp.add, marginals[first + i])
        if isinstance(swept.steps[i], scaled.Forward):
            found = scaled.backward(chain, swept.steps[i], marginal)
        else:
            found = logspace.backward(chain, swept.potentials[i], swept.steps[i], marginal)
        pull = jax.vjp(functools.partial(assemble, step, dtype=dtype), _inputs(step, swept.sources))[1]
        for source, share in pull(found)[0].items():
            marginals[source].append(share)
        own = sum_axes(found.varying, range(2, found.varying.ndim - 1))
        states.append(own.reshape(chain.length, chain.axes[0], chain.paths))
    return Posterior(
        swept.total, [functools.reduce(jnp.add, parts) for parts in marginals[:first]], states[::-1]
    )


def _scaled_if_exact[T](
    plan: Plan, dtype: np.dtype, tables: Sequence[Array], finish: Callable[[Swept], T]
) -> T:
    def in_log_space() -> T:
        return finish(forward(plan, dtype, tables, LOG))

    if not any(step.scaled for step in plan.steps):
        return in_log_space()
    swept = forward(plan, dtype, tables, LOG, fast=True)
    exact = [
        scaled.is_exact(step.chain, potentials, result)
        for step, potentials, result in zip(plan.steps, swept.potentials, swept.steps, strict=True)
        if step.scaled
    ]
    return lax.cond(all_in_batch(jnp.stack(exact).all()), lambda: finish(swept), in_log_space)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _posterior(
    plan: Plan, dtype: np.dtype, wanted: str, tables: Sequence[Array]
) -> tuple[Array, list[Array]]:
    """The log normaliser, and one other field of the Posterior."""
    return _scaled_if_exact(plan, dtype, tables, functools.partial(_finish, plan, wanted))


def _finish(plan: Plan, wanted: str, swept: Swept) -> tuple[Array, list[Array]]:
    return swept.total, getattr(_backward(plan, swept), wanted)


@_posterior.defjvp
def _posterior_jvp(plan: Plan, dtype: np.dtype, wanted: str, primals: Any, tangents: Any) -> Any:
    # Second derivatives come from log space, where they cannot overflow.
    def in_log_space(tables: Sequence[Array]) -> tuple[list[Array], Posterior]:
        found = _backward(plan, forward(plan, dtype, tables, LOG))
        return getattr(found, wanted), found

    result, slopes, found = jax.jvp(in_log_space, primals, tangents, has_aux=True)
    total = log_total(plan, dtype, primals[0])
    return (total, result), (_slope(found.log_total, found.tables, tangents[0]), slopes)


def _slope(total: Array, marginals: Sequence[Array], tangents: Sequence[Array]) -> Array:
    pairs = [(p, t) for p, t in zip(marginals, tangents, strict=True) if not isinstance(t, SymbolicZero)]
    slope = sum(((p * t).sum() for p, t in pairs), jnp.zeros_like(total))
    return slope * jnp.where(total == -jnp.inf, 0, jnp.where(jnp.isfinite(total), 1, jnp.nan)).astype(
        total.dtype
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def log_total(plan: Plan, dtype: np.dtype, tables: Sequence[Array]) -> Array:
    """The log of the sum, over all joint states, of the product of the factors."""
    return _scaled_if_exact(plan, dtype, tables, lambda swept: swept.total)


@functools.partial(log_total.defjvp, symbolic_zeros=True)
def _log_total_jvp(plan: Plan, dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Array, Array]:
    total, marginals = _posterior(plan, dtype, "tables", primals[0])
    return total, _slope(total, marginals, tangents[0])


def marginals(plan: Plan, dtype: np.dtype, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
    """The log normaliser, and for each array of variables its probabilities along a last axis."""
    total, states = _posterior(plan, dtype, "states", tables)
    results = []
    for i, block in enumerate(plan.variables.blocks):
        if math.prod(block.shape) == 0:
            results.append(jnp.zeros((*block.shape, block.size), dtype))
            continue
        found = _gather_block(plan, i, [jnp.moveaxis(p, 1, 0) for p in states])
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
    swept = forward(plan, dtype, lax.stop_gradient(tables), MAX)
    return swept.total, _decode(plan, swept, None)


def sample(plan: Plan, dtype: np.dtype, tables: Sequence[Array], keys: Array) -> tuple[Array, list[Array]]:
    """The log normaliser, and one joint draw for each of a vector of keys."""
    swept = forward(plan, dtype, lax.stop_gradient(tables), LOG)
    return swept.total, jax.vmap(functools.partial(_decode, plan, swept))(keys)


def reaches_marked(plan: Plan, dtype: np.dtype, tables: Sequence[Array], marked: Sequence[Array]) -> Array:
    """Whether a joint state that no table rules out includes a marked entry."""

    def search() -> Array:
        scores = [
            jnp.where(mark, 1, jnp.where(table == -jnp.inf, -jnp.inf, 0)).astype(dtype)
            for table, mark in zip(lax.stop_gradient(tables), marked, strict=True)
        ]
        return forward(plan, dtype, scores, MAX).total > 0

    clear = ~jnp.stack([jnp.any(mark) for mark in marked]).any()
    return lax.cond(all_in_batch(clear), lambda: False, search)
