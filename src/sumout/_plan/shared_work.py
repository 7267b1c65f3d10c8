"""Find variables whose factors are all shared, so that one sum serves many of them.

The sum becomes a new shared factor on the variable's neighbours: survivors and recruits become a transition
matrix, and the length of a spell becomes part of the move that starts it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Shape
from sumout._base.labels import members, numbered, ragged_arange, unique_rows
from sumout._graph.factors import FactorGroup, Pattern
from sumout._graph.variables import Variables
from sumout._optimize.derived import Columns, SummedTable
from sumout._plan.replacement import MIN_SAVING, Replacement, form_of

# A variable with more factors than this is left to the executor.
_MAX_FACTORS = 6
# In the time that an executor takes for one entry of a table: a variable, and a term of a shared sum.
_VARIABLE_COST, _TERM_COST = 8, 12
# It is not worth changing the graph for less than this share of its cost.
_MIN_SHARE = 0.05
# Smaller results are stored in full.
_MIN_PATTERNED = 64
# A listed term is gathered, and its derivative scattered, in the time of this many terms of a full table.
_LISTED_COST = 2


class _Alike(NamedTuple):
    """Variables whose factors have the same shapes and patterns, and meet the same way.

    Each row of `scopes` has a variable and its neighbours, and `factors` has that row's factors. For each of
    those, `forms` has a group of its shape and pattern, and `axes` the places of its variables in the row.
    """

    scopes: np.ndarray
    factors: np.ndarray
    forms: list[FactorGroup]
    axes: list[list[int]]


def shared_work(variables: Variables, groups: Sequence[FactorGroup]) -> list[Replacement]:
    """Sums that pay, of which no two involve the same factor."""
    if not groups:
        return []
    source = np.repeat(np.arange(len(groups)), [len(group.scopes) for group in groups])
    column = np.concatenate([group.columns for group in groups])
    total = _VARIABLE_COST * len(variables) + sum(math.prod(g.shape) * len(g.scopes) for g in groups)
    least = max(MIN_SAVING, _MIN_SHARE * total)
    found, is_taken = list[Replacement](), np.zeros(len(source), bool)
    for alike in sorted(
        _alike(variables, groups, least), key=lambda x: -len(x.scopes) * _saving(variables, x)
    ):
        # Two neighbours of one kind are steps of a chain, which the executors run as it is.
        is_free = ~is_taken[alike.factors].any(1) & ~np.isin(alike.scopes[:, 1:], alike.scopes[:, 0]).any(1)
        scopes, factors = alike.scopes[is_free], alike.factors[is_free]
        if not len(scopes):
            continue
        labels = [numbered([source[own], column[own]])[1] for own in factors.T]
        first, kind = numbered(labels)
        shape = tuple(variables.sizes[scopes[0]].tolist())
        terms = _count_terms(shape, alike) * len(first)
        if (
            len(scopes) * _saving(variables, alike) - _TERM_COST * terms >= least
            and variables.fits(_TERM_COST * terms)
            and _keeps_sharing(alike, labels, len(first))
        ):
            entries, pattern = _terms(shape, alike)
            lines = dict.fromkeys(line for i in np.unique(source[factors[first]]) for line in groups[i].lines)
            group = FactorGroup(scopes[:, 1:], kind, shape[1:], len(first), list(lines), pattern)
            read = [Columns(source[own], column[own]) for own in factors[first].T]
            found.append(
                Replacement(
                    factors.ravel(), group, SummedTable(read, entries, group.stored_shape), scopes[:, 0]
                )
            )
            is_taken[factors] = True
    return found


def _saving(variables: Variables, alike: _Alike) -> int:
    """The entries that one such variable's factors have, less those of its new one."""
    after = math.prod(variables.sizes[alike.scopes[0, 1:]].tolist())
    return _VARIABLE_COST + sum(math.prod(form.shape) for form in alike.forms) - after


def _keeps_sharing(alike: _Alike, labels: Sequence[np.ndarray], kinds: int) -> bool:
    """Whether the new factors leave the rest of the graph no harder to sum than it is.

    They may tie one more variable to those of an old factor, but must not break up a shared matrix.
    """
    neighbours, widest = alike.scopes.shape[1] - 1, max(map(len, alike.axes))
    if neighbours < widest:
        return True
    matrices = max(own.max() + 1 for own, axes in zip(labels, alike.axes, strict=True) if len(axes) > 1)
    return neighbours == widest and (kinds <= matrices or widest > 2)


