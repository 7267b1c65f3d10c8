"""Name the term of a model that makes its log density, or the gradient of that, infinite or NaN."""

import bisect
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from sumout.pymc._evaluator import NonFiniteGradients, join, split
from sumout.pymc._graphs import ON_HOST, as_plain, described, listed
from sumout.pymc._model import parameters_at
from sumout.pymc._op import holds_sum
from sumout.pymc._sampling.target import Target
from sumout.pymc._summation import Summation

# NUTS calls a step divergent when the energy rises by this much, whatever the gradient is.
_DIVERGENCE = 1000


def why_not_finite(target: Target, summation: Summation, position: np.ndarray) -> str:
    """What is wrong at a position where the value or the gradient is not finite."""
    marginal, point = target.marginal, target.as_point(position)
    variables = [*marginal.basic_RVs, *(x for x in marginal.potentials if not holds_sum(x))]
    terms = dict(
        zip(variables, (as_plain(x).sum() for x in marginal.logp(variables, sum=False)), strict=True)
    )
    totals = marginal.compile_fn(
        list(terms.values()), inputs=marginal.value_vars, mode=ON_HOST, on_unused_input="ignore"
    )
    with np.errstate(all="ignore"):
        for variable, total in zip(terms, totals(point), strict=True):
            if not np.isfinite(total):
                return f"{described(variable)} has log density {total}"
    parameters = parameters_at(marginal, summation.joint, point)
    return (
        summation.why_not_finite(parameters)
        or _term_without_gradient(target, terms, position)
        or _summed_term_without_gradient(summation, join(parameters))
        or _without_gradient("the model", _free_without_gradient(target, marginal.logp(), position))
    )


def _without_gradient(term: str, variables: Sequence[str]) -> str:
    names = listed([f"`{name}`" for name in variables])
    return f"{term} has a finite log density, but its derivative with respect to {names} is not finite"


def _first(count: int, fails: Callable[[int], Sequence[str]]) -> tuple[int, Sequence[str]] | None:
    """The first of `count` terms that fails, where `fails(n)` tells of the first n terms together."""
    found = {count: fails(count)} if count else {}
    if not found.get(count):
        return None
    index = bisect.bisect_left(range(1, count), True, key=lambda n: bool(found.setdefault(n, fails(n))))
    return index, found[index + 1]


def _not_finite(names: Sequence[str], derivatives: Sequence[Any]) -> list[str]:
    return [name for name, x in zip(names, derivatives, strict=True) if not np.isfinite(x).all()]


def _free_without_gradient(target: Target, output: Variable, position: np.ndarray) -> list[str]:
    with jax.enable_x64(True):
        gradient = np.asarray(jax.jit(jax.grad(target.as_function(output)))(position))
    return _not_finite([rv.name for rv in target.marginal.free_RVs], split(gradient, target.shapes))


def _term_without_gradient(
    target: Target, terms: dict[Variable, Variable], position: np.ndarray
) -> str | None:
    totals = list(terms.values())
    found = _first(
        len(terms), lambda n: _free_without_gradient(target, sum(totals[1:n], totals[0]), position)
    )
    return found and _without_gradient(described(list(terms)[found[0]]), found[1])


def _summed_term_without_gradient(summation: Summation, parameters: np.ndarray) -> str | None:
    parts = zip(split(parameters, summation.shapes), summation.dtypes, strict=True)
    if (found := summation.without_gradient([x.astype(dtype) for x, dtype in parts])) is None:
        return None
    return _without_gradient(summation.places[found[0]], list(compress(summation.joint.parameters, found[1])))


def warn_of_gradients(
    trace: xr.DataTree, seen: NonFiniteGradients, summation: Summation, target: Target | None = None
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
        reason = _summed_term_without_gradient(summation, seen.highest[1:])
    else:
        reason = why_not_finite(target, summation, seen.highest[1:])
    warnings.warn(
        f"At points that the sampler visited, {reason}. NUTS diverges there, so the draws may miss part of "
        "the posterior. Look for a function such as `sqrt`, `log` or a power at the edge of its domain or "
        "outside it, also in the unused branch of a `switch`, and keep its argument inside.",
        stacklevel=3,
    )
