"""Sums and products that elimination and the algebra share. None divides, so all are exact at zero."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_tuple

from sumout._base.arrays import Array, is_known
from sumout._base.batching import all_in_batch
from sumout._base.indexing import sum_into, take

type Axes = int | tuple[int, ...]
type Combine = Callable[[Array, Array], Array]


def finite_max(values: Array, axes: Axes) -> Array:
    """A shift for log-space arithmetic: the maximum where it is finite, else zero. Axes are kept."""
    axes = normalize_axis_tuple(axes, values.ndim)
    return lax.expand_dims(finite_or_zero(lax.reduce_max(lax.stop_gradient(values), axes)), axes)


def finite_or_zero(values: Array) -> Array:
    return lax.select(lax.is_finite(values), values, lax.full_like(values, 0))


def safe_log(values: Array) -> Array:
    """The logarithm, with zero derivatives at zero."""
    zero = lax.eq(values, np.zeros((), values.dtype))
    logs = lax.log(lax.select(zero, lax.full_like(values, 1), values))
    return lax.select(zero, lax.full_like(values, -np.inf), logs)


def logsumexp(values: Array, axes: Axes) -> Array:
    """Derivatives of every order are zero, not NaN, where all the terms are minus infinity."""
    axes = normalize_axis_tuple(axes, values.ndim)
    top = finite_or_zero(lax.reduce_max(lax.stop_gradient(values), axes))
    weights = lax.exp(lax.sub(values, lax.expand_dims(top, axes)))
    return lax.add(safe_log(jnp.sum(weights, axes)), top)


def segment_weights(logs: Array, segments: Array, count: int) -> tuple[Array, Array, Array]:
    """Exponentials that peak at 1 in each of `count` segments; and by segment, their sum and its log scale.

    `segments` labels the leading axes of `logs`.
    """
    zeros = jnp.zeros((count, *logs.shape[segments.ndim :]), logs.dtype)
    in_range: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    top = finite_or_zero((zeros - np.inf).at[segments].max(lax.stop_gradient(logs), **in_range))
    weights = jnp.exp(logs - top.at[segments].get(**in_range))
    return weights, zeros.at[segments].add(weights, **in_range), top


def segment_logsumexp(logs: Array, segments: Array, count: int) -> Array:
    _, sums, top = segment_weights(logs, segments, count)
    return safe_log(sums) + top


def log_sum_into(values: Array, targets: np.ndarray, size: int, unread: float = -np.inf) -> Array:
    """For each of `size` targets, the log-sum of the columns that go to it, or `unread` if none does."""
    counts = np.bincount(targets, minlength=size)
    add = functools.partial(sum_into, columns=np.arange(len(targets)), targets=targets, shape=(size,))
    if counts.max() == 1:
        return add(values) if counts.all() else jnp.where(counts > 0, add(values), unread)
    top = jax.ops.segment_max(jnp.moveaxis(lax.stop_gradient(values), -1, 0), targets, size)
    top = finite_or_zero(jnp.moveaxis(top, 0, -1))
    return safe_log(add(jnp.exp(values - take(top, targets)))) + top


def escaped_underflow(
    least: Array, floor: float, sums: Callable[[], Array], routes: Callable[[Array], Array]
) -> Array:
    """Whether sums of products of weights are exact: each must reach the `floor`, or be provably zero.

    `least` bounds them from below, which usually settles it. If not, `sums()` gives them all, and
    `routes(large)`, told which reach the floor, counts each one's products that are truly positive.
    """

    def zeros_are_true() -> Array:
        large = sums() >= floor
        return (large | (routes(large) == 0)).all()

    return lax.cond(all_in_batch((least >= floor).all()), lambda: True, zeros_are_true)


def all_but_each(combine: Combine, unit: float, values: Array, groups: Array | None = None) -> Array:
    """For each column of `values`, of (..., n), the others combined; or those with its label in `groups`.

    Each group's halves are combined up a tree, and each half is handed its sibling on the way down.
    """

    def others(values: Array, rank: Array, size: Array, most: int) -> Array:
        """A group's columns are adjacent. Each has its `rank` in its group and that group's `size`."""
        if most < 2:
            return lax.full_like(values, unit)
        index, half = np.arange(len(rank)), (size + 1) // 2
        # With traced groups no shape can shrink, so the second halves stay in place, unread.
        kept = rank < half if is_known(rank) else np.ones(len(rank), bool)
        padded = lax.pad(
            values, np.asarray(unit, values.dtype), [(0, 0, 0)] * (values.ndim - 1) + [(0, 1, 0)]
        )
        first = take(values, index[kept])
        second = take(padded, xp.where(rank + half < size, index + half, len(rank))[kept])
        of_pairs = others(combine(first, second), rank[kept], half[kept], (most + 1) // 2)
        both = lax.concatenate([combine(of_pairs, second), combine(of_pairs, first)], values.ndim - 1)
        return take(
            both, take(np.cumsum(kept) - 1, index - (rank >= half) * half) + (rank >= half) * kept.sum()
        )

    index = np.arange(count := values.shape[-1])
    xp = np if groups is None or is_known(groups) else jnp
    if groups is None:
        return others(values, index, np.full(count, count), count)
    order = xp.argsort(groups, stable=True)
    start, stop = (xp.searchsorted(groups[order], groups[order], side) for side in ("left", "right"))
    most = int((stop - start).max(initial=0)) if xp is np else count
    return take(others(take(values, order), index - start, stop - start, most), xp.argsort(order))
