"""Find the sequences of cuts that the density keeps in order."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sumout._discover.cuts.forms import Forms

# The least and the greatest value that a variable has in any possible state.
type Bounds = Mapping[int, tuple[int, int]]


class Sequences(NamedTuple):
    """Sequences of one kind. `cuts` has their variables, of shape (sequences, K), and none falls along a row.

    The variable `gaps[:, k]`, times `signs[k]`, is `cuts[:, k + 1] - cuts[:, k]`. Of that gap and the later
    cut, one is the user's and the other a form. In possible states, cut `k` is from `lows[k]` to `highs[k]`.
    """

    cuts: np.ndarray
    gaps: np.ndarray
    signs: tuple[int, ...]
    lows: np.ndarray
    highs: np.ndarray

    @property
    def length(self) -> int:
        """K, the number of cuts in each sequence."""
        return self.cuts.shape[1]

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.lows.min(), self.highs.max() + 1)


class _Link(NamedTuple):
    later: int
    gap: int
    sign: int


def sequences(
    forms: Forms, tested: Collection[int], read: Collection[int], bounds: Bounds
) -> list[Sequences]:
    """Of the variables `tested` against many thresholds, and others in order with them that are `read`."""
    kinds: dict[object, list[tuple[list[int], list[_Link]]]] = {}
    for first, links in _paths(_links(forms, tested, bounds), tested):
        while links and forms.is_hidden(last := links[-1].later) and last not in tested and last not in read:
            links.pop()
        cuts = [first, *(link.later for link in links)]
        if not forms.is_hidden(first) and any(cut in tested for cut in cuts):
            members = [*cuts, *(link.gap for link in links)]
            blocks = [-1 if forms.is_hidden(x) else int(forms.graph.variables.block_of(x)) for x in members]
            kinds.setdefault((*blocks, *(link.sign for link in links)), []).append((cuts, links))
    found = []
    for alike in kinds.values():
        ranges = np.array([_tightened(cuts, links, bounds) for cuts, links in alike])
        ids = np.array([cuts for cuts, _ in alike])
        gaps = np.array([[x.gap for x in links] for _, links in alike], int)
        signs = tuple(link.sign for link in alike[0][1])
        found.append(Sequences(ids, gaps, signs, ranges[:, 0].min(0), ranges[:, 1].max(0)))
    given = [x for own in found for x in (*own.cuts.ravel().tolist(), *own.gaps.ravel().tolist())]
    return found if len(given) == len(set(given)) else []


def cut_bounds(found: Sequence[Sequences]) -> dict[int, tuple[int, int]]:
    return {cut: (own.lows[k], own.highs[k]) for own in found for (_, k), cut in np.ndenumerate(own.cuts)}


def implied_bounds(forms: Forms, found: Sequence[Sequences], bounds: Bounds) -> Bounds:
    """For differences of cuts that have others between them: the bounds that follow from the gaps'."""
    implied = {}
    for own in found:
        for cuts, gaps in zip(own.cuts.tolist(), own.gaps.tolist(), strict=True):
            steps = np.array(
                [sorted(sign * x for x in bounds[gap]) for gap, sign in zip(gaps, own.signs, strict=True)]
            )
            for i, j in itertools.combinations(range(own.length), 2):
                first, last = sorted([cuts[i], cuts[j]])
                if j > i + 1 and (variable := forms.variable.get(((first, -1), (last, 1)))) is not None:
                    least, most = steps[i:j].sum(0)
                    implied[variable] = (least, most) if first == cuts[i] else (-most, -least)
    return implied


def _links(forms: Forms, tested: Collection[int], bounds: Bounds) -> dict[int, list[_Link]]:
    """For each variable, those that exceed it by a gap that is never negative."""
    links: dict[int, list[_Link]] = {}
    for variable, form in forms.of.items():
        (first, sign), (last, _) = form[0], form[-1]
        if form == ((first, -1), (last, 1)):
            if bounds[variable][0] >= 0:
                links.setdefault(first, []).append(_Link(last, variable, 1))
            elif bounds[variable][1] <= 0:
                links.setdefault(last, []).append(_Link(first, variable, -1))
        elif sign == 1:
            for i, (gap, coefficient) in enumerate(form):
                earlier = forms.variable.get(form[:i] + form[i + 1 :])
                if earlier is not None and coefficient == 1 and bounds[gap][0] >= 0 and gap not in tested:
                    links.setdefault(earlier, []).append(_Link(variable, gap, 1))
    return links


def _paths(links: Mapping[int, list[_Link]], tested: Collection[int]) -> Iterator[tuple[int, list[_Link]]]:
    """Disjoint paths. The longest go first, so that links which others imply are left out."""
    best: dict[int, list[_Link]] = {}

    def longest(variable: int) -> list[_Link]:
        if variable not in best:
            best[variable] = []  # Cuts that must be equal link in a circle.
            best[variable] = max(
                ([x, *longest(x.later)] for x in links.get(variable, ())), key=rank, default=[]
            )
        return best[variable]

    def rank(path: list[_Link]) -> tuple[int, int]:
        return sum(link.later in tested for link in path), len(path)

    taken: set[int] = set()
    for first in sorted({*links, *tested}, key=lambda x: rank([_Link(x, -1, 0), *longest(x)]), reverse=True):
        if first not in taken:
            taken.add(first)
            path = []
            for link in longest(first):
                if link.later in taken:
                    break
                path.append(link)
                taken.update([link.later, link.gap])
            yield first, path


def _tightened(cuts: list[int], links: list[_Link], bounds: Bounds) -> tuple[list[int], list[int]]:
    lows, highs = (list(x) for x in zip(*(bounds[cut] for cut in cuts), strict=True))
    gaps = [sorted(link.sign * x for x in bounds[link.gap]) for link in links]
    for k, (least, most) in enumerate(gaps):
        lows[k + 1], highs[k + 1] = max(lows[k + 1], lows[k] + least), min(highs[k + 1], highs[k] + most)
    for k, (least, most) in reversed(list(enumerate(gaps))):
        lows[k], highs[k] = max(lows[k], lows[k + 1] - most), min(highs[k], highs[k + 1] - least)
    # If no state is possible, any range will do.
    return lows, list(map(max, lows, highs))
