"""The gradient where the chain rule meets 0 * inf, by taking the limit that it stands for.

An entry of probability zero adds its adjoint times the derivative of its *probability*. So a value that the
log of a zero `u` has made infinite is held as `rest + order * log(u)`. At order 1 its exponential has the
derivative `exp(rest) * du`; above that it has none, and below that no finite one.
Where no rule here gives the limit, the gradient stays NaN.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout import dtypes
from sumout._base.arrays import Array, is_known
from sumout._base.semiring import finite_or_zero
from sumout._ir import primitives, rules
from sumout._ir.carries import carrying_steps, moved_operands
from sumout._ir.program import Program, Step, substituted
from sumout._optimize.overflow import constant, frozen, past_overflow, varies
from sumout._optimize.sums import COUNTED_SUM, LOG_SUM, log_sum

# An adjoint that overflows is held this far below the largest float, so that times zero it is still zero.
_HEADROOM = 2.0**-20
# Keeps an order off 1 where it may be made of several zeros, as in `(log(p) + log(q)) / 2`.
_OFF_ONE = 1 - 2.0**-6


class _Value(NamedTuple):
    """`order` is zero at finite entries, and its derivative is that of the zeros. None if it always is."""

    value: Array
    order: Array = None
    finite_part: Array = None
    is_positive: bool = False  # in exact arithmetic, so that a zero has underflowed or is a constant

    @property
    def rest(self) -> Array:
        return constant(self.value) if self.finite_part is None else self.finite_part


def limit_gradient(
    program: Program,
    inputs: Sequence[Array],
    active: Sequence[int],
    posterior: Callable[[list[Array]], tuple[list[Array], Sequence[Array | None]]],
) -> list[Array]:
    """The gradient, by the `active` inputs, of a function of the program's outputs, which are log values.

    From the outputs, `posterior` gives the function's derivatives by them, and its log derivatives by their
    exponentials: the marginals and the adjoints. Where it gives no adjoints, limits of order 1 are unknown.
    """

    def run(*varied: Array) -> tuple[tuple[list[Array], list[Array | None], Array], list[Array]]:
        limits = _Limits()
        results = limits.run(program, [_Value(x) for x in substituted(inputs, active, varied)])
        values, orders = [jnp.asarray(x.value) for x in results], [x.order for x in results]
        return (values, orders, limits.unresolved), [x.rest for x in results]

    outputs, pull, rests = jax.vjp(run, *(inputs[i] for i in active), has_aux=True)
    values, orders, unresolved = outputs
    (marginals, adjoints), weights, steep = posterior(values), list[Array](), list[Array]()
    for order, rest, adjoint in zip(orders, rests, adjoints, strict=True):
        if order is None:
            weights.append(None)
            steep.append(None)
        elif adjoint is None:
            weights.append(jnp.zeros_like(order))
            steep.append(((order > 0) & (order <= 1) & (rest > -np.inf)).astype(order.dtype))
        else:
            weights.append(jnp.where(order == 1, _saturated_exp(adjoint + rest), 0))
            steep.append(((order > 0) & (order < 1) & (adjoint + rest > -np.inf)).astype(order.dtype))
    if unresolved is None and all(order is None for order in orders):
        return list(pull((marginals, weights, None)))
    # The second row finds the inputs that move a zero whose limit is infinite or unknown.
    rows = jax.tree.map(
        lambda *pair: jnp.stack(pair),
        (marginals, weights, jax.tree.map(jnp.zeros_like, unresolved)),
        (jax.tree.map(jnp.zeros_like, marginals), steep, jax.tree.map(jnp.ones_like, unresolved)),
    )
    return [jnp.where(jnp.abs(x[1]) > 0, np.nan, x[0]) for x in jax.vmap(pull)(rows)]


def _saturated_exp(logs: Array) -> Array:
    return lax.exp(jnp.minimum(logs, float(np.log(jnp.finfo(logs.dtype).max * _HEADROOM))))


def _select(condition: Array, first: _Value, second: _Value) -> _Value:
    value = jnp.where(condition, first.value, second.value)
    if first.order is None and second.order is None:
        return _Value(value)
    order = jnp.where(condition, *(0 if x.order is None else x.order for x in (first, second)))
    return _Value(value, order, jnp.where(condition, first.rest, second.rest))


class _Limits:
    """Runs a program on `_Value`s. `unresolved` adds up the zeros whose limit no rule gives."""

    def __init__(self) -> None:
        self.unresolved: Array | None = None

    def run(self, program: Program, inputs: Sequence[_Value]) -> list[_Value]:
        moving = set[int | None](program.inputs)

        def apply(step: Step, operands: list[_Value]) -> list[_Value]:
            if step.name == "stop_gradient" or moving.isdisjoint(step.inputs):
                results = step.bind(*(x.value for x in operands))
                return [_Value(x, is_positive=_stays_positive(step, operands)) for x in results]
            found = zip(step.outputs, step.result_types, strict=True)
            moving.update(var for var, kind in found if var is not None and dtypes.is_inexact(kind.dtype))
            return self._apply(step, operands)

        return program.walk(inputs, _Value, apply)

    def _give_up(self, operands: Sequence[_Value], where: Array = True) -> None:
        for order in (x.order for x in operands if x.order is not None):
            self._flag(jnp.where(where & (order != 0), jnp.abs(order), 0))

    def _flag(self, zeros: Array) -> None:
        total = zeros.sum(dtype=np.float32)
        self.unresolved = total if self.unresolved is None else self.unresolved + total

    def _apply(self, step: Step, operands: list[_Value]) -> list[_Value]:
        name, values = step.name, [x.value for x in operands]
        is_real = all(dtypes.is_floating(kind.dtype) for kind in step.result_types)
        if name in ("eq", "ne") and any(map(varies, values)) and step.inputs[0] != step.inputs[1]:
            # A branch that is taken at zero alone has the derivative of neither side.
            gap = values[0] - values[1]
            self._flag(jnp.where((values[0] == 0) & (values[1] == 0), gap, 0))
        if not any(map(varies, values)) or not rules.inexact_results(step):
            return [_Value(x) for x in step.bind(*values)]
        if is_real and name == "custom_jvp_call" and (results := self._custom(step, operands)):
            return results
        if is_real and any(x.order is not None for x in operands):
            if _is_linear(step) or name == COUNTED_SUM:
                return self._linear(step, operands)
            if name in _RULES and (result := _RULES[name](self, step, *operands)) is not None:
                return [result]
        self._give_up(operands)
        if not is_real:
            return [_Value(x) for x in step.bind(*values)]
        if name == "log1p" or (name == "log" and not operands[0].is_positive):
            return [_log(step, values[0])]
        if name == "log":
            return [_Value(step.bind(frozen(values[0], ~(values[0] > 0)))[0])]
        return [_Value(x, is_positive=_stays_positive(step, operands)) for x in past_overflow(step, values)]

    def _linear(self, step: Step, operands: list[_Value]) -> list[_Value]:
        logs = [i for i, x in enumerate(operands) if x.order is not None]
        rests = [x.rest for x in operands]

        def of_logs(*changed: Array) -> list[Array]:
            return step.bind(*substituted(rests, logs, changed))

        finite_parts, orders = jax.jvp(of_logs, [rests[i] for i in logs], [operands[i].order for i in logs])
        results = step.bind(*(x.value for x in operands))
        if step.name in ("add", "sub"):  # `logaddexp` of two such values takes their difference.
            self._give_up(operands, jnp.isnan(results[0]))
        return list(map(_Value, results, orders, map(constant, finite_parts)))

    def product(self, step: Step, left: _Value, right: _Value) -> _Value | None:
        """A product or quotient scales the order of one operand by the other."""
        if right.order is not None and (left.order is not None or step.name == "div"):
            return None
        log, scale = (left, right.rest) if right.order is None else (right, left.rest)

        def scaled(values: Array, by: Array) -> Array:
            return step.bind(*((values, by) if log is left else (by, values)))[0]

        is_whole = (jnp.abs(scale) == 1) | ((scale == jnp.round(scale)) & (step.name != "div"))
        usable = lax.is_finite(scale) & ((scale != 0) | (step.name != "div"))
        skew = jnp.where(is_whole, 1, 1 / _OFF_ONE if step.name == "div" else _OFF_ONE).astype(scale.dtype)
        order = scaled(log.order, jnp.where(usable, scale * skew, 1))
        return _Value(past_overflow(step, [left.value, right.value])[0], order, scaled(log.rest, scale))

    def exp(self, step: Step, log: _Value) -> _Value:
        order = log.order
        self._give_up([log], (order < 1) & (log.rest > -np.inf))
        change = jnp.where(order == 1, _saturated_exp(log.rest), 0) * (order - constant(order))
        return _Value(past_overflow(step, [log.value])[0] + change)

    def absolute(self, step: Step, x: _Value) -> _Value:
        chosen = _select(x.value < 0, _Value(-x.value, -x.order, -x.rest), x)
        return chosen._replace(value=step.bind(x.value)[0])

    def extreme(self, step: Step, left: _Value, right: _Value) -> _Value:
        (value,) = step.bind(left.value, right.value)
        is_log = False if right.order is None else right.order != 0
        is_left = (value == left.value) & ~((value == right.value) & is_log)
        return _select(is_left, left, right)._replace(value=value)

    def largest(self, step: Step, x: _Value) -> _Value:
        (value,) = step.bind(x.value)
        order = lax.reduce_sum(x.order, step.eqn.params["axes"]) * 2.0**-12  # of no known limit
        finite = lax.is_finite(value)
        return _Value(value, jnp.where(finite, 0, order), jnp.where(finite, constant(value), 0))

    def log_sum(self, step: Step, x: _Value) -> _Value:
        """A zero term adds its derivative to a positive sum. A sum of zeros is a zero, with all of theirs."""
        vanishes, value = x.order == 1, log_sum(frozen(x.value, x.order != 0))
        rests = jnp.where(vanishes, x.rest, -np.inf)
        is_zero = value == -np.inf
        scale = constant(jnp.where(is_zero, log_sum(rests), value))
        gaps = rests - jnp.expand_dims(finite_or_zero(scale), -3)
        # Past half the range of floats, the marginal that this derivative meets may have underflowed.
        is_far = gaps > np.log(jnp.finfo(value.dtype).max) / 2
        self._give_up([x], is_far | ((x.order < 1) & (x.rest > -np.inf)))
        change = (_saturated_exp(gaps) * (x.order - constant(x.order))).sum(-3)
        order = jnp.where(is_zero & (scale > -np.inf), 1 + change, 0)
        return _Value(value + jnp.where(is_zero, 0, change), order, scale)

    def _custom(self, step: Step, operands: list[_Value]) -> list[_Value] | None:
        """The call's own rule for the results where that is finite, and its body for the others."""
        values, body = [constant(x.value) for x in operands], rules.custom_body(step)
        varying = [i for i in rules.differentiable_operands(step) if varies(values[i])]
        if not all(map(_is_arithmetic, body.steps)) or not (rule := rules.tangents_if_linear(step, varying)):
            return None
        finite = [(operands[i].value, lax.is_finite(values[i])) for i in varying]
        probes = rule(*values, *(jnp.where(where, jnp.ones_like(x), np.nan) for x, where in finite))
        steps = {step for step, _ in carrying_steps(rule, list(range(len(values), len(rule.inputs))))}
        changes = rule.walk(
            [*values, *(jnp.where(where, x - constant(x), 0) for x, where in finite)],
            lambda value: value,
            lambda step, given: past_overflow(step, given) if step in steps else step.bind(*given),
        )
        results = zip(step.bind(*values), probes, changes, self.run(body, operands), strict=True)
        return [
            _select(lax.is_finite(value) & lax.is_finite(probe), _Value(value + change), by_body)
            for value, probe, change, by_body in results
        ]


