"""Distributions over vectors and matrices."""

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.tensor.random import basic

from sumout.pytensor._random import counts, standard
from sumout.pytensor._random.discrete import require_count, require_probability
from sumout.pytensor._random.draw import Draw, samples
from sumout.pytensor._values import Value

_PYMC = "pymc.distributions.multivariate."


@samples(basic.MvNormalRV)
def _multivariate_normal(draw: Draw, mean: Value, cov: Value) -> Value:
    method = draw.call.op.method
    if method == "cholesky":
        factor = jnp.linalg.cholesky(cov, symmetrize_input=False)
        is_definite = ~jnp.isnan(factor) | jnp.isnan(cov).any()
        draw.require(is_definite, "the covariance is not positive definite", np.linalg.LinAlgError)
    else:
        if method == "svd":
            vectors, values, _ = jnp.linalg.svd(cov)
        else:
            values, vectors = jnp.linalg.eigh(cov, symmetrize_input=False)
        factor = vectors * jnp.sqrt(values)[..., None, :]
    noise = standard.normal(draw.key, (*draw.shape, mean.shape[-1]))
    return mean + jnp.einsum("...ij,...j->...i", factor, noise)


@samples(basic.DirichletRV)
def _dirichlet(draw: Draw, alpha: Value) -> Value:
    draw.require(~(alpha < 0), "alpha < 0")
    weights = jax.nn.softmax(standard.log_gamma(draw.key, (*draw.shape, alpha.shape[-1]), alpha))
    return jnp.where(alpha == 0, 0, weights)


@samples(basic.MultinomialRV)
def _multinomial(draw: Draw, n: Value, p: Value) -> Value:
    require_probability(draw, p)
    leading = p[..., :-1]
    # PyMC normalizes `p` in the graph's own precision.
    is_single = draw.call.node.inputs[-1].type.dtype == "float32"
    draw.require(leading.sum(-1) <= 1 + (1e-6 if is_single else 1e-12), "sum(pvals[:-1]) > 1.0")
    # As in NumPy the last category takes what is left, but not what only rounding leaves.
    left = 1 - leading.sum(-1, keepdims=True)
    last = jnp.where(jnp.abs(left - p[..., -1:]) < 1e-6, p[..., -1:], jnp.maximum(left, 0))
    tails = jax.lax.cumsum(jnp.concatenate([leading, last], -1), p.ndim - 1, reverse=True)[..., :-1]
    shares = jnp.where(tails > 0, jnp.minimum(leading / tails, 1), 0)

    def take_share(remaining: Value, item: tuple[Value, Value]) -> tuple[Value, Value]:
        count = counts.binomial(item[0], draw.shape, remaining, item[1])
        return remaining - count, count

    items = jax.random.split(draw.key, leading.shape[-1]), jnp.moveaxis(shares, -1, 0)
    remaining, taken = jax.lax.scan(take_share, jnp.broadcast_to(require_count(draw, n), draw.shape), items)
    return jnp.concatenate([jnp.moveaxis(taken, 0, -1), remaining[..., None]], -1)


@samples(_PYMC + "MatrixNormalRV")
def _matrix_normal(draw: Draw, mean: Value, rows: Value, columns: Value) -> Value:
    noise = standard.normal(draw.key, (*draw.shape, rows.shape[-2], columns.shape[-2]))
    return mean + rows @ noise @ columns.mT


@samples(_PYMC + "StickBreakingWeightsRV", static=lambda op: [1])
def _stick_breaking(draw: Draw, alpha: Value, breaks: Value) -> Value:
    draw.require(~(alpha <= 0), "alpha <= 0")
    log_kept = -standard.exponential(draw.key, (*draw.shape, int(breaks.item()))) / alpha[..., None]
    one = jnp.ones((*draw.shape, 1))
    sticks = jnp.concatenate([one, jnp.exp(jnp.cumsum(log_kept, -1))], -1)
    return sticks * jnp.concatenate([-jnp.expm1(log_kept), one], -1)
