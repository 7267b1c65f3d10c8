"""Gathers and scatters, by indices that may be data, discrete variables or parameters."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array, Shape, along, grid, is_known, reshape
from sumout._base.indexing import take
from sumout._discover import folds, linear, logic, movement, moves
from sumout._discover.align import apply, is_level, widen
from sumout._discover.lazy import (
    All,
    Sum,
    Value,
    force,
    number,
    reads_variables,
    require_terms,
    size_of,
    violations,
)
from sumout._discover.slots import common_layout
from sumout._discover.table import Table, filled, plain, require_room, run_index, tidy, uniform
from sumout._ir.axes import Indexing
from sumout._ir.elementwise import ADD, AND, EQUAL, MAXIMUM, MINIMUM, MULTIPLY, Elementwise, cast_to
from sumout._ir.source import current_origin, describe
from sumout.errors import TracedStructureError

# Reading from this few values is faster by selects, whose derivative is a sum and not a scatter.
_MAX_SELECTS = 4
_MAX_HIDDEN_WRITES = 512  # to one place


class Address(NamedTuple):
    """Integer tables of one shape: a position in range for each axis, and whether they all were."""

    shape: Shape
    positions: list[Table]
    valid: Table
    traced: frozenset[str] = frozenset()

    @property
    def moving(self) -> list[int]:
        """The axes whose positions are not data."""
        return [axis for axis, position in enumerate(self.positions) if not position.is_data]

    def coordinates(self) -> list[np.ndarray]:
        """The positions that are data, and zero for the others."""
        return [p.spread() if p.is_data else np.zeros((1,) * len(self.shape), int) for p in self.positions]


def address(view: Indexing, indices: Sequence[Table]) -> Address:
    shape, kind = view.shape, dtypes.default_int()
    positions, valid = [], filled(True, bool, shape)
    for reach in view.reaches:
        position = plain(np.broadcast_to(reach.offset.astype(kind), shape))
        if reach.start is not None:
            start = _start(view, indices, reach.start)
            if dtypes.is_unsigned(start.dtype):  # A huge start must not turn negative in the cast.
                beyond = min(reach.limit + 1, np.iinfo(start.dtype).max)
                start = apply(MINIMUM, start, filled(beyond, start.dtype, shape))
            start = apply(cast_to(kind), start)
            clamped = apply(
                MINIMUM, apply(MAXIMUM, start, filled(0, kind, shape)), filled(reach.limit, kind, shape)
            )
            if not view.clamps:
                valid = apply(AND, valid, apply(EQUAL, start, clamped))
            position = force(linear.add(position, clamped))
        positions.append(position)
    return Address(shape, positions, valid, frozenset().union(*(index.traced for index in indices)))


def _start(view: Indexing, indices: Sequence[Table], which: int) -> Table:
    if view.index_axes is None:
        own = len(indices[which].shape)
        return moves.rearrange(indices[which], [*range(own), *[None] * (len(view.shape) - own)], view.shape)
    lanes = indices[0].shape[:-1]
    column = movement.pick(indices[0], [*grid(lanes), np.full((1,) * len(lanes), which)], lanes)
    return moves.rearrange(column, view.index_axes, view.shape)


def _refuse_if_traced(where: Address) -> None:
    if where.traced:
        raise TracedStructureError(
            f"An index computed from {' and '.join(sorted(where.traced))} decides which discrete variables "
            f"meet, but its value is traced, at\n    {describe(current_origin())}\nClose over the index as a "
            "NumPy array, pass it outside `jax.jit` and `jax.vmap`, or use `sumout.jit`, which keeps it "
            "concrete."
        )


def read(operand: Value, where: Address) -> Value:
    """The operand's elements at an address, valid or not."""
    if not where.moving:
        return moves.pick(operand, where.coordinates(), where.shape)
    if isinstance(operand, All) or not dtypes.is_numeric(operand.dtype):
        return _read_level(widen(force(operand), where.moving), where)
    if isinstance(operand, Table) and is_level(operand, where.moving):
        return _read_level(widen(operand, where.moving), where)
    if dtypes.is_bool(operand.dtype):
        return logic.flags(number(read(violations(operand), where)), False)
    if isinstance(operand, Table) or operand.width > math.log(2**12):
        _refuse_if_traced(where)
    coordinates, hit = _candidates(where, operand.shape, operand)
    options = logic.select(
        hit, filled(0, operand.dtype, hit.shape), moves.pick(operand, coordinates, hit.shape)
    )
    result = linear.total(number(options), [0])
    if isinstance(operand, Sum):
        return linear.forced_as(result, [operand], lambda table: force(read(table, where)))
    return result


