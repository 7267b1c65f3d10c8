"""Sum the rows between two cuts in advance, so that the cuts stay and may have any factors on the pair.

A table of all pairs would be large, and differences of one running sum would lose precision to large terms
outside the segment and make NaN of infinities. So a segment is split at its *pivot*, the position in it that
is a multiple of the highest power of two. The rows up to the pivot are a *head*, and the rest a *tail*. There
are only n log n of each, and they are the states of two hidden variables between the cuts.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, concatenate
from sumout._base.indexing import take
from sumout._base.labels import numbered, ragged_arange
from sumout._discover.cuts.replaced import Replaced, window
from sumout._graph.factors import Pattern


class _SegmentLink(NamedTuple):
    """The segments from cut `k` to the next: where they may start and end, and their possible lengths."""

    k: int
    starts: range
    ends: range
    gaps: np.ndarray

    @property
    def diagonals(self) -> tuple[np.ndarray, np.ndarray]:
        """For each length, the first start that has it, and how many do."""
        firsts = np.maximum(self.starts[0], self.ends[0] - self.gaps)
        return firsts, np.minimum(self.starts.stop, self.ends.stop - self.gaps) - firsts

    @property
    def kind(self) -> object:
        offset = self.ends[0] - self.starts[0]
        return len(self.starts), len(self.ends), offset, self.gaps.tobytes()


class Segments:
    """`work` counts the entries of a sweep."""

    def __init__(self, replaced: Replaced) -> None:
        self.replaced, own = replaced, replaced.own
        forms = [ids for ids in own.cuts.T if replaced.is_hidden(ids)]
        self.taken = np.concatenate([replaced.counts, own.gaps, *forms], None)
        self._values, self._links = [replaced.values_of(own.cuts[:, 0])], list[_SegmentLink]()
        last_row = own.positions[0] + np.flatnonzero(replaced.is_read(replaced.counts).any(1)).max(initial=0)
        for k, ids in enumerate(own.cuts.T[1:]):
            starts, low, high = self._values[k], int(own.lows[k + 1]), int(own.highs[k + 1])
            later = own.cuts[:, k + 1 :]
            # Past the last row, it does not matter where a segment starts unless a factor reads a later cut.
            if all(map(replaced.is_hidden, later.T)) and not replaced.is_read(later).any():
                starts = starts[: max(last_row + 1 - starts[0], 2)]
                lengths = replaced.values_of(own.gaps[:, k])
                low, high = min(low, starts[-1] + lengths[0]), min(high, starts[-1] + lengths[-1])
            ends = range(low, max(high, low + 1) + 1) if replaced.is_hidden(ids) else replaced.values_of(ids)
            gaps = range(ends[0] - starts[-1], ends[-1] - starts[0] + 1)
            allowed = gaps[0] + np.flatnonzero(replaced.gap(k, gaps).possible.any(1))
            self._values.append(ends)
            self._links.append(
                _SegmentLink(k, starts, ends, allowed if len(allowed) else np.array(gaps[-1:]))
            )
        pairs = sum(int(link.diagonals[1].sum()) for link in self._links)
        self.work = len(own.cuts) * (pairs + sum(map(len, self._values)))

    def add(self) -> None:
        replaced, own = self.replaced, self.replaced.own
        cuts = [self._variables(ids, values) for ids, values in zip(own.cuts.T, self._values, strict=True)]
        # The count at a position is of the cuts before it, so segment `k` has the rows after cut `k - 1`.
        rows, first, stop = replaced.rows(), int(own.positions[0]) - 1, int(own.positions[-1]) + 1
        early, late = self._values[0], self._values[-1]
        before = lax.cumsum(window(rows[0], min(early[0] - 1 - first, 0), early[-1] - first), 0)
        after = lax.cumsum(window(rows[-1], late[0] - first, max(stop, late.stop) - first), 0, reverse=True)
        replaced.add([cuts[0]], before[-len(early) :], (len(early),))
        replaced.add([cuts[-1]], after[: len(late)], (len(late),))
        kinds: dict[object, list[_SegmentLink]] = {}
        for link in self._links:
            kinds.setdefault(link.kind, []).append(link)
        for links in kinds.values():
            self._add_links(links, cuts, rows, first)

    def _add_links(
        self, links: Sequence[_SegmentLink], cuts: Sequence[np.ndarray], rows: Array, first: int
    ) -> None:
        """Links of one kind share their patterns."""
        replaced, like = self.replaced, links[0]
        firsts, counts = like.diagonals
        classes = np.repeat(np.arange(len(counts)), counts)
        starts = np.repeat(firsts, counts) + ragged_arange(counts) - like.starts[0]
        ends, size = starts + like.gaps[classes], like.ends.stop - like.starts[0]
        lined = [window(rows[x.k + 1], x.starts[0] - first, x.starts[0] - first + size) for x in links]
        sums = _heads_and_tails(concatenate(lined, 1))
        # The pivot is a multiple of 2 to the power `levels - 1`. An empty segment has the zeros of level 0.
        levels = np.frexp(starts ^ ends)[1].astype(int)
        begins = np.stack([self._capped(cuts[x.k], len(self._values[x.k]), len(x.starts)) for x in links])
        finishes = np.stack([cuts[x.k + 1] for x in links])

        def part(name: str, ids: np.ndarray, states: np.ndarray, count: int, places: np.ndarray) -> tuple:
            """The variables for heads or tails, their number of states, and the state of each pair."""
            chosen, which = numbered([states, levels])
            new = replaced.graph.add_hidden(
                f"({name} of a segment among {replaced.name()})", len(chosen), ids.shape
            )
            numbers = np.arange(len(chosen))
            pattern = Pattern(states[chosen] * len(chosen) + numbers, numbers, len(chosen))
            values = take(sums.T, levels[chosen] * 2 * size + places[chosen]).T
            replaced.add([ids, new], values, (count, len(chosen)), pattern=pattern)
            return new, len(chosen), which

        heads, height, head = part("head", begins, starts, len(like.starts), starts)
        tails, width, tail = part(
            "tail", finishes, ends - (size - len(like.ends)), len(like.ends), size + ends
        )
        entries, gaps = head * width + tail, range(like.gaps[0], like.gaps[-1] + 1)
        order = np.argsort(entries)
        weights = concatenate([replaced.gap(x.k, gaps).table() for x in links], 1)
        pattern = Pattern(entries[order], classes[order], len(like.gaps))
        group = replaced.add(
            [heads, tails], take(weights.T, like.gaps - gaps[0]).T, (height, width), pattern=pattern
        )

        def marginals(i: int, of_classes: Array) -> Array:
            own = of_classes.reshape(len(like.gaps), len(links), -1)[:, i]
            return jax.ops.segment_sum(own, like.gaps - gaps[0], len(gaps))

        for i, link in enumerate(links):
            if not replaced.is_hidden(ids := replaced.own.gaps[:, link.k]):
                values = functools.partial(self._gap, (begins[i], finishes[i]), link.ends[0] - link.starts[0])
                replaced.read_out(ids, values, group, functools.partial(marginals, i), gaps[0])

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
        self.replaced.add(
            [ids, new], np.zeros((1, 1), graph.dtype), (size, fewer), pattern=pattern, defines=True
        )
        return new

    def _gap(self, cuts: Sequence[np.ndarray], offset: int, states: Sequence[Array]) -> Array:
        variables, found = self.replaced.graph.variables, []
        for ids in cuts:
            block = int(variables.block_of(ids[0]))
            lead = states[block].shape[: states[block].ndim - len(variables.blocks[block].shape)]
            found.append(states[block].reshape(*lead, -1)[..., ids - variables.starts[block]])
        return found[1] - found[0] + offset


def _heads_and_tails(rows: Array) -> Array:
    """From rows of shape (n, columns), sums of shape (levels * 2 * n, columns). Those of level 0 are zeros.

    Each later level has blocks of 1, 2, 4, ... rows. It has the sums from each row to the end of its block,
    and then those from the start of each row's block up to that row.
    """
    size = len(rows)
    places, widths = np.arange(size), 2 ** np.arange((size - 1).bit_length())[:, None]
    block, zero = places // widths, size  # The first tail of every level is empty.
    later = np.where((block % 2 == 0) & ((block + 1) * widths < size), (block + 1) * widths, zero)
    earlier = np.where(block % 2 == 1, (block - 1) * widths, zero)

    def doubled(sums: Array, added: Array) -> tuple[Array, Array]:
        return sums + take(sums.T, added).T, sums

    start = jnp.asarray(window(rows, 0, 2 * size))
    sums = lax.scan(doubled, start, np.concatenate([later, earlier], 1).astype(np.int32))[1]
    return window(sums.reshape(-1, rows.shape[1]), -2 * size, sums.size // rows.shape[1])
