"""The branches that the user's Python code takes during one trace.

`isinstance(n, int)` and a `try` around `int(n)` treat a tracer differently from a number and raise nothing,
so a trace that succeeds may still be of the wrong program. Comparing its branches with those taken
for plain numbers shows that.
"""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import jax

from sumout._debug.monitoring import watching
from sumout._ir.source import is_installed, is_machinery
from sumout.errors import TracedStructureError

_NEEDS_A_VALUE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, TracedStructureError)


class Route:
    """The branches taken in the user's code. Installed packages, but for that of `fun`, are trusted."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._home = _home(fun)
        self._taken: dict[tuple[CodeType, int], set[int]] = {}
        self.caught = False  # Whether the user's code met an error about a tracer.

    def recording(self) -> AbstractContextManager[None]:
        return watching(BRANCH=self._on_branch, EXCEPTION_HANDLED=self._on_handled)

    @property
    def has_branches(self) -> bool:
        return bool(self._taken)

    def departs_from(self, other: "Route") -> bool:
        return any(other._taken.get(fork, taken) != taken for fork, taken in self._taken.items())

    def _is_the_users(self, filename: str) -> bool:
        return not is_machinery(filename) and (not is_installed(filename) or filename.startswith(self._home))

    def _on_branch(self, code: CodeType, offset: int, destination: int) -> Any:
        if self._is_the_users(code.co_filename):
            self._taken.setdefault((code, offset), set()).add(destination)
        return sys.monitoring.DISABLE if is_machinery(code.co_filename) else None

    def _on_handled(self, code: CodeType, offset: int, error: BaseException) -> None:
        if self._is_the_users(code.co_filename) and _is_about_a_tracer(error):
            self.caught = True


def _is_about_a_tracer(error: BaseException) -> bool:
    return isinstance(error, _NEEDS_A_VALUE) or (isinstance(error, TypeError) and "Tracer" in str(error))


def _home(fun: Any) -> tuple[str, ...]:
    while isinstance(fun, functools.partial):
        fun = fun.func
    package = sys.modules.get((getattr(fun, "__module__", None) or "").partition(".")[0])
    folders = tuple(folder + os.sep for folder in getattr(package, "__path__", ()))
    return folders or tuple(filter(None, [getattr(package, "__file__", None)]))
