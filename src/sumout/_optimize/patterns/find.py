"""Give a pattern to each group whose table is mostly impossible or equal, and rewrite the tables' program."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout._base.arrays import Array, broadcast, numbered
from sumout._graph.factors import FactorGroup, Pattern
from sumout._ir.program import trace
from sumout._optimize.patterns import nodes
from sumout._optimize.patterns.nodes import Rows, Work
from sumout._optimize.patterns.views import View
from sumout._optimize.patterns.walk import MAX_ROWS, Walk
from sumout._optimize.tables import TableProgram

# Tables with fewer entries than this, or groups with fewer in all, are as fast when they are dense.
_MIN_ENTRIES, _MIN_WORK = 256, 2**15
# A pattern must cut the work of a sweep by this factor.
_MIN_SAVING = 4


class Patterned(NamedTuple):
    """`guesses` has the lines of guarded factors whose entries were dropped by a shortcut."""

    groups: list[FactorGroup]
    tables: TableProgram
    guesses: list[object]


class _Table(NamedTuple):
    """The classes of a group's entries; and if it is guarded, those of its marks."""

    values: Rows
    marked: Rows | None

    @property
    def impossible(self) -> np.ndarray:
        """The entries that are minus infinity unless they are NaN."""
        found = self.values.node.facts.is_at(-np.inf)[self.values.classes]
        return found if self.marked is None else found & ~self.marked.facts.low

    @property
    def unmarked(self) -> np.ndarray:
        return np.True_ if self.marked is None else ~self.marked.facts.high


def _describe(
    groups: Sequence[FactorGroup], tables: TableProgram, wanted: Sequence[int]
) -> dict[int, _Table]:
    walk, found = Walk(tables.program), {}
    values = tables.structure.unflatten(tables.program.outputs)[0]
    for i in wanted:
        group, marked = groups[i], values.marked[i]
        view = View(np.arange(math.prod(group.stored_shape)) * group.width, np.arange(group.width))
        found[i] = _Table(
            walk.rows(values.tables[i], view), None if marked is None else walk.rows(marked, view)
        )
    return found


def impossible_entries(
    groups: Sequence[FactorGroup], tables: TableProgram, wanted: Sequence[int], or_nan: bool = False
) -> list[np.ndarray]:
    """For each wanted group, Booleans of its `stored_shape`: minus infinity in every column, at all parameters.

    With `or_nan`, also the entries that can otherwise only be NaN, as `log(0 * p)` is at an infinite `p`.
    """
    small = [i for i in wanted if math.prod(groups[i].stored_shape) <= MAX_ROWS]
    found = {i: np.zeros(groups[i].stored_shape, bool) for i in wanted}
    for i, x in _describe(groups, tables, small).items():
        found[i].flat = x.impossible if or_nan else x.impossible & x.values.facts.exact & x.unmarked
    return [found[i] for i in wanted]


class _Choice(NamedTuple):
    """A pattern, the work for its values and any marks, and that for the dropped entries that may be NaN."""

    pattern: Pattern
    kept: Work
    doubted: Work


def with_patterns(
    groups: Sequence[FactorGroup],
    tables: TableProgram,
    observed: int = 0,
    shortcuts: bool = True,
    together: bool = True,
    room: int | None = None,
) -> Patterned:
    """The same factors, with patterns where they pay, or where a table has more entries than there is `room`.

    The first `observed` groups are left out in turn, so their impossible entries still matter and they stay
    dense. If groups are not used `together`, each keeps the entries that only another rules out.
    """

    def is_large(group: FactorGroup) -> bool:
        return room is not None and math.prod(group.shape) * group.width > room

    def may_pay(group: FactorGroup) -> bool:
        entries = math.prod(group.shape)
        repays = len(group.shape) > 1 and entries >= _MIN_ENTRIES and entries * len(group.scopes) >= _MIN_WORK
        return group.pattern is None and entries <= MAX_ROWS and (repays or is_large(group))

    described = _describe(groups, tables, [i for i in range(observed, len(groups)) if may_pay(groups[i])])
    rulers = [(groups[i], x.impossible & x.unmarked) for i, x in described.items() if together]
    rulers = [(group, entries) for group, entries in rulers if entries.any()]
    choices = {}
    for i, table in described.items():
        group = groups[i]
        own = table.impossible & (shortcuts | table.unmarked)
        choice = _choice(table, own, _ruled_out(group, [x for x in rulers if x[0] is not group]))
        if choice is not None and (is_large(group) or _pays(group, choice.pattern)):
            choices[i] = choice
    if not choices:
        return Patterned(list(groups), tables, [])
    guessed = [i for i, x in choices.items() if x.doubted.requests and described[i].marked is not None]
    return Patterned(
        [replace(x, pattern=choices[i].pattern) if i in choices else x for i, x in enumerate(groups)],
        _rewritten(groups, tables, choices),
        [line for i in guessed for line in groups[i].lines or [None]],
    )


