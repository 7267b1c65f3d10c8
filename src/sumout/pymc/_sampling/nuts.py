"""Run nutpie's NUTS on a `Target`."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import nutpie
import xarray as xr
from arviz_base import make_attrs
from nutpie.compiled_pyfunc import from_pyfunc
from pymc.exceptions import SamplingError
from pymc.progress_bar import NutpieProgressBarManager

from sumout.pymc._evaluator import NonFiniteGradients, value_and_gradient
from sumout.pymc._sampling.diagnosis import why_not_finite
from sumout.pymc._sampling.target import Target
from sumout.pymc._summation import Summation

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


class Callback:
    """The value and gradient for nutpie, through Python. Chains take JAX's devices in turn."""

    def __init__(self, target: Target, summation: Summation, seen: NonFiniteGradients) -> None:
        self._size, self._seen = target.size, seen
        self._compiled = value_and_gradient(target.log_density, summation.joint.mesh)
        by_device = jax.local_device_count() > 1 and summation.joint.mesh is None
        self._devices = itertools.cycle(jax.local_devices()) if by_device else None

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        result = self._compiled(position)
        self._seen.note(position, result)
        return float(result[0]), result[1:]

    def _for_chain(self) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        if self._devices is None:
            return self
        device = next(self._devices)

        def on_device(position: np.ndarray) -> tuple[float, np.ndarray]:
            with jax.default_device(device):
                return self(position)

        return on_device

    def for_nutpie(self, start: Callable[[int], np.ndarray]) -> Any:
        return from_pyfunc(
            self._size,
            self._for_chain,
            lambda *seeds_and_chain: lambda position: {"position": position},
            [np.dtype(float)],
            [(self._size,)],
            ["position"],
            make_initial_point_fn=start,
        )


def _starts(target: Target, summation: Summation, evaluate: Callback) -> Callable[[int], np.ndarray]:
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
    summation: Summation,
    seen: NonFiniteGradients,
    options: Mapping[str, Any],
    *,
    draws: int,
    tune: int,
    chains: int,
    progressbar: Any,
    random_seed: np.random.Generator,
) -> dict[str, xr.Dataset]:
    """The groups of a trace, in which the posterior has one variable, `position`."""
    settings = {
        "maxdepth" if name == "max_treedepth" else name: x for name, x in options.get("nuts", {}).items()
    }
    keeps_warmup = not options.get("discard_tuned_samples", True)
    evaluate = Callback(target, summation, seen)
    compiled = evaluate.for_nutpie(_starts(target, summation, evaluate))
    started = time.perf_counter()
    with NutpieProgressBarManager(chains, draws, progressbar, options.get("progressbar_theme")) as progress:
        raw = nutpie.sample(
            compiled,
            draws=draws,
            tune=max(tune, 1),
            chains=chains,
            cores=options.get("cores"),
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
    seen.typical_value = float(groups["sample_stats"]["logp"].min())
    return groups
