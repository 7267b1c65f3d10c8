"""A printable account of what was found in a log density, and how it is summed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sumout._base.text import counted, format_bytes, format_shape
from sumout._execute.protocol import Executor
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Variables

_MAX_ROWS = 20


@dataclass(frozen=True)
class Explanation:
    """Print it. `work` counts the table entries of one sweep, and `memory` is in bytes."""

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

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.text


def _section(title: str, rows: Sequence[str]) -> Iterator[str]:
    yield title
    yield from (f"  {row}" for row in rows[:_MAX_ROWS] or ["none"])
    if len(rows) > _MAX_ROWS:
        yield f"  and {len(rows) - _MAX_ROWS:,} more"


def _factors(variables: Variables, group: FactorGroup) -> str:
    count = len(group.scopes)
    shared = f", sharing {counted(group.width, 'table')}" if group.width < count else ""
    example = ", ".join(map(variables.name, group.scopes[0]))
    lines = "".join(f"\n      {line}" for line in group.lines[:3])
    where = f"{'such as ' if count > 1 else ''}on {example}"
    return f"{count:,} of shape {format_shape(group.shape)}{shared}, {where}{lines}"


def explain(executor: Executor, merged: Executor | None) -> Explanation:
    """`merged` runs one copy of each component, if the value uses that."""
    tree, cost = executor.tree, executor.cost()
    variables = tree.variables
    factor_entries = sum(math.prod(group.stored_shape) * group.width for group in tree.groups)
    memory, held = (variables.bytes_for(n + factor_entries) for n in (cost.stored, cost.stored_per_device))
    blocks = [
        f"{block.name}: shape {block.shape}, {counted(block.size, 'state')}" for block in variables.blocks
    ]
    lines = [
        *_section("Variables", blocks),
        *_section("Factors", [_factors(variables, group) for group in tree.groups]),
        *_section(
            f"Plan, on the {executor.name} executor", [f"{i}. {step}" for i, step in enumerate(cost.steps, 1)]
        ),
        f"Cost: {cost.work:,} table entries for each sweep, about {format_bytes(memory)} of tables",
    ]
    if merged is not None:
        lines.append(
            f"Copies: {merged.tree.components:,} of {tree.components:,} independent parts differ, so the "
            f"value and its derivatives take {merged.cost().work:,} entries"
        )
    if cost.devices is not None:
        lines.append(
            f"On each of {cost.devices} devices: {cost.work_per_device:,} entries, "
            f"at most {format_bytes(held)}"
        )
    return Explanation(
        variables=len(variables),
        factors=sum(len(group.scopes) for group in tree.groups),
        steps=len(cost.steps),
        largest_table=tree.largest_table,
        work=cost.work,
        memory=memory,
        work_per_device=cost.work_per_device,
        memory_per_device=held,
        text="\n".join(lines),
        executor=executor.name,
    )
