"""Programs that PyMC's densities become."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfcx, logsumexp

import sumout


def test_special_functions_made_of_polynomials_are_elementwise():
    x = np.linspace(-1, 9, 60)

    def by_hand(scale):
        return logsumexp(jnp.log(erfcx(scale[:, None] * x)), 0).sum()

    marginal = sumout.marginalize(lambda z, scale: jnp.log(erfcx(scale[z] * x)).sum(), sumout.Discrete(2, 60))
    found, expected = (jax.jit(jax.value_and_grad(f))(jnp.array([0.5, 2.0])) for f in (marginal, by_hand))
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected))
