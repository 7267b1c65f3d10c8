"""Find components of a factor graph that are copies of each other, such as equal capture histories."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sumout._base.labels import members, numbered, ranks
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Variables

# With fewer components than this, looking for copies costs more than it can save.
_MIN_COMPONENTS = 128


def merge(variables: Variables, groups: Sequence[FactorGroup]) -> tuple[np.ndarray, list[FactorGroup]] | None:
    """Keep one of each set of equal components; None if that saves less than half of the factors.

    Gives, by variable, how many copies it stands for, which is 0 if it is left out; and the factors kept.
    """
    count = sum(len(group.scopes) for group in groups)
    if not count or 2 * sum(group.width for group in groups) > count:
        return None
    component = _components(len(variables), groups)
    if component.max() + 1 < _MIN_COMPONENTS:
        return None
    copies = _copies(*_descriptions(variables, groups, component))[component]
    kept = [np.flatnonzero(copies[group.scopes[:, 0]]) for group in groups]
    if 2 * sum(map(len, kept)) > count:
        return None
    pairs = zip(groups, kept, strict=True)
    return copies, [
        replace(group, scopes=group.scopes[own], columns=group.columns[own]) for group, own in pairs
    ]


def _components(count: int, groups: Sequence[FactorGroup]) -> np.ndarray:
    first = np.concatenate([np.repeat(group.scopes[:, 0], len(group.shape)) for group in groups])
    others = np.concatenate([group.scopes.ravel() for group in groups])
    graph = sparse.csr_array((np.ones(len(first), bool), (first, others)), shape=(count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def _descriptions(
    variables: Variables, groups: Sequence[FactorGroup], component: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each variable and factor: a number for its role within its component, and that component."""
    rank = ranks(component)
    parts = [(numbered([rank, variables.sizes[:-1]]), component)]
    for group in groups:
        parts.append((numbered([group.columns, *rank[group.scopes].T]), component[group.scopes[:, 0]]))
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
