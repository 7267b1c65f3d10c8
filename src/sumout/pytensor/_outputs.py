"""JAX results as writable NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

# Below this many bytes a copy is cheaper than taking the memory over.
WORTH_ADOPTING = 2**16


class _Memory:
    """A result's buffer, offered to NumPy for writing. It keeps the result alive."""

    def __init__(self, result: jax.Array, view: np.ndarray) -> None:
        self.keeps = result, view
        interface = view.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def adopt(result: jax.Array, others: Sequence[Any]) -> np.ndarray:
    """The memory of a result that nobody else holds, or a copy if it overlaps one of `others`."""
    view = np.asarray(result)
    if any(isinstance(x, np.ndarray | jax.Array) and np.may_share_memory(view, x) for x in others):
        return view.copy()
    return np.asarray(_Memory(result, view))
