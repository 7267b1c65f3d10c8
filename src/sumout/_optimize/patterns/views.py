"""Where the entries of a table lie in an array that the table is made from.

A table has a row for each joint state and a column for each factor. Most steps move its entries so that a
position is an offset for the row plus an offset for the column. Nothing here is as large as the table.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Shape, along, shrink
from sumout._base.labels import members, numbered, ranks
from sumout._discover.rules import indexing
from sumout._discover.table import plain
from sumout._ir import axes
from sumout._ir.primitives import MOVES, READS, REARRANGING
from sumout._ir.program import Step

# A scatter that writes to one element more often than this is not followed.
_MAX_WRITES = 4


class Offsets(NamedTuple):
    """The integer `rows[i] + columns[j]` for each entry of a table."""

    rows: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True, eq=False)
class View:
    """Flat positions: `rows[i] + columns[j]`. The first column is 0; alone, it stands for all."""

    rows: np.ndarray
    columns: np.ndarray

    @staticmethod
    def of(rows: np.ndarray, columns: np.ndarray) -> "View":
        steps = columns - columns[0]
        return View(rows + columns[0], steps if steps.any() else steps[:1])

    @functools.cached_property
    def key(self) -> tuple[bytes, bytes]:
        return self.rows.tobytes(), self.columns.tobytes()

    @functools.cached_property
    def distinct(self) -> tuple["View", np.ndarray | None]:
        """With each row once, in order; and which of those each row is, unless that changes nothing."""
        if (self.rows[1:] > self.rows[:-1]).all():
            return self, None
        steps = self.rows - self.rows.min()
        first, which = numbered([steps // max(1, np.gcd.reduce(steps))])
        return View(self.rows[first], self.columns), which

    def coordinates(self, shape: Shape) -> list[Offsets] | None:
        """The position along each axis of the array; None if those are not offsets by row and column."""
        found = []
        for axis, size in enumerate(shape):
            stride = math.prod(shape[axis + 1 :])
            rows = self.rows // stride % size if size > 1 else np.zeros_like(self.rows)
            columns = (self.rows[0] + self.columns) // stride % size - rows[0]
            if rows.min() + columns.min() < 0 or rows.max() + columns.max() >= size:
                return None
            found.append(Offsets(rows, columns))
        return found

    def at(self, coordinates: Sequence[Offsets | None], shape: Shape) -> "View":
        """The same table's view of another array, from its position along each axis. None stands for 0."""
        rows, columns = np.zeros_like(self.rows), np.zeros_like(self.columns)
        for axis, own in enumerate(coordinates):
            if own is not None and shape[axis] > 1:
                stride = math.prod(shape[axis + 1 :])
                rows, columns = rows + own.rows * stride, columns + own.columns * stride
        return View.of(rows, columns)


def read(array: np.ndarray, view: View) -> Offsets | None:
    """The integers at a view of a known array, if they are offsets by row and column."""
    flat, (own, which) = array.ravel(), view.distinct
    rows = flat[own.rows].astype(int)
    columns = flat[own.rows[0] + own.columns].astype(int) - rows[0]
    if min(len(rows), len(columns)) > 1 and (
        len(rows) * len(columns) > 2 * flat.size
        or (flat[own.rows[:, None] + own.columns] != rows[:, None] + columns).any()
    ):
        return None
    return Offsets(rows if which is None else rows[which], columns)


def source(step: Step, result: int, view: View, index: Callable[[int, View], Offsets | None]) -> View | None:
    """For a step that copies from its first operand: the view of that. `index` reads another operand."""
    params, given, shape = step.eqn.params, step.operand_types[0].shape, step.result_types[result].shape
    if step.name == "squeeze" or (step.name == "reshape" and params["dimensions"] is None):
        return view
    if step.name not in REARRANGING | MOVES | READS or (at := view.coordinates(shape)) is None:
        return None

    def spread(array: np.ndarray) -> Offsets | None:
        return read(array, view.at(at, array.shape))

    found: list[Offsets | None]
    if step.name in ("broadcast_in_dim", "transpose"):
        order = axes.rearrangement(step) or []
        found = [at[order.index(axis)] for axis in range(len(given))]
    elif step.name == "slice":
        moves = zip(at, params["start_indices"], params["strides"] or [1] * len(at), strict=True)
        found = [Offsets(start + stride * x.rows, stride * x.columns) for x, start, stride in moves]
    elif step.name in MOVES:
        found = [spread(positions) for positions in axes.coordinates(step, result)]
    else:
        gather, found = axes.indexing(step), []
        for reach in gather.reaches:
            own = spread(reach.offset)
            if reach.start is not None and own is not None:
                start = index(*_start(step, gather, reach.start, view, at))
                if start is None or not _within(start, 0, reach.limit + 1).all():
                    return None
                own = Offsets(own.rows + start.rows, own.columns + start.columns)
            found.append(own)
    return None if any(x is None for x in found) else view.at(found, given)


