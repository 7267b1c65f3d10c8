"""A tree with patterns as a circuit of gates, which a few loops run whatever the tree's shape.

All tables and messages lie in one flat buffer. A gate has terms, each the product of one value from every
inflow, and adds them into the entries of its message. Gates of one kind share the offsets of their terms.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sumout._base.labels import members, numbered, ragged_arange, unique_rows
from sumout._plan.sparsity import Sparsity
from sumout._plan.terms import Terms
from sumout._plan.tree import EliminationTree

# A step of a loop costs as much as reading this many values, and reads at most about the second number.
_STEP_COST, _MAX_STEP = 256, 2**20
# Each loop is compiled, so more padding is accepted until there are at most this many.
_MAX_LOOPS = 8


class Kind(NamedTuple):
    """Term `i` reads the inflows at `reads[:, i]` and adds to `outputs[i]`, which never decrease.

    `states` has the state of the gate's variable in each term, and `size` counts the message's entries.
    """

    reads: np.ndarray
    outputs: np.ndarray
    states: np.ndarray
    size: int


class _Gates(NamedTuple):
    """Gates of one kind. `sources` and `items` are of (gates, inflows).

    An inflow is the factor `item` of the group `source`; or where that is -1, the message of the gate `item`.
    """

    kind: Kind
    ids: np.ndarray
    sources: np.ndarray
    items: np.ndarray


class Loop(NamedTuple):
    """Steps of gates that run side by side. Gate -1, whose message is one zero, pads gates and inflows.

    `gates` and `kinds` are of (steps, width), and `sources` and `items` have a further axis of inflows. The
    rest are by kind, padded to one shape, with a last kind that has no terms. `firsts` has where the terms of
    each entry of the message start.
    """

    gates: np.ndarray
    kinds: np.ndarray
    sources: np.ndarray
    items: np.ndarray
    reads: np.ndarray
    outputs: np.ndarray
    states: np.ndarray
    firsts: np.ndarray

    @property
    def size(self) -> int:
        """The entries of the largest message. Terms that only pad have this for their output."""
        return self.firsts.shape[1] - 1

    @property
    def per_step(self) -> int:
        return self.gates.shape[1] * self.reads[0].size


class Circuit(NamedTuple):
    """Gate `i` gives node `i`'s message, and any gate `nodes + i` the partial sums for that.

    The arrays are by gate, with a last entry for -1. A gate's message has `sizes` entries from `starts` on,
    and its terms have the states of `variables`, unless that is -1.
    """

    loops: list[Loop]
    starts: np.ndarray
    sizes: np.ndarray
    variables: np.ndarray
    copies: np.ndarray


def make_circuit(tree: EliminationTree, sparsity: Sparsity) -> Circuit:
    """The only groups with patterns must be those that `sparsity` uses."""
    count, found = len(tree.order), list(_gates(tree, sparsity))
    sizes, variables = np.zeros(2 * count + 1, int), np.full(2 * count + 1, -1)
    sizes[-1] = 1
    for gates in found:
        sizes[gates.ids] = gates.kind.size
    variables[np.arange(count) + count * (sizes[count:-1] > 0)] = tree.order
    copies = np.ones(count, int) if tree.copies is None else tree.copies[tree.order]
    heights = [0] * (count + 1)
    for node, parent in enumerate(tree.parent.tolist()):
        heights[parent] = max(heights[parent], heights[node] + 1)
    levels = 2 * np.array(heights[:-1])
    loops = list(_loops(found, np.append(levels + 1, levels)))
    return Circuit(loops, np.cumsum(sizes) - sizes, sizes, variables, np.concatenate([copies, copies, [0]]))


def _gates(tree: EliminationTree, sparsity: Sparsity) -> Iterator[_Gates]:
    count, axes = len(tree.order), tree.sizes.shape[1]
    placed = [*map(tree.placed, tree.groups), (tree.parent, tree.links)]
    nodes = np.concatenate([node for node, _ in placed])
    sources = np.repeat([*range(len(tree.groups)), -1], [len(node) for node, _ in placed])
    items = np.concatenate([np.arange(len(node)) for node, _ in placed])
    places = np.concatenate(
        [np.pad(x, ((0, 0), (0, axes - x.shape[1])), constant_values=-1) for _, x in placed]
    )
    layouts, layout = unique_rows(places)
    has_pattern = np.where(sources < 0, sparsity.sender[nodes] == items, sparsity.source[nodes] == sources)
    order = np.lexsort((layout, has_pattern, nodes))[np.count_nonzero(nodes < 0) :]
    counts = np.bincount(nodes[order], minlength=count)
    starts, (distinct, which) = np.cumsum(counts) - counts, np.unique(counts, return_inverse=True)
    for inflows, alike in zip(distinct, members(which, len(distinct)), strict=True):
        own = order[starts[alike, None] + np.arange(inflows)]
        keys, which = unique_rows(np.column_stack([sparsity.kind[alike], tree.sizes[alike], layout[own]]))
        for key, rows in zip(keys, members(which, len(keys)), strict=True):
            sizes, laid, ids = key[1 : 1 + axes], layouts[key[1 + axes :]], alike[rows]
            terms, entries = None if key[0] < 0 else sparsity.terms[key[0]], math.prod(sizes.tolist())
            tree.require_room((entries if terms is None else terms.work) * max(1, inflows))
            given = sources[own[rows]], items[own[rows]]
            if terms is None:
                inputs = np.arange(entries).reshape(sizes[0], -1).T.ravel()
                size = entries // sizes[0]
                yield _Gates(_kind(sizes, sizes, laid, inputs, inputs % size, size), ids, *given)
            else:
                yield from _with_terms(terms, sizes, laid[:-1], _Gates(None, ids, *given), count)  # type: ignore[arg-type]


def _kind(
    sizes: np.ndarray,
    inner: Sequence[int],
    places: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
    size: int,
) -> Kind:
    """For terms at the flat `inputs` of a table of the shape `inner`, whose inflows lie on `places`."""
    at, reads = np.unravel_index(inputs, tuple(inner)), np.zeros((len(places), len(inputs)), np.int32)
    for own, place in zip(reads, places, strict=True):
        for axis in place[place >= 0]:
            own[:] = own * sizes[axis] + at[axis]
    return Kind(reads, outputs, at[0], size)


def _with_terms(
    terms: Terms, sizes: np.ndarray, places: np.ndarray, gates: _Gates, count: int
) -> list[_Gates]:
    """The last inflow has the pattern, and the others lie on `places`.

    A running sum would take a step for each state. So a first gate sums aligned blocks of 1, 2, 4 and so on
    states, and a term that reads a prefix or a suffix becomes a term for each of the few blocks in that.
    """
    if not (terms.has_prefixes or terms.has_suffixes):
        kind = _kind(sizes, terms.inner, places, terms.inputs, terms.outputs, terms.entries)
        return [gates._replace(kind=kind._replace(reads=np.vstack([kind.reads, terms.classes])))]
    states, columns = terms.inner[0], math.prod(terms.inner[1:])
    part, state, column = np.unravel_index(terms.inputs, (3, states, columns))
    is_prefix = (part == 1) & terms.has_prefixes
    stop = np.where((part > 0) & ~is_prefix, 1 << states.bit_length(), state + 1)
    term, first, length = _blocks(np.where(is_prefix, 0, state), stop, states)
    used, block = numbered([length, first, column[term]])
    lengths = np.minimum(length, states - first)[used]
    inputs = np.repeat(first[used] * columns + column[term[used]], lengths) + ragged_arange(lengths) * columns
    sums = _kind(sizes, terms.inner, places, inputs, np.repeat(np.arange(len(used)), lengths), len(used))
    kind = Kind(np.stack([block, terms.classes[term]]), terms.outputs[term], 0 * term, terms.entries)
    _, ids, sources, items = gates
    return [
        _Gates(sums, count + ids, sources[:, :-1], items[:, :-1]),
        _Gates(kind, ids, np.c_[np.full(len(ids), -1), sources[:, -1]], np.c_[count + ids, items[:, -1]]),
    ]


def _blocks(start: np.ndarray, stop: np.ndarray, size: int) -> np.ndarray:
    """Cover each range with aligned blocks that start below `size`: their ranges, starts and lengths."""
    found, length = [], 1
    while (is_open := start < stop).any():
        for ends, offset in ((start, 0), (stop, -1)):
            odd = np.flatnonzero(is_open & (ends % 2 == 1))
            found.append([odd, (ends[odd] + offset) * length, np.full(len(odd), length)])
        start, stop, length = (start + 1) // 2, stop // 2, 2 * length
    blocks = np.concatenate(found, 1)
    blocks = blocks[:, blocks[1] < size]
    return blocks[:, np.argsort(blocks[0], kind="stable")]


def _loops(found: Sequence[_Gates], levels: np.ndarray) -> Iterator[Loop]:
    """Gates of one level and about one shape make a step, and consecutive steps share a loop."""
    counts = [len(gates.ids) for gates in found]
    ids, kind = np.concatenate([gates.ids for gates in found]), np.repeat(np.arange(len(found)), counts)
    shapes = np.array([(max(1, len(x.kind.reads)), max(len(x.kind.outputs), x.kind.size)) for x in found])[
        kind
    ]
    scale = np.ceil(np.log2(shapes) / 2).astype(int)
    unit = numbered([levels[ids], *scale.T])[1]
    order = np.argsort(unit, kind="stable")
    part = ragged_arange(np.bincount(unit)) // np.maximum(1, _MAX_STEP >> 2 * scale[order].sum(1))
    starts, step = numbered([unit[order], part])
    widths = np.bincount(step)
    needs = np.column_stack([widths, np.maximum.reduceat(shapes[order], starts)]).tolist()
    waste = 2
    while len(cuts := _cuts(needs, waste)) > _MAX_LOOPS + 1:
        waste *= 2
    for first, stop in itertools.pairwise(cuts):
        inside = (step >= first) & (step < stop)
        own = np.full((stop - first, widths[first:stop].max()), -1)
        own[step[inside] - first, ragged_arange(widths[first:stop])] = order[inside]
        yield _loop(
            found, np.append(kind, len(found))[own], np.append(ragged_arange(np.array(counts)), 0)[own]
        )


def _cuts(needs: Sequence[Sequence[int]], waste: int) -> list[int]:
    """Where loops start and end, so that padding steps to one shape raises the cost by at most `waste`."""
    cuts, shape, useful = [0], needs[0], 0
    for step, own in enumerate(needs):
        shape, cost = list(map(max, shape, own)), _STEP_COST + math.prod(own)
        if (step + 1 - cuts[-1]) * (_STEP_COST + math.prod(shape)) > waste * (
            useful + cost
        ) + 64 * _STEP_COST:
            cuts, shape, useful = [*cuts, step], own, 0
        useful += cost
    return [*cuts, len(needs)]


def _loop(found: Sequence[_Gates], kind: np.ndarray, row: np.ndarray) -> Loop:
    """The gate at each place is `row` among those of `found[kind]`, or none if that is past the end."""
    used = np.unique(np.append(kind, len(found)))
    kinds, present = np.searchsorted(used, kind), [found[i] for i in used[:-1]]
    inflows, terms = np.max([(1, 1), *(x.kind.reads.shape for x in present)], 0)
    size = max(x.kind.size for x in present)
    gates, (sources, items) = np.full(kind.size, -1), np.full((2, kind.size, inflows), -1)
    reads, states = np.zeros((len(used), inflows, terms), np.int32), np.zeros((len(used), terms), np.int32)
    outputs = np.full((len(used), terms), size, np.int32)
    for i, (x, places) in enumerate(zip(present, members(kinds.ravel(), len(used)), strict=False)):
        rows, (own_inflows, own_terms) = row.flat[places], x.kind.reads.shape
        gates[places] = x.ids[rows]
        sources[places, :own_inflows], items[places, :own_inflows] = x.sources[rows], x.items[rows]
        reads[i, :own_inflows, :own_terms], outputs[i, :own_terms], states[i, :own_terms] = x.kind[:3]
    firsts = np.array([np.searchsorted(own, np.arange(size + 1)) for own in outputs], np.int32)
    by_step = (x.reshape(*kind.shape, *x.shape[1:]) for x in (gates, kinds.ravel(), sources, items))
    return Loop(*by_step, reads, outputs, states, firsts)  # type: ignore[call-arg]
