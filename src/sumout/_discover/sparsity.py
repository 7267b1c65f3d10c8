"""Products with zeros, which must not tie together every pair of variables that a sparse matrix spans.

Zero times an infinity or a NaN is NaN, in just the states that have one. Where those states are known, the
product is kept. Otherwise it is NaN in every state, which the graph records as a shortcut that failed.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._discover.align import apply, choose
from sumout._discover.lazy import Value, size_of
from sumout._discover.table import Table, Zeros, plain
from sumout._ir.elementwise import MULTIPLY
from sumout._ir.source import current_origin, describe


def zeros_of(table: Table) -> Zeros | None:
    """The elements that are zero in every state and for all finite parameters, if there are any."""
    if not table.is_data:
        return table.zeros
    return None if table.values.all() else Zeros(table.spread() == 0)


def not_finite(table: Table) -> tuple[Table, Table]:
    """Flags for the elements that are infinite or NaN in every state, and for those that are in only some."""
    if not dtypes.is_inexact(table.dtype):
        nowhere = table.without_slots(np.zeros(table.run_counts, bool))
        return nowhere, nowhere
    xp, states = np if table.known else jnp, table.state_axes
    flags = ~xp.isfinite(table.values)
    always, sometimes = flags.all(states), flags.any(states) & ~flags.all(states)
    return table.without_slots(xp.asarray(always)), table.without_slots(xp.asarray(sometimes))


def note_shortcut(table: Table, met_infinity: Array) -> None:
    """Tell the graph of the variables that the table reads."""
    table.slots[0].graph.note_shortcut(met_infinity, describe(current_origin()))


def product(left: Table, right: Table) -> Table:
    """The element-wise product. If it is mostly zeros, those read no variable."""
    dense = apply(MULTIPLY, left, right)
    pairs = [(zeros, other) for x, other in ((left, right), (right, left)) if (zeros := zeros_of(x))]
    if not pairs or dense.known:
        return dense
    where = pairs[0][0].where | pairs[-1][0].where
    if not dense.slots:
        failed = [zeros.failed | _meets_infinity(zeros.where, other) for zeros, other in pairs]
        return replace(dense, zeros=Zeros(where, failed[0] | failed[-1]))
    couples = len(dense.slots) > 1 or _is_spread(left) or _is_spread(right)
    if where.mean() < 0.5 or not couples or not dense.slots[0].graph.shortcuts:
        return replace(dense, zeros=Zeros(where))
    for _, other in pairs:
        if other.slots:
            note_shortcut(other, not_finite(other)[1].values)
    # Added over the states, a product with zero is still zero, or still NaN.
    zero = dense.without_slots(dense.values.sum(dense.state_axes))
    sparse = choose(plain(np.broadcast_to(where, dense.shape)), dense, zero)
    return replace(sparse, zeros=Zeros(where) if sparse.slots else None, with_all_slots=dense)


def _meets_infinity(zeros: np.ndarray, other: Table) -> Array:
    flags = not_finite(other)[0].spread()
    shared = tuple(axis for axis, size in enumerate(flags.shape) if size == 1)
    return (flags & zeros.any(shared, keepdims=True)).any()


def _is_spread(table: Table) -> bool:
    """Whether it is a known, finite function of variables that is broadcast, as `z` is in `weights * z`."""
    is_broadcast = any(1 < slot.ids.size < size_of(table) for slot in table.slots)
    return is_broadcast and table.known and bool(np.isfinite(table.values).all())


def with_zeros(name: str, operands: Sequence[Value], result: Value) -> Value:
    """An element-wise primitive's result with the zeros that it keeps, as `tau * (D - rho * W)` does."""
    if not isinstance(result, Table) or result.known or result.slots or len(result.shape) < 2:
        return result
    tables = [x for x in operands if isinstance(x, Table)]
    where = _kept_zeros(name, tables) if len(tables) == len(operands) else None
    if where is None or not where.any():
        return result
    failed: Array = np.False_
    for table in tables:
        failed = failed | table.zeros.failed if table.zeros else failed
    if name == "div":
        failed = failed | ~(abs(tables[1].values) > 0).all()
    return replace(result, zeros=Zeros(where, failed))


def _kept_zeros(name: str, tables: Sequence[Table]) -> np.ndarray | None:
    def where(table: Table) -> np.ndarray | None:
        return None if (zeros := zeros_of(table)) is None else zeros.where

    if name in ("neg", "convert_element_type"):
        return where(tables[0])
    if name == "div":
        divisor = tables[1].values
        keeps_zeros = (abs(divisor) > 0).all() if tables[1].known else divisor.size == 1
        return where(tables[0]) if keeps_zeros else None
    if name in ("add", "sub") and any(table.zeros is not None for table in tables):
        left, right = map(where, tables)
        return None if left is None or right is None else left & right
    if name == "select_n" and tables[0].is_data:
        picked = tables[0].spread()
        cases = [(picked == i) & zeros for i, x in enumerate(tables[1:]) if (zeros := where(x)) is not None]
        return np.any(np.broadcast_arrays(*cases), 0) if cases else None
    return None
