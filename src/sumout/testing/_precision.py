"""The checks against the other precision and against a NumPy reference."""

import contextlib
import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._debug.replay import bodies
from sumout._ir.primitives import BIT_LEVEL, FREE_IN_SIGN
from sumout._ir.source import SourceLine, source_line
from sumout.testing._case import Case, Finding, Outputs, SplitCall, as_numbers
from sumout.testing._compare import Allowance, Sensitivity, differences, distance, relative_tolerance
from sumout.testing._inputs import like, magnitude, on_host
from sumout.testing._locate import line_of_error

_LOSS = 1e-3  # The relative error that counts as a loss of accuracy.


def _width(array: Any) -> int:
    return jnp.finfo(array.dtype).bits


def _input_width(case: Case) -> int | None:
    inexact = [x for x in case.inputs if dtypes.is_inexact(x.dtype)]
    return max(map(_width, [x for x in inexact if not x.weak_type] or inexact), default=None)


def _at_width(case: Case, bits: int) -> Case | None:
    """The case with floats of this width, or None if the function refuses them, which is not silent."""
    has_strong = any(dtypes.is_inexact(x.dtype) and not x.weak_type for x in case.inputs)

    def converted(x: jax.Array) -> jax.Array:
        if not dtypes.is_inexact(x.dtype):
            return x
        is_complex = dtypes.is_complex(x.dtype)
        if x.weak_type and has_strong:
            return like(jnp.full(x.shape, 0j if is_complex else 0.0), on_host(x))
        return dtypes.convert(np.asarray(x), f"complex{2 * bits}" if is_complex else f"float{bits}")

    other = replace(case, inputs=[converted(x) for x in case.inputs])
    try:
        return other if other.eps else None
    except Exception:
        return None


@contextlib.contextmanager
def in_double_precision(case: Case) -> Iterator[Case]:
    """The case in float64, with x64 on for the block. If the function refuses that, the case as it is."""
    with jax.enable_x64(True):
        wide = _at_width(case, 64)
        if wide is not None:
            yield wide
            return
    yield case


def promotion(case: Case) -> Iterator[Finding]:
    """No result may be wider than the inputs. Only with x64 on can float32 become wider."""
    width = _input_width(case)
    if width is None:
        return
    with jax.enable_x64(jax.enable_x64.value or width >= 32):
        narrow = case if width < 32 else _at_width(case, 32)
        if narrow is None:
            return
        width, arrays = min(width, 32), narrow.expected.arrays
        wider = [p for p, x in arrays.items() if dtypes.is_inexact(x.dtype) and _width(x) > width]
        wider = [path for path in wider if not arrays[path].weak_type]
        lines = (_widenings(narrow) if width == 32 else _implicit_widenings(narrow)) if wider else []
    setting = ", with x64 on," if width == 32 else ""
    for path in wider if lines else ():
        yield Finding(path, f"is {arrays[path].dtype} for {width}-bit inputs{setting} by promotion", lines[0])


def _widenings(case: Case) -> list[SourceLine | None]:
    """Where a float32 becomes a float64. A wide result made from integers alone is no promotion."""
    if case.program is None:
        return [None]
    return [
        source_line([eqn.source_info.traceback for eqn in chain], skip_libraries=True)
        for chain in bodies.all_equations(case.program)
        if 32 in _strong_widths(chain[0].invars)
        and 64 in _strong_widths(chain[0].outvars)
        and not bodies.has_body(chain[0].primitive, chain[0].params)
    ]


def _strong_widths(atoms: list[Any]) -> list[int]:
    avals = [atom.aval for atom in atoms if isinstance(atom.aval, jax.core.ShapedArray)]
    return [_width(aval) for aval in avals if dtypes.is_inexact(aval.dtype) and not aval.weak_type]


def _implicit_widenings(case: Case) -> list[SourceLine | None]:
    """Half precision is often widened on purpose, by `astype`; that does not count."""
    try:
        with jax.numpy_dtype_promotion("strict"):
            case.call(case.fresh())
    except jax.dtypes.TypePromotionError as error:
        if "float16" in str(error) and re.search("float(32|64)|complex", str(error)):
            return [line_of_error(error)]
    return []


def precision(case: Case) -> Iterator[Finding]:
    """The narrower precision against the wider, on the same numbers."""
    width = _input_width(case)
    if width is None or case.uses(*BIT_LEVEL):
        return
    narrow = _at_width(case, 32) if width == 64 else case
    if narrow is None:
        return
    got, eps = narrow.expected, narrow.eps
    with jax.enable_x64(jax.enable_x64.value or width >= 32):
        wide = _at_width(narrow, 64 if width >= 32 else 32)
        if wide is None:
            return
        if case.uses(*FREE_IN_SIGN):
            got, wide = _moduli(got), replace(wide, run=lambda *inputs: _moduli(case.run(*inputs)))
        rtol = max(_LOSS, 2 * relative_tolerance(eps))
        allowance = _unavoidable(got, wide, wide.expected, eps, jumps=True)
        findings = list(differences(got, wide, rtol=rtol, allowance=allowance, dtypes_too=False))
    for finding in findings:
        yield finding._replace(text=f"loses accuracy in {min(width, 32)} bits; {finding.text}")


