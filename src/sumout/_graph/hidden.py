"""Hidden variables, each a known function of a few others, and the factors that tie them to those."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Shape, members, unique_rows
from sumout._graph.factors import FactorGroup, Pattern
from sumout._graph.variables import Variables

# A tie with no more entries than this is a plain table. So is a larger one, up to the second size, among more
# different ties than the third number, since each pattern takes a group of its own.
_MAX_DENSE, _MAX_DENSE_AMONG_MANY, _MANY = 64, 4096, 16


class Definition(NamedTuple):
    """For a block of hidden variables: variable `i` reads `inputs[i]`, where -1 is none.

    Its state is `maps[..., kinds[i]]`, which has an axis for each input. A state of -1 cannot be reached.
    """

    inputs: np.ndarray
    kinds: np.ndarray
    maps: np.ndarray
    line: str | None
    is_carried: bool = False  # along the block's first axis, on which each step reads the one before


def needed(variables: Variables, definitions: Mapping[int, Definition], read: np.ndarray) -> np.ndarray:
    """By variable, whether to keep it. A defined one sums to one, so it stays only if `read` or an input."""
    used = np.append(read[: len(variables)], True)
    for block in set(range(len(variables.blocks))) - set(definitions):
        used[variables.starts[block] : variables.starts[block + 1]] = True
    reached = ~used
    while not np.array_equal(used, reached):
        reached = used.copy()
        for block in sorted(definitions, reverse=True):
            first, inputs = variables.starts[block], definitions[block].inputs
            own = used[first : first + len(inputs)]
            if own.any() and definitions[block].is_carried:
                # Each step reads the one before, so following them one by one would take as many rounds.
                step = len(own) // variables.blocks[block].shape[0]
                own[: np.flatnonzero(own)[-1] // step * step] = True
            used[inputs[own]] = True
    return used[:-1]


def ties(
    variables: Variables, definitions: Mapping[int, Definition], used: np.ndarray, dtype: np.dtype
) -> Iterator[tuple[FactorGroup, np.ndarray]]:
    """The groups that define the hidden variables in use, with their values. Equal ties share a column."""
    found: dict[tuple[Shape, bytes], tuple[np.ndarray, list[np.ndarray], list[str]]] = {}
    for block, definition in definitions.items():
        first, size = variables.starts[block], variables.blocks[block].size
        rows = np.flatnonzero(used[first : first + len(definition.inputs)])
        if not len(rows):
            continue
        keys, which = unique_rows(
            np.column_stack([variables.sizes[definition.inputs[rows]], definition.kinds[rows]])
        )
        for (*sizes, kind), own in zip(keys.tolist(), members(which, len(keys)), strict=True):
            states = definition.maps[(*map(slice, sizes), kind)].ravel().astype(np.int32)
            shape = (*(n for n in sizes if n > 1), size)
            _, scopes, lines = found.setdefault((shape, states.tobytes()), (states, [], []))
            read = definition.inputs[rows[own]][:, np.array(sizes, int) > 1]
            scopes.append(np.column_stack([read, first + rows[own]]).astype(np.int32))
            lines += [definition.line] if definition.line and definition.line not in lines else []

    for shape in dict.fromkeys(shape for shape, _ in found):
        alike = [_tie(shape, *tie) for (own, _), tie in found.items() if own == shape]
        if math.prod(shape) <= (_MAX_DENSE_AMONG_MANY if len(alike) > _MANY else _MAX_DENSE):
            yield _dense(alike, dtype)
        else:
            yield from ((group, np.zeros((1, 1), dtype)) for group in alike)


def _tie(shape: Shape, states: np.ndarray, scopes: list[np.ndarray], lines: list[str]) -> FactorGroup:
    possible, rows = np.flatnonzero(states >= 0), np.concatenate(scopes)
    pattern = Pattern(possible * shape[-1] + states[possible], np.zeros(len(possible), np.int32), 1)
    return FactorGroup(rows, np.zeros(len(rows), int), shape, 1, lines, pattern, defines=True)


def _dense(groups: Sequence[FactorGroup], dtype: np.dtype) -> tuple[FactorGroup, np.ndarray]:
    shape, counts = groups[0].shape, [len(group.scopes) for group in groups]
    is_ruled_out = np.stack([group.pattern.spread(shape) for group in groups if group.pattern], -1)
    scopes, columns = np.concatenate([g.scopes for g in groups]), np.repeat(np.arange(len(groups)), counts)
    lines = list(dict.fromkeys(line for group in groups for line in group.lines))
    group = FactorGroup(scopes, columns, shape, len(groups), lines, defines=True)
    return group, np.where(is_ruled_out, -np.inf, 0).astype(dtype)


def compacted(
    variables: Variables, groups: Sequence[FactorGroup], used: np.ndarray
) -> tuple[Variables, list[FactorGroup]]:
    """Numbered anew, without the hidden variables that are not `used`."""
    if used.all():
        return variables, list(groups)
    blocks = []
    for block, first, stop in zip(variables.blocks, variables.starts, variables.starts[1:], strict=False):
        count = int(np.count_nonzero(used[first:stop]))
        if count == stop - first:
            blocks.append(block)
        elif count:
            row = block.shape[1:] if count % math.prod(block.shape[1:]) == 0 else ()
            blocks.append(replace(block, shape=(count // math.prod(row), *row)))
    number = (np.cumsum(used) - 1).astype(np.int32)
    return replace(variables, blocks=tuple(blocks)), [replace(g, scopes=number[g.scopes]) for g in groups]
