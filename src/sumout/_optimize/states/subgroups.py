"""The factors that read hidden variables, sorted by the blocks that they read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sumout._base.labels import members, unique_rows
from sumout._graph.factors import FactorGroup, Pattern
from sumout._graph.variables import Variables


class Subgroup(NamedTuple):
    """Some `rows` of a group, with their `scopes`, which on each axis lie in one of the `blocks`.

    For a tie, `entries` has the hidden variable's state, or -1, in each joint state of its inputs. For any
    other factor it has a class for each entry, which is -1 if the entry is impossible.
    """

    group: int
    rows: np.ndarray
    scopes: np.ndarray
    blocks: tuple[int, ...]
    entries: np.ndarray


def subgroups_of(
    variables: Variables, groups: Sequence[FactorGroup], which: int, entries: np.ndarray
) -> Iterator[Subgroup]:
    scopes = groups[which].scopes
    kinds, kind = unique_rows(variables.block_of(scopes))
    for blocks, rows in zip(kinds.tolist(), members(kind, len(kinds)), strict=True):
        yield Subgroup(which, rows, scopes[rows], tuple(blocks), entries)


def defined_states(pattern: Pattern, shape: tuple[int, ...]) -> np.ndarray:
    """A tie's entries, from its pattern."""
    states = np.full(shape[:-1], -1, np.int32)
    inputs, own = np.divmod(pattern.entries, shape[-1])
    states.ravel()[inputs] = own
    return states
