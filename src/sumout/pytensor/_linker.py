"""The linker behind `mode="SUMOUT"`."""

from typing import Any

from pytensor.compile.mode import Mode, predefined_modes, register_linker, register_mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.link.basic import Container
from pytensor.tensor.random.type import RandomGeneratorType

from sumout.pytensor._compiled import CannotCompile
from sumout.pytensor._generators import as_generator
from sumout.pytensor._program import Program
from sumout.pytensor._rewrites import DEFAULT, FunctionalLinker
from sumout.pytensor._values import Value


class _LenientGeneratorType(RandomGeneratorType):
    """Converts a legacy `RandomState` argument, which PyTensor refuses without saying why."""

    def filter(self, data: Any, strict: bool = False, allow_downcast: bool | None = None) -> Any:
        return as_generator(data)


class _Thunk:
    """What `pytensor.function` calls. It returns the outputs, and the function stores the updates."""

    allow_gc = True
    lazy = False

    def __init__(self, program: Program, cells: list[list[Value]]) -> None:
        self.program, self._cells = program, cells
        self.storage_map: dict[Variable, list[Value]] = {}  # No intermediate value is kept between calls.

    def __call__(self) -> list[Value]:
        arguments = [cell[0] for cell in self._cells]
        try:
            return self.program.plan(arguments)
        except CannotCompile as failure:
            node = failure.node
        return self.program.recover(node, arguments)


class SumoutLinker(FunctionalLinker):
    """A `JAXLinker` by descent, so that PyMC does not fork a process that has started JAX."""

    def make_all(self, input_storage: Any = None, output_storage: Any = None, storage_map: Any = None) -> Any:
        fgraph: Any = self.fgraph
        cells = input_storage or [[None] for _ in fgraph.inputs]
        inputs = [_container(x, cell) for x, cell in zip(fgraph.inputs, cells, strict=True)]
        outputs = [Container(x, [None], readonly=True) for x in fgraph.outputs]
        thunk = _Thunk(Program(fgraph.inputs, fgraph.outputs), cells)
        return thunk, inputs, outputs, [thunk], []


def _container(variable: Variable, cell: list[Value]) -> Container:
    container = Container(variable, cell)
    if isinstance(variable.type, RandomGeneratorType) and not isinstance(variable, SharedVariable):
        container.type = _LenientGeneratorType()
    return container


if "SUMOUT" not in predefined_modes:
    register_linker("sumout", SumoutLinker())
    register_mode("SUMOUT", Mode(SumoutLinker(), DEFAULT))
