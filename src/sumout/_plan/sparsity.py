"""Choose, by cost, the nodes that sum a list of terms in place of a full table.

A node uses the pattern of at most one inflow. Its own message then has a pattern too, which its parent may
use in turn: summing `z` out of `s' = s + z` leaves a band over `(s, s')` with two classes.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sumout._base.labels import members, unique_rows
from sumout._graph.factors import FactorGroup, Pattern
from sumout._graph.variables import Variables
from sumout._plan.terms import Terms, find_terms

# In entries of a full table: what a term costs, and a node that has terms.
_TERM_COST, _NODE_COST = 1.0, 48
# A product with a matrix that many nodes share does this many entries in the time of one.
_MATRIX_SPEED, _MIN_MATRIX_USERS = 12, 8
# To list a term takes the room of this many table entries.
_ROOM_OF_TERM = 4
# A pattern passes through at most this many messages, since each takes an analysis of its own.
_MAX_PASSES = 8


class Placed(NamedTuple):
    """The `node` that each inflow joins, and the axes of its table, of (inflows, axes), or -1."""

    node: np.ndarray
    place: np.ndarray


class Sparsity(NamedTuple):
    """By node: its `kind`, which indexes `terms`, or -1 for a full table; and the inflow with the pattern.

    That is a factor of the group `source`, or where that is -1 the message of the node `sender`.
    """

    terms: Sequence[Terms]
    kind: np.ndarray
    source: np.ndarray
    sender: np.ndarray

    def by_node(self, values: Sequence[object], otherwise: np.ndarray) -> np.ndarray:
        """For each node, the value of its kind; or its row of `otherwise`, if it has a full table."""
        if not self.terms:
            return otherwise
        result = otherwise.copy()
        result[self.kind >= 0] = np.array(values)[self.kind[self.kind >= 0]]
        return result

    def work(self, sizes: np.ndarray) -> np.ndarray:
        """What each node visits, for tables of these sizes."""
        return self.by_node([terms.work for terms in self.terms], sizes.prod(1, dtype=float))

    def entries(self, sizes: np.ndarray) -> np.ndarray:
        """The values in each node's message."""
        return self.by_node([terms.entries for terms in self.terms], sizes[:, 1:].prod(1, dtype=float))


def without_patterns(count: int) -> Sparsity:
    none = np.broadcast_to(np.int32(-1), count)
    return Sparsity([], none, none, none)


def find_sparsity(
    variables: Variables,
    groups: Sequence[FactorGroup],
    factors: Sequence[Placed],
    messages: Placed,
    sizes: np.ndarray,
) -> Sparsity:
    """`factors` has an entry for each group, and `messages` a row for each node. Tables have `sizes`."""
    search = _Search(variables, factors, messages, sizes)
    for i, group in enumerate(groups):
        if group.pattern is not None:
            sharers = len(group.scopes) / max(group.width, 1)
            search.waiting[i] = group.pattern, factors[i], sharers
            search.offer(len(group.scopes) * math.prod(group.shape), functools.partial(search.use_factors, i))
    search.run()
    used, kind = np.unique(np.append(search.kind, -1), return_inverse=True)
    terms = list(search.terms)
    return Sparsity([terms[i] for i in used[1:]], kind[:-1] - 1, search.source, search.sender)


