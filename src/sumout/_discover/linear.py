"""Operations that keep a Sum or an All lazy, and that start one where a table would grow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Shape, is_known, ragged_arange
from sumout._discover import folds, movement, sparsity
from sumout._discover.align import apply, choose, level_axes
from sumout._discover.lazy import (
    All,
    Demand,
    Part,
    Sum,
    Value,
    force,
    is_count,
    magnitude,
    require_terms,
    size_of,
)
from sumout._discover.movement import Coordinates, grid, unravel
from sumout._discover.slots import common_layout
from sumout._discover.table import Table, filled, plain, tidy
from sumout._ir.axes import other_axes, reshape_coordinates
from sumout._ir.elementwise import (
    ADD,
    AND,
    DIVIDE,
    EQUAL,
    MULTIPLY,
    NEGATE,
    NOT,
    SELECT,
    STOP_GRADIENT,
    Op,
    cast_to,
)

type Number = Table | Sum

_COUNT = np.dtype(np.int32)


def number(value: Value) -> Number:
    return force(value) if isinstance(value, All) else value


def _sum(like: Value, parts: Sequence[Part], build: Callable[..., Table], shape: Shape | None = None) -> Sum:
    return Sum(like.shape if shape is None else shape, like.dtype, parts, [p.value for p in parts], build)


def forced_as(value: Number, operands: Sequence[Number], build: Callable[..., Table]) -> Number:
    """The same value, with a cheaper way to force it."""
    return Sum(value.shape, value.dtype, [Part(value)], operands, build) if isinstance(value, Sum) else value


def _grows(*values: Number) -> bool:
    """Whether combining these couples variables, or copies a table that many elements share."""
    tables = [value for value in values if isinstance(value, Table)]
    if len(tables) < len(values):
        return True
    if sum(len(table.slots) for table in tables) < 2:
        return False
    layout = common_layout(tables)
    return len(layout.slots) > 1 and layout.entries > max(table.values.size for table in tables)


# Movement


def _moved(
    value: Value, shape: Shape, move: Callable[[Table], Table], find: Callable[[], Coordinates]
) -> Any:
    if isinstance(value, All):
        return replace(value, violations=_moved(value.violations, shape, move, find))
    if isinstance(value, Table):
        return move(value)

    def pull(demand: Demand) -> Demand:
        where, flat = unravel(demand.elements, shape), np.zeros(len(demand.elements), int)
        for size, positions in zip(value.shape, find(), strict=True):
            flat = flat * size + np.broadcast_to(positions, shape)[tuple(where)]
        return demand.at(flat)

    return _sum(value, [Part(value, pull)], move, shape)


def pick[V: Value](value: V, coordinates: Coordinates, shape: Shape) -> V:
    return _moved(value, shape, lambda table: movement.pick(table, coordinates, shape), lambda: coordinates)


def rearrange[V: Value](value: V, axes: Sequence[int | None], shape: Shape | None = None) -> V:
    """Result axis `i` is `axes[i]`, or new. Axes of size 1 may be left out or stretched."""
    result = tuple(1 if axis is None else value.shape[axis] for axis in axes) if shape is None else shape
    if result == value.shape and list(axes) == list(range(len(result))):
        return value

    def find() -> Coordinates:
        own, origin = grid(result), np.zeros((1,) * len(result), int)
        return [own[axes.index(axis)] if size > 1 else origin for axis, size in enumerate(value.shape)]

    return _moved(value, result, lambda table: movement.rearrange(table, axes, result), find)


def stretch[V: Value](value: V, shape: Shape) -> V:
    """Broadcast as NumPy does."""
    return rearrange(value, [*[None] * (len(shape) - len(value.shape)), *range(len(value.shape))], shape)


def reshape[V: Value](value: V, shape: Shape) -> V:
    return pick(value, reshape_coordinates(value.shape, shape), shape)


def rows[V: Value](value: V, positions: np.ndarray | int) -> V:
    """`value[positions]`."""
    return pick(value, *movement.row_coordinates(value.shape, positions))


def join(values: Sequence[Value], axis: int) -> Value:
    values = [value for value in values if value.shape[axis]]
    lazy = next((value for value in values if isinstance(value, All)), None)
    if lazy is not None and dtypes.is_bool(lazy.dtype):
        return All(number(join([violations(value, lazy.negated) for value in values], axis)), lazy.negated)
    terms = [number(value) for value in values]
    if not any(isinstance(term, Sum) for term in terms):
        return movement.join([force(term) for term in terms], axis)
    starts = np.cumsum([0, *(term.shape[axis] for term in terms)]).tolist()
    shape = (*terms[0].shape[:axis], starts[-1], *terms[0].shape[axis + 1 :])

    def part(term: Number, start: int) -> Part:
        def pull(demand: Demand) -> Demand:
            position = unravel(demand.elements, shape)[axis] - start
            demand = demand.only((position >= 0) & (position < term.shape[axis]))
            where = list(unravel(demand.elements, shape))
            where[axis] = where[axis] - start
            return demand.at(np.ravel_multi_index(where, term.shape))

        return Part(term, pull)

    return _sum(terms[0], list(map(part, terms, starts)), lambda *tables: movement.join(tables, axis), shape)


# Arithmetic on values of one shape


def add(left: Number, right: Number) -> Number:
    for zero, other in ((left, right), (right, left)):
        if isinstance(zero, Table) and zero.values.size == 1 and zero.is_all(0):
            return other
    if _grows(left, right):
        return _sum(left, [Part(left), Part(right)], lambda *tables: apply(ADD, *tables))
    return apply(ADD, force(left), force(right))


def subtract(left: Number, right: Number, op: Op) -> Number:
    if not _grows(left, right) or dtypes.is_unsigned(left.dtype):
        return apply(op, force(left), force(right))
    return _sum(left, [Part(left), _negated(right)], lambda *tables: apply(op, *tables))


def _negated(value: Number) -> Part:
    minus_one = filled(-1, value.dtype, value.shape)
    return Part(value, lambda demand: demand.times(minus_one), scale=minus_one)


def negate(value: Number) -> Number:
    if isinstance(value, Table) or dtypes.is_unsigned(value.dtype):
        return apply(NEGATE, force(value))
    return _sum(value, [_negated(value)], lambda table: apply(NEGATE, table))


def scaled(value: Number, scale: Table, op: Op = MULTIPLY) -> Number:
    """The lazy product or quotient. An infinite factor does not distribute over a sum."""

    def build(table: Table) -> Table:
        return apply(op, table, scale)

    result = _sum(value, [Part(value, lambda demand: demand.times(scale, op), scale=scale)], build)
    if not scale.known:
        if dtypes.is_inexact(scale.dtype):
            result.fails_at = abs(scale.values) == (np.inf if op is MULTIPLY else 0)
        return result
    distributes = np.isfinite(scale.values) & (op is MULTIPLY or scale.values != 0)
    if distributes.all():
        return result
    # The other elements are often masked later, as the mean of an empty group is, so forcing them waits.
    whole = Sum(value.shape, value.dtype, [], [value], build)
    flags = tidy(scale.holding(np.asarray(distributes)))
    return forced_as(number(select(flags, whole, result)), [value], build)


def multiply(left: Number, right: Number) -> Number:
    if isinstance(left, Sum) or isinstance(right, Sum):
        lazy, other = sorted((left, right), key=lambda x: (isinstance(x, Table), -x.width))
        return apply(MULTIPLY, force(lazy), force(other)) if lazy is other else scaled(lazy, force(other))
    return sparsity.product(left, right)


def divide(left: Number, right: Number, op: Op) -> Number:
    if isinstance(left, Sum) and dtypes.is_inexact(left.dtype):
        return scaled(left, force(right), DIVIDE)
    return apply(op, force(left), force(right))


def stop_gradient(value: Number) -> Number:
    if isinstance(value, Table):
        return apply(STOP_GRADIENT, value)
    part = Part(value, lambda demand: replace(demand, use=demand.use._replace(frozen=True)))
    return _sum(value, [part], lambda table: apply(STOP_GRADIENT, table))


def cast(value: Value, dtype: Any, op: Op | None = None) -> Value:
    """A Sum stays lazy only if the cast keeps its value, up to rounding, and nothing can have wrapped."""
    if value.dtype == dtype:
        return value
    if isinstance(value, All):
        return replace(value, dtype=dtype)
    op = op or cast_to(dtype)
    to_float = dtypes.is_floating(dtype) and dtype.itemsize >= 4
    is_signed = dtypes.is_integer(dtype) and not dtypes.is_unsigned(dtype)
    if isinstance(value, Sum):
        result = Sum(value.shape, dtype, [Part(value)], [value], lambda table: apply(op, table))
        if dtypes.is_floating(value.dtype) and dtypes.is_floating(dtype):
            return result
        if dtypes.is_integral(value.dtype) and (to_float or is_signed):
            limit = min(np.iinfo(own).max for own in (value.dtype, dtype) if dtypes.is_integral(own))
            fits = magnitude(value) <= float(limit)
            if is_known(fits):
                return result if fits else apply(op, force(value))
            if limit >= 2**31 - 1 and to_float:
                check = stretch(plain(jnp.where(fits, 0, jnp.nan).astype(dtype)), value.shape)
                return forced_as(add(result, check), [result], lambda table: table)
    return apply(op, force(value))


def select(which: Value, *cases: Value) -> Value:
    if isinstance(which, Table) and which.is_data and which.values.size == 1:
        return cases[int(np.clip(which.values.item(), 0, len(cases) - 1))]
    if not dtypes.is_numeric(cases[0].dtype) or dtypes.is_bool(cases[0].dtype):
        return _select_flags(force(which), cases)
    terms = [number(case) for case in cases]
    if len(terms) == 2 and (isinstance(which, All) or force(which).slots):
        for passes, term in enumerate(terms):
            other = terms[1 - passes]
            wide = not isinstance(which, Table) or _grows(which, term)
            if isinstance(other, Table) and (other.is_all(-np.inf) or other.is_all(np.inf)) and wide:
                broken = violations(cast(which, np.dtype(bool)), negated=not passes)
                is_energy = other.is_all(np.inf)
                return negate(guarded(negate(term), broken)) if is_energy else guarded(term, broken)
    chooser = force(which)
    terms = [_as_tested(term, chooser) for term in terms]
    if not _grows(chooser, *terms):
        return choose(chooser, *map(force, terms))

    def part(i: int, term: Number) -> Part:
        own = filled(i, chooser.dtype, chooser.shape)
        return Part(term, lambda demand: demand.where(apply(EQUAL, chooser, own)))

    result = _sum(
        terms[0], [part(*pair) for pair in enumerate(terms)], lambda *tables: choose(chooser, *tables)
    )
    result.width, result.is_linear = result.width + chooser.width, not chooser.slots
    return result


def _as_tested(case: Number, chooser: Table) -> Number:
    """A condition on all of a sparse product's variables may guard its NaNs, and ties them anyway."""
    dense = case.with_all_slots if isinstance(case, Table) else None
    return dense if dense and len(common_layout([chooser, dense]).slots) == len(chooser.slots) else case


