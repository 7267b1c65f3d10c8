"""Sum the rows between two cuts in advance, into a table over the pair."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, is_known
from sumout._discover.cuts.replaced import Replaced, Weights, window
from sumout._graph.factors import Pattern


class Segments:
    """`work` counts the entries of a sweep."""

    def __init__(self, replaced: Replaced) -> None:
        self.replaced, own = replaced, replaced.own
        forms = [ids for ids in own.cuts.T if replaced.is_hidden(ids)]
        self.taken = np.concatenate([replaced.counts.ravel(), own.gaps.ravel(), *forms])
        # The values of each cut; and those with which it starts the next segment, where the last has the rest.
        self._ends, self._starts = [replaced.values_of(own.cuts[:, 0])], list[range]()
        last_row = int(own.positions[0]) + int(np.flatnonzero(replaced.is_read(replaced.counts).any(1)).max(initial=0))
        for k, ids in enumerate(own.cuts.T[1:]):
            starts, low, high = self._ends[k], int(own.lows[k + 1]), int(own.highs[k + 1])
            later = own.cuts[:, k + 1 :]
            # Past the last row, it does not matter where a segment starts unless a factor reads a later cut.
            if all(map(replaced.is_hidden, later.T)) and not replaced.is_read(later).any():
                starts = starts[: max(last_row + 1 - starts.start, 2)]
                gaps = replaced.values_of(own.gaps[:, k])
                low, high = min(low, starts[-1] + gaps[0]), min(high, starts[-1] + gaps[-1])
            self._starts.append(starts)
            self._ends.append(range(low, max(high, low + 1) + 1) if replaced.is_hidden(ids) else replaced.values_of(ids))
        sizes = zip([1, *map(len, self._starts)], map(len, self._ends), strict=True)
        self.work = len(own.cuts) * sum(a * b for a, b in sizes)

    def add(self) -> None:
        replaced, own = self.replaced, self.replaced.own
        cuts = [self._variables(ids, values) for ids, values in zip(own.cuts.T, self._ends, strict=True)]
        # The count at a position is of the cuts before it, so segment `k` has the rows after cut `k - 1`.
        rows, first, stop = replaced.rows(), int(own.positions[0]) - 1, int(own.positions[-1]) + 1
        early, late = self._ends[0], self._ends[-1]
        before = lax.cumsum(window(rows[0], min(early[0] - 1 - first, 0), early[-1] - first), 0)
        after = lax.cumsum(window(rows[-1], late[0] - first, max(stop, late.stop) - first), 0, reverse=True)
        replaced.add([cuts[0]], before[-len(early) :], (len(early),))
        replaced.add([cuts[-1]], after[: len(late)], (len(late),))
        for k, (starts, ends) in enumerate(zip(self._starts, self._ends[1:], strict=True)):
            gaps = range(ends[0] - starts[-1], ends[-1] - starts[0] + 1)
            pair = self._capped(cuts[k], len(self._ends[k]), len(starts)), cuts[k + 1]
            table = _table(rows[k + 1], first, replaced.gap(k, gaps), starts, ends)
            group = replaced.add(pair[::-1], table, (len(ends), len(starts)))
            if not replaced.is_hidden(own.gaps[:, k]):
                values = functools.partial(self._gap, pair, ends[0] - starts[0])
                replaced.read_out(own.gaps[:, k], values, group, _by_gap, gaps[0])

    def _variables(self, ids: np.ndarray, values: range) -> np.ndarray:
        """A user's variables stay, with their factors. A form keeps only the values that it can take."""
        replaced = self.replaced
        if not replaced.is_hidden(ids):
            return ids
        name = replaced.forms.graph.variables.name(ids[0])
        new = replaced.graph.add_hidden(f"({name})", len(values), ids.shape)
        if replaced.is_read(ids).any():
            replaced.add([new], replaced.weights(ids, values).table(), (len(values),))
        return new

    def _capped(self, ids: np.ndarray, size: int, fewer: int) -> np.ndarray:
        """Variables whose last state stands for all the later ones of these."""
        if fewer == size:
            return ids
        graph, states = self.replaced.graph, np.arange(size)
        new = graph.add_hidden(f"({graph.variables.name(ids[0])}, up to the last row)", fewer, ids.shape)
        pattern = Pattern(states * fewer + np.minimum(states, fewer - 1), np.zeros(size, np.int32), 1)
        self.replaced.add([ids, new], np.zeros((1, 1), graph.dtype), (size, fewer), pattern=pattern, defines=True)
        return new

    def _gap(self, cuts: Sequence[np.ndarray], offset: int, states: Sequence[Array]) -> Array:
        variables, found = self.replaced.graph.variables, []
        for ids in cuts:
            block = int(variables.block_of(ids[0]))
            lead = states[block].shape[: states[block].ndim - len(variables.blocks[block].shape)]
            found.append(states[block].reshape(*lead, -1)[..., ids - variables.starts[block]])
        return found[1] - found[0] + offset


def _table(rows: Array, first: int, gaps: Weights, starts: range, ends: range) -> Array:
    """Of shape (ends, starts, sequences): the rows from a start up to an end, plus the gap's weight.

    The rows are numbered from `first`, and those beyond them are zero. `gaps` has a row for each diagonal.
    Every start has a running sum of its own: differences of one would lose precision to large terms outside
    the segment, and make NaN of infinities.
    """
    count, numbers = len(starts), np.arange(len(ends), dtype=np.int32)

    def step(sums: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        row, starting = inputs
        zeros = np.zeros((1, *row.shape), row.dtype)
        return lax.dynamic_update_slice_in_dim(
            sums + row, zeros, starting, 0, allow_negative_indices=False
        ), sums[:-1]

    early = window(rows, starts[0] - first, max(ends[0], starts[0]) - first)
    sums = window(lax.cumsum(early, 0, reverse=True), 0, count + 1)
    # The sum that begins after each row; or, if none does, a spare one.
    starting = numbers + np.int32(ends[0] + 1 - starts[0])
    starting = np.where((starting >= 0) & (starting < count), starting, count)
    table = lax.scan(step, sums, (window(rows, ends[0] - first, ends.stop - first), starting))[1]

    allowed = np.flatnonzero(gaps.possible.any(1))
    least, most = (int(allowed[0]), int(allowed[-1])) if len(allowed) else (1, 0)
    if not is_known(weights := gaps.table()) or weights[least : most + 1].any():
        # A gather of whole rows, since the derivative of one of single entries is slow.
        by_start = jnp.asarray(weights[::-1])
        table += jax.vmap(lambda i: lax.dynamic_slice_in_dim(by_start, i, count))(numbers[::-1])
    diagonals = _diagonals(len(ends), count)[..., None]
    return jnp.where((least <= diagonals) & (diagonals <= most), table, -np.inf)


def _diagonals(ends: int, starts: int) -> Array:
    return jnp.add(np.arange(ends, dtype=np.int32)[:, None], np.arange(starts, dtype=np.int32)[::-1])


def _by_gap(marginals: Array) -> Array:
    """From a `_table`'s shape, the sum along each diagonal."""
    ends, starts, _ = marginals.shape
    return jax.ops.segment_sum(
        marginals.reshape(ends * starts, -1), _diagonals(ends, starts).ravel(), ends + starts - 1
    )
