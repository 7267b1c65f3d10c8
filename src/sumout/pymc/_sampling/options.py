"""Check the options of `pm.sample` before any work is done, and restate them for the marginal model."""

import inspect
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pymc as pm
from pymc.backends.base import BaseTrace
from pymc.initial_point import StartDict, make_initial_point_fn
from pymc.step_methods import STEP_METHODS, CompoundStep
from pymc.util import get_untransformed_name, get_var_name, is_transformed_name
from pytensor.graph.basic import Variable

from sumout.pymc._graphs import listed, readers

_DEFAULTS = {name: x.default for name, x in inspect.signature(pm.sample).parameters.items()}
# nutpie's options that make it return something other than a trace.
_NO_TRACE = {"blocking": False, "return_raw_trace": True}
_STEP_BY_STEP = (
    "Build it for `marginal = sumout.pymc.marginalize(model)` instead, by passing `model=marginal`."
)


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        least = 0 if name == "tune" else 1
        try:
            is_too_small = count is not None and operator.index(count) < least
        except TypeError:
            raise TypeError(f"`{name}` must be an integer, not {count!r}.") from None
        if is_too_small:
            raise ValueError(f"`{name}` must be at least {least}, not {count}.")


def restated(options: Mapping[str, Any], model: pm.Model, summed: Sequence[Variable]) -> dict[str, Any]:
    """The options for the marginal model: those not at their default, with `target_accept` inside `nuts`."""
    options = {
        name: value
        for name, value in options.items()
        if not (isinstance(value, str | int | None) and name in _DEFAULTS and value == _DEFAULTS[name])
    }
    if not options.pop("return_inferencedata", True):
        raise ValueError(
            "`return_inferencedata=False` is not supported: the discrete variables join a DataTree."
        )
    _gather_nuts_options(options)
    _refuse_objects_of_original(options, [rv.name for rv in summed])
    if isinstance(initvals := options.get("initvals"), Sequence):
        options["initvals"] = [_without_summed(own or {}, model, summed) for own in initvals]
    elif initvals is not None:
        options["initvals"] = _without_summed(initvals, model, summed)
    return options


def refuse_unknown(options: Mapping[str, Any]) -> None:
    """For a model that leaves nothing to sample, so that no step method is there to reject a misspelling."""
    if unknown := sorted(options.keys() - _DEFAULTS.keys() - {method.name for method in STEP_METHODS}):
        raise TypeError(f"`{unknown[0]}` is not an option of `pm.sample`.")


def _gather_nuts_options(options: dict[str, Any]) -> None:
    key = "nuts_sampler_kwargs" if "nuts_sampler_kwargs" in options else "nuts"
    nuts = dict(options.pop(key, None) or {})
    if (target_accept := options.pop("target_accept", None)) is not None:
        if "target_accept" in nuts:
            raise ValueError(f"`target_accept` is given twice. Pass it either by itself or in `{key}`.")
        nuts["target_accept"] = target_accept
    if not 0 < nuts.get("target_accept", 0.8) < 1:
        raise ValueError(f"`target_accept` must be between 0 and 1, not {nuts['target_accept']}.")
    for name, value in _NO_TRACE.items():
        if nuts.get(name) == value:
            raise ValueError(f"`{name}={value}` is not supported: the discrete variables join a DataTree.")
    if nuts:
        options[key] = nuts


def _refuse_objects_of_original(options: Mapping[str, Any], summed: list[str]) -> None:
    """A step method or a backend compiles functions when it is made, which then read the summed variables."""
    backend = options.get("trace")
    reads = {
        "step": set(_read_by_steps(options.get("step", []))),
        "trace": {x.name for x in backend.model.value_vars} if isinstance(backend, BaseTrace) else set(),
    }
    for option, names in reads.items():
        if clashes := [f"`{name}`" for name in summed if name in names]:
            raise ValueError(
                f"`{option}` was built for the model with {listed(clashes)}, which is summed out. "
                + _STEP_BY_STEP
            )


def _read_by_steps(step: Any) -> Iterator[str]:
    """The names of the values that step methods need in a point."""
    if isinstance(step, list | tuple | CompoundStep):
        for method in step.methods if isinstance(step, CompoundStep) else step:
            yield from _read_by_steps(method)
        return
    yield from (x.name for x in step.vars)
    yield from getattr(step, "shared", ())
    for function in getattr(step, "fs", ()):
        if isinstance(function, pm.pytensorf.PointFunc):
            yield from (x.name for x in function.f.maker.fgraph.inputs)


def _without_summed(initvals: StartDict, model: pm.Model, summed: Sequence[Variable]) -> StartDict:
    """Starts by name for the marginal model. That of a summed variable passes to its descendants."""
    starts = {get_var_name(key): value for key, value in initvals.items()}
    given = {}
    for name in starts:
        own = get_untransformed_name(name) if is_transformed_name(name) else name
        if own not in model or model[own] not in model.free_RVs:
            choices = listed([repr(rv.name) for rv in model.free_RVs], 12)
            raise ValueError(f"`initvals` has {name!r}, but the model's free variables are {choices}.")
        given[name] = model[own]
    below = readers(model.free_RVs, [rv for rv in summed if rv in given.values()])
    descendants = [rv.name for rv in model.free_RVs if rv in below and rv not in (*summed, *given.values())]
    point = {}
    if descendants:
        point = make_initial_point_fn(model=model, overrides=starts, return_transformed=False)(0)
    remaining = {name: value for name, value in starts.items() if given[name] not in summed}
    return remaining | {name: point[name] for name in descendants}
