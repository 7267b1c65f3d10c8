"""Move the elements of any value. A Sum or an All stays lazy, and a table goes to `movement`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sumout import dtypes
from sumout._base.arrays import Shape, grid
from sumout._discover import movement
from sumout._discover.lazy import All, Demand, Number, Part, Sum, Value, force, number, sum_of, violations
from sumout._discover.movement import Coordinates, unravel
from sumout._discover.table import Table
from sumout._ir.axes import reshape_coordinates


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

    return sum_of(value, [Part(value, pull)], move, shape)


def pick[V: Value](value: V, coordinates: Coordinates, shape: Shape) -> V:
    """The elements at these coordinates, one array for each axis, which broadcast to `shape`."""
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
    positions = np.asarray(positions)
    shape = (*positions.shape, *value.shape[1:])
    first = positions.reshape(positions.shape + (1,) * (len(value.shape) - 1))
    return pick(value, [first, *grid(shape)[positions.ndim :]], shape)


def join(values: Sequence[Value], axis: int) -> Any:
    """Concatenate. Tables give a table, and numbers a number."""
    values = [value for value in values if value.shape[axis]]
    lazy = next((value for value in values if isinstance(value, All)), None)
    if lazy is not None and dtypes.is_bool(lazy.dtype):
        return All(join([violations(value, lazy.negated) for value in values], axis), lazy.negated)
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

    return sum_of(
        terms[0], list(map(part, terms, starts)), lambda *tables: movement.join(tables, axis), shape
    )


def stack[V: Value](values: Sequence[V]) -> V:
    """Along a new first axis."""
    return join([stretch(value, (1, *value.shape)) for value in values], 0)


def prepended[V: Value](first: V, *later: V) -> V:
    """One row, and then the rows of the later values."""
    return join([stretch(first, (1, *first.shape)), *later], 0)
