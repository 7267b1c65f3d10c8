"""An executor that also answers for the variables that hidden ones have replaced."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from sumout._execute.protocol import Executor
from sumout._graph.readout import Readout, read_marginals, read_states


def reading_out(executor: Executor, readouts: Sequence[Readout]) -> Executor:
    return _ReadingOut(executor, readouts) if readouts else executor


class _ReadingOut:
    def __init__(self, inner: Executor, readouts: Sequence[Readout]) -> None:
        self._inner, self._given = inner, (readouts, inner.tree.variables)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        total, marginals = self._inner.marginals(tables)
        return total, read_marginals(*self._given, marginals, self._inner.factor_marginals(tables)[1])

    def mode(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        total, states = self._inner.mode(tables)
        return total, read_states(*self._given, states)

    def sample(self, tables: Sequence[Array], keys: Array) -> tuple[Array, list[Array]]:
        total, states = self._inner.sample(tables, keys)
        return total, read_states(*self._given, states)
