"""Find components of a factor graph that are copies of each other, such as equal capture histories."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sumout._base.arrays import members, numbered, ragged_arange
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Variables


class Merged(NamedTuple):
    """One component of each kind. By variable, how many copies it stands for: 0 if it is left out.

    `columns` has, for each of the `groups`, the columns of the old table that make up its new one.
    """

    copies: np.ndarray
    groups: list[FactorGroup]
    columns: list[np.ndarray]


def merge(variables: Variables, groups: Sequence[FactorGroup], kinds: Sequence[np.ndarray]) -> Merged | None:
    """Keep one of each set of equal components; None if that saves less than half of the factors.

    `kinds` labels the columns of each group, and columns with one label have equal values.
    """
    count = sum(len(group.scopes) for group in groups)
    if not count or 2 * sum(int(kind.max(initial=0)) + 1 for kind in kinds) > count:
        return None
    component = _components(len(variables), groups)
    copies = _copies(*_descriptions(variables, groups, kinds, component))[component]
    kept = [np.flatnonzero(copies[group.scopes[:, 0]]) for group in groups]
    if 2 * sum(map(len, kept)) > count:
        return None
    merged = Merged(copies, [], [])
    for group, kind, factors in zip(groups, kinds, kept, strict=True):
        first, columns = numbered([kind[group.columns[factors]]])
        merged.groups.append(replace(group, scopes=group.scopes[factors], columns=columns, width=len(first)))
        merged.columns.append(group.columns[factors][first])
    return merged


def _components(count: int, groups: Sequence[FactorGroup]) -> np.ndarray:
    first = np.concatenate([np.repeat(group.scopes[:, 0], len(group.shape)) for group in groups])
    others = np.concatenate([group.scopes.ravel() for group in groups])
    graph = sparse.csr_array((np.ones(len(first), bool), (first, others)), shape=(count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def _descriptions(
    variables: Variables, groups: Sequence[FactorGroup], kinds: Sequence[np.ndarray], component: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each variable and factor: a number for its role within its component, and that component."""
    rank = np.empty(len(component), int)
    rank[np.argsort(component, kind="stable")] = ragged_arange(np.bincount(component))
    parts = [(numbered([rank, variables.sizes[:-1]]), component)]
    for group, kind in zip(groups, kinds, strict=True):
        parts.append((numbered([kind[group.columns], *rank[group.scopes].T]), component[group.scopes[:, 0]]))
    starts = np.cumsum([0, *(len(first) for (first, _), _ in parts)])
    numbers = [start + index for start, ((_, index), _) in zip(starts, parts, strict=False)]
    return np.concatenate(numbers), np.concatenate([owner for _, owner in parts])


def _copies(numbers: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For the first component with each collection of numbers, how many have it; 0 for the others."""
    numbers = np.sort(owners.astype(np.int64) * (span := numbers.max() + 1) + numbers) % span
    lengths = np.bincount(owners)
    starts, copies = np.cumsum(lengths) - lengths, np.zeros(len(lengths), int)
    distinct, which = np.unique(lengths, return_inverse=True)
    for length, alike in zip(distinct, members(which, len(distinct)), strict=True):
        if len(alike) == 1:
            copies[alike] = 1
        else:
            first, index = numbered(numbers[starts[alike] + np.arange(length)[:, None]])
            copies[alike[first]] = np.bincount(index)
    return copies
