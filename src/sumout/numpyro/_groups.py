"""Read `by`: which group each observation of a NumPyro model is in."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sumout._base.arrays import along
from sumout._frontend.groups import Groups, labels_for, read_groups
from sumout.numpyro._keywords import as_names
from sumout.numpyro._tracing import Site


def observed_named(sites: Mapping[str, Site], names: str | Iterable[str] | None) -> list[str]:
    """The observed sites of these names, by default all, in the model's order."""
    every = [name for name, site in sites.items() if site.is_observed and not site.is_factor]
    if (wanted := as_names(names)) is None:
        return every
    if unknown := sorted(set(wanted).difference(every)):
        raise ValueError(f"`var_names` or `by` names {unknown}, but the observed sites are {every}.")
    return [name for name in every if name in wanted]


def groups_of(sites: Mapping[str, Site], by: Mapping[str, Any], shapes: Mapping[str, Any]) -> Groups:
    """`shapes` has those of the sites' terms."""
    return read_groups({name: _labels(sites[name], own, shapes[name]) for name, own in by.items()})


def _labels(site: Site, by: Any, shape: tuple[int, ...]) -> np.ndarray:
    if not isinstance(by, str):
        return labels_for(site.name, by, shape)
    if by not in site.plates:
        raise ValueError(
            f"{site} is in no plate `{by}`: its plates are {sorted(site.plates)}. For long-format data, or "
            "an axis without a plate, give `by` an array with the label of each row."
        )
    axis = len(shape) + site.plates[by]
    return np.broadcast_to(along(np.arange(shape[axis]), axis, len(shape)), shape)
