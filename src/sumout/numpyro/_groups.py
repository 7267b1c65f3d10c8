"""Read `by`: which group each observation of a NumPyro model is in."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sumout._base.arrays import along
from sumout._frontend.groups import Groups, labels_for, read_groups
from sumout.numpyro._tracing import Site


def grouped_by(observed: Sequence[Site], by: Any, were_named: bool) -> dict[str, Any]:
    """The observed sites to leave out, each with its own plate or labels."""
    names = [site.name for site in observed]
    if isinstance(by, Mapping):
        if were_named:
            raise ValueError("The keys of `by` already name the observed sites. Leave out `var_names`.")
        if unknown := sorted(set(by).difference(names)):
            raise ValueError(f"`by` names {unknown}, but the observed sites are {names}.")
        return {name: by[name] for name in names if name in by}
    if isinstance(by, str) and not were_named:
        names = [site.name for site in observed if by in site.plates] or names
    return dict.fromkeys(names, by)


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
