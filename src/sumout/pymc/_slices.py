"""Rewrite slices whose bounds are random, such as `y[:k]`, as masks on arrays of a fixed shape.

A slice stays the whole array, with a window along the sliced axis. Element-wise work runs on the whole
array, and a sum takes what is inside the window. An Op without a rule keeps its slice, and is refused later.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.math import Any as AnyOf
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, IncSubtensor, Subtensor, unflatten_index_variables

_SAME_LENGTH = CheckAndRaise(ValueError, "a slice does not have the length of the array that it meets")


@dataclass(frozen=True, eq=False)
class _Window:
    """The positions from `start` up to `stop`, along an axis of this `size`."""

    size: Any
    start: Any
    stop: Any

    @property
    def length(self) -> Variable:
        return pt.maximum(self.stop - self.start, 0)

    def sliced(self, bounds: slice) -> "_Window":
        def position(bound: Variable) -> Variable:
            bound = pt.as_tensor(bound).astype("int64")
            return self.start + pt.clip(pt.where(bound < 0, bound + self.length, bound), 0, self.length)

        start = self.start if bounds.start is None else position(bounds.start)
        return _Window(self.size, start, self.stop if bounds.stop is None else position(bounds.stop))

    def mask(self, trailing: int) -> Variable:
        places = pt.shape_padright(pt.arange(self.size), trailing)
        return (places >= self.start) & (places < self.stop)


@dataclass(frozen=True)
class _Sliced:
    """The part of `whole` that is inside the windows, which are listed by axis."""

    whole: Any
    windows: dict[int, _Window] = field(default_factory=dict)

    def window(self, axis: int) -> _Window:
        size = self.whole.shape[axis]
        return self.windows.get(axis) or _Window(size, 0, size)

    def mask(self, axes: Iterable[int]) -> Any:
        masks = [self.windows[axis].mask(self.whole.ndim - 1 - axis) for axis in axes]
        return functools.reduce(operator.and_, masks)

    def filled(self, axes: Iterable[int] | None = None, value: int = 0) -> "_Sliced":
        """With this value in place of what is outside the windows of these axes, by default all."""
        axes = [axis for axis in self.windows if axes is None or axis in axes]
        if not axes:
            return self
        whole = pt.where(self.mask(axes), self.whole, np.array(value, self.whole.dtype))
        return _Sliced(whole, {axis: own for axis, own in self.windows.items() if axis not in axes})

    def shifted(self, axis: int, size: Any, start: Any) -> Variable:
        """The whole, with `size` positions along an axis, of which the window's first is `start`."""
        own = self.window(axis)
        places = pt.clip(pt.arange(size) + (own.start - start), 0, own.size - 1)
        return self.whole[(slice(None),) * axis + (places,)]

    def lined_up(self, axis: int, window: _Window) -> "_Sliced":
        if self.windows.get(axis) is window or (axis not in self.windows and self.whole.broadcastable[axis]):
            return self
        whole = self.shifted(axis, window.size, window.start)
        whole = _SAME_LENGTH(whole, pt.eq(self.window(axis).length, window.length))
        return _Sliced(whole, self.windows | {axis: window})


def with_slices_masked(outputs: Sequence[Variable], random: Iterable[Variable]) -> list[Variable]:
    """The outputs without slices whose bounds read `random` inputs. One that is a slice is padded with 0."""
    random, copies, slices = set(random), dict[Variable, Variable](), dict[Variable, _Sliced]()
    for node in toposort(outputs):
        inputs = [copies.get(x, x) for x in node.inputs]
        is_random = [x in random for x in node.inputs]
        has_slices = any(x in slices for x in node.inputs)
        if any(is_random) and (has_slices or not isinstance(node.op, Shape | Shape_i)):
            random.update(node.outputs)
        if has_slices or inputs != node.inputs:
            copy = Apply(node.op, inputs, [x.clone() for x in node.outputs])
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        operands = [slices.get(x) or _Sliced(copies.get(x, x)) for x in node.inputs]
        if isinstance(node.op, Subtensor | IncSubtensor):
            result = _indexed(node, operands, is_random)
        else:
            result = _applied(node, operands) if has_slices and len(node.outputs) == 1 else None
        if result is not None and result.windows:
            slices[node.out] = result
        elif result is not None:
            copies[node.out] = node.out.type.filter_variable(result.whole)
    return [slices[x].filled().whole if x in slices else copies.get(x, x) for x in outputs]


