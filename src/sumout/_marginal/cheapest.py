"""Discover a factor graph as it is written and, where that is costly, with hidden variables too."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from sumout._discover.discover import Discovered
from sumout._execute.protocol import Executor
from sumout._graph.builder import GraphBuilder
from sumout.errors import IntractableError

# Less work than this for each sweep takes less time than a second analysis could win back.
MIN_WORK = 100_000
# Hidden variables split tables, so they cannot help unless one has this many entries.
MIN_TABLE = 64
# Each extra variable has a cost that entries do not count, so they must bring the work down by this factor.
MIN_GAIN = 2.0


class Planned(NamedTuple):
    graph: GraphBuilder
    discovered: Discovered
    executor: Executor


def cheapest(plan: Callable[[bool], Planned]) -> Planned:
    """`plan(hides)` discovers and plans. If it raises IntractableError both ways, this raises the first."""
    try:
        plain = plan(False)
    except IntractableError:
        with contextlib.suppress(IntractableError):
            return plan(True)
        raise
    work = plain.executor.cost().work
    if plain.graph.could_hide and work >= MIN_WORK and plain.executor.tree.largest_table >= MIN_TABLE:
        with contextlib.suppress(IntractableError):
            other = plan(True)
            return other if MIN_GAIN * other.executor.cost().work <= work else plain
    return plain
