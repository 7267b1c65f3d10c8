"""Cut the elimination tree into paths, and batch the paths that can run side by side.

Nodes are numbered in elimination order, so a parent comes after its children. Each round takes the
paths that hang free; the number of leaves then halves, which bounds the program's size.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sumout._base.labels import members, ragged_arange, tops, unique_rows

# Padding this many table entries costs less than one more batch in the compiled program.
_FREE_PADDING = 4096
# Groups of paths smaller than this may share a batch with others of a different shape.
_SMALL_BATCH = 2**16


class _Paths(NamedTuple):
    """Paths end to end, each from its bottom to its top."""

    nodes: np.ndarray
    lengths: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def owner(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def truncated(self, lengths: np.ndarray) -> "_Paths":
        return _Paths(self.nodes[ragged_arange(self.lengths) < lengths[self.owner]], lengths)


def batched_paths(parent: np.ndarray, sizes: np.ndarray, links: np.ndarray) -> Iterator[np.ndarray]:
    """Arrays of nodes by (position, path) in an order that can run, padded with -1 at the front.

    `sizes` has each node's table shape, and `links` where its message's axes lie in its parent's.
    """
    shape_kind = unique_rows(sizes)[1]
    link_kind = unique_rows(np.column_stack([shape_kind, links]))[1]
    link_kind[(parent < 0) | (shape_kind != shape_kind[parent])] = -1
    entries = sizes.prod(1, dtype=float)
    waiting = np.ones(len(parent), bool)
    while waiting.any():
        paths = _hanging_paths(parent, np.flatnonzero(waiting))
        paths = _up_to_regular_run(paths, link_kind)
        paths = _up_to_change_of_size(paths, entries)
        waiting[paths.nodes] = False
        yield from _batched(paths, sizes, link_kind)


def _hanging_paths(parent: np.ndarray, nodes: np.ndarray) -> _Paths:
    """From each leaf up to the last node before a fork."""
    itself, has_parent = np.arange(len(nodes)), parent[nodes] >= 0
    above = np.where(has_parent, np.searchsorted(nodes, parent[nodes]), itself)
    children = np.bincount(above[has_parent], minlength=len(nodes))
    top = tops(np.where(children[above] == 1, above, itself))
    hanging = np.zeros(len(nodes), bool)
    hanging[top[children == 0]] = True
    chosen = np.flatnonzero(hanging[top])
    return _Paths(
        nodes[chosen[np.argsort(top[chosen], kind="stable")]],
        np.bincount(top[chosen])[hanging[: top[chosen].max() + 1]],
    )


def _up_to_regular_run(paths: _Paths, link_kind: np.ndarray) -> _Paths:
    """Where half a path repeats one step, set that run apart, so that it gets the tuned kernel."""
    kind, ends = link_kind[paths.nodes], paths.starts + paths.lengths - 1
    kind[ends] = -1
    first = np.flatnonzero(np.diff(kind, prepend=-2))
    count, owner = np.diff(first, append=len(kind)), paths.owner[first]
    long = (kind[first] >= 0) & (count >= 2) & (2 * count >= paths.lengths[owner])
    offset = first[long] - paths.starts[owner[long]]
    lengths = paths.lengths.copy()
    lengths[owner[long]] = np.where(offset > 0, offset, count[long] + 1)
    return paths.truncated(lengths)


def _up_to_change_of_size(paths: _Paths, entries: np.ndarray) -> _Paths:
    """Where padding to the largest table would be wasteful, set the stretch of large tables apart."""
    entries, starts = entries[paths.nodes], paths.starts
    most = np.maximum.reduceat(entries, starts)
    wasteful = most * paths.lengths > 2 * np.add.reduceat(entries, starts) + 16 * _FREE_PADDING
    if not wasteful.any():
        return paths
    position, large = ragged_arange(paths.lengths), 2 * entries > most[paths.owner]
    first = np.minimum.reduceat(np.where(large, position, len(position)), starts)
    last = np.maximum.reduceat(np.where(large, position, 0), starts)
    return paths.truncated(np.where(wasteful, np.where(first > 0, first, last + 1), paths.lengths))


class _Group(NamedTuple):
    """Paths padded to one shape. `kind` is their common link, or -1; `useful` counts unpadded entries."""

    paths: np.ndarray
    axes: np.ndarray
    length: int
    kind: int
    useful: float

    def joined(self, other: "_Group") -> "_Group | None":
        """Both groups as one, unless that wastes too much on padding."""
        axes, length = np.maximum(self.axes, other.axes), max(self.length, other.length)
        useful = self.useful + other.useful
        alike = self.kind == other.kind and np.array_equal(self.axes, other.axes)
        padded = math.prod(axes.tolist()) * length * (len(self.paths) + len(other.paths))
        if padded > 2 * useful + _FREE_PADDING or not (alike or useful <= _SMALL_BATCH):
            return None
        return _Group(np.append(self.paths, other.paths), axes, length, self.kind if alike else -1, useful)


def _batched(paths: _Paths, sizes: np.ndarray, link_kind: np.ndarray) -> Iterator[np.ndarray]:
    starts, lengths = paths.starts, paths.lengths
    axes, kind = np.maximum.reduceat(sizes[paths.nodes], starts), link_kind[paths.nodes]
    kind[starts + lengths - 1] = np.where(lengths > 1, kind[starts], -1)
    kind = np.where(np.minimum.reduceat(kind, starts) == np.maximum.reduceat(kind, starts), kind[starts], -1)
    classes, which = unique_rows(np.column_stack([axes, kind, np.ceil(np.log2(lengths)).astype(int)]))
    groups: list[_Group] = []
    for row, chosen in zip(classes[::-1], members(which, len(classes))[::-1], strict=True):
        useful = row[:-2].prod(dtype=float) * lengths[chosen].sum()
        group = _Group(chosen, row[:-2], int(lengths[chosen].max()), int(row[-2]), useful)
        for i, earlier in enumerate(groups):
            if (joined := earlier.joined(group)) is not None:
                groups[i] = joined
                break
        else:
            groups.append(group)
    for group in groups:
        chosen = np.sort(group.paths)
        position = np.arange(group.length)[:, None] - (group.length - lengths[chosen])
        yield np.where(position >= 0, paths.nodes[starts[chosen] + position.clip(0)], -1)
