"""The values that discrete variables can take."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from sumout import dtypes
from sumout._graph.refusals import Cause, refuse
from sumout._graph.variables import Block, Variables


def whole_number(value: Any, what: str) -> int:
    try:
        if not isinstance(value, bool | np.bool_):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{what} must be a concrete integer, not {value!r}.")


def as_shape(shape: Any, what: str) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) or np.ndim(shape) else (shape,)
    found = tuple(whole_number(size, f"Each size in {what}") for size in sizes)
    if any(size < 0 for size in found):
        raise ValueError(f"No size in {what} can be negative, but it is {found}.")
    return found


@dataclass(frozen=True, init=False)
class Discrete:
    """An array of `shape` in which each element is a variable with the values `low` to `low + size - 1`.

    Args:
        size: how many values each variable has.
        shape: of the array; by default a scalar.
        low: the least value.

    Raises:
        TypeError: if an argument is not made of concrete integers.
        ValueError: if `size` is below 1, or a size in `shape` is negative.

    Examples:
        >>> import sumout
        >>> sumout.Discrete(6, 10, low=1)  # ten dice
        Discrete(size=6, shape=(10,), low=1)
    """

    size: int
    shape: tuple[int, ...]
    low: int

    def __init__(self, size: int, shape: int | Sequence[int] = (), low: int = 0) -> None:
        object.__setattr__(self, "size", whole_number(size, "`size`, the number of values of a Discrete,"))
        object.__setattr__(self, "shape", as_shape(shape, "the `shape` of a Discrete"))
        object.__setattr__(self, "low", whole_number(low, "`low`, the least value of a Discrete,"))
        if self.size < 1:
            raise ValueError(f"A Discrete needs at least one value, but its `size` is {self.size}.")


@dataclass(frozen=True, init=False)
class Unbounded:
    """An array of `shape` in which each element is a variable with every integer value from `low` up.

    The sum runs over a range that is chosen from the posterior, and checked at every call.

    Args:
        shape: of the array.
        low: the least value, or None if there is none.
        high: the greatest value, if there is one.
        guess: the range to try first.

    Raises:
        ValueError: if there is no value between `low` and `high`, or `guess` goes beyond them.

    Examples:
        >>> import jax.scipy.stats as stats, sumout
        >>> logp = lambda n, rate: stats.poisson.logpmf(n, rate) + stats.binom.logpmf(3, n, 0.01)
        >>> m = sumout.marginalize(logp, sumout.Unbounded())
        >>> int(m.mode(450.0))
        448
    """

    shape: tuple[int, ...]
    low: int | None
    high: int | None
    guess: range | None

    def __init__(
        self,
        shape: int | Sequence[int] = (),
        low: int | None = 0,
        high: int | None = None,
        *,
        guess: range | None = None,
    ) -> None:
        object.__setattr__(self, "shape", as_shape(shape, "the `shape` of an Unbounded"))
        for name, bound in {"low": low, "high": high}.items():
            number = None if bound is None else whole_number(bound, f"`{name}`, a bound of an Unbounded,")
            object.__setattr__(self, name, number)
        object.__setattr__(self, "guess", guess)
        if self.floor > self.ceiling:
            raise ValueError(
                f"An Unbounded needs at least one value, but `low` is {low} and `high` is {high}."
            )
        if guess is not None and not isinstance(guess, range):
            raise TypeError(f"`guess` must be a range, such as range(200), not {guess!r:.60}.")
        if guess is not None and not (
            guess.step == 1 and self.floor <= guess.start < guess.stop <= self.ceiling + 1
        ):
            raise ValueError(f"`guess` must be consecutive values between `low` and `high`, not {guess}.")

    @property
    def floor(self) -> float:
        return -math.inf if self.low is None else self.low

    @property
    def ceiling(self) -> float:
        return math.inf if self.high is None else self.high

    @property
    def is_fixed(self) -> bool:
        """Whether the sum must keep to `guess`, as it does to a `support` that a front end was given."""
        return False

    def declaration(self, name: str, values: range) -> str:
        """What the user passes to sum over these values."""
        return (
            f"`sumout.Discrete({len(values)}, {self.shape}, low={values.start})` as the support of `{name}`"
        )


class Support(NamedTuple):
    tree: Any
    leaves: list[Discrete]
    names: list[str]

    def variables(self, budget: int) -> Variables:
        """Raises IntractableError if not even one table for each variable, or their analysis, would fit."""
        limits, itemsize = np.iinfo(dtypes.default_int()), dtypes.default_float().itemsize
        blocks = tuple(
            Block(name, leaf.size, leaf.shape) for name, leaf in zip(self.names, self.leaves, strict=True)
        )
        variables = Variables(blocks, budget, itemsize)
        for name, leaf in zip(self.names, self.leaves, strict=True):
            if leaf.low <= limits.min or leaf.low + leaf.size - 1 > limits.max:
                raise ValueError(f"The values of {name} do not fit {limits.dtype}. Shift them towards zero.")
        entries = sum(block.size * math.prod(block.shape) for block in blocks)
        count = sum(math.prod(block.shape) for block in blocks)
        entries = max(entries, variables.entries_to_track(count) or 0)
        if not variables.fits(entries) or count >= 2**31:
            firsts = variables.starts[:-1][np.diff(variables.starts) > 0]
            raise refuse(Cause.MANY_VARIABLES, variables, firsts, entries, [])
        return variables


def read_support(support: Any, root: str) -> Support:
    """`root` names the whole, unless it is a dict, whose keys are names enough."""
    pairs, tree = jax.tree.flatten_with_path(support, lambda x: x is None)
    names = []
    for path, leaf in pairs:
        named = bool(path) and isinstance(key := getattr(path[0], "key", getattr(path[0], "name", None)), str)
        names.append(f"{key}{jax.tree_util.keystr(path[1:])}" if named else root + jax.tree_util.keystr(path))
        if not isinstance(leaf, Discrete):
            raise TypeError(
                f"The support must be a `sumout.Discrete(size, shape)`, a `sumout.Unbounded(shape)` or a "
                f"pytree of them, but {names[-1]} is {leaf!r}."
            )
    return Support(tree, [leaf for _, leaf in pairs], names)
