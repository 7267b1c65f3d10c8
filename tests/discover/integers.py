"""Random programs on whole numbers, which hidden variables can stand for, and terms that read them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy

from sumout import Discrete

SUPPORT = {"a": Discrete(2, 6), "b": Discrete(3, 3, low=-1)}
PAIRS = [
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.maximum,
    lambda x, y: 1 * (x == y),
    lambda x, y: (x + y) % 3,
    lambda x, y: jnp.where(x > 0, x - 1, y),
    lambda x, y: jnp.clip(x + y - 1, 0, 3),
    lambda x, y: jnp.where(y > 0, x + 1, 0),
]
ALONG = [
    jnp.cumsum,
    jnp.cumprod,
    lax.cummax,
    lambda x: lax.cummin(x, reverse=True),
    lambda x: x.sum(keepdims=True),
    lambda x: x[1:].prod(keepdims=True) + x[0],
    lambda x: x.max(keepdims=True) - x.min(),
    lambda x: jax.ops.segment_sum(x, np.arange(len(x)) % 2, 3),
    lambda x: jax.nn.one_hot(x, 2, dtype=int).sum(0),
    lambda x: jnp.stack([jnp.prod(1 - x[:t]) for t in range(len(x) + 1)]),
    lambda x: jnp.zeros(2, int).at[x % 2].set(np.arange(len(x))),
]
# Each takes two arrays of one shape and the parameters. A state of zeros is possible under most.
READERS = [
    lambda x, y, t: jnp.sin(t[0] * x + t[1]),
    lambda x, y, t: jnp.cos(t[1] * x * y),
    lambda x, y, t: t[jnp.clip(x, 0, 3)],
    lambda x, y, t: t[2] * (x - y),
    lambda x, y, t: jnp.where(x > y, t[2] * (x - y), t[3]),
    lambda x, y, t: xlogy(1.0 * abs(x + y), jax.nn.sigmoid(t[0])),
    lambda x, y, t: jnp.where(x <= 2, t[3] * jnp.log(3.0 - x), -jnp.inf),
    lambda x, y, t: jnp.where((x != y + 2).all(), t[1] * x, -jnp.inf),
]


class Density:
    has_guard = True

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, z, theta):
        rng, arrays = np.random.default_rng(self.seed), [z["b"], z["a"], jnp.append(z["a"], z["b"])]

        def choice(options):
            return options[rng.integers(len(options))]

        def like(x):
            other = choice([*arrays, rng.integers(3, size=5)])
            return other[(rng.integers(3) + np.arange(len(x))) % len(other)]

        def carried(x):
            update, start = choice(PAIRS), choice([0, 1, like(x)[0]])
            return lax.scan(lambda old, new: (update(old, new),) * 2, start + np.int64(0), x)[1]

        for _ in range(rng.integers(1, 4)):
            x = arrays[-1] if rng.random() < 0.5 else choice(arrays)
            arrays.append(choice([lambda x: choice(PAIRS)(x, like(x)), choice(ALONG), carried])(x))
        total = jnp.sin(theta[0] * arrays[2] + np.arange(9)).sum()
        for x in [arrays[-1], *(choice(arrays[3:]) for _ in range(rng.integers(3)))]:
            total += (choice(READERS)(x, like(x), theta) * rng.uniform(0.2, 1, len(x))).sum()
        return total
