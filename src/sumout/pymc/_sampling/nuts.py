"""Run nutpie's NUTS on a `Target`."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import nutpie
import xarray as xr
from arviz_base import make_attrs
from pymc.exceptions import SamplingError
from pymc.progress_bar import NutpieProgressBarManager

from sumout._frontend.batches import available_cores
from sumout.pymc._evaluator import NonFiniteGradients
from sumout.pymc._sampling.diagnosis import why_not_finite
from sumout.pymc._sampling.gradients import Callback, Relay, Start, gradients_of
from sumout.pymc._sampling.target import Target
from sumout.pymc._summation import SummedJoint

_OPTIONS = {
    "compute_convergence_checks",
    "cores",
    "discard_tuned_samples",
    "initvals",
    "nuts",
    "nuts_sampler",
    "progressbar_theme",
    "quiet",
}
# These say how nutpie is to compile a PyMC model or store its variables, so they are for `pm.sample`.
_FOR_PYMC_MODELS = {"backend", "gradient_backend", "transform_adapt", "zarr_store"}
# nutpie's statistics that PyMC's own sampler, and so its warnings, know by another name.
_PYMC_NAMES = {
    "logp": "lp",
    "depth": "tree_depth",
    "mean_tree_accept": "acceptance_rate",
    "maxdepth_reached": "reached_max_treedepth",
}


def can_honour(options: Mapping[str, Any]) -> bool:
    """Whether `run_nuts` does what these options of `pm.sample` ask for."""
    nuts = options.get("nuts", {})
    return (
        options.keys() <= _OPTIONS
        and options.get("nuts_sampler", "nutpie") == "nutpie"
        and isinstance(options.get("initvals", {}), dict)
        and _FOR_PYMC_MODELS.isdisjoint(nuts)
        and nuts.get("adaptation") != "flow"
    )


def _starts(target: Target, summation: SummedJoint, evaluate: Relay | Callback) -> Start:
    """A function from a seed to a position with a finite value and gradient, jittered if one is found."""

    def first_finite(positions: Iterable[np.ndarray]) -> np.ndarray | None:
        return next((x for x in positions if np.isfinite(np.append(*evaluate(x))).all()), None)

    # One is found here, where an error comes as itself and not through nutpie's threads.
    fallback = first_finite(target.jittered_positions(0))
    if fallback is None and (fallback := first_finite([target.initial_position])) is None:
        reason = why_not_finite(target, summation, target.initial_position)
        raise SamplingError(
            f"Sampling cannot start: at the initial point, {reason}. "
            "Check that term's parameters, and the data against its support, or pass `initvals`."
        )
    return lambda seed: (
        fallback if (found := first_finite(target.jittered_positions(seed))) is None else found
    )


def run_nuts(
    target: Target,
    summation: SummedJoint,
    options: Mapping[str, Any],
    *,
    draws: int,
    tune: int,
    chains: int,
    progressbar: Any,
    random_seed: np.random.Generator,
) -> tuple[dict[str, xr.Dataset], NonFiniteGradients]:
    """The groups of a trace, in which the posterior has one variable, `position`, and what the chains met."""
    settings = {
        "maxdepth" if name == "max_treedepth" else name: x for name, x in options.get("nuts", {}).items()
    }
    keeps_warmup = not options.get("discard_tuned_samples", True)
    cores = min(options.get("cores") or available_cores(), chains)
    progress = NutpieProgressBarManager(chains, draws, progressbar, options.get("progressbar_theme"))
    with gradients_of(target.log_density, target.size, cores, summation.joint.mesh) as evaluate:
        compiled = evaluate.for_nutpie(_starts(target, summation, evaluate))
        started = time.perf_counter()
        with progress:
            raw = nutpie.sample(
                compiled,
                draws=draws,
                tune=max(tune, 1),
                chains=chains,
                cores=cores,
                seed=int(random_seed.integers(2**63)),
                save_warmup=keeps_warmup,
                progress_bar=False,
                progress_callback=progress.update if progressbar else None,
                **settings,
            )
    attrs = make_attrs({"sampling_time": time.perf_counter() - started, "tuning_steps": tune}, nutpie)
    groups = {}
    for prefix in ["", "warmup_"] if keeps_warmup else [""]:
        positions, statistics = (raw[prefix + name].to_dataset() for name in ("posterior", "sample_stats"))
        # After Ctrl-C the chains have different lengths, and nutpie pads them with NaN.
        positions = positions.dropna("draw")
        if not (prefix or positions.sizes["draw"]):
            raise KeyboardInterrupt("Sampling was interrupted before every chain had a draw.")
        statistics = statistics.sel(draw=positions["draw"])
        renamed = {new: statistics[old] for old, new in _PYMC_NAMES.items() if old in statistics}
        groups[prefix + "posterior"] = positions.drop_attrs().assign_attrs(attrs)
        groups[prefix + "sample_stats"] = statistics.assign(renamed)
    evaluate.non_finite.typical_value = float(groups["sample_stats"]["logp"].min())
    return groups, evaluate.non_finite
