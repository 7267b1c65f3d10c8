"""Run nutpie's NUTS on the JAX density of a marginal model."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset, make_attrs
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pymc.exceptions import SamplingError
from pymc.initial_point import PointType as Point
from pymc.initial_point import StartDict, make_initial_point_fn
from pymc.progress_bar import NutpieProgressBarManager
from pymc.pytensorf import find_rng_nodes

from sumout._base.extras import needs_extra
from sumout.errors import SumoutError
from sumout.pymc._draws import Draws, computed
from sumout.pymc._evaluator import join, split, value_and_gradient
from sumout.pymc._graphs import ON_HOST, as_plain, described, listed, plain_graph
from sumout.pymc._model import parameters_at
from sumout.pymc._op import Evaluators, holds_sum
from sumout.pytensor._jaxify import trace_graph
from sumout.pytensor._rewrites import STANDALONE

NUTS_OPTIONS = frozenset(
    {
        "target_accept",
        "nuts",
        "cores",
        "initvals",
        "quiet",
        "discard_tuned_samples",
        "compute_convergence_checks",
    }
)
_JITTERED_STARTS = 20
# nutpie's statistics that PyMC's own sampler, and so its warnings, know by another name.
_PYMC_NAMES = {
    "logp": "lp",
    "depth": "tree_depth",
    "mean_tree_accept": "acceptance_rate",
    "maxdepth_reached": "reached_max_treedepth",
}


class Target:
    """The log density and its gradient, on one vector of transformed values."""

    def __init__(self, marginal: pm.Model, evaluators: Evaluators, initvals: StartDict | None) -> None:
        self._marginal, self._evaluators, self._lock = marginal, evaluators, threading.Lock()
        self._jittered, self._plain = (
            make_initial_point_fn(model=marginal, overrides=initvals, jitter_rvs=jittered)
            for jittered in (set(marginal.free_RVs), None)
        )
        self.shapes = [x.shape for x in self._plain(0).values()]
        logp = marginal.logp()
        if find_rng_nodes([logp]):
            raise SumoutError(
                "NUTS needs the exact density, but this model uses a minibatch. Observe all the data."
            )
        rewrites = STANDALONE
        if not marginal.check_bounds:
            rewrites = rewrites.excluding("local_check_parameter_to_ninf_switch").including(
                "local_remove_check_parameter"
            )
        inputs, (output,) = plain_graph(marginal.value_vars, [logp])
        function = trace_graph(inputs, output, rewrites=rewrites)
        self._compiled = value_and_gradient(
            lambda flat: function(*split(flat, self.shapes)), evaluators.joint.mesh
        )
        self.fallback = self._first_start()  # Here an error comes as itself, not through nutpie's threads.

    def __call__(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        result = self._compiled(flat)
        return float(result[0]), result[1:]

    def on_device(self, device: Any) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        def call(flat: np.ndarray) -> tuple[float, np.ndarray]:
            with jax.default_device(device):
                return self(flat)

        return call

    def _finite_start(self, makers: Iterable[Callable[[int], Point]], seed: int) -> np.ndarray | None:
        rng = np.random.default_rng(seed)
        for make in makers:
            with self._lock:
                flat = join(list(make(int(rng.integers(2**30))).values()))
            if np.isfinite(join(self(flat))).all():
                return flat
        return None

    def start(self, seed: int) -> np.ndarray:
        """A point with a finite density and gradient, jittered if such a one is found."""
        found = self._finite_start([self._jittered] * _JITTERED_STARTS, seed)
        return self.fallback if found is None else found

    def _first_start(self) -> np.ndarray:
        found = self._finite_start([self._plain, *[self._jittered] * _JITTERED_STARTS], 0)
        if found is None:
            raise SamplingError(
                f"Sampling cannot start: at the initial point, {self._why_not_finite(self._plain(0))}. "
                "Check the data against that distribution's support, or pass `initvals`."
            )
        return found

    def _why_not_finite(self, point: Point) -> str:
        marginal, joint = self._marginal, self._evaluators.joint
        own = [x for x in marginal.potentials if not holds_sum(x)]
        own = [*marginal.basic_RVs, *own]
        totals = [as_plain(x).sum() for x in marginal.logp(own, sum=False)]
        function = marginal.compile_fn(
            totals, inputs=marginal.value_vars, mode=ON_HOST, on_unused_input="ignore"
        )
        with np.errstate(all="ignore"):
            for variable, total in zip(own, function(point), strict=True):
                if not np.isfinite(total):
                    return f"{described(variable)} has log density {total}"
        summation = self._evaluators.current().summation
        if reason := summation.why_not_finite(parameters_at(marginal, joint, point)):
            return reason
        slopes = zip(marginal.free_RVs, split(self(join(list(point.values())))[1], self.shapes), strict=True)
        places = [described(rv) for rv, slope in slopes if not np.isfinite(slope).all()]
        return f"the gradient in {listed(places)} is not finite"


def _data_groups(model: pm.Model) -> dict[str, xr.Dataset]:
    coords, dims = coords_and_dims_for_inferencedata(model)
    groups = {"observed_data": find_observations(model), "constant_data": find_constants(model)}
    return {
        name: dict_to_dataset(data, inference_library=pm, coords=coords, dims=dims, sample_dims=[])
        for name, data in groups.items()
        if data
    }


def run_nuts(
    marginal: pm.Model,
    evaluators: Evaluators,
    *,
    draws: int,
    tune: int,
    chains: int,
    progressbar: bool,
    random_seed: np.random.Generator,
    target_accept: float | None = None,
    nuts: dict[str, Any] | None = None,
    cores: int | None = None,
    initvals: StartDict | None = None,
    discard_tuned_samples: bool = True,
) -> xr.DataTree:
    with needs_extra("pymc"):
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc

    settings = {"maxdepth" if name == "max_treedepth" else name: x for name, x in (nuts or {}).items()}
    if target_accept is not None:
        settings["target_accept"] = target_accept
    if not 0 < settings.get("target_accept", 0.8) < 1:
        raise ValueError(f"`target_accept` must be between 0 and 1, not {settings['target_accept']}.")
    target = Target(marginal, evaluators, initvals)
    size = len(target.fallback)
    devices = itertools.cycle(jax.local_devices()[:chains])  # nutpie asks for one function for each chain
    by_device = jax.local_device_count() > 1 and evaluators.joint.mesh is None
    compiled = from_pyfunc(
        size,
        lambda: target.on_device(next(devices)) if by_device else target,
        lambda *seeds_and_chain: lambda flat: {"position": flat},
        [np.dtype(float)],
        [(size,)],
        ["position"],
        make_initial_point_fn=target.start,
    )
    started = time.perf_counter()
    with NutpieProgressBarManager(chains=chains, draws=draws, progressbar=progressbar) as progress:
        raw = nutpie.sample(
            compiled,
            draws=draws,
            tune=max(tune, 1),
            chains=chains,
            cores=cores,
            seed=int(random_seed.integers(2**63)),
            save_warmup=not discard_tuned_samples,
            progress_bar=False,
            progress_callback=progress.update,
            **settings,
        )
    attrs = make_attrs({"sampling_time": time.perf_counter() - started, "tuning_steps": tune}, nutpie)
    groups = _data_groups(marginal)
    for prefix in [""] if discard_tuned_samples else ["", "warmup_"]:
        positions, stats = (raw[prefix + name].to_dataset() for name in ("posterior", "sample_stats"))
        # After Ctrl-C the chains have different lengths, and nutpie pads them with NaN.
        positions = positions.dropna("draw")
        if not (prefix or positions.sizes["draw"]):
            raise KeyboardInterrupt("Sampling was interrupted before every chain had a draw.")
        stats = stats.sel(draw=positions["draw"])
        groups[prefix + "posterior"] = _posterior(marginal, positions, target.shapes).assign_attrs(attrs)
        groups[prefix + "sample_stats"] = stats.assign({new: stats[old] for old, new in _PYMC_NAMES.items()})
    return xr.DataTree.from_dict(dict(sorted(groups.items(), key=lambda item: item[0].endswith("_data"))))


def without_sampling(marginal: pm.Model, draws: int, chains: int) -> xr.DataTree:
    """The trace of a model that has no variable left."""
    positions = xr.Dataset(
        {"position": (("chain", "draw", "none"), np.zeros((chains, draws, 0)))},
        {"chain": np.arange(chains), "draw": np.arange(draws)},
    )
    posterior = _posterior(marginal, positions, []).assign_coords(positions.coords)
    return xr.DataTree.from_dict({"posterior": posterior, **_data_groups(marginal)})


def _posterior(marginal: pm.Model, positions: xr.Dataset, shapes: list[tuple[int, ...]]) -> xr.Dataset:
    """The model's own variables and Deterministics, from the sampler's vectors."""
    draws = Draws(positions, marginal)
    flat = positions["position"].values.reshape(draws.count, positions["position"].shape[-1])
    columns = split(np.arange(flat.shape[1]), shapes)
    values = [flat[:, own].astype(x.type.dtype) for own, x in zip(columns, marginal.value_vars, strict=True)]
    outputs = marginal.replace_rvs_by_values(marginal.unobserved_RVs)
    results = computed(marginal.value_vars, outputs, values, draws.count)
    return draws.as_dataset(
        {x.name: result for x, result in zip(marginal.unobserved_RVs, results, strict=True)}
    )
