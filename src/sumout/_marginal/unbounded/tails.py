"""How much probability lies beyond the ranges that unbounded variables are summed over.

Each unbounded array gets a *tilt*: a vector of zeros that is added to the log density, indexed by each
element's value. The derivative of the log total by it is the *profile*, the expected number of elements at
each value. It comes from the gradient's own backward sweep, and as all elements share it, equal components
stay equal.
"""

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array
from sumout._base.indexing import sum_into, take
from sumout._graph.factors import FactorGroup
from sumout._graph.support import Unbounded
from sumout._ir.program import trace
from sumout._marginal import queries
from sumout._marginal.analysis import Analysis
from sumout._marginal.traced import Traced

type Windows = tuple[range, ...]  # the values that are summed over, for each unbounded array
type Leaves = Mapping[int, Unbounded]  # by the position of each array among all the arrays of variables

# An end's probability is that of this many values, so that a variable may take, say, only even ones.
REACH = 4
_FADED = 1e-20


class Tails(NamedTuple):
    """`lost` estimates the probability below and above each window, added over its elements: `(arrays, 2)`.

    It is infinite where the posterior does not fall towards the end, or no state is possible.
    """

    total: Array
    profiles: list[Array]
    lost: Array


def _open_ends(traced: Traced, leaves: Leaves) -> np.ndarray:
    """Whether there are values below and above each window: `(arrays, 2)`."""
    lows, blocks = traced.lows, traced.variables.blocks
    return np.array([(x.floor < lows[i], lows[i] + blocks[i].size <= x.ceiling) for i, x in leaves.items()])


def with_tilts(traced: Traced, leaves: Leaves) -> Traced:
    """The density with each unbounded array's tilt as one more input."""
    program, lows, count = traced.program, traced.lows, len(traced.program.inputs)
    dtype = traced.dtype

    def log_density(*inputs: Array) -> list[Array]:
        (total,) = program(*inputs[:count])
        with jax.named_scope("the check of the range"):
            tilts = zip(leaves, inputs[count:], strict=True)
            tilt = functools.reduce(operator.add, (x[inputs[i] - lows[i]].sum() for i, x in tilts))
        # A factor that takes in a tilt keeps the user's line.
        with program.steps[-1].at_source() if program.steps else contextlib.nullcontext():
            return [tilt + jnp.asarray(total, dtype)]

    kinds = [program.types[var] for var in program.inputs]
    kinds += [jax.ShapeDtypeStruct((traced.variables.blocks[i].size,), dtype) for i in leaves]
    return replace(
        traced, program=trace(log_density, kinds), names=[*traced.names, *["a tilt"] * len(leaves)]
    )


def no_tilts(analysis: Analysis, leaves: Leaves) -> list[Array]:
    return [np.zeros(analysis.traced.variables.blocks[i].size, analysis.dtype) for i in leaves]


def measure(
    analysis: Analysis, leaves: Leaves, parameters: Sequence[Array], active: Sequence[int] = ()
) -> tuple[Tails, list[Array]]:
    """The tails of a density with tilts, and from the same sweeps the gradient by the `active` parameters."""

    def log_total(varied: list[Array], tilts: list[Array]) -> Array:
        given = dict(zip(active, varied, strict=True))
        return analysis.compiled(queries.value)(
            [*(given.get(i, x) for i, x in enumerate(parameters)), *tilts]
        )[0]

    tilts = no_tilts(analysis, leaves)
    total, pull = jax.vjp(log_total, [parameters[i] for i in active], tilts)
    gradient, profiles = pull(jnp.ones_like(total))
    profiles, ends = lax.stop_gradient(profiles), _open_ends(analysis.traced, leaves)
    slopes = _steepest_slopes(analysis, list(leaves), ends, [*lax.stop_gradient(list(parameters)), *tilts])
    lost = jnp.where(total == -np.inf, np.inf, jnp.where(jnp.isfinite(total), beyond(profiles, slopes), 0))
    return Tails(total, profiles, jnp.where(ends, lost, 0)), gradient


