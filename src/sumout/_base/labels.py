"""Number, group and rank the rows of known integer arrays."""

from collections.abc import Sequence

import numpy as np

# Rows with more columns than this are cheaper to sort whole than to number column by column.
_MAX_LOOPED_COLUMNS = 64


def unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of an integer matrix, and which of them each row is."""
    if (rows == rows[:1]).all():
        return rows[:1], np.zeros(len(rows), np.intp)
    first, inverse = numbered(rows.T)
    return rows[first], inverse


def numbered(columns: Sequence[np.ndarray] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct rows of integer columns, in order: each number's first row, and each row's."""
    count = len(columns[0])
    if not count:
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    if len(columns) > max(count, _MAX_LOOPED_COLUMNS):
        rows = np.asarray(columns).T
        # Compared as bytes, unsigned big-endian numbers are in their usual order.
        rows = np.ascontiguousarray(rows - rows.min(), f">u{rows.itemsize}")
        whole = rows.view(f"V{rows[0].nbytes}").ravel()
        return np.unique(whole, return_index=True, return_inverse=True)[1:]
    code, span = np.zeros(count, np.int64), 1
    for column in columns:
        low, size = int(column.min()), int(column.max()) - int(column.min()) + 1
        if span * size >= 2**62:
            code, span = np.unique(code, return_inverse=True)[1], count
        if size > 1:
            code, span = code * size + (column.astype(np.int64) - low), span * size
    if span > 2 * count:
        _, first, inverse = np.unique(code, return_index=True, return_inverse=True)
        return first, inverse
    first = np.full(span, count)  # Few codes need no sort.
    np.minimum.at(first, code, np.arange(count))
    return first[first < count], (np.cumsum(first < count) - 1)[code]


def numbered_in_order(columns: Sequence[np.ndarray] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `numbered`, but in the order in which the rows first appear."""
    first, number = numbered(columns)
    order = np.argsort(first)
    return first[order], np.argsort(order)[number]


def are_among(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row of an integer matrix, whether another matrix has it."""
    number = numbered(np.concatenate([others, rows]).T)[1]
    return np.isin(number[len(others) :], number[: len(others)])


def ranks(labels: np.ndarray) -> np.ndarray:
    """For each position, how many earlier ones have its label."""
    order = np.argsort(labels, kind="stable")
    rank = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return rank


def members(labels: np.ndarray, count: int) -> list[np.ndarray]:
    """For each of `count` labels, the positions that hold it, in order."""
    if count == 1:
        return [np.arange(len(labels))]
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels, minlength=count))[:-1])


def ragged_arange(counts: np.ndarray) -> np.ndarray:
    """`arange(c)` for each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def tops(above: np.ndarray) -> np.ndarray:
    """Where each position ends up by following `above`, in which each top points to itself."""
    while not np.array_equal(above, higher := above[above]):
        above = higher
    return above
