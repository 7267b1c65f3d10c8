"""Workarounds for habits of XLA's CPU backend. They change speed alone, and other backends go without."""

from collections.abc import Callable

import jax
from jax import lax

from sumout._base import arrays
from sumout._base.arrays import Array, Shape


def on_cpu() -> bool:
    device = jax.config.jax_default_device or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def once(values: Array) -> Array:
    """The CPU backend would otherwise compute each entry again for every result that reads it."""
    return lax.optimization_barrier(values.squeeze()).reshape(values.shape) if on_cpu() else values


def summed(shape: Shape, left: Array, right: Array) -> Array:
    """The product of two arrays of equal rank, summed down to `shape`."""
    total = arrays.folded(lax.add, shape, left, right) if on_cpu() else None
    return arrays.contract(left, right, shape) if total is None else total


def reduced(
    combine: Callable[[Array, Array], Array], values: Array, count: int, unroll: bool = True
) -> Array:
    """`lax.add` or `lax.max` over the first `count` axes, which stay at size 1.

    The CPU backend fuses a short reduction that is written out, and runs a `reduce` several times slower.
    """
    axes, shape = tuple(range(count)), (*[1] * count, *values.shape[count:])
    if unroll and on_cpu() and (total := arrays.folded(combine, shape, values)) is not None:
        return total
    return lax.expand_dims((lax.reduce_sum if combine is lax.add else lax.reduce_max)(values, axes), axes)
