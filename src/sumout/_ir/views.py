"""Read the bodies of calls, loops and branches out of their equations, and bind an equation again."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from sumout._ir.primitives import CALLS, PLAIN_CALLS


def call_body(eqn: JaxprEqn) -> Jaxpr | None:
    """The body of a call that can be inlined without changing values or derivatives."""
    name = eqn.primitive.name
    return eqn.params[CALLS[name]] if name in PLAIN_CALLS else None


def expansion(primitive: Primitive, params: dict[str, Any]) -> Callable[..., Sequence[Any]] | None:
    """For a primitive that JAX expands late, such as `custom_root`: its values, without its derivative."""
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


class Scan(NamedTuple):
    """The body maps (consts, carry, x) to (carry, y)."""

    body: Jaxpr
    length: int
    reverse: bool
    num_consts: int
    num_carry: int

    def split_inputs[T](self, values: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Consts, carry and xs."""
        end = self.num_consts + self.num_carry
        return list(values[: self.num_consts]), list(values[self.num_consts : end]), list(values[end:])


def scan_view(params: dict[str, Any]) -> Scan:
    consts, carry, _ = params["ft_in"].unpack()
    return Scan(params["jaxpr"], params["length"], params["reverse"], len(consts), len(carry))


class While(NamedTuple):
    """The predicate takes (its consts, carry) and the body (its consts, carry)."""

    predicate: Jaxpr
    body: Jaxpr
    num_predicate_consts: int
    num_body_consts: int

    def split_inputs[T](self, values: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The predicate's consts, the body's consts and the carry."""
        middle, end = self.num_predicate_consts, self.num_predicate_consts + self.num_body_consts
        return list(values[:middle]), list(values[middle:end]), list(values[end:])


def while_view(params: dict[str, Any]) -> While:
    return While(params["cond_jaxpr"], params["body_jaxpr"], params["cond_nconsts"], params["body_nconsts"])


def platform_branch(eqn: JaxprEqn) -> Jaxpr | None:
    """The branch that this machine would run, if the equation is a choice by platform."""
    if eqn.primitive.name != "cond" or eqn.params.get("branches_platforms") is None:
        return None
    here = {"cuda", "rocm"} if jax.default_backend() == "gpu" else {jax.default_backend()}
    named = [i for i, names in enumerate(eqn.params["branches_platforms"]) if here & set(names or ())]
    return eqn.params["branches"][named[0] if named else -1]


def loop_or_branch_bodies(eqn: JaxprEqn) -> Sequence[Jaxpr]:
    """A scan's body, or a cond's branches."""
    if eqn.primitive.name == "scan":
        return [eqn.params["jaxpr"]]
    return eqn.params["branches"] if eqn.primitive.name == "cond" else []


def at_source(eqn: JaxprEqn) -> AbstractContextManager:
    """Within this, new equations carry this one's source line and scopes."""
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes)


def bind(eqn: JaxprEqn, values: Sequence[Any]) -> list[Any]:
    """Apply the equation's primitive to other operands. The results are a list, even if there is one."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]
