"""Sum the discrete variables out of probabilistic tensor programs, exactly, on JAX."""

from sumout import dtypes
from sumout._intercept.by_value import find_by_value
from sumout._intercept.callback import callback_transform, rewrite
from sumout._intercept.nan import find_nan
from sumout._intercept.origin import NanOrigin
from sumout._static.jit import jit
from sumout.errors import (
    FoundValue,
    ImpossibleModelError,
    IntractableError,
    OpaqueBodyWarning,
    SumoutError,
    TracedStructureError,
)

__all__ = [
    "FoundValue",
    "ImpossibleModelError",
    "IntractableError",
    "NanOrigin",
    "OpaqueBodyWarning",
    "SumoutError",
    "TracedStructureError",
    "callback_transform",
    "dtypes",
    "find_by_value",
    "find_nan",
    "jit",
    "rewrite",
]
