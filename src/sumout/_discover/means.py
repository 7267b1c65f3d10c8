"""The mean of a value over the joint states, from the marginals of the variables that its tables read.

A Sum's mean is linear in the weights that are put on its elements. So those weights travel back to its tables
as a demand, and the derivative by them of the weighted total has the mean of every element.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, contract
from sumout._base.indexing import take
from sumout._base.labels import members, unique_rows
from sumout._discover import linear
from sumout._discover.align import apply, choose
from sumout._discover.lazy import Demand, Value, number, size_of
from sumout._discover.movement import pick_flat
from sumout._discover.table import Table, filled, plain, require_room
from sumout._discover.terms import demanded
from sumout._graph.builder import GraphBuilder
from sumout._ir.elementwise import Elementwise, cast_to

# From scopes of (n, axes), each array of one shape: anything else, and their probabilities, of (*shape, n).
type Marginals = Callable[[list[np.ndarray]], tuple[Any, Sequence[Array]]]


def means(values: Sequence[Value], graph: GraphBuilder, marginals: Marginals) -> tuple[Any, list[Array]]:
    """What else `marginals` gave, and each value's mean. States of probability zero do not count."""
    numbers = [number(linear.cast(value, graph.dtype)) for value in values]

    def weighted_total(weights: list[Array]) -> tuple[Array, Any]:
        terms = [
            _term(table, demand)
            for value, weight in zip(numbers, weights, strict=True)
            if weight.size
            for table, demand in demanded(
                value, Demand(np.arange(weight.size), graph.dtype, plain(weight)), graph
            )
        ]
        scopes = [list(_scopes(table)) for table, _, _ in terms]
        extra, found = marginals([rows for own in scopes for rows, _, _ in own])
        total, in_turn = jnp.zeros((), graph.dtype), iter(found)
        for (table, elements, weight), own in zip(terms, scopes, strict=True):
            mean = _mean(
                table, _laid_out(table, [(next(in_turn), *x[1:]) for x in own], graph.dtype), weight is None
            )
            total += (mean if weight is None else weight * take(mean.ravel(), elements)).sum()
        return total, extra

    ones = [jnp.ones(size_of(value), graph.dtype) for value in numbers]
    results, extra = jax.grad(weighted_total, has_aux=True)(ones)
    return extra, [x.reshape(value.shape) for x, value in zip(results, numbers, strict=True)]


def _term(table: Table, demand: Demand) -> tuple[Table, np.ndarray, Array | None]:
    """A table, some of its flat elements, and their weights; or None if the table has taken those in."""
    elements, zero = demand.elements, filled(0, demand.dtype, table.shape)
    if demand.use.violation:
        table = choose(apply(cast_to(np.dtype(bool)), table), zero, filled(-np.inf, zero.dtype, zero.shape))
    table = demand.converted(table)
    weight = demand.weight or filled(1, demand.dtype, elements.shape)
    if weight.slots or demand.mask is not None or 2 * len(elements) < math.prod(table.shape):
        table, elements = pick_flat(table, elements), np.arange(len(elements))
    if demand.mask is not None:
        table = choose(demand.mask, filled(0, demand.dtype, table.shape), table)
    if weight.slots:
        return apply(_WEIGHTED, weight, table), elements, None
    return table, elements, weight.dense()


@jax.custom_vjp
def _times(weight: Array, values: Array) -> Array:
    """The product. A state of probability zero adds nothing to its derivative, whatever the value there."""
    return weight * values


_times.defvjp(
    lambda weight, values: (weight * values, (weight, values)),
    lambda given, ct: (ct * jnp.where((ct == 0) & ~jnp.isfinite(given[1]), 0, given[1]), ct * given[0]),
)
_WEIGHTED = Elementwise(None, lambda weight, values: _times(*jnp.broadcast_arrays(weight, values)))


def _lanes(table: Table) -> tuple[int, ...]:
    """The shape of the table along the axes on which its variables differ, and 1 on the others."""
    return np.broadcast_shapes((1,) * len(table.shape), *(slot.ids.shape for slot in table.slots))


def _scopes(table: Table) -> Iterator[tuple[np.ndarray, np.ndarray, list[int]]]:
    """For the lanes that read variables, by shape: their scopes, flat positions and slots' sizes."""
    if table.slots:
        ids = np.stack([np.broadcast_to(slot.ids, _lanes(table)).ravel() for slot in table.slots], 1)
        require_room(table.slots, len(ids) * math.prod(table.slot_sizes))
        shapes, which = unique_rows(table.slots[0].variables.sizes[ids])
        for sizes, lanes in zip(shapes, members(which, len(shapes)), strict=True):
            if (sizes > 1).any():
                yield ids[lanes][:, sizes > 1], lanes, sizes.tolist()


def _laid_out(table: Table, parts: Sequence[tuple[Array, np.ndarray, list[int]]], dtype: Any) -> Array:
    """The probability of each state of the slots, of (*slot_sizes, *lanes). An empty slot is at state 0."""
    sizes, count = table.slot_sizes, math.prod(_lanes(table))
    place = np.zeros(count, int)
    columns = [(np.arange(math.prod(sizes)) == 0).astype(dtype).reshape(*sizes, 1)]
    for probabilities, lanes, own in parts:
        place[lanes] = sum(x.shape[-1] for x in columns) + np.arange(len(lanes))
        widths = [(0, size - n) for size, n in zip(sizes, own, strict=True)]
        columns.append(jnp.pad(probabilities.reshape(*own, -1), [*widths, (0, 0)]))
    return take(jnp.concatenate(columns, -1), place).reshape((*sizes, *_lanes(table)))


def _mean(table: Table, probabilities: Array, is_weighted: bool) -> Array:
    """Of a table that `is_weighted` only the derivative is used, and `_times` sees to its infinities."""
    values, shape = table.spread(), (*[1] * len(table.slots), *table.shape)
    if is_weighted or not table.slots or (table.known and np.isfinite(values).all()):
        return contract(probabilities, values, shape)
    mean = contract(probabilities, jnp.where(jnp.isfinite(values), values, 0), shape)
    for infinity in (np.inf, -np.inf):  # A NaN counts as both.
        flags = ((values == infinity) | jnp.isnan(values)).astype(mean.dtype)
        mean += jnp.where(contract(probabilities, flags, shape) > 0, infinity, 0)
    return mean
