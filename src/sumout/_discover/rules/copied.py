"""Carries that are only moved about: a state held by a mask, a window of past states, a buffer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sumout._discover import moves
from sumout._discover.lazy import Value, force, is_data
from sumout._discover.rules.protocol import Interpreting
from sumout._discover.table import filled, plain
from sumout._ir.carries import carrying_steps, moved_operands
from sumout._ir.program import Program, Step

# The pointers have an entry for each step and each element of the carries.
_MAX_ELEMENTS = 2**26


class _Copy(NamedTuple):
    """Each element is the carry's element with that label, or, where the label is -1, a fresh value."""

    labels: Value
    fresh: Value


class _NotSteeredByDataError(Exception):
    pass


def history(
    interpreter: Interpreting,
    batched: Program,
    inputs: Sequence[Any],
    carries: list[int],
    start: Sequence[Value],
) -> list[Value] | None:
    """The carries at the start and after each step, or None if the body does more than copy them.

    `batched` is the body over all steps at once, and `carries` are the positions of its carried inputs.
    """
    length = batched.types[batched.outputs[0]].shape[0]
    offsets = np.cumsum([0, *(math.prod(value.shape) for value in start)]).tolist()
    steps = [(moved_operands(step), positions) for step, positions in carrying_steps(batched, carries)]
    if length * offsets[-1] > _MAX_ELEMENTS or any(own is None or set(at) - set(own) for own, at in steps):
        return None
    inputs = list(inputs)
    for i, value, offset in zip(carries, start, offsets, strict=False):
        labels = offset + np.arange(math.prod(value.shape), dtype=np.int32).reshape(value.shape)
        shape = (length, *value.shape)
        inputs[i] = _Copy(plain(np.broadcast_to(labels, shape)), filled(0, value.dtype, shape))
    try:
        results = batched.walk(inputs, plain, lambda step, values: _apply(interpreter, step, values))
    except _NotSteeredByDataError:
        return None

    # Row 0 is the start, row t + 1 is what step t made; each pointer is followed to where it ends.
    labels = np.concatenate([force(copy.labels).dense().reshape(length, -1) for copy in results], 1)
    pointer = np.arange((length + 1) * offsets[-1]).reshape(length + 1, -1)
    pointer[1:] = np.where(labels < 0, pointer[1:], pointer[:-1, :1] + labels)
    while not np.array_equal(pointer, further := pointer.ravel()[pointer]):
        pointer = further
    columns = [
        moves.reshape(moves.prepended(first, copy.fresh), (length + 1, b - a))
        for first, copy, a, b in zip(start, results, offsets, offsets[1:], strict=False)
    ]
    pool, found = moves.join(columns, 1), []
    for value, a, b in zip(start, offsets, offsets[1:], strict=False):
        own = pointer[:, a:b].reshape(length + 1, *value.shape)
        found.append(moves.pick(pool, np.divmod(own, offsets[-1]), own.shape))
    return found


def _apply(interpreter: Interpreting, step: Step, values: list[Any]) -> Sequence[Any]:
    if not any(isinstance(value, _Copy) for value in values):
        return interpreter.apply(step, values)
    if step.name in ("convert_element_type", "copy"):
        return values
    labels, moved = list(values), moved_operands(step) or ()
    for i, value in enumerate(values):
        if i in moved:
            labels[i] = value.labels if isinstance(value, _Copy) else filled(-1, np.int32, value.shape)
        elif not is_data(value):
            raise _NotSteeredByDataError
    found = interpreter.apply(step.with_fill(-1), labels)
    fresh = interpreter.apply(step, [value.fresh if isinstance(value, _Copy) else value for value in values])
    return [_Copy(*pair) for pair in zip(found, fresh, strict=True)]
