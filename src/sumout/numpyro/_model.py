"""`marginalize`: a NumPyro model whose discrete sites, and the terms that read them, are one `factor`."""

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro

from sumout._frontend.supports import Supports, read_supports, with_families
from sumout._frontend.terms import Settings
from sumout._graph.variables import DEFAULT_BUDGET
from sumout._marginal.explain import Explanation, warn_if_slow, with_left_out
from sumout.errors import TracedStructureError
from sumout.numpyro._context import Context
from sumout.numpyro._diagnosis import SumFactor
from sumout.numpyro._handlers import ModelCall
from sumout.numpyro._keywords import as_names
from sumout.numpyro._outer import run_for_caller
from sumout.numpyro._summed import Options, SummedModel
from sumout.numpyro._tracing import Input, kind_of, survey, trace_model

_CACHED_MODELS = 8
_in_use: "weakref.WeakSet[MarginalModel]" = weakref.WeakSet()
_warned_of: "weakref.WeakSet[SummedModel]" = weakref.WeakSet()


def marginalize(
    model: Callable[..., Any],
    var_names: str | Iterable[str] | None = None,
    *,
    support: Supports | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    mesh: jax.sharding.Mesh | None = None,
    executor: str | None = None,
) -> "MarginalModel":
    """A model with the same arguments whose density is the sum of `exp(log_density)` over the discrete sites.

    Args:
        model: a NumPyro model. It is not changed.
        var_names: the sites to sum out; by default every discrete site that is not observed.
        support: the values to sum over, such as `{"n": range(50)}`, in place of a site's own.
        memory_budget: in bytes, by default 4 GiB.
        mesh: devices over which to spread independent rows, sites or sequences.
        executor: "native" or "xla", to force either.

    Returns:
        A model for `MCMC`, `SVI` and `log_density`, in which one `factor` stands for every term that read a
        summed site. The other functions of this module take it too, and then follow its options.

    Raises:
        IntractableError: when that model is run, if the sum needs more than the memory budget.
        ValueError: likewise, if `var_names` or `support` names no discrete latent site.

    Examples:
        >>> import numpy as np, numpyro, numpyro.distributions as dist, sumout.numpyro
        >>> def model(seen):
        ...     z = numpyro.sample("z", dist.Bernoulli(0.5))
        ...     numpyro.sample("seen", dist.Bernoulli(0.1 + 0.4 * z), obs=seen)
        >>> marginal = sumout.numpyro.marginalize(model)
        >>> round(float(np.exp(numpyro.infer.util.log_density(marginal, (1,), {}, {})[0])), 3)
        0.3
    """
    if not callable(model):
        raise TypeError(f"The model must be a function, not {model!r:.60}.")
    names, supports = as_names(var_names), read_supports(support)
    if isinstance(model, MarginalModel):  # One sum over the sites of both calls keeps their structure.
        earlier, model = model.options, model.model
        names = None if names is None or earlier.var_names is None else (*earlier.var_names, *names)
        supports = {**earlier.support, **supports}
    return MarginalModel(model, Options(names, supports, Settings(memory_budget, mesh, executor)))


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The factors found in a model, their source lines, the plan and its cost.

    Args:
        model: the original model, or what `marginalize` made of it, whose options then apply.
        *args: the model's arguments, with `**kwargs`.

    Returns:
        A report to print or to show in a notebook, with the counts as attributes.

    Raises:
        IntractableError: if the sum needs more than the memory budget.

    Examples:
        >>> import numpy as np, numpyro, numpyro.distributions as dist, sumout.numpyro
        >>> def model(seen):
        ...     z = numpyro.sample("z", dist.Bernoulli(0.5).expand([2]))
        ...     numpyro.sample("seen", dist.Bernoulli(0.5 * z), obs=seen)
        >>> sumout.numpyro.explain(model, np.array([1, 0])).variables
        2
    """
    marginal = as_marginal(model)
    call, inputs = survey(ModelCall(marginal.model, args, kwargs))
    summed, held = marginal.summed(call, inputs)
    values = held | {name: own.kind for name, own in inputs.items()}
    found = summed.from_shapes(summed.marginal.explain, {name: values[name] for name in summed.inputs})
    return with_left_out(found, summed.barren)


def as_marginal(model: Callable[..., Any], support: Supports | None = None) -> "MarginalModel":
    """The marginal model for queries. One that a sampler has used is preferred, as it has the analysis."""
    if not isinstance(model, MarginalModel):
        wanted = marginalize(model, support=support)
    elif support is None:
        return model
    else:
        wanted = MarginalModel(model.model, model.options._replace(support=read_supports(support)))
    return next((x for x in list(_in_use) if x.model is wanted.model and x.options == wanted.options), wanted)


class MarginalModel:
    """Called as the model is. Every call traces the model, and reuses an analysis if nothing has changed."""

    def __init__(self, model: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, model, updated=[])
        self.model, self.options = model, options
        self._recent: list[SummedModel] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MarginalModel, (self.model, self.options)

    def summed_names(self, inputs: Mapping[str, Input]) -> list[str]:
        discrete = [name for name, own in inputs.items() if own.is_discrete]
        wanted = discrete if self.options.var_names is None else self.options.var_names
        for option, names, allowed in (
            ("var_names", wanted, discrete),
            ("support", with_families(self.options.support, wanted), wanted),
        ):
            if unknown := sorted(set(names).difference(allowed)):
                raise ValueError(
                    f"`{option}` names {unknown}, but the discrete sites to sum out are {list(allowed)}."
                )
        return [name for name in discrete if name in wanted]

    def summed(
        self, call: ModelCall, inputs: Mapping[str, Input], needed: Collection[str] | None = ()
    ) -> tuple[SummedModel, dict[str, Any]]:
        """The analysis of a call, and the values of the further inputs that the call holds."""
        names = self.summed_names(inputs)
        traced, held = trace_model(call, {name: own.kind for name, own in inputs.items()})
        with self._lock:
            # One that was free to leave out any site, and left out none, serves whichever are needed.
            alike = (x for x in self._recent if x.needed == needed or (x.needed == () and not x.barren))
            matches = (x for x in alike if x.names == set(names) and x.traced.same_as(traced))
            found = next(matches, None) or SummedModel(traced, names, self.options, needed)
            self._recent = [found, *(x for x in self._recent if x is not found)][:_CACHED_MODELS]
        return found, held

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        context = Context()
        call, inputs = survey(ModelCall(context.applied_to(self.model), args, kwargs))
        if not self.summed_names(inputs):
            return self.model(*args, **kwargs)
        summed, held = self.summed(call, inputs)
        values = run_for_caller(call, context, summed, inputs)
        if changed := {name: x for name, x in values.items() if kind_of(x) != inputs[name].kind}:
            retyped = {name: inputs[name]._replace(kind=kind_of(x)) for name, x in changed.items()}
            summed, held = self.summed(call, inputs | retyped)
        values |= held
        # Weak types would key a second analysis.
        parameters = {name: jax.tree.map(_with_dtype, values[name]) for name in summed.inputs}
        try:
            with summed.advice_on_supports():
                if summed not in _warned_of:
                    warn_if_slow(summed.marginal.explain(parameters))
                    _warned_of.add(summed)
                log_factor = summed.marginal(parameters)
        except TracedStructureError as error:
            error.add_note(
                "Leave `jit_model_args` off in MCMC. Under `jax.jit`, close over the indices and masks in "
                "place of passing them as arguments."
            )
            raise
        factor = SumFactor(log_factor if summed.weight == 1 else summed.weight * log_factor)
        factor.start = summed, values
        name = f"{self.summed_names(inputs)[0]}_summed_out"
        numpyro.sample(name, factor, obs=factor.sample(None), infer={"is_auxiliary": True})
        _in_use.add(self)
        return None


def _with_dtype(x: jax.Array) -> jax.Array:
    return jnp.asarray(x, x.dtype) if jax.typeof(x).weak_type else x
