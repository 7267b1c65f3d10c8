"""`sample`: sum the discrete variables out, run NUTS on the rest, and draw them again."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from jax.sharding import Mesh
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pymc.util import RandomState, get_random_generator

from sumout._frontend.sampling import TRIAL, Named, sample_within_windows
from sumout._frontend.terms import Settings
from sumout._graph.variables import DEFAULT_BUDGET
from sumout.pymc._at_draws import Posterior
from sumout.pymc._draws import TraceDraws
from sumout.pymc._evaluator import Evaluator, NonFiniteGradients
from sumout.pymc._joint import (
    Joint,
    Names,
    Supports,
    as_model,
    discrete_variables,
    read_joint,
    variables_named,
)
from sumout.pymc._model import marginal_model, parameters_at
from sumout.pymc._op import Evaluators, register_backends
from sumout.pymc._recorded import record_ranges
from sumout.pymc._sampling import results
from sumout.pymc._sampling.diagnosis import warn_of_gradients
from sumout.pymc._sampling.extras import Extras
from sumout.pymc._sampling.nuts import can_honour, run_nuts
from sumout.pymc._sampling.options import check_counts, refuse_unknown, restated
from sumout.pymc._sampling.target import Target

_TUNE, _CHAINS = 1000, 4
_FEW_DRAWS = 100  # where `pm.sample` warns


def sample(
    draws: int = 1000,
    *,
    tune: int | None = _TUNE,
    chains: int | None = _CHAINS,
    random_seed: RandomState = None,
    progressbar: bool | str = True,
    model: pm.Model | None = None,
    var_names: Names | None = None,
    summed_out: Names | None = None,
    support: Supports | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    mesh: Mesh | None = None,
    executor: str | None = None,
    **options: Any,
) -> xr.DataTree:
    """Draw from the posterior of a model with discrete variables, as `pm.sample` does.

    The discrete variables are summed out, NUTS runs on the rest, and they are drawn again given each draw.

    Args:
        draws: for each chain.
        tune: the steps of adaptation before them; by default 1,000.
        chains: by default 4. They run in threads.
        random_seed: an integer or a NumPy `Generator`.
        progressbar: whether to show progress, or one of PyMC's styles, such as `"combined"`.
        model: by default the one of the enclosing `with` block.
        var_names: the variables to keep in the trace; by default all.
        summed_out: the variables to sum out; by default every discrete one. `pm.sample` steps any others.
        support: as for `marginalize`, like `memory_budget`, `mesh` and `executor`.
        **options: those of `pm.sample`. Each does what it does there, or is refused before sampling starts.
            Where they need more than nutpie on the JAX density, `pm.sample` runs on the marginal model.

    Returns:
        A trace like that of `pm.sample`. Each variable of its `posterior` has the dims `(chain, draw, ...)`.

    Raises:
        IntractableError: if the sum needs more than the memory budget, or a count's posterior has no end.
        SamplingError: PyMC's, if the density or its gradient is not finite at the start.

    Examples:
        >>> import pymc as pm, sumout.pymc
        >>> with pm.Model():
        ...     z = pm.Bernoulli("z", 0.5, shape=3)
        ...     y = pm.Normal("y", pm.Normal("shift") * z, observed=[0.1, 2.3, 1.9])
        ...     trace = sumout.pymc.sample(100, tune=100, chains=2, random_seed=0, quiet=True)
        >>> trace.posterior["z"].shape
        (2, 100, 3)
    """
    model = as_model(model)
    tune, chains = _TUNE if tune is None else tune, _CHAINS if chains is None else chains
    check_counts(draws=draws, tune=tune, chains=chains, cores=options.get("cores"))
    if not model.free_RVs:
        raise pm.exceptions.SamplingError("The model has no unobserved variable to sample.")
    summed = discrete_variables(model, summed_out)
    options = restated(options, model, summed)
    extras = Extras(model, options)
    kept = None
    if var_names is not None:
        kept = [
            x.name for x in variables_named(model, var_names, model.unobserved_RVs, "an unobserved variable")
        ]
    progressbar = False if options.get("quiet") else progressbar
    for_chains, for_states = _generator(random_seed).spawn(2)

    settings = Settings(memory_budget, mesh, executor)
    run = dict(draws=draws, tune=tune, chains=chains, progressbar=progressbar, random_seed=for_chains)
    joint = read_joint(model, summed, support, settings)
    marginal, evaluator, trace, target, seen = _sample_checked(model, joint, kept, run, options)

    wanted = {x.name for x in model.unobserved_RVs} if kept is None else {*kept, *extras.reads}
    lacking = wanted - {x.name for x in marginal.unobserved_RVs}
    posteriors = [name for name in results.POSTERIORS if name in trace.children]
    with _keeping(trace):
        warn_of_gradients(trace, seen, evaluator.summation, target)
        for name, rng in zip(posteriors, for_states.spawn(2), strict=False):
            if lacking and trace[name].sizes["draw"]:
                given = TraceDraws(trace[name].to_dataset(), model)
                trace[name] = Posterior(given, evaluator.summation, bool(progressbar)).drawn(rng, lacking)
        extras.add_to(trace, [rv.name for rv in summed], support, settings, bool(progressbar))
        for name in posteriors:
            if kept is not None:
                trace[name] = trace[name].to_dataset()[[own for own in kept if own in trace[name]]]
            if hasattr(options.get("trace"), "root") and marginal.free_RVs:
                results.add_to_store(options["trace"], name, trace[name].to_dataset())
    return trace


def _sample_checked(
    model: pm.Model, joint: Joint, kept: list[str] | None, run: dict[str, Any], options: dict[str, Any]
) -> tuple[pm.Model, Evaluator, xr.DataTree, Target | None, NonFiniteGradients]:
    """The marginal model, in windows that hold every draw's posterior, and the results of sampling it."""
    evaluators = Evaluators(joint)
    summation, initvals = evaluators.current().summation, options.get("initvals") or {}
    first = initvals[0] if isinstance(initvals, list) else initvals

    def start() -> list[np.ndarray]:
        marginal = marginal_model(model, evaluators)
        target = Target(marginal, first)
        return [
            np.asarray(x)[None]
            for x in parameters_at(marginal, joint, target.as_point(target.initial_position))
        ]

    def within(windows: Named, is_trial: bool) -> tuple[Any, list[np.ndarray]]:
        own = Evaluators(replace(joint, windows=windows)) if windows else evaluators
        marginal, evaluator = marginal_model(model, own), own.current()
        if is_trial:
            short = dict(draws=TRIAL.draws, tune=TRIAL.tune, chains=1, progressbar=False)
            plain = dict(initvals=first, quiet=True, compute_convergence_checks=False)
            plain |= {"nuts": {"max_treedepth": TRIAL.depth}} if marginal.continuous_value_vars else {}
            found = _sample_marginal(marginal, evaluator, [], run | short, plain)
        else:
            found = _sample_marginal(marginal, evaluator, kept, run, options)
        parameters = map(TraceDraws(found[0], model).read, joint.parameters if windows else ())
        return (marginal, evaluator, *found), list(parameters)

    found, windows = sample_within_windows(summation, start, within)
    record_ranges(found[2]["posterior"].attrs, summation.latents, windows)
    return found


