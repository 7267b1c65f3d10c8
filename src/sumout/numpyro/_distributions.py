"""What sumout reads from a NumPyro distribution: its bounds and its mask, aligned with its values."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.discrete import HurdleProbs, ZeroInflatedProbs

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


class Steps(dist.Distribution):
    """Distributions for consecutive rows along the first axis: `counts[i]` rows follow `parts[i]`."""

    pytree_data_fields, pytree_aux_fields = ("parts",), ("counts",)

    def __init__(self, parts: Sequence[Any], counts: tuple[int, ...]) -> None:
        self.parts, self.counts = parts, counts
        rest = np.broadcast_shapes(*(part.batch_shape[1:] for part in parts))
        super().__init__((sum(counts), *rest), parts[-1].event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.parts[int(np.argmax(self.counts))].support

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        values = jnp.split(value, np.cumsum(self.counts)[:-1])
        return jnp.concatenate([part.log_prob(x) for part, x in zip(self.parts, values, strict=True)])


def stacked(parts: Sequence[Any]) -> Any:
    """Arrays joined along their first axis, and broadcast along the others."""
    rest = np.broadcast_shapes(*(x.shape[1:] for x in parts))
    rows = jax.vmap(lambda row: jnp.broadcast_to(row, rest))
    return jnp.concatenate([rows(x) for x in parts])


def _layers(fn: Any) -> Iterator[Any]:
    yield fn
    if isinstance(fn, _WRAPPERS):
        yield from _layers(fn.base_dist)


def base_constraint(fn: Any) -> Any:
    support = fn.support
    return support.base_constraint if isinstance(support, constraints.independent) else support


def has_plain_bounds(fn: Any) -> bool:
    """Whether a discrete distribution's support is every integer between its bounds."""
    plain = (type(constraints.boolean), constraints.integer_interval, constraints.integer_greater_than)
    return isinstance(base_constraint(fn), plain)


def is_zero_beyond_limits(fn: Any) -> bool:
    """False for a censored distribution, which takes points outside its support, and for a user's own."""

    def may_reach_beyond(part: Any) -> bool:
        module = type(part).__module__
        is_known = module.startswith("numpyro.") and not module.endswith(".censored")
        return isinstance(part, dist.Distribution) and not is_known

    return not any(map(may_reach_beyond, jax.tree.leaves(fn, is_leaf=may_reach_beyond)))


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
    found |= _covering_components([*_layers(fn)][-1], ndim)
    if not found:
        return {"other": [x for x in jax.tree.leaves(support) if isinstance(x, jax.Array)]}
    return {side: np.reshape(x, (1,) * (ndim - np.ndim(x)) + np.shape(x)) for side, x in found.items()}


def _covering_components(fn: Any, ndim: int) -> dict[str, Any]:
    """The bounds of a distribution with several components, whose `support` is only its first one's."""
    if isinstance(fn, dist.MixtureGeneral):
        parts = [limits(component, ndim) for component in fn.component_distributions]
    elif isinstance(fn, ZeroInflatedProbs | HurdleProbs):
        parts = [limits(fn.base_dist, ndim), {"low": 0, "high": 0}]
    else:
        return {}
    xp = jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(parts)) else np
    return {
        side: functools.reduce(widest, [part[side] for part in parts])
        for side, widest in {"low": xp.minimum, "high": xp.maximum}.items()
        if all(side in part for part in parts)
    }


def mask_of(fn: Any) -> Any:
    """Which elements of a value count: True, False or an array. NumPyro has no public way to ask."""
    found: Any = True
    for layer in _layers(fn):
        if isinstance(layer, dist.MaskedDistribution) and (mask := layer._mask) is not True:
            if mask is False:
                return False
            found = found & _with_trailing_axes(mask, layer.event_dim)
        elif isinstance(layer, Steps) and any(mask_of(part) is not True for part in layer.parts):
            shapes = [(count, *layer.shape()[1:]) for count in layer.counts]
            found = found & stacked(list(map(jnp.broadcast_to, map(mask_of, layer.parts), shapes)))
    return found


def _with_trailing_axes(x: Any, count: int) -> Any:
    return np.reshape(x, np.shape(x) + (1,) * count)


def interval(low: Any, high: Any) -> Any:
    """The constraint on real numbers with these bounds, of which either may be None."""
    if low is None:
        return constraints.real if high is None else constraints.less_than(high)
    return constraints.greater_than(low) if high is None else constraints.interval(low, high)
