"""Which pairs of operations are semirings, and which values belong to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array
from sumout.algebra import _monoids, ops
from sumout.algebra._monoids import Semiring
from sumout.algebra._names import listed
from sumout.algebra._pointwise import require_op
from sumout.algebra._term import Op, Tensor, Term, is_concrete


class Ring(NamedTuple):
    """A semiring with its operations on terms.

    `universal` says that its laws hold for all numbers, so that any sum of products may be reordered.
    """

    sum_op: Op
    prod_op: Op
    semiring: Semiring
    universal: bool = True

    def __repr__(self) -> str:
        return self.semiring.name


RINGS: dict[tuple[Op, Op], Ring] = {
    (ring.sum_op, ring.prod_op): ring
    for ring in (
        Ring(ops.add, ops.mul, _monoids.REAL),
        Ring(ops.logaddexp, ops.add, _monoids.LOG),
        Ring(ops.max, ops.add, _monoids.MAX),
        Ring(ops.min, ops.add, _monoids.MIN),
        Ring(ops.max, ops.mul, _monoids.MAX_MUL, universal=False),
        Ring(ops.or_, ops.and_, _monoids.BOOLEAN),
    )
}
REAL = RINGS[ops.add, ops.mul]


def ring_of(sum_op: Op, prod_op: Op, terms: Sequence[Term] = ()) -> Ring:
    """`terms` are named in the error if the pair is no semiring."""
    if (ring := RINGS.get((require_op(sum_op), require_op(prod_op)))) is not None:
        return ring
    subject = f", so it cannot be used on {terms[0]!r} (names: {listed(terms[0].names)})" if terms else ""
    raise ValueError(
        f"({sum_op}, {prod_op}) is not a semiring{subject}. The semirings are "
        f"{', '.join(map(repr, RINGS.values()))}, with the sum first; `register_semiring` adds others."
    )


def register_semiring(sum_op: Op, prod_op: Op, *, zero: float | None = None) -> None:
    """Declare that `prod_op` distributes over `sum_op`. The laws are tried on a few values.

    Args:
        sum_op: The sum.
        prod_op: The product, whose unit is the semiring's one.
        zero: The semiring's zero, if it is not the unit of `sum_op`.

    Raises:
        ValueError: If a law fails, or the pair is registered with another zero.

    Examples:
        >>> import jax.numpy as jnp, numpy as np
        >>> from sumout.algebra import Op, Tensor, register_semiring, sum_product
        >>> widest = Op("widest", jnp.maximum, -np.inf)
        >>> narrowest = Op("narrowest", jnp.minimum, np.inf)
        >>> register_semiring(widest, narrowest)
        >>> pipes = [Tensor([5.0, 2.0], "via"), Tensor([3.0, 9.0], "via")]
        >>> float(sum_product(widest, narrowest, pipes, "via").evaluate())
        3.0
    """
    zero = require_op(sum_op).unit if zero is None else zero
    semiring = Semiring(sum_op.monoid, require_op(prod_op).monoid, zero)
    if (known := RINGS.get((sum_op, prod_op))) is not None:
        if known.semiring.zero != zero:
            raise ValueError(f"{known} is already a semiring, with the zero {known.semiring.zero}.")
        return
    with jax.ensure_compile_time_eval():
        broken = _broken_law(semiring)
    if broken:
        raise ValueError(f"{semiring.name} is not a semiring: {broken}.")
    RINGS[sum_op, prod_op] = Ring(sum_op, prod_op, semiring, universal=False)


def _broken_law(semiring: Semiring) -> str | None:
    plus, times = semiring.plus.combine, semiring.times.combine
    zero, one, samples = (semiring.cast(dtypes.convert(x)) for x in (semiring.zero, semiring.one, [2, 3, 5]))
    a, b, c = jnp.meshgrid(samples, samples, samples)
    laws = {
        "the product does not distribute over the sum": (
            times(a, plus(b, c)),
            plus(times(a, b), times(a, c)),
        ),
        f"{semiring.zero} is not a unit of the sum": (plus(zero, one), one),
        f"{semiring.one} is not a unit of the product": (times(zero, one), zero),
        f"a product with {semiring.zero} is not {semiring.zero}": (times(zero, plus(one, one)), zero),
    }
    same = f"its zero and its one are both {semiring.zero}" if semiring.zero == semiring.one else None
    return next((law for law, sides in laws.items() if not np.allclose(*sides)), same)


class Nonnegative(Term):
    """A term as a member of (max, mul). Minus infinity, the maximum of nothing, is that semiring's zero."""

    def __init__(self, source: Term) -> None:
        super().__init__((source,), source.sizes)
        if isinstance(source, Tensor):
            self._refuse_negative(source.data)

    def compute(self, *arrays: Array) -> Array:
        self._refuse_negative(arrays[0])
        return _clamped(arrays[0])

    def _refuse_negative(self, values: Array) -> None:
        if is_concrete(values) and ((np.asarray(values) < 0) & (np.asarray(values) > -np.inf)).any():
            raise ValueError(
                f"(max, mul) is a semiring only on values that are not negative, but {self.operands[0]!r} "
                "has a negative entry. For log weights use (max, add)."
            )

    def is_batched_over(self, name: str) -> bool:
        return True

    def show(self, operands: Sequence[str]) -> str:
        return operands[0]


@jax.jit
def _clamped(values: Any) -> Array:
    values = dtypes.as_float(values)
    return jnp.where(values == -jnp.inf, 0, jnp.where(values < 0, jnp.nan, values))


def admitted(ring: Ring, term: Term) -> Term:
    """The term, checked if the semiring takes only some values."""
    return Nonnegative(term) if ring.semiring.nonnegative and not isinstance(term, Nonnegative) else term
