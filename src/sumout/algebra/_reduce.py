"""Reductions, and their rewriting into pairwise contractions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import itemgetter

from sumout._base.arrays import Array
from sumout.algebra import _kernels
from sumout.algebra._markov import Chain, attach_ends
from sumout.algebra._names import Names, as_names, layout, listed, require_known, without
from sumout.algebra._path import pairings
from sumout.algebra._pointwise import Binary, require_op, split_product
from sumout.algebra._semirings import RINGS, Ring, admitted
from sumout.algebra._term import BUILDERS, Op, Rewrite, Term, derived, joint_sizes

# An inner sum with a larger result than this is merged with the sum around it.
_MAX_INNER_SUM = 2**16
# Where the laws hold only for some values, a product of up to this size is summed as it was written.
_MAX_AS_WRITTEN = 2**24


class Reduce(Term):
    """`op` along the axes `over`. With a `ring`, the source is known to hold that semiring's values."""

    def __init__(self, op: Op, source: Term, over: Sequence[str], ring: Ring | None = None) -> None:
        self.op, self.over, self.ring = op, tuple(over), ring
        super().__init__((source,), without(source.sizes, over))

    def compute(self, *arrays: Array) -> Array:
        return _kernels.reduce(self.op.monoid, layout(self.over, self.operands[0].names), arrays[0])

    def is_batched_over(self, name: str) -> bool:
        return True

    def show(self, operands: Sequence[str]) -> str:
        return f"{operands[0]}.reduce({self.op}, [{listed(self.over)}])"

    def _rewritten(self, last: frozenset[str] = frozenset()) -> Rewrite | None:
        return _as_contraction(self, last) if last else self._contraction

    @derived
    def _contraction(self) -> Rewrite | None:
        return _as_contraction(self, frozenset())


def reduce(term: Term, op: Op, names: Names) -> Term:
    require_op(op)
    over = tuple(dict.fromkeys(as_names(names)))
    require_known(over, term.sizes, "reduce over", term.brief)
    return Reduce(op, term, over) if over else term


BUILDERS.update(reduce=reduce)


def sum_over(ring: Ring, term: Term, names: Iterable[str]) -> Term:
    over = tuple(names)
    return Reduce(ring.sum_op, term, over, ring) if over else term


class Contract(Term):
    """The product of two terms, summed over axes that both have."""

    def __init__(self, ring: Ring, left: Term, right: Term, over: Sequence[str]) -> None:
        self.ring, self.over = ring, tuple(over)
        self._joint = joint_sizes((left, right))
        # Work vectorises along the last axis, so that should be the longest.
        super().__init__((left, right), dict(sorted(without(self._joint, over).items(), key=itemgetter(1))))

    def compute(self, *arrays: Array) -> Array:
        axes = self.over + self.names
        layouts = tuple(layout(operand.names, axes) for operand in self.operands)
        shape = tuple(self._joint[name] for name in axes)
        return _kernels.contract(self.ring.semiring, layouts, shape, len(self.over), *arrays)

    def is_batched_over(self, name: str) -> bool:
        return True

    def show(self, operands: Sequence[str]) -> str:
        product = f"{self.ring.prod_op}({', '.join(operands)})"
        return f"{product}.reduce({self.ring.sum_op}, [{listed(self.over)}])" if self.over else product


class LeaveOneOut(Term):
    """For each entry, `op` over all the other entries along the axes `over`."""

    def __init__(self, op: Op, source: Term, over: Sequence[str]) -> None:
        self.op, self.over = op, over
        super().__init__((source,), source.sizes)

    def compute(self, *arrays: Array) -> Array:
        return _kernels.leave_one_out(self.op.monoid, layout(self.over, self.names), arrays[0])

    def is_batched_over(self, name: str) -> bool:
        return name not in self.over


def _as_contraction(term: Reduce, last: frozenset[str]) -> Rewrite | None:
    source, over, bypassed = term.operands[0], list(term.over), list[Term]()
    while isinstance(source, Reduce) and source.op is term.op and source.entries > _MAX_INNER_SUM:
        bypassed.append(source)
        over, source = [*over, *source.over], source.operands[0]
    ring = term.ring or _ring_within(term.op, source)
    if ring is None:
        return None
    factors, products = split_product(source, ring.prod_op)
    early = [name for name in over if name not in last]
    factors, early, chains = attach_ends(ring, factors, early)
    if not products and not chains:
        return None
    result = _contracted(ring, [admitted(ring, factor) for factor in factors], early)
    return Rewrite(
        sum_over(ring, result, (name for name in over if name in last)), bypassed + products + chains
    )


def _ring_within(sum_op: Op, source: Term) -> Ring | None:
    """The semiring in which a sum of `source` may be reordered."""
    if isinstance(source, Chain):
        return source.ring if source.ring.sum_op is sum_op else None
    ring = RINGS.get((sum_op, source.op)) if isinstance(source, Binary) else None
    return ring if ring is not None and (ring.universal or source.entries > _MAX_AS_WRITTEN) else None


def _contracted(ring: Ring, factors: Sequence[Term], over: Sequence[str]) -> Term:
    readers, summed = Counter(name for factor in factors for name in factor.names), set(over)
    terms = [sum_over(ring, f, (n for n in f.names if n in summed and readers[n] == 1)) for f in factors]
    if len(terms) == 1:
        return terms[0]
    sizes = joint_sizes(terms)
    names, number = list(sizes), {name: i for i, name in enumerate(sizes)}
    scopes = tuple(frozenset(number[name] for name in term.names) for term in terms)
    output = frozenset(number[name] for name in names if name not in summed)
    for step in pairings(scopes, output, tuple(sizes.values())):
        terms.append(Contract(ring, terms[step.left], terms[step.right], [names[i] for i in step.summed]))
    return terms[-1]
