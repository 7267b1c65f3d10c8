"""Posteriors and scores given the observations so far, in a model that tells those from its prior.

The whole prior counts at every step. To drop its later terms would do only if each summed to one, so a sweep
from the last step back first rewrites it as conditionals, which do.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout._base.indexing import take
from sumout._base.semiring import finite_or_zero
from sumout._discover.discover import Observed
from sumout._execute.xla.messages import messages
from sumout._graph.factors import FactorGroup
from sumout._marginal import queries
from sumout._marginal.analysis import Analysis
from sumout._marginal.density import Density
from sumout._marginal.explain import Explanation
from sumout._marginal.filtering import Filter
from sumout._marginal.graphs import EvaluatedGraph, log_mean
from sumout._plan.times import Question, homes, in_order_of, latest_below, message_groups, with_hidden
from sumout._plan.tree import elimination_tree
from sumout.errors import SumoutError

_NEVER = 2**31 - 1
# A variable in more factors than this must go after its neighbours, or it would tie them all together.
_HUB = 8
# Variables further than this from any that is needed go first, which costs little along a chain.
_MAX_HOPS = 8


class Evidence(NamedTuple):
    """A term that does not count before its step. `steps` has each element's, from 0 up.

    Without `steps`, an element has that of the latest variable that it reads. A term that is no observation
    counts just before the observations of its step. The elements of a term with events are not split up.
    """

    place: str
    steps: np.ndarray | None
    is_observation: bool = True
    has_events: bool = False


class SoFar:
    """`logp(z, *args)` gives `(prior, terms)`: a scalar, and for each name in `evidence` an array.

    `z` is a dict, and `steps` has the step of each element for those of its arrays that lie along time.
    """

    def __init__(
        self,
        logp: Callable[..., Any],
        support: Mapping[str, Any],
        steps: Mapping[str, np.ndarray],
        evidence: Mapping[str, Evidence],
        *,
        memory_budget: float,
        executor: str | None = None,
    ) -> None:
        self._density = Density(logp, dict(support), memory_budget, pointwise=True, executor=executor)
        self._steps, self._evidence = steps, evidence
        self._arrays, self._terms = sorted(support), sorted(evidence)  # in the order of their leaves

    def marginals(self, names: Sequence[str]) -> Callable[..., dict[str, Array]]:
        """Of these arrays, each element given the evidence up to its step; or given all, if it has none."""
        return self._asking(functools.partial(self._marginals, names))

    def scores(self, names: Sequence[str]) -> Callable[..., dict[str, Array]]:
        """Like these terms: the log density of each observation, given those of earlier steps."""
        return self._asking(functools.partial(self._scores, names))

    def group_scores(self, labels: Mapping[str, np.ndarray], count: int) -> Callable[..., Array]:
        """For each of `count` groups: the joint score of its observations at each step, added up."""
        return self._asking(functools.partial(self._group_scores, labels, count))

    def explain(self, /, *args: Any) -> Explanation:
        return self._density.explain(args, {})

    def _asking(self, answer: Callable[[Analysis, EvaluatedGraph, list[Array]], Any]) -> Callable[..., Any]:
        def query(analysis: Analysis, parameters: Sequence[Array]) -> tuple[Array, Any]:
            analysis = analysis.as_written
            (graph, values), (tables, executor) = queries.graph_of(analysis, parameters), analysis.whole
            found = answer(analysis, graph, tables.evaluate(parameters)[1])
            return queries.if_posterior(analysis, values, executor.total(values.tables), found)

        return lambda *args: self._density.ask(query, args, {})[1]

    def _marginals(
        self, names: Sequence[str], analysis: Analysis, graph: EvaluatedGraph, _: Any
    ) -> dict[str, Array]:
        variables, steps, asked = graph.tree.variables, self._steps_of_variables(graph), {}
        for i, name in enumerate(self._arrays):
            ids = np.arange(*variables.starts[i : i + 2])
            if name in names and name in self._steps and len(ids):
                asked[name] = Question(ids[:, None], _after(steps[ids]))
        found = dict(zip(self._arrays, analysis.whole.executor.marginals(graph.tables)[1], strict=False))
        if asked:
            slices = _filter(graph, self._times(analysis, graph), list(asked.values()))
            for name, x in zip(asked, slices.marginals(), strict=True):
                found[name] = x.reshape(found[name].shape)
        return {name: found[name] for name in names}

    def _scores(
        self, names: Sequence[str], analysis: Analysis, graph: EvaluatedGraph, alone: list[Array]
    ) -> dict[str, Array]:
        slices, observed, tables = self._ahead(names, analysis, graph)
        scores = [*map(log_mean, tables, slices.log_marginals() if slices else []), *alone]
        found = queries.like_observations(analysis, [*observed, *analysis.alone], scores)
        return {name: found[name] for name in names}

    def _group_scores(
        self,
        labels: Mapping[str, np.ndarray],
        count: int,
        analysis: Analysis,
        graph: EvaluatedGraph,
        alone: list[Array],
    ) -> Array:
        def labels_of(x: Observed) -> np.ndarray:
            return labels[self._terms[x.array]].ravel()[x.elements]

        pairs = zip(analysis.alone, alone, strict=True)
        found = [(labels_of(x), score) for x, score in pairs if self._terms[x.array] in labels]
        slices, observed, tables = self._ahead(list(labels), analysis, graph)
        if slices:
            found.append(slices.log_means(tables, list(map(labels_of, observed))))
        results = jnp.zeros(count, analysis.dtype)
        for own, scores in found:
            results = results.at[own].add(scores)
        return results

    def _ahead(
        self, names: Sequence[str], analysis: Analysis, graph: EvaluatedGraph
    ) -> tuple[Filter | None, list[Observed], list[Array]]:
        """A filter that asks about these terms' factors just before they count; those; their tables."""
        times = self._times(analysis, graph)
        groups, wanted = (
            graph.tree.groups,
            [i for i, x in enumerate(analysis.coupled) if self._terms[x.array] in names],
        )
        questions = [Question(groups[i].scopes, times[i] - 1) for i in wanted]
        return (
            _filter(graph, times, questions) if wanted else None,
            [analysis.coupled[i] for i in wanted],
            [take(graph.tables[i], groups[i].columns) for i in wanted],
        )

    def _steps_of_variables(self, graph: EvaluatedGraph) -> np.ndarray:
        variables = graph.tree.variables
        steps = np.full(len(variables), _NEVER)
        for i, name in enumerate(self._arrays):
            if name in self._steps:
                steps[slice(*variables.starts[i : i + 2])] = self._steps[name].ravel()
        return steps

    def _times(self, analysis: Analysis, graph: EvaluatedGraph) -> list[np.ndarray]:
        """Of the factors of the first groups, which are the evidence."""
        groups, steps = graph.tree.groups, self._steps_of_variables(graph)
        terms = [self._evidence[self._terms[x.array]] for x in analysis.coupled]
        given = [
            None if term.steps is None else term.steps.ravel()[x.elements]
            for term, x in zip(terms, analysis.coupled, strict=True)
        ]
        if any(own is None for own in given):
            # A variable with no step has the first at which it is read; or if that is 0, comes before all.
            timed = [(group, own) for group, own in zip(groups, given, strict=False) if own is not None]
            read = _first_read(
                len(steps), [*timed, *((x, steps[x.scopes].min(1)) for x in groups[len(terms) :])]
            )
            read[analysis.traced.variables.starts[-1] :] = 0  # A hidden one follows those that define it.
            steps = np.where(steps < _NEVER, steps, np.where((read > 0) & (read < _NEVER), read, -1))
            steps = with_hidden(steps, groups)
        times = []
        for term, group, own in zip(terms, groups, given, strict=False):
            if own is None:
                own = steps[group.scopes].max(1)
                if term.has_events and _spans_steps(group, groups, steps):
                    raise SumoutError(
                        f"One event of {term.place} reads the variables of several steps, so it has no part "
                        "that is observed so far. Observe each step on its own, along the dim or in the scan."
                    )
            times.append(_after(own) - (not term.is_observation))
        return times


