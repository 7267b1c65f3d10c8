"""A model's summed variables, and the Deterministics that read them, at each draw of a trace."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import xarray as xr
from pymc.logprob.utils import replace_rvs_by_values
from pymc.util import RandomState, get_random_generator
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs

from sumout._frontend.derived import Compute, with_derived
from sumout._frontend.posterior import AtEachDraw, Results
from sumout._frontend.terms import Arrays, Settings
from sumout._frontend.windows import covering
from sumout.errors import SumoutError, TracedStructureError
from sumout.pymc._draws import TraceDraws, computed, generators_in, mismatch, other_labels
from sumout.pymc._graphs import as_plain, listed, plain_graph, readers
from sumout.pymc._joint import (
    Names,
    Supports,
    as_model,
    discrete_variables,
    read_joint,
    sum_in,
    variables_named,
)
from sumout.pymc._recorded import recorded_ranges
from sumout.pymc._rows import require_rows
from sumout.pymc._summation import SummedJoint
from sumout.pytensor import jaxify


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
        posterior = posterior_of(trace, model, None, **options)
        return posterior, list(posterior.summation.latents)
    drawn = TraceDraws(trace, model).posterior
    read = set(ancestors(named, blockers=model.basic_RVs))
    lacking = [rv for rv in discrete if rv.name not in drawn]
    is_all = not lacking and (sums_all or not set(named).isdisjoint(derived))
    summed = [rv for rv in discrete if is_all or rv in read or rv in lacking]
    return posterior_of(trace, model, summed, needed=read, **options), [x.name for x in named]


def posterior_of(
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
    """Of the named variables; by default of those that the trace lacks, or of all if it lacks none.

    `also` and `needed` are as for `read_joint`.
    """
    model = as_model(model)
    draws, summed = TraceDraws(trace, model), discrete_variables(model, names)
    if any(map(sum_in, model.potentials)) and (also or not summed):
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
    summation = SummedJoint.of_current_data(joint)
    require_rows(summation)
    return Posterior(draws, summation, progressbar)


@dataclass(frozen=True)
class Posterior:
    """The summed variables at each of the draws."""

    draws: TraceDraws
    summation: SummedJoint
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

    def _named(self, names: Collection[str], key: jax.Array, rng: np.random.Generator) -> Results:
        draws, summed = self.draws, self.summation.latents
        inputs, outputs = _deterministics(draws.model, summed, names, self.summation.joint.barren)
        given = {x.name: draws.read(x.name) for x in inputs if x.name not in summed}
        if not set(summed) <= set(names) and not generators_in(outputs.values()):
            # The Deterministics are computed draw by draw, so that no other state is ever stored.
            with contextlib.suppress(TracedStructureError):
                compute = _as_function(inputs, outputs)

                def keep(z: Arrays, index: jax.Array) -> Arrays:
                    z = z | compute(z, {name: jnp.asarray(x)[index] for name, x in given.items()})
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
        given = {x.name: self.draws.read(x.name) for x in inputs if x.name not in self.summation.latents}
        return with_derived(at_each, _as_function(inputs, outputs), given)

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


def _as_function(inputs: Sequence[Variable], outputs: Mapping[str, Variable]) -> Compute:
    function = jaxify(inputs, list(outputs.values()))
    return lambda z, given: dict(zip(outputs, function(*((z | given)[x.name] for x in inputs)), strict=True))
