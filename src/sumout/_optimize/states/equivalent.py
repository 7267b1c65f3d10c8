"""The states of hidden variables that nothing tells apart, as the states of an automaton are minimised.

A count that is only compared with zero has two such classes, and an age that indexes a short table has as
many as the table has rows.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from sumout._base.labels import numbered_in_order
from sumout._optimize.states.subgroups import Subgroup

# A carry's classes may grow by one in each round. Past this many entries in all rounds, nothing is merged.
_MAX_WORK = 2**27
_WORK_OF_A_ROUND = 2**13


def classes_of_states(
    possible: Mapping[int, np.ndarray], ties: Sequence[Subgroup], factors: Sequence[Subgroup]
) -> dict[int, np.ndarray]:
    """For each hidden block, each state's class, by first appearance; or -1 if it is not `possible`."""
    labels = {block: flags.astype(np.int32) - 1 for block, flags in possible.items()}

    def refine(blocks: Sequence[int], entries: np.ndarray) -> bool:
        """Split the classes of the hidden blocks by their slices of `entries`, and say whether any was."""
        changed = False
        for axis, block in enumerate(blocks):
            if block in labels and (count := labels[block].max() + 1) < np.count_nonzero(possible[block]):
                slices = np.moveaxis(entries, axis, 0).reshape(entries.shape[axis], -1)
                first, number = numbered_in_order(np.column_stack([labels[block][possible[block]], slices]).T)
                labels[block][possible[block]] = number
                changed |= len(first) > int(count)
        return changed

    def where_possible(part: Subgroup) -> np.ndarray:
        entries = part.entries
        for axis, block in enumerate(part.blocks[: entries.ndim]):
            entries = entries.compress(possible[block], axis) if block in possible else entries
        return entries

    for factor in factors:
        refine(factor.blocks, where_possible(factor))
    steps = [(tie.blocks, where_possible(tie)) for tie in sorted(ties, key=lambda tie: -tie.blocks[-1])]
    for _ in range(max(3, _MAX_WORK // sum(states.size + _WORK_OF_A_ROUND for _, states in steps))):
        changes = [refine(blocks[:-1], np.append(labels[blocks[-1]], -1)[states]) for blocks, states in steps]
        if not any(changes):
            return labels
    return {block: np.where(flags, np.cumsum(flags) - 1, -1) for block, flags in possible.items()}
