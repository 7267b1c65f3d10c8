"""One log density on one set of data: the program for its tables, and the executor that sums them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from sumout import dtypes
from sumout._base.arrays import usual_promotion
from sumout._discover.cuts.discover import discover_cuts, possible_cuts
from sumout._discover.discover import discover
from sumout._execute.choose import choose_executor
from sumout._execute.protocol import Executor
from sumout._execute.readout import reading_out
from sumout._execute.xla.sharding import on_every_device
from sumout._graph.builder import GraphBuilder
from sumout._graph.variables import Variables
from sumout._ir.program import Program
from sumout._marginal.cheapest import Planned, cheapest, or_by_cuts, with_short_carries
from sumout._optimize.patterns.find import with_patterns
from sumout._optimize.repeats import without_repeats
from sumout._optimize.states.reduce import with_fewer_states
from sumout._optimize.tables import DistinctColumns, TableProgram
from sumout._plan.copies import merge
from sumout._plan.tree import EliminationTree, elimination_tree
from sumout.errors import IntractableError

# With fewer components than this, looking for copies costs more than it can save.
_MIN_MERGED_COMPONENTS = 128
# The search holds index arrays that take this many times the room of the largest table.
_SEARCH_ROOM = 4


@dataclass(frozen=True)
class Traced:
    """A log density as a program from the arrays of variables, and then inputs with these `names`.

    `lows` has the least value of each array, and `result` the shapes that the density returned. If it
    must stay `as_written`, each factor comes from one of its terms, and reads the user's own variables.
    """

    program: Program
    variables: Variables
    lows: Sequence[int]
    names: Sequence[str]
    result: Any
    as_written: bool = False


class Summation(NamedTuple):
    tables: TableProgram
    executor: Executor


class Analysis:
    """What the queries run on. Raises IntractableError if the density does not fit the memory budget."""

    @usual_promotion()
    def __init__(self, traced: Traced, mesh: Mesh | None, choice: str | None, shortcuts: bool = True) -> None:
        self.traced, self.mesh, self.choice, program = traced, mesh, choice, traced.program
        self._shortcuts = shortcuts
        self.dtype = dtypes.for_sums(*(program.types[var].dtype for var in program.outputs))

        def by_tables(hides: bool, most_values: int | None = None) -> Planned:
            graph = GraphBuilder(traced.variables, self.dtype, shortcuts, hides)
            graph.postponed, graph.most_values = [], most_values
            found = discover(program, graph, traced.lows, traced.names, traced.as_written)
            found = with_fewer_states(found, prunes=not traced.as_written)
            found = with_patterns(found, graph, together=not traced.as_written)
            return Planned(graph, found, self._executor(elimination_tree(found.variables, found.groups)))

        def by_cuts() -> Planned:
            like = GraphBuilder(traced.variables, self.dtype, shortcuts)
            graph, found, readouts = discover_cuts(program, like, traced.lows, traced.names, cuts)
            executor = self._executor(elimination_tree(found.variables, found.groups))
            return Planned(graph, found, reading_out(executor, readouts), readouts)

        def plan(hides: bool) -> Planned:
            if hides:
                return with_short_carries(functools.partial(by_tables, True))
            return or_by_cuts(lambda: by_tables(False), by_cuts) if cuts else by_tables(False)

        cuts = [] if traced.as_written else possible_cuts(program, traced.variables)
        try:
            graph, (_, _, self.coupled, self.alone, staged, structure), executor, self.readouts = cheapest(
                plan
            )
        except IntractableError as error:
            kinds = [program.types[var] for var in program.inputs[len(traced.lows) :]]
            named = zip(traced.names, kinds, strict=True)
            if indices := " or ".join(
                dict.fromkeys(n for n, kind in named if dtypes.is_integral(kind.dtype))
            ):
                error.add_note(f"If {indices} is an index or a mask, keep it concrete: it is traced.")
            raise
        self.values_only = TableProgram(without_repeats(staged), structure)  # for queries with no derivative
        self.whole = Summation(self.values_only.protected(), executor)
        self.takes_shortcuts, self._shortcut_lines = graph.took_shortcuts, graph.shortcut_lines
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def _executor(self, tree: EliminationTree) -> Executor:
        return choose_executor(tree, self.dtype, self.mesh, self.choice)

    def compiled(self, query: Callable[..., Any]) -> Callable[..., Any]:
        """The query as a jitted function of its other arguments."""

        @usual_promotion()
        def marginalized(*inputs: Any) -> Any:
            return on_every_device(query(self, *inputs), self.mesh)

        return self._compiled.get(query) or self._compiled.setdefault(query, jax.jit(marginalized))

    @functools.cached_property
    @usual_promotion()
    def merged(self) -> Summation | None:
        """If many components are copies: the sum over one of each, which gives the total alone."""
        tables, tree = self.whole.tables, self.whole.executor.tree
        largest = max((kind.size for step in tables.program.steps for kind in step.result_types), default=0)
        if tree.components < _MIN_MERGED_COMPONENTS or not tree.variables.fits(_SEARCH_ROOM * largest):
            return None
        distinct = DistinctColumns(tables)
        if (kept := merge(tree.variables, tree.groups, distinct.numbers())) is None:
            return None
        executor = self._executor(elimination_tree(tree.variables, kept.groups, kept.copies))
        return Summation(distinct.keeping(kept.columns), executor)

    @functools.cached_property
    def as_written(self) -> "Analysis":
        """For filtering, which must know the term that each factor comes from."""
        return Analysis(replace(self.traced, as_written=True), self.mesh, self.choice, self._shortcuts)

    @functools.cached_property
    def without_shortcuts(self) -> "Analysis":
        """For parameters at which a shortcut met an infinity."""
        try:
            return Analysis(self.traced, self.mesh, self.choice, shortcuts=False)
        except IntractableError as error:
            places = "".join(f"\n    {line}" for line in self._shortcut_lines[:4])
            error.add_note(
                "These variables meet only because, at these arguments, an infinity or a NaN multiplies a "
                f"total or a zero, at{places}\nReplace it by a finite number before the product, and rule "
                "its states out with a term of their own, as `jnp.where(possible, 0, -jnp.inf)` does."
            )
            raise
