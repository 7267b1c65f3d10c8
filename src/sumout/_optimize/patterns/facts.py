"""What holds of each class of entries, in every column and at all parameters."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sumout import dtypes
from sumout._base.arrays import bits_of
from sumout._ir.elementwise import Elementwise
from sumout._ir.intervals import extremes
from sumout._ir.primitives import ADDITIONS, COMPARISONS, MONOTONE, PASS_NAN

REDUCERS: dict[str, np.ufunc] = {
    **{"reduce_sum": np.add, "reduce_max": np.maximum, "reduce_min": np.minimum},
    **{"reduce_and": np.logical_and, "reduce_or": np.logical_or},
}


class Facts(NamedTuple):
    """Each entry lies between `low` and `high`, or else is NaN, which it can be only if not `exact`.

    So `0 * p` has the bounds 0 and 0, and is not exact. A constant NaN has NaN for its bounds.
    """

    low: np.ndarray
    high: np.ndarray
    exact: np.ndarray

    @property
    def pinned(self) -> np.ndarray:
        """Whether the bounds leave one value."""
        return ~(self.low < self.high)

    @property
    def certain(self) -> np.ndarray:
        return self.pinned & self.exact

    def is_at(self, value: float) -> np.ndarray:
        return (self.low == value) & (self.high == value)

    def take(self, index: np.ndarray) -> "Facts":
        return Facts(self.low[index], self.high[index], self.exact[index])

    def but(self, flags: np.ndarray, value: np.ndarray | float) -> "Facts":
        """Where no value was known: this one, or else NaN."""
        flags = flags & ~self.pinned
        low, high = (np.where(flags, value, x).astype(x.dtype) for x in self[:2])
        return Facts(low, high, self.exact & ~flags if dtypes.is_floating(low.dtype) else self.exact)


def unknown(dtype: np.dtype, count: int) -> Facts:
    low, high = (np.full(count, x, dtype) for x in extremes(dtype))
    return Facts(low, high, np.full(count, not dtypes.is_floating(dtype)))


def joined(parts: Sequence[Facts]) -> Facts:
    return Facts(*map(np.concatenate, zip(*parts, strict=True)))


def of_values(values: np.ndarray) -> Facts:
    """Of known values, of shape (classes, columns)."""
    bits = bits_of(values)
    same = (bits == bits[:, :1]).all(1)
    found = Facts(values.min(1), values.max(1), np.ones(len(values), bool))
    return where(same | (found.low < found.high), found, unknown(values.dtype, len(values)))


def where(condition: np.ndarray, first: Facts, second: Facts) -> Facts:
    return Facts(*(np.where(condition, a, b) for a, b in zip(first, second, strict=True)))


def either(*cases: Facts) -> Facts:
    """Of entries that may be any of the cases."""
    low, high = (functools.reduce(f, [x[i] for x in cases]) for i, f in enumerate((np.fmin, np.fmax)))
    alike = [x.exact & (x.low == x.low) & (np.signbit(x.low) == np.signbit(low)) for x in cases]
    is_float = dtypes.is_floating(low.dtype)
    return Facts(low, high, functools.reduce(np.logical_and, alike) if is_float else cases[0].exact)


@np.errstate(all="ignore")
def elementwise(name: str, op: Elementwise, given: Sequence[Facts], dtype: np.dtype) -> Facts:
    """Of the results of a primitive other than `select_n`."""
    a, b, is_float = given[0], given[-1], dtypes.is_floating(dtype)
    result = unknown(dtype, len(a.low))
    if op.host is not None and not is_float and not any(dtypes.is_floating(x.low.dtype) for x in given):
        result = _bounded(name, op, given, result)
    exact = functools.reduce(np.logical_and, [x.exact for x in given])
    passes = (name in PASS_NAN and is_float) & (~b.is_at(0) if name == "div" else np.True_)
    pinned = functools.reduce(np.logical_and, [x.pinned for x in given])
    # A test that a NaN would answer alike is certain.
    if name in COMPARISONS | {"is_finite"} and op.host is not None:
        exact = exact | (op.now(*(x.low for x in given)) == (name == "ne"))
    if (pinned := pinned & (exact | passes)).any():
        result.low[pinned] = result.high[pinned] = op.now(*(x.low[pinned] for x in given))
        result.exact[pinned] = exact[pinned]
    if not is_float:
        return result
    if name in ADDITIONS:
        for own, value in ((a, a.low), (b, -b.low if name == "sub" else b.low)):
            result = result.but(own.pinned & np.isinf(value), value)
    elif name == "mul":
        result = result.but(a.is_at(0) | b.is_at(0), 0)
        for own, other in ((a, b), (b, a)):
            result = result.but(own.pinned & np.isinf(own.low) & (other.low >= 0), own.low)
    elif name == "div":
        result = result.but(a.is_at(0), 0)
    return result


def _bounded(name: str, op: Elementwise, given: Sequence[Facts], wide: Facts) -> Facts:
    """Bounds on integers and Booleans. Discovery counts the conditions that fail, and tests the count."""
    a, b, is_bool = given[0], given[-1], dtypes.is_bool(wide.low.dtype)
    if name in ("eq", "ne"):
        return wide.but((a.high < b.low) | (b.high < a.low), name == "ne")
    if name == "convert_element_type" and is_bool:
        return wide.but((a.low > 0) | (a.high < 0), True)
    if name not in MONOTONE and not (is_bool and name in ("and", "or")):
        return wide
    corners = [(x, y)[: len(given)] for x in a[:2] for y in b[:2]]
    values = np.stack([op.now(*corner) for corner in corners])
    # Operands this small cannot wrap in 64 bits, where the result shows whether it wraps in its own.
    fits = np.ones(len(a.low), bool)
    if not is_bool:
        fits = np.all([np.abs(x.astype(float)) < 2**30 for own in given for x in own[:2]], 0)
        if (exactly := {"add": np.add, "sub": np.subtract, "mul": np.multiply}.get(name)) is not None:
            fits &= np.all([exactly(*x, dtype=int, casting="unsafe") for x in corners] == values, 0)
        elif name in ("neg", "convert_element_type"):
            fits &= np.all([x.astype(int) * (-1 if name == "neg" else 1) for (x,) in corners] == values, 0)
    return where(fits, Facts(values.min(0), values.max(0), wide.exact), wide)


@np.errstate(all="ignore")
def reduced(name: str, terms: Facts, counts: np.ndarray) -> Facts:
    """Of reductions over the last axis, on which each term stands `counts` times."""
    dtype, real, reducer = terms.low.dtype, counts > 0, REDUCERS[name]
    result = unknown(dtype, len(counts))
    terms = where(real, terms, terms.take(np.s_[:, :1]))  # type: ignore[arg-type]
    if name == "reduce_sum":
        low, high = (np.where(real, x * counts, 0).sum(1).astype(dtype) for x in terms[:2])
        sizes = np.maximum(*(np.abs(x.astype(float)) for x in terms[:2]))
    else:
        low, high = reducer.reduce(terms.low, 1), reducer.reduce(terms.high, 1)
    if dtypes.is_floating(dtype):
        usable = terms.pinned.all(1)
    elif name == "reduce_sum":
        usable = (sizes * counts).sum(1) < extremes(dtype)[1] / 2
    else:
        usable = np.ones((), bool)
    return where(usable, Facts(low, high, terms.exact.all(1)), result)
