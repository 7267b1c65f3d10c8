"""Find many shared factors on one scope, such as a row's observations, that a matrix product can add up."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sumout._base.labels import numbered
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Variables
from sumout._optimize.counting import count_matrix, distinct_rows, product_cost
from sumout._optimize.derived import AddedUp, Columns
from sumout._plan.replacement import MIN_SAVING, Replacement, form_of

# The entries that an executor adds to its tables in the time that JAX gathers one.
_GATHER_COST = 4


def sums_on_one_scope(variables: Variables, groups: Sequence[FactorGroup]) -> list[Replacement]:
    """Sums that pay, each of all the factors of some groups."""
    alike: dict[object, list[int]] = {}
    for i, group in enumerate(groups):
        if group.width < len(group.scopes):
            alike.setdefault(form_of(group), []).append(i)
    found = (_added_up(variables, groups, own) for own in alike.values())
    return [x for x in found if x is not None]


def _added_up(variables: Variables, groups: Sequence[FactorGroup], chosen: list[int]) -> Replacement | None:
    own = [groups[i] for i in chosen]
    form, scopes = own[0], np.concatenate([group.scopes for group in own])
    first, owner = numbered(scopes.T)
    widths, stored = [group.width for group in own], math.prod(form.stored_shape)
    visited = stored if form.pattern is None else len(form.pattern.entries)
    saving = visited * (len(scopes) - len(first)) - _GATHER_COST * product_cost(
        stored, sum(widths), len(first)
    )
    if (
        len(first) == len(scopes)
        or saving < MIN_SAVING
        or not variables.fits(len(first) * max(stored, sum(widths)))
    ):
        return None
    kinds = np.concatenate(
        [x.columns + start for x, start in zip(own, np.cumsum([0, *widths]), strict=False)]
    )
    used, kinds = np.unique(kinds, return_inverse=True)
    counts, columns = distinct_rows(count_matrix(kinds, owner).T)
    terms = Columns(np.repeat(chosen, widths)[used], np.concatenate(list(map(np.arange, widths)))[used])
    group = replace(form, scopes=scopes[first], columns=columns, width=len(counts), defines=False)
    source = np.repeat(np.arange(len(groups)), [len(x.scopes) for x in groups])
    return Replacement(
        np.flatnonzero(np.isin(source, chosen)), group, AddedUp(terms, counts.T, form.stored_shape)
    )
