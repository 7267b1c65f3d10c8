"""Refuse leave-one-out for an observation that also feeds another term.

Taking such an observation's own term away does not leave it out: its value still informs the rest.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pymc as pm
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs, walk
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import DenseTensorType

from sumout.errors import SumoutError
from sumout.pymc._graphs import ON_HOST, described

_MAX_LAG = 12
_DISTINCT_VALUES = 8  # With this many, two series do not agree by chance.


def refuse_feedback(model: pm.Model, observed: Sequence[Variable]) -> None:
    named = set(model.basic_RVs)
    reads = {rv: _read_by(rv.owner.inputs, named) for rv in model.basic_RVs}
    reads |= {x: _read_by([x], named) for x in model.potentials}
    reasons = {rv: reason for rv in observed if (reason := _feedback(model, rv, reads))}
    if reasons:
        (rv, reason), others = next(iter(reasons.items())), [rv.name for rv in observed if rv not in reasons]
        raise SumoutError(
            f"The observations of {described(rv)} {reason}, so taking away one's own term does not "
            "leave it out. "
            + (
                f"Pass `var_names={others}` for the others."
                if others
                else "Refit without each, or leave the future out."
            )
        )


def _read_by(variables: Iterable[Variable], named: set[Variable]) -> set[Variable]:
    """All whose values, and not just shapes, go into these variables, back to the `named` ones."""

    def inputs(x: Variable) -> list[Variable]:
        return [] if x in named or not x.owner or isinstance(x.owner.op, Shape | Shape_i) else x.owner.inputs

    return set(walk(variables, inputs))


def _feedback(model: pm.Model, rv: Variable, reads: dict[Variable, set[Variable]]) -> str | None:
    value = model.rvs_to_values[rv]
    sources = {rv, value, *(x for x in _read_by([value], set()) if isinstance(x, SharedVariable))}
    for reader, read in reads.items():
        if not sources.isdisjoint(read):
            return f"also feed the term of {described(reader)}"
    if _is_recurrent(rv, set(model.basic_RVs)):
        return "each feed the terms of the next"
    series = _data_of(value)
    if series is not None:
        for reader, read in reads.items():
            if any(_is_lagged(x, series) for x in _arrays(read)):
                return f"also feed the term of {described(reader)}, as a lagged predictor"
    return None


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


def _data_of(value: Variable) -> np.ndarray | None:
    if not all(isinstance(x, Constant | SharedVariable) for x in graph_inputs([value])):
        return None
    return np.asarray(value.data if isinstance(value, Constant) else value.eval(mode=ON_HOST))


def _arrays(variables: Iterable[Variable]) -> Iterator[np.ndarray]:
    for x in variables:
        if isinstance(x.type, DenseTensorType) and isinstance(x, Constant | SharedVariable) and x.type.ndim:
            yield x.data if isinstance(x, Constant) else x.get_value(borrow=True)


def _is_lagged(predictor: np.ndarray, series: np.ndarray) -> bool:
    """Whether the predictor, or a column of it, repeats the series some steps later."""
    predictor, series = predictor.squeeze(), series.squeeze()
    if series.size < _DISTINCT_VALUES or not series.ndim:
        return False
    if predictor.shape[:-1] == series.shape:
        return any(_is_lagged(column, series) for column in np.moveaxis(predictor, -1, 0))
    if predictor.shape != series.shape:
        return False
    for axis in range(series.ndim):
        later, earlier = np.moveaxis(predictor, axis, 0), np.moveaxis(series, axis, 0)
        for lag in range(1, min(_MAX_LAG + 1, len(later))):
            if (
                np.array_equal(later[lag:], earlier[:-lag])
                and len(np.unique(later[lag:])) >= _DISTINCT_VALUES
            ):
                return True
    return False
