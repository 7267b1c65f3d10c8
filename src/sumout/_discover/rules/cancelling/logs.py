"""The log of a product as a sum of logs.

Each factor must keep one sign in all its states, since the parity of the negative ones ties them together.
The product itself is never formed, so it neither underflows nor overflows.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array
from sumout._discover import linear, logic, moves
from sumout._discover.align import apply, level_axes
from sumout._discover.lazy import All, Number, Sum, Value, force, number
from sumout._discover.rules.cancelling import counts
from sumout._discover.rules.cancelling.pending import Pending, Rewritten, folded, is_large, is_wide_sum
from sumout._discover.rules.protocol import Interpreting
from sumout._discover.slots import common_layout
from sumout._discover.table import Table, filled, tidy
from sumout._ir import axes
from sumout._ir.elementwise import EQUAL, MULTIPLY, Elementwise
from sumout._ir.primitives import MOVES, REARRANGING
from sumout._ir.program import Step

MOVEMENT = (REARRANGING | MOVES | {"convert_element_type", "copy"}) - {"split", "unstack"}
_POWERS = frozenset({"integer_pow", "sqrt", "square"})
STEPS = MOVEMENT | _POWERS | {"concatenate", "stack", "mul", "div", "reduce_prod", "exp", "pow"}
_LOG, _ROOT = Elementwise(np.log, jnp.log), Elementwise(np.sqrt, jnp.sqrt)


class _Logged(NamedTuple):
    """`sign * exp(log)`. The sign reads no variable, and is NaN if the value may be."""

    log: Number
    sign: Table


class Product(NamedTuple):
    """`width` bounds the log of the joint states that each element reads."""

    width: float
    is_large: bool  # or was, at an earlier step


def product(step: Step, operands: Sequence[Value | Pending]) -> Product | None:
    """What the result is, if the step multiplies factors that read different variables, or follows one."""
    kind, first = step.result_types[0], operands[0]
    earlier = [x.kind for x in operands if isinstance(x, Pending)]
    widths = [
        x.kind.width if isinstance(x, Pending) else x.width if isinstance(x, Table | Sum) else 0
        for x in operands
    ]
    width = sum(widths) if step.name in ("mul", "div", "pow") else max(widths)
    if step.name == "exp":
        waits = is_wide_sum(first)
    elif step.name == "pow":
        waits = isinstance(operands[1], Table) if isinstance(first, Pending) else is_wide_sum(operands[1])
    elif step.name == "reduce_prod":
        worked = set(axes.worked_axes(step))
        worked -= set(level_axes([first], sorted(worked)) if isinstance(first, Table) else ())
        count = math.prod(step.operand_types[0].shape[axis] for axis in worked)
        width, waits = count * width, count > 1 and width > 0
    elif step.name in ("mul", "div") and not earlier:
        tables = [moves.stretch(x, kind.shape) for x in operands if isinstance(x, Table) and x.slots]
        waits = len(tables) == 2 and len(common_layout(tables).slots) > max(len(x.slots) for x in tables)
    else:
        waits = bool(earlier)
    return Product(width, is_large(width, kind.size) or any(x.is_large for x in earlier)) if waits else None


def log_of(interpreter: Interpreting, root: Pending, is_positive: Callable[[int | None], bool]) -> Rewritten:
    """`is_positive` says whether a value of the program is known never to be negative."""
    doubts: list[Array] = []

    def logged(x: Value | _Logged, var: int | None) -> _Logged:
        if isinstance(x, _Logged):
            return x
        ones = filled(1, x.dtype, x.shape)
        if isinstance(x, All):
            return _Logged(logic.log_of_flags(x), ones)
        table = force(x)
        if is_positive(var):
            return _Logged(apply(_LOG, table), ones)
        states, xp = table.state_axes, np if table.known else jnp
        negative = (table.values < 0).any(states)
        if states:
            doubts.append(negative & (table.values > 0).any(states))
        sign = tidy(table.without_slots(xp.asarray(xp.where(negative, -1, 1), x.dtype)))
        return _Logged(apply(_LOG, apply(MULTIPLY, table, sign)), sign)

    def run(step: Step, operands: list[Value | _Logged]) -> _Logged:
        kind = step.result_types[0]
        if step.name == "exp":
            return _Logged(number(operands[0]), filled(1, kind.dtype, kind.shape))  # type: ignore[arg-type]
        parts = list(map(logged, operands[: 1 if step.name == "pow" else None], step.inputs))
        logs = [x.log for x in parts]
        if step.name == "pow":
            power = moves.stretch(linear.cast(operands[1], kind.dtype), kind.shape)  # type: ignore[arg-type]
            log = _times(moves.stretch(logs[0], kind.shape), number(power), doubts)
            return _Logged(log, moves.stretch(apply(_ROOT, parts[0].sign), kind.shape))
        sign = force(interpreter.apply(step, [x.sign for x in parts])[0])
        if step.name in ("mul", "div"):
            left, right = (moves.stretch(x, kind.shape) for x in logs)
            return _Logged(linear.add(left, right if step.name == "mul" else linear.negate(right)), sign)
        if step.name == "reduce_prod":
            return _Logged(linear.total(logs[0], axes.worked_axes(step)), sign)
        if step.name in _POWERS:
            exponent = {"sqrt": 0.5, "square": 2}.get(step.name) or step.eqn.params["y"]
            return _Logged(_times(logs[0], filled(exponent, kind.dtype, kind.shape), doubts), sign)
        return _Logged(number(interpreter.apply(step, list(logs))[0]), sign)

    log, sign = folded(root, run)
    return Rewritten(log, [*doubts, sign.values != 1])


def _times(log: Number, power: Number, doubts: list[Array]) -> Number:
    """Anything to the power of zero is one."""
    zero = filled(0, log.dtype, log.shape)
    if isinstance(power, Table):
        times = linear.multiply(log, power)
        return number(logic.select(apply(EQUAL, power, zero), times, zero)) if power.known else times
    found = counts.of_total(power, lambda count: force(log) if count else zero)
    doubts += [np.True_] if found is None else found.doubts
    return zero if found is None else found.value
