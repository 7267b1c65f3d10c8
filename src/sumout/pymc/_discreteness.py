"""Which variables are discrete. The dtype does not tell: PyMC gives floats to some, such as a Censored."""

import enum
from collections.abc import Collection, Sequence

import numpy as np
import pytensor.scalar.basic as ps
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType

from sumout.pymc._graphs import is_discrete
from sumout.pymc._ranges import moved_inputs, truncated_base

_ROUNDS = ps.Floor | ps.Ceil | ps.RoundHalfToEven | ps.RoundHalfAwayFromZero | ps.Trunc | ps.Sign | ps.IntDiv
_KEEPS_INTEGERS = (
    ps.Add | ps.Sub | ps.Neg | ps.Mul | ps.Abs | ps.Mod | ps.Maximum | ps.Minimum | ps.Clip | ps.Cast
) | (ps.Identity | ps.Second)


class ValueKind(enum.IntEnum):
    """What a variable can be once its parents are given, from the narrowest to the widest."""

    INTEGERS = enum.auto()
    POINTS = enum.auto()  # separate values, which need not be whole numbers
    CONTINUUM = enum.auto()


def values_of(rv: Variable, parents: Collection[Variable]) -> ValueKind:
    """The widest kind of values in the graph that draws `rv`, back to the model's other variables."""
    if not is_discrete(rv) and isinstance(rv.owner.op, DiracDeltaRV):
        return ValueKind.CONTINUUM  # It has no states to sum over.
    widest, seen, pending = ValueKind.INTEGERS, {rv}, [rv]
    while pending and widest < ValueKind.CONTINUUM:
        x = pending.pop()
        if not hasattr(x.type, "dtype") or is_discrete(x):
            continue
        values, sources = (ValueKind.POINTS, []) if x is not rv and x in parents else _made_from(x)
        widest = max(widest, values)
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return widest


def _made_from(x: Variable) -> tuple[ValueKind, Sequence[Variable]]:
    """For a floating variable: what it can be if its sources are integers, and those sources."""
    if x.owner is None:
        is_whole = (
            isinstance(x, Constant) and isinstance(x.data, np.ndarray) and (x.data == x.data.round()).all()
        )
        return ValueKind.INTEGERS if is_whole else ValueKind.POINTS, []
    op, inputs = x.owner.op, x.owner.inputs
    if isinstance(op, TruncatedRV):
        return ValueKind.INTEGERS, [truncated_base(x.owner)]
    if isinstance(op, OpFromGraph):
        return ValueKind.INTEGERS, [op.fgraph.bind(inputs)[x.index]]
    if isinstance(op, Scan):
        return ValueKind.POINTS, [*inputs, *op.inner_outputs]
    if any(isinstance(own.type, RandomType) for own in inputs):
        return ValueKind.CONTINUUM, []
    if isinstance(scalar := getattr(op, "scalar_op", None), _ROUNDS):
        return ValueKind.INTEGERS, []
    if moved := inputs[1:] if isinstance(scalar, ps.Switch) else moved_inputs(x.owner):
        return ValueKind.INTEGERS, moved
    return ValueKind.INTEGERS if isinstance(scalar, _KEEPS_INTEGERS) else ValueKind.POINTS, inputs
