"""Add a group to one whose scopes hold its own, and which rules out all that it does.

A node can use only one pattern, and lays its other inflows out in full.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array
from sumout._base.indexing import take
from sumout._base.labels import numbered
from sumout._graph.builder import LogValues
from sumout._graph.factors import FactorGroup, Pattern
from sumout._optimize.patterns.nodes import take_rows


class Join(NamedTuple):
    """The `second` group goes into the `first`. For each, the classes and columns that make up the sum.

    `ruled_out` has the second's classes that meet an impossible entry of the first.
    """

    first: int
    second: int
    classes: Sequence[np.ndarray]
    columns: Sequence[np.ndarray]
    ruled_out: np.ndarray

    def apply(self, values: LogValues) -> LogValues:
        def laid(arrays: Sequence[Array]) -> list[Array]:
            parts = zip((arrays[self.first], arrays[self.second]), self.classes, self.columns, strict=True)
            return [x if x is None else take(take_rows(x, rows), columns) for x, rows, columns in parts]

        tables, marked = laid(values.tables), laid(values.marked)
        values.tables[self.first] = jnp.add(*tables)
        if len(self.ruled_out):
            # With minus infinity, a NaN or plus infinity would have made NaN.
            is_sound = jnp.all(take_rows(values.tables[self.second], self.ruled_out) < np.inf)
            nan = jnp.where(is_sound, 0, np.nan).astype(tables[0].dtype)
            values.tables[self.first] += nan
            values = values._replace(constant=values.constant + nan)
        if any(x is not None for x in marked):
            # A marked entry stands as minus infinity, and counts only where the other factor is possible.
            a, b = (False if x is None else x for x in marked)
            values.marked[self.first] = (a | b) & (a | (tables[0] != -np.inf)) & (b | (tables[1] != -np.inf))
        del values.tables[self.second], values.marked[self.second]
        return values


def joined(groups: Sequence[FactorGroup]) -> tuple[list[FactorGroup], list[Join]]:
    """The groups that remain, and what to do to their values, in order."""
    kept, joins = dict(enumerate(groups)), list[Join]()
    free = [i for i, group in kept.items() if group.pattern and not group.defines]
    for first, second in itertools.combinations(sorted(free, key=lambda i: -len(groups[i].shape)), 2):
        if first in kept and second in kept and (found := _sum(kept[first], kept[second])) is not None:
            joins.append(Join(list(kept).index(first), list(kept).index(second), *found[1:]))
            kept[first] = found[0]
            del kept[second]
    return list(kept.values()), joins


def placements(scopes: np.ndarray, others: np.ndarray) -> list[list[int]]:
    """For a few of the other scopes that lie within the first of these: the axes on which they lie."""
    within = others[np.isin(others, scopes[0]).all(1)][: 2 * scopes.shape[1]]
    return [[scopes[0].tolist().index(variable) for variable in scope] for scope in within]


def _matched(first: np.ndarray, second: np.ndarray) -> tuple[list[int], np.ndarray] | None:
    """If each scope of `first` holds one of `second`: the axes that it lies on, and which one it is."""
    if len(first) != len(second):
        return None
    for place in placements(first, second):
        own, other = (np.lexsort(x.T) for x in (first[:, place], second))
        if (first[own][:, place] == second[other]).all():
            return place, other[np.argsort(own)]
    return None


def _sum(
    first: FactorGroup, second: FactorGroup
) -> tuple[FactorGroup, list[np.ndarray], list[np.ndarray], np.ndarray] | None:
    if not (first.pattern and second.pattern and (match := _matched(first.scopes, second.scopes))):
        return None
    place, partners = match
    states = np.unravel_index(first.pattern.entries, first.shape)
    entries = np.ravel_multi_index([states[axis] for axis in place], second.shape)
    spread = second.pattern.spread(second.shape).ravel()
    if (spread[entries] >= second.pattern.size).any():
        return None
    is_cut = np.bincount(entries, minlength=spread.size) < math.prod(first.shape) // spread.size
    ruled_out = np.unique(spread[is_cut & (spread < second.pattern.size)])
    classes, columns = [first.pattern.classes, spread[entries]], [first.columns, second.columns[partners]]
    (rows, new_classes), (kept, new_columns) = numbered(classes), numbered(columns)
    # Otherwise one of the two is laid out in full.
    sizes = [x.stored_shape[0] * x.width for x in (first, second)]
    if len(rows) * len(kept) > sum(sizes) + math.prod(first.shape) * min(first.width, second.width):
        return None
    group = replace(
        first,
        columns=new_columns,
        width=len(kept),
        lines=list(dict.fromkeys([*first.lines, *second.lines])),
        pattern=Pattern(first.pattern.entries, new_classes, len(rows)),
    )
    return group, [x[rows] for x in classes], [x[kept] for x in columns], ruled_out
