"""The terms of a model's log density that read the variables to be summed out."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable, clone_get_equiv
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.type import RandomType

from sumout._frontend.supports import Supports, read_supports, with_families
from sumout._frontend.terms import Settings
from sumout.errors import SumoutError
from sumout.pymc._barren import without_barren
from sumout.pymc._discreteness import ValueKind, values_of
from sumout.pymc._graphs import (
    as_plain,
    described,
    like,
    listed,
    plain_graph,
    readers,
    select_among_candidates,
)
from sumout.pymc._minibatch import Minibatch, biased, read_minibatch
from sumout.pymc._slices import with_slices_masked
from sumout.pytensor._rewrites import rewrite_for_tracing

type Names = str | Variable | Iterable[str | Variable]

# Enough for PyMC's numerics. The later rewrites tune for speed, which is the core's business.
# A check's condition keeps its axes, which tell what elements of a term it is about.
_REWRITES = RewriteDatabaseQuery(
    include=["lower_xtensor", "canonicalize", "stabilize"],
    exclude=["local_view_op", "local_reduce_broadcastable", "local_careduce_of_dimshuffle"],
)


@dataclass(frozen=True, eq=False)
class Joint:
    """A graph of terms, whose inputs are the `summed` variables, the `parameters` and the `data`.

    It holds no reference to the model, and can be pickled. Parameters are on their own scale, untransformed.
    """

    summed: list[str]
    barren: list[str]
    """The variables that sum to one, and are left out. Each one's term is a guard on its parameters."""
    parameters: list[str]
    data: list[SharedVariable]
    terms: list[str]
    places: dict[str, str]
    """For each term, its name and source line."""
    inputs: list[Variable]
    outputs: list[Variable]
    draws: dict[str, Variable]
    """The graph that draws each summed variable and parameter, which tells shapes and supports."""
    supports: dict[str, Sequence[int]]
    check_bounds: bool
    settings: Settings
    minibatch: Minibatch | None = None
    windows: dict[str, range] | None = None
    """The values of the unbounded variables, if a sampler has settled them."""

    @property
    def mesh(self) -> Any:
        return self.settings.mesh

    def __getstate__(self) -> dict[str, Any]:
        # Devices belong to their process.
        return vars(self) | {"settings": self.settings._replace(mesh=None)}


class JointOp(Op):
    """An Op that sums a `Joint`. Its first inputs are the parameters, and then the data."""

    joint: Joint


def sum_in(potential: Variable) -> Apply | None:
    """The node that sums variables out, if this is the Potential of a marginal model."""
    return next(
        (x.owner for x in ancestors([potential]) if x.owner and isinstance(x.owner.op, JointOp)), None
    )


def variables_named(model: pm.Model, names: Names, among: Sequence[Variable], kind: str) -> list[Variable]:
    """Those of `among` that are named, in the model's order."""
    wanted = set()
    for item in [names] if isinstance(names, str | Variable) else names:
        name = item.name if isinstance(item, Variable) else item
        if not isinstance(name, str):
            raise TypeError(f"Expected the name of a variable, but got {item!r}.")
        imputed = [f"{name}_unobserved", f"{name}_observed"]
        found = [model[own] for own in (name, *imputed) if own in model and model[own] in among]
        if not found:
            choices = listed([repr(x.name) for x in among], 12) or "none"
            raise ValueError(f"{name!r} is not {kind} of the model. It has these: {choices}.")
        wanted.add(found[0])
    return [x for x in among if x in wanted]


def discrete_variables(model: pm.Model, names: Names | None = None) -> list[Variable]:
    parents = set(model.basic_RVs)
    found = [rv for rv in model.free_RVs if values_of(rv, parents) < ValueKind.CONTINUUM]
    return found if names is None else variables_named(model, names, found, "a discrete, unobserved variable")


def as_model(model: pm.Model | None) -> pm.Model:
    model = pm.modelcontext(model)
    if not isinstance(model, pm.model.core.BaseModel):
        raise TypeError(f"`model` must be a PyMC model, not {type(model).__name__}.")
    if model.parent is not None:
        raise ValueError(
            f"The model {model.name!r} is nested in another. Pass the outermost one, `model.root`."
        )
    return model


def _refuse_randomness(variable: Variable, term: Variable) -> None:
    if any(isinstance(x.type, RandomType) for x in graph_inputs([term])):
        raise SumoutError(
            f"The log density of {described(variable)} draws random numbers, so it cannot be summed exactly. "
            "Give each random variable that it reads a name in the model."
        )


def _require_integers(model: pm.Model, summed: Iterable[Variable]) -> None:
    parents = set(model.basic_RVs)
    for rv in summed:
        if values_of(rv, parents) != ValueKind.INTEGERS:
            raise SumoutError(
                f"{described(rv)} is discrete, but its values need not be whole numbers, so it can be "
                "neither summed out nor sampled by NUTS. Give it whole bounds, or draw an integer and "
                "compute it from that in a Deterministic."
            )


