"""The factor graph while discovery adds to it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, Shape, concatenate, is_known
from sumout._graph import ties
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables

# Groups with fewer factors than this are pooled by shape, to keep the compiled program small.
_FEW_FACTORS = 16
_MIN_MASK = 256


class LogValues(NamedTuple):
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


class Factors(NamedTuple):
    """The arguments of `add_factors`."""

    group: FactorGroup
    values: Array
    guarded: bool
    pool: bool = True


class GraphBuilder:
    """Collects variables and factors. Rules reach it through the slots of any table that reads a variable.

    With `shortcuts`, rules may skip products with zero and distribute a parameter over a sum. Such a shortcut
    is exact for finite values, and otherwise makes NaN of some states that are not. If it `hides`, they may
    define hidden variables; `could_hide` says whether any rule met a value that might have become one.
    A loop's carry that becomes one keeps at most `most_values` values.
    """

    def __init__(
        self,
        variables: Variables,
        dtype: np.dtype,
        shortcuts: bool = True,
        hides: bool = False,
        most_values: int | None = None,
    ) -> None:
        self.variables, self.dtype, self.shortcuts = variables, dtype, shortcuts
        self.hides, self.could_hide, self.most_values = hides, False, most_values
        self.definitions: dict[int, ties.Definition] = {}  # by block
        self._defined: dict[object, np.ndarray] = {}
        self._arrays: dict[int, list[str]] = {}  # by block, the user's arrays that it comes from
        self.met_infinity: Array | None = None
        self.shortcut_lines: list[str] = []
        self.took_shortcuts = False
        # Set to a list by a caller that will look for patterns, and raise these refusals if it finds none.
        self.postponed: list[Exception] | None = None
        self.as_written = False  # If set, no term may be merged into one that reads more variables.
        self._pools: dict[object, list[Factors]] = {}
        self._constants: dict[bool, list[Array]] = {False: [], True: []}
        self._recording = True

    def add_hidden(self, name: str, size: int, shape: Shape) -> np.ndarray:
        """The numbers of a new array of variables, which are summed out too but show in no result."""
        first = len(self.variables)
        self.variables = replace(self.variables, blocks=(*self.variables.blocks, Block(name, size, shape)))
        return (first + np.arange(math.prod(shape), dtype=np.int32)).reshape(shape)

    def define(self, ids: np.ndarray, definition: ties.Definition) -> None:
        """Make a block of hidden variables a function of others, after whose arrays it is named."""
        block, blocks = int(self.variables.block_of(ids.ravel()[0])), list(self.variables.blocks)
        sources = np.unique(self.variables.block_of(definition.inputs[definition.inputs >= 0])).tolist()
        arrays = (self._arrays.get(i, [blocks[i].name]) for i in sources if i < block)
        self._arrays[block] = names = list(dict.fromkeys(name for own in arrays for name in own))
        shown = ", ".join(names if len(names) <= 3 else [names[0], "...", names[-1]])
        name = f"({blocks[block].name} {len(self.definitions) + 1} of {shown})"
        blocks[block] = replace(blocks[block], name=name)
        self.variables, self.definitions[block] = replace(self.variables, blocks=tuple(blocks)), definition

    def find_or_define(self, size: int, shape: Shape, definition: ties.Definition) -> np.ndarray:
        """The flat numbers of the variables with this definition, new unless it was given before."""
        key = definition.maps.shape, *(array.astype(np.int32).tobytes() for array in definition[:3])
        if key not in self._defined:
            self._defined[key] = self.add_hidden("function", size, shape).ravel()
            self.define(self._defined[key], definition)
        return self._defined[key]

    def inputs_of(self, ids: np.ndarray) -> np.ndarray:
        """What each variable is a function of, along a new last axis that is padded with -1."""
        blocks = self.variables.block_of(ids)
        found = {i: self.definitions[i].inputs for i in np.unique(blocks).tolist() if i in self.definitions}
        inputs = np.full((*ids.shape, max((own.shape[1] for own in found.values()), default=0)), -1, np.int32)
        for block, own in found.items():
            inputs[blocks == block, : own.shape[1]] = own[ids[blocks == block] - self.variables.starts[block]]
        return inputs

    def needed(self, read: np.ndarray) -> np.ndarray:
        """By variable, whether the graph must have it if factors read those that are flagged."""
        return ties.needed(self.variables, self.definitions, read)

    def add_factors(
        self, group: FactorGroup, values: Array, guarded: bool = False, pool: bool = True
    ) -> None:
        """`values` has the shape `(*group.shape, width)`. Without `pool` the group keeps its place."""
        if not group.shape:
            counts = np.bincount(group.columns).astype(self.dtype)
            with np.errstate(invalid="ignore"):
                self._constants[guarded].append((values if (counts == 1).all() else values * counts).sum())
        else:
            # A pool has one pattern, so a large mask stays apart from the values that it rules out.
            kind = group.shape, guarded, is_known(values) and math.prod(group.shape) >= _MIN_MASK
            key = kind if pool and len(group.scopes) < _FEW_FACTORS else len(self._pools)
            self._pools.setdefault(key, []).append(Factors(group, values, guarded))

    @property
    def group_count(self) -> int:
        return len(self._pools)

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
            with self.without_hiding():
                yield
        finally:
            self._recording = was_recording

    @contextlib.contextmanager
    def without_hiding(self) -> Iterator[None]:
        """For runs of the rules whose results must have the slots that a paused run gives."""
        did_hide, self.hides = self.hides, False
        try:
            yield
        finally:
            self.hides = did_hide

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Paused, and the variables that are added meanwhile go again."""
        variables = self.variables
        try:
            with self.paused():
                yield
        finally:
            self.variables = variables

    def build(self) -> tuple[Variables, list[FactorGroup], LogValues]:
        """The variables that count; the groups, in the order in which they were added; and their values."""
        pooled = [_pooled(pool) for pool in self._pools.values()]
        used = np.ones(len(self.variables), bool)
        if self.definitions:
            read = np.concatenate([np.zeros(0, int), *(x.group.scopes.ravel() for x in pooled)])
            used = self.needed(np.bincount(read, minlength=len(used)) > 0)
            defining = ties.defining(self.variables, self.definitions, used)
            pooled += [Factors(group, np.zeros((1, 1), self.dtype), False) for group in defining]
        pairs = [_unmarked(x.values, -np.inf) if x.guarded else (x.values, None) for x in pooled]
        with np.errstate(invalid="ignore"):
            guarded, marked = _unmarked(sum(self._constants[True], np.zeros((), self.dtype)), 0)
            constant = sum(self._constants[False], guarded)
        values = LogValues(constant, marked, [t for t, _ in pairs], [m for _, m in pairs], self.met_infinity)
        # Derivative rules keep tables, and so this builder, after the trace has ended.
        self._pools, self._constants, self.met_infinity, self._recording = {}, {}, None, False
        self.hides, self.definitions, self._defined = False, {}, {}
        return *ties.compacted(self.variables, [x.group for x in pooled], used), values


def _pooled(pool: Sequence[Factors]) -> Factors:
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
