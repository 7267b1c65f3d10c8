"""Say why NumPyro's inference found no valid start."""

from collections.abc import Mapping
from typing import Any

import jax
from numpyro import distributions as dist
from numpyro import handlers

from sumout.errors import SumoutError
from sumout.numpyro._summed import SummedModel
from sumout.numpyro._tracing import RANDOM_KEY


class SumFactor(dist.Unit):
    """The sum as a factor. NumPyro validates a factor's value only after a failed start, to say why."""

    start: tuple[SummedModel, Mapping[str, Any]] | None = None  # the analysis and its inputs' values

    def _validate_sample(self, value: Any) -> Any:
        if self.start is not None and not isinstance(self.log_factor, jax.core.Tracer):
            with handlers.block():
                reason = _why_not_finite(*self.start)
            if reason is not None:
                raise _FailedStart(f"Cannot find valid initial parameters: {reason}")
        return super()._validate_sample(value)


class _FailedStart(SumoutError, RuntimeError):
    """A RuntimeError, as NumPyro's own is."""


def _why_not_finite(summed: SummedModel, values: Mapping[str, Any]) -> str | None:
    sites, values = list(summed.traced.sites), {**values, RANDOM_KEY: jax.random.key(0)}
    parameters = {name: values[name] for name in summed.read_by(sites)}
    if reason := summed.why_not_finite(parameters, sites):
        return (
            f"{reason}. Look for missing data, for data outside the distribution's support, and for "
            "parameters that are not valid, such as a scale of zero."
        )
    if found := summed.without_gradient(parameters, sites):
        site, flags = found
        blamed = ", ".join(f"`{name}`" for name, own in flags.items() if any(jax.tree.leaves(own)))
        return (
            f"{summed.places[site]} has a finite log density, but its gradient in {blamed} is not finite. "
            "Look for a root or a logarithm of zero, also in the branch that a `jnp.where` leaves out."
        )
    return None
