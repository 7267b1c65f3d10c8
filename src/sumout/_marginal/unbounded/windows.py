"""Choose the windows, the values that unbounded variables are summed over, from the tails within them."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from sumout._base.text import format_bytes
from sumout._graph.support import Unbounded
from sumout._marginal.unbounded.tails import REACH, Tails, Windows
from sumout.errors import IntractableError, RangeWarning

TOLERANCE = 1e-9
# For all the estimated tails together. One that falls like a power is heavier than its estimate.
_ALLOWED = TOLERANCE / 10
# A new window leaves out this much less than it may, so that it also serves nearby parameters.
_SPARE = 1e-3
# Table entries. Up to the first, a call's overhead hides the sum; up to the second, compiling does.
_FREE_WORK, _CHEAP_WORK = 2**15, 2**23
# Where nothing shows that a wider window would help, the search takes only these parts of the memory budget.
_FOR_IMPOSSIBLE, _FOR_ADVICE = 8, 32
# Most results hold still at once, and a small step shows that cheaply.
_FIRST_STEP = 1.5


class Reading(NamedTuple):
    """The tails in NumPy, at one point or the worst of many, and a sweep's cost in table entries."""

    tails: Tails
    work: Callable[[], int]


# From windows and a memory budget. Raises IntractableError if they do not fit it.
type Probe = Callable[[Windows, int], Reading]


def is_short[A](lost: A) -> A:
    """Which ends are to blame, if the estimates of what lies beyond them add up to too much."""
    return (lost.sum() > _ALLOWED) & (lost > _ALLOWED / lost.size)  # type: ignore[attr-defined]


def moved(old: Windows, new: Windows) -> np.ndarray:
    """Which ends differ: `(arrays, 2)`."""
    return np.array([(x.start != y.start, x.stop != y.stop) for x, y in zip(old, new, strict=True)])


def fits(probe: Probe, windows: Windows, budget: int) -> bool:
    try:
        probe(windows, budget)
    except IntractableError:
        return False
    return True


def agree(old: Any, new: Any, are_logs: bool) -> bool:
    """Whether two pytrees of results, from a window and a wider one, are equal within the tolerance."""

    def is_close(old: np.ndarray, new: np.ndarray) -> bool:
        eps = float(np.finfo(new.dtype).eps)
        tolerance = max(TOLERANCE / 2, 256 * eps)
        return np.allclose(old, new, 64 * eps if are_logs else tolerance, tolerance, equal_nan=True)

    return jax.tree.all(jax.tree.map(is_close, old, new))


