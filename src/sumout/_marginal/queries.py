"""The questions that an analysis answers.

A query takes the analysis, the density's traced arguments and any arrays of its own. It gives a log total,
which says whether the answer exists, and the answer. `Density.ask` compiles and runs it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sumout import dtypes
from sumout._base.semiring import finite_or_zero
from sumout._discover.discover import Observed
from sumout._graph.builder import LogValues
from sumout._graph.readout import read_states
from sumout._marginal.analysis import Analysis
from sumout._marginal.expectation import Statistic, mean_of, tilted
from sumout._marginal.filtering import Filter
from sumout._marginal.gradient import with_limits
from sumout._marginal.graphs import EvaluatedGraph, log_mean
from sumout._marginal.summations import Summation
from sumout._marginal.top_k import likeliest
from sumout._marginal.totals import with_constant
from sumout._plan.times import Question, with_hidden

type Query = Callable[..., tuple[Array, Any]]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A query's own argument that decides its program. Each value is compiled once."""

    value: int


def value(analysis: Analysis, parameters: Sequence[Array]) -> tuple[Array, Array]:
    """The log of the sum over all states."""
    summation = analysis.summations.total
    total = with_limits(functools.partial(_log_total, summation), summation)(*parameters)
    return total, total


def _log_total(summation: Summation, *parameters: Array) -> Array:
    tables, executor = summation
    values = tables.evaluate(parameters)[0]
    again = jax.tree_util.Partial(
        lambda given: tables.evaluate(given)[0].tables, lax.stop_gradient(parameters)
    )
    return with_constant(executor, values, executor.total(values.tables, again))


def marginals(analysis: Analysis, parameters: Sequence[Array]) -> tuple[Array, list[Array]]:
    """For each array of variables, probabilities along a last axis."""
    tables, executor = analysis.whole
    values = tables.evaluate(parameters)[0]
    total, probabilities = executor.marginals(values.tables)
    total = with_constant(executor, values, total)
    shown = probabilities[: len(analysis.traced.lows)]
    return total, [jnp.where(jnp.isfinite(total), p, np.nan) for p in shown]


def states(analysis: Analysis, parameters: Sequence[Array], keys: Array | None) -> tuple[Array, list[Array]]:
    """For each array of variables, one joint draw for each key; or, without keys, the joint mode."""
    executor, values = (
        analysis.whole.executor,
        analysis.values_only.evaluate(lax.stop_gradient(parameters))[0],
    )
    total, decoded = executor.mode(values.tables) if keys is None else executor.sample(values.tables, keys)
    total, kind = with_constant(executor, values, total), dtypes.default_int()
    shown = zip(decoded, analysis.traced.lows, strict=False)
    return total, [jnp.where(jnp.isfinite(total), z, -1).astype(kind) + low for z, low in shown]


def expectation(
    analysis: Analysis, parameters: Sequence[Array], statistic: Statistic, closed_over: Sequence[Array]
) -> tuple[Array, list[Array]]:
    """The posterior mean of each of the statistic's results."""
    if analysis.readouts:  # The graph has other variables, so the statistic must be discovered with it.
        traced, weights = tilted(analysis.traced, statistic, analysis.dtype)
        other = Analysis(traced, analysis.mesh, analysis.choice)
        total, means = jax.value_and_grad(lambda w: value(other, [*parameters, *closed_over, *w])[0])(weights)
        return total, [jnp.where(jnp.isfinite(total), x, np.nan) for x in means]
    graph, values = graph_of(analysis, parameters)
    total, means = mean_of(statistic, closed_over, analysis.traced.lows, graph)
    return if_posterior(analysis, values, total, means)


def entropy(analysis: Analysis, parameters: Sequence[Array]) -> tuple[Array, Array]:
    """log Z less the mean log value. Hidden variables are functions of the others, and so add nothing."""
    graph, values = graph_of(analysis, parameters)
    tables = graph.centred().tables
    total, probabilities = analysis.whole.executor.factor_marginals(tables)
    mean = sum((p * finite_or_zero(x)).sum() for p, x in zip(probabilities, tables, strict=True))
    return if_posterior(analysis, values, total, jnp.where(total > mean, total - mean, 0))


