"""Elimination one variable at a time, for the graphs on which it adds edges."""

import heapq
import math
from array import array
from typing import NamedTuple

import numpy as np
from scipy import sparse

# A variable with more neighbours than this is not worth scoring: its table cannot fit any budget.
_HUB_DEGREE = 48


class Attempt(NamedTuple):
    """An order, as far as it got within the limit, and each variable's neighbours when it went."""

    order: np.ndarray
    counts: np.ndarray
    neighbours: np.ndarray
    entries: int
    widest: np.ndarray


class _Record:
    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes = sizes.tolist()
        self.order, self.counts, self.neighbours = array("i"), array("i"), array("i")
        self.entries, self.most = 0, 0
        self.widest: list[int] = []

    def table(self, variable: int, around: set[int]) -> int:
        return math.prod(map(self.sizes.__getitem__, around), start=self.sizes[variable])

    def add(self, variable: int, around: set[int]) -> None:
        entries = self.table(variable, around)
        self.entries += entries
        if entries > self.most:
            self.most, self.widest = entries, [variable, *around]
        self.order.append(variable)
        self.counts.append(len(around))
        self.neighbours.extend(around)

    def result(self) -> Attempt:
        order, counts, neighbours = (np.asarray(a) for a in (self.order, self.counts, self.neighbours))
        return Attempt(order, counts, neighbours, self.entries, np.array(self.widest))


def in_order(graph: sparse.csr_array, sizes: np.ndarray, order: np.ndarray, limit: int) -> Attempt:
    """Follow a given order, and stop once the tables hold more than `limit` entries."""
    later = sparse.triu(graph[order][:, order], format="csr")
    starts, ends = memoryview(later.indptr), memoryview(later.indices)
    record, inherited = _Record(sizes[order]), dict[int, set[int]]()
    for variable in range(len(order)):
        around = inherited.pop(variable, None) or set()
        around.update(ends[starts[variable] : starts[variable + 1]])
        record.add(variable, around)
        if record.entries > limit:
            break
        if len(around) > 1:
            parent = min(around)
            around.remove(parent)
            around.update(inherited.get(parent, ()))
            inherited[parent] = around
    done = record.result()
    return Attempt(order[done.order], done.counts, order[done.neighbours], done.entries, order[done.widest])


def min_fill(graph: sparse.csr_array, sizes: np.ndarray, limit: int) -> Attempt:
    """Always take the variable whose elimination adds the fewest edges."""
    around = [set(row.tolist()) for row in np.split(graph.indices, graph.indptr[1:-1])]
    record = _Record(sizes)

    def score(variable: int) -> tuple[float, int, int]:
        mine = around[variable]
        if len(mine) > _HUB_DEGREE:
            return math.inf, len(mine), variable
        missing = len(mine) * (len(mine) - 1) - sum(len(mine & around[other]) for other in mine)
        # Edges between variables with many states cost more.
        entries = record.table(variable, mine)
        return missing * math.log(entries) / (len(mine) + 1), entries, variable

    current: list[tuple[float, int, int] | None] = [score(variable) for variable in range(len(around))]
    heap = [entry for entry in current if entry is not None]
    heapq.heapify(heap)
    while heap and record.entries <= limit:
        entry = heapq.heappop(heap)
        variable = entry[2]
        if current[variable] != entry:
            continue
        current[variable], mine = None, around[variable]
        record.add(variable, mine)
        if record.entries > limit:
            break
        stale = set(mine)
        for other in mine:
            around[other].remove(variable)
            for joined in mine - around[other] - {other}:
                stale |= around[other] & around[joined]
                around[other].add(joined)
        for other in stale:
            current[other] = entry = score(other)
            heapq.heappush(heap, entry)
    return record.result()
