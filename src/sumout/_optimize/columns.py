"""Store once the columns of a table that are equal at all parameters."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import jax
import numpy as np

from sumout._base.arrays import Array
from sumout._base.labels import numbered
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Variables
from sumout._ir.primitives import CUSTOM_DERIVATIVES, POLE_AT_ZERO, REARRANGING, SMOOTH
from sumout._ir.program import Program, trace
from sumout._optimize.distinct import Pooled, run_pooled
from sumout._optimize.sums import COUNTED_SUM
from sumout._optimize.tables import TableProgram

# A program whose arrays are all smaller than this costs less to run than to search.
_MIN_SEARCHED = 256
# The search holds index arrays that take this many times the room of the largest array.
_SEARCH_ROOM = 4
# The cost of an entry that a step makes, if it is not 1. A gather's derivative is a scatter.
_COSTS = (
    dict.fromkeys([*REARRANGING, "slice", "stop_gradient"], 0)
    | dict.fromkeys((SMOOTH | POLE_AT_ZERO | {"lgamma", "log1p"}) - {"mul"}, 4)
    | dict.fromkeys([*CUSTOM_DERIVATIVES, COUNTED_SUM, "gather"], 6)
)
# Unless they leave fewer columns, distinct entries have to cut the cost of the tables by this factor.
_MIN_GAIN = 1.5


def with_distinct_columns(
    variables: Variables, groups: Sequence[FactorGroup], tables: TableProgram, apart: Collection[int]
) -> tuple[list[FactorGroup], TableProgram] | None:
    """The same factors, with tables computed from their distinct entries; None if that does not pay.

    The groups that are `apart` keep the columns that they have.
    """
    largest = max((kind.size for step in tables.program.steps for kind in step.result_types), default=0)
    largest = max([largest, *(tables.program.types[var].size for var in tables.program.outputs)])
    if largest < _MIN_SEARCHED or not variables.fits(_SEARCH_ROOM * largest):
        return None
    narrowed: list[FactorGroup] = []

    def evaluate(*inputs: Array) -> list[Array]:
        values, alone = tables.structure.unflatten(run_pooled(tables.program, *inputs))
        for i, group in enumerate(groups):
            parts = [x for x in (values.tables[i], values.marked[i]) if x is not None]
            first, kind = _kinds([x.distinct if x.is_data else x for x in parts], is_apart=i in apart)
            narrowed.append(replace(group, columns=kind[group.columns], width=len(first)))
            values.tables[i], values.marked[i] = (
                x and x.columns(first) for x in (values.tables[i], values.marked[i])
            )
        return [x.whole() if isinstance(x, Pooled) else x for x in jax.tree.leaves((values, alone))]

    program = trace(evaluate, tables.kinds)
    is_narrower = any(new.width < old.width for new, old in zip(narrowed, groups, strict=True))
    if (1 if is_narrower else _MIN_GAIN) * _cost(program) > _cost(tables.program):
        return None
    return narrowed, tables._replace(program=program)


def _kinds(parts: Sequence[Pooled], is_apart: bool) -> tuple[np.ndarray, np.ndarray]:
    """The first column of each kind, and each column's kind. Columns that mostly differ stay in order."""
    width = parts[0].shape[-1]
    if not is_apart and all(x.index is not None and 4 * x.count <= 3 * np.prod(x.shape) for x in parts):
        first, kind = numbered(np.concatenate([x.entries.reshape(-1, width) for x in parts]))
        if 4 * len(first) <= 3 * width:
            return first, kind
    return np.arange(width), np.arange(width)


def _cost(program: Program) -> int:
    steps = (_COSTS.get(step.name, 1) * kind.size for step in program.steps for kind in step.result_types)
    return sum(steps) + 2 * sum(program.types[var].size for var in program.outputs)
