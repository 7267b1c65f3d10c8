"""The log total of a density, from that of its tables."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sumout._base.batching import all_in_batch
from sumout._execute.protocol import Executor
from sumout._graph.builder import LogValues


def with_constant(executor: Executor, values: LogValues, total: Array | float) -> Array:
    """The tables' log total plus the constant; NaN if an otherwise possible state has a guarded NaN."""
    total, flags = total + values.constant, []
    if values.constant_marked is not None:
        flags.append(values.constant_marked & (total > -np.inf))
    if any(marked is not None for marked in values.marked):
        flags.append(_reaches_marked(executor, values) & (values.constant > -np.inf))
    return total * jnp.where(flags[0] | flags[-1], np.nan, 1).astype(total.dtype) if flags else total


def _reaches_marked(executor: Executor, values: LogValues) -> Array:
    """Whether a joint state that no table rules out includes a marked entry."""
    marked = [False if flags is None else flags for flags in values.marked]

    def search() -> Array:
        scores = [
            jnp.where(flags, 1, jnp.where(table == -jnp.inf, -jnp.inf, 0)).astype(table.dtype)
            for table, flags in zip(lax.stop_gradient(values.tables), marked, strict=True)
        ]
        return executor.maximum(scores) > 0

    clear = ~jnp.stack([jnp.any(flags) for flags in marked]).any()
    return lax.cond(all_in_batch(clear), lambda: False, search)
