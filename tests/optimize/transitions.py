"""Generated log densities of short chains, whose transition matrices have structure."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy

STATES, STEPS = 4, 3
PARAMETERS = STEPS * STATES
_I, _J = np.indices((STATES, STATES))
_DIAGONAL = np.arange(STATES)


def _rates(rng, theta):
    """Probabilities of shape (steps, states), which may be shared along either axis."""
    logits = jnp.roll(theta, rng.integers(PARAMETERS)).reshape(STEPS, STATES)
    logits = logits[: rng.choice([1, STEPS]), : rng.choice([1, STATES])]
    return jnp.broadcast_to(jax.nn.sigmoid(logits), (STEPS, STATES))


def _entries(rng, theta):
    return _rates(rng, theta)[:, :, None] if rng.random() < 0.5 else _rates(rng, theta)[:, None]


def _mask(rng):
    return [abs(_I - _J) < 2, _J >= _I, _I == _J, (_J == _I) | (_J == _I + 1)][rng.integers(4)]


def _full(matrices):
    return jnp.broadcast_to(matrices, (STEPS, STATES, STATES))


def _written(rng, theta):
    matrices = jnp.zeros((STEPS, STATES, STATES)).at[:, _DIAGONAL, _DIAGONAL].set(_rates(rng, theta))
    return matrices.at[:, [0, 1, 1, 2], [1, 2, 2, 3]].add(_rates(rng, theta))


def _countdown(rng, theta):
    return jnp.concatenate([_rates(rng, theta)[:, None], _full(np.eye(STATES))[:, :-1]], 1)


STARTS = [
    _written,
    _countdown,
    lambda rng, theta: jnp.where(_mask(rng), _entries(rng, theta), 0),
    lambda rng, theta: _entries(rng, theta) * np.eye(STATES),
    lambda rng, theta: jax.vmap(jnp.diag)(_rates(rng, theta)),
    lambda rng, theta: jnp.diag(_rates(rng, theta)[0]) + jnp.diag(_rates(rng, theta)[0, 1:], 1),
    lambda rng, theta: jax.nn.softmax(_full(jnp.where(_mask(rng), _entries(rng, theta), -jnp.inf))),
    lambda rng, theta: _entries(rng, theta) + _entries(rng, theta) * (_I == _J),
    lambda rng, theta: (_I == _J) | (_J == _I + 1) & (_entries(rng, theta) > 0.3),
]
CHANGES = [
    lambda rng, theta, m: m + jnp.roll(m, 1, rng.choice([1, 2])) * _entries(rng, theta),
    lambda rng, theta, m: m / m.sum(-1, keepdims=True),
    lambda rng, theta, m: m / m.max(1, keepdims=True),
    lambda rng, theta, m: m.swapaxes(1, 2),
    lambda rng, theta, m: m[:, ::-1, ::-1],
    lambda rng, theta, m: m[np.array([2, 0, 2])],
    lambda rng, theta, m: m[:, np.array([1, 0, 3, 2])][:, :, np.array([1, 0, 3, 2])],
    lambda rng, theta, m: m.at[:, -1, -1].set(1),
    lambda rng, theta, m: m.at[0].set(0.25),
    lambda rng, theta, m: lax.dynamic_update_slice(m, _full(_entries(rng, theta))[:, :2, :2], (0, 1, 1)),
    lambda rng, theta, m: jnp.concatenate([m[:1], 0.5 * m[1:]]),
    lambda rng, theta, m: jnp.stack([m[2], m[1] ** 2, m[0]]),
    lambda rng, theta, m: jnp.pad(m[:, 1:, 1:], ((0, 0), (0, 1), (0, 1))) + np.eye(STATES),
    lambda rng, theta, m: jnp.where(_entries(rng, theta) > 0.5, m, m * m),
    lambda rng, theta, m: jnp.where(jnp.isnan(m), 0.1, m),
    lambda rng, theta, m: m * _mask(rng),
    lambda rng, theta, m: m * (rng.random((STEPS, STATES, STATES)) < 0.9),
    lambda rng, theta, m: jax.nn.softplus(m) * _mask(rng),
    lambda rng, theta, m: m @ m,
]


def _matrices(rng, theta):
    matrices = _full(STARTS[rng.integers(len(STARTS))](rng, theta)).astype(theta.dtype)
    for _ in range(rng.integers(3)):
        matrices = CHANGES[rng.integers(len(CHANGES))](rng, theta, matrices)
    return matrices


def chain(seed):
    """`logp(z, theta)`, for `STEPS + 1` variables with `STATES` states and a vector of `PARAMETERS`."""

    def logp(z, theta):
        rng, steps = np.random.default_rng(seed), np.arange(STEPS)
        matrices, before, after = _matrices(rng, theta), z[:-1], z[1:]
        total = [
            lambda: jnp.log(matrices[steps, before, after]),
            lambda: jnp.log(matrices)[steps, before, after],
            lambda: jnp.log(matrices[0][before, after]),
            lambda: xlogy(2.0, matrices[steps, before, after]),
            lambda: jnp.log(jnp.take_along_axis(matrices[steps, before], after[:, None], 1)),
        ][rng.integers(5)]().sum()
        total -= ((z - theta[: STEPS + 1]) ** 2).sum() / 4
        legal = (after == before) | (after > before) & (theta[after] > -1)
        return [
            lambda: total,
            lambda: jnp.where(legal.all(), total, -jnp.inf),
            lambda: total + jnp.where(abs(after - before) < 2, 0, -jnp.inf).sum(),
        ][rng.integers(3)]()

    return logp
