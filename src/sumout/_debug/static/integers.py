"""Whether a program's arithmetic on traced Python integers gives what Python would."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from sumout import dtypes
from sumout._ir import views

_TOO_LARGE = 2**64


def _power(base: int, exponent: int) -> int:
    return base**exponent if exponent >= 0 and (exponent < 64 or abs(base) < 2) else _TOO_LARGE


def _shift_left(value: int, count: int) -> int:
    return value << count if 0 <= count < 64 else _TOO_LARGE


_OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "square": lambda x: x * x,
    "shift_left": _shift_left,
    "neg": operator.neg,
    "not": operator.invert,
    "abs": abs,
    "max": max,
    "min": min,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_right_arithmetic": lambda value, count: value >> max(count, 0),
    "floor_divide": lambda x, y: x // y if y else _TOO_LARGE,
    "remainder": lambda x, y: x % y if y else _TOO_LARGE,
    "convert_element_type": int,
    "stage": int,
}
# A comparison counts as 0 or 1 in further arithmetic.
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")}


class IntegerArithmetic:
    """The part of a jaxpr that computes weak integers from Python integers, ready to redo in Python."""

    def __init__(self, jaxpr: Jaxpr, inputs: Mapping[int, Any]) -> None:
        """`inputs` maps the position of each input that is a Python integer to a label."""
        self._labels = list(inputs.values())
        self._steps: list[tuple[Callable[..., int], Sequence[int]]] = []
        self._limit = int(jnp.iinfo(dtypes.default_int()).max)
        self._collect(jaxpr, {jaxpr.invars[position]: slot for slot, position in enumerate(inputs)})

    def is_exact(self, integers: Any) -> bool:
        """Whether nothing wraps around when the input with each label is `integers[label]`."""
        if not self._steps:
            return True
        slots = [integers[label] for label in self._labels]
        for operation, operands in self._steps:
            slots.append(operation(*[slots[i] for i in operands]))
            if not -self._limit - 1 <= slots[-1] <= self._limit:
                return False
        return True

    def _add(self, operation: Callable[..., int], operands: Sequence[int]) -> int:
        self._steps.append((operation, operands))
        return len(self._labels) + len(self._steps) - 1

    def _collect(self, jaxpr: Jaxpr, slots: dict[Any, int]) -> None:
        for eqn in jaxpr.eqns:
            variables = [atom for atom in eqn.invars if not isinstance(atom, Literal)]
            if not any(var in slots for var in variables):
                continue
            operations = _operations(eqn)
            if operations and all(var in slots for var in variables):
                operands = [
                    self._add(int(atom.val).__int__, ()) if isinstance(atom, Literal) else slots[atom]
                    for atom in eqn.invars
                ]
                for var, operation in zip(eqn.outvars, operations, strict=True):
                    slots[var] = self._add(operation, operands)
                continue
            for body, atoms in _closures(eqn):
                passed = zip(body.invars, atoms, strict=False)
                self._collect(body, {v: slots[a] for v, a in passed if a in variables and a in slots})


def _operations(eqn: JaxprEqn) -> list[Callable[..., int]]:
    """What Python does for each of the equation's results; none if it is no arithmetic on weak integers."""
    name = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
    if eqn.primitive.name == "shift_right_logical":  # Part of JAX's `2**n`, which is wrong for most `n`.
        return [lambda *_: _TOO_LARGE]
    avals: list[Any] = [var.aval for var in eqn.outvars]
    if not all(getattr(aval, "weak_type", False) and not aval.shape for aval in avals):
        return []
    if eqn.primitive.name in _COMPARISONS:
        return [_COMPARISONS[name]]
    if any(aval.dtype != dtypes.default_int() for aval in avals):
        return []
    if eqn.primitive.name == "integer_pow":
        return [lambda base: _power(base, eqn.params["y"])]
    names = ["floor_divide", "remainder"] if name == "divmod" else [name]
    return [_OPERATIONS[name] for name in names if name in _OPERATIONS] if len(names) == len(avals) else []


def _closures(eqn: JaxprEqn) -> list[tuple[Jaxpr, Sequence[Any]]]:
    """Each body of a loop or cond, with the operands for its leading inputs, which no step changes."""
    if eqn.primitive.name == "scan":
        scan = views.scan_view(eqn.params)
        return [(scan.body, scan.split_inputs(eqn.invars)[0])]
    if eqn.primitive.name == "while":
        loop = views.while_view(eqn.params)
        for_predicate, for_body, _ = loop.split_inputs(eqn.invars)
        return [(loop.predicate, for_predicate), (loop.body, for_body)]
    if eqn.primitive.name == "cond":
        return [(branch, eqn.invars[1:]) for branch in eqn.params["branches"]]
    return []
