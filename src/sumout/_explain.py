"""A printable account of what was found in a log density, and how it is summed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sumout._eliminate.plan import Plan, Step
from sumout._eliminate.sharding import share_count
from sumout._factor_graph import FactorGroup, Variables, format_bytes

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

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.text


def _times(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _section(title: str, rows: Sequence[str]) -> Iterator[str]:
    yield title
    yield from (f"  {row}" for row in rows[:_MAX_ROWS] or ["none"])
    if len(rows) > _MAX_ROWS:
        yield f"  and {len(rows) - _MAX_ROWS:,} more"


def _factors(variables: Variables, group: FactorGroup) -> str:
    count = len(group.scopes)
    shared = f", sharing {_count(group.width, 'table')}" if group.width < count else ""
    example = ", ".join(map(variables.name, group.scopes[0]))
    lines = "".join(f"\n      {line}" for line in group.lines[:3])
    where = f"{'such as ' if count > 1 else ''}on {example}"
    return f"{count:,} of shape {_times(group.shape)}{shared}, {where}{lines}"


def _step(variables: Variables, step: Step) -> str:
    chain = step.chain
    how = "side by side" if chain.paths > 1 else "alone"
    if chain.length > 1:
        how = (
            f"as {_count(chain.paths, 'chain')} of {'' if chain.active is None else 'up to '}{chain.length:,}"
        )
        how += ", scaled" if step.scaled else ", in log space"
    return f"sum out {variables.describe(step.variables.ravel())} {how}; tables of {_times(chain.axes)}"


def explain(plan: Plan, merged: Plan | None) -> Explanation:
    """`merged` is the plan for one copy of each component, if the value uses that."""
    variables = plan.variables
    largest = max((math.prod(step.chain.axes) for step in plan.steps), default=1)
    memory = variables.bytes_for(plan.stored + sum(math.prod(g.shape) * g.width for g in plan.groups))
    blocks = [
        f"{block.name}: shape {block.shape}, {_count(block.size, 'state')}" for block in variables.blocks
    ]
    lines = [
        *_section("Variables", blocks),
        *_section("Factors", [_factors(variables, group) for group in plan.groups]),
        *_section("Plan", [f"{i}. {_step(variables, step)}" for i, step in enumerate(plan.steps, 1)]),
        f"Cost: {plan.work:,} table entries for each sweep, about {format_bytes(memory)} of tables",
    ]
    if merged is not None:
        lines.append(
            f"Copies: {merged.components:,} of {plan.components:,} independent parts differ, so the value "
            f"and its derivatives take {merged.work:,} entries"
        )
    work, held = (_per_device(plan, field) for field in ("work", "stored"))
    held = memory - variables.bytes_for(plan.stored) + variables.bytes_for(held)
    if plan.mesh is not None:
        lines.append(f"On each of {plan.mesh.size} devices: {work:,} entries, at most {format_bytes(held)}")
    factors = sum(len(group.scopes) for group in plan.groups)
    return Explanation(
        len(variables), factors, len(plan.steps), largest, plan.work, memory, work, held, "\n".join(lines)
    )


def _per_device(plan: Plan, field: str) -> int:
    """The largest share of the steps' work, or of their stored entries."""
    return sum(
        getattr(step, field) // paths * math.ceil(paths / share_count(plan.mesh, paths))
        for step in plan.steps
        for paths in [step.chain.paths]
    )
