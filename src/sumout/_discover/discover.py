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
from sumout._discover.factors import factors, observations
from sumout._discover.hidden import without_lone_variables
from sumout._discover.interpret import Interpreter
from sumout._discover.lazy import Value, force, number
from sumout._discover.table import Slot, Table, filled, plain, uniform
from sumout._discover.terms import terms
from sumout._discover.written import interpreter_as_written
from sumout._graph.builder import GraphBuilder
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Variables
from sumout._ir.program import Program, trace
from sumout._ir.repeats import without_repeats


class Observed(NamedTuple):
    """Some flat elements of one array of observations' log densities."""

    array: int
    elements: np.ndarray


class Discovered(NamedTuple):
    """Observations that read variables are the first groups; those that read none have values alone.

    `program` maps the log density's traced arguments to the leaves of `structure`, which is a pair: the
    graph's `Values`, and the values of the observations that are alone.
    """

    variables: Variables
    groups: list[FactorGroup]
    coupled: list[Observed]
    alone: list[Observed]
    program: Program
    structure: Any


def discover(
    program: Program,
    graph: GraphBuilder,
    lows: Sequence[int],
    names: Sequence[str],
    as_written: bool = False,
    interpreter: Interpreter | None = None,
) -> Discovered:
    """The program takes the arrays of variables, which start at `lows`, then inputs with these `names`.

    It gives a scalar, then any arrays of observations' terms, which are kept apart as factors. With
    `as_written`, no term of the scalar is merged into another that reads more variables.
    """
    if interpreter is None:
        interpreter = interpreter_as_written(graph, program, len(lows)) if as_written else Interpreter(graph)
    coupled: list[Observed] = []
    alone: list[Observed] = []
    built: list[Any] = []

    def stage(*inputs: Array) -> list[Array]:
        given: list[Value] = [every_state(graph, i, low) for i, low in enumerate(lows)]
        given += [_lifted(value, name) for value, name in zip(inputs, names, strict=True)]
        root, *pointwise = (linear.cast(x, graph.dtype) for x in interpreter.run(program, given))
        alone_values = []
        observed = [force(value) for value in pointwise]
        found = [term for term in terms(number(root), graph) if not term.table.is_all(0)]
        tables = without_lone_variables([*observed, *(term.table for term in found)])
        for i in range(len(observed)):
            for group, values, positions in observations(tables[i], graph.variables):
                (coupled if group.shape else alone).append(Observed(i, positions))
                if group.shape:
                    graph.add_factors(group, values, guarded=True, pool=False)
                else:
                    alone_values.append(values)
        for term, table in zip(found, tables[len(observed) :], strict=True):
            for group, values, _ in factors(table, term.elements, graph.variables):
                # Some states of hidden variables stand for no joint state, so a NaN in one must not count.
                reads_hidden = bool((group.scopes >= graph.variables.starts[len(lows)]).any())
                graph.add_factors(group, values, term.guarded or reads_hidden)
        variables, groups, all_values = graph.build()
        leaves, tree = jax.tree.flatten((all_values, alone_values))
        built.extend([variables, groups, tree])
        return leaves

    staged = trace(stage, [program.types[var] for var in program.inputs[len(lows) :]])
    variables, groups, structure = built
    return Discovered(variables, groups, coupled, alone, without_repeats(staged), structure)


def every_state(graph: GraphBuilder, which: int, low: int) -> Table:
    """One array of the variables, as the table of its values."""
    block, kind = graph.variables.blocks[which], dtypes.default_int()
    count = math.prod(block.shape)
    if block.size == 1 or count == 0:
        return filled(low, kind, block.shape)
    ids = (graph.variables.starts[which] + np.arange(count)).astype(np.int32).reshape(block.shape)
    values = (low + np.arange(block.size, dtype=kind)).reshape(block.size, *[1] * len(block.shape))
    return Table(values, block.shape, (Slot(ids, block.size, graph),), uniform(block.shape))


def _lifted(value: Array, name: str) -> Table:
    """An integer input keeps its name, for the error if it turns out to decide which variables meet."""
    table = plain(value)
    return replace(table, traced=frozenset({name})) if dtypes.is_integral(table.dtype) else table
