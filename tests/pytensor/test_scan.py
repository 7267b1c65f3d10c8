import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import get_mode
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.utils import until

from tests.pytensor.support import REFERENCE, assert_agrees, assert_same, compiled, normal, scan

x, w, n = pt.dvector("x"), pt.dscalar("w"), pt.lscalar("n")
MODES = pytest.mark.parametrize(
    "mode", ["SUMOUT", get_mode("SUMOUT").clone(optimizer=None)], ids=["rewritten", "as written"]
)


@MODES
def test_taps_and_second_derivatives(mode):
    start = {"initial": x[:3], "taps": [-3, -1]}
    out = scan(lambda u, v, p, q: pt.tanh(u * v + w * p - q), [{"input": x, "taps": [-1, 1]}], [start])
    slope = pt.grad((out**2).sum(), w)
    assert_agrees([x, w], [out, slope, pt.grad(slope, x)], [normal(6), 0.3], mode=mode)


@pytest.mark.parametrize("index", [-1, -2, slice(-3, None), 0, slice(None, 2)], ids=str)
def test_part_of_a_trace(index):
    state, mapped = scan(lambda h: (pt.sin(h) + 1, h**2), outputs_info=[x, None], n_steps=n)
    assert_agrees([x, n], [state[index], mapped[index]], [normal(2), 3], [normal(2), 5])


@pytest.mark.parametrize("index", [-1, -3, 2, slice(-3, None), slice(2, None)], ids=str)
@pytest.mark.parametrize(("steps", "stops"), [(n, False), (n, True), (2, False), (4, True)], ids=str)
def test_rows_that_a_scan_never_reached(index, steps, stops):
    def step(h):
        return ((h + 1, h**2), until(h > 2)) if stops else (h + 1, h**2)

    state, mapped = scan(step, outputs_info=[w, None], n_steps=steps)
    assert_agrees([w, n], state[index], [1.0, 0], [1.0, 2], [2.5, 2], in_jax=None)
    assert_agrees([w, n], mapped[index], [1.0, 2], [2.5, 2], in_jax=None)


def test_last_step_needs_no_room_for_the_others():
    out = scan(lambda h: h + 1, outputs_info=[x], n_steps=n)
    [stage] = (function := compiled([x, n], out[-1])).vm.program.plan.compiled.values()
    assert function(np.zeros(100), 10_000)[0] == 10_000
    [version] = stage.versions.values()
    assert version.run.lower(np.zeros(100)).compile().memory_analysis().temp_size_in_bytes < 10_000


def test_no_steps_and_too_many():
    out = scan(lambda u, h: h + u, [x], [w], n_steps=n)
    mode = get_mode("SUMOUT").clone(optimizer=None)
    assert_agrees([x, w, n], out, [normal(3), 1.0, 0], [normal(3), 1.0, 4], [normal(3), 1.0, 2], mode=mode)


def test_backwards_nested_and_truncated():
    def outer(u, h):
        return scan(lambda g: pt.sin(g * w) + u, outputs_info=[h], n_steps=n)[-1]

    out = scan(outer, [x], [w], go_backwards=True, truncate_gradient=2)
    assert_agrees([x, w, n], [out, pt.grad(out[-1], x)], [normal(4), 0.5, 2])


@MODES
def test_stop_condition(mode):
    state, mapped = scan(lambda h: ((2 * h, h.sum()), until(h.sum() > w)), outputs_info=[x, None], n_steps=6)
    outputs = [state, mapped, state[-1], state.shape[0], pt.grad(state[-1].sum(), x)]
    assert_agrees([x, w], outputs, *[[np.ones(2), top] for top in (0.0, 5.0, 1e9)], mode=mode)


def test_stop_condition_needs_no_room_for_steps_not_taken():
    out = scan(lambda h: (h / 2, until(h.max() < 1)), outputs_info=[x], n_steps=10**9)
    np.testing.assert_array_equal(compiled([x], out[-1])(np.full(1000, 4.0)), np.full(1000, 0.25))


def test_checks_inside_a_loop():
    check, i = CheckAndRaise(OverflowError, "too large"), pt.lvector("i")
    out = scan(lambda k, h: check(h + x[k], h < 5), [i], [w])
    assert_agrees(
        [i, x, w], out, [[0, 2], [1.0, 1.0], 0.0], [[1, 1], [1.0, 9.0], 0.0], [[0, 1], [1.0, 9.0], 0.0]
    )


def test_window_in_a_loop_moves_to_the_host_only_when_it_is_clipped():
    out = scan(lambda k: x[k : k + 2].sum(), [pt.arange(50)])
    assert_agrees([x], out, [normal(51)])
    assert_agrees([x], out, [normal(51)], [normal(50)], in_jax=False)


def test_shapes_that_change_between_steps():
    outputs = [scan(lambda k: x[:k].sum(), [pt.arange(n)]), scan(lambda u: x[x > u].mean(), [x - 9])]
    assert_agrees([x, n], outputs, [normal(4), 3], in_jax=False)


def test_branch_inside_a_loop():
    out = scan(lambda u, h: pytensor.ifelse(u > 0, h + pt.log(u), h * 2), [x], [w])
    assert_agrees([x, w], out, [normal(5), 1.0])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("outer", ["FAST_COMPILE", "SUMOUT"])
def test_this_mode_inside_another(outer):
    v = pt.dvector("v")

    def outputs(mode):
        doubling = lambda s: (2 * s, until(s.sum() > 10))
        taps = {"initial": v, "taps": [-2, -1]}
        return [
            scan(lambda s: 2 * s + 1, outputs_info=[v], n_steps=3, mode=mode),
            *scan(lambda s: [2 * s + 1, s], sequences=[v], mode=mode),
            scan(lambda a, b: a + b, outputs_info=[taps], n_steps=4, mode=mode),
            scan(doubling, outputs_info=[v], n_steps=9, mode=mode),
            OpFromGraph([v], [scan(lambda s: s**2, sequences=[v], mode=mode)], mode=mode)(v),
        ]

    found, expected = compiled([v], outputs("SUMOUT"), outer), compiled([v], outputs(None), REFERENCE)
    for values in ([1.0, 2.0], [3.0, -1.0]):
        for a, b in zip(found(values), expected(values), strict=True):
            assert_same(a, b)
