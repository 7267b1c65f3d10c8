"""Encode a plan as the array of 32-bit words that `cpp/plan.h` reads.

The words are sections, each its length and then its records, whose fields are in the order of the structs
there. A step's inflows say which columns of which sources each of its nodes reads.
"""

import numpy as np

from sumout._base.labels import numbered, ragged_arange
from sumout._execute.native.inflows import with_row_layouts
from sumout._execute.native.pieces import encode_terms
from sumout._execute.native.plan import Plan

_VERSION = 4


def encode(plan: Plan) -> np.ndarray:
    tree, schedule, messages = plan.tree, plan.schedule, plan.messages
    records, indices, owner, shared = _inflow_records(plan)
    counts, in_part = np.bincount(owner, minlength=len(schedule.starts)), np.bincount(schedule.part)
    first_inflow = np.cumsum(counts) - counts
    # A chain's rows are the entries of its link, which is its first inflow.
    layouts, row_layout = with_row_layouts(plan.inflows, plan.shapes, schedule.rows)
    row_layout[schedule.is_chain] = records[first_inflow[schedule.is_chain], 1]
    steps = [
        *(schedule.starts, schedule.lengths, plan.states, plan.entries, plan.tile, plan.dense_tile),
        *(messages.target, messages.column, first_inflow, counts, schedule.is_chain, schedule.matrix, shared),
        *(plan.rows, row_layout, plan.kind, np.where(plan.kind < 0, 0, plan.size - plan.entries)),
    ]
    sections = [
        [_VERSION, len(tree.groups), len(tree.order), schedule.matrix.max() + 1, plan.tape, layouts.shape[2]],
        np.concatenate([plan.sources, messages.sources]),
        layouts,
        np.column_stack([np.cumsum(in_part) - in_part, in_part]),
        np.column_stack(steps),
        records,
        indices,
        [] if tree.copies is None else tree.copies[plan.variables],
        *encode_terms(plan.sparsity.terms),
    ]
    pieces = [piece for section in sections for piece in ([np.size(section)], np.ravel(section))]
    return np.concatenate(pieces, dtype=np.int32, casting="unsafe")


def _inflow_records(plan: Plan) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The records, their lists and their steps; and for each step how many of its records form its matrix."""
    inflows, schedule, messages, step_of = plan.inflows, plan.schedule, plan.messages, plan.step_of
    rank = np.empty(len(step_of), np.int32)
    rank[schedule.nodes] = ragged_arange(schedule.lengths)
    step, position, is_message = step_of[inflows.node], rank[inflows.node], inflows.source < 0
    source, column, senders = inflows.source.copy(), inflows.column.copy(), inflows.column[is_message]
    source[is_message] = messages.target[step_of[senders]]
    column[is_message] = messages.column[step_of[senders]] + rank[senders]

    # One inflow stands for all of a chain's links, and the first node's for each factor of a matrix.
    is_link = np.zeros(len(step), bool)
    is_link[is_message] = step_of[senders] == step[is_message]
    in_matrix = schedule.in_matrix
    links, factors = np.flatnonzero(is_link & (position == 1)), np.flatnonzero(in_matrix & (position == 0))

    rest = np.flatnonzero(~is_link & ~in_matrix)
    # The inflow with the pattern comes last.
    layout = np.where(inflows.has_pattern, 0, inflows.layout)
    first, slot = numbered([step[rest], inflows.has_pattern[rest], source[rest], layout[rest]])
    order = np.argsort(slot * len(rank) + position[rest], kind="stable")
    first, rest, slot = rest[first], rest[order], slot[order]
    counts, nodes, columns = np.bincount(slot), position[rest], column[rest]
    starts = np.cumsum(counts) - counts
    stride = columns[starts + (counts > 1)] - columns[starts]
    within = np.arange(len(rest)) - starts[slot]
    strays = (nodes != within) | (columns != columns[starts][slot] + stride[slot] * within)
    is_listed = (np.bincount(slot, strays) > 0) | (counts != schedule.lengths[step[first]])
    listed = np.where(is_listed, counts, 0)
    offsets, chosen = 2 * (np.cumsum(listed) - listed), is_listed[slot]
    indices, places = np.empty(2 * listed.sum(), np.int32), (offsets[slot] + within)[chosen]
    indices[places], indices[places + listed[slot[chosen]]] = nodes[chosen], columns[chosen]

    def records(which: np.ndarray, *fields: np.ndarray | int) -> np.ndarray:
        return np.column_stack(np.broadcast_arrays(source[which], layout[which], *fields))

    owner = step[np.concatenate([links, first, factors])]
    unordered = [
        records(links, column[links] - 1, 1, -1, 0),
        records(first, columns[starts], stride, np.where(is_listed, counts, -1), offsets),
        records(factors, column[factors], 0, -1, 0),
    ]
    ordered = np.concatenate(unordered)[np.argsort(owner, kind="stable")]
    return ordered, indices, owner, np.bincount(step[factors], minlength=len(schedule.starts))
