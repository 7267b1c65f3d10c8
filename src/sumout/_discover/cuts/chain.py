"""Replace a sequence of cuts by a chain along the positions, whose state is the number of cuts so far.

A cut's own factors weigh the transitions that pass it. If a gap's factors do more than order the cuts, the
state also has the segment's age, up to that from which they no longer change. Rows keep their factors.

A least gap would need an age for each of its rows. If the rows read nothing else, those that a segment must
have go with the cut that starts it, and the segment's others move up to take their place.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from sumout._base.arrays import Array, broadcast, concatenate, is_known, reshape
from sumout._base.indexing import take
from sumout._discover.cuts.replaced import Replaced, Weights, added, window
from sumout._graph.factors import Pattern


class _Jumps(NamedTuple):
    """The transitions from segment `old`, at each of these ages, to the start of segment `new`."""

    old: int
    new: int
    ages: np.ndarray


class CutChain:
    """`segment` has the number of cuts so far in each state, and `work` counts the entries of a sweep."""

    def __init__(self, replaced: Replaced) -> None:
        self.replaced, own = replaced, replaced.own
        reaches = np.maximum(own.highs[1:] - own.lows[:-1], 1)
        gaps = [replaced.gap(k, range(reach + 1)) for k, reach in enumerate(reaches)]
        can_skip = replaced.can_take(replaced.counts)
        self._skips = [max(int(gap.possible.any(1).argmax()) - 1, 0) if can_skip else 0 for gap in gaps]
        self._gaps = [
            gap.map(itemgetter(slice(skip, None))) for gap, skip in zip(gaps, self._skips, strict=True)
        ]
        # Each cut's value at the chain's first step.
        self._origins = own.positions[0] + np.cumsum([0, *self._skips])
        self._shape = max(len(own.positions) - sum(self._skips), 1), len(own.cuts)
        inner = [_ages(gap, replaced.is_hidden(own.gaps[:, k])) for k, gap in enumerate(self._gaps)]
        self._ages = np.array([1, *inner, 1])
        self._firsts = np.cumsum(self._ages) - self._ages
        self.segment = np.repeat(np.arange(own.length + 1), self._ages)
        self._jumps = list(self._find_jumps())
        self.taken = np.concatenate(
            [own.cuts, own.gaps, *([replaced.counts] if any(self._skips) else [])], None
        )
        self.work = math.prod(self._shape) * (2 * len(self.segment) + sum(len(x.ages) for x in self._jumps))

    def _find_jumps(self) -> Iterator[_Jumps]:
        for old in range(self.replaced.own.length):
            ages = np.arange(1, self._ages[old] + 1)
            ages = ages[self._gaps[old - 1].possible[ages].any(1)] if old else ages
            for new in range(old + 1, self.replaced.own.length + 1) if len(ages) else ():
                yield _Jumps(old, new, ages)
                if new <= len(self._gaps) and not self._gaps[new - 1].possible[0].any():
                    break

    @functools.cached_property
    def variables(self) -> np.ndarray:
        """Like the counts, but in the new graph and with the chain's states."""
        replaced, ages = self.replaced, ", and its age" if self._ages.max() > 1 else ""
        name = f"(segment among {replaced.name()}{ages})"
        return replaced.graph.add_hidden(name, len(self.segment), (self._shape[0] + 1, self._shape[1]))

    def add(self) -> None:
        replaced, ids, size = self.replaced, self.variables, len(self.segment)
        by_class = [(x.old, x.new, age) for x in self._jumps for age in x.ages.tolist()]
        old, new, age = np.array([(0, 0, 0), *by_class]).T
        # All the transitions within a segment are class 0.
        states = np.arange(size)
        last = (self._firsts + self._ages - 1)[self.segment]
        sources = np.concatenate([states, (self._firsts[old] + age - 1)[1:]])
        entries = sources * size + np.concatenate([np.minimum(states + 1, last), self._firsts[new[1:]]])
        classes, order = np.append(0 * states, np.arange(1, len(old))), np.argsort(entries)
        pattern = Pattern(entries[order], classes[order], len(old))
        rows = replaced.rows() if any(self._skips) else None
        if rows is not None:
            shifts = [0, *(self._origins[1:] - self._origins[0]), sum(self._skips)]
            moved = concatenate([window(rows[k], i, i + len(ids))[None] for k, i in enumerate(shifts)], 0)
            replaced.add([ids], take(reshape(moved, (len(moved), -1)).T, self.segment).T, (size,))
        values = reshape(self._transitions(rows), (len(old), ids[1:].size))
        group = replaced.add([ids[:-1], ids[1:]], values, (size, size), pattern=pattern)
        replaced.pin(ids[0], size, 0, "the chain starts before the first cut")
        replaced.pin(ids[-1], size, size - 1, "and ends after the last")
        self._read_out(group, old, new, age)

    def _read_out(self, group: int, old: np.ndarray, new: np.ndarray, age: np.ndarray) -> None:
        """The transitions' group has a class for each `old` and `new` segment and `age`."""
        replaced, ids, shape = self.replaced, self.variables, self._shape
        own, block = replaced.own, int(replaced.graph.variables.block_of(ids[0, 0]))

        def cut(k: int, states: Sequence[Array]) -> Array:
            return int(self._origins[k]) + (states[block][..., 1:, :] < self._firsts[k + 1]).sum(-2)

        def passes(k: int, marginals: Array) -> Array:
            return take(marginals.T, np.flatnonzero((old <= k) & (k < new))).sum(-1).reshape(shape)

        def gap(k: int, states: Sequence[Array]) -> Array:
            return cut(k + 1, states) - cut(k, states)

        def lasts(k: int, marginals: Array) -> Array:
            ending = np.flatnonzero((old <= k + 1) & (k + 1 < new))
            totals = marginals[ending].reshape(len(ending), *shape).sum(1)
            return jax.ops.segment_sum(totals, np.where(old == k + 1, age, 0)[ending], self._ages[k + 1] + 1)

        for variables, values_of, marginals_of, firsts in (
            (own.cuts, cut, passes, self._origins.tolist()),
            (own.gaps, gap, lasts, self._skips),
        ):
            for k, column in enumerate(variables.T):
                if not replaced.is_hidden(column):
                    found = functools.partial(values_of, k), group, functools.partial(marginals_of, k)
                    replaced.read_out(column, *found, firsts[k])

    def _transitions(self, rows: Array | None) -> Array:
        """The log value of each class at each position, of shape (classes, positions, sequences)."""
        replaced, own = self.replaced, self.replaced.own
        shape, cuts = self._shape, []
        for k, (origin, skip) in enumerate(zip(self._origins.tolist(), [*self._skips, 0], strict=True)):
            positions = range(origin, origin + shape[0])
            values, possible = replaced.weights(own.cuts[:, k], positions)
            if rows is not None and skip:
                start = origin + 1 - int(own.positions[0])
                values = added(
                    values, _window_sums(window(rows[k + 1], start, start + shape[0] + skip - 1), skip)
                )
            is_inside = (own.lows[k] <= np.array(positions)) & (np.array(positions) <= own.highs[k])
            cuts.append(Weights(values, possible & is_inside[:, None]))
        tables = [np.zeros((1, *shape), replaced.graph.dtype)]
        for old, new, ages in self._jumps:
            if new == old + 1:
                passed = cuts[old]
            else:
                passed = passed + cuts[new - 1] + self._gaps[new - 2].map(lambda x: x[:1])
            found = passed.map(lambda x: x[None])
            if old:
                found += self._gaps[old - 1].rows(ages).map(lambda x: x[:, None])
            tables.append(broadcast(found.table(), (len(ages), *shape)))
        return concatenate(tables, 0)


def _window_sums(values: Array, size: int) -> Array:
    """Along the first axis, the sum of every stretch of this size; by doubling, with no subtraction."""
    if size == 1:
        return values
    halves = _window_sums(values, size // 2)
    pairs = added(halves[: -(size // 2)], halves[size // 2 :])
    return added(pairs[:-1], values[size - 1 :]) if size % 2 else pairs


def _ages(gap: Weights, can_merge: bool) -> int:
    """The age from which all are alike, or impossible."""
    table = gap.table() if can_merge and is_known(gap.values) else None
    differs = gap.possible if table is None else table != table[-1]
    return int(np.clip(np.flatnonzero(differs.any(1)).max(initial=0) + 1, 1, len(differs) - 1))
