"""Markov products: chains as terms."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array
from sumout._base.semiring import safe_log
from sumout.algebra._chain_graph import ChainShape, log_total
from sumout.algebra._kernels import common
from sumout.algebra._messages import Pass, accumulated, messages
from sumout.algebra._monoids import LOG
from sumout.algebra._names import Fresh, Sizes, align, as_names, listed, merge_sizes, require_known, without
from sumout.algebra._pointwise import combine_all, split_product
from sumout.algebra._semirings import Ring, admitted, ring_of
from sumout.algebra._term import Op, Tensor, Term, as_term, derived, joint_sizes
from sumout.errors import AxisError


class ChainAxes(NamedTuple):
    """The names of a chain's axes: time, and the state's variables before and after a step."""

    time: str
    previous: tuple[str, ...]
    current: tuple[str, ...]
    shape: ChainShape

    @property
    def names(self) -> tuple[str, ...]:
        return (self.time, *self.previous, *self.current)

    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        """The sizes of a state's variables, under the given names."""
        return dict(zip(names, self.shape.sizes, strict=True))

    @property
    def advance(self) -> dict[str, str]:
        """The renaming from the state before a step to the one after. `retreat` is its inverse."""
        return dict(zip(self.previous, self.current, strict=True))

    @property
    def retreat(self) -> dict[str, str]:
        return dict(zip(self.current, self.previous, strict=True))


class Chain(Term):
    """The product of `trans` over time, summed over the states between the steps.

    An end with a term (`start` on the previous names, `end` on the current ones) is summed too. An end
    without one stays open.
    """

    def __init__(
        self, ring: Ring, trans: Term, steps: ChainAxes, start: Term | None = None, end: Term | None = None
    ) -> None:
        self.ring, self.steps, self.has_start, self.has_end = ring, steps, start is not None, end is not None
        operands = [term for term in (trans, start, end) if term is not None]
        self.batch = without(joint_sizes(operands), steps.names)
        # An open start is carried along the chain under other names.
        self.origin = {} if self.has_start else {name: Fresh(name) for name in steps.previous}
        last = {} if self.has_end else steps.sizes(steps.current)
        super().__init__(
            operands, {**self.batch, **{name: trans.sizes[name] for name in self.origin}, **last}
        )

    @property
    def _absorbs_factors(self) -> bool:  # type: ignore[override]
        return not self.has_start

    @property
    def trans(self) -> Term:
        return self.operands[0]

    @property
    def ends(self) -> tuple[Term | None, Term | None]:
        return self.operands[1] if self.has_start else None, self.operands[-1] if self.has_end else None

    @derived
    def start(self) -> Term:
        """The first message. For an open start it is the identity: one message for each first state."""
        sizes = self.steps.sizes(self.steps.previous)
        return self.operands[1] if self.has_start else identity(self.ring, sizes, list(self.origin.values()))

    @derived
    def factors(self) -> list[Term]:
        """The factors of `trans`. Kept apart, a table that does not vary in time is held only once."""
        return [admitted(self.ring, factor) for factor in split_product(self.trans, self.ring.prod_op)[0]]

    @property
    def runs_on_executor(self) -> bool:
        return self.has_start and self.has_end and self.suits_executor

    @property
    def suits_executor(self) -> bool:
        """Whether an executor can sum this chain, once both of its ends are closed."""
        shape = self.steps.shape
        return self.ring.semiring is LOG and shape.length > 0 and math.prod(shape.sizes) > 1

    def _inputs(self) -> Sequence[Term]:
        return [self.start, *self.operands[-1:] * self.has_end, *self.factors]

    def compute(self, *arrays: Array) -> Array:
        steps = self.steps
        cores = [steps.previous, *[steps.current] * self.has_end, *[steps.names] * len(self.factors)]
        kernel: Any = _log_total if self.runs_on_executor else _total if self.has_end else _messages
        batch = [*self.batch, *self.origin.values()]
        return for_each(batch, kernel, _pass(self, self.start, every=False), self._inputs(), cores, arrays)

    def is_batched_over(self, name: str) -> bool:
        return name in self.batch

    def show(self, operands: Sequence[str]) -> str:
        steps = self.steps
        ring = f"{self.ring.sum_op}, {self.ring.prod_op}"
        return f"markov_product({ring}, {', '.join(operands)}, {steps.time!r}, {steps.advance})"


