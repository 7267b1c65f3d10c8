"""Read `by`: which group each observation of a PyMC model is in."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from sumout._frontend.groups import Groups, labels_for, read_groups
from sumout.pymc._draws import SAMPLE_DIMS, TraceDraws
from sumout.pymc._graphs import ON_HOST, as_plain, listed, shapes_of
from sumout.pymc._joint import Names, variables_named


def observed_named(model: pm.Model, names: Names | None) -> list[str]:
    """The observed variables of these names, by default all, in the model's order."""
    every = model.observed_RVs
    found = every if names is None else variables_named(model, names, every, "an observed variable")
    return [rv.name for rv in found]


def groups_of(model: pm.Model, by: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Groups:
    """`shapes` has those of the variables' terms."""
    labels = {}
    for name, own in by.items():
        whole, is_observed = on_grid(model, model[name], shapes[name])
        labels[name] = _labels(model, whole, own, is_observed.shape)[is_observed].reshape(shapes[name])
    return read_groups(labels)


def on_grid(model: pm.Model, observed: Variable, shape: tuple[int, ...]) -> tuple[Variable, np.ndarray]:
    """The variable that has the dims of an observed one, whose term has this `shape`; and which elements of
    it are the observations, in order. The two differ where PyMC has split off missing values.
    """
    if (whole := _with_missing(model, observed)) is None:
        return observed, np.ones(shape, bool)
    parts = [model[f"{whole.name}_unobserved"], observed]
    marks = {
        x: np.full(size, i, x.dtype) for i, (x, size) in enumerate(zip(parts, shapes_of(parts), strict=True))
    }
    is_observed = as_plain(whole).eval(marks, mode=ON_HOST) == 1
    if is_observed.sum() != np.prod(shape):
        raise ValueError(f"`{whole.name}` has missing values within events, so its terms lie along no dim.")
    return whole, is_observed


def scores_dataset(draws: TraceDraws, by: Sequence[Any], groups: Groups, scores: np.ndarray) -> xr.Dataset:
    """The scores, of shape (draws, groups), along a dimension that is named after `by`."""
    model, labels = draws.model, groups.labels
    if dim := next((own for own in by if _is_dim(model, own)), None):
        order = np.argsort(_coordinate(model, dim).unique().get_indexer(pd.Index(labels)), kind="stable")
        labels, scores = labels[order], scores[:, order]
    else:
        dim = by[0] if isinstance(by[0], str) else getattr(by[0], "name", None)
        dim = dim if isinstance(dim, str) and dim not in (groups.name, *SAMPLE_DIMS) else "group"
    coords = {name: draws.posterior[name].values for name in SAMPLE_DIMS} | {dim: labels}
    found = {groups.name: ((*SAMPLE_DIMS, dim), scores.reshape(*draws.shape, len(labels)))}
    return xr.Dataset(found, coords, draws.as_dataset({}).attrs)


def _is_dim(model: pm.Model, by: Any) -> bool:
    return isinstance(by, str) and by in model.coords


def _coordinate(model: pm.Model, dim: str) -> pd.Index:
    labels = model.coords[dim]
    if labels is None:
        return pd.RangeIndex(int(model.dim_lengths[dim].eval(mode=ON_HOST)))
    return pd.Index(labels, tupleize_cols=False)


def dims_of(model: pm.Model, variable: Variable) -> list[str]:
    whole = _with_missing(model, variable)
    return list(model.named_vars_to_dims.get((variable if whole is None else whole).name, ()))


def _with_missing(model: pm.Model, variable: Variable) -> Variable | None:
    """If this is the observed part of an array with missing values, that array."""
    name = variable.name.removesuffix("_observed")
    is_part = name != variable.name and name in model and f"{name}_unobserved" in model
    return model[name] if is_part else None


def _labels(model: pm.Model, variable: Variable, by: Any, shape: tuple[int, ...]) -> np.ndarray:
    dims = dims_of(model, variable)[: len(shape)]  # Any further ones lie within an event.
    if _is_dim(model, by):
        if by not in dims:
            raise ValueError(
                f"The observations of `{variable.name}` do not lie along `{by}`: their dims are {dims}. For "
                "long-format data, give `by` an array with the label of each row."
            )
        return _along(variable, _coordinate(model, by).to_numpy(), [by], dims, shape)
    if isinstance(by, str | Variable):
        data = {x.name: x for x in model.data_vars}
        if (name := getattr(by, "name", by)) not in data:
            choices = listed([repr(own) for own in (*model.coords, *data)], 12) or "none"
            raise ValueError(f"`by` names {name!r}, which is no dim or data of the model. It has {choices}.")
        by, own = as_plain(data[name]).eval(mode=ON_HOST), dims_of(model, data[name])
    else:
        own = list(map(str, by.dims)) if isinstance(by, xr.DataArray) else []
    if own and set(own) <= set(dims):
        return _along(variable, np.asarray(by), own, dims, shape)
    return labels_for(variable.name, by, shape)


def _along(
    variable: Variable, labels: np.ndarray, own: list[str], dims: list[str], shape: tuple[int, ...]
) -> np.ndarray:
    """Labels with the dims `own`, for observations with these `dims` and `shape`."""
    sizes = dict(zip(dims, shape, strict=True)) | dict(zip(own, labels.shape, strict=True))
    spread = xr.Variable(own, labels).set_dims(sizes).transpose(*dims).values
    return labels_for(variable.name, spread, shape)
