"""A PyTensor graph as a pure JAX function."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable, clone_get_equiv
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import graph_inputs

from sumout import dtypes
from sumout.errors import TracedStructureError
from sumout.pytensor._generators import as_generator, key_words, wrap_key
from sumout.pytensor._graph import Graph
from sumout.pytensor._rewrites import STANDALONE, rewrite_for_tracing
from sumout.pytensor._trace import PASSED, CheckHook, Trace, numpy_semantics
from sumout.pytensor._values import (
    Value,
    cast,
    fits_shape,
    is_array,
    is_concrete,
    is_generator,
    is_inexact,
    is_traced,
)


def jaxify(inputs: Sequence[Variable], outputs: Variable | Sequence[Variable]) -> Callable[..., Any]:
    """A pure function of `inputs`, for `jax.jit`, `jax.grad` and `jax.vmap`.

    A failed assert or an index out of bounds raises PyTensor's error where the values are concrete.
    Under a transformation it makes every floating output NaN, and an output of another dtype raises
    when it is computed. PyMC's parameter checks give minus infinity, as in its own compiled
    densities. A graph with float64 inputs or outputs switches on `jax_enable_x64`.

    Args:
        inputs: The function's arguments. A generator is passed as a JAX key. An input that decides a
            shape must be concrete; the function's `static_argnums` lists their positions.
        outputs: A variable, or a sequence of them to be returned as a list. Shared variables that are
            not among the inputs are read now.

    Raises:
        TracedStructureError: When the function is called, if an input that decides a shape is traced.

    Examples:
        >>> import jax, numpy as np, pytensor.tensor as pt, sumout.pytensor
        >>> x = pt.dvector("x")
        >>> jax.grad(sumout.pytensor.jaxify([x], (x**2).sum()))(np.array([1.0, 3.0])).tolist()
        [2.0, 6.0]
    """
    return trace_graph(inputs, outputs)


def trace_graph(
    inputs: Sequence[Variable],
    outputs: Variable | Sequence[Variable],
    *,
    on_check: CheckHook | None = None,
    rewrites: RewriteDatabaseQuery = STANDALONE,
) -> Callable[..., Any]:
    """`jaxify`, with a choice of how checks surface and of PyTensor's rewrites.

    `on_check(value, check)` is called while tracing, at the place of each check (so perhaps inside a
    loop's body), and gives the value to go on with. Nothing else is then done about failures.
    """
    if isinstance(inputs, Variable):
        raise TypeError("`inputs` must be a list of variables. Write jaxify([x], ...).")
    inputs, returns_one = list(inputs), isinstance(outputs, Variable)
    results = [outputs] if isinstance(outputs, Variable) else list(outputs)
    for variable in [*inputs, *results]:
        if not isinstance(variable, Variable):
            raise TypeError(f"Inputs and outputs must be PyTensor variables, got {type(variable).__name__}.")
    if len(set(inputs)) < len(inputs):
        raise ValueError("An input is listed twice. List each once.")
    shared = [x for x in graph_inputs(results, inputs) if isinstance(x, SharedVariable) and x not in inputs]
    frozen = [copy.deepcopy(variable.get_value(borrow=True)) for variable in shared]
    graph = _prepare([*inputs, *shared], results, rewrites)
    static = tuple(i for i in graph.static if i < len(inputs))
    if any(getattr(x.type, "dtype", None) in ("float64", "complex128") for x in [*inputs, *results]):
        # A context would come too late: `jax.jit` rounds its arguments before the function sees them.
        jax.config.update("jax_enable_x64", True)

    def function(*arguments: Any) -> Any:
        if len(arguments) != len(inputs):
            raise TypeError(f"Expected {len(inputs)} arguments, for {inputs}, but got {len(arguments)}.")
        with numpy_semantics():
            values = [_argument(x, arguments[i], i, i in static) for i, x in enumerate(inputs)]
            values += [_as_key(v) if is_generator(x) else v for x, v in zip(shared, frozen, strict=True)]
            trace = Trace(standalone=True, hook=on_check)
            found = _surface_failure(trace, graph, trace.run(graph, values))
        return found[0] if returns_one else found

    function.static_argnums = static  # type: ignore[attr-defined]
    return function


def _prepare(inputs: list[Variable], outputs: list[Variable], rewrites: RewriteDatabaseQuery) -> Graph:
    fresh = [variable.type(name=variable.name) for variable in inputs]
    for old, new in zip(inputs, fresh, strict=True):
        new.tag = copy.copy(old.tag)
    copies = clone_get_equiv(inputs, outputs, memo=dict(zip(inputs, fresh, strict=True)))
    fgraph = FunctionGraph(fresh, [copies[x] for x in outputs], clone=False)
    rewrite_for_tracing(fgraph, rewrites)
    return Graph.lowered(fgraph.inputs, fgraph.outputs)


def _as_key(value: Any) -> jax.Array:
    if isinstance(value, jax.Array | np.ndarray):
        is_typed = dtypes.is_key(value.dtype)
        return jnp.asarray(value) if is_typed else jax.random.wrap_key_data(jnp.asarray(value))
    return wrap_key(key_words(as_generator(value)))


def _argument(variable: Variable, value: Any, position: int, static: bool) -> Value:
    """An argument as the value of its input, checked against the input's type."""
    name = f"Input {variable.name!r} (argument {position})" if variable.name else f"Argument {position}"
    has_tracer = any(map(is_traced, jax.tree.leaves(value)))
    if static and has_tracer:
        raise TracedStructureError(
            f"{name} decides a shape, so it must be concrete, but it is traced. Close over it, or use "
            f"jax.jit(f, static_argnums=f.static_argnums); do not differentiate or map over it."
        )
    if is_generator(variable):
        return _as_key(value)
    if not is_array(variable):
        return variable.type.filter(value)
    array = jnp.asarray(value) if has_tracer else np.asarray(value)
    declared = variable.type.shape
    if not fits_shape(array.shape, declared):
        raise TypeError(f"{name} must have shape {declared}, but it has shape {array.shape}.")
    converted = cast(array, variable.type.dtype)
    if dtypes.is_integral(converted.dtype) and is_concrete(array):
        lossy = not np.array_equal(converted, array)
    else:
        # Bools and integers count as one kind. NumPy files bfloat16 under "V".
        given, wanted = ("biufc".index(x.dtype.kind.replace("V", "f")) for x in (array, converted))
        lossy = given > max(wanted, 2)
    if lossy:
        raise TypeError(
            f"{name} must be {converted.dtype}, which cannot hold the {array.dtype} values given."
        )
    # Concrete integers stay with NumPy, so that indices and bounds made from them are known while tracing.
    return converted if static or not is_inexact(variable) else jnp.asarray(converted)


def _surface_failure(trace: Trace, graph: Graph, results: list[Value]) -> list[Value]:
    """Raise a failed check's error if it is known now. Otherwise make the results show it when they run."""

    def raise_if_failed(status: np.ndarray) -> np.ndarray:
        if (first := np.max(status, initial=PASSED)) != PASSED:
            raise copy.copy(trace.failures[first - 1][1]())
        return np.ones(np.shape(status), bool)

    def guarded(result: Value) -> Value:
        if not is_traced(trace.status):
            return jnp.asarray(result)
        if dtypes.is_inexact(result.dtype):  # A factor, so that derivatives become NaN too.
            return result * jnp.where(trace.status == PASSED, 1, np.nan).astype(result.dtype)
        flag = jax.ShapeDtypeStruct((), bool)
        passed = jax.lax.cond(
            trace.status == PASSED,
            lambda _: np.True_,
            lambda status: jax.pure_callback(raise_if_failed, flag, status, vmap_method="broadcast_all"),
            trace.status,
        )
        return jnp.where(passed, result, jnp.zeros_like(result))

    if not is_traced(trace.status):
        raise_if_failed(np.asarray(trace.status))
    return [guarded(r) if is_array(x) else r for x, r in zip(graph.outputs, results, strict=True)]