class Messages(Term):
    """For each state of a chain, the total of what comes before it, or in `reverse` after it.

    The time axis is one longer than the chain's. `seed` is the first message; if it has that time axis,
    it is added at every state.
    """

    def __init__(self, chain: Chain, seed: Term, reverse: bool) -> None:
        self.chain, self.reverse, steps = chain, reverse, chain.steps
        self.state = steps.current if reverse else steps.previous
        self.accumulates = steps.time in seed.sizes
        self.batch = merge_sizes([(without(term.sizes, steps.names), term) for term in (seed, chain.trans)])
        sizes = {**self.batch, steps.time: steps.shape.length + 1, **steps.sizes(self.state)}
        super().__init__([seed, chain.trans], sizes)

    def _inputs(self) -> Sequence[Term]:
        return [self.operands[0], *self.chain.factors]

    def compute(self, *arrays: Array) -> Array:
        steps = self.chain.steps
        cores = [(steps.time,) * self.accumulates + self.state, *[steps.names] * (len(arrays) - 1)]
        run = _pass(self.chain, self.operands[0], reverse=self.reverse)
        kernel = _accumulated if self.accumulates else _messages
        return for_each(list(self.batch), kernel, run, self._inputs(), cores, arrays)

    def is_batched_over(self, name: str) -> bool:
        return name in self.batch


