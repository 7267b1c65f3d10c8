"""The values that each discrete site can take, from the bounds of its distribution."""

from collections.abc import Collection, Mapping, Sequence

import jax

from sumout._discover.ranges import ranges
from sumout._frontend.supports import needs_support, values_between
from sumout._graph.support import Discrete
from sumout.errors import IntractableError
from sumout.numpyro._tracing import Site, TracedModel

BOUNDS = ("low", "high")
_MAX_ROUNDS = 500

type Range = tuple[float, float]


def bound_ranges(
    traced: TracedModel, positions: dict[str, dict[str, int]], supports: Mapping[str, Discrete]
) -> dict[str, dict[str, Range]]:
    """The least and greatest value of bounds that read only data and the sites with these supports."""
    wanted, tree = jax.tree.flatten(positions)
    read = {traced.input_names.index(name): supports[name] for name in sorted(traced.reads(positions))}
    return jax.tree.unflatten(tree, ranges(traced.program.keeping(wanted), read))


def find_supports(
    traced: TracedModel, summed: Sequence[str], given: Mapping[str, Discrete]
) -> tuple[dict[str, Discrete], set[str]]:
    """A range for each site that covers all its elements, and the sites whose bounds are just that range."""
    bounds, shapes = traced.fields(summed, BOUNDS), {name: traced.kinds[name].shape for name in summed}
    supports, open_ended = dict(given), [name for name in summed if name not in given]
    for name in open_ended:
        _require_bounds(traced, traced.sites[name], summed)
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
                place = str(traced.sites[member])
                raise needs_support(member, place, "has bounds that couple too many variables") from None
            found[member] = _covering(traced.sites[member], extremes, found[member].shape)
        if found == before:
            return found
    if rounds > _MAX_ROUNDS:
        raise needs_support(site.name, str(site), "has bounds that widen with every step")
    return found


def _require_bounds(traced: TracedModel, site: Site, summed: Collection[str]) -> None:
    bounds = traced.fields([site.name], BOUNDS)
    if len(bounds[site.name]) < 2:
        error = needs_support(site.name, str(site), f"is a {site.family}, which has no bound")
        error.add_note("If it is an observation, pass its data. To predict it, use the original model.")
        raise error
    if others := sorted(traced.reads(bounds).difference(summed)):
        listed = ", ".join(f"`{name}`" for name in others)
        raise needs_support(
            site.name, str(site), f"has bounds that depend on the parameters or traced arguments {listed}"
        )


def _covering(site: Site, extremes: Mapping[str, Range], shape: tuple[int, ...]) -> Discrete:
    values = values_between(extremes["low"][0], extremes["high"][1], site.name, str(site))
    return Discrete(len(values), shape, values.start)
