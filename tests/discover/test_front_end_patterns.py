"""Programs that the PyMC and NumPyro front ends hand to the core."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import sumout


def test_a_loop_that_also_carries_a_key_still_gives_known_indices():
    def logp(z, weights):
        def step(carry, _):
            count, key = carry
            return (count + 1, jax.random.split(key)[0]), count

        index = lax.scan(step, (0, jax.random.key(0)), length=40)[1]
        return (weights * z[index]).sum()

    weights = jnp.linspace(-1, 1, 40)
    found = jax.jit(sumout.marginalize(logp, sumout.Discrete(2, 40)))(weights)
    np.testing.assert_allclose(found, np.logaddexp(0, weights).sum())


def test_a_counter_that_steps_backwards_indexes_the_variables():
    def logp(z, weights):
        return lax.scan(lambda i, w: (i - 2, w * z[i]), 79, weights)[1].sum()

    weights = jnp.linspace(-1, 1, 40)
    found = sumout.marginalize(logp, sumout.Discrete(2, 80)).marginals(weights)
    np.testing.assert_allclose(found[::-2, 1], jax.nn.sigmoid(weights))
    np.testing.assert_allclose(found[::2], 0.5)
