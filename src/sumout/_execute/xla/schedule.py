"""The schedule: an elimination tree as a short sequence of batches, each of paths that run side by side."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax.sharding import Mesh

from sumout._base.arrays import Array, Shape, shrink
from sumout._base.labels import members, unique_rows
from sumout._execute.xla.chain import ChainLayout
from sumout._execute.xla.paths import batched_paths
from sumout._plan.tree import EliminationTree, earliest, locate

# Up to this many layouts of one source are each broadcast; more are read by one gather.
_MAX_LAYOUTS = 3
# The scaled recursion doubles the code to compile, which fewer positions than this do not repay.
_MIN_SCALED_POSITIONS = 32
# Nor does a small share of the work, unless it is this many entries.
_ALWAYS_SCALED_WORK = 2**16
# In float32 it adds up exponents in an int32, which could overflow on a longer path than this.
_MAX_SCALED_LENGTH = 2**24


@dataclass(frozen=True, eq=False)
class Inflow:
    """Columns of one source (a factor group, or an earlier batch's messages) that join a batch's tables.

    `place` gives the table axis for each axis of the source, or -1 for an axis of padding; it has a row
    per column if they differ. If the paths or the positions all read one column each, `shared` has those
    columns by (position, path), with size 1 on the other axis, and each is held only once.
    """

    source: int
    columns: np.ndarray  # (factors,): the source's column for each
    positions: np.ndarray  # (factors,): flat indices into (position, path)
    place: np.ndarray
    shared: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Batch:
    """Paths of the tree that run side by side, as one loop over their positions."""

    chain: ChainLayout
    variables: np.ndarray  # (position, path); -1 before a short path starts
    separators: np.ndarray  # (path, axis): the variables of each path's last message
    inflows: tuple[Inflow, ...]
    scaled: bool = False
    copies: np.ndarray | None = None  # how many times each path counts

    @property
    def roots(self) -> np.ndarray:
        """Which paths end their component."""
        return np.asarray((self.separators < 0).all(1))

    def counted(self, values: Array) -> Array:
        """Values by path, each times the copies that it stands for."""
        return values if self.copies is None else values * self.copies.astype(values.dtype)

    @property
    def work(self) -> int:
        return math.prod(self.chain.axes) * self.variables.size

    @property
    def stored(self) -> int:
        """The entries held at once, each as a value and as its derivative.

        XLA holds up to four arrays of the laid-out size: logs and weights, and the marginals of both. That
        covers the fallback to log space, decoding, and adjoints. With no messages, three are enough.
        """
        return self.laid_out * (3 if len(self.chain.axes) == 1 else 4) // 2

    @property
    def laid_out(self) -> int:
        """The entries of the potentials and messages. A shared table is not repeated for each position."""
        axes = self.chain.axes
        varying = [inflow.place for inflow in self.inflows if inflow.shared is None]
        gathered = sum(len(place) for place in varying if place.ndim == 2) * math.prod(axes)
        if self.chain.length == 1 or gathered or self.chain.sizes is not None:
            return self.work + gathered
        used = {0}.union(*(place.tolist() for place in varying)) - {-1}
        per_position = math.prod(axes[axis] for axis in used) + math.prod(axes[1:])
        shared = [inflow.shared.size for inflow in self.inflows if inflow.shared is not None]
        return per_position * self.variables.size + math.prod(axes) * max([self.chain.paths, *shared])


@dataclass(frozen=True, eq=False)
class Schedule:
    """Sources of inflows are numbered through the `groups` factor groups, then through the batches."""

    groups: int
    batches: tuple[Batch, ...]
    dtype: np.dtype
    mesh: Mesh | None

    @property
    def stored(self) -> int:
        return sum(batch.stored for batch in self.batches)


def make_schedule(tree: EliminationTree, dtype: np.dtype, mesh: Mesh | None) -> Schedule:
    batches = _batches(tree) if len(tree.order) else []
    work = sum(batch.work for batch in batches)
    return Schedule(
        len(tree.groups), tuple(replace(b, scaled=_worth_scaling(b, work)) for b in batches), dtype, mesh
    )


def _batches(tree: EliminationTree) -> list[Batch]:
    scopes, parent, count = tree.scopes, tree.parent, len(tree.order)
    grids = list(batched_paths(parent, tree.sizes, tree.links))
    # By node, with an extra last entry for -1, which stands for no node.
    variable_of, batch_of, position_of = (
        np.append(tree.order, -1),
        np.full(count + 1, -1),
        np.empty(count + 1, int),
    )
    for i, nodes in enumerate(grids):
        batch_of[nodes[nodes >= 0]] = i
    # Paths in the order of the batches that read their messages, so that each reads a slice.
    grids = [nodes[:, np.argsort(batch_of[parent[nodes[-1]]], kind="stable")] for nodes in grids]
    for nodes in grids:
        position_of[nodes] = np.arange(nodes.size).reshape(nodes.shape)
    chains = [_chain(nodes, tree.sizes, tree.links) for nodes in grids]
    separators = [scopes[nodes[-1], 1 : len(chain.axes)] for nodes, chain in zip(grids, chains, strict=True)]
    sources = [(tree.node_of[group.scopes], group.columns) for group in tree.groups]
    sources += [(rows, np.arange(len(rows))) for rows in separators]
    inflows: list[list[Inflow]] = [[] for _ in grids]
    for source, (rows, columns) in enumerate(sources):
        home = earliest(rows)
        rows, columns, home = rows[home >= 0], columns[home >= 0], home[home >= 0]
        place = locate(rows, scopes[home])
        for i, some in enumerate(members(batch_of[home], len(grids))):
            if len(some):
                inflows[i] += _inflows(source, columns[some], position_of[home[some]], place[some], grids[i])
    return [
        Batch(
            chains[i],
            variable_of[nodes],
            variable_of[separators[i]],
            _shared_one_way(inflows[i], chains[i].axes),
            copies=None if tree.copies is None else tree.copies[variable_of[nodes[-1]]],
        )
        for i, nodes in enumerate(grids)
    ]


def _worth_scaling(batch: Batch, total_work: int) -> bool:
    return (
        1 < batch.chain.length < _MAX_SCALED_LENGTH
        and batch.chain.regular
        and batch.variables.size >= _MIN_SCALED_POSITIONS
        and batch.work >= min(total_work / 4, _ALWAYS_SCALED_WORK)
    )


def _chain(nodes: np.ndarray, sizes: np.ndarray, links: np.ndarray) -> ChainLayout:
    """The shape of the batch whose nodes, of (position, path), are given."""
    active = nodes >= 0
    most = sizes[nodes[active]].max(0)
    axes: Shape = (int(most[0]), *(int(n) for n in most[1:] if n > 1))
    sizes = np.where(active[..., None], sizes[nodes, : len(axes)], axes)
    links = np.where(active[:-1, :, None], links[nodes[:-1], : len(axes) - 1], -1)
    used = links[active[:-1]]
    if not len(used):
        link = np.full(len(axes) - 1, -1)
    elif (used == used[0]).all():
        link = used[0]
    else:
        link = np.pad(links, [(1, 0), (0, 0), (0, 0)], constant_values=-1)
    padded = (sizes != axes).any()
    return ChainLayout(
        axes,
        len(nodes),
        nodes.shape[1],
        link,
        None if active.all() else active,
        sizes.astype(np.int32) if padded else None,
    )


def _inflows(
    source: int, columns: np.ndarray, positions: np.ndarray, place: np.ndarray, nodes: np.ndarray
) -> Iterator[Inflow]:
    layouts, which = unique_rows(place)
    if len(layouts) > _MAX_LAYOUTS:
        yield Inflow(source, columns, positions, place)
        return
    for layout, some in zip(layouts, members(which, len(layouts)), strict=True):
        shared = _shared(columns[some], positions[some], nodes)
        yield Inflow(source, columns[some], positions[some], layout, shared)


def _shared(columns: np.ndarray, positions: np.ndarray, nodes: np.ndarray) -> np.ndarray | None:
    """The columns by (position, path), if every node has one and they are constant along an axis."""
    if len(nodes) == 1 or len(columns) != np.count_nonzero(nodes >= 0):
        return None
    grid = np.full(nodes.shape, -1)
    grid.flat[positions] = columns
    for axis in (0, 1):
        common = grid.max(axis, keepdims=True)
        if nodes.shape[axis] > 1 and (common >= 0).all() and ((grid == common) | (nodes < 0)).all():
            return shrink(common)
    return None


def _shared_one_way(inflows: Sequence[Inflow], axes: Shape) -> tuple[Inflow, ...]:
    """Keep shared either the inflows that vary by position or those that vary by path, whichever are larger.

    The sum of both kinds would be a whole table for each position of each path.
    """

    def entries(alike: Sequence[Inflow]) -> int:
        return math.prod(axes[axis] for axis in {int(a) for inflow in alike for a in inflow.place} - {-1})

    ways = [[x for x in inflows if x.shared is not None and x.shared.shape[axis] > 1] for axis in (0, 1)]
    unshared = min(ways, key=entries) if all(ways) else []
    return tuple(replace(x, shared=None) if x in unshared else x for x in inflows)
