"""What `find_nan` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sumout._base.paths import place_lines


@dataclass(frozen=True, repr=False, eq=False)
class NanOrigin:
    """Where a NaN that reaches the output was made. Print it for a report.

    Attributes:
        primitive: The name of the primitive that made it; None if no primitive did.
        filename: The file of the innermost line of your own code.
        lineno: That line's number.
        iteration: The step of each enclosing loop, outermost first. For a scan it is the position in `xs`.
        argument: Set instead of the above if the NaN came in with an argument: its path, as `"p['scale']"`.
        element: The index of the NaN in the primitive's result, or in the argument.
        operands: The primitive's operands; at that element only, if it works element by element.
        backward: Whether it arose in the backward pass of a gradient.
        output: The path of the output that it reaches.
        notes: Further remarks for the report.
        infinite: Whether the primitive made an infinity instead, from which a solver then made the NaN.
    """

    primitive: str | None = None
    filename: str | None = None
    lineno: int | None = None
    iteration: tuple[int, ...] = ()
    argument: str | None = None
    element: tuple[int, ...] = ()
    operands: tuple[Any, ...] = ()
    backward: bool = False
    output: str = "result"
    notes: tuple[str, ...] = ()
    infinite: bool = False

    def __repr__(self) -> str:
        if self.argument is not None:
            lines = [f"NaN came in with the argument {self.argument}"]
        elif self.primitive is None:
            lines = ["NaN was made outside JAX: it is a constant, or comes from Python or NumPy"]
        else:
            made = "An infinity" if self.infinite else "NaN"
            lines = [
                f"{made} made by `{self.primitive}` in the {'backward' if self.backward else 'forward'} pass"
            ]
        lines += place_lines(self.filename, self.lineno, self.iteration)
        if self.element:
            lines.append(f"element: {list(self.element)}")
        if self.operands:
            lines.append(f"operands: {', '.join(map(_brief, self.operands))}")
        return "\n  ".join([*lines, f"reaches: {self.output}", *self.notes])


def _brief(value: Any) -> str:
    if not isinstance(value, np.ndarray) or not value.ndim:
        return str(value)
    return " ".join(np.array2string(value, threshold=16, edgeitems=2, precision=6, separator=", ").split())
