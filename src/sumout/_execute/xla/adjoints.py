"""Each factor's log adjoint: the weight that all the other factors give to the states of its variables.

Marginals cannot give this where the factor is zero, so it is a backward sweep of its own: the transpose of
the forward sweep in the log semiring. "All but one" is a sum from the left plus a sum from the right.
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, Shape, broadcast, concatenate
from sumout._base.indexing import take
from sumout._base.semiring import (
    all_but_each,
    finite_or_zero,
    log_sum_into,
    logsumexp,
    safe_log,
    segment_logsumexp,
)
from sumout._execute.xla import logspace
from sumout._execute.xla.chain import ChainLayout, Potentials, flat_index, if_active, spread
from sumout._execute.xla.potentials import bundles, gathered, joined, laid_out
from sumout._execute.xla.schedule import Batch, Inflow, Schedule
from sumout._execute.xla.sharding import spread_last_axis
from sumout._execute.xla.sweeps import Swept


def adjoints(schedule: Schedule, swept: Swept, tables: Sequence[Array], wanted: Sequence[int]) -> list[Array]:
    """The log adjoints of the `wanted` tables, in their shapes, after a forward sweep in log space."""
    sources = dict(enumerate(tables)) | swept.messages
    # For each source, pairs of columns and their adjoints.
    parts: dict[int, list[tuple[np.ndarray, Array]]] = {source: [] for source in (*wanted, *swept.messages)}

    def collected(source: int, unread: float) -> Array:
        if not parts[source]:
            return jnp.full(sources[source].shape, unread, schedule.dtype)
        columns, values = (concatenate(part, -1) for part in zip(*parts[source], strict=True))
        return log_sum_into(values, columns, sources[source].shape[-1], unread)

    for i, batch in reversed(list(enumerate(schedule.batches))):
        if any(inflow.source in parts for inflow in batch.inflows):
            last = collected(len(tables) + i, 0)
            adjoint = _of_potentials(batch, swept.potentials[i], swept.batches[i].incoming, last)
            adjoint = Potentials(*(spread_last_axis(x, schedule.mesh) for x in adjoint))
            for source, columns, values in _of_inflows(batch, adjoint, sources, parts):
                parts[source].append((columns, values))
    return [spread_last_axis(collected(source, -np.inf), schedule.mesh) for source in wanted]


def stored_for_adjoints(schedule: Schedule) -> int:
    """Entries beyond those of the other sweeps: "all but one" holds two partial sums for each layout."""
    entries = 0
    for batch in schedule.batches:
        layouts = {inflow.place.tobytes() for inflow in batch.inflows if inflow.shared is None}
        entries += max(len(layouts) - 2, 0) * batch.laid_out
    return entries


def _of_potentials(batch: Batch, potentials: Potentials, incoming: Array, last: Array) -> Potentials:
    """The adjoints of both potentials, from that of the last message, which may be off by a constant."""
    chain, axes = batch.chain, tuple(range(len(batch.chain.axes)))
    log_copies = jnp.log(batch.counted(jnp.ones(chain.paths, last.dtype)))

    def retreat(carry: tuple[Array, Any], row: tuple[Array, logspace.Position]) -> tuple[Any, Any]:
        (after, tally), (message, at) = carry, row
        steady = logspace.steady_at(potentials, at)
        before = logspace.linked(chain, message, at) if chain.length > 1 else 0
        after = logspace.without_padding(chain, after, at)
        after = if_active(at.active, after, -np.inf)
        # Normalising each table anew lets no rounding build up along a path.
        after += log_copies - finite_or_zero(logsumexp(steady + at.varying + before + after, axes))
        of_varying = _log_sum_to(steady + before + after, at.varying.shape)
        of_steady = _log_sum_to(at.varying + before + after, steady.shape)
        if chain.length > 1:
            place = chain.link if at.strides is None else at.strides
            after = _log_unspread(steady + at.varying + after, place, message.shape, chain.axes)
        if potentials.is_timed:
            return (after, tally), (of_steady, of_varying)
        return (after, _log_added(tally, of_steady)), (None, of_varying)

    zeros = jnp.zeros_like(potentials.steady[..., 0, :])
    start = last, (zeros - np.inf, zeros, zeros if chain.drifts(last.dtype) else None)
    rows = incoming, logspace.positions(chain, potentials)
    (_, (top, total, _)), (steady, varying) = logspace.sweep(chain, retreat, start, rows, reverse=True)
    steady = (safe_log(total) + finite_or_zero(top))[None] if steady is None else steady
    return Potentials(jnp.moveaxis(steady, 0, -2), jnp.moveaxis(varying, 0, -2))


def _log_added(tally: tuple[Array, ...], term: Array) -> tuple[Array, ...]:
    """Add `exp(term)` to a running sum that is held as `total * exp(top)`, with Kahan's `excess`."""
    top, total, excess = tally
    higher = lax.stop_gradient(jnp.maximum(top, term))
    shrink, weight = (jnp.exp(x - finite_or_zero(higher)) for x in (top, term))
    return higher, *logspace.added(total * shrink, None if excess is None else excess * shrink, weight)


