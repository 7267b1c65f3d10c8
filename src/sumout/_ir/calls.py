"""Primitives whose results are those of a body: calls, solves, and those that JAX expands late."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from sumout._ir.primitives import CALLS


def expansion(primitive: Primitive, params: dict[str, Any]) -> Callable[..., Sequence[Any]] | None:
    """A function that computes the primitive's values, without the primitive's own derivative."""
    if primitive.name != "call_hi_primitive":
        return None
    operation = params["_prim"]
    if any(aval.is_high for aval in (*operation.in_avals_flat, *operation.out_avals_flat)):
        return None
    return functools.partial(primitive.to_lojax, **params)


def primal_call(eqn: JaxprEqn, avals: Sequence[Any]) -> tuple[Jaxpr, Sequence[int]] | None:
    """A body that computes the equation's values, and the positions of the operands that it takes."""
    name, params, everything = eqn.primitive.name, eqn.params, range(len(avals))
    if name in CALLS:
        return params[CALLS[name]], everything
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        return params["jaxprs"].solve, [*range(start, start + lengths.solve), *everything[sum(lengths) :]]
    if (expand := expansion(eqn.primitive, params)) is not None:
        return jax.make_jaxpr(expand)(*avals), everything
    return None
