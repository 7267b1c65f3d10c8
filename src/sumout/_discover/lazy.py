"""Values that stay unevaluated because they cross many variables: sums and conjunctions.

A Sum goes one of two ways. A non-linear consumer forces it, which replays its operations on tables. At
the root, a Demand travels back through it instead, and finds the tables that are added up.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array, Shape, concatenate, is_known
from sumout._discover.align import apply
from sumout._discover.hidden import hidden
from sumout._discover.movement import pick, pick_flat
from sumout._discover.table import Slot, Table, filled, plain, require_trackable
from sumout._ir.elementwise import AND, EQUAL, MULTIPLY, NOT, STOP_GRADIENT, Elementwise, cast_to
from sumout._ir.source import current_origin

_BOOL, COUNT = np.dtype(bool), np.dtype(np.int32)
_serial = itertools.count()


class Use(NamedTuple):
    """How a term counts. Under a guard its NaNs may be harmless; a violation rules its states out."""

    guarded: bool = False
    violation: bool = False
    frozen: bool = False  # under stop_gradient
    centred: bool = False  # only as its distance from a reference: see `cancellation`


@dataclass(frozen=True, eq=False)
class Demand:
    """The root includes `where(mask, weight * value[elements], 0)`. Elements are flat and may repeat.

    A weight is `mixed` where it is the total of weights of both signs, or of a zero. Apart, those would have
    made NaN of an infinity.
    """

    elements: np.ndarray
    dtype: Any
    weight: Table | None = None
    mask: Table | None = None
    use: Use = Use()  # noqa: RUF009
    mixed: Table | None = None

    @property
    def reads_variables(self) -> bool:
        return any(table is not None and table.slots for table in (self.weight, self.mask))

    def at(self, elements: np.ndarray, entries: np.ndarray | None = None) -> "Demand":
        """The same demand on other elements; `entries` says which old entry each comes from."""
        if entries is None:
            return replace(self, elements=elements)
        weight, mask, mixed = (
            None if x is None or not len(entries) else pick(x, [entries], entries.shape)
            for x in (self.weight, self.mask, self.mixed)
        )
        return Demand(elements, self.dtype, weight, mask, self.use, mixed)

    def only(self, wanted: np.ndarray) -> "Demand":
        return self if wanted.all() else self.at(self.elements[wanted], np.flatnonzero(wanted))

    def used(self, **use: bool) -> "Demand":
        """With some fields of its `use` changed."""
        return replace(self, use=self.use._replace(**use))

    def converted(self, table: Table) -> Table:
        """In the demand's dtype, and with no derivative if that is frozen."""
        table = table if table.dtype == self.dtype else apply(cast_to(self.dtype), table)
        return apply(STOP_GRADIENT, table) if self.use.frozen else table

    def times(self, table: Table, op: Elementwise = MULTIPLY) -> "Demand":
        """Multiply or divide by the elements of a table of the value's shape."""
        factor = self.converted(pick_flat(table, self.elements))
        if self.weight is None and op is MULTIPLY:
            return replace(self, weight=factor)
        return replace(self, weight=apply(op, self.weight or filled(1, self.dtype, factor.shape), factor))

    def where(self, condition: Table) -> "Demand":
        mask = pick_flat(condition, self.elements)
        if mask.is_data:
            return self.only(mask.dense())
        result = replace(self, mask=mask if self.mask is None else apply(AND, self.mask, mask))
        if mask.known:
            possible = mask.values.any(mask.state_axes)
            return result.only(mask.without_slots(possible).dense())
        return result


def combined(demands: Sequence[Demand], elements: np.ndarray, added: Callable[[Array], Array]) -> Demand:
    """One demand in place of several that read no variable.

    `added` takes a value for each of their entries, end to end, and gives a total for each of the `elements`.
    """
    first = demands[0]

    def entries(field: str, default: Any) -> Array:
        tables = [
            getattr(x, field) or filled(default, np.result_type(default), x.elements.shape) for x in demands
        ]
        return concatenate([table.dense() for table in tables], 0)

    weights, wanted = entries("weight", np.ones((), first.dtype)), entries("mask", True)
    is_masked = any(demand.mask is not None for demand in demands)
    xp = np if is_known(weights) and is_known(wanted) else jnp
    with np.errstate(all="ignore"):
        weight = plain(added(xp.where(wanted, weights, 0) if is_masked else weights))
    counts, mixed = added(wanted.astype(np.int32)), None
    weight_count = sum(1 if x.weight is None else x.weight.values.size for x in demands)
    if weight_count > 1 or first.mixed is not None:
        signs = (weights > 0).astype(np.int32) - (weights < 0)
        mixed = plain(abs(added(signs * (wanted & ~entries("mixed", False)))) < counts)
    return Demand(
        elements,
        first.dtype,
        None if weight.is_all(1) else weight,
        plain(counts > 0) if is_masked else None,
        first.use,
        None if mixed is None or mixed.is_all(False) else mixed,
    )


class Part(NamedTuple):
    """One linear contribution to a Sum. Each element takes at most `fan_in` of the value's, times `scale`."""

    value: "Table | Sum"
    pull: Callable[[Demand], Demand] = lambda demand: demand
    fan_in: int = 1
    scale: Table | None = None


