"""Replay one equation with a tag on each NaN that says where it came from.

A clock ticks at every result that may hold new NaNs. The first pass tags them with its time, so the least tag
in the output is the earliest origin that matters. The second pass, the same compiled program, has that
time as its `target`, and tags those NaNs with their flat index, to tell which of them gets through.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from sumout import dtypes
from sumout._debug.intercept import flow
from sumout._debug.replay import walk
from sumout._debug.replay.trace import is_traced
from sumout._debug.replay.walk import NEVER, Place, Record
from sumout._ir.source import source_line

NO_TARGET = -1
OTHER = NEVER - 1  # In the second pass, the tag of NaNs from any other origin.


class Tagged(NamedTuple):
    array: Any
    tags: Any  # int32, of the array's shape; None unless the array can hold a NaN.


def can_hold_nan(value: Any) -> bool:
    dtype = getattr(jax.typeof(value), "dtype", None)
    return dtype is not None and dtypes.is_inexact(dtype)


def _untagged(array: Any) -> Any:
    if not can_hold_nan(array):
        return None
    tags = laid_out_like(array, np.int32(NEVER))
    return jax.new_ref(tags) if walk.is_ref(array) else tags


def laid_out_like(array: Any, tags: Any) -> Any:
    """The tags with the shape and the sharding of the array."""
    aval = jax.typeof(array)
    tags = jnp.broadcast_to(tags, aval.shape)
    return jax.reshard(tags, aval.sharding) if aval.sharding.mesh.explicit_axes else tags


def _spreads_a_constant_for_jax(eqn: JaxprEqn, arrays: list[Any]) -> bool:
    """In `jnp.where(c, x, nan)`, the blame is left to the select."""
    return flow.only_spreads_a_scalar(eqn, arrays) and source_line([eqn.source_info.traceback]) is None


class Tagger(walk.Walker):
    """Replays with a `Tagged` for each array. A NaN inherits its tag, or else is tagged where it is made."""

    stops_at_hit = False
    is_followed = staticmethod(jnp.isnan)

    def __init__(self, target: Any) -> None:
        super().__init__()
        self._target = target
        self._unclaimed: dict[int, Any] = {}  # By id: the arrays that may hold a NaN without a tag.
        # By id: an array that cannot hold NaN, and the tags of the NaNs that decide its values.
        self._causes: dict[int, tuple[Any, Any]] = {}

    def wrap(self, array: Any) -> Tagged:
        if can_hold_nan(array) and (is_traced(array) or walk.is_ref(array) or np.isnan(array).any()):
            self._unclaimed[id(array)] = array
        return Tagged(array, _untagged(array))

    def unwrap(self, value: Tagged) -> Any:
        return value.array

    def observe(
        self, place: Place, operands: list[Tagged], results: list[Any], record: Record
    ) -> tuple[list[Tagged], Record]:
        eqn, arrays = place.equations[-1], [operand.array for operand in operands]
        if results and not any(map(can_hold_nan, results)):
            self._note_cause(eqn, operands, results[0])
            return [Tagged(result, None) for result in results], record
        inherited = flow.result_tags(eqn, arrays, [operand.tags for operand in operands], results)
        is_retyped = results and flow.is_retyping(eqn, arrays, results[0])
        if is_retyped and (cause := self._cause(operands[0])) is not None:
            inherited = [cause]  # `ldexp` and `frexp` pass a NaN on by way of its bits.
        if not any(id(array) in self._unclaimed for array in arrays):
            passes_on = flow.makes_no_nan(eqn, results)
        elif passes_on := _spreads_a_constant_for_jax(eqn, arrays):
            self._unclaimed[id(results[0])] = results[0]
        elif eqn.primitive.name == "select_n" and (cause := self._cause(operands[0])) is not None:
            # `where(isnan(x).any(), nan, y)`, as in `jnp.median`, only passes on the NaN in `x`.
            inherited = [jnp.where(inherited[0] == NEVER, cause, inherited[0])]
        if passes_on:
            return [Tagged(results[0], laid_out_like(results[0], inherited[0]))], record
        return self.claim(place, operands, results, inherited, record)

    def _cause(self, operand: Tagged) -> Any:
        return self._causes.get(id(operand.array), (None, operand.tags))[1]

    def _note_cause(self, eqn: JaxprEqn, operands: list[Tagged], result: Any) -> None:
        arrays, causes = [operand.array for operand in operands], list(map(self._cause, operands))
        if (tags := flow.cause_of(eqn, arrays, causes, result)) is not None:
            self._causes[id(result)] = result, laid_out_like(result, tags)

    def claim(
        self, place: Place, operands: list[Tagged], results: list[Any], inherited: list[Any], record: Record
    ) -> tuple[list[Tagged], Record]:
        """Make this place the origin of the NaNs in `results` that inherit no tag."""
        claimed = []
        for result, tags in zip(results, inherited, strict=True):
            if not can_hold_nan(result):
                tags = None
            elif walk.is_ref(result):
                tags = tags if walk.is_ref(tags) else _untagged(result)
            else:
                is_nan, tags = self.is_followed(result), laid_out_like(result, tags)
                is_new = is_nan & (tags == NEVER)
                is_target = record.clock == self._target
                index = laid_out_like(result, lax.iota(np.int32, is_nan.size).reshape(is_nan.shape))
                others = lax.select(self._target == NO_TARGET, record.clock, np.int32(OTHER))
                own = jnp.where(is_target, index, laid_out_like(result, others))
                tags = jnp.where(is_new, own, jnp.maximum(tags, ~is_nan * np.int32(NEVER)))
                record = self.mark(place, operands, result, is_target, record)
                record = record._replace(clock=record.clock + np.int32(place.tick))
            claimed.append(Tagged(result, tags))
        return claimed, record


def follow(
    eqn: JaxprEqn,
    refs: tuple[bool, ...],
    replay: bool,
    operands: list[Any],
    tags: list[Any],
    results: list[Any],
    clock: Any,
    target: Any,
) -> tuple[list[Any], list[Any], Record, walk.Sites]:
    """The tags of the recorded `results`, and of the operands that are refs afterwards.

    Without `replay` the equation is not run again.
    """
    tagger, place, record = Tagger(target), Place((eqn,)), Record(clock)
    inputs = [tagger.wrap(x) if t is None else Tagged(x, t) for x, t in zip(operands, tags, strict=True)]
    inputs = walk.restore(inputs, refs)
    if replay:
        outputs, record = tagger.equation(eqn, inputs, record)
    else:
        outputs, record = tagger.observe(place, inputs, results, record)
    # What the replay cannot account for is the equation's own: a constant, or a difference in rounding.
    outputs, record = tagger.claim(place, inputs, results, [_read(x.tags) for x in outputs], record)
    written = [_read(x.tags) if ref else None for x, ref in zip(inputs, refs, strict=True)]
    return [x.tags for x in outputs], written, record, tagger.sites


def _read(tags: Any) -> Any:
    return tags[...] if tags is not None and walk.is_ref(tags) else tags


class _OperandReader(walk.Walker):
    """Puts the operands of one site, at one position of its loops, in `Record.kept`."""

    def __init__(self, site: walk.EquationResult, position: Any) -> None:
        super().__init__()
        self._site, self._position = site, position

    def observe(
        self, place: Place, operands: list[Any], results: list[Any], record: Record
    ) -> tuple[list[Any], Record]:
        if place.path != self._site.path:
            return results, record
        here = ~record.is_hit
        for depth, step in enumerate(place.position):
            here &= step == self._position[depth]
        arrays, _ = walk.snapshot(operands)
        kept = [lax.select(here, new, old) for new, old in zip(arrays, record.kept, strict=True)]
        return results, self.mark(place, operands, (), here, record)._replace(kept=kept)


def read_operands(
    eqn: JaxprEqn, refs: tuple[bool, ...], site: walk.EquationResult, operands: list[Any], position: Any
) -> list[Any]:
    """The operands of `site` at one position of its loops."""
    blank = Record(kept=[_zeros(aval) for aval in site.operands])
    _, record = _OperandReader(site, position).equation(eqn, walk.restore(operands, refs), blank)
    return record.kept


def _zeros(aval: Any) -> Any:
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
