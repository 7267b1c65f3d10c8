"""After a refusal, find arrays of variables that can be summed out if the others are given."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from sumout._graph.refusals import Refusal
from sumout._marginal.traced import Traced
from sumout.errors import IntractableError, SumoutError

# Each attempt is a whole analysis, and a refusal should be quick.
_ATTEMPTS = 4
_FITS = "Summing out only some of the variables fits the budget."


def add_what_fits(error: IntractableError, traced: Traced, analyse: Callable[[Traced], Any]) -> None:
    """Give the error the arrays that fit, if an analysis of them succeeds."""
    if error.refusal is None:
        return
    names = [block.name for block in traced.variables.blocks]
    waiting, tried = _more_given(frozenset(), error.refusal, traced), set[frozenset[str]]()
    while waiting and len(tried) < _ATTEMPTS:
        if (given := waiting.pop(0)) in tried or given.issuperset(names):
            continue
        tried.add(given)
        try:
            analyse(_with_given(traced, given))
        except IntractableError as again:
            waiting += _more_given(given, again.refusal, traced)
        except SumoutError:  # The given ones decide which of the others meet.
            continue
        else:
            error.refusal = replace(error.refusal, fitting=tuple(x for x in names if x not in given))
            error.add_note(_advice(error.refusal.fitting, sorted(given)))
            return


def reword_what_fits(error: IntractableError, advice: Callable[[Collection[str]], str | None]) -> None:
    """Put a front end's words for the arrays that fit, if it has any, in the place of ours."""
    if error.refusal and error.refusal.fitting:
        error.__notes__ = [note for note in error.__notes__ if not note.startswith(_FITS)]
        if words := advice(error.refusal.fitting):
            error.add_note(f"{_FITS} {words}")


def _advice(fitting: Sequence[str], given: Sequence[str]) -> str:
    return (
        f"{_FITS} Keep {', '.join(fitting)} in `support`, and make {', '.join(given)} an argument of the log "
        "density, for a sampler to step under `jit`."
    )


def _more_given(given: frozenset[str], refusal: Refusal | None, traced: Traced) -> list[frozenset[str]]:
    """Each choice adds one of the arrays that are to blame, the smallest first.

    Names that differ only in their digits, as a loop makes them, count as one array.
    """
    counts = {block.name: math.prod(block.shape) for block in traced.variables.blocks}
    stems = {name: re.sub(r"\d+", "", name) for name in counts}
    if len(set(stems.values())) == 1:
        stems = {name: name for name in counts}
    blamed = [name for name in (refusal.arrays if refusal else ()) if name in counts] or list(counts)
    choices = [
        given | {name for name in counts if stems[name] == stem}
        for stem in dict.fromkeys(map(stems.get, blamed))
    ]
    return sorted(choices, key=lambda names: sum(counts[name] for name in names))


def _with_given(traced: Traced, given: Collection[str]) -> Traced:
    """The same density, in which these arrays are traced arguments."""
    blocks, inputs = traced.variables.blocks, traced.program.inputs
    kept = [i for i, block in enumerate(blocks) if block.name not in given]
    moved = [i for i, block in enumerate(blocks) if block.name in given]
    return replace(
        traced,
        program=replace(traced.program, inputs=(*(inputs[i] for i in kept + moved), *inputs[len(blocks) :])),
        variables=replace(traced.variables, blocks=tuple(blocks[i] for i in kept)),
        lows=[traced.lows[i] for i in kept],
        names=[*(blocks[i].name for i in moved), *traced.names],
    )
