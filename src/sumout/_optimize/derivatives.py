"""Keep impossible states and masked data out of derivatives.

Plain autodiff meets 0 * inf at `log(z * p)` for z = 0. An entry that is the same whatever the parameters
has no derivative, so it is frozen around each non-linear primitive. So is a NaN, which is masked later
or makes the value NaN. A zero that the parameters cause is left to `limits`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout import dtypes
from sumout._base.arrays import Array, is_known, reshape, shrink
from sumout._ir import rules
from sumout._ir.carries import moved_operands
from sumout._ir.elementwise import is_elementwise
from sumout._ir.primitives import (
    BOUNDED_DERIVATIVE,
    CUSTOM_DERIVATIVES,
    DROPPING,
    ELEMENTWISE,
    MATRIX_PRODUCTS,
)
from sumout._ir.program import Program, Step
from sumout._optimize import constants
from sumout._optimize.constants import KNOWN, VARIES, Constancy
from sumout._optimize.overflow import constant, frozen
from sumout.errors import SumoutError

_NOWHERE = np.asarray(False)


class _Tracked(NamedTuple):
    value: Array
    constancy: Constancy | None

    @property
    def fixed(self) -> np.ndarray:
        return _NOWHERE if self.constancy is None else self.constancy.fixed

    def protected(self) -> Array:
        """The value, with no derivative at its fixed entries."""
        return _freeze(self.value, self.fixed)


def run_protected(program: Program, *inputs: Array) -> list[Array]:
    """The program's results, with the same values and with no derivative through constant entries."""
    maskable: set[int | None] = set()
    for step in reversed(program.steps):
        if step.name in DROPPING or maskable.intersection(step.outputs):
            maskable.update(var for var in step.inputs if var is not None)

    from_missing: set[int | None] = {var for var, x in program.constants.items() if _has_nan(x)}
    before_reshapes: dict[int | None, Array] = {}

    def apply(step: Step, operands: list[_Tracked]) -> list[_Tracked]:
        is_maskable = bool(maskable.intersection(step.outputs))
        missing = [x for var, x in zip(step.inputs, operands, strict=True) if var in from_missing]
        if missing:
            from_missing.update(var for var in step.outputs if var is not None)
        if step.name == "reshape" and step.eqn.params["dimensions"] is None:
            # Discovery leaves long runs of these, which every later pass would have to trace.
            first = before_reshapes[step.outputs[0]] = before_reshapes.get(step.inputs[0], operands[0].value)
            constancy = constants.results(step, [operands[0].constancy])[0]
            return [_Tracked(reshape(first, step.result_types[0].shape), constancy)]
        is_static = step.name == "dot_general" and all(is_known(x.value) for x in missing)
        if missing and is_maskable and step.name in MATRIX_PRODUCTS and not is_static:
            return _past_nan(step, operands)
        return _protected(step, operands, is_maskable)

    results = program.walk(
        [_Tracked(x, None) for x in inputs], lambda x: _Tracked(x, constants.of_constant(x)), apply
    )
    return [result.value for result in results]


def _has_nan(value: Array) -> bool:
    """A lone NaN is no missing datum: it is what a function returns outside its domain."""
    return is_known(value) and value.size > 1 and dtypes.is_inexact(value.dtype) and np.isnan(value).any()


def _freeze(value: Array, where: Array) -> Array:
    if is_known(value) or not dtypes.is_inexact(value.dtype):
        return value
    if is_known(where):
        if not where.any():
            return value
        where = shrink(where)
    return frozen(value, where)


