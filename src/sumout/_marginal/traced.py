"""A log density as a program, before any analysis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sumout import dtypes
from sumout._graph.variables import Variables
from sumout._ir.program import Program


@dataclass(frozen=True)
class Traced:
    """A log density as a program from the arrays of variables, and then inputs with these `names`.

    `lows` has the least value of each array, and `result` the shapes that the density returned. If it
    must stay `as_written`, each factor comes from one of its terms, and reads the user's own variables.
    """

    program: Program
    variables: Variables
    lows: Sequence[int]
    names: Sequence[str]
    result: Any
    as_written: bool = False

    @property
    def dtype(self) -> np.dtype:
        """That of the sums."""
        return dtypes.for_sums(*(self.program.types[var].dtype for var in self.program.outputs))
