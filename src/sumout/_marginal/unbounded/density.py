"""A density with unbounded variables: each answer is from windows that were checked at its own parameters."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout._base.cache import Cache
from sumout._execute.xla.sharding import placed_by_xla
from sumout._graph.support import Support, Unbounded
from sumout._marginal import queries
from sumout._marginal.arguments import split_arguments
from sumout._marginal.density import Density
from sumout._marginal.explain import Explanation, explain_sums
from sumout._marginal.unbounded.sums import Sums, within
from sumout._marginal.unbounded.tails import Windows
from sumout._marginal.unbounded.windows import Search, agree, first_windows, fits
from sumout.errors import RangeWarning


def has_unbounded(support: Any) -> bool:
    return any(isinstance(leaf, Unbounded) for leaf in jax.tree.leaves(support))


def _values(arrays: Sequence[Any]) -> list[Any] | None:
    """None if any has none yet, as under `jit`."""
    known = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in arrays]
    return None if any(x is None for x in known) else known


def _means_agree(old: Sequence[Array], new: Sequence[Array]) -> bool:
    before, after = _values(old) or [], _values(new) or []
    if any((np.isfinite(x) & ~np.isfinite(y)).any() for x, y in zip(before, after, strict=True)):
        raise OverflowError
    return agree(before, after, are_logs=False)


class UnboundedDensity:
    """Asked as a `Density` is. `windows` are the latest that served parameters with values."""

    def __init__(
        self,
        logp: Callable[..., Any],
        support: Any,
        budget: float,
        mesh: Any = None,
        executor: str | None = None,
    ) -> None:
        self._arguments = logp, support, budget, mesh, executor
        declared, tree = jax.tree.flatten(support, lambda x: x is None)
        self.leaves = {i: leaf for i, leaf in enumerate(declared) if isinstance(leaf, Unbounded)}
        self.windows = first_windows(list(self.leaves.values()))
        first = within(Support(tree, declared, []), self.leaves, self.windows)
        self.density = Density(logp, jax.tree.unflatten(tree, first.leaves), budget, mesh, executor=executor)
        self.support, self.budget = self.density.support, self.density.budget
        self.search = Search(
            list(self.leaves.values()), [self.support.names[i] for i in self.leaves], self.budget
        )
        self._cache = Cache[Sums]()

    def __reduce__(self) -> tuple[Any, ...]:
        return UnboundedDensity, self._arguments

    def sums(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sums, list[Array]]:
        """The density on these data, and its parameters, of which the last are closed-over tracers."""
        arguments, closed_over = split_arguments(args, kwargs), list[Array]()

        def trace() -> Sums:
            traced, closed_over[:] = self.density.traced(arguments, self.budget)
            return Sums(self.density, traced, self.leaves, self.search)

        key = arguments.key, jax.sharding.get_abstract_mesh()
        found = self._cache.get(key, trace, keeps=lambda: not closed_over)
        return found, [*arguments.parameters, *closed_over]

    def ask(
        self, query: queries.Query, args: Sequence[Any], kwargs: Mapping[str, Any], *inputs: Any
    ) -> tuple[Array, Any]:
        sums, parameters = self.sums(args, kwargs)

        def run(parameters: Sequence[Array]) -> tuple[Array, Any]:
            windows, is_checked = self._windows_at(sums, parameters)
            if query is queries.value and not is_checked:
                return (sums.growing(windows)(*parameters),) * 2
            if not is_checked:
                sums.warn_if_short(windows, parameters)
            total, found = sums.answer(windows, query, parameters, inputs)
            if query is queries.expectation and is_checked and _values(found) is not None:
                found = self._settled(windows, found, lambda x: sums.answer(x, query, parameters, inputs)[1])
            return total, self._from_low(found, windows) if query is queries.marginals else found

        return placed_by_xla(run, parameters)

    def _windows_at(self, sums: Sums, parameters: Sequence[Array]) -> tuple[Windows, bool]:
        """With whether the parameters have values, so that the windows could be fitted to them."""
        if (known := _values(parameters)) is None:
            return self.windows, False
        return self.fit_windows(sums, known), True

    def fit_windows(self, sums: Sums, parameters: Sequence[Array], active: tuple[int, ...] = ()) -> Windows:
        """Programs are compiled in these from now on. `active` is as for `Sums.probe_at`."""
        probe, start = sums.probe_at(parameters, active), self.windows
        if (whole := self.search.from_floor(start)) != start and fits(probe, whole, self.budget):
            start = whole
        windows, reading = self.search.covering(
            start, probe, lambda x: sums.spanning(x, self.budget, [parameters])
        )
        self.windows = windows
        if reading.tails.total > -np.inf and (
            message := self.search.cut_off(windows, reading.tails.lost, probe)
        ):
            warnings.warn(message, RangeWarning, stacklevel=2)
        return windows

    def _settled(self, windows: Windows, means: Any, means_in: Callable[[Windows], Any]) -> Any:
        """A statistic may grow as fast as the probability falls. It may also overflow, so steps are small."""
        means, windows, error = self.search.settled(windows, means, means_in, _means_agree, growth=1.5)
        if error:
            self.search.warn(windows, self.search.is_free)
        return means

    def _from_low(self, probabilities: list[Array], windows: Windows) -> list[Array]:
        """With zeros for the values below a window, where there is a least."""
        padded = list(probabilities)
        for (i, leaf), window in zip(self.leaves.items(), windows, strict=True):
            if leaf.low is not None and not leaf.is_fixed:
                padded[i] = jnp.pad(padded[i], [*[(0, 0)] * len(leaf.shape), (window.start - leaf.low, 0)])
        return padded

    def support_at(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        windows = self._windows_at(*self.sums(args, kwargs))[0]
        return self.support.tree.unflatten(within(self.support, self.leaves, windows).leaves)

    def explain(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Explanation:
        sums, parameters = self.sums(args, kwargs)
        windows = self._windows_at(sums, parameters)[0]
        found = explain_sums(sums.analysis(windows).summations, len(self.support.leaves))
        ranges = ", ".join(f"{name} {x[0]} to {x[-1]}" for name, x in self.search.named(windows).items())
        return replace(found, text=f"{found.text}\nRanges that are checked at each call: {ranges:.400}")
