"""Windows of unbounded variables that serve all the draws of a trace."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Generator, Mapping
from typing import Any, cast

import jax
import numpy as np

from sumout._frontend.terms import SummedTerms
from sumout._marginal.unbounded.density import UnboundedDensity
from sumout._marginal.unbounded.far import rises
from sumout._marginal.unbounded.sums import Sums
from sumout._marginal.unbounded.tails import Windows
from sumout._marginal.unbounded.windows import TOLERANCE, Reading, agree, fits, is_short
from sumout.errors import IntractableError, RangeWarning, SumoutError

# A search for other modes looks at this many of the draws.
_FEW_DRAWS = 64
# That for the prior's takes this part of the memory budget, and widens at most this often.
_FOR_PRIOR, _PRIOR_WIDENINGS = 32, 4


class WindowCheck:
    """Of the windows of a model with unbounded variables, at `parameters` with one leading axis of draws."""

    def __init__(self, summed: SummedTerms, parameters: Any) -> None:
        self.summed, self._parameters = summed, parameters
        self._density = cast(UnboundedDensity, summed.unbounded)
        self.search = self._density.search

    @functools.cached_property
    def _sums(self) -> Sums:
        # As in any compiled program, the values of integer parameters must not key the analysis.
        first = jax.tree.map(lambda x: x[0], self._parameters)
        return self.summed.from_shapes(lambda x: self._density.sums([x], {})[0], first)

    @functools.cached_property
    def _draws(self) -> list[list[Any]]:
        return [list(draw) for draw in zip(*jax.tree.leaves(self._parameters), strict=True)] or [[]]

    def windows(self, start: Mapping[str, range]) -> Windows:
        """The model's own, but for the free ones that `start` has."""
        found = []
        for name, leaf in zip(self.search.names, self.search.leaves, strict=True):
            own = start.get(name)
            is_valid = own and not leaf.is_fixed and leaf.floor <= own[0] and own[-1] <= leaf.ceiling
            found.append(own if own and is_valid else self.summed.latents[name].window)
        return tuple(found)

    def fits(self, windows: Windows, budget: int) -> bool:
        with self.summed.precision():
            return fits(self._sums.probe_at(self._draws[0]), windows, budget)

    def spanning(self, windows: Windows, budget: int | None = None) -> Windows:
        with self.summed.precision():
            return self._sums.spanning(windows, budget or self.search.budget, _a_few(self._draws))

    def _readings(self, windows: Windows, budget: int) -> Generator[Reading]:
        with self.summed.precision():
            for draw in self._draws:
                yield self._sums.probe_at(draw)(windows, budget)

    def worst(self, windows: Windows, budget: int, stops: bool = False) -> Reading:
        """The greatest tails of any draw; or if it `stops`, those of the first that a free window cuts."""
        found = None
        with contextlib.closing(self._readings(windows, budget)) as readings:
            for reading in readings:
                own = reading.tails
                if stops and is_short(self.search.free(own.lost)).any():
                    return reading
                found = own if found is None else jax.tree.map(np.fmax, found, own)
        return reading._replace(tails=found or reading.tails)

    def warn_of_given(self, windows: Windows, lost: np.ndarray) -> None:
        """If a given support cuts off probability, judging by the draw where it seems to cut most."""
        search = self.search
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
                message = search.cut_off(
                    windows, readings[worst].tails.lost, self._sums.probe_at(self._draws[worst])
                )
            if message:
                warnings.warn(message, RangeWarning, stacklevel=2)


def covering(summed: SummedTerms, parameters: Any, start: Mapping[str, range]) -> SummedTerms:
    """The model within windows that hold the posterior at every draw. The search begins at `start`."""
    if summed.unbounded is None or summed.is_settled:
        return summed
    check = WindowCheck(summed, parameters)
    search, windows = check.search, check.windows(start)
    if start and any(x.start > leaf.floor for leaf, x in zip(search.leaves, windows, strict=True)):
        # The windows may be those of other data, which ruled out the low values.
        windows = _with_modes_of_prior(summed.within(search.named(windows)), parameters)
    windows, reading = search.covering(windows, functools.partial(check.worst, stops=True), check.spanning)
    check.warn_of_given(windows, reading.tails.lost)
    return summed.within(search.named(windows))


def until_stable[T](
    summed: SummedTerms,
    parameters: Any,
    compute: Callable[[SummedTerms], T],
    logs: Callable[[T], Any] = lambda x: x,
) -> T:
    """A result that is given only some of the observations, and so may need wider windows than all do.

    The free windows widen until its `logs` hold still. If they then move with the given ones, that warns.
    """
    if summed.unbounded is None:
        return compute(summed)
    search = summed.unbounded.search

    def within(windows: Windows) -> T:
        return compute(summed.within(search.named(windows)))

    def is_still(old: T, new: T) -> bool:
        return agree(logs(old), logs(new), are_logs=True)

    first = _with_modes_of_prior(summed, parameters)
    found, windows, error = search.settled(first, within(first), within, is_still, growth=2)
    if error:
        raise search.endless(windows, search.is_free) from error
    is_watched = np.array([[summed.latents[name].is_watched] for name in search.names]) & ~search.is_free
    with contextlib.suppress(SumoutError, IndexError):  # The model may not even be defined beyond them.
        if is_watched.any() and not is_still(found, within(search.widened(windows, 1.5, is_watched))):
            names = [f"`{x}`" for x in itertools.compress(search.names, is_watched)]
            i, wider = int(is_watched.argmax()), search.widened(windows, 4, is_watched)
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
    check = WindowCheck(summed.prior(), jax.tree.map(_a_few, parameters))
    search, own = check.search, check.windows({})
    free, found, windows = np.flatnonzero(search.is_free).tolist(), list(own), search.from_floor(own)
    with contextlib.suppress(IntractableError):
        for _ in range(_PRIOR_WIDENINGS if free else 0):
            tails = check.worst(windows, budget := search.budget // _FOR_PRIOR).tails
            for i in free:
                profile, seen = tails.profiles[i], windows[i]
                below, above = profile[own[i].start - seen.start :: -1], profile[own[i][-1] - seen.start :]
                found[i] = range(
                    (seen if _rises(below) else own[i]).start, (seen if _rises(above) else own[i]).stop
                )
            if (is_pressed := search.is_free & (tails.lost > 1)).any():
                wider = search.widened(windows, 4, is_pressed)
            else:
                wider = check.spanning(windows, budget)
            if wider == windows:
                break
            windows = wider
    return tuple(found)


def _rises(outwards: np.ndarray) -> bool:
    return bool(rises(outwards, TOLERANCE**2).any())


def _a_few(draws: Any) -> Any:
    return draws[:: -(-len(draws) // _FEW_DRAWS)]
