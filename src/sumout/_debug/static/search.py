"""Find the fewest leaves that must be static, by tracing.

JAX's errors do not say reliably which argument they are about. So more and more kinds of leaf are made
static until the trace succeeds, and then each leaf is freed again if it still does.
"""

import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from sumout import dtypes
from sumout._debug.replay import trace
from sumout._debug.static.integers import IntegerArithmetic
from sumout._debug.static.route import Route

_LONG_LIST = 32  # From this length, the numbers of a list are static or traced together.


class LeafKind(enum.IntEnum):
    """Kinds of leaf, from the likeliest to be static."""

    STATIC = 0
    PYTHON_INTEGER = 1
    SCALAR = 2
    INTEGER_ARRAY = 3
    ARRAY = 4
    TRACED = 5


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.number):
        return dtypes.is_numeric(leaf.dtype) and not isinstance(leaf, np.ma.MaskedArray)
    return isinstance(leaf, jax.Array | jax.Ref)


def kind_of(leaf: Any) -> LeafKind:
    if isinstance(leaf, jax.core.Tracer | jax.Ref):
        return LeafKind.TRACED
    if type(leaf) is int:
        return LeafKind.PYTHON_INTEGER if fits_default_int(leaf) else LeafKind.STATIC
    if type(leaf) in (float, complex):
        return LeafKind.SCALAR
    if not is_array(leaf):
        return LeafKind.STATIC
    if not leaf.shape and not dtypes.is_key(leaf.dtype):
        return LeafKind.SCALAR
    return LeafKind.INTEGER_ARRAY if dtypes.is_integral(leaf.dtype) else LeafKind.ARRAY


def fits_default_int(value: int) -> bool:
    return -(2**31) <= value < 2**31 or (jax.enable_x64.value and -(2**63) <= value < 2**63)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Constant:
    """Carries a result that is not an array out of `jit`."""

    value: Any


class Specialization(NamedTuple):
    """A function jitted for one value of its static leaves."""

    needed: tuple[int, ...]  # The positions of the numbers and arrays that are static.
    traced: tuple[int, ...]
    jitted: Any
    arithmetic: IntegerArithmetic
    returns_constants: bool

    def __call__(self, leaves: list[Any]) -> Any:
        result = self.jitted(*[leaves[i] for i in self.traced])
        if not self.returns_constants:
            return result
        return jax.tree.map(lambda x: x.value if _is_constant(x) else x, result, is_leaf=_is_constant)


def _is_constant(leaf: Any) -> bool:
    return isinstance(leaf, _Constant)


def _as_result(leaf: Any) -> Any:
    return leaf if is_array(leaf) or isinstance(leaf, int | float | complex | np.bool_) else _Constant(leaf)


class _Trial(NamedTuple):
    outcome: Specialization | Exception
    route: Route


