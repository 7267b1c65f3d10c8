"""A printable account of what was found in a log density, and how it is summed."""

import html
import itertools
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sumout._base.text import counted, format_bytes, format_shape
from sumout._execute.protocol import Executor
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables
from sumout._marginal.summations import Summations
from sumout._plan.tree import EliminationTree
from sumout.errors import IntractableError

_MAX_ROWS = 20
# From this many entries for each gradient on, a fit takes a good part of an hour.
_SLOW_WORK = 2 * 10**7
_GRADIENTS_IN_A_FIT = 100_000  # four chains of 2,000 steps, with a dozen gradients for each
_SECONDS_PER_ENTRY = 1e-9


@dataclass(frozen=True)
class Explanation:
    """What was found in a model, and the plan to sum it. Print it, or show it in a notebook.

    Attributes:
        variables: how many discrete variables the model has, element by element.
        factors: how many terms read them.
        steps: how many steps the plan has.
        largest_table: in entries.
        work: the table entries of one sweep.
        memory: the bytes of its tables.
        work_per_device: the part of `work` that each device of a mesh has.
        memory_per_device: likewise for `memory`.
        text: the report.
        executor: "native" or "xla".
        hidden: how many variables sumout added.
        slow: a warning with the cost, if sampling will be slow.
    """

    variables: int
    factors: int
    steps: int
    largest_table: int
    work: int
    memory: int
    work_per_device: int
    memory_per_device: int
    text: str
    executor: str = "xla"
    hidden: int = 0
    slow: str | None = None

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        """Each heading of the text opens its indented rows. In `pre`, a notebook typesets no formulas."""
        lines, parts = [html.escape(line) for line in self.text.split("\n")], []
        starts = [i for i, line in enumerate(lines) if not line.startswith(" ")]
        for start, stop in itertools.pairwise([*starts, len(lines)]):
            heading = f'<code style="background: none; white-space: normal"><b>{lines[start]}</b></code>'
            if rows := "\n".join(lines[start + 1 : stop]):
                body = f'<pre style="margin: 0.2em 0 0.6em; white-space: pre-wrap">{rows}</pre>'
                parts.append(f"<details open><summary>{heading}</summary>{body}</details>")
            else:
                parts.append(f"<div>{heading}</div>")
        return f"<div>{''.join(parts)}</div>"


def with_left_out(explanation: Explanation, names: Collection[str]) -> Explanation:
    """With the variables that a front end keeps out of the sum."""
    rows = _section("Left out of the sum, as nothing observed depends on them", list(names))
    return replace(explanation, text="\n".join([*rows, explanation.text])) if names else explanation


def warn_if_slow(explanation: Explanation) -> None:
    if explanation.slow:
        logging.getLogger("sumout").warning(f"{explanation.slow} `explain` shows the plan.")


def _section(title: str, rows: Sequence[str]) -> Iterator[str]:
    yield title
    yield from (f"  {row}" for row in rows[:_MAX_ROWS] or ["none"])
    if len(rows) > _MAX_ROWS:
        yield f"  and {len(rows) - _MAX_ROWS:,} more"


def _block(block: Block) -> str:
    return f"{block.name}: shape {block.shape}, {counted(block.size, 'state')}"


def _factors(variables: Variables, group: FactorGroup) -> str:
    count, names = len(group.scopes), list(map(variables.name, group.scopes[0]))
    shared = f", sharing {counted(group.width, 'table')}" if group.width < count else ""
    is_function = group.defines and len(names) > 1
    role = f"giving {names[-1]} from {', '.join(names[:-1])}" if is_function else f"on {', '.join(names)}"
    details = list(group.lines[:3])
    if group.pattern is not None and not group.defines:
        possible, every = len(group.pattern.entries), math.prod(group.shape)
        entries = (
            f"{possible:,} of {every:,} entries are possible" if possible < every else f"{every:,} entries"
        )
        details.insert(0, f"{entries}, with {counted(group.pattern.size, 'distinct value')}")
    where = f"{'such as ' if count > 1 else ''}{role}" + "".join(f"\n      {line}" for line in details)
    return f"{count:,} of shape {format_shape(group.shape)}{shared}, {where}"


