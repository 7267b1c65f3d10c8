"""Where a NumPyro model's sites lie along its scan."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import along
from sumout._frontend.posterior import AtEachDraw
from sumout._frontend.timeline import Timeline
from sumout._marginal.so_far import Evidence
from sumout.numpyro._barren import TERM
from sumout.numpyro._first_steps import STEPS
from sumout.numpyro._handlers import Message, ModelCall, Visitor, run_apart
from sumout.numpyro._summed import SummedModel
from sumout.numpyro._tracing import TracedModel


def timeline(
    call: ModelCall, model: SummedModel, draws: AtEachDraw, observed: Sequence[str] = ()
) -> Timeline:
    """Of the summed sites, the terms that read them, and those of the `observed` sites."""
    summed, traced, evidence, unread = draws.summed, model.traced, {}, []
    rows = _steps_of_rows(call, traced)
    names = [name for name in summed.coupled_and(observed) if name not in summed.latents]
    if rows.keys().isdisjoint([*summed.latents, *names]):
        raise ValueError(
            "The steps are those of `numpyro.contrib.control_flow.scan`, but neither the discrete sites nor "
            "the observations are in one. Write the loop over time as a scan."
        )
    for name, shape in draws.term_shapes(names).items():
        site, others = traced.sites[name], [other for other in traced.sites if other != name]
        if name in model.barren or not (
            site.is_observed or name in traced.reads(traced.fields(others, TERM))
        ):
            unread.append(name)
            continue
        if name in rows or not site.is_factor:
            steps = _spread(rows[name], shape) if name in rows else None
            evidence[name] = Evidence(
                str(site), steps, site.is_observed and not site.is_factor, site.event_dim > 0
            )
    # A reverse scan takes a site's values in the order of its steps, and stacks its results the other way.
    steps_of = {
        name: _spread(np.sort(rows[name]) if name in traced.sites else rows[name], latent.shape)
        for name, latent in summed.latents.items()
        if name in rows
    }
    return Timeline(draws, steps_of, evidence, unread)


def _spread(steps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(along(steps, 0, len(shape)), shape)


def _steps_of_rows(call: ModelCall, traced: TracedModel) -> dict[str, np.ndarray]:
    """For each site of a scan, the step at which each of its rows arose."""
    found: dict[str, np.ndarray] = {}

    def visit(name: str, msg: Message) -> Any:
        is_latent = msg["type"] == "sample" and not msg["is_observed"] and name in traced.kinds
        return jnp.zeros_like(traced.kinds[name]) if is_latent else None

    def run() -> None:
        trace = run_apart(call, jax.random.key(0), Visitor(visit))
        found.update(
            {name: np.concatenate(site[STEPS]).astype(int) for name, site in trace.items() if STEPS in site}
        )

    jax.eval_shape(run)
    return found
