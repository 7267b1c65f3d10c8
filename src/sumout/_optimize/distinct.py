"""Compute each distinct entry of the tables once. Discrete data leave only a few.

Two entries are the same if the same operations make them from the same parameters and equal data. So they
agree at all parameters, in value and in every derivative.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array, Shape, bits_of, broadcast, concatenate, is_known, usual_promotion
from sumout._base.indexing import take
from sumout._base.labels import numbered
from sumout._discover.interpret import on_data
from sumout._discover.table import plain
from sumout._ir import axes, rules
from sumout._ir.carries import moved_operands
from sumout._ir.elementwise import is_elementwise, op_of
from sumout._ir.primitives import ELEMENTWISE, REDUCTIONS
from sumout._ir.program import Program, Step
from sumout._optimize.counting import count_terms
from sumout._optimize.derivatives import without_derivative
from sumout._optimize.sums import counted_sum

# Smaller arrays are computed whole.
_MIN_POOLED = 64
# This many entries tell whether data are discrete.
_SAMPLE = 4096


@dataclass(frozen=True, eq=False)
class Pooled:
    """An array of `shape`: the vector `pool` read at `index`, which broadcasts; or with no index, `pool`.

    Every entry of the pool is read: work on one that is not could put 0 * inf into a derivative.
    """

    pool: Array
    index: np.ndarray | None
    shape: Shape

    @property
    def is_data(self) -> bool:
        return self.index is None and is_known(self.pool)

    @functools.cached_property
    def distinct(self) -> "Pooled":
        """The same array with an index, in which equal data are one entry."""
        if self.index is not None:
            return self
        values = self.pool
        if self.is_data and values.size:
            values = plain(values).spread()
            bits = bits_of(values)
            if (found := _sampled_if_discrete(bits)) is not None:
                index = np.asarray(np.searchsorted(found, bits).clip(max=len(found) - 1))
                if (found[index] != bits).any():
                    found, index = np.unique(bits, return_inverse=True)
                return Pooled(found.view(values.dtype), index, self.shape)
        return Pooled(values.ravel(), np.arange(values.size).reshape(values.shape), self.shape)

    @property
    def entries(self) -> np.ndarray:
        """Where each element is in the pool of `distinct`."""
        return np.broadcast_to(self.distinct.index, self.shape)  # type: ignore[arg-type]

    @property
    def count(self) -> int:
        return int((self.distinct if self.is_data else self).pool.size)

    def columns(self, chosen: np.ndarray) -> Array:
        return take(self.pool, chosen if self.index is None else self.entries[..., chosen])

    def whole(self) -> Array:
        return self.pool if self.index is None else broadcast(take(self.pool, self.index), self.shape)


def _sampled_if_discrete(bits: np.ndarray) -> np.ndarray | None:
    """The distinct values of a sample. None if most entries seem to differ, so that sorting would not pay."""
    stride = max(1, bits.size // _SAMPLE)
    found, counts = np.unique(bits.flat[::stride], return_counts=True)
    # Chao's estimate of the values not seen, which one common value, such as a mask's zero, does not sway.
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    unseen = once * min(stride - 1, once / (2 * twice + 1))
    return found if stride == 1 or 3 * (len(found) + unseen) <= 2 * bits.size else None


def _whole(values: Array) -> Pooled:
    return Pooled(np.asarray(values) if is_known(values) else values, None, values.shape)


def run_pooled(program: Program, *inputs: Array) -> list[Pooled]:
    return _run(program, [_whole(x) for x in inputs], keeps_rules=True)


def _run(program: Program, inputs: Sequence[Pooled], keeps_rules: bool) -> list[Pooled]:
    def apply(step: Step, operands: list[Pooled]) -> list[Pooled]:
        found = _pooled(step, operands, keeps_rules) if step.is_real else None
        return found or [_whole(x) for x in step.bind(*(x.whole() for x in operands))]

    return program.walk(inputs, _whole, apply)


def _pooled(step: Step, operands: list[Pooled], keeps_rules: bool) -> list[Pooled] | None:
    """None if the step is better done whole."""
    moved = moved_operands(step)
    if all(x.is_data for x in operands) and (moved or step.name in ELEMENTWISE or step.name == "iota"):
        return [_whole(table.dense()) for table in on_data(step, [x.pool for x in operands])]
    if step.name in REDUCTIONS:
        return _reduced(step, operands[0])
    if max((kind.size for kind in step.result_types), default=0) < _MIN_POOLED:
        return None
    only_retypes = step.name == "bitcast_convert_type" and operands[0].shape == step.result_types[0].shape
    if step.name in ELEMENTWISE or only_retypes:
        return _elementwise(step, operands)
    if moved:
        return _moved(step, operands, moved)
    if step.name == "custom_jvp_call" and all(x.is_data for x in operands[: step.eqn.params["num_consts"]]):
        body = rules.custom_body(step)
        return _with_rule(step, body, operands) if keeps_rules else _run(body, operands, keeps_rules)
    return None


def _repays(count: int, shape: Shape) -> bool:
    return 2 * count <= math.prod(shape)


def _joint(parts: Sequence[Pooled], shape: Shape) -> tuple[np.ndarray, list[np.ndarray]]:
    """An index that tells apart what any of the parts does; and where each part has each of its entries."""
    indices: list[Any] = [part.distinct.index for part in parts]
    varying = {id(own): own for own in indices if own.size > 1}
    if len(varying) == 1:
        (index,) = varying.values()
        count = next(part.count for part, own in zip(parts, indices, strict=True) if own is index)
        return index, [np.arange(count) if own is index else np.zeros(count, int) for own in indices]
    indices = list(np.broadcast_arrays(*indices, np.zeros((1,) * len(shape)))[:-1])
    first, index = numbered([own.ravel() for own in indices])
    for part, own in zip(parts, indices, strict=True):
        if not part.is_data and part.count == len(first):  # Its order saves a gather.
            first, index = first[np.argsort(own.flat[first])], own.ravel()
            break
    return index.reshape(indices[0].shape), [own.flat[first] for own in indices]


def _aligned(operands: Sequence[Pooled], shape: Shape) -> list[Pooled] | None:
    """The operands of an element-wise step, all with one index. None if it would not repeat enough."""
    if not all(_repays(x.count, shape) for x in operands):
        return None
    index, places = _joint(operands, shape)
    if not _repays(len(places[0]), shape):
        return None
    return [
        Pooled(_read(x.distinct.pool, own), index, shape) for x, own in zip(operands, places, strict=True)
    ]


def _elementwise(step: Step, operands: Sequence[Pooled]) -> list[Pooled] | None:
    aligned = _aligned(operands, step.result_types[0].shape)
    return aligned and [replace(aligned[0], pool=op_of(step).device(*(x.pool for x in aligned)))]


def _read(pool: Array, places: np.ndarray) -> Array:
    return pool if np.array_equal(places, np.arange(pool.size)) else take(pool, places)


def _moved(step: Step, operands: Sequence[Pooled], moved: range) -> list[Pooled] | None:
    sources = list(dict.fromkeys(operands[i] for i in moved))
    is_steered_by_data = all(x.is_data for i, x in enumerate(operands) if i not in moved)
    largest = max((kind.shape for kind in step.result_types), key=math.prod)
    if not is_steered_by_data or not _repays(sum(x.count for x in sources), largest):
        return None
    starts = dict(zip(sources, np.cumsum([0, *(x.count for x in sources)]), strict=False))
    labels = [
        np.broadcast_to(x.distinct.index + starts[x], x.shape) if i in moved else x.pool
        for i, x in enumerate(operands)
    ]
    indices = [table.spread() for table in on_data(step.with_fill(-1), labels)]
    if any((index < 0).any() for index in indices):
        return None
    pool = concatenate([x.distinct.pool for x in sources], 0)
    return [_used(pool, index, kind.shape) for index, kind in zip(indices, step.result_types, strict=True)]


def _used(pool: Array, index: np.ndarray, shape: Shape) -> Pooled:
    used = np.bincount(index.ravel(), minlength=pool.size) > 0
    if used.all():
        return Pooled(pool, index, shape)
    return Pooled(take(pool, np.flatnonzero(used)), np.asarray((np.cumsum(used) - 1)[index]), shape)


def _reduced(step: Step, operand: Pooled) -> list[Pooled] | None:
    if operand.index is None:
        return None
    along, shape = axes.worked_axes(step), step.result_types[0].shape
    rows = np.moveaxis(operand.entries, along, range(-len(along), 0)).reshape(math.prod(shape), -1)

    def reduce(values: Array) -> Array:
        return step.eqn.primitive.bind(values, **step.eqn.params | {"axes": (values.ndim - 1,)})

    holds_counts = step.name == "reduce_sum" and operand.pool.dtype.itemsize >= 4
    if len(rows) == 1 and (holds_counts or step.name in ("reduce_and", "reduce_or")):
        counts = np.bincount(rows[0])
        values = take(operand.pool, np.flatnonzero(counts))
        if holds_counts:
            values = values * counts[counts > 0].astype(values.dtype)
        return [_whole(reduce(values).reshape(shape))]
    if len(rows) < _MIN_POOLED:
        return None
    first, index = numbered(rows.T)
    may_count = holds_counts and dtypes.is_floating(operand.pool.dtype)
    if may_count and (counted := count_terms(rows.reshape(*shape, -1), len(first) * rows.shape[1])):
        sums = counted_sum(take(operand.pool, counted.rows), counted.counts)
        if sums.size == len(rows):
            return [_whole(sums.reshape(shape))]
        index = counted.row[:, None] * sums.shape[1] + counted.column
        return [Pooled(sums.ravel(), index.reshape(shape), shape)]
    if not _repays(len(first), shape):
        return None
    return [Pooled(reduce(take(operand.pool, rows[first])), index.reshape(shape), shape)]


def _with_rule(step: Step, body: Program, operands: Sequence[Pooled]) -> list[Pooled] | None:
    """A new `custom_jvp` on the pools. Entries are the same if both the old body and its rule say so."""
    staged = [i for i, x in enumerate(operands) if not x.is_data]
    active = [i for i in rules.differentiable_operands(step) if i in staged]
    may_repeat = any(x.index is not None or _repays(x.count, step.result_types[0].shape) for x in operands)
    if not may_repeat or len(rules.inexact_results(step)) < len(step.outputs):
        return None
    if not active or (rule := rules.tangents_if_linear(step, active)) is None:
        return None
    if is_elementwise(body):  # Then so is the new call, with no gather inside it.
        shape = step.result_types[0].shape
        if (aligned := _aligned(operands, shape)) is None:
            return None
        operands = [aligned[i] if i in staged and x.shape == shape else x for i, x in enumerate(operands)]
    values = _run(body, operands, keeps_rules=False)
    derivatives = _run(rule, [*operands, *(operands[i] for i in active)], keeps_rules=False)
    if any(x.index is None and not x.is_data for x in [*values, *derivatives]):
        return None
    indices = [_joint(pair, pair[0].shape)[0] for pair in zip(values, derivatives, strict=True)]
    # JAX keeps the rule after this trace ends, so it must not hold the trace's values.
    hollow = [x if x.is_data else replace(x, pool=None) for x in operands]

    def holding(pools: Sequence[Array]) -> list[Pooled]:
        given = dict(zip(staged, pools, strict=True))
        return [replace(x, pool=given[i]) if i in given else x for i, x in enumerate(hollow)]

    @jax.custom_jvp
    def on_pools(*pools: Array) -> list[Array]:
        return list(map(_fitted, _run(body, holding(pools), keeps_rules=False), indices))

    @on_pools.defjvp
    @usual_promotion()
    def _(pools: Sequence[Array], tangents: Sequence[Array]) -> tuple[Any, Any]:
        given = [holding(tangents)[i] for i in active]
        found = list(map(_fitted, _run(rule, [*holding(pools), *given], keeps_rules=True), indices))
        if any(x is None for x in found):  # The rules within this one tell entries apart that it does not.
            inputs = [*holding([without_derivative(pool) for pool in pools]), *given]
            found = list(map(_fitted, _run(rule, inputs, keeps_rules=False), indices))
        return on_pools(*pools), found

    pools = on_pools(*(operands[i].pool for i in staged))
    return [Pooled(*own) for own in zip(pools, indices, (x.shape for x in values), strict=True)]


def _fitted(result: Pooled, index: np.ndarray) -> Array | None:
    """The pool that gives the result when it is read at this index, if there is one."""
    own, index = np.broadcast_arrays(result.distinct.index, index)  # type: ignore[arg-type]
    places = np.empty(index.max() + 1, int)
    places[index] = own
    return None if (places[index] != own).any() else jnp.asarray(_read(result.distinct.pool, places))