def _slowness(tree: EliminationTree, work: int) -> str | None:
    if work < _SLOW_WORK:
        return None
    minutes = work * _SECONDS_PER_ENTRY * _GRADIENTS_IN_A_FIT / 60
    time = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
    widest = np.sort(tree.widest)
    return (
        f"Sampling will be slow: each gradient sweeps {work:,} table entries. At a nanosecond each, a usual "
        f"fit of {_GRADIENTS_IN_A_FIT:,} gradients takes {time} of a CPU. The largest table is "
        f"{format_shape(tree.variables.sizes[widest].tolist())}, over {tree.variables.describe(widest)}."
    )


def explain_sums(summations: Summations, own_blocks: int) -> Explanation:
    """The plan is that of the value if it does shared work first, or if no other fits the budget."""
    value = summations.total.executor
    notes = summations.reduced.notes if value.tree.groups == tuple(summations.reduced.groups) else ()
    if notes or value.tree.copies is None:
        return explain(value, own_blocks, value, summations.distinct.groups, notes)
    try:
        return explain(summations.whole.executor, own_blocks, value)
    except IntractableError:
        return explain(value, own_blocks, value, summations.distinct.groups)


def explain(
    executor: Executor,
    own_blocks: int,
    of_value: Executor | None = None,
    groups: Sequence[FactorGroup] = (),
    shared: Sequence[str] = (),
) -> Explanation:
    """The blocks after the user's own are hidden ones.

    `of_value` is what the value runs on, and `groups` are the factors before the `shared` work was done.
    """
    of_value, groups = of_value or executor, groups or executor.tree.groups
    tree, cost = executor.tree, executor.cost()
    variables, own = tree.variables, int(tree.variables.starts[own_blocks])
    factor_entries = sum(math.prod(group.stored_shape) * group.width for group in tree.groups)
    memory, held = (variables.bytes_for(n + factor_entries) for n in (cost.stored, cost.stored_per_device))
    blocks, work = list(map(_block, variables.blocks)), of_value.cost().work
    lines = [
        *_section("Variables", blocks[:own_blocks]),
        *(
            _section("Hidden variables, which are in no result", blocks[own_blocks:])
            if blocks[own_blocks:]
            else ()
        ),
        *_section("Factors", [_factors(variables, group) for group in groups]),
        *(_section("Shared work, for the value and its derivatives", shared) if shared else ()),
        *_section(
            f"Plan, on the {executor.name} executor", [f"{i}. {step}" for i, step in enumerate(cost.steps, 1)]
        ),
        f"Cost: {cost.work:,} table entries for each sweep, about {format_bytes(memory)} of tables",
    ]
    if (reduced := of_value.tree).copies is not None and reduced.copies.max() > 1:
        parts = reduced.copies[reduced.order[reduced.parent < 0]]
        lines.append(
            f"Copies: {len(parts):,} of {parts.sum():,} independent parts differ, so the "
            f"value and its derivatives take {work:,} entries"
        )
    if cost.devices is not None:
        lines.append(
            f"On each of {cost.devices} devices: {cost.work_per_device:,} entries, "
            f"at most {format_bytes(held)}"
        )
    if slow := _slowness(reduced, work):
        lines.append(slow)
    return Explanation(
        variables=own,
        factors=sum(len(group.scopes) for group in groups),
        steps=len(cost.steps),
        largest_table=tree.largest_table,
        work=cost.work,
        memory=memory,
        work_per_device=cost.work_per_device,
        memory_per_device=held,
        text="\n".join(lines),
        executor=executor.name,
        hidden=len(variables) - own,
        slow=slow,
    )
