"""A user's log density, traced and analysed once for each set of data."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from sumout import dtypes
from sumout._base.cache import Cache
from sumout._base.paths import argument_paths
from sumout._execute.choose import check_choice
from sumout._execute.xla.sharding import automatic, placed_by_xla
from sumout._graph.support import Support, read_support
from sumout._graph.variables import checked_budget
from sumout._ir.program import Program, flatten
from sumout._marginal.analysis import Analysis
from sumout._marginal.arguments import Arguments, split_arguments
from sumout._marginal.explain import Explanation, explain, explain_sums
from sumout._marginal.partial import add_what_fits
from sumout._marginal.queries import Query, marginals, met_infinity, states, value
from sumout._marginal.reuse import Batches, family
from sumout._marginal.traced import Traced
from sumout.errors import IntractableError

# Their answers do not depend on which variables each factor is found to read.
_FOR_ANY_BATCH = (value, marginals, states)
_CLOSED_OVER = "a traced integer array that the log density closes over"


class Density:
    """With `pointwise`, `logp` returns its scalar and then a pytree of further terms, to be kept apart."""

    def __init__(
        self,
        logp: Callable[..., Any],
        support: Any,
        budget: float,
        mesh: Any = None,
        pointwise: bool = False,
        executor: str | None = None,
    ) -> None:
        if not callable(logp):
            raise TypeError(f"The log density must be a function `logp(z, *args)`, not {logp!r:.60}.")
        self.logp, self.support = logp, read_support(support, _first_parameter(logp))
        self.budget, self.pointwise = checked_budget(budget), pointwise
        self.mesh, self.executor = automatic(mesh), executor
        check_choice(executor, self.mesh)
        self._analyses, self._batches = Cache[Analysis](), Cache[Batches]()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        support = self.support.tree.unflatten(self.support.leaves)
        return Density, (self.logp, support, self.budget, self.mesh, self.pointwise, self.executor)

    def ask(
        self, query: Query, args: Sequence[Any], kwargs: Mapping[str, Any], *inputs: Any
    ) -> tuple[Array, Any]:
        """The log total and the answer of one of the `queries`, which takes these further `inputs`."""
        arguments = split_arguments(args, kwargs)
        if shared := self._shared(query, arguments):
            general, given = shared
            total, answer = placed_by_xla(lambda x: general.compiled(query)(x, *inputs), given.parameters)
            if not (general.takes_shortcuts and _is_nan(total)):
                return total, answer

        def run(parameters: Sequence[Array]) -> tuple[Array, Any]:
            analysis, closed_over = self._analysis(arguments)
            return run_query(analysis, query, [*parameters, *closed_over], inputs)

        return placed_by_xla(run, arguments.parameters)

    def analysis(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Analysis:
        return self._analysis(split_arguments(args, kwargs))[0]

    def explain(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Explanation:
        analysis = self.analysis(args, kwargs)
        if self.pointwise:
            return explain(analysis.whole.executor, len(self.support.leaves))
        return explain_sums(analysis.summations, len(self.support.leaves))

    def _shared(self, query: Query, arguments: Arguments) -> tuple[Analysis, Arguments] | None:
        """An analysis that serves other batches of the integer data too, and the arguments for it."""
        if query not in _FOR_ANY_BATCH or (key := family(arguments)) is None:
            return None
        closed_over = list[Array]()

        def first_batch() -> Batches:
            first, closed_over[:] = self._analysis(arguments)
            return Batches(arguments, first, lambda *x: self._analysed(self.traced(*x)[0]))

        with self._lock:
            batches = self._batches.get(key, first_batch, keeps=lambda: not closed_over)
            return None if closed_over else batches.shared(arguments, query is value)

    def _analysis(self, arguments: Arguments) -> tuple[Analysis, list[Array]]:
        """With the tracers that the density closes over. An analysis that has any serves one call."""
        key, closed_over = (arguments.key, jax.sharding.get_abstract_mesh()), list[Array]()

        def analyse() -> Analysis:
            traced, closed_over[:] = self.traced(arguments, self.budget)
            try:
                return self._analysed(traced)
            except IntractableError as error:
                if not self.pointwise:
                    add_what_fits(error, traced, self._analysed)
                raise

        return self._analyses.get(key, analyse, keeps=lambda: not closed_over), closed_over

    def _analysed(self, traced: Traced) -> Analysis:
        return Analysis(traced, self.mesh, self.executor)

    def traced(self, arguments: Arguments, budget: int) -> tuple[Traced, list[Array]]:
        """With the tracers that the density closes over, which are the program's last inputs."""
        variables = self.support.variables(budget)
        program, result = _trace(self.logp, self.support, arguments)
        _require_scalar(result[0] if self.pointwise else result)
        tracers = {var: x for var, x in program.constants.items() if isinstance(x, jax.core.Tracer)}
        data = {var: x for var, x in program.constants.items() if var not in tracers}
        traced = Traced(
            replace(program, inputs=(*program.inputs, *tracers), constants=data),
            variables,
            [leaf.low for leaf in self.support.leaves],
            [*_parameter_names(self.logp, arguments), *[_CLOSED_OVER] * len(tracers)],
            result,
        )
        return traced, list(tracers.values())


