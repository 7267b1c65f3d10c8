"""What every query needs of whatever runs an elimination tree."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array
from jax.tree_util import Partial

from sumout._plan.tree import EliminationTree


class Cost(NamedTuple):
    """Table entries that one sweep visits and that are held at once, and the steps in words.

    `order` has the variables in the order in which their factors' columns are best stored, if there is one.
    """

    work: int
    stored: int
    work_per_device: int
    stored_per_device: int
    devices: int | None
    steps: Sequence[str]
    order: np.ndarray | None = None


class Executor(Protocol):
    """Each method takes `tables`: for each factor group, log values of `(*group.stored_shape, width)`.

    Z is the sum, over all joint states, of the product of the factors. Methods that give a pair give log Z
    first, or for the mode the highest log value. All of them work under `jit` and `vmap`.
    """

    @property
    def name(self) -> str: ...

    @property
    def tree(self) -> EliminationTree: ...

    def cost(self) -> Cost: ...

    def total(self, tables: Sequence[Array], again: Partial | None = None) -> Array:
        """log Z, with derivatives of every order. `again()` gives the tables anew, to save keeping them."""

    def maximum(self, tables: Sequence[Array]) -> Array:
        """The highest log value of any joint state."""

    def marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        """For each block of variables, probabilities of shape `(*block.shape, block.size)`."""

    def factor_marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        """Like `tables`: each entry's probability, added over the factors that share its column."""

    def adjoints(self, tables: Sequence[Array], wanted: Sequence[int]) -> tuple[Array, list[Array]]:
        """Like the `wanted` tables: the log of the derivative of log Z by each entry's exponential.

        Adding the table gives the log of its marginals. Unlike those, an adjoint is informative where the
        entry is minus infinity. In a component whose total is zero, each factor's is off by a constant.
        """

    def mode(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        """For each block, the states, from 0 up, of a most probable joint state."""

    def sample(self, tables: Sequence[Array], keys: Array) -> tuple[Array, list[Array]]:
        """For each block, joint draws of shape `(len(keys), *block.shape)`."""
