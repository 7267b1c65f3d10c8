"""Adjoints: the derivative of a root, in its semiring, by every term beneath it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from sumout.algebra._expression import Expression
from sumout.algebra._names import Names, as_names, listed
from sumout.algebra._pointwise import combine_all, expand
from sumout.algebra._rules import pull_back
from sumout.algebra._semirings import ring_of
from sumout.algebra._sweep import Graph, MessagesByScope, PullBack, Sweep
from sumout.algebra._term import RECORDINGS, Op, Tensor, Term, as_term, as_terms, on_behalf_of
from sumout.errors import AxisError


class Adjoints(Mapping[Term, Term]):
    """A lazy mapping from each of the `keys` to the message that a backward sweep from `seed` brings it.

    `present(term, message)` turns that message into the result.
    """

    def __init__(
        self,
        expression: Expression,
        pull: PullBack,
        seed: Term,
        keys: Iterable[Term],
        batch_vars: Sequence[str] = (),
        present: Callable[[Term, Term], Term] = lambda term, arrived: arrived,
    ) -> None:
        self._expression, self._seed, self._present = expression, seed, present
        self._results: dict[Term, Term | None] = dict.fromkeys(keys)
        root = expression.root
        targets = {version for key in self._results for version in expression.versions(key)}
        self._wanted = _above(expression.computed, _above(expression.written, targets))
        self._sweep = Sweep(expression.ring, pull, list(dict.fromkeys([*root.names, *batch_vars])))
        with on_behalf_of(seed):
            start = {root: self._sweep.start(root, seed)}
            self._messages = self._sweep.run(expression.computed, self._wanted, start)

    @cached_property
    def _messages_as_written(self) -> dict[Term, MessagesByScope]:
        """The terms that a contraction bypasses are swept only if one of them is asked for."""
        expression = self._expression
        known = {term: arrived for term, arrived in self._messages.items() if term not in expression.bypassed}
        return self._sweep.run(expression.written, self._wanted, known)

    def __getitem__(self, term: Term) -> Term:
        if term not in self._results:
            self._expression.require_visible(term)
            raise KeyError(
                f"{term!r} is not in the expression, or not among the targets. Terms compare by identity: "
                "keep the term that went into the expression, and do not build it again."
            )
        if (result := self._results[term]) is None:
            with on_behalf_of(self._seed):
                result = self._results[term] = self._build(term)
        return result

    def _build(self, term: Term) -> Term:
        expression, ring = self._expression, self._expression.ring
        if not (versions := expression.versions(term)):
            zero = expression.constant(ring.semiring.zero)
            return self._present(term, expand(zero, {**expression.root.sizes, **term.sizes}))
        messages = (
            self._messages_as_written if v in expression.bypassed else self._messages for v in versions
        )
        parts = [self._sweep.finish(v, arrived[v]) for v, arrived in zip(versions, messages, strict=True)]
        return self._present(versions[0], combine_all(ring.sum_op, parts))

    def __contains__(self, term: object) -> bool:
        return term in self._results

    def __iter__(self) -> Iterator[Term]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return f"<a term for each of {len(self):,} terms beneath {self._expression.root!r}>"


def _above(graph: Graph, terms: set[Term]) -> set[Term]:
    """Add to `terms` every term of a bottom-up graph that has one of them beneath it."""
    for term, below in graph.items():
        if term not in terms and not terms.isdisjoint(below):
            terms.add(term)
    return terms


def keys_for(
    expression: Expression, targets: Iterable[Term] | None, unused: Sequence[Term] = ()
) -> list[Term]:
    """The targets, or all terms. Only a leaf or a recorded term may lie outside the expression."""
    if targets is None:
        return [*expression.given, *unused]
    keys, recorded = as_terms(targets, "targets"), set(unused)
    for key in keys:
        expression.require_visible(key)
        if not (key in expression.given or key in recorded or isinstance(key, Tensor)):
            raise ValueError(
                f"The target {key!r} is not in {expression.root!r}. Terms compare by identity: keep the term "
                "that went into the expression, and do not build it again."
            )
    return keys


def _differentiate(
    sum_op: Op,
    prod_op: Op,
    root: Term,
    targets: Iterable[Term] | None,
    batch_vars: Names,
    unused: Sequence[Term],
) -> tuple[Term, Adjoints]:
    root, batch = as_term(root), as_names(batch_vars)
    ring = ring_of(sum_op, prod_op, [root])
    expression = Expression(ring, root, frozenset(batch))
    if batch and (unknown := set(batch).difference(*(term.names for term in expression.given))):
        raise AxisError(f"No term in {root!r} has the batch variable {listed(sorted(unknown))}.")
    seed, keys = expression.constant(ring.semiring.one), keys_for(expression, targets, unused)
    return expression.root, Adjoints(expression, pull_back, seed, keys, batch)


def forward_backward(
    sum_op: Op, prod_op: Op, expr: Term, *, batch_vars: Names = (), targets: Iterable[Term] | None = None
) -> tuple[Term, Mapping[Term, Term]]:
    """The value of `expr`, and its formal derivative by each leaf and inner term.

    Args:
        sum_op: The semiring's sum.
        prod_op: The semiring's product.
        expr: The root.
        batch_vars: Names that the expression reduces, but that adjoints beneath the reduction keep.
        targets: The terms to differentiate by, if not all. Only the terms above them then need a rule.

    Returns:
        Two lazy results: a term, and a mapping from term to adjoint. An adjoint has its term's names, the
        root's and the batch variables. It is not normalised.

    Raises:
        ValueError: If the operations are no semiring.
        MissingRuleError: If a term has no adjoint rule in it.

    Examples:
        >>> from sumout.algebra import Tensor, forward_backward, ops
        >>> x = Tensor([0.0, 2.0, 3.0], "i")
        >>> value, adjoints = forward_backward(ops.add, ops.mul, x.reduce(ops.mul))
        >>> float(value.evaluate()), adjoints[x].evaluate("i").tolist()
        (0.0, [6.0, 0.0, 0.0])
    """
    return _differentiate(sum_op, prod_op, expr, targets, batch_vars, ())


def adjoint(
    sum_op: Op, prod_op: Op, expr: Term, *, batch_vars: Names = (), targets: Iterable[Term] | None = None
) -> Mapping[Term, Term]:
    """The second result of `forward_backward`, whose arguments and errors these are.

    Returns:
        A mapping from term to adjoint.

    Examples:
        >>> from sumout.algebra import Tensor, adjoint, ops
        >>> x = Tensor([0.0, 2.0, 3.0], "i")
        >>> adjoint(ops.add, ops.mul, x.reduce(ops.mul))[x].evaluate("i").tolist()
        [6.0, 0.0, 0.0]
    """
    return _differentiate(sum_op, prod_op, expr, targets, batch_vars, ())[1]


class AdjointTape:
    """A context that records, in `terms`, the terms built inside it.

    Examples:
        >>> from sumout.algebra import AdjointTape, Tensor, ops
        >>> with AdjointTape() as tape:
        ...     x, unused = Tensor([2.0, 3.0], "i"), Tensor(5.0)
        ...     root = x.reduce(ops.mul)
        >>> adjoints = tape.adjoint(ops.add, ops.mul, root)
        >>> adjoints[x].evaluate("i").tolist(), float(adjoints[unused].evaluate())
        ([3.0, 2.0], 0.0)
    """

    def __init__(self) -> None:
        self.terms: list[Term] = []

    def __enter__(self) -> Self:
        RECORDINGS.set((*RECORDINGS.get(), self.terms))
        return self

    def __exit__(self, *exception: Any) -> None:
        RECORDINGS.set(RECORDINGS.get()[:-1])

    def adjoint(
        self,
        sum_op: Op,
        prod_op: Op,
        root: Term,
        targets: Iterable[Term] | None = None,
        *,
        batch_vars: Names = (),
    ) -> Mapping[Term, Term]:
        """As `adjoint`. A recorded term that the root does not depend on has the adjoint zero."""
        recorded = [each for term in self.terms for each in (*term.operands, term)]
        return _differentiate(sum_op, prod_op, root, targets, batch_vars, recorded)[1]
