"""Turn sums of entries that take few distinct values into a product with a matrix of counts."""

import math
from typing import NamedTuple

import numpy as np

from sumout._base.labels import numbered

# In the time that gathers an entry and scatters its derivative: the counts that a product reads, and the
# multiplications that it does.
_COUNTS_PER_GATHER, _PRODUCTS_PER_GATHER = 4, 32


class Counted(NamedTuple):
    """Sum `(i, j)` is that of the entries `rows[row[i]]`, each as often as `counts[:, column[j]]` says."""

    rows: np.ndarray
    counts: np.ndarray
    row: np.ndarray
    column: np.ndarray


def product_cost(rows: int, inner: int, columns: int) -> float:
    """That of gathering (rows, inner) entries and multiplying them by counts, in gathered entries."""
    return rows * inner + inner * columns * (1 / _COUNTS_PER_GATHER + rows / _PRODUCTS_PER_GATHER)


def count_terms(entries: np.ndarray, gathered: int) -> Counted | None:
    """The sums along the last axis of an array of entries' numbers. None if they cost more than `gathered`.

    The other axes are cut in two: those of the states, which give rows, and those of the data.
    """
    shape, hashes, options = entries.shape, entries.astype(np.uint64), []
    mixer = np.random.default_rng(0)
    for cut in range(1, len(shape) - 1):
        multipliers = mixer.integers(2**64, size=len(hashes), dtype=np.uint64)
        hashes = np.einsum("i,i...->...", multipliers, hashes)
        inner = len(np.unique(hashes))
        options.append((product_cost(math.prod(shape[:cut]), inner, math.prod(shape[cut:-1])), cut, hashes))
    if not options or (best := min(options, key=lambda option: option[0]))[0] > entries.size:
        return None
    terms = entries.reshape(math.prod(shape[: best[1]]), -1)
    _, first, kind = np.unique(best[2].ravel(), return_index=True, return_inverse=True)
    if not np.array_equal(terms[:, first][:, kind], terms):
        return None
    kinds = np.sort(kind.reshape(-1, shape[-1]), 1)
    (rows, row), (columns, column) = distinct_rows(terms[:, first]), distinct_rows(kinds)
    if product_cost(len(rows), rows.shape[1], len(columns)) > gathered:
        return None
    owners = np.repeat(np.arange(len(columns)), shape[-1])
    return Counted(rows, count_matrix(columns.ravel(), owners), row, column)


def count_matrix(kinds: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """How many terms of each kind each owner has, of shape (kinds, owners)."""
    shape = int(kinds.max()) + 1, int(owners.max()) + 1
    return np.bincount(kinds * np.int64(shape[1]) + owners, minlength=math.prod(shape)).reshape(shape)


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and which each is; or all of them, if that would not leave out a quarter."""
    first, which = numbered(rows.T)
    return (rows[first], which) if 4 * len(first) <= 3 * len(rows) else (rows, np.arange(len(rows)))
