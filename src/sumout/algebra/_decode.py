"""The joint argmax and joint draws: the backward sweep, with one position in place of each adjoint.

Each sum chooses the states of its variables given those chosen above it, so the choices agree with one
another, ties included.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array, broadcast, usual_promotion
from sumout._base.semiring import finite_max
from sumout.algebra import ops
from sumout.algebra._assembly import Cat, Scatter
from sumout.algebra._chain_graph import ChainShape, decoded_path
from sumout.algebra._expression import Expression, is_native
from sumout.algebra._indexing import Substitution, index_tensor, positions, select
from sumout.algebra._kernels import common
from sumout.algebra._marginals import log_weight, require_possible, ring_with_weights
from sumout.algebra._markov import Chain, for_each
from sumout.algebra._monoids import LOG
from sumout.algebra._names import Fresh, Sizes, align, as_names
from sumout.algebra._pointwise import Binary, combine_all
from sumout.algebra._reduce import Contract, Reduce
from sumout.algebra._semirings import Ring
from sumout.algebra._states import Choice, States, pointwise
from sumout.algebra._term import Op, Tensor, Term, as_term, is_concrete
from sumout.errors import AxisError

_SELECTIVE = (ops.max, ops.min, ops.or_)


def argmax(sum_op: Op, prod_op: Op, expr: Term) -> States:
    """States of all the summed variables that reach the value of `expr` together.

    Args:
        sum_op: The sum that `expr` was built with: `ops.max`, `ops.min` or `ops.or_`.
        prod_op: The semiring's product.
        expr: The root.

    Returns:
        A mapping from each summed name to a term of integers, along its plates, steps and the root's names.

    Raises:
        ValueError: For any other sum.
        ImpossibleModelError: If no state is possible. Under `jit` the states are then -1.

    Examples:
        >>> from sumout.algebra import Tensor, argmax, ops
        >>> scores = Tensor([[1.0, 5.0], [3.0, 2.0]], ("a", "b"))
        >>> best = argmax(ops.max, ops.add, scores.reduce(ops.max))
        >>> int(best["a"].evaluate()), int(best["b"].evaluate())
        (0, 1)
    """
    ring = ring_with_weights(sum_op, prod_op, expr := as_term(expr))
    if sum_op not in _SELECTIVE:
        raise ValueError(
            f"No single state reaches a sum in {ring}. For the most probable one, build {expr!r} with "
            f"`ops.max` in place of `ops.{sum_op}`."
        )
    return _Decoder(ring, expr, None, {}).run()


def sample(sum_op: Op, prod_op: Op, expr: Term, key: Array, sample_sizes: Sizes | None = None) -> States:
    """Joint draws of all the summed variables, in (logaddexp, add) or (add, mul).

    Args:
        sum_op: The sum that `expr` was built with.
        prod_op: The semiring's product.
        expr: The root.
        key: A JAX random key.
        sample_sizes: The name and size of each axis of independent draws.

    Returns:
        States like those of `argmax`, which also have the names in `sample_sizes`.

    Raises:
        ValueError: In any other semiring.
        AxisError: If `expr` has a name of `sample_sizes`.
        ImpossibleModelError: If no state is possible. Under `jit` the states are then -1.

    Examples:
        >>> import jax
        >>> from sumout.algebra import Tensor, ops, sample
        >>> total = Tensor([0.0, 2.0, 0.0], "z").reduce(ops.add)
        >>> draws = sample(ops.add, ops.mul, total, jax.random.key(0), {"draw": 3})
        >>> draws["z"].evaluate("draw").tolist()
        [1, 1, 1]
    """
    ring = ring_with_weights(sum_op, prod_op, expr := as_term(expr))
    if sum_op in _SELECTIVE:
        raise ValueError(f"{ring} has no distribution to draw from. Build {expr!r} with `ops.logaddexp`.")
    if not isinstance(sample_sizes, Mapping | None):
        raise TypeError(f'`sample_sizes` must be like {{"draw": 100}}, but is {sample_sizes!r}.')
    sizes = {name: operator.index((sample_sizes or {})[name]) for name in as_names(sample_sizes or ())}
    for name, size in sizes.items():
        if name in expr.sizes or size < 0:
            raise AxisError(
                f"The sample axis {name!r} needs a name that {expr!r} lacks, and a size of 0 or more."
            )
    return _Decoder(ring, expr, dtypes.require_key(key), sizes).run()


class _Visit(NamedTuple):
    """The position at which a term is read, and whether it is read at all, for each independent copy.

    The `copies` are the sample axes, the root's names and the enclosing plates.
    """

    at: Mapping[str, Tensor]
    copies: Sizes
    active: Tensor

    def moved(self, at: Mapping[str, Tensor]) -> "_Visit":
        return self._replace(at={**self.at, **at})

    def only_if(self, condition: Term) -> "_Visit":
        return self._replace(active=_settled(self.active & condition))

    def in_plates(self, sizes: Sizes) -> "_Visit":
        axes = {name: Fresh(name) for name in sizes}
        visit = self._replace(copies={**self.copies, **{axes[name]: n for name, n in sizes.items()}})
        return visit.moved({name: positions(axes[name], n) for name, n in sizes.items()})


class _Decoder:
    """Walks from the root down, choosing states at each sum: by a draw, or without a `key` the best."""

    def __init__(self, ring: Ring, root: Term, key: Array | None, sample_sizes: Sizes) -> None:
        self.ring, self.key, self.sample_sizes = ring, key, sample_sizes
        self.expression = Expression(ring, root, foreign_as_data=True)
        self.choices: dict[Term, dict[str, Choice | None]] = {}
        self.valid: Array = True
        self.graph: dict[Term, Sequence[Term]] = {}  # The terms with a sum at or beneath them.
        for term, below in self.expression.computed.items():
            if is_native(ring, term) and (self._summed(term) or any(other in self.graph for other in below)):
                self.graph[term] = below

    def _summed(self, term: Term) -> Sequence[str]:
        if isinstance(term, Chain):
            return term.steps.previous + term.steps.current
        if isinstance(term, Contract) or (isinstance(term, Reduce | Scatter) and term.op is self.ring.sum_op):
            return term.over
        return term.declared if isinstance(term, Substitution) else ()

    @usual_promotion()
    def run(self) -> States:
        root = self.expression.root
        if root not in self.graph:
            raise ValueError(
                f"{root!r} sums over no variable in {self.ring}, so there are no states to find."
            )
        first = _Visit({}, {}, Tensor(True)).in_plates({**self.sample_sizes, **root.sizes})
        first = first._replace(active=_settled(select(require_possible(self.ring, root), first.at)))
        inbox: dict[Term, list[_Visit | None]] = {root: [first]}
        for term, below in reversed(self.graph.items()):
            visit = self._merged(term, inbox.pop(term))
            visits: Sequence[_Visit | None] = [visit] * len(below)
            if below is term.operands and visit is not None:
                visits = self._descend(term, visit._replace(at={name: visit.at[name] for name in term.names}))
            elif below is term.operands:
                self.choices[term] = dict.fromkeys(self._summed(term))
            for other, next_visit in zip(below, visits, strict=True):
                if other in self.graph:
                    inbox.setdefault(other, []).append(next_visit)
        if is_concrete(self.valid) and not self.valid:
            raise ValueError(f"A weight in {root!r} is NaN or negative, so there is no posterior.")
        return States(self.expression, self.choices, self.valid)

    def _merged(self, term: Term, arrived: Sequence[_Visit | None]) -> _Visit | None:
        """One visit from those that exclude one another. None if several can happen at once."""
        visits = [visit for visit in arrived if visit is not None]
        if len(arrived) == 1:
            return arrived[0]
        if len(visits) < len(arrived) or term in self._multiplied_by_itself:
            return None
        merged, *others = visits
        for other in others:
            if other.copies != merged.copies:
                return None
            at = {n: pointwise(jnp.where, other.active, other.at[n], merged.at[n]) for n in term.names}
            merged = merged._replace(at=at, active=_settled(merged.active | other.active))
        return merged

    @cached_property
    def _multiplied_by_itself(self) -> set[Term]:
        """The shared terms that two operands of one product both reach."""
        uses = Counter(other for below in self.graph.values() for other in below if other in self.graph)
        bit = {term: i for i, term in enumerate(term for term, count in uses.items() if count > 1)}
        reached: dict[Term, int] = {}
        twice = 0
        for term, below in self.graph.items():
            is_choice = isinstance(term, Cat) or (isinstance(term, Binary) and term.op is self.ring.sum_op)
            bits = 0
            for other in filter(self.graph.__contains__, below):
                uses[other] -= 1
                more = reached[other] if uses[other] else reached.pop(other)
                twice, bits = twice if is_choice else twice | (bits & more), bits | more
            reached[term] = bits | (1 << bit[term]) if term in bit else bits
        return {term for term, i in bit.items() if twice >> i & 1}

    def _descend(self, term: Term, visit: _Visit) -> Sequence[_Visit]:
        ring, source = self.ring, term.operands[0]
        if isinstance(term, Chain):
            return self._chain(term, visit)
        if isinstance(term, Scatter):
            return [self._scatter(term, visit)]
        if isinstance(term, Cat):
            return list(_parts(term, visit))
        if isinstance(term, Substitution):
            at = {
                name: _read(index_tensor(source, name, index), visit) for name, index in term.indices.items()
            }
            self._record(term, visit, {name: at[name] for name in term.declared})
            return [visit.moved(at)]
        if isinstance(term, Reduce) and term.op is ring.prod_op:
            return [visit.in_plates({name: source.sizes[name] for name in term.over})]
        if isinstance(term, Reduce | Contract) and term.over:
            scores = combine_all(ops.add, [self._scores(operand, visit) for operand in term.operands])
            visit = visit.moved(self._record(term, visit, self._choose(scores, term.over, visit)))
        elif isinstance(term, Binary) and term.op is ring.sum_op:
            side = Fresh("side")
            scores = Cat(side, [self._scores(operand, visit) for operand in term.operands])
            second = self._choose(scores, [side], visit)[side]
            return [visit.only_if(~second), visit.only_if(second)]
        return [visit] * len(term.operands)

    def _scores(self, term: Term, visit: _Visit) -> Term:
        return log_weight(self.ring, select(term, visit.at).map(_at_least_single))

    def _next_key(self) -> Array | None:
        if self.key is None:
            return None
        self.key, key = jax.random.split(self.key)
        return key

    def _choose(self, scores: Term, names: Sequence[str], visit: _Visit) -> dict[str, Tensor]:
        """One joint state of `names` for each copy, from log weights."""
        shape, copies = [scores.sizes[name] for name in names], list(visit.copies)
        if 0 in shape:
            return dict.fromkeys(names, Tensor._of(np.zeros(tuple(visit.copies.values()), int), copies))
        values = align(scores.evaluate(*scores.names), scores.names, [*copies, *names])
        values = values.reshape(*values.shape[: len(copies)], math.prod(shape))
        self.valid &= ~jnp.isnan(values).any()
        if self.key is not None:
            values = values - finite_max(values, -1)  # Noise added to a large log weight is rounded away.
        values, key = broadcast(values, (*visit.copies.values(), math.prod(shape))), self._next_key()
        flat = values.argmax(-1) if key is None else jax.random.categorical(key, values)
        states = jnp.unravel_index(flat, shape)
        return {name: Tensor._of(state, copies) for name, state in zip(names, states, strict=True)}

    def _record(self, term: Term, visit: _Visit, states: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, state in states.items():
            self.choices.setdefault(term, {})[name] = Choice(state, visit.active)
        return states

    def _scatter(self, term: Scatter, visit: _Visit) -> _Visit:
        source, over = term.operands[0], {name: term.grid[name] for name in term.over}
        targets, visit = visit.at, visit._replace(at={n: visit.at[n] for n in term.paired | term.rest})
        if term.op is self.ring.prod_op:
            visit = visit.in_plates(over)
        hits = (
            pointwise(jnp.equal, select(index, visit.at), targets[n]) for n, index in term.indices.items()
        )
        hit = combine_all(ops.and_, list(hits))
        if term.op is self.ring.sum_op and over:
            scores = pointwise(jnp.where, hit, self._scores(source, visit), -math.inf)
            visit = visit.moved(self._record(term, visit, self._choose(scores, term.over, visit)))
        return visit.only_if(select(hit, visit.at))

    def _chain(self, term: Chain, visit: _Visit) -> Sequence[_Visit]:
        steps, copies = term.steps, list(visit.copies)
        inside = visit._replace(at={name: visit.at[name] for name in term.batch})
        ends = [
            _pinned(steps.sizes(state), visit) if end is None else self._scores(end, inside)
            for end, state in zip(term.ends, (steps.previous, steps.current), strict=True)
        ]
        tables = [*ends, *(self._scores(factor, inside) for factor in term.factors)]
        arrays = [table.evaluate(*table.names) for table in tables]
        for values in arrays:
            self.valid &= ~jnp.isnan(values).any()
        shape, key = tuple(visit.copies.values()), self._next_key()
        # Keys, or placeholders for them, carry every axis of copies.
        keys = jnp.zeros(shape) if key is None else jax.random.split(key, shape)
        cores = [(), steps.previous, steps.current, *[steps.names] * len(term.factors)]
        terms = [Tensor._of(keys, copies), *tables]
        path = for_each(copies, _path, steps.shape, terms, cores, [keys, *arrays])

        along = inside.in_plates({steps.time: steps.shape.length})
        states, first, last = {}, {}, {}
        for i, (previous, current) in enumerate(steps.advance.items()):
            states[previous] = Tensor._of(path[..., i, :-1], list(along.copies))
            states[current] = Tensor._of(path[..., i, 1:], list(along.copies))
            first[previous], last[current] = (Tensor._of(path[..., i, t], copies) for t in (0, -1))
        self.choices[term] = {name: Choice(s, visit.active, visit.at.get(name)) for name, s in states.items()}
        return [
            along.moved(states),
            *[inside.moved(first)] * term.has_start,
            *[inside.moved(last)] * term.has_end,
        ]


def _at_least_single(values: Array) -> Array:
    """Random numbers in half precision are too coarse to draw with."""
    return values.astype(dtypes.for_sums(values)) if dtypes.is_floating(values.dtype) else values


def _path(shape: ChainShape, key: Array, *tables: Array) -> Array:
    return decoded_path(shape, key if dtypes.is_key(key.dtype) else None, *common(LOG, *tables))


def _pinned(sizes: Sizes, visit: _Visit) -> Term:
    """Log weights that allow only the state at which an open end of a chain is read."""
    hit = combine_all(
        ops.and_, [pointwise(jnp.equal, positions(n, k), visit.at[n]) for n, k in sizes.items()]
    )
    return pointwise(jnp.where, hit, 0.0, -math.inf)


def _parts(term: Cat, visit: _Visit) -> Iterator[_Visit]:
    start = 0
    for length in term.lengths:
        local = _settled(visit.at[term.name] + -start)
        inside = pointwise(jnp.clip, local, 0, max(length - 1, 0))
        hit = pointwise(jnp.equal, local, inside) & (length > 0)
        yield visit.moved({term.name: inside}).only_if(hit)
        start += length


def _read(index: Tensor, visit: _Visit) -> Tensor:
    return _settled(select(index, visit.at))


def _settled(term: Term) -> Tensor:
    return Tensor._of(term.evaluate(*term.names), term.names)
