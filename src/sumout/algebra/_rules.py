"""Adjoint rules: from a term's adjoint, what each of its operands receives."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array
from sumout.algebra._assembly import Cat, OthersInSegment, Scatter
from sumout.algebra._indexing import Index, Substitution, index_tensor, positions, select
from sumout.algebra._leave_two_out import leave_two_out
from sumout.algebra._markov import Chain, Messages
from sumout.algebra._names import Sizes, listed, without
from sumout.algebra._pointwise import Binary, Expand, Map, expand
from sumout.algebra._reduce import Contract, LeaveOneOut, Reduce
from sumout.algebra._semirings import REAL, Nonnegative, Ring
from sumout.algebra._term import Op, Tensor, Term, as_term, joint_sizes
from sumout.errors import MissingRuleError

type Rule = Callable[[Op, Op, Any, Term], Sequence[Term]]

_USER_RULES: dict[type | Op, list[Rule]] = {}


def register_rule(kind: type[Term] | Op) -> Callable[[Rule], Rule]:
    """Decorate `rule(sum_op, prod_op, term, adjoint)`, for a subclass of `Term` or for an `Op`.

    An operation's rule serves both `op(left, right)` and `source.reduce(op, names)`.

    The rule returns a term for each of `term.operands`: the adjoint times the derivative by that operand.
    The sweep sums the result over those of `term`'s names that the operand lacks. `adjoint` may have
    further names, which the results must keep. For a semiring that it does not cover, the rule returns
    `NotImplemented`.

    Raises:
        TypeError: If `kind` is neither.

    Examples:
        >>> from sumout.algebra import Tensor, Term, adjoint, ops, register_rule
        >>> class Twice(Term):
        ...     def compute(self, values):
        ...         return 2 * values
        >>> @register_rule(Twice)
        ... def rule(sum_op, prod_op, term, adjoint):
        ...     return [2 * adjoint] if sum_op is ops.add else NotImplemented
        >>> x = Tensor([1.0, 5.0], "i")
        >>> adjoint(ops.add, ops.mul, Twice([x], x.sizes).reduce(ops.add))[x].evaluate("i").tolist()
        [2.0, 2.0]
    """
    if not (isinstance(kind, Op) or (isinstance(kind, type) and issubclass(kind, Term))):
        raise TypeError(f"A rule is registered for a subclass of Term or for an Op, but got {kind!r}.")

    def register(rule: Rule) -> Rule:
        _USER_RULES.setdefault(kind, []).insert(0, rule)
        return rule

    return register


def user_rules(term: Term) -> list[Rule]:
    """The most specific first, and of those the newest."""
    kinds = [term.op] if isinstance(term, Binary | Reduce) else type(term).__mro__
    return [rule for kind in kinds for rule in _USER_RULES.get(kind, ())]


def pull_back(ring: Ring, term: Term, adjoint: Term) -> Sequence[Term]:
    """A term for each operand. Like `adjoint`, each may lack names along which it is constant."""
    returned = _built_in(term, ring, adjoint)
    if returned is not NotImplemented:
        return returned
    for rule in user_rules(term):
        returned = rule(ring.sum_op, ring.prod_op, term, full := expand(adjoint, term.sizes))
        if returned is not NotImplemented:
            return _checked(returned, rule, term, full)
    what = f"`{term.op}`" if isinstance(term, Binary | Reduce | Scatter) else f"`{type(term).__name__}`"
    raise MissingRuleError(
        f"There is no adjoint rule for {what} in the semiring {ring}, which {term!r} needs. If that term is "
        "only data, evaluate it into a Tensor or leave it out of `targets`; otherwise use `register_rule`."
    )


def _checked(returned: Any, rule: Rule, term: Term, adjoint: Term) -> Sequence[Term]:
    subject = f"The rule `{getattr(rule, '__name__', rule)}` for {term!r}"
    if not isinstance(returned, list | tuple) or len(returned) != len(term.operands):
        raise TypeError(
            f"{subject} must return a list of {len(term.operands)} terms, but returned {returned!r}."
        )
    results = [as_term(result) for result in returned]
    for result, operand in zip(results, term.operands, strict=True):
        joint_sizes([result, operand])
        if stray := without(result.sizes, [*operand.names, *adjoint.names]):
            raise ValueError(
                f"{subject} returned the names {listed(stray)}, which {operand!r} does not have."
            )
    return [
        expand(r, without(term.sizes, o.names)) if isinstance(term, Binary) else r
        for r, o in zip(results, term.operands, strict=True)
    ]


def repeated_for(operand: Term, term: Term, result: Term) -> Term:
    """An operand that is broadcast receives the result once for each copy."""
    if len(operand.names) == len(term.names):
        return result
    return expand(result, without(term.sizes, operand.names))


@functools.singledispatch
def _built_in(term: Term, ring: Ring, adjoint: Term) -> Sequence[Term]:
    return NotImplemented


@_built_in.register
def _binary(term: Binary, ring: Ring, adjoint: Term) -> Sequence[Term]:
    if term.op is ring.prod_op:
        return _product(term, ring, adjoint)
    if term.op is ring.sum_op:
        return [repeated_for(operand, term, adjoint) for operand in term.operands]
    return NotImplemented


@_built_in.register
def _contract(term: Contract, ring: Ring, adjoint: Term) -> Sequence[Term]:
    return _product(term, ring, adjoint) if term.ring is ring else NotImplemented


def _product(term: Term, ring: Ring, adjoint: Term) -> Sequence[Term]:
    return [Binary(ring.prod_op, adjoint, other) for other in reversed(term.operands)]


@_built_in.register
def _reduce(term: Reduce, ring: Ring, adjoint: Term) -> Sequence[Term]:
    if term.op is ring.prod_op:
        return [Binary(term.op, adjoint, LeaveOneOut(term.op, term.operands[0], term.over))]
    return [adjoint] if term.op is ring.sum_op else NotImplemented


@_built_in.register
def _expand(term: Expand, ring: Ring, adjoint: Term) -> Sequence[Term]:
    return [repeated_for(term.operands[0], term, adjoint)]


@_built_in.register
def _nonnegative(term: Nonnegative, ring: Ring, adjoint: Term) -> Sequence[Term]:
    return [adjoint]


@_built_in.register
def _map(term: Map, ring: Ring, adjoint: Term) -> Sequence[Term]:
    def derivative(values: Array) -> Array:
        values = dtypes.as_float(values)
        return jax.jvp(lambda x: dtypes.as_float(term.function(x)), (values,), (jnp.ones_like(values),))[1]

    return [adjoint * term.operands[0].map(derivative)] if ring is REAL else NotImplemented


@_built_in.register
def _cat(term: Cat, ring: Ring, adjoint: Term) -> Sequence[Term]:
    results, start = [], 0
    for part, length in zip(term.operands, term.lengths, strict=True):
        piece = select(
            adjoint, {term.name: range(start, start + length) if term.name in part.sizes else start}
        )
        results.append(expand(piece, without(term.sizes, [term.name, *part.names])))
        start += length
    return results


@_built_in.register
def _substitution(term: Substitution, ring: Ring, adjoint: Term) -> Sequence[Term]:
    source = term.operands[0]
    uses = [*(index for index in map(term.index_for, source.names) if isinstance(index, str))]
    uses += [name for name, index in term.indices.items() if isinstance(index, range)]
    uses += [name for index in term.indices.values() if isinstance(index, Tensor) for name in index.names]
    renamed = {new: old for old, new in term.indices.items() if isinstance(new, str) and uses.count(new) == 1}
    if len(renamed) == len(term.indices):
        return [select(adjoint, renamed)]
    indices = {name: index_tensor(source, name, index) for name, index in term.indices.items()}
    over = list(without(term.sizes, without(source.sizes, term.indices)))
    return [scatter_sum(ring, adjoint, indices, source.sizes, over)]


def scatter_sum(
    ring: Ring, source: Term, indices: Mapping[str, Tensor], sizes: Sizes, over: Sequence[str]
) -> Term:
    if isinstance(source, Diagonal):
        # One scatter does both, and the diagonal's square is never built.
        indices, sizes = {**indices, **source.indices}, {**source.sizes, **sizes}
        source = source.operands[0]
    source = expand(source, joint_sizes(indices.values()))
    return Scatter(ring.sum_op, source, indices, sizes, over, ring.semiring.zero)


class Diagonal(Scatter):
    """The source where each axis equals its copy, a new axis, and zero elsewhere."""

    def __init__(self, ring: Ring, source: Term, copies: Mapping[str, str], sizes: Sizes) -> None:
        indices = {copy: positions(name, sizes[name]) for name, copy in copies.items()}
        source = expand(source, {name: sizes[name] for name in copies})
        new = {copy: sizes[name] for name, copy in copies.items()}
        super().__init__(ring.sum_op, source, indices, new, (), ring.semiring.zero)


@_built_in.register
def _scatter(term: Scatter, ring: Ring, adjoint: Term) -> Sequence[Term]:
    if term.op is ring.prod_op:
        return [Binary(term.op, select(adjoint, term.indices), OthersInSegment(term))]
    return [select(adjoint, term.indices)] if term.op is ring.sum_op else NotImplemented


@_built_in.register
def _chain(term: Chain, ring: Ring, adjoint: Term) -> Sequence[Term]:
    if term.ring is not ring:
        return NotImplemented
    (time, _, _, (length, _)), times, end = term.steps, ring.prod_op, term.ends[1]
    adjoint = select(expand(adjoint, term.batch), term.origin)
    forward = Messages(term, term.start, reverse=False)
    backward = Messages(term, adjoint if end is None else times(adjoint, end), reverse=True)
    results = [_around_each_step(forward, backward)]
    first: dict[str, Index] = {time: 0, **term.steps.retreat}
    last: dict[str, Index] = {time: length, **term.steps.advance}
    if term.has_start:
        results.append(select(backward, first))
    if term.has_end:
        results.append(times(adjoint, select(forward, last)))
    return results


def _around_each_step(forward: Messages, backward: Messages) -> Term:
    time, _, _, (length, _) = forward.chain.steps
    before, after = select(forward, {time: range(length)}), select(backward, {time: range(1, length + 1)})
    return forward.chain.ring.prod_op(before, after)


@_built_in.register
def _messages(term: Messages, ring: Ring, adjoint: Term) -> Sequence[Term]:
    if term.chain.ring is not ring:
        return NotImplemented
    steps = term.chain.steps
    there, back = (steps.retreat, steps.advance) if term.reverse else (steps.advance, steps.retreat)
    sources = select(expand(adjoint, {steps.time: steps.shape.length + 1}), there)
    opposite = Messages(term.chain, sources, not term.reverse)
    entry: dict[str, Index] = {} if term.accumulates else {steps.time: steps.shape.length * term.reverse}
    forward, backward = (opposite, term) if term.reverse else (term, opposite)
    return [select(opposite, {**entry, **back}), _around_each_step(forward, backward)]


@_built_in.register
def _leave_one_out(term: LeaveOneOut, ring: Ring, adjoint: Term) -> Sequence[Term]:
    if term.op is not ring.prod_op:
        return NotImplemented
    grid = {name: term.sizes[name] for name in term.over}
    return [leave_two_out(ring, term.operands[0], adjoint, grid, np.zeros(math.prod(grid.values()), int))]


@_built_in.register
def _others_in_segment(term: OthersInSegment, ring: Ring, adjoint: Term) -> Sequence[Term]:
    if (scatter := term.scatter).op is not ring.prod_op:
        return NotImplemented
    return [leave_two_out(ring, term.operands[0], adjoint, scatter.grid, scatter.segments())]
