"""The factor graph while discovery adds to it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, Shape, concatenate, is_known
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables

# Groups with fewer factors than this are pooled by shape, to keep the compiled program small.
_FEW_FACTORS = 16


class Values(NamedTuple):
    """The log values of a factor graph: a scalar, and for each group a table of `(*shape, width)`.

    A NaN or +inf behind a guard counts only in a state that is otherwise possible. It is `marked`, and stands
    as minus infinity in a table, or as zero in the constant. `met_infinity` says whether a shortcut that
    holds only for finite values was given another; it is None if no such shortcut was taken.
    """

    constant: Array
    constant_marked: Array | None
    tables: list[Array]
    marked: list[Array | None]
    met_infinity: Array | None = None


class _Factors(NamedTuple):
    group: FactorGroup
    values: Array
    guarded: bool


class GraphBuilder:
    """Collects variables and factors. Rules reach it through the slots of any table that reads a variable.

    With `shortcuts`, rules may skip products with zero and distribute a parameter over a sum. Such a shortcut
    is exact for finite values, and otherwise makes NaN of some states that are not.
    """

    def __init__(self, variables: Variables, dtype: np.dtype, shortcuts: bool = True) -> None:
        self.variables, self.dtype, self.shortcuts = variables, dtype, shortcuts
        self.met_infinity: Array | None = None
        self.shortcut_lines: list[str] = []
        self.took_shortcuts = False
        self._pools: dict[object, list[_Factors]] = {}
        self._constants: dict[bool, list[Array]] = {False: [], True: []}
        self._recording = True

    def add_hidden(self, name: str, size: int, shape: Shape) -> np.ndarray:
        """The numbers of a new array of variables, which are summed out too but show in no result."""
        first = len(self.variables)
        self.variables = replace(self.variables, blocks=(*self.variables.blocks, Block(name, size, shape)))
        return (first + np.arange(math.prod(shape), dtype=np.int32)).reshape(shape)

    def add_factors(
        self, group: FactorGroup, values: Array, guarded: bool = False, pool: bool = True
    ) -> None:
        """`values` has the shape `(*group.shape, width)`. Without `pool` the group keeps its place."""
        if not group.shape:
            counts = np.bincount(group.columns).astype(self.dtype)
            with np.errstate(invalid="ignore"):
                self._constants[guarded].append((values if (counts == 1).all() else values * counts).sum())
        else:
            key = (group.shape, guarded) if pool and len(group.scopes) < _FEW_FACTORS else len(self._pools)
            self._pools.setdefault(key, []).append(_Factors(group, values, guarded))

    def note_shortcut(self, met_infinity: Array, line: str | None) -> None:
        """Record a shortcut at a source line, with flags that say where it was not exact."""
        if self._recording and not (is_known(met_infinity) and not met_infinity.any()):
            flag, self.took_shortcuts = jnp.any(met_infinity), True
            self.met_infinity = flag if self.met_infinity is None else self.met_infinity | flag
            self.shortcut_lines += [line] if line and line not in self.shortcut_lines else []

    def keep_nan(self, values: Array) -> None:
        """For values that a test is about to read: a NaN that a shortcut may have made must not be lost."""
        if self._recording and self.met_infinity is not None:
            is_lost = self.met_infinity & jnp.isnan(values).any()
            self._constants[False].append(jnp.where(is_lost, np.nan, 0).astype(self.dtype))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For runs of the rules on stand-ins, or inside another trace, whose values must not be recorded."""
        was_recording, self._recording = self._recording, False
        try:
            yield
        finally:
            self._recording = was_recording

    def build(self) -> tuple[list[FactorGroup], Values]:
        """The groups, in the order in which they were added, and their values."""
        pooled = [_pooled(pool) for pool in self._pools.values()]
        pairs = [_unmarked(x.values, -np.inf) if x.guarded else (x.values, None) for x in pooled]
        with np.errstate(invalid="ignore"):
            guarded, marked = _unmarked(sum(self._constants[True], np.zeros((), self.dtype)), 0)
            constant = sum(self._constants[False], guarded)
        values = Values(constant, marked, [t for t, _ in pairs], [m for _, m in pairs], self.met_infinity)
        # Derivative rules keep tables, and so this builder, after the trace has ended.
        self._pools, self._constants, self.met_infinity, self._recording = {}, {}, None, False
        return [x.group for x in pooled], values


def _pooled(pool: Sequence[_Factors]) -> _Factors:
    if len(pool) == 1:
        return pool[0]
    groups = [x.group for x in pool]
    offsets = np.cumsum([0, *(group.width for group in groups)])
    group = replace(
        groups[0],
        scopes=np.concatenate([group.scopes for group in groups]),
        columns=np.concatenate([g.columns + offset for g, offset in zip(groups, offsets, strict=False)]),
        width=int(offsets[-1]),
        lines=list(dict.fromkeys(line for group in groups for line in group.lines)),
    )
    return pool[0]._replace(group=group, values=concatenate([x.values for x in pool], -1))


def _unmarked(values: Array, stand_in: float) -> tuple[Array, Array | None]:
    xp = np if is_known(values) else jnp
    marked = ~(values < np.inf)
    return (values, None) if xp is np and not marked.any() else (xp.where(marked, stand_in, values), marked)
