"""When `sumout.jit` traces again."""

import dataclasses
import gc
import pickle
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import sumout

X = jnp.arange(6.0)


def counted(fun, **options):
    traces = []
    return sumout.jit(lambda *args: traces.append(1) or fun(*args), **options), traces


def test_new_data_cause_no_trace():
    fast, traces = counted(lambda x, n, scale, i: scale * x[:n] + x[i])
    fast(X, 2, 0.5, 1)
    fast(X, 3, 0.5, 1)
    traces.clear()
    assert_allclose(fast(X + 1, 2, 2.0, 4), [7, 9])
    assert_allclose(fast(X, 3, np.nan, 0), [np.nan] * 3)
    assert not traces


def test_static_arrays_go_by_content():
    fast, traces = counted(lambda x, keep: x[keep].sum())
    x, keep = jnp.arange(5000.0), np.zeros(5000, bool)
    assert fast(x, keep) == 0
    keep[2500] = True
    assert fast(x, keep) == 2500
    traces.clear()
    assert fast(x + 1, keep.copy()) == 2501
    assert fast(x, np.zeros(5000, bool)) == 0
    assert not traces


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tree:
    value: object = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda v: v, lambda v: v),
        (lambda v: (v,), lambda v: v[0]),
        (lambda v: {v}, min),
        (lambda v: {v: None}, min),
        (Frozen, lambda v: v.value),
        (Tree, lambda v: v.value),
        (lambda v: types.SimpleNamespace(value=v), lambda v: v.value),
    ],
)
def test_equal_values_of_different_type_or_sign_are_told_apart(pack, unpack):
    fast = sumout.jit(lambda v: {"1": 1, "1.0": 2, "True": 3, "0.0": 4, "-0.0": 5}[repr(unpack(v))])
    assert [fast(pack(v)) for v in (1, 1.0, True, 0.0, -0.0) * 2] == [1, 2, 3, 4, 5] * 2


def test_a_static_nan_is_cached():
    fast, traces = counted(lambda x, v: x if np.isnan(v) else -x)
    fast(X, float("nan"))
    traces.clear()
    fast(X, float("nan"))
    assert not traces


def test_methods_see_changed_attributes():
    class Head:
        def __init__(self):
            self.n, self.traces = 2, 0

        @sumout.jit
        def of(self, x):
            self.traces += 1
            return x[: self.n]

    head = Head()
    assert head.of(X).shape == head.of(X + 1).shape == (2,)
    assert head.traces == 1
    head.n = 3
    assert head.of(X).shape == (3,)


def test_the_least_recently_used_program_is_dropped():
    fast, traces = counted(lambda x, n: x[:n], cache_size=2)
    for n in (1, 2, 1, 3):
        fast(X, n)
    traces.clear()
    fast(X, 1)
    assert not traces
    fast(X, 2)
    assert traces


def test_dropped_programs_free_their_arguments():
    fast, fun = sumout.jit(cache_size=1)(lambda x, f: f(x)), lambda x: x
    alive = weakref.ref(fun)
    fast(X, fun)
    fast(X, jnp.sin)
    del fun
    gc.collect()
    assert alive() is None


def test_clear_cache():
    fast, traces = counted(jnp.sin)
    fast(X)
    fast.clear_cache()
    fast(X)
    assert len(traces) == 2


def test_threads_share_one_cache():
    fast, barrier = sumout.jit(lambda x, n: x[:n].sum() if isinstance(n, int) else 0), threading.Barrier(4)

    def work(_):
        barrier.wait()
        return [float(fast(X, n)) for n in (2, 3, 4)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[1, 3, 6]] * 4
    assert "sumout" not in map(sys.monitoring.get_tool, range(6))


def test_pickles():
    assert pickle.loads(pickle.dumps(sumout.jit(abs)))(-2.0) == 2


def test_bad_input():
    with pytest.raises(TypeError, match="callable"):
        sumout.jit(None)
    with pytest.raises(TypeError, match="generator"):
        sumout.jit(lambda: (yield))
    with pytest.raises(ValueError, match="cache_size"):
        sumout.jit(abs, cache_size=0)
    with pytest.raises(TypeError, match=r"options\[0\].*Close over it"):
        sumout.jit(lambda x, options: x)(X, [types.SimpleNamespace(f=lambda: 0)])


class Holder:
    def __init__(self, value):
        self.value, self.itself, self.lock = value, self, threading.Lock()

    def __call__(self):
        return self.value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (Holder, lambda v: v.value),
        (Slotted, lambda v: v.value),
        (lambda v: Holder({"a": [Holder(v)]}), lambda v: v.value["a"][0].value),
        (lambda v: Holder(v).__call__, lambda v: v()),
        (lambda v: Tree(Holder(v)), lambda v: v.value.value),
        (lambda v: Frozen(Holder(v)), lambda v: v.value.value),
    ],
)
def test_an_object_changed_in_place_is_seen(pack, unpack):
    data = np.ones(3)
    (fast, traces), held = counted(lambda x, v: x * unpack(v).sum()), pack(data)
    assert fast(2.0, held) == 6
    data[0] = 5
    assert fast(2.0, held) == 14
    traces.clear()
    assert fast(3.0, held) == 21
    assert not traces


def test_a_replaced_jax_attribute_is_seen():
    fast, held = sumout.jit(lambda v: v().sum()), Holder(X)
    assert fast(held) == 15
    held.value = X + 1
    assert fast(held) == 21
