"""Which variables are discrete. The dtype does not tell: PyMC gives floats to some, such as a Censored."""

import enum
import functools
from collections.abc import Collection

import numpy as np
import pytensor.scalar.basic as ps
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.random.type import RandomType

from sumout.pymc._graphs import is_discrete
from sumout.pymc._ranges import moved_inputs, truncated_base

_ROUNDS = ps.Floor | ps.Ceil | ps.RoundHalfToEven | ps.RoundHalfAwayFromZero | ps.Trunc | ps.Sign
_KEEPS_INTEGERS = (
    ps.Add | ps.Sub | ps.Neg | ps.Mul | ps.Abs | ps.Mod | ps.Maximum | ps.Minimum | ps.Clip | ps.Cast
) | (ps.Identity | ps.Second)


class Values(enum.IntEnum):
    """What a variable can be once its parents are given, from the narrowest to the widest."""

    INTEGERS = enum.auto()
    POINTS = enum.auto()  # separate values, which need not be whole numbers
    CONTINUUM = enum.auto()


def values_of(rv: Variable, parents: Collection[Variable]) -> Values:
    """Read from the graph that draws `rv`, back to the model's other variables."""

    @functools.cache
    def of(x: Variable) -> Values:
        if isinstance(x.type, RandomType) or not hasattr(x.type, "dtype") or is_discrete(x):
            return Values.INTEGERS
        if x is not rv and x in parents:
            return min(values_of(x, parents), Values.POINTS)
        if x.owner is None:
            is_whole = isinstance(x, Constant) and np.array_equal(x.data, np.floor(np.asarray(x.data, float)))
            return Values.INTEGERS if is_whole else Values.POINTS
        op, inputs = x.owner.op, x.owner.inputs
        if isinstance(op, TruncatedRV):
            return of(truncated_base(x.owner))
        if isinstance(op, OpFromGraph):
            return of(op.fgraph.bind(inputs)[x.index])
        if isinstance(op, RNGConsumerOp):
            return Values.CONTINUUM
        if isinstance(op, Scan):
            inputs = [*inputs, *(y for y in ancestors(op.inner_outputs) if _is_draw(y))]
        if isinstance(scalar := getattr(op, "scalar_op", None), _ROUNDS | ps.IntDiv):
            return Values.INTEGERS
        if moved := inputs[1:] if isinstance(scalar, ps.Switch) else moved_inputs(x.owner):
            return max(map(of, moved))
        least = Values.INTEGERS if isinstance(scalar, _KEEPS_INTEGERS) else Values.POINTS
        return max([least, *map(of, inputs)])

    if not is_discrete(rv) and isinstance(rv.owner.op, DiracDeltaRV):
        return Values.CONTINUUM  # It has no states to sum over.
    return of(rv)


def _is_draw(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, RNGConsumerOp)
