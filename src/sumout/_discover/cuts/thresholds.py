"""Discovery in which a comparison of a cut with a row's threshold reads a small variable, and not the cut."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import numbered
from sumout._discover import linear
from sumout._discover.align import apply
from sumout._discover.cuts.forms import Forms
from sumout._discover.interpret import Interpreter
from sumout._discover.lazy import Part, Sum, Value, force, size_of
from sumout._discover.movement import by_column, columns_at
from sumout._discover.table import Table, filled
from sumout._ir import axes
from sumout._ir.elementwise import ADD, AND, NOT, Op, cast_to
from sumout._ir.program import Step

# A variable that is compared with fewer thresholds than this at once is read as it is.
MIN_THRESHOLDS = 8

_TESTS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
COMPARISONS = frozenset(_MIRRORED)


class Cuts(Protocol):
    """What is known of the cuts, which differs between the survey and the analysis that follows it."""

    forms: Forms

    def flags(self, ids: np.ndarray, flips: np.ndarray, first: np.ndarray, shape: Any) -> Table | None:
        """Flags that are `first` until the variable in `ids`, if not -1, has reached the state in `flips`."""

    def implied(self, difference: Table) -> Table:
        """A known table of forms, with their states clipped to what the order of the cuts implies."""

    def unless_negative(self, difference: Table, value: Table) -> Table:
        """The value; or, if a possible state makes the difference negative, one that no factor may read."""


@dataclass(frozen=True)
class Thresholding(Interpreter):
    cuts: Cuts = field(kw_only=True)

    def apply(self, step: Step, values: list[Value]) -> Sequence[Value]:
        found, shapes = None, [kind.shape for kind in step.result_types]
        if all(map(size_of, values)):
            if step.name in COMPARISONS:
                found = self._compare(step.name, *(linear.stretch(x, shapes[0]) for x in values))
            elif step.name == "select_n":
                found = self._guard(*(linear.stretch(x, shapes[0]) for x in values))
            elif step.name in ("add", "sub"):
                values = self._without_growth(values)
            elif (search := axes.sorted_search(step)) is not None:
                found = self._search(search, *values, step.result_types[0])
        results = super().apply(step, values) if found is None else [found]
        for result in results:
            self.cuts.forms.attach(result)
        # Merged with a traced term, what a known table rules out could no longer show an order.
        return [_lazy(x) if self._reads_cuts(x) and (x.values == -np.inf).any() else x for x in results]

    def _reads_cuts(self, value: Value) -> bool:
        """Whether it is a known table, each element of which reads at most one possible cut."""
        if not (isinstance(value, Table) and value.known and len(value.slots) == 1):
            return False
        return all(i < 0 or i in self.cuts.forms.of for i in np.unique(value.slots[0].ids).tolist())

    def _without_growth(self, values: list[Value]) -> list[Value]:
        """Keep `t - cut` from becoming a table of all rows by all states."""
        if any(_is_data(x) and force(x).values.size >= MIN_THRESHOLDS for x in values):
            return [_lazy(x) if self._reads_cuts(x) else x for x in values]
        return values

    def _guard(self, which: Value, *cases: Value) -> Value | None:
        """Keep a known condition apart from the traced value that it guards, so that it can show an order."""
        for passes, case in enumerate(cases if len(cases) == 2 and self._reads_cuts(which) else ()):
            other = cases[1 - passes]
            if (
                isinstance(case, Table)
                and not case.known
                and isinstance(other, Table)
                and other.is_all(-np.inf)
            ):
                flags = apply(cast_to(np.dtype(bool)), force(which))
                return linear.guarded(case, linear.violations(flags, negated=not passes))
        return None

    def _compare(self, name: str, left: Value, right: Value) -> Table | None:
        if _is_data(left):
            name, left, right = _MIRRORED[name], right, left
        if name in ("eq", "ne"):
            above = self._compare("ge", left, right)
            if above is None or (below := self._compare("le", left, right)) is None:
                return None
            return apply(AND, above, below) if name == "eq" else apply(NOT, apply(AND, above, below))
        forms, test, shape = self.cuts.forms, _TESTS[name], left.shape
        if not _is_data(right):
            difference = self._difference(left, right)
            op = Op(test, getattr(jnp, test.__name__))
            return difference and apply(op, self.cuts.implied(difference), filled(0, int, shape))
        probed = forms.probed(left) if isinstance(left, Sum) else None
        if probed is not None and (found := forms.split(probed, shape)) is not None:
            return self._thresholds(test, found[0], found[1].spread(), force(right).spread())
        if force(right).values.size < MIN_THRESHOLDS:
            return None
        return self._thresholds(test, force(left), np.zeros((), left.dtype), force(right).spread())

    def _difference(self, left: Value, right: Value) -> Table | None:
        """`left - right` as a table that reads one variable at each element."""
        forms = self.cuts.forms
        if (first := forms.probed(left)) is None or (second := forms.probed(right)) is None:
            return None
        found = forms.split(first - second, left.shape)
        return found and apply(ADD, *found)

    def _thresholds(
        self, test: Callable[..., np.ndarray], table: Table, offset: np.ndarray, data: np.ndarray
    ) -> Table | None:
        """`test(table + offset, data)`, if there are many thresholds and the table is monotone."""
        if max(offset.size, data.size) < MIN_THRESHOLDS or not self._reads_cuts(table):
            return None
        values, slot = by_column(table), table.slots[0]
        if not ((values[1:] >= values[:-1]).all(0) | (values[1:] <= values[:-1]).all(0)).all():
            return None
        columns = columns_at(table, linear.grid(table.shape), len(table.shape))
        first = test(values[0, columns] + offset, data)
        low, high = np.zeros(first.shape, int), np.full(first.shape, slot.size)
        for _ in range(slot.size.bit_length()):
            middle = (low + high) // 2
            same = test(values[middle, columns] + offset, data) == first
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        ids, flips = np.broadcast_arrays(np.where(high < slot.size, slot.ids, -1), high)
        pairs = ids[ids >= 0], flips[ids >= 0]
        if len(numbered(pairs)[0]) < MIN_THRESHOLDS * max(1, len(np.unique(pairs[0]))):
            return None
        return self.cuts.flags(ids, flips, first, table.shape)

    def _search(self, search: axes.SortedSearch, edges: Value, keys: Value, kind: Any) -> Value | None:
        """A search counts the edges before each key, if they are sorted."""
        if not _is_data(keys) or _is_data(edges):
            return None
        # The edges' own axis goes last, after the keys' axes.
        rank, size, axis = len(edges.shape), edges.shape[search.axis], search.axis
        others, extra = [a for a in range(rank) if a != axis], len(keys.shape) - search.batch_axes
        shape = (*kind.shape, size)
        lined, places = linear.rearrange(edges, [axis, *others]), np.arange(size)
        steps = self._difference(linear.rows(lined, places), linear.rows(lined, np.maximum(places - 1, 0)))
        if steps is None:
            return None
        batch, unshared = range(search.batch_axes), [None] * (len(others) - search.batch_axes)
        flags = self._compare(
            "le" if search.from_right else "lt",
            linear.rearrange(edges, [*others, *[None] * extra, axis], shape),
            linear.rearrange(keys, [*batch, *unshared, *range(len(batch), len(keys.shape)), None], shape),
        )
        if flags is None:
            return None
        counts = linear.total(apply(cast_to(kind.dtype), flags), [len(kind.shape)])
        return self.cuts.unless_negative(steps, force(counts))


def _is_data(value: Value) -> bool:
    return isinstance(value, Table) and value.is_data


def _lazy(table: Table) -> Sum:
    return Sum(table.shape, table.dtype, [Part(table)], [table], lambda same: same)
