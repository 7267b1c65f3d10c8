"""Copies of the observations are found by value, and ordinary covariates are not mistaken for them."""

import numpy as np
import pytest

from sumout._frontend.feedback import fed_by_copy

PLACES = {"y": "`y`", "other": "`other`"}


def is_found(series, predictor, reader="y"):
    return fed_by_copy("y", series, {reader: [predictor]}, PLACES) is not None


@pytest.mark.parametrize("levels", [2, 3, 1000])
@pytest.mark.parametrize("lag", [1, 3])
def test_a_lagged_copy_is_found_in_any_monotone_form(levels, lag):
    rng = np.random.default_rng(0)
    y = rng.integers(levels, size=(30, 3))
    for form in (lambda x: x, np.log1p, lambda x: 1 - 2.0 * x):
        assert is_found(y[lag:, 0], form(y[:-lag, 0]))
        assert is_found(y[lag:], form(y[:-lag])) and is_found(y[lag:].T, form(y[:-lag].T))
        assert is_found(y[lag:, 0], np.c_[rng.random(30 - lag), form(y[:-lag, 0])])


def test_a_sticky_series_with_missing_values():
    y = np.repeat([0, 1, np.nan, 1, 0], [9, 5, 1, 6, 8])
    assert is_found(y[1:], np.nan_to_num(y[:-1]))


def test_an_unlagged_copy_counts_only_in_another_term():
    y = np.random.default_rng(0).integers(2, size=20)
    assert is_found(y, y, "other") and not is_found(y, y)


@pytest.mark.parametrize("rows", [4, 6, 8, 12, 20, 200])
def test_independent_covariates_rarely_match(rows):
    draws = np.random.default_rng(0).integers(2, size=(200, 2, rows))
    assert sum(is_found(y, x) for y, x in draws) <= (4 if rows < 20 else 0)


def test_designs_are_not_copies():
    t = np.arange(40)
    assert not is_found(t >= 20, t >= 21) and not is_found(t % 2, (t + 1) % 2)
    assert not is_found(t == 7, np.eye(40)) and not is_found(t**2.0, t) and not is_found(0 * t, 0 * t)
