"""The ways to sum one factor graph, each planned when a query first needs it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from sumout._base.arrays import usual_promotion
from sumout._discover.discover import Discovered
from sumout._execute.protocol import Executor
from sumout._execute.readout import reading_out
from sumout._graph.readout import Readout
from sumout._marginal.reductions import Reduced, in_order_of_use, reduce_graph
from sumout._optimize.columns import with_distinct_columns
from sumout._optimize.tables import TableProgram
from sumout._plan.tree import EliminationTree, elimination_tree
from sumout.errors import IntractableError


class Summation(NamedTuple):
    tables: TableProgram
    executor: Executor


class Summations:
    """`first` is an executor to judge the graph's cost by. It need not be that of any summation.

    Whatever needs a plan, this constructor included, raises IntractableError if that does not fit.
    """

    def __init__(
        self,
        found: Discovered,
        executor_for: Callable[[EliminationTree], Executor],
        readouts: Sequence[Readout] = (),
    ) -> None:
        tables = TableProgram(found.program, found.structure)
        self._graph, self._executor_for = Reduced(found.variables, found.groups, tables), executor_for
        self._observed, self.readouts = len(found.coupled), readouts
        self.first = self._first()

    @functools.cached_property
    def whole(self) -> Summation:
        """Has every variable, group and factor, and so answers every query."""
        executor = self._as_discovered
        if self.distinct is not self._graph:
            executor = self._executor_for(replace(executor.tree, groups=tuple(self.distinct.groups)))
        return Summation(self._protected.tables, reading_out(executor, self.readouts))

    @functools.cached_property
    def total(self) -> Summation:
        """The cheapest way to the total and its derivatives, which may give nothing else."""
        if self._for_reduced:
            return Summation(self.reduced.tables, self._for_reduced)
        tree, order = self._as_discovered.tree, self._as_discovered.cost().order
        with usual_promotion():
            if order is None or not (graph := in_order_of_use(self.distinct, tree, order)):
                return self.whole
            tables = graph.tables.protected()
        return Summation(tables, self._executor_for(replace(tree, groups=tuple(graph.groups))))

    @functools.cached_property
    @usual_promotion()
    def distinct(self) -> Reduced:
        """The groups of `whole`, and their tables for queries with no derivative."""
        variables, groups, tables, *_ = self._graph
        # Observations and readouts are read back by column.
        apart = {*range(self._observed), *(readout.group for readout in self.readouts)}
        found = with_distinct_columns(variables, groups, tables, apart)
        return self._graph if found is None else Reduced(variables, *found)

    @functools.cached_property
    @usual_promotion()
    def reduced(self) -> Reduced:
        return reduce_graph(self._protected)

    def _first(self) -> Executor:
        """That of the reduced graph if only that fits, or if hidden variables may have left shared work."""
        if self._observed:
            return self._as_discovered
        if not any(group.defines for group in self._graph.groups):
            try:
                return self._as_discovered
            except IntractableError:
                if self._for_reduced is None:
                    raise
        return self._for_reduced or self._as_discovered

    @functools.cached_property
    @usual_promotion()
    def _protected(self) -> Reduced:
        return self.distinct._replace(tables=self.distinct.tables.protected())

    @functools.cached_property
    def _as_discovered(self) -> Executor:
        return self._executor_for(elimination_tree(self._graph.variables, self._graph.groups))

    @functools.cached_property
    def _for_reduced(self) -> Executor | None:
        """None if no reduction pays, or if even the reduced graph does not fit."""
        if (graph := self.reduced) is not self._protected:
            with contextlib.suppress(IntractableError):
                return self._executor_for(elimination_tree(graph.variables, graph.groups, graph.copies))
        return None
