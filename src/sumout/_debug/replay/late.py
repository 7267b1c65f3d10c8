"""Primitives that JAX expands late, such as `custom_root` and `searchsorted`. They show no jaxpr."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.hijax import HiPrim
from jax.extend.core import Primitive

from sumout._debug.replay.trace import Handler, Params, call_with

type _Function = Callable[..., Sequence[Any]]


def call_expanded(handler: Handler, primitive: Primitive, values: list[Any], params: Params) -> Any:
    """Run the `expansion` under `handler`, and keep the primitive's own derivative rule."""
    operation = params["_prim"]
    kind = type(operation).__name__
    if kind in ("CustomRoot", "_RootLinearMap"):  # The implicit derivative is that of the handled equation.
        operation = _with_handled_functions(handler, operation)
        expanded = functools.partial(primitive.to_lojax, _prim=operation)
    else:
        expanded = functools.partial(call_with, handler, primitive.to_lojax, _prim=operation)
    if kind == "_RootLinearMap":
        return expanded(*values)
    return _with_derivative_of(primitive, operation, lambda *operands: list(expanded(*operands)))(*values)


def _with_handled_functions(handler: Handler, operation: Any) -> Any:
    functions = {name: value for name, value in operation.params.items() if callable(value)}
    handled = {name: functools.partial(call_with, handler, fun) for name, fun in functions.items()}
    operation = copy.copy(operation)
    vars(operation).update(handled, params=operation.params | handled)
    return operation


def _with_derivative_of(primitive: Primitive, operation: Any, fun: _Function) -> _Function:
    def original(*values: Any) -> list[Any]:
        return list(primitive.bind(*values, _prim=operation))

    if type(operation).jvp is not HiPrim.jvp:
        forward = jax.custom_jvp(fun)
        forward.defjvp(lambda values, tangents: (forward(*values), jax.jvp(original, values, tangents)[1]))
        return forward
    reverse = jax.custom_vjp(fun)
    reverse.defvjp(
        lambda *values: (reverse(*values), jax.vjp(original, *values)[1]),
        lambda pull_back, grads: pull_back(grads),
    )
    return reverse
