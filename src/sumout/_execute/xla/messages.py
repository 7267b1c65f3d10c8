"""Every message of a forward sweep, for the queries that need more of it than its total."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sumout._base.arrays import concatenate, usual_promotion
from sumout._base.indexing import take
from sumout._execute.expanded import full_tables, full_tree
from sumout._execute.xla import scaled, sweeps
from sumout._execute.xla.cpu import on_cpu, once
from sumout._execute.xla.schedule import Schedule, make_schedule
from sumout._execute.xla.sparse import SparseExecutor
from sumout._plan.times import message_groups
from sumout._plan.tree import EliminationTree


def messages(
    tree: EliminationTree, dtype: np.dtype, tables: Sequence[Array], maximize: bool = False
) -> tuple[Array, list[Array]]:
    """The total, and the log tables of `message_groups(tree)`. Each message is off by a constant.

    Raises IntractableError past the budget.
    """
    unused = np.setdiff1d(range(len(tree.groups)), tree.sparsity.source).tolist()
    full, tables = full_tree(tree, unused), full_tables(tree, unused, tables)
    if tree.sparsity.terms:
        executor = SparseExecutor(full, tree.sparsity, dtype)
        total, buffer = executor.forward(tables, maximize)
        return total, [
            take(buffer, executor.circuit.starts[nodes] + np.arange(math.prod(shape)).reshape(*shape, 1))
            for group, nodes in message_groups(tree)
            for shape in [group.stored_shape]
        ]
    schedule = make_schedule(full, np.dtype(dtype), None)
    tree.require_room(schedule.stored)
    factors = sweeps.from_factors(schedule, tables)
    total, by_batch = _in_log_space(schedule, factors, True) if maximize else _fastest(schedule, factors)
    results = []
    for group, nodes in message_groups(tree):
        is_wanted = np.zeros(len(tree.variables) + 1, bool)
        is_wanted[tree.order[nodes]] = True
        place, parts, count = np.empty(len(is_wanted), int), [], 0
        for batch, sent in zip(schedule.batches, by_batch, strict=True):
            if len(found := np.flatnonzero(is_wanted[batch.variables])):
                unpadded = sent[(*map(slice, group.shape), *[0] * (sent.ndim - 2 - len(group.shape)))]
                parts.append(take(unpadded.reshape(*group.shape, -1), found))
                place[batch.variables.flat[found]] = count + np.arange(len(found))
                count += len(found)
        results.append(take(concatenate(parts, -1), place[tree.order[nodes]]))
    return total, results


def _sent(schedule: Schedule, swept: sweeps.Swept) -> tuple[Array, list[Any]]:
    """With each batch's messages, of (*message axes, length, paths), or None if they read no variable."""
    results: list[Any] = []
    for batch, own in zip(schedule.batches, swept.batches, strict=True):
        if len((chain := batch.chain).axes) == 1:
            results.append(None)
        elif isinstance(own, scaled.ScaledForward):
            sent = jnp.moveaxis(scaled.sent_messages(chain, own), 0, -2)
            results.append(_log(once(sent.ravel())).reshape(sent.shape))
        else:
            results.append(jnp.moveaxis(jnp.concatenate([own.incoming[1:], own.message[None]]), 0, -2))
    return swept.total, results


def _log(values: Array) -> Array:
    """Of zeros and normal floats. In float64 the CPU backend's own is scalar, and outlasts a sweep."""
    if not on_cpu() or values.dtype != np.float64:
        return jnp.log(values)
    # With the mantissa m within a factor of sqrt(2) of 1, log m = 2 atanh(s) needs eleven terms.
    bits = lax.bitcast_convert_type(values, np.int64)
    exponent = (bits - np.sqrt(0.5).view(np.int64)) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    series: Array | float = 2 / 21
    for n in range(19, 0, -2):
        series = series * (s * s) + 2 / n
    return jnp.where(values > 0, exponent.astype(np.int32) * np.log(2) + s * series, -np.inf)


def _in_log_space(schedule: Schedule, factors: sweeps.Factors, maximize: bool = False) -> Any:
    return _sent(schedule, sweeps.forward(schedule, factors, maximize))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fastest(schedule: Schedule, factors: sweeps.Factors) -> tuple[Array, list[Any]]:
    return sweeps.scaled_if_exact(schedule, factors, None, lambda _, swept: _sent(schedule, swept))


@_fastest.defjvp
@usual_promotion()
def _fastest_jvp(schedule: Schedule, primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_in_log_space, schedule), primals, tangents)
