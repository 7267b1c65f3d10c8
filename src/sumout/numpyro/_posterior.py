"""The discrete sites' posterior, and leave-one-out densities, at each draw of the other sites."""

import math
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, init_to_uniform

from sumout import dtypes
from sumout._frontend.batches import map_draws
from sumout._frontend.derived import with_derived
from sumout._frontend.posterior import AtEachDraw, Results
from sumout._frontend.supports import Supports
from sumout._frontend.terms import Arrays
from sumout._frontend.windows import TRIAL, Named, covering, sample_within_windows
from sumout.errors import IntractableError, SumoutError
from sumout.numpyro._barren import TERM, draw_barren
from sumout.numpyro._feedback import check_leave_one_out
from sumout.numpyro._groups import grouped_by, groups_of
from sumout.numpyro._handlers import Call, FullData
from sumout.numpyro._keywords import own_keyword
from sumout.numpyro._model import MarginalModel, as_marginal
from sumout.numpyro._timeline import timeline
from sumout.numpyro._tracing import RANDOM_KEY, Input, survey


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
        return _Draws(marginal, point, args, kwargs, False, needed=()).parameters()

    def run(windows: Named, is_trial: bool) -> tuple[tuple[MCMC, _Draws], Any]:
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
        draws = _Draws(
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
    draws = _Draws(as_marginal(model, support), samples, args, kwargs, progress_bar, shape, needed=())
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
    draws = _Draws(as_marginal(model, support), samples, args, kwargs, progress_bar)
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
    draws = _Draws(as_marginal(model, support), samples, args, kwargs, progress_bar, needed=names)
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
    draws = _Draws(as_marginal(model, support), samples, args, kwargs, progress_bar, needed=())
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


class _Draws:
    """A model's analysis on the full data, and the draws of its inputs, with their leading axes as one.

    If `samples` is one point, it is repeated to the leading axes `shape`. The `needed` sites stay in the
    sum even if they are barren; by default, all that are bounded do.
    """

    def __init__(
        self,
        model: MarginalModel,
        samples: Mapping[str, Any],
        args: Any,
        kwargs: Any,
        progress_bar: bool,
        shape: tuple[int, ...] | None = None,
        needed: Collection[str] | None = None,
    ) -> None:
        if not isinstance(samples, Mapping):
            raise TypeError(f"`samples` must be a dict such as `mcmc.get_samples()`, not {samples!r:.60}.")
        self.call, inputs = survey(Call(FullData(model.model), args, kwargs))
        names = model.summed_names(inputs)
        inputs = {name: own for name, own in inputs.items() if own.is_required or name in samples}
        self.summed, held = model.summed(self.call, inputs, needed)
        if held:
            raise SumoutError(
                "This works through the draws in batches, so it cannot run under `jit` or `vmap`."
            )
        given = {
            name: jax.tree.map(_as_array, own.kind, samples[name])
            for name, own in inputs.items()
            if name in samples and name not in names
        }
        self.samples, self.shape = dict(samples), _leading_shape(given, inputs)
        self.progress_bar = progress_bar
        if shape not in (None, self.shape):
            if self.shape or min(shape) < 1:
                raise ValueError("`num_samples` must be positive, and `samples` then one point or empty.")
            self.shape, given = shape, jax.tree.map(lambda x: np.broadcast_to(x, shape + x.shape), given)
            self.samples = jax.tree.map(lambda x: jnp.broadcast_to(x, shape + np.shape(x)), self.samples)
        self.count = math.prod(self.shape)
        if not self.count:
            raise ValueError("`samples` holds no draws.")
        self.values = jax.tree.map(lambda x: x.reshape(self.count, *x.shape[len(self.shape) :]), given)

    def _read(self, names: set[str], key: Array) -> dict[str, Any]:
        """The draws of these inputs. `key` gives any random numbers that are not a site."""
        if missing := sorted(names.difference(self.values, [RANDOM_KEY])):
            raise ValueError(f"`samples` has no draws of {missing}. It has {sorted(self.samples)}.")
        return {
            name: jax.random.split(key, self.count) if name == RANDOM_KEY else self.values[name]
            for name in names
        }

    def parameters(self, observed: Iterable[str] = ()) -> dict[str, Any]:
        """The draws of all that the sum reads, and that the terms of these sites do."""
        return self._read(self.summed.inputs | self.summed.read_by(observed), jax.random.key(0))

    def at_each(self, observed: Iterable[str] = ()) -> AtEachDraw:
        def place(position: int) -> str:
            index = [int(i) for i in np.unravel_index(position, self.shape)]
            return f"draw {index}" if index else "this point"

        summed = covering(self.summed, self.parameters(), {})
        return AtEachDraw(summed, self.parameters(observed), self.count, place, self.progress_bar)

    def _from_least_values(self, names: Collection[str]) -> AtEachDraw:
        """For probabilities along an axis that has no labels, and so must start where the user expects."""
        found, windows = self.at_each(), {}
        for name, latent in found.summed.latents.items():
            if name in names and latent.limits and not latent.is_given:
                if (least := latent.unbounded.low) is None:
                    raise SumoutError(
                        f"{self.summed.places[name]} has no known least value for its probabilities to start "
                        f"from. Pass {latent.unbounded.declaration(name, latent.window)}, which covers them."
                    )
                windows[name] = range(least, latent.window.stop)
        return replace(found, summed=found.summed.within(windows)) if windows else found

    def at_each_of(self, names: list[str] | None) -> tuple[AtEachDraw, list[str]]:
        """For the probabilities of these sites; and their names, in a list."""
        summed, traced = self.summed, self.summed.traced
        names = list(summed.latents if names is None else names)
        if unknown := sorted(set(names).difference(summed.latents, summed.dependent)):
            raise ValueError(
                f"`var_names` names {unknown}, but the summed sites, and the deterministic sites that read "
                f"them, are {[*summed.latents, *summed.dependent]}."
            )
        return self._from_least_values({*names, *traced.reads(traced.fields(names, ["value"]))}), names

    def with_derived(self, at_each: AtEachDraw, names: Collection[str]) -> AtEachDraw:
        """The draws in which the deterministic sites among these are variables too."""
        summed, traced = self.summed, self.summed.traced
        positions = {name: traced.outputs[name]["value"] for name in names if name in summed.dependent}
        if not positions:
            return at_each
        if RANDOM_KEY in (read := traced.reads(positions) - summed.names):
            raise ValueError(f"{list(positions)} read random numbers that are no site of the model.")
        given = self._read(read, jax.random.key(0))

        def compute(z: Arrays, given: Arrays) -> Arrays:
            return traced.evaluate(positions, z | given)

        found = with_derived(at_each, compute, given)
        free = {name: x.window for name, x in at_each.summed.latents.items() if x.limits and not x.is_given}
        if not traced.reads(positions).isdisjoint(free):
            wider = at_each.summed.within({name: range(x.start, x.stop + 1) for name, x in free.items()})
            other = with_derived(replace(at_each, summed=wider), compute, given).summed.latents
            for name in positions:
                if found.summed.latents[name].values[0] != other[name].values[0]:
                    raise SumoutError(
                        f"`{name}` has no least value for its probabilities to start from. Clip it from "
                        "below, pass a `support` for the counts that it reads, or draw it with `recover`."
                    )
        return found

    def drawn(self, key: Array) -> dict[str, Array]:
        """The samples, with draws of the summed sites, and then of the barren ones given those."""
        z, traced, barren = self.at_each().sample(key), self.summed.traced, self.summed.barren
        if barren:
            read = traced.reads(traced.fields(barren, TERM)) - self.summed.names
            keys = jax.random.split(jax.random.fold_in(key, self.count + 1), self.count)
            values = z | self._read(read - {RANDOM_KEY}, key), keys
            z = z | map_draws(lambda draw: draw_barren(self.call, barren, *draw), values)
        return self.with_states(z, key)

    def with_states(self, z: Results, key: Array) -> dict[str, Array]:
        """The samples, with these values of the summed sites and the deterministics that read them."""
        traced = self.summed.traced
        absent = self.summed.names - set(z)
        positions = {name: traced.outputs[name]["value"] for name in self.summed.dependent}
        if positions := {name: at for name, at in positions.items() if absent.isdisjoint(traced.reads(at))}:
            # The draws of `z` took the keys that `key` folds to below `count`.
            values = z | self._read(traced.reads(positions) - set(z), jax.random.fold_in(key, self.count))
            z = z | map_draws(lambda draw: traced.evaluate(positions, draw), values)
        return self.samples | self.shaped(z)

    def shaped(self, results: Results) -> dict[str, Array]:
        return jax.tree.map(lambda x: jnp.asarray(x.reshape(self.shape + x.shape[1:])), results)


def _as_array(kind: Any, value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(kind.dtype if dtypes.is_inexact(kind.dtype) else array.dtype, copy=False)


def _leading_shape(given: Mapping[str, Any], inputs: Mapping[str, Input]) -> tuple[int, ...]:
    found: dict[tuple[int, ...], str] = {}
    for name, value in given.items():
        for x, kind in zip(jax.tree.leaves(value), jax.tree.leaves(inputs[name].kind), strict=True):
            leading = x.shape[: max(x.ndim - kind.ndim, 0)]
            if leading + kind.shape != x.shape:
                raise ValueError(
                    f"The draws of `{name}` have shape {x.shape}, but at these arguments the site has shape "
                    f"{kind.shape}. Pass the arguments that the draws were made with."
                )
            found.setdefault(leading, name)
    if len(found) > 1:
        listed = " and ".join(f"`{name}` has {leading}" for leading, name in found.items())
        raise ValueError(f"All sites in `samples` need the same leading axes, but {listed}.")
    return next(iter(found), ())
