"""The windows of unbounded variables over many draws: those of a trace, and those that a sampler makes."""

import contextlib
import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from sumout._base.text import format_bytes
from sumout._frontend.terms import SummedTerms
from sumout._marginal.unbounded.tails import Windows
from sumout._marginal.unbounded.windows import TOLERANCE, Probe, Reading, is_short
from sumout.errors import IntractableError, RangeWarning, SumoutError

type Named = dict[str, range]
type Scores = dict[str, np.ndarray]

# A sampler's first point may be far from the posterior, so its windows follow that point only so far.
_START_SIZE, _START_WORK = 1024, 2**22
# A whole run has draws that are more extreme than any of a trial's.
_MARGIN = 1.5
# Sampling takes many thousand sweeps. If a posterior has outrun this many widenings, the next may take only
# a part of the memory budget, or this many bytes if that is more.
_PATIENCE, _FOR_ENDLESS, _ALWAYS_AFFORDABLE = 4, 256, 2**24
# The search for the prior's other modes looks at this many draws, in this part of the memory budget.
_PRIOR_DRAWS, _FOR_PRIOR = 64, 32


class Trial(NamedTuple):
    """A short run of one chain of NUTS, to find the windows."""

    tune: int = 150
    draws: int = 100
    depth: int = 7


TRIAL = Trial()


@dataclass(frozen=True)
class _Check:
    """Of a model's windows, at `parameters` with one leading axis of draws."""

    summed: SummedTerms
    parameters: Any

    @functools.cached_property
    def _draws(self) -> list[Probe]:
        leaves = jax.tree.leaves(self.parameters)
        # As in any compiled program, the values of integer parameters must not key the analysis.
        with self.summed.precision():
            sums = self.summed.from_shapes(
                lambda x: self.density.sums([x], {})[0], jax.tree.map(lambda x: x[0], self.parameters)
            )
        return [sums.probe_at([x[i] for x in leaves]) for i in range(len(leaves[0]) if leaves else 1)]

    @property
    def density(self) -> Any:
        return self.summed.unbounded

    def named(self, windows: Windows) -> Named:
        return dict(zip(self.density.search.names, windows, strict=True))

    def windows(self, start: Mapping[str, range]) -> Windows:
        """The model's own, but for the free ones that `start` has."""
        search, found = self.density.search, []
        for name, leaf in zip(search.names, search.leaves, strict=True):
            own = start.get(name)
            fits = own and not leaf.is_fixed and leaf.floor <= own[0] and own[-1] <= leaf.ceiling
            found.append(own if own and fits else self.summed.latents[name].window)
        return tuple(found)

    def _readings(self, windows: Windows, budget: int) -> Generator[Reading]:
        with self.summed.precision():
            for probe in self._draws:
                yield probe(windows, budget)

    def worst(self, windows: Windows, budget: int, stops: bool = False) -> Reading:
        """The greatest tails of any draw; or if it `stops`, those of the first that a free window cuts."""
        is_free, found = self.density.search.is_free, None
        with contextlib.closing(self._readings(windows, budget)) as readings:
            for reading in readings:
                own = reading.tails
                if stops and is_short(np.where(is_free, own.lost, 0)).any():
                    return reading
                found = own if found is None else jax.tree.map(np.fmax, found, own)
        return reading._replace(tails=found or reading.tails)

    def warn_of_given(self, windows: Windows, lost: np.ndarray) -> None:
        """If a given support cuts off probability, judging by the draw where it seems to cut most."""
        search = self.density.search
        if not (is_short(lost) & ~search.is_free).any():
            return

        def loss(reading: Reading) -> tuple[float, float]:
            tails, given = reading.tails, np.flatnonzero(~search.is_free)
            at_ends = sum(tails.profiles[i][[0, -1]][tails.lost[i] > 0].sum() for i in given)
            return (tails.lost[given].sum(), at_ends) if np.isfinite(tails.total) else (0, 0)

        readings = list(self._readings(windows, search.budget))
        worst = max(range(len(readings)), key=lambda i: loss(readings[i]))
        if np.isfinite(readings[worst].tails.total):
            with self.summed.precision():
                message = search.cut_off(windows, readings[worst].tails.lost, self._draws[worst])
            if message:
                warnings.warn(message, RangeWarning, stacklevel=2)


def covering(summed: SummedTerms, parameters: Any, start: Mapping[str, range]) -> SummedTerms:
    """The model within windows that hold the posterior at every draw. The search begins at `start`."""
    if summed.unbounded is None or summed.is_settled:
        return summed
    check = _Check(summed, parameters)
    probe = functools.partial(check.worst, stops=True)
    search, windows = summed.unbounded.search, check.windows(start)
    if start and any(x.start > leaf.floor for leaf, x in zip(search.leaves, windows, strict=True)):
        # The windows may be those of other data, which ruled out the low values.
        windows = _with_modes_of_prior(summed.within(check.named(windows)), parameters)
    windows, reading = search.covering(windows, probe)
    check.warn_of_given(windows, reading.tails.lost)
    return summed.within(check.named(windows))


