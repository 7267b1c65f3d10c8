"""`callback_transform` and `rewrite`."""

import difflib
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Primitive, primitives
from jax.interpreters import ad, batching

from sumout import dtypes
from sumout._debug.intercept import guards
from sumout._debug.intercept.arguments import call_on_arrays
from sumout._debug.replay import bodies, late, trace
from sumout._debug.replay.trace import Handler, Params
from sumout._ir.compare import same_program
from sumout._ir.views import expansion


def callback_transform[**P, R](
    fun: Callable[P, R], callback: Handler, strip_calls: bool = False
) -> Callable[P, R]:
    """Call `callback(primitive, values, params)` in place of every array primitive of `fun`.

    Calls, loops, branches, solves and custom derivatives are entered and kept; the callback sees the
    primitives within them, as tracers. Floats and NumPy arrays among the arguments reach `fun` as JAX arrays.

    Args:
        fun: Any function that uses JAX. It may branch on values wherever it could unwrapped.
        callback: Returns the primitive's result, or a sequence of them if `primitive.multiple_results`.
            `primitive.bind(*values, **params)` changes nothing. Its own JAX calls are not intercepted.
        strip_calls: Inline `jit` and `checkpoint` calls.

    Returns:
        A function with the arguments of `fun`, and results of the same shapes and dtypes.

    Raises:
        TypeError: If `fun` or `callback` is no function.

    Examples:
        >>> import jax.numpy as jnp, sumout
        >>> def show(primitive, values, params):
        ...     print(primitive.name)
        ...     return primitive.bind(*values, **params)
        >>> result = sumout.callback_transform(lambda x: jnp.sin(jnp.exp(x)), show)(1.0)
        exp
        sin
    """
    guards.require_traceable(fun, "The function")
    guards.require_function(callback, "The callback")
    return _intercepted(fun, _Interceptor(callback, strip_calls))


def rewrite[**P, R](fun: Callable[P, R], rules: Mapping[Any, Callable[..., Any]]) -> Callable[P, R]:
    """Replace primitives of `fun`, wherever they are nested.

    Floats and NumPy arrays among the arguments reach `fun` as JAX arrays.

    Args:
        fun: Any function that uses JAX.
        rules: Maps a primitive (`lax.sin_p`) or its name (`"sin"`) to `rule(*values, **params)`. A rule for
            a call or a loop gets it with its bodies already rewritten.

    Returns:
        A function with the arguments of `fun`, and results of the same shapes and dtypes.

    Raises:
        TypeError: If `fun` or a rule is no function.

    Examples:
        >>> import sumout
        >>> float(sumout.rewrite(lambda x: x * 5.0, {"mul": lambda a, b, **_: a + b})(3.0))
        8.0
    """
    guards.require_traceable(fun, "The function")
    table = _checked_rules(rules)

    def apply(primitive: Primitive, values: list[Any], params: Params) -> Any:
        rule = table.get(primitive) or table.get(primitive.name) or primitive.bind
        return rule(*values, **params)

    return _intercepted(fun, _Interceptor(apply, strip_calls=False, also_calls=table))


def _intercepted[**P, R](fun: Callable[P, R], interceptor: Handler) -> Callable[P, R]:
    @guards.named_like(fun)
    def intercepted(*args: P.args, **kwargs: P.kwargs) -> R:
        with guards.reporting_compiled_calls():
            return call_on_arrays(interceptor, fun, args, kwargs)

    return intercepted


