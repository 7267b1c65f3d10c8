"""The order in which a contraction multiplies its factors."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from opt_einsum import paths

from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables
from sumout._plan.tree import elimination_tree
from sumout.errors import IntractableError

type Scopes = tuple[frozenset[int], ...]
type Path = Sequence[Sequence[int]]

# Up to this many factors opt_einsum searches the orders; beyond, it is greedy.
_MAX_SEARCHED = 6
# Its greedy search compares all pairs of factors that share an axis, which is slow past this many each.
_MAX_PAIRS = 16
# Only an order with more work than this for each factor is worth asking the elimination planner about.
_CHEAP_WORK = 2**12
_UNLIMITED = 2**50


class Pairing(NamedTuple):
    """Multiply two operands and sum over some axes. The result is numbered after all before it."""

    left: int
    right: int
    summed: tuple[int, ...]
    work: int


@functools.lru_cache(maxsize=1024)
def pairings(scopes: Scopes, output: frozenset[int], sizes: tuple[int, ...]) -> Sequence[Pairing]:
    """The cheapest of a few orders. Every axis to sum must be in at least two scopes."""
    candidates = [
        list(_followed(path, scopes, output, sizes)) for path in _by_opt_einsum(scopes, output, sizes)
    ]
    if not candidates or (
        len(scopes) > _MAX_SEARCHED and min(map(_work, candidates)) > _CHEAP_WORK * len(scopes)
    ):
        candidates.append(list(_followed(_by_elimination(scopes, output, sizes), scopes, output, sizes)))
    return min(candidates, key=_work)


def _work(steps: Sequence[Pairing]) -> int:
    return sum(step.work for step in steps)


def _followed(path: Path, scopes: Scopes, output: frozenset[int], sizes: Sequence[int]) -> Iterator[Pairing]:
    live, readers = list(scopes), Counter(axis for scope in scopes for axis in scope)
    for left, right in path:
        shared, union = live[left] & live[right], live[left] | live[right]
        readers.subtract(shared)
        summed = sorted(axis for axis in shared - output if readers[axis] == 1)
        live.append(union.difference(summed))
        yield Pairing(left, right, tuple(summed), math.prod(sizes[axis] for axis in union))


def _by_opt_einsum(scopes: Scopes, output: frozenset[int], sizes: Sequence[int]) -> Iterator[Path]:
    arguments = (list(scopes), output, {axis: max(size, 1) for axis, size in enumerate(sizes)})
    if len(scopes) == 2:
        yield [(0, 1)]
    elif len(scopes) <= _MAX_SEARCHED:
        yield paths.linear_to_ssa(paths.optimal(*arguments) if len(scopes) < 5 else paths.auto(*arguments))
    elif _pairs(scopes, output) <= _MAX_PAIRS * max(len(scopes), 256):
        yield paths.ssa_greedy_optimize(*arguments)
        # The default cost cannot tell a matrix-vector product from a matrix-matrix one.
        yield paths.ssa_greedy_optimize(*arguments, cost_fn=lambda size, *_: size)


def _pairs(scopes: Scopes, output: frozenset[int]) -> int:
    readers = Counter(axis for scope in set(scopes) for axis in scope - output)
    return sum(math.comb(count, 2) for count in readers.values())


def _by_elimination(scopes: Scopes, output: frozenset[int], sizes: Sequence[int]) -> Path:
    """Variable by variable: multiply the factors that read it, smallest first."""
    rank = {axis: i for i, axis in enumerate(_elimination_order(scopes, output, sizes))}
    buckets: list[list[tuple[int, frozenset[int]]]] = [[] for _ in range(len(rank) + 1)]
    path: list[tuple[int, int]] = []

    def file(number: int, scope: frozenset[int], after: int) -> None:
        later = (rank[axis] for axis in scope - output if rank[axis] > after)
        buckets[min(later, default=len(rank))].append((number, scope))

    for number, scope in enumerate(scopes):
        file(number, scope, -1)
    for i, bucket in enumerate(buckets):
        if bucket:
            (number, scope), *rest = sorted(bucket, key=lambda entry: len(entry[1]))
            for other, other_scope in rest:
                path.append((number, other))
                number, scope = len(scopes) + len(path) - 1, scope | other_scope
            if i < len(rank):
                file(number, frozenset(a for a in scope if a in output or rank[a] > i), i)
    return path


def _elimination_order(scopes: Scopes, output: frozenset[int], sizes: Sequence[int]) -> list[int]:
    axes = sorted(frozenset().union(*scopes) - output)
    number = {axis: i for i, axis in enumerate(axes)}
    states = [max(2, sizes[axis]) for axis in axes]
    by_shape: dict[tuple[int, ...], list[list[int]]] = {}
    for scope in scopes:
        if row := sorted(number[axis] for axis in scope - output):
            by_shape.setdefault(tuple(states[i] for i in row), []).append(row)
    groups = [
        FactorGroup(np.array(rows), np.zeros(len(rows), int), shape, 1) for shape, rows in by_shape.items()
    ]
    try:
        tree = elimination_tree(Variables(tuple(Block("", size, ()) for size in states), _UNLIMITED), groups)
    except IntractableError:
        return axes  # No order fits. Evaluation refuses, and names the terms.
    return [axes[i] for i in tree.order]
