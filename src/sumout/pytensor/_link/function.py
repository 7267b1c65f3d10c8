"""A faster `Function.__call__`. PyTensor's own takes longer than a small compiled program does."""

import copyreg
from typing import Any

import numpy as np
from pytensor.compile.executor import Function
from pytensor.compile.maker import FunctionMaker
from pytensor.compile.mode import Mode
from pytensor.tensor.type import TensorType


class QuickFunction(Function):
    """Serves calls with positional arrays itself, and leaves all others, and all errors, to PyTensor."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        given = [cell for cell in self.input_storage if not cell.implicit]
        self._program: Any = getattr(self.vm, "program", None)
        is_plain = self._program is not None and all(
            spec.value is None and spec.update is None and type(spec.variable.type) is TensorType
            for spec in self.maker.inputs[: len(given)]
        )
        self._arity = len(given) if is_plain else None
        self._shared = [cell.storage for cell in self.input_storage[len(given) :]]
        self._updates = list((self.maker.fgraph.update_mapping or {}).items())
        # An array of exactly this dtype and number of axes needs no filter, unless lengths are declared.
        self._expected = [
            (i, cell, np.dtype(cell.type.dtype), cell.type.ndim if set(cell.type.shape) <= {None} else None)
            for i, cell in enumerate(given if is_plain else [])
        ]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if options or len(arguments) != self._arity or self.profile:
            return super().__call__(*arguments, **options)
        values = [*arguments]
        for i, cell, dtype, ndim in () if self.trust_input else self._expected:
            value = values[i]
            if type(value) is not np.ndarray or value.dtype is not dtype or value.ndim != ndim:
                try:
                    values[i] = cell.type.filter(
                        value, strict=cell.strict, allow_downcast=cell.allow_downcast
                    )
                except Exception:
                    break
        else:
            for storage in self._shared:
                values.append(storage[0])
            return self._run(values)
        return super().__call__(*arguments)

    def _run(self, values: list[Any]) -> Any:
        results = self._program(values)
        if self._updates:
            for output, position in self._updates:
                self.input_storage[position].storage[0] = results[output]
            del results[-len(self._updates) :]
        return results[0] if self.unpack_single else None if self.return_none else results


class _QuickFunctionMaker(FunctionMaker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"function_class": QuickFunction})


class QuickMode(Mode):
    @property
    def function_maker(self) -> type[FunctionMaker]:
        return _QuickFunctionMaker


copyreg.pickle(QuickFunction, copyreg.dispatch_table[Function])
