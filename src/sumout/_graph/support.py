"""The values that discrete variables can take."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from sumout import dtypes
from sumout._graph.refusals import Cause, refuse
from sumout._graph.variables import Block, Variables


def whole_number(value: Any, what: str) -> int:
    try:
        if not isinstance(value, bool | np.bool_):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{what} must be a concrete integer, not {value!r}.")


def as_shape(shape: Any, what: str) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) or np.ndim(shape) else (shape,)
    found = tuple(whole_number(size, f"Each size in {what}") for size in sizes)
    if any(size < 0 for size in found):
        raise ValueError(f"No size in {what} can be negative, but it is {found}.")
    return found


@dataclass(frozen=True, init=False)
class Discrete:
    """An array of `shape` in which each element is a variable with the values `low` to `low + size - 1`."""

    size: int
    shape: tuple[int, ...]
    low: int

    def __init__(self, size: int, shape: int | Sequence[int] = (), low: int = 0) -> None:
        object.__setattr__(self, "size", whole_number(size, "`size`, the number of values of a Discrete,"))
        object.__setattr__(self, "shape", as_shape(shape, "the `shape` of a Discrete"))
        object.__setattr__(self, "low", whole_number(low, "`low`, the least value of a Discrete,"))
        if self.size < 1:
            raise ValueError(f"A Discrete needs at least one value, but its `size` is {self.size}.")


class Support(NamedTuple):
    tree: Any
    leaves: list[Discrete]
    names: list[str]

    def variables(self, budget: int) -> Variables:
        """Raises IntractableError if not even one table for each variable, or their analysis, would fit."""
        limits, itemsize = np.iinfo(dtypes.default_int()), dtypes.default_float().itemsize
        blocks = tuple(
            Block(name, leaf.size, leaf.shape) for name, leaf in zip(self.names, self.leaves, strict=True)
        )
        variables = Variables(blocks, budget, itemsize)
        for name, leaf in zip(self.names, self.leaves, strict=True):
            if leaf.low <= limits.min or leaf.low + leaf.size - 1 > limits.max:
                raise ValueError(f"The values of {name} do not fit {limits.dtype}. Shift them towards zero.")
        entries = sum(block.size * math.prod(block.shape) for block in blocks)
        count = sum(math.prod(block.shape) for block in blocks)
        entries = max(entries, variables.entries_to_track(count) or 0)
        if not variables.fits(entries) or count >= 2**31:
            firsts = variables.starts[:-1][np.diff(variables.starts) > 0]
            raise refuse(Cause.MANY_VARIABLES, variables, firsts, entries, [])
        return variables


def read_support(support: Any, root: str) -> Support:
    """`root` names the whole, unless it is a dict, whose keys are names enough."""
    pairs, tree = jax.tree.flatten_with_path(support, lambda x: x is None)
    names = []
    for path, leaf in pairs:
        named = bool(path) and isinstance(key := getattr(path[0], "key", getattr(path[0], "name", None)), str)
        names.append(f"{key}{jax.tree_util.keystr(path[1:])}" if named else root + jax.tree_util.keystr(path))
        if not isinstance(leaf, Discrete):
            raise TypeError(
                f"The support must be a `sumout.Discrete(size, shape)` or a pytree of them, but "
                f"{names[-1]} is {leaf!r}."
            )
    return Support(tree, [leaf for _, leaf in pairs], names)