class StaticSearch:
    """The search for one call. A set of leaves is a set of positions in the flattened arguments."""

    def __init__(self, fun: Callable[..., Any], structure: Any, leaves: list[Any]) -> None:
        self._fun, self._structure, self._leaves = fun, structure, leaves
        self._kinds = [kind_of(leaf) for leaf in leaves]
        self._numbers = self._up_to(LeafKind.SCALAR) & {
            i for i, leaf in enumerate(leaves) if isinstance(leaf, int | float | complex | np.generic)
        }
        self._attempts: dict[tuple[frozenset[int], bool], _Trial] = {}

    def run(self) -> Specialization:
        static, fold = self._enough()
        size = None
        while size != len(static):  # A static NumPy table needs a static index, until it is freed itself.
            size = len(static)
            for groups in self._groups(static):
                static = self._free(static, groups, fold)
        return self._program(static, fold and not self._works(static, False))

    def _up_to(self, last: LeafKind) -> frozenset[int]:
        return frozenset(i for i, kind in enumerate(self._kinds) if LeafKind.STATIC < kind <= last)

    def _enough(self) -> tuple[frozenset[int], bool]:
        """Leaves that suffice, and whether JAX operations on them must be done while tracing."""
        for kind, fold in itertools.product(list(LeafKind)[: LeafKind.TRACED], (False, True)):
            if self._works(self._up_to(kind), fold):
                return self._up_to(kind), fold
        # With everything static this is the unwrapped call, so its error is the user's own.
        self._program(self._up_to(LeafKind.ARRAY), True)
        return self._up_to(LeafKind.ARRAY), True

    def _groups(self, static: frozenset[int]) -> Iterator[list[frozenset[int]]]:
        """For each kind, the sets of leaves to free one by one."""
        call = jax.tree.unflatten(self._structure, self._leaves)
        paths = [path for path, _ in jax.tree.leaves_with_path(call)]
        for kind in reversed(LeafKind):
            groups = []
            chosen = sorted(i for i in static if self._kinds[i] is kind)
            for _, run in itertools.groupby(chosen, lambda i: paths[i][:2]):
                members = list(run)
                together = kind <= LeafKind.SCALAR and len(members) >= _LONG_LIST
                together &= all(isinstance(paths[i][-1], jax.tree_util.SequenceKey) for i in members)
                groups += [frozenset(members)] if together else [frozenset({i}) for i in members]
            if groups:
                yield groups

    def _free(self, static: frozenset[int], groups: Sequence[frozenset[int]], fold: bool) -> frozenset[int]:
        """The static leaves without the groups that may be traced, which are found by bisection."""
        fewer = static.difference(*groups)
        if self._works(fewer, fold):
            return fewer
        if len(groups) == 1:
            return static
        half = len(groups) // 2
        return self._free(self._free(static, groups[:half], fold), groups[half:], fold)

    def _works(self, static: frozenset[int], fold: bool) -> bool:
        """Whether the function traces with only these leaves static, and does what it does on numbers."""
        outcome, route = self._attempt(static, fold)
        if isinstance(outcome, Exception) or route.caught or not outcome.arithmetic.is_exact(self._leaves):
            return False
        if self._numbers <= static or not route.has_branches:
            return True
        if not route.departs_from(self._attempt(static | self._numbers, fold).route):
            return True
        # The first run may have filled a cache, so compare two later ones.
        with_tracers, with_numbers = (self._try(leaves, fold) for leaves in (static, static | self._numbers))
        return not with_tracers.route.departs_from(with_numbers.route)

    def _program(self, static: frozenset[int], fold: bool) -> Specialization:
        outcome = self._attempt(static, fold).outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _attempt(self, static: frozenset[int], fold: bool) -> _Trial:
        if (static, fold) not in self._attempts:
            self._attempts[static, fold] = self._try(static, fold)
        return self._attempts[static, fold]

    def _try(self, static: frozenset[int], fold: bool) -> _Trial:
        fixed = {
            i: _frozen(leaf)
            for i, (leaf, kind) in enumerate(zip(self._leaves, self._kinds, strict=True))
            if i in static or kind is LeafKind.STATIC
        }
        traced = tuple(i for i in range(len(self._leaves)) if i not in fixed)
        jitted = jax.jit(_specialised(self._fun, self._structure, fixed, traced, fold))
        route = Route(self._fun)
        try:
            with route.recording():
                staged = jitted.trace(*[self._leaves[i] for i in traced])
        except Exception as error:
            return _Trial(error, route)
        integers = {at: i for at, i in enumerate(traced) if self._kinds[i] is LeafKind.PYTHON_INTEGER}
        constants = any(map(_is_constant, jax.tree.leaves(staged.out_info, is_leaf=_is_constant)))
        arithmetic = IntegerArithmetic(staged.jaxpr, integers)
        return _Trial(Specialization(tuple(sorted(static)), traced, jitted, arithmetic, constants), route)


def _frozen(leaf: Any) -> Any:
    """The program outlives the call, and the caller may write to a NumPy array."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _specialised(
    fun: Callable[..., Any], structure: Any, fixed: dict[int, Any], traced: Sequence[int], fold: bool
) -> Callable[..., Any]:
    def specialised(*values: Any) -> Any:
        leaves = fixed | dict(zip(traced, values, strict=True))
        args, kwargs = jax.tree.unflatten(structure, [leaves[i] for i in range(len(leaves))])
        result = trace.call_folding(fun, *args, **kwargs) if fold else fun(*args, **kwargs)
        return jax.tree.map(_as_result, result)

    specialised.__name__ = getattr(fun, "__name__", "fun")
    return specialised
