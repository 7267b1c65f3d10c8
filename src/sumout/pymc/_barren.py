"""Find a model's barren variables, and the guards that take the place of their terms."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.type import DenseTensorType

from sumout._frontend.barren import find_barren
from sumout.pymc._graphs import has_dims, like
from sumout.pymc._ranges import ANYTHING, Range, Ranges, truncated_base

type Terms = dict[Variable, Variable]

_POSITIVE, _UNIT, _TRUE = Range(0, math.inf), Range(0, 1), Range(1, 1)
_TRANSFORMED = {
    transforms.LogTransform: _POSITIVE,
    transforms.LogOddsTransform: _UNIT,
    transforms.SimplexTransform: _UNIT,
}
_SIGNS: dict[type, Callable[..., Range]] = {
    **dict.fromkeys([ps.Exp, ps.Softplus, ps.Sqr], lambda _: _POSITIVE),
    ps.Sigmoid: lambda _: _UNIT,
    ps.Pow: lambda x, y: ANYTHING if x.low < 0 else _UNIT if x.high <= 1 and y.low >= 0 else _POSITIVE,
    ps.GE: lambda x, y: _TRUE if x.low >= y.high else _UNIT,
    ps.GT: lambda x, y: _TRUE if x.low > y.high else _UNIT,
    ps.LE: lambda x, y: _TRUE if x.high <= y.low else _UNIT,
    ps.LT: lambda x, y: _TRUE if x.high < y.low else _UNIT,
}


class _Proofs(Ranges):
    """Ranges that also follow signs and comparisons, and that hold whatever the data are set to."""

    def _inferred(self, variable: Variable) -> Range:
        if rule := _SIGNS.get(type(_scalar_op(variable))):
            return rule(*map(self.of, variable.owner.inputs))
        return super()._inferred(variable)

    def _over_states(self, variable: Variable) -> Range:
        return ANYTHING  # A guard costs less than this proof would.


def without_barren(
    model: pm.Model,
    terms: Terms,
    values: Terms,
    candidates: Sequence[Variable],
    supports: Mapping[str, Sequence[int]] | None,
) -> tuple[list[Variable], Terms]:
    """The barren ones among the candidates, and the terms with their guards in place of their own.

    `terms` has the log density of each variable and Potential, as a graph of the free variables' `values`.
    If `supports` are given, the variables that are bounded with them are not counted as barren.
    """
    named, variables = set(model.basic_RVs), {value: rv for rv, value in values.items()}
    apart = {rv: parts for rv in candidates if (parts := _observed_part(rv, model, terms, values))}
    alone = terms | {x: term for parts in apart.values() for x, term in parts.items()}

    def read_by(*graphs: Variable) -> set[Variable]:
        return {variables[x] for x in graph_inputs(graphs) if x in variables}

    # A variable that takes only its shape from another cannot do without it either.
    reads = {x: read_by(term) | (named & _own_graph(x, named)) - {x} for x, term in alone.items()}
    proofs, is_bounded = _Proofs(_ranges_of_parameters(model)), _boundedness(model, supports or {})
    guards: Terms = {}

    def guard_reads(rv: Variable) -> set[Variable] | None:
        ops = list(_ops_of(rv, named))
        if not all(map(_sums_to_one, ops)) or any(map(_hides_checks, ancestors([terms[rv]]))):
            return None
        if supports is not None and is_bounded(rv):
            return None
        checks = list(_checks(terms[rv]))
        of_variables = graph_replace([x for _, x in checks], variables, strict=False) if checks else []
        unproved = [own for own, x in zip(checks, of_variables, strict=True) if proofs.of(x) != _TRUE]
        if unproved and any(isinstance(op, MixtureRV) for op in ops) and is_bounded(rv):
            return None  # An invalid component takes away only its own weight.
        guards[rv] = pt.zeros(())
        for op, condition in unproved:
            guards[rv] = op(guards[rv], pt.all(condition))
        return read_by(guards[rv])

    barren = find_barren(candidates, reads, guard_reads)
    for rv in barren:
        terms = terms | apart.get(rv, {}) | {rv: guards[rv]}
    return [rv for rv in candidates if rv in barren], terms


def _observed_part(rv: Variable, model: pm.Model, terms: Terms, values: Terms) -> Terms:
    """If these are missing values that PyMC joins with the observed ones, the latters' term without them."""
    if not isinstance(rv.owner.op, PartialObservedRV) or rv.owner.op.ndim_supp:
        return {}
    if any(isinstance(op, CustomDistRV | CustomSymbolicDistRV) for op in _ops_of(rv, set(model.basic_RVs))):
        return {}  # Its elements may depend on each other.
    observed = rv.owner.outputs[0]
    data = model.rvs_to_values[observed]
    filler = pt.full((rv.owner.inputs[1].sum(),), pt.concatenate([data, pt.zeros(1, data.dtype)])[0])
    return {observed: graph_replace(terms[observed], {values[rv]: like(rv, filler)}, strict=False)}


