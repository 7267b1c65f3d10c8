"""Other inputs, close enough to the user's to be valid. All are the same in every run."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sumout import dtypes


def on_host(array: Any) -> np.ndarray:
    """Inexact values in double precision, whatever JAX's settings."""
    array = np.asarray(array)
    if not dtypes.is_inexact(array.dtype):
        return array
    return array.astype(complex if dtypes.is_complex(array.dtype) else float)


def magnitude(*arrays: Any) -> float:
    """The largest finite modulus among the inexact arrays."""
    sizes = [np.abs(on_host(array)) for array in arrays if dtypes.is_inexact(array.dtype)]
    return max((float(size[np.isfinite(size)].max(initial=0)) for size in sizes), default=0.0)


def like(template: jax.Array, values: Any) -> jax.Array:
    """`values` in the dtype of `template`, and weak if it is."""
    array = dtypes.convert(values, template.dtype)
    return template.at[...].set(array) if template.weak_type else array


def _shaped_like(x: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Noise that keeps a symmetric or Hermitian matrix so; many solvers read only one triangle."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        return noise
    if np.allclose(x, x.mT.conj(), rtol=1e-4, atol=1e-6 * magnitude(x)):
        return (noise + noise.mT.conj()) / 2
    return noise


def random_like(array: Any, rng: np.random.Generator) -> np.ndarray:
    real, imaginary = rng.uniform(0.5, 1.5, (2, *array.shape)) * rng.choice([-1, 1], (2, *array.shape))
    return np.asarray(real + 1j * imaginary if dtypes.is_complex(array.dtype) else real)


def direction(array: jax.Array, rng: np.random.Generator) -> np.ndarray:
    """A tangent in proportion to each element."""
    x = on_host(array)
    size = np.where(x == 0, magnitude(x) or 1.0, np.abs(x))
    return _shaped_like(x, random_like(x, rng) * np.where(np.isfinite(x), size, 0))


def shrunk(array: jax.Array, rng: np.random.Generator, by: float, *, move_zeros: bool) -> jax.Array:
    """Each element moved towards zero by up to the fraction `by`, which breaks ties and keeps signs."""
    x = on_host(array)
    steps = by * _shaped_like(x, rng.uniform(0.2, 1, x.shape))
    return like(array, np.where((x == 0) & move_zeros, steps * (magnitude(x) or 1.0), x * (1 - steps)))


def rounded_otherwise(inputs: Sequence[jax.Array], eps: float, sample: int) -> list[jax.Array]:
    """The inputs off by a few `eps`: all up in sample 0, all down in sample 1, and then at random."""
    rng = np.random.default_rng(sample)

    def nudged(array: jax.Array) -> jax.Array:
        signs = (1, -1)[sample] if sample < 2 else random_like(array, rng)
        return like(array, on_host(array) * (1 + 2 * eps * signs))

    return [nudged(x) if dtypes.is_inexact(x.dtype) else x for x in inputs]


def other_example(array: jax.Array, number: int, rng: np.random.Generator) -> jax.Array:
    """A different input of the same kind. Integers are only rearranged, so indices stay in range."""
    if dtypes.is_key(array.dtype):
        return jnp.vectorize(lambda key: jax.random.fold_in(key, number))(array)
    if dtypes.is_inexact(array.dtype):
        if number == 1 and magnitude(array):
            return like(array, 0.9 * on_host(array))
        return shrunk(array, rng, 0.2, move_zeros=not magnitude(array))
    x = np.asarray(array)
    if x.dtype == np.uint32 and x.shape[-1:] == (2,) and not x.any():
        return like(array, x + number)  # `PRNGKey(0)`, which no rearrangement changes.
    if x.size > 1:
        return like(array, np.roll(x, number))
    return like(array, ~x if dtypes.is_bool(x.dtype) else np.where(x > 0, x - 1, x))
