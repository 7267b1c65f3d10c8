"""Models as applied users write them, against brute force or an independent forward algorithm."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import stats

import sumout
from tests.support.brute import assert_exact

THETA = np.random.default_rng(0).normal(size=12)
LARGEST_TABLE = {}


def narrow(entries):
    def register(logp):
        LARGEST_TABLE[logp] = entries
        return logp

    return register


def data(*shape):
    return np.random.default_rng(1).normal(size=shape)


def move(t):
    return jax.nn.log_softmax(t[:9].reshape(3, 3))


def fit(z, t):
    return -0.5 * (data(len(z)) - t[9:][z]) ** 2


@narrow(3)
def zero_weights_beside_impossible_states(z, t):
    w = (np.arange(len(z)) % 2) * 1.5
    return w @ (fit(z, t) + jnp.log(jnp.where((w > 0) & (z == 0), 0.0, 1.0)))


@narrow(9)
def missing_row_in_a_sparse_product(z, t):
    Z = z.reshape(-1, 2)
    y = data(*Z.shape)
    y[1] = np.nan
    r = (y - t[Z]) @ np.array([[1.0, 0], [0.5, 1]])
    return jnp.where(np.isnan(y), 0, -(r**2)).sum()


@narrow(3)
def zero_weight_on_an_impossible_state(z, t):
    w = np.arange(len(z)) % 2 * 1.0
    return w @ jnp.log(z * jnp.exp(t[0]))


@narrow(3)
def shared_covariance_with_a_missing_row(z, t):
    y = data(len(z), 2)
    y[1] = np.nan
    L = t[:4].reshape(2, 2)
    return jnp.where(
        np.isnan(y[:, 0]),
        0,
        stats.multivariate_normal.logpdf(y, t[6:].reshape(3, 2)[z], L @ L.T + jnp.eye(2)),
    ).sum()


@narrow(3)
def linear_solve_with_a_missing_row(z, t):
    y = data(len(z), 2)
    y[1] = np.nan
    L = t[:4].reshape(2, 2)
    r = y - t[6:].reshape(3, 2)[z]
    return jnp.where(np.isnan(y[:, 0]), 0, -(r * jnp.linalg.solve(L @ L.T + jnp.eye(2), r.T).T).sum(1)).sum()


@narrow(3)
def solves_from_either_side(z, t):
    r = data(len(z), 2) - t[6:].reshape(3, 2)[z]
    L = jnp.tril(t[:4].reshape(2, 2)) + 3 * jnp.eye(2)
    a = lax.linalg.triangular_solve(L, r, left_side=False, lower=True, transpose_a=True)
    return -(a**2).sum() - (jax.scipy.linalg.cho_solve((L, True), r.T) * r.T).sum()


@narrow(3)
def means_with_an_empty_group(z, t):
    g = np.arange(len(z)) % 2 * 2
    n = np.bincount(g)
    return jnp.where(n > 0, jax.ops.segment_sum(fit(z, t), g, 3) / n, 0).sum()


@narrow(9)
def counted_violations(z, t):
    return jnp.where((jnp.diff(z) < 0).sum() > 0, -jnp.inf, fit(z, t).sum())


@narrow(9)
def infinite_energy(z, t):
    return -jnp.where(
        jnp.all(z[1:] >= z[:-1]), -fit(z, t).sum() + jnp.log(1.0 * jnp.diff(z) + 1).sum(), jnp.inf
    ) / jnp.exp(t[0])


@narrow(9)
def failure_flag_in_a_loop(z, t):
    return jnp.where(
        lax.fori_loop(1, len(z), lambda i, b: b | (z[i] < z[i - 1]), False), -jnp.inf, fit(z, t).sum()
    )


@narrow(3)
def product_of_flags_as_a_constraint(z, t):
    return jnp.where(jnp.dot(data(len(z)) > t[0], z == 1), -jnp.inf, fit(z, t).sum())


@narrow(9)
def noisy_or(z, t):
    n = len(z)
    W = np.eye(n) + np.eye(n, k=1)
    off = 0.9 * jnp.prod(1 - W * jax.nn.sigmoid(t[0]) * (z > 0), 1)
    return jnp.log(jnp.where(data(n) > 0, 1 - off, off)).sum()


@narrow(9)
def sparse_precision_from_parameters(z, t):
    n = len(z)
    W = np.eye(n, k=1) + np.eye(n, k=-1)
    Q = jnp.exp(t[3]) * (np.diag(W.sum(1)) - jnp.tanh(t[4]) * W)
    r = data(n) - t[z]
    return -jnp.einsum("i,ij,j", r, Q, r) / 2


@narrow(3)
def zero_in_a_product(z, t):
    return jnp.log(jnp.prod(jnp.stack([z * jnp.exp(t[0]), jnp.exp(t[z])], 1), 1)).sum()


@narrow(9)
def zeros_kept_by_a_loop(z, t):
    P = jnp.triu(jnp.exp(t[:9].reshape(3, 3)))
    Ps = lax.scan(lambda A, _: (A @ P, A), P, length=len(z) - 1)[1]
    return jnp.log(Ps[np.arange(len(z) - 1), z[:-1], z[1:]]).sum()


@narrow(9)
def left_to_right_by_scatter(z, t):
    rows = np.arange(3)
    weights = jnp.zeros((3, 3)).at[rows, rows].add(jnp.exp(t[:3])).at[rows[:2], rows[1:]].add(jnp.exp(t[3:5]))
    return jnp.log(weights[z[:-1], z[1:]]).sum()


@narrow(9)
def progressive_disease(z, t):
    rates = jnp.triu(jnp.exp(t[:9].reshape(3, 3)), 1)
    moves = jax.scipy.linalg.expm(rates - jnp.diag(rates.sum(1)))
    return jnp.log(moves[z[:-1], z[1:]]).sum() + fit(z, t).sum()


@narrow(3)
def overflow_in_a_branch_not_taken(z, t):
    return lax.cond(t[1] > 0, lambda: jnp.exp(-8000 * t[1] * z).sum(), lambda: fit(z, t).sum())


@pytest.mark.parametrize("logp", LARGEST_TABLE)
def test_is_exact_and_narrow(logp):
    assert_exact(logp, sumout.Discrete(3, 4), THETA)
    assert (
        sumout.marginalize(logp, sumout.Discrete(3, 60)).explain(THETA).largest_table <= LARGEST_TABLE[logp]
    )


def test_position_fed_back_through_an_inner_velocity():
    def leapfrog(z, t):
        def substep(state, _):
            position, velocity = state
            return (position + 0.3 * velocity, velocity - 0.3 * position), None

        return lax.scan(lambda x, k: (lax.scan(substep, (x, t[k]), length=3)[0][0], None), 1.0, z)[0]

    assert_exact(leapfrog, sumout.Discrete(3, 4), THETA)


def test_surrogate_slope_inside_a_loop_is_kept():
    @jax.custom_jvp
    def spike(x):
        return jnp.where(x > 0, 1.0, 2.0)

    spike.defjvp(lambda x, slope: (spike(*x), slope[0]))

    def rate(x):
        return lax.scan(lambda c, _: (c * spike(x), None), 1.0, length=2)[0]

    marginal = sumout.marginalize(lambda z, x: z * jnp.log(rate(x)), sumout.Discrete(2))
    np.testing.assert_allclose(jax.grad(marginal)(-1.0), jax.grad(lambda x: jnp.log1p(rate(x)))(-1.0))


def chain(z, t):
    return move(t)[z[:-1], z[1:]].sum() - ((data(len(z)).astype(t.dtype) - t[9:][z]) ** 2).sum() / 2


@functools.cache
def forward_algorithm():
    def total(t):
        emitted = -0.5 * (data(40)[:, None] - t[9:]) ** 2

        def advance(before, row):
            return jax.nn.logsumexp(before[:, None] + move(t), 0) + row, None

        return jax.nn.logsumexp(lax.scan(advance, emitted[0], emitted[1:])[0])

    return jax.jit(jax.value_and_grad(total))(THETA)


def test_strict_promotion_and_leak_checks():
    marginal = sumout.marginalize(chain, sumout.Discrete(3, 40))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        found = jax.value_and_grad(marginal)(THETA)
    for got, want in zip(found, forward_algorithm(), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-10)


def test_half_precision_parameters():
    value = sumout.marginalize(chain, sumout.Discrete(3, 40))(jnp.asarray(THETA, jnp.bfloat16))
    np.testing.assert_allclose(value, forward_algorithm()[0], rtol=0.01)


def test_a_dtype_as_an_argument():
    marginal = sumout.marginalize(lambda z, kind: z.astype(kind).sum(), sumout.Discrete(2, 3))
    np.testing.assert_allclose(marginal(np.float32), 3 * np.log1p(np.e), rtol=1e-6)
