"""Where a PyMC model's variables and terms lie along a dim."""

import warnings
from collections.abc import Sequence

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from sumout._frontend.posterior import AtEachDraw
from sumout._frontend.timeline import Timeline
from sumout._marginal.so_far import Evidence
from sumout.errors import SumoutError
from sumout.pymc._graphs import listed, readers, shapes_of
from sumout.pymc._groups import on_grid
from sumout.pymc._joint import Joint, discrete_variables


def require_dim(model: pm.Model, dim: str, keyword: str) -> None:
    if not isinstance(dim, str) or dim not in model.coords:
        choices = listed([repr(own) for own in model.coords], 12) or "none"
        raise ValueError(f"`{keyword}` must name a dim of the model, not {dim!r:.60}. It has {choices}.")


def warn_of_held(model: pm.Model, joint: Joint) -> None:
    """Draws of discrete variables are informed by the future, and states among them would pass it on."""
    if held := [rv.name for rv in discrete_variables(model) if rv.name in joint.parameters]:
        warnings.warn(
            f"The discrete variables {listed(held, 12)} stay at their draws, which are given all the data. "
            "To give them only the observations so far, drop them from the trace.",
            stacklevel=3,
        )


def timeline(
    model: pm.Model, joint: Joint, draws: AtEachDraw, dim: str, observed: Sequence[str] = ()
) -> Timeline:
    """Of the summed variables, the terms that read them, and those of the `observed` variables."""
    summed, evidence, unread = draws.summed, {}, []
    names = [name for name in summed.coupled_and(observed) if name not in summed.latents]
    if any(name not in model for name in summed.coupled):
        raise ValueError("This is a marginal model. Pass the original one, with its discrete variables.")
    every, shapes = set(model.basic_RVs), draws.term_shapes(names)
    for name in names:
        variable, place = model[name], summed.places[name]
        if name in joint.barren or (variable in model.free_RVs and not _is_read(model, variable)):
            unread.append(name)
            continue
        steps = _steps(model, variable, shapes[name], dim)
        if steps is not None or variable in every:
            has_events = len(shapes[name]) < variable.ndim
            evidence[name] = Evidence(place, steps, variable in model.observed_RVs, has_events)
    found = {name: _steps(model, model[name], x.shape, dim) for name, x in summed.latents.items()}
    steps_of = {name: own for name, own in found.items() if own is not None}
    if not steps_of and all(term.steps is None for term in evidence.values()):
        raise ValueError(
            f"Neither the discrete variables nor the observations have the dim {dim!r}. Observe one array "
            "along it, with NaN in any gaps."
        )
    return Timeline(draws, steps_of, evidence, unread)


def _is_read(model: pm.Model, rv: Variable) -> bool:
    roots = [*(x for other in model.basic_RVs for x in other.owner.inputs), *model.potentials]
    is_one_with_another = sum(other.owner is rv.owner for other in model.basic_RVs) > 1
    return is_one_with_another or not set(roots).isdisjoint(readers(roots, [rv], opaque=set(model.basic_RVs)))


def _steps(model: pm.Model, variable: Variable, shape: tuple[int, ...], dim: str) -> np.ndarray | None:
    """Each element's position along the dim, for the variable or its term, which has this `shape`."""
    sibling = variable.name.removesuffix("_unobserved") + "_observed"
    if variable.name.endswith("_unobserved") and sibling in model:
        whole, is_observed = on_grid(model, model[sibling], shapes_of([model[sibling]])[0])
        is_own = ~is_observed
    else:
        whole, is_own = on_grid(model, variable, shape)
    if dim not in (dims := list(model.named_vars_to_dims.get(whole.name, ()))):
        return None
    if dims.index(dim) >= is_own.ndim or is_own.sum() != np.prod(shape):
        raise SumoutError(
            f"`{whole.name}` has one log density for all of {dim!r}, so no part of it is observed so far. "
            "Give it a distribution for each step, with any earlier observations as data."
        )
    return np.indices(is_own.shape)[dims.index(dim)][is_own].reshape(shape)
