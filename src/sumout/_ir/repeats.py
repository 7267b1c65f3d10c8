"""Compute once what a program computes several times, as a model that is written as a Python loop does.

XLA finds the same repeats in the value, but only after each has been traced, and differentiated on its own.
"""

import hashlib
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from sumout._ir.program import Program, Step


def without_repeats(program: Program) -> Program:
    """The same outputs, with equal constants and equal steps on equal operands merged into the first."""
    first: dict[Hashable, Any] = {}
    renamed: dict[Any, Any] = {}
    for var, value in program.constants.items():
        if isinstance(value, np.ndarray):
            digest = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8)).digest()
            renamed[var] = first.setdefault((program.types[var], digest), var)
    steps = []
    for step in program.steps:
        step = replace(step, inputs=tuple(renamed.get(var, var) for var in step.inputs))
        if step.eqn.effects or (twin := first.setdefault(_key(step), step)) is step:
            steps.append(step)
        else:
            renamed.update(zip(step.outputs, twin.outputs, strict=True))
    return replace(program, steps=tuple(steps)).computing([renamed.get(var, var) for var in program.outputs])


def _key(step: Step) -> Hashable:
    """Bodies and custom rules among the parameters are equal only if they are the same object."""
    used = tuple(var is not None for var in step.outputs)
    return step.eqn.primitive, step.inputs, used, tuple(step.result_types), tuple(step.eqn.params.items())
