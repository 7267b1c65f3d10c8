"""`check_transforms` and its report."""

import difflib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from sumout._debug.intercept import guards
from sumout.testing import _precision, _transforms
from sumout.testing._case import Case, Finding, SplitCall, Tolerance
from sumout.testing._derivatives import derivatives
from sumout.testing._finite_differences import finite_differences
from sumout.testing._locate import line_of_difference, line_of_error

type _Check = Callable[[Case], Iterable[Finding]]
type _Names = str | Collection[str]

_BY_DEFAULT: dict[str, _Check] = {
    "repeat": _transforms.repeat,
    "jit": _transforms.jit,
    "remat": _transforms.remat,
    "named_scope": _transforms.named_scope,
    "intercept": _transforms.intercept,
    "vmap": _transforms.vmap,
    "eval_shape": _transforms.eval_shape,
    "derivatives": derivatives,
    "finite_differences": finite_differences,
    "promotion": _precision.promotion,
    "precision": _precision.precision,
}
CHECKS = (*_BY_DEFAULT, "reference", "batched")

_ADVICE = {
    "repeat": "The function has hidden state. Pass keys and state in, and return the new state.",
    "finite_differences": "If a rule or a stop_gradient is meant to differ, skip 'finite_differences'.",
    "promotion": "Give new arrays and NumPy constants the dtype of the input, or skip 'promotion'.",
}
_MOST_FINDINGS = 4


def check_transforms(
    fun: Callable[..., Any],
    /,
    *args: Any,
    only: _Names | None = None,
    skip: _Names = (),
    reference: Callable[..., Any] | None = None,
    up_to_sign: bool = False,
    batched: bool | _Names = False,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> None:
    """Assert that `fun(*args, **kwargs)` gives the same under JAX's transforms, with right derivatives.

    Arrays and Python floats among the arguments are transformed; other leaves are held fixed.

    Args:
        fun: The function. If the plain call raises, that error comes through.
        *args: Its arguments.
        only: The names of the checks to run, from `CHECKS`. By default, all that apply.
        skip: The names of checks to leave out.
        reference: A function that computes the same from NumPy arrays.
        up_to_sign: Let each column, or each row, of a result differ from `reference` by a sign or phase.
        batched: Compare the function's own handling of a leading axis with `vmap`. True gives the axis to
            every array; argument names give it to those.
        rtol: With `atol`, replaces the tolerances that follow from the dtypes and the conditioning.
        atol: See `rtol`.
        **kwargs: Passed to `fun`.

    Raises:
        AssertionError: Lists every check that failed, with the output, difference and source line.

    Examples:
        >>> import jax.numpy as jnp, numpy as np, sumout.testing
        >>> sumout.testing.check_transforms(jnp.tanh, np.array([0.5, 2.0]), reference=np.tanh)
    """
    __tracebackhide__ = True
    guards.require_traceable(fun, "The function")
    call, tolerance = SplitCall.of(fun, args, kwargs), _tolerance(rtol, atol)
    if reference is not None:
        guards.require_function(reference, "The reference")
    elif up_to_sign:
        raise ValueError("up_to_sign applies to the comparison with a reference. Pass `reference=` too.")
    batched_arguments = _batched_arguments(batched, call.case()) if batched else None
    available = [*_BY_DEFAULT, *["reference"] * (reference is not None), *["batched"] * bool(batched)]
    names = _selected(available, only, skip)

    # Eager calls come first, since a trace may leave a tracer in the function's hidden state.
    plain = call.holding_floats().case(tolerance)
    _ = plain.expected
    reports = {"repeat": _report("repeat", _transforms.repeat, plain)} if "repeat" in names else {}
    call = call.holding_what_cannot_be_traced()
    case = call.case(tolerance)
    if case.names == plain.names:
        case = plain
    checks = _BY_DEFAULT | {
        "reference": lambda case: _precision.reference(case, call, reference, up_to_sign),
        "batched": lambda case: _transforms.batched(case, batched_arguments),
    }
    reports |= {name: _report(name, checks[name], case) for name in names if name != "repeat"}
    reports = {name: report for name, report in reports.items() if report}
    if reports:
        title = f"{getattr(fun, '__name__', 'The function')} fails {', '.join(reports)}"
        raise AssertionError("\n\n".join([title, *reports.values()]))


def _as_names(names: _Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _selected(checks: Collection[str], only: _Names | None, skip: _Names) -> list[str]:
    picked, skipped = list(checks) if only is None else _as_names(only), _as_names(skip)
    for name in (*picked, *skipped):
        if name not in CHECKS:
            matches = difflib.get_close_matches(str(name), CHECKS, 1)
            close = f" Did you mean {matches[0]!r}?" if matches else ""
            raise ValueError(f"There is no check called {name!r}.{close} The checks are {', '.join(CHECKS)}.")
        if name not in checks and name not in skipped:
            raise ValueError(f"The check {name!r} needs the argument `{name}=`.")
    selected = [name for name in checks if name in picked and name not in skipped]
    if not selected:
        raise ValueError("`only` and `skip` leave no check to run.")
    return selected


def _batched_arguments(batched: bool | _Names, case: Case) -> list[str] | None:
    if not case.inputs:
        raise ValueError("`batched` needs an array among the arguments.")
    if isinstance(batched, bool):
        return None
    for argument in _as_names(batched):
        if not any(_transforms.is_among(name, [argument]) for name in case.names):
            raise ValueError(f"`batched` names {argument!r}, but the arrays are {', '.join(case.names)}.")
    return _as_names(batched)


def _tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    if not all(value is None or value >= 0 for value in (rtol, atol)):
        raise ValueError(f"Tolerances cannot be negative or NaN, but got rtol={rtol} and atol={atol}.")
    return None if rtol is None and atol is None else Tolerance(rtol, atol or 0.0)


def _report(name: str, check: _Check, case: Case) -> str:
    """Empty if the check passes."""
    try:
        findings = list(check(case))
    except Exception as error:
        summary = next(iter(str(error).strip().splitlines()), "")
        lines, line = [f"raised {type(error).__name__}: {summary}"], line_of_error(error)
    else:
        if not findings:
            return ""
        lines = [f"{finding.path}: {finding.text}" for finding in findings[:_MOST_FINDINGS]]
        if len(findings) > _MOST_FINDINGS:
            lines.append(f"and {len(findings) - _MOST_FINDINGS} more")
        line = findings[0].line or (None if name == "reference" else line_of_difference(check, case))
    lines += [f"at {line}"] if line else []
    lines += [_ADVICE[name]] if name in _ADVICE else []
    return "\n  ".join([f"{name}:", *lines])