def _sample_marginal(
    marginal: pm.Model,
    evaluator: Evaluator,
    kept: list[str] | None,
    run: dict[str, Any],
    options: dict[str, Any],
) -> tuple[xr.DataTree, Target | None, NonFiniteGradients]:
    """The marginal model's trace, and then what `warn_of_gradients` needs to know of the run."""
    # The free variables stay whether they are kept or not, as the summed ones are drawn given them.
    names = [
        x.name for x in marginal.unobserved_RVs if kept is None or x.name in kept or x in marginal.free_RVs
    ]
    rng = run["random_seed"]
    if not marginal.free_RVs:
        refuse_unknown(options)
        if unused := [f"`{name}`" for name in ("step", "trace", "callback") if name in options]:
            warnings.warn(f"Every variable is summed out, so {unused[0]} is not used.", stacklevel=3)
        groups = results.without_positions(run["draws"], run["chains"])
        return results.as_trace(groups, marginal, [], names, rng), None, evaluator.non_finite_gradients
    if marginal.discrete_value_vars or not can_honour(options):
        register_backends()
        trace = pm.sample(model=marginal, var_names=None if kept is None else names, **run, **options)
        return trace, None, evaluator.non_finite_gradients
    target = Target(marginal, options.get("initvals"))
    groups, seen = run_nuts(target, evaluator.summation, options, **run)
    trace = results.as_trace(groups, marginal, target.shapes, names, rng)
    if not options.get("quiet"):
        _log_warnings(trace, marginal, options.get("compute_convergence_checks", True))
    return trace, target, seen


@contextlib.contextmanager
def _keeping(trace: xr.DataTree) -> Iterator[None]:
    """Whatever ends the work after sampling, the draws are not lost."""
    try:
        yield
    except KeyboardInterrupt:
        warnings.warn(
            "Interrupted after sampling, so the trace is not complete. Pass it to `sumout.pymc.recover`.",
            stacklevel=4,
        )
    except Exception as error:
        error.trace = trace  # type: ignore[attr-defined]
        error.add_note("Sampling had finished. The draws are in this error's attribute `trace`.")
        raise


def _generator(random_seed: RandomState) -> np.random.Generator:
    try:
        return get_random_generator(random_seed)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"`random_seed` must be an integer from 0, a list of them or a Generator, not {random_seed!r}."
        ) from error


def _log_warnings(trace: xr.DataTree, marginal: pm.Model, checks_convergence: bool) -> None:
    if (draws := trace["posterior"].sizes["draw"]) < _FEW_DRAWS:
        logging.getLogger("pymc").warning(
            f"Only {draws} draws per chain: too few for reliable r-hat and ESS."
        )
    if checks_convergence:
        log_warnings(run_convergence_checks(trace, marginal))
