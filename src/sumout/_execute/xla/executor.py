"""The executor protocol, on batches of paths that XLA compiles."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from sumout._base.indexing import take
from sumout._base.text import counted, format_shape
from sumout._execute.protocol import Cost
from sumout._execute.xla import logspace, sweeps
from sumout._execute.xla.adjoints import adjoints, stored_for_adjoints
from sumout._execute.xla.schedule import Batch, make_schedule
from sumout._execute.xla.sharding import share_count
from sumout._plan.tree import EliminationTree

# Tables smaller than this are kept for the fallback to log space. Larger ones are computed again.
_MIN_RECOMPUTED_BYTES = 2**24


class XlaExecutor:
    """An `Executor` for any backend and mesh. Raises IntractableError if it would exceed the budget."""

    name = "xla"

    def __init__(self, tree: EliminationTree, dtype: np.dtype, mesh: Mesh | None = None) -> None:
        self.tree, self.schedule = tree, make_schedule(tree, np.dtype(dtype), mesh)
        self.tree.require_room(self.schedule.stored)

    def cost(self) -> Cost:
        batches, mesh = self.schedule.batches, self.schedule.mesh

        def on_one_device(entries: int, paths: int) -> int:
            return entries // paths * math.ceil(paths / share_count(mesh, paths))

        return Cost(
            work=sum(batch.work for batch in batches),
            stored=self.schedule.stored,
            work_per_device=sum(on_one_device(batch.work, batch.chain.paths) for batch in batches),
            stored_per_device=sum(on_one_device(batch.stored, batch.chain.paths) for batch in batches),
            devices=None if mesh is None else mesh.size,
            steps=[self._describe(batch) for batch in batches],
        )

    def total(self, tables: Sequence[Array], again: Partial | None = None) -> Array:
        is_large = self.schedule.stored * self.schedule.dtype.itemsize >= _MIN_RECOMPUTED_BYTES
        factors = sweeps.from_factors(self.schedule, tables)
        return sweeps.log_total(self.schedule, factors, again if is_large else None)

    def maximum(self, tables: Sequence[Array]) -> Array:
        return self._forward(tables, maximize=True).total

    def marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        total, joint = sweeps.posterior(self.schedule, sweeps.from_factors(self.schedule, tables), None)
        by_batch = [p.varying.sum(tuple(range(1, p.varying.ndim - 2))) for p in joint]
        return total, [self._block_marginals(i, by_batch) for i in range(len(self.tree.variables.blocks))]

    def factor_marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        return jax.value_and_grad(self.total)(list(tables))

    def adjoints(self, tables: Sequence[Array], wanted: Sequence[int]) -> tuple[Array, list[Array]]:
        self.tree.require_room(self.schedule.stored + stored_for_adjoints(self.schedule))
        swept = self._forward(tables)
        return swept.total, adjoints(self.schedule, swept, tables, wanted)

    def mode(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        swept = self._forward(lax.stop_gradient(tables), maximize=True)
        return swept.total, self._decode(swept, None)

    def sample(self, tables: Sequence[Array], keys: Array) -> tuple[Array, list[Array]]:
        swept = self._forward(lax.stop_gradient(tables))
        return swept.total, jax.vmap(functools.partial(self._decode, swept))(keys)

    def _forward(self, tables: Sequence[Array], maximize: bool = False) -> sweeps.Swept:
        return sweeps.forward(self.schedule, sweeps.from_factors(self.schedule, tables), maximize)

    def _block_marginals(self, which: int, by_batch: Sequence[Array]) -> Array:
        """One block's probabilities, of (*shape, states), from each batch's, of (states, length, paths)."""
        block, (start, stop) = (
            self.tree.variables.blocks[which],
            self.tree.variables.starts[which : which + 2],
        )
        if start == stop:
            return jnp.zeros((*block.shape, block.size), self.schedule.dtype)
        location, parts, offset = np.empty(stop - start, int), [], 0
        for batch, values in zip(self.schedule.batches, by_batch, strict=True):
            ids = batch.variables.ravel()
            if len(inside := np.flatnonzero((ids >= start) & (ids < stop))):
                location[ids[inside] - start] = offset + np.arange(len(inside))
                parts.append(take(values[: block.size].reshape(block.size, -1), inside))
                offset += len(inside)
        weights = take(jnp.concatenate(parts, -1), location.reshape(block.shape))
        return jnp.moveaxis(weights / weights.sum(0), 0, -1)

    def _decode(self, swept: sweeps.Swept, key: Array | None) -> list[Array]:
        """Each block's states, from the last batch to the first: a draw, or without a key the mode."""
        variables = self.tree.variables
        states = jnp.zeros(len(variables) + 1, np.int32)  # The extra entry is what -1, no variable, reads.
        for i, batch in reversed(list(enumerate(self.schedule.batches))):
            uniforms, given = None, states[batch.separators]
            if key is not None:
                uniforms = jax.random.uniform(
                    jax.random.fold_in(key, i), batch.variables.shape, swept.total.dtype
                )
            chosen = logspace.decode(batch.chain, swept.potentials[i], swept.batches[i], given, uniforms)
            real = np.flatnonzero(batch.variables >= 0)
            states = states.at[batch.variables.flat[real]].set(
                take(chosen.ravel(), real), unique_indices=True
            )
        starts = variables.starts
        return [states[starts[i] : starts[i + 1]].reshape(b.shape) for i, b in enumerate(variables.blocks)]

    def _describe(self, batch: Batch) -> str:
        chain, names = batch.chain, self.tree.variables.describe(batch.variables.ravel())
        how = "side by side" if chain.paths > 1 else "alone"
        if chain.length > 1:
            at_most = "" if chain.active is None else "up to "
            how = f"as {counted(chain.paths, 'chain')} of {at_most}{chain.length:,}"
            how += ", scaled" if batch.scaled else ", in log space"
        return f"sum out {names} {how}; tables of {format_shape(chain.axes)}"
