"""Why a model cannot be summed out: as data, and as the message that says what to do."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sumout._base.text import format_bytes
from sumout._graph.variables import Variables
from sumout.errors import IntractableError

_REWRITE = (
    "Write the log density as a sum of terms that each read only a few of these variables, give them fewer "
    "states, leave some of them to a sampler, or pass a larger `memory_budget`."
)


class Cause(enum.Enum):
    """Each value is the explanation, with the fields of `refuse`."""

    WIDE_TABLE = "Summing exactly over {names} needs {needed} or more, and the memory budget is {budget}."
    MANY_TABLES = (
        "Summing exactly needs {needed} or more, and the memory budget is {budget}. No one table is too "
        "large, but there are many; the widest is over {names}."
    )
    MANY_VARIABLES = (
        "Summing exactly over {arrays} needs {needed} or more, and the memory budget is {budget}."
    )
    MANY_TERMS = (
        "Summing exactly over {names} needs {needed} or more to analyse their terms, and the memory budget "
        "is {budget}."
    )
    LONG_LOOP = "A loop carries a value that reads the discrete variables of all earlier steps."


@dataclass(frozen=True, eq=False)
class Refusal:
    """An IntractableError's `refusal`. `ids` has the variables' numbers, and `needed` is in bytes."""

    cause: Cause
    variables: Variables
    ids: np.ndarray
    needed: int
    lines: tuple[str, ...]

    @property
    def arrays(self) -> list[str]:
        """The names of the arrays that hold the variables."""
        return [self.variables.blocks[i].name for i in np.unique(self.variables.block_of(self.ids))]


def refuse(
    cause: Cause,
    variables: Variables,
    ids: np.ndarray,
    entries: int,
    lines: Iterable[object],
    advice: str = _REWRITE,
) -> IntractableError:
    """The error for variables, coupled at these source lines, that would need this many table entries."""
    places = tuple(str(line) for line in dict.fromkeys(lines) if line is not None)
    refusal = Refusal(cause, variables, np.unique(ids[ids >= 0]), variables.bytes_for(entries), places)
    explanation = cause.value.format(
        names=variables.describe(ids),
        arrays=", ".join(refusal.arrays[:6]),
        needed=format_bytes(refusal.needed),
        budget=format_bytes(variables.budget),
    )
    where = " They are coupled at" + "".join(f"\n    {line}" for line in places) + "\n" if places else " "
    error = IntractableError(explanation + where + advice)
    error.refusal = refusal
    return error
