"""`sample`: sum the discrete sites out, run NUTS on the rest, and draw them again."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, init_to_uniform

from sumout import dtypes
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
        num_chains: they run side by side if JAX has that many devices, and otherwise in turn.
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

    def run(windows: Named, is_trial: bool) -> tuple[tuple[MCMC, SiteDraws], Any]:
        settled = (
            MarginalModel(marginal.model, marginal.options._replace(windows=windows)) if windows else marginal
        )
        shape = (1, TRIAL.draws) if is_trial else (num_chains, num_samples)
        mcmc = MCMC(
            NUTS(settled, max_tree_depth=TRIAL.depth) if is_trial else NUTS(settled),
            num_warmup=TRIAL.tune if is_trial else num_warmup,
            num_samples=shape[1],
            num_chains=shape[0],
            chain_method="parallel" if jax.local_device_count() >= shape[0] else "sequential",
            progress_bar=progress_bar and not is_trial,
        )
        mcmc.run(for_sampler, *args, **kwargs)
        draws = SiteDraws(
            settled, mcmc.get_samples(group_by_chain=True), args, kwargs, progress_bar, shape, needed=()
        )
        return (mcmc, draws), draws.parameters()

    call, inputs = survey(ModelCall(marginal.model, args, kwargs))
    required = {name: own for name, own in inputs.items() if own.is_required}
    (mcmc, draws), _ = sample_within_windows(marginal.summed(call, required)[0], start, run)
    if divergences := int(mcmc.get_extra_fields()["diverging"].sum()):
        warnings.warn(
            f"{divergences} steps diverged, so the draws may miss part of the posterior.", stacklevel=2
        )
    return draws.drawn(for_states)
