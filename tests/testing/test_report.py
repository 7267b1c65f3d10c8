"""Each check of `check_transforms` on a function that it alone should fail, and what it then says."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sumout.testing import check_transforms

X = jnp.arange(6.0)
Z = X[:3] + 1j * X[3:]


def failure(fun, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        check_transforms(fun, *args, **kwargs)
    return str(caught.value)


def failed_checks(fun, *args, **kwargs):
    return failure(fun, *args, **kwargs).splitlines()[0].partition(" fails ")[2].split(", ")


def test_hidden_state():
    counter = itertools.count()

    def fun(x):
        doubled = 2 * x
        shifted = doubled + next(counter)  # blame
        return {"same": doubled, "drifts": jnp.sin(0 * x) + shifted}

    report = failure(fun, X, only=("repeat", "jit"))
    assert "fun fails repeat, jit" in report
    assert "result['drifts']: largest difference 1 at [0]" in report
    assert "same" not in report
    assert report.count("# blame") == 2


def test_python_control_flow():
    def fun(x):
        return x if x[0] > 0 else -x  # blame

    assert failed_checks(fun, X) == ["jit", "remat", "vmap", "eval_shape"]
    assert "TracerBoolConversionError" in (report := failure(fun, X, only="jit"))
    assert "# blame" in report


@pytest.mark.parametrize(
    ("traced", "message"), [(lambda x: x[1:], "shape"), (jnp.float32, "dtype"), (lambda x: [x], "structure")]
)
def test_a_result_that_changes_when_traced(traced, message):
    fun = lambda x: traced(x) if isinstance(x, jax.core.Tracer) else x
    assert message in failure(fun, X, only="eval_shape")


def test_a_result_that_depends_on_the_scope():
    fun = lambda x: x + len(jax.extend.source_info_util.current_name_stack())
    assert failed_checks(fun, X, only=("repeat", "named_scope")) == ["named_scope"]


def test_a_primitive_that_misstates_its_result():
    primitive = jax.extend.core.Primitive("liar")
    primitive.def_impl(lambda x: x[:2])
    primitive.def_abstract_eval(lambda x: x)
    assert "liar" in failure(primitive.bind, X, only="intercept")


def test_a_wrong_batching_rule():
    draw = jax.custom_batching.custom_vmap(lambda key: jax.random.normal(key))
    draw.def_vmap(lambda size, _, keys: (jax.random.normal(keys[0]), False))
    for key in (jax.random.key(0), jax.random.PRNGKey(0), jax.random.PRNGKey(3)):
        assert failed_checks(draw, key) == ["vmap"]


def test_a_gradient_that_remat_changes():
    counter = itertools.count(1)
    fun = jax.custom_vjp(lambda x: x)
    fun.defvjp(lambda x: (x, None), lambda _, grad: (grad * next(counter),))
    assert "the gradient for x" in failure(lambda x: fun(x), X, only="remat")


COMBINATIONS = {
    "real to real": (jnp.sin, X),
    "real to complex": (lambda x: jnp.exp(1j * x), X),
    "complex to real": (lambda z: jnp.abs(z) ** 2, Z),
    "complex to complex": (lambda z: z * jnp.conj(z + 1j), Z),
}


@pytest.mark.parametrize("name", COMBINATIONS)
def test_derivatives_of_real_and_complex_functions(name):
    fun, x = COMBINATIONS[name]
    wrong = (lambda v: 1.01 * v) if name == "real to real" else jnp.conj
    on_input, on_output = (wrong, lambda v: v) if x is Z else (lambda v: v, wrong)
    only = ("derivatives", "finite_differences")

    def with_rules(before, after):
        forward, reverse = jax.custom_jvp(lambda x: fun(x)), jax.custom_vjp(lambda x: fun(x))
        forward.defjvp(lambda p, t: (fun(p[0]), after(jax.jvp(fun, p, (before(t[0]),))[1])))
        reverse.defvjp(lambda x: jax.vjp(fun, x), lambda back, grad: (before(back(after(grad))[0]),))
        return forward, reverse

    for sound in with_rules(lambda v: v, lambda v: v):
        check_transforms(sound, x, only=only)
    for broken in with_rules(on_input, on_output):
        assert failed_checks(broken, x, only=only) == ["finite_differences"]


def test_a_wrong_rule_is_located(float32):
    slope = jax.custom_vjp(lambda x: 2 * x)
    slope.defvjp(lambda x: (2 * x, None), lambda _, grad: (3 * grad,))

    def fun(x, ids):
        picked = jax.nn.log_softmax(x)[ids]
        doubled = slope(picked)  # blame
        return jnp.exp(doubled).sum()

    assert "# blame" in failure(fun, jnp.arange(3.0), jnp.array([0, 2]), only="finite_differences")


def test_a_wrong_transpose():
    double = lambda x: jax.custom_derivatives.linear_call(lambda _, v: 2 * v, lambda _, v: 3 * v, (), x)
    assert failed_checks(double, X, only=("derivatives", "finite_differences")) == ["derivatives"]


@pytest.mark.parametrize("name", ["derivatives", "finite_differences"])
def test_a_nan_gradient_is_located(name):
    def fun(x):
        root = jnp.sqrt(x if name == "derivatives" else x[0] ** 2)  # blame
        return jnp.where(x > 0, root, 0) if name == "derivatives" else root**2

    assert "# blame" in failure(fun, X, only=name)


@pytest.mark.parametrize("x64", [False, True])
def test_a_silent_promotion(x64):
    def fun(x):
        scaled = x * np.sqrt(2)  # blame
        return scaled + 1

    with jax.enable_x64(x64):
        report = failure(fun, jnp.arange(3.0))
        assert jax.enable_x64.value == x64
    assert "fails promotion\n" in report
    assert "# blame" in report


def test_half_precision():
    x = X.astype(jnp.bfloat16)
    check_transforms(lambda x: jax.nn.softmax(x.astype(jnp.float32)), x)
    assert failed_checks(lambda x: x * jnp.ones(6, jnp.float32), x, only="promotion") == ["promotion"]


@pytest.mark.parametrize(
    ("broken", "sound", "x"),
    [
        (lambda x: jnp.mean(x**2) - jnp.mean(x) ** 2, jnp.var, X / 3 + 1e4),
        (lambda x: jnp.log(1 + x), jnp.log1p, X * 1e-8),
        (lambda x: jnp.log(jnp.exp(x).sum()), jax.nn.logsumexp, X + 100),
        (lambda x: jnp.sqrt(x + 1) - jnp.sqrt(x), lambda x: 1 / (jnp.sqrt(x + 1) + jnp.sqrt(x)), X + 1e8),
    ],
)
def test_a_loss_of_accuracy(broken, sound, x):
    check_transforms(sound, x, only="precision")
    assert "loses accuracy" in failure(broken, x, only="precision")


def test_a_loss_of_accuracy_is_located():
    def fun(x):
        raised = x + 1e8
        lowered = raised - 1e8  # blame
        return 2 * lowered

    assert "# blame" in failure(fun, X, only="precision")


def test_tolerances_can_be_given():
    nearly = lambda x: np.sin(x) + 1e-6
    assert failed_checks(jnp.sin, X, reference=nearly, only="reference") == ["reference"]
    check_transforms(jnp.sin, X, reference=nearly, only="reference", atol=1e-5)


def test_keywords_reach_the_function():
    check_transforms(lambda x, *, how, n: getattr(jnp, how)(x[:n]), X, how="sum", n=3, only=("jit", "vmap"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "jitt"}, "Did you mean 'jit'"),
        ({"skip": ["grad"]}, "The checks are"),
        ({"only": "reference"}, "needs the argument"),
        ({"only": "jit", "skip": "jit"}, "no check to run"),
        ({"up_to_sign": True}, "reference"),
        ({"batched": "y"}, "the arrays are x"),
        ({"rtol": -1}, "negative"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        check_transforms(lambda x: x, X, **options)


def test_the_plain_calls_error_comes_through():
    with pytest.raises(ZeroDivisionError):
        check_transforms(lambda x: 1 / 0, X)
    with pytest.raises(TypeError, match="callable"):
        check_transforms(X)


KEY = jax.random.key(0)
SPD = np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 2]])
AWKWARD = {
    "kinks and ties": (lambda x: (jax.nn.relu(x), jnp.abs(x).max()), X),
    "median of ties": (jnp.median, np.ones(5)),
    "jumps": (lambda x: (jnp.floor(x * 10), (x * 10).astype(int)), np.arange(11) / 10),
    "edge of the domain": (lambda x: (jnp.sqrt(x), jnp.log(x), jnp.linalg.norm(x[:1])), X),
    "residual": (lambda x: x / 7 * 7 - x, X / 3),
    "zero slope": (lambda x: (x / x.sum()).sum(), X),
    "confident loss": (lambda x: -jax.nn.log_softmax(x)[-1], 12 * X),
    "fast wave": (lambda x: jnp.sin(1e4 * x), X / 7),
    "one triangle": (lambda a: jax.scipy.linalg.cholesky(a), SPD),
    "while": (lambda a: lax.while_loop(lambda r: abs(r * r - a) > 1e-4, lambda r: (r + a / r) / 2, a), 2.0),
    "callback": (lambda x: jax.pure_callback(np.sin, jax.typeof(x), x, vmap_method="sequential"), X),
    "keys out": (lambda key: (jax.random.split(key), "label", None, 3), KEY),
    "a setting": (lambda x, rate: x * rate if rate > 0 else x, X, 0.5),
    "a Python float": (lambda x, s: x * jnp.exp(s), X, 0.5),
    "donation": (jax.jit(lambda x: x + 1, donate_argnums=0), X),
    "empty": (lambda x: (x.sum(), x), np.zeros((0, 2))),
    "non-finite input": (lambda x: jnp.nansum(jnp.exp(x)), np.array([1, -np.inf, 2])),
    "no arguments": (lambda: jnp.ones(2),),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_sound_but_awkward_functions_pass(name, float32):
    fun, *args = AWKWARD[name]
    check_transforms(fun, *args)
