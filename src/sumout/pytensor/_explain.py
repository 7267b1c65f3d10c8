"""Say how a function was compiled."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pytensor.graph.basic import Variable
from pytensor.graph.op import Op

from sumout.pytensor._compiled import CompiledStage
from sumout.pytensor._program import Program


@dataclass(frozen=True)
class Explanation:
    static_inputs: list[Variable]
    """The inputs and shared variables that are part of the cache key."""
    host_ops: list[Op]
    """The Ops that JAX does not run, apart from arithmetic on shapes."""
    stages: list[str] = field(repr=False)
    """A line about each step of a call."""

    def __str__(self) -> str:
        return "\n".join(
            [
                f"Static inputs: {', '.join(map(str, self.static_inputs)) or 'none'}",
                f"Ops on the host: {', '.join(map(str, self.host_ops)) or 'none'}",
                *(f"{number}. {line}" for number, line in enumerate(self.stages, 1)),
            ]
        )


def explain(function: Any) -> Explanation:
    """Print how a function made with `mode="SUMOUT"` runs, and return the same as data."""
    program = getattr(getattr(function, "vm", None), "program", None)
    if not isinstance(program, Program):
        raise TypeError("explain needs the result of pytensor.function(..., mode='SUMOUT').")
    staging = program.plan.staging
    static = staging.static_inputs()
    pairs = zip(function.maker.inputs, program.graph.inputs, strict=True)
    lines = []
    for stage, (step, _) in zip(staging.stages, program.plan.steps, strict=True):
        counts = Counter(type(getattr(node.op, "original", node.op)).__name__ for node in stage.graph.nodes)
        ops = ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())
        where = f"JAX, {len(step.versions)} compiled" if isinstance(step, CompiledStage) else "Host"
        lines.append(f"{where}: {ops}")
    explanation = Explanation([spec.variable for spec, x in pairs if x in static], staging.host_ops(), lines)
    print(explanation)
    return explanation
