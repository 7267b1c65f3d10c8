"""Operations, and the terms that apply them entry by entry."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from sumout import dtypes
from sumout._base.arrays import Array
from sumout.algebra import _kernels, _monoids
from sumout.algebra._graph import bottom_up
from sumout.algebra._names import Sizes, align, layout
from sumout.algebra._term import BUILDERS, Op, Term, as_term, exceeds_signed, joint_sizes

# A product that shares its operands can stand for exponentially many factors.
_MAX_FACTORS = 10**6


def require_op(op: Any) -> Op:
    if not isinstance(op, Op):
        raise TypeError(f"Expected an operation from `sumout.algebra.ops`, or an `Op`, but got {op!r}.")
    return op


add = Op._of(_monoids.ADD)
mul = Op._of(_monoids.MUL)
logaddexp = Op._of(_monoids.LOGADDEXP)
maximum = Op._of(_monoids.MAXIMUM)
minimum = Op._of(_monoids.MINIMUM)
or_ = Op._of(_monoids.OR)
and_ = Op._of(_monoids.AND)


class Binary(Term):
    """`op(left, right)`. It is `wide` if a sum over it should read its factors, and not build its table."""

    keeps_integers = False

    def __init__(self, op: Op, left: Term, right: Term) -> None:
        self.op = op
        sizes = left.sizes if left.sizes == right.sizes else joint_sizes((left, right))
        if len(left.names) < len(right.names) == len(sizes):
            sizes = right.sizes  # The larger operand then needs no transpose.
        super().__init__((left, right), sizes)
        count = _factor_count(left, op) + _factor_count(right, op)
        grows = count > 2 or len(self.names) > max(len(left.names), len(right.names))
        grows = grows or left._absorbs_factors or right._absorbs_factors
        # Listing more factors than the table has entries would cost more than building it.
        self.wide: bool = grows and count <= min(self.entries, _MAX_FACTORS)
        self.factor_count: int = count

    def compute(self, *arrays: Array) -> Array:
        if not self.keeps_integers and _could_wrap(self.op, *arrays):
            arrays = tuple(map(dtypes.as_float, arrays))
        layouts = tuple(layout(operand.names, self.names) for operand in self.operands)
        return _kernels.combine(self.op.monoid, layouts, len(self.names), *arrays)

    def is_batched_over(self, name: str) -> bool:
        return True

    def show(self, operands: Sequence[str]) -> str:
        return f"{self.op}({', '.join(operands)})"


def _could_wrap(op: Op, left: Array, right: Array) -> bool:
    """Whether integer operands must become floats: sums and products of many tables could overflow."""
    kinds = left.dtype.kind + right.dtype.kind
    if not set(kinds) <= set("biu") or op not in (add, mul, maximum, minimum):
        return False
    are_alike = getattr(left, "weak_type", False) == getattr(right, "weak_type", False)
    return (op in (add, mul) and "b" not in kinds and are_alike) or any(map(exceeds_signed, (left, right)))


def in_integers(term: Term) -> Term:
    """A copy in which sums and products of integers stay integers, as an index needs."""
    copies: dict[Term, Term] = {}
    for each, below in bottom_up([term]).items():
        copies[each] = each._with_operands([copies[other] for other in below]) if below else each
        if isinstance(each, Binary):
            vars(copies[each])["keeps_integers"] = True
    return copies[term]


def is_wide(term: Term, op: Op) -> bool:
    return isinstance(term, Binary) and term.op is op and term.wide


def _factor_count(term: Term, op: Op) -> int:
    return term.factor_count if isinstance(term, Binary) and is_wide(term, op) else 1


def split_product(term: Term, op: Op) -> tuple[list[Term], list[Term]]:
    """The factors of a wide product, and the partial products between them and it."""
    factors, partial, stack = [], [], [term]
    while stack:
        if is_wide(term := stack.pop(), op):
            partial.append(term)
            stack.extend(reversed(term.operands))
        else:
            factors.append(term)
    return factors, partial


def combine_all(op: Op, terms: Sequence[Term]) -> Term:
    """Combine in a balanced tree, which keeps the partial results' lists of names short."""
    while len(terms) > 1:
        pairs = [Binary(op, *pair) for pair in zip(terms[::2], terms[1::2], strict=False)]
        terms = [*pairs, *terms[2 * len(pairs) :]]
    return terms[0] if terms else as_term(op.unit)


class Map(Term):
    """An element-wise function of one term."""

    def __init__(self, function: Callable[[Array], Array], source: Term) -> None:
        if not callable(function):
            raise TypeError(f"`map` needs a function of one array, but got {function!r}.")
        self.function = function
        super().__init__((source,), source.sizes)

    def compute(self, *arrays: Array) -> Array:
        return jnp.asarray(self.function(jnp.asarray(arrays[0])))

    def is_batched_over(self, name: str) -> bool:
        return True

    def show(self, operands: Sequence[str]) -> str:
        return f"{getattr(self.function, '__name__', 'map').strip('_')}({operands[0]})"


class Expand(Term):
    """A term repeated along more axes."""

    def __init__(self, source: Term, sizes: Sizes) -> None:
        super().__init__((source,), {**source.sizes, **sizes})

    def compute(self, *arrays: Array) -> Array:
        return lax.broadcast_in_dim(arrays[0], tuple(self.sizes.values()), range(arrays[0].ndim))

    def is_batched_over(self, name: str) -> bool:
        return True


def expand(term: Term, sizes: Sizes) -> Term:
    return term if all(name in term.sizes for name in sizes) else Expand(term, sizes)


def reciprocal(values: Array) -> Array:
    return 1 / values


def _subtract(left: Any, right: Any) -> Term:
    return add(left, _folded(-as_term(right), right))


class _Quotient(Binary):
    """A product with a reciprocal, computed by division: the reciprocal of a large number underflows."""

    def __init__(self, left: Any, right: Any) -> None:
        self.divisor = as_term(right)
        super().__init__(mul, as_term(left), _folded(self.divisor.map(reciprocal), right))

    def _inputs(self) -> Sequence[Term]:
        return self.operands[0], self.divisor

    def compute(self, *arrays: Array) -> Array:
        return jnp.divide(
            *(align(x, t.names, self.names) for x, t in zip(arrays, self._inputs(), strict=True))
        )

    def _with_operands(self, operands: Sequence[Term]) -> Any:
        return Binary(mul, *operands)


def _folded(term: Term, source: Any) -> Term:
    """A function of a plain number is a constant, and needs no adjoint rule."""
    return term if isinstance(source, Term) else as_term(term.evaluate())


BUILDERS.update({"+": add, "-": _subtract, "*": mul, "/": _Quotient, "|": or_, "&": and_})
BUILDERS.update(call=Binary, map=Map)
