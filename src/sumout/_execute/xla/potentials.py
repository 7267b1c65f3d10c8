"""Add up the factors and messages that flow into a batch's tables."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, broadcast, concatenate
from sumout._base.indexing import sum_into, take
from sumout._base.labels import unique_rows
from sumout._execute.xla.chain import ChainLayout, Potentials, spread, spread_each, strides_for
from sumout._execute.xla.schedule import Inflow


def assemble(
    inflows: Sequence[Inflow], chain: ChainLayout, sources: Mapping[int, Array], dtype: np.dtype
) -> Potentials:
    """The sum of the inflows. It is linear in the sources, so its transpose carries marginals back."""
    shared, varying = list[Array](), list[Array]()
    for bundle in bundles(inflows, chain, sources):
        inflow, values = joined(bundle, sources)
        (varying if inflow.shared is None else shared).append(laid_out(inflow, values, chain))
    nothing = jnp.zeros((1,) * (len(chain.axes) + 2), dtype)
    steady, total = (functools.reduce(jnp.add, terms or [nothing]) for terms in (shared, varying))
    return Potentials(
        steady, broadcast(total, (chain.axes[0], *total.shape[1:-2], chain.length, chain.paths))
    )


def bundles(
    inflows: Sequence[Inflow], chain: ChainLayout, sources: Mapping[int, Array]
) -> list[list[Inflow]]:
    """Sparse inflows of one layout together, and each other inflow alone.

    A batch in a tree reads a little from each batch before. One scatter for all keeps the program small.
    """
    groups: dict[Hashable, list[Inflow]] = {}
    for inflow in inflows:
        is_sparse = inflow.shared is None and 2 * len(inflow.columns) < chain.length * chain.paths
        layout = (sources[inflow.source].shape[:-1], *inflow.place) if inflow.place.ndim == 1 else inflow
        groups.setdefault(layout if is_sparse else inflow, []).append(inflow)
    return list(groups.values())


def joined(bundle: Sequence[Inflow], sources: Mapping[int, Array]) -> tuple[Inflow, Array]:
    """A bundle as one inflow, and the values that it reads."""
    if len(bundle) == 1:
        return bundle[0], sources[bundle[0].source]
    values = concatenate([take(sources[inflow.source], inflow.columns) for inflow in bundle], -1)
    positions = np.concatenate([inflow.positions for inflow in bundle])
    return replace(bundle[0], columns=np.arange(len(positions)), positions=positions), values


def laid_out(inflow: Inflow, values: Array, chain: ChainLayout) -> Array:
    """An inflow's share of the log tables: an array that broadcasts to (*axes, length, paths)."""
    grid = (chain.length, chain.paths)
    if inflow.shared is not None:
        return spread(take(values, inflow.shared), inflow.place, chain.axes)
    if inflow.place.ndim == 1:
        return spread(sum_into(values, inflow.columns, inflow.positions, grid), inflow.place, chain.axes)
    tables, positions, _, _ = gathered(inflow, values, chain)
    return sum_into(tables, np.arange(len(positions)), positions, grid)


def gathered(
    inflow: Inflow, values: Array, chain: ChainLayout
) -> tuple[Array, np.ndarray, np.ndarray, np.ndarray]:
    """Columns with layouts of their own, as tables of (*axes, n): one for each position and layout.

    Also each table's position and strides, and each column's table. Columns are added while they are small.
    """
    kinds, which = unique_rows(np.column_stack([inflow.positions, inflow.place]))
    strides = strides_for(kinds[:, 1:], values.shape[:-1], chain.axes)
    tables = spread_each(sum_into(values, inflow.columns, which, (len(kinds),)), strides, chain.axes)
    return tables, kinds[:, 0], strides, which
