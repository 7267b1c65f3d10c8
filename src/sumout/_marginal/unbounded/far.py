"""Look for a second mode far beyond the windows, which no check of their ends can show.

The density is summed once more, over each window and a few *far values* outside it. That sum has only states
of the model itself, so any probability that it finds out there is real. It can miss a mode that is narrow.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._graph.support import Unbounded
from sumout._ir import axes
from sumout._ir.intervals import Interval, extremes, intervals
from sumout._ir.primitives import READS
from sumout._ir.program import Step, trace
from sumout._marginal.analysis import Analysis
from sumout._marginal.traced import Traced
from sumout._marginal.unbounded.tails import Leaves, Windows

# Far values are this far apart in their square roots, so that a Poisson's mean is at most this many standard
# deviations from one of them.
_SPACING = 4
# With the first of these numbers on each side, they reach from a small window to 30,000. The others serve a
# model that cannot be evaluated so far out.
_COUNTS = (42, 21, 11, 6, 3)
# A far value with less probability than this belongs to no mode that matters.
_NEGLIGIBLE = 1e-13
# In bytes: the sum over far values may take this much, or about eight times what the plain one does.
_LEAST_ROOM, _ROOM_PER_ENTRY = 2**24, 64
_GROWING = {"mul", "square", "integer_pow", "pow", "shift_left", "reduce_prod", "cumprod", "dot_general"}


class FarSum:
    """The sum over the `windows` and their far values. `own` is the analysis of the windows alone.

    `within(windows, budget)` gives the density in other windows. The model may fail in any way at far values,
    and that must not end a call: the windows then stay as they are.
    """

    def __init__(
        self, own: Analysis, leaves: Leaves, windows: Windows, within: Callable[[Windows, int], Traced]
    ) -> None:
        self._leaves, self._windows, self._analysis = leaves, windows, None
        room = min(_room(own, leaves), own.traced.variables.budget)
        for count in _COUNTS if room else ():
            self._values = [_with_far_values(*x, count) for x in zip(leaves.values(), windows, strict=True)]
            if sum(map(len, self._values)) == sum(map(len, windows)):
                return
            with contextlib.suppress(Exception):
                traced = within(tuple(range(len(x)) for x in self._values), room)
                if _may_feign_a_mode(traced, leaves, self._values):
                    continue
                self._analysis = Analysis(_over_values(traced, leaves, self._values), None, own.choice)
            return

    def spanning(self, points: Sequence[Sequence[Array]]) -> Windows:
        """The windows, out to any mode that the far values show at these parameters."""
        if self._analysis is None:
            return self._windows
        profiles = [np.zeros(len(x)) for x in self._values]
        try:
            with jax.debug_nans(False), jax.debug_infs(False):
                for point in points:
                    blocks = self._analysis.compiled(_marginals_where_defined)(list(point))
                    for i, own in zip(self._leaves, profiles, strict=True):
                        np.fmax(own, np.asarray(blocks[i]).reshape(-1, len(own)).sum(0), out=own)
        except Exception:
            self._analysis = None
        return tuple(map(_spanning, self._windows, self._values, profiles))


def _marginals_where_defined(analysis: Analysis, parameters: Sequence[Array]) -> list[Array]:
    """A far value at which the density is NaN counts as impossible, so that the others are still seen."""
    tables, executor = analysis.whole
    return executor.marginals(
        [jnp.where(x < np.inf, x, -np.inf) for x in tables.evaluate(parameters)[0].tables]
    )[1]


def _with_far_values(leaf: Unbounded, window: range, count: int) -> np.ndarray:
    """The window's values and, if it is free, `count` far ones on each side, in rising order."""
    if leaf.is_fixed:
        return np.array(window)
    steps = _SPACING * np.arange(1, count + 1)
    below, above = (math.copysign(abs(x) ** 0.5, x) for x in (window[0], window[-1]))
    roots = np.append(below - steps, above + steps)
    return np.union1d(window, (roots * abs(roots)).clip(leaf.floor, leaf.ceiling).round().astype(int))


def _room(own: Analysis, leaves: Leaves) -> int:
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


def _over_values(traced: Traced, leaves: Leaves, values: Sequence[np.ndarray]) -> Traced:
    """The density in which each unbounded array holds positions, from 0, among its `values`."""
    program, listed = traced.program, dict(zip(leaves, values, strict=True))

    def log_density(*inputs: Array) -> list[Array]:
        return program(
            *(jnp.asarray(listed[i], x.dtype)[x] if i in listed else x for i, x in enumerate(inputs))
        )

    return replace(traced, program=trace(log_density, [program.types[var] for var in program.inputs]))


def _may_feign_a_mode(traced: Traced, leaves: Leaves, values: Sequence[np.ndarray]) -> bool:
    """Whether at these values an integer might overflow, as `n**3` does in int32, or an index be clamped."""
    program, given = traced.program, [Interval()] * len(traced.program.inputs)
    for i, (low, block) in enumerate(zip(traced.lows, traced.variables.blocks, strict=False)):
        given[i] = Interval(low, low + block.size - 1)
    for i, own in zip(leaves, values, strict=True):
        given[i] = Interval(own[0], own[-1])
    limits = [(var, own) for step in program.steps for var, own in _limits(step) if var is not None]
    part = program.computing([var for var, _ in limits])
    return any(
        not read.isdisjoint(leaves) and not low <= found.low <= found.high <= high
        for (_, (low, high)), read, found in zip(limits, part.sources, intervals(part, given), strict=True)
    )


def _limits(step: Step) -> list[tuple[int | None, tuple[float, float]]]:
    """Its values that must stay within bounds, with those bounds."""
    if _grows(step):
        return [(step.outputs[0], extremes(step.result_types[0].dtype))]
    if step.name in READS and (view := axes.indexing(step)).clamps:
        last = max((x.limit for x in view.reaches if x.start is not None), default=math.inf)
        return [(var, (0, last)) for var in step.inputs[1:]]
    # No bounds are known within a loop or a branch, so no value will do for its operands.
    if any(_limits(own) for body in step.bodies for own in body.steps):
        return [(var, (1, 0)) for var in step.inputs]
    return []


def _grows(step: Step) -> bool:
    """Whether its result is an integer that can outgrow its type."""
    kinds = [kind.dtype for kind in (*step.operand_types, *step.result_types)]
    is_narrowing = step.name == "convert_element_type" and kinds[1].itemsize < kinds[0].itemsize
    return (step.name in _GROWING or is_narrowing) and all(map(dtypes.is_integral, kinds))


def _spanning(window: range, values: np.ndarray, profile: np.ndarray) -> range:
    """The window, out to just beyond the last of the `values` at which their `profile` has risen again."""
    first, last = np.searchsorted(values, [window[0], window[-1]])

    def end(values: np.ndarray, profile: np.ndarray) -> int:
        risen = np.flatnonzero(rises(profile, _NEGLIGIBLE))
        return int(values[min(risen[-1] + 1, len(values) - 1) if len(risen) else 0])

    return range(end(values[first::-1], profile[first::-1]), end(values[last:], profile[last:]) + 1)


def rises(outwards: np.ndarray, least: float) -> np.ndarray:
    """Where probabilities are well above the lowest before them, and above `least`."""
    return outwards > 100 * np.minimum.accumulate(outwards) + least
