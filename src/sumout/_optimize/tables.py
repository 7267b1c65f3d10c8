"""The program for the factors' values, in the forms in which it is run."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, numbered
from sumout._graph.builder import Values
from sumout._ir.program import Program, trace
from sumout._optimize.derivatives import run_protected
from sumout._optimize.distinct import Pooled, run_pooled
from sumout._optimize.layout import laid_out_for_cpu


class TableProgram(NamedTuple):
    """From the log density's traced arguments to the leaves of `structure`.

    That is a pair: the factor graph's `Values`, and those of any observations that read no variable.
    """

    program: Program
    structure: Any

    @property
    def kinds(self) -> list[Any]:
        return [self.program.types[var] for var in self.program.inputs]

    def protected(self) -> "TableProgram":
        """With the entries that no parameter changes kept out of derivatives."""
        return self._replace(program=trace(functools.partial(run_protected, self.program), self.kinds))

    def evaluate(self, inputs: Sequence[Array]) -> tuple[Values, list[Array]]:
        values, alone = self.structure.unflatten(laid_out_for_cpu(self.program)(*inputs))
        return values._replace(tables=[jnp.asarray(table) for table in values.tables]), alone

    def log_values(self) -> Program:
        """The part that gives the constant and then each table."""
        positions = self.structure.unflatten(range(len(self.program.outputs)))[0]
        return self.program.keeping([positions.constant, *positions.tables])


class DistinctColumns:
    """The same values, computed from their distinct entries."""

    def __init__(self, tables: TableProgram) -> None:
        self._tables, self._layouts = tables, list[Pooled]()

        def pools(*inputs: Array) -> list[Array]:
            results = [
                x.distinct if x.is_data and x.shape else x for x in run_pooled(tables.program, *inputs)
            ]
            self._layouts.extend(replace(x, pool=None) for x in results)
            return [x.pool for x in results]

        self._pools = trace(pools, tables.kinds)

    def numbers(self) -> list[np.ndarray]:
        """For each group, a number for each column. Columns with one number are equal at all parameters."""
        values, numbers = self._tables.structure.unflatten(self._layouts)[0], []
        for parts in zip(values.tables, values.marked, strict=True):
            present, width = [x for x in parts if x is not None], parts[0].shape[-1]
            if any(x.index is None for x in present):
                numbers.append(np.arange(width))
            else:
                numbers.append(numbered(np.concatenate([x.entries.reshape(-1, width) for x in present]))[1])
        return numbers

    def keeping(self, columns: Sequence[np.ndarray]) -> TableProgram:
        """The program for just these columns of each group's table."""
        structure = self._tables.structure

        def evaluate(*inputs: Array) -> list[Array]:
            pooled = (replace(x, pool=p) for x, p in zip(self._layouts, self._pools(*inputs), strict=True))
            values, alone = structure.unflatten(pooled)
            tables, marked = (
                [x and x.columns(chosen) for x, chosen in zip(arrays, columns, strict=True)]
                for arrays in (values.tables, values.marked)
            )
            leaves = jax.tree.leaves((values._replace(tables=tables, marked=marked), alone))
            return [x.whole() if isinstance(x, Pooled) else x for x in leaves]

        return TableProgram(trace(evaluate, self._tables.kinds), structure)
