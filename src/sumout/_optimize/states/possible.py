"""The states of hidden variables that can be reached through states that no factor rules out.

One answer serves a whole block: a state is possible if it is for any of the block's variables.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sumout._base.arrays import along
from sumout._base.labels import are_among, unique_rows
from sumout._optimize.states.subgroups import Subgroup

# A search follows one input of each tie. Further rounds take account of what it found about the others.
_ROUNDS = 3


def possible_states(
    sizes: Mapping[int, int], ties: Sequence[Subgroup], factors: Sequence[Subgroup]
) -> tuple[dict[int, np.ndarray], list[Subgroup]]:
    """For each hidden block, which of its states are possible; and the ties that lack a possible one."""
    by_block, constraints = defaultdict(list), defaultdict(list)
    for tie in ties:
        by_block[tie.blocks[-1]].append(tie)
    for factor in (factor for factor in factors if (factor.entries < 0).any()):
        constraints[max(factor.blocks)].append(factor)
    # From the last on: what is ruled out for a hidden variable is ruled out for its inputs.
    ties, allowed = sorted(ties, key=lambda tie: -tie.blocks[-1]), []
    for tie in ties:
        allowed.append(_allowed(tie, by_block, constraints))
        if len(tie.blocks) > 1 and max(tie.blocks[:-1]) < tie.blocks[-1] and not allowed[-1].all():
            implied = Subgroup(
                tie.group, tie.rows, tie.scopes[:, :-1], tie.blocks[:-1], allowed[-1].astype(int) - 1
            )
            constraints[max(implied.blocks)].append(implied)
    offsets = dict(zip(sizes, np.cumsum([1, *sizes.values()]).tolist(), strict=False))  # Node 0 is the start.
    is_live = np.ones(1 + sum(sizes.values()), bool)

    def nodes(tie: Subgroup) -> list[np.ndarray]:
        """For each hidden input, from the one with the fewest states on, its nodes along its axis."""
        axes = sorted((sizes[b], b == tie.blocks[-1], a) for a, b in enumerate(tie.blocks[:-1]) if b in sizes)
        return [along(offsets[tie.blocks[a]] + np.arange(n), a, tie.entries.ndim) for n, _, a in axes]

    def taken(tie: Subgroup, flags: np.ndarray) -> np.ndarray:
        return np.asarray(np.all(np.broadcast_arrays(flags, *(is_live[own] for own in nodes(tie))), 0))

    for _ in range(_ROUNDS):
        edges = []
        for tie, flags in zip(ties, allowed, strict=True):
            where, source = taken(tie, flags) & (tie.entries >= 0), [np.zeros((), int), *nodes(tie)][-1]
            edges.append(
                (np.broadcast_to(source, where.shape)[where], offsets[tie.blocks[-1]] + tie.entries[where])
            )
        pairs = tuple(map(np.concatenate, zip(*edges, strict=True)))
        moves = sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape=(len(is_live),) * 2)
        reached = csgraph.breadth_first_order(moves, 0, return_predecessors=False)
        if len(reached) == np.count_nonzero(is_live):
            break
        is_live = np.bincount(reached, minlength=len(is_live)) > 0
    lacking = [
        tie for tie, flags in zip(ties, allowed, strict=True) if (taken(tie, flags) & (tie.entries < 0)).any()
    ]
    return {block: is_live[first : first + sizes[block]] for block, first in offsets.items()}, lacking


class _Neighbour(NamedTuple):
    """A variable for each row of a tie. `states` has its state by entry, or that of one it `leads_to`."""

    block: int
    ids: np.ndarray
    states: np.ndarray
    leads_to: np.ndarray | None = None  # of (own states, defined states)


def _neighbours(tie: Subgroup, ties: Mapping[int, list[Subgroup]]) -> Iterator[_Neighbour]:
    """The tie's variables, and the inputs of its inputs, as the outflow is of a stock's net flow."""
    yield _Neighbour(tie.blocks[-1], tie.scopes[:, -1], tie.entries)
    for axis, (block, size) in enumerate(zip(tie.blocks, tie.entries.shape, strict=False)):
        states = along(np.arange(size), axis, tie.entries.ndim)
        yield _Neighbour(block, tie.scopes[:, axis], states)
        for earlier in ties[block] if len(ties.get(block, ())) == 1 else ():
            order = np.argsort(earlier.scopes[:, -1])
            rows = order[np.searchsorted(earlier.scopes[order, -1], tie.scopes[:, axis])]
            for own, own_size in enumerate(earlier.entries.shape):
                leads_to = np.zeros((own_size, size), bool)
                leads_to[along(np.arange(own_size), own, earlier.entries.ndim), earlier.entries] = True
                yield _Neighbour(earlier.blocks[own], earlier.scopes[rows, own], states, leads_to)


def _allowed(
    tie: Subgroup, ties: Mapping[int, list[Subgroup]], constraints: Mapping[int, list[Subgroup]]
) -> np.ndarray:
    """The tie's entries that, for one of its rows at least, no factor on its neighbours rules out."""
    if not constraints:
        return np.ones(tie.entries.shape, bool)
    around, masks, covered = list(_neighbours(tie, ties)), [], [np.zeros(len(tie.rows), bool)]
    for factor in (x for block in {own.block for own in around} for x in constraints.get(block, ())):
        for chosen in itertools.product(*([x for x in around if x.block == b] for b in factor.blocks)):
            if (rows := are_among(np.stack([x.ids for x in chosen], 1), factor.scopes)).any():
                masks.append(_at_entries(factor.entries >= 0, chosen, tie))
                covered.append(rows)
    allowed = np.zeros(tie.entries.shape, bool)
    for flags in unique_rows(np.stack(covered, 1).astype(np.int8))[0]:
        allowed |= np.all([np.ones_like(allowed), *itertools.compress(masks, flags[1:])], 0)
    return allowed


def _at_entries(possible: np.ndarray, chosen: Sequence[_Neighbour], tie: Subgroup) -> np.ndarray:
    for axis, neighbour in enumerate(chosen):
        if neighbour.leads_to is not None:
            ways = np.moveaxis(possible, axis, -1).astype(np.float32) @ neighbour.leads_to.astype(np.float32)
            possible = np.moveaxis(ways > 0, -1, axis)
    found = possible[tuple(neighbour.states for neighbour in chosen)]
    # A factor on the defined variable says nothing of a state that the tie lacks.
    reads_result = any(neighbour.states is tie.entries for neighbour in chosen)
    return np.asarray(found | ((tie.entries < 0) & reads_result))
