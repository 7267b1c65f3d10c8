"""`find_nan` through solvers that call the user's function back."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy.sparse.linalg import cg

from tests.debug.intercept.test_find_nan import blamed

TIMES = np.linspace(0, 1, 3)


def drain(level, t, k):
    masked = jnp.where(level > 5, jnp.log(lax.stop_gradient(level) - 5), 0)
    return masked - k * jnp.sqrt(level)  # blame


def test_an_infinite_derivative_of_the_vector_field():
    left = lambda k: odeint(drain, jnp.array([1.0, 0.0]), TIMES, k)[-1].sum()
    origin = blamed(jax.grad(left), 0.5)
    assert origin.backward and origin.infinite and origin.element == (1,)
    assert "An infinity made by" in str(origin) and "odeint(drain" in str(origin)


def test_a_nan_that_only_stops_the_loop():
    origin = blamed(jax.jit(lambda k: odeint(drain, jnp.array([1.0, -1.0, 0.0]), TIMES, k)), 0.5)
    assert (origin.primitive, origin.element, origin.infinite) == ("sqrt", (1,), False)


def test_a_linear_solver():
    def fun(d):
        def multiply(v):
            return v * (1 / d)  # blame

        return cg(multiply, jnp.ones(2), x0=jnp.ones(2))[0]

    assert blamed(fun, jnp.array([1.0, 0.0])).infinite


def test_a_loop_is_blamed_if_the_infinity_was_made_before_it():
    def fun(xs):
        angles = 1 / xs
        return lax.map(jnp.sin, angles)  # blame

    assert blamed(jax.jit(fun), jnp.arange(2.0)).primitive == "sin"


def test_a_loop_of_the_users_is_no_solver():
    def inverse(x):
        return 1 / x

    def fun(xs):
        return lax.map(lambda x: 0 * inverse(x), xs)  # blame

    assert blamed(fun, jnp.arange(2.0)).primitive == "mul"
