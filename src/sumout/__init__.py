"""Sum the discrete variables out of probabilistic tensor programs, exactly, on JAX."""

from sumout import dtypes
from sumout._debug.intercept.by_value import find_by_value
from sumout._debug.intercept.callback import callback_transform, rewrite
from sumout._debug.intercept.nan import find_nan
from sumout._debug.intercept.origin import NanOrigin
from sumout._debug.static.jit import jit
from sumout._graph.support import Discrete
from sumout._marginal.explain import Explanation
from sumout._marginal.marginal import Marginal, marginalize
from sumout.errors import (
    FoundValue,
    ImpossibleModelError,
    IntractableError,
    OpaqueBodyWarning,
    SumoutError,
    TracedStructureError,
)

__all__ = [
    "Discrete",
    "Explanation",
    "FoundValue",
    "ImpossibleModelError",
    "IntractableError",
    "Marginal",
    "NanOrigin",
    "OpaqueBodyWarning",
    "SumoutError",
    "TracedStructureError",
    "callback_transform",
    "dtypes",
    "find_by_value",
    "find_nan",
    "jit",
    "marginalize",
    "rewrite",
]
