"""Discover a factor graph as it is written and, where that is costly, by cuts or with hidden variables."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sumout._discover.cuts.discover import NoCutsError
from sumout._discover.discover import Discovered
from sumout._execute.protocol import Executor
from sumout._graph.builder import GraphBuilder
from sumout._graph.readout import Readout
from sumout._optimize.states.reduce import CutShortError
from sumout.errors import IntractableError

# Less work than this for each sweep takes less time than a second analysis could win back.
MIN_WORK = 100_000
# Hidden variables split tables, so they cannot help unless one has three variables and this many entries.
MIN_TABLE = 64
# Each extra variable has a cost that entries do not count, so they must bring the work down by this factor.
MIN_GAIN = 2.0
# A stock could run far in a long series, but its constraints usually keep it near its start.
CARRY_SIZES = (2**11, 2**15)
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
    except IntractableError as error:
        try:
            return plan(True)
        except IntractableError as other:
            if error.refusal and other.refusal and 0 < other.refusal.needed < error.refusal.needed / 2:
                error.add_note(f"sumout also tried variables of its own for partial results. {other}")
        raise
    work, tree = plain.executor.cost().work, plain.executor.tree
    can_split = tree.largest_table >= MIN_TABLE and len(tree.widest) > 2
    if plain.graph.could_hide and can_split and work >= MIN_WORK:
        with contextlib.suppress(IntractableError):
            other = plan(True)
            return other if MIN_GAIN * other.executor.cost().work <= work else plain
    return plain


def with_short_carries(plan: Callable[[int | None], Planned]) -> Planned:
    """`plan(most_values)` cuts each carry at that many values, and raises CutShortError if it needs more."""
    for most_values in CARRY_SIZES:
        with contextlib.suppress(CutShortError):
            return plan(most_values)
    return plan(None)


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
