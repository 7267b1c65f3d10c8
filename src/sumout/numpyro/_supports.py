"""The values that each discrete site can take, from the bounds of its distribution."""

import math
from collections.abc import Collection, Mapping, Sequence

import jax

from sumout._discover.ranges import ranges
from sumout._frontend.supports import MAX_STATES, Bounds, values_between
from sumout._graph.support import Discrete
from sumout.errors import IntractableError
from sumout.numpyro._tracing import TracedModel

BOUNDS = ("low", "high")
_MAX_ROUNDS = 500


def bound_ranges(
    traced: TracedModel, positions: dict[str, dict[str, int]], supports: Mapping[str, Discrete]
) -> dict[str, dict[str, Bounds]]:
    """The least and greatest value of bounds that read only data and the sites with these supports."""
    wanted, tree = jax.tree.flatten(positions)
    read = {traced.input_names.index(name): supports[name] for name in sorted(traced.reads(positions))}
    return jax.tree.unflatten(tree, ranges(traced.program.keeping(wanted), read))


def find_bounds(
    traced: TracedModel, summed: Sequence[str], given: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Bounds], dict[str, Bounds], set[str]]:
    """Bounds that cover all the elements of each site, which are infinite where none is known.

    The first ignore the `given` supports, and the second follow from them. The set has the sites whose every
    element has just those bounds.
    """
    positions = traced.fields(summed, BOUNDS)
    from_data = {
        name: {k: at for k, at in own.items() if not traced.reads(at)} for name, own in positions.items()
    }
    known = bound_ranges(traced, from_data, {})
    natural = {name: _outermost(own) for name, own in known.items()}
    uniform = {
        name
        for name, own in known.items()
        if name not in given and own.keys() == positions[name].keys() and all(a == b for a, b in own.values())
    }
    endless = {name for name, (low, high) in natural.items() if not high - low < MAX_STATES}
    # These have no bound of their own. Then come the sites whose bounds read one of them, or a parameter.
    roots = {name for name in endless if len(positions[name]) < 2 or not traced.reads(positions[name])}
    supports = {
        name: _covering(natural[name], traced.kinds[name].shape) for name in summed if name not in endless
    }
    supports |= {name: _covering((x[0], x[-1]), traced.kinds[name].shape) for name, x in given.items()}
    for name in summed:
        if name not in supports and name not in _unbounded(traced, summed, roots, given):
            if (found := _propagated(traced, name, supports)) is None:
                roots.add(name)
            supports |= found or {}
    bounds = natural | {name: (x.low, x.low + x.size - 1) for name, x in supports.items()}
    is_natural = _unbounded(traced, summed, roots, ()) | (given.keys() - endless)
    return {name: (natural if name in is_natural else bounds)[name] for name in summed}, bounds, uniform


def _unbounded(
    traced: TracedModel, summed: Sequence[str], roots: set[str], given: Collection[str]
) -> set[str]:
    """The `roots`, and the sites whose bounds read those or a parameter; but none that is `given`."""
    reads = {name: traced.reads(traced.fields([name], BOUNDS)) for name in summed if name not in given}
    found = roots - set(given)
    while more := {name for name in reads.keys() - found if not reads[name] <= set(summed) - found}:
        found |= more
    return found


def _propagated(traced: TracedModel, name: str, known: Mapping[str, Discrete]) -> dict[str, Discrete] | None:
    """Supports for a site whose bounds read other sites, and for those in the same scan that it waits for.

    After round t the ranges cover the scan's first t steps, so they cover all once they stop changing.
    None if they never do, or the bounds couple too many variables.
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
                low, high = _outermost(bound_ranges(traced, {member: own}, {**known, **found})[member])
            except IntractableError:
                return None
            if not high - low < MAX_STATES:
                return None
            found[member] = _covering((low, high), found[member].shape)
        if found == before:
            return found
    return None if rounds > _MAX_ROUNDS else found


def _outermost(extremes: Mapping[str, Bounds]) -> Bounds:
    endless = -math.inf, math.inf
    return extremes.get("low", endless)[0], extremes.get("high", endless)[1]


def _covering(bounds: Bounds, shape: tuple[int, ...]) -> Discrete:
    values = values_between(*bounds)
    return Discrete(len(values), shape, values.start)