def _select_flags(which: Table, cases: Sequence[Value]) -> Value:
    lazy = next((case for case in cases if isinstance(case, All)), None)
    if lazy is None:
        return choose(which, *map(force, cases))
    return All(number(select(which, *(violations(case, lazy.negated) for case in cases))), lazy.negated)


def guarded(value: Number, broken: Number) -> Sum:
    """`where(broken == 0, value, -inf)`."""

    def marked(**use: bool) -> Callable[[Demand], Demand]:
        return lambda demand: replace(demand, use=demand.use._replace(**use))

    def build(table: Table, counts: Table) -> Table:
        return apply(SELECT, force(All(counts)), filled(-np.inf, table.dtype, table.shape), table)

    parts = [Part(value, marked(guarded=True)), Part(broken, marked(violation=True))]
    return Sum(value.shape, value.dtype, parts, [value, broken], build, is_linear=False)


def reset(total: Number) -> Sum:
    """A total in which minus infinity replaces the terms before it, and so guards their NaNs."""
    result = guarded(total, filled(0, _COUNT, total.shape))

    def build(table: Table, _: Table) -> Table:
        if table.slots and not (table.known and np.isfinite(table.values).all()):
            sparsity.note_shortcut(table, jnp.isnan(table.values))
        return table

    result.build = build
    return result


