"""Which entries of a staged array are the same whatever the parameters, worked out in NumPy."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sumout import dtypes
from sumout._base.arrays import Shape, contract, is_known
from sumout._discover import moves
from sumout._discover.interpret import on_data
from sumout._discover.table import plain
from sumout._ir import axes, rules, views
from sumout._ir.carries import moved_operands
from sumout._ir.elementwise import op_of
from sumout._ir.primitives import ADDITIONS, CUSTOM_DERIVATIVES, ELEMENTWISE, KEEP_NON_FINITE
from sumout._ir.program import Program, Step, eagerly

# An entry varies; or it has no derivative; or it is some infinity or NaN; or its value is known.
VARIES, FIXED, NOT_FINITE, KNOWN = map(np.uint8, range(4))

# Larger arrays are not followed, as their flags would take too much of the host's memory.
_MAX_ENTRIES = 2**26
# A loop whose flags have not settled by then counts as varying everywhere.
_MAX_ROUNDS = 64


class Constancy(NamedTuple):
    """What holds of each entry of an array at all parameters.

    `kind` and `value` broadcast to the array's shape. A value counts only where the kind is KNOWN. Unless
    it `is_certain`, it may rest on parameters being finite, as that of `0 * p` does, and be NaN instead.
    """

    kind: np.ndarray
    value: np.ndarray
    is_certain: bool = False

    @property
    def fixed(self) -> np.ndarray:
        return self.kind != VARIES

    @property
    def not_finite(self) -> np.ndarray:
        return (self.kind == NOT_FINITE) | ((self.kind == KNOWN) & ~np.isfinite(self.value))

    def equals(self, value: float) -> np.ndarray:
        return (self.kind == KNOWN) & (self.value == value)

    def but(self, where: np.ndarray, kind: np.uint8, value: np.ndarray | float = 0) -> "Constancy":
        if not where.any():
            return self
        return Constancy(
            np.where(where, kind, self.kind), np.where(where, value, self.value).astype(self.value.dtype)
        )


def of_constant(value: object) -> Constancy | None:
    return Constancy(np.asarray(KNOWN), value, True) if isinstance(value, np.ndarray) else None


def _varying(dtype: np.dtype) -> Constancy:
    return Constancy(np.asarray(VARIES), np.zeros((), dtype))


def results(step: Step, operands: Sequence[Constancy | None]) -> list[Constancy | None]:
    """None where every entry varies, or may."""
    by_rule = _by_rule(step, operands)
    if all(x is not None and x.is_certain and (x.kind == KNOWN).all() for x in operands):
        return [x and x._replace(is_certain=True) for x in by_rule]
    floats = [
        x for x, kind in zip(operands, step.operand_types, strict=True) if dtypes.is_inexact(kind.dtype)
    ]
    if all(x is None or x.is_certain for x in floats):
        return by_rule
    # A test of a value that may be NaN can go either way.
    return [
        x if x is None or dtypes.is_inexact(kind.dtype) else x._replace(kind=np.minimum(x.kind, FIXED))
        for x, kind in zip(by_rule, step.result_types, strict=True)
    ]


def _by_rule(step: Step, operands: Sequence[Constancy | None]) -> list[Constancy | None]:
    kinds = [*step.operand_types, *step.result_types]
    nothing: list[Constancy | None] = [None] * len(step.outputs)
    all_vary = bool(operands) and all(constancy is None for constancy in operands)
    if all_vary or not step.is_real or any(kind.size > _MAX_ENTRIES for kind in kinds):
        return nothing
    given = [constancy or _varying(kind.dtype) for constancy, kind in zip(operands, kinds, strict=False)]
    with np.errstate(all="ignore"):
        if step.name == "iota":
            found = [Constancy(np.asarray(KNOWN), on_data(step, [])[0].spread())]
        elif step.name == "select_n":
            found = [_select(*given)]
        elif step.name in ELEMENTWISE:
            found = [_elementwise(step, given)]
        elif (moved := moved_operands(step)) is not None:
            return _moved(step, given, moved) or nothing
        elif step.name == "reduce_sum":
            found = [_sum(given[0], kinds[0].shape, axes.worked_axes(step))]
        elif step.name in CUSTOM_DERIVATIVES:
            return through(rules.custom_body(step), operands)
        elif step.name == "dot_general":
            found = [_dot(step, *given)]
        elif step.name in ("reduce_prod", "cumprod", "cumsum"):
            found = [_running_zeros(step, given[0])]
        elif step.name == "scatter-add" and (given[1].kind == KNOWN).all():
            found = [_untouched(step, *given)]
        elif step.name in _WITH_BODIES:
            found = _WITH_BODIES[step.name](step, given)
        else:
            return nothing
    return [constancy if constancy.fixed.any() else None for constancy in found]


def through(program: Program, inputs: Sequence[Constancy | None]) -> list[Constancy | None]:
    return program.walk(inputs, of_constant, results)


def _elementwise(step: Step, given: Sequence[Constancy]) -> Constancy:
    name, dtype, op = step.name, step.result_types[0].dtype, op_of(step)
    least = functools.reduce(np.minimum, [constancy.kind for constancy in given])
    result = Constancy(np.minimum(least, FIXED), np.zeros((), dtype))
    if op.host is not None and (least == KNOWN).any():
        result = Constancy(np.where(least == KNOWN, KNOWN, result.kind), op.now(*(s.value for s in given)))
    a, b, rest = given[0], given[-1], least != KNOWN
    if name in ("and", "or") and dtypes.is_bool(dtype):
        return result.but(a.equals(name == "or") | b.equals(name == "or"), KNOWN, name == "or")
    if not dtypes.is_inexact(dtype):
        return result
    if name in KEEP_NON_FINITE or name in ("convert_element_type", "mul") or step.eqn.params.get("y", 0) > 0:
        if name == "mul":
            result = result.but(_and(a.equals(0) | b.equals(0), rest), KNOWN)
        result = result.but(_and(a.not_finite | b.not_finite, rest), NOT_FINITE)
    if name in ADDITIONS:
        for own, sign, other in ((a, 1, b), (b, -1 if name == "sub" else 1, a)):
            if (infinite := own.equals(-np.inf) | own.equals(np.inf)).any():
                result = result.but(infinite & ~other.not_finite, KNOWN, sign * own.value)
    elif name == "div":
        result = result.but(_and(a.equals(0) | b.equals(np.inf) | b.equals(-np.inf), rest), KNOWN)
        result = result.but(_and(a.not_finite | b.equals(0), rest), NOT_FINITE)
    elif name == "pow":
        result = result.but(_and(a.equals(0), rest), FIXED).but(b.equals(0), KNOWN, 1)
    return result


def _and(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first & second if first.any() else first


def _select(which: Constancy, *cases: Constancy) -> Constancy:
    result = Constancy(
        np.minimum(functools.reduce(np.minimum, [case.kind for case in cases]), FIXED), cases[0].value
    )
    result = result.but(functools.reduce(np.logical_and, [case.not_finite for case in cases]), NOT_FINITE)
    same = functools.reduce(np.logical_and, [case.equals(cases[0].value) for case in cases])  # type: ignore[arg-type]
    result = result.but(same, KNOWN, cases[0].value)
    for i, case in enumerate(cases):
        result = result.but(which.equals(i), case.kind, case.value)  # type: ignore[arg-type]
    return result


def _moved(step: Step, given: Sequence[Constancy], moved: range) -> list[Constancy | None] | None:
    if any((s.kind != KNOWN).any() for i, s in enumerate(given) if i not in moved):
        return None
    if not any(given[i].fixed.any() for i in moved):
        return None

    def move(field: str) -> list[np.ndarray]:
        operands = (
            np.broadcast_to(getattr(constancy, field) if i in moved else constancy.value, kind.shape)
            for i, (constancy, kind) in enumerate(zip(given, step.operand_types, strict=True))
        )
        return [table.spread() for table in on_data(step.with_fill(0), operands)]

    kinds, values = move("kind"), move("value")
    if not all(map(is_known, [*kinds, *values])):  # A very large result is left to XLA.
        return None
    return [Constancy(*pair) for pair in zip(kinds, values, strict=True)]


def _sum(constancy: Constancy, shape: Shape, along: axes.Axes) -> Constancy:
    def over(mask: np.ndarray, reduce: np.ufunc) -> np.ndarray:
        return np.asarray(reduce.reduce(mask.reshape(mask.shape or (1,) * len(shape)), along))

    result = Constancy(
        np.where(over(constancy.fixed, np.logical_and), FIXED, VARIES), np.zeros((), constancy.value.dtype)
    )
    result = result.but(over(constancy.not_finite, np.logical_or), NOT_FINITE)
    if (known := over(constancy.kind == KNOWN, np.logical_and)).any():
        result = result.but(known, KNOWN, np.broadcast_to(constancy.value, shape).sum(along))
    return result


def _running_zeros(step: Step, constancy: Constancy) -> Constancy:
    """A product is zero from its first zero on, and a sum until its first other term."""
    result, zero = _varying(step.result_types[0].dtype), constancy.equals(0)
    if not zero.any():
        return result
    zero, along = np.broadcast_to(zero, step.operand_types[0].shape), axes.worked_axes(step)
    if step.name == "reduce_prod":
        return result.but(np.asarray(zero.any(along)), KNOWN)
    flipped = along if axes.runs_backwards(step) else ()
    combine = np.logical_or if step.name == "cumprod" else np.logical_and
    return result.but(np.flip(combine.accumulate(np.flip(zero, flipped), along[0]), flipped), KNOWN)


def _untouched(step: Step, operand: Constancy, indices: Constancy, updates: Constancy) -> Constancy:
    """The entries to which a scatter adds nothing."""
    if not operand.fixed.any():
        return operand
    given = zip((0, indices.value, ~updates.equals(0)), step.operand_types, strict=True)
    (hits,) = eagerly(
        step.bind, [np.broadcast_to(np.asarray(x, kind.dtype), kind.shape) for x, kind in given]
    )
    return operand.but(hits != 0, VARIES)


def _run(program: Program, inputs: Sequence[Constancy]) -> list[Constancy]:
    """Through a body. A custom rule in it may give a derivative to a constant, so its results all vary."""

    def apply(step: Step, operands: list[Constancy | None]) -> list[Constancy | None]:
        is_custom = step.name in CUSTOM_DERIVATIVES
        return results(step, [None] * len(operands) if is_custom else operands)

    found = program.walk([x if x.fixed.any() else None for x in inputs], of_constant, apply)
    return [x or _varying(program.types[var].dtype) for x, var in zip(found, program.outputs, strict=True)]


def _settled(
    start: list[Constancy], advance: Callable[[list[Constancy]], Sequence[Constancy]]
) -> list[Constancy]:
    """What holds at the start and after any number of steps."""
    either = _varying(np.dtype(np.int32))
    for _ in range(_MAX_ROUNDS):
        wider = [_select(either, old, new) for old, new in zip(start, advance(start), strict=True)]
        if all((old.kind == new.kind).all() for old, new in zip(start, wider, strict=True)):
            return start
        start = wider
    return [_varying(constancy.value.dtype) for constancy in start]


def _cond(step: Step, given: list[Constancy]) -> list[Constancy]:
    branches = [_run(body, given[1:]) for body in step.bodies]
    return [_select(given[0], *cases) for cases in zip(*branches, strict=True)]


def _scan(step: Step, given: list[Constancy]) -> list[Constancy]:
    consts, start, xs = views.scan_view(step.eqn.params).split_inputs(given)
    rows = [_any_row(x) for x in xs]

    def advance(carry: list[Constancy]) -> list[Constancy]:
        return _run(step.bodies[0], [*consts, *carry, *rows])

    end = _settled(list(start), lambda carry: advance(carry)[: len(start)])
    stacked = [[x[None] if x.ndim else x for x in (y.kind, y.value)] for y in advance(end)[len(start) :]]
    return [*end, *(Constancy(kind, value) for kind, value in stacked)]


def _any_row(constancy: Constancy) -> Constancy:
    kind, value = (x if x.ndim else x[None] for x in np.broadcast_arrays(*constancy[:2]))
    same = ((kind == KNOWN) & (value == value[0])).all(0)
    return Constancy(np.where(same, KNOWN, np.minimum(kind.min(0), FIXED)), np.asarray(value[0]))


def _linear_solve(step: Step, given: list[Constancy]) -> list[Constancy]:
    """An inverse is a polynomial in the matrix, so the solution is zero where no power of it reaches."""
    product, own, sides = rules.linear_system(step, given)
    found = [_varying(kind.dtype) for kind in step.result_types]

    def zeros(constancies: Sequence[Constancy]) -> list[Constancy]:
        return [_varying(x.value.dtype).but(x.equals(0), KNOWN) for x in constancies]

    found[: len(sides)] = _settled(zeros(sides), lambda x: zeros(_run(product, [*own, *x])))
    return found


_WITH_BODIES = {"cond": _cond, "scan": _scan, "custom_linear_solve": _linear_solve}


def _dot(step: Step, left: Constancy, right: Constancy) -> Constancy:
    view, result = axes.dot(step), _varying(step.result_types[0].dtype)
    shape = step.result_types[0].shape

    def meet(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Whether any product has both."""
        if not (first.any() and second.any()):
            return np.asarray(False)
        laid = [
            moves.rearrange(plain(np.broadcast_to(mask, kind.shape)), order).spread().astype(np.float32)
            for mask, kind, order in zip((first, second), step.operand_types, view[:2], strict=True)
        ]
        kept = np.broadcast_shapes(*(x.shape[: len(shape)] for x in laid))
        return contract(laid[0], laid[1], (*kept, *[1] * view.count)).reshape(kept) > 0

    anywhere = np.asarray(True)
    if left.equals(0).any() or right.equals(0).any():
        result = result.but(~meet(~left.equals(0), ~right.equals(0)), KNOWN)
    return result.but(meet(left.not_finite, anywhere) | meet(anywhere, right.not_finite), NOT_FINITE)
