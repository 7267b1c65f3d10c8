"""The one place where sumout decides a dtype.

Every function takes Python scalars, nested lists, NumPy, pandas and JAX values, and tracers. A 64-bit
dtype means its 32-bit sibling while `jax_enable_x64` is off, as everywhere in JAX.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

__all__ = ["as_complex", "as_float", "convert", "map_inexact", "require_integer"]

type _Array = np.ndarray | jax.Array

# Each kind holds the ones before it.
_KINDS: Any = (jnp.bool_, jnp.unsignedinteger, jnp.signedinteger, jnp.floating, jnp.complexfloating)


def as_float(x: Any) -> jax.Array:
    """`x` as a real floating array. A floating dtype is kept; integers and bools get the default float.

    Python scalars and other weakly typed values stay weak.

    Raises:
        TypeError: If `x` is complex, or no number.

    Examples:
        >>> import sumout
        >>> sumout.dtypes.as_float([1, 2]).tolist()
        [1.0, 2.0]
    """
    array = _read(x, lifting=True)
    if is_floating(array.dtype):
        return _on_device(x, array)
    if not is_integral(array.dtype):
        fix = " Take its real part or its modulus first." if is_complex(array.dtype) else ""
        raise TypeError(f"Expected a real value, but got one of dtype {array.dtype}.{fix}")
    return _on_device(x, array) * 1.0 if _is_weak_device_value(x) else _lift(x, array, float)


def as_complex(x: Any) -> jax.Array:
    """`x` as a complex array of the same precision, or `complex64` for floats narrower than 32 bits.

    Raises:
        TypeError: If `x` is no number.

    Examples:
        >>> import numpy as np, sumout
        >>> sumout.dtypes.as_complex(np.float32(2)).dtype
        dtype('complex64')
    """
    array = _read(x, lifting=True)
    if is_complex(array.dtype):
        return _on_device(x, array)
    if not (is_floating(array.dtype) or is_integral(array.dtype)):
        raise TypeError(f"Expected a number, but got a value of dtype {array.dtype}.")
    if _is_weak_device_value(x):
        return jnp.asarray(x) + 0j
    if is_integral(array.dtype) or _is_python_number(x):
        return _lift(x, array, complex)
    return _cast(array, _canonical(np.complex128 if array.dtype.itemsize > 4 else np.complex64))


def convert(value: Any, dtype: DTypeLike | None = None, hint: DTypeLike | None = None) -> jax.Array:
    """`value` as a JAX array.

    Args:
        value: What to convert.
        dtype: The result's dtype, whatever that loses. It overrides `hint`.
        hint: The result's dtype if it can hold the kind of `value`, in the order bool, unsigned, signed,
            floating, complex. An integer hint is also passed over if known values do not fit it.

    Raises:
        TypeError: For strings, objects and structured arrays.
        OverflowError: If integers do not fit JAX's integer dtype.

    Examples:
        >>> import jax.numpy as jnp, sumout
        >>> sumout.dtypes.convert([1], hint=jnp.float16).dtype
        dtype('float16')
    """
    target = hint if dtype is None else dtype
    array = _read(value, lifting=target is not None and is_inexact(_canonical(target)))
    if dtype is not None:
        return _cast(array, _canonical(dtype))
    if hint is not None and _takes_hint(array, _canonical(hint)):
        return _cast(array, _canonical(hint))
    return _on_device(value, array)


def require_integer(x: Any) -> jax.Array:
    """`x` as an array of indices or labels.

    Raises:
        TypeError: For anything but integers, bools included.

    Examples:
        >>> import sumout
        >>> sumout.dtypes.require_integer([2, 0]).tolist()
        [2, 0]
    """
    array = _read(x)
    if array.size == 0 and not jax.tree.leaves(x):  # NumPy calls an empty list floating.
        return _cast(array, default_int())
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"Expected integers, but got a value of dtype {array.dtype}. "
            "If it does hold whole numbers, convert it with `.astype(int)`."
        )
    return _on_device(x, array)


def map_inexact(f: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `f` to the floating and complex leaves of `tree`; return the other leaves as they are.

    Raises:
        TypeError: If `f` cannot be called.

    Examples:
        >>> import sumout
        >>> sumout.dtypes.map_inexact(lambda x: x / 2, {"step": 4, "x": 4.0})
        {'step': 4, 'x': 2.0}
    """
    if not callable(f):
        raise TypeError(f"map_inexact(f, tree) needs a callable first, but got {type(f).__name__}.")
    return jax.tree.map(lambda leaf: f(leaf) if _holds_inexact(leaf) else leaf, tree)


def is_inexact(dtype: Any) -> bool:
    """Floating or complex. Unlike NumPy's test, this counts bfloat16 and accepts key dtypes."""
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_floating(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_complex(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def is_bool(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.bool_))


def is_integral(dtype: Any) -> bool:
    """Integer or bool."""
    return _kind(dtype) in (0, 1, 2)


def is_integer(dtype: Any) -> bool:
    return _kind(dtype) in (1, 2)


def is_unsigned(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.unsignedinteger))


def is_numpy_real(dtype: Any) -> bool:
    """Bool, integer or floating, and one of NumPy's own, so that NumPy computes in it as XLA does."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def is_extended(dtype: Any) -> bool:
    """A dtype that NumPy cannot hold, such as a key's."""
    return bool(jnp.issubdtype(dtype, jax.dtypes.extended))


def is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def is_numeric(dtype: Any) -> bool:
    """Bool, integer, floating or complex."""
    return _kind(dtype) is not None


