"""Conversions for a user's own Ops and random variables."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from pytensor.graph.op import Op
from pytensor.scalar import ScalarOp
from pytensor.tensor.random.op import RandomVariable

from sumout.pytensor._random.draw import Draw, Sampler, samplers
from sumout.pytensor._registry import converts
from sumout.pytensor._rules import scalar
from sumout.pytensor._trace import Call
from sumout.pytensor._values import Value, fits_shape, is_array


def register_op[F: Callable[..., Any]](cls: type[Op], *, static: Sequence[int] = ()) -> Callable[[F], F]:
    """Decorate `convert(op, *inputs)`, which computes the outputs of a class of Op with JAX.

    It returns an array, or a tuple if the Op has several outputs. The inputs at the positions in `static`
    arrive as NumPy arrays, so they may decide shapes. A `ScalarOp` is given whole arrays.

    Raises:
        TypeError: If `cls` is no class of Op, or is a RandomVariable.
        ValueError: If a `ScalarOp` is given `static`.

    Examples:
        >>> import jax.numpy as jnp, numpy as np, pytensor, pytensor.tensor as pt, sumout.pytensor
        >>> class Flip(pytensor.graph.Op):
        ...     itypes = otypes = [pt.dvector]
        ...     def perform(self, node, inputs, outputs):
        ...         outputs[0][0] = np.flip(inputs[0])
        >>> flip = sumout.pytensor.register_op(Flip)(lambda op, x: jnp.flip(x))
        >>> x = pt.dvector("x")
        >>> pytensor.function([x], Flip()(x), mode="SUMOUT")([1.0, 2.0]).tolist()
        [2.0, 1.0]
    """
    _require_subclass(cls, Op, "register_op")
    if issubclass(cls, RandomVariable):
        raise TypeError(f"{cls.__name__} is a RandomVariable. Use register_random for it.")
    is_scalar = issubclass(cls, ScalarOp)
    if static and is_scalar:
        raise ValueError("A ScalarOp works element by element, so none of its inputs can be static.")

    def register(convert: F) -> F:
        def rule(call: Call, *inputs: Value) -> list[Value]:
            known = {range(len(inputs))[i] for i in static}
            op = getattr(call.op, "scalar_op", call.op) if is_scalar else call.op
            results = convert(op, *_arrays(call, inputs, known))
            results = list(results) if isinstance(results, list | tuple) else [results]
            if len(results) != len(call.node.outputs):
                raise TypeError(f"{call.op} has {len(call.node.outputs)} outputs, not {len(results)}.")
            return results if is_scalar else [_checked(call, i, r) for i, r in enumerate(results)]

        if is_scalar:
            scalar.rules[cls] = rule
            scalar.from_users.add(rule)
        else:
            converts(cls, static=static, folds="never", falls_back=False)(rule)
        return convert

    return register


def register_random[F: Callable[..., Any]](
    cls: type[RandomVariable], *, static: Sequence[int] = ()
) -> Callable[[F], F]:
    """Decorate `sample(op, key, size, *parameters)`, which draws a class of random variable with JAX.

    `size` is the batch shape as a tuple, and every parameter's batch axes broadcast to it. The result's
    shape is `size` followed by the shape of one draw. `static` counts among the parameters.

    Raises:
        TypeError: If `cls` is no class of RandomVariable.

    Examples:
        >>> import jax, numpy as np, pytensor, pytensor.tensor as pt, sumout.pytensor
        >>> class Sign(pt.random.op.RandomVariable):
        ...     name, signature, dtype = "sign", "()->()", "floatX"
        >>> @sumout.pytensor.register_random(Sign)
        ... def sign(op, key, size, scale):
        ...     return scale * jax.random.rademacher(key, size)
        >>> rng = pytensor.shared(np.random.default_rng(0))
        >>> _, signs = Sign()(3.0, size=2, rng=rng, return_next_rng=True)
        >>> abs(pytensor.function([], signs, mode="SUMOUT")()).tolist()
        [3.0, 3.0]
    """
    _require_subclass(cls, RandomVariable, "register_random")

    def register(sample: F) -> F:
        def function(draw: Draw, *parameters: Value) -> Value:
            known = {range(len(parameters))[i] for i in static}
            arrays = [x if i in known else jnp.asarray(x) for i, x in enumerate(parameters)]
            result = _checked(draw.call, 1, sample(draw.call.op, draw.key, draw.shape, *arrays))
            if result.shape[: len(draw.shape)] != draw.shape:
                raise TypeError(f"{cls.__name__} was drawn with shape {result.shape} for size {draw.shape}.")
            return result

        samplers[cls] = Sampler(function, in_float64=False, static=lambda op: static, falls_back=False)
        return sample

    return register


def _require_subclass(cls: Any, base: type, name: str) -> None:
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise TypeError(f"{name} needs a subclass of {base.__name__}, but got {cls!r}.")


def _arrays(call: Call, inputs: Sequence[Value], static: set[int]) -> list[Value]:
    pairs = enumerate(zip(call.node.inputs, inputs, strict=True))
    return [jnp.asarray(value) if is_array(x) and i not in static else value for i, (x, value) in pairs]


def _checked(call: Call, position: int, result: Value) -> Value:
    variable = call.node.outputs[position]
    if not is_array(variable):
        return result
    result, declared = jnp.asarray(result), variable.type.shape
    if not fits_shape(result.shape, declared):
        raise TypeError(f"{call.op} declares the shape {declared}, but its conversion gave {result.shape}.")
    return result