def _of_inflows(
    batch: Batch, adjoint: Potentials, sources: Mapping[int, Array], wanted: Collection[int]
) -> Iterator[tuple[int, np.ndarray, Array]]:
    """The transpose of `assemble`: for each wanted inflow, its source, columns, and their adjoints."""
    every = bundles(batch.inflows, batch.chain, sources)
    for is_shared, of_sum in zip((True, False), adjoint, strict=True):
        alike = [bundle for bundle in every if (bundle[0].shared is not None) == is_shared]
        merged = [joined(bundle, sources) for bundle in alike]
        terms = [laid_out(*pair, batch.chain) for pair in merged]
        left = list(itertools.accumulate(terms[:-1], initial=of_sum))
        right = list(itertools.accumulate(terms[:0:-1], initial=0))[::-1]
        for i, bundle in enumerate(alike):
            if any(inflow.source in wanted for inflow in bundle):
                of_term = _log_sum_to(left[i] + right[i], terms[i].shape)
                columns = [x.shared.ravel() if x.shared is not None else x.columns for x in bundle]
                stops = np.cumsum([len(read) for read in columns])[:-1]
                values = jnp.split(_of_columns(*merged[i], of_term, batch.chain), stops, -1)
                for inflow, read, value in zip(bundle, columns, values, strict=True):
                    if inflow.source in wanted:
                        yield inflow.source, read, value


def _of_columns(inflow: Inflow, values: Array, adjoint: Array, chain: ChainLayout) -> Array:
    """The transpose of `laid_out`: the adjoint of each column that is read, along a last axis."""
    adjoint, shape, targets = adjoint.reshape(*adjoint.shape[:-2], -1), values.shape[:-1], inflow.positions
    if inflow.place.ndim == 1:
        adjoint = _log_unspread(adjoint, inflow.place, (*shape, adjoint.shape[-1]), chain.axes)
    else:
        tables, positions, strides, targets = gathered(inflow, values, chain)
        adjoint = take(adjoint, positions) + all_but_each(lax.add, 0, tables, positions)
        adjoint = _log_unspread(adjoint, strides, (*shape, len(positions)), chain.axes)
    if inflow.shared is not None:
        return adjoint
    return take(adjoint, targets) + all_but_each(lax.add, 0, take(values, inflow.columns), targets)


def _log_sum_to(values: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`."""
    axes = tuple(axis for axis, size in enumerate(shape) if size < values.shape[axis])
    return broadcast(lax.expand_dims(logsumexp(values, axes), axes) if axes else values, shape)


def _log_unspread(tables: Array, place: Array, shape: Shape, axes: Shape) -> Array:
    """The transpose of `spread` from `shape`; or of `spread_each`, if `place` has strides by column."""
    if place.ndim == 1:
        lay = functools.partial(spread, place=place, axes=axes)
        kept = (*(size if axis in place else 1 for axis, size in enumerate(axes)), shape[-1])
        return jax.linear_transpose(lay, jax.ShapeDtypeStruct(shape, tables.dtype))(
            _log_sum_to(tables, kept)
        )[0]
    size, columns = math.prod(shape), shape[-1]
    index = (flat_index(place, axes).clip(max=size // columns - 1) * columns + np.arange(columns)).ravel()
    return segment_logsumexp(tables.ravel(), index, size).reshape(shape)
