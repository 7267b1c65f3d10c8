"""NaNs planted at known lines. The line to blame ends with a comment that says so."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import sumout
from tests.debug.intercept.test_rewrite import FORWARD_ONLY, NESTINGS, X


def blamed(fun, *args):
    origin = sumout.find_nan(fun)(*args)
    assert linecache.getline(origin.filename, origin.lineno).endswith("# blame\n"), origin
    return origin


def harmful(x):
    return jnp.sqrt(x)  # blame


def harmless(x):
    return jnp.log(x)


@pytest.mark.parametrize("name", [*NESTINGS, "custom_vmap"])
def test_finds_inside(name):
    def fun(x):
        return jnp.where(x > 5, harmless(x - 5), harmful(1 - x))

    origin = blamed((NESTINGS | FORWARD_ONLY)[name](fun), X)
    assert (origin.primitive, origin.backward, origin.argument) == ("sqrt", False, None)


def test_the_report():
    def fun(rows):
        return {"total": lax.scan(lambda c, row: (c + harmful(row), None), X, rows, reverse=True)[0]}

    origin = blamed(fun, jnp.ones((5, 3)).at[1, 2].set(-4.0))
    assert (origin.iteration, origin.element, origin.operands) == ((1,), (2,), (-4.0,))
    for part in ("`sqrt`", "forward pass", "jnp.sqrt(x)", "iteration: 1", "-4.0", "result['total']"):
        assert part in str(origin)


# Each keeps what came from element 3 and drops what came from element 0.
MASKS = {
    "slice": lambda x: x[1:],
    "gather": lambda x: x[jnp.array([3, 2])],
    "dynamic slice": lambda x: lax.dynamic_slice(x, (jnp.array(2),), (2,)),
    "set": lambda x: x.at[0].set(0.0),
    "segment sum": lambda x: jax.ops.segment_sum(x, jnp.array([0, 0, 1, 1]), 2)[1],
    "row sum": lambda x: x.reshape(2, 2).sum(1)[1],
    "matmul": lambda x: (x.reshape(2, 2) @ jnp.ones((2, 3)))[1],
    "batched matmul": lambda x: jnp.einsum("bi,bij->jb", x.reshape(2, 2), jnp.ones((2, 2, 3)))[:, 1],
    "cumsum": lambda x: lax.cumsum(x, reverse=True)[2],
    "convolve": lambda x: jnp.convolve(x, jnp.ones(2), "valid")[2],
    "window": lambda x: lax.reduce_window(x, 0.0, lax.add, (2,), (2,), "VALID")[1],
    "sort": lambda x: lax.sort_key_val(-jnp.arange(4), x)[1][0],
    "fft": lambda x: jnp.fft.fft(x.reshape(2, 2))[1],
    "logsumexp": lambda x: jax.nn.logsumexp(x.reshape(2, 2), 1)[1],
    "batched solve": lambda x: jnp.linalg.solve(jnp.ones((4, 1, 1)) * x[:, None, None], jnp.ones(1))[3],
    "cholesky": lambda x: jnp.linalg.cholesky(x[:, None, None])[3],
    "pad": lambda x: jnp.roll(jnp.pad(x, 1, "edge"), 1)[0],
    "scan": lambda x: lax.scan(lambda c, v: (v, c), 0.0, x)[0],
    "gradient of a gather": lambda x: jax.grad(lambda w: w[jnp.array([0, 0, 1, 1])] @ x)(jnp.ones(2))[1],
}


@pytest.mark.parametrize("name", MASKS)
def test_masked_nans_are_passed_over(name):
    def fun(a, b):
        return MASKS[name](harmless(a) + harmful(b))

    origin = blamed(jax.jit(fun), jnp.array([-1.0, 2, 2, 2]), jnp.array([2.0, 2, 2, -1]))
    assert origin.element == (3,)


@settings(max_examples=30)
@given(st.lists(st.booleans(), min_size=24, max_size=24))
def test_the_first_unmasked_step_is_blamed(flags):
    bad, kept = np.reshape(flags, (2, 3, 4))
    origin = sumout.find_nan(masked_loops)(np.where(bad, -1.0, 1.0), kept)
    steps = [tuple(index) for index in np.argwhere(bad & kept)]
    assert (origin and origin.iteration) == (steps[0] if steps else None)


@jax.jit
def masked_loops(xs, kept):
    def row(total, i):
        cell = lambda s: (s[0] + 1, s[1] + jnp.where(kept[i, s[0]], harmful(xs[i, s[0]]), 0))
        return lax.while_loop(lambda s: s[0] < 4, cell, (0, total))[1], None

    return lax.scan(row, 0.0, jnp.arange(3))[0]


def test_a_long_scan_is_not_unrolled():
    traces = []

    def fun(xs):
        return lax.scan(lambda c, x: (traces.append(1) or c + harmful(x), None), 0.0, xs)[0]

    assert blamed(fun, jnp.ones(100_000).at[90_000].set(-1)).iteration == (90_000,)
    assert len(traces) <= 2


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_the_backward_pass(wrap):
    loss = lambda x: jnp.where(x > 0, harmful(x), 0).sum()
    for gradient in (jax.grad(wrap(loss)), jax.jit(jax.grad(wrap(loss)))):
        assert blamed(gradient, jnp.array([1.0, 0.0])).backward
        assert not blamed(gradient, jnp.array([1.0, -1.0])).backward


def test_the_backward_pass_of_a_scan():
    def loss(xs):
        return lax.scan(lambda c, x: (c + jnp.where(x > 0, harmful(x), 0), None), 0.0, xs)[0]

    origin = blamed(jax.grad(loss), jnp.ones(6).at[4].set(0))
    assert (origin.iteration, origin.backward) == ((4,), True)


def test_a_custom_backward_rule():
    jax.clear_caches()  # so that sqrt is first traced within the backward pass
    fun = jax.custom_vjp(lambda x: x)
    fun.defvjp(lambda x: (x, x), lambda x, grad: (grad * harmful(-x),))
    gradient = jax.grad(lambda x: fun(x).sum())  # blame
    assert blamed(gradient, X).lineno == harmful.__code__.co_firstlineno + 1
    assert blamed(jax.jit(gradient), X).backward


def test_arguments():
    fun = lambda masked, p: jnp.nansum(masked) + p["w"][1:].sum()
    origin = sumout.find_nan(fun)(np.full(2, np.nan), p={"w": jnp.array([np.nan, 1, np.nan])})
    assert (origin.argument, origin.element, origin.primitive) == ("p['w']", (2,), None)
    assert sumout.find_nan(lambda x: x + 1)(float("nan")).argument == "x"
    assert sumout.find_nan(jnp.sin)(np.full(1, np.nan, jnp.bfloat16)).argument == "x"
    assert sumout.find_nan(lambda x: x)(X * np.nan).argument == "x"
    assert sumout.find_nan(lambda x: jnp.array(x).sum())([1.0, np.nan]).argument == "x[1]"
    assert sumout.find_nan(lambda x: jnp.asarray(x).sum())(np.full(2, np.nan)).argument == "x"
    assert sumout.find_nan(lambda x: X @ np.asarray(x))(X * np.nan).argument == "x"


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.complex64])
def test_an_argument_that_passes_through_numpy(dtype):
    def fun(filled, y):
        filled[np.isnan(filled)] = 0
        return jax.jit(lambda: jnp.log(y[1:] * 2) + filled)()

    y = np.array([np.nan, 1, np.nan], dtype)
    origin = sumout.find_nan(fun)(y[1:], y)
    assert origin.argument == "y"
    assert origin.element == ((2,) if y.itemsize > 2 else ())
    assert np.isnan(y[2])


def test_an_argument_in_pandas():
    pd = pytest.importorskip("pandas")
    assert sumout.find_nan(lambda y: jnp.asarray(y).sum())(pd.Series([1, np.nan])).argument == "y"


def test_closed_over_data():
    data = np.array([1, np.nan, 2])

    def fun(x):
        return x - data  # blame

    for wrap in (lambda f: f, jax.jit):
        assert "closed-over" in str(blamed(wrap(fun), X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, NESTINGS["scan"]])
def test_a_nan_constant_is_blamed_on_the_select(wrap):
    def fun(x):
        picked = jnp.where(x > 1, jnp.nan, x)  # blame
        return 2 * picked

    assert blamed(wrap(fun), X).primitive == "select_n"


def test_python_control_flow_and_odd_outputs():
    def fun(x, how):
        x = -x if x[0] > 0 else x
        return how, None, jax.random.key(0), jnp.zeros(0), harmful(x.astype(jnp.bfloat16))

    assert blamed(fun, X, "so").output == "result[4]"
    assert sumout.find_nan(lambda x: (1 / (0 * x), jnp.nanmax(harmless(x - 1))))(X) is None


@pytest.mark.parametrize(
    "then", [jnp.median, jax.nn.softplus, lambda y: jnp.ldexp(y, 2), lambda y: float(y[0]), np.asarray]
)
def test_a_nan_that_is_tested_or_converted_keeps_its_origin(then):
    assert blamed(lambda x: then(harmful(x - 0.5)), X).primitive == "sqrt"


def test_under_the_users_debugging_settings():
    with jax.debug_nans(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert blamed(lambda x: lax.map(harmful, 1 - x), X).iteration == (2,)


def test_a_donated_argument():
    assert blamed(jax.jit(lambda x: harmful(x), donate_argnums=0), -X).operands == (-0.3,)


def test_a_callback_is_an_origin_and_runs_once():
    calls = []

    @jax.jit
    def fun(x):
        read = lambda v: calls.append(1) or v * np.nan
        return 2 * jax.experimental.io_callback(read, jax.typeof(x), x)  # blame

    assert blamed(fun, X).primitive == "io_callback"
    assert len(calls) == 1


def test_library_code_is_blamed_on_its_caller():
    distributions = pytest.importorskip("numpyro.distributions")

    def fun(scale):
        return distributions.Normal(0.0, scale, validate_args=False).log_prob(X)  # blame

    assert "numpyro" in str(blamed(fun, -1.0))


def test_needs_concrete_values():
    with pytest.raises(TypeError, match="outermost"):
        jax.jit(sumout.find_nan(jnp.sin))(X)
