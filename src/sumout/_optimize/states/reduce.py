"""Rewrite a factor graph, and its tables' program, for the states that its hidden variables need."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Array, broadcast, reshape
from sumout._discover.discover import Discovered
from sumout._graph.builder import LogValues
from sumout._graph.factors import FactorGroup
from sumout._graph.ties import Ties
from sumout._optimize.patterns import nodes
from sumout._optimize.patterns.find import entry_classes
from sumout._optimize.patterns.nodes import Rows, Work
from sumout._optimize.patterns.views import View
from sumout._optimize.patterns.walk import MAX_ROWS, Walk
from sumout._optimize.states.equivalent import classes_of_states
from sumout._optimize.states.possible import possible_states
from sumout._optimize.states.subgroups import Subgroup, defined_states, subgroups_of
from sumout._optimize.tables import TableProgram

# Nothing is rewritten unless some block keeps at most this share of its states.
MAX_KEPT = 0.75


class CutShortError(Exception):
    """A carry lacks a value that cannot be shown impossible."""


class _NewGroup(NamedTuple):
    """A new group, from these `rows` of an old one, with these `entries` and `columns` of its table."""

    group: FactorGroup
    source: int
    rows: np.ndarray
    entries: np.ndarray | None = None
    columns: np.ndarray | None = None


def with_fewer_states(found: Discovered, prunes: bool = True) -> Discovered:
    """The same sum. Unless it `prunes`, it is also the same when any factors are left out."""
    variables, groups = found.variables, found.groups
    ties = [
        part
        for i, group in enumerate(groups)
        if group.defines and group.pattern
        for part in subgroups_of(variables, groups, i, defined_states(group.pattern, group.shape))
    ]
    if not ties:
        return found
    sizes = {block: variables.blocks[block].size for block in sorted({tie.blocks[-1] for tie in ties})}
    walk, tables = Walk(found.program), TableProgram(found.program, found.structure)
    factors = [
        part
        for i, group in enumerate(groups)
        if not group.defines and np.isin(variables.block_of(group.scopes), list(sizes)).any()
        for rules_out in [prunes and i >= len(found.coupled)]
        for part in subgroups_of(variables, groups, i, _classes(walk, tables, i, group, rules_out))
    ]
    possible, lacking = possible_states(sizes, ties, factors)
    if lacking:
        raise CutShortError
    if not all(flags.any() for flags in possible.values()):
        return found
    labels = classes_of_states(possible, ties, factors)
    if all(own.max() + 1 > MAX_KEPT * len(own) for own in labels.values()):
        return found
    return _rewritten(found, walk, labels, ties, factors)


def _classes(walk: Walk, tables: TableProgram, which: int, group: FactorGroup, rules_out: bool) -> np.ndarray:
    """Of the group's shape: equal for entries that are equal in every column, and -1 for impossible ones."""
    if (count := math.prod(group.shape)) > MAX_ROWS:
        return np.arange(count).reshape(group.shape)
    table = entry_classes(walk, tables, which, group)
    return np.where(table.impossible & rules_out, -1, nodes.joint(table.parts)[1]).reshape(group.shape)


def _rewritten(
    found: Discovered,
    walk: Walk,
    labels: Mapping[int, np.ndarray],
    ties: Sequence[Subgroup],
    factors: Sequence[Subgroup],
) -> Discovered:
    # For each block, an old state for each new one. A lone state gets a twin that its tie rules out.
    examples = {i: np.arange(block.size) for i, block in enumerate(found.variables.blocks)}
    for block, own in labels.items():
        first = np.unique(own, return_index=True)[1][int(own.min() < 0) :]
        examples[block] = np.resize(first, max(2, len(first)))
    blocks = tuple(replace(block, size=len(examples[i])) for i, block in enumerate(found.variables.blocks))

    new_ties = Ties()
    for tie in ties:
        states = tie.entries[np.ix_(*(examples[block] for block in tie.blocks[:-1]))]
        states = np.append(labels[tie.blocks[-1]], -1)[states]
        new_ties.add(states, blocks[tie.blocks[-1]].size, tie.scopes, found.groups[tie.group].lines)
    pieces = [
        piece
        for i, group in enumerate(found.groups)
        if not group.defines
        for piece in _pieces(group, i, [part for part in factors if part.group == i], examples)
    ]
    tie_groups = new_ties.groups()
    program, structure = _program(found, walk, pieces, len(tie_groups))
    coupled = [
        observed._replace(elements=observed.elements[piece.rows])
        for piece in pieces
        if piece.source < len(found.coupled)
        for observed in [found.coupled[piece.source]]
    ]
    groups = [*(piece.group for piece in pieces), *tie_groups]
    variables = replace(found.variables, blocks=blocks)
    return found._replace(
        variables=variables, groups=groups, coupled=coupled, program=program, structure=structure
    )


def _pieces(
    group: FactorGroup, source: int, parts: Sequence[Subgroup], examples: Mapping[int, np.ndarray]
) -> list[_NewGroup]:
    """Factors stay in one group if their variables keep the same states."""
    alike: dict[bytes, list[Subgroup]] = {}
    for part in parts:
        alike.setdefault(b"|".join(examples[block].tobytes() for block in part.blocks), []).append(part)
    pieces = []
    for own in alike.values():
        states = [examples[block] for block in own[0].blocks]
        rows = np.sort(np.concatenate([x.rows for x in own]))
        columns, which = np.unique(group.columns[rows], return_inverse=True)
        shape, entries = tuple(map(len, states)), np.ravel_multi_index(np.ix_(*states), group.shape).ravel()
        new = replace(group, scopes=group.scopes[rows], columns=which, shape=shape, width=len(columns))
        pieces.append(_NewGroup(new, source, rows, entries, columns))
    return pieces or [_NewGroup(group, source, np.arange(len(group.scopes)))]


def _program(found: Discovered, walk: Walk, pieces: Sequence[_NewGroup], ties: int) -> TableProgram:
    """Only the entries that remain are computed."""
    tables = TableProgram(found.program, found.structure)
    old, selected = tables.outputs(), list[tuple[str, int, Rows]]()
    kept = old._replace(
        tables=[old.tables[x.source] for x in pieces], marked=[old.marked[x.source] for x in pieces]
    )
    for field, (i, piece) in itertools.product(("tables", "marked"), enumerate(pieces)):
        own = getattr(kept, field)
        if own[i] is not None and piece.entries is not None and piece.columns is not None:
            view = View.of(piece.entries * found.groups[piece.source].width, piece.columns)
            selected.append((field, i, walk.rows(own[i], view)))
            own[i] = None
    work = Work([rows for _, _, rows in selected])

    def complete(values: LogValues, arrays: Mapping[int, Array]) -> LogValues:
        for (field, i, _), x in zip(selected, work.run_on_sources(arrays), strict=True):
            shape, width = pieces[i].group.shape, pieces[i].group.width
            getattr(values, field)[i] = reshape(broadcast(x, (math.prod(shape), width)), (*shape, width))
        values.tables.extend([np.zeros((1, 1), values.constant.dtype)] * ties)
        values.marked.extend([None] * ties)
        return values

    return tables.rebuilt(kept, work.sources, complete)
