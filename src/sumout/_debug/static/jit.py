"""`sumout.jit` and its cache."""

import functools
import sys
import threading
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, overload

import jax
import numpy as np

from sumout import dtypes
from sumout._base.keys import Key, structure_key, value_key
from sumout._base.paths import argument_paths
from sumout._debug.intercept import guards
from sumout._debug.static.search import Specialization, StaticSearch, fits_default_int, is_array

# For one signature: the positions of the needed leaves, then their values, lead to a program.
type _Specializations = dict[tuple[int, ...], dict[Key, Specialization]]


@overload
def jit[**P, R](fun: Callable[P, R], *, cache_size: int = ...) -> "Jitted[P, R]": ...
@overload
def jit[**P, R](*, cache_size: int = ...) -> Callable[[Callable[P, R]], "Jitted[P, R]"]: ...
def jit(fun: Any = ..., *, cache_size: int = 128) -> Any:
    """`jax.jit` with the static arguments inferred, leaf by leaf.

    Strings, bools, None and other non-arrays are static. Numbers and arrays are traced, unless a shape
    or a Python branch needs their value; a static array is keyed by its content.

    Args:
        fun: A pure function. Inference may trace it several times for a new kind of call.
        cache_size: How many compiled programs to keep. The least recently used is dropped first.

    Returns:
        The compiled function. Its `static_leaves(*args, **kwargs)` names the leaves that are static in a
        call, and `clear_cache()` drops its programs.

    Raises:
        ValueError: If `cache_size` is not a positive integer.

    Examples:
        >>> import jax.numpy as jnp, sumout
        >>> first = sumout.jit(lambda x, n: x[:n].sum())
        >>> float(first(jnp.arange(6.0), 3)), first.static_leaves(jnp.arange(6.0), 3)
        (3.0, ['n'])
    """
    if isinstance(cache_size, bool) or not isinstance(cache_size, int) or cache_size < 1:
        raise ValueError(f"cache_size must be a positive integer, but got {cache_size!r}.")
    if fun is ...:
        return functools.partial(jit, cache_size=cache_size)
    guards.require_traceable(fun, "The function")
    return Jitted(fun, cache_size)


class Jitted[**P, R]:
    """What `sumout.jit` returns."""

    def __init__(self, fun: Callable[P, R], cache_size: int) -> None:
        guards.named_like(fun)(self)
        self._fun, self._cache_size = fun, cache_size
        self._lock = threading.Lock()
        self._programs: dict[Key, _Specializations] = {}
        self._by_age: OrderedDict[int, tuple[Key, tuple[int, ...], Key]] = OrderedDict()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        program, leaves = self._find(args, kwargs)
        return program(leaves)

    def static_leaves(self, /, *args: P.args, **kwargs: P.kwargs) -> list[str]:
        """The paths, such as `"size['rows']"`, of the leaves that are static in this call."""
        traced = set(self._find(args, kwargs)[0].traced)
        return [path for i, path in enumerate(argument_paths(self._fun, args, kwargs)) if i not in traced]

    def clear_cache(self) -> None:
        """Drop all compiled programs."""
        with self._lock:
            self._programs.clear()
            self._by_age.clear()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # Used as a decorator.
            return name
        return Jitted, (self._fun, self._cache_size)

    def __repr__(self) -> str:
        return f"sumout.jit({self._fun!r})"

    def _find(self, args: Any, kwargs: Any) -> tuple[Specialization, list[Any]]:
        leaves, structure = jax.tree.flatten((args, kwargs))
        leaves = [leaf if _is_passed_as_is(leaf.__class__) else _unwrapped(leaf) for leaf in leaves]
        signature = self._signature(structure, leaves)
        with self._lock:
            for needed, programs in self._programs.get(signature, {}).items():
                program = programs.get(_values(leaves, needed))
                if program is not None and program.arithmetic.is_exact(leaves):
                    self._by_age.move_to_end(id(program))
                    return program, leaves
        program = StaticSearch(self._fun, structure, leaves).run()
        signature = self._signature(structure, leaves)  # Tracing may have set an attribute of an argument.
        return self._remember(signature, _values(leaves, program.needed), program), leaves

    def _signature(self, structure: Any, leaves: list[Any]) -> Key:
        described = []
        try:
            for leaf in leaves:
                described.append(_describe(leaf))
        except TypeError as error:
            path = argument_paths(self._fun, *jax.tree.unflatten(structure, leaves))[len(described)]
            raise TypeError(
                f"The argument {path} is not an array, so it is static, but {error}. "
                "Close over it, or register its type as a pytree."
            ) from None
        return structure_key(structure, leaves), jax.enable_x64.value, *described

    def _remember(self, signature: Key, values: Key, program: Specialization) -> Specialization:
        with self._lock:
            programs = self._programs.setdefault(signature, {}).setdefault(program.needed, {})
            program = programs.setdefault(values, program)  # Another thread may have been quicker.
            self._by_age[id(program)] = signature, program.needed, values
            if len(self._by_age) > self._cache_size:
                _, (signature, needed, values) = self._by_age.popitem(last=False)
                del self._programs[signature][needed][values]
                if not self._programs[signature][needed]:
                    del self._programs[signature][needed]
                if not self._programs[signature]:
                    del self._programs[signature]
            return program


@functools.lru_cache(maxsize=256)
def _is_passed_as_is(kind: type) -> bool:
    return issubclass(kind, np.ndarray | np.generic | jax.Array) or not hasattr(kind, "__array__")


def _unwrapped(leaf: Any) -> Any:
    """A numeric pandas Series or the like, as a NumPy array."""
    dtype = getattr(leaf, "dtype", None)
    is_numeric = isinstance(dtype, np.dtype) and dtypes.is_numeric(dtype)
    return np.asarray(leaf) if is_numeric and not isinstance(leaf, jax.Array | jax.Ref) else leaf


def _describe(leaf: Any) -> Key:
    """All that a trace can see of a leaf that is not needed by value."""
    kind = type(leaf)
    if kind is float or kind is complex or (kind is int and fits_default_int(leaf)):
        return kind
    if (kind is np.ndarray or isinstance(leaf, np.number)) and leaf.dtype.kind in "biufc":  # For speed.
        return kind, leaf.shape, leaf.dtype
    if isinstance(leaf, jax.Array):
        aval = leaf.aval  # type: ignore[attr-defined]
        return kind, aval.shape, aval.dtype, aval.weak_type
    return (kind, leaf.shape, leaf.dtype) if is_array(leaf) else value_key(leaf)


def _values(leaves: list[Any], needed: tuple[int, ...]) -> Key:
    return tuple([value_key(leaves[i]) for i in needed])