@dataclass(eq=False)
class Sum:
    """An array that is a linear function of tables. Demands follow its `parts`; forcing it calls `build`."""

    shape: Shape
    dtype: Any
    parts: Sequence[Part]  # with none, a demand forces it
    operands: Sequence["Table | Sum"]
    build: Callable[..., Table]  # of the forced operands
    forced: Table | None = None
    is_linear: bool = True  # in its parts, with weights that read no variable, and `build` is that function
    fails_at: Array | None = None  # where a traced scale is infinite, and so does not distribute
    origin: Any = field(default_factory=current_origin)
    serial: int = field(default_factory=lambda: next(_serial))
    width: float = field(init=False)  # a bound on that of the forced table

    def __post_init__(self) -> None:
        widths = (p.fan_in * (p.value.width + (p.scale.width if p.scale else 0)) for p in self.parts)
        self.width = min(sum(widths), 1e100)


@dataclass(eq=False)
class All:
    """True where the count of violations is zero; or, if negated, where it is not."""

    violations: "Table | Sum"
    negated: bool = False
    dtype: Any = _BOOL  # a branch index, say, is an All of integers

    @property
    def shape(self) -> Shape:
        return self.violations.shape


type Number = Table | Sum
type Value = Table | Sum | All


def sum_of(
    like: Value, parts: Sequence[Part], build: Callable[..., Table], shape: Shape | None = None
) -> Sum:
    """A Sum whose operands are its parts' values."""
    return Sum(like.shape if shape is None else shape, like.dtype, parts, [p.value for p in parts], build)


def as_sum(table: Table) -> Sum:
    """As a Sum, it is merged with nothing unless it is forced."""
    return sum_of(table, [Part(table)], lambda forced: forced)


def _added(node: Sum) -> list[Number]:
    return [part.value for part in node.parts]


def in_order(root: Sum, below: Callable[[Sum], Sequence[Number]] = _added) -> Iterator[Sum]:
    """The Sums under the root, each after those that it is made from. No recursion: loops make deep ones."""
    seen, waiting = {root}, [root]
    while waiting:
        for value in below(waiting.pop()):
            if isinstance(value, Sum) and value not in seen:
                seen.add(value)
                waiting.append(value)
    return iter(sorted(seen, key=lambda node: node.serial))


def force(value: Value) -> Table:
    """One table, as wide as it takes. Raises IntractableError past the budget."""
    if isinstance(value, All):
        counts = force(value.violations)
        holds = apply(EQUAL, counts, filled(0, counts.dtype, counts.shape))
        holds = apply(NOT, holds) if value.negated else holds
        return holds if value.dtype == _BOOL else apply(cast_to(value.dtype), holds)
    if isinstance(value, Table):
        return value
    if value.forced is None:
        for node in in_order(value, lambda node: node.operands if node.forced is None else ()):
            node.forced = node.forced or hidden(node.build(*map(force, node.operands)))
    return value.forced  # type: ignore[return-value]


def number(value: Value) -> Number:
    return force(value) if isinstance(value, All) else value


def violations(flags: Value, negated: bool = False) -> Number:
    """Counts that are zero where the flags are true, or, if negated, false."""
    if isinstance(flags, All) and flags.negated == negated:
        return flags.violations
    table = force(flags)
    return apply(cast_to(COUNT), table if negated else apply(NOT, table))


def magnitude(value: Sum) -> Any:
    """A bound on an integer Sum's absolute value if nothing wrapped. It is traced if a term is."""
    bounds: dict[Table | Sum, Any] = {}

    def bound(term: Table | Sum) -> Any:
        if isinstance(term, Table) and term not in bounds:
            bounds[term] = abs(term.values.astype(float if term.known else dtypes.default_float())).max()
        return bounds[term]

    for node in in_order(value):
        bounds[node] = sum(p.fan_in * bound(p.value) * (bound(p.scale) if p.scale else 1) for p in node.parts)
    return bounds[value]


def is_count(value: Sum) -> bool:
    """Whether it only adds up known integers, none of them negative."""
    if not dtypes.is_integer(value.dtype):
        return False
    return all(
        part.scale is None
        and (isinstance(term := part.value, Sum) or (term.known and term.values.min() >= 0))
        for node in in_order(value)
        for part in node.parts
    )


def require_terms(value: Value, count: int) -> None:
    """Refuse, before allocating, to expand a value into more terms than can be tracked."""
    if count > 2**20:
        require_trackable(slots_under(value), count)


def slots_under(value: Value) -> list[Slot]:
    return [slot for table in tables_under(value) for slot in table.slots]


def is_known_throughout(value: Value) -> bool:
    """Whether none of the tables that it adds up depends on the parameters. A weight still may."""
    return all(table.known for table in tables_under(value))


def tables_under(value: Value) -> list[Table]:
    """All the tables that a value is made from."""
    value = value.violations if isinstance(value, All) else value

    def below(node: Sum) -> Sequence[Number]:
        return node.operands or _added(node)

    tables = (
        [value] if isinstance(value, Table) else [x for node in in_order(value, below) for x in below(node)]
    )
    return [x for x in tables if isinstance(x, Table)]


def is_data(value: object) -> TypeGuard[Table]:
    return isinstance(value, Table) and value.is_data


def is_all(value: object, constant: float) -> bool:
    return isinstance(value, Table) and value.is_all(constant)


def reads_variables(value: Value) -> bool:
    return not isinstance(value, Table) or bool(value.slots)


def size_of(value: Value) -> int:
    return math.prod(value.shape)
