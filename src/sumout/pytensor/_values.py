"""What may enter JAX, and conversions that keep a concrete value concrete."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.type import HasShape
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor.random.type import RandomType

from sumout import dtypes
from sumout.pytensor._generators import key_words, wrap_key

# A NumPy value is concrete, and is computed on while tracing. A JAX array or tracer is not.
type Value = Any

# Up to this size a new array stays concrete, so that checks on it cost nothing when the program runs.
LARGEST_CONSTANT = 2**16


def is_array(variable: Variable) -> bool:
    """Whether the variable is a dense tensor or a scalar."""
    kind = variable.type
    return isinstance(kind, HasShape) and not isinstance(kind, SparseTensorType)


def is_generator(variable: Variable) -> bool:
    return isinstance(variable.type, RandomType)


def enters_jax(variable: Variable) -> bool:
    return is_array(variable) or is_generator(variable)


def is_concrete(value: Value) -> bool:
    return not isinstance(value, jax.Array)


def is_traced(value: Value) -> bool:
    return isinstance(value, jax.core.Tracer)


def namespace(*values: Value) -> Any:
    """NumPy if every value is concrete, otherwise `jax.numpy`."""
    return np if all(map(is_concrete, values)) else jnp


def cast(value: Value, dtype: Any) -> Value:
    """The value as an array of exactly this dtype."""
    if is_concrete(value):
        with np.errstate(all="ignore"):
            return np.asarray(value).astype(dtype, copy=False)
    if dtypes.is_complex(value.dtype) and dtype in (bool, "bool"):  # JAX would look at the real part alone.
        return value != 0
    if value.dtype == dtype and not jax.typeof(value).weak_type:
        return value
    return jax.lax.convert_element_type(value, dtype)


def as_declared(variable: Variable, value: Value) -> Value:
    """The value in the dtype that the graph declares for it. A generator becomes a key."""
    if isinstance(value, np.random.Generator):
        return wrap_key(key_words(value))
    return cast(value, variable.type.dtype) if is_array(variable) else value


def is_inexact(variable: Variable) -> bool:
    return is_array(variable) and dtypes.is_inexact(variable.type.dtype)


def fits_shape(shape: tuple[int, ...], declared: tuple[int | None, ...]) -> bool:
    return len(shape) == len(declared) and all(d in (None, n) for d, n in zip(declared, shape, strict=True))


def integers(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in values)