def _moduli(outputs: Outputs) -> Outputs:
    return jax.tree.map(lambda x: jnp.abs(x) if dtypes.is_inexact(x.dtype) else x, outputs)


def _unavoidable(got: Outputs, case: Case, want: Outputs, eps: float, *, jumps: bool) -> Allowance:
    """The error that a good algorithm with rounding error `eps` may have, against an exact `want`.

    With `jumps`, a value on the edge of a bin may fall on either side.
    """
    near, far = Sensitivity(case, eps), Sensitivity(case, 8 * eps)
    unit = min(1.0, magnitude(*case.inputs))
    scale = magnitude(*case.inputs, *want.arrays.values())

    def is_residual(array: Any) -> Any:
        return np.abs(on_host(array)) <= 1e3 * np.finfo(float).eps * scale

    # As the second half of a double-double does.
    keeps_its_error = any(
        dtypes.is_inexact(x.dtype) and is_residual(x).all() and magnitude(got.arrays.get(path, x))
        for path, x in want.arrays.items()
    )

    def allowance(path: Any, expected: np.ndarray) -> Any:
        conditioning = near.allowance(path, expected)
        if not dtypes.is_inexact(expected.dtype):
            return conditioning if jumps else 0.0
        # However ill-conditioned, a result with no correct digit is reported, unless it lies on a jump.
        on_a_jump = jumps and far.spread(path) <= 2 * near.spread(path)
        limit = np.where(on_a_jump | keeps_its_error, np.inf, max(0.1 * magnitude(expected), _LOSS * unit))
        is_noise = is_residual(expected) & (np.abs(on_host(got.arrays[path])) > 1e3 * np.abs(expected))
        residual = np.where(is_noise, max(_LOSS, eps) * scale, 0)
        with np.errstate(over="ignore"):
            overflows = np.abs(expected) > float(jnp.finfo(got.arrays[path].dtype).max)
        return np.where(overflows, np.inf, np.minimum(conditioning, limit) + residual + 16 * eps * unit)

    return allowance


def reference(case: Case, call: SplitCall, fun: Any, up_to_sign: bool) -> Iterator[Finding]:
    """The reference gets NumPy arrays of the same dtypes; if it disagrees, it may try again in float64."""
    findings = list(_against(case, call.apply(fun, [_as_numpy(x) for x in case.inputs]), up_to_sign))
    if findings and _input_width(case) not in (None, 64):
        with contextlib.suppress(Exception):
            wide = call.apply(fun, [x if dtypes.is_key(x.dtype) else on_host(x) for x in case.inputs])
            if not any(_against(case, wide, up_to_sign)):
                return iter(())
    return iter(findings)


def _as_numpy(x: jax.Array) -> Any:
    if dtypes.is_key(x.dtype):
        return x
    return x.item() if x.weak_type and not x.ndim else np.array(x)


def _against(case: Case, result: Any, up_to_sign: bool) -> Iterator[Finding]:
    """NumPy has its own result types, so the leaves are matched in order."""
    got = Outputs(case.expected.arrays)
    leaves = [np.asarray(as_numbers(leaf)) for leaf in jax.tree.leaves(result)]
    leaves = [leaf for leaf in leaves if dtypes.is_numeric(leaf.dtype)]
    if len(got.arrays) == 1 and isinstance(result, list) and len(leaves) != 1:
        leaves = [np.asarray(result)]
    if len(leaves) != len(got.arrays):
        return iter([Finding("result", f"has {len(got.arrays)} arrays, and the reference {len(leaves)}")])
    if up_to_sign:
        leaves = [_aligned(leaf, on_host(x)) for leaf, x in zip(leaves, got.arrays.values(), strict=True)]
    want = Outputs(OrderedDict(zip(got.arrays, leaves, strict=True)))
    allowance = _unavoidable(got, case, want, case.eps, jumps=False)
    return differences(got, case, want=want, allowance=allowance, dtypes_too=False)


def _aligned(array: np.ndarray, target: np.ndarray) -> np.ndarray:
    """`array` with the signs or phases of its columns, or else of its rows, turned towards `target`."""
    if array.shape != target.shape or not dtypes.is_inexact(array.dtype):
        return array
    candidates = []
    for axis in (-2, -1) if array.ndim > 1 else (None,):
        overlap = np.sum(target * on_host(array).conj(), axis, keepdims=True)
        candidates.append(array * np.where(np.abs(overlap) > 0, np.sign(overlap), 1))
    return min(candidates, key=lambda candidate: distance(candidate, target).max(initial=0))
