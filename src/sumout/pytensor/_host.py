"""Run nodes as PyTensor's Python backend does."""

import copy
import threading
from collections.abc import Sequence
from contextlib import ContextDecorator, ExitStack

import numpy as np
from pytensor import config
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.scalar import ScalarType
from pytensor.tensor.blockwise import Blockwise

from sumout.pytensor._values import Value, is_array


class HostNode:
    """A node as a function from a list of NumPy values to a list of NumPy values."""

    def __init__(self, node: Apply) -> None:
        self.node = node
        variables = [*node.inputs, *node.outputs]
        self._cells: dict[Variable, list[Value]] = {variable: [None] for variable in variables}
        self._destroyed = {position for positions in node.op.destroy_map.values() for position in positions}
        self._lock = threading.Lock()  # JAX may run callbacks from several threads.
        computed = {variable: [True] for variable in variables}
        if _has_only_c_code(node.op):
            self._thunk = node.op.make_thunk(node, self._cells, computed, [])
            return
        self._thunk = _without_compiler(node.op.make_thunk)(node, self._cells, computed, [], "py")
        if isinstance(node.op, Blockwise) or hasattr(node.op, "inner_graphs") or hasattr(node.op, "fgraph"):
            self._thunk = _without_compiler(self._thunk)

    def __call__(self, inputs: Sequence[Value]) -> list[Value]:
        node, cells = self.node, self._cells
        with self._lock:
            try:
                for position, (variable, value) in enumerate(zip(node.inputs, inputs, strict=True)):
                    value = copy.deepcopy(value) if position in self._destroyed else value
                    cells[variable][0] = host_form(variable, value)
                self._thunk()
                return [host_form(variable, cells[variable][0]) for variable in node.outputs]
            finally:
                for cell in cells.values():
                    cell[0] = None


class _WithoutCompiler(ContextDecorator):
    """Inner graphs are linked on first use, and each of their nodes would cost a run of g++.

    The flag is global, so the first thread to enter clears it and the last to leave restores it.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._flags = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._flags.enter_context(config.change_flags(cxx=""))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._flags.close()


_without_compiler = _WithoutCompiler()


def host_form(variable: Variable, value: Value) -> Value:
    """The value as `perform` expects it: an array for a tensor, a NumPy scalar for a scalar."""
    if not is_array(variable):
        return value
    array = np.asarray(value, variable.type.dtype)
    return array[()] if isinstance(variable.type, ScalarType) else array


def _has_only_c_code(op: Op) -> bool:
    owner = next(cls for cls in type(op).__mro__ if "perform" in vars(cls))
    return owner.__name__ == "_NoPythonCOp"
