"""Each factor's log adjoint: the weight that all the other factors give to the states of its variables.

Marginals cannot give this where the factor is zero, so it is a backward sweep of its own, in which
"all but one" is a sum from the left plus a sum from the right. Adjoints are known up to a constant each.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, Shape, broadcast, sum_into, take
from sumout._base.semiring import LOG, finite_max, logsumexp, safe_log
from sumout._execute.xla import logspace, sweeps
from sumout._execute.xla.batches import Inflow, Plan
from sumout._execute.xla.chain import Chain, Potentials, flat_index, spread, spread_each, strides_for
from sumout._execute.xla.logspace import Position, steady_at
from sumout._execute.xla.potentials import assemble


def adjoints(plan: Plan, dtype: np.dtype, tables: Sequence[Array], count: int) -> tuple[Array, list[Array]]:
    """The log normaliser, and the adjoints of the first `count` groups, whose factors share no column."""
    swept, first = (
        sweeps.forward(plan, dtype, sweeps.from_factors(plan, dtype, tables), LOG),
        len(plan.groups),
    )
    sources = dict(enumerate(tables)) | swept.messages
    found = [jnp.zeros_like(source) for source in sources.values()]
    for i, step in reversed(list(enumerate(plan.steps))):
        wanted = [inflow for inflow in step.inflows if not count <= inflow.source < first]
        if not wanted:
            continue
        base = assemble([x for x in step.inflows if x not in wanted], step.chain, sources, dtype)
        around = _around(step.chain, swept.potentials[i], base, swept.steps[i].incoming, found[first + i])
        own = [_laid(inflow, sources[inflow.source], step.chain.axes) for inflow in wanted]
        rest = _all_but_each(jnp.concatenate(own, -1), np.concatenate([x.positions for x in wanted]))
        shares = jnp.split(rest, np.cumsum([len(x.positions) for x in wanted])[:-1], -1)
        for inflow, share in zip(wanted, shares, strict=True):
            shape = found[inflow.source].shape
            adjoint = _reduced(share + take(around, inflow.positions), inflow.place, shape[:-1])
            found[inflow.source] += sum_into(
                adjoint, np.arange(len(inflow.columns)), inflow.columns, shape[-1:]
            )
    return swept.total, found[:count]


def _around(chain: Chain, potentials: Potentials, base: Potentials, incoming: Array, last: Array) -> Array:
    """By table entry and flat position: the messages from both sides, plus the `base` potentials."""

    def retreat(after: Array, row: tuple[Array, Position, Position]) -> tuple[Array, Array]:
        message, at, base_at = row
        table = logspace.without_padding(chain, steady_at(base, base_at) + base_at.varying + after, at)
        if chain.length == 1:
            return after, table
        whole = logspace.without_padding(chain, steady_at(potentials, at) + at.varying + after, at)
        before = _reduced(whole, chain.link, chain.axes[1:], at.strides)
        before -= finite_max(before, tuple(range(before.ndim - 1)))
        return before, table + logspace.linked(chain, message, at)

    rows = (incoming, logspace.positions(chain, potentials), logspace.positions(chain, base))
    tables = logspace.sweep(chain, retreat, last, rows, reverse=True)[1]
    return jnp.moveaxis(tables, 0, -2).reshape(*chain.axes, -1)


def _laid(inflow: Inflow, values: Array, axes: Shape) -> Array:
    values = take(values, inflow.columns)
    if inflow.place.ndim == 1:
        return broadcast(spread(values, inflow.place, axes), (*axes, len(inflow.columns)))
    return spread_each(values, strides_for(inflow.place, values.shape[:-1], axes), axes)


def _reduced(tables: Array, place: np.ndarray, shape: Shape, strides: Array | None = None) -> Array:
    """Sum tables in log space down to the source of `shape` that `place` lays over them."""
    axes, columns = tables.shape[:-1], tables.shape[-1]
    if place.ndim == 1:
        unused = tuple(axis for axis in range(len(axes)) if axis not in place)
        lay = functools.partial(spread, place=place, axes=axes)
        pull = jax.linear_transpose(lay, jax.ShapeDtypeStruct((*shape, columns), tables.dtype))
        return pull(lax.expand_dims(logsumexp(tables, unused), unused))[0]
    size = math.prod(shape)
    index = flat_index(strides_for(place, shape, axes) if strides is None else strides, axes)
    index = (index.clip(max=size - 1) * columns + np.arange(columns)).ravel()
    top = jax.ops.segment_max(tables.ravel(), index, size * columns)
    top = jnp.where(jnp.isfinite(top), top, 0)
    sums = jax.ops.segment_sum(jnp.exp(tables.ravel() - top[index]), index, size * columns)
    return (safe_log(sums) + top).reshape(*shape, columns)


def _all_but_each(values: Array, groups: np.ndarray) -> Array:
    """For each column, the sum of the other columns of its group."""
    order = np.argsort(groups, kind="stable")
    values, groups, total = take(values, order), groups[order], jnp.zeros_like(values)
    for direction in (1, -1):
        # The sum over the `reach` nearest columns on one side, with the reach doubling.
        sums, reach = _shifted(values, groups, direction), 1
        while reach < np.bincount(groups).max() - 1:
            sums, reach = sums + _shifted(sums, groups, direction * reach), 2 * reach
        total += sums
    return take(total, np.argsort(order))


def _shifted(values: Array, groups: np.ndarray, shift: int) -> Array:
    source = np.arange(len(groups)) - shift
    inside = (source == source.clip(0, len(groups) - 1)) & (np.roll(groups, shift) == groups)
    return jnp.where(inside, jnp.roll(values, shift, -1), 0)
