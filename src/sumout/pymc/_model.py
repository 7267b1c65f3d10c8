"""`marginalize`: the model without its discrete variables."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from jax.sharding import Mesh
from pytensor.graph.basic import Apply, Variable, clone_get_equiv
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise

from sumout._frontend.terms import Settings
from sumout._graph.variables import DEFAULT_BUDGET
from sumout._marginal.explain import Explanation
from sumout.errors import SumoutError
from sumout.pymc._evaluator import join
from sumout.pymc._graphs import ON_HOST, as_plain, described, listed, readers
from sumout.pymc._joint import Joint, Names, Supports, as_model, discrete_variables, read_joint, sum_in
from sumout.pymc._op import Evaluators, Sum, register_backends
from sumout.pymc._rows import require_rows
from sumout.pymc._summation import SummedJoint
from sumout.pymc._unscored import Unscored, mark_summed_out


def marginalize(
    model: pm.Model | None = None,
    var_names: Names | None = None,
    *,
    support: Supports | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    mesh: Mesh | None = None,
    executor: str | None = None,
) -> pm.Model:
    """A model of the remaining variables, whose density is the exact sum over the discrete ones.

    Args:
        model: by default the one of the enclosing `with` block. It is left as it was. The two models share
            their data, so `pm.set_data` on either sets both.
        var_names: the variables to sum out; by default every discrete one that is not observed.
        support: the values to sum over, such as `{"n": range(50)}`, in place of a variable's own.
        memory_budget: in bytes, by default 4 GiB.
        mesh: devices over which to spread independent rows, sites or sequences.
        executor: "native" or "xla", to force either.

    Returns:
        A `pm.Model` in which one Potential stands for every term that read a summed variable.

    Raises:
        IntractableError: if the sum needs more than the memory budget.
        TracedStructureError: if a shape depends on a discrete variable, other than by a slice.
        SumoutError: if a transform's bounds do, or the rows of a minibatch share one.

    Examples:
        >>> import pymc as pm, sumout.pymc
        >>> with pm.Model() as model:
        ...     z = pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=2)
        ...     seen = pm.Bernoulli("seen", 0.5 * z, observed=[1, 0])
        >>> sumout.pymc.marginalize(model).free_RVs
        [p]
    """
    model = as_model(model)
    joint = read_joint(
        model, discrete_variables(model, var_names), support, Settings(memory_budget, mesh, executor)
    )
    register_backends()
    return marginal_model(model, Evaluators(joint))


def explain(
    model: pm.Model | None = None,
    var_names: Names | None = None,
    *,
    support: Supports | None = None,
    memory_budget: float = DEFAULT_BUDGET,
    mesh: Mesh | None = None,
    executor: str | None = None,
) -> Explanation:
    """The factors found in a model, their source lines, the plan and its cost.

    The arguments are those of `marginalize`. If the model is a result of that, its own sum is explained.

    Returns:
        A report to print or to show in a notebook, with the counts as attributes.

    Raises:
        IntractableError: if the sum needs more than the memory budget.

    Examples:
        >>> import pymc as pm, sumout.pymc
        >>> with pm.Model() as model:
        ...     seen = pm.Bernoulli("seen", 0.5 * pm.Bernoulli("z", 0.5, shape=2), observed=[1, 0])
        >>> sumout.pymc.explain(model).variables
        2
    """
    model = as_model(model)
    if var_names is None and (node := next(filter(None, map(sum_in, model.potentials)), None)):
        return node.op.evaluators.current().summation.explain()
    joint = read_joint(
        model, discrete_variables(model, var_names), support, Settings(memory_budget, mesh, executor)
    )
    return SummedJoint.of_current_data(joint).explain()


def marginal_model(model: pm.Model, evaluators: Evaluators) -> pm.Model:
    joint = evaluators.joint
    summed = [rv for rv in model.free_RVs if rv.name in joint.summed + joint.barren]
    _refuse_moving_transforms(model, summed, joint)
    copies = _copied_graph(model, joint)
    for rv in summed:
        mark_summed_out(copies[rv], model.rvs_to_initial_values.get(rv))
    gone = readers(model.deterministics, summed, opaque=set(model.basic_RVs))
    gone.update(x for x in model.potentials if x.name in joint.places)

    marginal = pm.Model(model.name, check_bounds=model.check_bounds, model=None)
    marginal._coords, marginal._dim_lengths = model.coords, model.dim_lengths  # `set_data` writes to these.
    for variable in model.named_vars.values():
        if variable not in gone:
            _register(marginal, copies.get(variable, variable), model, variable)
        elif variable in copies:
            copies[variable].name = None
    if summed:
        total = Sum(evaluators)(*_parameters(marginal, joint), *joint.data)
        total = joint.minibatch.weight * total if joint.minibatch else total
        total = _if_intact(total, model, joint, copies, gone)
        earlier = [x.name for x in model.potentials if sum_in(x)]
        names = listed([model.name_of(name) for name in joint.terms if name not in earlier], 6)
        pm.Potential(f"summed_out({names})", total, model=marginal)
        _refuse_early(marginal, evaluators)
    return marginal


def _parameters(marginal: pm.Model, joint: Joint) -> list[Variable]:
    batches = joint.minibatch.arrays if joint.minibatch else {}
    return [batches[name] if name in batches else marginal[name] for name in joint.parameters]


def _copied_graph(model: pm.Model, joint: Joint) -> dict[Variable, Variable]:
    """A copy of each variable. Data and generators are shared."""
    gone = joint.summed + joint.barren
    moved = [rv for rv in model.basic_RVs if rv.name in joint.places and rv.name not in gone]
    observed = {rv.owner: model.rvs_to_values[rv] if rv in model.observed_RVs else None for rv in moved}
    transformed = {rv.owner for rv in moved if model.rvs_to_transforms[rv] is not None}
    copies: dict[Variable, Variable] = {}
    for node in toposort(model.basic_RVs + model.deterministics + model.potentials):
        op = Unscored.standing_for(node, observed[node], node in transformed) if node in observed else node.op
        copy = Apply(op, [copies.get(x, x) for x in node.inputs], [x.clone() for x in node.outputs])
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    return copies


def _if_intact(
    total: Variable, model: pm.Model, joint: Joint, copies: dict[Variable, Variable], gone: set[Variable]
) -> Variable:
    """The sum has its own copy of the Deterministics that it reads, which `pm.do` would silently miss.

    So each is compared with a twin. PyTensor merges the two when it compiles, unless one was replaced.
    """
    terms = [x for x in model.basic_RVs + model.potentials if x.name in joint.places]
    read = set(ancestors([x for term in terms for x in term.owner.inputs], blockers=model.basic_RVs))
    watched = [x for x in model.deterministics if x in read and x not in gone]
    memo = {rv: copies[rv] for rv in model.basic_RVs}
    twins = clone_get_equiv(model.basic_RVs, watched, copy_orphans=False, memo=memo)
    for x in watched:
        twins[x].name = None
        own, twin = as_plain(copies[x]), as_plain(twins[x])
        message = f"`{x.name}` was replaced after the sum had read it. Apply `pm.do` to the original model."
        total = CheckAndRaise(ValueError, message)(total, pt.all(pt.eq(own, twin) | pt.neq(twin, twin)))
    return total


def _register(marginal: pm.Model, copy: Any, model: pm.Model, original: Variable) -> None:
    """Give the copy the part that the original has in its model."""
    if original in model.rvs_to_values:
        is_free = original in model.rvs_to_initial_values
        (marginal.free_RVs if is_free else marginal.observed_RVs).append(copy)
        transform, value = model.rvs_to_transforms[original], model.rvs_to_values[original]
        marginal.create_value_var(copy, transform=transform, default_transform=None, value_var=value)
        if is_free:
            marginal.set_initval(copy, model.rvs_to_initial_values[original])
    for kind in ("deterministics", "potentials", "data_vars"):
        if original in getattr(model, kind):
            getattr(marginal, kind).append(copy)
    marginal.add_named_variable(copy, model.named_vars_to_dims.get(original.name))


def _refuse_moving_transforms(model: pm.Model, summed: list[Variable], joint: Joint) -> None:
    for rv in model.free_RVs:
        transform = model.rvs_to_transforms[rv]
        if rv.name in joint.places and rv not in summed and transform is not None:
            value = transform.backward(model.rvs_to_values[rv], *rv.owner.inputs)
            if value in readers([value], summed, opaque=set(model.basic_RVs)):
                raise SumoutError(
                    f"The bounds of {described(rv)}, and so its transform, depend on a summed-out variable. "
                    "Give it `default_transform=pm.distributions.transforms.Interval(low, high)` with "
                    "bounds that hold in every state, or scale a variable with fixed bounds."
                )


def _refuse_early(marginal: pm.Model, evaluators: Evaluators) -> None:
    """Raise now, and in our words, what a sampler would otherwise meet at its first step."""
    evaluator = evaluators.current()
    require_rows(evaluator.summation)
    if evaluator.analyse():
        evaluator.verify(join(parameters_at(marginal, evaluators.joint, marginal.initial_point(0))))


def parameters_at(marginal: pm.Model, joint: Joint, point: dict[str, Any]) -> list[Any]:
    """The parameters of the sum at a point of the sampler's space."""
    return at_point(marginal, marginal.replace_rvs_by_values(_parameters(marginal, joint)), point)


def at_point(model: pm.Model, outputs: list[Variable], point: dict[str, Any]) -> list[Any]:
    """The values of graphs of the model's value variables."""
    return model.compile_fn(outputs, inputs=model.value_vars, mode=ON_HOST, on_unused_input="ignore")(point)
