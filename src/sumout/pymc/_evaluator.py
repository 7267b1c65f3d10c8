"""A `Summation` as functions from NumPy to NumPy, for PyTensor's own backends."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout.pymc._fork import Remote, in_parent
from sumout.pymc._graphs import listed
from sumout.pymc._summation import Summation


def split(flat: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    """Consecutive parts of a vector, in these shapes."""
    ends = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    return [flat[start:stop].reshape(shape) for (start, stop), shape in zip(ends, shapes, strict=True)]


def join(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.empty(0), *arrays], axis=None)


def value_and_gradient(function: Callable[[Array], Array]) -> Callable[[Any], Array]:
    """Compiled, with the value and the gradient in one vector: each array in or out adds to a call's cost."""

    def packed(flat: Array) -> Array:
        value, gradient = jax.value_and_grad(function)(flat)
        return jnp.concatenate([value[None], gradient])

    return jax.jit(packed)


class Evaluator(Remote):
    """The parameters travel as one float64 vector, which holds any discrete ones too."""

    def __init__(self, summation: Summation) -> None:
        super().__init__()
        self.summation = summation
        self._value_and_gradient = value_and_gradient(self._total)
        self._has_started = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.summation,)

    def _parameters(self, flat: Any) -> list[Any]:
        parts = split(flat, self.summation.shapes)
        return [x.astype(dtype) for x, dtype in zip(parts, self.summation.dtypes, strict=True)]

    def _total(self, flat: Array) -> Array:
        return self.summation.marginal(self._parameters(flat))

    @in_parent
    def analyse(self) -> bool:
        """Plan the sum, which refuses an intractable one. True if the parameters need to be verified."""
        self.summation.abstractly(self.summation.marginal.explain)
        return self.summation.may_fail

    @in_parent
    def verify(self, flat: np.ndarray) -> None:
        self.summation.verify(self._parameters(flat))

    @in_parent
    def value_and_gradient(self, flat: np.ndarray) -> np.ndarray:
        if self.summation.may_fail:
            self.verify(flat)
        with jax.enable_x64(True):
            result = np.array(self._value_and_gradient(flat))
        if not self._has_started:
            self._has_started = True
            if not np.isfinite(result[0]):
                reason = self.summation.why_not_finite(self._parameters(flat))
                names = listed(self.summation.joint.summed)
                warnings.warn(
                    f"The sum over {names} is not finite at its first point: {reason}.", stacklevel=1
                )
        return result

    @in_parent
    def curvature(self, flat: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The Hessian times a direction."""
        with jax.enable_x64(True):
            return np.array(self._curvature(flat, direction))

    @functools.cached_property
    def _curvature(self) -> Callable[[Any, Any], Array]:
        return jax.jit(lambda flat, direction: jax.jvp(jax.grad(self._total), [flat], [direction])[1])
