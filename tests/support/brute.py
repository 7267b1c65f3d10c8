"""Sum over every joint state, as the reference for `marginalize`."""

import itertools
import math

import jax
import numpy as np
from scipy.special import logsumexp, softmax

import sumout


def all_states(support):
    """Every joint state, as a pytree like the support with a leading axis."""
    leaves, tree = jax.tree.flatten(support)
    ranges = [range(d.low, d.low + d.size) for d in leaves for _ in range(math.prod(d.shape))]
    rows = np.array(list(itertools.product(*ranges)), int)
    columns = np.split(rows, np.cumsum([math.prod(d.shape) for d in leaves])[:-1], 1)
    return tree.unflatten(c.reshape(len(rows), *d.shape) for c, d in zip(columns, leaves, strict=True))


def assert_exact(logp, support, theta, posterior=False):
    """The value and the gradient, which is held to finite differences since autodiff may give NaN."""
    marginal, states = sumout.marginalize(logp, support), all_states(support)
    score = jax.jit(jax.vmap(logp, (0, None)))
    scores = np.asarray(score(states, theta))
    value, gradient = jax.jit(jax.value_and_grad(marginal))(theta)
    np.testing.assert_allclose(value, logsumexp(scores), rtol=1e-10, atol=1e-10)
    if not np.isfinite(value):
        return marginal
    direction = np.random.default_rng(0).normal(size=np.shape(theta))
    ahead, behind = (logsumexp(score(states, theta + step * direction)) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(np.vdot(gradient, direction), (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-6)
    if posterior:
        found, mode = jax.jit(lambda theta: (marginal.marginals(theta), marginal.mode(theta)))(theta)
        assert_posterior(found, mode, support, states, scores)
    return marginal


def assert_posterior(marginals, mode, support, states, scores):
    for d, z, got in zip(*map(jax.tree.leaves, (support, states, marginals)), strict=True):
        want = np.tensordot(softmax(scores), z[..., None] == d.low + np.arange(d.size), 1)
        np.testing.assert_allclose(got, want, atol=1e-10)
    matches = [
        (z == m).all(tuple(range(1, z.ndim)))
        for z, m in zip(*map(jax.tree.leaves, (states, mode)), strict=True)
    ]
    np.testing.assert_allclose(scores[np.all(matches, 0)], [scores.max()], rtol=1e-10, atol=1e-10)
