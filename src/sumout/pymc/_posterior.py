"""The discrete variables given a trace of the others: draws, probabilities, modes, and leave-one-out."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import xarray as xr
from jax import Array
from pymc.logprob.utils import replace_rvs_by_values
from pymc.util import RandomState, get_random_generator
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs

from sumout._factor_graph import DEFAULT_BUDGET
from sumout._frontend.batches import map_draws
from sumout.errors import ImpossibleModelError
from sumout.pymc._draws import Draws, computed, with_group
from sumout.pymc._feedback import refuse_feedback
from sumout.pymc._graphs import readers
from sumout.pymc._joint import Names, Supports, as_model, discrete_variables, read_joint, variables_named
from sumout.pymc._op import SummedOut
from sumout.pymc._summation import States, Summation


def recover(
    trace: xr.DataTree,
    model: pm.Model | None = None,
    random_seed: RandomState = None,
    *,
    var_names: Names | None = None,
    support: Supports | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    progressbar: bool = True,
) -> xr.DataTree:
    """A copy of the trace with exact joint draws of the discrete variables, and their Deterministics.

    Args:
        trace: draws of the other variables, as `pm.sample` returns them for the marginal model.
        model: the original model.
        random_seed: an integer or a NumPy `Generator`.
        var_names: the variables to draw. By default those that the trace lacks, or all if it lacks none.
        support: as for `marginalize`.
        memory_budget: as for `marginalize`.
        progressbar: whether to show one.
    """
    draws = Draws(trace, as_model(model))
    summation = _summation(draws, var_names, support, memory_budget)
    return with_group(trace, "posterior", recovered(draws, summation, random_seed, progressbar))


def marginals(
    trace: xr.DataTree,
    model: pm.Model | None = None,
    *,
    var_names: Names | None = None,
    support: Supports | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    progressbar: bool = True,
) -> xr.Dataset:
    """Each element's exact probabilities at each draw, along a last dimension such as `z_state`.

    Their mean over `chain` and `draw` is the posterior probability. The arguments are those of `recover`.
    """
    draws = Draws(trace, as_model(model))
    summation = _summation(draws, var_names, support, memory_budget)

    def probabilities(parameters: list[Array], _: Array) -> tuple[States, Array]:
        found = summation.marginal.marginals(parameters)
        return found, _everywhere(jnp.isfinite(p) for p in found.values())

    found = _at_each_draw(draws, summation, probabilities, "Finding marginals", progressbar)
    return draws.as_dataset(found, {name: latent.values for name, latent in summation.latents.items()})


def mode(
    trace: xr.DataTree,
    model: pm.Model | None = None,
    *,
    var_names: Names | None = None,
    support: Supports | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    progressbar: bool = True,
) -> xr.Dataset:
    """The jointly most probable discrete variables at each draw. The arguments are those of `recover`."""
    draws = Draws(trace, as_model(model))
    summation = _summation(draws, var_names, support, memory_budget)

    def best(parameters: list[Array], _: Array) -> tuple[States, Array]:
        return _decoded(summation, summation.marginal.mode(parameters))

    return draws.as_dataset(_at_each_draw(draws, summation, best, "Finding modes", progressbar))


def log_likelihood(
    trace: xr.DataTree,
    model: pm.Model | None = None,
    *,
    var_names: Names | None = None,
    summed_out: Names | None = None,
    support: Supports | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    progressbar: bool = True,
) -> xr.DataTree:
    """A copy of the trace with log p(y_i | the others, the draw) as `log_likelihood`, for `arviz.loo`.

    `var_names` are the observed variables, by default all. `summed_out` is the `var_names` of `recover`,
    whose other arguments these are. An observation that the model shows to feed another term is refused.
    """
    model = as_model(model)
    draws, observed = Draws(trace, model), list(model.observed_RVs)
    if var_names is not None:
        observed = variables_named(model, var_names, observed, "an observed variable")
    if not observed:
        raise ValueError("There is no observed variable to give the log likelihood of.")
    refuse_feedback(model, observed)
    summation = _summation(draws, summed_out, support, memory_budget, also=observed)
    leave_one_out = summation.leave_one_out([rv.name for rv in observed])

    def pointwise(parameters: list[Array], _: Array) -> tuple[States, Array]:
        found = leave_one_out(parameters)
        return found, _everywhere(jnp.isfinite(x) for x in found.values())

    found = _at_each_draw(
        draws, summation, pointwise, "Leaving one out", progressbar, plan=leave_one_out.explain
    )
    return with_group(trace, "log_likelihood", draws.as_dataset(found))


def recovered(draws: Draws, summation: Summation, random_seed: RandomState, progressbar: bool) -> xr.Dataset:
    """The posterior with the discrete variables and their Deterministics."""

    def drawn(parameters: list[Array], key: Array) -> tuple[States, Array]:
        return _decoded(summation, summation.marginal.sample(key, parameters))

    found = _at_each_draw(draws, summation, drawn, "Recovering", progressbar, random_seed)
    added = draws.as_dataset(found | _deterministics(draws, found))
    # A dimension that only the replaced variables had may have changed its length with the data.
    kept = draws.posterior.drop_vars(list(added.data_vars), errors="ignore")
    unused = set(added.dims) & set(kept.dims) - {dim for x in kept.data_vars.values() for dim in x.dims}
    kept = kept.drop_dims(unused)
    try:
        return xr.merge([kept, added], join="exact", compat="override", combine_attrs="override")
    except xr.AlignmentError as error:
        raise ValueError(f"The coordinates of the trace are not those of the model: {error}") from error


def _summation(
    draws: Draws, names: Names | None, support: Supports | None, budget: float, also: Sequence[Variable] = ()
) -> Summation:
    model = draws.model
    summed = discrete_variables(model, names)
    if not summed and any(x.owner and isinstance(x.owner.op, SummedOut) for x in model.potentials):
        raise ValueError(
            "This is the marginal model. Pass the original one, with its discrete variables, as `model`."
        )
    if names is None:
        summed = [rv for rv in summed if rv.name not in draws.posterior] or summed
    return Summation.of_current_data(read_joint(model, summed, support, budget, also))


def _everywhere(conditions: Iterable[Array]) -> Array:
    return functools.reduce(jnp.logical_and, map(jnp.all, conditions), jnp.asarray(True))


def _decoded(summation: Summation, z: States) -> tuple[States, Array]:
    """The variables, and whether they exist: without a posterior the core gives states below the support."""
    exists = _everywhere(z[name] >= latent.support.low for name, latent in summation.latents.items())
    return summation.decoded(z), exists


def _at_each_draw(
    draws: Draws,
    summation: Summation,
    function: Callable[[list[Array], Array], tuple[States, Array]],
    description: str,
    progressbar: bool,
    random_seed: RandomState = 0,
    plan: Callable[..., Any] | None = None,
) -> dict[str, np.ndarray]:
    """`function(parameters, key)` gives its results, and whether there was a posterior to find them from."""
    names, may_fail = summation.joint.parameters, summation.may_fail
    parameters = list(map(draws.read, names, summation.shapes))
    seeds = get_random_generator(random_seed).integers(2**32, size=(draws.count, 2), dtype=np.uint32)

    def at_draw(draw: tuple[list[Array], Array]) -> tuple[States, Array]:
        found, is_sound = function(draw[0], jax.random.wrap_key_data(draw[1], impl="threefry2x32"))
        return found, is_sound & ~summation.worst_state(draw[0])[1] if may_fail else is_sound

    memory = summation.abstractly(plan or summation.marginal.explain).memory
    with jax.enable_x64(True):
        found, is_sound = map_draws(
            at_draw, (parameters, seeds), memory=memory, description=description, progress_bar=progressbar
        )
    if not is_sound.all():
        first = int(np.argmin(is_sound))
        summation.verify([x[first] for x in parameters])
        reason = summation.why_not_finite([x[first] for x in parameters]) or "a term is not finite"
        raise ImpossibleModelError(
            f"There is no posterior at {draws.place(first)}: {reason}. "
            "Check that the trace is of this model and these data."
        )
    return {name: found[name] for name in draws.model.named_vars if name in found}


def _deterministics(draws: Draws, found: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    model = draws.model
    reading = readers(model.deterministics, [model[name] for name in found], opaque=set(model.basic_RVs))
    wanted = [x for x in model.deterministics if x in reading]
    if not wanted:
        return {}
    values = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
    observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    outputs = replace_rvs_by_values(wanted, rvs_to_values=values | observed)
    inputs = [x for x in graph_inputs(outputs) if x in set(values.values())]
    arrays = [found[x.name] if x.name in found else draws.read(x.name) for x in inputs]
    return dict(zip([x.name for x in wanted], computed(inputs, outputs, arrays, draws.count), strict=True))
