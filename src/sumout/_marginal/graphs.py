"""A factor graph with its values, for the queries that add factors to it or take it apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout._base.semiring import finite_max, logsumexp
from sumout._execute.protocol import Executor
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables
from sumout._plan.tree import EliminationTree


@dataclass(frozen=True, eq=False)
class EvaluatedGraph:
    """The log `tables` of the tree's groups, and a function that makes an executor for any tree."""

    tree: EliminationTree
    tables: Sequence[Array]
    dtype: np.dtype
    executor_for: Callable[[EliminationTree], Executor]

    def centred(self) -> "EvaluatedGraph":
        """With each factor's highest value at zero, so that large constants do not cancel in the answer."""
        return replace(self, tables=[x - finite_max(x, tuple(range(x.ndim - 1))) for x in self.tables])


class Clamped:
    """The graph with some variables held at given states. Its `executor` takes what `tables` gives."""

    def __init__(self, graph: EvaluatedGraph) -> None:
        self._graph, variables = graph, graph.tree.variables
        self._units = [
            own_columns(np.arange(*variables.starts[i : i + 2], dtype=np.int32)[:, None], variables)
            for i, block in enumerate(variables.blocks)
            if block.size > 1 and 0 not in block.shape
        ]
        self.executor = graph.executor_for(replace(graph.tree, groups=(*graph.tree.groups, *self._units)))

    def tables(self, held: Array) -> list[Array]:
        """`held` has a state for each variable, or -1 to leave it free."""
        tables = list(self._graph.tables)
        for group in self._units:
            own = held[group.scopes[0, 0] : group.scopes[-1, 0] + 1]
            allowed = (own < 0) | (own == np.arange(group.shape[0])[:, None])
            tables.append(jnp.where(allowed, 0, -np.inf).astype(self._graph.dtype))
        return tables


def own_columns(scopes: np.ndarray, variables: Variables) -> FactorGroup:
    """A group of factors on these scopes, which are of one shape, each with a column to itself."""
    return FactorGroup(
        scopes, np.arange(len(scopes)), tuple(variables.sizes[scopes[0]].tolist()), len(scopes)
    )


def with_switches(variables: Variables, count: int) -> tuple[Variables, FactorGroup]:
    """With `count` more variables of two states, and a group with a factor on each of those."""
    ids = len(variables) + np.arange(count, dtype=np.int32)
    variables = replace(variables, blocks=(*variables.blocks, Block("group", 2, (count,))))
    return variables, own_columns(ids[:, None], variables)


def log_mean(table: Array, adjoint: Array) -> Array:
    """For each column, the log of the factor's mean under the weights that the other factors give."""
    axes = tuple(range(table.ndim - 1))
    return logsumexp(adjoint + table, axes) - logsumexp(adjoint, axes)


def neutral(group: FactorGroup, dtype: np.dtype) -> Array:
    """The table of factors that change nothing. Their marginals are those of their variables."""
    return jnp.zeros((*group.shape, group.width), dtype)
