"""Two sums of log values, exact at minus infinity. They are primitives so that `limits` can tell them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sumout._base.arrays import Array, Shape, folded, usual_promotion
from sumout._base.semiring import finite_or_zero

COUNTED_SUM, LOG_SUM = "sumout_counted_sum", "sumout_log_sum"


def counted_sum(values: Array, counts: np.ndarray) -> Array:
    """`values @ counts`, of (..., m) and (m, n), in which a count of zero drops even an infinity or a NaN."""
    return _counted_sum_p.bind(values, counts.astype(values.dtype))


def log_sum(values: Array) -> Array:
    """The log of the sum of exponentials along axis -3, with no derivative where that sum is zero."""
    return _log_sum_p.bind(values)


def _product(values: Array, counts: Array) -> Array:
    return jnp.matmul(values, counts, precision="highest")


def _counted_sum(values: Array, counts: Array) -> Array:
    def with_infinities() -> Array:
        parts = jnp.stack([finite_or_zero(values), ~(values > -np.inf), ~(values < np.inf)])
        finite, below, above = _product(parts, counts)
        return finite + jnp.where(below > 0, -np.inf, 0) + jnp.where(above > 0, np.inf, 0)

    return lax.cond(lax.is_finite(values).all(), lambda: _product(values, counts), with_infinities)


def _counted_sum_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    result = _counted_sum_p.bind(*primals)
    is_still = isinstance(tangents[0], ad.Zero)
    return result, jnp.zeros_like(result) if is_still else _product(tangents[0], primals[1])


def _reduce(combine: Callable[[Array, Array], Array], reduce: Callable[..., Array], values: Array) -> Array:
    short = folded(combine, (*values.shape[:-3], 1, *values.shape[-2:]), values)
    return reduce(values, -3, keepdims=True) if short is None else short


def _log_sum(values: Array) -> Array:
    top = finite_or_zero(_reduce(lax.max, jnp.max, values))
    return (jnp.log(_reduce(lax.add, jnp.sum, jnp.exp(values - top))) + top).squeeze(-3)


def _log_sum_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    result = log_sum(primals[0])
    shares = jnp.exp(primals[0] - jnp.expand_dims(finite_or_zero(result), -3))
    return result, (shares * tangents[0]).sum(-3)


def _primitive(
    name: str, function: Callable[..., Array], jvp: Callable[..., Any], shape: Callable[..., Shape]
) -> Primitive:
    """For a function that maps over any leading axes of its first operand, and has data for the others."""
    primitive, function = Primitive(name), usual_promotion()(function)
    primitive.def_impl(function)
    primitive.def_abstract_eval(
        lambda *given: jax.core.ShapedArray(shape(*(x.shape for x in given)), given[0].dtype)
    )
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    ad.primitive_jvps[primitive] = usual_promotion()(jvp)
    batching.primitive_batchers[primitive] = lambda given, axes: (
        primitive.bind(jnp.moveaxis(given[0], axes[0], 0), *given[1:]),
        0,
    )
    return primitive


_counted_sum_p = _primitive(COUNTED_SUM, _counted_sum, _counted_sum_jvp, lambda x, c: (*x[:-1], c[1]))
_log_sum_p = _primitive(LOG_SUM, _log_sum, _log_sum_jvp, lambda x: (*x[:-3], *x[-2:]))
