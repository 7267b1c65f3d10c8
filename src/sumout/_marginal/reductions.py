"""Make a factor graph cheaper without changing its total, by doing once what many of its parts share."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sumout._base.text import counted, format_shape
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Variables
from sumout._ir.repeats import without_repeats
from sumout._optimize.derived import Derived, with_derived
from sumout._optimize.patterns.permuted import with_permuted_columns
from sumout._optimize.tables import TableProgram
from sumout._plan.copies import merge
from sumout._plan.replacement import Replacement, form_of, without
from sumout._plan.same_scope import sums_on_one_scope
from sumout._plan.shared_work import shared_work
from sumout._plan.tree import EliminationTree

# Each round of shared sums adds to the time that analysis and compilation take.
_MAX_ROUNDS = 4
# A smaller table stays in the cache however it is read.
_MIN_SCATTERED = 2**15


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


def in_order_of_use(graph: Reduced, tree: EliminationTree, order: np.ndarray) -> Reduced | None:
    """With the largest table's columns in the `order` of their variables, if a sweep would jump among them.

    That is so on an irregular tree, where each level takes a few columns from all over the table.
    """
    entries = [math.prod(x.stored_shape) * x.width * (x.width == len(x.scopes)) for x in graph.groups]
    if max(entries, default=0) < _MIN_SCATTERED:
        return None
    group, rank = graph.groups[which := int(np.argmax(entries))], np.zeros(len(graph.variables), int)
    rank[order] = np.arange(len(order))
    factors = np.argsort(rank[tree.order[tree.placed(group).node]], kind="stable")
    if 2 * np.count_nonzero(np.diff(columns := group.columns[factors], 2)) <= len(columns):
        return None
    if (tables := with_permuted_columns(graph.tables, which, columns)) is None:
        return None
    groups = [replace(x, columns=np.argsort(factors)) if x is group else x for x in graph.groups]
    return graph._replace(groups=groups, tables=tables)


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
