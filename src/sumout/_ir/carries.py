"""What a loop body does with a carry: add to it, or only move its elements about."""

from collections.abc import Iterator

import numpy as np

from sumout._ir import axes, views
from sumout._ir.primitives import JOINS, MOVES, READS, REARRANGING
from sumout._ir.program import Program, Step


def carrying_steps(program: Program, inputs: list[int]) -> Iterator[tuple[Step, list[int]]]:
    """The steps that depend on these inputs, each with the positions of its operands that do."""
    carrying = {program.inputs[i] for i in inputs}
    for step in program.steps:
        if positions := [i for i, var in enumerate(step.inputs) if var in carrying]:
            yield step, positions
            found = zip(step.outputs, step.sources(), strict=True)
            carrying.update(var for var, own in found if var is not None and own.intersection(positions))


def _is_identity(step: Step) -> bool:
    given, result = step.operand_types[0], step.result_types[0]
    same = (given.shape, given.dtype) == (result.shape, result.dtype)
    return same and step.name in ("convert_element_type", "copy", "broadcast_in_dim")


def accumulates(program: Program, carry: int, joiner: str = "and") -> bool:
    """Whether the body's one output is input `carry` plus terms that do not read it.

    For a Boolean carry, the primitive `joiner` takes the place of addition.
    """
    sums: set[int | None] = {program.inputs[carry]}
    for step, positions in carrying_steps(program, [carry]):
        kept = _kept_sum(program, step, positions, joiner)
        if kept is None or not sums.issuperset(step.inputs[i] for i in positions):
            return False
        if any(step.operand_types[i].shape != step.result_types[kept].shape for i in positions):
            return False
        sums.add(step.outputs[kept])
    return program.outputs[0] in sums


def is_reset(program: Program, carry: int) -> bool:
    """For a program that `accumulates`: whether it may put minus infinity in the total's place."""
    return any(
        is_reset(step.bodies[0], positions[0])
        if step.name == "scan"
        else step.name == "select_n" and len(positions) < len(step.inputs) - 1
        for step, positions in carrying_steps(program, [carry])
    )


def _kept_sum(program: Program, step: Step, positions: list[int], joiner: str) -> int | None:
    """If the operands at `positions` are the carry plus other terms: the result that is too, if any."""
    if step.name == "select_n":
        # Minus infinity absorbs whatever was added before.
        others = [var for i, var in enumerate(step.inputs) if i and i not in positions]
        return 0 if 0 not in positions and all(_is_minus_infinity(program, var) for var in others) else None
    if len(positions) > 1:
        return None
    if step.name == "scan":
        scan = views.scan_view(step.eqn.params)
        own = positions[0] - scan.num_consts
        if not 0 <= own < scan.num_carry or _feeds_back(step, own):
            return None
        return own if accumulates(step.bodies[0].keeping([own]), positions[0], joiner) else None
    if step.name == joiner:
        return 0 if step.result_types[0].dtype == bool else None
    adds = step.name == "add" or (step.name in ("sub", "scatter-add") and positions == [0])
    return 0 if adds or _is_identity(step) else None


def _feeds_back(loop: Step, carry: int) -> bool:
    """Whether a scan's carry reaches itself by way of another, as a position does through a velocity."""
    scan, sources = views.scan_view(loop.eqn.params), loop.sources()
    first = scan.num_consts
    others = (other for other in range(scan.num_carry) if other != carry)
    return any(first + other in sources[carry] and first + carry in sources[other] for other in others)


def _is_minus_infinity(program: Program, var: int | None) -> bool:
    for step in reversed(program.steps):
        if var in step.outputs and step.name in ("broadcast_in_dim", "convert_element_type"):
            var = step.inputs[0]
    value = program.constants.get(var)  # type: ignore[arg-type]
    return isinstance(value, np.ndarray) and bool((value == -np.inf).all())


def moved_operands(step: Step) -> range | None:
    """If the step only copies elements, the operands that it copies from. The rest are indices or masks."""
    count = len(step.inputs)
    if step.name == "select_n":
        return range(1, count)
    if step.name in JOINS:
        return range(count)
    if axes.scatter_sets(step):
        return range(0, 3, 2) if step.name == "scatter" else range(2)
    moves = step.name in MOVES | REARRANGING | READS
    return range(1) if moves or _is_identity(step) else None


def only_write(program: Program, carry: int) -> Step | None:
    """The step, if the only output is this input with elements written by values that do not read it."""
    found = [(step, at) for step, at in carrying_steps(program, [carry]) if not _is_identity(step)]
    if len(found) == 1 and found[0][1] == [0] and axes.is_plain_write(found[0][0]):
        return found[0][0]
    return None
