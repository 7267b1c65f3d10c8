"""Sum a variable out of a table in which one inflow has a pattern, without laying the table out.

The other inflows are added up, in full, on the axes that they read. That is the *inner* table, of (states,
columns). Each entry of the message is then a sum of terms: a class's value times one *input*, which is an
entry of the inner table, or the sum of a column up to an entry or from one. Nothing is subtracted.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sumout._base.labels import numbered, ragged_arange
from sumout._graph.factors import Pattern

# A running sum costs about this many terms for each entry of the inner table.
_COST_OF_RUNNING_SUM = 2
# Entries of a message are compared if padding them to equal numbers of terms takes at most this much room.
_MAX_PADDING = 4


@dataclass(frozen=True, eq=False)
class Terms:
    """Term `i` adds `inputs[i]` times the value of `classes[i]` to the message's entry `outputs[i]`.

    The inner table has the shape `inner`. Inputs count through it, then through its prefix sums if it
    `has_prefixes`, then through its suffix sums if it `has_suffixes`. Terms are sorted by output.
    There are `values` classes and `entries` outputs. The pattern `is_partial` if it rules anything out. If
    the outputs are the classes of a pattern of the message, that is `sent`.
    """

    inner: tuple[int, ...]
    has_prefixes: bool
    has_suffixes: bool
    is_partial: bool
    values: int
    entries: int
    inputs: np.ndarray
    classes: np.ndarray
    outputs: np.ndarray
    sent: Pattern | None = None

    @property
    def input_count(self) -> int:
        return math.prod(self.inner) * (1 + self.has_prefixes + self.has_suffixes)

    @property
    def held(self) -> int:
        """The values that one node needs at once."""
        return self.input_count + self.values + self.entries

    @property
    def work(self) -> int:
        return self.input_count + len(self.inputs) + self.entries

    @cached_property
    def with_pattern(self) -> tuple["Terms", Pattern]:
        """The terms for one entry of each class of the message, and its pattern.

        An entry with no terms is impossible, and entries with the same terms are equal.
        """
        starts = np.flatnonzero(np.diff(self.outputs, prepend=-1))
        counts = np.diff(starts, append=len(self.outputs))
        row, first = np.repeat(np.arange(len(starts)), counts), np.arange(len(starts))
        classes = first
        if counts.max() * len(starts) <= _MAX_PADDING * len(row):
            padded = np.full((counts.max(), len(starts)), -1)
            padded[ragged_arange(counts), row] = self.classes.astype(int) * self.input_count + self.inputs
            first, classes = numbered(padded)
        kept = np.repeat(starts[first], counts[first]) + ragged_arange(counts[first])
        pattern = Pattern(self.outputs[starts], classes, len(first))
        terms = replace(
            self,
            entries=len(first),
            inputs=self.inputs[kept],
            classes=self.classes[kept],
            outputs=classes[row[kept]],
            sent=pattern,
        )
        return terms, pattern


def find_terms(pattern: Pattern, place: np.ndarray, sizes: np.ndarray, inner: np.ndarray) -> Terms:
    """For a table of `sizes`, whose first axis is summed out. The pattern's axes lie on its axes `place`.

    `inner` is like `sizes`, with 1 on the later axes that only the pattern reads.
    """
    states, columns = int(sizes[0]), int(inner[1:].prod())
    column_strides, output_strides = _strides(inner), _strides(sizes)
    indices = dict(zip(place.tolist(), np.unravel_index(pattern.entries, sizes[place]), strict=True))
    state = indices.pop(0)
    column = sum((index * column_strides[axis] for axis, index in indices.items()), 0 * state)
    output = sum((index * output_strides[axis] for axis, index in indices.items()), 0 * state)
    order = np.argsort(output * states + state, kind="stable")
    state, column, output, classes = (x[order] for x in (state, column, output, pattern.classes))

    is_first = np.append(True, (np.diff(output) != 0) | (np.diff(state) != 1) | (np.diff(classes) != 0))
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=len(state))
    at_start, at_end = state[starts] == 0, state[starts] + lengths == states
    cost = _COST_OF_RUNNING_SUM * inner[place].prod()
    is_prefix = at_start & ((lengths - 1)[at_start].sum() > cost)
    is_suffix = at_end & ~is_prefix & ((lengths - 1)[at_end & ~is_prefix].sum() > cost)
    has_prefixes, has_suffixes = bool(is_prefix.any()), bool(is_suffix.any())
    state[starts[is_prefix]] += states + lengths[is_prefix] - 1
    state[starts[is_suffix]] += states * (1 + has_prefixes)
    kept = is_first | ~np.repeat(is_prefix | is_suffix, lengths)
    inputs, classes, output = (state * columns + column)[kept], classes[kept], output[kept]

    # The same terms serve every state of the axes that the pattern does not read.
    if others := [axis for axis in range(1, len(sizes)) if axis not in indices and sizes[axis] > 1]:
        grid = np.indices(sizes[others].tolist()).reshape(len(others), -1)
        inputs = ((column_strides[others] @ grid)[:, None] + inputs).ravel()
        output = ((output_strides[others] @ grid)[:, None] + output).ravel()
        order = np.argsort(output, kind="stable")
        inputs, classes, output = inputs[order], classes[order % len(classes)], output[order]
    is_partial = len(pattern.entries) < sizes[place].prod()
    shape, entries = tuple(inner.tolist()), int(sizes[1:].prod())
    return Terms(
        shape, has_prefixes, has_suffixes, bool(is_partial), pattern.size, entries, inputs, classes, output
    )


def _strides(sizes: np.ndarray) -> np.ndarray:
    """Row-major, with 0 for axes of size 1."""
    return np.where(sizes > 1, np.cumprod(sizes[::-1])[::-1] // sizes, 0)