def require_key(key: Any) -> jax.Array:
    """One typed key, from a typed or a legacy one."""
    if getattr(key, "dtype", None) == np.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not (hasattr(key, "dtype") and is_key(key.dtype) and key.ndim == 0):
        raise TypeError(f"`key` must be one JAX key, such as `jax.random.key(0)`, not {key!r:.60}.")
    return key


def common(*operands: Any) -> np.dtype:
    """What JAX promotes these arrays, numbers or dtypes to."""
    return jnp.result_type(*operands)


def common_in_numpy(*operands: Any) -> np.dtype:
    """What NumPy, and so PyTensor's Python backend, promotes them to. It widens where JAX does not."""
    return np.result_type(*operands)


def for_sums(*dtypes: Any) -> np.dtype:
    """The dtype in which to add up log densities: their own, unless that is no float or a narrow one."""
    dtype = common(*dtypes)
    return dtype if is_floating(dtype) and dtype.itemsize >= 4 else default_float()


def default_float() -> np.dtype:
    return _canonical(float)


def default_int() -> np.dtype:
    return _canonical(int)


def _kind(dtype: Any) -> int | None:
    if jnp.issubdtype(dtype, np.timedelta64):  # NumPy files it under the signed integers.
        return None
    return next((rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)


def _canonical(dtype: Any) -> Any:
    if is_key(dtype):
        return dtype
    dtype = np.dtype(dtype)
    _refuse_unless_numeric(dtype, f"dtype {dtype}")
    if dtype.type in (np.longdouble, np.clongdouble):
        dtype = np.dtype(float if is_floating(dtype) else complex)
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))


def _refuse_unless_numeric(dtype: np.dtype, what: str) -> None:
    if dtype.names:
        example = ", ".join(f"{name!r}: x[{name!r}]" for name in dtype.names)
        raise TypeError(
            f"JAX has no structured arrays, and this one has the fields {', '.join(dtype.names)}. "
            f"Pass them as a dict: {{{example}}}."
        )
    if not is_numeric(dtype):
        fix = "Encode labels as integers, for example with `np.unique(x, return_inverse=True)`."
        raise TypeError(f"Expected numbers, but got {what}. " + (fix if dtype.kind in "OSUT" else ""))


def _read(x: Any, *, lifting: bool = False) -> _Array:
    """A checked array. Host values stay on the host at full width, so that nothing wraps unseen."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("JAX has no masked arrays. Pass `x.filled(...)` and `x.mask` separately.")
    if isinstance(x, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        for leaf in jax.tree.leaves(x, is_leaf=lambda node: not isinstance(node, list | tuple)):
            _read(leaf)
        return jnp.asarray(x)
    array = np.asarray(x)
    if array.dtype == object and not hasattr(x, "dtype") and all(map(_is_python_number, array.flat)):
        if not lifting and all(isinstance(v, int) for v in array.flat):
            raise OverflowError("No integer dtype holds more than 64 bits. Use `as_float` for such values.")
        return array.astype(complex if any(isinstance(v, complex) for v in array.flat) else float)
    what = f"an array of dtype {array.dtype}" if array.ndim else f"a value of type {type(x).__name__}"
    _refuse_unless_numeric(array.dtype, what)
    return array


def _holds_inexact(leaf: Any) -> bool:
    if isinstance(leaf, int) or getattr(leaf, "dtype", None) is jax.dtypes.float0:
        return False
    return is_inexact(_read(leaf).dtype)


def _is_python_number(x: Any) -> bool:
    return isinstance(x, int | float | complex) and not isinstance(x, np.generic)


def _is_weak_device_value(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.weak_type


def _lift(x: Any, array: _Array, kind: type) -> jax.Array:
    return jnp.asarray(kind(x)) if _is_python_number(x) else _cast(array, _canonical(kind))


def _on_device(x: Any, array: _Array) -> jax.Array:
    """The array in its own dtype, weak if `x` is."""
    if isinstance(array, jax.Array):
        return array
    dtype = _canonical(array.dtype)
    if is_integral(dtype) and not _fits(array, dtype):
        raise OverflowError(
            f"Integers from {array.min()} to {array.max()} do not fit {dtype}. "
            "Turn on 64-bit values with `jax.config.update('jax_enable_x64', True)`."
        )
    return jnp.asarray(x) if _is_python_number(x) else _cast(array, dtype)


def _cast(array: _Array, dtype: Any) -> jax.Array:
    if is_key(array.dtype) or is_key(dtype):
        if array.dtype != dtype:
            raise TypeError(
                f"Cannot convert {array.dtype} to {dtype}. "
                "Use `jax.random.key_data` and `jax.random.wrap_key_data` between keys and integers."
            )
        return jnp.asarray(array)
    if isinstance(array, np.ndarray):
        return jnp.asarray(array.astype(dtype, copy=False))
    return jnp.asarray(array, dtype)


def _fits(array: _Array, dtype: Any) -> bool:
    """Whether integers are kept by a cast. Traced ones are taken on trust."""
    if isinstance(array, jax.core.Tracer) or array.size == 0 or array.dtype == dtype or is_bool(array.dtype):
        return True
    values, limits = np.asarray(array), jnp.iinfo(dtype)
    return limits.min <= int(values.min()) and int(values.max()) <= limits.max


def _takes_hint(array: _Array, hint: Any) -> bool:
    have, want = _kind(array.dtype), _kind(hint)
    if have is None or want is None:
        return False
    if is_integral(array.dtype) and jnp.issubdtype(hint, jnp.integer):
        # Host integers have no chosen signedness, so their values decide.
        return (have <= want or isinstance(array, np.ndarray)) and _fits(array, hint)
    return have <= want
