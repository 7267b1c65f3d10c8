"""Plated elimination: products over plates, interleaved with sums over the variables inside them."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sumout._base.text import format_bytes
from sumout._graph.variables import DEFAULT_BUDGET, checked_budget
from sumout.algebra._graph import bytes_for, require_tractable
from sumout.algebra._indexing import Substitution
from sumout.algebra._names import Fresh, Names, abridged, as_names, listed, require_known
from sumout.algebra._pointwise import combine_all
from sumout.algebra._reduce import reduce, sum_over
from sumout.algebra._semirings import Ring, admitted, ring_of
from sumout.algebra._term import Op, Tensor, Term, as_terms, joint_sizes
from sumout.errors import IntractableError

type Plates = frozenset[str]


def sum_product(
    sum_op: Op,
    prod_op: Op,
    factors: Iterable[Term],
    eliminate: Names = (),
    plates: Names = (),
    *,
    memory_budget: float = DEFAULT_BUDGET,
) -> Term:
    """Sum variables out of a product of factors, in a good order.

    Args:
        sum_op: The semiring's sum.
        prod_op: The semiring's product.
        factors: The terms to multiply.
        eliminate: The names to remove: plates by the product, the others by the sum.
        plates: The names that index copies. A variable lies in the plates that all its factors have.
        memory_budget: Bytes for any one table. A model that needs more raises `IntractableError`.

    Returns:
        A term with the factors' names, less those in `eliminate`.

    Raises:
        AxisError: If a name is unknown, or has two sizes.
        IntractableError: If a table would exceed the memory budget.

    Examples:
        >>> from sumout.algebra import Tensor, ops, sum_product
        >>> prior, data = Tensor([0.5, 0.5], "z"), Tensor([[1.0, 2.0], [3.0, 4.0]], ("z", "i"))
        >>> float(sum_product(ops.add, ops.mul, [prior, data], {"z", "i"}, {"i"}).evaluate())
        7.0
    """
    terms, eliminate, plates = as_terms(factors, "factors"), as_names(eliminate), as_names(plates)
    ring, sizes = ring_of(sum_op, prod_op, terms), joint_sizes(terms)
    if any(name not in sizes for name in (*eliminate, *plates)):
        require_known(eliminate, sizes, "eliminate", f"the factors {_shown(terms)}")
        require_known(plates, sizes, "use the plate", f"the factors {_shown(terms)}")
    budget = checked_budget(memory_budget)
    result = _Elimination(ring, terms, set(eliminate), frozenset(plates), budget).run()
    require_tractable(result, budget)
    return result


def _shown(terms: Sequence[Term]) -> str:
    return abridged([repr(term) for term in terms], 6)


class _Elimination:
    """Works from the innermost plates outwards. Each factor waits in the plates that it still has."""

    def __init__(self, ring: Ring, factors: list[Term], names: set[str], plates: Plates, budget: int) -> None:
        self.ring, self.factors, self.budget, self.plates = ring, factors, budget, plates & names
        self.waiting: dict[Plates, list[Term]] = {}
        self.home: dict[str, Plates] = {}
        for factor in factors:
            within = self._file(admitted(ring, factor))
            for name in factor.names:
                if name in names and name not in plates:
                    self.home[name] = self.home.get(name, within) & within

    def _file(self, factor: Term) -> Plates:
        within = self.plates.intersection(factor.names)
        self.waiting.setdefault(within, []).append(factor)
        return within

    def run(self) -> Term:
        while within := max(self.waiting, key=len, default=None):
            groups = list(self._coupled(self.waiting.pop(within), within))
            # Joining variables across a plate rewrites every waiting factor, so all are summed first.
            self.waiting[within] = [self._summed(group, within) for group in groups]
            while self.waiting[within]:
                self._leave_plates(within)
            del self.waiting[within]
        return self._summed(self.waiting.get(frozenset(), []), frozenset())

    def _coupled(self, factors: list[Term], within: Plates) -> Iterator[list[Term]]:
        """Groups of factors that are joined by the variables of exactly these plates."""
        readers: dict[str, list[int]] = {}
        for i, factor in enumerate(factors):
            for name in factor.names:
                if self.home.get(name) == within:
                    readers.setdefault(name, []).append(i)
        seen: set[int] = set()
        for first in range(len(factors)):
            group, stack = [], [first]
            while stack:
                if (i := stack.pop()) not in seen:
                    seen.add(i)
                    group.append(i)
                    stack += [other for name in factors[i].names for other in readers.pop(name, ())]
            if group:
                yield [factors[i] for i in sorted(group)]

    def _summed(self, factors: list[Term], within: Plates) -> Term:
        product = combine_all(self.ring.prod_op, factors)
        return sum_over(self.ring, product, (name for name in product.names if self.home.get(name) == within))

    def _leave_plates(self, within: Plates) -> None:
        """Take the next factor's product over the plates that none of its variables lie in."""
        if self._needed(self.waiting[within][-1]) == within:
            self._uncross(self.waiting[within][-1], within)
        factor = self.waiting[within].pop()
        self._file(reduce(factor, self.ring.prod_op, within - self._needed(factor)))

    def _needed(self, factor: Term) -> Plates:
        return frozenset().union(*(self.home.get(name, ()) for name in factor.names))

    def _uncross(self, factor: Term, within: Plates) -> None:
        """Take the factor's variables out of one plate: all the copies of each become one variable."""

        def inside(plate: str) -> list[str]:
            return [name for name in factor.names if plate in self.home.get(name, ())]

        def log_states(plate: str) -> float:
            return factor.sizes[plate] * sum(math.log(factor.sizes[name] or 1) for name in inside(plate))

        plate = min(sorted(within), key=log_states)
        names = inside(plate)
        rest = factor.entries // (math.prod(factor.sizes[name] for name in names) or 1)
        log_bytes = log_states(plate) + math.log(bytes_for(1) * max(rest, 1))
        if log_bytes > math.log(max(self.budget, 1)):
            raise self._refusal(factor, within, plate, names, log_bytes)
        for name in names:
            self._join(name, factor.sizes[name], plate, factor.sizes[plate])

    def _join(self, name: str, size: int, plate: str, copies: int) -> None:
        joint, radix = Fresh(f"{name} in {plate}"), max(size, 1)
        self.home[joint] = self.home.pop(name) - {plate}
        digits = np.arange(size**copies)[:, None] // radix ** np.arange(copies) % radix
        index, declared = {name: Tensor._of(digits, (joint, plate))}, [name]
        for factors in self.waiting.values():
            for i, factor in enumerate(factors):
                if name in factor.sizes:
                    factors[i], declared = Substitution(factor, index, declared), []

    def _refusal(
        self, factor: Term, within: Plates, plate: str, names: list[str], log_bytes: float
    ) -> IntractableError:
        variables = [name for name in factor.names if self.home.get(name)]
        places = "; ".join(f"{name!r} lies in {listed(sorted(self.home[name]))}" for name in variables)
        readers = [term for term in self.factors if sum(name in term.sizes for name in variables) > 1]
        needed = (
            format_bytes(int(math.exp(log_bytes)))
            if log_bytes < 40
            else f"10^{log_bytes / math.log(10):.0f} bytes"
        )
        return IntractableError(
            f"The plates {listed(sorted(within))} cross: {places}; and they are coupled by "
            f"{_shown(readers or [factor])}. Summing exactly over all {factor.sizes[plate]} copies of "
            f"{listed(names)} along {plate!r} at once needs {needed}, and the memory budget is "
            f"{format_bytes(self.budget)}. Shorten a plate, leave one of these variables to a sampler, or "
            "pass a larger `memory_budget`."
        )
