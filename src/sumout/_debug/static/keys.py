"""Cache keys that are equal only if the values would be traced alike."""

import dataclasses
import hashlib
import pickle
from typing import Any

import jax
import numpy as np

from sumout import dtypes

type Key = object

_PLAIN = frozenset({str, bytes, bool, int, type(None)})


def value_key(value: Any) -> Key:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0; a NaN equals itself. Arrays go by content.

    Raises `TypeError` for a value that can be neither hashed nor pickled.
    """
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _array_key(value)
    if isinstance(value, float | complex):
        return kind, repr(complex(value))
    if isinstance(value, tuple | list):
        return kind, *map(value_key, value)
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(value_key, value))
    if isinstance(value, dict):
        return kind, *map(value_key, value.items())
    if dataclasses.is_dataclass(kind):
        fields = [value_key(getattr(value, field.name, None)) for field in dataclasses.fields(value)]
        return value if kind.__hash__ is object.__hash__ else kind, *fields
    try:
        hash(value)
    except TypeError:
        return kind, _pickled_digest(value)
    return kind, value, _settings(value)


def structure_key(structure: Any, leaves: list[Any]) -> Key:
    """JAX compares dict keys and static fields with `==`, so their types are added."""
    types: list[Any] = []
    structure.walk(lambda _, data: types.append(data if data is None else _types(data)), id, leaves)
    return structure, *types


def _types(data: Any) -> Key:
    if isinstance(data, tuple | list):
        return tuple([str if type(item) is str else _types(item) for item in data])
    return value_key(data) if isinstance(data, float) else type(data)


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


def _settings(value: Any) -> Key:
    """An object that hashes by identity keeps its hash when an attribute is set."""
    if type(value).__hash__ is not object.__hash__ or callable(value):
        return None
    attributes = getattr(value, "__dict__", {}).items()
    return tuple((name, value_key(x)) for name, x in attributes if type(x) in _PLAIN or type(x) is float)
