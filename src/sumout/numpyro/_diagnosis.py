"""Find the term that makes a model's density not finite."""

import bisect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout import dtypes
from sumout._marginal.marginal import Marginal
from sumout.numpyro._summed import SummedModel
from sumout.numpyro._tracing import RANDOM_KEY


def bad_term(summed: SummedModel, values: Mapping[str, Any]) -> str | None:
    """A sentence on the first element of a term that no state allowed by the earlier ones makes finite."""
    traced, values = summed.traced, {**values, RANDOM_KEY: jax.random.key(0)}
    kinds = [
        traced.program.types[traced.program.outputs[traced.outputs[n]["log_prob"]]] for n in traced.sites
    ]
    shapes = {name: kind.shape for name, kind in zip(traced.sites, kinds, strict=True)}
    starts = np.cumsum([0, *map(math.prod, shapes.values())]).tolist()

    def log_density(z: dict[str, Array], inputs: dict[str, Any], counts: Array) -> Array:
        terms = summed.terms(traced.sites, inputs | z).items()
        return summed.total(
            {
                name: jnp.where(np.arange(x.size) < counts[i], x.ravel(), 0)
                for i, (name, x) in enumerate(terms)
            }
        )

    marginal = Marginal(log_density, summed.supports, memory_budget=summed.memory_budget)
    inputs = {name: values[name] for name in summed.read_by(traced.sites)}

    def through(element: int) -> Array:
        return marginal(inputs, (element + 1 - np.array(starts[:-1])).astype(dtypes.default_float()))

    first = bisect.bisect_left(range(starts[-1]), True, key=lambda element: not np.isfinite(through(element)))
    if first == starts[-1]:
        return None
    which = bisect.bisect_right(starts, first) - 1
    name, shape = list(shapes.items())[which]
    index = [int(i) for i in np.unravel_index(first - starts[which], shape)]
    subject = f"The log density of {traced.sites[name]}" + (f" at element {index}" if index else "")
    if through(first) == -np.inf:
        states = " in every state of the discrete sites that the terms before it allow"
        return (
            f"{subject} is -inf{states if name in summed.coupled else ''}. Look for data or parameters "
            "outside the distribution's support."
        )
    return (
        f"{subject} is {through(first)}{' in a possible state' if name in summed.coupled else ''}. Look for "
        "missing data, and for parameters that are not valid, such as a scale of zero."
    )


def bad_gradient(summed: SummedModel, values: Mapping[str, Any]) -> str | None:
    """A sentence on the continuous sites in which the density's gradient is not finite."""
    traced, values = summed.traced, {**values, RANDOM_KEY: jax.random.key(0)}
    sampled = [n for n in traced.sites if n in values and dtypes.is_floating(traced.kinds[n].dtype)]

    def log_density(at: dict[str, Array]) -> Array:
        inputs = values | at
        rest = summed.terms((name for name in traced.sites if name not in summed.coupled), inputs)
        return summed.total(rest) + summed.marginal(**{name: inputs[name] for name in summed.inputs})

    gradient = jax.grad(log_density)({name: values[name] for name in sampled})
    if bad := [str(traced.sites[name]) for name in sampled if not np.isfinite(gradient[name]).all()]:
        return (
            f"The log density is finite, but its gradient in {', '.join(bad)} is not. Look for a root or a "
            "logarithm of zero, also in the branch that a `jnp.where` leaves out."
        )
    return None
