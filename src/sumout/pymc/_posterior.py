"""The discrete variables given a trace of the others: draws, probabilities, modes, and leave-one-out."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import xarray as xr
from jax.sharding import Mesh
from pymc.logprob.utils import replace_rvs_by_values
from pymc.util import RandomState, get_random_generator
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs

from sumout._frontend.derived import with_derived
from sumout._frontend.posterior import AtEachDraw, Results
from sumout._frontend.terms import Arrays, Settings
from sumout._frontend.windows import covering
from sumout.errors import SumoutError, TracedStructureError
from sumout.pymc._draws import Draws, computed, generators_in, mismatch, other_labels, with_group
from sumout.pymc._feedback import check_leave_one_out
from sumout.pymc._graphs import as_plain, listed, plain_graph, readers
from sumout.pymc._groups import grouped_by, groups_of, scores_dataset
from sumout.pymc._joint import Names, Supports, as_model, discrete_variables, read_joint, variables_named
from sumout.pymc._op import holds_sum
from sumout.pymc._recorded import recorded_ranges
from sumout.pymc._rows import require_rows
from sumout.pymc._summation import Summation
from sumout.pymc._timeline import require_dim, timeline, warn_of_held
from sumout.pytensor import jaxify


class Options(TypedDict, total=False):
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
    **options: Unpack[Options],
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
    posterior = _posterior(trace, model, var_names, needed=(), **options)
    return with_group(trace, "posterior", posterior.drawn(random_seed))


def marginals(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None = None,
    *,
    var_names: Names | None = None,
    **options: Unpack[Options],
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
    return posterior.marginals(shown)


def mode(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None = None,
    *,
    var_names: Names | None = None,
    **options: Unpack[Options],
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
    return _posterior(trace, model, var_names, **options).mode()


def log_likelihood(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None = None,
    *,
    var_names: Names | None = None,
    summed_out: Names | None = None,
    by: Any = None,
    given_past: str | None = None,
    **options: Unpack[Options],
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
    labels = None if by is None else grouped_by(model, by, var_names)
    names = var_names if labels is None else list(labels)
    if given_past is None:
        observed = left_out(model, names)
    else:
        require_dim(model, given_past, "given_past")
        observed = _observed(model, names)
    posterior = _posterior(trace, model, summed_out, observed, needed=(), **options)
    if given_past is not None and summed_out is None:
        warn_of_held(model, posterior.summation.joint)
    found = posterior.scores(observed, labels, given_past)
    return with_group(trace, "log_likelihood", found)


def left_out(model: pm.Model, names: Names | None) -> list[Variable]:
    """The observed variables of these names, if each observation can be left out."""
    check_leave_one_out(model, observed := _observed(model, names))
    return observed


def _observed(model: pm.Model, names: Names | None) -> list[Variable]:
    every = list(model.observed_RVs)
    return every if names is None else variables_named(model, names, every, "an observed variable")


def with_deterministics(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None,
    names: Names | None,
    /,
    sums_all: bool = False,
    **options: Any,
) -> tuple["Posterior", list[str]]:
    """The posterior of variables among which there may be Deterministics, and their names.

    Those that the trace lacks are summed out too. If it lacks none, `sums_all` or a Deterministic takes all.
    """
    model = as_model(model)
    discrete = discrete_variables(model)
    reading = readers(model.deterministics, discrete, opaque=set(model.basic_RVs))
    # The name of a variable with missing values stands for those, though it is also a Deterministic's.
    derived = [x for x in model.deterministics if x in reading and f"{x.name}_unobserved" not in model]
    kind = "a discrete, unobserved variable, or a Deterministic that reads one, among those"
    named = None if names is None else variables_named(model, names, discrete + derived, kind)
    if named is None:
        posterior = _posterior(trace, model, None, **options)
        return posterior, list(posterior.summation.latents)
    drawn = Draws(trace, model).posterior
    read = set(ancestors(named, blockers=model.basic_RVs))
    lacking = [rv for rv in discrete if rv.name not in drawn]
    is_all = not lacking and (sums_all or not set(named).isdisjoint(derived))
    summed = [rv for rv in discrete if is_all or rv in read or rv in lacking]
    return _posterior(trace, model, summed, needed=read, **options), [x.name for x in named]


def _posterior(
    trace: xr.DataTree | xr.Dataset,
    model: pm.Model | None,
    names: Names | None,
    also: Sequence[Variable] = (),
    /,
    *,
    needed: Collection[Variable] | None = None,
    support: Supports | None = None,
    progressbar: bool = True,
    **settings: Any,
) -> "Posterior":
    model = as_model(model)
    draws, summed = Draws(trace, model), discrete_variables(model, names)
    if any(map(holds_sum, model.potentials)) and (also or not summed):
        raise ValueError(
            "This is the marginal model. Pass the original one, with its discrete variables, as `model`."
        )
    if names is None:
        summed = [rv for rv in summed if rv.name not in draws.posterior] or summed
    if support is None:
        recorded = recorded_ranges(draws.posterior.attrs, given=True)
        support = {rv.name: recorded[rv.name] for rv in summed if rv.name in recorded}
    joint = read_joint(model, summed, support, Settings(**settings), also, needed)
    if joint.minibatch and joint.minibatch.arrays:
        raise SumoutError(
            "The discrete variables of this model belong to a random minibatch, and so to no rows of the "
            "data. Build the model again with all the rows observed, and pass that one with the same trace."
        )
    summation = Summation.of_current_data(joint)
    require_rows(summation)
    return Posterior(draws, summation, progressbar)


@dataclass(frozen=True)
class Posterior:
    """The summed variables at each of the draws."""

    draws: Draws
    summation: Summation
    progressbar: bool

    def drawn(self, random_seed: RandomState, names: Collection[str] | None = None) -> xr.Dataset:
        """The posterior group with the discrete variables and their Deterministics, or those in `names`."""
        rng = get_random_generator(random_seed)
        key = jax.random.wrap_key_data(rng.integers(2**32, size=2, dtype=np.uint32), impl="threefry2x32")
        every = self.draws.model.named_vars
        found = self._named(every if names is None else names, key, rng)
        added = self.draws.as_dataset({name: found[name] for name in every if name in found})
        # A dimension that only the replaced variables had may have changed its length with the data.
        kept = self.draws.posterior.drop_vars(list(added.data_vars), errors="ignore")
        unused = set(added.dims) & set(kept.dims) - {dim for x in kept.data_vars.values() for dim in x.dims}
        kept = kept.drop_dims(unused)
        for dim in kept.indexes.keys() & added.indexes.keys():
            if not kept.indexes[dim].equals(added.indexes[dim]):
                stale = [name for name, x in kept.data_vars.items() if dim in x.dims]
                raise mismatch(stale, other_labels(dim, kept.indexes[dim], added.indexes[dim]))
        try:
            return xr.merge([kept, added], join="exact", compat="override", combine_attrs="override")
        except xr.AlignmentError as error:
            raise ValueError(f"The coordinates of the trace are not those of the model: {error}") from error

    def marginals(self, names: Sequence[str]) -> xr.Dataset:
        at_each = self.with_derived(self.at_each_draw(), names)
        states = {name: np.array(at_each.summed.latents[name].values) for name in names}
        return self.draws.as_dataset(at_each.marginals(names), states)

    def mode(self) -> xr.Dataset:
        return self.draws.as_dataset(self.at_each_draw().mode())

    def leave_one_out(self, observed: Sequence[Variable]) -> xr.Dataset:
        return self.draws.as_dataset(self.at_each_draw().leave_one_out([rv.name for rv in observed]))

    def scores(
        self, observed: Sequence[Variable], by: Mapping[Variable, Any] | None, past: str | None
    ) -> xr.Dataset:
        """Of each observation or group, given the others; or given the `past` along that dim."""
        model, at_each, names = self.draws.model, self.at_each_draw(), [rv.name for rv in observed]
        along = None if past is None else timeline(model, self.summation.joint, at_each, past, names)
        if by is None:
            return self.draws.as_dataset(along.scores(names) if along else at_each.leave_one_out(names))
        groups = groups_of(model, by, at_each.term_shapes(names))
        found = along.group_scores(groups) if along else at_each.leave_groups_out(groups)
        return scores_dataset(self.draws, list(by.values()), groups, found)

    def _named(self, names: Collection[str], key: jax.Array, rng: np.random.Generator) -> Results:
        draws, summed = self.draws, self.summation.latents
        inputs, outputs = _deterministics(draws.model, summed, names, self.summation.joint.barren)
        given = {x.name: draws.read(x.name) for x in inputs if x.name not in summed}
        if not set(summed) <= set(names) and not generators_in(outputs.values()):
            # The Deterministics are computed draw by draw, so that no other state is ever stored.
            with contextlib.suppress(TracedStructureError):
                function = jaxify(inputs, list(outputs.values()))

                def keep(z: Arrays, index: jax.Array) -> Arrays:
                    values = z | {name: jnp.asarray(x)[index] for name, x in given.items()}
                    z = z | dict(zip(outputs, function(*(values[x.name] for x in inputs)), strict=True))
                    return {name: x for name, x in z.items() if name in names}

                return self.at_each_draw().sample(key, keep)
        found = self.at_each_draw().sample(key)
        arrays = [(found | given)[x.name] for x in inputs]
        try:
            results = computed(inputs, list(outputs.values()), arrays, draws.count, rng)
        except ValueError as error:
            if barren := self.summation.joint.barren:
                error.add_note(
                    f"This arose in drawing {listed(barren)} given the rest. Look for a parameter that is "
                    "NaN or too large, as where a predictor is missing along with its outcome."
                )
            raise
        found |= zip(outputs, results, strict=True)
        return {name: x for name, x in found.items() if name in names}

    def with_derived(self, at_each: AtEachDraw, names: Collection[str]) -> AtEachDraw:
        """The draws in which the Deterministics among these names are variables too."""
        inputs, outputs = _deterministics(self.draws.model, self.summation.latents, names)
        if not outputs:
            return at_each
        if generators_in(outputs.values()):
            raise ValueError(f"{list(outputs)} draw random numbers that are no variable of the model.")
        function = jaxify(inputs, list(outputs.values()))
        given = {x.name: self.draws.read(x.name) for x in inputs if x.name not in self.summation.latents}

        def compute(z: Arrays, given: Arrays) -> Arrays:
            values = z | given
            return dict(zip(outputs, function(*(values[x.name] for x in inputs)), strict=True))

        return with_derived(at_each, compute, given)

    def at_each_draw(self) -> AtEachDraw:
        draws, summation = self.draws, self.summation
        parameters = list(map(draws.read, summation.joint.parameters, summation.shapes))
        summed = covering(summation, parameters, recorded_ranges(draws.posterior.attrs, given=False))
        return AtEachDraw(summed, parameters, draws.count, draws.place, self.progressbar)


def _deterministics(
    model: pm.Model, summed: Collection[str], names: Collection[str], barren: Collection[str] = ()
) -> tuple[list[Variable], dict[str, Variable]]:
    """The named Deterministics that read summed variables, as a graph of inputs named like free variables.

    The graph draws the `barren` variables, and those that are named are among its outputs.
    """
    gone = [x for x in model.free_RVs if x.name in summed or x.name in barren]
    reading = readers(model.deterministics, gone, opaque=set(model.basic_RVs))
    wanted = [
        x for x in gone + model.deterministics if x in reading and x.name in names and x.name not in summed
    ]
    if not wanted:
        return [], {}
    values = {rv: rv.type(name=rv.name) for rv in model.free_RVs if rv.name not in barren}
    observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    outputs = replace_rvs_by_values(wanted, rvs_to_values=values | observed)
    inputs = [x for x in graph_inputs(outputs) if x in set(values.values())]
    inputs, outputs = plain_graph(inputs, [as_plain(x) for x in outputs])
    return inputs, {x.name: output for x, output in zip(wanted, outputs, strict=True)}
