"""`marginalize`: a NumPyro model whose discrete sites, and the terms that read them, are one `factor`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro import handlers

from sumout._frontend.advice import advice_on_supports
from sumout._graph.factors import DEFAULT_BUDGET
from sumout._marginal.explain import Explanation
from sumout.errors import SumoutError, TracedStructureError
from sumout.numpyro._context import Context
from sumout.numpyro._diagnosis import bad_gradient, bad_term
from sumout.numpyro._handlers import Call
from sumout.numpyro._outer import run_for_caller
from sumout.numpyro._summed import Options, SummedModel
from sumout.numpyro._supports import read_given_supports
from sumout.numpyro._tracing import Input, kind_of, survey, trace_model

_CACHED_MODELS = 8


def marginalize(
    model: Callable[..., Any],
    var_names: str | Iterable[str] | None = None,
    *,
    support: Mapping[str, Any] | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    mesh: jax.sharding.Mesh | None = None,
) -> "MarginalModel":
    """A model with the same arguments whose density is the sum of `exp(log_density)` over the discrete sites.

    Args:
        model: a NumPyro model. It is not changed.
        var_names: the sites to sum out; by default every discrete site that is not observed.
        support: a `range` of values for each site that has no bounds of its own.
        memory_budget: in bytes. A model whose tables need more raises `IntractableError`.
        mesh: devices over which to spread independent rows, sites or sequences.
    """
    if not callable(model):
        raise TypeError(f"The model must be a function, not {model!r:.60}.")
    names = None if var_names is None else (var_names,) if isinstance(var_names, str) else tuple(var_names)
    supports = read_given_supports(support)
    if isinstance(model, MarginalModel):  # One sum over the sites of both calls keeps their structure.
        model, earlier = model.model, model.options
        names = None if names is None or earlier.var_names is None else (*earlier.var_names, *names)
        supports = {**earlier.support, **supports}
    return MarginalModel(model, Options(names, supports, memory_budget, mesh))


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The factors found in a model, or in the result of `marginalize`, and the plan to sum them. Print it."""
    marginal = as_marginal(model)
    call, inputs = survey(Call(marginal.model, args, kwargs))
    summed, held = marginal.summed(call, inputs)
    values = held | {name: jax.tree.map(jnp.zeros_like, own.kind) for name, own in inputs.items()}
    return summed.marginal.explain(**{name: values[name] for name in summed.inputs})


def as_marginal(model: Callable[..., Any], support: Any = None) -> "MarginalModel":
    if not isinstance(model, MarginalModel):
        return marginalize(model, support=support)
    if support is None:
        return model
    return MarginalModel(model.model, model.options._replace(support=read_given_supports(support)))


class MarginalModel:
    """Every call traces the model, and reuses an analysis only if the program and its data are the same."""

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
            ("support", self.options.support, wanted),
        ):
            if unknown := sorted(set(names).difference(allowed)):
                raise ValueError(
                    f"`{option}` names {unknown}, but the discrete sites to sum out are {list(allowed)}."
                )
        return [name for name in discrete if name in wanted]

    def summed(self, call: Call, inputs: Mapping[str, Input]) -> tuple[SummedModel, dict[str, Any]]:
        """The analysis of a call, and the values of the further inputs that the call holds."""
        names = self.summed_names(inputs)
        traced, held = trace_model(call, {name: own.kind for name, own in inputs.items()})
        with self._lock:
            matches = (x for x in self._recent if x.names == set(names) and x.traced.same_as(traced))
            found = next(matches, None) or SummedModel(traced, names, self.options)
            self._recent = [found, *(x for x in self._recent if x is not found)][:_CACHED_MODELS]
        return found, held

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        context = Context()
        call, inputs = survey(Call(context.applied_to(self.model), args, kwargs))
        if not self.summed_names(inputs):
            return self.model(*args, **kwargs)
        summed, held = self.summed(call, inputs)
        values = run_for_caller(call, context, summed, inputs)
        if changed := {name: x for name, x in values.items() if kind_of(x) != inputs[name].kind}:
            retyped = {name: inputs[name]._replace(kind=kind_of(x)) for name, x in changed.items()}
            summed, held = self.summed(call, inputs | retyped)
        values |= held
        with _advice_on_traced_data(), advice_on_supports(summed.inferred):
            log_factor = summed.marginal(**{name: values[name] for name in summed.inputs})
        factor = _SummedOut(log_factor if summed.weight == 1 else summed.weight * log_factor)
        factor.diagnose = lambda: bad_term(summed, values) or bad_gradient(summed, values)
        name = f"{next(iter(summed.supports))}_summed_out"
        numpyro.sample(name, factor, obs=factor.sample(None), infer={"is_auxiliary": True})
        return None


@contextlib.contextmanager
def _advice_on_traced_data() -> Iterator[None]:
    try:
        yield
    except TracedStructureError as error:
        error.add_note(
            "Leave `jit_model_args` off in MCMC. Under `jax.jit`, close over the indices and masks in place "
            "of passing them as arguments."
        )
        raise


class _SummedOut(dist.Unit):
    """A factor. NumPyro validates a factor's value only when it has found no valid start, to say why."""

    diagnose: Callable[[], str | None] | None = None

    def _validate_sample(self, value: Any) -> Any:
        is_concrete = not isinstance(self.log_factor, jax.core.Tracer)
        if self.diagnose is not None and is_concrete:
            with handlers.block():
                reason = self.diagnose()
            if reason is not None:
                raise _FailedStart(f"Cannot find valid initial parameters. {reason}")
        return super()._validate_sample(value)


class _FailedStart(SumoutError, RuntimeError):
    """A RuntimeError, as NumPyro's own is."""
