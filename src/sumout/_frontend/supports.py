"""The values that a discrete variable is summed over: given by the user, or found from its bounds."""

import fnmatch
import math
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from sumout._graph.support import Discrete, Unbounded
from sumout._marginal.unbounded.windows import first_windows

type Supports = Mapping[Any, Iterable[int]]
type Bounds = tuple[float, float]

MAX_STATES = 2**28


class _Found(Unbounded):
    def declaration(self, name: str, values: range) -> str:
        return f"`support={{{name!r}: range({values.start}, {values.stop})}}`"


class _Given(_Found):
    @property
    def is_fixed(self) -> bool:
        return True


class Latent(NamedTuple):
    """A summed variable. Each element of its `shape` takes the same `values`, which are in rising order.

    If it has `limits`, the values are a window within those, which may widen unless it `is_given`.
    """

    values: Sequence[int]
    shape: tuple[int, ...]
    dtype: Any
    limits: Bounds | None = None
    is_given: bool = False

    @property
    def window(self) -> range:
        return range(self.values[0], self.values[-1] + 1)

    @property
    def unbounded(self) -> Unbounded:
        """For a variable with `limits`: what the core checks."""
        low, high = self.limits or (self.values[0], self.values[-1])
        return (_Given if self.is_given else _Found)(
            self.shape,
            math.ceil(low) if math.isfinite(low) else None,
            math.floor(high) if math.isfinite(high) else None,
            guess=self.window if self.values else None,
        )

    @property
    def is_watched(self) -> bool:
        """Whether each gradient checks its ends. Those of a narrowed finite range may rightly hold mass."""
        return self.limits is not None and (not self.is_given or self.limits[1] - self.limits[0] == math.inf)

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
        if found[name][MAX_STATES:]:
            raise ValueError(f"The support of {name!r} has too many values to sum over.")
    return found


def with_families(supports: Mapping[Any, Sequence[int]], names: Collection[str]) -> dict[Any, Sequence[int]]:
    """With an entry for each of the `names` that a key covers. A key that covers none is left as it is.

    A key may be a pattern such as "N*" or "N[1-9]", a stem such as "N" for `N0`, `N_1` and so on, or a tuple
    of keys. A variable's own entry comes first, and then the last key that covers it.
    """
    found: dict[Any, Sequence[int]] = {}
    for keys, values in supports.items():
        for key in keys if isinstance(keys, tuple) else (keys,):
            members = (
                [x for x in names if _covers(key, x)] if isinstance(key, str) and key not in names else []
            )
            found |= dict.fromkeys(members or [key], values)
    return found | {name: values for name, values in supports.items() if name in names}


def _covers(key: str, name: str) -> bool:
    return fnmatch.fnmatchcase(name, key) or bool(re.fullmatch(re.escape(key) + r"[\W_]?\d[\d\W_]*", name))


def latents_of(
    kinds: Mapping[str, tuple[tuple[int, ...], Any]],
    given: Mapping[str, Sequence[int]],
    natural: Mapping[str, Bounds],
    bounds: Mapping[str, Bounds],
) -> dict[str, Latent]:
    """A variable for each shape and dtype. `bounds` follow from the `given` supports; `natural` do not."""
    widest, found = max((x[-1] - x[0] + 1 for x in given.values()), default=0), {}
    for name, kind in kinds.items():
        (low, high), is_endless = bounds[name], natural[name][1] - natural[name][0] == math.inf
        if name in given:
            (low, high), latent = natural[name], Latent(given[name], *kind, is_given=True)
            limits = min(low, latent.values[0]), max(high, latent.values[-1])
            is_cut = limits != (latent.values[0], latent.values[-1]) and not latent.has_gaps
            found[name] = latent._replace(limits=limits if is_cut else None)
        # The bounds of a sum of counts grow with each term, and soon far beyond any that it needs.
        elif is_endless and widest <= high - low < math.inf:
            found[name] = Latent(values_between(low, high)[:widest], *kind, (low, high))
        elif high - low >= MAX_STATES:
            found[name] = Latent((), *kind, (low, high))
        else:
            found[name] = Latent(values_between(low, high), *kind)
    free = {name: x for name, x in found.items() if not x.values}
    for (name, x), window in zip(
        free.items(), first_windows([x.unbounded for x in free.values()]), strict=True
    ):
        found[name] = x._replace(values=window)
    return found


def values_between(low: float, high: float) -> range:
    """The integers within finite bounds. If there are none, one that the variable's own term rules out."""
    return range(1) if low > high else range(math.ceil(low), math.floor(high) + 1) or range(1)
