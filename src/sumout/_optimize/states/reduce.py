"""Rewrite a factor graph, and its tables' program, for the states that its hidden variables need."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from sumout._base.arrays import Array, broadcast, reshape
from sumout._discover.discover import Discovered
from sumout._graph.builder import Values
from sumout._graph.factors import FactorGroup
from sumout._graph.hidden import Ties
from sumout._optimize.patterns import nodes
from sumout._optimize.patterns.nodes import Rows, Work
from sumout._optimize.patterns.views import View
from sumout._optimize.patterns.walk import MAX_ROWS, Walk
from sumout._optimize.states.equivalent import classes_of_states
from sumout._optimize.states.possible import possible_states
from sumout._optimize.states.uses import Use, defined_states, uses_of
from sumout._optimize.tables import TableProgram

# Nothing is rewritten unless some block keeps at most this share of its states.
MAX_KEPT = 0.75


class CutShortError(Exception):
    """A carry lacks a value that cannot be shown impossible."""


class _Piece(NamedTuple):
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
        use
        for i, group in enumerate(groups)
        if group.defines and group.pattern
        for use in uses_of(variables, groups, i, defined_states(group.pattern, group.shape))
    ]
    if not ties:
        return found
    sizes = {block: variables.blocks[block].size for block in sorted({tie.blocks[-1] for tie in ties})}
    walk, values = Walk(found.program), found.structure.unflatten(found.program.outputs)[0]
    factors = [
        use
        for i, group in enumerate(groups)
        if not group.defines and np.isin(variables.block_of(group.scopes), list(sizes)).any()
        for rules_out in [prunes and i >= len(found.coupled)]
        for use in uses_of(
            variables, groups, i, _classes(walk, group, values.tables[i], values.marked[i], rules_out)
        )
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


def _classes(walk: Walk, group: FactorGroup, table: Any, marked: Any, rules_out: bool) -> np.ndarray:
    """Of the group's shape: equal for entries that are equal in every column, and -1 for impossible ones."""
    if (count := math.prod(group.shape)) > MAX_ROWS:
        return np.arange(count).reshape(group.shape)
    view = View(np.arange(count) * group.width, np.arange(group.width))
    values, *marks = (walk.rows(var, view) for var in (table, marked) if var is not None)
    is_impossible = values.node.facts.is_at(-np.inf)[values.classes] & rules_out
    for own in marks:
        is_impossible &= ~own.node.facts.low[own.classes]
    return np.where(is_impossible, -1, nodes.joint([values, *marks])[1]).reshape(group.shape)


def _rewritten(
    found: Discovered,
    walk: Walk,
    labels: Mapping[int, np.ndarray],
    ties: Sequence[Use],
    factors: Sequence[Use],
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
        for piece in _pieces(group, i, [use for use in factors if use.group == i], examples)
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
    group: FactorGroup, source: int, uses: Sequence[Use], examples: Mapping[int, np.ndarray]
) -> list[_Piece]:
    """Factors stay in one group if their variables keep the same states."""
    alike: dict[bytes, list[Use]] = {}
    for use in uses:
        alike.setdefault(b"|".join(examples[block].tobytes() for block in use.blocks), []).append(use)
    pieces = []
    for own in alike.values():
        states, rows = (
            [examples[block] for block in own[0].blocks],
            np.sort(np.concatenate([x.rows for x in own])),
        )
        columns, which = np.unique(group.columns[rows], return_inverse=True)
        shape, entries = tuple(map(len, states)), np.ravel_multi_index(np.ix_(*states), group.shape).ravel()
        new = replace(group, scopes=group.scopes[rows], columns=which, shape=shape, width=len(columns))
        pieces.append(_Piece(new, source, rows, entries, columns))
    return pieces or [_Piece(group, source, np.arange(len(group.scopes)))]


def _program(found: Discovered, walk: Walk, pieces: Sequence[_Piece], ties: int) -> TableProgram:
    """Only the entries that remain are computed."""
    values, alone = found.structure.unflatten(found.program.outputs)
    selections: list[tuple[Rows, tuple[int, ...]]] = []

    def selected(var: Any, piece: _Piece) -> Any:
        if var is None or piece.entries is None or piece.columns is None:
            return var
        view = View.of(piece.entries * found.groups[piece.source].width, piece.columns)
        selections.append((walk.rows(var, view), (*piece.group.shape, piece.group.width)))
        return -len(selections)

    tables, marked = ([selected(own[x.source], x) for x in pieces] for own in (values.tables, values.marked))
    outputs = values._replace(tables=tables, marked=marked), alone
    work = Work([(rows.node, rows.classes) for rows, _ in selections])
    whole = [*(var for var in jax.tree.leaves(outputs) if var >= 0), *work.sources]

    def evaluate(*inputs: Array) -> tuple[Values, list[Array]]:
        arrays = dict(zip(whole, found.program.computing(whole)(*inputs), strict=True))
        for i, (x, (_, shape)) in enumerate(zip(work.run_on_sources(arrays), selections, strict=True)):
            arrays[-1 - i] = reshape(broadcast(x, (math.prod(shape[:-1]), shape[-1])), shape)
        new, rest = jax.tree.map(arrays.get, outputs)
        new.tables.extend([np.zeros((1, 1), new.constant.dtype)] * ties)
        new.marked.extend([None] * ties)
        return new, rest

    return TableProgram(found.program, found.structure).retraced(evaluate)
