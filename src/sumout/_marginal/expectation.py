"""The posterior mean of a function of the discrete variables."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr

from sumout import dtypes
from sumout._base.arrays import concatenate
from sumout._base.indexing import take
from sumout._base.labels import ranks, unique_rows
from sumout._discover.discover import every_state
from sumout._discover.interpret import Interpreter
from sumout._discover.means import means
from sumout._discover.table import plain
from sumout._graph.builder import GraphBuilder
from sumout._graph.factors import FactorGroup
from sumout._graph.support import Support
from sumout._ir.closure import detach
from sumout._ir.compare import same_program
from sumout._ir.program import flatten, trace
from sumout._marginal.graphs import Clamped, EvaluatedGraph, neutral, own_columns
from sumout._marginal.traced import Traced
from sumout._plan.tree import elimination_tree
from sumout.errors import IntractableError

# Sweeps with variables held may visit this many table entries in all, which takes minutes.
_MAX_WORK = 2**36
# Scopes that add fewer entries than this to the tree are not worth a look at the other way.
_SMALL_WORK = 2**22


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Statistic:
    """A traced function of what it closes over, and then of the variables. Equal ones share a compilation."""

    jaxpr: Jaxpr

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statistic) and same_program(self.jaxpr, other.jaxpr)

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)


def trace_statistic(f: Callable[[Any], Any], support: Support) -> tuple[Statistic, list[Array], Any]:
    """With the tracers that `f` closes over, and the structure of its result."""
    if not callable(f):
        raise TypeError(f"`expectation` takes a function `f(z)` and then the arguments, not {f!r:.60}.")
    states = [jax.ShapeDtypeStruct(leaf.shape, dtypes.default_int()) for leaf in support.leaves]
    try:
        jaxpr, result = jax.make_jaxpr(lambda z: f(support.tree.unflatten(z)), return_shape=True)(states)
    except jax.errors.TracerArrayConversionError as error:
        error.add_note("A NumPy array cannot be indexed by a discrete variable: write `jnp.asarray(x)[z]`.")
        raise
    for kind in jax.tree.leaves(result):
        if not dtypes.is_numeric(kind.dtype) or dtypes.is_complex(kind.dtype):
            raise TypeError(f"`f` must return real numbers or booleans, but it returned {kind.dtype}.")
    jaxpr, tracers = detach(jaxpr)
    return Statistic(jaxpr), tracers, jax.tree.structure(result)


def tilted(traced: Traced, statistic: Statistic, dtype: np.dtype) -> tuple[Traced, list[Array]]:
    """The log density plus the statistic times weights, by which the total's derivative at zero is its mean.

    The further inputs are what the statistic closes over, and then the weights, which come too, as zeros.
    """
    density, program, count = traced.program, flatten(statistic.jaxpr), len(traced.lows)
    own, closed_over = [density.types[x] for x in density.inputs], program.inputs[:-count]
    weights = [jnp.zeros(program.types[x].shape, dtype) for x in program.outputs]

    def logp(*inputs: Array) -> Array:
        given, more = inputs[: len(own)], inputs[len(own) :]
        results = zip(
            more[len(closed_over) :], program(*more[: len(closed_over)], *given[:count]), strict=True
        )
        return density(*given)[0] + sum((weight * x).sum() for weight, x in results)

    joined = trace(logp, [*own, *(program.types[x] for x in closed_over), *weights])
    names = [*traced.names, *["an array that `f` closes over"] * (len(closed_over) + len(weights))]
    return replace(traced, program=joined, names=names), weights


def mean_of(
    statistic: Statistic, closed_over: Sequence[Array], lows: Sequence[int], graph: EvaluatedGraph
) -> tuple[Array, list[Array]]:
    """log Z, and the mean of each result. Hidden variables are the last resort for a wide function."""
    program = flatten(statistic.jaxpr)

    def attempt(hides: bool) -> tuple[Array, list[Array]]:
        builder = GraphBuilder(graph.tree.variables, graph.dtype, hides=hides)
        given = [*map(plain, closed_over), *(every_state(builder, i, low) for i, low in enumerate(lows))]
        values = Interpreter(builder).run(program, given)
        return means(values, builder, functools.partial(_marginals, graph, builder))

    try:
        return attempt(hides=False)
    except IntractableError as error:
        with contextlib.suppress(IntractableError):
            return attempt(hides=True)
        error.add_note("This is for `f`: each element must read a few variables, or add up terms that do.")
        raise


def _marginals(
    graph: EvaluatedGraph, builder: GraphBuilder, scopes: list[np.ndarray]
) -> tuple[Array, list[Array]]:
    """log Z, and the joint probabilities of each array of scopes. Each distinct scope is asked once."""
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for i, rows in enumerate(scopes):
        by_shape.setdefault(tuple(builder.variables.sizes[rows[0]].tolist()), []).append(i)
    distinct = [unique_rows(np.concatenate([scopes[i] for i in alike])) for alike in by_shape.values()]
    for rows, _ in distinct:
        probe = own_columns(rows, builder.variables)
        builder.add_factors(
            probe, np.broadcast_to(graph.dtype.type(0), (*probe.shape, probe.width)), pool=False
        )
    variables, groups, values = builder.build()
    probes, ties = groups[: len(distinct)], groups[len(distinct) :]
    if ties:
        tables = [*graph.tables, *map(jnp.asarray, values.tables[len(probes) :])]
        graph = replace(graph, tree=elimination_tree(variables, [*graph.tree.groups, *ties]), tables=tables)
    total, found = _of_probes(graph, probes)
    results: list[Any] = [None] * len(scopes)
    for alike, (_, which), table in zip(by_shape.values(), distinct, found, strict=True):
        for i, own in zip(alike, np.split(which, np.cumsum([len(scopes[i]) for i in alike])), strict=False):
            results[i] = take(table, own)
    return total + values.constant, results  # The constant is NaN if a shortcut failed.


def _of_probes(graph: EvaluatedGraph, probes: Sequence[FactorGroup]) -> tuple[Array, Sequence[Array]]:
    """By one sweep with the probes as factors; or by many, if those would tie too much together."""
    sweeps = sum(len(unique_rows(x.scopes[:, :-1])[0]) * math.prod(x.shape[:-1]) for x in probes)
    by_turns = max(sweeps * graph.tree.work, _SMALL_WORK)
    try:
        tree = elimination_tree(graph.tree.variables, [*probes, *graph.tree.groups])
        executor = graph.executor_for(tree)
        if executor.cost().work <= by_turns:
            total, found = executor.factor_marginals(
                [*(neutral(x, graph.dtype) for x in probes), *graph.tables]
            )
            return total, found[: len(probes)]
    except IntractableError:
        if by_turns > _MAX_WORK:
            raise
    clamped = Clamped(graph.centred())
    total = clamped.executor.total(clamped.tables(jnp.full(len(graph.tree.variables), -1)))
    return total, [_by_turns(clamped, probe) for probe in probes]


def _by_turns(clamped: Clamped, probe: FactorGroup) -> Array:
    """Hold all variables of a scope but the last at each of their states, and take that one's marginals."""
    variables, count = clamped.executor.tree.variables, len(probe.scopes)
    heads, which = unique_rows(probe.scopes[:, :-1])
    # For each head, where the marginals of its last variables lie among those of all.
    rank = ranks(which)
    places = np.zeros((len(heads), rank.max() + 1, probe.shape[-1]), np.int32)
    starts = np.cumsum(variables.sizes) - variables.sizes
    places[which, rank] = starts[probe.scopes[:, -1:]] + np.arange(probe.shape[-1])
    states = np.array(list(np.ndindex(probe.shape[:-1])), np.int32)

    def given(turn: tuple[Array, Array]) -> Array:
        def at(state: Array) -> tuple[Array, Array]:
            held = jnp.full(len(variables), -1, np.int32).at[turn[0]].set(state)
            total, blocks = clamped.executor.marginals(clamped.tables(held))
            return total, jnp.where(total > -np.inf, concatenate([x.ravel() for x in blocks], 0)[turn[1]], 0)

        totals, conditionals = lax.map(at, states)
        return jax.nn.softmax(totals)[:, None, None] * conditionals

    joint = lax.map(given, (heads, places))[which, :, rank]
    return jnp.moveaxis(joint, 0, -1).reshape(*probe.shape, count)
