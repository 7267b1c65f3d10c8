"""A step whose table would be wide, and that waits to see whether a later step cancels it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

from sumout._base.arrays import Array
from sumout._discover.lazy import Number, Sum, Value, size_of
from sumout._discover.rules.protocol import Interpreting
from sumout._ir.program import Step

# A table with no more entries than this is computed as it was written.
MAX_WRITTEN = 2**14


@dataclass(eq=False)
class Pending:
    """`kind` is what the rule that made it knows of it. `value` is set once it has run as written."""

    step: Step
    operands: Sequence["Value | Pending"]
    kind: Any
    value: Value | None = None


class Rewritten(NamedTuple):
    """A value that is exact unless one of the flags in `doubts` is set."""

    value: Number
    doubts: list[Array]


def is_large(width: float, size: int) -> bool:
    return width > 0 and size > 0 and width + math.log(size) > math.log(MAX_WRITTEN)


def is_wide_sum(value: Value | Pending) -> TypeGuard[Sum]:
    return isinstance(value, Sum) and value.forced is None and is_large(value.width, size_of(value))


def in_order(root: Pending) -> Iterator[Pending]:
    """Those under the root that have not run, each after its operands. No recursion: loops make deep ones."""
    seen, stack = set[Pending](), [(root, False)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen and node.value is None:
            seen.add(node)
            stack += [(node, True), *((x, False) for x in node.operands if isinstance(x, Pending))]


def has_run(root: Pending) -> bool:
    """Whether something else has needed a step under the root as it was written."""
    return any(isinstance(x, Pending) and x.value is not None for own in in_order(root) for x in own.operands)


def as_written(interpreter: Interpreting, value: Value | Pending) -> Value:
    if not isinstance(value, Pending):
        return value
    for node in in_order(value):
        with node.step.at_source():
            (node.value,) = interpreter.apply(node.step, [as_written(interpreter, x) for x in node.operands])
    return value.value  # type: ignore[return-value]


def folded[T](root: Pending, apply: Callable[[Step, list[Any]], T]) -> T:
    """Run the waiting steps by another rule, which gets its own results and the other operands."""
    found: dict[Pending, T] = {}
    for node in in_order(root):
        with node.step.at_source():
            operands = [found.get(x, x.value) if isinstance(x, Pending) else x for x in node.operands]
            found[node] = apply(node.step, operands)
    return found[root]