def _own_graph(variable: Variable, named: Collection[Variable]) -> set[Variable]:
    """All that goes into a variable, back to the `named` ones."""
    return set(ancestors(variable.owner.inputs if variable.owner else [], blockers=named))


def _ops_of(rv: Variable, named: Collection[Variable]) -> Iterator[Op]:
    """The Ops that draw a variable once its parents are given, with those inside them."""
    for x in [rv, *(x for x in _own_graph(rv, named) if x.owner and x not in named)]:
        yield x.owner.op
        if isinstance(x.owner.op, TruncatedRV):
            yield truncated_base(x.owner).owner.op
        elif isinstance(x.owner.op, HasInnerGraph):
            for output in x.owner.op.inner_outputs:
                yield from _ops_of(output, ()) if output.owner else ()


def _sums_to_one(op: Op) -> bool:
    """False for a draw whose density is the user's own."""
    if isinstance(op, CustomDistRV | CustomSymbolicDistRV):
        return getattr(op, "inline_logprob", False)
    is_draw = isinstance(op, RNGConsumerOp | pm.SymbolicRandomVariable)
    return not is_draw or type(op).__module__.startswith(("pymc.", "pytensor."))


def _hides_checks(x: Variable) -> bool:
    """Whether this comes from a loop or an inner graph that checks parameters."""
    if not (x.owner and isinstance(x.owner.op, HasInnerGraph)):
        return False
    inner = [own for own in ancestors(x.owner.op.inner_outputs) if own.owner]
    return any(isinstance(own.owner.op, CheckParameterValue) or _hides_checks(own) for own in inner)


def _scalar_op(x: Variable) -> Op | None:
    return x.owner and getattr(x.owner.op, "scalar_op", None)


def _checks(term: Variable) -> Iterator[tuple[Op, Variable]]:
    """Each condition that a term puts on its parameters, with the Op that checks it."""

    def conjuncts(x: Variable) -> list[Variable]:
        joins = x.owner and isinstance(x.owner.op, All | MakeVector | DimShuffle | ScalarFromTensor)
        if x.dtype == "bool" and (joins or isinstance(_scalar_op(x), ps.AND)):
            return [part for own in x.owner.inputs for part in conjuncts(own)]
        return [x]

    for x in ancestors([term]):
        if x.owner and isinstance(x.owner.op, CheckParameterValue):
            yield from ((x.owner.op, part) for own in x.owner.inputs[1:] for part in conjuncts(own))


def _ranges_of_parameters(model: pm.Model) -> dict[Variable, Range]:
    found = {rv: _TRANSFORMED.get(type(transform)) for rv, transform in model.rvs_to_transforms.items()}
    return {rv: own for rv, own in found.items() if own is not None}


def _boundedness(model: pm.Model, supports: Mapping[str, Sequence[int]]) -> Callable[[Variable], bool]:
    """Whether a variable has bounds, on the present data."""

    def is_bounded(rv: Variable) -> bool:
        if has_dims(rv):
            return True
        given = {model[name]: Range(x[0], x[-1]) for name, x in supports.items() if name in model}
        for x in graph_inputs([rv]):
            if isinstance(x, SharedVariable) and isinstance(x.type, DenseTensorType):
                given[x] = Range(
                    float(np.min(x.get_value(), initial=0)), float(np.max(x.get_value(), initial=0))
                )
        return all(map(math.isfinite, Ranges(given).of(rv)))

    return is_bounded
