"""`sample`: sum the discrete variables out, run NUTS on the rest, and draw them again."""

import operator
import warnings
from typing import Any

import pymc as pm
import xarray as xr
from jax.sharding import Mesh
from pymc.initial_point import StartDict
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pymc.util import RandomState, get_random_generator, get_var_name
from pytensor.graph.basic import Variable

from sumout._graph.factors import DEFAULT_BUDGET
from sumout.pymc._draws import Draws
from sumout.pymc._joint import Names, Supports, as_model, discrete_variables, read_joint, variables_named
from sumout.pymc._model import marginal_model
from sumout.pymc._nuts import NUTS_OPTIONS, run_nuts, without_sampling
from sumout.pymc._op import Evaluators
from sumout.pymc._posterior import Posterior, left_out, log_likelihood

_TUNE, _CHAINS = 1000, 4


def sample(
    draws: int = 1000,
    *,
    tune: int | None = _TUNE,
    chains: int | None = _CHAINS,
    random_seed: RandomState = None,
    progressbar: bool = True,
    model: pm.Model | None = None,
    var_names: Names | None = None,
    summed_out: Names | None = None,
    support: Supports | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    mesh: Mesh | None = None,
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
        summed_out: the variables to sum out; by default every discrete one. `pm.sample` steps any others.
        support, memory_budget, mesh: as for `marginalize`.
        **options: those of `pm.sample`. With `target_accept`, `nuts`, `cores`, `initvals`, `quiet`,
            `discard_tuned_samples` and `compute_convergence_checks`, nutpie runs on the JAX density. With any
            other, such as `nuts_sampler`, `pm.sample` itself runs on the marginal model.
    """
    model = as_model(model)
    counts = {
        "draws": draws,
        "tune": _TUNE if tune is None else tune,
        "chains": _CHAINS if chains is None else chains,
    }
    _check_arguments(model, counts, options)
    kept = []
    if var_names is not None:
        kept = variables_named(model, var_names, model.unobserved_RVs, "an unobserved variable")
    observed = _take_log_likelihood(model, options)
    joint = read_joint(model, discrete_variables(model, summed_out), support, memory_budget, mesh)
    evaluators = Evaluators(joint)
    marginal, rng = marginal_model(model, evaluators), get_random_generator(random_seed)
    progressbar = progressbar and not options.get("quiet")
    if "initvals" in options:
        options["initvals"] = _without_summed(options["initvals"], joint.summed)

    settings: dict[str, Any] = counts | {"progressbar": progressbar, "random_seed": rng}
    needs_pymc = marginal.discrete_value_vars or isinstance(options.get("initvals"), list)
    if not marginal.free_RVs:
        trace = without_sampling(marginal, counts["draws"], counts["chains"])
    elif set(options) <= NUTS_OPTIONS and not needs_pymc:
        check, quiet = options.pop("compute_convergence_checks", True), options.pop("quiet", False)
        trace = run_nuts(marginal, evaluators, **settings, **options)
        if check and not quiet:
            log_warnings(run_convergence_checks(trace, marginal))
    else:
        trace = pm.sample(model=marginal, **settings, **options)

    groups = [name for name in ("posterior", "warmup_posterior") if name in trace.children]
    try:
        for group in groups:
            if joint.summed and trace[group].sizes["draw"]:
                given = Draws(trace[group].to_dataset(), model)
                posterior = Posterior(given, evaluators.current().summation, bool(progressbar))
                trace[group] = xr.DataTree(posterior.drawn(rng))
        if observed:
            trace = log_likelihood(
                trace,
                model,
                var_names=observed,
                summed_out=joint.summed,
                support=support,
                memory_budget=memory_budget,
                progressbar=bool(progressbar),
            )
    except KeyboardInterrupt:
        warnings.warn(
            "Interrupted after sampling, so the trace is not complete. Pass it to `sumout.pymc.recover`.",
            stacklevel=2,
        )
        return trace
    for group in groups if kept else ():
        trace[group] = xr.DataTree(
            trace[group].to_dataset()[[x.name for x in kept if x.name in trace[group]]]
        )
    return trace


def _check_arguments(model: pm.Model, counts: dict[str, int], options: dict[str, Any]) -> None:
    cores = {} if options.get("cores") is None else {"cores": options["cores"]}
    for name, count in (counts | cores).items():
        if operator.index(count) < (least := int(name != "tune")):
            raise ValueError(f"`{name}` must be at least {least}, not {count}.")
    if not model.free_RVs:
        raise pm.exceptions.SamplingError("The model has no unobserved variable to sample.")
    if not options.pop("return_inferencedata", True):
        raise ValueError(
            "`return_inferencedata=False` is not supported: the discrete variables join a DataTree."
        )


def _take_log_likelihood(model: pm.Model, options: dict[str, Any]) -> list[Variable]:
    """The variables whose log likelihood `idata_kwargs` asks for, which PyMC would find to be empty."""
    others = dict(options.pop("idata_kwargs", None) or {})
    wanted = others.pop("log_likelihood", False)
    if others:
        options["idata_kwargs"] = others
    return left_out(model, None if wanted is True else wanted) if wanted else []


def _without_summed(initvals: Any, summed: list[str]) -> StartDict | list[Any] | None:
    """Starts by name, for the variables that still need one."""
    if isinstance(initvals, list | tuple):
        return [_without_summed(own, summed) for own in initvals]
    return initvals and {
        get_var_name(x): value for x, value in initvals.items() if get_var_name(x) not in summed
    }
