"""One log density on one set of data: its factor graph, its plan, and the compiled functions on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout import dtypes
from sumout._arguments import Arguments
from sumout._discover.discover import Discovered, discover
from sumout._discover.factors import Values
from sumout._eliminate import sweeps
from sumout._eliminate.plan import make_plan
from sumout._jaxpr.program import Program, flatten
from sumout._paths import argument_paths
from sumout._support import Support
from sumout.errors import IntractableError


def trace_density(logp: Callable[..., Any], support: Support, arguments: Arguments) -> tuple[Program, Any]:
    """The program from the discrete variables and the traced arguments, and its result's shapes."""
    states = [jax.ShapeDtypeStruct(leaf.shape, dtypes.default_int()) for leaf in support.leaves]

    def traced(as_jax_arrays: bool) -> tuple[Program, Any]:
        def log_density(states: list[Array], parameters: list[Array]) -> Any:
            args, kwargs = arguments.rebuilt(parameters, as_jax_arrays)
            return logp(support.tree.unflatten(states), *args, **kwargs)

        jaxpr, result = jax.make_jaxpr(log_density, return_shape=True)(states, arguments.parameters)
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


def require_scalar(result: Any) -> None:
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


def parameter_names(logp: Callable[..., Any], arguments: Arguments) -> list[str]:
    args, kwargs = arguments.tree.unflatten(arguments.leaves)
    names = argument_paths(logp, [(), *args], kwargs)
    return [f"the argument `{names[i]}`" for i in arguments.traced]


class Analysis:
    """Each method takes the traced arguments. Those for the posterior give the log normaliser first."""

    def __init__(self, program: Program, support: Support, names: Sequence[str], budget: int) -> None:
        variables, self.lows = support.variables(budget), [leaf.low for leaf in support.leaves]
        try:
            self.found: Discovered = discover(program, variables, self.lows, names)
            self.plan = make_plan(variables, self.found.groups)
        except IntractableError as error:
            kinds = [program.types[var] for var in program.inputs[len(self.lows) :]]
            if indices := [n for n, kind in zip(names, kinds, strict=True) if dtypes.is_integral(kind.dtype)]:
                error.add_note(
                    f"If {' or '.join(indices)} is an index or a mask, keep it concrete: it is traced."
                )
            raise
        self.reusable = not any(isinstance(x, jax.core.Tracer) for x in program.constants.values())
        self.value = jax.jit(self._value)
        self.marginals = jax.jit(self._marginals)
        self.mode = jax.jit(functools.partial(self._states, sweeps.mode))
        self.sample = jax.jit(lambda parameters, keys: self._states(sweeps.sample, parameters, keys))

    def _values(self, parameters: Sequence[Array]) -> Values:
        values = self.found.values(*parameters)
        return values._replace(tables=[jnp.asarray(table) for table in values.tables])

    def _with_constant(self, values: Values, total: Array) -> Array:
        """A guarded NaN counts only if a state that is otherwise possible has it."""
        total, spoilt = total + values.constant, jnp.asarray(False)
        if values.constant_marked is not None:
            spoilt |= values.constant_marked & (total > -np.inf)
        if any(marked is not None for marked in values.marked):
            marked = [np.asarray(False) if own is None else own for own in values.marked]
            reached = sweeps.reaches_marked(self.plan, self.found.dtype, values.tables, marked)
            spoilt |= reached & (values.constant > -np.inf)
        elif values.constant_marked is None:
            return total
        return total * jnp.where(spoilt, np.nan, 1).astype(total.dtype)

    def _value(self, parameters: Sequence[Array]) -> Array:
        values = self._values(parameters)
        return self._with_constant(values, sweeps.log_total(self.plan, self.found.dtype, values.tables))

    def _marginals(self, parameters: Sequence[Array]) -> tuple[Array, list[Array]]:
        values = self._values(parameters)
        total, found = sweeps.marginals(self.plan, self.found.dtype, values.tables)
        total = self._with_constant(values, total)
        return total, [jnp.where(jnp.isfinite(total), p, np.nan) for p in found]

    def _states(
        self, sweep: Callable[..., Any], parameters: Sequence[Array], *keys: Array
    ) -> tuple[Array, list[Array]]:
        values = self._values(jax.lax.stop_gradient(parameters))
        total, found = sweep(self.plan, self.found.dtype, values.tables, *keys)
        total, kind = self._with_constant(values, total), dtypes.default_int()
        exists = jnp.isfinite(total)
        return total, [
            jnp.where(exists, z, -1).astype(kind) + low for z, low in zip(found, self.lows, strict=True)
        ]