def _start(step: Step, gather: axes.Indexing, which: int, view: View, at: list[Offsets]) -> tuple[int, View]:
    """The operand that holds the start of a read along one axis, and the view of it."""
    if gather.index_axes is None:
        return 1 + which, view.at([], ())
    shape = step.operand_types[1].shape
    lanes = view.at([at[gather.index_axes.index(axis)] for axis in range(len(shape) - 1)], shape)
    return 1, View(lanes.rows + which, lanes.columns)


def _within(x: Offsets, start: int, stop: int) -> np.ndarray:
    """The rows whose every column is in the range."""
    return np.asarray((x.rows + x.columns.min() >= start) & (x.rows + x.columns.max() < stop))


class Piece(NamedTuple):
    """Some rows, or some columns, of a table, and their view of the operand that they come from."""

    members: np.ndarray
    operand: int
    view: View


def pieces(step: Step, view: View) -> tuple[list[Piece], bool] | None:
    """For a concatenation or a pad: the pieces, and whether they are rows."""
    shape, kinds = step.result_types[0].shape, step.operand_types
    if (at := view.coordinates(shape)) is None:
        return None
    if step.name == "pad":
        low, _, interior = zip(*step.eqn.params["padding_config"], strict=True) if shape else ((), (), ())
        if any(interior):
            return None
        boxes = [(low, kinds[0].shape)]
    else:
        axis, corner, boxes = axes.named_axis(step), [0] * len(shape), []
        for kind in kinds:
            size = 1 if step.name == "stack" else kind.shape[axis]
            boxes.append((tuple(corner), (*shape[:axis], size, *shape[axis + 1 :])))
            corner[axis] += size
    for by_rows in (True, False):
        owner = _owners(at if by_rows else [Offsets(x.columns, x.rows) for x in at], boxes)
        if owner is None:
            continue
        found = []
        for i, own in enumerate(members(owner, len(kinds))):
            if len(own):
                rows, columns = (own, slice(None)) if by_rows else (slice(None), own)
                start, box = boxes[i] if i < len(boxes) else ((), ())
                inside = [
                    Offsets(x.rows[rows] - n, x.columns[columns]) for x, n in zip(at, start, strict=False)
                ]
                found.append(Piece(own, i, View(view.rows[rows], view.columns[columns]).at(inside, box)))
        return found, by_rows
    return None


def _owners(at: list[Offsets], boxes: Sequence[tuple[Shape, Shape]]) -> np.ndarray | None:
    """For each row, the box that holds it, or one more for none. None if a box holds part of a row."""
    owner = np.full(len(at[0].rows) if at else 1, len(boxes))
    for i, (corner, shape) in enumerate(boxes):
        inside, outside = np.ones(len(owner), bool), np.zeros(len(owner), bool)
        for x, start, size in zip(at, corner, shape, strict=True):
            inside &= _within(x, start, start + size)
            outside |= (x.rows + x.columns.max() < start) | (x.rows + x.columns.min() >= start + size)
        if not (inside | outside).all():
            return None
        owner[inside] = i
    return owner


def writes(step: Step, view: View, indices: Sequence[np.ndarray]) -> list[tuple[np.ndarray, View]] | None:
    """For a scatter by known indices, in order: rows that are written, and their view of the updates."""
    shape = step.result_types[0].shape
    where = indexing.address(axes.indexing(step), list(map(plain, indices)))
    *positions, valid = (shrink(x) for x in (*where.coordinates(), where.valid.spread()))
    if (at := view.coordinates(shape)) is None:
        return None
    # An axis that the updates cover whole, in order, need not be searched.
    passed: list[Offsets | None] = [None] * len(where.shape)
    searched: list[Offsets | None] = list(at)
    for own, size in enumerate(where.shape):
        moving = [axis for axis, x in enumerate([*positions, valid]) if x.shape[own] > 1]
        is_whole = len(moving) == 1 and (axis := moving[0]) < len(shape) and shape[axis] == size
        if is_whole and np.array_equal(positions[axis], along(np.arange(size), own, valid.ndim)):
            passed[own], searched[axis] = at[axis], None
            positions[axis] = np.zeros((1,) * valid.ndim, int)
    wanted, rest = view.at(searched, shape), view.at(passed, where.shape)
    if len(wanted.columns) > 1:
        return None
    kept = tuple(n if x is None else 1 for n, x in zip(where.shape, passed, strict=True))
    flat = sum(x * math.prod(shape[axis + 1 :]) for axis, x in enumerate(positions))
    live = np.nonzero(np.broadcast_to(valid, kept).reshape(kept or 1))
    targets = np.broadcast_to(flat, kept or 1)[live]
    sources, rank = np.ravel_multi_index(live, where.shape or 1), ranks(targets)
    if rank.max(initial=0) >= _MAX_WRITES:
        return None
    found = []
    for layer in members(rank, rank.max() + 1) if len(rank) else ():
        layer = layer[np.argsort(targets[layer])]
        place = layer[np.searchsorted(targets[layer], wanted.rows).clip(max=len(layer) - 1)]
        if len(hit := np.flatnonzero(targets[place] == wanted.rows)):
            found.append((hit, View(rest.rows[hit] + sources[place[hit]], rest.columns)))
    return found
