"""What differs between the supported versions of JAX, 0.11.2 to 0.12. No other module tests for a version."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy import special

# Below this, exp underflows in float32.
_FAR_TAIL = -80.0


def _ndtri_exp(log_p: jax.Array) -> jax.Array:
    """The normal quantile of `exp(log_p)`."""
    near = jnp.maximum(log_p, _FAR_TAIL)
    is_upper = near > math.log(0.5)
    direct = special.ndtri(jnp.where(is_upper, -jnp.expm1(near), jnp.exp(near)))
    # Solve log_p = -z^2 / 2 - log(-z sqrt(2 pi)) + log(1 - 1 / z^2 + ...) by Newton's method.
    far = jnp.where(jnp.isneginf(log_p), _FAR_TAIL, jnp.minimum(log_p, _FAR_TAIL))
    z = -jnp.sqrt(-2 * far - jnp.log(-4 * math.pi * far))
    for _ in range(3):
        z += (special.log_ndtr(z, 10) - far) / (z + 1 / z)
    z = jnp.where(jnp.isneginf(log_p), log_p, z)
    return jnp.where(log_p < _FAR_TAIL, z, jnp.where(is_upper, -direct, direct))


_FOR_JAX_0_11 = {"erfcinv": lambda x: -special.ndtri(x / 2) / math.sqrt(2), "ndtri_exp": _ndtri_exp}


def special_function(name: str) -> Callable[..., jax.Array] | None:
    """The function of this name in `scipy.special`, for JAX arrays, or None if this version has none."""
    return getattr(special, name, None) or _FOR_JAX_0_11.get(name)


ndtri_exp = getattr(special, "ndtri_exp", _ndtri_exp)
