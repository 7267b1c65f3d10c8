"""The elements of a matrix that are zero whatever the parameters, and so couple no variables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sumout._discover.lazy import Value
from sumout._discover.table import Table


def zeros_of(table: Table) -> np.ndarray | None:
    """The elements that are zero in every state and for all parameters, if there are any."""
    if not table.is_data:
        return table.zeros
    return None if table.values.all() else table.spread() == 0


def with_zeros(name: str, operands: Sequence[Value], result: Value) -> Value:
    """An element-wise primitive's result with the zeros that it keeps, as `tau * (D - rho * W)` does."""
    if not isinstance(result, Table) or result.known or result.slots or len(result.shape) < 2:
        return result
    tables = [x for x in operands if isinstance(x, Table)]
    zeros = _kept_zeros(name, tables) if len(tables) == len(operands) else None
    return replace(result, zeros=zeros) if zeros is not None and zeros.any() else result


def _kept_zeros(name: str, tables: Sequence[Table]) -> np.ndarray | None:
    if name in ("neg", "convert_element_type"):
        return tables[0].zeros
    if name == "div" and (
        (np.abs(tables[1].values) > 0).all() if tables[1].known else tables[1].values.size == 1
    ):
        return zeros_of(tables[0])
    if name in ("add", "sub") and any(table.zeros is not None for table in tables):
        left, right = map(zeros_of, tables)
        return None if left is None or right is None else left & right
    if name == "select_n" and tables[0].is_data:
        picked = tables[0].spread()
        found = [
            (picked == i) & own for i, case in enumerate(tables[1:]) if (own := zeros_of(case)) is not None
        ]
        return np.any(np.broadcast_arrays(*found), 0) if found else None
    return None
