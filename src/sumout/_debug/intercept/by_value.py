"""`find_by_value`: stop at the first primitive whose result holds a value."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from sumout import dtypes
from sumout._debug.intercept import guards
from sumout._debug.intercept.arguments import call_on_arrays
from sumout._debug.intercept.transcript import Transcript
from sumout._debug.replay import bodies, trace, walk
from sumout._debug.replay.trace import Params
from sumout._debug.replay.walk import NEVER, Place, Record, Sites
from sumout._ir.primitives import CUSTOM_DERIVATIVES
from sumout.errors import FoundValue

type _Queries = tuple[int | float | complex, ...]


def find_by_value[**P, R](fun: Callable[P, R], queries: Any) -> Callable[P, R]:
    """Make `fun` raise `FoundValue` at the first primitive whose result holds one of `queries`.

    Jitted code and loops are searched too. Harmless values count: to find only a NaN that reaches the
    output, use `find_nan`.

    Args:
        fun: Any function that uses JAX.
        queries: A number or a tuple of numbers. A number is rounded to each floating result's precision,
            and must equal an integer result exactly. `inf` finds both infinities, `-inf` the negative one.

    Returns:
        A function with the arguments and the result of `fun`.

    Raises:
        FoundValue: From that function, with the primitive, its line and the element.

    Examples:
        >>> import jax.numpy as jnp, numpy as np, sumout
        >>> try:
        ...     sumout.find_by_value(lambda x: jnp.exp(-1 / x), np.inf)(np.array([2.0, 0.0]))
        ... except sumout.FoundValue as found:
        ...     print(found.primitive, found.element)
        div (1,)
    """
    guards.require_traceable(fun, "The function")
    checked = _checked_queries(queries)

    @guards.named_like(fun)
    def searched(*args: P.args, **kwargs: P.kwargs) -> R:
        search = _ValueFinder(checked)
        with guards.reporting_compiled_calls():
            result = call_on_arrays(search, fun, args, kwargs)
        return search.finish(result)

    return searched


def _checked_queries(queries: Any) -> _Queries:
    numbers: list[Any] = []
    for query in queries if isinstance(queries, tuple | list) else [queries]:
        if isinstance(query, np.ndarray | np.generic | jax.Array) and not query.shape:
            query = query.item() if dtypes.is_numeric(query.dtype) and not trace.is_traced(query) else query
        if isinstance(query, bool) or not isinstance(query, int | float | complex):
            raise TypeError(
                f"Malformed query {query!r}: a query is NaN, infinity, a number, or a flat tuple of these."
            )
        query = query.real if query.imag == 0 else query
        numbers += [math.inf, -math.inf] if query == math.inf else [math.nan] if query != query else [query]
    if not numbers:
        raise ValueError("Malformed query: it is empty. Give NaN, infinity, a number, or a tuple of these.")
    return tuple(numbers)


def _matches(array: Any, query: Any) -> Any:
    """Which elements equal the query, or None if the array's dtype cannot hold it."""
    aval = jax.typeof(array)
    if not isinstance(aval, jax.core.ShapedArray) or not aval.size:
        return None
    if query.imag and not dtypes.is_complex(aval.dtype):
        return None
    if dtypes.is_inexact(aval.dtype):
        if query != query:
            return jnp.isnan(array)
        if abs(query) == math.inf:
            return (jnp.real(array) == query) | (jnp.imag(array) == query)
        if abs(query) > float(jnp.finfo(aval.dtype).max):
            return None
        rounded = np.asarray(query * 1.0, aval.dtype)
        return array == rounded if rounded != 0 or query == 0 else None
    if dtypes.is_integer(aval.dtype):
        limits = jnp.iinfo(aval.dtype)
        if limits.min <= query <= limits.max and query == int(query):
            return array == np.asarray(int(query), aval.dtype)
    return None


class _Matcher(walk.Walker):
    """Records the first result that holds a query. The clock stops there."""

    def __init__(self, queries: _Queries) -> None:
        super().__init__()
        self._queries = queries

    def observe(
        self, place: Place, operands: list[Any], results: list[Any], record: Record
    ) -> tuple[list[Any], Record]:
        for result in results:
            for query in self._queries:
                if (matches := _matches(result, query)) is None:
                    continue
                first = jnp.where(matches.ravel(), lax.iota(np.int32, matches.size), NEVER).min()
                element = jnp.where(record.is_hit, record.element, first)
                record = self.mark(place, operands, result, first != NEVER, record, label=query)
                clock = record.clock + np.int32(place.tick) * ~record.is_hit
                record = record._replace(element=element, clock=clock)
        return results, record


