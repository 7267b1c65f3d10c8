"""Windows of unbounded variables around a sampler: found by trial runs, and checked at every draw."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sumout._base.text import format_bytes
from sumout._frontend.terms import SummedTerms
from sumout._frontend.windows import WindowCheck
from sumout._marginal.unbounded.tails import Windows
from sumout._marginal.unbounded.windows import is_short, moved
from sumout.errors import IntractableError

type Named = dict[str, range]

# A sampler's first point may be far from the posterior, so its windows follow that point only so far.
_START_SIZE, _START_WORK = 1024, 2**22
# A whole run has draws that are more extreme than any of a trial's.
_MARGIN = 1.5
# Sampling takes many thousand sweeps. If a posterior has outrun this many widenings, the next may take only
# a part of the memory budget, or this many bytes if that is more.
_PATIENCE, _FOR_ENDLESS, _ALWAYS_AFFORDABLE = 4, 256, 2**24


class Trial(NamedTuple):
    """A short run of one chain of NUTS, to find the windows."""

    tune: int = 150
    draws: int = 100
    depth: int = 7


TRIAL = Trial()


def sample_within_windows[T](
    summed: SummedTerms, start: Callable[[], Any], run: Callable[[Named, bool], tuple[T, Any]]
) -> tuple[T, Named]:
    """A sampler's result, from windows that hold the posterior at each of its draws, and those windows.

    Within a run the windows are fixed, so the gradient has no check to make. That samples a posterior which
    is too low only where the check fails, and which gets there only by way of points where it just fails.

    Args:
        start: gives the parameters at a first point, with a leading axis of 1.
        run: from windows, and whether this is a short trial, to a result and the parameters at its draws.
    """
    if summed.unbounded is None:
        return run({}, False)[0], {}
    search, widenings, error = summed.unbounded.search, 0, None
    is_trial = may_narrow = bool(search.is_free.any())
    check = WindowCheck(summed, start() if is_trial else None)
    windows = _first_windows(check) if is_trial else check.windows({})
    while True:
        try:
            result, parameters = run(search.named(windows), is_trial)
        except IntractableError as refusal:  # A sampler holds a little more than the check does.
            if error is None:
                raise
            raise error from refusal
        check = WindowCheck(summed, parameters)
        tails = check.worst(windows, search.budget).tails
        if is_short(lost := search.free(tails.lost)).any():
            is_pressed = lost.max() > 1
            steps = [
                search.widened(windows, x, search.nearly_short(lost)) for x in [4, 2, 1.25][not is_pressed :]
            ]
        elif is_trial:
            roomy = search.widened(search.tightened(windows, tails.profiles), _MARGIN)
            windows, is_trial = roomy if may_narrow and _holds(check, roomy) else windows, False
            continue
        elif (spanning := check.spanning(windows)) != windows:
            is_pressed, steps, lost = False, [spanning], moved(windows, spanning)
        else:
            check.warn_of_given(windows, tails.lost)
            return result, search.named(windows)
        budget, widenings, error = search.budget, widenings + 1, search.endless(windows, lost)
        if widenings > _PATIENCE:
            budget = min(budget, max(budget // _FOR_ENDLESS, _ALWAYS_AFFORDABLE))
        if (wider := next((x for x in steps if check.fits(x, budget)), None)) is None:
            if budget < search.budget:
                error.add_note(
                    f"The draws followed its range through {widenings - 1} widenings. After that, sampling "
                    f"stops at {format_bytes(budget)}, as it would take days to reach the whole budget."
                )
            raise error
        if not is_trial:
            may_narrow = False  # or a later trial could lead back to these windows
            name = search.names[int(np.argmax(lost.max(1)))]
            logging.getLogger("sumout").warning(
                f"Some draws need a wider range for `{name}`. Sampling again."
            )
        windows, is_trial = wider, is_trial or is_pressed


def _holds(check: WindowCheck, windows: Windows) -> bool:
    """Whether they fit, and pass the check. An end in a valley of the posterior does not."""
    search = check.search
    with contextlib.suppress(IntractableError):
        lost = check.worst(windows, search.budget, stops=True).tails.lost
        return not is_short(search.free(lost)).any()
    return False


def _first_windows(check: WindowCheck) -> Windows:
    """Windows in which the first point is possible, and that hold its posterior if that is cheap."""
    search, windows = check.search, check.windows({})
    while True:
        reading = check.worst(windows, search.budget)
        tails, is_large = reading.tails, max(map(len, windows)) >= _START_SIZE or reading.work() > _START_WORK
        if not is_short(lost := search.free(tails.lost)).any():
            return windows
        if np.isfinite(tails.total) and is_large:
            return windows
        wider = search.widened(windows, 4 if lost.max() > 1 else 2, search.nearly_short(lost))
        if not check.fits(wider, search.budget // 8):
            return windows if np.isfinite(tails.total) else check.windows({})
        windows = wider
