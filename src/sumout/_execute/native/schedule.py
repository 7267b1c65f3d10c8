"""Cut an elimination tree into steps, and its components into parts that threads can take.

A step is either a chain, in which each node's message goes to the next, or independent nodes of one shape
at one depth, which fill the lanes of a vector.
"""

from typing import NamedTuple

import numpy as np

from sumout._base.arrays import numbered, ragged_arange
from sumout._execute.native.inflows import Inflows
from sumout._plan.tree import EliminationTree

# A matrix is exponentiated once and kept, which pays if this many nodes use it.
_MIN_MATRIX_USERS = 8
# Looking for equal matrices takes an array of this many columns.
_MAX_MATRIX_FACTORS = 8
# This many nodes side by side fill the vectors.
_MIN_LANES = 8
# Shorter chains do not repay their set-up; beside others, the alternative is cheaper too.
_MIN_CHAIN, _MIN_CHAIN_BESIDE_OTHERS = 6, 32
# A part visits about this many table entries, so that what its backward sweep reads is still in the cache.
_PART_WORK = 2**16
_MAX_PARTS = 256
# Parts keep this many components together, unless nodes with this much work fill the vectors alone.
_MIN_PART_COMPONENTS, _WORK_OF_FULL_VECTORS = 32, 1024


class Schedule(NamedTuple):
    """The `nodes` in the order in which they run, and by step where they start and what they share."""

    nodes: np.ndarray
    starts: np.ndarray
    part: np.ndarray
    is_chain: np.ndarray
    matrix: np.ndarray  # The number of the shared matrix, or -1.

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.nodes))


