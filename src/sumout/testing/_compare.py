"""Compare two results, allowing for what rounding can explain."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from sumout import dtypes
from sumout.testing._case import Case, Finding, Outputs
from sumout.testing._inputs import magnitude, on_host, rounded_otherwise

type Allowance = Callable[[Any, np.ndarray], Any]  # From a path and its expected value.

_SAMPLES = 8
_SAFETY = 16


def relative_tolerance(eps: float) -> float:
    """1e-10 for float64, 1e-4 for float32, 1e-2 for float16 and 5e-2 for bfloat16."""
    return 1e-10 if eps < 1e-10 else 1e-4 if eps < 1e-4 else 1e-2 if eps < 5e-3 else 5e-2


def distance(got: Any, want: Any) -> np.ndarray:
    """Zero where both are NaN or the same infinity, and infinite where only one is."""
    got, want = on_host(got), on_host(want)
    if not dtypes.is_inexact(got.dtype) and not dtypes.is_inexact(want.dtype):
        return np.abs(np.asarray(got.astype(object) - want.astype(object), float))
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.abs(got - want)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0.0, np.where(np.isnan(apart), np.inf, apart))


def layout_findings(got: Outputs, want: Outputs, *, dtypes_too: bool = True) -> Iterator[Finding]:
    if want.layout is not None and (got.layout, list(got.arrays)) != (want.layout, list(want.arrays)):
        yield Finding("result", f"has the structure {got.layout}, expected {want.layout}")
        return
    for path, array in want.arrays.items():
        ours, theirs = jax.typeof(array), jax.typeof(got.arrays.get(path, array))
        if theirs.shape != ours.shape:
            yield Finding(path, f"has shape {theirs.shape}, expected {ours.shape}")
        elif dtypes_too and theirs.dtype != ours.dtype:
            yield Finding(path, f"has dtype {theirs.dtype}, expected {ours.dtype}")


def describe(got: Any, want: Any, apart: np.ndarray) -> str:
    """The largest difference, in words. `apart` has their shape, and is zero where they agree well enough."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(apart), apart.shape))
    where = f" at {list(index)}" if index else ""
    values = (f"{on_host(x)[index].item():.9g}" for x in (got, want))
    return f"largest difference {apart[index]:.3g}{where}: got {next(values)}, expected {next(values)}"


def differences(
    got: Outputs,
    case: Case,
    *,
    want: Outputs | None = None,
    rtol: float | None = None,
    allowance: Allowance | None = None,
    dtypes_too: bool = True,
) -> Iterator[Finding]:
    """Where `got` differs from `want`, by default the case's eager result.

    The `allowance` adds to the tolerance. It may be costly, and is asked only if the tolerance is exceeded.
    """
    want = case.expected if want is None else want
    allowance = allowance or Sensitivity(case, case.eps).allowance
    misshapen = list(layout_findings(got, want, dtypes_too=dtypes_too))
    yield from misshapen
    for path, expected in want.arrays.items():
        if path not in got.arrays or any(finding.path in (path, "result") for finding in misshapen):
            continue
        expected, apart = on_host(expected), distance(got.arrays[path], expected)
        allowed = _tolerance(case, expected, rtol)
        if case.tolerance is None and (apart > allowed).any():
            allowed = allowed + allowance(path, expected)
        if (apart > allowed).any():
            yield Finding(path, describe(got.arrays[path], expected, np.where(apart > allowed, apart, 0)))


def _tolerance(case: Case, expected: np.ndarray, rtol: float | None) -> Any:
    if not dtypes.is_inexact(expected.dtype):
        return 0.0
    size = np.where(np.isfinite(expected), np.abs(expected), 0)
    if (asked := case.tolerance) is not None:
        return asked.atol + (relative_tolerance(case.eps) if asked.rtol is None else asked.rtol) * size
    return (rtol or relative_tolerance(case.eps)) * (size + 0.1 * magnitude(expected))


class Sensitivity:
    """How far the outputs move when the inputs are off by a few `eps`.

    No implementation can be held to more: this covers ill-conditioned problems, values on the edge of a
    bin, and residuals that consist of rounding error.
    """

    def __init__(self, case: Case, eps: float) -> None:
        self._case, self._eps = case, eps

    def allowance(self, path: Any, expected: np.ndarray) -> Any:
        # An exact zero, as from `x / 7 * 7 - x`, can stay put under every nudge and still be luck.
        cancelled = (expected == 0) * self._eps * magnitude(*self._case.inputs)
        return _SAFETY * (self.spread(path) + (cancelled if dtypes.is_inexact(expected.dtype) else 0))

    def spread(self, path: Any) -> Any:
        spread = self._spreads.get(path, np.zeros(()))
        is_inexact = dtypes.is_inexact(self._case.expected.arrays[path].dtype)
        return spread + np.median(spread) if is_inexact else spread

    @functools.cached_property
    def _spreads(self) -> dict[Any, np.ndarray]:
        case, base = self._case, self._case.expected.arrays
        try:
            again = case.call().arrays
            if any(distance(again[path], base[path]).any() for path in base):
                return {}  # Hidden state must not pass for rounding.
            samples = [rounded_otherwise(case.inputs, self._eps, sample) for sample in range(_SAMPLES)]
            runs = [case.call(inputs=inputs).arrays for inputs in samples]
            return {path: np.max([distance(run[path], base[path]) for run in runs], 0) for path in base}
        except Exception:
            return {}
