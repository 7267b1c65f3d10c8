"""The values that a discrete variable is summed over: given by the user, or found from its bounds."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from sumout._graph.support import Discrete
from sumout.errors import SumoutError

type Supports = Mapping[str, Iterable[int]]

_MAX_STATES = 2**28


class Latent(NamedTuple):
    """A summed variable. Each element of its `shape` takes the same `values`, which are in rising order."""

    values: Sequence[int]
    shape: tuple[int, ...]
    dtype: Any

    @property
    def bounds(self) -> Discrete:
        """Every integer from the least value to the greatest."""
        return Discrete(self.values[-1] - self.values[0] + 1, self.shape, self.values[0])

    @property
    def has_gaps(self) -> bool:
        return self.bounds.size > len(self.values)

    @property
    def states(self) -> Discrete:
        """What the core sums over: the values themselves or, if they have gaps, their positions."""
        return Discrete(len(self.values), self.shape) if self.has_gaps else self.bounds

    def decoded(self, state: Any) -> Array:
        return (jnp.asarray(self.values)[state] if self.has_gaps else state).astype(self.dtype)


def read_supports(support: Supports | None) -> dict[str, Sequence[int]]:
    """The user's `support`, with each variable's values distinct and in rising order."""
    if not isinstance(support, Mapping | None):
        raise TypeError(f"`support` must be a dict such as {{'n': range(50)}}, not {support!r:.60}.")
    found: dict[str, Sequence[int]] = {}
    for name, values in (support or {}).items():
        if isinstance(values, range):
            found[name] = values if values.step > 0 else values[::-1]
        else:
            try:
                found[name] = sorted(set(map(operator.index, values)))
            except TypeError:
                raise TypeError(
                    f"The support of {name!r} must be integers, such as range(50), not {values!r:.60}."
                ) from None
        if not found[name]:
            raise ValueError(f"The support of {name!r} is empty. Give it at least one value.")
        if found[name][_MAX_STATES:]:
            raise ValueError(f"The support of {name!r} has too many values to sum over.")
    return found


def values_between(low: float, high: float, name: str, place: str) -> range:
    """The integers within a variable's bounds. If there are none, one that its own term rules out."""
    if low > high:
        return range(1)
    if not high - low < _MAX_STATES:
        problem = "has too many values" if math.isfinite(high - low) else "has no known bound"
        raise needs_support(name, place, f"{problem} ({low:g} to {high:g})")
    return range(math.ceil(low), math.floor(high) + 1) or range(1)


def needs_support(name: str, place: str, problem: str) -> SumoutError:
    return SumoutError(
        f"{place} {problem}, so it cannot be summed out. Truncate its distribution, pass "
        f"`support={{{name!r}: range(...)}}` with the values to sum over, or leave it to a sampler by naming "
        "the others in `var_names` (in `sample`, `summed_out`)."
    )
