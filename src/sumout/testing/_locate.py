"""Find the source line of a failure, by checking the result of every line instead of the outputs."""

import collections
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive

from sumout._debug.replay import bodies, trace
from sumout._debug.replay.trace import Params
from sumout._ir.source import SourceLine, is_installed, is_machinery, source_line
from sumout.testing._case import Case, Finding, Outputs, as_numbers


class _Path(NamedTuple):
    line: SourceLine
    turn: int


class _Recorder:
    """Keeps the arrays that each line makes and does not itself go on to use."""

    def __init__(self) -> None:
        self.made: dict[int, tuple[SourceLine, Any]] = {}

    def __call__(self, primitive: Primitive, values: list[Any], params: Params) -> Any:
        if (body := bodies.body_to_inline(primitive, params, strip_calls=True)) is not None:
            return trace.call_with(self, bodies.evaluate, body, values)
        result = primitive.bind(*values, **params)
        line = source_line([trace.current_source().traceback], skip_libraries=True)
        if line is not None:
            for value in values:
                if id(value) in self.made and self.made[id(value)][0] == line:
                    del self.made[id(value)]
            arrays = [x for x in trace.results_of(primitive, result) if isinstance(x, jax.Array)]
            self.made.update({id(array): (line, array) for array in arrays})
        return result


def line_of_difference(check: Callable[[Case], Iterable[Finding]], case: Case) -> SourceLine | None:
    """The first line whose results fail the check."""

    def line_by_line(*inputs: Any) -> Outputs:
        recorder, turns = _Recorder(), collections.Counter[SourceLine]()
        trace.call_with(recorder, case.run, *inputs)
        arrays = collections.OrderedDict()
        for line, array in recorder.made.values():
            turns[line] += 1
            arrays[_Path(line, turns[line])] = as_numbers(array)
        return Outputs(arrays)

    try:
        paths = (finding.path for finding in check(replace(case, run=line_by_line)))
        return next((path.line for path in paths if isinstance(path, _Path)), None)
    except Exception:  # The failure itself is reported either way.
        return None


def line_of_error(error: BaseException) -> SourceLine | None:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    lines = [SourceLine(f.filename, f.lineno) for f in frames if f.lineno and not is_machinery(f.filename)]
    return next((line for line in lines if not is_installed(line.filename)), lines[0] if lines else None)
