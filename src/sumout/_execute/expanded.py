"""Run a tree with patterns on an executor that takes some of its tables only in full."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from sumout._base.indexing import sum_into
from sumout._base.semiring import log_sum_into
from sumout._execute.protocol import Cost, Executor
from sumout._plan.tree import EliminationTree


def expanding(
    make: Callable[[EliminationTree], Executor], tree: EliminationTree, groups: Collection[int]
) -> Executor:
    """An executor for the tree, from one that is made for it without the patterns of these groups."""
    patterned = [i for i in groups if tree.groups[i].pattern is not None]
    return _Expanded(make, tree, patterned) if patterned else make(tree)


def full_tree(tree: EliminationTree, groups: Collection[int]) -> EliminationTree:
    """Without the patterns of these groups. Raises IntractableError if their full tables would not fit."""
    patterned = [tree.groups[i] for i in groups if tree.groups[i].pattern is not None]
    tree.require_room(sum(math.prod(x.shape) * x.width for x in patterned))
    full = tuple(replace(x, pattern=None) if i in groups else x for i, x in enumerate(tree.groups))
    return replace(tree, groups=full)


def full_tables(tree: EliminationTree, groups: Collection[int], tables: Sequence[Array]) -> list[Array]:
    """The tables for `full_tree`."""
    full = list(tables)
    for i in groups:
        if (pattern := tree.groups[i].pattern) is not None:
            padded = jnp.pad(tables[i], ((0, 1), (0, 0)), constant_values=-np.inf)
            full[i] = padded[pattern.spread(tree.groups[i].shape)]
    return full


class _Expanded:
    def __init__(
        self, make: Callable[[EliminationTree], Executor], tree: EliminationTree, groups: Sequence[int]
    ) -> None:
        self.tree, self._inner = tree, make(full_tree(tree, groups))
        self.name = self._inner.name
        self._patterns = {i: p for i in groups if (p := tree.groups[i].pattern) is not None}

    def _full(self, tables: Sequence[Array]) -> list[Array]:
        return full_tables(self.tree, self._patterns, tables)

    def _possible(self, group: int, table: Array) -> Array:
        """The entries of a full table that the pattern lists, of shape (width, entries)."""
        return table.reshape(-1, table.shape[-1])[self._patterns[group].entries].T

    def cost(self) -> Cost:
        return self._inner.cost()

    def total(self, tables: Sequence[Array], again: Partial | None = None) -> Array:
        return self._inner.total(self._full(tables), again and Partial(lambda f: self._full(f()), again))

    def maximum(self, tables: Sequence[Array]) -> Array:
        return self._inner.maximum(self._full(tables))

    def marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        return self._inner.marginals(self._full(tables))

    def factor_marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        total, marginals = self._inner.factor_marginals(self._full(tables))
        for i, (entries, classes, size) in self._patterns.items():
            marginals[i] = sum_into(
                self._possible(i, marginals[i]), np.arange(len(entries)), classes, (size,)
            ).T
        return total, marginals

    def adjoints(self, tables: Sequence[Array], wanted: Sequence[int]) -> tuple[Array, list[Array]]:
        total, adjoints = self._inner.adjoints(self._full(tables), wanted)
        for position, i in enumerate(wanted):
            if (pattern := self._patterns.get(i)) is not None:
                possible = self._possible(i, adjoints[position])
                adjoints[position] = log_sum_into(possible, pattern.classes, pattern.size).T
        return total, adjoints

    def mode(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        return self._inner.mode(self._full(tables))

    def sample(self, tables: Sequence[Array], keys: Array) -> tuple[Array, list[Array]]:
        return self._inner.sample(self._full(tables), keys)
