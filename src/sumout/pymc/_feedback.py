"""Find in a model's graph the observations that feed another term, which leave-one-out refuses."""

from collections.abc import Iterable, Sequence

import numpy as np
import pymc as pm
import pytensor
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs, walk
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type import DenseTensorType

from sumout._frontend.feedback import fed_by_copy, refuse_feedback
from sumout.pymc._graphs import ON_HOST, as_plain, described


def check_leave_one_out(model: pm.Model, names: Sequence[str]) -> None:
    """An observation may feed a term through its variable, its `pm.Data`, a recurrence, or a copy."""
    named, observed = set(model.basic_RVs), [model[name] for name in names]
    reads = {rv.name: _read_by(rv.owner.inputs, named) for rv in model.basic_RVs}
    reads |= {x.name: _read_by([x], named) for x in model.potentials}
    places = {name: described(model[name]) for name in reads}
    arrays = _data_among(set().union(*reads.values(), map(model.rvs_to_values.get, observed)))
    predictors = {name: [arrays[x] for x in read if x in arrays] for name, read in reads.items()}

    def reason(rv: Variable) -> str | None:
        value = model.rvs_to_values[rv]
        sources = {rv, value, *(x for x in _read_by([value], set()) if isinstance(x, SharedVariable))}
        if fed := next((name for name, read in reads.items() if not sources.isdisjoint(read)), None):
            return f"the term of {places[fed]}"
        if _is_recurrent(rv, named):
            return "the terms of the next"
        if not _is_data(value):
            return None
        series = arrays[value] if value in arrays else as_plain(value).eval(mode=ON_HOST)
        return fed_by_copy(rv.name, series, predictors, places)

    refuse_feedback({rv.name: reason(rv) for rv in observed}, places)


def _read_by(variables: Iterable[Variable], named: set[Variable]) -> set[Variable]:
    """All whose values, and not just shapes, go into these variables, back to the `named` ones."""

    def inputs(x: Variable) -> list[Variable]:
        return [] if x in named or not x.owner or isinstance(x.owner.op, Shape | Shape_i) else x.owner.inputs

    return set(walk(variables, inputs))


def _is_recurrent(rv: Variable, named: set[Variable]) -> bool:
    """Whether the variable is drawn step by step, each from those before it."""

    def inputs(x: Variable) -> list[Variable]:
        if not x.owner or (x in named and x is not rv) or isinstance(x.owner.op, TruncatedRV):
            return []
        if isinstance(x.owner.op, OpFromGraph):
            return [x.owner.op.fgraph.bind(x.owner.inputs)[x.index]]
        return [] if isinstance(x.owner.op, RNGConsumerOp) else x.owner.inputs

    for x in walk([rv], inputs):
        op = x.owner and x.owner.op
        if isinstance(op, CumOp) or (isinstance(op, Scan) and x.index < len(op.info.tap_array)):
            drawn = op.inner_outputs if isinstance(op, Scan) else x.owner.inputs
            if any(
                y not in named and y.owner and isinstance(y.owner.op, RNGConsumerOp)
                for y in _read_by(drawn, named)
            ):
                return True
    return False


def _is_data(variable: Variable) -> bool:
    roots = graph_inputs([variable])
    return all(isinstance(x, Constant | SharedVariable) and not isinstance(x.type, RandomType) for x in roots)


def _data_among(variables: Iterable[Variable]) -> dict[Variable, np.ndarray]:
    """The values of the dense arrays of data, and of the slices that are taken of them."""
    dense = [x for x in variables if isinstance(x.type, DenseTensorType) and x.type.ndim]
    slices = [x for x in dense if x.owner and isinstance(x.owner.op, Subtensor) and _is_data(x)]
    values = dict(zip(slices, pytensor.function([], slices, mode=ON_HOST)(), strict=True)) if slices else {}
    values |= {x: x.data for x in dense if isinstance(x, Constant)}
    return values | {x: x.get_value(borrow=True) for x in dense if isinstance(x, SharedVariable)}
