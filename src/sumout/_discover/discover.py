"""From a traced log density to its factor graph, and a program for the factors' values."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from sumout import dtypes
from sumout._arrays import Array, numbered
from sumout._discover import linear
from sumout._discover.derivatives import run_protected
from sumout._discover.factors import Piece, Values, factor_graph, observations
from sumout._discover.interpret import Interpreter
from sumout._discover.lazy import Value, force
from sumout._discover.pooling import Pooled, run_pooled
from sumout._discover.table import Slot, Table, filled, plain, runs_from
from sumout._discover.terms import terms
from sumout._discover.tuning import tuned
from sumout._factor_graph import FactorGroup, Variables
from sumout._jaxpr.program import Program, trace

CLOSED_OVER = "a traced integer array that the log density closes over"


class Observed(NamedTuple):
    """Some flat elements of one array of observations' log densities."""

    array: int
    elements: np.ndarray


class Discovered(NamedTuple):
    """Observations that read variables are the first groups; those that read none have values alone."""

    groups: list[FactorGroup]
    dtype: np.dtype
    coupled: list[Observed]
    alone: list[Observed]
    program: Program  # from the log density's other inputs to the leaves of `structure`
    structure: Any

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


def discover(program: Program, variables: Variables, lows: Sequence[int], names: Sequence[str]) -> Discovered:
    """The program takes the arrays of variables, then inputs with these `names`.

    It gives a scalar, then any arrays of observations' terms, which are kept apart as factors.
    """
    dtype = dtypes.for_sums(*(program.types[var].dtype for var in program.outputs))
    groups: list[FactorGroup] = []
    coupled: list[Observed] = []
    alone: list[Observed] = []
    structure: list[Any] = []

    def stage(*inputs: Array) -> list[Array]:
        tables: list[Value] = [every_state(variables, i, low) for i, low in enumerate(lows)]
        tables += [_lifted(value, name) for value, name in zip(inputs, names, strict=True)]
        results = program.walk(tables, lambda value: _lifted(value, CLOSED_OVER), Interpreter().apply)
        root, *pointwise = (linear.cast(result, dtype) for result in results)
        apart, fixed = list[Piece](), list[Piece]()
        for i, value in enumerate(pointwise):
            for piece in observations(force(value), variables):
                (coupled if piece.group.shape else alone).append(Observed(i, piece.entries))
                (apart if piece.group.shape else fixed).append(piece)
        found, values = factor_graph(apart, terms(linear.number(root)), variables, dtype)
        leaves, tree = jax.tree.flatten((values, [piece.values for piece in fixed]))
        groups.extend(found)
        structure.append(tree)
        return leaves

    kinds = [program.types[var] for var in program.inputs[len(lows) :]]
    protected = trace(functools.partial(run_protected, trace(stage, kinds)), kinds)
    return Discovered(groups, dtype, coupled, alone, protected, structure[0])


def every_state(variables: Variables, which: int, low: int) -> Table:
    """One array of the variables, as the table of its values."""
    block, kind = variables.blocks[which], dtypes.default_int()
    count = math.prod(block.shape)
    if block.size == 1 or count == 0:
        return filled(low, kind, block.shape)
    ids = (variables.starts[which] + np.arange(count)).astype(np.int32).reshape(block.shape)
    values = (low + np.arange(block.size, dtype=kind)).reshape(block.size, *[1] * len(block.shape))
    runs = tuple(runs_from([0], size) for size in block.shape)
    return Table(values, block.shape, (Slot(ids, block.size, variables),), runs)


def _lifted(value: Array, name: str) -> Table:
    table = plain(value)
    return (
        table
        if table.known or not dtypes.is_integral(table.dtype)
        else replace(table, traced=frozenset({name}))
    )