def _read_level(operand: Table, where: Address) -> Table:
    """Find each entry's place among the operand's values, as a table of its own, and take those."""
    kind, shape, coordinates = dtypes.default_int(), where.shape, where.coordinates()
    stride, count = math.prod(operand.run_counts), math.prod(operand.slot_sizes)
    states = (np.arange(count, dtype=kind) * stride).reshape(operand.slot_sizes + (1,) * len(operand.shape))
    firsts = Table(states, operand.shape, operand.slots, uniform(operand.shape))
    index = movement.pick(firsts, coordinates, shape)
    for runs, position in zip(operand.runs, where.positions, strict=True):
        stride //= len(runs)
        if len(runs) > 1:
            if not isinstance(runs, range):
                position = apply(_run_index(runs, kind), position)
            step = position if stride == 1 else apply(MULTIPLY, position, filled(stride, kind, shape))
            index = step if index.is_all(0) else apply(ADD, index, step)
    return tidy(index.holding(_take(reshape(operand.values, (operand.values.size,)), index.values)))


def _run_index(runs: Sequence[int], kind: Any) -> Elementwise:
    return Elementwise(
        lambda x: np.asarray(run_index(runs, x), kind), lambda x: sum((x >= s).astype(kind) for s in runs[1:])
    )


def _take(values: Array, index: Array) -> Array:
    if is_known(index) or len(values) > _MAX_SELECTS or not dtypes.is_inexact(values.dtype):
        return take(values, index)
    result = jnp.broadcast_to(values[0], index.shape)
    for i in range(1, len(values)):
        result = jnp.where(index == i, values[i], result)
    return result


def _candidates(where: Address, sizes: Shape, moved: Value) -> tuple[list[np.ndarray], Table]:
    """Along a new first axis, the places that an address may reach, and whether it does. One place does."""
    moving = [where.positions[axis] for axis in where.moving]
    layout, places = common_layout(moving), tuple(sizes[axis] for axis in where.moving)
    states = math.prod(slot.size for slot in layout.slots)
    by_state = all(position.known for position in moving) and states < math.prod(places)
    shape = (states if by_state else math.prod(places), *where.shape)
    require_room(layout.slots, states * shape[0] * math.prod(map(len, layout.runs)))
    for value in (moved, *moving):
        require_terms(value, math.prod(shape))
    coordinates = [positions[None] for positions in where.coordinates()]
    if by_state:
        for axis, values in zip(where.moving, layout.values(moving), strict=True):
            values = layout.table(values).spread()
            coordinates[axis] = values.reshape(states, *values.shape[len(layout.slots) :])
    else:
        for axis, values in zip(where.moving, np.indices(places), strict=True):
            coordinates[axis] = along(values.ravel(), 0, len(shape))
    flat = sum(coordinates[axis] * math.prod(sizes[axis + 1 :]) for axis in where.moving)
    # Several states may reach one place, which must count once.
    order = np.argsort(flat, 0, kind="stable")
    first = np.empty(order.shape, bool)
    np.put_along_axis(first, order, np.diff(np.take_along_axis(flat, order, 0), axis=0, prepend=-1) > 0, 0)
    hit = plain(np.broadcast_to(first, shape))
    for axis, position in zip(where.moving, moving, strict=True):
        place = plain(np.broadcast_to(coordinates[axis].astype(position.dtype), shape))
        hit = apply(AND, hit, apply(EQUAL, moves.stretch(position, shape), place))
    return coordinates, hit


def gather(operand: Value, view: Indexing, indices: Sequence[Table]) -> Value:
    where = address(view, indices)
    found = read(operand, where)
    if where.valid.is_all(True):
        return found
    return logic.select(where.valid, filled(view.fill, operand.dtype, where.shape), found)