def _ruled_out(group: FactorGroup, rulers: Sequence[tuple[FactorGroup, np.ndarray]]) -> np.ndarray:
    """The flat entries that are impossible by other factors, of which each of the group's scopes has one."""
    found = np.zeros(group.shape, bool)
    for other, entries in rulers:
        for scope in other.scopes[np.isin(other.scopes, group.scopes[0]).all(1)][: 2 * found.ndim]:
            place = [group.scopes[0].tolist().index(variable) for variable in scope]
            number = numbered(np.concatenate([other.scopes, group.scopes[:, place]]).T)[1]
            if np.isin(number[len(other.scopes) :], number[: len(other.scopes)]).all():
                sizes = [size if axis in place else 1 for axis, size in enumerate(group.shape)]
                found |= entries.reshape(other.shape).transpose(np.argsort(place)).reshape(sizes)
    return found.ravel()


def _choice(table: _Table, own: np.ndarray, by_others: np.ndarray) -> _Choice | None:
    """Drop the entries that the table itself, or other factors, make impossible."""
    if not len(entries := np.flatnonzero(~(own | by_others))):
        return None
    parts, classes = nodes.joint([x.take(entries) for x in table if x is not None])
    # A NaN behind a guard counts only in a state that is otherwise possible. Any other NaN always counts.
    if table.marked is None:
        known = table.values.facts
        doubted = table.values.take((own | by_others) & ~(known.exact & (known.high < np.inf)))
    else:
        doubted = table.marked.take(own & ~by_others & ~table.unmarked)
    requests = [(doubted.node, np.unique(doubted.classes))] if len(doubted.classes) else []
    return _Choice(Pattern(entries, classes, len(parts[0].classes)), Work(parts), Work(requests))


def _pays(group: FactorGroup, pattern: Pattern) -> bool:
    """A sweep visits the possible entries; or takes each run of equal ones, along an axis, at once."""
    spread, work = pattern.spread(group.shape), len(pattern.entries)
    for axis, size in enumerate(group.shape):
        work = min(work, spread.size // size + np.count_nonzero(np.diff(spread, axis=axis)))
    return _MIN_SAVING * work <= spread.size


def _rewritten(
    groups: Sequence[FactorGroup], tables: TableProgram, choices: dict[int, _Choice]
) -> TableProgram:
    program, structure = tables.program, []
    works = list(itertools.chain.from_iterable(x[1:] for x in choices.values()))
    sources = {node: node.source for work in works for node in work.given if node.source is not None}
    outputs = tables.structure.unflatten(program.outputs)
    for i in choices:
        outputs[0].tables[i] = outputs[0].marked[i] = None
    needed = [*jax.tree.leaves(outputs), *(source.var for source in sources.values())]

    def evaluate(*inputs: Array) -> list[Array]:
        whole = dict(zip(needed, program.computing(needed)(*inputs), strict=True))
        values, alone = jax.tree.map(whole.get, outputs)

        def run(work: Work) -> list[Array]:
            given = {}
            for node in work.given:
                var, view, _ = sources[node]
                given[node] = nodes.take_view(whole[var], View(view.rows[work.chosen[node]], view.columns))
            return work.run(given)

        for i, (pattern, kept, doubted) in choices.items():
            table, *marked = (broadcast(x, (pattern.size, groups[i].width)) for x in run(kept))
            for dropped in run(doubted):
                failed = jnp.any(dropped if marked else ~(lax.stop_gradient(dropped) < np.inf))
                nan = jnp.where(failed, np.nan, 0).astype(table.dtype)
                table, values = table + nan, values._replace(constant=values.constant + nan)
                if marked:
                    earlier = False if values.met_infinity is None else values.met_infinity
                    values = values._replace(met_infinity=failed | earlier)
            values.tables[i], values.marked[i] = table, marked[0] if marked else None
        leaves, tree = jax.tree.flatten((values, alone))
        structure.append(tree)
        return leaves

    return TableProgram(trace(evaluate, tables.kinds), structure[0])
