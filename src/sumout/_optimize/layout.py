"""Run the program for the tables in the forms that XLA's CPU backend compiles best.

XLA hands a reduction, with the arithmetic that feeds it, to a library that makes a pass over memory for each
operation. Its own loops do all that arithmetic in one pass, so it pays to keep the two apart.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sumout._base.arrays import MAX_WRITTEN_OUT, MIN_TUNED, REGISTER, Array, Shape, folded, reshape
from sumout._ir.primitives import ELEMENTWISE
from sumout._ir.program import Program, Step

_SHORT_REDUCTIONS = {"reduce_sum": lax.add, "reduce_max": lax.max}


def laid_out_for_cpu(program: Program) -> Callable[..., list[Array]]:
    if jax.default_backend() != "cpu":
        return program
    return lambda *inputs: program.walk(inputs, lambda value: value, _bind)


def _bind(step: Step, values: list[Array]) -> list[Array]:
    if not any(map(_is_float_array, values)):
        return step.bind(*values)
    first, result = values[0], step.result_types[0]
    if step.name == "exp" and result.size >= MIN_TUNED and _ends_short(result.shape):
        return [step.bind(lax.optimization_barrier(first.ravel()))[0].reshape(result.shape)]
    if step.name in ELEMENTWISE and result.size >= MIN_TUNED:
        values = [
            _widened(x, result.shape) if _is_float_array(x) and x.size < result.size else x for x in values
        ]
    elif step.name == "broadcast_in_dim" and result.size >= max(MIN_TUNED, first.size + 1):
        added = set(range(result.ndim)) - set(step.eqn.params["broadcast_dimensions"])
        return [_widened(lax.expand_dims(first, sorted(added)), result.shape)]
    elif step.name in _SHORT_REDUCTIONS and MIN_TUNED <= first.size <= MAX_WRITTEN_OUT * result.size:
        return [_written_out(step, first)]
    return step.bind(*values)


def _ends_short(shape: Shape) -> bool:
    """Whether the last axis leaves much of a vector register empty."""
    last = [size for size in shape if size > 1][-1]
    return last < MAX_WRITTEN_OUT and last % REGISTER > 0


def _is_float_array(value: Array) -> bool:
    """Narrower floats are left alone: they round differently when added in another order."""
    return isinstance(value, jax.Array) and value.dtype in (jnp.float32, jnp.float64)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _widened(values: Array, shape: Shape) -> Array:
    """A broadcast whose transpose is a sum written out, or reduces an array that is already in memory."""
    return jnp.broadcast_to(values, shape)


@_widened.defjvp
def _widened_jvp(shape: Shape, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (derivative,) = tangents
    if math.prod(shape) > MAX_WRITTEN_OUT * derivative.size:
        derivative = lax.optimization_barrier(jnp.broadcast_to(derivative, shape))
    for axis, size in enumerate(shape):
        if derivative.shape[axis] < size:
            derivative = lax.concatenate([derivative] * size, axis)
    return _widened(primals[0], shape), derivative


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _written_out(step: Step, values: Array) -> Array:
    kept = tuple(1 if axis in step.eqn.params["axes"] else n for axis, n in enumerate(values.shape))
    total = reshape(folded(_SHORT_REDUCTIONS[step.name], kept, values), step.result_types[0].shape)
    return lax.optimization_barrier(total)  # Or XLA may repeat the reduction for each entry that reads it.


@_written_out.defjvp
def _written_out_jvp(step: Step, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _written_out(step, *primals), jax.jvp(step.bind, primals, tangents)[1][0]
