"""Rejection sampling for a whole array at once."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Shape
from sumout.pytensor._values import Value

# Few enough to stay in the processor's cache, and enough to hide the loop's overhead.
LANES = 4096

# From a key, a shape and parameters: candidates, and which of them are rejected. NaN must be accepted.
type Proposal = Callable[..., tuple[Value, Value]]


def sample_by_rejection(
    propose: Proposal, key: jax.Array, shape: Shape, parameters: Sequence[Value]
) -> Value:
    """The first accepted candidate for each element."""
    if prod(shape) > LANES:
        return _in_lanes(propose, key, shape, parameters)

    def attempt(state: Any) -> Any:
        key, draws, pending = state
        key, used = jax.random.split(key)
        candidates, rejected = propose(used, shape, *parameters)
        return key, jnp.where(pending, candidates, draws), pending & rejected

    start = key, jnp.zeros(shape), jnp.ones(shape, bool)
    return jax.lax.while_loop(lambda state: state[2].any(), attempt, start)[1]


def _in_lanes(propose: Proposal, key: jax.Array, shape: Shape, parameters: Sequence[Value]) -> Value:
    """Each lane works down its own column of elements, so none waits for the unluckiest of them all."""
    size = prod(shape)
    flat = [x.reshape(()) if x.size == 1 else jnp.broadcast_to(x, shape).ravel() for x in parameters]

    def attempt(state: Any) -> Any:
        key, draws, positions = state
        key, used = jax.random.split(key)
        own = [x.at[positions].get(mode="clip") if x.ndim else x for x in flat]
        candidates, rejected = propose(used, (LANES,), *own)
        # A rejected candidate is overwritten by the next attempt.
        draws = draws.at[positions].set(candidates, mode="drop", unique_indices=True)
        return key, draws, jnp.where(rejected, positions, positions + LANES)

    start = key, jnp.zeros(size), np.arange(LANES)
    return jax.lax.while_loop(lambda state: state[2].min() < size, attempt, start)[1].reshape(shape)
