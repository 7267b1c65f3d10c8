"""Pass floats and NumPy arrays on as JAX arrays, so that arithmetic on them binds primitives."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from sumout import dtypes
from sumout._base.paths import argument_paths
from sumout._debug.intercept import guards
from sumout._debug.replay import trace
from sumout._debug.replay.trace import Handler, Params
from sumout.errors import OpaqueBodyWarning

# What a function raises when it hashes a JAX array, writes to one, or needs its value while tracing.
_NEEDS_PLAIN_VALUES = (TypeError, ValueError, AttributeError, LookupError, AssertionError)


def is_plain(leaf: Any) -> bool:
    """A Python or NumPy value to convert. Integer and Boolean scalars are sizes and flags, so they stay."""
    if type(leaf) is np.ndarray and leaf.ndim:
        return dtypes.is_numeric(leaf.dtype)
    if type(leaf) is np.ndarray or isinstance(leaf, np.generic):
        return dtypes.is_inexact(leaf.dtype)
    return type(leaf) in (float, complex)


def _is_floating_array(leaf: Any) -> bool:
    return is_plain(leaf) and np.ndim(leaf) > 0 and dtypes.is_inexact(leaf.dtype)


def _is_in_range(leaf: Any) -> bool:
    """Whether JAX's dtype holds every element, apart from rounding."""
    array = np.asarray(leaf)
    with np.errstate(all="ignore"):
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrow is array or not dtypes.is_inexact(array.dtype):
        return narrow is array or np.array_equal(narrow, array)
    return not ((np.isinf(narrow) != np.isinf(array)) | ((narrow == 0) != (array == 0))).any()


def call_on_arrays(handler: Handler, fun: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`trace.call_with`, with the plain arguments converted. If `fun` fails on them, fewer are."""
    raised_by_handler: list[Exception] = []

    def watched(primitive: Primitive, values: list[Any], params: Params) -> Any:
        try:
            return handler(primitive, values, params)
        except Exception as error:
            raised_by_handler.append(error)
            raise

    tried = None
    for chosen in (is_plain, _is_floating_array, lambda leaf: False):
        conversion = _ArrayCopies(chosen)
        converted = conversion.of(args), conversion.of(kwargs)
        if len(conversion.originals) == tried:
            continue
        try:
            result = trace.call_with(watched, fun, *converted[0], **converted[1])
            break
        except _NEEDS_PLAIN_VALUES as error:
            if not (tried := len(conversion.originals)) or error in raised_by_handler:
                raise
    conversion.write_back()
    if conversion.has_left_some:
        leaves = jax.tree.leaves(converted)
        names = [path for path, x in zip(argument_paths(fun, *converted), leaves, strict=True) if is_plain(x)]
        guards.warn(
            f"sumout cannot see arithmetic on {', '.join(names)} alone: the function fails on them as JAX "
            "arrays, or JAX's dtype cannot hold them. Close over those that must stay as they are.",
            OpaqueBodyWarning,
        )
    return result


class _ArrayCopies:
    """Copies only the containers that hold a chosen leaf. `jax.tree.map` would copy all, and sort dicts."""

    def __init__(self, chosen: Callable[[Any], bool]) -> None:
        self._chosen = chosen
        self._copies: list[tuple[Any, Any]] = []
        self.originals: dict[int, tuple[Any, Any]] = {}  # By id: a converted value, and the caller's.
        self.has_left_some = False

    def of(self, value: Any) -> Any:
        if not is_plain(value):
            new = self._container(value)
        elif self._chosen(value) and _is_in_range(value):
            with jax.core.eval_context():  # Concrete also under `jit`, so that Python can branch on it.
                new = jnp.array(value)
        else:
            new, self.has_left_some = value, True
        if new is not value:
            self.originals[id(new)] = new, value
        return new

    def _container(self, value: Any) -> Any:
        if type(value) is dict:
            children, rebuild = list(value.values()), lambda new: dict(zip(value, new, strict=True))
        else:
            visited = iter([False])  # The root is opened, and its children are the leaves.
            children, structure = jax.tree.flatten(value, is_leaf=lambda _: next(visited, True))
            rebuild = functools.partial(jax.tree.unflatten, structure)
        new = [child if child is value else self.of(child) for child in children]
        if all(map(operator.is_, new, children)):
            return value
        copy = rebuild(new)
        if type(value) in (dict, list):
            self._copies.append((copy, value))
        return copy

    def write_back(self) -> None:
        """Give the caller's lists and dicts what the function did to their copies."""

        def original(item: Any) -> Any:
            return self.originals.get(id(item), (None, item))[1]

        for copy, container in self._copies:
            if isinstance(container, list):
                container[:] = map(original, copy)
                continue
            container.update({key: original(item) for key, item in copy.items()})
            for key in container.keys() - copy.keys():
                del container[key]
