"""Put a hidden variable in the place of a known value that takes few values, and take it out again.

`survivors + recruits` has far fewer values than its two variables have joint states, so whatever reads it
needs a far smaller table if it is a variable itself. Hiding a value only defines such a variable: it enters
the graph if a factor reads it in the end. Where it meets its own inputs it saves nothing, and is revealed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sumout import dtypes
from sumout._base.arrays import Shape, along, bits_of, broadcast, cut, reshape, shrink
from sumout._base.indexing import take
from sumout._base.labels import numbered_in_order
from sumout._discover.slots import common_layout
from sumout._discover.table import Slot, Table, at_runs, require_room, runs_of, tidy, trimmed, uniform
from sumout._graph.builder import GraphBuilder
from sumout._graph.ties import Definition
from sumout._ir.source import describe

# A variable is worth its tie if it has at most this share of its inputs' joint states.
MAX_SHARE = 2 / 3


def hidden(table: Table) -> Table:
    """The same table with one slot, if it is known, reads several variables and takes few values."""
    if len(table.slots) < 2 or not table.known or not dtypes.is_numpy_real(table.dtype):
        return table
    graph = table.slots[0].graph
    graph.could_hide = True
    if not graph.hides:
        return table
    # Elements that read the same variables along an axis share a hidden one, which tells all their values.
    lanes = np.broadcast_shapes(*(slot.ids.shape for slot in table.slots))
    states, counts, matters = _partitions(table, lanes)
    is_joint = matters.sum(0) > 1
    if not is_joint.any() or (size := int(counts[is_joint].max())) > MAX_SHARE * len(states):
        return table

    kind_runs = tuple(runs if n > 1 else range(1) for runs, n in zip(table.runs, lanes, strict=True))
    kind_counts = tuple(map(len, kind_runs))
    kinds = Table(np.arange(len(counts)).reshape(kind_counts), lanes, (), kind_runs).dense()
    inputs = np.stack(
        [np.where(own[kinds], s.ids, -1) for s, own in zip(table.slots, matters, strict=True)], -1
    )
    maps = states.reshape(*table.slot_sizes, -1).clip(max=size - 1)
    ids = _defined(graph, size, inputs, kinds, maps, describe(table.origin))
    ids = np.where(is_joint[kinds], ids, inputs.max(-1))

    # Each new state takes its values from one of the joint states that it stands for.
    examples = np.zeros((counts.max(), len(counts)), np.intp)
    examples[states, np.arange(len(counts))] = np.arange(len(states))[:, None]
    examples = np.take_along_axis(examples, np.minimum(np.arange(len(examples))[:, None], counts - 1), 0)
    by_state = table.values.reshape(len(states), *table.run_counts)
    values = np.take_along_axis(by_state, examples.reshape(-1, *kind_counts), 0)
    return trimmed(replace(table, values=values, slots=(Slot(ids, len(values), graph),)))


def _partitions(table: Table, lanes: Shape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each kind of element, a number for each distinct value, by first appearance.

    Gives the numbers, of (joint states, kinds); how many there are, of (kinds,); and which slots matter, of
    (slots, kinds). Where only one does, the numbers are its states.
    """
    lead, joint = len(table.slots), math.prod(table.slot_sizes)
    shared, varying = ([lead + a for a, n in enumerate(lanes) if (n > 1) == flag] for flag in (False, True))
    count = math.prod(table.values.shape[axis] for axis in varying)
    codes = np.unique(bits_of(table.values), return_inverse=True)[1].reshape(table.values.shape)
    codes = codes.transpose([*shared, *varying, *range(lead)]).reshape(-1, count * joint)
    number = numbered_in_order([np.repeat(np.arange(count), joint), *codes])[1].reshape(count, joint)
    states = (number - number[:, :1]).T.reshape(*table.slot_sizes, count)
    matters = np.stack([(states != cut(states, a, 0, 1)).any(tuple(range(lead))) for a in range(lead)])
    for axis, size in enumerate(table.slot_sizes):
        states = np.where(
            matters[axis] & (matters.sum(0) == 1), along(np.arange(size), axis, lead + 1), states
        )
    states = states.reshape(joint, count).astype(np.int32)
    return states, states.max(0) + 1, matters


def _defined(
    graph: GraphBuilder, size: int, inputs: np.ndarray, kinds: np.ndarray, maps: np.ndarray, line: str | None
) -> np.ndarray:
    """The variables for elements with these `inputs`, of (*shape, slots). Equal elements get the same one."""
    rows, flat = inputs.reshape(kinds.size, -1), kinds.ravel()
    distinct, which = numbered_in_order(maps.reshape(-1, maps.shape[-1]))
    maps, flat = maps[..., distinct], which[flat]
    first, which = numbered_in_order([flat, *rows.T])
    shape = tuple(n for n in kinds.shape if n > 1) if len(first) == len(rows) else (len(first),)
    ids = graph.find_or_define(size, shape, Definition(rows[first], flat[first], maps, line))
    return ids[which].reshape(kinds.shape)


