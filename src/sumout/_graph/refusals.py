"""Why a model cannot be summed out: as data, and as the message that says what to do."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sumout._base.text import format_bytes, format_shape
from sumout._graph.variables import Variables, joint_states
from sumout.errors import IntractableError

# A table over no more variables than this is too large because of their states, and not their number.
FEW_VARIABLES = 4
_LARGE_MACHINE = 2**40  # bytes


class Cause(enum.Enum):
    """Each value is the explanation and the rewrite that fits, with the fields of `refuse`."""

    WIDE_TABLE = (
        "Summing exactly over {names} {needs}. One value depends on all of them at once, so it takes one "
        "wide table of their joint states.",
        "Write that line as a sum of terms that each read a few of them. If it reads them through a summary, "
        "such as a running score, make the summary a discrete variable that each step updates",
    )
    MANY_STATES = (
        "Summing exactly over {names} {needs}. They are few, but have so many states that one wide table, of "
        "{shape}, is too large.",
        "Narrow their ranges to the values that matter, or use a coarser grid",
    )
    DENSE_GRAPH = (
        "Summing exactly over {names} {needs}. Each term is small, but the terms form so many cycles, as in "
        "a grid or among all pairs, that the best order found needs wide tables.",
        "Split any term that is a sum of smaller ones. Otherwise couple fewer neighbours, as in a chain, a "
        "tree or a narrow strip, or carry the dependence by continuous variables",
    )
    MANY_TABLES = (
        "Summing exactly {needs}. No one table is too large, but there are many: as much as {count:,} of the "
        "widest, which is {shape}, over {names}.",
        "If those terms can be the same at every step or site, compute them once and index the result, so "
        "that they share a table. Otherwise use fewer states, or sum independent parts in separate calls",
    )
    MANY_VARIABLES = (
        "Summing exactly over {arrays} {needs}. Even with no terms, each variable needs a table.",
        "Use fewer states, or sum independent rows in separate calls",
    )
    MANY_TERMS = (
        "Summing exactly over {names} {needs}. That is to list their terms, which are too many, as all pairs "
        "would be.",
        "If most of the terms are zero, compute only the others, with arrays of indices such as "
        "`z[first] * z[second]`",
    )
    LONG_LOOP = ("A loop carries a value that reads the discrete variables of all earlier steps.", "")


@dataclass(frozen=True, eq=False)
class Refusal:
    """An IntractableError's `refusal`. `ids` has the variables' numbers, and `needed` is in bytes.

    If it was found that some of the arrays can be summed out within the budget, `fitting` has their names.
    """

    cause: Cause
    variables: Variables
    ids: np.ndarray
    needed: int
    lines: tuple[str, ...]
    fitting: tuple[str, ...] = ()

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
    advice: str | None = None,
) -> IntractableError:
    """The error for variables, coupled at these source lines, that would need this many table entries.

    Where the cause is given as one wide table, its variables `ids` may show a closer one.
    """
    ids = np.unique(ids[ids >= 0])
    if cause is Cause.WIDE_TABLE:
        table, are_few = joint_states(variables.sizes[ids]), len(ids) <= FEW_VARIABLES
        # A table that grows a variable at a time meets the budget while one element's would still fit.
        if variables.fits(table) and (are_few or entries // table > table):
            cause = Cause.MANY_TABLES
        elif are_few:
            cause = Cause.MANY_STATES
    places = tuple(str(line) for line in dict.fromkeys(lines) if line is not None)
    refusal = Refusal(cause, variables, ids, variables.bytes_for(int(entries)), places)
    explanation, rewrite = cause.value
    explanation = explanation.format(
        names=variables.describe(ids),
        arrays=", ".join(refusal.arrays[:6]),
        needs=f"needs {format_bytes(refusal.needed)} or more, and the memory budget is "
        + format_bytes(variables.budget),
        shape=format_shape([variables.blocks[i].size for i in variables.block_of(ids[:64])]),
        count=entries // joint_states(variables.sizes[ids]) if cause is Cause.MANY_TABLES else None,
    )
    if advice is None:
        is_in_reach = refusal.needed <= _LARGE_MACHINE
        advice = rewrite + (
            ". If the machine has the room, pass a larger `memory_budget`."
            if is_in_reach
            else ". A larger `memory_budget` is out of reach."
        )
    where = " They are coupled at" + "".join(f"\n    {line}" for line in places) + "\n" if places else " "
    error = IntractableError(explanation + where + advice)
    error.refusal = refusal
    return error
