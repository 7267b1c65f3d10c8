"""The discrete sites' posterior, and leave-one-out densities, at each draw of the other sites."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout import dtypes
from sumout._frontend.batches import everywhere, map_draws
from sumout._marginal.leave_one_out import LeaveOneOut
from sumout.errors import ImpossibleModelError, IntractableError, SumoutError
from sumout.numpyro._diagnosis import bad_term
from sumout.numpyro._feedback import check_leave_one_out
from sumout.numpyro._handlers import Call, FullData
from sumout.numpyro._model import MarginalModel, as_marginal
from sumout.numpyro._tracing import RANDOM_KEY, Input, survey


def recover(
    model: Callable[..., Any],
    key: Array,
    samples: Mapping[str, Any],
    *args: Any,
    support: Mapping[str, Any] | None = None,
    num_samples: int | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """`samples`, with exact joint draws of the discrete sites, and the deterministics that read them.

    Args:
        model: the original model, or what `marginalize` made of it, whose options then apply.
        key: a JAX random key.
        samples: draws of the other latent sites, with any leading axes, such as chain and draw.
        *args, **kwargs: the model's arguments.
        support: as for `marginalize`.
        num_samples: how many draws to make, if `samples` is empty or is one point without a leading axis.
        progress_bar: whether to show one.
    """
    key = dtypes.require_key(key)
    draws = _Draws(as_marginal(model, support), samples, args, kwargs, num_samples)
    choose = lambda key, inputs: draws.summed.marginal.sample(key, **inputs)  # noqa: E731
    return {**draws.samples, **draws.states(choose, key, "Recovering", progress_bar)}


def mode(
    model: Callable[..., Any],
    samples: Mapping[str, Any],
    *args: Any,
    support: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """As `recover`, but with the jointly most probable values of the discrete sites at each draw."""
    draws = _Draws(as_marginal(model, support), samples, args, kwargs)
    choose = lambda key, inputs: draws.summed.marginal.mode(**inputs)  # noqa: E731
    return {**draws.samples, **draws.states(choose, jax.random.key(0), "Finding modes", progress_bar)}


def marginals(
    model: Callable[..., Any],
    samples: Mapping[str, Any],
    *args: Any,
    support: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """For each discrete site, each element's exact probabilities at each draw; the arguments are `recover`'s.

    The last axis runs over the site's values from the least that any element can take. The mean over the
    draws is the posterior probability.
    """
    draws = _Draws(as_marginal(model, support), samples, args, kwargs)

    def probabilities(key: Array, values: dict[str, Any]) -> tuple[Any, Array]:
        found = draws.summed.marginal.marginals(**_only(draws.summed.inputs, values))
        return found, everywhere(jnp.isfinite(p) for p in found.values())

    return draws.map(probabilities, jax.random.key(0), "Finding marginals", progress_bar)


def log_likelihood(
    model: Callable[..., Any],
    samples: Mapping[str, Any],
    *args: Any,
    var_names: str | Iterable[str] | None = None,
    support: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """For each observed site, log p(y_i | the other observations, the draw), for `arviz.loo`.

    `var_names` are the observed sites, by default all. The other arguments are `recover`'s. An observation
    that the model shows to feed another term is refused.
    """
    draws = _Draws(as_marginal(model, support), samples, args, kwargs)
    summed = draws.summed
    observed = [name for name, site in summed.traced.sites.items() if site.is_observed and not site.is_factor]
    if var_names is not None:
        wanted = [var_names] if isinstance(var_names, str) else list(var_names)
        if unknown := sorted(set(wanted).difference(observed)):
            raise ValueError(f"`var_names` names {unknown}, but the observed sites are {observed}.")
        observed = [name for name in observed if name in wanted]
    sites = list(dict.fromkeys([*summed.coupled, *observed]))
    read = draws.require(summed.read_by(sites))
    check_leave_one_out(draws.call, summed, draws.one(0), observed)

    def log_density(z: dict[str, Array], /, **inputs: Any) -> tuple[Array, dict[str, Array]]:
        terms = summed.terms(sites, inputs | z)
        return summed.total({n: x for n, x in terms.items() if n not in observed}), _only(observed, terms)

    leave_one_out = LeaveOneOut(log_density, summed.supports, memory_budget=summed.memory_budget)

    def pointwise(key: Array, values: dict[str, Any]) -> tuple[Any, Array]:
        found = leave_one_out(**_only(read, values))
        return found, everywhere(~jnp.isnan(x) for x in found.values())

    try:
        memory = leave_one_out.explain(**_only(read, draws.one(0))).memory
    except IntractableError as error:
        if events := [str(summed.traced.sites[n]) for n in observed if summed.traced.sites[n].event_dim]:
            error.add_note(
                f"Each event of {', '.join(events)} is left out whole. If its elements are separate "
                "observations, use a `plate` in place of `to_event`."
            )
        raise
    return draws.map(pointwise, jax.random.key(0), "Leaving one out", progress_bar, memory)


class _Draws:
    """A model's analysis, and the draws of its inputs along one axis."""

    def __init__(
        self,
        model: MarginalModel,
        samples: Mapping[str, Any],
        args: Any,
        kwargs: Any,
        count: int | None = None,
    ) -> None:
        if not isinstance(samples, Mapping):
            raise TypeError(f"`samples` must be a dict such as `mcmc.get_samples()`, not {samples!r:.60}.")
        self.call, inputs = survey(Call(FullData(model.model), args, kwargs))
        names = model.summed_names(inputs)
        inputs = {name: own for name, own in inputs.items() if own.is_required or name in samples}
        self.summed, held = model.summed(self.call, inputs)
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
        if count is not None:
            if self.shape or operator.index(count) < 1:
                raise ValueError("`num_samples` must be positive, and `samples` then one point or empty.")
            self.shape = (count,)
            given = jax.tree.map(lambda x: np.broadcast_to(x, (count, *x.shape)), given)
            self.samples = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *np.shape(x))), self.samples)
        self.count = math.prod(self.shape)
        if not self.count:
            raise ValueError("`samples` holds no draws.")
        self.values = jax.tree.map(lambda x: x.reshape(self.count, *x.shape[len(self.shape) :]), given)
        self.require(self.summed.inputs)

    def require(self, names: set[str]) -> set[str]:
        if missing := sorted(names.difference(self.values, [RANDOM_KEY])):
            raise ValueError(f"`samples` has no draws of {missing}. It has {sorted(self.samples)}.")
        return names

    def one(self, index: int) -> dict[str, Any]:
        return jax.tree.map(lambda x: x[index], self.values) | {RANDOM_KEY: jax.random.key(0)}

    def states(
        self, choose: Callable[..., Any], key: Array, label: str, progress_bar: bool
    ) -> dict[str, Array]:
        """The values of the summed sites that `choose` gives, and the deterministics that read them."""
        summed = self.summed
        positions = {name: summed.traced.outputs[name]["value"] for name in summed.dependent}
        self.require(summed.traced.reads(positions) - summed.names)

        def states(key: Array, values: dict[str, Any]) -> tuple[Any, Array]:
            z = choose(key, _only(summed.inputs, values))
            exists = everywhere(z[name] >= support.low for name, support in summed.supports.items())
            return z | summed.traced.evaluate(positions, values | z), exists

        return self.map(states, key, label, progress_bar)

    def map(
        self,
        function: Callable[..., Any],
        key: Array,
        label: str,
        progress_bar: bool,
        memory: int | None = None,
    ) -> dict[str, Array]:
        """`function(key, values)` gives one draw's results, and whether it has a posterior."""
        if memory is None:
            memory = self.summed.marginal.explain(**_only(self.summed.inputs, self.one(0))).memory

        def one_draw(draw: tuple[Array, dict[str, Any]]) -> Any:
            key, model_key = jax.random.split(draw[0])
            return function(key, draw[1] | {RANDOM_KEY: model_key})

        draws = (jax.random.split(key, self.count), self.values)
        found, exists = map_draws(
            one_draw, draws, memory=memory, description=label, progress_bar=progress_bar
        )
        if not exists.all():
            first = int(np.argmin(exists))
            index = [int(i) for i in np.unravel_index(first, self.shape)]
            raise ImpossibleModelError(
                f"The discrete sites have no posterior at {f'draw {index}' if index else 'this point'}. "
                f"{bad_term(self.summed, self.one(first)) or ''}"
            )
        return jax.tree.map(lambda x: jnp.asarray(x.reshape(self.shape + x.shape[1:])), found)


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


def _only(names: Iterable[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in names}