def _indexed(node: Apply, operands: list[_Sliced], is_random: list[bool]) -> _Sliced | None:
    """A Subtensor or an IncSubtensor."""
    x, first = operands[0], 1 + isinstance(node.op, IncSubtensor)
    indices = unflatten_index_variables([own.whole for own in operands[first:]], node.op.idx_list)
    flags = unflatten_index_variables(is_random[first:], node.op.idx_list)
    fixed, windows, axis = list[Any](), dict[int, _Window](), 0
    for i in range(x.whole.ndim):
        index, flag = (indices[i], flags[i]) if i < len(indices) else (slice(None), slice(None))
        if i in x.windows or (isinstance(flag, slice) and (flag.start or flag.stop)):
            if not isinstance(index, slice) or getattr(index.step, "data", index.step) not in (None, 1):
                return None
            windows[axis], index = x.window(i).sliced(index), slice(None)
        fixed.append(index)
        axis += isinstance(index, slice)
    if not windows:
        return None
    is_whole = all(isinstance(index, slice) and index == slice(None) for index in fixed)
    part = _Sliced(x.whole if is_whole else x.whole[tuple(fixed)], windows)
    if isinstance(node.op, Subtensor):
        return part
    extra = part.whole.ndim - operands[1].whole.ndim
    new = _Sliced(
        pt.atleast_Nd(operands[1].whole, n=part.whole.ndim),
        {axis + extra: own for axis, own in operands[1].windows.items()},
    )
    if not set(new.windows) <= set(windows):
        return None
    for axis, window in windows.items():
        new = new.lined_up(axis, window)
    written = new.whole if node.op.set_instead_of_inc else part.whole + new.whole
    whole = pt.where(part.mask(windows), written.astype(x.whole.dtype), part.whole)
    return _Sliced(whole if is_whole else part.whole.set(whole), x.windows)


def _applied(node: Apply, operands: list[_Sliced]) -> _Sliced | None:
    """Any other Op, of which some operand is a slice."""
    op, x = node.op, operands[0]
    if isinstance(op, Shape | Shape_i):
        lengths = [x.windows[i].length if i in x.windows else x.whole.shape[i] for i in range(x.whole.ndim)]
        return _Sliced(lengths[op.i] if isinstance(op, Shape_i) else pt.stack(lengths))
    if isinstance(op, ViewOp | CheckAndRaise):
        return _Sliced(op(*(own.whole for own in operands)), x.windows)
    if isinstance(op, DimShuffle) and set(x.windows) <= set(op.new_order):
        return _Sliced(op(x.whole), {op.new_order.index(axis): own for axis, own in x.windows.items()})
    if isinstance(op, Sum | All | AnyOf):
        axes = range(x.whole.ndim) if op.axis is None else op.axis
        x, kept = x.filled(axes, isinstance(op, All)), [i for i in range(x.whole.ndim) if i not in axes]
        return _Sliced(op(x.whole), {kept.index(axis): own for axis, own in x.windows.items()})
    if isinstance(op, AdvancedSubtensor) and tuple(op.idx_list) == (0,) and not x.windows:
        index = operands[1]  # What is outside the window may be out of range.
        return (
            None if index.whole.dtype == "bool" else _Sliced(op(x.whole, index.filled().whole), index.windows)
        )
    if isinstance(op, Join):
        return _joined(op, operands)
    if isinstance(op, Elemwise):
        return _mapped(node, operands, [()] * len(operands), ())
    if isinstance(getattr(op, "core_op", op), Dot):
        return _mapped(node, operands, [("i", "j"), ("j", "k")], ("i", "k"))
    if isinstance(op, Blockwise) and all(
        axis < op.batch_ndim(node) for own in operands for axis in own.windows
    ):
        return _mapped(node, operands, op.inputs_sig, op.outputs_sig[0])
    return None


def _mapped(node: Apply, operands: list[_Sliced], cores: Sequence[tuple], result: tuple) -> _Sliced:
    """An Op with the signature of a generalized ufunc. It sums over the axes that the result lacks."""
    batch = tuple(range(node.out.ndim - len(result)))
    labels, result, windows = [(*batch, *core) for core in cores], (*batch, *result), {}
    for label in {own[axis]: None for x, own in zip(operands, labels, strict=True) for axis in x.windows}:
        places = [(i, own.index(label)) for i, own in enumerate(labels) if label in own]
        plain = [
            (i, axis)
            for i, axis in places
            if axis not in operands[i].windows and not operands[i].whole.broadcastable[axis]
        ]
        i, axis = next(iter(plain), None) or next((i, a) for i, a in places if a in operands[i].windows)
        window = operands[i].window(axis)
        for i, axis in set(places) - set(plain):
            operands[i] = operands[i].lined_up(axis, window)
            operands[i] = operands[i] if label in result else operands[i].filled([axis])
        if label in result and not plain:
            windows[result.index(label)] = window
    return _Sliced(node.op(*(x.whole for x in operands)), windows)


def _joined(op: Join, parts: list[_Sliced]) -> _Sliced | None:
    axis = op.axis
    if any(set(part.windows) - {axis} for part in parts):
        return None
    size, start, whole = sum(part.whole.shape[axis] for part in parts), 0, None
    places = pt.shape_padright(pt.arange(size), parts[0].whole.ndim - 1 - axis)
    for part in parts:
        own = part.shifted(axis, size, start)
        whole = own if whole is None else pt.where(places < start, whole, own)
        start += part.window(axis).length
    return _Sliced(whole, {axis: _Window(size, 0, start)})