def _after(steps: np.ndarray) -> np.ndarray:
    """The time of a step's observations. Each step, from -1 on, has one time before those too."""
    return 2 * steps + 3


def _spans_steps(group: FactorGroup, groups: Sequence[FactorGroup], steps: np.ndarray) -> bool:
    """Whether a factor reads more than a step and the one before, itself or through hidden variables."""
    first = -with_hidden(np.where(steps < 0, -_NEVER, -steps), groups)
    return bool((steps[group.scopes].max(1) - first[group.scopes].min(1) > 1).any())


def _first_read(count: int, factors: Sequence[tuple[Any, np.ndarray]]) -> np.ndarray:
    """For each variable, the earliest time of the factors or questions that read it."""
    first = np.full(count, _NEVER)
    for group, times in factors:
        np.minimum.at(first, group.scopes.ravel(), np.repeat(times, group.scopes.shape[1]))
    return first


def _filter(graph: EvaluatedGraph, times: list[np.ndarray], questions: Sequence[Question]) -> Filter:
    """The groups after those with `times` are the prior."""
    variables, groups, count = graph.tree.variables, graph.tree.groups, len(times)
    needed = _first_read(
        len(variables), [*zip(groups, times, strict=False), *((x, x.times) for x in questions)]
    )
    prior = replace(graph, tree=elimination_tree(variables, groups[count:]), tables=graph.tables[count:])
    factors = [*zip(groups, graph.tables, times, strict=False), *_conditionals(prior, needed)]
    every, tables, when = zip(*factors, strict=True) if factors else ((), (), ())
    return Filter(replace(graph, tree=elimination_tree(variables, every), tables=tables), when, questions)


def _conditionals(prior: EvaluatedGraph, needed: np.ndarray) -> list[tuple[FactorGroup, Array, np.ndarray]]:
    """Factors with the same product, and their times. Those after any time sum to one over the variables
    that are not `needed` by then: each node gives up its message to its parent.
    """
    groups, count = prior.tree.groups, len(needed)
    degree = np.bincount(np.concatenate([np.zeros(0, int), *(x.scopes.ravel() for x in groups)]), None, count)
    is_free = (needed == _NEVER) | (degree > _HUB)
    for _ in range(_MAX_HOPS):
        nearest = _first_read(count, [(group, needed[group.scopes].min(1)) for group in groups])
        needed = np.where(is_free, np.minimum(needed, nearest), needed)
        is_free = needed == _NEVER
    needed = np.minimum(needed, 1 + needed[needed < _NEVER].max())
    tree = in_order_of(-needed, prior.tree)
    times = -latest_below(tree, -needed)
    factors = [(x, table, times[homes(tree, x)]) for x, table in zip(groups, prior.tables, strict=True)]
    for (group, nodes), sent in zip(
        message_groups(tree), messages(tree, prior.dtype, prior.tables)[1], strict=True
    ):
        if len(kept := np.flatnonzero(times[nodes] > times[tree.parent[nodes]])):
            group, nodes = replace(group, scopes=group.scopes[kept], columns=kept), nodes[kept]
            factors += [
                (group, sent, times[tree.parent[nodes]]),
                (group, -finite_or_zero(sent), times[nodes]),
            ]
    return factors
