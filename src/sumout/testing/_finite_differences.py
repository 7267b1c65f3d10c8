"""Derivatives against finite differences, which are believed only where they have converged."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from sumout import dtypes
from sumout._ir.primitives import FREE_IN_SIGN
from sumout.testing._case import Case, Finding
from sumout.testing._compare import describe
from sumout.testing._derivatives import Arrays, Line, all_finite, is_differentiable
from sumout.testing._inputs import magnitude, shrunk
from sumout.testing._precision import in_double_precision

_STEPS = 4.0 ** np.arange(2, -4, -1)  # In units of the cube root of eps.


@np.errstate(all="ignore")
def finite_differences(case: Case) -> list[Finding]:
    """Compared just beside the given point, since tests tend to sit on kinks and ties."""
    if not is_differentiable(case) or _has_no_derivative_to_measure(case):
        return []
    with in_double_precision(case) as wide:
        if wide.eps > 1e-4:
            return []
        line, rng = Line(wide), np.random.default_rng(2)
        missing = list(_missing_derivatives(line))
        line.move_to(jax.tree.map(lambda x: shrunk(x, rng, 1e-2, move_zeros=True), line.point))
        return [*missing, *_wrong_derivatives(line)]


def _has_no_derivative_to_measure(case: Case) -> bool:
    """A gamma draw is differentiated as a quantile, and a complex eigenvector in JAX's own phase."""
    return (
        case.uses("eig", "random_gamma", "reduce_precision")
        or case.uses("bitcast_convert_type", on=dtypes.is_inexact)
        or case.uses(*FREE_IN_SIGN, on=dtypes.is_complex)
    )


class _Quotients:
    """Difference quotients of one output, or of its projection, with a row for each step."""

    def __init__(self, here: np.ndarray, ahead: Sequence[Any], behind: Sequence[Any], eps: float) -> None:
        steps = (_STEPS * eps ** (1 / 3)).reshape(-1, *[1] * np.ndim(here))
        right, left = (np.array(ahead) - here) / steps, (here - np.array(behind)) / steps
        self.central, self.gap = (right + left) / 2, np.abs(right - left)
        self.noise = 8 * eps * np.abs(here) / steps

    def is_smooth(self) -> np.ndarray:
        """At a kink the gap between the two sides does not shrink with the step."""
        drift = np.abs(self.central[0] - self.central[2])
        settles = drift <= 1e-2 * np.abs(self.central[2]) + self.gap[0] + self.noise[2]
        return settles & (self.gap[2] <= self.gap[0] / 8 + self.noise[2])

    def contradiction(self, derivative: np.ndarray, tolerance: Any) -> tuple[np.ndarray, np.ndarray]:
        """The best difference quotient, and its distance from `derivative`.

        The distance is zero if any step agrees with `derivative`, or if no two steps agree on another value.
        """
        apart = np.abs(self.central - derivative)
        doubt = np.nan_to_num(np.abs(np.diff(self.central, axis=0)) + self.gap[1:], nan=np.inf)
        best = np.argmin(doubt + self.noise[1:], axis=0)[None]
        measured, distance, least = (
            np.take_along_axis(x, best, 0)[0] for x in (self.central[1:], apart[1:], doubt)
        )
        refuted = (distance > 10 * least) & ~(apart <= tolerance + self.noise).any(0)
        return measured, np.where(refuted, distance, 0)


def _measure(line: Line, *, projected: bool) -> dict[Any, _Quotients]:
    steps = _STEPS * line.case.eps ** (1 / 3)
    try:
        ahead, behind = ([line.values_at(sign * step) for step in steps] for sign in (1, -1))
    except Exception:  # The function refuses inputs on one side.
        return {}

    def quotients(path: Any) -> _Quotients:
        def view(values: Arrays) -> np.ndarray:
            return line.projection(path, values[path]) if projected else values[path]

        return _Quotients(view(line.values), [*map(view, ahead)], [*map(view, behind)], line.case.eps)

    return {path: quotients(path) for path in line.values}


def _derivatives(line: Line) -> tuple[Arrays, bool]:
    """Each output's derivative in forward mode, or else its projection's in reverse mode; and which."""
    if (forward := line.forward()) is not None:
        return forward, False
    return {path: np.asarray(derivative) for path, (derivative, _) in (line.reverse() or {}).items()}, True


def _missing_derivatives(line: Line) -> Iterator[Finding]:
    derivatives, projected = _derivatives(line)
    if all_finite(derivatives) or not all_finite(line.values):
        return
    measured = _measure(line, projected=False)
    if measured and all(quotients.is_smooth().all() for quotients in measured.values()):
        path = next(path for path, derivative in derivatives.items() if not np.isfinite(derivative).all())
        origin = line.nan_line(path, reverse=projected)
        yield Finding(path, "is smooth here, but its derivative is not finite", origin)


def _wrong_derivatives(line: Line) -> Iterator[Finding]:
    derivatives, projected = _derivatives(line)
    for path, quotients in _measure(line, projected=projected).items() if derivatives else ():
        derivative = derivatives[path]
        tolerance = line.tolerance(np.abs(derivative) + 0.01 * magnitude(derivative))
        measured, apart = quotients.contradiction(derivative, tolerance)
        if apart.any():
            mode, text = "reverse" if projected else "forward", describe(derivative, measured, apart)
            yield Finding(path, f"{mode} mode against finite differences, {text}")
