"""Which inputs are static, and when a function compiles."""

import warnings

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import get_mode

import sumout.pytensor
from tests.pytensor.support import REFERENCE, assert_agrees, compiled, explained, normal

x, n, m, w = pt.dvector("x"), pt.lscalar("n"), pt.lscalar("m"), pt.dscalar("w")


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles a graph."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration") and "sumout_graph" in details.get("fun_name", ""):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("output", "static"),
    [
        (x.reshape((n, -1)) / n + m, [n]),
        (pt.arange(0.0, w, 0.5) + n, [w]),
        (pt.alloc(w, n + 1, pt.maximum(m // 2, 1)), [n, m]),
        (pt.eye(n, n, m), [n]),
        (pt.repeat(x, n), [n]),
        (pt.split(x, [n, x.shape[0] - n], n_splits=2)[1], [n]),
        (x[n::m], [n, m]),
        (x[n : n + m], [m]),
        (pt.zeros(pt.exp(x).shape[0] + n), [n]),
        (pt.ones((x > 0).sum()), []),
        (x[n] + pt.arange(x.shape[0]), []),
    ],
)
def test_static_inputs_are_found(output, static):
    function = assert_agrees([x, n, m, w], output, [normal(6), 2, 3, 1.2], [normal(6), 3, 1, 2.0])
    assert explained(function).static_inputs == static


def test_shared_variable_and_vector():
    length, shape = pytensor.shared(np.int64(2), name="length"), pt.lvector("shape")
    function = compiled([shape], pt.ones(length * 6).reshape(shape * 2, ndim=2))
    assert function([1, 3]).shape == (2, 6)
    length.set_value(4)
    assert function([2, 3]).shape == (4, 6)
    assert explained(function).static_inputs == [shape, length]


def test_each_static_value_compiles_once_and_data_never(compilations):
    function = compiled([x, n], x.reshape((n // 2, -1)))
    for count in (2, 3, 4, 2, 5, 4):
        assert function(np.random.default_rng(count).normal(size=4), count).shape == (
            count // 2,
            4 // (count // 2),
        )
    assert len(compilations) == 2


def test_static_argument_changed_in_place():
    shape = pt.tensor("shape", shape=(2,), dtype="int64")
    function, value = compiled([x, shape], x.reshape(shape)), np.array([2, 3])
    function(normal(6), value)
    value[:] = 3, 2
    assert function(normal(6), value).shape == (3, 2)


def test_moving_window_compiles_once_for_each_length(compilations):
    outputs = [x[n : n + 3] * 2, x[n : n + 3].inc(1.0), x[n : n + 3 : 2]]
    assert_agrees([x, n], outputs, *[[normal(10), start] for start in (0, 1, 5, 7, -5, 8)])
    assert len(compilations) == 2
    assert_agrees(
        [x, n, m], pt.cumsum(x)[n:m], *[[normal(5), *ends] for ends in [(1, 3), (-9, 2), (4, 1), (-2, 9)]]
    )


def test_forced_static(compilations):
    forced = pt.dscalar("forced")
    forced.tag.is_static_jax = True
    function = compiled([x, forced], x / forced)
    assert [function([1.0], value).item() for value in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]
    assert (explained(function).static_inputs, len(compilations)) == ([forced], 2)


@pytest.mark.parametrize("mode", ["SUMOUT", get_mode("SUMOUT").clone(optimizer=None)])
def test_forced_static_on_a_computed_variable(compilations, mode):
    half = n // 2
    half.tag.is_static_jax = True
    function = compiled([x, n], x * half, mode)
    assert [function([1.0], value).item() for value in (2, 3, 4)] == [1, 1, 2]
    assert (explained(function).static_inputs, len(compilations)) == ([n], 2)
    assert sumout.pytensor.jaxify([x, n], x * half).static_argnums == (1,)


def test_cache_drops_the_least_recently_used(compilations, monkeypatch):
    monkeypatch.setattr("sumout.pytensor._link.compiled.CACHE_SIZE", 2)
    function = compiled([w, n], pt.alloc(w, n))
    for count, expected in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)]:
        function(1.0, count)
        assert len(compilations) == expected


def test_one_warning_names_the_input():
    function = compiled([w, n, m], pt.alloc(w, n + 1, m))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in range(14):
            function(1.0, count, 2)
    [warning] = caught
    assert "input 'n' changes" in str(warning.message)
    assert warning.filename == __file__


def test_explain_prints_the_stages(capsys):
    report = sumout.pytensor.explain(compiled([x, n], pt.exp(pt.unique(x * 2))[:n]))
    assert capsys.readouterr().out == f"{report}\n"
    assert [type(op).__name__ for op in report.host_ops] == ["Unique"]
    assert [line.split(",")[0].split(":")[0] for line in report.stages] == ["JAX", "Host", "JAX"]
    with pytest.raises(TypeError, match="SUMOUT"):
        sumout.pytensor.explain(compiled([x], x, REFERENCE))
