"""The questions that an analysis answers.

A query takes the analysis, the density's traced arguments and any arrays of its own. It gives a log total,
which says whether the answer exists, and the answer. `Density.ask` compiles and runs it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sumout import dtypes
from sumout._base.batching import all_in_batch
from sumout._base.semiring import logsumexp
from sumout._execute.protocol import Executor
from sumout._graph.builder import Values
from sumout._marginal.analysis import Analysis, Summation
from sumout._marginal.gradient import with_limits

type Query = Callable[..., tuple[Array, Any]]


def value(analysis: Analysis, parameters: Sequence[Array]) -> tuple[Array, Array]:
    """The log of the sum over all states."""
    summation = analysis.merged or analysis.whole
    total = with_limits(functools.partial(_log_total, summation), summation)(*parameters)
    return total, total


def _log_total(summation: Summation, *parameters: Array) -> Array:
    tables, executor = summation
    values = tables.evaluate(parameters)[0]
    again = jax.tree_util.Partial(
        lambda given: tables.evaluate(given)[0].tables, lax.stop_gradient(parameters)
    )
    return _with_constant(executor, values, executor.total(values.tables, again))


def marginals(analysis: Analysis, parameters: Sequence[Array]) -> tuple[Array, list[Array]]:
    """For each array of variables, probabilities along a last axis."""
    tables, executor = analysis.whole
    values = tables.evaluate(parameters)[0]
    total, probabilities = executor.marginals(values.tables)
    total = _with_constant(executor, values, total)
    shown = probabilities[: len(analysis.traced.lows)]
    return total, [jnp.where(jnp.isfinite(total), p, np.nan) for p in shown]


def states(analysis: Analysis, parameters: Sequence[Array], keys: Array | None) -> tuple[Array, list[Array]]:
    """For each array of variables, one joint draw for each key; or, without keys, the joint mode."""
    executor, values = (
        analysis.whole.executor,
        analysis.values_only.evaluate(lax.stop_gradient(parameters))[0],
    )
    total, decoded = executor.mode(values.tables) if keys is None else executor.sample(values.tables, keys)
    total, kind = _with_constant(executor, values, total), dtypes.default_int()
    shown = zip(decoded, analysis.traced.lows, strict=False)
    return total, [jnp.where(jnp.isfinite(total), z, -1).astype(kind) + low for z, low in shown]


def leave_one_out(analysis: Analysis, parameters: Sequence[Array]) -> tuple[Array, Any]:
    """Like the observations' terms: the log density of each, given all the others."""
    (tables, executor), (kinds, tree) = analysis.whole, jax.tree.flatten(analysis.traced.result[1])
    values, alone = tables.evaluate(parameters)
    total, adjoints = executor.adjoints(values.tables, range(len(analysis.coupled)))
    total = _with_constant(executor, values, total)
    scores = [
        logsumexp(adjoint + table, axes) - logsumexp(adjoint, axes)
        for adjoint, table in zip(adjoints, values.tables, strict=False)
        for axes in [tuple(range(table.ndim - 1))]
    ]
    results = [jnp.zeros(kind.size, analysis.dtype) for kind in kinds]
    for (i, elements), score in zip([*analysis.coupled, *analysis.alone], [*scores, *alone], strict=True):
        results[i] = (
            results[i].at[elements].set(jnp.where(jnp.isnan(total), np.nan, score), unique_indices=True)
        )
    return total, jax.tree.unflatten(
        tree, [x.reshape(kind.shape) for x, kind in zip(results, kinds, strict=True)]
    )


def met_infinity(analysis: Analysis, parameters: Sequence[Array]) -> Array:
    """Whether a shortcut of the analysis was not exact at these parameters."""
    return jnp.asarray(analysis.whole.tables.evaluate(parameters)[0].met_infinity)


def _with_constant(executor: Executor, values: Values, total: Array) -> Array:
    """The tables' log total plus the constant; NaN if an otherwise possible state has a guarded NaN."""
    total, flags = total + values.constant, []
    if values.constant_marked is not None:
        flags.append(values.constant_marked & (total > -np.inf))
    if any(marked is not None for marked in values.marked):
        flags.append(_reaches_marked(executor, values) & (values.constant > -np.inf))
    return total * jnp.where(flags[0] | flags[-1], np.nan, 1).astype(total.dtype) if flags else total


def _reaches_marked(executor: Executor, values: Values) -> Array:
    """Whether a joint state that no table rules out includes a marked entry."""
    marked = [False if flags is None else flags for flags in values.marked]

    def search() -> Array:
        scores = [
            jnp.where(flags, 1, jnp.where(table == -jnp.inf, -jnp.inf, 0)).astype(table.dtype)
            for table, flags in zip(lax.stop_gradient(values.tables), marked, strict=True)
        ]
        return executor.maximum(scores) > 0

    clear = ~jnp.stack([jnp.any(flags) for flags in marked]).any()
    return lax.cond(all_in_batch(clear), lambda: False, search)
