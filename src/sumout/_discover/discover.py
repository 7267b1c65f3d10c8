"""From a traced log density to its factor graph, and a program for the factors' values."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from sumout import dtypes
from sumout._arrays import Array
from sumout._discover import linear
from sumout._discover.derivatives import run_protected
from sumout._discover.factors import Values, factor_graph
from sumout._discover.interpret import Interpreter
from sumout._discover.table import Slot, Table, filled, plain, runs_from
from sumout._discover.terms import terms
from sumout._factor_graph import FactorGroup, Variables
from sumout._jaxpr.program import Program, trace

CLOSED_OVER = "a traced integer array that the log density closes over"


class Discovered(NamedTuple):
    groups: list[FactorGroup]
    dtype: np.dtype
    values: Callable[..., Values]  # of the program's other inputs


def discover(program: Program, variables: Variables, lows: Sequence[int], names: Sequence[str]) -> Discovered:
    """The program takes the arrays of variables, then inputs with these `names`, and gives a scalar."""
    dtype = program.types[program.outputs[0]].dtype
    if not dtypes.is_floating(dtype) or dtype.itemsize < 4:
        dtype = dtypes.default_float()
    groups: list[FactorGroup] = []
    structure: list[Any] = []

    def stage(*inputs: Array) -> list[Array]:
        tables = [_states(variables, i, low) for i, low in enumerate(lows)]
        tables += [_lifted(value, name) for value, name in zip(inputs, names, strict=True)]
        (root,) = program.walk(tables, lambda value: _lifted(value, CLOSED_OVER), Interpreter().apply)
        found, values = factor_graph(terms(linear.number(linear.cast(root, dtype))), variables, dtype)
        leaves, tree = jax.tree.flatten(values)
        groups.extend(found)
        structure.append(tree)
        return leaves

    kinds = [program.types[var] for var in program.inputs[len(lows) :]]
    protected = trace(functools.partial(run_protected, trace(stage, kinds)), kinds)
    return Discovered(groups, dtype, lambda *inputs: structure[0].unflatten(protected(*inputs)))


def _states(variables: Variables, which: int, low: int) -> Table:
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
