"""Keep numbers that cancel exactly in JAX from rounding apart when a weight reaches each of them.

In `big * (count - 5)` or `rate * (end - start)` the parts are far larger than the result. A small such Sum is
forced. A larger one is centred: it is its value at one reference for each table, computed as JAX would, plus
each table's distance from its reference. The reference is the entry that the weight favours, so the likeliest
states have the smallest terms.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._discover import moves
from sumout._discover.align import choose
from sumout._discover.lazy import Demand, Number, Sum, in_order, size_of
from sumout._discover.table import Table, plain, tidy

# Forcing may tie together variables with this many joint states: in all, or for each shared element.
_MAX_FORCED_WIDTH = math.log(2**12)


class _Summary(NamedTuple):
    """Of a linear function of known or whole numbers. `offset` says that some part is never zero."""

    positive: bool
    negative: bool
    offset: bool
    shared: bool
    whole: bool


_UNSCALED = _Summary(positive=True, negative=False, offset=False, shared=True, whole=True)


def _of_table(table: Table) -> _Summary | None:
    shared = math.prod(table.run_counts) == 1
    if not table.known:
        is_whole = dtypes.is_integral(table.dtype) or not table.slots
        return _Summary(True, True, True, shared, True) if is_whole else None
    values = table.values
    if not dtypes.is_numpy_real(values.dtype) or (table.slots and not np.isfinite(values).all()):
        return None
    low, high = _extremes(table, values)
    signs = (high > 0).any(), (low < 0).any(), ((low > 0) | (high < 0)).any()
    is_whole = dtypes.is_integral(values.dtype) or not table.slots or (values == values.round()).all()
    return _Summary._make(map(bool, [*signs, shared, is_whole]))


def _rounds(weight: Table | None) -> bool:
    return weight is not None and not (weight.known and (abs(weight.values) == 1).all())


class Cancellation:
    """Follows one walk back through `nodes`, which are in the order in which they were made."""

    def __init__(self, nodes: Sequence[Sum], variables: int, may_force: bool = True) -> None:
        self._summaries: dict[Number, _Summary | None] = {}
        self._centred: list[tuple[Sum, Demand]] = []
        self._variables, self._room, self._may_force = variables, _MAX_FORCED_WIDTH, may_force
        for node in nodes:
            self._summaries[node] = self._of_sum(node)

    def _summary(self, value: Number) -> _Summary | None:
        if isinstance(value, Table) and value not in self._summaries:
            self._summaries[value] = _of_table(value)
        return self._summaries[value]

    def _of_sum(self, node: Sum) -> _Summary | None:
        parts = []
        for part in node.parts if node.is_linear else ():
            if (part.scale and not part.scale.is_data) or (summary := self._summary(part.value)) is None:
                return None
            if not summary.whole and _rounds(part.scale):
                return None  # The scale then reaches the part as a weight.
            up, down, _, shared, _ = (part.scale and self._summary(part.scale)) or _UNSCALED
            positive, negative = summary[:2]
            signs = (positive and up) or (negative and down), (negative and up) or (positive and down)
            parts.append((*signs, summary.offset, summary.shared and shared, summary.whole))
        if not parts:
            return None
        flags = list(zip(*parts, strict=True))
        return _Summary._make([*map(any, flags[:3]), *map(all, flags[3:])])

    def _cancelling(self, node: Sum, demand: Demand) -> _Summary | None:
        """Without a weight, other than whole numbers round only as they would in another order."""
        summary = self._summaries[node]
        if summary is None or demand.use.centred or demand.use.violation:
            return None
        return (
            summary
            if summary.positive and summary.negative and (summary.whole or _rounds(demand.weight))
            else None
        )

    def forces(self, node: Sum, demand: Demand) -> bool:
        """Whether the node cancels, and is small enough to be computed as written."""
        summary = self._cancelling(node, demand)
        if summary is None or node.width > _MAX_FORCED_WIDTH or not self._may_force:
            return False
        if size_of(node) * node.width <= self._room:
            self._room -= size_of(node) * node.width
            return True
        # Behind a condition, as in `where(z[1:] >= z[:-1], ...)`, the variables have met already.
        is_conditional = demand.use.guarded or (demand.mask is not None and bool(demand.mask.slots))
        is_shared = summary.shared and (demand.weight is None or demand.weight.values.size == 1)
        return is_conditional and is_shared and size_of(node) <= self._variables

    def centred(self, node: Sum, demand: Demand) -> Demand:
        """The demand to pass on to the node's parts."""
        if (summary := self._cancelling(node, demand)) is None or not summary.offset:
            return demand
        self._centred.append((node, demand))
        return demand.used(centred=True)

    def with_references(self, leaves: Sequence[tuple[Table, Demand]]) -> Iterator[tuple[Table, Demand]]:
        """The tables to add up: centred ones less their references, then the Sums at those references."""
        weights: dict[Table, Array] = {}
        for table, demand in leaves:
            if demand.use.centred and table.slots:
                weights[table] = weights.get(table, 0) + (demand.weight.values.sum() if demand.weight else 1)

        def favoured(table: Table, at_least: Table, at_most: Table) -> Table:
            rises = weights.get(table, 0) > 0
            rises = np.asarray(rises) if isinstance(rises, bool) else rises
            return choose(moves.stretch(plain(rises), table.shape), at_least, at_most)

        for table, demand in leaves:
            if not demand.use.centred:
                yield table, demand
            elif table.slots:
                wide = table.values.astype(dtypes.default_int() if dtypes.is_integral(table.dtype) else float)
                distances = (table.holding((wide - x).astype(demand.dtype)) for x in _extremes(table, wide))
                yield replace(favoured(table, *distances), origin=table.origin), demand

        @functools.cache
        def at_reference(value: Number) -> Table:
            if isinstance(value, Sum):
                return value.build(*map(at_reference, value.operands))
            extremes = (tidy(value.without_slots(x)) for x in _extremes(value, value.values))
            return favoured(value, *extremes) if value.slots else value

        for node, demand in self._centred:
            *_, table = map(at_reference, in_order(node, lambda node: node.operands))
            yield table, demand


def _extremes(table: Table, values: Array) -> list[Array]:
    """Each element's least value over all states, then its greatest."""
    states = table.state_axes
    return [
        x.reshape(table.run_counts)
        for x in (values.min(states, keepdims=True), values.max(states, keepdims=True))
    ]
