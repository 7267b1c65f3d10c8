"""JAX results as writable NumPy arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

# Below this many bytes a copy is cheaper than taking the memory over.
_WORTH_ADOPTING = 2**16


class _Memory:
    """A result's buffer, offered to NumPy for writing. It keeps the result alive."""

    __slots__ = ("__array_interface__", "result", "view")

    def __init__(self, result: jax.Array) -> None:
        self.result, self.view = result, np.asarray(result)
        self.__array_interface__ = interface = self.view.__array_interface__
        interface["data"] = interface["data"][0], False


def _adopted(result: jax.Array) -> np.ndarray:
    return np.asarray(_Memory(result))


def _copied(result: jax.Array) -> np.ndarray:
    return np.asarray(result).copy()


def reader_of(example: Any) -> Callable[[jax.Array], np.ndarray]:
    """How to take results of this size to NumPy. Nothing else may hold their memory."""
    return _adopted if example.size * example.dtype.itemsize >= _WORTH_ADOPTING else _copied
