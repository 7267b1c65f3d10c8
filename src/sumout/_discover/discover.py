"""From a traced log density to its factor graph, and a program for the factors' values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._discover import linear
from sumout._discover.factors import Piece, factor_graph, observations
from sumout._discover.interpret import Interpreter
from sumout._discover.lazy import Value, force
from sumout._discover.table import Slot, Table, filled, plain, runs_from
from sumout._discover.terms import terms
from sumout._graph.factors import FactorGroup, Variables
from sumout._ir.program import Program, trace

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
    staged = trace(stage, kinds)
    return Discovered(groups, dtype, coupled, alone, staged, structure[0])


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