# Logic


def violations(flags: Value, negated: bool = False) -> Number:
    """Counts that are zero where the flags are true, or, if negated, false."""
    if isinstance(flags, All) and flags.negated == negated:
        return flags.violations
    table = force(flags)
    return apply(cast_to(_COUNT), table if negated else apply(NOT, table))


def flags(counts: Number, negated: bool) -> Value:
    lazy = All(counts, negated)
    return lazy if isinstance(counts, Sum) else force(lazy)


def conjoin(left: Value, right: Value, negated: bool, op: Op = AND) -> Value:
    """`left & right`, or, if negated, `left | right`."""
    if isinstance(left, Table) and isinstance(right, Table) and not _grows(left, right):
        return apply(op, left, right)
    return flags(add(violations(left, negated), violations(right, negated)), negated)


def compare_with_zero(value: Value, is_equal: bool) -> All | None:
    """For flags, and for a count such as `(z[1:] < z[:-1]).sum()`, which is zero only if each term is."""
    if isinstance(value, All):
        return All(value.violations, value.negated != is_equal)
    if (
        isinstance(value, Sum)
        and is_count(value)
        and magnitude(value) <= min(np.iinfo(value.dtype).max, 2**30)
    ):
        return All(number(cast(value, _COUNT)), not is_equal)
    return None


