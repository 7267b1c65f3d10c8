"""Linear operations, which keep a Sum lazy and start one where a table would grow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Shape, grid, is_known
from sumout._base.labels import ragged_arange
from sumout._discover import folds, moves, sparsity
from sumout._discover.align import apply, choose, level_axes
from sumout._discover.lazy import (
    All,
    Demand,
    Number,
    Part,
    Sum,
    Value,
    force,
    magnitude,
    require_terms,
    size_of,
    sum_of,
)
from sumout._discover.movement import unravel
from sumout._discover.slots import common_layout
from sumout._discover.table import Table, filled, plain, tidy
from sumout._ir.axes import other_axes
from sumout._ir.elementwise import ADD, DIVIDE, EQUAL, MULTIPLY, NEGATE, STOP_GRADIENT, Elementwise, cast_to


def forced_as(value: Number, operands: Sequence[Number], build: Callable[..., Table]) -> Number:
    """The same value, with a cheaper way to force it."""
    return Sum(value.shape, value.dtype, [Part(value)], operands, build) if isinstance(value, Sum) else value


def grows(*values: Number) -> bool:
    """Whether combining these couples variables, or copies a table that many elements share."""
    tables = [value for value in values if isinstance(value, Table)]
    if len(tables) < len(values):
        return True
    if sum(len(table.slots) for table in tables) < 2:
        return False
    layout = common_layout(tables)
    return len(layout.slots) > 1 and layout.entries > max(table.values.size for table in tables)


def add(left: Number, right: Number) -> Number:
    """Here and below, the operands have one shape."""
    for zero, other in ((left, right), (right, left)):
        if isinstance(zero, Table) and zero.values.size == 1 and zero.is_all(0):
            return other
    if grows(left, right):
        return sum_of(left, [Part(left), Part(right)], lambda *tables: apply(ADD, *tables))
    return apply(ADD, force(left), force(right))


def subtract(left: Number, right: Number, op: Elementwise) -> Number:
    if not grows(left, right) or dtypes.is_unsigned(left.dtype):
        return apply(op, force(left), force(right))
    return sum_of(left, [Part(left), _negated(right)], lambda *tables: apply(op, *tables))


def _negated(value: Number) -> Part:
    minus_one = filled(-1, value.dtype, value.shape)
    return Part(value, lambda demand: demand.times(minus_one), scale=minus_one)


def negate(value: Number) -> Number:
    if isinstance(value, Table) or dtypes.is_unsigned(value.dtype):
        return apply(NEGATE, force(value))
    return sum_of(value, [_negated(value)], lambda table: apply(NEGATE, table))


def scaled(value: Number, scale: Table, op: Elementwise = MULTIPLY) -> Number:
    """The lazy product or quotient. An infinite factor does not distribute over a sum."""

    def build(table: Table) -> Table:
        return apply(op, table, scale)

    result = sum_of(value, [Part(value, lambda demand: demand.times(scale, op), scale=scale)], build)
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
    return forced_as(chosen(flags, [whole, result]) if distributes.any() else whole, [value], build)


def multiply(left: Number, right: Number) -> Number:
    if isinstance(left, Sum) or isinstance(right, Sum):
        lazy, other = sorted((left, right), key=lambda x: (isinstance(x, Table), -x.width))
        return apply(MULTIPLY, force(lazy), force(other)) if lazy is other else scaled(lazy, force(other))
    return sparsity.product(left, right)


def divide(left: Number, right: Number, op: Elementwise) -> Number:
    if isinstance(left, Sum) and dtypes.is_inexact(left.dtype):
        return scaled(left, force(right), DIVIDE)
    return apply(op, force(left), force(right))


def stop_gradient(value: Number) -> Number:
    if isinstance(value, Table):
        return apply(STOP_GRADIENT, value)
    part = Part(value, lambda demand: demand.used(frozen=True))
    return sum_of(value, [part], lambda table: apply(STOP_GRADIENT, table))


def cast(value: Value, dtype: Any, op: Elementwise | None = None) -> Value:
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
                check = moves.stretch(plain(jnp.where(fits, 0, jnp.nan).astype(dtype)), value.shape)
                return forced_as(add(result, check), [result], lambda table: table)
    return apply(op, force(value))


def chosen(chooser: Table, terms: Sequence[Number]) -> Number:
    """At each element, the term that the chooser picks: the sum of all, each behind a mask."""
    if not grows(chooser, *terms):
        return choose(chooser, *map(force, terms))

    def part(i: int, term: Number) -> Part:
        own = filled(i, chooser.dtype, chooser.shape)
        return Part(term, lambda demand: demand.where(apply(EQUAL, chooser, own)))

    result = sum_of(
        terms[0], [part(*pair) for pair in enumerate(terms)], lambda *tables: choose(chooser, *tables)
    )
    result.width, result.is_linear = result.width + chooser.width, not chooser.slots
    return result


def total(value: Number, axes: Sequence[int]) -> Number:
    """Sum along axes, which go."""
    kept = other_axes(len(value.shape), axes)
    if isinstance(value, Table):
        value = folds.sum_level(value, level_axes([value], axes))
    axes = [axis for axis in axes if value.shape[axis] > 1]
    if not axes:
        return moves.rearrange(value, kept)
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
        return folds.summed(table, sources(targets), np.repeat(targets, count), shape)

    return sum_of(term, [Part(term, pull, count)], build, shape)


def route(value: Number, sources: np.ndarray, targets: np.ndarray, shape: Shape) -> Number:
    """Zeros of `shape`, with the flat elements `sources` added at the flat `targets`."""
    if not len(sources):
        return filled(0, value.dtype, shape)
    if isinstance(value, Table) and not value.slots:
        return folds.summed(value, sources, targets, shape)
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
