"""Turn the terms of a log density into groups of factors and a constant."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, concatenate, cut, is_known, members, reshape, take, unique_rows
from sumout._discover.movement import by_column, columns_at, ids_at, unravel
from sumout._discover.table import Table
from sumout._discover.terms import Term
from sumout._graph.factors import FactorGroup, Variables
from sumout._ir.source import describe

# Groups with fewer factors than this are pooled by shape, to keep the compiled program small.
_FEW_FACTORS = 16


class Piece(NamedTuple):
    """Factors of one shape, which is () if they read no variable, and the term's entries that they are."""

    group: FactorGroup
    values: Array
    entries: np.ndarray
    guarded: bool = False


class Values(NamedTuple):
    """The log values of a factor graph. A guarded NaN is marked, and stands as -inf, or 0 in the constant."""

    constant: Array
    constant_marked: Array | None
    tables: list[Array]
    marked: list[Array | None]


def pieces(term: Term, variables: Variables) -> Iterator[Piece]:
    table, count = term.table, len(term.elements)
    where = unravel(term.elements, table.shape)
    columns = np.broadcast_to(columns_at(table, where, 1), count)
    scopes = np.empty((count, len(table.slots)), np.int32)
    for i, slot in enumerate(table.slots):
        scopes[:, i] = ids_at(slot, where, 1)
    shapes, which = unique_rows(variables.sizes[scopes])
    for sizes, entries in zip(shapes.tolist(), members(which, len(shapes)), strict=True):
        values, shape = by_column(table), tuple(size for size in sizes if size > 1)
        for axis, size in enumerate(sizes):
            values = cut(values, axis, 0, size)
        used = np.bincount(columns[entries]) > 0
        values = take(reshape(values, (*shape, values.shape[-1])), np.flatnonzero(used))
        own = scopes[entries][:, np.array(sizes, int) > 1]
        lines = [line] if shape and (line := describe(term.origin)) else []
        group = FactorGroup(own, (np.cumsum(used) - 1)[columns[entries]], shape, values.shape[-1], lines)
        yield Piece(group, values, entries, term.guarded)


def _pooled(found: Sequence[Piece]) -> Piece:
    groups = [piece.group for piece in found]
    offsets = np.cumsum([0, *(group.width for group in groups)])
    group = replace(
        groups[0],
        scopes=np.concatenate([group.scopes for group in groups]),
        columns=np.concatenate([g.columns + offset for g, offset in zip(groups, offsets, strict=False)]),
        width=int(offsets[-1]),
        lines=list(dict.fromkeys(line for group in groups for line in group.lines)),
    )
    return found[0]._replace(group=group, values=concatenate([piece.values for piece in found], -1))


def _unmarked(values: Array, stand_in: float) -> tuple[Array, Array | None]:
    xp = np if is_known(values) else jnp
    marked = ~(values < np.inf)
    return (values, None) if xp is np and not marked.any() else (xp.where(marked, stand_in, values), marked)


def observations(table: Table, variables: Variables) -> Iterator[Piece]:
    """Every element of a table as a factor with a column of its own."""
    elements = np.arange(math.prod(table.shape))
    for piece in pieces(Term(table, elements, True, table.origin), variables) if len(elements) else ():
        group = replace(piece.group, columns=np.arange(len(piece.entries)), width=len(piece.entries))
        yield piece._replace(group=group, values=take(piece.values, piece.group.columns))


def factor_graph(
    apart: Sequence[Piece], terms: Iterable[Term], variables: Variables, dtype: Any
) -> tuple[list[FactorGroup], Values]:
    """The pieces that are kept `apart` come first among the groups, in order."""
    pools: dict[object, list[Piece]] = {}
    constants: dict[bool, list[Array]] = {False: [], True: []}
    for term in terms:
        for piece in () if term.table.is_all(0) else pieces(term, variables):
            if not piece.group.shape:
                counts = np.bincount(piece.group.columns).astype(dtype)
                with np.errstate(invalid="ignore"):
                    total = (piece.values if (counts == 1).all() else piece.values * counts).sum()
                constants[piece.guarded].append(total)
            elif len(piece.entries) < _FEW_FACTORS:
                pools.setdefault((piece.group.shape, piece.guarded), []).append(piece)
            else:
                pools[len(pools)] = [piece]
    found = [*apart, *map(_pooled, pools.values())]
    pairs = [_unmarked(piece.values, -np.inf) if piece.guarded else (piece.values, None) for piece in found]
    with np.errstate(invalid="ignore"):
        guarded, marked = _unmarked(sum(constants[True], np.zeros((), dtype)), 0)
        constant = sum(constants[False], guarded)
    return [piece.group for piece in found], Values(
        constant, marked, [t for t, _ in pairs], [m for _, m in pairs]
    )
