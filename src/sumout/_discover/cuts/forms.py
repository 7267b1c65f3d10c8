"""Hidden variables for sums and differences of cuts, such as gaps and running totals."""

import math
import weakref
from collections.abc import Mapping

import numpy as np

from sumout import dtypes
from sumout._base.arrays import along, shrink
from sumout._base.labels import unique_rows
from sumout._discover.align import apply
from sumout._discover.lazy import Number, Sum, Value, in_order, size_of
from sumout._discover.table import Slot, Table, plain, tidy, whole
from sumout._graph.builder import GraphBuilder
from sumout._graph.variables import Block, Variables
from sumout._ir.elementwise import ADD, cast_to

# Variables in order, with coefficients that have no common factor and of which the last is positive.
type Form = tuple[tuple[int, int], ...]

# Past this many entries, a table is not searched for a form, and no form's table is made.
_MAX_ENTRIES = 2**24
# An array with more elements than this for each variable is a broadcast, and is forced from its operands.
_ELEMENTS_PER_VARIABLE = 4


class Forms:
    """Finds the forms in the values that read only the variables in `lows`, which has their least values.

    `of` and `lows` gain each form's variable. Once it `is_closed`, no new form gets one.
    """

    def __init__(self, graph: GraphBuilder, lows: Mapping[int, int]) -> None:
        self.graph, self.lows, self.given = graph, dict(lows), np.array(list(lows))
        self.of: dict[int, Form] = {variable: ((variable, 1),) for variable in lows}
        self.variable = {form: variable for variable, form in self.of.items()}
        self.is_closed = False
        self._base = np.array(list(lows.values()))
        self._span = graph.variables.sizes[self.given] - 1
        # A linear function is found from its values at probes: all first states, then each variable one up.
        probes = GraphBuilder(Variables((Block("probe", 1 + len(lows), ()),)), graph.dtype)
        self._probe = Slot(np.zeros((), np.int32), 1 + len(lows), probes)
        self._probed: weakref.WeakKeyDictionary[Number, Table | None] = weakref.WeakKeyDictionary()

    def is_hidden(self, variable: int) -> bool:
        return len(self.of[variable]) > 1

    def attach(self, value: Value) -> None:
        """Have a Sum of forms give their variables if it is forced. It stays lazy for linear uses."""
        is_small = size_of(value) <= _ELEMENTS_PER_VARIABLE * len(self.given)
        if isinstance(value, Sum) and value.forced is None and is_small:
            probed = self.probed(value)
            if probed is not None and (found := self.split(probed, value.shape)) is not None:
                value.forced = apply(cast_to(value.dtype), apply(ADD, *found))

    def probed(self, value: Value) -> np.ndarray | None:
        """A linear function of whole numbers at each probe, along a new first axis; None for other values."""
        if not isinstance(value, Table | Sum):
            return None
        if isinstance(value, Sum):
            for node in in_order(value, lambda node: () if node in self._probed else _below(node)):
                self._at_probes(node)
        if (table := self._at_probes(value)) is None:
            return None
        values = table.spread().astype(np.int64)
        return values if table.slots else np.broadcast_to(values, (self._probe.size, *values.shape))

    def split(self, probed: np.ndarray, shape: tuple[int, ...]) -> tuple[Table, Table] | None:
        """A linear function as a table that reads one variable at each element, and data to add to it."""
        slopes = shrink(probed[1:] - probed[0])
        slopes = np.broadcast_to(slopes, (len(self.given), *slopes.shape[1:]))
        rows, which = unique_rows(slopes.reshape(len(slopes), -1).T)
        found = [self._multiple(row) for row in rows]
        if any(variable is None for variable, _ in found):
            return None
        ids, scales = (np.array(x)[which].reshape(slopes.shape[1:]) for x in zip(*found, strict=True))
        sizes = self.graph.variables.sizes[ids]
        if sizes.max() * ids.size > _MAX_ENTRIES:
            return None
        states = np.minimum(along(np.arange(sizes.max()), 0, 1 + ids.ndim), sizes - 1)
        slots = (Slot(shrink(ids.astype(np.int32)), len(states), self.graph),) if len(states) > 1 else ()
        at_first_state = probed[0] + (np.minimum(slopes, 0) * along(self._span, 0, slopes.ndim)).sum(0)
        at_first_state = np.where(scales < 0, at_first_state - scales * (sizes - 1), at_first_state)
        values = scales * states
        table = compact(values if slots else values[0], shape, slots)
        return table, plain(np.broadcast_to(at_first_state, shape))

    def _multiple(self, row: np.ndarray) -> tuple[int | None, int]:
        """The variable of which these coefficients give a multiple, or -1 for zeros; and that multiple."""
        used = np.flatnonzero(row)
        if not len(used):
            return -1, 0
        scale = math.gcd(*row[used].tolist()) * int(np.sign(row[used[-1]]))
        row = row // scale
        form = tuple(zip(self.given[used].tolist(), row[used].tolist(), strict=True))
        if form not in self.variable and not self.is_closed:
            size = 1 + int(abs(row) @ self._span)
            variable = self.variable[form] = int(self.graph.add_hidden(self._name(form), size, ()))
            self.of[variable] = form
            self.lows[variable] = int(row @ self._base + row.clip(max=0) @ self._span)
        return self.variable.get(form), scale

    def _name(self, form: Form) -> str:
        signs = {1: "+ ", -1: "- "}
        terms = [f"{signs.get(c, f'{c:+} ')}{self.graph.variables.name(v)}" for v, c in form]
        return " ".join(terms if len(terms) <= 3 else [terms[0], "+ ...", terms[-1]]).removeprefix("+ ")

    def _at_probes(self, value: Number) -> Table | None:
        if value not in self._probed:
            table = self._of_table(value) if isinstance(value, Table) else self._of_sum(value)
            self._probed[value] = table if table is not None and self._is_exact(table) else None
        return self._probed[value]

    def _of_sum(self, node: Sum) -> Table | None:
        scales = [part.scale for part in node.parts if part.scale is not None]
        if not (node.is_linear and node.parts and all(x.is_data and _is_whole(x.values) for x in scales)):
            return None
        if any(self._at_probes(x) is None for x in _below(node)):
            return None
        return node.build(*map(self._at_probes, node.operands))

    def _of_table(self, table: Table) -> Table | None:
        if not table.known or len(table.slots) > 1 or not _is_whole(table.values):
            return None
        if not table.slots:
            return table.holding(table.values)
        slot = table.slots[0]
        ids, which = np.unique(slot.ids, return_inverse=True)
        entries = max(slot.size, self._probe.size) * np.broadcast(table.spread()[0], slot.ids).size
        if entries > _MAX_ENTRIES or not all(i < 0 or i in self.of for i in ids.tolist()):
            return None
        values = table.spread().astype(np.int64)
        first, slope = values[0], values[1] - values[0]
        states = np.minimum(along(np.arange(slot.size), 0, values.ndim), slot.variables.sizes[slot.ids] - 1)
        if (values != first + slope * states).any():
            return None
        by_variable = np.stack([self._states_at_probes(i) for i in ids.tolist()], 1)
        states = by_variable[:, which.reshape(slot.ids.shape)]
        probe = self._probe._replace(ids=np.zeros((1,) * len(table.shape), np.int32))
        return compact((first + slope * states).astype(table.dtype), table.shape, (probe,))

    def _states_at_probes(self, variable: int) -> np.ndarray:
        row = np.zeros(len(self.given), np.int64)
        for member, coefficient in self.of.get(variable, ()):
            row[np.searchsorted(self.given, member)] = coefficient
        return np.append(0, row) - row.clip(max=0) @ self._span

    def _is_exact(self, table: Table) -> bool:
        """Whether the function that has these values at the probes never rounds or wraps."""
        if not table.known or not _is_whole(table.values):
            return False
        values = table.values.astype(float) if table.slots else table.values.astype(float)[None]
        bound = abs(values[0]) + np.tensordot(self._span[: len(values) - 1], abs(values[1:] - values[0]), 1)
        is_integer = dtypes.is_integer(table.dtype)
        limit = np.iinfo(table.dtype).max if is_integer else 2 ** np.finfo(table.dtype).nmant
        return bool(bound.max(initial=0) <= min(limit, 2**52))


def _below(node: Sum) -> list[Number]:
    return [*(part.value for part in node.parts), *node.operands]


def _is_whole(values: np.ndarray) -> bool:
    if dtypes.is_bool(values.dtype) or not dtypes.is_numpy_real(values.dtype):
        return False
    return dtypes.is_integer(values.dtype) or bool(
        ((abs(values) < 2.0**52) & (values == values.round())).all()
    )


def compact(values: np.ndarray, shape: tuple[int, ...], slots: tuple[Slot, ...]) -> Table:
    """The table of known values whose axes, after those of the slots, are whole or of size 1."""
    counts = values.shape[len(slots) :]
    runs = tuple(own if count == len(own) else (0,) for own, count in zip(whole(shape), counts, strict=True))
    return tidy(Table(np.asarray(values), shape, slots, runs))
