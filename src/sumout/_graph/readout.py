"""Variables that hidden ones have replaced, and how their states and marginals are read back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sumout._base.arrays import Array
from sumout._graph.variables import Variables


class Readout(NamedTuple):
    """Some variables of one block, which the graph pins to their first state.

    `states` takes every block's states, and gives theirs along a last axis. `marginals` takes those of the
    entries of one factor `group`, and gives theirs with the shape `(len(ids), size)`.
    """

    ids: np.ndarray
    states: Callable[[Sequence[Array]], Array]
    group: int
    marginals: Callable[[Array], Array]


def read_states(readouts: Sequence[Readout], variables: Variables, states: Sequence[Array]) -> list[Array]:
    """`states` has an array for each block, with any leading axes."""
    found = list(states)
    for readout in readouts:
        which, positions = _place(readout, variables)
        old = found[which]
        flat = old.reshape(*old.shape[: old.ndim - len(variables.blocks[which].shape)], -1)
        found[which] = (
            flat.at[..., positions].set(readout.states(states).astype(old.dtype)).reshape(old.shape)
        )
    return found


def read_marginals(
    readouts: Sequence[Readout], variables: Variables, marginals: Sequence[Array], factors: Sequence[Array]
) -> list[Array]:
    """From the `marginals` of each block, and those of each group of `factors`."""
    found = list(marginals)
    for readout in readouts:
        which, positions = _place(readout, variables)
        old, own = found[which], readout.marginals(factors[readout.group])
        found[which] = old.reshape(-1, old.shape[-1]).at[positions].set(own).reshape(old.shape)
    return found


def _place(readout: Readout, variables: Variables) -> tuple[int, np.ndarray]:
    which = int(variables.block_of(readout.ids[0]))
    return which, readout.ids - variables.starts[which]
