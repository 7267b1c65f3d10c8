"""Refuse what cannot be intercepted, and report what cannot be entered."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax

from sumout._debug.monitoring import watching
from sumout.errors import OpaqueBodyWarning

_NOT_THE_USER = (str(Path(__file__).parents[2]) + os.sep, str(Path(jax.__file__).parent) + os.sep)


def require_function(fun: Any, what: str) -> None:
    if not callable(fun):
        raise TypeError(f"{what} must be callable, but got a value of type {type(fun).__name__}.")
    lazy = (inspect.isgeneratorfunction, inspect.isasyncgenfunction, inspect.iscoroutinefunction)
    if any(test(f) for test in lazy for f in (fun, type(fun).__call__)):
        raise TypeError(
            f"{what} must return its result, but got a generator or coroutine function, "
            "whose body would run only after the call has ended."
        )


def require_traceable(fun: Any, what: str) -> None:
    require_function(fun, what)
    if isinstance(fun, jax.stages.Compiled):
        raise TypeError(
            f"{what} was compiled ahead of time, so its primitives cannot be reached. "
            "Pass the function from before `.lower().compile()`."
        )


def named_like[F: Callable[..., Any]](fun: Any) -> Callable[[F], F]:
    """`functools.wraps`, without the attributes: a jitted function's `lower` would bypass the wrapper."""
    return functools.wraps(fun, updated=())  # type: ignore[return-value]


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=_NOT_THE_USER)


def report_unentered(name: str) -> None:
    warn(f"sumout cannot enter the body of `{name}`, so it treats it as one primitive.", OpaqueBodyWarning)


def reporting_compiled_calls() -> AbstractContextManager[None]:
    """Warn of calls to functions compiled ahead of time. They bind nothing, so no trace sees them."""
    return watching(jax.stages.Compiled.__call__.__code__, PY_START=_report_compiled_call)


def _report_compiled_call(*_: Any) -> None:
    warn(
        "sumout cannot enter a function that was compiled ahead of time, so it ran unseen. "
        "Call the function from before `.lower().compile()`.",
        OpaqueBodyWarning,
    )
