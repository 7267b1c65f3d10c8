"""Turn the elements of a table into groups of factors."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Array, cut, members, reshape, take, unique_rows
from sumout._discover.movement import by_column, columns_at, ids_at, unravel
from sumout._discover.table import Table
from sumout._graph.factors import FactorGroup, Variables
from sumout._ir.source import describe


class Factors(NamedTuple):
    """Factors of one shape, which is () if they read no variable, and their positions among the elements."""

    group: FactorGroup
    values: Array
    positions: np.ndarray


def factors(table: Table, elements: np.ndarray, variables: Variables) -> Iterator[Factors]:
    """One factor for each of these flat elements. Equal elements share a column."""
    count, where = len(elements), unravel(elements, table.shape)
    columns = np.broadcast_to(columns_at(table, where, 1), count)
    scopes = np.empty((count, len(table.slots)), np.int32)
    for i, slot in enumerate(table.slots):
        scopes[:, i] = ids_at(slot, where, 1)
    shapes, which = unique_rows(variables.sizes[scopes])
    for sizes, positions in zip(shapes.tolist(), members(which, len(shapes)), strict=True):
        values, shape = by_column(table), tuple(size for size in sizes if size > 1)
        for axis, size in enumerate(sizes):
            values = cut(values, axis, 0, size)
        used = np.bincount(columns[positions]) > 0
        values = take(reshape(values, (*shape, values.shape[-1])), np.flatnonzero(used))
        read = scopes[positions][:, np.array(sizes, int) > 1]
        lines = [line] if shape and (line := describe(table.origin)) else []
        group = FactorGroup(read, (np.cumsum(used) - 1)[columns[positions]], shape, values.shape[-1], lines)
        yield Factors(group, values, positions)


def observations(table: Table, variables: Variables) -> Iterator[Factors]:
    """Every element of a table as a factor with a column of its own."""
    elements = np.arange(math.prod(table.shape))
    for group, values, positions in factors(table, elements, variables) if len(elements) else ():
        unshared = replace(group, columns=np.arange(len(positions)), width=len(positions))
        yield Factors(unshared, take(values, group.columns), positions)
