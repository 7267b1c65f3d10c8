"""The discrete sites given the observations so far."""

from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from sumout._frontend.posterior import AtEachDraw
from sumout._frontend.supports import Supports
from sumout._frontend.timeline import Timeline, filtered_at
from sumout.numpyro._draws import Draws
from sumout.numpyro._keywords import own_keyword
from sumout.numpyro._model import as_marginal
from sumout.numpyro._timeline import timeline


def filtered(
    model: Callable[..., Any],
    samples: Mapping[str, Any],
    *args: Any,
    support: Supports | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """Like `marginals`, but a site of a `scan` is given only the observations up to its own step.

    The draws of the other sites stay as they are. An observation outside the scan counts from the latest step
    of the sites that it reads. A `factor` counts at its step if it is in the scan, and is otherwise part of
    the prior, which counts whole. Observations may feed later terms, as in an autoregression.

    The arguments are those of `marginals`, whose `var_names` applies too. A site outside the scan, such as a
    label of all steps, is given every observation.

    Returns:
        For each site, probabilities of shape `(*draws, steps, ..., values)`.

    Raises:
        ValueError: if none of the sites is in a scan.
        SumoutError: if one event of an observed site spans several steps.

    Examples:
        >>> import numpy as np, numpyro, numpyro.distributions as dist, sumout.numpyro
        >>> from numpyro.contrib.control_flow import scan
        >>> def model(seen):
        ...     def step(before, value):
        ...         z = numpyro.sample("z", dist.Bernoulli(0.5 + 0.4 * before))
        ...         numpyro.sample("seen", dist.Bernoulli(0.5 * z), obs=value)
        ...         return z, None
        ...     scan(step, 0, seen)
        >>> found = sumout.numpyro.filtered(model, {}, np.array([0, 1]), progress_bar=False)
        >>> [round(float(p), 2) for p in found["z"][:, 1]]
        [0.33, 1.0]
    """
    names = own_keyword(model, kwargs, "var_names")
    names = None if names is None else [names] if isinstance(names, str) else list(names)
    draws = Draws(as_marginal(model, support), samples, args, kwargs, progress_bar, needed=names)
    at_each, shown = draws.at_each_of(names)

    def along(own: AtEachDraw) -> Timeline:
        found = timeline(draws.call, draws.summed, draws.with_derived(own, shown))
        if found.steps.keys().isdisjoint(shown):
            raise ValueError(f"None of {shown!s:.200} is in a scan, so none has steps. Use `marginals`.")
        return found

    return draws.shaped(filtered_at(at_each, along, shown)[0])
