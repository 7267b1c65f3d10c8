"""Add up the factors and messages that flow into a step."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, broadcast, concatenate, sum_into, take, unique_rows
from sumout._execute.xla.batches import Inflow
from sumout._execute.xla.chain import Chain, Potentials, spread, spread_each, strides_for


def assemble(
    inflows: Sequence[Inflow], chain: Chain, sources: Mapping[int, Array], dtype: np.dtype
) -> Potentials:
    """Linear in the sources, so its transpose carries marginals back to them."""
    nothing = jnp.zeros((1,) * (len(chain.axes) + 2), dtype)
    steady, varying, sparse = [], [], dict[Hashable, list[Inflow]]()
    for inflow in inflows:
        values = sources[inflow.source]
        if inflow.shared is not None:
            steady.append(spread(take(values, inflow.shared), inflow.place, chain.axes))
        elif inflow.place.ndim == 1 and 2 * len(inflow.columns) < chain.length * chain.paths:
            sparse.setdefault((values.shape[:-1], *inflow.place), []).append(inflow)
        else:
            varying.append(_laid_out(inflow, values, chain))
    # A tree's step reads a little from each step before. One scatter for all keeps the program small.
    for alike in sparse.values():
        values = concatenate([take(sources[inflow.source], inflow.columns) for inflow in alike], -1)
        positions = np.concatenate([inflow.positions for inflow in alike])
        varying.append(
            _laid_out(
                replace(alike[0], columns=np.arange(len(positions)), positions=positions), values, chain
            )
        )
    total: Array = sum(varying[1:], varying[0]) if varying else nothing
    full = (chain.axes[0], *total.shape[1:-2], chain.length, chain.paths)
    return Potentials(sum(steady[1:], steady[0]) if steady else nothing, broadcast(total, full))


def _laid_out(inflow: Inflow, values: Array, chain: Chain) -> Array:
    """An array that broadcasts to (*axes, length, paths)."""
    grid = (chain.length, chain.paths)
    if inflow.place.ndim == 1:
        return spread(sum_into(values, inflow.columns, inflow.positions, grid), inflow.place, chain.axes)
    # Add columns of one position and layout while they are still small.
    kinds, which = unique_rows(np.column_stack([inflow.positions, inflow.place]))
    merged = sum_into(values, inflow.columns, which, (len(kinds),))
    tables = spread_each(merged, strides_for(kinds[:, 1:], values.shape[:-1], chain.axes), chain.axes)
    return sum_into(tables, np.arange(len(kinds)), kinds[:, 0], grid)
