"""Add up groups that have the same scopes and the same possible entries. A node can use only one pattern."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, numbered, take
from sumout._graph.builder import Values
from sumout._graph.factors import FactorGroup, Pattern
from sumout._optimize.patterns.nodes import take_rows


class Join(NamedTuple):
    """The `second` group goes into the `first`. For each, the classes and columns that make up the sum."""

    first: int
    second: int
    classes: Sequence[np.ndarray]
    columns: Sequence[np.ndarray]

    def apply(self, values: Values) -> None:
        def laid(arrays: Sequence[Array]) -> list[Array]:
            parts = zip((arrays[self.first], arrays[self.second]), self.classes, self.columns, strict=True)
            return [x if x is None else take(take_rows(x, rows), columns) for x, rows, columns in parts]

        tables, marked = laid(values.tables), laid(values.marked)
        values.tables[self.first] = jnp.add(*tables)
        if any(x is not None for x in marked):
            # A marked entry stands as minus infinity, and counts only where the other factor is possible.
            a, b = (False if x is None else x for x in marked)
            values.marked[self.first] = (a | b) & (a | (tables[0] != -np.inf)) & (b | (tables[1] != -np.inf))
        del values.tables[self.second], values.marked[self.second]


def joined(groups: Sequence[FactorGroup]) -> tuple[list[FactorGroup], list[Join]]:
    """The groups that remain, and what to do to their values, in order."""
    kept, joins = list[FactorGroup](), list[Join]()
    for group in groups:
        for i, other in enumerate(kept if group.pattern and not group.defines else ()):
            if not other.defines and (found := _sum(other, group)) is not None:
                kept[i] = found[0]
                joins.append(Join(i, len(kept), *found[1:]))
                break
        else:
            kept.append(group)
    return kept, joins


def _sum(
    first: FactorGroup, second: FactorGroup
) -> tuple[FactorGroup, list[np.ndarray], list[np.ndarray]] | None:
    if first.pattern is None or second.pattern is None or first.scopes.shape != second.scopes.shape:
        return None
    if not len(alike := second.scopes[np.isin(second.scopes, first.scopes[0]).all(1)]):
        return None
    place = [alike[0].tolist().index(variable) for variable in first.scopes[0]]
    own, other = (np.lexsort(x.T) for x in (first.scopes, second.scopes[:, place]))
    if (first.scopes[own] != second.scopes[other][:, place]).any():
        return None
    spread = second.pattern.spread(second.shape).transpose(place).ravel()
    if not np.array_equal(np.flatnonzero(spread < second.pattern.size), first.pattern.entries):
        return None
    classes = [first.pattern.classes, spread[first.pattern.entries]]
    columns = [first.columns, second.columns[other[np.argsort(own)]]]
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
    return group, [x[rows] for x in classes], [x[kept] for x in columns]
