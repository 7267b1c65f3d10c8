"""The discrete sites' posterior, and leave-one-out densities, at each draw of the other sites."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from sumout import dtypes
from sumout._frontend.groups import grouped_by
from sumout._frontend.posterior import AtEachDraw
from sumout._frontend.supports import Supports
from sumout._frontend.timeline import Timeline, filtered_at
from sumout.errors import IntractableError
from sumout.numpyro._draws import SiteDraws
from sumout.numpyro._feedback import check_leave_one_out
from sumout.numpyro._groups import groups_of, observed_named
from sumout.numpyro._keywords import as_names, own_keyword
from sumout.numpyro._model import as_marginal
from sumout.numpyro._timeline import timeline


def recover(
    model: Callable[..., Any],
    key: Array,
    samples: Mapping[str, Any],
    *args: Any,
    support: Supports | None = None,
    num_samples: int | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """Exact joint draws of the discrete sites, one for each draw of the others.

    Args:
        model: the original model, or what `marginalize` made of it, whose options then apply.
        key: a JAX random key.
        samples: draws of the other latent sites, with any leading axes, such as chain and draw.
        *args: the model's arguments, with `**kwargs`.
        support: as for `marginalize`.
        num_samples: how many draws to make, if `samples` is empty or is one point without a leading axis.
        progress_bar: whether to show one.

    Returns:
        `samples`, with the discrete sites and the deterministics that read them, on the same leading axes.

    Raises:
        ValueError: if `samples` lacks a site that the sum reads, or its shapes do not fit the model.
        ImpossibleModelError: if no state is possible at some draw.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist, sumout.numpyro
        >>> def model(seen):
        ...     z = numpyro.sample("z", dist.Bernoulli(0.5))
        ...     numpyro.sample("seen", dist.Bernoulli(numpyro.sample("p", dist.Beta(1, 1)) * z), obs=seen)
        >>> samples = {"p": np.array([0.4, 0.6])}
        >>> sumout.numpyro.recover(model, jax.random.key(0), samples, 1, progress_bar=False)["z"].tolist()
        [1, 1]
    """
    key, shape = dtypes.require_key(key), None if num_samples is None else (operator.index(num_samples),)
    draws = SiteDraws(as_marginal(model, support), samples, args, kwargs, progress_bar, shape, needed=())
    return draws.drawn(key)


def mode(
    model: Callable[..., Any],
    samples: Mapping[str, Any],
    *args: Any,
    support: Supports | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """The jointly most probable values of the discrete sites at each draw. The arguments are `recover`'s.

    Returns:
        `samples`, with the discrete sites and the deterministics that read them, on the same leading axes.

    Raises:
        ImpossibleModelError: if no state is possible at some draw.

    Examples:
        >>> import numpy as np, numpyro, numpyro.distributions as dist, sumout.numpyro
        >>> def model():
        ...     numpyro.sample("z", dist.Bernoulli(numpyro.sample("p", dist.Beta(1, 1))))
        >>> sumout.numpyro.mode(model, {"p": np.array([0.4, 0.6])}, progress_bar=False)["z"].tolist()
        [0, 1]
    """
    draws = SiteDraws(as_marginal(model, support), samples, args, kwargs, progress_bar)
    return draws.with_states(draws.at_each().mode(), jax.random.key(0))


def marginals(
    model: Callable[..., Any],
    samples: Mapping[str, Any],
    *args: Any,
    support: Supports | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """For each discrete site, each element's exact probabilities at each draw; the arguments are `recover`'s.

    Unless the model takes that keyword itself, `var_names` names the sites to give. They may include
    deterministic sites with whole values, such as a sum or a count of discrete sites.

    Returns:
        For each site, probabilities of shape `(*draws, ..., values)`. Their mean over the draws is the
        posterior probability. The last axis runs over the site's values from the least that any element can
        take; for a deterministic site, over the values that it takes in any state, in rising order.

    Raises:
        ValueError: if a deterministic site has other values, or reads no discrete site.
        IntractableError: if one couples too many of them.
        ImpossibleModelError: if no state is possible at some draw.

    Examples:
        >>> import numpyro, numpyro.distributions as dist, sumout.numpyro
        >>> def model():
        ...     z = numpyro.sample("z", dist.Bernoulli(0.5).expand([2]))
        ...     numpyro.deterministic("total", z.sum())
        >>> found = sumout.numpyro.marginals(model, {}, var_names="total", progress_bar=False)
        >>> found["total"].round(2).tolist()
        [0.25, 0.5, 0.25]
    """
    names = as_names(own_keyword(model, kwargs, "var_names"))
    draws = SiteDraws(as_marginal(model, support), samples, args, kwargs, progress_bar, needed=names)
    at_each, shown = draws.at_each_of(names)
    return draws.shaped(draws.with_derived(at_each, shown).marginals(shown))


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
    names = as_names(own_keyword(model, kwargs, "var_names"))
    draws = SiteDraws(as_marginal(model, support), samples, args, kwargs, progress_bar, needed=names)
    at_each, shown = draws.at_each_of(names)

    def along(own: AtEachDraw) -> Timeline:
        found = timeline(draws.call, draws.summed, draws.with_derived(own, shown))
        if found.steps.keys().isdisjoint(shown):
            raise ValueError(f"None of {shown!s:.200} is in a scan, so none has steps. Use `marginals`.")
        return found

    return draws.shaped(filtered_at(at_each, along, shown)[0])


def log_likelihood(
    model: Callable[..., Any],
    samples: Mapping[str, Any],
    *args: Any,
    var_names: str | Iterable[str] | None = None,
    support: Supports | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """For each observed site, log p(y_i | the other observations, the draw), for `arviz.loo`.

    `var_names` are the observed sites, by default all. The other arguments are `recover`'s.

    Unless the model takes that keyword itself, `by` leaves out whole groups. It is the name of a plate, an
    array with a label for each row or each observation, or a dict of those by site.

    Likewise `given_past=True` gives each observation only those of earlier steps of the `scan`, which it may
    also read, as in an autoregression; `filtered` says how terms get their steps. With `by`, a group has the
    joint score of its observations at each step, added up. So `by=np.arange(steps)` scores whole steps.

    Returns:
        For each site, scores of shape `(*draws, *batch_shape)`. With `by` there is one entry, named by its
        sites joined with "+", of `(*draws, groups)`. Its last axis runs over the plate or the sorted labels.

    Raises:
        SumoutError: if the model shows that an observation feeds another term, unless it is given the past.
        ValueError: if `by` does not fit a site, or `given_past` finds no scan.

    Examples:
        >>> import numpy as np, numpyro, numpyro.distributions as dist, sumout.numpyro
        >>> def model(seen):
        ...     with numpyro.plate("site", 2):
        ...         z = numpyro.sample("z", dist.Bernoulli(0.5))
        ...         with numpyro.plate("visit", 3):
        ...             numpyro.sample("seen", dist.Bernoulli(0.5 * z), obs=seen)
        >>> seen = np.array([[1, 0], [0, 0], [1, 0]])
        >>> scores = sumout.numpyro.log_likelihood(model, {}, seen, by="site", progress_bar=False)
        >>> np.exp(scores["seen"]).round(4).tolist()
        [0.0625, 0.5625]
    """
    by, given_past = own_keyword(model, kwargs, "by"), own_keyword(model, kwargs, "given_past")
    if not isinstance(given_past, bool | np.bool_ | None):
        raise TypeError(f"`given_past` must be True, for the steps of the scan, not {given_past!r:.60}.")
    draws = SiteDraws(as_marginal(model, support), samples, args, kwargs, progress_bar, needed=())
    summed, sites = draws.summed, draws.summed.traced.sites
    labels = grouped_by(by, var_names, functools.partial(observed_named, sites), lambda x: sites[x].plates)
    posterior = draws.at_each(observed := list(labels))
    groups = None if by is None else groups_of(sites, labels, posterior.term_shapes(observed))
    if given_past:
        return draws.shaped(timeline(draws.call, summed, posterior, observed).scores(observed, groups))
    check_leave_one_out(draws.call, summed, jax.tree.map(lambda x: x[0], draws.values), observed)
    try:
        return draws.shaped(posterior.scores(observed, groups))
    except IntractableError as error:
        if events := [str(sites[name]) for name in observed if sites[name].event_dim]:
            error.add_note(
                f"Each event of {', '.join(events)} is left out whole. If its elements are separate "
                "observations, use a `plate` in place of `to_event`."
            )
        raise
