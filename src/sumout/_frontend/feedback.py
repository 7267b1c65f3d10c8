"""What leave-one-out refuses: an observation that also feeds another term, as in an autoregression.

Dropping such an observation's own term does not leave it out, because its value still informs the rest.
Each front end follows its own graphs. A copy of the observations, which no graph shows, is found by value.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from scipy.special import gammaln

from sumout import dtypes
from sumout.errors import SumoutError

_MAX_LAG = 12
_DISTINCT_VALUES = 8  # With this many, two series are not equal by chance, even if both are sorted.
# A match counts if the series has this many look-alikes for each chance that it was given to match.
_LOOK_ALIKES = 10


def refuse_feedback(reasons: Mapping[str, str | None], places: Mapping[str, str]) -> None:
    """`reasons` has what each observed variable feeds, or None. `places` has its name and source line."""
    if not reasons:
        raise ValueError("The model has no observed variable to give the log likelihood of. Pass its data.")
    others = [name for name, reason in reasons.items() if reason is None]
    for name, reason in reasons.items():
        if reason is not None:
            fix = f"Pass `var_names={others}` for the others" if others else "Refit without each"
            raise SumoutError(
                f"The observations of {places[name]} also feed {reason}, so taking away one's own term does "
                f"not leave it out. {fix}, or leave the future out with `given_past`."
            )


def fed_by_copy(
    name: str, series: np.ndarray, predictors: Mapping[str, Iterable[np.ndarray]], places: Mapping[str, str]
) -> str | None:
    """The reason to refuse the observations `series` of `name`, if a term reads a copy of them.

    `predictors` has the arrays of data that each term reads, besides its own observations.
    """
    for reader, arrays in predictors.items():
        # A term may read its own observation: both are left out together.
        for lag in range(int(reader == name), _MAX_LAG + 1):
            if any(_is_copy(array, series, lag) for array in arrays):
                return f"the term of {places[reader]}, as a {'lagged ' if lag else ''}predictor"
    return None


def _is_copy(predictor: np.ndarray, series: np.ndarray, lag: int) -> bool:
    """Whether the predictor, or a column of it, follows the series `lag` steps later along some axis."""
    predictor, series = predictor.squeeze(), series.squeeze()
    if not (dtypes.is_numeric(predictor.dtype) and series.ndim) or dtypes.is_complex(predictor.dtype):
        return False
    if predictor.shape == series.shape:
        predictor = predictor[..., None]
    elif predictor.shape[1:] == series.shape != predictor.shape[:-1]:
        predictor = np.moveaxis(predictor, 0, -1)
    if predictor.shape[:-1] != series.shape:
        return False
    for axis in range(series.ndim):
        earlier = np.moveaxis(series, axis, -1)[..., : max(series.shape[axis] - lag, 0)].astype(float)
        chances = predictor.shape[-1] * max(lag, 1) ** 2
        for column in np.moveaxis(predictor, (-1, axis), (0, -1)):
            if _agree(column[..., lag:], earlier, chances):
                return True
    return False


def _agree(predictor: np.ndarray, series: np.ndarray, chances: int) -> bool:
    """Whether the one is a monotone function of the other, which is too irregular for that to be chance."""
    for count in (64, series.size):  # Nearly all pairs differ within a few elements.
        x, y = predictor.flat[:count].astype(float), series.flat[:count]
        known = np.isfinite(x) & np.isfinite(y)
        x, y = x[known], y[known]
        _, ranks, counts = np.unique(y, return_inverse=True, return_counts=True)
        if not any(np.array_equal(np.unique(sign * x, return_inverse=True)[1], ranks) for sign in (1, -1)):
            return False
    if len(counts) >= _DISTINCT_VALUES and np.array_equal(x, y):
        return True
    # Sorted, alternating and nearly constant series agree by design. They have few look-alikes: few orders
    # of their values, or few places for their turns from rising to falling.
    directions = np.sign(np.diff(y))
    runs = np.count_nonzero(np.diff(directions[directions != 0])) + 1
    if runs == 1:
        return False
    orders = gammaln(y.size + 1) - gammaln(counts + 1).sum()
    turns = gammaln(y.size) - gammaln(runs + 1) - gammaln(y.size - runs)
    return min(orders, turns) >= math.log(_LOOK_ALIKES * chances) - 1e-9
