"""One analysis for many batches of integer data, such as lengths and labels, that decide no structure.

Integer arrays are data, so each new batch would be analysed and compiled anew. Here they are traced instead,
if that gives a plan about as cheap as the one for the first batch that had those shapes.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from sumout import dtypes
from sumout._marginal.analysis import Analysis
from sumout._marginal.arguments import Arguments

# Padding and labels rule states out, which traced data cannot. It may cost this many times, plus a little.
_COST_RATIO = 4
_NEGLIGIBLE_ENTRIES = 2**18
_TRIAL_BYTES = 2**28  # beyond what the first batch needs, so that a hopeless trial ends early
_SAFE_IN_32_BITS = 2**15  # The product of two such numbers does not wrap.
_MAX_TRIALS = 4


class Batches:
    """The calls that differ from a first one only in the values of integer arrays.

    `analyse(arguments, budget)` makes a new analysis.
    """

    def __init__(
        self, first: Arguments, analysis: Analysis, analyse: Callable[[Arguments, int], Analysis]
    ) -> None:
        self._first, self._analysis, self._analyse = first.keys, analysis, analyse
        self._trials: dict[tuple[int, ...], Analysis | None] = {}

    def shared(self, arguments: Arguments, is_value: bool) -> tuple[Analysis, Arguments] | None:
        """An analysis in which some of the data are traced, and the arguments for it.

        Tracing hides copies, so the value shares only from a second batch on, and if the first had none.
        """
        changed = tuple(i for i in arguments.data if arguments.keys[i] != self._first[i])
        if is_value and (not changed or self._analysis.summations.total.executor.tree.copies is not None):
            return None
        for positions in [changed] if is_value else [tuple(arguments.data), changed]:
            if positions and all(_keeps_its_values(arguments.leaves[i]) for i in positions):
                traced = arguments.tracing(positions)
                if positions not in self._trials and len(self._trials) < _MAX_TRIALS:
                    self._trials[positions] = self._trial(traced)
                if analysis := self._trials.get(positions):
                    return analysis, traced
        return None

    def _trial(self, arguments: Arguments) -> Analysis | None:
        first = self._analysis
        variables, entries = first.traced.variables, _COST_RATIO * _entries(first) + _NEGLIGIBLE_ENTRIES
        # The density may use its data in any way that a tracer does not allow, with any error.
        with contextlib.suppress(Exception):
            found = self._analyse(
                arguments, min(variables.budget, variables.bytes_for(entries) + _TRIAL_BYTES)
            )
            if _entries(found) <= entries and _floats(found) <= _floats(first):
                return found
        return None


def family(arguments: Arguments) -> Hashable | None:
    """What a call shares with its other batches; None if it has no such data, or is being traced."""
    if not arguments.data or any(isinstance(x, jax.core.Tracer) for x in arguments.parameters):
        return None
    return arguments.tracing(arguments.data).key, jax.sharding.get_abstract_mesh()


def _keeps_its_values(data: np.ndarray) -> bool:
    """JAX may narrow NumPy's integers."""
    is_narrowed = jax.dtypes.canonicalize_dtype(data.dtype) != data.dtype
    return not is_narrowed or max(-int(data.min(initial=0)), data.max(initial=0)) < _SAFE_IN_32_BITS


def _entries(analysis: Analysis) -> int:
    """Those that a query sweeps, and those that it computes."""
    executor = analysis.whole.executor
    return executor.cost().work + sum(math.prod(x.stored_shape) * x.width for x in executor.tree.groups)


def _floats(analysis: Analysis) -> set[np.dtype]:
    """NumPy divides small integers in double precision, where JAX would bring in single."""
    kinds: Sequence[jax.ShapeDtypeStruct] = analysis.traced.program.types
    return {dtypes.default_float(), *(kind.dtype for kind in kinds if dtypes.is_inexact(kind.dtype))}
