"""The program for the factors' values, in the forms in which it is run."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from sumout._base.arrays import Array, numbered
from sumout._discover.factors import Values
from sumout._ir.program import Program, trace
from sumout._optimize.derivatives import run_protected
from sumout._optimize.distinct import Pooled, run_pooled
from sumout._optimize.layout import tuned


class TableProgram:
    """From the log density's traced arguments to the leaves of `structure`."""

    def __init__(self, staged: Program, structure: Any) -> None:
        kinds = [staged.types[var] for var in staged.inputs]
        self.program, self.structure = trace(functools.partial(run_protected, staged), kinds), structure

    def evaluate(self, *inputs: Array) -> tuple[Values, list[Array]]:
        """The factors' values, and those of the observations that are alone."""
        return self.structure.unflatten(tuned(self.program)(*inputs))  # type: ignore[no-any-return]

    def repeats(self) -> "Repeats":
        layouts: list[Pooled] = []

        def pools(*inputs: Array) -> list[Array]:
            found = run_pooled(self.program, *inputs)
            found = [x.distinct if x.is_data and x.shape else x for x in found]
            layouts.extend(replace(x, pool=None) for x in found)
            return [x.pool for x in found]

        program = trace(pools, [self.program.types[var] for var in self.program.inputs])
        return Repeats(program, layouts, self.structure)


class Repeats(NamedTuple):
    """The same values from their distinct entries: the program gives the pool for each of the layouts."""

    program: Program
    layouts: list[Pooled]
    structure: Any

    def kinds(self) -> list[np.ndarray]:
        """For each group, a number for each column. Columns with one number are equal at all parameters."""
        values, found = self.structure.unflatten(self.layouts)[0], []
        for parts in zip(values.tables, values.marked, strict=True):
            present, width = [x for x in parts if x is not None], parts[0].shape[-1]
            if any(x.index is None for x in present):
                found.append(np.arange(width))
            else:
                found.append(numbered(np.concatenate([x.entries.reshape(-1, width) for x in present]))[1])
        return found

    def evaluate(self, columns: Sequence[np.ndarray], *inputs: Array) -> Values:
        """The factors' values, with only these columns of each group's table."""
        pools = tuned(self.program)(*inputs)
        values = self.structure.unflatten(
            replace(x, pool=p) for x, p in zip(self.layouts, pools, strict=True)
        )[0]
        constant, constant_marked = jax.tree.map(Pooled.whole, values[:2])
        tables, marked = (
            [x and x.columns(own) for x, own in zip(arrays, columns, strict=True)] for arrays in values[2:]
        )
        return Values(constant, constant_marked, tables, marked)
