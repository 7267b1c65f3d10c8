import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

from sumout import dtypes

KEY = jax.random.key(0)
FUNCTIONS = [dtypes.as_float, dtypes.as_complex, dtypes.convert, dtypes.require_integer]


@pytest.fixture(params=[32, 64])
def bits(request):
    with jax.enable_x64(request.param == 64):
        yield request.param


def in_each_form(dtype):
    values = np.array([1, 0], dtype)
    return [values, values[0], jnp.asarray(values), list(values), [jnp.asarray(values)]]


def result_dtypes(fun, dtype):
    traced = jax.eval_shape(fun, jnp.asarray(np.zeros(2, dtype)))
    return {traced.dtype.name, *(fun(x).dtype.name for x in in_each_form(dtype))}


@pytest.mark.parametrize(
    ("given_as", "as_float", "as_complex"),
    [
        (jnp.bfloat16, "bfloat16", "complex64"),
        (np.float16, "float16", "complex64"),
        (np.float32, "float32", "complex64"),
        (np.float64, "float{}", "complex{}"),
        (np.uint8, "float{}", "complex{}"),
        (np.int64, "float{}", "complex{}"),
        (np.bool_, "float{}", "complex{}"),
    ],
)
def test_lifting(bits, given_as, as_float, as_complex):
    assert result_dtypes(dtypes.as_float, given_as) == {as_float.format(bits)}
    assert result_dtypes(dtypes.as_complex, given_as) == {as_complex.format(2 * bits)}


def test_complex_is_kept_or_refused(bits):
    assert result_dtypes(dtypes.as_complex, np.complex64) == {"complex64"}
    for value in (1j, [1, 1j], *in_each_form(np.complex64)):
        with pytest.raises(TypeError, match="real"):
            dtypes.as_float(value)


@pytest.mark.parametrize("value", [2, 2.0, True])
def test_weak_values_stay_weak(bits, value):
    half = jnp.ones(2, jnp.float16)
    assert (dtypes.as_float(value) * half).dtype == (dtypes.convert(value) * half).dtype == jnp.float16
    assert (dtypes.as_complex(value) * half).dtype == jnp.complex64
    if value is not True:
        assert jax.jit(lambda x: dtypes.as_float(x) * half)(value).dtype == jnp.float16


def test_large_integers_never_wrap(float32):
    assert dtypes.as_float(np.array([2**40]))[0] == dtypes.as_float(2**40) == 2.0**40
    assert dtypes.as_float([2**70])[0] == 2.0**70
    for fun in (dtypes.convert, dtypes.require_integer):
        for value in (2**40, np.array([2**40]), [2**70]):
            with pytest.raises(OverflowError):
                fun(value)


@pytest.mark.parametrize(
    ("value", "hint", "dtype"),
    [
        ([1], jnp.bfloat16, "bfloat16"),
        (1.5, np.complex64, "complex64"),
        (True, np.uint8, "uint8"),
        ([3], np.uint8, "uint8"),
        ([-3], np.uint8, "int64"),
        (300, np.int8, "int64"),
        (2, bool, "int64"),
        (np.float32(2), np.int32, "float32"),
        (1j, np.float32, "complex128"),
    ],
)
def test_a_hint_loses_no_kind(value, hint, dtype):
    assert dtypes.convert(value, hint=hint).dtype.name == dtype


def test_a_dtype_is_binding(bits):
    assert_array_equal(dtypes.convert([1.5], np.int8, hint=np.float32), np.int8([1]), strict=True)
    assert dtypes.convert(1, np.float64).dtype.name == f"float{bits}"
    assert not dtypes.convert(1.0, float).weak_type


@given(
    hnp.arrays(hnp.integer_dtypes() | hnp.unsigned_integer_dtypes(), st.integers(0, 2)), hnp.integer_dtypes()
)
def test_integers_survive_any_hint(array, hint):
    assert dtypes.convert(array, hint=hint).tolist() == array.tolist()


def test_require_integer(bits):
    assert result_dtypes(dtypes.require_integer, np.uint8) == {"uint8"}
    assert dtypes.require_integer([]).dtype.name == f"int{bits}"
    assert dtypes.require_integer(pd.Series([2, 1])).tolist() == [2, 1]
    for value in (1.0, [True], np.zeros(0), KEY):
        with pytest.raises(TypeError, match="Expected integers"):
            dtypes.require_integer(value)


def test_keys():
    assert dtypes.convert(KEY, hint=float) == KEY
    for fun in (dtypes.as_float, dtypes.as_complex, lambda key: dtypes.convert(key, np.uint32)):
        with pytest.raises(TypeError, match="key"):
            fun(KEY)


def test_map_inexact():
    left = {"step": 3, "count": np.arange(2), "flag": True, "key": KEY, "old": jax.random.PRNGKey(0)}
    tree = left | {"x": 4.0, "z": 2j, "half": jnp.full(1, 4, jnp.bfloat16), "none": None}
    halved = dtypes.map_inexact(lambda x: x / 2, tree)
    assert all(halved[name] is left[name] for name in left)
    assert (halved["x"], halved["z"], halved["half"][0], halved["none"]) == (2, 1j, 2, None)
    assert jax.jit(lambda t: dtypes.map_inexact(jnp.negative, t))(tree)["step"] == 3


@pytest.mark.parametrize("fun", [*FUNCTIONS, lambda x: dtypes.map_inexact(abs, x)])
def test_what_is_not_numbers_is_refused(fun):
    for value in (
        "1",
        ["a"],
        [jnp.ones(()), "a"],
        object(),
        np.array([1, 2], object),
        np.timedelta64(1, "s"),
    ):
        with pytest.raises(TypeError, match="Expected numbers"):
            fun(value)
    with pytest.raises(TypeError, match=r"fields age, mass\. Pass them as a dict"):
        fun(np.zeros(2, [("age", int), ("mass", float)]))
