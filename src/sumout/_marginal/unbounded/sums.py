"""One traced density, summed within any windows.

A compiled program cannot change its shapes, but its value and gradient have the same shapes in any windows.
So at a point that needs more it calls Python, which runs a wider program. Every other compiled result warns
there.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from sumout._base.arrays import Array, usual_promotion
from sumout._base.batching import all_in_batch
from sumout._base.cache import Cache
from sumout._graph.support import Discrete, Support
from sumout._marginal import queries
from sumout._marginal.analysis import Analysis
from sumout._marginal.density import Density, run_query
from sumout._marginal.gradient import deferring_limits
from sumout._marginal.traced import Traced
from sumout._marginal.unbounded.far import FarSum
from sumout._marginal.unbounded.tails import Leaves, Tails, Windows, measure, no_tilts, with_tilts
from sumout._marginal.unbounded.windows import Probe, Reading, Search, is_short
from sumout.errors import IntractableError, RangeWarning

# How many times wider the programs are that a compiled one turns to, in turn. A sampler's first steps reach
# absurd points, so they may take only this part of the memory budget.
_RUNGS, _FOR_RUNGS = (2, 4, 16, 64, 256), 16


def within(support: Support, leaves: Leaves, windows: Windows) -> Support:
    """The support with these windows for its unbounded arrays."""
    own = {
        i: Discrete(len(x), leaf.shape, x.start) for (i, leaf), x in zip(leaves.items(), windows, strict=True)
    }
    return support._replace(leaves=[own.get(i, leaf) for i, leaf in enumerate(support.leaves)])


class Sums:
    """`traced` is the `density` on one set of data, and `leaves` are its unbounded arrays."""

    def __init__(self, density: Density, traced: Traced, leaves: Leaves, search: Search) -> None:
        self._density, self._leaves, self._search = density, leaves, search
        self._traced, self._analyses = traced, Cache[Analysis | IntractableError]()
        self._programs, self._cut_off = Cache[Callable[..., Any]](), dict[Windows, str]()
        self._far = Cache[FarSum]()

    def _within(self, windows: Windows, budget: int) -> Traced:
        support = within(self._density.support, self._leaves, windows)
        return replace(
            self._traced, variables=support.variables(budget), lows=[x.low for x in support.leaves]
        )

    def analysis(self, windows: Windows, budget: int | None = None) -> Analysis:
        """Raises IntractableError. One in a part of the budget is for callbacks, and has no mesh."""
        density, budget = self._density, self._search.budget if budget is None else budget

        def analyse() -> Analysis | IntractableError:
            try:
                mesh = density.mesh if budget == density.budget else None
                return Analysis(
                    with_tilts(self._within(windows, budget), self._leaves), mesh, density.executor
                )
            except IntractableError as error:
                return error.with_traceback(None)

        if isinstance(found := self._analyses.get((windows, budget), analyse), IntractableError):
            raise found
        return found

    def spanning(self, windows: Windows, budget: int, points: Sequence[Sequence[Array]]) -> Windows:
        """Windows that fit the budget, out to any mode that far values show at these parameters."""

        def far_sum() -> FarSum:
            return FarSum(self.analysis(windows, budget), self._leaves, windows, self._within)

        with jax.core.eval_context():
            return self._far.get((windows, budget), far_sum).spanning(points)

    def answer(
        self, windows: Windows, query: queries.Query, parameters: Sequence[Array], inputs: Sequence[Any] = ()
    ) -> tuple[Array, Any]:
        analysis = self.analysis(windows)
        return run_query(analysis, query, [*parameters, *no_tilts(analysis, self._leaves)], inputs)

    def _measure(
        self, analysis: Analysis, parameters: Sequence[Array], active: tuple[int, ...] = ()
    ) -> tuple[Tails, list[Array]]:
        """The tails, and the gradient by the `active` parameters."""

        @usual_promotion()
        def measured(parameters: Sequence[Array]) -> tuple[Tails, list[Array]]:
            with deferring_limits() if analysis.mesh is None else contextlib.nullcontext():
                return measure(analysis, self._leaves, parameters, active)

        return self._programs.get((analysis, active), lambda: jax.jit(measured))(list(parameters))

    def probe_at(self, parameters: Sequence[Array], active: tuple[int, ...] = ()) -> Probe:
        """For parameters with values, even while a program is being traced.

        It shares its programs with `value_and_gradient` by the same `active` parameters.
        """

        def probe(windows: Windows, budget: int) -> Reading:
            with jax.core.eval_context():
                analysis = self.analysis(windows, budget)
                tails = jax.device_get(self._measure(analysis, parameters, active)[0])
                if np.isnan(tails.total) and analysis.takes_shortcuts:
                    with contextlib.suppress(IntractableError):
                        tails = jax.device_get(self._measure(analysis.without_shortcuts, parameters)[0])
            return Reading(tails, lambda: analysis.summations.total.executor.cost().work)

        return probe

    def value_and_gradient(
        self, windows: Windows, parameters: list[Array], active: tuple[int, ...]
    ) -> list[Array]:
        """At parameters with values, from wider windows if these are short."""
        tails, gradient = self._measure(self.analysis(windows), parameters, active)
        lost, *found = map(np.asarray, [tails.lost, tails.total, *gradient])
        return self._widened(windows, active, parameters, lost, found)

    # For traced parameters.

    def growing(self, windows: Windows) -> Callable[..., Array]:
        """The log total as a function of the parameters, from wider windows wherever these are short."""

        def corrected(parameters: Sequence[Array], active: tuple[int, ...]) -> list[Array]:
            tails, gradient = self._measure(self.analysis(windows), parameters, active)
            narrow = [tails.total, *gradient]
            widen = _on_host(functools.partial(self._widened, windows, active))
            given = lax.stop_gradient((list(parameters), tails.lost, narrow))
            wide = lax.cond(
                all_in_batch(~is_short(tails.lost).any()),
                lambda given: given[-1],
                lambda given: jax.pure_callback(widen, given[-1], *given, vmap_method="sequential"),
                given,
            )
            warn = functools.partial(self.warn_if_short, windows)
            return _in_place_of(warn, narrow, wide, *given[:2])

        def derivative(parameters: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
            active = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero))
            try:
                total, *gradient = corrected(parameters, active)
            except ValueError:  # There may be a forward mode alone, as for `while`.
                self.warn_if_short(windows, parameters)

                def of_active(varied: dict[int, Array]) -> Array:
                    return self.answer(
                        windows, queries.value, [varied.get(i, x) for i, x in enumerate(parameters)]
                    )[0]

                return jax.jvp(
                    of_active, [{i: parameters[i] for i in active}], [{i: tangents[i] for i in active}]
                )
            products = ((x * tangents[i]).real.sum() for i, x in zip(active, gradient, strict=True))
            return total, sum((x.astype(total.dtype) for x in products), jnp.zeros_like(total))

        function = jax.custom_jvp(usual_promotion()(lambda *parameters: corrected(parameters, ())[0]))
        function.defjvp(usual_promotion()(derivative), symbolic_zeros=True)
        return function

    def _widened(
        self,
        windows: Windows,
        active: tuple[int, ...],
        parameters: list[Array],
        lost: Array,
        found: list[Array],
    ) -> list[Array]:
        """The value and gradient from the first rung that holds the posterior."""
        search, lost, rung, rungs = self._search, np.asarray(lost), windows, iter(_RUNGS)
        while is_short(free := search.free(lost)).any():
            try:
                wider = search.widened(windows, next(rungs))
                tails, gradient = self._measure(
                    self.analysis(wider, search.budget // _FOR_RUNGS), parameters, active
                )
            except (StopIteration, IntractableError):
                search.warn(rung, free, is_impossible=bool(found[0] == -np.inf))
                return found
            rung, lost, found = wider, np.asarray(tails.lost), [tails.total, *gradient]
        if found[0] > -np.inf:
            self._warn_of_fixed(rung, parameters, lost)
        return found

    def warn_if_short(self, windows: Windows, parameters: Sequence[Array], lost: Array | None = None) -> None:
        """Add to the program a warning, for a result that stays within these windows."""

        def warn(parameters: list[Array], lost: Array) -> None:
            if is_short(free := self._search.free(lost)).any():
                self._search.warn(windows, free)
            else:
                self._warn_of_fixed(windows, parameters, np.asarray(lost))

        parameters = lax.stop_gradient(list(parameters))
        lost = self._measure(self.analysis(windows), parameters)[0].lost if lost is None else lost
        given = parameters, lost
        lax.cond(
            all_in_batch(~is_short(lost).any()),
            lambda _: None,
            lambda x: jax.debug.callback(_on_host(warn), *x),
            given,
        )

    def _warn_of_fixed(self, windows: Windows, parameters: Sequence[Array], lost: np.ndarray) -> None:
        """A sampler may ask at every step, so the first warning serves for the later ones."""
        if not (is_short(lost) & ~self._search.is_free).any():
            return
        if message := self._cut_off.get(windows) or self._search.cut_off(
            windows, lost, self.probe_at(parameters)
        ):
            warnings.warn(self._cut_off.setdefault(windows, message), RangeWarning, stacklevel=2)


def _on_host[F: Callable[..., Any]](function: F) -> F:
    """With the precision that is set now, in whichever thread XLA calls it."""
    return jax.enable_x64(jax.config.jax_enable_x64)(function)  # type: ignore[no-any-return]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_place_of(
    warn: Callable[..., None], narrow: list[Array], wide: list[Array], *point: Any
) -> list[Array]:
    """The wide results. Their own derivatives are those of the narrow ones, so taking them warns."""
    return wide


@_in_place_of.defjvp
def _(warn: Callable[..., None], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    warn(*primals[2:])
    return _in_place_of(warn, *primals), tangents[0]
