"""Element-wise primitives, and their NumPy equivalents: each eager JAX call costs a compilation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout import dtypes
from sumout._ir import rules
from sumout._ir.primitives import CUSTOM_DERIVATIVES, ELEMENTWISE
from sumout._ir.program import Program, Step, eagerly


class Elementwise(NamedTuple):
    """An element-wise function of arrays of one rank, in which axes of size 1 broadcast.

    `device` computes it with JAX, and `host`, if there is one, gives the same result with NumPy.
    """

    host: Callable[..., Any] | None
    device: Callable[..., Any]

    def now(self, *values: Any) -> np.ndarray:
        if self.host is None:
            return eagerly(lambda *operands: [self.device(*operands)], values)[0]
        with np.errstate(all="ignore"):
            return np.asarray(self.host(*values))


def _choose(which: Any, *cases: Any) -> Any:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = np.where(which if which.dtype == bool else which >= i, case, result)
    return result


def _broadcasting(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*values: Any) -> Any:
        shape = np.broadcast_shapes(*(x.shape for x in values))
        return function(*(x if x.shape == shape else jnp.broadcast_to(x, shape) for x in values))

    return call


ADD = Elementwise(np.add, lax.add)
MULTIPLY = Elementwise(np.multiply, lax.mul)
DIVIDE = Elementwise(np.divide, lax.div)
NEGATE = Elementwise(np.negative, lax.neg)
MINIMUM = Elementwise(np.minimum, lax.min)
MAXIMUM = Elementwise(np.maximum, lax.max)
EQUAL = Elementwise(np.equal, lax.eq)
AND = Elementwise(np.bitwise_and, lax.bitwise_and)
NOT = Elementwise(np.invert, lax.bitwise_not)
SELECT = Elementwise(_choose, _broadcasting(lax.select_n))
STOP_GRADIENT = Elementwise(np.asarray, lax.stop_gradient)


def cast_to(dtype: Any) -> Elementwise:
    return Elementwise(lambda x: x.astype(dtype), lambda x: lax.convert_element_type(x, dtype))


_EXACT: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "max": np.maximum, "min": np.minimum, "abs": np.abs, "square": np.square},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"select_n": _choose, "stop_gradient": np.asarray, "copy": np.asarray, "sign": np.sign},
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}
_FLOATING: dict[str, Callable[..., Any]] = {
    **{"div": np.divide, "log": np.log, "log1p": np.log1p, "exp": np.exp, "expm1": np.expm1},
    **{"sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "is_finite": np.isfinite, "tanh": np.tanh},
}


def _host(step: Step) -> Callable[..., Any] | None:
    given, result = [kind.dtype for kind in step.operand_types], step.result_types[0].dtype
    if not all(map(dtypes.is_numpy_real, [*given, result])):
        return None
    from_float = dtypes.is_floating(given[0])
    function = _EXACT.get(step.name) or (_FLOATING.get(step.name) if from_float else None)
    if step.name == "integer_pow" and step.eqn.params["y"] >= 0:
        function = functools.partial(pow, exp=step.eqn.params["y"])
    # NumPy and XLA disagree on floats that do not fit an integer.
    if step.name == "convert_element_type" and not (from_float and dtypes.is_integer(result)):
        function = np.asarray
    if function is None or step.eqn.params.get("out_dtype") is not None:
        return None
    return lambda *values: np.asarray(function(*values)).astype(result, copy=False)


def op_of(step: Step) -> Elementwise:
    def device(*values: Any) -> Any:
        return step.bind(*values)[0]

    if step.name == "convert_element_type" and not dtypes.is_key(step.result_types[0].dtype):
        return Elementwise(_host(step), cast_to(step.result_types[0].dtype).device)
    return Elementwise(
        _host(step), _broadcasting(device) if step.name in ("select_n", "clamp", "add_any") else device
    )


def is_elementwise(program: Program) -> bool:
    """Whether the program has one output, each element of which reads the same element of the inputs."""
    if len(program.outputs) != 1:
        return False
    shape, varying = program.types[program.outputs[0]].shape, set[int | None](program.inputs)
    for step in program.steps:
        if varying.intersection(step.inputs):
            spreads = step.name == "broadcast_in_dim" and step.operand_types[0].ndim in (0, len(shape))
            is_call = step.name in CUSTOM_DERIVATIVES and is_elementwise(rules.custom_body(step))
            if not (spreads or is_call or step.name in ELEMENTWISE):
                return False
            varying.update(step.outputs)
    return all(len(program.types[var].shape) in (0, len(shape)) for var in program.inputs)
