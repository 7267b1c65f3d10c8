"""A Markov chain of log tables: its factor graph, on which an executor finds totals and paths.

A table has the axes (time, *previous states, *current states), and `start` and `end` those of one
state. Any axis may have size 1, for a table that is constant along it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, Shape
from sumout._execute.choose import choose_executor
from sumout._execute.protocol import Executor
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables
from sumout._plan.tree import elimination_tree


class ChainShape(NamedTuple):
    """`length` steps between states that are tuples of variables with these `sizes`."""

    length: int
    sizes: Shape


class _Graph(NamedTuple):
    executor: Executor
    tables: list[Array]
    constant: Array


def _graph(chain: ChainShape, start: Array, end: Array, tables: Sequence[Array]) -> _Graph:
    """Tables that read no variable add up to the constant. Executors need at least single precision."""
    count, dtype = len(chain.sizes), np.dtype(np.float32) if start.dtype.itemsize < 4 else start.dtype
    # Each entry is a table, with the first step and the number of steps at which it applies.
    placed = [(start.reshape(1, *start.shape, *(1,) * count), 0, 1)]
    placed += [(end.reshape(1, *end.shape, *(1,) * count), chain.length, 1)]
    placed += [(table, 0, chain.length) for table in tables if chain.length]
    constant, shapes, columns = jnp.zeros((), dtype), [], []
    for table, first, steps in placed:
        if states := [size for size in table.shape[1:] if size > 1]:
            shapes.append((table.shape, first, steps))
            columns.append(jnp.moveaxis(table.astype(dtype), 0, -1).reshape(*states, len(table)))
        else:
            constant += table.sum(dtype=dtype) * (steps // len(table))
    return _Graph(_executor(chain, tuple(shapes), dtype), columns, constant)


@functools.lru_cache(maxsize=32)
def _executor(chain: ChainShape, shapes: tuple[tuple[Shape, int, int], ...], dtype: np.dtype) -> Executor:
    """For tables given by their shape, their first step and their number of steps."""
    blocks = tuple(
        Block(f"state {i}", size, (chain.length + 1,)) for i, size in enumerate(chain.sizes) if size > 1
    )
    starts = np.cumsum([0, *((chain.length + 1) * (size > 1) for size in chain.sizes)])[:-1]
    groups = []
    for (width, *states), first, steps in shapes:
        read, time = np.array(states) > 1, np.arange(steps)
        scopes = np.concatenate([starts, starts + 1])[read] + first + time[:, None]
        groups.append(FactorGroup(scopes, time % width, tuple(size for size in states if size > 1), width))
    return choose_executor(elimination_tree(Variables(blocks), groups), dtype)


def log_total(chain: ChainShape, start: Array, end: Array, *tables: Array) -> Array:
    """The log of the sum over all paths."""
    graph = _graph(chain, start, end, tables)
    return (graph.constant + graph.executor.total(graph.tables)).astype(start.dtype)


def decoded_path(chain: ChainShape, key: Array | None, start: Array, end: Array, *tables: Array) -> Array:
    """States of (variable, length + 1) from log tables: one joint draw, or without a key the mode."""
    graph = _graph(chain, start, end, tables)
    if key is None:
        paths = iter(graph.executor.mode(graph.tables)[1])
    else:
        paths = (draws[0] for draws in graph.executor.sample(graph.tables, key[None])[1])
    return jnp.stack([next(paths) if n > 1 else jnp.zeros(chain.length + 1, np.int32) for n in chain.sizes])
