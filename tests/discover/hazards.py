"""Operations for random programs on which a shortcut in arithmetic gives a wrong number.

They bring infinities and NaN in some states, zeros in data, large parts that cancel and unsigned indices.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlog1py, xlogy


def sparse_data(p, shape):
    """With a share of zeros on either side of those at which products are skipped."""
    return p.rng.normal(size=shape) * (p.rng.random(shape) > p.choice([0.1, 0.4, 0.7, 0.95]))


def sparse_weights(p, shape):
    return sparse_data(p, shape) * p.choice([1, 1, p.theta[0]])


def not_finite(p, shape=None):
    """Infinite or NaN in some states, either whatever the parameters or because one of them is zero."""
    a, b, c, rate = p.z["a"], p.z["b"], p.z["c"], jnp.exp(p.theta)
    x = p.choice(
        [
            lambda: jnp.log(a * 1.0),
            lambda: jnp.sqrt(b * 1.0),
            lambda: 1 / (b + 1.0),
            lambda: jnp.log(a * rate[:2]),
            lambda: jnp.log(a[0] * rate[b]),
            lambda: jnp.log(rate[1] * (c + b + 1)),
            lambda: jnp.log(rate.at[0].set(p.zero)[b + 1]),
            lambda: -jnp.exp(800.0 * a + p.theta[2]),
        ]
    )().ravel()
    return x if shape is None else x[p.rng.integers(len(x), size=shape)]


def tamed(p, x):
    """Finite again, by one of the ways in which programs read a NaN or an infinity."""
    return p.choice(
        [
            lambda: jnp.nan_to_num(x, nan=0.5, posinf=2.0, neginf=-2.0),
            lambda: jnp.where(jnp.isfinite(x), x, p.theta[1]),
            lambda: (x > 0.37) * 1.0,
            lambda: jnp.where(jnp.isnan(x), -1.0, jnp.tanh(x)),
            lambda: guarded(p, jnp.isfinite(x), x, tame=True),
        ]
    )()


def guarded(p, condition, x, tame=False):
    p.has_guard = True
    x = jnp.where(p.choice([condition, condition.all()]), x, -np.inf)
    return jnp.exp(jnp.minimum(x, 3.0)) if tame else x


def sparse_product(p):
    x = not_finite(p)
    n = len(x)
    return tamed(
        p,
        p.choice(
            [
                lambda: sparse_weights(p, (3, n)) @ x,
                lambda: sparse_weights(p, (n,)) @ (x + p.like((n,))),
                lambda: jnp.convolve(x, sparse_data(p, (3,))),
                lambda: sparse_weights(p, (n,)) * x,
                lambda: (sparse_data(p, (n, 2)) * (x[:, None] + p.like((2,)))).sum(p.choice([0, 1, ()])),
                lambda: (sparse_data(p, (3, n)) * p.choice([1 / p.zero, p.theta[0]])) @ p.like((n,)),
            ]
        )(),
    )


def guarded_product(p):
    """The guard of 0 * -inf that libraries write."""
    x = not_finite(p)
    y = np.abs(sparse_data(p, x.shape))
    p.terms.append(jnp.where(~jnp.isfinite(x), jnp.where(y == 0, 0, -np.inf), y * x).sum())
    p.has_guard = True
    return xlogy(y, jnp.abs(p.like(x.shape)) + 0.5)


def infinite_scale(p):
    count = (p.like((3,)) > 0.37).sum() + p.choice([0, 1])
    scale = p.choice([lambda: jnp.log(p.zero), lambda: -jnp.abs(not_finite(p, ()))])()
    groups = jnp.zeros(3).at[np.array([0, 0, 2])].add(p.like((3,)))
    if p.choice([True, False]):
        return tamed(p, p.choice([count, groups]) * scale)
    p.has_guard = True
    p.terms.append(jnp.where(p.choice([count > 0, p.flags(())]) & ~jnp.isnan(scale), count * scale, 0.0))
    return groups


def infinite_terms(p):
    """Weights of both signs, and of zero, on one total."""
    x = not_finite(p, (3,)) + p.like((3,))
    total = p.choice([lambda: 2 * x.sum() - x.sum(), lambda: jnp.cumsum(x) @ sparse_data(p, (3,)), x.sum])()
    p.terms.append(p.choice([lambda: total, lambda: guarded(p, jnp.isfinite(x).all(), total)])())
    return p.like((2,))


def guard_in_a_loop(p):
    x = not_finite(p, (3,))
    ahead = jnp.isfinite(jnp.roll(x, 1))
    p.terms.append(
        lax.scan(lambda t, row: (jnp.where(row[1], t + row[0], -np.inf), None), 0.0, (x, ahead))[0]
    )
    p.has_guard = True
    return p.like((2,))


def large_parts(p):
    first, second, n = p.index((4,)).clip(-3, 3), p.index((4,)).clip(-3, 3), 4
    offset, penalty = 10**15, p.choice([1e18, 1e18 * jnp.exp(p.theta[0])])
    p.terms.append(
        p.choice(
            [
                lambda: p.theta[1] * ((first + offset) - (second + offset)).sum(),
                lambda: ((first + offset)[1:] - (first + offset)[:-1]) @ p.theta[:3],
                lambda: p.theta[1] * ((first + offset).sum() - n * offset),
                lambda: penalty * ((first >= second).sum() - n),
                lambda: -penalty * (1 - (p.z["a"] >= p.z["b"]).mean(dtype=float)),
            ]
        )()
    )
    return first - second


def unsigned_index(p):
    x = p.real().ravel()
    start = p.index(()).astype(p.choice([np.uint8, np.uint32, np.uint64]))
    return p.choice(
        [
            lambda: lax.dynamic_slice(x, [start], [1]),
            lambda: lax.dynamic_update_slice(x, p.like((1,)) * 1.0, [start]),
            lambda: x.at[start[None]].get(mode=p.choice(["clip", "fill"]), fill_value=2),
            lambda: x.at[start[None]].add(1.5, mode=p.choice(["clip", "drop"])),
        ]
    )()


def cancelling(p):
    """Totals under functions that cancel, with zeros, infinities and signs that may vary."""
    x = p.real()
    axis, edges = p.axis(x), np.array([0.0, 0.4, 1.0, 0.7])
    count = p.choice([lambda n: n, lambda n: x.shape[axis] - n, lambda n: n - 0.5])((x > 0.37).sum(axis))
    chance = jnp.where(
        p.flags(count.shape), edges[p.rng.integers(4, size=count.shape)], lax.logistic(p.theta[0])
    )
    factors = p.choice([jnp.exp, jnp.square, lambda x: -jnp.exp(x), lambda x: x + 0.25])(x)
    term = p.choice(
        [
            lambda: xlogy(1.0 * count, chance),
            lambda: xlog1py(1.0 * count, -chance),
            lambda: jnp.where(count > 0, count * jnp.log(chance), 0),
            lambda: jnp.log(chance**count * jnp.exp(jnp.sin(x).sum(axis))),
            lambda: jnp.log(jnp.prod(factors, axis) * p.choice([1.5, -1.5])),
            lambda: -((jnp.sqrt(factors.sum(axis)) / 3) ** 2),
        ]
    )()
    p.terms.append(term.sum())
    return x


HAZARDS = [
    cancelling,
    sparse_product,
    sparse_product,
    guarded_product,
    infinite_scale,
    infinite_terms,
    guard_in_a_loop,
    large_parts,
    unsigned_index,
]
