"""The discrete variables given a trace of the others: draws, probabilities, modes, and leave-one-out."""

import functools
from typing import Any, TypedDict, Unpack

import numpy as np
import pymc as pm
import xarray as xr
from jax.sharding import Mesh
from pymc.util import RandomState

from sumout._frontend.groups import grouped_by
from sumout._frontend.timeline import filtered_at
from sumout.pymc._at_draws import posterior_of, with_deterministics
from sumout.pymc._draws import with_group
from sumout.pymc._feedback import check_leave_one_out
from sumout.pymc._groups import dims_of, groups_of, observed_named, scores_dataset
from sumout.pymc._joint import Names, Supports, as_model
from sumout.pymc._timeline import require_dim, timeline, warn_of_held


class QueryOptions(TypedDict, total=False):
    support: Supports | None
    memory_budget: float
    mesh: Mesh | None
    executor: str | None
    progressbar: bool


def recover(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None = None,
    random_seed: RandomState = None,
    *,
    var_names: Names | None = None,
    **options: Unpack[QueryOptions],
) -> xr.DataTree:
    """Exact joint draws of the discrete variables, one for each draw of the others.

    Args:
        trace: draws of the other variables, as `pm.sample` returns them for the marginal model.
        model: the original model; by default the one of the enclosing `with` block.
        random_seed: an integer or a NumPy `Generator`.
        var_names: the variables to draw. By default those that the trace lacks, or all if it lacks none.
        **options: `progressbar`; and `support`, `memory_budget`, `mesh` and `executor`, as for `marginalize`.

    Returns:
        A copy of the trace, with those variables and their Deterministics, of the dims `(chain, draw, ...)`.

    Raises:
        ValueError: if the trace does not fit the model, or the model is the marginal one.
        ImpossibleModelError: if no state is possible at some draw.

    Examples:
        >>> import pymc as pm, xarray as xr, sumout.pymc
        >>> with pm.Model() as model:
        ...     seen = pm.Bernoulli("seen", pm.Beta("p", 1, 1) * pm.Bernoulli("z", 0.5), observed=1)
        >>> trace = xr.Dataset({"p": (("chain", "draw"), [[0.4, 0.6]])})
        >>> sumout.pymc.recover(trace, model, progressbar=False)["z"].values
        array([[1, 1]])
    """
    posterior = posterior_of(trace, model, var_names, needed=(), **options)
    return with_group(trace, "posterior", posterior.drawn(random_seed))


def marginals(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None = None,
    *,
    var_names: Names | None = None,
    **options: Unpack[QueryOptions],
) -> xr.Dataset:
    """Each element's exact probabilities at each draw.

    The arguments are those of `recover`, but `var_names` may also name Deterministics with whole values, such
    as a stack, a sum or a count of discrete variables. Those that the trace lacks are always summed out.

    Returns:
        For each variable, probabilities with the dims `(chain, draw, ..., z_state)`, where the last has the
        variable's name and values. Their mean over `chain` and `draw` is the posterior probability.

    Raises:
        ValueError: if a Deterministic has other values, or reads no discrete variable.
        IntractableError: if one couples too many of them.
        ImpossibleModelError: if no state is possible at some draw.

    Examples:
        >>> import pymc as pm, xarray as xr, sumout.pymc
        >>> with pm.Model() as model:
        ...     total = pm.Deterministic("total", pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=2).sum())
        >>> trace = xr.Dataset({"p": (("chain", "draw"), [[0.5]])})
        >>> sumout.pymc.marginals(trace, model, var_names="total", progressbar=False)["total"].values.round(2)
        array([[[0.25, 0.5 , 0.25]]])
    """
    posterior, shown = with_deterministics(trace, model, var_names, **options)
    at_each = posterior.with_derived(posterior.at_each_draw(), shown)
    states = {name: np.array(at_each.summed.latents[name].values) for name in shown}
    return posterior.draws.as_dataset(at_each.marginals(shown), states)


