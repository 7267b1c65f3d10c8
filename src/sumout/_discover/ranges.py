"""How small and how large a program's results can be, over all states of the discrete variables."""

import math
from collections.abc import Mapping

import numpy as np

from sumout import dtypes
from sumout._discover.discover import every_state
from sumout._discover.interpret import Interpreter
from sumout._discover.lazy import Sum, Value, force, magnitude, size_of
from sumout._discover.table import plain
from sumout._graph.builder import GraphBuilder
from sumout._graph.support import Discrete, read_support
from sumout._graph.variables import DEFAULT_BUDGET
from sumout._ir.program import Program, zeros

# An integer Sum whose table would be larger than this is bounded term by term.
_FORCED_ENTRIES = 2**20


def ranges(program: Program, supports: Mapping[int, Discrete]) -> list[tuple[float, float]]:
    """Bounds on each output, NaNs aside. It may read only data and the inputs at these positions.

    Raises IntractableError if an output couples too many variables.
    """
    leaves = list(supports.values())
    graph = GraphBuilder(read_support(leaves, "z").variables(DEFAULT_BUDGET), dtypes.default_float())
    tables = [plain(zeros(program.types[var])) for var in program.inputs]
    for which, (position, leaf) in enumerate(supports.items()):
        tables[position] = every_state(graph, which, leaf.low)
    return [_range(value) for value in Interpreter(graph, keeps_rules=False).run(program, tables)]


def _range(value: Value) -> tuple[float, float]:
    is_wide = isinstance(value, Sum) and value.width + math.log(size_of(value)) > math.log(_FORCED_ENTRIES)
    if isinstance(value, Sum) and is_wide and dtypes.is_integral(value.dtype):
        bound = float(magnitude(value))
        return -bound, bound
    values = np.asarray(force(value).values, float)
    values = values[~np.isnan(values)]
    return (values.min(), values.max()) if values.size else (0, 0)
