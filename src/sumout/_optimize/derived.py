"""New tables that are made from old ones: by summing a variable out, or by adding factors up."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, Shape, broadcast, concatenate, shrink
from sumout._base.indexing import take
from sumout._graph.builder import LogValues
from sumout._optimize.sums import counted_sum, log_sum

type Reduce = Callable[[Array], Array]


class Columns(NamedTuple):
    """Column `columns[i]` of group `groups[i]`, for each i. The groups store their columns alike."""

    groups: np.ndarray
    columns: np.ndarray

    def read(self, tables: Sequence[Array]) -> Array:
        """Of shape (stored entries, columns)."""
        sources, which = np.unique(self.groups, return_inverse=True)
        flat = [tables[i].reshape(-1, tables[i].shape[-1]) for i in sources]
        starts = np.cumsum([0, *(table.shape[1] for table in flat)])
        return take(concatenate(flat, 1), starts[which] + self.columns)


class SummedTable(NamedTuple):
    """A table with columns of this `shape`, whose entries are sums of products of the `factors`.

    For each factor, `entries` has the one that it gives to each term of each sum, with the terms first;
    or -1, which stands for minus infinity.
    """

    factors: Sequence[Columns]
    entries: Sequence[np.ndarray]
    shape: Shape

    @property
    def sources(self) -> np.ndarray:
        return np.concatenate([factor.groups for factor in self.factors])

    def compute(self, tables: Sequence[Array], reduce: Reduce) -> Array:
        parts = (
            _rows(factor.read(tables), own) for factor, own in zip(self.factors, self.entries, strict=True)
        )
        terms = functools.reduce(operator.add, parts)
        terms = terms.reshape(len(terms), -1, terms.shape[-1])
        return (terms if len(terms) == 1 else reduce(terms)).reshape(*self.shape, -1)


class AddedUp(NamedTuple):
    """A table with columns of this `shape`: column j has term i, `counts[i, j]` times."""

    terms: Columns
    counts: np.ndarray
    shape: Shape

    @property
    def sources(self) -> np.ndarray:
        return self.terms.groups

    def compute(self, tables: Sequence[Array], reduce: Reduce) -> Array:
        return counted_sum(self.terms.read(tables), self.counts).reshape(*self.shape, -1)


type Derived = SummedTable | AddedUp


def with_derived(values: LogValues, kept: Sequence[int], derived: Sequence[Derived]) -> LogValues:
    """The `kept` tables, and then the new ones."""
    tables = [*(values.tables[i] for i in kept), *(x.compute(values.tables, log_sum) for x in derived)]
    marked = [*(values.marked[i] for i in kept), *(_marked(values, x) for x in derived)]
    return values._replace(tables=tables, marked=marked)


def _marked(values: LogValues, table: Derived) -> Array | None:
    """Where a term that no factor rules out has a marked entry."""
    if all(values.marked[i] is None for i in np.unique(table.sources)):
        return None
    scores = [
        jnp.where(False if flags is None else flags, 1, jnp.where(x == -np.inf, -np.inf, 0)).astype(x.dtype)
        for x, flags in zip(lax.stop_gradient(values.tables), values.marked, strict=True)
    ]
    return table.compute(scores, lambda terms: terms.max(0)) > 0


def _rows(table: Array, entries: np.ndarray) -> Array:
    """Entries that repeat along an axis are gathered once, so their derivative is a sum and no scatter."""
    shape, entries = (*entries.shape, table.shape[1]), shrink(entries)
    if entries.min() < 0:
        table, entries = jnp.pad(table, ((1, 0), (0, 0)), constant_values=-np.inf), entries + 1
    return broadcast(jnp.moveaxis(take(table.T, entries), 0, -1), shape)
