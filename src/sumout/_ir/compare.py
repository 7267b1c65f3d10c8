"""Whether two jaxprs are the same program."""

from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, Literal

# Closures that JAX makes anew each time it traces a custom rule.
_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule", "transpose_thunk"})


def same_program(a: Jaxpr, b: Jaxpr, *, ignore_rules: bool = False) -> bool:
    """True only if `a` and `b` match equation by equation, up to the names of variables.

    With `ignore_rules`, custom derivative and batching rules are not compared.
    """
    if a is b:
        return True
    if len(a.eqns) != len(b.eqns) or not _same_value(a.consts, b.consts, ignore_rules):
        return False
    partner: dict[Any, Any] = {}

    def define(ours: list[Any], theirs: list[Any]) -> bool:
        partner.update(zip(ours, theirs, strict=False))
        return [var.aval for var in ours] == [var.aval for var in theirs]

    def match(ours: list[Any], theirs: list[Any]) -> bool:
        return len(ours) == len(theirs) and all(
            _same_literal(x, y) if isinstance(x, Literal) else partner[x] is y
            for x, y in zip(ours, theirs, strict=True)
        )

    return (
        define(a.all_invars, b.all_invars)
        and all(
            x.primitive is y.primitive
            and x.ctx is y.ctx
            and x.params.keys() == y.params.keys()
            and match(x.invars, y.invars)
            and define(x.outvars, y.outvars)
            and all(
                (ignore_rules and key in _RULES) or _same_value(value, y.params[key], ignore_rules)
                for key, value in x.params.items()
            )
            for x, y in zip(a.eqns, b.eqns, strict=True)
        )
        and match(a.outvars, b.outvars)
    )


def _same_literal(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or (a.aval.shape, a.aval.dtype) != (b.aval.shape, b.aval.dtype):
        return False
    return a.val is b.val or _bytes(a) == _bytes(b)


def _bytes(literal: Any) -> bytes:
    return np.asarray(literal.val, literal.aval.dtype).tobytes()


def _same_value(a: Any, b: Any, ignore_rules: bool) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Jaxpr):
        return same_program(a, b, ignore_rules=ignore_rules)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(_same_value(x, y, ignore_rules) for x, y in zip(a, b, strict=True))
    if isinstance(a, np.ndarray):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    return not hasattr(a, "__array__") and (a == b) is True
