"""What both rewrites of a sequence of cuts need: its factors, added up, and a graph to add others to."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, Shape, cut, is_known, pad
from sumout._base.indexing import sum_into, take
from sumout._discover.cuts.forms import Forms
from sumout._discover.cuts.order import Sequences
from sumout._graph.builder import Factors, GraphBuilder
from sumout._graph.factors import FactorGroup
from sumout._graph.readout import Readout


class Weights(NamedTuple):
    """Log values, and where they are not known to be minus infinity. Elsewhere the values are arbitrary."""

    values: Array
    possible: np.ndarray

    def __add__(self, other: "Weights") -> "Weights":  # type: ignore[override]
        return Weights(added(self.values, other.values), self.possible & other.possible)

    def map(self, function: Callable[[Array], Array]) -> "Weights":
        return Weights(*map(function, self))

    def rows(self, index: np.ndarray) -> "Weights":
        return self.map(lambda x: take(x.T, index).T)

    def table(self) -> Array:
        """The log values. A NaN counts for nothing where the state is known to be impossible."""
        if self.possible.all():
            return self.values
        return (np if is_known(self.values) else jnp).where(self.possible, self.values, -np.inf)


def window(values: Array, start: int, stop: int) -> Array:
    """A range of the first axis, with zeros where it reaches past the ends."""
    before = max(-start, 0)
    return cut(pad(values, 0, before, max(stop - len(values), 0)), 0, start + before, stop + before)


def added(left: Array, right: Array) -> Array:
    for zero, other in ((left, right), (right, left)):
        if is_known(zero) and not zero.any() and np.broadcast_shapes(zero.shape, other.shape) == other.shape:
            return other
    with np.errstate(invalid="ignore"):
        return left + right


def total(factors: Sequence[Factors], ids: np.ndarray, size: int, dtype: np.dtype) -> Weights:
    """The sum of the factors that read each of these variables alone, of shape `(size, *ids.shape)`."""
    known, possible = np.zeros((size, *ids.shape), dtype), np.ones((size, *ids.shape), bool)
    traced: Array = known
    order = np.argsort(ids.ravel())
    for group, values, *_ in factors:
        if group.shape == (size,) and (mine := np.isin(group.scopes[:, 0], ids)).any():
            targets = order[np.searchsorted(ids.ravel(), group.scopes[mine, 0], sorter=order)]
            if is_known(values):
                ruled_out = (values == -np.inf).astype(np.int32)
                possible &= sum_into(ruled_out, group.columns[mine], targets, ids.shape) == 0
                values = np.where(ruled_out, 0, values)
                known = added(known, sum_into(values, group.columns[mine], targets, ids.shape))
            else:
                traced = added(traced, sum_into(values, group.columns[mine], targets, ids.shape))
    return Weights(added(traced, known), possible)


class Replaced:
    """Some sequences, the factors on them, and the graph that is to have others in their place.

    `counts`, of shape (positions + 1, sequences), has the variables that count the cuts before each position.
    """

    def __init__(
        self,
        own: Sequences,
        counts: np.ndarray,
        forms: Forms,
        factors: Sequence[Factors],
        graph: GraphBuilder,
    ) -> None:
        self.own, self.counts, self.forms, self.factors, self.graph = own, counts, forms, factors, graph
        on_counts = (x.group for x in factors if np.isin(x.group.scopes, counts).any())
        self.lines = list(dict.fromkeys(line for x in on_counts for line in x.lines))
        self.readouts: list[Readout] = []

    def name(self) -> str:
        cuts = [self.forms.graph.variables.name(cut) for cut in self.own.cuts[0]]
        more = " and the like" if len(self.own.cuts) > 1 else ""
        return ", ".join(cuts if len(cuts) <= 3 else [cuts[0], "...", cuts[-1]]) + more

    def can_take(self, ids: np.ndarray) -> bool:
        """Whether all the factors on these variables read one alone, and none has to stay apart."""
        kept = (x.group.scopes for x in self.factors if len(x.group.shape) > 1 or not x.pool)
        return not any(np.isin(scopes, ids).any() for scopes in kept)

    def is_read(self, ids: np.ndarray) -> np.ndarray:
        return np.isin(
            ids, np.concatenate([np.zeros(0, int), *(x.group.scopes.ravel() for x in self.factors)])
        )

    def rows(self) -> Array:
        """The factors on the counts, of shape (segments, positions + 1, sequences)."""
        return total(self.factors, self.counts, self.own.length + 1, self.graph.dtype).table()

    def values_of(self, ids: np.ndarray) -> range:
        low = self.forms.lows[int(ids[0])]
        return range(low, low + int(self.forms.graph.variables.sizes[ids[0]]))

    def is_hidden(self, ids: np.ndarray) -> bool:
        return self.forms.is_hidden(int(ids[0]))

    def weights(self, ids: np.ndarray, wanted: range, sign: int = 1) -> Weights:
        """Of shape (values, sequences): the variables' factors, where `sign` times each has these values."""
        values = self.values_of(ids)
        found = total(self.factors, ids, len(values), self.graph.dtype)
        found, low = (found, values[0]) if sign > 0 else (found.map(lambda x: x[::-1]), -values[-1])
        return found.map(lambda x: window(x, wanted.start - low, wanted.stop - low))

    def gap(self, k: int, wanted: range) -> Weights:
        """The weights of the gap after cut `k`."""
        values, possible = self.weights(self.own.gaps[:, k], wanted, self.own.signs[k])
        return Weights(values, possible & (np.array(wanted) >= 0)[:, None])

    def add(self, scopes: Sequence[np.ndarray], values: Array, shape: Shape, **more: Any) -> int:
        """Add a group with a column for each scope, or one for all; and give its number."""
        rows = np.stack([ids.ravel() for ids in scopes], 1).astype(np.int32)
        columns = np.arange(len(rows)) % values.shape[-1]
        group = FactorGroup(rows, columns, shape, values.shape[-1], self.lines, **more)
        self.graph.add_factors(group, values, guarded=True, pool=False)
        return self.graph.group_count - 1

    def pin(self, ids: np.ndarray, size: int, state: int, note: str) -> None:
        values = np.where(np.arange(size) == state, 0, -np.inf).astype(self.graph.dtype)[:, None]
        group = FactorGroup(ids[:, None].astype(np.int32), np.zeros(len(ids), int), (size,), 1, [note])
        self.graph.add_factors(group, values)

    def read_out(
        self,
        ids: np.ndarray,
        values: Callable[[Sequence[Array]], Array],
        group: int,
        marginals: Callable[[Array], Array],
        first: int,
    ) -> None:
        """For a user's variables that go. `marginals` gives (values, sequences), from `first` up."""
        own = self.values_of(ids)
        self.pin(ids, len(own), 0, "held at one state, and read back from the hidden variables")
        self.readouts.append(
            Readout(
                ids,
                lambda states: values(states) - own.start,
                group,
                lambda entries: window(marginals(entries), own.start - first, own.stop - first).T,
            )
        )
