"""Normalised marginals: each term times its adjoint, over the root."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array
from sumout._base.semiring import finite_max
from sumout.algebra import ops
from sumout.algebra._adjoint import Adjoints, keys_for
from sumout.algebra._assembly import Cat, Scatter
from sumout.algebra._expression import Expression
from sumout.algebra._indexing import Substitution, select
from sumout.algebra._markov import Chain, StepMarginals
from sumout.algebra._monoids import LOG, Semiring
from sumout.algebra._names import Layout, layout, listed
from sumout.algebra._pointwise import Binary, Expand, combine_all, expand
from sumout.algebra._reduce import Contract, Reduce, sum_over
from sumout.algebra._rules import pull_back, repeated_for
from sumout.algebra._semirings import Ring, admitted, ring_of
from sumout.algebra._term import Op, Tensor, Term, as_term, is_concrete
from sumout.errors import ImpossibleModelError

# A contraction's joint table is built, and normalised on its own, up to this size.
_MAX_JOINT = 2**16


def marginals(
    sum_op: Op, prod_op: Op, expr: Term, *, targets: Iterable[Term] | None = None
) -> Mapping[Term, Term]:
    """For each term, the share of the total that passes through each of its entries.

    For a factor in (logaddexp, add) or (add, mul) that is the posterior probability of its variables. With
    a maximum or minimum it is the best weight through the entry over the best of all. A term made with
    other operations, such as a normaliser, counts as data.

    Args:
        sum_op: The sum that `expr` was built with.
        prod_op: The semiring's product.
        expr: The root.
        targets: The terms to give shares for, if not all.

    Returns:
        A mapping from each term to its shares, which have its names and the root's.

    Raises:
        ValueError: If the operations are not one of the six built-in semirings.
        ImpossibleModelError: If no state is possible. Under `jit` the shares are then NaN.

    Examples:
        >>> from sumout.algebra import Tensor, marginals, ops
        >>> weights = Tensor([1.0, 3.0], "z")
        >>> marginals(ops.add, ops.mul, weights.reduce(ops.add))[weights].evaluate("z").tolist()
        [0.25, 0.75]
    """
    ring = ring_with_weights(sum_op, prod_op, expr := as_term(expr))
    expression = Expression(ring, expr, foreign_as_data=True)
    keys, root = keys_for(expression, targets), expression.root
    possible = require_possible(ring, root)

    if prod_op is ops.add:
        seed = Tensor._of(jnp.where(possible.data, 0.0, jnp.nan), root.names) + expression.constant(0.0)
        return Adjoints(expression, _shares, seed, keys, present=lambda _, share: _weight(ring, share))
    seed = expression.constant(True) if prod_op is ops.and_ else expression.constant(1.0) / root
    return Adjoints(
        expression,
        pull_back,
        seed,
        keys,
        present=lambda term, adjoint: 1.0 * prod_op(admitted(ring, term), adjoint),
    )


def ring_with_weights(sum_op: Op, prod_op: Op, root: Term) -> Ring:
    ring = ring_of(sum_op, prod_op, [root])
    if ring.semiring.to_log is None:
        raise ValueError(
            f"The values of {ring} are not weights, so {root!r} has no posterior. Use `adjoint`."
        )
    return ring


def log_weight(ring: Ring, term: Term) -> Term:
    return term.map(ring.semiring.to_log)  # type: ignore[arg-type]


def require_possible(ring: Ring, root: Term) -> Tensor:
    """Where the root has a positive, finite weight. Known values must have one everywhere."""
    weights = log_weight(ring, root).evaluate(*root.names)
    if is_concrete(weights) and not np.isfinite(known := np.asarray(weights)).all():
        first = tuple(np.argwhere(~np.isfinite(known))[0].tolist())
        place = f" at {listed(root.names)} = {first}" if first else ""
        if known[first] == -np.inf:
            raise ImpossibleModelError(
                f"Every joint state of {root!r} is impossible{place}, so there is no posterior. Look for "
                "factors that rule each other out."
                + " If a product has underflowed, work with log weights."
                * (ring.prod_op is ops.mul)
            )
        raise ValueError(
            f"The total of {root!r} is NaN, infinite or negative{place}, so there is no posterior."
        )
    return Tensor._of(jnp.isfinite(weights), root.names)


def _weight(ring: Ring, share: Term) -> Term:
    return log_weight(ring, share).map(jnp.exp)


def _shares(ring: Ring, term: Term, share: Term) -> Sequence[Term]:
    """From a term's log marginals, those of its operands.

    Adjoints would need a large total to be subtracted from them, which is inaccurate in float32.
    """
    if isinstance(term, Substitution | Cat | Expand):
        return pull_back(ring, term, share)
    if isinstance(term, Binary | Reduce | Scatter) and term.op is ring.prod_op:
        if isinstance(term, Binary):
            return [repeated_for(operand, term, share) for operand in term.operands]
        return [select(share, term.indices) if isinstance(term, Scatter) else share]
    if isinstance(term, Chain) and term.suits_executor:
        return _chain_shares(term, share)
    if isinstance(term, Reduce | Contract):
        joint = combine_all(ops.add, term.operands)
        if joint.entries <= max(_MAX_JOINT, *(operand.entries for operand in term.operands)):
            return [share + _Conditional(ring, joint, term.over)] * len(term.operands)
    adjoints = pull_back(ring, term, share + _inverse(ring, term))
    return [operand + adjoint for operand, adjoint in zip(term.operands, adjoints, strict=True)]


def _chain_shares(chain: Chain, share: Term) -> Sequence[Term]:
    ring, steps = chain.ring, chain.steps
    share = select(expand(share, chain.sizes), chain.origin)
    end = chain.ends[1]
    if end is None:
        # Close the chain with the weights that give its last state the share that it has.
        end = share + _inverse(ring, select(chain, chain.origin))
        share = sum_over(ring, share, steps.current)
    pairs = share + StepMarginals(Chain(ring, chain.trans, steps, chain.start, end))
    first, last = (select(pairs, {steps.time: t}) for t in (0, steps.shape.length - 1))
    return [pairs, *[first] * chain.has_start, *[last] * chain.has_end]


class _Conditional(Term):
    """Log weights, normalised along the axes `over`."""

    def __init__(self, ring: Ring, source: Term, over: Sequence[str]) -> None:
        self.semiring, self.axes = ring.semiring, layout(over, source.names)
        super().__init__((source,), source.sizes)

    def compute(self, *arrays: Array) -> Array:
        return _normalised(self.semiring, self.axes, arrays[0])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _normalised(semiring: Semiring, axes: Layout, values: Array) -> Array:
    values = semiring.cast(values)
    values -= finite_max(values, axes) if semiring is LOG else 0
    return values + jnp.expand_dims(_negated(semiring, semiring.sum(values, axes)), axes)


def _inverse(ring: Ring, term: Term) -> Term:
    return term.map(functools.partial(_negated, ring.semiring))


def _negated(semiring: Semiring, values: Array) -> Array:
    """An entry that is the semiring's zero has no share to pass on, and stays zero."""
    values = semiring.cast(values)
    return jnp.where(values == semiring.zero, semiring.zero, -values)