class StepMarginals(Term):
    """The log probability of each pair of successive states, for a chain that runs on an executor."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        sizes = {**chain.batch, **{name: chain.trans.sizes[name] for name in chain.steps.names}}
        super().__init__([*chain.operands[1:], chain.trans], sizes)

    def compute(self, *arrays: Array) -> Array:
        steps = self.chain.steps
        cores = [steps.previous, steps.current, steps.names]
        return for_each(list(self.chain.batch), _step_marginals, steps.shape, self.operands, cores, arrays)


def _pass(chain: Chain, seed: Term, reverse: bool = False, every: bool = True) -> Pass:
    starts = math.prod(without(seed.sizes, chain.trans.names).values())
    return Pass(chain.steps.shape, chain.ring.semiring, reverse, starts, every)


def _log_total(run: Pass, *arrays: Array) -> Array:
    return log_total(run.chain, *common(LOG, *arrays))


def _step_marginals(shape: ChainShape, *arrays: Array) -> Array:
    return safe_log(jax.grad(functools.partial(log_total, shape), 2)(*common(LOG, *arrays)))


def _messages(run: Pass, *arrays: Array) -> Array:
    return messages(run, *common(run.semiring, *arrays))


def _accumulated(run: Pass, *arrays: Array) -> Array:
    return accumulated(run, *common(run.semiring, *arrays))


def _total(run: Pass, *arrays: Array) -> Array:
    start, end, *tables = common(run.semiring, *arrays)
    last = run.semiring.times.combine(messages(run, start, *tables), end)
    return run.semiring.sum(last, tuple(range(last.ndim)))


def for_each(
    batch: Sequence[str],
    kernel: Callable[..., Array],
    options: Hashable,
    terms: Sequence[Term],
    cores: Sequence[Sequence[str]],
    arrays: Sequence[Array],
) -> Array:
    """`kernel(options, *arrays)` along the `batch` axes, which come first in the result.

    The kernel sees each term's array laid out on its core names.
    """
    laid = [
        align(values, term.names, [*(name for name in batch if name in term.sizes), *core])
        for term, core, values in zip(terms, cores, arrays, strict=True)
    ]
    axes = tuple(tuple(0 if name in term.sizes else None for term in terms) for name in batch)
    return _mapped(kernel, options, axes, *laid)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _mapped(kernel: Callable[..., Array], options: Hashable, axes: Any, *arrays: Array) -> Array:
    kernel = functools.partial(kernel, options)
    for in_axes in reversed(axes):
        kernel = jax.vmap(kernel, in_axes)
    return kernel(*arrays)


def identity(ring: Ring, sizes: Sizes, copies: Sequence[str]) -> Term:
    """One where each axis equals its copy, and zero elsewhere."""
    same = np.eye(math.prod(sizes.values()), dtype=bool).reshape(2 * tuple(sizes.values()))
    with jax.ensure_compile_time_eval():
        return Tensor._of(jnp.where(same, ring.semiring.one, ring.semiring.zero), [*copies, *sizes])


def markov_product(sum_op: Op, prod_op: Op, trans: Term, time: str, step: Mapping[str, str]) -> Term:
    """Multiply `trans` along `time`, summing out the state between each step and the next.

    Args:
        sum_op: The semiring's sum.
        prod_op: The semiring's product.
        trans: The factor of each step.
        time: The name of the axis of steps.
        step: For each variable of the state, its name before a step and its name after it.

    Returns:
        A term without `time`. The names before a step now stand for the first state, and those after it
        for the last. Summing over them, with any initial factor multiplied in, costs K² a step for K states.

    Raises:
        AxisError: If a name is unknown or has two roles, or the names of one state differ in size.

    Examples:
        >>> import numpy as np
        >>> from sumout.algebra import Tensor, markov_product, ops
        >>> trans = Tensor(np.tile([[1.0, 1.0], [1.0, 0.0]], (5, 1, 1)), ("t", "a", "b"))
        >>> markov_product(ops.add, ops.mul, trans, "t", {"a": "b"}).evaluate("a", "b").tolist()
        [[8.0, 5.0], [5.0, 3.0]]
    """
    trans = as_term(trans)
    ring = ring_of(sum_op, prod_op, [trans])
    if not isinstance(step, Mapping):
        raise TypeError(f"`step` must map names before a step to names after it, but is {step!r}.")
    names = as_names([time, *step, *step.values()])
    require_known(names, trans.sizes, "run a chain along", trans.brief)
    if repeated := {name for name in names if names.count(name) > 1}:
        raise AxisError(f"The chain over {trans!r} uses {listed(sorted(repeated))} in more than one role.")
    for previous, current in step.items():
        if trans.sizes[previous] != trans.sizes[current]:
            raise AxisError(
                f"The axes {previous!r} and {current!r} of {trans!r} are one state, but have the sizes "
                f"{trans.sizes[previous]} and {trans.sizes[current]}."
            )
    if not step:
        return trans.reduce(prod_op, time)
    shape = ChainShape(trans.sizes[time], tuple(trans.sizes[name] for name in step))
    return Chain(ring, trans, ChainAxes(time, tuple(step), tuple(step.values()), shape))


def attach_ends(ring: Ring, factors: list[Term], over: list[str]) -> tuple[list[Term], list[str], list[Term]]:
    """Move the factors on a chain's first and last states into it, where those states are summed.

    Returns the factors and names that are left, and the chains that were replaced.
    """
    replaced: list[Term] = []
    for chain in [f for f in factors if isinstance(f, Chain) and f.ring is ring and len(f.operands) == 1]:
        if chain not in factors:
            continue
        others, steps = list(factors), chain.steps
        others.remove(chain)
        # An open start costs as much as a batch of this size.
        start = _absorbed(chain, steps.previous, others, over, spare=math.prod(steps.shape.sizes))
        if start is None:
            continue
        others, over = [f for f in others if f not in start], [n for n in over if n not in steps.previous]
        end = _absorbed(chain, steps.current, others, over, spare=1)
        if end is not None:
            others, over = [f for f in others if f not in end], [n for n in over if n not in steps.current]
        ends = [None if group is None else _product(ring, group) for group in (start, end)]
        factors = [*others, Chain(ring, chain.trans, steps, *ends)]
        replaced.append(chain)
    return factors, over, replaced


def _absorbed(
    chain: Chain, state: Sequence[str], others: Sequence[Term], over: Sequence[str], spare: int
) -> list[Term] | None:
    """The factors that read the state, if the chain can sum it with at most `spare` times the batch."""
    readers = [factor for factor in others if any(name in factor.sizes for name in state)]
    extra = without(joint_sizes(readers), [*state, *chain.batch])
    if any(name not in over for name in state) or any(name in extra for name in chain.steps.names):
        return None
    return readers if math.prod(extra.values()) <= spare else None


def _product(ring: Ring, factors: Sequence[Term]) -> Term:
    return combine_all(ring.prod_op, [admitted(ring, factor) for factor in factors])
