"""Which leaves `sumout.jit` makes static, and that it then agrees with the plain call."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose

import sumout

X = jnp.arange(6.0)


def swallows(x, n):
    try:
        return x[: int(n)]
    except TypeError:
        return x


def suppresses(x, n):
    with contextlib.suppress(Exception):
        x = x * float(n)
    return x


def matches(x, n):
    match n:
        case int():
            return x + n
    return x


def insists(x, n):
    if not isinstance(n, int):
        raise ValueError("n must be an int")
    return x * n


def shape_in_a_loop(x, n, scale):
    return lax.scan(lambda c, _: (c + scale * jnp.ones(n + 1).sum(), None), x, length=2)[0]


CASES = {
    "nothing": (lambda x, n, s: x[n] * s + x**n, (X, 2, 0.5), []),
    "loop bound": (lambda x, n: lax.fori_loop(0, n, lambda i, v: v + i, x), (X, 3), []),
    "slice": (lambda x, n, m: x[:n] * m, (X, 2, 3), ["n"]),
    "integer power": (lambda x, n: x * 10**-n, (X, 2), ["n"]),
    "range": (lambda x, n: sum(x * i for i in range(n)), (X, 3), ["n"]),
    "axis": (lambda x, axis: x.reshape(2, 3).sum(axis), (X, 1), ["axis"]),
    "top_k": (lambda x, k: lax.top_k(x, k)[0], (X, np.int8(2)), ["k"]),
    "shape tuple": (lambda shape, v: jnp.full(shape, v), ((2, 3), 1), ["shape[0]", "shape[1]"]),
    "float branch": (lambda x, p, q: x * q if p > 0 else -x, (X, 0.5, 2.0), ["p"]),
    "dict key": (lambda x, k: {1: x, 2: -x}[k], (X, 2), ["k"]),
    "formatted": (lambda x, k: {"n1": x}[f"n{k}"], (X, 1), ["k"]),
    "one leaf": (lambda x, o: x[: o["n"]] * o["m"], (X, {"n": 2, "m": 3}), ["o['n']"]),
    "0-d array": (lambda x, n: x[: n + 1], (X, jnp.array(2)), ["n"]),
    "jnp of a shape": (lambda x, s: x[: jnp.prod(jnp.array(s))], (X, (2, 2)), ["s[0]", "s[1]"]),
    "jnp of a constant": (lambda x: x[: jnp.array(1) + 1], (X,), []),
    "mask": (lambda x, keep, i: x[keep] + x[i], (X, X > 2, jnp.array([0, 1, 2])), ["keep"]),
    "numpy call": (lambda x, g: x[np.unique(g)], (X, np.array([3, 1, 3])), ["g"]),
    "pandas": (lambda x, g: x[: g.max()], (X, pd.Series([3, 1])), ["g"]),
    "data branch": (lambda x, y: y if jax.nn.relu(x).sum() > 0 else -y, (X, X), ["x"]),
    "numpy table": (lambda t, i, n: jnp.ones(n) * t[i], (np.arange(4.0), 2, np.array([3])), ["n"]),
    "isinstance": (lambda x, n, s: x * s if isinstance(n, int) else -x, (X, 2, 3.0), ["n"]),
    "harmless isinstance": (lambda x, s: x if isinstance(s, str) else x * s, (X, 3.0), []),
    "match": (matches, (X, 2), ["n"]),
    "type check": (insists, (X, 2), ["n"]),
    "swallowed": (swallows, (X, jnp.array(2)), ["n"]),
    "suppressed": (suppresses, (X, 2.0), ["n"]),
    "loop body": (shape_in_a_loop, (X, 2, 0.5), ["n"]),
    "key": (lambda key, n: jax.random.normal(key, (n,)), (jax.random.key(0), 2), ["n"]),
    "non-arrays": (
        lambda x, f, d, on, _: f(x).astype(d) * on,
        (X, jnp.sin, jnp.float32, True, "a"),
        ["f", "d", "on", "_"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_only_needed_leaves_are_static(name):
    fun, args, static = CASES[name]
    fast = sumout.jit(fun)
    assert_allclose(fast(*args), fun(*args), rtol=1e-6, strict=True)
    assert fast.static_leaves(*args) == static


@settings(max_examples=15)
@given(st.lists(st.booleans(), min_size=1, max_size=7))
def test_any_subset_of_leaves_is_found(needed):
    def fun(sizes):
        return sum(jnp.ones(n).sum() if is_needed else n for n, is_needed in zip(sizes, needed, strict=True))

    static = sumout.jit(fun).static_leaves([2] * len(needed))
    assert static == [f"sizes[{i}]" for i in np.flatnonzero(needed)]


def test_a_long_list_is_searched_as_one():
    traces = []
    fast = sumout.jit(lambda x, index: traces.append(1) or x[np.array(index)])
    assert_allclose(fast(X, [1, 4] * 100), [1, 4] * 100)
    assert len(traces) < 10


def test_what_is_static_can_depend_on_a_static_value():
    fast = sumout.jit(lambda x, mode, n: x[:n] if mode > 0 else x * n)
    assert fast.static_leaves(X, 1, 2) == ["mode", "n"]
    assert fast.static_leaves(X, 0, 2) == ["mode"]
    assert_allclose(fast(X, 1, 3), X[:3])
    assert_allclose(fast(X, 0, 3), X * 3)


def test_a_cache_filled_by_the_first_trace_makes_nothing_static():
    memo = {}

    def fun(x, scale):
        if "offset" not in memo:
            memo["offset"] = 1.0
        return x * scale + memo["offset"]

    assert sumout.jit(fun).static_leaves(X, 2.0) == []


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, n: x * (n * n % 7),
        lambda x, n: x * (n**2 / 1e9),
        lambda x, n: x * (divmod(n, 3)[0] * n / 1e9),
        lambda x, n: x * (~n * n / 1e9),
        lambda x, n: x * ((n > 0) * n * n / 1e9),
        lambda x, n: x * ((1 << n // 2000) / 1e9),
        lambda x, n: lax.scan(lambda c, _: (c + (n + 1) * n % 7, None), x, length=1)[0],
    ],
)
def test_python_integers_do_not_wrap(fun, float32):
    fast, x = sumout.jit(fun), jnp.arange(3.0)
    for n in (3, 100_001, 4):
        assert_allclose(fast(x, n), fun(x, n), rtol=1e-6)
        assert fast.static_leaves(x, n) == (["n"] if n > 4 else [])


def test_an_integer_too_large_to_trace(float32):
    fast = sumout.jit(lambda n: jnp.float32(n % 10))
    assert [fast(13), fast(2**40)] == [3, 6]


def test_effects_are_not_folded_away():
    seen = []

    def fun(n):
        ref = jax.new_ref(jnp.zeros(n + 1))
        ref[0] += 1
        jax.debug.callback(lambda: seen.append(1))
        return ref[...]

    fast = sumout.jit(fun)
    for _ in range(2):
        assert_allclose(fast(jnp.array(1)), [1, 0])
    jax.effects_barrier()
    assert len(seen) == 2


def test_composes_with_transforms():
    fast = sumout.jit(lambda x, n: jnp.sum(x[: n + 1] ** 2))
    at_two = functools.partial(fast, n=jnp.array(1))
    assert_allclose(jax.grad(at_two)(X), [0, 2, 0, 0, 0, 0])
    assert_allclose(jax.vmap(at_two)(jnp.stack([X, X + 1])), [1, 5])
    assert jax.jit(at_two)(X) == 1
    assert sumout.rewrite(at_two, {"integer_pow": lambda x, y: x * 3})(X) == 3
    with pytest.raises((TypeError, IndexError)):
        jax.jit(fast)(X, 1)


def test_results_that_are_not_arrays():
    assert sumout.jit(lambda x, how: {"how": how, "sum": x.sum()})(X, "a") == {"how": "a", "sum": 15}


def test_the_users_exception_comes_through():
    error = KeyError("mine")

    def fun(x, n):
        if n > 2:
            raise error
        return x

    fast = sumout.jit(fun)
    with pytest.raises(KeyError) as caught:
        fast(X, 3)
    assert caught.value is error
    assert error.__context__ is None
    assert_allclose(fast(X, 1), X)
    with pytest.raises(TypeError, match="reshape"):
        sumout.jit(lambda x, n: x.reshape(n))(X, 4)


def test_a_check_that_skips_tracers_still_raises():
    def fun(x, scale):
        if isinstance(scale, float) and scale < 0:
            raise ValueError("negative")
        return x * scale

    with pytest.raises(ValueError, match="negative"):
        sumout.jit(fun)(X, -1.0)
