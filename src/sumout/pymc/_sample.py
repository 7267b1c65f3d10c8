"""`sample`: sum the discrete variables out, run NUTS on the rest, and draw them again."""

import operator
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.initial_point import StartDict
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pymc.util import RandomState, get_random_generator, get_var_name

from sumout._factor_graph import DEFAULT_BUDGET
from sumout.pymc._draws import Draws
from sumout.pymc._joint import Names, Supports, as_model, discrete_variables, read_joint, variables_named
from sumout.pymc._model import marginal_model
from sumout.pymc._nuts import NUTS_OPTIONS, data_groups, run_nuts
from sumout.pymc._op import Evaluators
from sumout.pymc._posterior import recovered


def sample(
    draws: int = 1000,
    *,
    tune: int = 1000,
    chains: int = 4,
    random_seed: RandomState = None,
    progressbar: bool = True,
    model: pm.Model | None = None,
    var_names: Names | None = None,
    support: Supports | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    **options: Any,
) -> xr.DataTree:
    """Draw from the posterior of a model with discrete variables. The result is like that of `pm.sample`.

    Args:
        draws: for each chain.
        tune: the steps of adaptation before them.
        chains: they run in threads.
        random_seed: an integer or a NumPy `Generator`.
        progressbar: whether to show progress.
        model: by default the one of the enclosing `with` block.
        var_names: the variables to keep in the trace; by default all.
        support: as for `marginalize`.
        memory_budget: as for `marginalize`.
        **options: those of `pm.sample`. With `target_accept`, `nuts`, `cores`, `initvals`, `quiet`,
            `discard_tuned_samples` and `compute_convergence_checks`, nutpie runs on the JAX density. With any
            other, such as `nuts_sampler`, `pm.sample` itself runs on the marginal model.
    """
    model = as_model(model)
    for name, count, least in (("draws", draws, 1), ("tune", tune, 0), ("chains", chains, 1)):
        if operator.index(count) < least:
            raise ValueError(f"`{name}` must be at least {least}, not {count}.")
    if not model.free_RVs:
        raise pm.exceptions.SamplingError("The model has no unobserved variable to sample.")
    if options.get("return_inferencedata") is False:
        raise ValueError(
            "`return_inferencedata=False` is not supported: the discrete variables join a DataTree."
        )
    kept = (
        None
        if var_names is None
        else variables_named(model, var_names, model.unobserved_RVs, "an unobserved variable")
    )
    evaluators = Evaluators(read_joint(model, discrete_variables(model), support, memory_budget))
    marginal, rng = marginal_model(model, evaluators), get_random_generator(random_seed)
    progressbar = progressbar and not options.get("quiet")
    if "initvals" in options:
        options["initvals"] = _without_summed(options["initvals"], evaluators.joint.summed)

    settings = {
        "draws": draws,
        "tune": tune,
        "chains": chains,
        "progressbar": progressbar,
        "random_seed": rng,
    }
    if not marginal.free_RVs:
        positions = xr.Dataset(coords={"chain": np.arange(chains), "draw": np.arange(draws)})
        trace = xr.DataTree.from_dict({"posterior": positions, **data_groups(model)})
    elif set(options) <= NUTS_OPTIONS and not isinstance(options.get("initvals"), list):
        check, quiet = options.pop("compute_convergence_checks", True), options.pop("quiet", False)
        trace = run_nuts(marginal, evaluators, **settings, **options)
        if check and not quiet:
            log_warnings(run_convergence_checks(trace, marginal))
    else:
        trace = pm.sample(model=marginal, **settings, **options)

    for group in ("posterior", "warmup_posterior"):
        if group in trace.children:
            posterior = trace[group].to_dataset()
            if evaluators.joint.summed and posterior.sizes["draw"]:
                posterior = recovered(
                    Draws(posterior, model), evaluators.current().summation, rng, bool(progressbar)
                )
            trace[group] = xr.DataTree(posterior if kept is None else posterior[[x.name for x in kept]])
    return trace


def _without_summed(initvals: Any, summed: list[str]) -> StartDict | list[Any] | None:
    """Starts by name, for the variables that still need one."""
    if isinstance(initvals, list | tuple):
        return [_without_summed(own, summed) for own in initvals]
    return initvals and {
        get_var_name(x): value for x, value in initvals.items() if get_var_name(x) not in summed
    }