def revealed_together(tables: Sequence[Table]) -> Sequence[Table]:
    """For operands of one shape: without the hidden variables that would meet their inputs, or share them."""
    slots = [slot for table in tables for slot in table.slots]
    if len(slots) < 2 or not (graph := slots[0].graph).hides or not graph.definitions:
        return tables
    inputs = [graph.inputs_of(slot.ids) for slot in slots]
    reads = [np.concatenate([slot.ids[..., None], own], -1) for slot, own in zip(slots, inputs, strict=True)]
    chosen = [
        slot
        for slot, own in zip(slots, inputs, strict=True)
        if _definitions(slot)
        and any(_overlap(own, read, slot.ids != other.ids) for other, read in zip(slots, reads, strict=True))
    ]
    if not chosen:
        return tables
    shape = tables[0].shape
    sources = [_source(slot, shape) for slot in chosen]
    others = [_outline([slot], shape) for slot in slots if not any(slot is own for own in chosen)]
    before, after = (_joint_states(x) for x in (tables, [*sources, *others]))
    # A tie has a table over its inputs anyway. But a carry goes on to meet the next step's variables.
    is_carried = any(x.is_carried for slot in chosen for x in _definitions(slot))
    if after > (before - 1 if is_carried else max(before, *(math.prod(x.slot_sizes) for x in sources))):
        return tables
    return [revealed(table, chosen) for table in tables]


def _definitions(slot: Slot) -> list[Definition]:
    """Those of the slot's variables; none if one is cut, since its values are then not all in the table."""
    blocks = np.unique(slot.variables.block_of(slot.ids)).tolist()
    found = [slot.graph.definitions[i] for i in blocks if i in slot.graph.definitions]
    return [] if any(definition.is_cut for definition in found) else found


def _overlap(inputs: np.ndarray, others: np.ndarray, where: np.ndarray) -> bool:
    same = (inputs[..., None] == others[..., None, :]) & (inputs[..., None] >= 0)
    return bool((same.any((-2, -1)) & where).any())


def _outline(slots: Sequence[Slot], shape: Shape) -> Table:
    return Table(None, shape, tuple(slots), uniform(shape))


def _joint_states(tables: Sequence[Table]) -> int:
    return math.prod(slot.size for slot in common_layout(tables).slots)


def revealed(table: Table, chosen: Sequence[Slot]) -> Table:
    """The same table, with the inputs of their hidden variables in the place of the chosen slots."""
    is_chosen = [any(slot is own for own in chosen) for slot in table.slots]
    if not any(is_chosen):
        return table
    shape, stride = table.shape, math.prod(table.run_counts)
    parts = [table.without_slots(np.arange(stride).reshape(table.run_counts))]
    for slot, is_hidden in reversed(list(zip(table.slots, is_chosen, strict=True))):
        own = along(np.arange(slot.size), 0, 1 + len(shape))
        states = _source(slot, shape) if is_hidden else _outline([slot], shape).holding(own)
        parts.insert(0, states.holding(states.values.clip(0, slot.size - 1) * np.intp(stride)))
        stride *= slot.size
    layout = common_layout(parts)
    require_room(layout.slots, layout.entries)
    values = take(reshape(table.values, (table.values.size,)), sum(layout.values(parts)))
    return tidy(
        Table(broadcast(values, layout.sizes), shape, layout.slots, layout.runs, table.origin, table.traced)
    )


def _source(slot: Slot, shape: Shape) -> Table:
    """The slot's state as a table of its variables' inputs. A variable that has no definition is its own."""
    graph, variables = slot.graph, slot.variables
    inputs, blocks = graph.inputs_of(slot.ids), variables.block_of(slot.ids)
    kinds, maps = np.zeros(slot.ids.shape, int), list[np.ndarray]([np.zeros(())])
    for block in np.unique(blocks[slot.ids >= 0]).tolist():
        where = blocks == block
        if (definition := graph.definitions.get(block)) is None:
            inputs[where, 0], kinds[where] = slot.ids[where], len(maps)
            maps.append(np.arange(variables.blocks[block].size))
        else:
            own, which = np.unique(
                definition.kinds[slot.ids[where] - variables.starts[block]], return_inverse=True
            )
            kinds[where] = len(maps) + which
            maps += [definition.maps[..., kind] for kind in own]
    sizes = [int(variables.sizes[ids].max()) for ids in np.moveaxis(inputs, -1, 0)]
    stacked = np.stack([_fitted(states, sizes) for states in maps], -1).astype(np.int32)
    kinds = shrink(kinds)
    runs = runs_of(kinds, shape)
    slots = tuple(Slot(inputs[..., i], size, graph) for i, size in enumerate(sizes))
    values = broadcast(stacked[..., at_runs(kinds, runs)], (*sizes, *map(len, runs)))
    return trimmed(Table(values, shape, slots, runs))


def _fitted(states: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """A map over inputs of these sizes, in which states past an input's last repeat it."""
    shape: Shape = states.shape + (1,) * (len(sizes) - states.ndim)
    clipped = (np.arange(size).clip(max=n - 1) for size, n in zip(sizes, shape, strict=True))
    return states.reshape(shape)[np.ix_(*clipped)]


def without_lone_variables(tables: Sequence[Table]) -> list[Table]:
    """For all the factors' tables: reveal the hidden variables that meet no other, and so save nothing."""
    slots = [slot for table in tables for slot in table.slots]
    if not slots or not (graph := slots[0].graph).definitions:
        return list(tables)
    read, is_met = np.zeros((2, len(graph.variables) + 1), bool)
    for table in tables:
        for slot in table.slots:
            (is_met if len(table.slots) > 1 else read)[slot.ids] = True
    is_met[graph.inputs_of(np.flatnonzero(graph.needed(read | is_met)))] = True
    is_met[-1] = False

    def is_lone(slot: Slot) -> bool:
        return not is_met[slot.ids].any() and bool(_definitions(slot))

    return [revealed(table, [slot for slot in table.slots if is_lone(slot)]) for table in tables]
