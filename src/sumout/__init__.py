"""Sum the discrete variables out of probabilistic tensor programs, exactly, on JAX."""

from sumout.errors import ImpossibleModelError, IntractableError, SumoutError, TracedStructureError

__all__ = [
    "ImpossibleModelError",
    "IntractableError",
    "SumoutError",
    "TracedStructureError",
]
