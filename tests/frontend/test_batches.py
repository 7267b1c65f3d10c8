import threading

import jax
import numpy as np
import pytest

from sumout._frontend import batches


@pytest.mark.parametrize("memory", [0, batches.BATCH_BYTES // 4, 10 * batches.BATCH_BYTES])
@pytest.mark.parametrize("vectorized", [True, False])
def test_results_do_not_depend_on_the_batch_size(memory, vectorized, monkeypatch):
    monkeypatch.setattr(batches, "_MAX_BATCH", 5)
    x, keys = np.arange(14.0).reshape(7, 2), jax.random.split(jax.random.key(0), 7)
    function = lambda draw: {"sum": draw[0].sum(), "noise": jax.random.normal(draw[1], (3,))}
    found = batches.map_draws(function, (x, keys), memory=memory, vectorized=vectorized)
    np.testing.assert_array_equal(found["sum"], x.sum(1))
    np.testing.assert_allclose(found["noise"], [jax.random.normal(key, (3,)) for key in keys])


def test_batches_fit_the_bound_and_are_even():
    assert batches.batch_size(10, batches.BATCH_BYTES // 4) == 4
    assert batches.batch_size(9, batches.BATCH_BYTES // 4) == 3
    assert batches.batch_size(10, 2 * batches.BATCH_BYTES) == 1


def test_an_interrupt_leaves_nothing_behind(monkeypatch, capsys):
    def interrupt(bar, count):
        raise KeyboardInterrupt

    x, threads = np.arange(2000.0), threading.active_count()
    monkeypatch.setattr(batches._ProgressBar, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        batches.map_draws(lambda x: x + 1, x, vectorized=False, description="Adding", progress_bar=True)
    assert "Adding" in capsys.readouterr().err
    assert not batches._ProgressBar._instances
    assert threading.active_count() == threads
    np.testing.assert_array_equal(x, np.arange(2000.0))


@pytest.mark.parametrize("draws", [(np.ones(2), np.ones(3)), np.ones(0), ()])
def test_uneven_or_missing_draws_are_refused(draws):
    with pytest.raises(ValueError, match="same, positive number"):
        batches.map_draws(lambda x: x, draws, memory=0, description="")
