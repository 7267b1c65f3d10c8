"""Make a factor graph cheaper without changing its total, by doing once what many of its parts share."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sumout._base.text import counted, format_shape
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Variables
from sumout._ir.repeats import without_repeats
from sumout._optimize.derived import Derived, with_derived
from sumout._optimize.tables import TableProgram
from sumout._plan.copies import merge
from sumout._plan.replacement import Replacement, form_of, without
from sumout._plan.same_scope import sums_on_one_scope
from sumout._plan.shared_work import shared_work

# Each round of shared sums adds to the time that analysis and compilation take.
_MAX_ROUNDS = 4


class Reduced(NamedTuple):
    """`copies` says how many times each variable counts, and `notes` what was done, in words."""

    variables: Variables
    groups: Sequence[FactorGroup]
    tables: TableProgram
    copies: np.ndarray | None = None
    notes: tuple[str, ...] = ()


def reduce_graph(graph: Reduced) -> Reduced:
    """Gives the same object if no reduction pays."""
    graph = _one_of_each(_joined(graph))
    graph = _replaced(graph, sums_on_one_scope(graph.variables, graph.groups))
    for _ in range(_MAX_ROUNDS):
        if not (found := shared_work(graph.variables, graph.groups)):
            break
        graph = _replaced(graph, found)
    return graph


def _joined(graph: Reduced) -> Reduced:
    """Groups with one table become one group, as the steps of a Python loop often can."""
    program = without_repeats(graph.tables.program)
    values = graph.tables.structure.unflatten(program.outputs)[0]
    alike: dict[object, list[int]] = {}
    for i, group in enumerate(graph.groups):
        alike.setdefault((values.tables[i], values.marked[i], form_of(group)), []).append(i)
    if len(alike) == len(graph.groups):
        return graph
    groups = {
        own[0]: replace(
            graph.groups[own[0]],
            scopes=np.concatenate([graph.groups[i].scopes for i in own]),
            columns=np.concatenate([graph.groups[i].columns for i in own]),
        )
        for own in alike.values()
    }
    return _with_groups(graph._replace(tables=graph.tables._replace(program=program)), groups, [], [])


def _one_of_each(graph: Reduced) -> Reduced:
    if (merged := merge(graph.variables, graph.groups)) is None:
        return graph
    return graph._replace(copies=merged[0], groups=merged[1])


def _replaced(graph: Reduced, found: Sequence[Replacement]) -> Reduced:
    if not found:
        return graph
    if len(summed := np.concatenate([x.variables for x in found])):
        copies = np.ones(len(graph.variables), int) if graph.copies is None else graph.copies.copy()
        copies[summed] = 0
        graph = graph._replace(copies=copies)
    graph = graph._replace(notes=(*graph.notes, *(_in_words(graph.variables, x) for x in found)))
    kept = without(graph.groups, np.concatenate([x.factors for x in found]))
    return _with_groups(graph, kept, [x.group for x in found], [x.table for x in found])


def _in_words(variables: Variables, replacement: Replacement) -> str:
    factors, group, _, summed = replacement
    result = f"into {counted(group.width, 'table')} of {format_shape(group.shape)}"
    if len(summed):
        return f"sum out {variables.describe(summed)} first, {result}"
    return (
        f"add up {len(factors):,} factors on {variables.describe(group.scopes)} by a matrix product, {result}"
    )


def _with_groups(
    graph: Reduced,
    kept: dict[int, FactorGroup],
    new: Sequence[FactorGroup],
    derived: Sequence[Derived],
) -> Reduced:
    """The `kept` groups, by their old positions, and then the `new` ones with their `derived` tables."""
    tables = graph.tables.followed_by(functools.partial(with_derived, kept=list(kept), derived=derived))
    return graph._replace(groups=[*kept.values(), *new], tables=tables)
