"""`sample`: sum the discrete sites out, run NUTS on the rest, and draw them again."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, init_to_uniform
from numpyro.util import fori_collect

from sumout import dtypes
from sumout._frontend.batches import map_draws
from sumout._frontend.sampling import TRIAL, Named, sample_within_windows
from sumout._frontend.supports import Supports
from sumout.numpyro._draws import SiteDraws
from sumout.numpyro._handlers import FullData, ModelCall
from sumout.numpyro._model import MarginalModel, as_marginal
from sumout.numpyro._tracing import survey


def sample(
    model: Callable[..., Any],
    key: Array,
    *args: Any,
    num_warmup: int = 1000,
    num_samples: int = 1000,
    num_chains: int = 4,
    support: Supports | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Array]:
    """Run NumPyro's NUTS on the marginal model, and then `recover`. Divergences give a warning.

    Args:
        model: the original model, or what `marginalize` made of it, whose options then apply.
        key: a JAX random key.
        *args: the model's arguments, with `**kwargs`.
        num_warmup: the steps of adaptation in each chain.
        num_samples: the draws of each chain.
        num_chains: they run side by side if JAX has that many devices, or with no progress bar or mesh.
        support: as for `marginalize`.
        progress_bar: whether to show one.

    Returns:
        The draws of each latent and deterministic site, of shape `(num_chains, num_samples, ...)`.

    Raises:
        IntractableError: if the sum needs more than the memory budget, or a count's posterior has no end.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist, sumout.numpyro
        >>> def model(y):
        ...     z = numpyro.sample("z", dist.Bernoulli(0.5).expand([3]))
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("shift", dist.Normal()) * z), obs=y)
        >>> options = dict(num_warmup=100, num_samples=100, num_chains=1, progress_bar=False)
        >>> sumout.numpyro.sample(model, jax.random.key(0), np.array([0.1, 2.3, 1.9]), **options)["z"].shape
        (1, 100, 3)
    """
    for_sampler, for_states = jax.random.split(dtypes.require_key(key))
    marginal = as_marginal(model, support)
    marginal = MarginalModel(FullData(marginal.model), marginal.options)

    def start() -> Any:
        # The counts, drawn from their prior, may be impossible.
        with warnings.catch_warnings(action="ignore"):
            first = handlers.substitute(handlers.seed(marginal.model, key), substitute_fn=init_to_uniform)
            sites = handlers.trace(first).get_trace(*call.args, **call.kwargs)
        point = {name: sites[name]["value"] for name in required}
        return SiteDraws(marginal, point, args, kwargs, False, needed=()).parameters()

    def run(windows: Named, is_trial: bool) -> tuple[tuple[int, SiteDraws], Any]:
        settled = (
            MarginalModel(marginal.model, marginal.options._replace(windows=windows)) if windows else marginal
        )
        kernel = NUTS(settled, max_tree_depth=TRIAL.depth) if is_trial else NUTS(settled)
        tune, shape = (TRIAL.tune, (1, TRIAL.draws)) if is_trial else (num_warmup, (num_chains, num_samples))
        samples, diverging = _chains(kernel, for_sampler, call, tune, shape, progress_bar and not is_trial)
        draws = SiteDraws(settled, samples, args, kwargs, progress_bar, shape, needed=())
        return (int(diverging.sum()), draws), draws.parameters()

    call, inputs = survey(ModelCall(marginal.model, args, kwargs))
    required = {name: own for name, own in inputs.items() if own.is_required}
    (divergences, draws), _ = sample_within_windows(marginal.summed(call, required)[0], start, run)
    if divergences:
        warnings.warn(
            f"{divergences} steps diverged, so the draws may miss part of the posterior.", stacklevel=2
        )
    return draws.drawn(for_states)


def _chains(
    kernel: NUTS, key: Array, call: ModelCall, tune: int, shape: tuple[int, int], progress_bar: bool
) -> tuple[dict[str, Array], Array]:
    """The samples, with the leading axes `shape`, of chains and draws; and which of them diverged."""
    chains, draws = shape
    has_devices = jax.local_device_count() >= chains
    # Threads that share the devices of a mesh could each wait for the other.
    if has_devices or progress_bar or kernel.model.options.settings.mesh is not None:
        mcmc = MCMC(
            kernel,
            num_warmup=tune,
            num_samples=draws,
            num_chains=chains,
            chain_method="parallel" if has_devices else "sequential",
            progress_bar=progress_bar,
        )
        mcmc.run(key, *call.args, **call.kwargs)
        return mcmc.get_samples(group_by_chain=True), mcmc.get_extra_fields()["diverging"]

    # Without a bar, `MCMC` would compile its loop again for each chain, and use one core.
    def chain(start: Any) -> Any:
        def step(state: Any) -> Any:
            return kernel.sample(state, call.args, call.kwargs)

        def kept(state: Any) -> Any:
            return kernel.postprocess_fn(call.args, call.kwargs)(state.z), state.diverging

        return fori_collect(tune, tune + draws, step, start, transform=kept, progbar=False)

    starts = [kernel.init(x, tune, None, call.args, call.kwargs) for x in jax.random.split(key, chains)]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *starts)
    return jax.tree.map(jnp.asarray, map_draws(chain, stacked, vectorized=False))
