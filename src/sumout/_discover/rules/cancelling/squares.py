"""The square of a square root, which may have been scaled and moved in between, as in a normal density."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Array
from sumout._discover import linear, moves
from sumout._discover.align import apply
from sumout._discover.lazy import Number, Sum, Value, force, in_order, is_all, number
from sumout._discover.rules.cancelling.logs import MOVEMENT
from sumout._discover.rules.cancelling.pending import Pending, Rewritten, folded, has_run, is_wide_sum
from sumout._discover.rules.protocol import Interpreting
from sumout._discover.table import Table
from sumout._ir.elementwise import DIVIDE, MULTIPLY
from sumout._ir.program import Step

STEPS = MOVEMENT | {"sqrt", "pow", "mul", "div", "add", "sub", "neg", "abs"}


class _Root(NamedTuple):
    """One of the two square roots of `square`."""

    square: Number


def may_square(step: Step) -> bool:
    if step.name == "mul":
        return step.inputs[0] == step.inputs[1]
    return step.name in ("square", "pow") or (step.name == "integer_pow" and step.eqn.params["y"] == 2)


def squares(step: Step, operands: Sequence[Value | Pending]) -> bool:
    return may_square(step) and (step.name != "pow" or is_all(operands[1], 2))


def keeps_root(step: Step, operands: Sequence[Value | Pending]) -> bool:
    """Whether the result is a root of a wide total."""
    if step.name in ("sqrt", "pow"):
        return is_wide_sum(operands[0]) and (step.name == "sqrt" or is_all(operands[1], 0.5))
    others = [x for x in operands if not isinstance(x, Pending)]
    if len(others) != len(operands) - 1 or not all(isinstance(x, Table) for x in others):
        return False
    if step.name in ("add", "sub"):
        return is_all(others[0], 0)
    return step.name != "div" or isinstance(operands[0], Pending)


def square_of(
    interpreter: Interpreting, root: Pending, is_positive: Callable[[int | None], bool]
) -> Rewritten | None:
    """`is_positive` says whether a value of the program is known never to be negative."""
    doubts: list[Array] = []

    def run(step: Step, operands: list[Value | _Root]) -> _Root:
        shape = step.result_types[0].shape
        if step.name in ("sqrt", "pow"):
            total = number(operands[0])  # type: ignore[arg-type]
            doubts.extend([] if is_positive(step.inputs[0]) else _negative_parts(total))
            return _Root(moves.stretch(total, shape))
        (square,) = [x.square for x in operands if isinstance(x, _Root)]
        if step.name in MOVEMENT:
            return _Root(number(interpreter.apply(step, [square])[0]))
        square = moves.stretch(square, shape)
        if step.name in ("mul", "div"):
            (scale,) = [moves.stretch(force(x), shape) for x in operands if not isinstance(x, _Root)]
            op = MULTIPLY if step.name == "mul" else DIVIDE
            square = linear.scaled(square, apply(MULTIPLY, scale, scale), op)
        return _Root(square)

    if has_run(root):
        return None
    return Rewritten(folded(root, run).square, doubts)


def _negative_parts(total: Number) -> list[Array]:
    """The root of a negative total is NaN, which its terms alone cannot say."""
    if not isinstance(total, Sum):
        return [total.values < 0]
    nodes = list(in_order(total))
    tables = [
        x for node in nodes for part in node.parts for x in (part.value, part.scale) if isinstance(x, Table)
    ]
    return [np.bool(not all(node.parts for node in nodes)), *(x.values < 0 for x in tables)]
