"""Floats and NumPy arrays as arguments: their arithmetic is seen, and what needs their values still works."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import sumout
from tests.debug.intercept.test_find_nan import blamed
from tests.debug.intercept.test_rewrite import X, identity

MUL_TO_ADD = {"mul": lambda a, b, **_: a + b}
Point = collections.namedtuple("Point", "x label")

pytestmark = pytest.mark.filterwarnings("error::sumout.OpaqueBodyWarning")


@pytest.mark.parametrize("three", [3.0, np.float32(3), np.array(3.0), np.array([3.0]), np.array([3])])
def test_arithmetic_is_rewritten(three):
    assert sumout.rewrite(lambda x: x * 5, MUL_TO_ADD)(three) == 8
    nested = sumout.rewrite(lambda *, tree: tree["a"][0].x * 5, MUL_TO_ADD)
    assert nested(tree={"a": [Point(three, "p")], 1: None}) == 8
    assert jax.jit(lambda: sumout.rewrite(lambda x: x * 5, MUL_TO_ADD)(three))() == 8


def test_a_callback_sees_what_it_sees_for_jax_arrays():
    def names(x):
        seen = []
        record = lambda primitive, *rest: seen.append(primitive.name) or identity(primitive, *rest)
        sumout.callback_transform(lambda x: (x[1:] ** 2).sum() / x[0], record)(x)
        return seen

    assert names(np.asarray(X)) == names(X)


@pytest.mark.parametrize("zero", [0.0, np.array([0.0, 2.0])])
def test_find_by_value(zero):
    with pytest.raises(sumout.FoundValue, match="div"):
        sumout.find_by_value(lambda x: 1 / (1 / x), np.inf)(zero)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("then", [lambda y: y, jnp.sin])
@pytest.mark.parametrize("infinity", [np.inf, np.array([1.0, np.inf])])
def test_find_nan(then, infinity):
    def fun(x):
        difference = x - x  # blame
        return then(difference)

    assert blamed(fun, infinity).primitive == "sub"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_find_nan_goes_by_the_unwrapped_call(float32):
    assert sumout.find_nan(lambda x: x**40 / x**39)(100.0) is None
    assert sumout.find_nan(lambda x: np.sqrt(x))(np.array([-1.0])).primitive is None


def test_shapes_branches_and_numpy_still_work():
    def fun(n, shape, scale, matrix, mask):
        head = jnp.ones(2 * n)[: math.floor(scale)].sum(axis=n - 2) + jnp.ones(shape).sum()
        return head + np.linalg.det(matrix) + X[mask].sum() if scale > 1 else None

    args = 2, np.array([2, 3]), 2.5, np.diag([2.0, 3.0]), np.array([True, False, True])
    assert_allclose(sumout.rewrite(fun, MUL_TO_ADD)(*args), fun(*args))


def test_a_float_stays_weak():
    assert sumout.rewrite(lambda x, s: x * s, {})(jnp.ones(1, "float16"), 2.0).dtype == "float16"


@pytest.mark.parametrize(
    "use",
    [
        lambda s: {0.5: 1.0}[s],
        lambda s: jax.jit(lambda s: 1.0 if s > 0 else 0.0, static_argnums=0)(s),
        lambda s: lax.map(lambda x: x if s > 0 else -x, jnp.ones(1))[0],
    ],
)
def test_a_scalar_that_must_stay_plain_does_and_is_named(use):
    fun = sumout.rewrite(lambda x, setting: x * 5 + use(setting), MUL_TO_ADD)
    with pytest.warns(sumout.OpaqueBodyWarning, match="on setting alone"):
        assert fun(np.array([3.0]), 0.5) == 9


def test_writes_reach_the_caller():
    def fun(buffer, state):
        buffer[0] = 7
        state["losses"].append(state.pop("last"))

    buffer, losses = np.zeros(1), [1.0]
    state = {"losses": losses, "last": 2.0}
    with pytest.warns(sumout.OpaqueBodyWarning):
        sumout.rewrite(fun, {})(buffer, state)
    assert (buffer[0], state) == (7, {"losses": [1.0, 2.0]})
    state["last"] = 3.0
    sumout.rewrite(lambda state: fun([0], state), {})(state)
    assert list(state) == ["losses"] and state["losses"] is losses
    assert [(type(x), x) for x in losses] == [(float, 1), (float, 2), (float, 3)]


@pytest.mark.parametrize("value", [1e300, np.array([1e-60]), np.array([2**40])])
def test_a_value_out_of_range_is_not_converted(float32, value):
    with pytest.warns(sumout.OpaqueBodyWarning, match="cannot hold"):
        assert sumout.rewrite(lambda x: x + 0, {})(value) == value


def test_errors_come_through():
    def refuse(*_, **__):
        raise ValueError("from the rule")

    with pytest.raises(ValueError, match="from the rule"):
        sumout.rewrite(lambda x: x * 2, {"mul": refuse})(1.0)
    with pytest.raises(TypeError, match="'float' has no len"):
        sumout.rewrite(len, {})(1.0)
