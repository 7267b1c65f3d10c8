"""Trace a NaN that a solver made back to the function that it was given.

A vector field that returns infinity or NaN makes the step size NaN, which ends the solver's loop, and only
then is the output's NaN made. No NaN flows from the cause to the output, so `tags.py` blames the solver.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from sumout._debug.intercept import flow
from sumout._debug.intercept.tags import OTHER, Tagged, Tagger, can_hold_nan, laid_out_like
from sumout._debug.replay import walk
from sumout._debug.replay.walk import NEVER, Place, Record
from sumout._ir.source import SourceLine, is_installed, source_lines


def _user_lines(equations: Sequence[JaxprEqn], caller: Any) -> list[SourceLine]:
    """The innermost two of the user's frames. The second tells a one-line lambda from the line around it."""
    return next(filter(None, map(_innermost_two, walk.tracebacks(equations, caller))), [])


@functools.lru_cache(maxsize=256)
def _innermost_two(traceback: Any) -> list[SourceLine]:
    return [line for line in source_lines(traceback) if not is_installed(line.filename)][:2]


def call_around(site: walk.EquationResult, caller: Any) -> SourceLine | None:
    """The user's line, if the site is in a loop and both are a library's own code, called from that line."""
    lines = _user_lines(site.equations, caller)
    for depth, eqn in enumerate(site.equations[:-1], 1):
        if eqn.primitive.name in ("scan", "while") and _user_lines(site.equations[:depth], caller) == lines:
            return lines[0] if lines else None
    return None


class Solver(NamedTuple):
    call: SourceLine
    caller: Any  # The source of the outermost equation.


class _HandoverTagger(Tagger):
    """Tags the infinities and NaNs that the user's code makes under the solver's call.

    `Record.kept` has the least tag that the solver's own code has read, and whether the target is infinite.
    """

    def __init__(self, solver: Solver, target: Any) -> None:
        super().__init__(target)
        self._solver = solver

    @staticmethod
    def is_followed(array: Any) -> Any:
        return ~jnp.isfinite(array)

    def observe(
        self, place: Place, operands: list[Tagged], results: list[Any], record: Record
    ) -> tuple[list[Tagged], Record]:
        nested = (place.equations[:depth] for depth in range(1, len(place.equations) + 1))
        by_solver = [_user_lines(outer, self._solver.caller)[:1] == [self._solver.call] for outer in nested]
        tags, (least, infinite) = [operand.tags for operand in operands], record.kept
        if by_solver[-1]:
            read = [tag[...].min(initial=NEVER) for tag in tags if tag is not None]
            least = functools.reduce(jnp.minimum, read, least)
            record = record._replace(kept=(least, infinite))
        if by_solver[-1] or not any(by_solver) or not any(map(can_hold_nan, results)):
            return [self.from_elsewhere(result) for result in results], record
        inherited = flow.result_tags(place.equations[-1], [x.array for x in operands], tags, results)
        claimed, after = self.claim(place, operands, results, inherited, record)
        if can_hold_nan(results[0]) and not walk.is_ref(results[0]):
            infinite |= after.is_hit & ~record.is_hit & ~jnp.isnan(results[0]).any()
        return claimed, after._replace(kept=(least, infinite))

    def from_elsewhere(self, array: Any) -> Tagged:
        """An array that the user's function did not make: its infinities and NaNs are tagged `OTHER`."""
        if not can_hold_nan(array) or walk.is_ref(array):
            return self.wrap(array)
        return Tagged(array, laid_out_like(array, jnp.where(jnp.isfinite(array), np.int32(NEVER), OTHER)))


def follow(
    eqn: JaxprEqn, refs: tuple[bool, ...], solver: Solver, operands: list[Any], target: Any
) -> tuple[Record, walk.Sites]:
    """Replay the equation that holds the solver. The two passes are those of `tags.follow`."""
    tagger = _HandoverTagger(solver, target)
    inputs = walk.restore([tagger.from_elsewhere(x) for x in operands], refs)
    _, record = tagger.equation(eqn, inputs, Record(kept=(np.int32(NEVER), np.False_)))
    return record, tagger.sites
