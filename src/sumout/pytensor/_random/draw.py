"""What all random variables share: the key, the shape of the batch, and the table of samplers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.random.op import RandomVariable

from sumout.pytensor._registry import Conversion, Table, inherited, plans
from sumout.pytensor._trace import Call
from sumout.pytensor._values import Value, cast, integers, is_array


@dataclass(frozen=True)
class Draw:
    """What a sampler is given beside its parameters."""

    call: Call
    key: jax.Array
    shape: tuple[int, ...]
    """The batch shape. Every parameter's batch axes broadcast to it."""

    def require(self, condition: Value, message: str, kind: type[Exception] = ValueError) -> None:
        """Refuse parameters that NumPy's or SciPy's sampler refuses."""
        error = kind(f"Invalid parameter for a {self.call.op.name} variable: {message}.")
        self.call.check(self.key, [condition], error)

    def keys(self, count: int) -> list[jax.Array]:
        return list(jax.random.split(self.key, count))


@dataclass(frozen=True)
class Sampler:
    function: Callable[..., Value]
    in_float64: bool = True
    """The parameters are widened first, so that small integers cannot overflow."""
    static: Callable[[RandomVariable], Sequence[int]] = lambda op: ()
    """The parameters that must be concrete."""
    falls_back: bool = True


samplers: Table[Sampler] = {}


def samples[F: Callable[..., Value]](*classes: type | str, **options: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        samplers.update(dict.fromkeys(classes, Sampler(function, **options)))
        return function

    return register


def _is_renamed(op: RandomVariable) -> bool:
    """The default `rng_fn` picks NumPy's method by name, so a new name is a new distribution."""
    if type(op).rng_fn is not RandomVariable.rng_fn:
        return False
    return op.name != getattr(next(cls for cls in type(op).__mro__ if cls in samplers), "name", op.name)


@plans(RandomVariable)
def plan_random_variable(node: Apply) -> Conversion | None:
    sampler = inherited(samplers, node.op)
    if sampler is None or _is_renamed(node.op) or not all(map(is_array, node.inputs[2:])):
        return None

    def rule(call: Call, key: jax.Array, size: Value, *parameters: Value) -> list[Value]:
        following, used = jax.random.split(key)
        draw = Draw(call, used, _batch_shape(call.op, size, parameters))
        if sampler.in_float64:
            parameters = tuple(cast(x, np.float64) for x in parameters)
        return [following, sampler.function(draw, *parameters)]

    static = (1, *(range(2, len(node.inputs))[i] for i in sampler.static(node.op)))
    return Conversion(rule, static, folds="never", falls_back=sampler.falls_back)


def _batch_shape(op: RandomVariable, size: Value, parameters: Sequence[Value]) -> tuple[int, ...]:
    batches = [x.shape[: x.ndim - core] for x, core in zip(parameters, op.ndims_params, strict=True)]
    if size is None:
        return np.broadcast_shapes(*batches)
    if np.broadcast_shapes(integers(size), *batches) != integers(size):
        raise ValueError(
            f"The size {integers(size)} does not fit parameters with the batch shapes {batches}."
        )
    return integers(size)
