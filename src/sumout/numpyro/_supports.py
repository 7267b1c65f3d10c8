"""The values that each discrete site can take, from the bounds of its distribution."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from sumout import dtypes
from sumout._discover.ranges import ranges
from sumout._graph.support import Discrete
from sumout.errors import IntractableError, SumoutError
from sumout.numpyro._tracing import Site, TracedModel

BOUNDS = ("low", "high")
_MAX_ROUNDS = 500

type Range = tuple[float, float]


def read_given_supports(support: Any) -> dict[str, range]:
    if not isinstance(support, Mapping | None):
        raise TypeError(f"`support` must be a dict such as {{'n': range(50)}}, not {support!r:.60}.")
    found = {}
    for name, values in (support or {}).items():
        if not isinstance(values, range):
            array = np.asarray(values)
            if (
                array.ndim == 1
                and array.size
                and dtypes.is_integer(array.dtype)
                and (np.diff(array) == 1).all()
            ):
                values = range(int(array[0]), int(array[-1]) + 1)
        if not isinstance(values, range) or values.step != 1 or not values:
            raise ValueError(
                f"The support of `{name}` must be consecutive integers, as in range(50), not {values!r:.60}."
            )
        found[name] = values
    return found


def bound_ranges(
    traced: TracedModel, positions: dict[str, dict[str, int]], supports: Mapping[str, Discrete]
) -> dict[str, dict[str, Range]]:
    """The least and greatest value of bounds that read only data and the sites with these supports."""
    wanted, tree = jax.tree.flatten(positions)
    read = {traced.input_names.index(name): supports[name] for name in sorted(traced.reads(positions))}
    return jax.tree.unflatten(tree, ranges(traced.program.keeping(wanted), read))


def find_supports(
    traced: TracedModel, summed: Sequence[str], given: Mapping[str, range]
) -> tuple[dict[str, Discrete], set[str]]:
    """One range for each site that covers all its elements, and the sites where all of it is always valid."""
    bounds, shapes = traced.fields(summed, BOUNDS), {name: traced.kinds[name].shape for name in summed}
    supports = {name: Discrete(len(own), shapes[name], own.start) for name, own in given.items()}
    for name in summed:
        if name not in given:
            _require_bounds(traced, traced.sites[name], summed)
    open_ended = [name for name in summed if name not in given]
    from_data = {name: bounds[name] for name in open_ended if not traced.reads(bounds[name])}
    uniform = set()
    for name, own in bound_ranges(traced, from_data, {}).items():
        supports[name] = _covering(traced.sites[name], own, shapes[name])
        if all(least == greatest for least, greatest in own.values()):
            uniform.add(name)
    for name in open_ended:
        if name not in supports:
            supports |= _propagated(traced, name, supports)
    return {name: supports[name] for name in summed}, uniform


def _propagated(traced: TracedModel, name: str, known: Mapping[str, Discrete]) -> dict[str, Discrete]:
    """Supports for a site whose bounds read other sites, and for those in the same scan that it waits for.

    After round t the ranges cover the scan's first t steps, so they cover all once they stop changing.
    """
    group, site = [name], traced.sites[name]
    for member in group:
        group.extend(sorted(traced.reads(traced.fields([member], BOUNDS)) - {*known, *group}))
    bounds = traced.fields([member for member in traced.sites if member in group], BOUNDS)
    found = {member: Discrete(1, traced.kinds[member].shape, 1) for member in bounds}
    rounds = site.steps if traced.reads(bounds) & set(group) else 1
    for _ in range(min(rounds, _MAX_ROUNDS)):
        before = dict(found)
        for member, own in bounds.items():
            try:
                extremes = bound_ranges(traced, {member: own}, {**known, **found})[member]
            except IntractableError:
                raise _needs_support(
                    traced.sites[member], "has bounds that couple too many variables"
                ) from None
            found[member] = _covering(traced.sites[member], extremes, found[member].shape)
        if found == before:
            return found
    if rounds > _MAX_ROUNDS:
        raise _needs_support(site, "has bounds that widen with every step")
    return found


def _require_bounds(traced: TracedModel, site: Site, summed: Collection[str]) -> None:
    bounds = traced.fields([site.name], BOUNDS)
    if len(bounds[site.name]) < 2:
        error = _needs_support(site, f"is a {site.family}, which has no bound")
        error.add_note("If it is an observation, pass its data. To predict it, use the original model.")
        raise error
    if others := sorted(traced.reads(bounds).difference(summed)):
        listed = ", ".join(f"`{name}`" for name in others)
        raise _needs_support(site, f"has bounds that depend on the parameters or traced arguments {listed}")


def _covering(site: Site, extremes: Mapping[str, Range], shape: tuple[int, ...]) -> Discrete:
    low, high = extremes["low"][0], extremes["high"][1]
    if not (math.isfinite(low) and math.isfinite(high)):
        raise _needs_support(site, "has an infinite bound")
    return Discrete(max(math.floor(high) - math.ceil(low) + 1, 1), shape, math.ceil(low))


def _needs_support(site: Site, reason: str) -> SumoutError:
    return SumoutError(
        f"The discrete site {site} {reason}. Truncate its distribution, or pass "
        f'`support={{"{site.name}": range(...)}}` with the values to sum over.'
    )
