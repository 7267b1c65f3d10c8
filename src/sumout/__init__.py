"""Sum the discrete variables out of probabilistic tensor programs, exactly, on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from sumout import dtypes
from sumout._graph.support import Discrete, Unbounded
from sumout._marginal.explain import Explanation
from sumout._marginal.marginal import Marginal, marginalize
from sumout.errors import (
    FoundValue,
    ImpossibleModelError,
    IntractableError,
    OpaqueBodyWarning,
    RangeWarning,
    SumoutError,
    TracedStructureError,
)

# The debugging tools reach deeper into JAX than the rest does, so they are imported on first use.
_DEBUGGING = {
    "NanOrigin": "intercept.origin",
    "callback_transform": "intercept.callback",
    "find_by_value": "intercept.by_value",
    "find_nan": "intercept.nan",
    "jit": "static.jit",
    "rewrite": "intercept.callback",
}

if TYPE_CHECKING:
    from sumout._debug.intercept.by_value import find_by_value
    from sumout._debug.intercept.callback import callback_transform, rewrite
    from sumout._debug.intercept.nan import find_nan
    from sumout._debug.intercept.origin import NanOrigin
    from sumout._debug.static.jit import jit
else:

    def __getattr__(name: str) -> Any:
        if name not in _DEBUGGING:
            raise AttributeError(f"module 'sumout' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"sumout._debug.{_DEBUGGING[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_DEBUGGING})


__all__ = [
    "Discrete",
    "Explanation",
    "FoundValue",
    "ImpossibleModelError",
    "IntractableError",
    "Marginal",
    "NanOrigin",
    "OpaqueBodyWarning",
    "RangeWarning",
    "SumoutError",
    "TracedStructureError",
    "Unbounded",
    "callback_transform",
    "dtypes",
    "find_by_value",
    "find_nan",
    "jit",
    "marginalize",
    "rewrite",
]
