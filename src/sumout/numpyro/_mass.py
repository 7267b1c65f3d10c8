"""The total probability of a discrete distribution, which is one only if its parameters are valid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions as dist
from numpyro.distributions import discrete

from sumout.numpyro._distributions import Steps

_CLAMPED = dist.BernoulliProbs | dist.BinomialProbs  # Their `probs` are always valid.
_UNNORMALIZED = dist.CategoricalProbs | dist.MultinomialProbs
_FAMILIES = ("numpyro.distributions.discrete", "numpyro.distributions.conjugate")


def log_masses(fn: Any) -> list[Array] | None:
    """Terms that add up to the log of each batch element's total probability, or None if that is unknown."""
    if isinstance(fn, Steps):
        parts = _of_all(fn.parts)
        return parts and [x.sum() for x in parts]
    if isinstance(fn, dist.MaskedDistribution | dist.ExpandedDistribution | dist.Independent):
        parts = log_masses(fn.base_dist) or []
        if isinstance(fn, dist.MaskedDistribution):
            parts = [jnp.where(fn._mask, x, 0) for x in parts]
        elif isinstance(fn, dist.Independent):
            parts = [x.sum(tuple(range(-fn.reinterpreted_batch_ndims, 0))) for x in parts]
    elif isinstance(fn, dist.MixtureSameFamily):
        parts = [x.sum(-1) for x in _of_all([fn.component_distribution]) or []]
    elif isinstance(fn, dist.MixtureGeneral):
        parts = _of_all(fn.component_distributions) or []
    elif type(fn).__module__ not in _FAMILIES:
        return None
    elif isinstance(fn, discrete.ZeroInflatedProbs | discrete.HurdleProbs):
        parts = _of_all([fn.base_dist]) or []
        parts = parts and parts + _of_parameters(fn)
    else:
        parts = [jnp.zeros(()), *_of_parameters(fn)]
    return [_spread(x, fn.batch_shape) for x in parts] or None


def _spread(x: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(x, np.broadcast_shapes(x.shape, shape))


def _of_all(fns: Any) -> list[Array] | None:
    """A mixture's total is not the product of its components', unless each is zero or one."""
    found = [log_masses(fn) for fn in fns]
    if None in found or any(map(_is_unnormalized, jax.tree.leaves(fns, _is_unnormalized))):
        return None
    return [x for own in found for x in own or ()]


def _is_unnormalized(fn: Any) -> bool:
    return isinstance(fn, _UNNORMALIZED)


def _of_parameters(fn: Any) -> list[Array]:
    valid = [jnp.less_equal(fn.low, fn.high)] if isinstance(fn, dist.DiscreteUniform) else []
    for name, constraint in fn.arg_constraints.items():
        event = tuple(range(-constraint.event_dim, 0))
        constraint, x = getattr(constraint, "base_constraint", constraint), vars(fn).get(name)
        if x is not None and not (name == "probs" and isinstance(fn, _CLAMPED)):
            for side, compare in {"lower_bound": jnp.greater_equal, "upper_bound": jnp.less_equal}.items():
                if hasattr(constraint, side):
                    valid.append(compare(x, getattr(constraint, side)).all(event))
    found = [jnp.where(x, 0.0, -np.inf) for x in valid]
    if _is_unnormalized(fn):
        found.append(getattr(fn, "total_count", 1) * jnp.log(jnp.sum(fn.probs, -1)))
    return found


def normalized(fn: Any) -> Any:
    """The distribution to draw from. NumPyro's samplers take it on trust that `probs` sum to one."""

    def part(x: Any) -> Any:
        if not _is_unnormalized(x):
            return x
        probs = x.probs / jnp.sum(x.probs, -1, keepdims=True)
        if isinstance(x, dist.CategoricalProbs):
            return dist.CategoricalProbs(probs)
        return dist.MultinomialProbs(probs, x.total_count, total_count_max=x.total_count_max)

    return jax.tree.map(part, fn, is_leaf=_is_unnormalized)