_COMBINE = {"scatter-mul": MULTIPLY, "scatter-min": MINIMUM, "scatter-max": MAXIMUM}


def write(name: str, operand: Value, view: Indexing, indices: Sequence[Table], updates: Value) -> Value:
    """Any scatter, or a `dynamic_update_slice`."""
    if size_of(updates) == 0:
        return operand
    if name == "scatter-sub":
        updates = linear.negate(number(updates))
    found = _writes(updates, address(view, indices), operand.shape)
    if name in ("scatter-add", "scatter-sub"):
        return _scatter_add(operand, found)
    return _scatter(operand, found, _COMBINE.get(name))


class Writes(NamedTuple):
    """In the order of the updates: if `hit` holds at a flat source, it goes to a flat target."""

    updates: Value
    hit: Table
    sources: np.ndarray
    targets: np.ndarray


def _writes(updates: Value, where: Address, sizes: Shape) -> Writes:
    coordinates, hit = where.coordinates(), where.valid
    order = np.arange(math.prod(where.shape))
    if where.moving:
        if reads_variables(updates):
            _refuse_if_traced(where)
        coordinates, hit = _candidates(where, sizes, updates)
        hit = apply(AND, hit, moves.stretch(where.valid, hit.shape))
        updates = moves.stretch(updates, hit.shape)
        order = np.arange(math.prod(hit.shape)).reshape(hit.shape[0], -1).T.ravel()
    flat = sum(positions * math.prod(sizes[axis + 1 :]) for axis, positions in enumerate(coordinates))
    if hit.known:
        possible = hit.without_slots(hit.values.any(hit.state_axes))
        order = order[possible.dense().ravel()[order]]
    return Writes(updates, hit, order, np.broadcast_to(flat, hit.shape).ravel()[order].astype(int))


def _scatter_add(operand: Value, found: Writes) -> Value:
    updates = found.updates
    if not found.hit.is_data:
        updates = logic.select(found.hit, filled(0, updates.dtype, updates.shape), updates)
    return linear.add(
        number(operand), linear.route(number(updates), found.sources, found.targets, operand.shape)
    )


def _scatter(operand: Value, found: Writes, op: Elementwise | None) -> Value:
    """Combine each update with its target by `op`, or replace the target."""
    sources, targets = found.sources, found.targets
    if op is None and found.hit.is_data:
        targets, last = np.unique(targets[::-1], return_index=True)
        sources = sources[::-1][last]
    # Hidden variables would let each of very many writes pass, and so only put the refusal off.
    if found.hit.slots and len(targets) and np.bincount(targets).max() > _MAX_HIDDEN_WRITES:
        with found.hit.slots[0].graph.without_hiding():
            return _in_layers(operand, found._replace(sources=sources, targets=targets), op)
    return _in_layers(operand, found._replace(sources=sources, targets=targets), op)


def _in_layers(operand: Value, found: Writes, op: Elementwise | None) -> Value:
    for layer in folds.layers(found.sources, found.targets, operand.shape):
        coordinates = movement.unravel(np.asarray(layer.clip(0)), found.hit.shape)
        update = moves.pick(found.updates, coordinates, operand.shape)
        if op is not None:
            update = apply(op, force(operand), force(update))
        hit = apply(AND, plain(layer >= 0), movement.pick(found.hit, coordinates, operand.shape))
        operand = logic.select(hit, operand, update)
        if not found.hit.is_data and isinstance(operand, Sum):
            # Each write hides the ones before, so staying lazy would only put the refusal off.
            operand = force(operand)
    return operand


def padded(operand: Value, padding: Value, positions: Sequence[np.ndarray], shape: Shape) -> Value:
    """The operand at these coordinates, and the padding where any of them is -1."""
    inside = filled(True, bool, shape)
    for position in positions:
        inside = apply(AND, inside, plain(np.broadcast_to(position >= 0, shape)))
    if inside.is_all(False):
        return moves.stretch(padding, shape)
    found = moves.pick(operand, [position.clip(0) for position in positions], shape)
    return logic.select(inside, moves.stretch(padding, shape), found)
