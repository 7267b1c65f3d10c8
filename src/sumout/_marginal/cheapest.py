"""Discover a factor graph as it is written and, where that is costly, by cuts or with hidden variables."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sumout._discover.cuts.discover import NoCutsError, discover_cuts, possible_cuts
from sumout._discover.discover import Discovered, discover
from sumout._execute.protocol import Executor
from sumout._graph.builder import GraphBuilder
from sumout._marginal.summations import Summations
from sumout._marginal.traced import Traced
from sumout._optimize.patterns.find import with_patterns
from sumout._optimize.states.reduce import CutShortError, with_fewer_states
from sumout._plan.tree import EliminationTree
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
    summations: Summations

    @property
    def work(self) -> int:
        return self.summations.first.cost().work

    @property
    def cost(self) -> int:
        """The work of a sweep, and the largest array on the way to its tables."""
        sizes = (kind.size for step in self.discovered.program.steps for kind in step.result_types)
        return self.work + max(sizes, default=0)


@dataclass(frozen=True)
class Planner:
    """Each method discovers the density's graph in one way, or raises IntractableError."""

    traced: Traced
    shortcuts: bool
    executor_for: Callable[[EliminationTree], Executor]

    def cheapest(self) -> Planned:
        """If no way fits the budget, this raises the refusal of the density as it is written."""
        try:
            plain = self._by_tables_or_cuts()
        except IntractableError as error:
            try:
                return self.with_hidden()
            except IntractableError as other:
                if error.refusal and other.refusal and 0 < 2 * other.refusal.needed < error.refusal.needed:
                    error.add_note(f"sumout also tried variables of its own for partial results. {other}")
            raise
        tree = plain.summations.first.tree
        can_split = tree.largest_table >= MIN_TABLE and len(tree.widest) > 2
        if plain.graph.could_hide and can_split and plain.work >= MIN_WORK:
            with contextlib.suppress(IntractableError):
                hidden = self.with_hidden()
                return hidden if MIN_GAIN * hidden.work <= plain.work else plain
        return plain

    def _by_tables_or_cuts(self) -> Planned:
        traced = self.traced
        if traced.as_written or not (cuts := possible_cuts(traced.program, traced.variables)):
            return self._by_tables(self._builder())

        def by_cuts() -> Planned:
            graph, found, readouts = discover_cuts(
                traced.program, self._builder(), traced.lows, traced.names, cuts
            )
            return Planned(graph, found, Summations(found, self.executor_for, readouts))

        try:
            plain = self._by_tables(self._builder())
        except IntractableError:
            with contextlib.suppress(IntractableError, NoCutsError):
                return by_cuts()
            raise
        if plain.cost >= MIN_COST_FOR_CUTS:
            with contextlib.suppress(IntractableError, NoCutsError):
                other = by_cuts()
                return other if MIN_GAIN * other.cost <= plain.cost else plain
        return plain

    def with_hidden(self) -> Planned:
        """Each carry is first cut at a few values, which serves if no possible state needs more."""
        for most_values in CARRY_SIZES:
            with contextlib.suppress(CutShortError):
                return self._by_tables(self._builder(hides=True, most_values=most_values))
        return self._by_tables(self._builder(hides=True))

    def _by_tables(self, graph: GraphBuilder) -> Planned:
        traced, graph.postponed = self.traced, []
        found = discover(traced.program, graph, traced.lows, traced.names, traced.as_written)
        found = with_fewer_states(found, prunes=not traced.as_written)
        found = with_patterns(found, graph, together=not traced.as_written)
        return Planned(graph, found, Summations(found, self.executor_for))

    def _builder(self, hides: bool = False, most_values: int | None = None) -> GraphBuilder:
        return GraphBuilder(self.traced.variables, self.traced.dtype, self.shortcuts, hides, most_values)
