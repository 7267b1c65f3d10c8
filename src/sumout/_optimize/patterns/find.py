"""Give a pattern to each group whose table is mostly impossible or equal, and rewrite the tables' program."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, broadcast
from sumout._base.labels import are_among
from sumout._discover.discover import Discovered
from sumout._graph.builder import GraphBuilder, LogValues
from sumout._graph.factors import FactorGroup, Pattern
from sumout._optimize.patterns import nodes
from sumout._optimize.patterns.joining import Join, joined, placements
from sumout._optimize.patterns.nodes import Request, Rows, Work
from sumout._optimize.patterns.views import View
from sumout._optimize.patterns.walk import MAX_ROWS, Walk
from sumout._optimize.tables import TableProgram

# Tables with fewer entries than this, or groups with fewer in all, are as fast when they are dense.
_MIN_ENTRIES, _MIN_WORK = 256, 2**15
# A pattern must cut the work of a sweep by this factor.
_MIN_SAVING = 4
# Arrays smaller than this are not worth a shortcut.
_MIN_SHORTCUT = 2**17

# A group, and the flat entries in which it rules out the states of its scopes.
type _Ruler = tuple[FactorGroup, np.ndarray]


class EntryClasses(NamedTuple):
    """The classes of a group's entries, and if it is guarded those of its marks.

    They hold unless one of the `assumed` values is NaN. `largest` counts the entries of the largest array
    that the program makes for the table.
    """

    values: Rows
    marked: Rows | None
    assumed: Sequence[Request]
    largest: int

    @property
    def parts(self) -> list[Rows]:
        return [self.values] if self.marked is None else [self.values, self.marked]

    @property
    def impossible(self) -> np.ndarray:
        """The entries that are minus infinity unless they are NaN."""
        found = self.values.node.facts.is_at(-np.inf)[self.values.classes]
        return found if self.marked is None else found & ~self.marked.facts.low

    @property
    def unmarked(self) -> np.ndarray:
        return np.ones((), bool) if self.marked is None else ~self.marked.facts.high


def entry_classes(walk: Walk, tables: TableProgram, which: int, group: FactorGroup) -> EntryClasses:
    outputs = tables.outputs()
    table, marked = outputs.tables[which], outputs.marked[which]
    view = View(np.arange(math.prod(group.stored_shape)) * group.width, np.arange(group.width))
    values, marks = walk.rows(table, view), None if marked is None else walk.rows(marked, view)
    return EntryClasses(values, marks, walk.assumed, walk.largest.get(table, 0))


class _Choice(NamedTuple):
    """A pattern, with the work for its values and any marks, and for two checks.

    The total is NaN if a value of `dropped` is NaN or plus infinity. A shortcut has failed if one of
    `assumed` is NaN or true.
    """

    pattern: Pattern
    kept: Work
    dropped: Work
    assumed: Work

    @property
    def largest(self) -> int:
        return max(work.largest for work in self[1:])


def with_patterns(found: Discovered, graph: GraphBuilder, together: bool = True) -> Discovered:
    """The same factors, with patterns where they pay or avoid an array that is past the budget.

    Raises the refusal that the graph has postponed, if an array that does not fit is still made. Unless the
    groups are always used `together`, each keeps the entries that only another rules out.
    """
    groups, tables, fits = found.groups, TableProgram(found.program, found.structure), found.variables.fits
    # An observation is left out in turn, and then its impossible entries count.
    free = [i for i in range(len(found.coupled), len(groups)) if _can_describe(groups[i])]
    walk, large = Walk(found.program), [i for i in free if graph.postponed or _is_large(groups[i])]
    described = {i: entry_classes(walk, tables, i, groups[i]) for i in large}
    rulers = [(groups[i], x.impossible & x.unmarked) for i, x in described.items() if together]
    rulers, choices = [(group, entries) for group, entries in rulers if entries.any()], {}
    for i, table in described.items():
        choice = _cheapest(tables, i, groups[i], table, rulers, graph.shortcuts)
        if choice and fits(choice.largest) and _pays(groups[i], choice.pattern):
            choices[i] = choice
    if choices or graph.postponed:
        # A small group, such as a chain's first step, may read a few entries of a large array.
        largest, outputs = walk.largest, tables.outputs()
        for i in set(free) - set(choices):
            size, made = math.prod(groups[i].shape) * groups[i].width, largest.get(outputs.tables[i], 0)
            if made >= max(_MIN_WORK, _MIN_SAVING * size):
                table = described.get(i) or entry_classes(walk, tables, i, groups[i])
                choice = _cheapest(tables, i, groups[i], table, [], graph.shortcuts)
                if choice and fits(choice.largest) and _MIN_SAVING * choice.largest <= made:
                    choices[i] = choice
    if choices:
        for group in (groups[i] for i, choice in choices.items() if choice.assumed.requests):
            graph.took_shortcuts = True
            graph.shortcut_lines += map(str, group.lines)
        new = [replace(x, pattern=choices[i].pattern) if i in choices else x for i, x in enumerate(groups)]
        new, joins = joined(new) if together else (new, [])
        program, structure = _rewritten(groups, tables, choices, joins)
        found = found._replace(groups=new, program=program, structure=structure)
    if graph.postponed and not fits(max(Walk(found.program).largest.values(), default=0)):
        raise graph.postponed[0]
    return found


def _can_describe(group: FactorGroup) -> bool:
    return group.pattern is None and math.prod(group.shape) <= MAX_ROWS


def _is_large(group: FactorGroup) -> bool:
    entries = math.prod(group.shape)
    return len(group.shape) > 1 and entries >= _MIN_ENTRIES and entries * len(group.scopes) >= _MIN_WORK


def _cheapest(
    tables: TableProgram,
    which: int,
    group: FactorGroup,
    table: EntryClasses,
    rulers: Sequence[_Ruler],
    shortcuts: bool,
) -> _Choice | None:
    """Products with zero differ only in being NaN. If that keeps most entries apart, try a shortcut."""
    by_others = _ruled_out(group, [x for x in rulers if x[0] is not group])
    choice = _choice(table, by_others, shortcuts)
    may_gain = shortcuts and table.largest >= _MIN_SHORTCUT and table.impossible.any()
    if choice and may_gain and _MIN_SAVING * choice.largest > table.largest:
        assuming = Walk(tables.program, assumes=lambda name: True)
        other = _choice(entry_classes(assuming, tables, which, group), by_others, shortcuts=True)
        if other and _MIN_SAVING * other.largest < choice.largest:
            return other
    return choice


def _ruled_out(group: FactorGroup, rulers: Sequence[_Ruler]) -> np.ndarray:
    """The flat entries that are impossible by other factors, of which each of the group's scopes has one."""
    found = np.zeros(group.shape, bool)
    for other, entries in rulers:
        for place in placements(group.scopes, other.scopes):
            if are_among(group.scopes[:, place], other.scopes).all():
                sizes = [size if axis in place else 1 for axis, size in enumerate(group.shape)]
                found |= entries.reshape(other.shape).transpose(np.argsort(place)).reshape(sizes)
    return found.ravel()


