"""Random tensor programs: each operation takes arrays from a pool and adds its result."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy

from sumout import Discrete

SUPPORT = {"a": Discrete(2, (2, 2)), "b": Discrete(3, 2, low=-1), "c": Discrete(4), "one": Discrete(1, 2, 1)}


class Pool:
    def __init__(self, z, theta, seed):
        self.z, self.zero, theta = z, lax.stop_gradient(theta[4]), theta[:4]
        self.rng, self.theta = np.random.default_rng(seed), theta
        self.terms, self.has_guard = [], False  # Terms are added to the density as they are.
        self.arrays = [
            z["a"],
            z["b"],
            jnp.append(z["b"], z["c"]) * z["one"][0],
            theta[:2] * z["a"],
            theta[z["b"]],
        ]

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def any(self):
        x = self.arrays[-1] if self.rng.random() < 0.6 else self.choice(self.arrays)
        return jnp.atleast_1d(x)

    def number(self):
        x = self.any()
        return x.astype(int) if x.dtype == bool else x

    def real(self):
        return self.any().astype(float)

    def like(self, shape):
        """Another array of this shape, which may read variables, parameters or data."""
        data = self.rng.integers(-1, 3, shape)
        source = self.choice([*self.arrays, self.theta, jnp.asarray(data), jnp.asarray(data / 2)]).ravel()
        size = int(np.prod(shape))
        positions = self.choice([np.arange(size), np.zeros(size, int), self.rng.integers(99, size=size)])
        return source[positions % len(source)].reshape(shape) * 1

    def flags(self, shape):
        return self.like(shape) > 0.37

    def index(self, shape):
        return jnp.floor(self.like(shape) + 0.123).astype(int)

    def axis(self, x):
        return int(self.rng.integers(x.ndim))


def unary(p):
    return p.choice([jnp.sin, jnp.negative, jax.nn.softplus, jax.nn.log_sigmoid, jnp.square])(p.real())


def binary(p):
    x = p.number()
    return p.choice([jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.logaddexp])(x, p.like(x.shape))


def outer(p):
    return p.choice([jnp.add, jnp.multiply])(p.number()[..., None], p.like((2,)))


def select(p):
    x = p.number()
    return jnp.where(p.flags(x.shape), x, p.like(x.shape))


def logic(p):
    x = p.any() > 0.37
    x = p.choice([jnp.logical_and, jnp.logical_or])(x, ~p.flags(x.shape))
    return p.choice([jnp.all, jnp.any])(x, p.axis(x))


def reduce(p):
    x = p.number()
    return p.choice([jnp.sum, jnp.sum, jnp.mean, jnp.cumsum, jnp.prod, jax.nn.logsumexp])(x, p.axis(x))


def move(p):
    x = p.any()
    axis = p.axis(x)
    return p.choice(
        [
            lambda: x.T,
            lambda: x.reshape(x.shape[::-1]),
            lambda: jnp.flip(x, axis),
            lambda: jnp.roll(x, 1, axis),
            lambda: x[..., ::2],
            lambda: jnp.concatenate([x[1:], x[:0], x[:1]]),
            lambda: jnp.stack([x, p.like(x.shape)], axis),
            lambda: jnp.concatenate([p.like(x.shape), x], axis),
            lambda: lax.pad(x, jnp.ones((), x.dtype), [(-1, 2, 1)] + [(0, 0, 0)] * (x.ndim - 1)),
            lambda: jnp.tile(x, 2),
            lambda: jnp.unstack(x, axis=axis)[-1],
        ]
    )()


def gather(p):
    x = p.any()
    axis = p.axis(x)
    lanes = (*x.shape[:axis], 2, *x.shape[axis + 1 :])
    return p.choice(
        [
            lambda: jnp.take(x, p.index((3,)), axis, mode="clip"),
            lambda: x.at[p.index((2,))].get(mode="fill", fill_value=1),
            lambda: jnp.take_along_axis(x, p.index(lanes), axis, mode="clip"),
            lambda: lax.dynamic_slice_in_dim(x, p.index(()), max(1, x.shape[axis] - 1), axis),
        ]
    )()


def scatter(p):
    x = p.real()
    return p.choice(
        [
            lambda: x.at[p.index((3,))].add(p.like((3, *x.shape[1:])), mode="drop"),
            lambda: x.at[p.index((2,))].subtract(p.like((2, *x.shape[1:])), mode="clip"),
            lambda: x.at[p.index(())].set(p.like(x.shape[1:])),
            lambda: lax.dynamic_update_slice_in_dim(x, p.like((1, *x.shape[1:])) * 1.0, p.index(()), 0),
        ]
    )()


def dot(p):
    x = p.number()
    return p.choice([lambda: x @ p.like((x.shape[-1], 2)), lambda: jnp.vecdot(p.like(x.shape), x)])()


def convolve(p):
    x = p.real().ravel()
    return jnp.convolve(x, p.like((2,)) * 1.0, p.choice(["full", "valid"]))


def scan(p):
    x = p.real()
    seen, start = p.flags(x.shape), p.like(x.shape[1:]) * 1.0
    update = p.choice(
        [
            lambda old, new, seen: new,
            lambda old, new, seen: old + jnp.sin(new),
            lambda old, new, seen: jnp.where(seen, new, old),
            lambda old, new, seen: lax.cond(seen.any(), lambda: old - new, lambda: old),
            lambda old, new, seen: jnp.cos(old * new),
        ]
    )

    def step(carry, row):
        return (update(carry[0], *row), carry[0]), carry[0] * row[0] + carry[1]

    (end, before), ys = lax.scan(step, (start, start), (x, seen), reverse=p.choice([False, True]))
    return p.choice([end, before, ys, ys + end])


def cond(p):
    x, y = p.real(), p.like(())
    return lax.cond(p.flags((2,)).all(), lambda: x * y, lambda: jnp.sin(x))


def cancel(p):
    x = p.real()
    axis = p.axis(x)
    return p.choice(
        [
            lambda: jnp.log(2 * jnp.prod(2 + jnp.sin(x), axis)),
            lambda: jnp.linalg.norm(2 + jnp.sin(x), axis=axis) ** 2,
            lambda: xlogy(1.0 * (x > 0.37).sum(axis), jax.nn.sigmoid(p.theta[1])),
        ]
    )()


OPERATIONS = [
    cancel,
    unary,
    binary,
    outer,
    select,
    logic,
    reduce,
    move,
    gather,
    scatter,
    dot,
    convolve,
    scan,
    cond,
]


class Density:
    """Of four parameters, and a fifth that is exactly zero."""

    def __init__(self, operations, seed):
        self.operations, self.seed, self.has_guard = operations, seed, False

    def __call__(self, z, theta):
        pool = Pool(z, theta, self.seed)
        for operation in self.operations:
            result = operation(pool)
            pool.arrays.append(result if result.size <= 24 else result.ravel()[:6])
        total = sum((x * pool.rng.normal(size=x.shape) / 4).sum() for x in pool.arrays[-2:]) + sum(pool.terms)
        self.has_guard = pool.has_guard or self.seed % 3 == 0
        return jnp.where(jnp.all(pool.like((2,)) < 1.63), total, -np.inf) if self.seed % 3 == 0 else total