def _protected(step: Step, operands: list[_Tracked], maskable: bool) -> list[_Tracked]:
    values, found = [x.value for x in operands], constants.results(step, [x.constancy for x in operands])
    if step.name in BOUNDED_DERIVATIVE or moved_operands(step) is not None or not rules.inexact_results(step):
        return list(map(_Tracked, step.bind(*values), found))
    if step.name == "dot_general":
        return [_Tracked(_past_missing_data(step, values, found[0]), found[0])]
    by_element = step.name in ELEMENTWISE
    if step.name in CUSTOM_DERIVATIVES:
        by_element, found = is_elementwise(rules.custom_body(step)), _by_rule(step, operands, found)
        # The call was traced at its operands' shapes, so they cannot be broadcast to be fixed.
        if by_element and any(not is_known(x) and x.shape != step.result_types[0].shape for x in values):
            result = _past_missing_data(step, [x.protected() for x in operands], found[0])
            return [_Tracked(_Tracked(result, found[0]).protected(), found[0])]
    if not by_element:
        results = step.bind(*(x.protected() for x in operands))
        return [x._replace(value=x.protected()) for x in map(_Tracked, results, found)]

    constancy = found[0]
    if step.name == "mul":
        fixed = _NOWHERE if constancy is None else constancy.not_finite
        values = [_freeze(value, fixed) for value in values]
    else:
        fixed = _NOWHERE if constancy is None else constancy.fixed
        values = [_freeze(x.value, fixed | x.fixed) for x in operands]
    if maskable and not _scales_by_data(step, values):
        (result,) = step.bind(*map(constant, values))
        is_nan = lax.ne(result, result)
        values = [_freeze(value, is_nan) for value in values]
    return [_Tracked(_freeze(step.bind(*values)[0], fixed), constancy)]


def _scales_by_data(step: Step, values: Sequence[Array]) -> bool:
    return (step.name == "mul" and any(map(is_known, values))) or (step.name == "div" and is_known(values[1]))


def _past_missing_data(step: Step, values: Sequence[Array], constancy: Constancy | None) -> Array:
    """Results that missing data make NaN may be masked later, and must not make other derivatives NaN."""
    (result,) = step.bind(*values)
    if constancy is None or not constancy.not_finite.any():
        return result
    (finite,) = step.bind(*(np.where(np.isnan(x), np.ones_like(x), x) if is_known(x) else x for x in values))
    return jnp.where(constancy.not_finite, lax.stop_gradient(result), finite)


def _past_nan(step: Step, operands: Sequence[_Tracked]) -> list[_Tracked]:
    """The same for operands that were computed from such data, whose NaNs show only at run time."""
    values = [x.protected() for x in operands]
    found = constants.results(step, [x.constancy for x in operands])
    results = step.bind(*map(constant, values))
    finite = step.bind(*(jnp.where(jnp.isnan(x), jnp.ones_like(x), x) for x in values))
    merged = [
        jnp.where(jnp.isfinite(result), other, result) for result, other in zip(results, finite, strict=True)
    ]
    return list(map(_Tracked, merged, found))


def _by_rule(
    step: Step, operands: Sequence[_Tracked], found: list[Constancy | None]
) -> list[Constancy | None]:
    """A custom rule may give a derivative where its body has none, so it must confirm each fixed entry."""
    if all(constancy is None for constancy in found):
        return found
    active = [i for i in rules.differentiable_operands(step) if not is_known(operands[i].value)]
    derivatives: dict[int, Constancy | None] = {}
    if (rule := rules.tangents_if_linear(step, active)) is not None:
        still = [
            Constancy(np.where(operands[i].fixed, KNOWN, VARIES), np.zeros((), operands[i].value.dtype))
            for i in active
        ]
        through_rule = constants.through(rule, [*(x.constancy for x in operands), *still])
        derivatives = dict(zip(rules.inexact_results(step), through_rule, strict=True))
    confirmed: list[Constancy | None] = []
    for i, constancy in enumerate(found):
        derivative = derivatives.get(i)
        flat = _NOWHERE if derivative is None else derivative.equals(0) | derivative.not_finite
        confirmed.append(
            constancy
            and constancy._replace(kind=np.where(flat | constancy.not_finite, constancy.kind, VARIES))
        )
    return confirmed


@jax.custom_jvp
def without_derivative(values: Array) -> Array:
    """For the operands of a custom rule whose own derivatives may need entries that were merged."""
    return values


@without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise SumoutError(
        "Equal entries of a table are computed once, but a higher derivative of a `custom_jvp` may tell them "
        "apart. Let the function's body read everything that its derivatives do, or pass the data as a "
        "floating argument, which keeps every row apart."
    )
