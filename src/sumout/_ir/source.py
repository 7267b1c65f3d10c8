"""The user's source line behind an equation."""

import os
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

from sumout._base.paths import source_text

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_JAX = str(Path(jax.__file__).parent) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

source_info_util.register_exclusion(_PACKAGE)


class SourceLine(NamedTuple):
    filename: str
    lineno: int

    @property
    def text(self) -> str:
        return source_text(self.filename, self.lineno)

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}" + (f": {self.text}" if self.text else "")


def is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def is_machinery(filename: str) -> bool:
    """Whether the file is part of JAX, sumout or the standard library."""
    if filename.startswith(_STANDARD_LIBRARY):
        return not is_installed(filename)
    return filename.startswith((_PACKAGE, _JAX, "<frozen"))


def source_line(tracebacks: Iterable[Any], *, skip_libraries: bool = False) -> SourceLine | None:
    """The innermost line outside JAX, sumout and the standard library.

    An equation's traceback stops at the enclosing jit, so pass those of the enclosing equations after
    it. With `skip_libraries`, a line of an installed package is given only if there is no other.
    """
    lines = (line for traceback in tracebacks for line in source_lines(traceback))
    first = next(lines, None)
    if first is None or not (skip_libraries and is_installed(first.filename)):
        return first
    return next((line for line in lines if not is_installed(line.filename)), first)


def source_lines(traceback: Any) -> Iterator[SourceLine]:
    """The traceback's lines outside JAX, sumout and the standard library, innermost first."""
    for frame in traceback.frames if traceback is not None else ():
        if not is_machinery(frame.file_name):
            yield SourceLine(frame.file_name, frame.line_num)


def is_stale(body: Any, traceback: Any) -> bool:
    """Whether an equation of one of JAX's own functions carries the line of some earlier caller.

    That happens if the function was first traced, and so cached, while another equation was replayed. All of
    its own equations then share one traceback; those of a function that it was given have their own.
    """
    filename = body.debug_info.func_filename
    if traceback is None or filename is None or not filename.startswith(_JAX):
        return False
    is_shared = traceback is body.eqns[-1].source_info.traceback
    return is_shared and all(frame.file_name != filename for frame in traceback.frames)


def current_origin() -> source_info_util.SourceInfo:
    """The source of the equation being replayed."""
    return source_info_util.current()


def as_from(origin: source_info_util.SourceInfo) -> AbstractContextManager:
    """Within this, new equations and errors carry that source."""
    return source_info_util.user_context(origin.traceback, name_stack=origin.name_stack)


def is_from_user(origin: source_info_util.SourceInfo) -> bool:
    line = source_line([origin.traceback], skip_libraries=True)
    return line is not None and not is_installed(line.filename)


def describe(origin: source_info_util.SourceInfo | None) -> str | None:
    """The user's line, after the names of any `jax.named_scope` around it."""
    if origin is None:
        return None
    scopes = [entry.name for entry in origin.name_stack.stack if type(entry).__name__ == "Scope"]
    line = source_line([origin.traceback], skip_libraries=True)
    if scopes and (line is None or is_installed(line.filename)):
        return "/".join(scopes)
    return None if line is None else f"{'/'.join(scopes)}, {line}" if scopes else str(line)
