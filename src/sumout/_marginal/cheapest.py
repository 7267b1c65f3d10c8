"""Discover a factor graph as it is written and, where that is costly, by cuts or with hidden variables."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sumout._discover.cuts.discover import NoCutsError
from sumout._discover.discover import Discovered
from sumout._execute.protocol import Executor
from sumout._graph.builder import GraphBuilder
from sumout._graph.readout import Readout
from sumout.errors import IntractableError

# Less work than this for each sweep takes less time than a second analysis could win back.
MIN_WORK = 100_000
# Hidden variables split tables, so they cannot help unless one has this many entries.
MIN_TABLE = 64
# Each extra variable has a cost that entries do not count, so they must bring the work down by this factor.
MIN_GAIN = 2.0
# Cuts are worth a look from this cost on, since few densities that pass the quick test for them have none.
MIN_COST_FOR_CUTS = 10_000


class Planned(NamedTuple):
    graph: GraphBuilder
    discovered: Discovered
    executor: Executor
    readouts: Sequence[Readout] = ()

    @property
    def cost(self) -> int:
        """The work of a sweep, and the largest array on the way to its tables."""
        sizes = (kind.size for step in self.discovered.program.steps for kind in step.result_types)
        return self.executor.cost().work + max(sizes, default=0)


def cheapest(plan: Callable[[bool], Planned]) -> Planned:
    """`plan(hides)` discovers and plans. If it raises IntractableError both ways, this raises the first."""
    try:
        plain = plan(False)
    except IntractableError:
        with contextlib.suppress(IntractableError):
            return plan(True)
        raise
    work = plain.executor.cost().work
    if plain.graph.could_hide and work >= MIN_WORK and plain.executor.tree.largest_table >= MIN_TABLE:
        with contextlib.suppress(IntractableError):
            other = plan(True)
            return other if MIN_GAIN * other.executor.cost().work <= work else plain
    return plain


def or_by_cuts(by_tables: Callable[[], Planned], by_cuts: Callable[[], Planned]) -> Planned:
    """The cheaper plan. If there is neither, this raises the first one's IntractableError."""
    try:
        plain = by_tables()
    except IntractableError:
        with contextlib.suppress(IntractableError, NoCutsError):
            return by_cuts()
        raise
    if plain.cost >= MIN_COST_FOR_CUTS:
        with contextlib.suppress(IntractableError, NoCutsError):
            other = by_cuts()
            return other if MIN_GAIN * other.cost <= plain.cost else plain
    return plain