def _choice(table: EntryClasses, by_others: np.ndarray, shortcuts: bool) -> _Choice | None:
    """Drop the entries that the table itself, or other factors, make impossible. None if that is all."""
    is_dropped = (table.impossible & (shortcuts | table.unmarked)) | by_others
    if not len(entries := np.flatnonzero(~is_dropped)):
        return None
    parts, classes = nodes.joint([x.take(entries) for x in table.parts])
    pattern, known = Pattern(entries, classes, len(parts[0].classes)), table.values.facts

    def at(rows: Rows, where: np.ndarray) -> list[Request]:
        return [(rows.node, np.unique(rows.classes[where]))] if where.any() else []

    if table.marked is None:
        dropped = at(table.values, is_dropped & ~(known.exact & (known.high < np.inf)))
        return _Choice(pattern, Work(parts), Work(dropped), Work(table.assumed))
    # A NaN behind a guard counts only in a state that is otherwise possible, which the pattern cannot tell.
    marks = at(table.marked, is_dropped & ~by_others & ~table.unmarked)
    return _Choice(pattern, Work(parts), Work([]), Work([*table.assumed, *marks]))


def _pays(group: FactorGroup, pattern: Pattern) -> bool:
    """A sweep visits the possible entries; or takes each run of equal ones, along an axis, at once."""
    spread, work = pattern.spread(group.shape), len(pattern.entries)
    for axis, size in enumerate(group.shape):
        work = min(work, spread.size // size + int(np.count_nonzero(np.diff(spread, axis=axis))))
    return _MIN_SAVING * work <= spread.size


def _rewritten(
    groups: Sequence[FactorGroup], tables: TableProgram, choices: dict[int, _Choice], joins: Sequence[Join]
) -> TableProgram:
    outputs = tables.outputs()
    for i in choices:
        outputs.tables[i] = outputs.marked[i] = None

    def complete(values: LogValues, whole: Mapping[int, Array]) -> LogValues:
        for i, (pattern, kept, dropped, assumed) in choices.items():
            table, *marked = (
                broadcast(x, (pattern.size, groups[i].width)) for x in kept.run_on_sources(whole)
            )
            failed = [jnp.any(x if x.dtype == bool else jnp.isnan(x)) for x in assumed.run_on_sources(whole)]
            if failed:
                earlier = [] if values.met_infinity is None else [values.met_infinity]
                values = values._replace(met_infinity=jnp.stack([*earlier, *failed]).any())
            if failed := [*failed, *(jnp.any(~(x < np.inf)) for x in dropped.run_on_sources(whole))]:
                nan = jnp.where(jnp.stack(failed).any(), np.nan, 0).astype(table.dtype)
                table, values = table + nan, values._replace(constant=values.constant + nan)
            values.tables[i], values.marked[i] = table, marked[0] if marked else None
        for join in joins:
            values = join.apply(values)
        return values

    sources = [var for choice in choices.values() for work in choice[1:] for var in work.sources]
    return tables.rebuilt(outputs, sources, complete)