_RULES: dict[str, Callable[..., _Value | None]] = {
    **dict.fromkeys(["mul", "div", "dot_general"], _Limits.product),
    **dict.fromkeys(["max", "min"], _Limits.extreme),
    "exp": _Limits.exp,
    "abs": _Limits.absolute,
    "reduce_max": _Limits.largest,
    LOG_SUM: _Limits.log_sum,
}


def _is_linear(step: Step) -> bool:
    if step.name == "scan":
        return all(map(_is_linear, step.bodies[0].steps))
    return step.name in primitives.LINEAR or bool(step.inputs and moved_operands(step) is not None)


def _is_arithmetic(step: Step) -> bool:
    """Whether the step's plain derivative can stand in for a custom rule. That of a loop cannot."""
    families = primitives.ELEMENTWISE | primitives.LINEAR | primitives.REDUCTIONS
    families |= {"bitcast_convert_type", "custom_jvp_call", "dot_general", "iota"}
    return step.name in families - primitives.NO_DERIVATIVE or bool(step.inputs and moved_operands(step))


def _stays_positive(step: Step, operands: Sequence[_Value]) -> bool:
    if step.name in ("exp", "logistic"):
        return True
    keeps_sign = step.name in ("add", "div", "mul", "reduce_sum", "square", "sqrt") or moved_operands(step)
    floats = [x for x in operands if dtypes.is_floating(x.value.dtype)]
    return bool(keeps_sign) and all(
        x.is_positive or (is_known(x.value) and (x.value >= 0).all()) for x in floats
    )


def _log(step: Step, x: Array) -> _Value:
    root = -1 if step.name == "log1p" else 0
    is_zero = x == root
    (rest,) = step.bind(frozen(jnp.where(is_zero, root + 1, x), jnp.isnan(x)))
    return _Value(jnp.where(is_zero, -np.inf, rest), jnp.where(is_zero, x + (1 - root), 0), constant(rest))
