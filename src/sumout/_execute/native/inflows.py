"""Everything that joins a node's table: its factors, and its children's messages."""

from typing import NamedTuple

import numpy as np

from sumout._base.labels import unique_rows
from sumout._plan.sparsity import Sparsity
from sumout._plan.tree import EliminationTree


class Inflows(NamedTuple):
    """One entry for each factor and each message, in the first five arrays.

    A factor's `source` is its group. A message's is -1, and its `column` is the node that sends it. Each row
    of `layouts`, of shape (layouts, 2, axes), has a table's sizes and the source's stride along each axis.
    At a node with terms the table is the inner one, and the inflow that `has_pattern` has no real layout.
    """

    node: np.ndarray
    source: np.ndarray
    column: np.ndarray
    layout: np.ndarray
    has_pattern: np.ndarray
    layouts: np.ndarray

    def reads_beyond(self, axes: np.ndarray) -> np.ndarray:
        """Whether each depends on an axis of its node's table that `axes`, of (nodes, axes), leaves out."""
        by_axis = zip(self.layouts[:, 1].T > 0, ~axes.T, strict=True)
        return np.logical_or.reduce([is_read[self.layout] & is_out[self.node] for is_read, is_out in by_axis])


def find_inflows(
    tree: EliminationTree, sparsity: Sparsity, shapes: np.ndarray, shape_of: np.ndarray
) -> Inflows:
    """`shapes` has the distinct shapes of the tables that are laid out, and `shape_of` each node's."""
    parts, layouts, count = [], [], 0

    def add(node: np.ndarray, source: int, column: np.ndarray, place: np.ndarray) -> None:
        nonlocal count
        kinds, which = unique_rows(np.column_stack([shape_of[node].astype(np.int32), place]))
        parts.append((node, np.full(len(node), source, np.int32), column.astype(np.int32), count + which))
        layouts.append(_layouts(shapes[kinds[:, 0]], kinds[:, 1:]))
        count += len(kinds)

    for source, group in enumerate(tree.groups):
        node, place = tree.placed(group)
        add(node, source, group.columns, place)
    senders = np.flatnonzero(tree.parent >= 0)
    add(tree.parent[senders], -1, senders, tree.links[senders])
    nodes, sources, columns, layout = map(np.concatenate, zip(*parts, strict=True))
    distinct, which = unique_rows(np.concatenate(layouts))
    has_pattern = np.zeros(len(nodes), bool)
    if sparsity.terms:
        has_pattern = np.where(
            sources < 0, sparsity.sender[nodes] == columns, sparsity.source[nodes] == sources
        )
    return Inflows(
        nodes, sources, columns, which[layout], has_pattern, distinct.reshape(-1, 2, shapes.shape[1])
    )


def with_row_layouts(inflows: Inflows, sizes: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All the layouts; and for tables of these sizes, the one that numbers the joint states of the `rows`."""
    kinds, which = unique_rows(np.column_stack([sizes, np.where(rows, np.arange(rows.shape[1]), -1)]))
    own = _layouts(*np.split(kinds, 2, 1)).reshape(-1, *inflows.layouts.shape[1:])
    return np.concatenate([inflows.layouts, own]), len(inflows.layouts) + which


def _layouts(sizes: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Sizes and then strides, for row-major sources whose axes lie on the tables' axes `place`, or -1."""
    rows, strides, stride = np.arange(len(sizes)), np.zeros_like(sizes), np.ones(len(sizes), int)
    for axis in place.T[::-1]:
        size = np.where(axis >= 0, sizes[rows, axis], 1)
        strides[rows, axis] += np.where(size > 1, stride, 0)
        stride *= size
    return np.column_stack([sizes, strides])
