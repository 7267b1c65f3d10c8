"""A random variable whose term has moved into the sum. It is drawn as before, and adds nothing itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point, support_point
from pymc.initial_point import non_support_point_ancestors
from pymc.logprob.abstract import _logprob
from pymc.logprob.rewriting import logprob_rewrites_db
from pymc.logprob.utils import get_related_valued_nodes
from pytensor import config
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, explicit_graph_inputs, graph_inputs
from pytensor.tensor.random.type import RandomType

from sumout.errors import SumoutError
from sumout.pymc._graphs import as_plain, has_dims, like, plain_graph


class Unscored(SymbolicRandomVariable):
    """It takes the inputs of the node that it stands for, because transforms read them."""

    observed: Variable | None
    """The observations that the sum holds, if there are any."""
    is_transformed: bool

    @classmethod
    def standing_for(cls, node: Apply, observed: Variable | None, is_transformed: bool) -> "Unscored":
        inputs = [x.type() for x in node.inputs]
        outputs = Apply(node.op, inputs, [x.type() for x in node.outputs]).outputs
        op = cls(inputs=inputs, outputs=outputs, ndim_supp=getattr(node.op, "ndim_supp", None) or 0)
        op._print_name = getattr(node.op, "_print_name", op._print_name)
        op.observed, op.is_transformed = observed, is_transformed
        return op


def mark_summed_out(variable: Variable, initial_value: Any) -> None:
    """Keep the start of a variable that has left the model: its children's starts follow from it."""
    variable.tag.summed_out_start = "support_point" if initial_value is None else initial_value


@graph_rewriter
def _cut_off_parents(fgraph: FunctionGraph) -> None:
    """A term of zeros reads no parent. PyMC would search theirs for densities, which can take minutes."""
    for node in fgraph.toposort():
        if isinstance(node.op, Unscored) and not node.op.is_transformed and node in fgraph.apply_nodes:
            for i, x in enumerate(node.inputs if get_related_valued_nodes(fgraph, node) else ()):
                if x.owner and not isinstance(x.type, RandomType):
                    fgraph.change_node_input(node, i, x.type(), import_missing=True)


logprob_rewrites_db.register("sumout_cut_off_parents", _cut_off_parents, "basic", position=-1)


@_logprob.register(Unscored)
def _unscored_logp(
    op: Unscored, values: Sequence[Variable], *inputs: Variable, **options: Any
) -> list[Variable]:
    if op.observed is not None and not any(_has_same_data(op.observed, x) for x in values):
        raise SumoutError(
            "The observations of a variable were replaced after its term had moved into the sum. Apply "
            "`pm.observe` to the original model, or keep the observations in a `pm.Data` and set that."
        )
    # An observation's term is empty: zeros would pass for a pointwise log likelihood.
    return [_zeros_like(x) if list(explicit_graph_inputs([x])) else pt.zeros(0) for x in values]


def _has_same_data(old: Variable, new: Variable) -> bool:
    """Copying or freezing a model keeps its constants' values, and its data containers' names."""
    if isinstance(old, Constant):
        new = new.owner.inputs[0] if new.owner and new.owner.op == pt.identity else new
        return isinstance(new, Constant) and np.array_equal(old.data, new.data, equal_nan=True)
    return {x.name for x in graph_inputs([old]) if isinstance(x, SharedVariable)} <= {
        x.name for x in ancestors([new])
    }


def _zeros_like(value: Variable) -> Variable:
    zeros = pt.zeros_like(as_plain(value), dtype=config.floatX)
    return like(value.astype(config.floatX), zeros)


def _support_point_of(rv: Variable) -> Variable:
    """PyMC knows that of a variable of `pymc.dims` only once it is lowered to a tensor."""
    if not has_dims(rv):
        return support_point(rv)
    given = list(dict.fromkeys(rv.owner.inputs))
    fresh, (copy,) = plain_graph(given, [as_plain(rv)])
    point = support_point(rewrite_graph(copy, include=["lower_xtensor"]))
    plain = {own: as_plain(x) if has_dims(x) else x for own, x in zip(fresh, given, strict=True)}
    return like(rv, graph_replace(point, plain, strict=False))


def _start_of(variable: Variable) -> Variable:
    start = variable.tag.summed_out_start
    unmarked = variable.owner.clone().outputs[variable.index]
    del unmarked.tag.summed_out_start
    if not isinstance(start, str):
        return variable.type.filter_variable(pt.as_tensor(start).astype(variable.dtype))
    try:
        return support_point(unmarked) if start == "support_point" else unmarked
    except NotImplementedError:
        return unmarked


@_support_point.register(Unscored)
def _unscored_support_point(op: Unscored, variable: Variable, *inputs: Variable) -> Variable:
    point = _support_point_of(op.fgraph.bind(inputs)[variable.index])
    while summed := [x for x in non_support_point_ancestors(point) if hasattr(x.tag, "summed_out_start")]:
        point = graph_replace(point, {summed[0]: _start_of(summed[0])})
    return point
