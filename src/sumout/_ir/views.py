"""One view each of calls, loops and branches, and the re-binding of an equation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn

from sumout._ir.primitives import CALLS, PLAIN_CALLS


def call_body(eqn: JaxprEqn) -> Jaxpr | None:
    """The body of a call that can be inlined without changing values or derivatives."""
    name = eqn.primitive.name
    return eqn.params[CALLS[name]] if name in PLAIN_CALLS else None


def custom_body(eqn: JaxprEqn) -> Jaxpr:
    """The primal body of a `custom_jvp` or `custom_vjp` call."""
    return eqn.params["call_jaxpr"]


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


class Cond(NamedTuple):
    """The first operand picks a branch; `by_platform` says that lowering picks it instead."""

    branches: Sequence[Jaxpr]
    by_platform: bool


def cond_view(params: dict[str, Any]) -> Cond:
    return Cond(params["branches"], params.get("branches_platforms") is not None)


def platform_branch(eqn: JaxprEqn) -> Jaxpr | None:
    """The branch that this machine would run, if the equation is a choice by platform."""
    if eqn.primitive.name != "cond" or not cond_view(eqn.params).by_platform:
        return None
    here = {"cuda", "rocm"} if jax.default_backend() == "gpu" else {jax.default_backend()}
    named = [i for i, names in enumerate(eqn.params["branches_platforms"]) if here & set(names or ())]
    return eqn.params["branches"][named[0] if named else -1]


def loop_or_branch_bodies(eqn: JaxprEqn) -> Sequence[Jaxpr]:
    """A scan's body, or a cond's branches."""
    if eqn.primitive.name == "scan":
        return [eqn.params["jaxpr"]]
    return eqn.params["branches"] if eqn.primitive.name == "cond" else []


def bind(eqn: JaxprEqn, values: Sequence[Any]) -> list[Any]:
    """Apply the equation's primitive, keeping its source line and context."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack), eqn.ctx.manager:
        result = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]
