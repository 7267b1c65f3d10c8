"""Recognise an argument's NaNs after they have passed through NumPy or Python.

Casts and arithmetic keep the leading bits of a NaN's mantissa. After the quiet bit, 6 of them number the
argument, which fits float16, and 16 more number the NaN within it, which fits float32.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from sumout import dtypes

_ARGUMENT_SHIFT, _ARGUMENT_MASK = 45, 2**6 - 1
_RANK_SHIFT, _RANK_MASK = 29, 2**16 - 1
_QUIET_NAN = np.array(np.nan).view(np.uint64)


def marked(leaf: Any, argument: int) -> Any:
    """A copy of `leaf`, of the same type, whose NaNs carry the number `argument`."""
    array = np.array(leaf)
    if array.dtype.kind == "V" or getattr(leaf, "weak_type", False):  # bfloat16 keeps no mark in NumPy.
        return jax.numpy.array(leaf)
    if argument + 1 < _ARGUMENT_MASK:
        is_nan = np.isnan(array)
        ranks = np.arange(1, is_nan.sum() + 1, dtype=np.uint64)
        ranks[ranks >= _RANK_MASK] = 0
        bits = _QUIET_NAN | np.uint64((argument + 1) << _ARGUMENT_SHIFT) | ranks << np.uint64(_RANK_SHIFT)
        array.real[is_nan] = np.where(np.isnan(array.real[is_nan]), bits.view(float), array.real[is_nan])
    if isinstance(leaf, jax.Array):
        return jax.device_put(array, leaf.sharding if leaf.committed else None)
    if isinstance(leaf, float | complex | np.generic):
        return type(leaf)(array[()])
    copy = leaf.copy()
    copy[... if isinstance(leaf, np.ndarray) else slice(None)] = array
    return copy


def read(values: Iterable[Any], arguments: list[Any]) -> tuple[int, tuple[int, ...]] | None:
    """The argument that a NaN among `values` is from, and its element there, or `()` if that is unclear."""
    arrays = [np.asarray(x).real.ravel() for x in values if dtypes.is_inexact(np.asarray(x).dtype)]
    bits = np.concatenate([np.zeros(0), *(x[np.isnan(x)].astype(float) for x in arrays)]).view(np.uint64)
    numbers = (bits >> np.uint64(_ARGUMENT_SHIFT) & np.uint64(_ARGUMENT_MASK)).astype(int) - 1
    known = numbers[(numbers >= 0) & (numbers < min(len(arguments), _ARGUMENT_MASK - 1))]
    if not known.size:
        return None
    argument = int(known.min())
    ranks = np.unique(bits[numbers == argument] >> np.uint64(_RANK_SHIFT) & np.uint64(_RANK_MASK))
    elements = np.argwhere(np.isnan(np.asarray(arguments[argument])))
    is_clear = len(ranks) == 1 and 0 < ranks[0] <= len(elements)
    return argument, tuple(elements[int(ranks[0]) - 1].tolist()) if is_clear else ()