def _alike(variables: Variables, groups: Sequence[FactorGroup], least: float) -> Iterator[_Alike]:
    """Of the variables with a few factors, all of them shared, the sets that might save `least`."""
    degree = np.bincount(np.concatenate([group.scopes.ravel() for group in groups]), minlength=len(variables))
    is_candidate = np.asarray((degree > 0) & (degree <= _MAX_FACTORS))
    for group in groups:
        is_candidate[group.scopes[np.bincount(group.columns)[group.columns] == 1]] = False
    if not is_candidate.any():
        return
    widest, starts = max(len(g.shape) for g in groups), np.cumsum([0, *(len(g.scopes) for g in groups)])
    forms: dict[object, int] = {}
    parts, scopes = [], np.full((starts[-1], widest), -1, np.int32)
    for i, group in enumerate(groups):
        form, (rows, axes) = forms.setdefault(form_of(group), i), np.nonzero(is_candidate[group.scopes])
        parts.append((group.scopes[rows, axes], form * widest + axes, starts[i] + rows))
        scopes[starts[i] : starts[i + 1], : len(group.shape)] = group.scopes
    owner, role, factor = map(np.concatenate, zip(*parts, strict=True))
    ids, order = np.flatnonzero(is_candidate), np.lexsort((role, owner))
    roles, factors = np.full((2, len(ids), degree[ids].max(initial=0)), -1)
    places = np.repeat(np.arange(len(ids)), degree[ids]), ragged_arange(degree[ids])
    roles[places], factors[places] = role[order], factor[order]
    distinct, which = unique_rows(roles)
    for own, rows in zip(distinct, members(which, len(distinct)), strict=True):
        present = [groups[i] for i in own[own >= 0] // widest]
        if len(rows) * (_VARIABLE_COST + sum(math.prod(form.shape) for form in present)) >= least:
            yield from _by_layout(ids[rows], factors[rows, : len(present)], present, scopes)


def _by_layout(
    ids: np.ndarray, factors: np.ndarray, forms: list[FactorGroup], scopes: np.ndarray
) -> Iterator[_Alike]:
    """Variables with factors of the same forms, split by which of their neighbours coincide."""
    lengths = [len(form.shape) for form in forms]
    met = np.column_stack([ids, *(scopes[own, :n] for own, n in zip(factors.T, lengths, strict=True))])
    layouts, which = unique_rows(np.column_stack([(met == own[:, None]).argmax(1) for own in met.T]))
    for layout, rows in zip(layouts, members(which, len(layouts)), strict=True):
        firsts, axis = np.unique(layout, return_inverse=True)
        if len(firsts) > 1:
            axes = [own.tolist() for own in np.split(axis[1:], np.cumsum(lengths)[:-1])]
            yield _Alike(met[rows][:, firsts].astype(np.int32), factors[rows], forms, axes)


def _sparsest(alike: _Alike) -> tuple[float, FactorGroup, list[int]]:
    """The factor that rules out most: the share of its entries that are possible, its form and its axes."""
    shares = [len(x.pattern.entries) / math.prod(x.shape) if x.pattern else 1 for x in alike.forms]
    best = int(np.argmin(shares))
    return shares[best], alike.forms[best], alike.axes[best]


def _count_terms(shape: Shape, alike: _Alike) -> int:
    return math.ceil(_sparsest(alike)[0] * math.prod(shape))


def _terms(shape: Shape, alike: _Alike) -> tuple[list[np.ndarray], Pattern | None]:
    """For each factor, its entry in each term of each stored sum, or -1; and the pattern of those sums."""
    grid, pairs = np.indices(shape, sparse=True), zip(alike.forms, alike.axes, strict=True)
    if all(form.pattern is None for form in alike.forms):
        return [np.broadcast_to(_entries(grid, *x), shape) for x in pairs], None
    _, sparsest, its_axes = _sparsest(alike)
    others = [axis for axis in range(len(shape)) if axis not in its_axes]
    listed = sparsest.pattern.entries if sparsest.pattern else np.arange(math.prod(sparsest.shape))
    row, *free = (x.ravel() for x in np.indices((len(listed), *(shape[axis] for axis in others))))
    fixed = np.unravel_index(listed[row], sparsest.shape)
    by_axis = dict(zip([*its_axes, *others], [*fixed, *free], strict=True))
    states = tuple(by_axis[axis] for axis in range(len(shape)))
    entries = np.stack([_entries(states, *x) for x in zip(alike.forms, alike.axes, strict=True)], 1)
    cells = np.ravel_multi_index(states[1:], shape[1:])
    order = np.flatnonzero((entries >= 0).all(1))
    order = order[np.lexsort((states[0][order], cells[order]))]
    cells, counts = np.unique(cells[order], return_counts=True)
    terms = np.full((len(cells) + 1, counts.max(initial=1), len(alike.forms)), -1)
    terms[np.repeat(np.arange(len(cells)), counts), ragged_arange(counts)] = entries[order]
    first, classes = numbered(terms[:-1].reshape(len(cells), math.prod(terms.shape[1:])).T)
    size = math.prod(shape[1:])
    if size >= _MIN_PATTERNED and 0 < 2 * len(first) <= size:
        return list(terms[first].T), Pattern(cells, classes, len(first))
    if _LISTED_COST * terms.shape[1] >= shape[0]:
        return [np.broadcast_to(_entries(grid, *x), shape) for x in pairs], None
    return list(terms[Pattern(cells, np.arange(len(cells)), len(cells)).spread((size,))].T), None


def _entries(states: Sequence[np.ndarray], form: FactorGroup, axes: Sequence[int]) -> np.ndarray:
    """Where a factor's column has its value at these states, or -1 where they are impossible."""
    flat = np.ravel_multi_index([states[axis] for axis in axes], form.shape)
    if (pattern := form.pattern) is None:
        return flat
    place = np.searchsorted(pattern.entries, flat)
    return np.where(np.append(pattern.entries, -1)[place] == flat, np.append(pattern.classes, -1)[place], -1)
