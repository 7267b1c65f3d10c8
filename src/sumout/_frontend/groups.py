"""Groups of observations to leave out together, from the user's labels."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np


class Groups(NamedTuple):
    """`of[name]` has the shape of an observed variable's term, and each element's position in `labels`."""

    labels: np.ndarray
    of: dict[str, np.ndarray]

    @property
    def name(self) -> str:
        """Of the one score that all the variables share."""
        return "+".join(self.of)


def grouped_by(
    by: Any, var_names: Any, named: Callable[[Any], list[str]], axes: Callable[[str], Collection[str]]
) -> dict[str, Any]:
    """The observed variables to score, each with its own part of `by`: labels, the name of an axis, or None.

    `named` checks the user's names of observed variables, and gives all for None. `axes` gives the names of
    one's axes, which are its dims or its plates.
    """
    if isinstance(by, Mapping):
        if var_names is not None:
            raise ValueError("The keys of `by` already name the observed variables. Leave out `var_names`.")
        own = {name: labels for key, labels in by.items() for name in named(key)}
        return {name: own[name] for name in named(None) if name in own}
    names = named(var_names)
    if isinstance(by, str) and var_names is None:
        names = [name for name in names if by in axes(name)] or names
    return dict.fromkeys(names, by)


def labels_for(name: str, labels: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A label for each observation. One axis of labels goes along the first; more must broadcast."""
    labels = np.asarray(labels)
    spread = labels.reshape(-1, *[1] * (len(shape) - 1)) if labels.ndim == 1 else labels
    fits = all(own in (1, size) for own, size in zip(spread.shape, shape, strict=False))
    if spread.ndim != len(shape) or not fits or (labels.size == 1 < np.prod(shape)):
        raise ValueError(
            f"`by` has labels of shape {labels.shape}, but the observations of `{name}` have shape {shape}. "
            "Give a label for each row or each observation. For several observed variables, pass a dict "
            "with the labels of each that is to be left out."
        )
    return np.broadcast_to(spread, shape)


def read_groups(labels: Mapping[str, np.ndarray]) -> Groups:
    """Observations with equal labels form a group, across variables too. The groups are sorted by label."""
    flat = [x.ravel() for x in labels.values() if x.size]
    try:
        if len({x.dtype.kind in "US" for x in flat if x.dtype != object}) > 1:
            raise TypeError("NumPy would turn the numbers into text.")
        distinct, which = np.unique(np.concatenate(flat or [np.zeros(0)]), return_inverse=True)
        is_complete = (distinct == distinct).all() and not any(x is None for x in distinct[:1])
    except TypeError:
        is_complete = False
    if not is_complete:
        raise ValueError("The labels in `by` must be all numbers or all text, with none missing.")
    parts = np.split(which, np.cumsum([x.size for x in labels.values()])[:-1])
    return Groups(
        distinct, {name: at.reshape(x.shape) for (name, x), at in zip(labels.items(), parts, strict=True)}
    )
