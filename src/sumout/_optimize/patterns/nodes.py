"""Classes of equal rows of a table, each with what is known of it and a way to compute it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, Shape, broadcast, concatenate, cut, is_known, reshape, transpose
from sumout._base.indexing import affine_form, index_dtype, take
from sumout._base.labels import numbered
from sumout._ir.elementwise import SELECT, Elementwise
from sumout._optimize.patterns import facts
from sumout._optimize.patterns.facts import Facts
from sumout._optimize.patterns.views import View

# Some classes of a node, in any order and with repeats. Their values have the shape (classes, width).
type Request = tuple["Node", np.ndarray]
type Recipe = tuple[Sequence[Request], Callable[..., Array]]

_ages = itertools.count()


class Source(NamedTuple):
    """Where a node's classes are in a value of the program, and the largest array needed to compute that."""

    var: int
    view: View
    largest: int


@dataclass(eq=False)
class Node:
    """Classes of rows, of `width` columns or of one that stands for all.

    For some classes, in order, `recipe` gives what they are made from, and the function that makes them.
    Without one, they can only be read from the `source`, or be given.
    """

    facts: Facts
    width: int
    recipe: Callable[[np.ndarray], Recipe] | None = None
    source: Source | None = None
    age: int = field(default_factory=lambda: next(_ages))

    @property
    def size(self) -> int:
        return len(self.facts.low)


class Rows(NamedTuple):
    """The class, among those of a node, of each row of a view."""

    node: Node
    classes: np.ndarray

    @property
    def facts(self) -> Facts:
        return self.node.facts.take(self.classes)

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(self.node, self.classes[rows])


def _equal_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a matrix: the first row of each set that is equal bit for bit, and each row's set."""
    size = values.itemsize * values.shape[1]
    rows = np.ascontiguousarray(values).view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}").ravel()
    if size == 1:
        return numbered([rows])
    # Runs of equal rows are common, and sorting is slow.
    starts = np.append(True, rows[1:] != rows[:-1])
    _, first, which = np.unique(rows[starts], return_index=True, return_inverse=True)
    return np.flatnonzero(starts)[first], which[np.cumsum(starts) - 1]


def constant(values: np.ndarray) -> Rows:
    """Known rows, of shape (rows, columns)."""
    first, classes = _equal_rows(values)
    found = facts.of_values(values := values[first])
    values = values[:, :1] if found.certain.all() else values
    return Rows(Node(found, values.shape[1], lambda chosen: ([], lambda: values[chosen])), classes)


def joint(parts: Sequence[Rows]) -> tuple[list[Rows], np.ndarray]:
    """Classes that tell apart what any part does: the parts at one row of each, and each row's class."""
    first, classes = numbered([x.classes for x in parts if x.node.size > 1] or [parts[0].classes])
    return [x.take(first) for x in parts], classes


def combined(found: Facts, make: Callable[..., Array], parts: Sequence[Rows], width: int = 0) -> Rows:
    """A class for each row of the parts, made from their values."""
    reads = lambda chosen: ([(x.node, x.classes[chosen]) for x in parts], make)  # noqa: E731
    node = Node(found, width or max(x.node.width for x in parts), reads)
    return settled(Rows(node, np.arange(node.size)))


def elementwise(name: str, op: Elementwise, operands: Sequence[Rows], dtype: np.dtype) -> Rows:
    parts, classes = joint(operands)
    given = [x.facts for x in parts]
    found = facts.either(*given[1:]) if op is SELECT else facts.elementwise(name, op, given, dtype)
    return combined(found, op.device, parts).take(classes)


def settled(rows: Rows) -> Rows:
    """With the classes whose value is certain as constants, one for each value."""
    node = rows.node
    if not (certain := node.facts.certain).any():
        return rows
    fixed, others = np.flatnonzero(certain), np.flatnonzero(~certain)
    pieces = [(fixed, constant(node.facts.low[fixed, None])), (others, Rows(node, others))]
    return _stacked(pieces).take(rows.classes)


def by_rows(pieces: Sequence[tuple[np.ndarray, Rows]]) -> Rows:
    """Each piece gives the rows at its positions."""
    stacked = _stacked(pieces)
    return settled(stacked) if np.count_nonzero(stacked.node.facts.certain) > 1 else stacked


def _stacked(pieces: Sequence[tuple[np.ndarray, Rows]]) -> Rows:
    classes, parts, starts = np.empty(sum(len(own) for own, _ in pieces), int), list[Rows](), [0]
    for positions, rows in pieces:
        if len(positions):
            first, which = numbered([rows.classes])
            classes[positions] = starts[-1] + which
            parts.append(rows.take(first))
            starts.append(starts[-1] + len(first))
    width = max(x.node.width for x in parts)

    def recipe(chosen: np.ndarray) -> Recipe:
        split = zip(parts, starts, np.split(chosen, np.searchsorted(chosen, starts[1:-1])), strict=False)
        requests = [(x.node, x.classes[own - start]) for x, start, own in split if len(own)]
        return requests, lambda *values: concatenate([broadcast(x, (len(x), width)) for x in values], 0)

    return Rows(Node(facts.joined([x.facts for x in parts]), width, recipe), classes)


def by_columns(pieces: Sequence[tuple[np.ndarray, Rows]]) -> Rows:
    """Each piece gives the columns at its positions."""
    positions, (parts, classes) = [own for own, _ in pieces], joint([rows for _, rows in pieces])
    order = np.argsort(np.concatenate(positions))

    def make(*values: Array) -> Array:
        blocks = [broadcast(x, (len(x), len(own))) for x, own in zip(values, positions, strict=True)]
        return take(concatenate(blocks, 1), order)

    return combined(facts.either(*(x.facts for x in parts)), make, parts, len(order)).take(classes)


