"""Merging repeated steps changes no value or gradient."""

import jax
import jax.numpy as jnp
import numpy as np

from sumout._ir.program import trace
from sumout._ir.repeats import without_repeats


def test_only_equal_steps_are_merged():
    def function(x):
        weights = [np.array([1.0, 0.0]), np.array([1.0, 0.0]), np.array([1.0, -0.0]), np.array([2.0, 0.0])]
        return [*(jnp.sin(x * w) for w in weights), x**2, x**3, jax.nn.relu(x), jax.nn.relu(x)]

    x = np.array([0.5, 2.0])
    program = without_repeats(trace(function, [x]))
    assert [step.name for step in program.steps].count("sin") == 3
    assert np.array(program(x)).tobytes() == np.array(function(jnp.asarray(x))).tobytes()
    np.testing.assert_array_equal(jax.jacobian(program)(x), jax.jacobian(function)(x))
