"""The elimination plan, made from scopes and sizes alone.

Each variable has a table over itself and its later neighbours. Summing the variable out leaves a
message, which joins the table of the first of those neighbours. A step runs a batch of such paths.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax.sharding import Mesh

from sumout._base.arrays import Array, Shape, members, shrink, unique_rows
from sumout._execute.xla import schedule
from sumout._execute.xla.chain import Chain
from sumout._graph.factors import FactorGroup, Variables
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
    """Columns of one source (a factor group, or an earlier step's messages) that join a step's tables.

    `place` gives the table axis for each axis of the source, or -1 for an axis of padding; it has a row
    per column if they differ. If the paths or the positions all read one column each, `shared` has those
    columns by (position, path), with size 1 on the other axis, and each is held only once.
    """

    source: int
    columns: np.ndarray
    positions: np.ndarray
    place: np.ndarray
    shared: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Step:
    chain: Chain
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
        """The entries held at once. A shared table is not laid out for each position of each path."""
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
class Plan:
    """Sources are numbered through the factor groups, then through the steps."""

    variables: Variables
    groups: tuple[FactorGroup, ...]
    steps: tuple[Step, ...]
    mesh: Mesh | None = None

    @property
    def work(self) -> int:
        return sum(step.work for step in self.steps)

    @property
    def stored(self) -> int:
        return sum(step.stored for step in self.steps)

    @property
    def components(self) -> int:
        return sum(int(step.roots.sum()) for step in self.steps)


def make_plan(tree: EliminationTree) -> Plan:
    """Raises IntractableError if the padded tables would not fit the budget."""
    variables, groups, copies = tree.variables, tree.groups, tree.copies
    if not len(variables):
        return Plan(variables, groups, ())
    # Appending -1 maps -1 to itself.
    named, count = np.append(tree.order, -1), len(tree.order)
    scopes, parent, sizes, links, rank = tree.scopes, tree.parent, tree.sizes, tree.links, tree.node_of
    batches = list(schedule.batches(parent, sizes, links))
    step_of, position_of = np.full(count + 1, -1), np.empty(count + 1, int)
    for i, nodes in enumerate(batches):
        step_of[nodes[nodes >= 0]] = i
    # Paths in the order of the steps that read their messages, so that each reads a slice.
    batches = [nodes[:, np.argsort(step_of[parent[nodes[-1]]], kind="stable")] for nodes in batches]
    for nodes in batches:
        position_of[nodes] = np.arange(nodes.size).reshape(nodes.shape)
    chains = [_chain(nodes, sizes, links) for nodes in batches]
    separators = [
        scopes[nodes[-1], 1 : len(chain.axes)] for nodes, chain in zip(batches, chains, strict=True)
    ]
    sources = [(rank[group.scopes], group.columns) for group in groups]
    sources += [(rows, np.arange(len(rows))) for rows in separators]
    inflows: list[list[Inflow]] = [[] for _ in batches]
    for source, (rows, columns) in enumerate(sources):
        home = earliest(rows)
        rows, columns, home = rows[home >= 0], columns[home >= 0], home[home >= 0]
        place = locate(rows, scopes[home])
        for i, mine in enumerate(members(step_of[home], len(batches))):
            if len(mine):
                inflows[i] += _inflows(
                    source, columns[mine], position_of[home[mine]], place[mine], batches[i]
                )

    steps = [
        Step(chains[i], named[nodes], named[separators[i]], _shared_one_way(inflows[i], chains[i].axes))
        for i, nodes in enumerate(batches)
    ]
    if copies is not None:
        steps = [replace(step, copies=copies[step.variables[-1]]) for step in steps]
    work = sum(step.work for step in steps)
    plan = Plan(variables, tuple(groups), tuple(replace(s, scaled=_worth_scaling(s, work)) for s in steps))
    if not variables.fits(plan.stored):
        raise tree.refusal(plan.stored)
    return plan


def _worth_scaling(step: Step, total_work: int) -> bool:
    return (
        1 < step.chain.length < _MAX_SCALED_LENGTH
        and step.chain.regular
        and step.variables.size >= _MIN_SCALED_POSITIONS
        and step.work >= min(total_work / 4, _ALWAYS_SCALED_WORK)
    )


def _chain(nodes: np.ndarray, sizes: np.ndarray, links: np.ndarray) -> Chain:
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
    return Chain(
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
    for layout, mine in zip(layouts, members(which, len(layouts)), strict=True):
        shared = _shared(columns[mine], positions[mine], nodes)
        yield Inflow(source, columns[mine], positions[mine], layout, shared)


def _shared(columns: np.ndarray, positions: np.ndarray, nodes: np.ndarray) -> np.ndarray | None:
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
    """A table for each position plus one for each path is one for each of both. So unshare the smaller."""

    def entries(own: Sequence[Inflow]) -> int:
        return math.prod(axes[axis] for axis in {int(a) for inflow in own for a in inflow.place} - {-1})

    ways = [[x for x in inflows if x.shared is not None and x.shared.shape[axis] > 1] for axis in (0, 1)]
    unshared = min(ways, key=entries) if all(ways) else []
    return tuple(replace(x, shared=None) if x in unshared else x for x in inflows)
