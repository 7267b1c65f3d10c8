"""Which executor runs a tree."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from sumout._execute.expanded import expanding
from sumout._execute.native import library
from sumout._execute.native.executor import NativeExecutor
from sumout._execute.protocol import Executor
from sumout._execute.xla.executor import XlaExecutor
from sumout._execute.xla.sparse import SparseExecutor
from sumout._plan.tree import EliminationTree
from sumout.errors import IntractableError, SumoutError

# In XLA, an entry that is held and a term of a circuit each take as long as this many entries of a sweep.
_STORED_COST, _TERM_COST = 8, 100
_NOT_BUILT = (
    "sumout was installed without its native executor, which needs GCC or Clang. To build it, install one "
    "of those and then reinstall sumout with `pip install --force-reinstall --no-deps --no-cache-dir`."
)


def check_choice(choice: Any, mesh: Mesh | None = None) -> None:
    """Refuse an `executor` option that cannot be honoured."""
    if not (choice is None or (isinstance(choice, str) and choice in ("native", "xla"))):
        raise ValueError(f'`executor` and SUMOUT_EXECUTOR must be "native" or "xla", not {choice!r:.60}.')
    if choice == "native" and mesh is not None:
        raise ValueError('The native executor runs on one device: leave out `mesh` or `executor="native"`.')
    if choice == "native" and not library.instruction_sets():
        raise SumoutError(_NOT_BUILT)


def choose_executor(
    tree: EliminationTree, dtype: np.dtype, mesh: Mesh | None = None, choice: str | None = None
) -> Executor:
    """Without a `choice` or a mesh, the environment's SUMOUT_EXECUTOR decides if it is set."""
    if choice is None and mesh is None:
        choice = os.environ.get("SUMOUT_EXECUTOR") or None
    check_choice(choice, mesh)
    xla = functools.partial(_on_xla, tree, dtype, mesh)
    if not len(tree.order):  # With nothing to sum out, there is no plan to interpret.
        return xla()
    if choice == "native":
        return _natively(tree, dtype)
    if choice == "xla" or mesh is not None or jax.default_backend() != "cpu" or not _is_built():
        return xla()
    try:
        return _natively(tree, dtype)
    except IntractableError:  # The two hold different things, so the other may still fit.
        return xla()


def _on_xla(tree: EliminationTree, dtype: np.dtype, mesh: Mesh | None = None) -> Executor:
    """With full tables, which alone divide among devices, unless they do not fit or patterns save enough."""
    try:
        full = expanding(lambda own: XlaExecutor(own, dtype, mesh), tree, range(len(tree.groups)))
    except IntractableError:
        if not tree.sparsity.terms:
            raise
        return _sparsely(tree, dtype)
    if tree.sparsity.terms and mesh is None:
        cost = full.cost()
        if cost.work + _STORED_COST * cost.stored > _TERM_COST * tree.work:
            with contextlib.suppress(IntractableError):
                return _sparsely(tree, dtype)
    return full


def _sparsely(tree: EliminationTree, dtype: np.dtype) -> Executor:
    return _with_patterns_in_use(lambda own: SparseExecutor(own, tree.sparsity, dtype), tree)


def _natively(tree: EliminationTree, dtype: np.dtype) -> Executor:
    def make(own: EliminationTree) -> Executor:
        return NativeExecutor(own, tree.sparsity, dtype, functools.partial(_on_xla, own, dtype))

    return _with_patterns_in_use(make, tree)


def _with_patterns_in_use(make: Callable[[EliminationTree], Executor], tree: EliminationTree) -> Executor:
    return expanding(make, tree, np.setdiff1d(range(len(tree.groups)), tree.sparsity.source).tolist())


@functools.cache
def _is_built() -> bool:
    """Warns, once, if not."""
    if not library.instruction_sets():
        warnings.warn(
            f"{_NOT_BUILT} Until then the XLA executor gives the same answers, but compiles for longer. "
            "Set SUMOUT_EXECUTOR=xla to choose it without this warning.",
            stacklevel=1,
        )
    return bool(library.instruction_sets())
