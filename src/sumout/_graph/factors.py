"""Factors, in groups of one shape."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sumout._base.arrays import Shape


@dataclass(frozen=True, eq=False)
class FactorGroup:
    """Factors of one shape. Their log values come separately, as an array of `(*shape, width)`.

    Factor `i` reads the distinct variables `scopes[i]` and has the values in column `columns[i]`, which
    many factors may share.
    """

    scopes: np.ndarray
    columns: np.ndarray
    shape: Shape
    width: int
    lines: Sequence[object] = ()
