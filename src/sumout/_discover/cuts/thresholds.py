"""Discovery in which a comparison of a cut with a row's threshold reads a small variable, and not the cut."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeGuard

import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import grid
from sumout._base.labels import numbered
from sumout._discover import linear, logic, moves
from sumout._discover.align import apply
from sumout._discover.cuts.forms import Forms
from sumout._discover.interpret import Interpreter
from sumout._discover.lazy import (
    Sum,
    Value,
    as_sum,
    force,
    is_all,
    is_data,
    number,
    reads_variables,
    size_of,
    violations,
)
from sumout._discover.movement import by_column, columns_at
from sumout._discover.rules.cumulative import running_sum
from sumout._discover.table import Table, filled, plain
from sumout._ir import axes
from sumout._ir.elementwise import ADD, AND, NOT, Elementwise, cast_to
from sumout._ir.primitives import COMPARISONS, ELEMENTWISE, ORDERINGS
from sumout._ir.program import Program, Step

# A variable that is compared with fewer thresholds than this at once is read as it is.
MIN_THRESHOLDS = 8

_TESTS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_DEFERRED = ("reduce_max", "reduce_min", "scatter-add")


class Cuts(Protocol):
    """What is known of the cuts, which differs between the survey and the analysis that follows it."""

    forms: Forms

    def flags(self, ids: np.ndarray, flips: np.ndarray, first: np.ndarray, shape: Any) -> Table | None:
        """Flags that are `first` until the variable in `ids`, if not -1, has reached the state in `flips`."""

    def implied(self, difference: Table) -> Table:
        """A known table of forms, with their states clipped to what the order of the cuts implies."""

    def can_be_negative(self, difference: Table) -> bool:
        """Whether a known table of forms is negative in some possible state."""


class _Deferred(NamedTuple):
    """A step that would tie cuts together, and is not run unless something reads it as it is."""

    step: Step
    operands: list[Any]
    result: Callable[[], Value]


@dataclass(frozen=True)
class Thresholding(Interpreter):
    cuts: Cuts = field(kw_only=True)

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Value]:
        return list(map(_resolved, program.walk(inputs, plain, self._deferring)))

    def _deferring(self, step: Step, operands: list[Any]) -> Sequence[Value | _Deferred]:
        waiting = [x for x in operands if isinstance(x, _Deferred)]
        if step.name == "select_n" and is_data(which := operands[0]) and which.values.size == 1:
            return [logic.select(*operands)]
        if len(waiting) == 1 and all(x is waiting[0] or is_data(x) for x in operands):
            if (found := self._fused(step, operands, waiting[0])) is not None:
                return [found]
            is_search = axes.sorted_search(waiting[0].step) is not None
            is_deferred = step.name == "neg" or (is_search and step.name in ELEMENTWISE)
        elif waiting or not any(map(reads_variables, operands)) or not all(map(size_of, operands)):
            is_deferred = False
        elif (search := axes.sorted_search(step)) is not None:
            edges, keys = operands
            if (found := self._search(search, edges, keys, step.result_types[0])) is not None:
                return [found]
            is_deferred = True  # It may go unused, as one of the two searches in `digitize` does.
        else:
            is_deferred = step.name in _DEFERRED

        @functools.cache
        def results() -> Sequence[Value]:
            values = list(map(_resolved, operands))
            with step.at_source():
                return self.apply(step, values)

        return [_Deferred(step, operands, lambda: results()[0])] if is_deferred else results()

    def _fused(self, step: Step, operands: list[Any], inner: _Deferred) -> Value | None:
        """A step and the deferred one that it reads, as thresholds on each cut."""
        if step.name in ORDERINGS:
            is_first = operands[0] is inner
            name, bound = (step.name, operands[1]) if is_first else (_MIRRORED[step.name], operands[0])
            test = _test(name)
            if inner.step.name == "neg":  # PyTensor writes a minimum as a negated maximum.
                name, inner = _MIRRORED[name], inner.operands[0]
                test = Elementwise(*(lambda x, y, own=own: own(-x, y) for own in test))
            if (
                inner.step.name in ("reduce_min", "reduce_max")
                and inner.step.result_types[0].shape == step.result_types[0].shape
            ):
                is_any = (inner.step.name == "reduce_min") == (name in ("lt", "le"))
                return self._bounded(test, is_any, inner, bound)
        if step.name == "cumsum" and inner.step.name == "scatter-add" and not axes.runs_backwards(step):
            return self._steps(inner.step, *inner.operands)
        return None

    def _bounded(self, test: Elementwise, is_any: bool, extreme: _Deferred, bound: Table) -> Value | None:
        """A test of the least or greatest of some whole numbers is one of all of them, or of any."""
        value, worked = _resolved(extreme.operands[0]), axes.worked_axes(extreme.step)
        if self.cuts.forms.probed(value) is None or dtypes.is_unsigned(value.dtype):
            return None
        shape = extreme.step.result_types[0].shape
        kept = axes.other_axes(len(value.shape), worked)
        order = [kept.index(a) if a in kept else None for a in range(len(value.shape))]
        bound = moves.rearrange(moves.stretch(bound, shape), order, value.shape)
        each = apply(test, force(value), bound)
        return logic.flags(linear.total(violations(each, is_any), worked), is_any)

    def _steps(self, scatter: Step, base: Value, indices: Value, updates: Value) -> Value | None:
        """The running sum of a vector with updates added at the cuts, as in `repeat`, steps up at each."""
        view, count = axes.indexing(scatter), size_of(updates)
        if len(base.shape) > 1 or size_of(indices) != count or not dtypes.is_numeric(base.dtype):
            return None
        places, shape = force(moves.reshape(indices, (count,))), (*base.shape, count)
        if not self._reads_cuts(places) or places.values.min() < 0 or dtypes.is_bool(base.dtype):
            return None
        if view.clamps:
            places = places.holding(np.minimum(places.values, shape[0] - 1))
        rows = plain(np.broadcast_to(np.arange(shape[0])[:, None], shape))
        if (is_past := self._compare("le", moves.stretch(places, shape), rows)) is None:
            return None
        added = moves.stretch(moves.reshape(updates, (count,)), shape)
        steps = logic.select(is_past, filled(0, base.dtype, shape), added)
        return linear.add(running_sum(number(base), 0), linear.total(number(steps), [1]))

    def apply(self, step: Step, values: list[Value]) -> Sequence[Value]:
        found: Value | None = None
        shapes = [kind.shape for kind in step.result_types]
        if all(map(size_of, values)):
            if step.name in COMPARISONS:
                found = self._compare(step.name, *(moves.stretch(x, shapes[0]) for x in values))
            elif step.name == "select_n":
                found = self._guard(*(moves.stretch(x, shapes[0]) for x in values))
            elif step.name in ("add", "sub"):
                values = self._without_growth(values)
        results = super().apply(step, values) if found is None else [found]
        for result in (x for x in results if x is not None):  # A scan gives None for what is not used.
            self.cuts.forms.attach(result)
        # Merged with a traced term, what a known table rules out could no longer show an order.
        return [as_sum(x) if self._reads_cuts(x) and (x.values == -np.inf).any() else x for x in results]

    def _reads_cuts(self, value: Value) -> TypeGuard[Table]:
        """Whether it is a known table, each element of which reads at most one possible cut."""
        if not (isinstance(value, Table) and value.known and len(value.slots) == 1):
            return False
        return all(i < 0 or i in self.cuts.forms.of for i in np.unique(value.slots[0].ids).tolist())

    def _without_growth(self, values: list[Value]) -> list[Value]:
        """Keep `t - cut` from becoming a table of all rows by all states."""
        if any(is_data(x) and x.values.size >= MIN_THRESHOLDS for x in values):
            return [as_sum(x) if self._reads_cuts(x) else x for x in values]
        return values

    def _guard(self, which: Value, *cases: Value) -> Value | None:
        """Keep a guard apart from its value where either is traced, so that the other can show an order."""
        if len(cases) != 2 or not isinstance(which, Table):
            return None
        for passes, case in enumerate(cases):
            if not is_all(cases[1 - passes], -np.inf):
                continue
            is_traced = isinstance(case, Table) and not case.known
            if (self._reads_cuts(which) and is_traced) or (not which.known and isinstance(case, Sum)):
                flags = apply(cast_to(np.dtype(bool)), which)
                return logic.guarded(number(case), violations(flags, negated=not passes))
        return None

    def _compare(self, name: str, left: Value, right: Value) -> Table | None:
        if is_data(left):
            name, left, right = _MIRRORED[name], right, left
        if name in ("eq", "ne"):
            above = self._compare("ge", left, right)
            if above is None or (below := self._compare("le", left, right)) is None:
                return None
            return apply(AND, above, below) if name == "eq" else apply(NOT, apply(AND, above, below))
        forms, test, shape = self.cuts.forms, _TESTS[name], left.shape
        if not is_data(right):
            difference = self._difference(left, right)
            return difference and apply(_test(name), self.cuts.implied(difference), filled(0, int, shape))
        probed = forms.probed(left) if isinstance(left, Sum) else None
        if probed is not None and (found := forms.split(probed, shape)) is not None:
            return self._thresholds(test, found[0], found[1].spread(), right.spread())
        if right.values.size < MIN_THRESHOLDS:
            return None
        return self._thresholds(test, force(left), np.zeros((), left.dtype), right.spread())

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
        columns = columns_at(table, grid(table.shape), len(table.shape))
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
        if not is_data(keys) or is_data(edges):
            return None
        # The edges' own axis goes last, after the keys' axes.
        rank, size, axis = len(edges.shape), edges.shape[search.axis], search.axis
        others, extra = [a for a in range(rank) if a != axis], len(keys.shape) - search.batch_axes
        shape = (*kind.shape, size)
        lined, places = moves.rearrange(edges, [axis, *others]), np.arange(size)
        steps = self._difference(moves.rows(lined, places), moves.rows(lined, np.maximum(places - 1, 0)))
        if steps is None or self.cuts.can_be_negative(steps):
            return None
        batch, unshared = range(search.batch_axes), [None] * (len(others) - search.batch_axes)
        flags = self._compare(
            "le" if search.from_right else "lt",
            moves.rearrange(edges, [*others, *[None] * extra, axis], shape),
            moves.rearrange(keys, [*batch, *unshared, *range(len(batch), len(keys.shape)), None], shape),
        )
        return flags and linear.total(apply(cast_to(kind.dtype), flags), [len(kind.shape)])


def _test(name: str) -> Elementwise:
    return Elementwise(_TESTS[name], getattr(jnp, _TESTS[name].__name__))


def _resolved(value: Value | _Deferred) -> Value:
    return value.result() if isinstance(value, _Deferred) else value
