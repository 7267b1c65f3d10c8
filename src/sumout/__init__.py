"""Sum the discrete variables out of probabilistic tensor programs, exactly, on JAX."""

from sumout import dtypes
from sumout._explain import Explanation
from sumout._intercept.by_value import find_by_value
from sumout._intercept.callback import callback_transform, rewrite
from sumout._intercept.nan import find_nan
from sumout._intercept.origin import NanOrigin
from sumout._marginal import Marginal, marginalize
from sumout._static.jit import jit
from sumout._support import Discrete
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
