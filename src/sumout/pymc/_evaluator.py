"""A `SummedJoint` as functions from NumPy to NumPy, for PyTensor's own backends."""

import contextlib
import functools
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from sumout import dtypes
from sumout._marginal.explain import warn_if_slow
from sumout._marginal.unbounded.density import UnboundedDensity
from sumout._marginal.unbounded.sums import Sums
from sumout._marginal.unbounded.tails import Windows
from sumout.pymc._fork import Remote, in_parent
from sumout.pymc._graphs import listed
from sumout.pymc._summation import SummedJoint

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
    return _in_turn(jax.jit(function), mesh)


def _in_turn(function: Callable[..., Any], mesh: Mesh | None) -> Callable[..., np.ndarray]:
    turn = contextlib.nullcontext() if mesh is None else _using_mesh

    def call(*arguments: np.ndarray) -> np.ndarray:
        with turn, jax.enable_x64(True):
            return np.array(function(*arguments))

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


def parameters_in(summation: SummedJoint, flat: Any) -> list[Any]:
    """The parameters of the sum, in their shapes and dtypes, from one vector."""
    parts = split(flat, summation.shapes)
    return [x.astype(dtype) for x, dtype in zip(parts, summation.dtypes, strict=True)]


class _Widening:
    """The value and gradient with unbounded variables, by the program that chose their windows."""

    def __init__(self, summation: SummedJoint) -> None:
        self._summation, self._density = summation, cast(UnboundedDensity, summation.marginal._density)
        self._active = tuple(i for i, dtype in enumerate(summation.dtypes) if dtypes.is_inexact(dtype))
        self._chosen: tuple[Sums, Windows] | None = None

    def __call__(self, flat: np.ndarray) -> np.ndarray:
        parameters = parameters_in(self._summation, flat)
        sums, windows = self._chosen = self._chosen or self._choose(parameters)
        total, *gradient = sums.value_and_gradient(windows, parameters, self._active)
        given = dict(zip(self._active, gradient, strict=True))
        return join([total, *(given.get(i, np.zeros(x.shape)) for i, x in enumerate(parameters))])

    def _choose(self, parameters: list[Any]) -> tuple[Sums, Windows]:
        summation, density = self._summation, self._density
        sums = summation.from_shapes(lambda x: density.sums([x], {})[0], parameters)
        windows = density.fit_windows(sums, parameters, self._active)
        named = density.search.named(windows)
        if any(x != summation.latents[name].window for name, x in named.items()):
            summation.within(named).verify(parameters)  # Wider ones may index beyond an array.
        return sums, windows


class Evaluator(Remote):
    """The parameters travel as one float64 vector, which holds any discrete ones too."""

    def __init__(self, summation: SummedJoint) -> None:
        super().__init__()
        self.summation = summation
        mesh, self._widening = summation.joint.mesh, _Widening(summation) if summation.can_widen else None
        self._value_and_gradient = (
            _in_turn(self._widening, mesh) if self._widening else value_and_gradient(self._total, mesh)
        )
        self._curvature = on_host(self._hessian_times, mesh)
        self._has_started = False
        self.non_finite_gradients = NonFiniteGradients(sum(map(math.prod, summation.shapes)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.summation,)

    def _total(self, flat: Array) -> Array:
        return self.summation.marginal(parameters_in(self.summation, flat))

    def _hessian_times(self, flat: Array, direction: Array) -> Array:
        return jax.jvp(jax.grad(self._total), [flat], [direction])[1]

    @in_parent
    def analyse(self) -> bool:
        """Plan the sum, which refuses an intractable one. True if the parameters need to be verified."""
        warn_if_slow(self.summation.explain())
        return self.summation.may_fail

    @in_parent
    def verify(self, flat: np.ndarray) -> None:
        self.summation.verify(parameters_in(self.summation, flat))

    @in_parent
    def value_and_gradient(self, flat: np.ndarray) -> np.ndarray:
        if self.summation.may_fail:
            self.verify(flat)
        result = self._value_and_gradient(flat)
        self.non_finite_gradients.note(flat, result)
        if not self._has_started:
            self._has_started = True
            if not np.isfinite(result[0]):
                reason = self.summation.why_not_finite(parameters_in(self.summation, flat))
                names = listed(self.summation.joint.summed)
                warnings.warn(
                    f"The sum over {names} is not finite at its first point: {reason}.", stacklevel=1
                )
        return result

    @in_parent
    def curvature(self, flat: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The Hessian times a direction."""
        if self._widening and not self._has_started:
            self.value_and_gradient(flat)  # It chooses the windows.
        return self._curvature(flat, direction)
