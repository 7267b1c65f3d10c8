"""Name the term of a model that makes its log density, or the gradient of that, infinite or NaN."""

import bisect
import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from sumout.pymc._evaluator import NonFiniteGradients, parameters_in, split
from sumout.pymc._graphs import as_plain, described, listed
from sumout.pymc._joint import sum_in
from sumout.pymc._model import at_point, parameters_at
from sumout.pymc._sampling.target import Target
from sumout.pymc._summation import SummedJoint

# NUTS calls a step divergent when the energy rises by this much, whatever the gradient is.
_DIVERGENCE = 1000


def why_not_finite(target: Target, summation: SummedJoint, position: np.ndarray) -> str:
    """What is wrong at a position where the value or the gradient is not finite."""
    marginal, point = target.marginal, target.as_point(position)
    variables = [*marginal.basic_RVs, *(x for x in marginal.potentials if not sum_in(x))]
    terms = dict(
        zip(variables, (as_plain(x).sum() for x in marginal.logp(variables, sum=False)), strict=True)
    )
    with np.errstate(all="ignore"):
        for variable, total in zip(terms, at_point(marginal, list(terms.values()), point), strict=True):
            if not np.isfinite(total):
                return f"{described(variable)} has log density {total}"
    parameters = parameters_at(marginal, summation.joint, point)
    return (
        summation.why_not_finite(parameters)
        or _term_without_gradient(target, terms, position)
        or _summed_term_without_gradient(summation, parameters)
        or _without_gradient("the model", _free_without_gradient(target, marginal.logp(), position))
    )


def _without_gradient(term: str, variables: Sequence[str]) -> str:
    names = listed([f"`{name}`" for name in variables])
    return f"{term} has a finite log density, but its derivative with respect to {names} is not finite"


def _free_without_gradient(target: Target, output: Variable, position: np.ndarray) -> list[str]:
    with jax.enable_x64(True):
        gradient = np.asarray(jax.jit(jax.grad(target.as_function(output)))(position))
    derivatives = zip(target.marginal.free_RVs, split(gradient, target.shapes), strict=True)
    return [rv.name for rv, x in derivatives if not np.isfinite(x).all()]


def _term_without_gradient(
    target: Target, terms: dict[Variable, Variable], position: np.ndarray
) -> str | None:
    """The first term outside the sum whose gradient is not finite. Each test compiles, so it bisects."""
    totals = list(itertools.accumulate(terms.values()))
    failing = functools.cache(lambda index: _free_without_gradient(target, totals[index], position))
    if not totals or not failing(len(totals) - 1):
        return None
    first = bisect.bisect_left(range(len(totals)), True, key=lambda index: bool(failing(index)))
    return _without_gradient(described(list(terms)[first]), failing(first))


def _summed_term_without_gradient(summation: SummedJoint, parameters: Sequence[Any]) -> str | None:
    if not summation.coupled or (found := summation.without_gradient(list(parameters))) is None:
        return None
    name, flags = found
    return _without_gradient(
        summation.places[name], list(itertools.compress(summation.joint.parameters, flags))
    )


def warn_of_gradients(
    trace: xr.DataTree, seen: NonFiniteGradients, summation: SummedJoint, target: Target | None = None
) -> None:
    """Say what is to blame, if chains diverged and came near a point with a value but no gradient.

    The points in `seen` are positions of the target or, without one, parameters of the sum.
    """
    statistics = trace.children.get("sample_stats")
    if statistics is None or "diverging" not in statistics or not statistics["diverging"].any():
        return
    if seen.highest[0] <= seen.typical_value - _DIVERGENCE:
        return
    if target is None:
        reason = _summed_term_without_gradient(summation, parameters_in(summation, seen.highest[1:]))
    else:
        reason = why_not_finite(target, summation, seen.highest[1:])
    reason = reason or "the gradient is not finite"
    warnings.warn(
        f"At points that the sampler visited, {reason}. NUTS diverges there, so the draws may miss part of "
        "the posterior. Look for a function such as `sqrt`, `log` or a power at the edge of its domain or "
        "outside it, also in the unused branch of a `switch`, and keep its argument inside.",
        stacklevel=3,
    )