def _search_body(eqn: JaxprEqn, queries: _Queries, refs: tuple[bool, ...], operands: list[Any]) -> Any:
    matcher = _Matcher(queries)
    _, record = matcher.equation(eqn, walk.restore(operands, refs), Record())
    return record, matcher.sites


def _search_results(eqn: JaxprEqn, queries: _Queries, results: list[Any]) -> Any:
    matcher = _Matcher(queries)
    _, record = matcher.observe(Place((eqn,)), [], results, Record())
    return record, matcher.sites


@jax.custom_batching.custom_vmap
def _first_lane(record: Record) -> Record:
    """Under `vmap`, the record of the lane that was hit first."""
    return record


@_first_lane.def_vmap
def _pick_first_lane(size: int, batched: Any, record: Record) -> Any:
    lanes = jax.tree.map(lambda x, has: x if has else lax.broadcast(x, (size,)), record, batched[0])
    return _first_lane(lanes.earliest()), jax.tree.map(lambda _: False, record)


class _ValueFinder:
    """The handler for one call."""

    def __init__(self, queries: _Queries) -> None:
        self._queries = queries
        self._pending: list[tuple[Record, Callable[[Record], NoReturn]]] = []

    def __call__(self, primitive: Primitive, values: list[Any], params: Params) -> Any:
        if primitive.name in CUSTOM_DERIVATIVES:
            return self._custom_derivative(primitive, values, params)
        if trace.has_python_bodies(params) or bodies.has_body(primitive, params):
            return self._with_body(primitive, values, params)
        result = primitive.bind(*values, **params)
        if arrays := [x for x in trace.results_of(primitive, result) if isinstance(x, jax.Array)]:
            eqn, _ = walk.as_equation(primitive, values, params)
            arrays, _ = walk.snapshot(arrays)
            self._check(*walk.compiled(_search_results, eqn, self._queries)(_constant(arrays)))
        return result

    def _with_body(self, primitive: Primitive, values: list[Any], params: Params) -> Any:
        """Search before running, since a loop that meets a NaN may never end."""
        transcript = Transcript()
        if not trace.is_traced(values):
            primitive, values, params = transcript.install(primitive, values, params)
        elif bodies.reads_the_outside(params):
            guards.warn("Under a transformation, find_by_value calls each nested io_callback twice.")
        eqn, operands = walk.as_equation(primitive, values, params)
        operands, refs = walk.snapshot(operands)
        self._check(*walk.compiled(_search_body, eqn, self._queries, refs)(_constant(operands)))
        transcript.rewind()
        return primitive.bind(*values, **params)

    def _custom_derivative(self, primitive: Primitive, values: list[Any], params: Params) -> Any:
        results = trace.call_with(self, trace.primal_function(params), *_constant(values))
        if not trace.is_traced((values, results)):
            return results
        trace.forget_primal_call(params)  # A transformation outside needs the rule.
        return primitive.bind(*values, **params)

    def _check(self, record: Record, sites: Sites) -> None:
        """Raise for a hit. A traced record, and any hit after one, waits for `finish`."""
        for name in sites.unentered:
            guards.report_unentered(name)
        if not sites.numbered:
            return
        if trace.is_traced(record):
            record = _first_lane(record)
        if trace.is_traced(record) or (self._pending and np.asarray(record.site) >= 0):
            self._pending.append((record, functools.partial(_raise, sites, trace.current_source())))
        elif np.asarray(record.site) >= 0:
            _raise(sites, trace.current_source(), record)

    def finish[R](self, result: R) -> R:
        """Under an outer `jit` no value is known yet, so the result is made to wait for a check."""
        if not self._pending:
            return result
        records, raisers = zip(*self._pending, strict=True)

        def check(records: Any) -> Any:
            for record, raiser in zip(records, raisers, strict=True):
                if np.asarray(record.site) >= 0:
                    raiser(record)
            return np.True_

        passed = jax.pure_callback(check, jax.ShapeDtypeStruct((), bool), records)
        return jax.tree.map(
            lambda x: lax.select(passed, x, jnp.zeros_like(x)) if trace.is_traced(x) else x, result
        )


def _constant(values: list[Any]) -> list[Any]:
    return [lax.stop_gradient(x) if trace.is_traced(x) and not walk.is_ref(x) else x for x in values]


def _raise(sites: Sites, caller: Any, record: Record) -> NoReturn:
    site = sites.numbered[int(record.site)]
    filename, lineno = site.line(caller, skip_libraries=True) or (None, None)
    raise FoundValue(
        site.label,
        site.equations[-1].primitive.name,
        filename,
        lineno,
        site.iteration(record),
        site.index(record.element),
    )
