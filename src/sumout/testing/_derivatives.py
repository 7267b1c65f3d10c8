"""Forward and reverse derivatives, against each other.

A complex array is treated as two real ones, so nothing needs to be holomorphic. By JAX's convention,
`Re sum(u * jvp(t))` equals `Re sum(vjp(u) * t)` in all four combinations of real and complex.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from sumout import dtypes
from sumout._debug.intercept.nan import find_nan
from sumout._ir.source import SourceLine
from sumout.testing._case import Case, Finding, Outputs, Tolerance
from sumout.testing._compare import describe
from sumout.testing._inputs import direction, like, magnitude, on_host, random_like
from sumout.testing._precision import in_double_precision

type Arrays = dict[Any, np.ndarray]

# How JAX says that it has no such derivative, which is no fault of the function.
_REFUSALS = ("can't apply forward-mode", "Reverse-mode differentiation does not work", "do not support JVP")


def _inexact(arrays: Any) -> OrderedDict[Any, Any]:
    return OrderedDict((key, x) for key, x in arrays if dtypes.is_inexact(x.dtype) and x.size)


def is_differentiable(case: Case) -> bool:
    return bool(_inexact(enumerate(case.inputs)) and _inexact(case.expected.arrays.items()))


def _restricted(run: Callable[..., Outputs], inputs: Sequence[Any]) -> Callable[[Any], Any]:
    """`run` from its inexact inputs, by position, to its inexact outputs, by path."""
    return lambda point: _inexact(run(*(point.get(i, x) for i, x in enumerate(inputs))).arrays.items())


def gradient(case: Case, run: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """The gradient of a random projection of `run`'s outputs, with the same inputs."""

    def differentiated(*inputs: Any) -> Outputs:
        values, pull_back = jax.vjp(_restricted(run, inputs), _inexact(enumerate(inputs)))
        rng = np.random.default_rng(0)
        (grads,) = pull_back(jax.tree.map(lambda y: like(y, random_like(y, rng)), values))
        return Outputs(OrderedDict((f"the gradient for {case.names[i]}", g) for i, g in grads.items()))

    return differentiated


def _unless_refused[T](compute: Callable[[], T]) -> T | None:
    try:
        return compute()
    except Exception as error:
        if isinstance(error, NotImplementedError) or any(text in str(error) for text in _REFUSALS):
            return None
        raise


class Line:
    """The function along one random line through a point."""

    def __init__(self, case: Case) -> None:
        self.case = case
        fun = _restricted(case.run, case.inputs)
        self._value = case.compiled(fun)
        self._jvp = case.compiled(lambda point, tangent: jax.jvp(fun, (point,), (tangent,))[1])
        self._vjp = case.compiled(lambda point, cotangent: jax.vjp(fun, point)[1](cotangent)[0])
        self.move_to(_inexact(enumerate(case.inputs)))

    def move_to(self, point: OrderedDict[int, jax.Array]) -> None:
        rng = np.random.default_rng(1)
        self.point, self._outputs = point, self._value(jax.tree.map(jax.numpy.copy, point))
        self.values = jax.tree.map(on_host, self._outputs)
        self._tangent = jax.tree.map(lambda x: like(x, direction(x, rng)), point)
        self._weights = {path: random_like(y, rng) * np.isfinite(y) for path, y in self.values.items()}
        self.scale = magnitude(*point.values(), *self.values.values())

    def values_at(self, step: float) -> Arrays:
        moved = jax.tree.map(lambda x, t: like(x, on_host(x) + step * on_host(t)), self.point, self._tangent)
        return jax.tree.map(on_host, self._value(moved))

    def forward(self) -> Arrays | None:
        """Each output's derivative along the line, in the output's shape. None if JAX has no such mode."""
        return _unless_refused(lambda: jax.tree.map(on_host, self._jvp(self.point, self._tangent)))

    def reverse(self) -> dict[Any, tuple[float, float]] | None:
        """For each output, the derivative of its `projection`, and the sum of the sizes of its terms."""
        return _unless_refused(lambda: {path: self._pulled_back(path) for path in self.values})

    def _cotangent(self, path: Any) -> Any:
        return OrderedDict((p, like(y, self._weights[p] * (p == path))) for p, y in self._outputs.items())

    def _pulled_back(self, path: Any) -> tuple[float, float]:
        grads = self._vjp(self.point, self._cotangent(path))
        terms = [(on_host(grads[i]) * on_host(t)).real[np.asarray(t) != 0] for i, t in self._tangent.items()]
        return sum(map(np.sum, terms)), sum(np.abs(term).sum() for term in terms)

    def projection(self, path: Any, array: np.ndarray) -> np.ndarray:
        """A random weighted sum of an array in an output's shape, over the output's finite elements."""
        return np.sum(np.where(self._weights[path] != 0, self._weights[path] * array, 0)).real

    def nan_line(self, path: Any, *, reverse: bool) -> SourceLine | None:
        derivative, seed = (self._vjp, self._cotangent(path)) if reverse else (self._jvp, self._tangent)
        with contextlib.suppress(Exception):
            origin = find_nan(derivative)(self.point, seed)
            if origin and origin.filename and origin.lineno:
                return SourceLine(origin.filename, origin.lineno)
        return None

    def tolerance(self, size: Any) -> Any:
        """Loose, since iterative solvers differentiate only to their own tolerance."""
        asked = self.case.tolerance or Tolerance(None, 0.0)
        rtol = max(1e-4 if self.case.eps < 1e-10 else 1e-2, 30 * self.case.eps, asked.rtol or 0)
        return rtol * size + 1e3 * self.case.eps * self.scale + asked.atol


def all_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())


@np.errstate(all="ignore")
def derivatives(case: Case) -> list[Finding]:
    """Forward mode against reverse mode. A disagreement counts only if it stays in float64."""
    if not is_differentiable(case):
        return []
    line = Line(case)
    forward, reverse = line.forward(), line.reverse()
    if forward is None or reverse is None or not (all_finite(forward) and all_finite(line.values)):
        return []
    for path, (derivative, _) in reverse.items():
        if not np.isfinite(derivative):
            text = f"has a finite derivative in forward mode, but {derivative} in reverse mode"
            return [Finding(path, text, line.nan_line(path, reverse=True))]
    if not any(_disagreements(line, forward, reverse, strictly=True)):
        return []
    with in_double_precision(case) as wide:
        line = Line(wide)
        return list(_disagreements(line, line.forward() or {}, line.reverse() or {}, strictly=False))


def _disagreements(line: Line, forward: Arrays, reverse: Any, *, strictly: bool) -> Iterator[Finding]:
    for path, (derivative, size) in reverse.items():
        expected = line.projection(path, forward[path])
        apart = np.abs(derivative - expected)
        if apart > (1e-4 * size if strictly else line.tolerance(size + np.abs(forward[path]).sum())):
            yield Finding(path, f"reverse against forward mode, {describe(derivative, expected, apart)}")
