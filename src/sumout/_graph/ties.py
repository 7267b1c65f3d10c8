"""Hidden variables, each a known function of a few others, and the factors that tie them to those."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Shape
from sumout._base.labels import members, unique_rows
from sumout._graph.factors import FactorGroup, Pattern
from sumout._graph.variables import Variables


class Definition(NamedTuple):
    """For a block of hidden variables: variable `i` reads `inputs[i]`, where -1 is none.

    Its state is `maps[..., kinds[i]]`, which has an axis for each input. A carry that `is_cut`
    has -1 in place of those beyond its last, which must then be shown impossible.
    """

    inputs: np.ndarray
    kinds: np.ndarray
    maps: np.ndarray
    line: str | None
    is_carried: bool = False  # along the block's first axis, on which each step reads the one before
    is_cut: bool = False


def needed(variables: Variables, definitions: Mapping[int, Definition], read: np.ndarray) -> np.ndarray:
    """By variable, whether to keep it. A defined one sums to one, so it stays only if `read` or an input."""
    used = np.append(read[: len(variables)], True)
    # A carry that is cut must be checked, even if nothing tells apart the values that it kept.
    for block in set(range(len(variables.blocks))) - {i for i, x in definitions.items() if not x.is_cut}:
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


class Ties:
    """Collects the factors that define hidden variables. Equal ones share a group, whose one value is 0."""

    def __init__(self) -> None:
        self._found: dict[tuple[Shape, bytes], tuple[np.ndarray, list[np.ndarray], dict[object, None]]] = {}

    def add(self, states: np.ndarray, size: int, scopes: np.ndarray, lines: Iterable[object]) -> None:
        """`states` has the defined variable's state, or -1, in each joint state of the others in a scope."""
        flat = states.ravel().astype(np.int32)
        _, rows, known = self._found.setdefault(((*states.shape, size), flat.tobytes()), (flat, [], {}))
        rows.append(scopes.astype(np.int32))
        known.update(dict.fromkeys(line for line in lines if line))

    def groups(self) -> list[FactorGroup]:
        groups = []
        for (shape, _), (states, rows, lines) in self._found.items():
            possible, scopes = np.flatnonzero(states >= 0), np.concatenate(rows)
            pattern = Pattern(possible * shape[-1] + states[possible], np.zeros(len(possible), np.int32), 1)
            groups.append(
                FactorGroup(scopes, np.zeros(len(scopes), int), shape, 1, list(lines), pattern, True)
            )
        return groups


def defining(
    variables: Variables, definitions: Mapping[int, Definition], used: np.ndarray
) -> list[FactorGroup]:
    """The groups that define the hidden variables in use."""
    found = Ties()
    for block, (inputs, kinds, maps, line, *_) in definitions.items():
        first = variables.starts[block]
        rows = np.flatnonzero(used[first : first + len(inputs)])
        keys, which = unique_rows(np.column_stack([variables.sizes[inputs[rows]], kinds[rows]]))
        for (*sizes, kind), own in zip(keys.tolist(), members(which, len(keys)), strict=False):
            scopes = np.column_stack([inputs[rows[own]][:, np.array(sizes, int) > 1], first + rows[own]])
            found.add(
                np.squeeze(maps[(*map(slice, sizes), kind)]), variables.blocks[block].size, scopes, [line]
            )
    return found.groups()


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
