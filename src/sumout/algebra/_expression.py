"""The graph beneath a root, as one semiring reads it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sumout import dtypes
from sumout._base.arrays import usual_promotion
from sumout.algebra._assembly import Cat, Scatter
from sumout.algebra._graph import bottom_up
from sumout.algebra._indexing import Substitution
from sumout.algebra._markov import Chain
from sumout.algebra._pointwise import Binary, Expand
from sumout.algebra._reduce import Contract, Reduce
from sumout.algebra._rules import user_rules
from sumout.algebra._semirings import Nonnegative, Ring, admitted
from sumout.algebra._term import Tensor, Term
from sumout.errors import MissingRuleError


def is_native(ring: Ring, term: Term) -> bool:
    """Whether the term only adds, multiplies or moves values of the semiring."""
    if isinstance(term, Binary | Reduce | Scatter):
        return term.op in (ring.sum_op, ring.prod_op)
    if isinstance(term, Contract | Chain):
        return term.ring is ring
    return isinstance(term, Substitution | Cat | Expand | Nonnegative)


class Expression:
    """The graph as it was written, and as it is computed.

    The two differ where a sum of a product becomes contractions, which bypass the partial products;
    the names in `last` are then summed after the others. With `foreign_as_data`, a term that the semiring
    has no rule for counts as a leaf.
    """

    def __init__(
        self, ring: Ring, root: Term, last: frozenset[str] = frozenset(), foreign_as_data: bool = False
    ) -> None:
        self.ring, self._last, self._foreign_as_data = ring, last, foreign_as_data
        self.given = bottom_up([root], self._operands)
        self.root, self.written, self._copies = root, self.given, dict[Term, Term]()
        if ring.semiring.nonnegative:
            self.root = self._checked_copy(root)
            self.written = bottom_up([self.root], self._operands)
        self.bypassed: dict[Term, list[Term]] = {}  # Each with the sums that do without it.
        self.computed = bottom_up([self.root], self._rewritten_operands)

    def versions(self, term: Term) -> list[Term]:
        """The terms of the graph that stand for a given one."""
        return [each for each in dict.fromkeys([self._copies.get(term, term), term]) if each in self.written]

    def computing(self, term: Term) -> list[Term]:
        """The terms of the computed graph that do the work of a written one."""
        if isinstance(term, Chain):
            return [
                other for other in self.computed if isinstance(other, Chain) and other.steps is term.steps
            ]
        if not isinstance(term, Reduce):
            return [term]
        sums = [other for other in (term, *self.bypassed.get(term, ())) if other in self.computed]
        return list(bottom_up(sums, lambda t: [x for x in self.computed[t] if x not in self.written]))

    def require_visible(self, term: Term) -> None:
        """Refuse a term that lies only beneath terms which count as data."""
        if self._foreign_as_data and term not in self.given and term in self._hidden_by:
            raise MissingRuleError(
                f"{term!r} has no marginals in {self.ring}: it enters only through "
                f"{self._hidden_by[term]!r}, which uses an operation outside that semiring and so counts "
                "as data. Ask for that term, or build the expression with the semiring's own operations."
            )

    @cached_property
    def _hidden_by(self) -> dict[Term, Term]:
        """For each term at or beneath one that counts as data, that term."""
        cover = {term: term for term, below in self.given.items() if not below}
        for term, below in reversed(bottom_up(cover).items()):
            cover.update((other, cover[term]) for other in below if other not in cover)
        return cover

    def constant(self, value: float) -> Term:
        """A scalar in the dtype that the leaves have together."""
        graph = bottom_up([self.root]) if self._foreign_as_data else self.given
        leaves = (term.data for term in graph if isinstance(term, Tensor))
        kinds = {(data.dtype, getattr(data, "weak_type", False)): data for data in leaves}
        with usual_promotion():
            dtype = (
                bool
                if isinstance(value, bool)
                else dtypes.common(*kinds.values(), self.ring.semiring.one, value)
            )
        return Tensor._of(np.asarray(value, dtype))

    def _operands(self, term: Term) -> Sequence[Term]:
        is_data = self._foreign_as_data and not (is_native(self.ring, term) or user_rules(term))
        return () if is_data else term.operands

    def _rewritten_operands(self, term: Term) -> Sequence[Term]:
        rewrite = term._rewritten(self._last) if is_native(self.ring, term) else None
        if rewrite is None or not all(is_native(self.ring, other) for other in rewrite.bypassed):
            return self._operands(term)
        for other in rewrite.bypassed:
            self.bypassed.setdefault(other, []).append(term)
        return (rewrite.term,)

    def _checked_copy(self, root: Term) -> Term:
        """Check each value where it enters the semiring, and give an empty sum the semiring's zero."""
        ring, entered = self.ring, dict[Term, Term]()
        for term, below in bottom_up([root], lambda t: t.operands if is_native(ring, t) else ()).items():
            operands = [entered[other] for other in below]
            if isinstance(term, Reduce) and below:
                self._copies[term] = Reduce(
                    term.op, operands[0], term.over, ring if term.op is ring.sum_op else None
                )
            elif below:
                self._copies[term] = term._with_operands(operands)
            copy = self._copies.get(term, term)
            may_be_empty = isinstance(term, Scatter) or (
                isinstance(term, Reduce) and not term.operands[0].entries
            )
            entered[term] = admitted(ring, copy) if may_be_empty or not below else copy
        return entered[root]
