"""The linker behind `mode="SUMOUT"`."""

from collections.abc import Callable
from typing import Any

from pytensor.compile.mode import predefined_modes, register_linker, register_mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.link.basic import Container
from pytensor.tensor.random.type import RandomGeneratorType

from sumout.pytensor._generators import as_generator
from sumout.pytensor._link.function import QuickMode
from sumout.pytensor._link.program import StagedFunction
from sumout.pytensor._rewrites import DEFAULT, FunctionalLinker
from sumout.pytensor._triangles import keeping_triangles
from sumout.pytensor._values import Value


class _LenientGeneratorType(RandomGeneratorType):
    """Converts a legacy `RandomState`, which PyTensor refuses without saying why."""

    def filter(self, data: Any, strict: bool = False, allow_downcast: bool | None = None) -> Any:
        return as_generator(data)

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomGeneratorType, ()  # A pickled shared variable must load without this package.


def _thunk(
    program: StagedFunction, inputs: list[list[Value]], outputs: list[list[Value]]
) -> Callable[[], Any]:
    """Returns the outputs, as a function expects, and stores them in their cells, where a scan looks."""

    def thunk() -> list[Value]:
        results = program([cell[0] for cell in inputs])
        for cell, result in zip(outputs, results, strict=True):
            cell[0] = result
        return results

    # The storage map is empty because no intermediate value is kept between calls.
    vars(thunk).update(program=program, allow_gc=True, lazy=False, storage_map={})
    return thunk


class SumoutLinker(FunctionalLinker):
    """A `JAXLinker` by descent, so that PyMC does not fork a process that has started JAX."""

    def make_all(self, input_storage: Any = None, output_storage: Any = None, storage_map: Any = None) -> Any:
        fgraph: Any = self.fgraph
        cells = input_storage or [[None] for _ in fgraph.inputs]
        inputs = [_container(x, cell) for x, cell in zip(fgraph.inputs, cells, strict=True)]
        outputs = [Container(x, [None], readonly=True) for x in fgraph.outputs]
        thunk = _thunk(StagedFunction(fgraph.inputs, fgraph.outputs), cells, [x.storage for x in outputs])
        return thunk, inputs, outputs, [thunk], []


def _container(variable: Variable, cell: list[Value]) -> Container:
    container = Container(variable, cell)
    if isinstance(variable.type, RandomGeneratorType):
        container.type = _LenientGeneratorType()
        if isinstance(variable, SharedVariable):
            variable.container.type = container.type  # `set_value` filters by it.
    return container


if "SUMOUT" not in predefined_modes:
    register_linker("sumout", SumoutLinker())
    register_mode("SUMOUT", QuickMode(SumoutLinker(), keeping_triangles(DEFAULT)))
