"""The body and the derivative of a primitive that carries its own rule, as programs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from sumout import dtypes
from sumout._ir.program import Program, Step, flatten, substituted, trace
from sumout._ir.views import primal_call


def body_of(step: Step) -> tuple[Program, Sequence[int]] | None:
    """A program for the step's values, and the positions of the operands that it takes."""
    found = primal_call(step.eqn, step.operand_types)
    return None if found is None else (flatten(found[0]), found[1])


def custom_body(step: Step) -> Program:
    """The body of a `custom_jvp` or a `custom_vjp`, which takes all the operands."""
    return flatten(step.eqn.params["call_jaxpr"])


def is_xlogy(step: Step) -> bool:
    """Whether this is JAX's `xlogy` or `xlog1py`, whose rule gives the derivative of its body."""
    if step.name != "custom_jvp_call":
        return False
    source = step.eqn.params["call_jaxpr"].debug_info
    return (
        source.func_name in ("xlogy", "xlog1py")
        and Path(jax.__file__).parent in Path(source.func_filename or "").parents
    )


def linear_system[T](step: Step, operands: Sequence[T]) -> tuple[Program, Sequence[T], Sequence[T]]:
    """For a linear solve: the matrix as a function, its leading operands, and the right-hand sides."""
    counts = step.eqn.params["const_lengths"]
    return flatten(step.eqn.params["jaxprs"].matvec), operands[: counts.matvec], operands[sum(counts) :]


def differentiable_operands(step: Step) -> list[int]:
    """The positions of the inexact operands, except those that a custom derivative closes over."""
    first = step.eqn.params.get("num_consts", 0)
    return [i for i, kind in enumerate(step.operand_types) if i >= first and dtypes.is_inexact(kind.dtype)]


def inexact_results(step: Step) -> list[int]:
    return [i for i, kind in enumerate(step.result_types) if dtypes.is_inexact(kind.dtype)]


def tangent_program(step: Step, active: Sequence[int]) -> Program:
    """The step's JVP: (all operands, tangents of the `active` ones) -> tangents of the inexact results."""
    count = len(step.inputs)

    def of_active(operands: Sequence[Any]) -> Callable[..., list[Any]]:
        def call(*values: Any) -> list[Any]:
            results = step.bind(*substituted(operands, active, values))
            return [results[i] for i in inexact_results(step)]

        return call

    def forward(*values: Any) -> list[Any]:
        return jax.jvp(of_active(values[:count]), [values[i] for i in active], list(values[count:]))[1]

    def transposed_backward(*values: Any) -> list[Any]:
        results, pull = jax.vjp(of_active(values[:count]), *(values[i] for i in active))
        return jax.linear_transpose(pull, results)(values[count:])[0]

    kinds = [*step.operand_types, *(step.operand_types[i] for i in active)]
    return trace(transposed_backward if step.name == "custom_vjp_call" else forward, kinds)


def tangents_if_linear(step: Step, active: Sequence[int]) -> Program | None:
    """`tangent_program`, or None if the rule fails or is a backward rule that is not linear."""
    try:
        return tangent_program(step, active)
    except Exception:  # JAX raises it again if a derivative is ever asked for.
        return None
