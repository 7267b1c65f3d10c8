"""The backward sweep: carry messages from the root to every term beneath it.

A message keeps the root's free names and the batch variables apart from the names of the term it has
reached, because the two may be spelt alike. As long as a kept axis is the term's own, the message is
diagonal in the pair and holds just the one axis: the kept axis is then *tied*.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from sumout.algebra._assembly import Cat, Scatter
from sumout.algebra._indexing import select
from sumout.algebra._names import Fresh, listed, merge_sizes, without
from sumout.algebra._pointwise import Binary, combine_all, expand
from sumout.algebra._reduce import Contract, sum_over
from sumout.algebra._rules import Diagonal, scatter_sum
from sumout.algebra._semirings import Ring
from sumout.algebra._term import Tensor, Term
from sumout.errors import AxisError

type Graph = Mapping[Term, Sequence[Term]]
type PullBack = Callable[[Ring, Term, Term], Sequence[Term]]


class Kept(NamedTuple):
    """An axis that the sweep does not sum, and the name under which messages hold it when it is not tied."""

    name: str
    size: int
    alias: str


class Scope(NamedTuple):
    """The kept axes that a message has met, and the names of those that are tied."""

    kept: tuple[Kept, ...]
    tied: frozenset[str]


type MessagesByScope = dict[Scope, Term]


class Sweep:
    """`pull` takes a term's message to its operands; `names` are those to keep."""

    def __init__(self, ring: Ring, pull: PullBack, names: Sequence[str]) -> None:
        self.ring, self.pull, self.names = ring, pull, names
        self._kept: dict[tuple[str, int], Kept] = {}

    def start(self, root: Term, seed: Term) -> MessagesByScope:
        return {self._widened(Scope((), frozenset()), root): seed}

    def run(
        self, graph: Graph, wanted: Set[Term], known: Mapping[Term, MessagesByScope]
    ) -> dict[Term, MessagesByScope]:
        """Messages for the `wanted` terms of a bottom-up graph. The `known` ones are taken as they are.

        An edge that is not to one of a term's operands leads to a term with the same value.
        """
        everywhere = self._names_in_all_below(graph)
        messages: dict[Term, MessagesByScope] = {}
        inbox: dict[Term, dict[Scope, list[Term]]] = {}
        for term, below in reversed(list(graph.items())):
            if term not in wanted:
                continue
            arrived = inbox.pop(term, {})
            messages[term] = known.get(term) or {
                scope: self._total(terms) for scope, terms in arrived.items()
            }
            followed = [other in wanted and other not in known for other in below]
            for scope, message in messages[term].items() if any(followed) else ():
                if below is term.operands:
                    scope, message = self._untied(term, scope, message, everywhere[term])
                    results = self.pull(self.ring, term, message)
                else:
                    results = [message]
                for other, result, follow in zip(below, results, followed, strict=True):
                    if follow:
                        new_scope, result = self._arrive(other, scope, result)
                        inbox.setdefault(other, {}).setdefault(new_scope, []).append(result)
        return messages

    def _names_in_all_below(self, graph: Graph) -> dict[Term, frozenset[str]]:
        """For each term, the kept names that it and all terms beneath it have. These stay tied."""
        names: dict[Term, frozenset[str]] = {}
        for term, below in graph.items():
            kept = frozenset(name for name in self.names if name in term.sizes)
            names[term] = kept and kept.intersection(*(names[other] for other in below))
        return names

    def _untied(self, term: Term, scope: Scope, message: Term, safe: frozenset[str]) -> tuple[Scope, Term]:
        """Give an axis of its own to each kept name that the term moves or mixes."""
        if not scope.tied:
            return scope, message
        moved = scope.tied - safe
        copies = {k.name: k.alias for k in scope.kept if k.name in moved and not term.is_batched_over(k.name)}
        if not copies:
            return scope, message
        return Scope(scope.kept, scope.tied.difference(copies)), Diagonal(
            self.ring, message, copies, term.sizes
        )

    def _arrive(self, term: Term, scope: Scope, message: Term) -> tuple[Scope, Term]:
        """Sum over the names that are neither the term's nor kept."""
        if leaving := {
            k.name: k.alias for k in scope.kept if k.name in scope.tied and k.name not in term.sizes
        }:
            scope, message = Scope(scope.kept, scope.tied.difference(leaving)), select(message, leaving)
        aliases = [kept.alias for kept in scope.kept]
        extra = [name for name in message.names if name not in term.sizes and name not in aliases]
        return self._widened(scope, term), _summed(self.ring, message, extra)

    def _widened(self, scope: Scope, term: Term) -> Scope:
        """Tie the names to keep that the message meets for the first time at this term."""
        if len(scope.kept) == len(self.names):
            return scope
        met = {kept.name: kept for kept in scope.kept}
        new = {
            name: (name, term.sizes[name]) for name in self.names if name in term.sizes and name not in met
        }
        for name, key in new.items():
            met[name] = self._kept.setdefault(key, Kept(*key, Fresh(name)))
        return Scope(tuple(met[name] for name in self.names if name in met), scope.tied.union(new))

    def _total(self, messages: Sequence[Term]) -> Term:
        if len(messages) == 1:
            return messages[0]
        return combine_all(self.ring.sum_op, _with_points_gathered(self.ring, messages))

    def finish(self, term: Term, messages: MessagesByScope) -> Term:
        """The messages as one term, with the term's names and the kept ones that it lacks."""
        parts = []
        for scope, message in messages.items():
            apart = [kept for kept in scope.kept if kept.name not in scope.tied]
            shadowed = {kept.alias: kept.size for kept in apart if kept.name in term.sizes}
            extra = [kept for kept in apart if kept.name not in term.sizes]
            message = sum_over(self.ring, expand(message, shadowed), shadowed)
            message = select(message, {kept.alias: kept.name for kept in extra})
            parts.append(expand(message, {**term.sizes, **{kept.name: kept.size for kept in extra}}))
        sizes = merge_sizes([(part.sizes, part) for part in parts])
        if uneven := {name for part in parts for name in without(sizes, part.names)}:
            raise AxisError(
                f"{term!r} is used both inside and outside the batch {listed(sorted(uneven))}, so its "
                "adjoint cannot be split along it. Use a separate Tensor in each place."
            )
        return combine_all(self.ring.sum_op, parts)


