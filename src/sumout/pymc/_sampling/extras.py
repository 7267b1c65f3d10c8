"""What `idata_kwargs` add to a trace: the log likelihood, the log prior, and labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from sumout._frontend.terms import Settings
from sumout.pymc._draws import SAMPLE_DIMS, TraceDraws, computed
from sumout.pymc._feedback import check_leave_one_out
from sumout.pymc._groups import observed_named
from sumout.pymc._joint import Supports, log_densities, variables_named
from sumout.pymc._posterior import log_likelihood


class Extras:
    """The `idata_kwargs` that concern the original model, of which `pm.sample` sees only a part.

    They are taken out of the options and checked, and applied once the summed variables are drawn.
    """

    def __init__(self, model: pm.Model, options: dict[str, Any]) -> None:
        others = dict(options.pop("idata_kwargs", None) or {})
        likelihood, prior = others.pop("log_likelihood", False), others.pop("log_prior", False)
        self._coords, self._dims = others.pop("coords", None) or {}, others.pop("dims", None) or {}
        if others:
            options["idata_kwargs"] = others
        self._model = model
        self._observed = observed_named(model, None if likelihood is True else likelihood or [])
        if likelihood:
            check_leave_one_out(model, self._observed)
        free = model.free_RVs
        self._priors = free if prior is True else variables_named(model, prior or [], free, "a free variable")
        self.reads = {rv.name for rv in free} if self._priors else set()

    def add_to(
        self,
        trace: xr.DataTree,
        summed: list[str],
        support: Supports | None,
        settings: Settings,
        progressbar: bool,
    ) -> None:
        if self._observed:
            trace["log_likelihood"] = log_likelihood(
                trace,
                self._model,
                var_names=self._observed,
                summed_out=summed,
                support=support,
                memory_budget=settings.memory_budget,
                executor=settings.executor,
                progressbar=progressbar,
            )["log_likelihood"]
        if self._priors:
            trace["log_prior"] = xr.DataTree(_log_prior(TraceDraws(trace, self._model), self._priors))
        for name in list(trace.children) if self._coords or self._dims else ():
            trace[name] = xr.DataTree(_relabelled(trace[name].to_dataset(), self._coords, self._dims))


def _log_prior(draws: TraceDraws, variables: list[Variable]) -> xr.Dataset:
    """As `pm.stats.compute_log_prior`, which refuses a model with initial values."""
    values, every = log_densities(draws.model)
    terms = [every[rv] for rv in variables]
    arrays = [draws.read(rv.name) for rv in values]
    found = computed(list(values.values()), terms, arrays, draws.count, np.random.default_rng(0))
    return draws.as_dataset({rv.name: x for rv, x in zip(variables, found, strict=True)})


def _relabelled(group: xr.Dataset, coords: Mapping[Any, Any], dims: Mapping[Any, Any]) -> xr.Dataset:
    """The group with the `coords` and `dims` of `idata_kwargs` in place of the model's."""
    variables = {}
    for name, x in group.data_vars.items():
        axes = [dim for dim in x.dims if dim not in SAMPLE_DIMS]
        renamed = {old: new for old, new in zip(axes, dims.get(name, ()), strict=False) if new is not None}
        x = x.drop_vars(list(renamed), errors="ignore").rename(renamed)
        variables[name] = x.assign_coords({dim: np.asarray(coords[dim]) for dim in x.dims if dim in coords})
    return group.drop_vars(list(variables)).drop_dims(set(group.dims) - {*SAMPLE_DIMS}).assign(variables)
