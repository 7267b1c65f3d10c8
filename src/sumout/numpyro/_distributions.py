"""What sumout reads from a NumPyro distribution: its bounds and its mask, aligned with its values."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


def _layers(fn: Any) -> Iterator[Any]:
    yield fn
    if isinstance(fn, _WRAPPERS):
        yield from _layers(fn.base_dist)


def family(fn: Any) -> str:
    return type(list(_layers(fn))[-1]).__name__


def base_constraint(fn: Any) -> Any:
    support = fn.support
    return support.base_constraint if isinstance(support, constraints.independent) else support


def has_plain_bounds(fn: Any) -> bool:
    """Whether a discrete distribution's support is every integer between its bounds."""
    plain = (type(constraints.boolean), constraints.integer_interval, constraints.integer_greater_than)
    return isinstance(base_constraint(fn), plain)


def limits(fn: Any, ndim: int) -> dict[str, Any]:
    """The support's bounds `low` and `high`, with `ndim` axes; or if it has none, its `other` arrays."""
    support = base_constraint(fn)
    if isinstance(support, type(constraints.boolean)):
        found = {"low": 0, "high": 1}
    elif isinstance(support, constraints.multinomial):
        found = {"low": 0, "high": _with_trailing_axes(support.upper_bound, 1)}
    else:
        sides = {"low": "lower_bound", "high": "upper_bound"}
        found = {side: getattr(support, name) for side, name in sides.items() if hasattr(support, name)}
    if not found:
        return {"other": [x for x in jax.tree.leaves(support) if isinstance(x, jax.Array)]}
    return {side: np.reshape(x, (1,) * (ndim - np.ndim(x)) + np.shape(x)) for side, x in found.items()}


def mask_of(fn: Any) -> Any:
    """Which elements of a value count: True, False or an array. NumPyro has no public way to ask."""
    found: Any = True
    for layer in _layers(fn):
        if isinstance(layer, dist.MaskedDistribution) and (mask := layer._mask) is not True:
            if mask is False:
                return False
            found = found & _with_trailing_axes(mask, layer.event_dim)
    return found


def _with_trailing_axes(x: Any, count: int) -> Any:
    return np.reshape(x, np.shape(x) + (1,) * count)


def interval(low: Any, high: Any) -> Any:
    """The constraint on real numbers with these bounds, of which either may be None."""
    if low is None:
        return constraints.real if high is None else constraints.less_than(high)
    return constraints.greater_than(low) if high is None else constraints.interval(low, high)
