"""Run a primitive or a function, as it is, once for each joint state of the slots."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, Shape, is_known, reshape, shrink
from sumout._discover.align import require_few, widen
from sumout._discover.slots import common_layout, relaid
from sumout._discover.table import Slot, Table, plain, require_room, tidy, trimmed, uniform, whole
from sumout._ir.axes import Axes, other_axes
from sumout._ir.program import eagerly

type Function = Callable[..., Sequence[Array]]


def call_plain(function: Function, tables: Sequence[Table]) -> list[Table]:
    """For tables that read no variable."""
    if all(table.known for table in tables):
        return [plain(result) for result in eagerly(function, [table.dense() for table in tables])]
    return [plain(result) for result in function(*map(staged, tables))]


def staged(table: Table) -> Array:
    """The whole array, with any broadcasting left to XLA."""
    values = table.spread()
    return values if values.shape == table.shape else jnp.broadcast_to(values, table.shape)


def _by_state(
    function: Function, values: Sequence[Array], shapes: Sequence[Shape], sizes: Shape
) -> list[Array]:
    """Map over the leading axes of `sizes`; the rest of each array is broadcast to its shape."""
    count, lead = math.prod(sizes), len(sizes)
    mapped = [math.prod(x.shape[:lead]) > 1 for x in values]

    def run(*values: Array) -> Sequence[Array]:
        full = [
            reshape(jnp.broadcast_to(x, (*sizes, *shape)), (count, *shape))
            if varies
            else jnp.broadcast_to(reshape(x, x.shape[lead:]), shape)
            for x, shape, varies in zip(values, shapes, mapped, strict=True)
        ]
        try:
            return jax.vmap(function, tuple(0 if v else None for v in mapped), axis_size=count)(*full)
        except NotImplementedError:  # no batching rule, as for most callbacks
            return lax.map(
                lambda i: function(*(x[i] if v else x for x, v in zip(full, mapped, strict=True))),
                np.arange(count),
            )

    results = eagerly(jax.jit(run), values) if all(map(is_known, values)) else run(*values)
    return [reshape(result, (*sizes, *result.shape[1:])) for result in results]


def along_core(function: Function, tables: Sequence[Table], lanes: Axes, result_lanes: Axes) -> list[Table]:
    """For a function that maps over the `lanes` of its operands, whatever their number and sizes."""
    tables = [widen(table, other_axes(len(table.shape), lanes)) for table in tables]
    layout = common_layout([_outline(table, lanes) for table in tables])
    sizes, values, shapes = layout.sizes[: len(layout.slots)], [], []
    for table, places in zip(tables, layout.places, strict=True):
        ndim = len(table.shape)
        runs = [layout.runs[lanes.index(a)] if a in lanes else range(n) for a, n in enumerate(table.shape)]
        shapes.append(tuple(map(len, runs)))
        require_room(layout.slots, math.prod(sizes) * math.prod(shapes[-1]), not table.known)
        own = [place if isinstance(place, int) else _among(place, lanes, ndim) for place in places]
        values.append(relaid(table, own, sizes, runs))
    results = []
    for result in _by_state(function, values, shapes, sizes):
        shape, runs = list(result.shape[len(sizes) :]), list(whole(result.shape[len(sizes) :]))
        for lane, axis in enumerate(result_lanes):
            shape[axis], runs[axis] = layout.shape[lane], layout.runs[lane]
        slots = tuple(slot._replace(ids=_among(slot.ids, result_lanes, len(shape))) for slot in layout.slots)
        results.append(tidy(Table(result, tuple(shape), slots, tuple(runs))))
    return results


def _outline(table: Table, lanes: Axes) -> Table:
    """The slots and runs of the lanes alone."""
    slots = tuple(s._replace(ids=s.ids.reshape([s.ids.shape[a] for a in lanes])) for s in table.slots)
    return Table(None, tuple(table.shape[a] for a in lanes), slots, tuple(table.runs[a] for a in lanes))


def _among(array: np.ndarray, lanes: Axes, ndim: int) -> np.ndarray:
    return array.reshape([array.shape[lanes.index(axis)] if axis in lanes else 1 for axis in range(ndim)])


def stand_in(slots: Sequence[Slot], shape: Shape, dtype: Any) -> Table:
    """A table of unknown values, for finding out what reads what. The equations that use it are dropped."""
    sizes = (*(slot.size for slot in slots), *map(len, uniform(shape)))
    return Table(jnp.zeros(sizes, dtype), shape, tuple(slots), uniform(shape))


def joint_slots(tables: Sequence[Table]) -> tuple[Slot, ...]:
    """Slots for all that these tables of one shape read, element by element."""
    slots = common_layout(tables).slots
    require_room(slots, math.prod(slot.size for slot in slots) * math.prod(tables[0].shape))
    return slots


def everything(tables: Sequence[Table], shape: Shape) -> tuple[Slot, ...]:
    """Slots for an array each element of which reads every variable of these tables."""
    slots = [slot for table in tables for slot in table.slots]
    if not slots:
        return ()
    variables, ids = slots[0].variables, np.unique(np.concatenate([slot.ids.ravel() for slot in slots]))
    ids = ids[ids >= 0]
    require_few(variables, np.zeros_like(ids), ids)
    return tuple(Slot(np.full((1,) * len(shape), i), int(variables.sizes[i]), slots[0].graph) for i in ids)


def by_colour(function: Function, tables: Sequence[Table], reads: Sequence[Sequence[Slot]]) -> list[Table]:
    """For any function, given slots for the variables that each of its results reads.

    Variables that no element reads together share a colour, and take their states in step.
    """
    graph = next((slot.graph for table in tables for slot in table.slots), None)
    if graph is None:  # Forcing a Sum can show that it reads no variable.
        return call_plain(function, tables)
    variables = graph.variables
    colour = _colouring(len(variables), reads)
    sizes = tuple(int(variables.sizes[colour == c].max(initial=1)) for c in range(colour.max() + 1))
    values = []
    for table in tables:
        require_room(max(reads, key=len), math.prod(sizes) * math.prod(table.shape))
        places = [shrink(colour[slot.ids]) for slot in table.slots]
        values.append(relaid(table, places, sizes, whole(table.shape)))
    results = []
    for result, own in zip(_by_state(function, values, [t.shape for t in tables], sizes), reads, strict=True):
        shape, slots = result.shape[len(sizes) :], []
        for c, size in enumerate(sizes):
            ids = np.full((1,) * len(shape), -1, np.int32)
            for slot in own:
                ids = np.where(colour[slot.ids] == c, slot.ids, ids)
            slots.append(Slot(ids, size, graph))
        results.append(tidy(trimmed(Table(result, shape, tuple(slots), whole(shape)))))
    return results


def _colouring(count: int, reads: Sequence[Sequence[Slot]]) -> np.ndarray:
    """A colour for each variable that is read, and -1 for the others and for the extra last entry."""
    groups = [
        np.stack(np.broadcast_arrays(*(s.ids for s in own)), -1).reshape(-1, len(own)) for own in reads if own
    ]
    colour = np.full(count + 1, -1, np.int8)
    for rows in sorted(groups, key=lambda rows: rows.shape[1]):
        colour[rows] = np.arange(rows.shape[1])
    colour[-1] = -1
    ordered = [np.sort(colour[rows], 1) for rows in groups]
    if not any(((own[:, 1:] == own[:, :-1]) & (own[:, 1:] >= 0)).any() for own in ordered):
        return colour
    around: dict[int, set[int]] = {}
    for row in (row for rows in groups for row in np.unique(rows, axis=0).tolist()):
        for variable in row:
            around.setdefault(variable, set()).update(row)
    chosen: dict[int, int] = {}
    for variable in sorted(around.keys() - {-1}):
        taken = {chosen.get(other) for other in around[variable]}
        chosen[variable] = next(c for c in range(len(taken) + 1) if c not in taken)
    colour[list(chosen)] = list(chosen.values())
    return colour
