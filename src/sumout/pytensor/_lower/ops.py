"""Ops that rewriting and lowering put into their own copy of a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise

from sumout.pytensor._host import HostNode

type Cells = list[list[Any]]


def original(op: Op) -> Any:
    """The user's Op that a lowered one stands for."""
    return op.original if isinstance(op, ElementwiseCheck | PaddedScan) else op


def is_forced_static(variable: Variable) -> bool:
    return bool(getattr(getattr(variable, "tag", None), "is_static_jax", False))


def has_own_gradient(op: OpFromGraph) -> bool:
    """Whether its derivative is given, rather than that of its inner graph."""
    owner = next(cls for cls in type(op).__mro__ if not {"pullback", "L_op", "grad"}.isdisjoint(vars(cls)))
    return op.pullback_overrides is not None or owner is not OpFromGraph


def _along(axis: int, start: Any, width: Any) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(int(start), int(start + width)))


def _with_unknown_length(x: Variable, axis: int) -> Variable:
    shape = list(x.type.shape)
    shape[axis] = None
    return x.type.clone(shape=tuple(shape))()


class ForcedStatic(Op):
    """The identity, on a computed variable that the user has tagged as static."""

    __props__ = ()
    view_map = {0: [0]}  # noqa: RUF012

    def make_node(self, value: Variable) -> Apply:
        return Apply(self, [value], [value.type()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Cells) -> None:
        outputs[0][0] = inputs[0]

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return shapes


class ElementwiseCheck(Op):
    """A `CheckAndRaise` whose conditions are still arrays."""

    __props__ = ("original",)

    def __init__(self, original: CheckAndRaise) -> None:
        self.original = original

    def make_node(self, value: Variable, *conditions: Variable) -> Apply:
        return Apply(self, [value, *conditions], [value.type()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Cells) -> None:
        if not all(np.all(condition) for condition in inputs[1:]):
            raise self.original.exc_type(self.original.msg)
        outputs[0][0] = inputs[0]


class WindowBounds(Op):
    """The start and width of `start:stop` after clipping to an axis of a given length."""

    __props__ = ()

    def make_node(self, length: Variable, start: Variable, stop: Variable) -> Apply:
        return Apply(self, [length, start, stop], [pt.lscalar(), pt.lscalar()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Cells) -> None:
        length, start, stop = map(int, inputs)
        start, stop, _ = slice(start, stop).indices(length)
        outputs[0][0], outputs[1][0] = start, max(stop - start, 0)


class GetWindow(Op):
    """`x[start : start + width]` along one axis. `clipped` promises that it lies inside `x`."""

    __props__ = ("axis", "clipped")

    def __init__(self, axis: int, clipped: bool) -> None:
        self.axis, self.clipped = axis, clipped

    def make_node(self, x: Variable, start: Variable, width: Variable) -> Apply:
        return Apply(self, [x, start, width], [_with_unknown_length(x, self.axis)])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Cells) -> None:
        x, start, width = inputs
        outputs[0][0] = x[_along(self.axis, start, width)]


class SetWindow(Op):
    """`x` with the `GetWindow` of the same bounds replaced by `block`."""

    __props__ = ("axis",)

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def make_node(self, x: Variable, block: Variable, start: Variable, width: Variable) -> Apply:
        return Apply(self, [x, block, start, width], [x.type()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Cells) -> None:
        x, block, start, width = inputs
        outputs[0][0] = x.copy()
        outputs[0][0][_along(self.axis, start, width)] = block


class PaddedScan(Op):
    """A scan with a stop condition. It gives its traces padded, then the length of each."""

    __props__ = ("original",)

    def __init__(self, original: Any) -> None:
        self.original = original
        info = original.info
        self.traces = range(info.n_mit_mot, info.n_outer_outputs - info.n_untraced_sit_sot)

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Cells) -> None:
        if not hasattr(node.tag, "unpadded"):
            fresh = [variable.type() for variable in node.outputs[: self.original.info.n_outer_outputs]]
            node.tag.unpadded = HostNode(Apply(self.original, node.inputs, fresh))
        values = node.tag.unpadded(inputs)
        for cell, value in zip(outputs, [*values, *(len(values[i]) for i in self.traces)], strict=True):
            cell[0] = value


class Trim(Op):
    """The rows of a padded trace that the scan reached."""

    __props__ = ()

    def make_node(self, padded: Variable, length: Variable) -> Apply:
        return Apply(self, [padded, length], [_with_unknown_length(padded, 0)])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Cells) -> None:
        outputs[0][0] = inputs[0][: int(inputs[1])]
