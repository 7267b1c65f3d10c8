"""A function behaves as under any other mode: arguments, results, shared state and generators."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Constant
from pytensor.raise_op import Assert

from sumout.pytensor._host import _without_compiler
from tests.pytensor.support import REFERENCE, compiled, explained, normal, scan

x, w = pt.dvector("x"), pt.dscalar("w")


def sampler(rng, size=2):
    following, draws = pt.random.normal(size=size, rng=rng, return_next_rng=True)
    return compiled([], draws, updates={rng: following})


def test_import_and_calls_change_no_jax_setting():
    script = (
        "import jax, sumout.pytensor, pytensor, pytensor.tensor as pt; x = pt.dscalar();"
        "assert pytensor.function([x], pt.log1p(x), mode='SUMOUT')(1e-60) == 1e-60;"
        "assert not jax.config.jax_enable_x64;"
        "assert jax.jit(sumout.pytensor.jaxify([x], pt.log1p(x)))(1e-60) == 1e-60"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_strict_jax_settings_do_not_apply(float32):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert sampler(pytensor.shared(np.random.default_rng(0)))().dtype == np.float64


def test_ways_to_pass_arguments():
    function = compiled([x, w], x * w)
    assert [function([1.0], 2), function(x=[1.0], w=3.0)] == [2, 3]
    function = compiled([x], x * w, givens={w: x.sum()})
    assert function(np.float32([3])) == 9
    for arguments in [(), (np.ones((1, 1)),), (np.ones(1, complex),), ([1.0], 2)]:
        with pytest.raises(TypeError):
            function(*arguments)
    assert compiled([w], w * 2, trust_input=True)(1.5) == 3
    with pytest.raises(TypeError):
        compiled([y := pt.vector(shape=(2,))], y * 2)(np.ones(3))


@pytest.mark.parametrize("size", [3, 100_000])
def test_results_are_writable_and_share_no_memory(size):
    function, value = compiled([x], [x, x + 1, x + 1, x.reshape((1, -1)), pt.constant([1.0])]), normal(size)
    arrays = [value, *function(value), *function(value)]
    for position, array in enumerate(arrays):
        assert type(array) is np.ndarray and array.flags.writeable
        assert not any(np.shares_memory(array, other) for other in arrays[:position])
    np.testing.assert_array_equal(arrays[2], value + 1)


def test_failed_call_leaves_shared_variables_alone():
    total, rng = pytensor.shared(np.zeros(2)), pytensor.shared(np.random.default_rng(0))
    following, draw = pt.random.normal(0, w, rng=rng, return_next_rng=True)
    function = compiled([w], Assert("small")(draw, w < 9), updates={total: total + 1, rng: following})
    for scale, error in [(-1.0, ValueError), (10.0, AssertionError)]:
        with pytest.raises(error):
            function(scale)
    assert rng.get_value().bit_generator.state == np.random.default_rng(0).bit_generator.state
    function(1.0)
    np.testing.assert_array_equal(compiled([], total * 2, REFERENCE)(), [2, 2])


@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_generator_advances_reseeds_and_is_one_stream(bits):
    kind = getattr(np.random, bits)
    rng = pytensor.shared(np.random.Generator(kind(1)))
    first, second = sampler(rng), sampler(rng)
    stream = [first(), first(), first()]
    assert len(np.unique(stream)) == 6
    assert type(rng.get_value().bit_generator) is kind
    rng.set_value(np.random.Generator(kind(1)))
    np.testing.assert_array_equal([first(), second(), first()], stream)


def test_copies_continue_the_stream():
    rng = pytensor.shared(np.random.default_rng(1))
    function = sampler(rng)
    function()
    others = [pickle.loads(pickle.dumps(function)), copy.deepcopy(function)]
    others.append(function.copy(swap={rng: pytensor.shared(rng.get_value())}))
    expected = function()
    for other in others:
        np.testing.assert_array_equal(other(), expected)
    assert not np.array_equal(function.copy()(), expected)


def test_generator_as_input_and_output():
    rng = pt.random.rng("rng")
    once, first = pt.random.normal(rng=rng, return_next_rng=True)
    twice, _ = pt.random.uniform(rng=once, return_next_rng=True)
    function, given = compiled([rng], [first, rng, once, twice]), np.random.default_rng(0)
    draw, *generators = function(given)
    assert function(given)[0] == draw
    assert [function(g)[0] == draw for g in generators] == [True, False, False]
    assert function(generators[1])[0] != function(generators[2])[0]
    assert function(np.random.RandomState(0))[0] == function(np.random.RandomState(0))[0]


def test_generators_keep_their_kind_through_loops_and_branches():
    rngs = [pytensor.shared(np.random.Generator(kind(0))) for kind in (np.random.SFC64, np.random.Philox)]

    def step(h, *rngs):
        first, drift = pt.random.gamma(2.0, scale=1.0, rng=rngs[0], return_next_rng=True)
        second, h = pt.random.normal(h + drift, rng=rngs[1], return_next_rng=True)
        return h, first, second

    walk, *following = scan(step, outputs_info=[w, *rngs], n_steps=500)
    following[1] = pytensor.ifelse(w < 1, following[1], rngs[1])
    function = compiled([w], walk, updates=dict(zip(rngs, following, strict=True)))
    steps = np.diff(function(0.0))
    assert abs(steps.mean() - 2) < 0.3 and abs(steps.var() - 3) < 0.8
    assert [type(rng.get_value().bit_generator).__name__ for rng in rngs] == ["SFC64", "Philox"]
    assert not explained(function).host_ops


def test_legacy_state_as_a_shared_value():
    rng = pytensor.shared(np.random.default_rng(0))
    function, draws = sampler(rng), []
    for _ in range(2):
        rng.set_value(np.random.RandomState(1))
        draws += [function(), function()]
    assert np.array_equal(draws[:2], draws[2:]) and not np.array_equal(draws[0], draws[1])
    assert type(pickle.loads(pickle.dumps(rng)).container.type) is type(rng.type)


def test_generator_that_is_not_drawn_from_comes_out_as_it_was():
    first, second = pt.random.rng("first"), pt.random.rng("second")
    chosen = pytensor.ifelse(w > 0, pt.random.normal(rng=first, return_next_rng=True)[0], second)
    given = [np.random.default_rng(0), np.random.Generator(np.random.SFC64(1))]
    assert compiled([w, first, second], chosen)(-1.0, *given).random() == given[1].random()


def test_constant_generator():
    rng = Constant(pt.random.rng().type, np.random.default_rng(0))
    function = compiled([w], pt.random.normal(w, rng=rng, return_next_rng=True))
    (following, low), (_, high) = function(0.0), function(1.0)
    assert isinstance(following, np.random.Generator) and np.isclose(high - low, 1)


def test_calls_from_several_threads():
    n = pt.lscalar("n")
    function = compiled([x, n], pt.unique(x * 2)[:n] + 1)

    def agrees(seed):
        values, count = np.arange(4.0) + seed, 1 + seed % 3
        return np.array_equal(function(values, count), values[:count] * 2 + 1)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(100)))


def test_overlapping_host_calls_restore_the_compiler():
    with pytensor.config.change_flags(cxx="g++"):
        first, second = ExitStack(), ExitStack()
        first.enter_context(_without_compiler)
        second.enter_context(_without_compiler)
        first.close()
        assert pytensor.config.cxx == ""
        second.close()
        assert pytensor.config.cxx == "g++"


def test_random_size():
    rng = pytensor.shared(np.random.default_rng(0))
    rng, count = pt.random.integers(1, 9, rng=rng, return_next_rng=True)
    function = compiled([], [count, pt.random.normal(size=(count,), rng=rng, return_next_rng=True)[1]])
    count, draws = function()
    assert draws.shape == (count,)
    assert not explained(function).host_ops
