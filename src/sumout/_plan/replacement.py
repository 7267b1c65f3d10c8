"""Factors that give way to fewer, whose table is derived from theirs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sumout._graph.factors import FactorGroup
from sumout._optimize.derived import Derived

# To repay its compilation, a new table has to save the executor this many entries.
MIN_SAVING = 20_000


class Replacement(NamedTuple):
    """`group`, with the values of `table`, stands for the `factors`, summed over the `variables`.

    Factors are numbered through the groups in order.
    """

    factors: np.ndarray
    group: FactorGroup
    table: Derived
    variables: np.ndarray = np.zeros(0, int)


def without(groups: Sequence[FactorGroup], factors: np.ndarray) -> dict[int, FactorGroup]:
    """By position, the groups that have factors left without these."""
    ends = np.cumsum([len(group.scopes) for group in groups])
    kept = np.split(np.bincount(factors, minlength=ends[-1]) == 0, ends[:-1])
    return {
        i: replace(group, scopes=group.scopes[own], columns=group.columns[own])
        for i, (group, own) in enumerate(zip(groups, kept, strict=True))
        if own.any()
    }


def form_of(group: FactorGroup) -> tuple[object, ...]:
    """Equal for groups whose columns are stored alike."""
    if (pattern := group.pattern) is None:
        return (group.shape,)
    return group.shape, pattern.size, *(x.astype(np.int64).tobytes() for x in pattern[:2])
