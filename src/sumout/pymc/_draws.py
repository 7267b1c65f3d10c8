"""Read posterior draws from a trace, compute from them, and put results in ArviZ's form."""

import contextlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from pymc.pytensorf import compile as compile_function
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from sumout._frontend.batches import map_draws
from sumout.errors import TracedStructureError
from sumout.pymc._graphs import ON_HOST, as_plain, plain_graph
from sumout.pytensor import jaxify

SAMPLE_DIMS = ("chain", "draw")


class TraceDraws:
    """The posterior of a trace. Arrays go in and out with one leading axis, for all chains together."""

    def __init__(self, trace: Any, model: pm.Model) -> None:
        if isinstance(trace, xr.DataTree):
            posterior = (trace["posterior"] if "posterior" in trace.children else trace).to_dataset()
        elif isinstance(trace, xr.Dataset):
            posterior = trace
        else:
            raise TypeError(
                f"`trace` must be what `pm.sample` returns, or its posterior, not {type(trace).__name__}."
            )
        if not set(SAMPLE_DIMS) <= set(posterior.dims):
            raise ValueError(
                "The trace needs a posterior group with the dimensions `chain` and `draw`. To pick one of "
                "either, keep its dimension, as in `trace.sel(chain=[0])`."
            )
        self.model, self.labels = model, coords_and_dims_for_inferencedata(model)[0]
        self.posterior = posterior = _in_order(posterior, self.labels)
        self.shape = tuple(posterior.sizes[dim] for dim in SAMPLE_DIMS)
        self.count = int(np.prod(self.shape))

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        if name not in self.posterior:
            raise ValueError(
                f"The trace has no draws of `{name}`, which is needed. Sample again and keep it; or if it is "
                "discrete, name it among the variables to sum out."
            )
        draws, dims = self.posterior[name], self.model.named_vars_to_dims.get(name, ())
        own = [dim for dim in dims if dim in draws.dims] if set(dims) <= set(draws.dims) else []
        values = draws.transpose(*SAMPLE_DIMS, *own, ...).values
        if shape is not None and values.shape[2:] != shape:
            raise mismatch([name], f"shape {shape} in the model, but {values.shape[2:]} in the trace")
        for dim in set(own) & set(self.labels) & set(draws.indexes):
            found, labels = draws.indexes[dim], self.labels[dim]
            # ArviZ numbers a dimension that it has no labels for.
            if not (found.equals(pd.Index(labels)) or np.array_equal(found, np.arange(len(found)))):
                raise mismatch([name], other_labels(dim, found, pd.Index(labels)))
        return values.reshape(self.count, *values.shape[2:]).astype(self.model[name].type.dtype, copy=False)

    def place(self, position: int) -> str:
        indices = np.unravel_index(position, self.shape)
        return ", ".join(
            f"{dim} {self.posterior[dim].values[i]}" for dim, i in zip(SAMPLE_DIMS, indices, strict=True)
        )

    def as_dataset(
        self, arrays: Mapping[str, np.ndarray], last: Mapping[str, Any] | None = None
    ) -> xr.Dataset:
        """The model's variables among the arrays. `last` has the labels of any further axis."""
        arrays = {name: arrays[name] for name in self.model.named_vars if name in arrays}
        coords, dims = coords_and_dims_for_inferencedata(self.model)
        coords |= {dim: self.posterior[dim].values for dim in SAMPLE_DIMS}
        named: dict[Any, Any] = {}
        for name, x in arrays.items():
            states = [f"{name}_state"] if last and name in last else []
            own = [*dims.get(name, ()), *[None] * x.ndim][: x.ndim - 1 - len(states)]
            named[name] = [dim or f"{name}_dim_{i}" for i, dim in enumerate(own)] + states
        coords |= {f"{name}_state": labels for name, labels in (last or {}).items() if name in arrays}
        shaped = {name: x.reshape(*self.shape, *x.shape[1:]) for name, x in arrays.items()}
        return dict_to_dataset(
            shaped, coords=coords, dims=named, sample_dims=SAMPLE_DIMS, inference_library=pm
        )


def other_labels(dim: Hashable, found: pd.Index, wanted: pd.Index) -> str:
    """How the labels in a trace differ from the model's."""
    if len(found) != len(wanted):
        return f"a length of {len(found)} along `{dim}` in the trace, but of {len(wanted)} in the model"
    old, new = next(((x, y) for x, y in zip(found, wanted, strict=True) if x != y), (found[0], wanted[0]))
    return f"the label {old!r} along `{dim}` in the trace, where the model has {new!r}"


def mismatch(names: Sequence[Hashable], difference: str) -> ValueError:
    return ValueError(
        f"`{names[0]}` has {difference}. Check that the trace is of this model and these data. To predict at "
        "other sites or steps, drop the old ones' states and Deterministics first, as in "
        f"`trace.posterior.to_dataset().drop_vars({list(names)})`, and draw any continuous ones anew."
    )


def _in_order(posterior: xr.Dataset, labels: Mapping[str, Any]) -> xr.Dataset:
    """Undo any sorting of the model's dimensions: the model reads its variables by position."""
    for dim in set(labels) & set(posterior.indexes):
        found, wanted = posterior.indexes[dim], pd.Index(labels[dim])
        if not found.equals(wanted) and found.is_unique and len(found) == len(wanted):
            order = found.get_indexer(wanted)
            if np.array_equal(np.sort(order), np.arange(len(found))):
                posterior = posterior.isel({dim: order})
    return posterior


def with_group(trace: xr.DataTree | xr.Dataset, group: str, dataset: xr.Dataset) -> Any:
    """A copy of the trace with this group. If only the posterior was given, the group alone."""
    if isinstance(trace, xr.Dataset) or "posterior" not in trace.children:
        return dataset
    copy = trace.copy(deep=False)
    copy[group] = xr.DataTree(dataset)
    return copy


def generators_in(outputs: Iterable[Variable]) -> list[Variable]:
    """The random generators of a graph. PyMC's own search misses those of `pymc.dims`."""
    return [x for x in graph_inputs(outputs) if isinstance(x.type, RandomType)]


def computed(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    draws: Sequence[np.ndarray],
    count: int,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """The outputs at each of `count` draws of the inputs. `rng` seeds any that draw random numbers."""
    if not outputs:
        return []
    generators = generators_in(outputs)
    inputs, outputs = plain_graph([*inputs, *generators], [as_plain(x) for x in outputs])
    if not generators:
        with contextlib.suppress(TracedStructureError), jax.enable_x64(True):
            function = jaxify(inputs, outputs)
            batch = list(draws), np.arange(count)
            return map_draws(lambda draw: function(*draw[0]), batch)
    # Where a shape depends on a draw, as in `x[z == 1].mean()`, only the host will do.
    on_host = compile_function(inputs, outputs, mode=ON_HOST, on_unused_input="ignore")
    seeds = rng.integers(2**63, size=(count, len(generators)))
    rows = [on_host(*(x[i] for x in draws), *map(np.random.default_rng, seeds[i])) for i in range(count)]
    return [np.stack(column) for column in zip(*rows, strict=True)]
