"""Elimination one variable at a time, for the graphs on which it adds edges."""

import heapq
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sumout._graph.factors import FactorGroup

# A variable with more neighbours than this is not worth scoring: its table cannot fit any budget.
_HUB_DEGREE = 48


class Limits(NamedTuple):
    """The most table entries that an order may visit in all, and that it may need to hold at once."""

    work: float
    held: int


class Patterned(NamedTuple):
    """Factors with one pattern, of about this many `terms`. In `scopes`, -1 is a variable that is gone."""

    scopes: np.ndarray
    terms: int

    def among(self, ids: np.ndarray) -> "Patterned":
        """With the variables numbered by their positions in `ids`, and the others gone."""
        position = np.full(max(self.scopes.max(initial=0), ids.max(initial=0)) + 2, -1)
        position[ids] = np.arange(len(ids))
        scopes = position[self.scopes]
        return Patterned(scopes[(scopes >= 0).sum(1) > 1], self.terms)


def patterned(groups: Sequence[FactorGroup]) -> list[Patterned]:
    """A pattern has about one term for each stretch of equal entries along its last axis."""
    return [
        Patterned(
            group.scopes, 1 + int(np.count_nonzero((np.diff(x.entries) != 1) | (np.diff(x.classes) != 0)))
        )
        for group in groups
        if (x := group.pattern) is not None
    ]


class Attempt(NamedTuple):
    """An order, as far as it got within the limits, and each variable's neighbours when it went."""

    order: np.ndarray
    counts: np.ndarray  # how many neighbours each has
    neighbours: np.ndarray  # end to end
    widest: np.ndarray  # the variables of the largest table
    work: int
    held: int
    is_complete: bool

    def renumbered(self, ids: np.ndarray) -> "Attempt":
        return self._replace(order=ids[self.order], neighbours=ids[self.neighbours], widest=ids[self.widest])


class _Record:
    def __init__(self, sizes: np.ndarray, patterned: Sequence[Patterned], limits: Limits) -> None:
        self.sizes, self.limits = sizes.tolist(), limits
        self.order, self.counts, self.neighbours = array("i"), array("i"), array("i")
        self.work = self.messages = self.largest = 0
        self.widest: list[int] = []
        # By variable: the factors with patterns that no table has taken yet, each as [entries, terms].
        self.patterns: dict[int, list[list[int]]] = {}
        for scopes, terms in patterned:
            for scope in scopes.tolist():
                factor = [math.prod(self.sizes[variable] for variable in scope if variable >= 0), terms]
                for variable in scope:
                    self.patterns.setdefault(variable, []).append(factor)

    def table(self, variable: int, around: set[int]) -> int:
        """What summing the variable out visits. One pattern saves some, and others are in full."""
        entries = math.prod(map(self.sizes.__getitem__, around), start=self.sizes[variable])
        if variable not in self.patterns or not (own := sorted(filter(None, self.patterns[variable]))):
            return entries
        size, terms = own.pop()
        listed = entries * terms // size + entries // self.sizes[variable] + sum(size for size, _ in own)
        return min(entries, listed)

    def add(self, variable: int, around: set[int]) -> bool:
        """Whether the order is still within the limits. Any executor holds a table and all messages."""
        entries = self.table(variable, around)
        self.work += entries
        if variable in self.patterns:
            self.messages += math.prod(map(self.sizes.__getitem__, around))
            for factor in self.patterns.pop(variable):
                factor.clear()
        else:
            self.messages += entries // self.sizes[variable]
        if entries > self.largest:
            self.largest, self.widest = entries, [variable, *around]
        if self.work > self.limits.work or max(self.largest, self.messages) > self.limits.held:
            return False
        self.order.append(variable)
        self.counts.append(len(around))
        self.neighbours.extend(around)
        return True

    def result(self) -> Attempt:
        order, counts, neighbours = (np.asarray(a) for a in (self.order, self.counts, self.neighbours))
        held, is_complete = max(self.largest, self.messages), len(order) == len(self.sizes)
        return Attempt(order, counts, neighbours, np.array(self.widest), self.work, held, is_complete)


def in_order(
    graph: sparse.csr_array,
    sizes: np.ndarray,
    patterned: Sequence[Patterned],
    order: np.ndarray,
    limits: Limits,
) -> Attempt:
    """Follow a given order, as far as the limits allow."""
    later = sparse.triu(graph[order][:, order], format="csr")
    starts, ends = memoryview(later.indptr), memoryview(later.indices)
    record, inherited = (
        _Record(sizes[order], [own.among(order) for own in patterned], limits),
        dict[int, set[int]](),
    )
    for variable in range(len(order)):
        around = inherited.pop(variable, None) or set()
        around.update(ends[starts[variable] : starts[variable + 1]])
        if not record.add(variable, around):
            break
        if len(around) > 1:
            parent = min(around)
            around.remove(parent)
            around.update(inherited.get(parent, ()))
            inherited[parent] = around
    return record.result().renumbered(order)


def min_fill(
    graph: sparse.csr_array, sizes: np.ndarray, patterned: Sequence[Patterned], limits: Limits
) -> Attempt:
    """Always take the variable whose elimination adds the fewest edges."""
    around = [set(row.tolist()) for row in np.split(graph.indices, graph.indptr[1:-1])]
    record = _Record(sizes, patterned, limits)

    def score(variable: int) -> tuple[float, int, int]:
        adjacent = around[variable]
        if len(adjacent) > _HUB_DEGREE:
            return math.inf, len(adjacent), variable
        missing = len(adjacent) * (len(adjacent) - 1) - sum(
            len(adjacent & around[other]) for other in adjacent
        )
        # Edges between variables with many states cost more.
        entries = record.table(variable, adjacent)
        return missing * math.log(entries) / (len(adjacent) + 1), entries, variable

    current: list[tuple[float, int, int] | None] = [score(variable) for variable in range(len(around))]
    heap = [entry for entry in current if entry is not None]
    heapq.heapify(heap)
    while heap:
        entry = heapq.heappop(heap)
        variable = entry[2]
        if current[variable] != entry:
            continue
        current[variable], adjacent = None, around[variable]
        if not record.add(variable, adjacent):
            break
        stale = set(adjacent)
        for other in adjacent:
            around[other].remove(variable)
            for joined in adjacent - around[other] - {other}:
                stale |= around[other] & around[joined]
                around[other].add(joined)
        for other in stale:
            current[other] = entry = score(other)
            heapq.heappush(heap, entry)
    return record.result()
