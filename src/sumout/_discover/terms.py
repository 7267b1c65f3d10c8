"""Walk back from the root of a Sum to the tables that it adds up."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._base.indexing import sum_into
from sumout._discover import moves
from sumout._discover.align import apply, choose
from sumout._discover.cancellation import Cancellation
from sumout._discover.lazy import Demand, Number, Sum, Use, combined, force, in_order, size_of
from sumout._discover.movement import pick_flat
from sumout._discover.slots import common_layout
from sumout._discover.table import Table, filled
from sumout._graph.builder import GraphBuilder
from sumout._ir.elementwise import MULTIPLY, STOP_GRADIENT, Elementwise, cast_to
from sumout._ir.source import as_from, describe


class Summand(NamedTuple):
    """Each of these flat elements of the table is added to the root."""

    table: Table
    elements: np.ndarray
    guarded: bool


def terms(root: Number, graph: GraphBuilder) -> Iterator[Summand]:
    found = demanded(root, Demand(np.zeros(1, int), root.dtype), graph)
    return (_term(table, demand) for table, demand in found)


def demanded(root: Number, wanted: Demand, graph: GraphBuilder) -> Iterator[tuple[Table, Demand]]:
    """The tables that a demand on the root reaches, each with what is wanted of it."""
    demands: dict[Number, list[Demand]] = {root: [wanted]}
    nodes = list(in_order(root)) if isinstance(root, Sum) else []
    cancellation = Cancellation(nodes, len(graph.variables), may_force=not graph.as_written)
    for node in reversed(nodes):
        for demand in _merged(demands.pop(node, [])):
            with as_from(node.origin):
                for value, pulled in _pulled(node, demand, graph, cancellation):
                    if len(pulled.elements):
                        demands.setdefault(value, []).append(pulled)
    leaves = [(x, demand) for x, own in demands.items() if isinstance(x, Table) for demand in _merged(own)]
    return cancellation.with_references(leaves)


def _pulled(
    node: Sum, demand: Demand, graph: GraphBuilder, cancellation: Cancellation
) -> list[tuple[Number, Demand]]:
    """The demands on what a node is made of; or, if it is better forced, on its table."""
    is_shortcut = node.fails_at is not None
    cannot_split = not node.parts or (is_shortcut and not graph.shortcuts)
    if cannot_split or cancellation.forces(node, demand) or _is_read_anyway(node, demand):
        return [(force(node), demand)]
    if is_shortcut:
        graph.note_shortcut(node.fails_at, describe(node.origin))
    demand = cancellation.centred(node, demand)
    return [(part.value, part.pull(demand)) for part in node.parts]


def _is_read_anyway(node: Sum, demand: Demand) -> bool:
    """Whether it has a table, all of whose variables the mask reads. Apart, each term would read them too."""
    # Under a centred demand each table stands for its distance from a reference, which this one lacks.
    if demand.mask is None or not demand.mask.slots or demand.use.centred or not _has_table(node):
        return False
    together = common_layout([demand.mask, pick_flat(force(node), demand.elements)])
    return len(together.slots) == len(demand.mask.slots)


def _has_table(node: Sum) -> bool:
    """Whether it was forced, or is only a cast or a movement of a Sum that was."""
    while node.forced is None:
        first = node.operands[0] if len(node.operands) == 1 else None
        is_plain = all(x.fan_in == 1 and not x.scale for x in node.parts)
        if not is_plain or not isinstance(first, Sum) or size_of(first) < size_of(node):
            return False
        node = first
    return True


def _merged(demands: Sequence[Demand]) -> Iterator[Demand]:
    """Ask for each element once, so that work does not multiply where a Sum was broadcast or reused."""
    by_use: dict[Use, list[Demand]] = {}
    for demand in demands:
        if demand.reads_variables:
            yield demand
        else:
            by_use.setdefault(demand.use, []).append(demand)
    for alike in by_use.values():
        elements = np.concatenate([d.elements for d in alike]) if len(alike) > 1 else alike[0].elements
        if len(alike) == 1 and (elements[1:] > elements[:-1]).all():
            yield alike[0]
            continue
        distinct, which = np.unique(elements, return_inverse=True)

        def added(values: Array, which: np.ndarray = which, count: int = len(distinct)) -> Array:
            return sum_into(values, np.arange(len(which)), which, (count,))

        yield combined(alike, distinct, added)


# The derivative of w * x by w is x, which must not meet the zero probability of a state where x is -inf.
_WEIGHTED = Elementwise(np.multiply, lambda w, x: x * jnp.where(lax.is_finite(x), w, lax.stop_gradient(w)))
_NAN_IF_INFINITE = Elementwise(
    lambda mixed, x: np.where(mixed & np.isinf(x), np.nan, x),
    lambda mixed, x: jnp.where(mixed & jnp.isinf(x), np.nan, x),
)


def _term(table: Table, demand: Demand) -> Summand:
    """The table, weighted and masked as the demand says."""
    origin, elements = table.origin, demand.elements
    is_finite = not dtypes.is_inexact(table.dtype) or (table.known and np.isfinite(table.values).all())
    given = demand.weight, demand.mask, None if is_finite and not demand.use.violation else demand.mixed
    if all(x is None or (x.run_counts == (1,) and not x.slots) for x in given):
        weight, mask, mixed = (x and moves.stretch(moves.rows(x, 0), table.shape) for x in given)
    else:
        (weight, mask, mixed), table, elements = given, pick_flat(table, elements), np.arange(len(elements))
    zero = filled(0, demand.dtype, table.shape)
    if demand.use.violation:
        penalty = filled(-np.inf, demand.dtype, table.shape)
        if weight is not None:
            penalty = apply(MULTIPLY, apply(STOP_GRADIENT, weight), penalty)
        table = choose(apply(cast_to(np.dtype(bool)), table), zero, penalty)
    else:
        table = demand.converted(table)
        if weight is not None:
            table = apply(MULTIPLY if weight.known or table.known else _WEIGHTED, weight, table)
    if mixed is not None:
        table = apply(_NAN_IF_INFINITE, mixed, table)
    table = table if mask is None else choose(mask, zero, table)
    return Summand(replace(table, origin=origin), elements, demand.use.guarded)
