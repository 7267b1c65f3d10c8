"""Primitives that JAX expands late, such as `custom_root` and `searchsorted`. They show no jaxpr."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.hijax import HiPrim
from jax.extend.core import Primitive

from sumout._jaxpr.trace import Handler, Params, call_with

type _Function = Callable[..., Sequence[Any]]


def expansion(primitive: Primitive, params: Params) -> _Function | None:
    """A function that computes the primitive's values, without the primitive's own derivative."""
    if primitive.name != "call_hi_primitive":
        return None
    operation = params["_prim"]
    if any(aval.is_high for aval in (*operation.in_avals_flat, *operation.out_avals_flat)):
        return None
    return functools.partial(primitive.to_lojax, **params)


def call_expanded(handler: Handler, primitive: Primitive, values: list[Any], params: Params) -> Any:
    """Run the `expansion` under `handler`, and keep the primitive's own derivative rule."""
    kind = type(params["_prim"]).__name__
    if kind == "_RootLinearMap":
        return primitive.to_lojax(*values, _prim=_with_handled_functions(handler, params["_prim"]))
    if kind == "CustomRoot":  # The implicit derivative must be that of the handled equation.
        return _differentiable(primitive, _with_handled_functions(handler, params["_prim"]))(*values)
    return call_with(handler, _differentiable(primitive, params["_prim"]), *values)


def _with_handled_functions(handler: Handler, operation: Any) -> Any:
    functions = {name: value for name, value in operation.params.items() if callable(value)}
    handled = {name: functools.partial(call_with, handler, fun) for name, fun in functions.items()}
    operation = copy.copy(operation)
    vars(operation).update(handled, params=operation.params | handled)
    return operation


def _differentiable(primitive: Primitive, operation: Any) -> _Function:
    def expanded(*values: Any) -> list[Any]:
        return list(primitive.to_lojax(*values, _prim=operation))

    def original(*values: Any) -> list[Any]:
        return list(primitive.bind(*values, _prim=operation))

    if type(operation).jvp is not HiPrim.jvp:
        forward = jax.custom_jvp(expanded)
        forward.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
        return forward
    reverse = jax.custom_vjp(expanded)
    reverse.defvjp(lambda *values: jax.vjp(original, *values), lambda pull_back, grads: pull_back(grads))
    return reverse
