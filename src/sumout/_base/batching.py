"""A predicate for `lax.cond` that keeps it a branch under vmap, where it would run both sides."""

import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


@custom_vmap
def all_in_batch(flag: Array) -> Array:
    """The flag; under vmap, whether it holds in the whole batch."""
    return flag


@all_in_batch.def_vmap
def _over_the_batch(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return all_in_batch(jnp.all(flag)), False
