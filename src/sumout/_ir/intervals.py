"""Interval arithmetic on a program: one pair of bounds for all the elements of each array, NaN aside."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sumout import dtypes
from sumout._ir import axes, views
from sumout._ir.primitives import JOINS, MOVES, PASSIVE, READS, REARRANGING
from sumout._ir.program import Program, Step


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


_POSITIVE, _UNIT, _TRUE, _FALSE = Interval(0), Interval(0, 1), Interval(1, 1), Interval(0, 0)


def intervals(program: Program, inputs: Sequence[Interval]) -> list[Interval]:
    """Bounds on the program's outputs, from those on its inputs."""
    return program.walk(inputs, _spanning, _apply)


def extremes(dtype: Any) -> tuple[Any, Any]:
    """The least and the greatest value of a dtype."""
    if dtypes.is_inexact(dtype):
        return -math.inf, math.inf
    return (False, True) if dtypes.is_bool(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _spanning(values: Any) -> Interval:
    if not isinstance(values, np.ndarray | list) or not np.size(values):
        return Interval()
    values = np.asarray(values)
    if dtypes.is_complex(values.dtype) or np.isnan(values := values.astype(float)).any():
        return Interval()
    return Interval(float(values.min()), float(values.max()))


def _hull(parts: Iterable[Interval]) -> Interval:
    return _spanning([end for part in parts for end in part])


def _product(x: Interval, y: Interval) -> Interval:
    return _spanning([a * b if a and b else 0 for a in x for b in y])


def _magnitude(x: Interval, power: int = 1) -> Interval:
    """Of `abs(x) ** power`. The margin is for rounding in the narrowest float."""
    high = np.float64(max(-x.low, x.high))
    with np.errstate(over="ignore"):
        return Interval(0, float(high * (1.01 * high) ** (power - 1)))


def _if_positive(*operands: Interval) -> Interval:
    return _POSITIVE if all(x.low >= 0 for x in operands) else Interval()


def _choice(which: Interval, *cases: Interval) -> Interval:
    return _hull(case for i, case in enumerate(cases) if which.low <= i <= which.high)


_RULES: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(REARRANGING | MOVES | JOINS, lambda *xs: _hull(xs)),
    **dict.fromkeys(READS | {"reduce_and", "reduce_max", "reduce_min", "stop_gradient"}, lambda x, *_: x),
    **dict.fromkeys(["exp", "sqrt"], lambda _: _POSITIVE),
    "abs": _magnitude,
    "square": lambda x: _magnitude(x, 2),
    **dict.fromkeys(["cumsum", "div", "dot_general", "reduce_prod", "reduce_sum"], _if_positive),
    "add": lambda x, y: _spanning([x.low + y.low, x.high + y.high]),
    "sub": lambda x, y: _spanning([x.low - y.high, x.high - y.low]),
    "neg": lambda x: Interval(-x.high, -x.low),
    "mul": _product,
    "pow": lambda x, _: _if_positive(x),
    "max": lambda x, y: Interval(max(x.low, y.low), max(x.high, y.high)),
    "min": lambda x, y: Interval(min(x.low, y.low), min(x.high, y.high)),
    "logistic": lambda _: _UNIT,
    "select_n": _choice,
    "ge": lambda x, y: _TRUE if x.low >= y.high else _UNIT,
    "lt": lambda x, y: _FALSE if x.low >= y.high else _UNIT,
    "le": lambda x, y: _TRUE if x.high <= y.low else _UNIT,
}


def _apply(step: Step, operands: list[Interval]) -> Sequence[Interval]:
    if step.name in PASSIVE:
        return operands
    if step.name == "scan":
        return _scan(step, operands)
    if step.name == "gather" and (fill := _fill(step)) is not None:
        return [_hull([operands[0], Interval(fill, fill)])]
    if step.name == "integer_pow" and (power := step.eqn.params["y"]) > 0:
        high = _magnitude(operands[0], power).high
        return [Interval(-high if power % 2 and operands[0].low < 0 else 0, high)]
    if step.name == "integer_pow" and power % 2 == 0:
        return [_POSITIVE]
    if step.name == "mul" and step.inputs[0] == step.inputs[1]:
        return [_magnitude(operands[0], 2)]
    kind = step.result_types[0].dtype
    if step.name == "convert_element_type" and not dtypes.is_bool(kind):
        (x,) = operands
        return [x if dtypes.is_inexact(kind) else Interval(float(np.floor(x.low)), float(np.ceil(x.high)))]
    if step.name in _RULES:
        return [_RULES[step.name](*operands)] * len(step.outputs)
    return [_UNIT if dtypes.is_bool(own.dtype) else Interval() for own in step.result_types]


def _fill(gather: Step) -> float | None:
    """What it reads out of range, unless that is JAX's default: a NaN or an extreme integer."""
    view, kind = axes.indexing(gather), gather.result_types[0].dtype
    if view.clamps or not dtypes.is_numpy_real(kind) or math.isnan(view.fill):
        return None
    return None if dtypes.is_integer(kind) and view.fill and view.fill in extremes(kind) else float(view.fill)


def _scan(step: Step, operands: list[Interval]) -> list[Interval]:
    """A carry's bound that moves goes to zero, and then to infinity."""

    def widened(old: Interval, new: Interval) -> Interval:
        low = old.low if new.low >= old.low else 0 if new.low >= 0 else -math.inf
        return Interval(low, old.high if new.high <= old.high else math.inf)

    consts, carry, xs = views.scan_view(step.eqn.params).split_inputs(operands)
    while True:
        results = intervals(step.bodies[0], [*consts, *carry, *xs])
        if (wider := list(map(widened, carry, results))) == carry:
            return [*carry, *results[len(carry) :]]
        carry = wider