def run_query(
    analysis: Analysis, query: Query, parameters: Sequence[Array], inputs: Sequence[Any]
) -> tuple[Array, Any]:
    """Again without shortcuts, if one of them is why the total is NaN."""
    total, answer = analysis.compiled(query)(parameters, *inputs)
    if analysis.takes_shortcuts and _is_nan(total) and analysis.compiled(met_infinity)(parameters):
        return analysis.without_shortcuts.compiled(query)(parameters, *inputs)
    return total, answer


def _is_nan(total: Array) -> bool:
    """False under `jit` and `vmap`, where the value cannot be read."""
    known = total.to_concrete_value() if isinstance(total, jax.core.Tracer) else total
    return known is not None and bool(np.isnan(known))


def _trace(logp: Callable[..., Any], support: Support, arguments: Arguments) -> tuple[Program, Any]:
    """The program from the discrete variables and the traced arguments, and its result's shapes."""
    states = [jax.ShapeDtypeStruct(leaf.shape, dtypes.default_int()) for leaf in support.leaves]

    def traced(as_jax_arrays: bool) -> tuple[Program, Any]:
        def log_density(states: list[Array], parameters: list[Array]) -> Any:
            args, kwargs = arguments.rebuilt(parameters, as_jax_arrays)
            return logp(support.tree.unflatten(states), *args, **kwargs)

        jaxpr, result = jax.make_jaxpr(log_density, return_shape=True)(states, arguments.kinds)
        return flatten(jaxpr), result

    try:
        return traced(as_jax_arrays=False)
    except (TypeError, AttributeError) as error:
        try:
            return traced(as_jax_arrays=True)
        except (TypeError, AttributeError):
            if isinstance(error, jax.errors.TracerArrayConversionError):
                error.add_note(
                    "A NumPy array cannot be indexed by a discrete variable: write `jnp.asarray(x)[z]`."
                )
            elif isinstance(error, jax.errors.JAXTypeError):
                error.add_note(
                    "sumout traces the log density as `jax.jit` does: discrete variables and floating "
                    "arguments have no values there. Use `jnp.where` or `lax.cond` in place of `if`."
                )
        raise


def _require_scalar(result: Any) -> None:
    if not isinstance(result, jax.ShapeDtypeStruct):
        found = "None" if result is None else f"a {type(result).__name__}"
        raise TypeError(f"The log density must return one scalar, but it returned {found}.")
    if result.shape != ():
        raise ValueError(
            f"The log density must return a scalar, but its result has shape {result.shape}. Add up its "
            "terms with `.sum()`, or use `jax.vmap` for a batch."
        )
    if not dtypes.is_numeric(result.dtype) or dtypes.is_complex(result.dtype):
        raise TypeError(f"The log density must return a real scalar, but its result is {result.dtype}.")


def _parameter_names(logp: Callable[..., Any], arguments: Arguments) -> list[str]:
    args, kwargs = arguments.tree.unflatten(arguments.leaves)
    names = argument_paths(logp, [(), *args], kwargs)
    return [f"the argument `{names[i]}`" for i in arguments.traced]


def _first_parameter(logp: Callable[..., Any]) -> str:
    try:
        first = next(iter(inspect.signature(logp).parameters.values()))
    except (TypeError, ValueError, StopIteration):
        return "z"
    return "z" if first.kind is first.VAR_POSITIONAL else first.name
