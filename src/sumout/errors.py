"""The errors that sumout raises on purpose. Each message names the cause and the fix."""

from typing import Any

from sumout._base.paths import place_lines


class SumoutError(Exception):
    """The base of sumout's own errors."""


class IntractableError(SumoutError):
    """An exact answer would need more memory than the budget allows."""

    refusal: Any = None  # the cause and the variables as data, for the front ends


class TracedStructureError(SumoutError, TypeError):
    """A value that decides the model's structure is traced, so it cannot be read."""


class ImpossibleModelError(SumoutError, ValueError):
    """Every joint state has probability zero, so there is no posterior."""


class AxisError(SumoutError, ValueError, IndexError):
    """A named axis is unknown, has two sizes, or is indexed out of range."""


class MissingRuleError(SumoutError, NotImplementedError):
    """A term has no adjoint rule in the semiring that was asked for."""


class FoundValue(SumoutError):
    """`find_by_value` met its query.

    `value` is at index `element` of a result of `primitive`, which is a name, at `filename` and `lineno`.
    `iteration` has the step of each enclosing loop, outermost first.
    """

    def __init__(
        self,
        value: complex,
        primitive: str,
        filename: str | None,
        lineno: int | None,
        iteration: tuple[int, ...],
        element: tuple[int, ...],
    ) -> None:
        super().__init__(value, primitive, filename, lineno, iteration, element)
        self.value, self.primitive, self.filename, self.lineno = value, primitive, filename, lineno
        self.iteration, self.element = iteration, element

    def __str__(self) -> str:
        lines = [f"Found {self.value} in the result of `{self.primitive}`"]
        lines += place_lines(self.filename, self.lineno, self.iteration)
        return "\n  ".join([*lines, f"element: {list(self.element)}"])


class OpaqueBodyWarning(UserWarning):
    """Interception met code that it cannot enter, and ran it as it is."""


class RangeWarning(UserWarning):
    """The values that a variable is summed over leave out probability that matters."""