def top_k(
    analysis: Analysis, parameters: Sequence[Array], k: Static
) -> tuple[Array, tuple[list[Array], Array]]:
    """For each array of variables, the k likeliest states; and their log probabilities."""
    graph, values = graph_of(analysis, parameters)
    graph, variables = graph.centred(), graph.tree.variables
    found, scores = likeliest(graph, k.value)
    total = analysis.whole.executor.total(graph.tables)
    total, scores = if_posterior(analysis, values, total, jnp.minimum(scores - total, 0))
    arrays = zip(variables.blocks, itertools.pairwise(variables.starts), strict=True)
    blocks = [found[:, slice(*ids)].reshape(k.value, *block.shape) for block, ids in arrays]
    shown = zip(read_states(analysis.readouts, variables, blocks), analysis.traced.lows, strict=False)
    kind = dtypes.default_int()
    return total, ([jnp.where(scores > -np.inf, z.T, -1).T.astype(kind) + low for z, low in shown], scores)


def filtered(analysis: Analysis, parameters: Sequence[Array], axis: Static) -> tuple[Array, list[Array]]:
    """Like `marginals`, but given only the factors whose variables lie no later on the axis."""
    analysis = analysis.as_written
    graph, values = graph_of(analysis, parameters)
    variables = graph.tree.variables
    blocks, times, asked = variables.blocks[: len(analysis.traced.lows)], np.zeros(len(variables), int), {}
    for i, block in enumerate(blocks):
        if -len(block.shape) <= axis.value < len(block.shape) and 0 not in block.shape:
            ids = np.arange(*variables.starts[i : i + 2])
            times[ids] = np.indices(block.shape)[axis.value].ravel()
            asked[i] = Question(ids[:, None], times[ids])
    total, results = analysis.whole.executor.marginals(values.tables) if len(asked) < len(blocks) else (0, [])
    found = dict(enumerate(results))
    if asked:
        times = with_hidden(times, graph.tree.groups)
        slices = Filter(graph, [times[x.scopes].max(1) for x in graph.tree.groups], list(asked.values()))
        total, found = slices.total, found | dict(zip(asked, slices.marginals(), strict=True))
    shaped = [found[i].reshape(*block.shape, block.size) for i, block in enumerate(blocks)]
    return if_posterior(analysis, values, total, shaped)


def leave_one_out(analysis: Analysis, parameters: Sequence[Array]) -> tuple[Array, Any]:
    """Like the observations' terms: the log density of each, given all the others."""
    tables, executor = analysis.whole
    values, alone = tables.evaluate(parameters)
    total, adjoints = executor.adjoints(values.tables, range(len(analysis.coupled)))
    total, scores = with_constant(executor, values, total), [*map(log_mean, values.tables, adjoints), *alone]
    scores = [jnp.where(jnp.isnan(total), np.nan, x) for x in scores]
    return total, like_observations(analysis, [*analysis.coupled, *analysis.alone], scores)


def like_observations(analysis: Analysis, observed: Sequence[Observed], scores: Sequence[Array]) -> Any:
    """The scores at their elements, in the structure and the shapes of the observations' terms."""
    kinds, tree = jax.tree.flatten(analysis.traced.result[1])
    results = [jnp.zeros(kind.size, analysis.dtype) for kind in kinds]
    for (i, elements), score in zip(observed, scores, strict=True):
        results[i] = results[i].at[elements].set(score, unique_indices=True)
    return jax.tree.unflatten(tree, (x.reshape(kind.shape) for x, kind in zip(results, kinds, strict=True)))


def met_infinity(analysis: Analysis, parameters: Sequence[Array]) -> Array:
    """Whether a shortcut of the analysis was not exact at these parameters."""
    return jnp.asarray(analysis.values_only.evaluate(parameters)[0].met_infinity)


def graph_of(analysis: Analysis, parameters: Sequence[Array]) -> tuple[EvaluatedGraph, LogValues]:
    tables, executor = analysis.whole
    values = tables.evaluate(parameters)[0]
    return EvaluatedGraph(executor.tree, values.tables, analysis.dtype, analysis.executor_for), values


def if_posterior[T](
    analysis: Analysis, values: LogValues, total: Array | float, answer: T
) -> tuple[Array, T]:
    """From the tables' log total, or one that is off by a finite number: the answer, or else NaN."""
    total = with_constant(analysis.whole.executor, values, total)
    return total, jax.tree.map(lambda x: jnp.where(jnp.isfinite(total), x, np.nan), answer)
