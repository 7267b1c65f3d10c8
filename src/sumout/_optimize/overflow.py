"""Primitives that pass no derivative through a result that is constant nearby, or that counts for nothing.

A result that has overflowed or underflowed is the same at all nearby operands. Nothing is dropped at a pole,
such as that of `sqrt` at zero: there the derivative stays infinite or NaN.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout import dtypes
from sumout._base.arrays import Array, broadcast, is_known
from sumout._ir import primitives
from sumout._ir.carries import moved_operands
from sumout._ir.program import Step


def varies(value: Array) -> bool:
    return not is_known(value) and dtypes.is_floating(value.dtype)


def constant(value: Array) -> Array:
    return value if is_known(value) else lax.stop_gradient(value)


def frozen(value: Array, where: Array) -> Array:
    """The value, broadcast against the flags, with no derivative where they are set."""
    shape = np.broadcast_shapes(where.shape, value.shape)
    where, value = (x if x.shape == shape else jnp.broadcast_to(x, shape) for x in (where, value))
    return lax.select(where, lax.stop_gradient(value), value)


def past_overflow(step: Step, values: Sequence[Array]) -> list[Array]:
    """The results of a step on real numbers."""
    if step.name == "dot_general":
        (result,) = step.bind(*map(constant, values))
        (finite,) = step.bind(*(jnp.where(jnp.isfinite(x), x, 0) for x in values))
        return [lax.select(lax.is_finite(result), finite, result)]
    is_bounded = step.name in primitives.BOUNDED_DERIVATIVE or moved_operands(step) is not None
    scales = {"mul": values, "div": values[1:]}.get(step.name, ())
    is_scaling = any(is_known(x) and np.isfinite(x).all() and (step.name == "mul" or x.all()) for x in scales)
    if is_bounded or is_scaling or step.name not in primitives.ELEMENTWISE:
        return step.bind(*values)
    if step.name not in primitives.SMOOTH:
        return [_with_poles(step, values)]
    fixed = [constant(x) for x in values]
    (result,) = step.bind(*fixed)
    is_constant = _or_underflowed(~lax.is_finite(result), step.name, fixed, result)
    return step.bind(*(frozen(x, is_constant) if varies(x) else x for x in values))


def _or_underflowed(flags: Array, name: str, operands: Sequence[Array], result: Array) -> Array:
    if name not in primitives.UNDERFLOWING:
        return flags
    return flags | ((result == 0) & ~_any(operands, lambda x: x == 0))


def _any(operands: Sequence[Array], test: Callable[[Array], Array]) -> Array:
    return functools.reduce(jnp.logical_or, map(test, operands))


def _with_poles(step: Step, values: Sequence[Array]) -> Array:
    """Near a pole the derivative can overflow while the result does not. A zero cotangent then cancels it."""
    known = [x if is_known(x) else None for x in values]
    varying = [i for i, x in enumerate(values) if varies(x)]

    def operands(given: dict[int, Array]) -> list[Array]:
        return [given.get(i, x) for i, x in enumerate(known)]

    def call(given: dict[int, Array]) -> Array:
        return step.bind(*operands(given))[0]

    def backward(given: dict[int, Array], cotangent: Array) -> tuple[dict[int, Array | None]]:
        result, pull = jax.vjp(lambda varied: call(given | varied), {i: given[i] for i in varying})
        dropped = ((cotangent == 0) | jnp.isinf(result)) & ~_at_pole(step.name, operands(given))
        dropped |= jnp.isnan(result) | _any(operands(given), jnp.isinf)
        dropped = _or_underflowed(dropped, step.name, operands(given), result)
        return (dict.fromkeys(given) | {i: jnp.where(dropped, 0, x) for i, x in pull(cotangent)[0].items()},)

    guarded = jax.custom_vjp(call)
    guarded.defvjp(lambda given: (call(given), given), backward)
    shape = step.result_types[0].shape
    return guarded({i: broadcast(x, shape) for i, x in enumerate(values) if not is_known(x)})


def _at_pole(name: str, operands: Sequence[Array]) -> Array:
    if name in primitives.POLE_AT_ZERO:
        return operands[1 if name == "div" else 0] == 0
    # Every other pole is at 1, 0 or a negative integer.
    return _any(operands, lambda x: (x <= 1) & (x == jnp.round(x)))
