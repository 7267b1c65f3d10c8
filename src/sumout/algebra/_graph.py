"""Walk, evaluate and print the graph beneath a term, without recursion."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
from jax.extend.core import get_opaque_trace_state

from sumout import dtypes
from sumout._base.arrays import Array, usual_promotion
from sumout._base.text import format_bytes
from sumout.algebra._names import Sizes, align, listed
from sumout.errors import AxisError, IntractableError

_LISTED_LINES = 60
_MOST_BYTES = 16  # The most that `bytes_for` gives for one entry.


class TermLike(Protocol):
    """What this module reads of a `Term`."""

    sizes: Sizes
    names: tuple[str, ...]
    operands: Any
    _value: Array
    _trace: Any

    @property
    def entries(self) -> int: ...
    def compute(self, *arrays: Array) -> Array: ...
    def show(self, operands: Sequence[str]) -> str: ...
    def show_sizes(self) -> str: ...
    def _inputs(self) -> Sequence["TermLike"]: ...
    def _rewritten(self) -> Any: ...


def bottom_up[T: TermLike](
    roots: Iterable[T], edges: Callable[[T], Sequence[T]] = lambda term: term.operands
) -> dict[T, Sequence[T]]:
    """Every term that the roots reach, with its edges, each after the terms it points to."""
    done: dict[T, Sequence[T]] = {}
    stack: list[tuple[T, Sequence[T] | None]] = [(root, None) for root in roots]
    while stack:
        term, below = stack.pop()
        if below is not None:
            done[term] = below
        elif term not in done:
            below = edges(term)
            stack.append((term, below))
            stack += [(other, None) for other in reversed(below) if other not in done]
    return done


def value_of(root: TermLike, budget: int) -> Array:
    """The array, with axes in the order of the term's names. Nothing is allocated past the budget."""
    if root._value is not None:
        return root._value
    order = bottom_up([root], _needs)
    require_within_budget(order, budget)
    return _values(order)[root]


@usual_promotion()
def _values(order: dict[TermLike, Sequence[TermLike]]) -> dict[TermLike, Array]:
    values: dict[TermLike, Array] = {}
    trace = get_opaque_trace_state()
    for term, inputs in order.items():
        value = term._value
        if value is None:
            value = _computed(term, inputs, [values[other] for other in inputs])
            # A tracer may be kept only by a term of its own trace, which cannot outlive it.
            if term._trace == trace or not isinstance(value, jax.core.Tracer):
                vars(term)["_value"] = value
        values[term] = value
    return values


def require_tractable(root: TermLike, budget: int) -> None:
    require_within_budget(bottom_up([root], _needs), budget)


def _needs(term: TermLike) -> Sequence[TermLike]:
    if term._value is not None:
        return ()
    rewrite = term._rewritten()
    return term._inputs() if rewrite is None else (rewrite.term,)


def _computed(term: TermLike, inputs: Sequence[TermLike], arrays: Sequence[Array]) -> Array:
    if term._rewritten() is not None:
        return align(arrays[0], inputs[0].names, term.names)
    value = term.compute(*arrays)
    if value.shape != tuple(term.sizes.values()):
        raise AxisError(f"{term!r} has the axes ({term.show_sizes()}) but computed the shape {value.shape}.")
    return value


def bytes_for(entries: int) -> int:
    """Every entry is held twice: as a value and as its adjoint."""
    return 2 * dtypes.default_float().itemsize * entries


def require_within_budget(order: dict[TermLike, Sequence[TermLike]], budget: int) -> None:
    """A term that is no larger than an array which already exists is always allowed."""
    large = [term for term in order if term._value is None and term.entries * _MOST_BYTES > budget]
    existing = max((term.entries for term in order if term._value is not None), default=0) if large else 0
    for term in large:
        if term.entries > existing and bytes_for(term.entries) > budget:
            raise IntractableError(
                f"{term!r} is a table over {listed(term.names)} that needs "
                f"{format_bytes(bytes_for(term.entries))}, and the memory budget is {format_bytes(budget)}. "
                "Couple fewer of these names, or pass a larger `memory_budget`. A product of many factors is "
                "left unbuilt only if it is summed directly, by `reduce` or `sum_product`."
            )


def nested(term: TermLike, depth: int = 2) -> str:
    """One line, with the terms below `depth` cut short."""
    if depth == 0 and term.operands:
        return f"<{term.show_sizes()}>"
    return term.show([nested(operand, depth - 1) for operand in term.operands])


def listing(root: TermLike) -> str:
    """One numbered line for each term, the root last."""
    if not root.operands:
        return root.show(())
    number = {term: f"%{i}" for i, term in enumerate(bottom_up([root]))}
    terms = list(number)
    lines = [f"... {len(terms) - _LISTED_LINES:,} more terms"] if len(terms) > _LISTED_LINES else []
    for term in terms[-_LISTED_LINES:]:
        text = term.show([number[operand] for operand in term.operands])
        lines.append(
            f"{number[term]} = {text}" + (f"  # {term.show_sizes() or 'scalar'}" * bool(term.operands))
        )
    return "\n".join(lines)
