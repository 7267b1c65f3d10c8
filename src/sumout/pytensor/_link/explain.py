"""Say how a function was compiled."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pytensor.graph.basic import Variable
from pytensor.graph.op import Op

from sumout.pytensor._link.program import StagedFunction
from sumout.pytensor._lower.ops import original


@dataclass(frozen=True)
class StageReport:
    """What `explain` returns."""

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


def explain(function: Any) -> StageReport:
    """Print how a function made with `mode="SUMOUT"` runs, and return the same as data.

    Returns:
        A report with `static_inputs` (variables), `host_ops` (Ops) and `stages` (text).

    Raises:
        TypeError: If the function has another mode.

    Examples:
        >>> import pytensor, pytensor.tensor as pt, sumout.pytensor
        >>> n = pt.lscalar("n")
        >>> report = sumout.pytensor.explain(pytensor.function([n], pt.arange(n), mode="SUMOUT"))
        Static inputs: n
        ...
    """
    program = getattr(getattr(function, "vm", None), "program", None)
    if not isinstance(program, StagedFunction):
        raise TypeError("explain needs the result of pytensor.function(..., mode='SUMOUT').")
    staging = program.plan.staging
    static = staging.static_inputs()
    pairs = zip(function.maker.inputs, program.graph.inputs, strict=True)
    lines = []
    for stage in staging.stages:
        counts = Counter(type(original(node.op)).__name__ for node in stage.graph.nodes)
        ops = ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())
        where = f"JAX, {len(program.plan.compiled[stage].versions)} compiled" if stage.compiled else "Host"
        lines.append(f"{where}: {ops}")
        for node in filter(program.fallbacks.__contains__, stage.graph.nodes):
            lines[-1] += f"\n   {original(node.op)} could not run as first planned: {program.fallbacks[node]}"
    report = StageReport([spec.variable for spec, x in pairs if x in static], staging.host_ops(), lines)
    print(report)
    return report
