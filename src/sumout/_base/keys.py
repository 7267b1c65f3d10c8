"""Cache keys that are equal only if the values would be traced alike."""

import dataclasses
import functools
import hashlib
import pickle
import sys
import types
from typing import Any

import jax
import numpy as np

from sumout import dtypes

type Key = object

_PLAIN = frozenset({str, bytes, bool, int, type(None)})
# Deeper than this, objects go by identity: a linked structure must not exhaust Python's stack.
_MAX_DEPTH = 50


def value_key(value: Any) -> Key:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0; a NaN equals itself.

    Arrays, containers and objects go by content, so the key changes when one is changed in place.
    Raises `TypeError` for a value that can be neither hashed nor pickled.
    """
    return _key(value, {}, 0, False)


def _key(value: Any, seen: dict[int, tuple[int, Any]], depth: int, is_attribute: bool) -> Key:
    """`seen` numbers the containers and objects met so far, by id, and keeps them alive."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, float | complex) and not isinstance(value, np.generic):
        return kind, repr(complex(value))
    # A JAX array cannot change, and an object's weights are too large to hash at each call.
    if depth > _MAX_DEPTH or (is_attribute and isinstance(value, jax.Array)):
        return _Identity(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _array_key(value)
    if id(value) in seen:
        return seen[id(value)][0]
    if kind is not tuple:  # Python shares equal tuples at will.
        seen[id(value)] = len(seen), value
    if isinstance(value, tuple | list | dict | set | frozenset):
        items = value.items() if isinstance(value, dict) else value
        keys = [_key(item, seen, depth + 1, is_attribute) for item in items]
        return kind, frozenset(keys) if isinstance(value, set | frozenset) else tuple(keys)
    if dataclasses.is_dataclass(kind) and kind.__hash__ is not object.__hash__:
        fields = tuple(getattr(value, field.name, None) for field in dataclasses.fields(value))
        return kind, _key(fields, seen, depth + 1, is_attribute)
    try:
        hash(value)
    except TypeError:
        try:
            return kind, _pickled_digest(value)
        except TypeError:
            if not is_attribute:
                raise
            return _Identity(value), _key(_state(value), seen, depth + 1, True)
    return kind, value, _key(_state(value), seen, depth + 1, True)


class _Identity:
    """Stands for a value by its identity, and keeps it alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


def _state(value: Any) -> Any:
    """What can change in an object while its hash stays. Functions, classes and modules count as fixed."""
    if isinstance(value, types.MethodType):
        return value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if isinstance(value, type) or not _holds_data(type(value).__module__):
        return None
    return object.__getstate__(value)


def _holds_data(module: str) -> bool:
    """JAX's and the standard library's objects, such as jitted functions and loggers, hold caches instead."""
    package = module.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("jax", "jaxlib", "numpy", "sumout")


def structure_key(structure: Any, leaves: list[Any]) -> Key:
    """JAX compares dict keys and static fields with `==`, and by reference, so their own keys are added."""
    keys: list[Key] = []
    structure.walk(lambda _, data: keys.append(data if data is None else _static_key(data)), id, leaves)
    return structure, *keys


def _static_key(data: Any) -> Key:
    if isinstance(data, tuple | list):
        return tuple([item if type(item) is str else _static_key(item) for item in data])
    return _key(data, {}, 0, is_attribute=True)


def _array_key(array: Any) -> Key:
    described = type(array), array.shape, array.dtype, getattr(array, "weak_type", False)
    if dtypes.is_key(array.dtype):
        array = jax.random.key_data(array)
    if array.dtype.kind in "OT" or isinstance(array, np.ma.MaskedArray):
        return described, _pickled_digest(array)
    return described, hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def _pickled_digest(value: Any) -> bytes:
    try:
        return hashlib.sha256(pickle.dumps(value)).digest()
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"a {type(value).__name__} can be neither hashed nor pickled") from error
