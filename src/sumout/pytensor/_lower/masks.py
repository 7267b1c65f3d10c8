"""Rewrite uses of a boolean mask whose result has a fixed shape, so that JAX can run them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Pow
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor

from sumout.pytensor._lower.ops import ElementwiseCheck
from sumout.pytensor._values import is_inexact

_MISMATCH = ElementwiseCheck(CheckAndRaise(IndexError, "boolean index did not match indexed array"))
# How many element-wise Ops may lie between a mask and its use. A shared operand is visited on each path.
_MAX_DEPTH = 8


@dataclass(frozen=True)
class _Mask:
    """The index `[:, ..., :, mask]`, with `axis` full slices before the mask."""

    mask: Variable
    axis: int

    @classmethod
    def of(cls, op: AdvancedSubtensor | AdvancedIncSubtensor, indices: Sequence[Variable]) -> "_Mask | None":
        if len(indices) != 1 or isinstance(indices[0], Constant):
            return None
        (mask,) = indices
        if mask.type.dtype != "bool" or mask.type.ndim == 0 or 0 not in op.idx_list:
            return None
        return cls(mask, op.idx_list.index(0))

    def where(self, x: Variable, kept: Variable, dropped: Variable) -> Variable:
        """A selection by the mask as it lines up with `x`, whose shape it must match."""
        mask = self.mask
        fits = [pt.eq(mask.shape[i], x.shape[self.axis + i]) for i in range(mask.type.ndim)]
        trailing = x.type.ndim - self.axis - mask.type.ndim
        return pt.where(pt.shape_padright(_MISMATCH(mask, *fits), trailing), kept, dropped)

    def with_ones(self, x: Variable, operand: Variable) -> Variable:
        """Ones stand in at the dropped entries, so that no NaN made there reaches the operand's gradient."""
        return self.where(x, operand, pt.constant(np.ones((), operand.type.dtype)))

    def spread(self, selected: Variable, x: Variable, depth: int = _MAX_DEPTH) -> Variable | None:
        """An array with the axes of `x` that this index turns into `selected`, up to broadcasting."""
        ndim = x.type.ndim - self.mask.type.ndim + 1
        selected = pt.atleast_Nd(selected, n=ndim)
        if selected.type.ndim != ndim:
            return None
        if selected.type.shape[self.axis] == 1:
            shared = pt.expand_dims(selected, tuple(range(self.axis, self.axis + self.mask.type.ndim - 1)))
            is_operand = depth < _MAX_DEPTH and not isinstance(selected, Constant)
            return self.with_ones(x, shared) if is_operand and is_inexact(shared) else shared
        node = selected.owner
        if node is None or not depth:
            return None
        if isinstance(node.op, AdvancedSubtensor) and _Mask.of(node.op, node.inputs[1:]) == self:
            return self.with_ones(node.inputs[0], node.inputs[0])
        if isinstance(node.op, Elemwise) and len(node.outputs) == 1 and not _may_raise(node):
            inputs = [self.spread(operand, x, depth - 1) for operand in node.inputs]
            return None if any(operand is None for operand in inputs) else node.op(*inputs)
        return None


def _may_raise(node: Apply) -> bool:
    """A negative power of integers is refused, even at the entries that the mask drops."""
    if not isinstance(node.op.scalar_op, Pow) or "int" not in node.outputs[0].type.dtype:
        return False
    return not isinstance(node.inputs[1], Constant) or (node.inputs[1].data < 0).any()


def lower_masked_write(op: AdvancedIncSubtensor, inputs: Sequence[Variable]) -> Variable | None:
    """`x[mask] = y` as a selection, where `y` is element-wise in arrays under the same mask."""
    x, y, *indices = inputs
    mask = _Mask.of(op, indices)
    if mask is None or (spread := mask.spread(y, x)) is None:
        return None
    written = spread if op.set_instead_of_inc else x + spread
    return mask.where(x, written.astype(x.type.dtype), x)


def _selection_under(variable: Variable, depth: int = _MAX_DEPTH) -> Apply | None:
    node = variable.owner
    if node is None or isinstance(node.op, AdvancedSubtensor):
        return node
    if isinstance(node.op, Elemwise) and depth:
        return next(filter(None, (_selection_under(x, depth - 1) for x in node.inputs)), None)
    return None


def lower_masked_sum(op: Sum, summed: Variable) -> Variable | None:
    """`f(x[mask]).sum()` as a sum over everything, with zeros for the dropped entries."""
    selection = _selection_under(summed)
    if selection is None or (mask := _Mask.of(selection.op, selection.inputs[1:])) is None:
        return None
    x, extra = selection.inputs[0], mask.mask.type.ndim - 1
    axes = range(summed.type.ndim) if op.axis is None else op.axis
    if mask.axis not in axes or summed.type.shape[mask.axis] == 1:
        return None
    if (spread := mask.spread(summed, x)) is None:
        return None
    axes = [a + extra * (a > mask.axis) for a in axes] + [mask.axis + 1 + i for i in range(extra)]
    zero = pt.constant(np.zeros((), spread.type.dtype))
    return pt.sum(mask.where(x, spread, zero), axis=axes, dtype=op.dtype, acc_dtype=op.acc_dtype)
