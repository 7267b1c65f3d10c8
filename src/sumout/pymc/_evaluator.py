"""A `Summation` as functions from NumPy to NumPy, for PyTensor's own backends."""

import contextlib
import functools
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from sumout._marginal.explain import warn_if_slow
from sumout.pymc._fork import Remote, in_parent
from sumout.pymc._graphs import listed
from sumout.pymc._summation import Summation

# Two programs that each wait for all the devices can hold half of them for ever.
_using_mesh = threading.Lock()


def split(flat: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    """Consecutive parts of a vector, in these shapes."""
    return [flat[part].reshape(shape) for part, shape in _parts(*shapes)]


@functools.lru_cache(64)  # A sampler asks at every step.
def _parts(*shapes: tuple[int, ...]) -> list[tuple[slice, tuple[int, ...]]]:
    ends = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    return [(slice(*own), shape) for own, shape in zip(ends, shapes, strict=True)]


def join(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate(arrays, axis=None, dtype=float) if len(arrays) else np.empty(0)


def on_host(function: Callable[..., Array], mesh: Mesh | None) -> Callable[..., np.ndarray]:
    """Compiled, from NumPy to NumPy, for any thread."""
    compiled, turn = jax.jit(function), contextlib.nullcontext() if mesh is None else _using_mesh

    def call(*arguments: np.ndarray) -> np.ndarray:
        with turn, jax.enable_x64(True):
            return np.array(compiled(*arguments))

    return call


def value_and_gradient(function: Callable[[Array], Array], mesh: Mesh | None) -> Callable[..., np.ndarray]:
    """The value and the gradient come in one vector: each array in or out adds to a call's cost."""

    def packed(flat: Array) -> Array:
        value, gradient = jax.value_and_grad(function)(flat)
        return jnp.concatenate([value[None], gradient])

    return on_host(packed, mesh)


class NonFiniteGradients:
    """Of the points with a finite value and a gradient that is not, the one with the highest value."""

    def __init__(self, size: int) -> None:
        self.highest = np.full(1 + size, -np.inf)
        """The value, and then the point."""
        self.typical_value = -np.inf
        """A value where the gradient is finite, by which to judge whether that point matters."""

    def note(self, point: np.ndarray, value_and_gradient: np.ndarray) -> None:
        value = value_and_gradient[0]
        if np.isfinite(value_and_gradient).all():
            self.typical_value = value
        elif self.highest[0] < value < np.inf:
            self.highest = np.append(value, point)


class Evaluator(Remote):
    """The parameters travel as one float64 vector, which holds any discrete ones too."""

    def __init__(self, summation: Summation) -> None:
        super().__init__()
        self.summation = summation
        self._value_and_gradient = value_and_gradient(self._total, summation.joint.mesh)
        self._curvature = on_host(self._hessian_times, summation.joint.mesh)
        self._has_started = False
        self.non_finite_gradients = NonFiniteGradients(sum(map(math.prod, summation.shapes)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.summation,)

    def _parameters(self, flat: Any) -> list[Any]:
        parts = split(flat, self.summation.shapes)
        return [x.astype(dtype) for x, dtype in zip(parts, self.summation.dtypes, strict=True)]

    def _total(self, flat: Array) -> Array:
        return self.summation.marginal(self._parameters(flat))

    def _hessian_times(self, flat: Array, direction: Array) -> Array:
        return jax.jvp(jax.grad(self._total), [flat], [direction])[1]

    @in_parent
    def analyse(self) -> bool:
        """Plan the sum, which refuses an intractable one. True if the parameters need to be verified."""
        warn_if_slow(self.summation.explain())
        return self.summation.may_fail

    @in_parent
    def verify(self, flat: np.ndarray) -> None:
        self.summation.verify(self._parameters(flat))

    @in_parent
    def value_and_gradient(self, flat: np.ndarray) -> np.ndarray:
        if self.summation.may_fail:
            self.verify(flat)
        if not self._has_started and self.summation.can_widen:
            self._fit_windows(self._parameters(flat))
        result = self._value_and_gradient(flat)
        self.non_finite_gradients.note(flat, result)
        if not self._has_started:
            self._has_started = True
            if not np.isfinite(result[0]):
                reason = self.summation.why_not_finite(self._parameters(flat))
                names = listed(self.summation.joint.summed)
                warnings.warn(
                    f"The sum over {names} is not finite at its first point: {reason}.", stacklevel=1
                )
        return result

    def _fit_windows(self, parameters: list[Any]) -> None:
        """Programs are compiled in the windows that their first point needs."""
        with self.summation.precision():
            found = self.summation.marginal.support(parameters)
        windows = {
            name: range(x.low, x.low + x.size)
            for name, x in found.items()
            if x != self.summation.latents[name].states
        }
        if windows:  # Wider ones may index beyond an array.
            self.summation.within(windows).verify(parameters)

    @in_parent
    def curvature(self, flat: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The Hessian times a direction."""
        if not self._has_started and self.summation.can_widen:
            self._fit_windows(self._parameters(flat))
        return self._curvature(flat, direction)