def mode(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None = None,
    *,
    var_names: Names | None = None,
    **options: Unpack[QueryOptions],
) -> xr.Dataset:
    """The jointly most probable discrete variables at each draw. The arguments are those of `recover`.

    Returns:
        For each variable, its values with the dims `(chain, draw, ...)`.

    Raises:
        ImpossibleModelError: if no state is possible at some draw.

    Examples:
        >>> import pymc as pm, xarray as xr, sumout.pymc
        >>> with pm.Model() as model:
        ...     z = pm.Bernoulli("z", pm.Beta("p", 1, 1))
        >>> trace = xr.Dataset({"p": (("chain", "draw"), [[0.4, 0.6]])})
        >>> sumout.pymc.mode(trace, model, progressbar=False)["z"].values
        array([[0, 1]])
    """
    posterior = posterior_of(trace, model, var_names, **options)
    return posterior.draws.as_dataset(posterior.at_each_draw().mode())


def filtered(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None = None,
    *,
    dim: str,
    var_names: Names | None = None,
    **options: Unpack[QueryOptions],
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


def log_likelihood(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None = None,
    *,
    var_names: Names | None = None,
    summed_out: Names | None = None,
    by: Any = None,
    given_past: str | None = None,
    **options: Unpack[QueryOptions],
) -> xr.DataTree:
    """log p(y_i | the other observations, the draw), with the discrete variables summed out, for `arviz.loo`.

    Args:
        trace: draws of the other variables.
        model: the original model.
        var_names: the observed variables to score; by default all.
        summed_out: the `var_names` of `recover`.
        by: leaves out whole groups. It is a dim, a `pm.Data` or an array with a label for each row or each
            observation, or a dict of those by observed variable.
        given_past: a dim. Each observation is then given only those of earlier steps along it, which it may
            also read, as in an autoregression; `filtered` says how terms get their steps. With `by`, a group
            has the joint score of its observations at each step, added up. So `by` that same dim scores whole
            steps.
        **options: as for `recover`.

    Returns:
        A copy of the trace with the group `log_likelihood`, where each observed variable has the dims
        `(chain, draw, ...)`. With `by` it has one variable, named by the observed ones joined with "+", with
        the dims `(chain, draw, group)`. The last is named after `by`, if that has a name.

    Raises:
        SumoutError: if the model shows that an observation feeds another term, unless it is given the past.
        ValueError: if `by` does not fit an observed variable, or nothing lies along `given_past`.

    Examples:
        >>> import numpy as np, pymc as pm, xarray as xr, sumout.pymc
        >>> with pm.Model(coords={"site": ["a", "b"], "visit": range(3)}) as model:
        ...     chance = pm.Beta("p", 1, 1) * pm.Bernoulli("z", 0.5, dims="site")[:, None]
        ...     seen = pm.Bernoulli("seen", chance, observed=[[1, 0, 1], [0, 0, 0]], dims=("site", "visit"))
        >>> trace = xr.Dataset({"p": (("chain", "draw"), [[0.5]])})
        >>> scored = sumout.pymc.log_likelihood(trace, model, by="site", progressbar=False)
        >>> np.exp(scored["seen"].values).round(4)
        array([[[0.0625, 0.5625]]])
    """
    model = as_model(model)
    labels = grouped_by(
        by, var_names, functools.partial(observed_named, model), lambda x: dims_of(model, model[x])
    )
    observed = list(labels)
    if given_past is None:
        check_leave_one_out(model, observed)
    else:
        require_dim(model, given_past, "given_past")
    posterior = posterior_of(trace, model, summed_out, [model[x] for x in observed], needed=(), **options)
    draws, joint = posterior.draws, posterior.summation.joint
    if given_past is not None and summed_out is None:
        warn_of_held(model, joint)
    at_each = posterior.at_each_draw()
    scorer = at_each if given_past is None else timeline(model, joint, at_each, given_past, observed)
    if by is None:
        return with_group(trace, "log_likelihood", draws.as_dataset(scorer.scores(observed)))
    groups = groups_of(model, labels, at_each.term_shapes(observed))
    scores = scorer.scores(observed, groups)[groups.name]
    return with_group(trace, "log_likelihood", scores_dataset(draws, list(labels.values()), groups, scores))
