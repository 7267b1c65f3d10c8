"""Dot products, convolutions and triangular solves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array, Shape, along, broadcast, contract, grid, is_known
from sumout._discover import folds, linear, logic, moves
from sumout._discover.align import apply, choose, level_axes, widen
from sumout._discover.lazy import Number, Value, force, is_data, number, reads_variables, violations
from sumout._discover.rebind import Function, along_core
from sumout._discover.rules.indexing import padded
from sumout._discover.slots import common_layout
from sumout._discover.sparsity import not_finite, note_shortcut, zeros_of
from sumout._discover.table import Table, Zeros, filled, plain, require_room, tidy
from sumout._ir.axes import Convolution, Dot
from sumout._ir.elementwise import AND, EQUAL, MULTIPLY

# Skipping a smaller share of the products than this does not repay gathering the rest at run time.
_MIN_SKIPPED = 0.25


def dot(left: Value, right: Value, view: Dot, dtype: Any) -> Value:
    sizes = [
        left.shape[a] if a is not None else right.shape[b or 0]
        for a, b in zip(view.left, view.right, strict=True)
    ]
    first, second = (
        moves.rearrange(number(linear.cast(value, dtype)), order, tuple(sizes))
        for value, order in ((left, view.left), (right, view.right))
    )
    if dtypes.is_bool(dtype):
        both = violations(apply(AND, force(first), force(second)), negated=True)
        return logic.flags(linear.total(both, range(len(sizes) - view.count, len(sizes))), negated=True)
    return inner(first, second, view.count)


def inner(left: Number, right: Number, count: int) -> Number:
    """The product of values of one shape, summed along the last `count` axes."""
    ndim = len(left.shape)
    axes = list(range(ndim - count, ndim))
    if not axes:
        return linear.multiply(left, right)
    lazy, other = sorted((left, right), key=lambda x: (isinstance(x, Table), -x.width))
    factor = force(other)
    if lazy is other:
        lazy = factor
    if isinstance(lazy, Table):
        level = level_axes([lazy, factor], axes)
        if level and (len(level) == count or reads_variables(factor)):
            return linear.total(_contracted(lazy, factor, level), axes)
        if (zeros := _worth_skipping(lazy, factor)) is not None:
            return _sparse(lazy, factor, zeros, count)
        if factor.slots:
            return linear.total(apply(MULTIPLY, lazy, factor), axes)

    def build(table: Table) -> Table:
        if (zeros := _worth_skipping(table, factor)) is not None and zeros.where.mean() >= _MIN_SKIPPED:
            return force(inner(table, factor, count))
        if folds.can_fold(table) and factor.known:
            return force(linear.total(apply(MULTIPLY, table, factor), axes))
        return moves.rearrange(_contracted(table, factor, axes), range(ndim - count))

    return linear.forced_as(linear.total(linear.scaled(lazy, factor), axes), [lazy], build)


def _contracted(left: Table, right: Table, axes: Sequence[int]) -> Table:
    """A true dot product in each state. The contracted axes stay, at size 1."""
    tables = [widen(left, axes), widen(right, axes)]
    layout = common_layout(tables)
    layout = layout._replace(
        runs=tuple(range(n) if a in axes else layout.runs[a] for a, n in enumerate(left.shape))
    )
    result = layout._replace(
        shape=tuple(1 if axis in axes else size for axis, size in enumerate(left.shape)),
        runs=tuple(range(1) if axis in axes else runs for axis, runs in enumerate(layout.runs)),
    )
    require_room(result.slots, result.entries)
    first, second = layout.values(tables)
    lead = len(layout.slots)
    full = [left.shape[a - lead] if a - lead in axes else size for a, size in enumerate(first.shape)]
    return tidy(result.table(contract(broadcast(first, full), second, result.sizes)))


def _worth_skipping(table: Table, factor: Table) -> Zeros | None:
    zeros = None if factor.slots or not table.slots else zeros_of(factor)
    if zeros is None or not (table.known or zeros.where.mean() >= _MIN_SKIPPED):
        return None
    return zeros if table.slots[0].graph.shortcuts or (table.known and factor.known) else None


def _sparse(table: Table, factor: Table, zeros: Zeros, count: int) -> Number:
    """Skip the factor's zeros, so that each result reads only the variables that count for it."""
    shape, (always, sometimes) = table.shape[:-count], not_finite(table)
    needed = ~zeros.where | sometimes.spread() if sometimes.known else ~zeros.where
    where = np.nonzero(np.broadcast_to(needed, table.shape))
    targets = np.asarray(np.ravel_multi_index(where[:-count], shape)) if shape else np.zeros_like(where[0])

    def kept(*tables: Table) -> Number:
        if not len(targets):
            return filled(0, tables[0].dtype, shape)
        picked = [moves.pick(x, where, targets.shape) for x in tables]
        terms = picked[0] if len(picked) == 1 else apply(MULTIPLY, *picked)
        return linear.route(terms, np.arange(len(targets)), targets, shape)

    result = kept(table, factor)
    if not dtypes.is_inexact(table.dtype):
        return result
    nan, zero = (filled(x, table.dtype, shape) for x in (np.nan, 0))
    if not is_known(zeros.failed) or zeros.failed:
        note_shortcut(table, zeros.failed)
        result = linear.add(choose(moves.stretch(plain(zeros.failed), shape), zero, nan), result)
    if not sometimes.known:
        note_shortcut(table, sometimes.values)
        always = always.holding(always.values | sometimes.values)
    if always.is_all(False):
        return result
    # A skipped product of zero with an infinity or a NaN would have made its own result NaN.
    flags = always.holding(always.values.astype(np.int32))
    every = force(linear.total(flags, range(len(shape), len(table.shape))))
    return linear.add(choose(apply(EQUAL, every, force(kept(flags))), nan, zero), result)


