"""Cut an elimination tree into steps, and its components into parts that threads can take.

A step is either a chain, in which each node's message goes to the next, or independent nodes of one shape
at one depth, which fill the lanes of a vector.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from sumout._base.labels import numbered, ragged_arange, tops
from sumout._execute.native.inflows import Inflows
from sumout._plan.sparsity import Sparsity
from sumout._plan.tree import EliminationTree

# A matrix is exponentiated once and kept, which pays if this many nodes use it.
_MIN_MATRIX_USERS = 8
# Looking for equal matrices takes an array of this many columns.
_MAX_MATRIX_FACTORS = 8
# From this many entries, a matrix product pays even for one node.
_MIN_LARGE_MATRIX = 64
# A product does about this many terms in the time of one exponential, so a matrix may be that much sparser
# than the table that it stands for, as long as it stays in the cache.
_MAX_FILL, _MAX_JOINT_ROWS = 32, 320
# Nodes side by side take a matrix with a batch axis if it has at most this many blocks, and this many users.
_MAX_BATCH, _MIN_BATCHED_USERS = 16, 64
# To prepare a matrix, which each part does for itself, takes as long as this many table entries; or, if
# it is large, as long as this many products with it.
_MATRIX_SET_UP, _PRODUCTS_IN_SET_UP = 4096, 20
# This many nodes side by side fill the vectors.
_MIN_LANES = 8
# Shorter chains do not repay their set-up; beside others, the alternative is cheaper too, and a chain also
# needs this many table entries.
_MIN_CHAIN, _MIN_CHAIN_BESIDE_OTHERS, _MIN_CHAIN_WORK = 6, 32, 512
# Nodes with terms, and less work than this, are better side by side than each alone in a chain.
_MIN_TERMS_ALONE = 256
# A part visits about this many table entries, so that what its backward sweep reads is still in the cache.
_PART_WORK = 2**16
_MAX_PARTS = 256
# Parts keep this many components together, unless nodes with this much work fill the vectors alone.
_MIN_PART_COMPONENTS, _WORK_OF_FULL_VECTORS = 32, 1024


class StepOrder(NamedTuple):
    """The `nodes` in the order in which they run, and by step where they start and what they share."""

    nodes: np.ndarray
    starts: np.ndarray
    part: np.ndarray
    is_chain: np.ndarray
    matrix: np.ndarray  # The number of the shared matrix, or -1.
    rows: np.ndarray  # Of (steps, axes): the axes of the table that make up the matrix's rows.
    in_matrix: np.ndarray  # By inflow.

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.nodes))


def make_schedule(
    tree: EliminationTree, sparsity: Sparsity, inflows: Inflows, shape_of: np.ndarray
) -> StepOrder:
    parent, count = tree.parent, len(tree.parent)
    kind, has_terms = 2 * shape_of + (parent < 0), sparsity.kind >= 0
    if sparsity.terms:
        # A step reads all of its patterns' values from one source.
        kind = numbered([kind, sparsity.kind, sparsity.source])[1]
    root, depth = _climb(parent, parent >= 0)
    has_lanes = _counts(depth, kind) >= _MIN_LANES
    top, matrix, rows = _find_chains(tree, inflows, kind, depth, has_lanes, sparsity)
    is_chained = top >= 0
    if is_chained.any():
        depth = _climb(parent, (parent >= 0) & (~is_chained | (top == np.arange(count))))[1]
    # Leaves that would run alone, between the nodes of a long path, can all go first instead.
    is_early = ~is_chained & ~has_lanes & (np.bincount(parent[parent >= 0], minlength=count) == 0)
    if is_early.sum() >= _MIN_LANES:
        is_early &= _counts(is_early.astype(int), kind) >= _MIN_LANES
        depth, has_lanes = np.where(is_early, depth.max() + 1, depth), has_lanes | is_early
    matrix, rows = _with_batch_axes(tree, inflows, depth, matrix, rows, has_lanes & ~is_chained & ~has_terms)
    # Small matrices that each serve few of the nodes at one depth would only break up the step.
    sharers = _counts(depth, matrix)
    is_rare = ~is_chained & has_lanes & (sharers < np.minimum(_counts(depth, kind), _MIN_LANES))
    matrix = np.where(is_rare & (tree.sizes.prod(1) < _MIN_LARGE_MATRIX), -1, matrix)

    part = _parts(tree, inflows, root, is_chained, sparsity.work(tree.sizes), matrix)
    inflow_kind = np.where(is_chained, 0, _kinds_of_inflow(inflows, count))
    step = numbered([part, -depth, top, kind, matrix, inflow_kind])[1]
    # Side by side, nodes go in the order of their variables, which is usually that of their factors' columns.
    nodes = np.argsort(
        step * max(count, len(tree.variables)) + np.where(is_chained, np.arange(count), tree.order)
    )
    lengths = np.bincount(step)
    starts = np.cumsum(lengths) - lengths
    first = nodes[starts]
    in_matrix = inflows.reads_beyond(rows) & (matrix[inflows.node] >= 0)
    return StepOrder(
        nodes, starts, part[first], is_chained[first], _renumbered(matrix[first]), rows[first], in_matrix
    )


def _find_chains(
    tree: EliminationTree,
    inflows: Inflows,
    kind: np.ndarray,
    depth: np.ndarray,
    has_lanes: np.ndarray,
    sparsity: Sparsity,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By node, the top of its chain and its matrix's number, or -1; and the axes of the matrix's rows."""
    parent, states, entries = tree.parent, tree.sizes[:, 0], tree.sizes[:, 1:].prod(1)
    link, has_terms = np.full(len(parent), -1), sparsity.kind >= 0
    is_link = (inflows.source < 0) & ~inflows.has_pattern
    link[inflows.column[is_link]] = inflows.layout[is_link]
    beside_others = np.maximum(_MIN_CHAIN_BESIDE_OTHERS, _MIN_CHAIN_WORK // (states * entries))
    chains = functools.partial(_chains, parent, link, np.where(has_lanes, beside_others, _MIN_CHAIN))
    rows = np.zeros(tree.sizes.shape, bool)
    rows[:, 0] = True
    matrix = _matrices(inflows, inflows.reads_beyond(rows), (entries > 1) & ~has_terms)
    top = chains(matrix >= 0, kind, matrix)
    # Nodes that share matrices with those beside them, and not along their chain, are best left side by side.
    is_free = (top < 0) & ((matrix < 0) | (_counts(depth, matrix) < _MIN_LANES))
    if sparsity.terms:
        is_free &= ~(has_terms & has_lanes & (sparsity.work(tree.sizes) < _MIN_TERMS_ALONE))
    others = chains(is_free, kind)

    # Where a chain's message is over several variables, its matrix can have a row for each entry of that.
    is_joint = (
        (others >= 0) & (entries > states) & (entries <= np.minimum(_MAX_FILL * states, _MAX_JOINT_ROWS))
    ) & ~has_terms
    if is_joint.any():
        below = np.flatnonzero(is_joint & (others != np.arange(len(others))))
        incoming = np.full(len(parent), -1)
        incoming[others[below]] = link[below]
        incoming = incoming[others]
        beyond = inflows.reads_beyond(inflows.layouts[incoming, 1] > 0) & is_joint[inflows.node]
        joint = _matrices(inflows, beyond, is_joint)
        found = chains(joint >= 0, others, joint)
        top = np.maximum(top, found)
        matrix = np.where(found < 0, matrix, len(parent) + numbered([joint, incoming])[1])
        rows[found >= 0] |= inflows.layouts[incoming[found >= 0], 1] > 0
        others = chains(is_free & (found < 0), kind)
    return np.maximum(top, others), np.where(others < 0, matrix, -1), rows


def _with_batch_axes(
    tree: EliminationTree,
    inflows: Inflows,
    depth: np.ndarray,
    matrix: np.ndarray,
    rows: np.ndarray,
    allowed: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The matrices and their rows, where nodes side by side share their widest factor and not all the rest.

    The rows then take in every axis that the rest read, such as a rate in a phylogeny.
    """
    allowed = allowed & (tree.sizes[:, 2:] > 1).any(1)
    if not allowed.any():
        return matrix, rows
    sizes, is_read = inflows.layouts[:, 0], inflows.layouts[:, 1] > 0
    reach = np.where(is_read, sizes, 1).prod(1)[inflows.layout] * (inflows.source >= 0)
    widest = np.zeros(len(matrix), int)
    np.maximum.at(widest, inflows.node, reach)
    rest = np.flatnonzero(allowed[inflows.node] & (reach < widest[inflows.node]))
    wider, (which, axis) = rows.copy(), np.nonzero(is_read[inflows.layout[rest]])
    wider[inflows.node[rest[which]], axis] = True
    count, states = np.where(wider, tree.sizes, 1).prod(1), tree.sizes[:, 0]
    allowed &= (count <= np.minimum(_MAX_BATCH * states, _MAX_JOINT_ROWS)) & (2 * count < tree.sizes.prod(1))
    found = _matrices(inflows, inflows.reads_beyond(wider) & allowed[inflows.node], allowed)
    sharers = _counts(depth, found)
    is_better = (
        (found >= 0) & (sharers >= _MIN_BATCHED_USERS) & ((matrix < 0) | (sharers > _counts(depth, matrix)))
    )
    found = matrix.max() + 1 + numbered([found, *wider.T.astype(np.int8)])[1]
    return np.where(is_better, found, matrix), np.where(is_better[:, None], wider, rows)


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


def _matrices(inflows: Inflows, chosen: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """A number for each allowed node whose chosen inflows are the same as those of many others; or -1."""
    wide = np.flatnonzero(chosen)
    counts = np.bincount(inflows.node[wide], minlength=len(allowed))
    wide = wide[counts[inflows.node[wide]] <= _MAX_MATRIX_FACTORS]
    if not len(wide):
        return np.full(len(counts), -1)
    wide = wide[np.argsort(inflows.node[wide], kind="stable")]
    counts[counts > _MAX_MATRIX_FACTORS] = 0
    rows = np.full((counts.max(), len(counts)), -1)
    rows[ragged_arange(counts), inflows.node[wide]] = numbered([x[wide] for x in inflows[1:4]])[1]
    which = numbered(rows)[1]
    return np.where(allowed & (counts > 0) & (np.bincount(which)[which] >= _MIN_MATRIX_USERS), which, -1)


def _chains(
    parent: np.ndarray, link: np.ndarray, shortest: np.ndarray, allowed: np.ndarray, *labels: np.ndarray
) -> np.ndarray:
    """The top of each node's chain, or -1.

    A chain is a path of allowed nodes that agree in all labels and, below the top, in their `link`.
    """
    joins = allowed & (link >= 0) & allowed[parent]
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
    top = tops(np.where(heir[parent] == np.arange(len(parent)), parent, np.arange(len(parent))))
    return np.where((np.bincount(top, minlength=len(top)) >= shortest)[top], top, -1)


def _kinds_of_inflow(inflows: Inflows, count: int) -> np.ndarray:
    """A number for each node's set of sources and layouts. Sets that collide only make a step slower."""
    kinds = np.zeros(count, np.int64)
    np.bitwise_or.at(kinds, inflows.node, 1 << numbered([inflows.source, inflows.layout])[1] % 31)
    return numbered([kinds])[1]


def _parts(
    tree: EliminationTree,
    inflows: Inflows,
    root: np.ndarray,
    is_chained: np.ndarray,
    work: np.ndarray,
    matrix: np.ndarray,
) -> np.ndarray:
    """Each node's part. The parts have about equal work, and do not depend on the machine."""
    work = np.bincount(root, work, len(root))
    total, alone = work.sum(), np.count_nonzero(~is_chained)
    together = 1 if total >= _WORK_OF_FULL_VECTORS * alone else _MIN_PART_COMPONENTS
    count = int(min(total // _PART_WORK, tree.components // together, _MAX_PARTS))
    while count > 1:
        part = _renumbered(((np.cumsum(work) - work / 2) * (count / total)).astype(int)[root])
        # Each part adds to its own copy of the marginals of a table that other parts read.
        shared = sum(
            math.prod(g.stored_shape) * g.width for i, g in enumerate(tree.groups) if spans(inflows, i, part)
        )
        users = np.flatnonzero(matrix >= 0)
        set_up = np.maximum(_MATRIX_SET_UP, _PRODUCTS_IN_SET_UP * tree.sizes[users].prod(1))
        in_each, once = numbered([matrix[users], part[users]])[0], numbered([matrix[users]])[0]
        shared += (set_up[in_each].sum() - set_up[once].sum()) // count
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
