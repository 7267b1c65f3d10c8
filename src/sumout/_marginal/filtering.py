"""Posteriors given only the factors so far: one forward sweep, and then all slices at once."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sumout._base.indexing import take
from sumout._base.labels import unique_rows
from sumout._base.semiring import finite_max
from sumout._execute.xla.messages import messages
from sumout._marginal.graphs import EvaluatedGraph, neutral, own_columns, with_switches
from sumout._plan.times import Question, plan_slices
from sumout._plan.tree import elimination_tree


class Filter:
    """Answers `questions` about a graph whose factors have these `times`, by group.

    A question is given the factors of its own time and earlier. `total` is the whole graph's log Z.
    """

    def __init__(
        self, graph: EvaluatedGraph, times: Sequence[np.ndarray], questions: Sequence[Question]
    ) -> None:
        self._graph, slices = graph, plan_slices(graph.tree, times, questions)
        self.total, sent = messages(slices.tree, graph.dtype, graph.tables)
        self._variables, groups, self._scopes = slices.unrolled()
        self._asked, self._groups, self._tables = slices.asked, [], []
        for source, group, table in zip(slices.sources, groups, [*graph.tables, *sent], strict=True):
            if source.copies:
                if source.restarts is not None:
                    table = _running(take(table, source.group.columns), source.restarts)
                self._groups.append(replace(group, width=table.shape[-1]))
                self._tables.append(table)

    def marginals(self) -> list[Array]:
        """For questions about single variables of one size each: probabilities of shape (n, states)."""
        variables = self._variables
        executor = self._graph.executor_for(elimination_tree(variables, self._groups))
        by_block = executor.marginals(self._tables)[1]
        return [
            take(by_block[block].T, ids[:, 0] - variables.starts[block]).T
            for ids in self._scopes
            for block in [int(variables.block_of(ids[0, 0]))]
        ]

    def log_marginals(self) -> list[Array]:
        """For questions of one shape each: log probabilities of (*shape, n), each off by a constant."""
        probes = [own_columns(scopes, self._variables) for scopes in self._scopes]
        executor = self._graph.executor_for(elimination_tree(self._variables, [*probes, *self._groups]))
        tables = [*(neutral(probe, self._graph.dtype) for probe in probes), *self._tables]
        return executor.adjoints(tables, range(len(probes)))[1]

    def log_means(self, tables: Sequence[Array], labels: Sequence[np.ndarray]) -> tuple[np.ndarray, Array]:
        """For questions that are factors with these log `tables`, of (*shape, n), and with a label each.

        The factors of one label in one slice are a part. Gives each part's label, and the log of the mean of
        its product. A part has a switch that is held off, and the adjoint of that tells what it would add.
        """
        parts, which = unique_rows(np.column_stack([np.concatenate(labels), np.concatenate(self._asked)]))
        variables, held = with_switches(self._variables, len(parts))
        switches = np.split(held.scopes[which], np.cumsum([len(x) for x in labels])[:-1])
        scopes = map(np.column_stack, zip(switches, self._scopes, strict=True))
        groups = [held, *(own_columns(x, variables) for x in scopes), *self._groups]
        is_off = neutral(held, self._graph.dtype).at[1].set(-np.inf)
        every = [is_off, *(jnp.stack([jnp.zeros_like(x), x]) for x in tables), *self._tables]
        (adjoint,) = self._graph.executor_for(elimination_tree(variables, groups)).adjoints(every, [0])[1]
        return parts[:, 0], adjoint[1] - adjoint[0]


def _running(table: Array, restarts: np.ndarray) -> Array:
    """Each column plus those before it in its run. The sums peak at zero, where they round least."""

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        total = jnp.where(right[0], right[1], left[1] + right[1])
        return left[0] | right[0], total - finite_max(total, 1)

    columns = table.reshape(-1, len(restarts)).T
    return lax.associative_scan(add, (jnp.asarray(restarts[:, None]), columns))[1].T.reshape(table.shape)
