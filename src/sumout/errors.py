"""The errors that sumout raises on purpose. Each message names the cause and the fix."""


class SumoutError(Exception):
    """The base of sumout's own errors."""


class IntractableError(SumoutError):
    """An exact answer would need more memory than the budget allows."""


class TracedStructureError(SumoutError, TypeError):
    """A value that decides the model's structure is traced, so it cannot be read."""


class ImpossibleModelError(SumoutError, ValueError):
    """Every joint state has probability zero, so there is no posterior."""