class _Interceptor:
    """A handler that enters bodies, and gives `callback` the array primitives and those in `also_calls`."""

    def __init__(self, callback: Handler, strip_calls: bool, also_calls: Container[Any] = ()) -> None:
        self._callback, self._strip_calls, self._also_calls = callback, strip_calls, also_calls
        self._last_bodies: weakref.WeakKeyDictionary[Jaxpr, Jaxpr] = weakref.WeakKeyDictionary()

    def __call__(self, primitive: Primitive, values: list[Any], params: Params) -> Any:
        wanted = primitive in self._also_calls or primitive.name in self._also_calls
        if trace.has_python_bodies(params):
            params = trace.handle_python_bodies(self, params)
            return (self._callback if wanted else trace.bind)(primitive, values, params)
        if bodies.has_body(primitive, params):
            inlined = bodies.body_to_inline(primitive, params, strip_calls=self._strip_calls)
            if inlined is not None:
                return trace.call_with(self, bodies.evaluate, inlined, values)
            if expansion(primitive, params) is not None and not wanted:
                return late.call_expanded(self, primitive, values, params)
            replaced = bodies.replace_bodies(primitive, values, params, self._replace, self)
            if replaced is not None:
                values, params = replaced
                if not (wanted or bodies.is_combiner(primitive)):
                    return primitive.bind(*values, **params)
            elif not wanted:
                guards.report_unentered(primitive.name)
        expected, _ = primitive.abstract_eval(*map(jax.typeof, values), **params)
        return _checked_result(primitive, self._callback(primitive, values, params), expected)

    def _replace(self, body: Jaxpr) -> tuple[Jaxpr, list[Any]]:
        """The body under the callback. An equal earlier body is reused, to spare a compilation."""
        new, extra = bodies.retrace(body, self)
        if same_program(new, body):
            return body, extra
        last = self._last_bodies.get(body)
        if last is not None and same_program(new, last, ignore_rules=True):
            return last, extra
        self._last_bodies[body] = new
        return new, extra


def _checked_result(primitive: Primitive, result: Any, expected: Any) -> Any:
    several = isinstance(result, list | tuple)
    if not primitive.multiple_results:
        if several:
            raise TypeError(
                f"`{primitive}` has one result, but its rule returned a sequence of {len(result)}. "
                "Return the array itself."
            )
        return _checked_array(primitive, result, expected)
    if result is None and not expected:
        return []
    if not several or len(result) != len(expected):
        got = len(result) if several else f"a value of type {type(result).__name__}"
        raise TypeError(
            f"The rule for `{primitive}` must return a sequence of {len(expected)} results, "
            f"but returned {got}."
        )
    return [_checked_array(primitive, x, aval) for x, aval in zip(result, expected, strict=True)]


def _checked_array(primitive: Primitive, result: Any, expected: Any) -> Any:
    """A rule's result as a JAX array of the `expected` type. Only a weak dtype is converted."""
    if not isinstance(expected, jax.core.ShapedArray):
        return result
    wanted = f"`{primitive}` must return {_describe(expected)}"
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"The rule for {wanted}, but returned a value of type {type(result).__name__}.")
    got = jax.typeof(result)
    if got == expected and isinstance(result, jax.Array):
        return result
    if got.weak_type and (got.dtype != expected.dtype or not expected.weak_type):
        result = dtypes.convert(result, hint=expected.dtype)
        got = jax.typeof(result)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        wrong = "shape" if got.shape != expected.shape else "dtype"
        raise TypeError(f"The rule for {wanted}, but returned {_describe(got)}: the {wrong} differs.")
    if missing := expected.mat.varying - got.mat.varying:
        return jax.lax.pcast(result, tuple(missing), to="varying")
    return result if expected.dtype == jax.dtypes.float0 else jax.numpy.asarray(result)


def _describe(aval: Any) -> str:
    return f"an array of shape {aval.shape} and dtype {aval.dtype}"


def _checked_rules(rules: Any) -> dict[Any, Callable[..., Any]]:
    if not isinstance(rules, Mapping):
        raise TypeError(f"The rules must be a dict from primitives to functions, not {type(rules).__name__}.")
    for key, rule in rules.items():
        if isinstance(key, str):
            _warn_if_unknown(key)
        elif not isinstance(key, Primitive):
            raise TypeError(
                f"A rule's key must be a primitive, such as `jax.lax.sin_p`, or its name, but got {key!r}."
            )
        elif key.name in rules:
            raise ValueError(f"There are two rules for `{key}`, by object and by name. Remove one.")
        guards.require_function(rule, f"The rule for `{key}`")
    return dict(rules)


def _warn_if_unknown(name: str) -> None:
    """JAX keeps no list of primitives, so a name that is in none of its tables may still be right."""
    found = [*vars(primitives).values(), *ad.primitive_jvps, *batching.fancy_primitive_batchers]
    known = {"shard_map", *(item.name for item in found if isinstance(item, Primitive))}
    if name not in known and (close := difflib.get_close_matches(name, known)):
        guards.warn(f"JAX has no primitive called {name!r}. The closest are: {', '.join(close)}.")
