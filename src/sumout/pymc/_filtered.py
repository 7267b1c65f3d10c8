"""The discrete variables given the observations so far."""

from typing import Unpack

import pymc as pm
import xarray as xr

from sumout._frontend.timeline import filtered_at
from sumout.pymc._joint import Names, as_model
from sumout.pymc._posterior import Options, with_deterministics
from sumout.pymc._timeline import require_dim, timeline, warn_of_held


def filtered(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None = None,
    *,
    dim: str,
    var_names: Names | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Like `marginals`, but each element is given only the observations up to its own place along `dim`.

    The draws of the other variables stay as they are. An observation without the dim counts from the latest
    step of the variables that it reads. A Potential counts at its step if it has the dim, and is otherwise
    part of the prior, which counts whole. Observations may feed later terms, as in an autoregression.

    Args:
        trace: draws of the other variables.
        model: the original model.
        dim: the dim of time, in the order of the model's arrays.
        var_names: the discrete variables to give, or Deterministics with whole values, such as a stack of
            yearly variables. One without the dim, such as a label of all steps, is given every observation.
        **options: as for `recover`.

    Returns:
        For each variable, probabilities with the dims `(chain, draw, ..., z_state)`.

    Raises:
        ValueError: if none of the variables has the dim.
        SumoutError: if nothing is observed step by step, as where one event spans all the steps.

    Examples:
        >>> import pymc as pm, xarray as xr, sumout.pymc
        >>> with pm.Model(coords={"year": [2001, 2002]}) as model:
        ...     z = pm.Bernoulli("z", 0.1 + 0.8 * pm.Bernoulli("good", 0.5), dims="year")
        ...     seen = pm.Bernoulli("seen", z * pm.Beta("p", 1, 1), observed=[0, 1], dims="year")
        >>> trace = xr.Dataset({"p": (("chain", "draw"), [[0.5]])})
        >>> found = sumout.pymc.filtered(trace, model, dim="year", progressbar=False)
        >>> found["z"].values[0, 0, :, 1].round(2)
        array([0.33, 1.  ])
    """
    require_dim(model := as_model(model), dim, "dim")
    posterior, shown = with_deterministics(trace, model, var_names, sums_all=True, **options)
    # Missing values lie along the dim too, but only if they are asked for do they stand for the states.
    wholes = shown if var_names is None else [name.removesuffix("_unobserved") for name in shown]
    if not any(dim in model.named_vars_to_dims.get(name, ()) for name in wholes):
        raise ValueError(
            f"None of {shown!s:.200} has the dim {dim!r}. Give it to them, or stack them along it in a "
            "Deterministic and name that in `var_names`."
        )
    warn_of_held(model, joint := posterior.summation.joint)
    found = filtered_at(
        posterior.at_each_draw(),
        lambda own: timeline(model, joint, posterior.with_derived(own, shown), dim),
        shown,
    )
    return posterior.draws.as_dataset(*found)
