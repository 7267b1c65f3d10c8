"""A user's log density, traced and analysed once for each set of data."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from sumout import dtypes
from sumout._base.paths import argument_paths
from sumout._execute.xla.sharding import automatic, placed_by_xla
from sumout._graph.support import Support, read_support
from sumout._ir.program import Program, flatten
from sumout._marginal.analysis import Analysis
from sumout._marginal.arguments import Arguments, split_arguments
from sumout._marginal.explain import Explanation, explain

_CACHED_ANALYSES = 16


class Density:
    """With `pointwise`, `logp` returns its scalar and then a pytree of further terms, to be kept apart."""

    def __init__(
        self, logp: Callable[..., Any], support: Any, budget: float, mesh: Any = None, pointwise: bool = False
    ) -> None:
        if not callable(logp):
            raise TypeError(f"The log density must be a function `logp(z, *args)`, not {logp!r:.60}.")
        if not isinstance(budget, int | float | np.number) or isinstance(budget, bool) or not budget > 0:
            raise ValueError(f"`memory_budget` must be a positive number of bytes, not {budget!r}.")
        self.logp, self.support = logp, read_support(support, _first_parameter(logp))
        self.budget, self.pointwise = int(min(budget, 2**62)), pointwise
        self.mesh = automatic(mesh)
        self._analyses: OrderedDict[Hashable, Analysis] = OrderedDict()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        support = self.support.tree.unflatten(self.support.leaves)
        return Density, (self.logp, support, self.budget, self.mesh, self.pointwise)

    def run(
        self,
        method: Callable[[Analysis, Sequence[Array]], Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Call `method` with the analysis for these arguments, and those of them that are traced."""
        arguments = split_arguments(args, kwargs)
        return placed_by_xla(lambda traced: method(self._cached(arguments), traced), arguments.parameters)

    def explain(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Explanation:
        analysis = self._cached(split_arguments(args, kwargs))
        return explain(
            analysis.executor, None if self.pointwise or not analysis.merged else analysis.merged[0]
        )

    def _cached(self, arguments: Arguments) -> Analysis:
        key = arguments.key, jax.sharding.get_abstract_mesh()
        with self._lock:
            analysis = self._analyses.pop(key, None) or self._analyse(arguments)
            if analysis.reusable:
                self._analyses[key] = analysis
                if len(self._analyses) > _CACHED_ANALYSES:
                    self._analyses.popitem(last=False)
        return analysis

    def _analyse(self, arguments: Arguments) -> Analysis:
        variables = self.support.variables(self.budget)
        program, result = _trace(self.logp, self.support, arguments)
        _require_scalar(result[0] if self.pointwise else result)
        lows = [leaf.low for leaf in self.support.leaves]
        return Analysis(program, variables, lows, _parameter_names(self.logp, arguments), result, self.mesh)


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
