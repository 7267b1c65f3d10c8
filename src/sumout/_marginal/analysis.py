"""One log density on one set of data: the program for its tables, and the executor that sums them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from sumout import dtypes
from sumout._base.arrays import usual_promotion
from sumout._execute.choose import choose_executor
from sumout._execute.xla.sharding import on_every_device
from sumout._marginal.cheapest import Planner
from sumout._marginal.summations import Summation
from sumout._marginal.traced import Traced
from sumout._optimize.tables import TableProgram
from sumout.errors import IntractableError


class Analysis:
    """What the queries run on. Raises IntractableError if the density does not fit the memory budget."""

    @usual_promotion()
    def __init__(self, traced: Traced, mesh: Mesh | None, choice: str | None, shortcuts: bool = True) -> None:
        self.traced, self.mesh, self.choice, self.dtype = traced, mesh, choice, traced.dtype
        self.executor_for = functools.partial(choose_executor, dtype=self.dtype, mesh=mesh, choice=choice)
        try:
            graph, found, self.summations = Planner(traced, shortcuts, self.executor_for).cheapest()
        except IntractableError as error:
            kinds = [traced.program.types[var] for var in traced.program.inputs[len(traced.lows) :]]
            named = zip(traced.names, kinds, strict=True)
            if indices := " or ".join(
                dict.fromkeys(n for n, kind in named if dtypes.is_integral(kind.dtype))
            ):
                error.add_note(f"If {indices} is an index or a mask, keep it concrete: it is traced.")
            raise
        self.coupled, self.alone, self.readouts = found.coupled, found.alone, self.summations.readouts
        self.takes_shortcuts, self._shortcut_lines = graph.took_shortcuts, graph.shortcut_lines
        self._shortcuts = shortcuts
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    @property
    def whole(self) -> Summation:
        return self.summations.whole

    @property
    def values_only(self) -> TableProgram:
        return self.summations.distinct.tables

    def compiled(self, query: Callable[..., Any]) -> Callable[..., Any]:
        """The query as a jitted function of its other arguments."""

        @usual_promotion()
        def marginalized(*inputs: Any) -> Any:
            return on_every_device(query(self, *inputs), self.mesh)

        return self._compiled.get(query) or self._compiled.setdefault(query, jax.jit(marginalized))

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
