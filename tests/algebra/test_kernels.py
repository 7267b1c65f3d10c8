"""The array kernels: traced sums and products, and the messages of chains."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import sumout
from sumout import algebra
from sumout.algebra import Tensor, ops
from tests.algebra.reference import RINGS, log, weights

LOG = (ops.logaddexp, ops.add)


def plated(ring, prior, data):
    factors = Tensor(prior, ("w", "x")), Tensor(data, ("i", "x", "w"))
    value, adjoints = algebra.forward_backward(*ring, algebra.sum_product(*ring, factors, set("wxi"), "i"))
    return value.evaluate(), *(adjoints[factor].evaluate(*factor.names) for factor in factors)


@pytest.mark.parametrize("name", ["real", "log", "min"])
def test_traced_terms_are_few_calls_and_agree_with_eager_values(name):
    ring, rng = RINGS[name], np.random.default_rng(0)
    tables = [ring.encode(weights(rng, shape, 0.1)).astype("float32") for shape in [(2, 3), (5, 3, 2)]]
    run = functools.partial(plated, ring[:2])
    program = jax.make_jaxpr(run)(*tables)
    assert len(program.eqns) < 20
    for got, want in zip(jax.jit(run)(*tables), run(*tables), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


def test_a_traced_log_sum_at_the_infinities():
    rows = jnp.array([[-np.inf, -np.inf], [-np.inf, 1.0], [np.inf, 1.0], [np.nan, 1.0], [-1e308, -1e308]])
    total = lambda row: Tensor(row, "i").reduce(ops.logaddexp).evaluate()
    np.testing.assert_array_equal(jax.jit(jax.vmap(total))(rows), [-np.inf, 1, np.inf, np.nan, -1e308])
    np.testing.assert_array_equal(jax.jit(jax.vmap(jax.grad(total)))(rows[:2]), [[0, 0], [0, 1]])
    np.testing.assert_array_equal(jax.jit(jax.vmap(jax.hessian(total)))(rows[:2]), np.zeros((2, 2, 2)))


def test_terms_inside_shard_map():
    mesh, data = jax.make_mesh((1,), ("d",)), np.arange(12.0).reshape(2, 3, 2)
    spec = jax.P("d")
    run = jax.shard_map(lambda x: plated(LOG, x[0].T, x)[2], mesh=mesh, in_specs=spec, out_specs=spec)
    found = jax.jit(run)(jax.device_put(data, jax.NamedSharding(mesh, spec)))
    np.testing.assert_allclose(found, plated(LOG, data[0].T, data)[2])


def test_marginalize_sees_through_terms():
    def logp(z, table):
        return Tensor(table[z], ("i", "x")).reduce(ops.logaddexp, "x").reduce(ops.add).evaluate()

    table = np.arange(6.0).reshape(2, 3)
    np.testing.assert_allclose(
        sumout.marginalize(logp, sumout.Discrete(2, (60,)))(table), 60 * logsumexp(table)
    )


def hard_chain(case, states):
    rng = np.random.default_rng(0)
    move, emit = rng.normal(size=(38, states, states)), rng.normal(size=(38, states))
    if case in ("zeros", "underflow"):
        move = move + log(np.triu(np.ones((states, states))))
    if case == "sharp":
        emit *= 1000
    if case == "underflow":  # The first state falls far below the smallest float, and then wins.
        emit[:, 0] += np.repeat([-100, 120], 19)
    return move, emit


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("states", [3, 24])
def test_chains_match_a_plain_product_in_log_space(states):
    @jax.jit
    def run(move, emit):
        trans = Tensor(move, ("t", "a", "b")) + Tensor(emit, ("t", "b"))
        chain = algebra.markov_product(*LOG, trans, "t", {"a": "b"})
        adjoints = algebra.adjoint(*LOG, chain.reduce(ops.logaddexp))
        return chain.evaluate("a", "b"), adjoints[trans].evaluate("t", "a", "b")

    times = lambda left, right: logsumexp(left[:, :, None] + right, 1)
    for case in ["dense", "zeros", "sharp", "underflow"]:
        move, emit = hard_chain(case, states)
        steps, identity = list(move + emit[:, None]), log(np.eye(states))
        product, adjoint = run(move, emit)
        np.testing.assert_allclose(product, functools.reduce(times, steps), rtol=1e-11, err_msg=case)
        for t in (0, 20, 37):
            before, after = (functools.reduce(times, part, identity) for part in (steps[:t], steps[t + 1 :]))
            want = logsumexp(before, 0)[:, None] + logsumexp(after, 1)
            np.testing.assert_allclose(adjoint[t], want, rtol=1e-11, err_msg=case)


@pytest.mark.parametrize("states", [3, 9])
def test_gradients_of_an_open_chain_match_those_of_a_closed_one(states):
    def corner(move, emit, is_open):
        trans = Tensor(move, ("t", "a", "b")) + Tensor(emit, ("t", "b"))
        chain = algebra.markov_product(*LOG, trans, "t", {"a": "b"})
        first = Tensor(log(np.eye(states)[0]), "a")
        return (chain(a=0) if is_open else chain + first).reduce(ops.logaddexp).evaluate()

    slopes = jax.jit(lambda *tables: [jax.grad(corner)(*tables, is_open) for is_open in (True, False)])
    for case in ["mild", "zeros", "underflow"]:
        got, want = slopes(*hard_chain(case, states))
        assert np.isfinite(want).all()
        np.testing.assert_allclose(got, want, atol=1e-10, err_msg=case)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_chain_in_half_precision_keeps_its_dtype(dtype):
    chain = algebra.markov_product(*LOG, Tensor(jnp.zeros((40, 3, 3), dtype), tuple("tab")), "t", {"a": "b"})
    total = (chain + Tensor(jnp.zeros(3, dtype), "a") + Tensor(jnp.zeros(3, dtype), "b")).reduce(
        ops.logaddexp
    )
    assert total.evaluate().dtype == dtype
    np.testing.assert_allclose(float(total.evaluate()), 41 * np.log(3), rtol=1e-2)


@pytest.mark.parametrize("spread, dtype", [(1, "float64"), (400, "float64"), (30, "float32")])
@pytest.mark.parametrize("scopes", [["tacbd"], ["acbd", "tb"], ["tab", "tcd"]])
def test_a_long_open_chain_matches_the_product_of_its_steps(scopes, spread, dtype):
    rng, sizes = np.random.default_rng(0), {"t": 19, "a": 2, "b": 2, "c": 3, "d": 3}
    arrays = [spread * rng.normal(size=[sizes[x] for x in scope]).astype(dtype) for scope in scopes]
    trans = sum((Tensor(x, tuple(scope)) for x, scope in zip(arrays, scopes, strict=True)), start=0)
    first, *rest = np.asarray(trans.evaluate(*"tacbd"), float).reshape(-1, 6, 6)
    for step in rest:
        first = logsumexp(first[:, :, None] + step, 1)
    found = algebra.markov_product(*LOG, trans, "t", {"a": "b", "c": "d"}).evaluate(*"acbd")
    np.testing.assert_allclose(found.reshape(6, 6), first, rtol=1e3 * np.finfo(dtype).eps)