class _Search:
    def __init__(
        self, variables: Variables, factors: Sequence[Placed], messages: Placed, sizes: np.ndarray
    ) -> None:
        self.variables, self.messages, self.sizes = variables, messages, sizes
        self.terms: dict[Terms, int] = {}
        # By group that has not had its turn: its pattern, its factors, and how many share a table.
        self.waiting: dict[int, tuple[Pattern, Placed, float]] = {}
        self._offers: list[tuple[int, int, Callable[[], None]]] = []
        self._turns = itertools.count()
        self.kind, self.source, self.sender = np.full((3, len(sizes)), -1)
        cells = [(node[:, None] * sizes.shape[1] + place)[place >= 0] for node, place in (*factors, messages)]
        self.readers = np.bincount(np.concatenate(cells), minlength=sizes.size).reshape(sizes.shape)

    def offer(self, entries: int, use: Callable[[], None]) -> None:
        """Inflows with the most entries in all get the first choice of nodes."""
        heapq.heappush(self._offers, (-entries, next(self._turns), use))

    def run(self) -> None:
        while self._offers:
            heapq.heappop(self._offers)[2]()

    def use_factors(self, source: int) -> None:
        """A group's values come in one form, so all of its factors use the pattern or none does."""
        if source not in self.waiting:
            return
        pattern, factors, sharers = self.waiting.pop(source)
        if not self._is_free(factors.node).all() or np.bincount(factors.node).max(initial=0) > 1:
            return
        found, saved = [], 0.0
        for rows, place, sizes, inner in self._alike(factors):
            if (terms := self._listed(pattern, place, sizes, inner)) is None:
                return
            is_matrix = sharers >= _MIN_MATRIX_USERS and (inner[1:] == 1).all()
            # A message that is mostly impossible will probably keep its pattern.
            cost = _cost(terms) - max(terms.entries - len(terms.inputs), 0)
            saved += len(rows) * (self._full_cost(sizes, is_matrix) - cost)
            found.append((factors.node[rows], terms))
        for nodes, terms in found if saved > 0 else ():
            self._assign(nodes, terms)
            self.source[nodes] = source

    def _use_messages(self, senders: np.ndarray, full: Terms, passes: int) -> None:
        """For nodes with the terms `full`, which a pattern has reached through this many messages."""
        parent = self.messages.node
        senders = senders[self._is_free(parent[senders])]
        senders = senders[np.unique(parent[senders], return_index=True)[1]]
        for rows, place, sizes, inner in self._alike(Placed(parent[senders], self.messages.place[senders])):
            in_full = self._full_cost(sizes) + _cost(full)
            if _cost_without_terms(inner) + _cost(full) - full.entries >= in_full:
                continue
            compact, pattern = full.with_pattern
            terms = self._listed(pattern, place, sizes, inner)
            if terms and _cost(terms) + _cost(compact) < in_full:
                self._let_cheaper_factors_choose(
                    parent[senders[rows]], _cost(terms) + _cost(compact) - _cost(full)
                )
                if not len(rows := rows[self._is_free(parent[senders[rows]])]):
                    continue
                self.kind[senders[rows]] = self._numbered(compact)
                self.sender[parent[senders[rows]]] = senders[rows]
                self._assign(parent[senders[rows]], terms, passes + 1)

    def _let_cheaper_factors_choose(self, nodes: np.ndarray, cost: float) -> None:
        """A large message has an early turn, yet a small factor may leave these nodes far fewer terms."""
        for source, (pattern, factors, _) in list(self.waiting.items()):
            if len(rows := np.flatnonzero(np.isin(factors.node, nodes))[:1]):
                _, place, sizes, inner = next(self._alike(Placed(factors.node[rows], factors.place[rows])))
                if (terms := self._listed(pattern, place, sizes, inner)) and _cost(terms) < cost:
                    self.use_factors(source)

    def _assign(self, nodes: np.ndarray, terms: Terms, passes: int = 0) -> None:
        self.kind[nodes] = self._numbered(terms)
        if passes < _MAX_PASSES:
            self.offer(
                len(nodes) * terms.entries, functools.partial(self._use_messages, nodes, terms, passes)
            )

    def _numbered(self, terms: Terms) -> int:
        return self.terms.setdefault(terms, len(self.terms))

    def _is_free(self, nodes: np.ndarray) -> np.ndarray:
        """A root's table is over one variable, so it has nothing to gain."""
        return np.asarray((self.kind[nodes] < 0) & (self.messages.node[nodes] >= 0))

    def _alike(self, inflows: Placed) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Sets of inflows that lie alike: their rows and place, and the table's and inner table's sizes."""
        sizes, axes = self.sizes[inflows.node], self.sizes.shape[1]
        is_own = (inflows.place[:, :, None] == np.arange(axes)).any(1)
        inner = np.where(is_own & (self.readers[inflows.node] == 1) & (np.arange(axes) > 0), 1, sizes)
        kinds, which = unique_rows(np.column_stack([sizes, inner, inflows.place]))
        for kind, rows in zip(kinds, members(which, len(kinds)), strict=False):
            own_sizes, own_inner, place = np.split(kind, [axes, 2 * axes])
            yield rows, place[place >= 0], own_sizes, own_inner

    def _listed(
        self, pattern: Pattern, place: np.ndarray, sizes: np.ndarray, inner: np.ndarray
    ) -> Terms | None:
        """None if the terms could not be held."""
        size = math.prod(sizes.tolist())
        count = len(pattern.entries) * size // math.prod(sizes[place].tolist())
        room = max(_ROOM_OF_TERM * (count - len(pattern.entries)), math.prod(inner.tolist()))
        fits = count and self.variables.fits(room)
        return find_terms(pattern, place, sizes, inner) if fits else None

    def _full_cost(self, sizes: np.ndarray, is_matrix: bool = False) -> float:
        size = math.prod(sizes.tolist())
        if not self.variables.fits(size):
            return math.inf
        return size / _MATRIX_SPEED + int(sizes[0]) + size // int(sizes[0]) if is_matrix else size


def _cost(terms: Terms) -> float:
    return _NODE_COST + _TERM_COST * terms.work


def _cost_without_terms(inner: np.ndarray) -> float:
    return _NODE_COST + _TERM_COST * float(inner.prod(dtype=float))
