"""`callback_transform` and `rewrite`, against programs written with the replacement in place."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import sumout

X = jnp.array([0.3, 0.7, 1.1])
MESH = Mesh(np.array(jax.devices()[:1]), ("i",))
SIN_TO_TANH = {lax.sin_p: lambda x, **_: jnp.tanh(x)}


def identity(primitive, values, params):
    return primitive.bind(*values, **params)


def with_jvp(f):
    g = jax.custom_jvp(lambda x: f(x))
    g.defjvp(lambda p, t: (f(p[0]), f(2 * p[0]) * t[0]))
    return g


def with_vjp(f):
    g = jax.custom_vjp(lambda x: f(x))
    g.defvjp(lambda x: (f(x), f(2 * x)), lambda saved, grad: (f(saved) * grad,))
    return g


def with_vmap_rule(f):
    g = jax.custom_batching.custom_vmap(lambda x: f(x))
    g.def_vmap(lambda size, batched, x: (f(x), True))
    return g


def solving(f):
    return lambda x: lax.custom_linear_solve(
        lambda v: (2 + f(x)) * v, x, lambda _, b: b / (2 + f(x)), symmetric=True
    )


def root_of(f):
    return lambda x: lax.custom_root(
        lambda r: f(r) - x, x, lambda _, r: f(x), lambda g, y: y / g(jnp.ones_like(y))
    )


def sharded(f):
    return jax.shard_map(f, mesh=MESH, in_specs=PartitionSpec("i"), out_specs=PartitionSpec("i"))


def through_a_ref(f):
    def fun(x):
        ref = jax.new_ref(x)
        lax.fori_loop(0, 3, lambda i, _: jax.ref.set(ref, i, f(ref[i])), None)
        return ref[...]

    return fun


NESTINGS = {
    "jit": lambda f: jax.jit(lambda x: f(x)),
    "scan": lambda f: lambda x: lax.scan(lambda c, s: (f(c) * s, None), x, X, reverse=True)[0],
    "cond": lambda f: lambda x: lax.switch(jnp.argmax(x) - 1, [jnp.exp, f, lambda v: -f(v)], x),
    "remat": lambda f: jax.checkpoint(lambda x: f(x)),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "solve": solving,
    "root": root_of,
    "shard_map": sharded,
    "ref": through_a_ref,
}
FORWARD_ONLY = {
    "while": lambda f: lambda x: lax.while_loop(lambda v: f(v).sum() > 1, lambda v: f(v) / 2, x),
    "custom_vmap": with_vmap_rule,
    "apply": lambda f: lambda x: x.at[1].apply(f),
}


def summed_grad(f):
    return jax.value_and_grad(lambda x: f(x).sum())


def assert_trees_close(got, want):
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-10), got, want)


@pytest.mark.parametrize("name", [*NESTINGS, *FORWARD_ONLY])
def test_reaches_inside(name):
    nest = (NESTINGS | FORWARD_ONLY)[name]
    transforms = {"eager": lambda f: f, "jit": jax.jit}
    if name in NESTINGS:
        transforms["grad"] = summed_grad
    if name != "ref":
        transforms["vmap"] = lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x]))
    for label, transform in transforms.items():
        want = transform(nest(jnp.tanh))(X)
        assert_trees_close(transform(sumout.rewrite(nest(jnp.sin), SIN_TO_TANH))(X), want)
        if label != "grad":
            assert_trees_close(sumout.rewrite(transform(nest(jnp.sin)), SIN_TO_TANH)(X), want)


@pytest.mark.parametrize("nest", [with_jvp, with_vjp])
@pytest.mark.parametrize("outer", [lambda f: f, NESTINGS["jit"], NESTINGS["scan"]])
def test_custom_rules_are_rewritten_with_grad_on_either_side(nest, outer):
    fun, want = outer(nest(jnp.sin)), summed_grad(outer(nest(jnp.tanh)))(X)
    assert_trees_close(sumout.rewrite(summed_grad(fun), SIN_TO_TANH)(X), want)
    assert_trees_close(summed_grad(sumout.rewrite(fun, SIN_TO_TANH))(X), want)


@settings(max_examples=8)
@given(st.lists(st.sampled_from(["jit", "scan", "cond", "remat", "custom_vjp"]), min_size=2, max_size=3))
def test_any_nesting(names):
    def build(f):
        return functools.reduce(lambda inner, name: NESTINGS[name](inner), names, f)

    rewritten = sumout.rewrite(build(jnp.sin), SIN_TO_TANH)
    assert_trees_close(jax.jit(summed_grad(rewritten))(X), jax.jit(summed_grad(build(jnp.tanh)))(X))


@pytest.mark.parametrize("name", ["jit", "scan", "cond", "remat", "solve", "while", "shard_map"])
def test_a_rule_may_close_over_a_tracer(name):
    nest = (NESTINGS | FORWARD_ONLY)[name]

    def scaled(gain):
        return sumout.rewrite(nest(jnp.sin), {"sin": lambda x, **_: gain * x})(X)

    want = jax.jacfwd(lambda gain: nest(lambda x: gain * x)(X))(0.9)
    assert_allclose(jax.jit(jax.jacfwd(scaled))(0.9), want)


def test_a_rule_is_asked_again_at_each_call():
    gain = [2.0]
    for nest in (NESTINGS["jit"], lambda f: jax.jit(with_jvp(f))):
        fun = sumout.rewrite(nest(jnp.sin), {"sin": lambda x, **_: gain[0] * x})
        for gain[0] in (2.0, 3.0):
            assert_trees_close(summed_grad(fun)(X), summed_grad(nest(lambda x: gain[0] * x))(X))


def test_pytrees_keywords_and_python_control_flow():
    def fun(tree, *, how):
        x = tree["x"]
        while jnp.sin(x) < 10:
            x = x + 1
        return {"x": x, "how": how}

    doubled = sumout.rewrite(fun, {"sin": lambda x, **_: 2 * x})
    assert doubled({"x": jnp.array(1.0)}, how="so") == {"x": 5, "how": "so"}


def test_primitives_that_jax_expands_late_keep_their_derivative():
    def fun(x):
        return jnp.ldexp(x, 2) + jnp.frexp(x)[0] + jnp.searchsorted(X, x)

    assert_trees_close(summed_grad(sumout.callback_transform(fun, identity))(X), summed_grad(fun)(X))


def test_nests():
    inner = sumout.rewrite(NESTINGS["scan"](jnp.sin), SIN_TO_TANH)
    outer = sumout.rewrite(inner, {"tanh": lambda x, **_: jnp.cos(x)})
    assert_allclose(outer(X), NESTINGS["scan"](jnp.cos)(X))


def test_the_callback_sees_array_primitives_and_not_its_own():
    seen = []

    def record(primitive, values, params):
        seen.append(primitive.name)
        return identity(primitive, values, params) + jnp.zeros(())

    sumout.callback_transform(jax.jit(lambda x: jnp.exp(x) * x), record)(X)
    assert seen == ["exp", "mul"]


def test_identity_compiles_to_the_same_program():
    fun = NESTINGS["scan"](NESTINGS["jit"](FORWARD_ONLY["while"](jnp.sin)))
    watched = sumout.callback_transform(fun, identity)
    assert jax.jit(watched).lower(X).as_text() == jax.jit(fun).lower(X).as_text()


def test_calls_keep_name_sharding_and_donation_unless_stripped():
    sharding = NamedSharding(MESH, PartitionSpec("i"))

    @functools.partial(jax.jit, donate_argnums=0, in_shardings=sharding, out_shardings=sharding)
    def named(x):
        return jnp.sin(x)

    (call,) = jax.make_jaxpr(sumout.rewrite(named, SIN_TO_TANH))(X).eqns
    assert (call.params["name"], call.params["donated_invars"]) == ("named", (True,))
    assert call.params["in_shardings"] == call.params["out_shardings"] == (sharding,)
    stripped = sumout.callback_transform(NESTINGS["scan"](named), identity, strip_calls=True)
    text = str(jax.make_jaxpr(stripped)(X))
    assert "scan" in text
    assert "jit" not in text


def test_a_rule_for_a_loop():
    def once(*values, **params):
        return lax.scan_p.bind(*values, **dict(params, length=1))

    fun = lambda x: lax.scan(lambda c, _: (jnp.sin(c), None), x, length=5)[0]
    assert_allclose(sumout.rewrite(fun, {"scan": once, **SIN_TO_TANH})(X), jnp.tanh(X))


def test_threads_do_not_see_each_others_callbacks():
    barrier, shared = threading.Barrier(3), jax.jit(jnp.sin)

    def fun(x):
        barrier.wait()
        y = shared(x)
        barrier.wait()
        return y

    funs = [fun, sumout.rewrite(fun, SIN_TO_TANH), sumout.rewrite(fun, {"sin": lambda x, **_: -x})]
    with ThreadPoolExecutor(3) as pool:
        assert_allclose(list(pool.map(lambda f: f(X), funs)), [np.sin(X), np.tanh(X), -X])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x, **_: x[:2], "shape differs"),
        (lambda x, **_: x.astype(int), "dtype differs"),
        (lambda x, **_: (x, x), "one result"),
        (lambda x, **_: None, "NoneType"),
    ],
)
@pytest.mark.parametrize("fun", [jnp.sin, NESTINGS["scan"](jnp.sin)])
def test_a_wrong_result_is_refused(fun, rule, message):
    with pytest.raises(TypeError, match=f"`sin`.*{message}"):
        sumout.rewrite(fun, {"sin": rule})(X)
    assert_allclose(jnp.sin(X), np.sin(X))


def test_a_wrong_number_of_results_is_refused():
    with pytest.raises(TypeError, match="sequence of 2 results"):
        sumout.rewrite(lambda x: lax.top_k(x, 1), {"top_k": lambda x, **_: [x]})(X)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: sumout.callback_transform(f, identity),
        lambda f: sumout.rewrite(f, {}),
        lambda f: sumout.find_by_value(f, 1),
        sumout.find_nan,
    ],
)
def test_what_cannot_be_intercepted(wrap):
    compiled = jax.jit(jnp.sin).lower(X).compile()
    for fun, message in [(3, "callable"), (lambda: (yield), "generator"), (compiled, "ahead of time")]:
        with pytest.raises(TypeError, match=message):
            wrap(fun)
    with pytest.warns(sumout.OpaqueBodyWarning, match="ahead of time"):
        wrap(lambda x: compiled(x))(X)


def test_bad_rules():
    for rules, message in [([], "dict"), ({jnp.sin: abs}, "key"), ({"sin": 1}, "callable")]:
        with pytest.raises(TypeError, match=message):
            sumout.rewrite(jnp.sin, rules)
    with pytest.raises(ValueError, match="two rules"):
        sumout.rewrite(jnp.sin, {"sin": abs, lax.sin_p: abs})
    with pytest.warns(UserWarning, match="closest are.*sin"):
        sumout.rewrite(jnp.sin, {"sine": abs})


def test_an_unknown_body_is_reported():
    mystery = Primitive("mystery")
    mystery.def_impl(lambda x, body: x)
    mystery.def_abstract_eval(lambda x, body: x)
    body = jax.make_jaxpr(jnp.sin)(X)
    with pytest.warns(sumout.OpaqueBodyWarning, match="mystery"):
        sumout.callback_transform(lambda x: mystery.bind(x, body=body), identity)(X)
