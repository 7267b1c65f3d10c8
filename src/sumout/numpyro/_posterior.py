"""The discrete sites' posterior, and leave-one-out densities, at each draw of the other sites."""

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, init_to_uniform

from sumout import dtypes
from sumout._frontend.supports import Supports
from sumout._frontend.windows import TRIAL, Named, sample_within_windows
from sumout.errors import IntractableError
from sumout.numpyro._draws import Draws
from sumout.numpyro._feedback import check_leave_one_out
from sumout.numpyro._groups import grouped_by, groups_of
from sumout.numpyro._handlers import Call, FullData
from sumout.numpyro._keywords import own_keyword
from sumout.numpyro._model import MarginalModel, as_marginal
from sumout.numpyro._timeline import timeline
from sumout.numpyro._tracing import survey


def sample(
    model: Callable[..., Any],
    key: Array,
    *args: Any,
    num_warmup: int = 1000,
    num_samples: int = 1000,
    num_chains: int = 4,
    support: Supports | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """Run NumPyro's NUTS on the marginal model, and then `recover`. Divergences give a warning.

    Args:
        model: the original model, or what `marginalize` made of it, whose options then apply.
        key: a JAX random key.
        *args: the model's arguments, with `**kwargs`.
        num_warmup: the steps of adaptation in each chain.
        num_samples: the draws of each chain.
        num_chains: they run side by side if JAX has that many devices, and otherwise in turn.
        support: as for `marginalize`.
        progress_bar: whether to show one.

    Returns:
        The draws of each latent and deterministic site, of shape `(num_chains, num_samples, ...)`.

    Raises:
        IntractableError: if the sum needs more than the memory budget, or a count's posterior has no end.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist, sumout.numpyro
        >>> def model(y):
        ...     z = numpyro.sample("z", dist.Bernoulli(0.5).expand([3]))
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("shift", dist.Normal()) * z), obs=y)
        >>> options = dict(num_warmup=100, num_samples=100, num_chains=1, progress_bar=False)
        >>> sumout.numpyro.sample(model, jax.random.key(0), np.array([0.1, 2.3, 1.9]), **options)["z"].shape
        (1, 100, 3)
    """
    for_sampler, for_states = jax.random.split(dtypes.require_key(key))
    marginal = as_marginal(model, support)
    marginal = MarginalModel(FullData(marginal.model), marginal.options)

    def start() -> Any:
        with warnings.catch_warnings(
            action="ignore"
        ):  # The counts, drawn from their prior, may be impossible.
            first = handlers.substitute(handlers.seed(marginal.model, key), substitute_fn=init_to_uniform)
            sites = handlers.trace(first).get_trace(*call.args, **call.kwargs)
        point = {name: sites[name]["value"] for name, own in inputs.items() if own.is_required}
        return Draws(marginal, point, args, kwargs, False, needed=()).parameters()

    def run(windows: Named, is_trial: bool) -> tuple[tuple[MCMC, Draws], Any]:
        settled = (
            MarginalModel(marginal.model, marginal.options._replace(windows=windows)) if windows else marginal
        )
        shape = (1, TRIAL.draws) if is_trial else (num_chains, num_samples)
        mcmc = MCMC(
            NUTS(settled, max_tree_depth=TRIAL.depth) if is_trial else NUTS(settled),
            num_warmup=TRIAL.tune if is_trial else num_warmup,
            num_samples=shape[1],
            num_chains=shape[0],
            chain_method="parallel" if jax.local_device_count() >= shape[0] else "sequential",
            progress_bar=progress_bar and not is_trial,
        )
        mcmc.run(for_sampler, *args, **kwargs)
        draws = Draws(
            settled, mcmc.get_samples(group_by_chain=True), args, kwargs, progress_bar, shape, needed=()
        )
        return (mcmc, draws), draws.parameters()

    call, inputs = survey(Call(marginal.model, args, kwargs))
    required = {name: own for name, own in inputs.items() if own.is_required}
    (mcmc, draws), _ = sample_within_windows(marginal.summed(call, required)[0], start, run)
    if divergences := int(mcmc.get_extra_fields()["diverging"].sum()):
        warnings.warn(
            f"{divergences} steps diverged, so the draws may miss part of the posterior.", stacklevel=2
        )
    return draws.drawn(for_states)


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
    draws = Draws(as_marginal(model, support), samples, args, kwargs, progress_bar, shape, needed=())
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
    draws = Draws(as_marginal(model, support), samples, args, kwargs, progress_bar)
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
    names = own_keyword(model, kwargs, "var_names")
    names = None if names is None else [names] if isinstance(names, str) else list(names)
    draws = Draws(as_marginal(model, support), samples, args, kwargs, progress_bar, needed=names)
    at_each, shown = draws.at_each_of(names)
    return draws.shaped(draws.with_derived(at_each, shown).marginals(shown))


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
    draws = Draws(as_marginal(model, support), samples, args, kwargs, progress_bar, needed=())
    summed = draws.summed
    observed = [name for name, site in summed.traced.sites.items() if site.is_observed and not site.is_factor]
    if var_names is not None:
        wanted = [var_names] if isinstance(var_names, str) else list(var_names)
        if unknown := sorted(set(wanted).difference(observed)):
            raise ValueError(f"`var_names` names {unknown}, but the observed sites are {observed}.")
        observed = [name for name in observed if name in wanted]
    if by is not None:
        by = grouped_by([summed.traced.sites[name] for name in observed], by, var_names is not None)
        observed = list(by)
    posterior = draws.at_each(observed)
    groups = None if by is None else groups_of(summed.traced.sites, by, posterior.term_shapes(observed))
    if given_past:
        along = timeline(draws.call, summed, posterior, observed)
        return draws.shaped(
            along.scores(observed) if groups is None else {groups.name: along.group_scores(groups)}
        )
    check_leave_one_out(draws.call, summed, jax.tree.map(lambda x: x[0], draws.values), observed)
    try:
        if groups is None:
            return draws.shaped(posterior.leave_one_out(observed))
        return draws.shaped({groups.name: posterior.leave_groups_out(groups)})
    except IntractableError as error:
        if events := [str(summed.traced.sites[n]) for n in observed if summed.traced.sites[n].event_dim]:
            error.add_note(
                f"Each event of {', '.join(events)} is left out whole. If its elements are separate "
                "observations, use a `plate` in place of `to_event`."
            )
        raise