def reduced(name: str, operand: Rows, count: int) -> Rows:
    """Reduce each `count` consecutive rows. Equal terms are taken once, and counted."""
    terms = np.sort(operand.classes.reshape(-1, count), 1)
    row, start = np.nonzero(np.diff(terms, axis=1, prepend=-1))
    place = np.arange(len(row)) - np.searchsorted(row, row)
    # A short row is padded with its first term, which changes only a sum.
    index = np.repeat(terms[:, :1], place.max() + 1, 1)
    counts = np.zeros_like(index)
    index[row, place], counts[row, place] = terms[row, start], np.diff(row * count + start, append=terms.size)
    first, classes = _equal_rows(np.hstack([index, counts]))
    index, counts = index[first], counts[first]

    def recipe(chosen: np.ndarray) -> Recipe:
        def make(values: Array) -> Array:
            values, weights = values.reshape(len(chosen), -1, values.shape[1]), counts[chosen, :, None]
            if name == "reduce_sum" and (weights > 1).any():
                values = values * weights.clip(1).astype(values.dtype)
            if name == "reduce_sum" and not weights.all():
                values = jnp.where(weights > 0, values, np.zeros((), values.dtype))
            return getattr(lax, name)(values, (1,))

        return [(operand.node, index[chosen].ravel())], make

    node = Node(facts.reduced(name, operand.node.facts.take(index), counts), operand.node.width, recipe)
    return settled(Rows(node, classes))


class Work:
    """What it takes to answer some requests: for each node, the classes to compute and how.

    `given` has the nodes without a recipe, and those that are cheaper to read from their source. Unless it
    `reads_columns`, those are only the nodes that are the same in every column.
    """

    def __init__(self, requests: Iterable[Request], reads_columns: bool = True) -> None:
        self.requests, self.chosen = list(requests), dict[Node, np.ndarray]()
        self.given: list[Node] = []
        self._recipes: dict[Node, Recipe] = {}
        waiting: dict[Node, np.ndarray] = {}
        asked: Sequence[Request] = self.requests
        while True:
            for node, classes in asked:
                waiting.setdefault(node, np.zeros(node.size, bool))[classes] = True
            if not waiting:
                break
            node = max(waiting, key=lambda x: x.age)
            chosen = self.chosen[node] = np.flatnonzero(waiting.pop(node))
            is_most = node.source is not None and node.source.largest <= 2 * len(chosen) * node.width
            if node.recipe is None or (is_most and (reads_columns or node.width == 1)):
                self.given.append(node)
                asked = []
            else:
                self._recipes[node] = node.recipe(chosen)
                asked = self._recipes[node][0]

    @functools.cached_property
    def largest(self) -> int:
        """The entries of the largest array that is made."""
        made = (len(own) * x.width for requests, _ in self._recipes.values() for x, own in requests)
        read = (x.source.largest for x in self.given if x.source is not None)
        return max([0, *made, *read, *(len(own) * x.width for x, own in self.chosen.items())])

    @property
    def sources(self) -> list[Any]:
        """The values of the program that the given nodes are read from."""
        return [node.source.var for node in self.given if node.source is not None]

    def run_on_sources(self, arrays: Mapping[Any, Array]) -> list[Array]:
        """The requests' values, from an array for each of the `sources`."""
        read = ((node, *node.source[:2]) for node in self.given if node.source is not None)
        return self.run(
            {x: take_view(arrays[var], View(at.rows[self.chosen[x]], at.columns)) for x, var, at in read}
        )

    def run(self, given: Mapping[Node, Array]) -> list[Array]:
        """The requests' values, from those of the chosen classes of the given nodes."""
        values = dict(given)

        def answers(requests: Sequence[Request]) -> list[Array]:
            return [take_rows(values[x], np.searchsorted(self.chosen[x], own)) for x, own in requests]

        for node, (requests, make) in reversed(self._recipes.items()):
            values[node] = broadcast(make(*answers(requests)), (len(self.chosen[node]), node.width))
        return answers(self.requests)


def take_rows(values: Array, index: np.ndarray) -> Array:
    """`values[index]`, by a slice or a broadcast if it can be."""
    if is_known(values):
        return values[index]
    start, (stride,) = affine_form(index) or (0, [-1])
    if stride in (0, 1):
        return broadcast(cut(values, 0, start, index[-1] + 1), (len(index), *values.shape[1:]))
    rows: np.ndarray = index.astype(index_dtype(len(values)))
    return values.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_view(values: Array, view: View) -> Array:
    """An array's entries at a view, of shape (rows, columns)."""
    shape: Shape = values.shape
    at = view.coordinates(shape)
    across = [axis for axis, x in enumerate(at or []) if x.columns.any()]
    if at is None or any((at[axis].rows != at[axis].rows[0]).any() for axis in across):
        return take(reshape(values, (values.size,)), view.rows[:, None] + view.columns)
    down = [axis for axis in range(len(shape)) if axis not in across]
    rows, columns = (view.at([at[a] for a in own], tuple(shape[a] for a in own)) for own in (down, across))
    sizes = [math.prod(shape[axis] for axis in own) for own in (down, across)]
    matrix = reshape(transpose(values, down + across), sizes)
    return take(take_rows(matrix, rows.rows), columns.rows[0] + columns.columns)