def solve(function: Function, matrix: Table, sides: Table, axis: int) -> Table:
    """Each right-hand side along `axis` is solved apart. `vmap` puts rows there that share a matrix."""
    last = len(sides.shape) - 1
    order = [*range(last - 1), axis, 2 * last - 1 - axis]  # its own inverse
    sides = moves.rearrange(sides, order)
    shape = (*sides.shape[:-1], *matrix.shape[-2:])
    matrix = moves.rearrange(matrix, [*range(last - 1), None, last - 1, last], shape)

    def by_row(matrices: Array, rows: Array) -> list[Array]:
        return [function(matrices[..., 0, :, :], rows.transpose(order))[0].transpose(order)]

    lanes = tuple(range(last))
    return moves.rearrange(along_core(by_row, [matrix, sides], lanes, lanes)[0], order)


def patches(operand: Value, fill: Any, positions: Sequence[np.ndarray]) -> Value:
    """Windows of the operand, as (*results, *window) from positions of (result, window) for each axis."""
    count = len(positions)
    shape = (*(p.shape[0] for p in positions), *(p.shape[1] for p in positions))
    laid = [_laid(position, axis, count + axis, shape) for axis, position in enumerate(positions)]
    return padded(operand, filled(fill, operand.dtype, ()), laid, shape)


def _laid(positions: np.ndarray, first: int, second: int, shape: Shape) -> np.ndarray:
    return positions.reshape([size if axis in (first, second) else 1 for axis, size in enumerate(shape)])


def convolve(signal: Value, kernel: Value, view: Convolution, dtype: Any) -> Number:
    """A product of windows and filters, over axes (batch, out, *space, in, *window)."""
    signal, kernel = moves.rearrange(signal, view.signal), moves.rearrange(kernel, view.kernel)
    (outputs, inputs, *window), count = kernel.shape, len(view.positions)
    batch = signal.shape[0] // view.batch_groups
    shape = (batch, outputs, *(p.shape[0] for p in view.positions), inputs, *window)
    at = grid(shape)

    def group(groups: int, size: int) -> Any:
        return along(np.arange(outputs) // (outputs // groups) * size, 1, len(shape)) if groups > 1 else 0

    where = [at[0] + group(view.batch_groups, batch), at[2 + count] + group(view.feature_groups, inputs)]
    where += [_laid(position, 2 + i, 3 + count + i, shape) for i, position in enumerate(view.positions)]
    windows = padded(linear.cast(signal, dtype), filled(0, dtype, ()), where, shape)
    filters = moves.rearrange(
        linear.cast(kernel, dtype), [None, 0, *[None] * count, *range(1, 2 + count)], shape
    )
    if reads_variables(kernel) or (is_data(kernel) and not not_finite(kernel)[0].is_all(False)):
        # A convolution skips its padding, so an infinity in the kernel must not meet those zeros.
        inside = padded(filled(True, bool, signal.shape), filled(False, bool, ()), where, shape)
        filters = logic.select(inside, filled(0, dtype, shape), filters)
    result = inner(number(windows), number(filters), 1 + count)
    return moves.rearrange(result, np.argsort(view.result).tolist())
