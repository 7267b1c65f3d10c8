"""Factors, in groups of one shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Shape


class Pattern(NamedTuple):
    """Which entries of a table are possible, and which of those are equal, at all parameters.

    `entries` has their flat row-major positions, in increasing order. `classes` says which of `size` values
    each has. Every other entry is minus infinity, and has no derivative.
    """

    entries: np.ndarray
    classes: np.ndarray
    size: int

    def spread(self, shape: Shape) -> np.ndarray:
        """The class of every entry of a table of this shape, with `size` for the impossible ones."""
        classes = np.full(math.prod(shape), self.size, np.int32)
        classes[self.entries] = self.classes
        return classes.reshape(shape)


@dataclass(frozen=True, eq=False)
class FactorGroup:
    """Factors of one shape. Their log values come separately, as an array of `(*stored_shape, width)`.

    Factor `i` reads the distinct variables `scopes[i]` and has the values in column `columns[i]`, which
    many factors may share. In a group that `defines`, the last variable of each scope is hidden, and is a
    function of the others: the factor is 0 at its value, and minus infinity elsewhere.
    """

    scopes: np.ndarray
    columns: np.ndarray
    shape: Shape
    width: int
    lines: Sequence[object] = ()
    pattern: Pattern | None = None
    defines: bool = False

    @property
    def stored_shape(self) -> Shape:
        """The shape of a column: that of the table, or with a pattern one value for each class."""
        return self.shape if self.pattern is None else (self.pattern.size,)
