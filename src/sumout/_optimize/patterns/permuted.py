"""Compute a table with its columns in another order, by permuting the data that it is made from."""

import math
from collections.abc import Mapping

import numpy as np

from sumout._base.arrays import Array, broadcast, reshape
from sumout._graph.builder import LogValues
from sumout._optimize.patterns.nodes import Work
from sumout._optimize.patterns.views import View
from sumout._optimize.patterns.walk import Walk
from sumout._optimize.tables import TableProgram


def with_permuted_columns(tables: TableProgram, which: int, columns: np.ndarray) -> TableProgram | None:
    """None unless only known data vary by column, as anything else would take a gather at each call."""
    program, outputs = tables.program, tables.outputs()
    table, outputs.tables[which] = outputs.tables[which], None
    if outputs.marked[which] is not None:
        return None
    shape = program.types[table].shape
    rows = Walk(program).rows(table, View.of(np.arange(math.prod(shape[:-1])) * shape[-1], columns))
    work = Work([(rows.node, rows.classes)], reads_columns=False)
    if any(node.width > 1 for node in work.given):
        return None

    def complete(values: LogValues, arrays: Mapping[int, Array]) -> LogValues:
        (permuted,) = work.run_on_sources(arrays)
        values.tables[which] = reshape(broadcast(permuted, (len(rows.classes), shape[-1])), shape)
        return values

    return tables.rebuilt(outputs, work.sources, complete)
