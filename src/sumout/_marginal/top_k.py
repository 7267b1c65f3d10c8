"""The likeliest joint states, by Lawler's partition of the others.

Going from the roots of the elimination tree down, every other joint state first leaves a state that was found
at some variable. The best of those that leave it for one value there falls short of it by an amount that the
messages of a maximising sweep give. So each state found offers a candidate for each value of each variable
below its own turn, and the best candidate of all is the next state.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sumout._execute.xla.messages import messages
from sumout._graph.factors import FactorGroup
from sumout._marginal.graphs import Clamped, EvaluatedGraph
from sumout._plan.times import message_groups
from sumout._plan.tree import EliminationTree
from sumout.errors import IntractableError


def likeliest(graph: EvaluatedGraph, k: int) -> tuple[Array, Array]:
    """States of (k, variables), from 0 up, and their log values; minus infinity past the last possible."""
    variables = graph.tree.variables
    if not variables.fits(k * (int(variables.sizes.sum()) + sum(len(x.scopes) for x in graph.tree.groups))):
        raise IntractableError(
            f"The search for the {k:,} likeliest states of {len(variables):,} variables exceeds the memory "
            "budget. Ask for fewer, or pass a larger `memory_budget`."
        )
    states, exists = _search(replace(graph, tables=lax.stop_gradient(graph.tables)), k)
    # Differences from the best are added up on their own, so that rounding keeps the order.
    best, gaps = jnp.zeros((), graph.dtype), jnp.zeros(k, graph.dtype)
    for group, table in zip(graph.tree.groups, graph.tables, strict=True):
        terms = _entries(group, table, [states[:, ids] for ids in group.scopes.T], group.columns)
        best, gaps = best + terms[0].sum(), gaps + (terms - terms[0]).sum(1)
    gaps = jnp.where(exists, gaps, -np.inf)
    order = jnp.argsort(-gaps, stable=True)
    return states[order], best + gaps[order]


def _search(graph: EvaluatedGraph, k: int) -> tuple[Array, Array]:
    """The states, and whether each is a possible one."""
    tree, clamped, count = graph.tree, Clamped(graph), len(graph.tree.variables)
    if not count:
        return jnp.zeros((k, 0), np.int32), jnp.arange(k) == 0
    groups = [*tree.groups, *(group for group, _ in message_groups(tree))]
    tables = [*graph.tables, *messages(tree, graph.dtype, graph.tables, maximize=True)[1]]
    # A candidate is a value of a variable. Each variable's come together, from `starts` on.
    sizes, node = tree.variables.sizes[:-1], jnp.asarray(tree.node_of[:-1])
    starts, owner = np.cumsum(sizes) - sizes, jnp.asarray(np.repeat(np.arange(count), sizes))

    def explore(held: Array, turn: Array, score: Array) -> tuple[Array, Array]:
        """The best state with these variables held, and the scores of its candidates."""
        z = jnp.concatenate([x.ravel() for x in clamped.executor.mode(clamped.tables(held))[1]])
        local = jnp.zeros(len(owner), graph.dtype)
        for ids, values in _alternatives(tree, groups, tables, z):
            local = local.at[starts[ids] + np.arange(len(values))[:, None]].add(values)
        own = (starts + z)[owner]
        is_open = (node[owner] < turn) & (own != jnp.arange(len(owner))) & (score > -np.inf)
        return z.astype(np.int32), jnp.where(is_open, score + (local - local[own]), -np.inf)

    def advance(found: tuple[Array, Array, Array], i: Array) -> tuple[tuple[Array, Array, Array], Array]:
        states, candidates, best = found
        parent = best.argmax()
        entry = candidates[parent].argmax()
        variable, score = owner[entry], jnp.where(i == 0, 0, best[parent])
        held = jnp.where(node > node[variable], states[parent], -1)
        held = held.at[variable].set((entry - jnp.asarray(starts)[variable]).astype(held.dtype))
        z, offered = explore(jnp.where(i == 0, -1, held), jnp.where(i == 0, count, node[variable]), score)
        candidates = candidates.at[parent, entry].set(-np.inf).at[i].set(offered)
        best = best.at[parent].set(candidates[parent].max()).at[i].set(offered.max())
        return (states.at[i].set(z), candidates, best), score > -np.inf

    nothing = jnp.full((k, len(owner)), -np.inf, graph.dtype)
    start = jnp.zeros((k, count), np.int32), nothing, nothing[:, 0]
    (states, _, _), exists = lax.scan(advance, start, jnp.arange(k))
    return states, exists


def _alternatives(
    tree: EliminationTree, groups: Sequence[FactorGroup], tables: Sequence[Array], z: Array
) -> Iterator[tuple[np.ndarray, Array]]:
    """Factors' first variables to be summed out, and their log values of (states, n) with the rest at `z`."""
    for group, table in zip(groups, tables, strict=True):
        first = tree.node_of[group.scopes].argmin(1)
        for axis in np.unique(first):
            scopes, columns = group.scopes[first == axis], group.columns[first == axis]
            index = [
                np.arange(group.shape[a])[:, None] if a == axis else z[x] for a, x in enumerate(scopes.T)
            ]
            yield scopes[:, axis], _entries(group, table, index, columns)


def _entries(group: FactorGroup, table: Array, states: Sequence[Any], columns: np.ndarray) -> Array:
    """The log values at these states of each axis, which broadcast with the columns."""
    if (pattern := group.pattern) is None:
        return table[(*states, columns)]
    flat = functools.reduce(
        lambda total, pair: total * pair[0] + pair[1], zip(group.shape, states, strict=True), 0
    )
    entries = jnp.asarray(pattern.entries)
    at = jnp.searchsorted(entries, flat).clip(max=len(entries) - 1)
    return jnp.where(entries[at] == flat, table[jnp.asarray(pattern.classes)[at], columns], -np.inf)
