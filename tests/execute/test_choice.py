"""Which executor runs, and how a user chooses."""

import pickle
import warnings

import jax
import numpy as np
import pytest

import sumout
from sumout._execute import choose
from sumout._execute.native import library


def chain(z, a):
    return a * (z[1:] == z[:-1]).sum()


def marginal(**options):
    return sumout.marginalize(chain, sumout.Discrete(2, 9), **options)


@pytest.fixture(autouse=True)
def no_choice_in_the_environment(monkeypatch):
    monkeypatch.delenv("SUMOUT_EXECUTOR", raising=False)


@pytest.mark.parametrize(
    "option, environment, name",
    [(None, "", "native"), (None, "xla", "xla"), ("xla", "", "xla"), ("native", "xla", "native")],
)
def test_the_keyword_comes_before_the_environment(option, environment, name, monkeypatch):
    monkeypatch.setenv("SUMOUT_EXECUTOR", environment)
    chosen = pickle.loads(pickle.dumps(marginal(executor=option)))
    report = chosen.explain(0.3)
    assert report.executor == name and f"on the {name} executor" in report.text
    assert ("sumout_sweep" in jax.jit(chosen).lower(0.3).as_text()) == (name == "native")
    np.testing.assert_allclose(chosen(0.3), np.log(2) + 8 * np.logaddexp(0, 0.3))


def test_choices_that_cannot_be_honoured(monkeypatch):
    mesh = jax.make_mesh((1,), ("data",))
    assert marginal(mesh=mesh).explain(0.3).executor == "xla"
    with pytest.raises(ValueError, match="one device"):
        marginal(mesh=mesh, executor="native")
    with pytest.raises(ValueError, match="not 'cpu'"):
        marginal(executor="cpu")
    monkeypatch.setenv("SUMOUT_EXECUTOR", "jax")
    with pytest.raises(ValueError, match="SUMOUT_EXECUTOR"):
        marginal()(0.3)


def test_without_the_library_xla_runs_after_one_warning(monkeypatch, request):
    monkeypatch.setattr(library, "instruction_sets", tuple)
    choose._is_built.cache_clear()
    request.addfinalizer(choose._is_built.cache_clear)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [marginal().explain(0.3).executor for _ in range(2)] == ["xla", "xla"]
    assert ["GCC or Clang" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(sumout.SumoutError, match="GCC or Clang"):
        marginal(executor="native")