def _summed(ring: Ring, message: Term, names: Sequence[str]) -> Term:
    """Nothing else reads a rule's product, so it and its sum can be one contraction."""
    is_pair = isinstance(message, Binary) and message.op is ring.prod_op and message.factor_count == 2
    if is_pair and names and all(name in factor.sizes for factor in message.operands for name in names):
        return Contract(ring, message.operands[0], message.operands[1], names)
    return sum_over(ring, message, names)


def _with_points_gathered(ring: Ring, messages: Iterable[Term]) -> list[Term]:
    """Merge messages that each fill one position, as a loop over `x(t=k)` sends, into one scatter.

    Adding them one by one would take time quadratic in the length of the loop.
    """
    merged: list[Term] = []
    points: dict[Collection[str], list[Scatter]] = {}
    for message in messages:
        if isinstance(message, Scatter) and not message.grid and _is_known(message):
            points.setdefault(frozenset(message.indices), []).append(message)
        else:
            merged.append(message)
    for group in points.values():
        use, first = Fresh("use"), group[0]
        indices = {n: Tensor._of(np.array([s.indices[n].data for s in group]), [use]) for n in first.indices}
        stacked = Cat(use, [scatter.operands[0] for scatter in group])
        merged.append(scatter_sum(ring, stacked, indices, first.sizes, [use]) if len(group) > 1 else first)
    return merged


def _is_known(scatter: Scatter) -> bool:
    return all(isinstance(index.data, np.ndarray) for index in scatter.indices.values())
