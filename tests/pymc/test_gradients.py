"""The C function through which nutpie runs a JAX program, against the same program called from Python."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import nutpie
import pytest

import sumout
from sumout.pymc._sampling.gradients import Callback, Relay, _library

pytestmark = pytest.mark.skipif(_library() is None, reason="sumout was installed without a compiler")


def log_density(x):
    return -jnp.sum(jnp.cosh(x * np.arange(1, 4)))


@pytest.mark.parametrize(("lanes", "threads"), [(1, 3), (3, 3), (5, 1)])
def test_each_thread_gets_its_own_answer(lanes, threads):
    positions, scales = np.random.default_rng(0).normal(size=(300, 3)), np.arange(1, 4)
    with Relay(log_density, 3, lanes) as relay, ThreadPoolExecutor(threads) as pool:
        values, gradients = zip(*pool.map(relay, positions), strict=True)
        assert jnp.ones((300, 300)).sum() == 90_000  # Waiting loops hold up no other program.
    np.testing.assert_allclose(values, -np.cosh(positions * scales).sum(1))
    np.testing.assert_allclose(gradients, -scales * np.sinh(positions * scales))
    with pytest.raises(RuntimeError, match="no longer running"):
        relay(positions[0])


def test_a_program_that_spreads_over_threads_and_flushes_subnormals():
    def function(x):
        return jnp.tanh(x[0] * jnp.linspace(0, 1, 2**20)).sum() + (x[1] * 1e-300) * x[2]

    positions = np.array([[0.5, 1.0, 2.0], [0.0, 1e-10, 1e10]])
    with Relay(function, 3, 2) as relay:
        found = [np.append(*relay(x)) for x in positions]
    callback = Callback(function, 3, None)
    np.testing.assert_allclose(found, [np.append(*callback(x)) for x in positions], rtol=1e-12)


def test_the_draws_do_not_depend_on_the_cores():
    def positions(cores):
        with Relay(log_density, 3, cores) as relay:
            model = relay.for_nutpie(lambda seed: np.full(3, 0.1))
            trace = nutpie.sample(model, draws=50, tune=50, chains=3, cores=cores, seed=0, progress_bar=False)
        return trace.posterior["position"].values

    np.testing.assert_array_equal(positions(1), positions(3))


@pytest.mark.parametrize("make", [lambda f: Relay(f, 1, 1), lambda f: Callback(f, 1, None)])
def test_the_highest_point_without_a_gradient_is_kept(make):
    with make(lambda x: jnp.sqrt(jnp.abs(x) + x).sum() + jnp.log(x + 5).sum()) as evaluate:
        for x in (1.0, -3.0, -1.0, -2.0, -5.0, -6.0):
            evaluate(np.array([x]))
    np.testing.assert_allclose(evaluate.non_finite.highest, [np.log(4), -1])


def test_an_error_in_the_program_ends_every_lane_and_is_raised():
    def check(x):
        if x > 1:
            raise IndexError("too far")

    def function(x):
        jax.debug.callback(check, x[0])
        return x.sum()

    with pytest.raises(jax.errors.JaxRuntimeError, match="too far"), Relay(function, 1, 2) as relay:
        assert relay(np.array([0.5]))[0] == 0.5
        relay(np.array([2.0]))


def test_the_gradient_at_a_probability_of_zero():
    def logp(z, p):
        return jnp.log(jnp.where(z, 3 * p[0], 1 - p[0]))

    with Relay(sumout.marginalize(logp, sumout.Discrete(2)), 1, 2) as relay:
        found = [np.append(*relay(np.array([p]))) for p in (0.5, 0.0)]
    np.testing.assert_allclose(found, [[np.log(2), 1], [0, 2]], atol=1e-15)
