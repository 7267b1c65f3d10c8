"""Look for a second mode far beyond the windows, which no check of their ends can show.

The density is summed once more, over each window and a few *far values* outside it. That sum has only states
of the model itself, so any probability that it finds out there is real. It can miss a mode that is narrow.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._graph.support import Unbounded
from sumout._ir.intervals import Interval, intervals
from sumout._ir.program import Step, trace
from sumout._marginal.analysis import Analysis
from sumout._marginal.traced import Traced
from sumout._marginal.unbounded.tails import Leaves

# Far values are this far apart in their square roots, so that a Poisson's mean is at most this many standard
# deviations from one of them. With this many on each side, they reach from a small window to 30,000.
_SPACING, _COUNT = 4, 42
# A far value with less probability than this belongs to no mode that matters.
_NEGLIGIBLE = 1e-13
# In bytes: the sum over far values may take this much, or about eight times what the plain one does.
_LEAST_ROOM, _ROOM_PER_ENTRY = 2**24, 64
_GROWING = {"mul", "square", "integer_pow", "pow", "shift_left", "reduce_prod", "cumprod", "dot_general"}


def with_far_values(leaf: Unbounded, window: range) -> np.ndarray:
    """The window's values and, if it is free, the far ones, in rising order."""
    if leaf.is_fixed:
        return np.array(window)
    steps = _SPACING * np.arange(1, _COUNT + 1)
    below, above = (math.copysign(abs(x) ** 0.5, x) for x in (window[0], window[-1]))
    roots = np.append(below - steps, above + steps)
    return np.union1d(window, (roots * abs(roots)).clip(leaf.floor, leaf.ceiling).round().astype(int))


def room(own: Analysis, leaves: Leaves) -> int:
    """The memory budget of the sum over far values, from the analysis without them; or 0, not to try.

    Sums of counts take hidden variables or wide tables, and stay small only if the values have no gaps.
    """
    graph = own.summations.distinct
    block = graph.variables.block_of(np.arange(len(graph.variables)))
    is_unbounded = np.isin(block, list(leaves))
    if (block >= len(own.traced.lows)).any() or any(
        (is_unbounded[x.scopes].sum(1) > 2).any() for x in graph.groups
    ):
        return 0
    return max(_LEAST_ROOM, _ROOM_PER_ENTRY * own.summations.total.executor.cost().work)


def over_values(traced: Traced, leaves: Leaves, values: Sequence[np.ndarray]) -> Traced:
    """The density in which each unbounded array holds positions, from 0, among its `values`."""
    program, listed = traced.program, dict(zip(leaves, values, strict=True))

    def log_density(*inputs: Array) -> list[Array]:
        return program(
            *(jnp.asarray(listed[i], x.dtype)[x] if i in listed else x for i, x in enumerate(inputs))
        )

    return replace(traced, program=trace(log_density, [program.types[var] for var in program.inputs]))


def may_wrap(traced: Traced, leaves: Leaves, values: Sequence[np.ndarray]) -> bool:
    """Whether an integer, such as `n**3` in int32, might overflow at these values, and so feign a mode."""
    program, given = traced.program, [Interval()] * len(traced.program.inputs)
    for i, (low, block) in enumerate(zip(traced.lows, traced.variables.blocks, strict=False)):
        given[i] = Interval(low, low + block.size - 1)
    for i, own in zip(leaves, values, strict=True):
        given[i] = Interval(own[0], own[-1])
    # No bounds are known within a loop or a branch.
    if any(_grows(own) for step in program.steps for own in _steps_within(step)):
        return True
    part = program.computing([x.outputs[0] for x in program.steps if _grows(x) and x.outputs[0] is not None])
    for var, read, bounds in zip(part.outputs, part.sources, intervals(part, given), strict=True):
        limits = np.iinfo(program.types[var].dtype)
        if not read.isdisjoint(leaves) and not limits.min <= bounds.low <= bounds.high <= limits.max:
            return True
    return False


def _grows(step: Step) -> bool:
    """Whether its result is an integer that can outgrow its type."""
    kinds = [kind.dtype for kind in (*step.operand_types, *step.result_types)]
    is_narrowing = step.name == "convert_element_type" and kinds[1].itemsize < kinds[0].itemsize
    return (step.name in _GROWING or is_narrowing) and all(map(dtypes.is_integral, kinds))


def _steps_within(step: Step) -> Iterator[Step]:
    for own in (own for body in step.bodies for own in body.steps):
        yield own
        yield from _steps_within(own)


def spanning(window: range, values: np.ndarray, profile: np.ndarray) -> range:
    """The window, out to just beyond the last of the `values` at which their `profile` has risen again."""
    first, last = np.searchsorted(values, [window[0], window[-1]])

    def end(values: np.ndarray, profile: np.ndarray) -> int:
        risen = np.flatnonzero(rises(profile, _NEGLIGIBLE))
        return int(values[min(risen[-1] + 1, len(values) - 1) if len(risen) else 0])

    return range(end(values[first::-1], profile[first::-1]), end(values[last:], profile[last:]) + 1)


def rises(outwards: np.ndarray, least: float) -> np.ndarray:
    """Where probabilities are well above the lowest before them, and above `least`."""
    return outwards > 100 * np.minimum.accumulate(outwards) + least
