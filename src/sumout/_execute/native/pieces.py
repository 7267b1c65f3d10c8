"""Encode lists of terms in pieces of eight, for the library to take a vector at a time.

A piece reads its inputs, its classes and its outputs each in one of three ways: in a row, all from one
place, or from a list. So terms are put in an order in which few pieces need lists.
"""

import math
from collections.abc import Sequence

import numpy as np

from sumout._base.labels import ragged_arange
from sumout._plan.terms import Terms

_PIECE = 8
_CONSTANT, _CONTIGUOUS, _SCATTERED = range(3)


def encode_terms(kinds: Sequence[Terms]) -> list[np.ndarray]:
    """Three sections of the plan: a record for each kind, the pieces, and the lists that some read."""
    records, pieces, lists = [], [np.zeros((0, 4), int)], [np.zeros(0, int)]
    piece_count = listed = 0
    for terms in kinds:
        indices, ways = min(map(_cut, _orders(terms)), key=lambda cut: np.count_nonzero(cut[1] == _SCATTERED))
        is_listed, starts = ways == _SCATTERED, indices[..., 0].copy()
        starts[is_listed] = listed + _PIECE * np.arange(is_listed.sum())
        pieces.append(np.column_stack([*starts, ways[0] | ways[1] << 2 | ways[2] << 4]))
        lists.append(indices[is_listed].ravel())
        flags = terms.has_prefixes, terms.has_suffixes, terms.is_partial
        shape = terms.inner[0], math.prod(terms.inner[1:]), terms.entries
        records.append((*shape, *flags, terms.values, piece_count, len(terms.inputs)))
        piece_count, listed = piece_count + len(pieces[-1]), listed + len(lists[-1])
    return [np.array(records, int), np.concatenate(pieces), np.concatenate(lists)]


def _orders(terms: Terms) -> list[np.ndarray]:
    """The indices, of (3, terms): across the outputs, as along a band's diagonals; and output by output."""
    indices = np.array([terms.inputs, terms.classes, terms.outputs], np.int32)
    copy = terms.inputs // math.prod(terms.inner)
    rank = ragged_arange(np.diff(np.flatnonzero(np.diff(3 * terms.outputs + copy, prepend=-1, append=-1))))
    return [indices[:, np.argsort(3 * rank + copy, kind="stable")], indices]


def _cut(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices as (3, pieces, 8), and the way to read each row. A last piece that is short has lists."""
    missing = -indices.shape[1] % _PIECE
    indices = np.pad(indices, ((0, 0), (0, missing)), "edge").reshape(3, -1, _PIECE)
    steps = np.diff(indices)
    ways = np.select([(steps == 0).all(-1), (steps == 1).all(-1)], [_CONSTANT, _CONTIGUOUS], _SCATTERED)
    if missing:
        ways[:, -1] = _SCATTERED
    return indices, ways