def first_windows(leaves: Sequence[Unbounded]) -> Windows:
    size = min(max(2**10 // max(sum(math.prod(x.shape) for x in leaves), 1), 32), 128)
    starts = [x.floor if x.low is not None else min(-size // 2, x.ceiling + 1 - size) for x in leaves]
    return tuple(x.guess or _clipped(x, start, start + size) for x, start in zip(leaves, starts, strict=True))


def _clipped(leaf: Unbounded, start: float, stop: float) -> range:
    return range(int(max(start, leaf.floor)), int(min(stop, leaf.ceiling + 1)))


@dataclass(frozen=True)
class Search:
    """For the unbounded arrays of one density, which have these `names`."""

    leaves: Sequence[Unbounded]
    names: Sequence[str]
    budget: int

    @property
    def is_free(self) -> np.ndarray:
        """Which windows may change: `(arrays, 1)`."""
        return np.array([[not x.is_fixed] for x in self.leaves])

    def free(self, lost: np.ndarray) -> np.ndarray:
        """What is `lost` at the ends that may move."""
        return np.where(self.is_free, lost, 0)

    def named(self, windows: Windows) -> dict[str, range]:
        return dict(zip(self.names, windows, strict=True))

    def widened(self, windows: Windows, factor: float, ends: np.ndarray | None = None) -> Windows:
        """These `ends`, by default the free ones, move out by `factor - 1` times their windows' sizes."""
        chosen = np.broadcast_to(self.is_free if ends is None else ends, (len(windows), 2))
        return tuple(
            _clipped(leaf, own.start - below * step, own.stop + above * step)
            for leaf, own, (below, above) in zip(self.leaves, windows, chosen.tolist(), strict=True)
            for step in [math.ceil((factor - 1) * max(len(own), 2 * REACH))]
        )

    def from_floor(self, windows: Windows) -> Windows:
        """The free windows from their least values, which may have a spike that other data ruled out."""
        return tuple(
            own if leaf.is_fixed or leaf.low is None else range(leaf.low, own.stop)
            for leaf, own in zip(self.leaves, windows, strict=True)
        )

    def covering(
        self, windows: Windows, probe: Probe, spanning: Callable[[Windows], Windows]
    ) -> tuple[Windows, Reading]:
        """Windows that leave out nothing that matters, and not far more than they need, with their reading.

        Raises IntractableError if there are none within the budget. If no state is possible however far it
        looks, it warns and gives the first windows. `spanning` takes in any far modes, as in `Sums`.
        """
        windows, reading = self._by_ends(windows, probe)
        if (wider := spanning(windows)) == windows:
            return windows, reading
        if not fits(probe, wider, self.budget):
            raise self.endless(windows, moved(windows, wider))
        return self._by_ends(wider, probe)

    def _by_ends(self, windows: Windows, probe: Probe) -> tuple[Windows, Reading]:
        first = windows, reading = windows, probe(windows, self.budget)
        while is_short(lost := self.free(reading.tails.lost)).any():
            is_impossible = reading.tails.total == -np.inf
            try:
                budget = self.budget // (_FOR_IMPOSSIBLE if is_impossible else 1)
                windows, reading = self._wider(windows, lost, reading.work(), probe, budget)
            except IntractableError as error:
                if not is_impossible:
                    raise self.endless(windows, lost) from error
                self.warn(windows, lost, is_impossible=True)
                return first
        tight = self.tightened(windows, reading.tails.profiles)
        is_wasteful = any(len(own) > 2 * len(least) for own, least in zip(windows, tight, strict=True))
        if is_wasteful and reading.work() > _FREE_WORK and np.isfinite(reading.tails.total):
            closer = probe(tight, self.budget)
            if not is_short(self.free(closer.tails.lost)).any():
                return tight, closer
        return windows, reading

    def settled[T](
        self,
        windows: Windows,
        found: T,
        compute: Callable[[Windows], T],
        is_still: Callable[[T, T], bool],
        growth: float,
    ) -> tuple[T, Windows, Exception | None]:
        """A result, `found` in windows that may be too short for it, from the first where it holds still.

        With the last windows but one; or if wider ones do not fit or overflow, the last, and that error.
        """
        factor = _FIRST_STEP
        while (wider := self.widened(windows, factor)) != windows:
            try:
                if is_still(found, new := compute(wider)):
                    return new, windows, None
            except (IntractableError, OverflowError) as error:
                return found, windows, error
            found, windows, factor = new, wider, growth
        return found, windows, None

    def nearly_short(self, lost: np.ndarray) -> np.ndarray:
        """The ends to move. Each step costs a compilation, so those that may soon be short are among them.

        If the posterior is pressed against an end, its other tails say little, and all move.
        """
        return self.is_free & ((lost > _ALLOWED * _SPARE**2) | (lost.max() > 1))

    def _wider(
        self, windows: Windows, lost: np.ndarray, work: int, probe: Probe, budget: int
    ) -> tuple[Windows, Reading]:
        """The boldest step that fits."""
        steps = [(2.0, self.nearly_short(lost)), (1.25, is_short(lost))]
        if lost.max() > 1:
            steps.insert(
                0, (max(2 ** min(int(math.log2(_CHEAP_WORK / max(work, 1)) / 2), 4), 2), self.is_free)
            )
        for factor, ends in steps[:-1]:
            with contextlib.suppress(IntractableError):
                return (wider := self.widened(windows, factor, ends)), probe(wider, budget)
        return (wider := self.widened(windows, *steps[-1])), probe(wider, budget)

    def tightened(self, windows: Windows, profiles: Sequence[np.ndarray]) -> Windows:
        """The part of each free window that its profile needs, with a margin."""
        least = _ALLOWED * _SPARE / len(windows)
        return tuple(
            own if leaf.is_fixed else _needed(leaf, own, profile, least)
            for leaf, own, profile in zip(self.leaves, windows, profiles, strict=True)
        )

    def endless(self, windows: Windows, lost: np.ndarray) -> IntractableError:
        """It names the array that has `lost` most, of `(arrays, ends)`."""
        i = int(np.argmax(lost.max(1)))
        name, own = self.names[i], windows[i]
        return IntractableError(
            f"The posterior of `{name}` has no usable end within the memory budget of "
            f"{format_bytes(self.budget)}: it still reaches beyond {own[0]} to {own[-1]}. It may not be "
            "identified, as abundance is not when detection can be as low as it likes. Give the parameters "
            f"informative priors, pass a larger `memory_budget`, or cut the sum off with "
            f"{self.leaves[i].declaration(name, own)}."
        )

    def warn(self, windows: Windows, lost: np.ndarray, is_impossible: bool = False) -> None:
        """Of a result from these windows, which cannot be widened."""
        i = int(np.argmax(lost.max(1)))
        name, own, wider = self.names[i], windows[i], self.widened(windows, 4, lost > 0)[i]
        problem = (
            "No state is possible at some parameters"
            if is_impossible
            else "A sum is too low at some parameters"
        )
        warnings.warn(
            f"{problem} with `{name}` from {own[0]} to {own[-1]}, which is as far as its range can widen "
            "here. That does no harm at a point that a sampler rejects, or leaves during warm-up. Otherwise "
            f"pass {self.leaves[i].declaration(name, wider)}, or a wider one.",
            RangeWarning,
            stacklevel=2,
        )

    def cut_off(self, windows: Windows, lost: np.ndarray, probe: Probe) -> str | None:
        """The warning, if fixed windows leave out probability that matters. Wider ones show how much."""
        is_blamed = ~self.is_free & is_short(lost)
        if not is_blamed.any():
            return None
        outside, wider = np.where(is_blamed, lost, 0).sum(1), windows
        advised = self.widened(windows, 4, is_blamed)
        # Values beyond a given support may be ones that the model cannot even evaluate.
        with contextlib.suppress(IntractableError, IndexError):
            for _ in range(3):
                wider = self.widened(wider, 4, is_blamed | (lost > 0))
                tails = probe(wider, self.budget // _FOR_ADVICE).tails
                if not np.isfinite(tails.total):
                    continue
                is_enough, advised = (
                    not is_short(tails.lost).any(),
                    self.widened(wider, 4, is_short(tails.lost)),
                )
                for i in np.flatnonzero(~self.is_free).tolist():
                    profile, start = tails.profiles[i], windows[i].start - wider[i].start
                    outside[i] = profile[:start].sum() + profile[start + len(windows[i]) :].sum()
                if is_enough:
                    needed = zip(self.leaves, wider, tails.profiles, strict=True)
                    advised = tuple(_needed(*own, _ALLOWED * _SPARE) for own in needed)
                    break
        if outside.sum() <= TOLERANCE:
            return None
        i, *others = (int(i) for i in np.argsort(-outside) if outside[i] > TOLERANCE / len(outside))
        name, own = self.names[i], windows[i]
        covering = range(min(own.start, advised[i].start), max(own.stop, advised[i].stop))
        also = f" So do those of {', '.join(f'`{self.names[j]}`' for j in others[:12])}." if others else ""
        return (
            f"The `support` of `{name}`, {own[0]} to {own[-1]}, cuts off values that have posterior "
            f"probability, so results are not those of the model as written.{also} Leave `support` out, or "
            f"pass {self.leaves[i].declaration(name, covering)}."
        )


def _needed(leaf: Unbounded, window: range, profile: np.ndarray, least: float) -> range:
    """The values whose tails, as the check sees them, hold more than `least`, and a margin."""
    first = int(np.argmax(np.cumsum(profile) > least))
    last = len(profile) - int(np.argmax(np.cumsum(profile[::-1]) > least))
    size = last - first
    start, stop = window.start + first - size // 4 - REACH, window.start + last + REACH
    if start - leaf.floor < max(size // 2, 8 * REACH):  # Too little to gain, for one more end to watch.
        start = int(leaf.floor)
    else:
        stop += size // 4
    # Few sizes, so that arrays with like posteriors get equal tables, and nearby points one analysis.
    step = max(2 ** ((stop - start).bit_length() - 3), 2 * REACH)
    return _clipped(leaf, start, start + step * math.ceil((stop - start) / step))