def log_of_flags(value: All) -> Sum:
    return guarded(filled(0, value.dtype, value.shape), violations(cast(value, np.dtype(bool))))


def invert(value: Value) -> Value:
    return All(value.violations, not value.negated) if isinstance(value, All) else apply(NOT, force(value))


# Reductions


def total(value: Number, axes: Sequence[int]) -> Number:
    """Sum along axes, which go."""
    kept = other_axes(len(value.shape), axes)
    if isinstance(value, Table):
        value = movement.sum_level(value, level_axes([value], axes))
    axes = [axis for axis in axes if value.shape[axis] > 1]
    if not axes:
        return rearrange(value, kept)
    term, shape = value, tuple(value.shape[axis] for axis in kept)
    count = size_of(term) // math.prod(shape)

    def sources(elements: np.ndarray) -> np.ndarray:
        strides = [math.prod(term.shape[axis + 1 :]) for axis in range(len(term.shape))]
        first = sum(
            (i * strides[a] for i, a in zip(unravel(elements, shape), kept, strict=True)), 0 * elements
        )
        within = sum(
            i * strides[a] for i, a in zip(grid(tuple(term.shape[a] for a in axes)), axes, strict=True)
        )
        return (first[:, None] + np.ravel(within)).ravel()

    def pull(demand: Demand) -> Demand:
        require_terms(term, count * len(demand.elements))
        return demand.at(sources(demand.elements), np.repeat(np.arange(len(demand.elements)), count))

    def build(table: Table) -> Table:
        if level_axes([table], axes):
            return force(total(table, other_axes(len(table.shape), kept)))
        if folds.can_fold(table):
            return folds.fold(ADD, table, other_axes(len(table.shape), kept))
        require_terms(table, size_of(table))
        targets = np.arange(math.prod(shape))
        return movement.summed(table, sources(targets), np.repeat(targets, count), shape)

    return _sum(term, [Part(term, pull, count)], build, shape)


def route(value: Number, sources: np.ndarray, targets: np.ndarray, shape: Shape) -> Number:
    """Zeros of `shape`, with the flat elements `sources` added at the flat `targets`."""
    if not len(sources) or (isinstance(value, Table) and not value.slots):
        return movement.summed(
            force(value) if len(sources) else filled(0, value.dtype, ()), sources, targets, shape
        )
    counts = np.bincount(targets, minlength=math.prod(shape))

    def pull(demand: Demand) -> Demand:
        own, ordered = counts[demand.elements], sources[np.argsort(targets, kind="stable")]
        require_terms(value, int(own.sum()))
        found = np.repeat((np.cumsum(counts) - counts)[demand.elements], own) + ragged_arange(own)
        return demand.at(ordered[found], np.repeat(np.arange(len(own)), own))

    parts = [Part(value, pull, int(counts.max()))]
    if not counts.all():  # The zero of an empty group is NaN once it has an infinite weight.
        parts.append(
            Part(filled(0, value.dtype, shape), lambda demand: demand.only(counts[demand.elements] == 0))
        )
    return Sum(shape, value.dtype, parts, [value], lambda table: folds.summed(table, sources, targets, shape))
