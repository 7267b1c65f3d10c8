"""Turn the sampler's positions into the trace that `pm.sample` would give for the original model."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations

from sumout.pymc._draws import SAMPLE_DIMS, TraceDraws, computed
from sumout.pymc._evaluator import split

POSTERIORS = ("posterior", "warmup_posterior")


def without_positions(draws: int, chains: int) -> dict[str, xr.Dataset]:
    """The groups for a model that has no variable left to sample."""
    positions = {"position": ((*SAMPLE_DIMS, "none"), np.zeros((chains, draws, 0)))}
    return {"posterior": xr.Dataset(positions, {"chain": np.arange(chains), "draw": np.arange(draws)})}


def as_trace(
    groups: Mapping[str, xr.Dataset],
    marginal: pm.Model,
    shapes: list[tuple[int, ...]],
    names: Collection[str],
    rng: np.random.Generator,
) -> xr.DataTree:
    """The trace of the marginal model: its variables of these names in place of positions, and its data."""
    groups = {
        name: _variables(group, marginal, shapes, names, rng) if name in POSTERIORS else group
        for name, group in groups.items()
    }
    coords, dims = coords_and_dims_for_inferencedata(marginal)
    for name, find in {"observed_data": find_observations, "constant_data": find_constants}.items():
        if data := find(marginal):
            groups[name] = dict_to_dataset(
                data, inference_library=pm, coords=coords, dims=dims, sample_dims=[]
            )
    return xr.DataTree.from_dict(groups)


def _variables(
    positions: xr.Dataset,
    marginal: pm.Model,
    shapes: list[tuple[int, ...]],
    names: Collection[str],
    rng: np.random.Generator,
) -> xr.Dataset:
    draws = TraceDraws(positions, marginal)
    flat = positions["position"].values.reshape(draws.count, positions["position"].shape[-1])
    columns = split(np.arange(flat.shape[1]), shapes)
    values = [flat[:, own].astype(x.type.dtype) for own, x in zip(columns, marginal.value_vars, strict=True)]
    wanted = [x for x in marginal.unobserved_RVs if x.name in names]
    outputs = marginal.replace_rvs_by_values(wanted)
    results = computed(marginal.value_vars, outputs, values, draws.count, rng)
    found = draws.as_dataset({x.name: result for x, result in zip(wanted, results, strict=True)})
    return found.assign_coords({dim: positions[dim] for dim in SAMPLE_DIMS}).assign_attrs(positions.attrs)


def add_to_store(backend: Any, name: str, group: xr.Dataset) -> None:
    """Write to the store of a `ZarrTrace` what its group of this name lacks."""
    stored = [own for own in group.variables if own in backend.root[name]]
    added = group.drop_vars(stored).drop_attrs().assign_attrs(backend.root[name].attrs)
    added.to_zarr(backend.root.store, group=name, mode="a", consolidated=False)
