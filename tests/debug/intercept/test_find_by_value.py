import linecache
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import sumout
from tests.debug.intercept.test_rewrite import FORWARD_ONLY, NESTINGS, X, summed_grad


def found(fun, queries, *args):
    with pytest.raises(sumout.FoundValue) as caught:
        sumout.find_by_value(fun, queries)(*args)
    return caught.value


def reciprocal(x):
    return 1 / (x - 0.7)  # pole


def test_the_error_says_where():
    def fun(rows):
        return lax.scan(lambda c, row: (c + jax.jit(reciprocal)(row), None), X, rows)[0]

    error = found(fun, np.inf, jnp.ones((4, 3)).at[2, 1].set(0.7))
    assert (error.primitive, error.iteration, error.element, error.value) == ("div", (2,), (1,), np.inf)
    assert linecache.getline(error.filename, error.lineno).endswith("# pole\n")
    assert "1 / (x - 0.7)" in str(pickle.loads(pickle.dumps(error)))


@pytest.mark.parametrize("name", [*NESTINGS, "while", "custom_vmap"])
def test_searches_inside(name):
    nest = (NESTINGS | FORWARD_ONLY)[name]
    assert found(nest(reciprocal), np.inf, X).primitive == "div"
    assert_allclose(sumout.find_by_value(nest(jnp.sin), (np.nan, np.inf))(X), nest(jnp.sin)(X))


@pytest.mark.parametrize(
    ("fun", "query", "primitive"),
    [
        (lambda x: jnp.log(x - 0.3), np.inf, "log"),
        (lambda x: jnp.log(x - 0.5), (7, np.nan), "log"),
        (lambda x: jnp.argmax(x) * 3, 6, "mul"),
        (lambda x: x.astype(jnp.bfloat16), 0.3, "convert_element_type"),
        (lambda x: x * 1j, 0.7j, "complex"),
        (jax.grad(lambda x: jnp.sqrt(x - 0.3).sum()), jnp.array(np.inf), "div"),
    ],
)
def test_kinds_of_query(fun, query, primitive):
    assert found(fun, query, X).primitive == primitive


@pytest.mark.parametrize(
    ("fun", "query"),
    [
        (reciprocal, -np.inf),
        (lambda x: x > 0, 1),
        (lambda x: x.astype(jnp.uint8), (256, 0.5, -255)),
        (lambda x: (0 * x).astype(jnp.float16), 1e-30),
        (lambda x: lax.cond(x[0] > 0, jnp.sin, lambda v: jnp.log(-v), x), np.nan),
        (jax.vmap(lambda x: lax.while_loop(lambda v: v > 0, lambda v: v - 0.5 + 0 * jnp.log(v), x)), np.nan),
    ],
)
def test_no_false_find(fun, query):
    assert_allclose(sumout.find_by_value(fun, query)(X), fun(X))


def test_a_loop_that_would_never_end_is_stopped():
    endless = lambda x: lax.while_loop(lambda v: ~(v < -5), lambda v: jnp.sqrt(v) - 2, x)
    assert found(endless, np.nan, 25.0).iteration == (2,)


def test_under_transforms():
    searched = sumout.find_by_value(lambda x: jax.nn.relu(jax.jit(reciprocal)(x)), np.inf)
    plain = lambda x: jax.nn.relu(reciprocal(x))
    for transform in (jax.vmap, summed_grad):
        with pytest.raises(sumout.FoundValue):
            transform(searched)(X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Found inf"):
        jax.jit(searched)(X).block_until_ready()
    for transform in (jax.vmap, jax.jit, lambda f: jax.jit(jax.vmap(jax.grad(f)))):
        assert_allclose(transform(searched)(X + 1), transform(plain)(X + 1))


def test_effects_happen_once():
    seen, ref = [], jax.new_ref(0.0)

    @jax.jit
    def fun(x):
        ref[...] += 1
        jax.debug.callback(seen.append, x)
        return jax.experimental.io_callback(lambda v: seen.append(v) or v, jax.typeof(x), x) + 1

    assert_allclose(sumout.find_by_value(fun, np.nan)(X), X + 1)
    jax.effects_barrier()
    assert (len(seen), ref[...]) == (2, 1)


@pytest.mark.parametrize("query", ["nan", None, (), ((1,),), X, True, {1}])
def test_malformed_queries(query):
    with pytest.raises((TypeError, ValueError), match="Malformed query"):
        sumout.find_by_value(jnp.sin, query)