def beyond(profiles: Sequence[Array], slopes: Array | float = -np.inf) -> Array:
    """The rest of a geometric series that goes on from each end of each profile: `(arrays, 2)`.

    It falls no faster than `slopes`, which are in log probability for each step outwards.
    """
    size = max(map(len, profiles))
    inwards = jnp.stack([jnp.pad(x, (0, size - len(x))) for own in profiles for x in (own, own[::-1])])
    depth, reach = np.arange(size), _reach(inwards)
    outer, inner = (jnp.where(depth // reach == i, inwards, 0).sum(1).reshape(-1, 2) for i in (0, 1))
    ratio = jnp.maximum(jnp.where(outer > 0, outer / inner, 0), jnp.exp(REACH * slopes))
    return jnp.where(ratio < 1, outer * ratio / (1 - ratio), np.inf)


def _reach(inwards: Array) -> Array:
    """How many values make up each end, of `(ends, 1)`: enough to span two of the gaps in a profile."""
    size = inwards.shape[1]

    def first(flags: Array, start: Array | int) -> Array:
        depth = np.arange(size, dtype=np.int32)
        return jnp.where(flags & (depth >= start), depth, size).min(1, keepdims=True)

    outermost = first(inwards > 0, 0)
    following = first(inwards > 0, first(inwards == 0, outermost))
    # A profile that has faded out is zero by underflow.
    has_gaps = (following < size) & (first(inwards > _FADED, 0) == outermost)
    return jnp.where(has_gaps, jnp.maximum(2 * (following - outermost), REACH), REACH)


def _steepest_slopes(
    analysis: Analysis, arrays: list[int], ends: np.ndarray, inputs: Sequence[Array]
) -> Array:
    """At each end, the greatest outward slope of any one element's log posterior: `(arrays, 2)`.

    A profile adds up probabilities, so it misses one element that rises to a second mode while the others
    fall, or from below the smallest float. This reads the log tables, with the element's neighbours in their
    first, second and last states. Elements with an unbounded or hidden neighbour, whose own ends would
    mislead it, are left to the profile.
    """
    graph = analysis.summations.distinct
    variables, sides = graph.variables, np.flatnonzero(ends.any(0))
    block = variables.block_of(np.arange(len(variables)))
    is_read = np.isin(block, arrays) & (variables.sizes[:-1] > 2)
    is_wide = np.isin(block, arrays) | (block >= len(analysis.traced.lows))
    for group in graph.groups:
        is_read[group.scopes[is_wide[group.scopes].sum(1) > 1]] = False
    slopes = jnp.full(ends.shape, -np.inf, analysis.dtype)
    if not is_read.any() or not len(sides):
        return slopes
    rank, count, rises = np.cumsum(is_read) - 1, int(is_read.sum()), jnp.zeros((), analysis.dtype)
    for group, table in zip(graph.groups, graph.tables.evaluate(inputs)[0].tables, strict=True):
        for axis in np.flatnonzero(is_read[group.scopes].any(0)).tolist():
            factors = np.flatnonzero(is_read[group.scopes[:, axis]])
            rise = _rise(group, table, axis, sides)
            rises = rises + sum_into(
                rise, group.columns[factors], rank[group.scopes[factors, axis]], (count,)
            )
    rises = jnp.broadcast_to(rises, np.broadcast_shapes(rises.shape, (len(sides), 1, count)))
    rises = jnp.where(jnp.isfinite(rises), rises, -np.inf)
    steepest = [take(rises, np.flatnonzero(block[is_read] == i)).max((1, 2), initial=-np.inf) for i in arrays]
    return slopes.at[:, sides].set(jnp.stack(steepest))


def _rise(group: FactorGroup, table: Array, axis: int, sides: np.ndarray) -> Array:
    """Each column's outward slope over the last two steps along the axis: `(sides, states, width)`."""
    size, states = group.shape[axis], np.array([0, 1, -1] if len(group.shape) > 1 else [0])
    where = [np.minimum(states, own - 1) % own for own in group.shape]
    where[axis] = np.array([[0, size - 1], [2, size - 3]])[:, sides, None] + 0 * states
    rows = np.ravel_multi_index(tuple(np.broadcast_arrays(*where)), group.shape)
    table = table.reshape(-1, group.width)
    if (pattern := group.pattern) is None:
        outer, inner = _rows(table, rows)
    else:
        found = np.searchsorted(pattern.entries, rows).clip(max=len(pattern.entries) - 1)
        is_possible = (pattern.entries[found] == rows)[..., None]
        outer, inner = jnp.where(is_possible, _rows(table, pattern.classes[found]), -np.inf)
    return (outer - inner) / 2


def _rows(table: Array, rows: np.ndarray) -> Array:
    """By slices, so that XLA need compute no others."""
    return jnp.stack([table[row] for row in rows.ravel().tolist()]).reshape(*rows.shape, -1)
