"""The executor protocol, on a plan that the compiled library interprets."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from sumout._base.arrays import MIN_TUNED
from sumout._execute.native.encode import encode
from sumout._execute.native.plan import Plan
from sumout._execute.native.primitive import Query, Sweeps, sweep
from sumout._execute.protocol import Cost, Executor
from sumout._plan.sparsity import Sparsity
from sumout._plan.tree import EliminationTree

# XLA compiles a kernel for each slice, in about 10 ms. Slices of one size share theirs if it cannot see where
# they start, which pays from this many small arrays on.
_MANY_ARRAYS = 8


class NativeExecutor:
    """`portable()` makes the executor for what the library cannot do.

    Raises IntractableError if the working memory would not fit the budget.
    """

    name = "native"

    def __init__(
        self, tree: EliminationTree, sparsity: Sparsity, dtype: np.dtype, portable: Callable[[], Executor]
    ) -> None:
        self.tree, self.plan = tree, Plan(tree, sparsity)
        words = functools.partial(encode, self.plan)  # Many plans are made only to learn their cost.
        self._sweeps = Sweeps(self.plan, np.dtype(dtype), functools.cache(words), functools.cache(portable))
        doubles = self.plan.doubles
        if dtype != np.float64:  # The library works on copies, in double precision, of tables and results.
            doubles += 2 * sum(math.prod(group.stored_shape) * group.width for group in tree.groups)
        self._stored = self._as_entries(doubles)
        tree.require_room(self._stored)

    def _as_entries(self, doubles: int) -> int:
        return math.ceil(8 * doubles / self.tree.variables.bytes_for(1))

    def cost(self) -> Cost:
        work = int(self.plan.sparsity.work(self.tree.sizes).sum())
        steps = list(self.plan.steps_in_words())
        return Cost(work, self._stored, work, self._stored, None, steps, self.plan.variables)

    def total(self, tables: Sequence[Array], again: Partial | None = None) -> Array:
        return sweep(self._sweeps, Query.TOTAL, tables)[0]

    def maximum(self, tables: Sequence[Array]) -> Array:
        return sweep(self._sweeps, Query.MAXIMUM, tables)[0]

    def marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        total, flat = sweep(self._sweeps, Query.MARGINALS, tables)
        return total, _split(flat, [(*block.shape, block.size) for block in self.tree.variables.blocks])

    def factor_marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        total, *marginals = sweep(self._sweeps, Query.FACTOR_MARGINALS, tables, range(len(tables)))
        return total, marginals

    def adjoints(self, tables: Sequence[Array], wanted: Sequence[int]) -> tuple[Array, list[Array]]:
        self.tree.require_room(self._stored + self._as_entries(self.plan.message_doubles))
        distinct = sorted(set(wanted))
        total, *adjoints = sweep(self._sweeps, Query.ADJOINTS, tables, distinct)
        return total, [adjoints[distinct.index(i)] for i in wanted]

    def mode(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        total, flat = sweep(self._sweeps, Query.MODE, lax.stop_gradient(tables))
        return total, _split(flat, [block.shape for block in self.tree.variables.blocks])

    def sample(self, tables: Sequence[Array], keys: Array) -> tuple[Array, list[Array]]:
        seeds = jax.vmap(lambda key: jax.random.bits(key, (2,), np.uint32))(keys)
        total, flat = sweep(self._sweeps, Query.SAMPLE, lax.stop_gradient(tables), seeds=seeds)
        return total, _split(flat, [block.shape for block in self.tree.variables.blocks])


def _split(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Cut the last axis into arrays of these shapes."""
    sizes = [math.prod(shape) for shape in shapes]
    if len(sizes) < _MANY_ARRAYS or flat.shape[-1] >= MIN_TUNED:
        parts = lax.split(flat, sizes, flat.ndim - 1)
    else:
        starts = lax.optimization_barrier(list(np.cumsum([0, *sizes[:-1]], dtype=np.uint32)))
        parts = [lax.dynamic_slice_in_dim(flat, *part, -1) for part in zip(starts, sizes, strict=True)]
    return [part.reshape((*flat.shape[:-1], *shape)) for part, shape in zip(parts, shapes, strict=True)]
