"""The discrete variables, numbered, and the memory that their tables may take."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sumout._base.arrays import Shape

DEFAULT_BUDGET = 4 * 2**30
_BYTES_PER_REFERENCE = 128


def checked_budget(budget: float) -> int:
    """A user's `memory_budget` as whole bytes. It may be infinite."""
    if not isinstance(budget, int | float | np.number) or isinstance(budget, bool) or not budget > 0:
        raise ValueError(f"`memory_budget` must be a positive number of bytes, not {budget!r}.")
    return int(min(budget, 2**62))


@dataclass(frozen=True)
class Block:
    """One array of discrete variables, each with `size` states."""

    name: str
    size: int
    shape: Shape


@dataclass(frozen=True, eq=False)
class Variables:
    """The discrete variables, numbered through their arrays in order, and the bytes they may use."""

    blocks: tuple[Block, ...]
    budget: int = DEFAULT_BUDGET
    itemsize: int = 8

    @cached_property
    def starts(self) -> np.ndarray:
        """Each block's first number, then the number of variables."""
        return np.cumsum([0, *(math.prod(block.shape) for block in self.blocks)])

    @cached_property
    def sizes(self) -> np.ndarray:
        """States by variable. The extra last entry gives size 1 to -1, which stands for no variable."""
        sizes = np.array([block.size for block in self.blocks], np.int64)
        return np.append(np.repeat(sizes, np.diff(self.starts)), 1)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def block_of(self, ids: np.ndarray | int) -> np.ndarray:
        return np.searchsorted(self.starts, np.asarray(ids), side="right") - 1

    def name(self, variable: int) -> str:
        which = int(self.block_of(variable))
        block = self.blocks[which]
        position = np.unravel_index(variable - self.starts[which], block.shape)
        return block.name + (f"[{', '.join(map(str, position))}]" if block.shape else "")

    def describe(self, ids: np.ndarray) -> str:
        """Name a set of variables, in brief if there are many."""
        ids = np.unique(ids[ids >= 0], return_index=True)[0]  # It then sorts, which beats its hashing.
        if len(ids) <= 6:
            return ", ".join(map(self.name, ids))
        shown = [*ids[:3], ids[-1]]
        shown += [ids[i] for i in np.unique(self.block_of(ids), return_index=True)[1][:6]]
        *first, last = map(self.name, sorted(set(shown)))
        return f"{len(ids):,} variables ({', '.join(first)}, ..., {last})"

    def bytes_for(self, entries: int) -> int:
        """Every entry is held twice: as a value and as its derivative."""
        return 2 * self.itemsize * entries

    def fits(self, entries: int) -> bool:
        return self.bytes_for(entries) <= self.budget

    def entries_to_track(self, count: int) -> int | None:
        """If the analysis cannot hold this many references to variables: the table entries they equal."""
        needed = _BYTES_PER_REFERENCE * count
        return needed // self.bytes_for(1) if needed > max(self.budget, DEFAULT_BUDGET) else None


def joint_states(sizes: np.ndarray) -> int:
    """The product of many sizes, exactly."""
    return math.prod(int(n) ** int(k) for n, k in zip(*np.unique(sizes, return_counts=True), strict=True))
