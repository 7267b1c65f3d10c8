"""What the rules for calls and loops need of the interpreter that calls them."""

from collections.abc import Sequence
from typing import Any, Protocol

from sumout._discover.lazy import Value
from sumout._discover.table import Table
from sumout._graph.builder import GraphBuilder
from sumout._ir.program import Program, Step


class Interpreting(Protocol):
    @property
    def keeps_rules(self) -> bool: ...

    @property
    def graph(self) -> GraphBuilder: ...

    def values_only(self) -> "Interpreting":
        """An interpreter that runs the body of a `custom_jvp`, and looks at no derivative rule."""

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Value]:
        """Inputs that the program does not read may be None."""

    def sketch(self, program: Program, inputs: Sequence[Any]) -> list[Table]:
        """Run and force, leaving no record in the graph: for stand-ins, and inside another trace."""

    def apply(self, step: Step, values: list[Value]) -> Sequence[Value]: ...