def make_schedule(tree: EliminationTree, inflows: Inflows, shape_of: np.ndarray) -> Schedule:
    parent, count = tree.parent, len(tree.parent)
    kind = 2 * shape_of + (parent < 0)
    matrix = _matrices(inflows, tree.sizes[:, 1:].prod(1) > 1)
    root, depth = _climb(parent, parent >= 0)
    link = np.full(count, -1)
    link[inflows.column[inflows.source < 0]] = inflows.layout[inflows.source < 0]

    # First chains with one matrix; then others, unless their nodes share matrices with those beside them.
    lanes, sharing = _counts(depth, kind), (_counts(depth, matrix) >= _MIN_LANES) & (matrix >= 0)
    shortest = np.where(lanes >= _MIN_LANES, _MIN_CHAIN_BESIDE_OTHERS, _MIN_CHAIN)
    top = _chains(parent, matrix >= 0, [kind, matrix], link, shortest)
    others = _chains(parent, (top < 0) & ~sharing, [kind], link, shortest)
    top, matrix = np.maximum(top, others), np.where(others < 0, matrix, -1)

    is_chained = top >= 0
    if is_chained.any():
        depth = _climb(parent, (parent >= 0) & (~is_chained | (top == np.arange(count))))[1]
    # Matrices that each serve few of the nodes at one depth would only break up the step.
    few = ~is_chained & ~sharing & (lanes >= _MIN_LANES) & (_counts(depth, matrix) < _counts(depth, kind))
    matrix = np.where(few & (tree.sizes.prod(1) < _WORK_OF_FULL_VECTORS // 16), -1, matrix)
    part = _parts(tree, inflows, root, is_chained)
    step = numbered(
        [part, -depth, top, kind, matrix, np.where(is_chained, 0, _kinds_of_inflow(inflows, count))]
    )[1]
    nodes, lengths = np.argsort(step, kind="stable"), np.bincount(step)
    starts = np.cumsum(lengths) - lengths
    first = nodes[starts]
    return Schedule(nodes, starts, part[first], is_chained[first], _renumbered(matrix[first]))


def _counts(*columns: np.ndarray) -> np.ndarray:
    """For each row, how many rows equal it."""
    which = numbered(columns)[1]
    return np.bincount(which)[which]


def _renumbered(labels: np.ndarray) -> np.ndarray:
    """From 0 up without gaps, with -1 kept."""
    return numbered([np.append(labels, -1)])[1][:-1] - 1


def _climb(parent: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node's root, and the sum of the costs on the way there. A root's cost must be 0."""
    above, total = np.where(parent < 0, np.arange(len(parent)), parent), costs.astype(np.int32)
    while not np.array_equal(above, higher := above[above]):
        above, total = higher, total + total[above]
    return above, total


def _matrices(inflows: Inflows, has_message: np.ndarray) -> np.ndarray:
    """A number for each node whose inflows that read its message's axes are those of many others; or -1."""
    wide = np.flatnonzero(inflows.reads_message_axes)
    counts = np.bincount(inflows.node[wide], minlength=len(has_message))
    wide = wide[counts[inflows.node[wide]] <= _MAX_MATRIX_FACTORS]
    if not len(wide):
        return np.full(len(counts), -1)
    wide = wide[np.argsort(inflows.node[wide], kind="stable")]
    counts[counts > _MAX_MATRIX_FACTORS] = 0
    rows = np.full((counts.max(), len(counts)), -1)
    rows[ragged_arange(counts), inflows.node[wide]] = numbered([x[wide] for x in inflows[1:4]])[1]
    which = numbered(rows)[1]
    return np.where(has_message & (counts > 0) & (np.bincount(which)[which] >= _MIN_MATRIX_USERS), which, -1)


def _chains(
    parent: np.ndarray, allowed: np.ndarray, labels: list[np.ndarray], link: np.ndarray, shortest: np.ndarray
) -> np.ndarray:
    """The top of each node's chain, or -1.

    A chain is a path of allowed nodes that agree in all labels and, below the top, in their `link`.
    """
    joins = allowed & (parent >= 0) & allowed[parent]
    for label in labels:
        joins &= label == label[parent]
    children = np.flatnonzero(joins & ((link == link[parent]) | ~joins[parent]))
    if not len(children):
        return np.full(len(parent), -1)
    # Of several children, one that has children of its own is likelier to continue a long path.
    heir, has_children = np.full(len(parent), -1), np.zeros(len(parent), bool)
    has_children[parent[children]] = True
    for chosen in (children, children[has_children[children]]):
        heir[parent[chosen]] = chosen
    top = np.where(heir[parent] == np.arange(len(parent)), parent, np.arange(len(parent)))
    while not np.array_equal(top, higher := top[top]):
        top = higher
    return np.where((np.bincount(top, minlength=len(top)) >= shortest)[top], top, -1)


def _kinds_of_inflow(inflows: Inflows, count: int) -> np.ndarray:
    """A number for each node's set of sources and layouts. Sets that collide only make a step slower."""
    kinds = np.zeros(count, np.int64)
    np.bitwise_or.at(kinds, inflows.node, 1 << numbered([inflows.source, inflows.layout])[1] % 31)
    return numbered([kinds])[1]


def _parts(tree: EliminationTree, inflows: Inflows, root: np.ndarray, is_chained: np.ndarray) -> np.ndarray:
    """Each node's part. The parts have about equal work, and do not depend on the machine."""
    work = np.bincount(root, tree.sizes.prod(1), len(root))
    total, alone = work.sum(), np.count_nonzero(~is_chained)
    together = 1 if total >= _WORK_OF_FULL_VECTORS * alone else _MIN_PART_COMPONENTS
    count = int(min(total // _PART_WORK, tree.components // together, _MAX_PARTS))
    while count > 1:
        part = _renumbered(((np.cumsum(work) - work / 2) * (count / total)).astype(int)[root])
        # Each part adds to its own copy of the marginals of a table that other parts read.
        shared = sum(np.prod(g.shape) * g.width for i, g in enumerate(tree.groups) if spans(inflows, i, part))
        if 2 * count * shared <= total:
            return part
        count = min(count // 2, max(2, int(total / (2 * shared))))
    return np.zeros(len(root), int)


def spans(inflows: Inflows, source: int, part: np.ndarray) -> bool:
    """Whether nodes of several parts read one of the source's columns."""
    mine = inflows.source == source
    columns, readers = inflows.column[mine], part[inflows.node[mine]]
    last = np.empty(columns.max(initial=0) + 1, readers.dtype)
    last[columns] = readers
    return not np.array_equal(last[columns], readers)
