"""The exact log density of each group of observations given all the others.

A group gets a switch: a variable whose state 0 takes the group's factors away. A factor of its own rules that
state out, so the total is unchanged, and that factor's adjoint holds the totals without and with the group.
One sweep then scores every group. Groups that interleave would tie all their switches together, so they take
turns at one switch instead, with a sweep for each turn.
"""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sumout._base.labels import ranks, unique_rows
from sumout._execute.protocol import Executor
from sumout._graph.support import Discrete
from sumout._graph.variables import DEFAULT_BUDGET
from sumout._marginal.analysis import Analysis
from sumout._marginal.density import Density
from sumout._marginal.explain import Explanation, explain
from sumout._marginal.graphs import with_switches
from sumout._marginal.totals import with_constant
from sumout._plan.tree import elimination_tree
from sumout.errors import IntractableError

# Up to this many turns cost too little to be worth the search for an order with a switch for each group.
_FEW_TURNS = 4
_WIDE_TABLE = 2**12  # entries


class LeaveGroupsOut:
    """`logp(z, *args)` gives `(rest, pointwise)`, as for `LeaveOneOutScores`.

    `labels` is a pytree like `pointwise`, of each observation's group, from 0 to `count - 1`. A call gives
    log p(the group's observations | the others), of shape `(count,)`.
    """

    def __init__(
        self,
        logp: Callable[..., Any],
        support: Any,
        labels: Any,
        count: int,
        *,
        memory_budget: float = DEFAULT_BUDGET,
        executor: str | None = None,
    ) -> None:
        self._labels, self._count = [np.ravel(x) for x in jax.tree.leaves(labels)], count
        self._apart, self._within = (
            Density(*own, memory_budget, pointwise=True, executor=executor)
            for own in [
                (logp, support),
                (_with_switches_inside(logp, self._labels), (support, Discrete(2, count))),
            ]
        )
        self._plans = weakref.WeakKeyDictionary[Analysis, _Switched]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Array:
        density = self._chosen(args, kwargs)[0]
        return density.ask(self._scores if density is self._apart else _from_switches, args, kwargs)[1]

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Of one turn."""
        return explain(self._chosen(args, kwargs)[1], len(self._apart.support.leaves))

    def _chosen(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Density, Executor]:
        """Each observation is one table, unless one is too wide, as an event over a whole chain is.

        The switches then go into the density, where they reach each of the terms that it adds up.
        """
        try:
            executor = self._plan(self._apart.analysis(args, kwargs)).executor
        except IntractableError:
            with contextlib.suppress(IntractableError):
                return self._within, self._within.analysis(args, kwargs).whole.executor
            raise
        if executor.tree.largest_table > _WIDE_TABLE:
            with contextlib.suppress(IntractableError):
                other = self._within.analysis(args, kwargs).whole.executor
                if 2 * other.cost().work < executor.cost().work:
                    return self._within, other
        return self._apart, executor

    def _plan(self, analysis: Analysis) -> "_Switched":
        if analysis not in self._plans:
            labels = [self._labels[i][elements] for i, elements in analysis.coupled]
            self._plans[analysis] = _cheapest(analysis, labels)
        return self._plans[analysis]

    def _scores(self, analysis: Analysis, parameters: Sequence[Array]) -> tuple[Array, Array]:
        plan, (tables, executor) = self._plan(analysis), analysis.whole
        values, alone = tables.evaluate(parameters)
        is_on = jnp.broadcast_to(jnp.array([[-np.inf], [0]], analysis.dtype), (2, plan.switches))

        def take_turn(turn: Array) -> tuple[Array, Array]:
            switched = [
                jnp.stack([jnp.where(own == turn, 0, table), table])
                for own, table in zip(plan.turn_of_factor, values.tables, strict=False)
            ]
            every = [*switched, *values.tables[len(switched) :], is_on]
            total, (adjoint,) = plan.executor.adjoints(every, [len(every) - 1])
            return total, adjoint[1] - adjoint[0]

        scores = jnp.zeros(self._count, analysis.dtype)
        if plan.switches:
            totals, parts = lax.map(take_turn, np.arange(plan.turn.max() + 1))
            total, scores = totals[0], scores.at[plan.group].add(parts[plan.turn, plan.switch])
        else:
            total = executor.total(values.tables)
        for (i, elements), score in zip(analysis.alone, alone, strict=True):
            scores = scores.at[self._labels[i][elements]].add(score)
        total = with_constant(executor, values, total)
        return total, jnp.where(jnp.isnan(total), np.nan, scores)


def _with_switches_inside(logp: Callable[..., Any], labels: Sequence[np.ndarray]) -> Callable[..., Any]:
    """A density of `(z, switches)`, whose only observations are the factors that hold the switches on."""

    def switched(variables: tuple[Any, Array], /, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
        (rest, pointwise), is_on = logp(variables[0], *args, **kwargs), variables[1] == 1
        for own, term in zip(labels, jax.tree.leaves(pointwise), strict=True):
            rest += jnp.where(is_on[own], term.ravel(), 0).sum()
        return rest, jnp.where(is_on, 0, -np.inf)

    return switched


def _from_switches(analysis: Analysis, parameters: Sequence[Array]) -> tuple[Array, Array]:
    """The scores, from an analysis of `_with_switches_inside`."""
    tables, executor = analysis.whole
    values = tables.evaluate(parameters)[0]
    total, (adjoint,) = executor.adjoints(values.tables, [0])
    total = with_constant(executor, values, total)
    return total, jnp.where(jnp.isnan(total), np.nan, adjoint[1] - adjoint[0])


class _Switched(NamedTuple):
    """A group has a part in each component that it touches, and its score is the sum of its parts'.

    `group`, `turn` and `switch` have an entry for each part.
    """

    executor: Executor
    switches: int
    group: np.ndarray
    turn: np.ndarray
    switch: np.ndarray
    turn_of_factor: list[np.ndarray]


def _cheapest(analysis: Analysis, labels: Sequence[np.ndarray]) -> _Switched:
    """`labels` has the group of each factor, for the factor groups that are observations."""
    tree, none = analysis.whole.executor.tree, np.zeros(0, int)
    if not labels:
        return _Switched(analysis.whole.executor, 0, none, none, none, [])
    firsts = np.concatenate([group.scopes[:, 0] for group in tree.groups[: len(labels)]])
    parts, part_of_factor = unique_rows(
        np.stack([tree.root[tree.node_of[firsts]], np.concatenate(labels)], 1)
    )
    component = np.unique(parts[:, 0], return_inverse=True)[1]
    rank = ranks(component)
    part_of = np.split(part_of_factor, np.cumsum([len(x) for x in labels])[:-1])

    def plan(turn: np.ndarray, switch: np.ndarray) -> _Switched:
        executor = _switched_executor(analysis, [switch[x] for x in part_of], count := int(switch.max()) + 1)
        return _Switched(executor, count, parts[:, 1], turn, switch, [turn[x] for x in part_of])

    if (turns := int(rank.max()) + 1) > _FEW_TURNS:
        with contextlib.suppress(IntractableError):
            at_once = plan(np.zeros_like(rank), np.arange(len(parts)))
            if at_once.executor.cost().work <= 2 * turns * analysis.whole.executor.cost().work:
                return at_once
    return plan(rank, component)


def _switched_executor(analysis: Analysis, switches: Sequence[np.ndarray], count: int) -> Executor:
    """Each observation's factor gains a first axis for its switch, and a last group holds them on."""
    tree = analysis.whole.executor.tree
    variables, held = with_switches(tree.variables, count)
    groups = [
        replace(group, scopes=np.column_stack([held.scopes[own], group.scopes]), shape=(2, *group.shape))
        for group, own in zip(tree.groups, switches, strict=False)
    ]
    return analysis.executor_for(elimination_tree(variables, [*groups, *tree.groups[len(groups) :], held]))
