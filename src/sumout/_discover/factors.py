"""Turn the elements of a table into groups of factors."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Array, cut, reshape
from sumout._base.indexing import take
from sumout._base.labels import members, unique_rows
from sumout._discover.movement import by_column, flat_columns, scopes_at
from sumout._discover.table import Table
from sumout._graph.factors import FactorGroup
from sumout._graph.refusals import Cause, refuse
from sumout._graph.variables import Variables
from sumout._ir.source import describe

# The first factors of a much larger group may show that it is hopeless, before the rest take up memory.
_SAMPLE = 2**20


class FactorsAt(NamedTuple):
    """Factors of one shape, which is () if they read no variable, and their positions among the elements."""

    group: FactorGroup
    values: Array
    positions: np.ndarray


def factors(table: Table, elements: np.ndarray, variables: Variables) -> Iterator[FactorsAt]:
    """One factor for each of these flat elements. Equal elements share a column."""
    if len(table.slots) > 1 and len(elements) > 2 * _SAMPLE:
        _refuse_if_dense(table, scopes_at(table, elements[:_SAMPLE]), variables)
    scopes, columns = scopes_at(table, elements), flat_columns(table, elements)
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
        yield FactorsAt(group, values, positions)


def _refuse_if_dense(table: Table, scopes: np.ndarray, variables: Variables) -> None:
    """In any order, some variable goes with as many neighbours as there are edges for each variable."""
    pairs = np.sort(scopes[(scopes[:, :2] >= 0).all(1), :2], 1)
    if len(ids := np.unique(pairs)):
        entries = 2 ** (len(unique_rows(pairs)[0]) // len(ids) + 1)
        if not variables.fits(entries):
            raise refuse(Cause.DENSE_GRAPH, variables, ids, entries, [describe(table.origin)])


def observations(table: Table, variables: Variables) -> Iterator[FactorsAt]:
    """Every element of a table as a factor with a column of its own."""
    elements = np.arange(math.prod(table.shape))
    for group, values, positions in factors(table, elements, variables) if len(elements) else ():
        unshared = replace(group, columns=np.arange(len(positions)), width=len(positions))
        yield FactorsAt(unshared, take(values, group.columns), positions)