def until_stable[T](
    summed: SummedTerms,
    parameters: Any,
    compute: Callable[[SummedTerms], T],
    logs: Callable[[Any], Scores] = dict,
) -> T:
    """A result that is given only some of the observations, and so may need wider windows than all do.

    The free windows widen until its `logs` hold still. If they then move with the given ones, that warns.
    """
    if summed.unbounded is None:
        return compute(summed)
    search, windows = summed.unbounded.search, _with_modes_of_prior(summed, parameters)

    def within(windows: Windows) -> T:
        return compute(summed.within(dict(zip(search.names, windows, strict=True))))

    def agree(old: T, new: T) -> bool:
        return _agree(logs(old), logs(new))

    found, factor = within(windows), _MARGIN
    while (wider := search.widened(windows, factor)) != windows:
        try:
            before, found = found, within(wider)
        except IntractableError as error:
            raise search.endless(windows, np.broadcast_to(search.is_free, (len(windows), 2))) from error
        if agree(before, found):
            break
        windows, factor = wider, 2
    is_watched = np.array([[summed.latents[name].is_watched] for name in search.names]) & ~search.is_free
    with contextlib.suppress(SumoutError, IndexError):  # The model may not even be defined beyond them.
        if is_watched.any() and not agree(found, within(search.widened(windows, _MARGIN, is_watched))):
            names, i = (
                [f"`{x}`" for x in itertools.compress(search.names, is_watched)],
                int(is_watched.argmax()),
            )
            wider = search.widened(windows, 4, is_watched)
            warnings.warn(
                f"The `support` of {' or '.join(names[:12])} cuts off values that are probable given only "
                "some of the observations. Leave `support` out, or pass a wider one, such as "
                f"{search.leaves[i].declaration(search.names[i], wider[i])}.",
                RangeWarning,
                stacklevel=2,
            )
    return found


def _with_modes_of_prior(summed: SummedTerms, parameters: Any) -> Windows:
    """The model's windows, with any mode of the prior beyond a valley, such as a zero-inflated count's zero.

    Observations may have ruled such a mode out. Without them it counts, and no check of an end shows it.
    """
    check = _Check(summed.prior(), jax.tree.map(lambda x: x[:: -(-len(x) // _PRIOR_DRAWS)], parameters))
    search, own = check.density.search, check.windows({})
    free, found = np.flatnonzero(search.is_free).tolist(), list(own)
    windows = tuple(
        range(x.start if leaf.is_fixed or leaf.low is None else leaf.low, x.stop)
        for leaf, x in zip(search.leaves, own, strict=True)
    )
    with contextlib.suppress(IntractableError):
        for _ in range(_PATIENCE if free else 0):
            tails = check.worst(windows, search.budget // _FOR_PRIOR).tails
            for i in free:
                profile, seen = tails.profiles[i], windows[i]
                below, above = profile[own[i].start - seen.start :: -1], profile[own[i][-1] - seen.start :]
                found[i] = range(
                    (seen if _rises(below) else own[i]).start, (seen if _rises(above) else own[i]).stop
                )
            if not (is_pressed := search.is_free & (tails.lost > 1)).any():
                break
            windows = search.widened(windows, 4, is_pressed)
    return tuple(found)


def _rises(outwards: np.ndarray) -> bool:
    return bool((outwards > 100 * np.minimum.accumulate(outwards) + TOLERANCE**2).any())


def _agree(old: Scores, new: Scores) -> bool:
    def tolerance(x: np.ndarray) -> float:
        return max(TOLERANCE / 2, 256 * float(np.finfo(x.dtype).eps))

    return all(np.allclose(old[name], x, 64 * np.finfo(x.dtype).eps, tolerance(x)) for name, x in new.items())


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
    check = _Check(summed, start() if is_trial else None)
    windows = _first_windows(check) if is_trial else check.windows({})
    while True:
        try:
            result, parameters = run(check.named(windows), is_trial)
        except IntractableError as refusal:  # A sampler holds a little more than the check does.
            if error is None:
                raise
            raise error from refusal
        check = _Check(summed, parameters)
        tails = check.worst(windows, search.budget).tails
        if not is_short(lost := np.where(search.is_free, tails.lost, 0)).any():
            if not is_trial:
                check.warn_of_given(windows, tails.lost)
                return result, check.named(windows)
            roomy = search.widened(search.tightened(windows, tails.profiles), _MARGIN)
            windows, is_trial = roomy if may_narrow and _holds(check, roomy) else windows, False
            continue
        is_pressed, budget, widenings = lost.max() > 1, search.budget, widenings + 1
        if widenings > _PATIENCE:
            budget = min(budget, max(budget // _FOR_ENDLESS, _ALWAYS_AFFORDABLE))
        steps = (
            search.widened(windows, x, search.nearly_short(lost)) for x in [4, 2, 1.25][not is_pressed :]
        )
        error = search.endless(windows, lost)
        if (wider := next((x for x in steps if _fits(check, x, budget)), None)) is None:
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


def _fits(check: _Check, windows: Windows, budget: int) -> bool:
    try:
        with check.summed.precision():
            check._draws[0](windows, budget)
    except IntractableError:
        return False
    return True


def _holds(check: _Check, windows: Windows) -> bool:
    """Whether they fit, and pass the check. An end in a valley of the posterior does not."""
    search = check.density.search
    with contextlib.suppress(IntractableError):
        lost = check.worst(windows, search.budget, stops=True).tails.lost
        return not is_short(np.where(search.is_free, lost, 0)).any()
    return False


def _first_windows(check: _Check) -> Windows:
    """Windows in which the first point is possible, and that hold its posterior if that is cheap."""
    search, windows = check.density.search, check.windows({})
    while True:
        reading = check.worst(windows, search.budget)
        tails, is_large = reading.tails, max(map(len, windows)) >= _START_SIZE or reading.work() > _START_WORK
        if not is_short(lost := np.where(search.is_free, tails.lost, 0)).any():
            return windows
        if np.isfinite(tails.total) and is_large:
            return windows
        wider = search.widened(windows, 4 if lost.max() > 1 else 2, search.nearly_short(lost))
        if not _fits(check, wider, search.budget // 8):
            return windows if np.isfinite(tails.total) else check.windows({})
        windows = wider
