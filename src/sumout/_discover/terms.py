"""Walk back from the root of a Sum to the tables that it adds up."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import concatenate, sum_into
from sumout._discover import linear
from sumout._discover.align import apply, choose
from sumout._discover.lazy import Demand, Sum, Use, force, in_order
from sumout._discover.linear import Number
from sumout._discover.movement import pick_flat
from sumout._discover.table import Table, filled, plain
from sumout._ir.elementwise import MULTIPLY, STOP_GRADIENT, Op, cast_to
from sumout._ir.source import as_from


class Term(NamedTuple):
    """Each of these flat elements of the table is added to the root."""

    table: Table
    elements: np.ndarray
    guarded: bool
    origin: Any


def terms(root: Number) -> Iterator[Term]:
    demands: dict[Number, list[Demand]] = {root: [Demand(np.zeros(1, int), root.dtype)]}
    if isinstance(root, Sum):
        for node in reversed(list(in_order(root, lambda node: [part.value for part in node.parts]))):
            for demand in _merged(demands.pop(node, [])):
                if not node.parts:
                    with as_from(node.origin):
                        demands.setdefault(force(node), []).append(demand)
                for part in node.parts:
                    with as_from(node.origin):
                        pulled = part.pull(demand)
                    if len(pulled.elements):
                        demands.setdefault(part.value, []).append(pulled)
    for table, own in demands.items():
        if isinstance(table, Table):
            yield from (_term(table, demand) for demand in _merged(own))


def _merged(demands: Sequence[Demand]) -> Iterator[Demand]:
    """Ask for each element once, so that work does not multiply where a Sum was broadcast or reused."""
    by_use: dict[Use, list[Demand]] = {}
    for demand in demands:
        if any(table is not None and table.slots for table in (demand.weight, demand.mask)):
            yield demand
        else:
            by_use.setdefault(demand.use, []).append(demand)
    for use, own in by_use.items():
        elements = np.concatenate([demand.elements for demand in own])
        if len(own) == 1 and (elements[1:] > elements[:-1]).all():
            yield own[0]
            continue
        distinct, which = np.unique(elements, return_inverse=True)

        def added(parts: list[Any], which: np.ndarray = which, count: int = len(distinct)) -> Any:
            return sum_into(concatenate(parts, 0), np.arange(len(which)), which, (count,))

        weight, mask = plain(added([demand.masked_weights() for demand in own])), None
        if any(demand.mask is not None for demand in own):
            masks = [(d.mask or filled(True, bool, d.elements.shape)).dense().astype(np.int32) for d in own]
            mask = plain(added(masks) > 0)
        yield Demand(distinct, own[0].dtype, None if weight.is_all(1) else weight, mask, use)


# The slope of w * x in w is x, which must not meet the zero probability of a state where x is -inf.
_WEIGHTED = Op(np.multiply, lambda w, x: x * jnp.where(lax.is_finite(x), w, lax.stop_gradient(w)))


def _term(table: Table, demand: Demand) -> Term:
    origin, elements, weight, mask = table.origin, demand.elements, demand.weight, demand.mask
    if all(x is None or (x.run_counts == (1,) and not x.slots) for x in (weight, mask)):
        weight, mask = (x and linear.stretch(linear.rows(x, 0), table.shape) for x in (weight, mask))
    else:
        table, elements = pick_flat(table, elements), np.arange(len(elements))
    zero = filled(0, demand.dtype, table.shape)
    if demand.use.violation:
        penalty = filled(-np.inf, demand.dtype, table.shape)
        if weight is not None:
            penalty = apply(MULTIPLY, apply(STOP_GRADIENT, weight), penalty)
        table = choose(apply(cast_to(np.dtype(bool)), table), zero, penalty)
    else:
        if table.dtype != demand.dtype:
            table = apply(cast_to(demand.dtype), table)
        if demand.use.frozen:
            table = apply(STOP_GRADIENT, table)
        if weight is not None:
            table = apply(MULTIPLY if weight.known or table.known else _WEIGHTED, weight, table)
    return Term(table if mask is None else choose(mask, zero, table), elements, demand.use.guarded, origin)
