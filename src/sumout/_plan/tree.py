"""The elimination tree, made from scopes, sizes and patterns alone.

Each variable has a table over itself and its later neighbours. Summing the variable out leaves a
message, which joins the table of the first of those neighbours: its parent in the tree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sumout._base.labels import ragged_arange, tops
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Variables
from sumout._plan.interaction import refusal
from sumout._plan.order import Order, choose_order
from sumout._plan.sparsity import Placed, Sparsity, find_sparsity, without_patterns
from sumout.errors import IntractableError


@dataclass(frozen=True, eq=False)
class EliminationTree:
    """Node `i` sums out the variable `order[i]`, so children come before their parents.

    Row `i` of `scopes`, of shape (nodes, axes), has the nodes on the axes of node `i`'s table: itself, then
    those of its message, larger ones first, then -1. A factor joins the table of its earliest node.

    With `copies`, of shape (variables,), each variable's component counts that many times, and those with
    no copies have no nodes. Such a tree gives only the total and its derivatives.
    """

    variables: Variables
    groups: tuple[FactorGroup, ...]
    order: np.ndarray
    scopes: np.ndarray
    copies: np.ndarray | None = None

    @cached_property
    def node_of(self) -> np.ndarray:
        """Each variable's node. The extra last entry maps -1 to itself."""
        return _nodes(self.order, len(self.variables))

    @cached_property
    def parent(self) -> np.ndarray:
        """Each node's parent, or -1 for the root of a component."""
        return earliest(self.scopes[:, 1:])

    @cached_property
    def root(self) -> np.ndarray:
        """The root of each node's component."""
        return tops(np.where(self.parent < 0, np.arange(len(self.parent)), self.parent))

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each table's shape, of (nodes, axes), padded with 1."""
        return self.variables.sizes[np.append(self.order, -1)][self.scopes]

    @cached_property
    def links(self) -> np.ndarray:
        """For each axis of each node's message, the axis of the parent's table; of (nodes, axes - 1)."""
        return locate(self.scopes[:, 1:], self.scopes[self.parent])

    def placed(self, group: FactorGroup) -> Placed:
        """Where the group's factors join the tables."""
        scopes = self.node_of[group.scopes]
        node = earliest(scopes)
        return Placed(node, locate(scopes, self.scopes[node]))

    @cached_property
    def sparsity(self) -> Sparsity:
        """Which nodes sum a list of terms, for an executor that can, in place of a full table."""
        if not len(self.order) or all(group.pattern is None for group in self.groups):
            return without_patterns(len(self.order))
        factors, messages = [self.placed(group) for group in self.groups], Placed(self.parent, self.links)
        return find_sparsity(self.variables, self.groups, factors, messages, self.sizes)

    @property
    def work(self) -> int:
        """The table entries and terms that one sweep visits."""
        return int(self.sparsity.work(self.sizes).sum())

    @property
    def components(self) -> int:
        return int(np.count_nonzero(self.parent < 0))

    @cached_property
    def widest(self) -> np.ndarray:
        """The variables of the largest table."""
        nodes = self.scopes[self._largest] if len(self.order) else self.order
        return self.order[nodes[nodes >= 0]]

    @property
    def largest_table(self) -> int:
        """The most values that one node holds."""
        if len(self.order) and (kind := self.sparsity.kind[self._largest]) >= 0:
            return self.sparsity.terms[kind].held
        return math.prod(self.variables.sizes[self.widest].tolist())

    @cached_property
    def _largest(self) -> int:
        held = np.log([terms.held for terms in self.sparsity.terms]).tolist()
        return int(self.sparsity.by_node(held, np.log(self.sizes).sum(1)).argmax())

    def refusal(self, entries: int) -> IntractableError:
        """The error for a way to run this tree that holds this many entries."""
        return refusal(self.variables, self.groups, self.widest, entries)

    def require_room(self, entries: int) -> None:
        if not self.variables.fits(entries):
            raise self.refusal(entries)


def elimination_tree(
    variables: Variables, groups: Sequence[FactorGroup], copies: np.ndarray | None = None
) -> EliminationTree:
    """Raises IntractableError if no executor could run the tree within the budget."""
    ids = np.arange(len(variables)) if copies is None else np.flatnonzero(copies)
    if not len(ids):
        return EliminationTree(variables, tuple(groups), ids, np.zeros((0, 1), np.int32), copies)
    return tree_of(variables, groups, choose_order(variables, groups, ids), copies)


def tree_of(
    variables: Variables, groups: Sequence[FactorGroup], chosen: Order, copies: np.ndarray | None = None
) -> EliminationTree:
    """The tree for an order of at least one variable. Raises IntractableError as `elimination_tree` does."""
    count = len(chosen.variables)
    has_patterns = any(group.pattern is not None for group in groups)
    _require_room(variables, groups, chosen, has_patterns)
    rows = np.repeat(np.arange(count), chosen.counts)
    around = _nodes(chosen.variables, len(variables))[chosen.neighbours]
    scopes = np.full((count, 1 + chosen.counts.max()), -1, np.int32)
    scopes[:, 0] = np.arange(count)
    if scopes.shape[1] > 2:
        around = around[np.lexsort((around, -variables.sizes[chosen.neighbours], rows))]
    scopes[rows, 1 + ragged_arange(chosen.counts)] = around
    tree = EliminationTree(variables, tuple(groups), chosen.variables, scopes, copies)
    if has_patterns:
        tree.require_room(tree.largest_table)
        tree.require_room(int(tree.sparsity.entries(tree.sizes).sum()))
    return tree


def _require_room(
    variables: Variables, groups: Sequence[FactorGroup], order: Order, has_patterns: bool
) -> None:
    """Refuse if the largest table, all the messages together, or the tree's own arrays exceed the budget.

    With patterns only the last is known so far, unless a table's entries are too many even to number.
    """
    bits, count = np.log2(variables.sizes), len(order.counts)
    message_bits = np.bincount(np.repeat(np.arange(count), order.counts), bits[order.neighbours], count)
    node = int((message_bits + bits[order.variables]).argmax())
    widest = np.append(
        order.neighbours[order.counts[:node].sum() :][: order.counts[node]], order.variables[node]
    )
    entries = math.prod(variables.sizes[widest].tolist())
    if variables.fits(entries) or (has_patterns and entries < 2**62):
        # Every row of the tree is as long as the longest, and a cell costs half as much as a reference.
        cells = count * (1 + int(order.counts.max()))
        messages = 0 if has_patterns else round(np.exp2(message_bits).sum())
        entries = max(messages, variables.entries_to_track(cells // 2) or 0)
    if not variables.fits(entries):
        raise refusal(variables, groups, widest, entries)


def _nodes(order: np.ndarray, count: int) -> np.ndarray:
    nodes = np.full(count + 1, -1, np.int32)
    nodes[order] = np.arange(len(order))
    return nodes


def earliest(rows: np.ndarray) -> np.ndarray:
    """Each row's least entry other than -1, or -1."""
    return rows.astype(np.uint32).min(1, initial=2**32 - 1).astype(np.int32)


def locate(rows: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Where each entry stands in the same row of `within`; -1 stays -1."""
    place = np.full(rows.shape, -1, np.int8)
    for axis in range(within.shape[1]):
        place[(rows == within[:, axis, None]) & (rows >= 0)] = axis
    return place