def _opened(node: Apply) -> Joint:
    """The `Joint` that a node sums, with new inputs for its states and the node's own for the rest."""
    joint, count = node.op.joint, len(node.op.joint.summed)
    given = [x.type(name=x.name) for x in joint.inputs[:count]] + node.inputs
    copies = clone_get_equiv(
        joint.inputs, joint.outputs, copy_orphans=False, memo=dict(zip(joint.inputs, given, strict=True))
    )
    now = node.inputs[len(joint.parameters) :]
    data = {old: like(old, new) for old, new in zip(joint.data, now, strict=True)}
    draws = graph_replace([joint.draws[name] for name in joint.summed], data, strict=False)
    return replace(
        joint,
        inputs=given[:count],
        outputs=[copies[x] for x in joint.outputs],
        draws=dict(zip(joint.summed, draws, strict=True)),
    )


def _shared(graphs: Iterable[Variable]) -> list[SharedVariable]:
    found = graph_inputs(graphs)
    return [x for x in found if isinstance(x, SharedVariable) and not isinstance(x.type, RandomType)]


def log_densities(model: pm.Model) -> tuple[dict[Variable, Variable], dict[Variable, Variable]]:
    """A new input for each free variable, on its own scale; and each variable's term as a graph of those."""
    values = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
    # Copies, because two variables may observe the same data.
    every = values | {rv: model.rvs_to_values[rv].copy() for rv in model.observed_RVs}
    by_value = conditional_logp(every, warn_rvs=False)
    return values, {rv: by_value[value] for rv, value in every.items()}


def read_joint(
    model: pm.Model,
    summed: list[Variable],
    support: Supports | None,
    settings: Settings,
    also: Sequence[Variable] = (),
    needed: Collection[Variable] | None = (),
) -> Joint:
    """The terms that read the `summed` variables, and those of the variables in `also`.

    The `needed` variables stay in the sum even if they are barren. None stands for all that are bounded.
    """
    _require_integers(model, summed)
    supports = {
        variables_named(model, name, summed, "a summed-out variable")[0].name: values
        for name, values in with_families(read_supports(support), [rv.name for rv in summed]).items()
    }
    values, terms = log_densities(model)
    observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    potentials = replace_rvs_by_values(model.potentials, rvs_to_values=values | observed)
    terms.update(zip(model.potentials, potentials, strict=True))

    reading = readers(list(terms.values()), [values[rv] for rv in summed])
    # A variable that takes only its shape from a summed one cannot do without it either.
    children = readers(model.basic_RVs, summed, opaque=set(model.basic_RVs))
    wanted = {*summed, *also}
    candidates = [rv for rv in summed if rv.name not in supports and rv not in (needed or ())]
    barren, guarded = without_barren(model, terms, values, candidates, supports if needed is None else None)
    summed = [rv for rv in summed if rv not in barren]
    terms = {
        x: as_plain(guarded[x])
        for x in model.named_vars.values()
        if x in terms
        and (x in wanted or terms[x] in reading or (x.owner and not children.isdisjoint(x.owner.inputs)))
    }
    minibatch, terms = read_minibatch(model, terms, [*summed, *barren])
    batches, unknown = (minibatch.inputs(), minibatch.draws()) if minibatch else ({}, {})
    if batches:
        terms = dict(zip(terms, graph_replace(list(terms.values()), batches), strict=True))
    for variable, term in terms.items():
        _refuse_randomness(variable, term)

    states, places = {rv.name: values[rv] for rv in summed}, {x.name: described(x) for x in terms}
    outputs, draws = {x.name: term for x, term in terms.items()}, dict[str, Variable]()
    # The model may be a marginal one. An earlier sum that reads these variables joins this one.
    for potential in model.potentials:
        if potential in terms and (node := sum_in(terms[potential])):
            earlier = _opened(node)
            if earlier.minibatch:
                raise biased("some were summed out earlier, and not in this call to `marginalize`")
            outputs[potential.name] = graph_replace(
                terms[potential], {node.out: pt.zeros((), node.out.dtype)}
            )
            outputs.update(zip(earlier.terms, earlier.outputs, strict=True))
            states.update(zip(earlier.summed, earlier.inputs, strict=True))
            places |= earlier.places
            supports |= earlier.supports
            draws |= earlier.draws

    read = set(graph_inputs(outputs.values()))
    parameters = [rv for rv in model.free_RVs if values[rv] in read and rv not in wanted]
    drawn = replace_rvs_by_values([*summed, *parameters], rvs_to_values=observed)
    drawn = graph_replace(drawn, unknown, strict=False) if unknown and drawn else drawn
    draws |= {rv.name: as_plain(draw) for rv, draw in zip([*summed, *parameters], drawn, strict=True)}
    draws |= {batches[x].name: draw for x, draw in unknown.items()}
    data = _shared([*outputs.values(), *draws.values()])
    inputs = [*states.values(), *(values[rv] for rv in parameters), *batches.values(), *data]
    inputs, results = plain_graph(inputs, list(outputs.values()))
    results = with_slices_masked(results, inputs[: len(inputs) - len(data)])
    graph = FunctionGraph(inputs, results, clone=False)
    rewrite_for_tracing(graph, _REWRITES)
    select_among_candidates(
        graph, graph.inputs[: len(states)], graph.inputs[len(states) : len(inputs) - len(data)]
    )
    return Joint(
        summed=list(states),
        barren=[rv.name for rv in barren],
        parameters=[x.name for x in (*parameters, *batches.values())],
        data=data,
        terms=list(outputs),
        places=places,
        inputs=graph.inputs,
        outputs=graph.outputs,
        draws=draws,
        supports=supports,
        check_bounds=model.check_bounds,
        settings=settings,
        minibatch=minibatch,
    )
