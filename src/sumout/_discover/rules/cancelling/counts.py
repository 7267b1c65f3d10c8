"""A total times a slope, where zero times infinity is zero: `xlogy(counts, p)`, however it is written.

Such a function f has f(a + b) = f(a) + f(b) if neither is negative. So each term of the total is taken as its
distance from its least value, and the least values are added up apart.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._discover import linear, moves
from sumout._discover.align import apply, choose
from sumout._discover.lazy import Demand, Number, Sum, Value, force, is_all, size_of
from sumout._discover.movement import pick_flat
from sumout._discover.rules.cancelling.pending import Pending, Rewritten, has_run, in_order, is_wide_sum
from sumout._discover.rules.protocol import Interpreting
from sumout._discover.table import Table, filled, plain, tidy
from sumout._ir.elementwise import ADD, EQUAL, MULTIPLY, NEGATE, Elementwise, cast_to
from sumout._ir.primitives import COMPARISONS, ELEMENTWISE, ORDERINGS
from sumout._ir.program import Step

_MAX_VISITS = 4096  # of the parts of one total, which may be shared by many paths
_MAX_STEPS = 24
_TIMES = Elementwise(
    None, lambda count, slope: count * jnp.where((count == 0) & ~jnp.isfinite(slope), 0, slope)
)
_NAN_UNLESS_ZERO = Elementwise(
    lambda x: np.where(x == 0, x, np.nan), lambda x: jnp.where(x == 0, 0, jnp.full_like(x, np.nan))
)


class Homogeneous(NamedTuple):
    """Of an element-wise function of a `total`: f(c * total) = c ** degree * f(total), for any c > 0."""

    total: Sum
    degree: int
    steps: tuple[str, ...] = ()

    @property
    def is_complete(self) -> bool:
        return self.degree == 1 and "mul" in self.steps and not COMPARISONS.isdisjoint(self.steps)


def is_copy(step: Step) -> bool:
    """Whether the result has the operand's values, and NumPy would broadcast the one to the other."""
    if step.name == "broadcast_in_dim":
        return step.operand_types[0].ndim in (0, step.result_types[0].ndim)
    return step.name == "copy" or (
        step.name == "convert_element_type" and dtypes.is_floating(step.result_types[0].dtype)
    )


def homogeneous(step: Step, operands: Sequence[Value | Pending]) -> Homogeneous | None:
    """What the result is of the one wide total that the operands read, if it is such a function."""
    kinds = [
        x.kind if isinstance(x, Pending) else Homogeneous(x, 1) if is_wide_sum(x) else x for x in operands
    ]
    reading = [x for x in kinds if isinstance(x, Homogeneous)]
    if len({x.total for x in reading}) != 1 or not all(isinstance(x, Homogeneous | Table) for x in kinds):
        return None
    degrees = [x.degree if isinstance(x, Homogeneous) else 0 for x in kinds]
    scales = [
        degree == 1 or (isinstance(x, Table) and x.known and np.isin(x.values, [0, np.inf, -np.inf]).all())
        for x, degree in zip(kinds, degrees, strict=True)
    ]
    if step.name not in ELEMENTWISE and not is_copy(step):
        return None
    if step.name == "select_n" and not degrees[0] and all(scales[1:]):
        degree = 1
    elif is_copy(step) or not any(degrees):
        degree = degrees[0]
    elif step.name in COMPARISONS and any(is_all(x, 0) for x in kinds):
        degree = 0
    elif step.name == "mul" and sum(degrees) == 1 and dtypes.is_floating(step.result_types[0].dtype):
        degree = 1
    else:
        return None
    name = step.name if degree or any(degrees) else "other"
    steps = (*(own for x in reading for own in x.steps), name)
    return Homogeneous(reading[0].total, degree, steps) if len(steps) <= _MAX_STEPS else None


def of_expression(interpreter: Interpreting, root: Pending) -> Rewritten | None:
    """The value of a complete homogeneous expression."""
    total, kind, nodes = root.kind.total, root.step.result_types[0], list(in_order(root))
    if has_run(root):
        return None

    def at(count: int) -> Table:
        found: dict[Value | Pending, Value] = {total: filled(count, total.dtype, total.shape)}
        for node in nodes:
            operands = [found[x] if x is total or isinstance(x, Pending) else x for x in node.operands]
            (found[node],) = interpreter.apply(node.step, operands)
        return force(found[root])

    is_odd = ORDERINGS.isdisjoint(root.kind.steps)
    return of_total(moves.stretch(linear.cast(total, kind.dtype), kind.shape), at, is_odd)


def of_total(total: Value, at: Callable[[int], Table], is_odd: bool = True) -> Rewritten | None:
    """f(total), from f at 0 and at 1. Unless f `is_odd`, the total must be known not to be negative."""
    if not isinstance(total, Sum) or (terms := list(_terms(total)))[-1:] == [None]:
        return None
    least, distances, doubts = filled(0, total.dtype, total.shape), [], []
    for table, targets in filter(None, terms):
        low = tidy(table.without_slots(table.values.min(table.state_axes)))
        least = apply(ADD, least, force(linear.route(low, np.arange(len(targets)), targets, total.shape)))
        if table.slots:
            distances.append((apply(ADD, table, apply(NEGATE, low)), targets))
            doubts.append(~(np if table.known else jnp).isfinite(table.values))
    zero, slope = (moves.stretch(at(count), total.shape) for count in (0, 1))
    if zero.known and not zero.is_all(0):
        return None
    if not (least.known and (least.values >= 0).all()):
        if not is_odd:
            return None
        flags = apply(Elementwise(None, lambda least, slope: (least < 0) & jnp.isinf(slope)), least, slope)
        doubts.append(flags.values)
    result: Number = apply(ADD, _times(least, slope), apply(_NAN_UNLESS_ZERO, zero))
    for table, targets in distances:
        term = _times(table, pick_flat(slope, targets))
        result = linear.add(result, linear.route(term, np.arange(len(targets)), targets, total.shape))
    return Rewritten(result, doubts)


def _times(count: Table, slope: Table) -> Table:
    if not count.known:
        return apply(_TIMES, count, slope)
    zero = filled(0, count.dtype, count.shape)
    return choose(apply(EQUAL, count, zero), apply(MULTIPLY, count, slope), zero)


def _terms(total: Sum) -> Iterator[tuple[Table, np.ndarray] | None]:
    """Vectors, each with the flat elements of the total that it is added to; then None, if that fails."""
    every = np.arange(size_of(total))
    # A demand carries its `mixed` entries along unread, so here they say where each came from.
    waiting: list[tuple[Number, Demand]] = [(total, Demand(every, total.dtype, mixed=plain(every)))]
    for _ in range(_MAX_VISITS):
        if not waiting:
            return
        node, demand = waiting.pop()
        if demand.use != Demand.use or (isinstance(node, Sum) and not node.parts):
            break
        if demand.mixed is None or demand.mixed.dtype == bool:
            break  # A running sum has added entries up, so each is no longer from one place.
        if isinstance(node, Sum):
            pulled = [(part.value, part.pull(demand)) for part in node.parts]
            waiting += [pair for pair in pulled if len(pair[1].elements)]
            continue
        table = apply(cast_to(total.dtype), pick_flat(node, demand.elements))
        table = table if demand.weight is None else apply(MULTIPLY, demand.weight, table)
        if demand.mask is not None:
            table = choose(demand.mask, filled(0, table.dtype, table.shape), table)
        yield table, np.asarray(demand.mixed.dense())
    yield None
