"""Copy a graph into the form that is analysed and traced. The user's graph is left as it was."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort, walk
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import AND
from pytensor.scan.op import Scan
from pytensor.tensor.basic import (
    AllocEmpty,
    Choose,
    ExtractDiag,
    MakeVector,
    ScalarFromTensor,
    TensorFromScalar,
)
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import All, Sum
from pytensor.tensor.shape import Reshape, Shape_i
from pytensor.tensor.sort import SortOp
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)
from pytensor.typed_list.basic import MakeList

from sumout.pytensor._lower.masks import lower_masked_sum, lower_masked_write
from sumout.pytensor._lower.ops import ElementwiseCheck, PaddedScan, Trim, has_own_gradient
from sumout.pytensor._lower.windows import lower_windows
from sumout.pytensor._registry import planner_of, planners, stock_converter

_PAST_THE_END = ElementwiseCheck(CheckAndRaise(IndexError, "index is out of bounds for the steps of a scan"))


def lower(
    inputs: Sequence[Variable], outputs: Sequence[Variable], replacements: Sequence[Variable], staged: bool
) -> list[Variable]:
    """The outputs computed from `replacements`. In a `staged` graph the host may run between nodes."""
    copies = dict(zip(inputs, replacements, strict=True))
    for node in toposort(outputs, blockers=inputs):
        lowered = _lower_node(node, [copies.get(x, x) for x in node.inputs], staged)
        for old, new in zip(node.outputs, lowered, strict=True):
            copies.setdefault(old, new)
    return [copies.get(x, x) for x in outputs]


def _lower_node(node: Apply, inputs: list[Variable], staged: bool) -> Sequence[Variable]:
    op = node.op
    if isinstance(op, DeepCopyOp):
        return inputs
    if _is_inlined(op, staged):
        return lower(op.fgraph.inputs, op.fgraph.outputs, inputs, staged)
    if isinstance(op, CheckAndRaise) and type(op).perform is CheckAndRaise.perform:
        return [ElementwiseCheck(op)(inputs[0], *_conjuncts(inputs[1:]))]
    if isinstance(op, Scan) and op.info.as_while:
        return _pad_scan(node, inputs)
    if (single := _lower_to_one(op, inputs, staged)) is not None:
        return [single]
    outputs = [variable.type(name=variable.name) for variable in node.outputs]
    if (dtype := _undeclared_dtype(node, inputs)) is not None:
        outputs = [outputs[0].type.clone(dtype=dtype)()]
    return Apply(op, inputs, outputs).outputs


def _undeclared_dtype(node: Apply, inputs: list[Variable]) -> str | None:
    """A cumulative sum declares its input's dtype, but on the Python backend it widens as in NumPy."""
    if type(node.op) is CumOp:
        return np.cumsum(np.zeros(1, inputs[0].type.dtype)).dtype.name
    if type(node.op) in (Subtensor, AdvancedSubtensor, DimShuffle, Reshape, Repeat, SortOp, ExtractDiag):
        return inputs[0].type.dtype
    return None


def _is_inlined(op: Op, staged: bool) -> bool:
    if not isinstance(op, OpFromGraph) or type(op).perform is not OpFromGraph.perform:
        return False
    if planner_of(op) not in (None, planners[OpFromGraph]) or stock_converter(op) is not None:
        return False
    return staged or not has_own_gradient(op)  # JAX never differentiates a staged graph.


def _lower_to_one(op: Op, inputs: list[Variable], staged: bool) -> Variable | None:
    """A form with fixed shapes for an Op of one output, or None if the Op stays as it is."""
    trim = inputs[0].owner if inputs and isinstance(inputs[0].owner_op, Trim) else None
    if trim and (untrimmed := _avoid_trim(op, trim, inputs[1:])) is not None:
        return untrimmed
    if type(op) is Subtensor and (row := _initial_row(op, *inputs)) is not None:
        return row
    if type(op) in (Subtensor, IncSubtensor):
        return lower_windows(op, inputs, staged)
    if type(op) is AdvancedIncSubtensor:
        return lower_masked_write(op, inputs)
    if type(op) is Sum:
        return lower_masked_sum(op, inputs[0])
    if type(op) is Choose and isinstance(inputs[1].owner_op, MakeList):
        return op(inputs[0], pt.stack(pt.broadcast_arrays(*inputs[1].owner.inputs)))
    return None


def _initial_row(op: Subtensor, buffer: Variable, *indices: Variable) -> Variable | None:
    """Read a scan's initial value without its buffer, which may have a row for each of a million steps."""
    if op.idx_list != (0,) or not isinstance(row := indices[0], Constant):
        return None
    match buffer.owner_op_and_inputs:
        case (IncSubtensor(set_instead_of_inc=True) as write, empty, value, Constant() as stop):
            sets_first_rows = write.idx_list == (slice(None, 0),) and isinstance(empty.owner_op, AllocEmpty)
            if sets_first_rows and 0 <= row.data < stop.data:
                rows = pt.alloc(value.astype(buffer.dtype), int(stop.data), *empty.owner.inputs[1:])
                return rows[int(row.data)]
    return None


def _conjuncts(conditions: Sequence[Variable]) -> list[Variable]:
    """The arrays that must be true throughout for the conditions to hold."""

    def operands(condition: Variable) -> list[Variable] | None:
        """Those of a conjunction, last first, or None for any other condition."""
        op, *inputs = condition.owner_op_and_inputs
        op = op.scalar_op if isinstance(op, Elemwise) else op
        # An `and` of arrays may broadcast to an empty one, which is true whatever its operands are.
        splits = isinstance(op, All | MakeVector | ScalarFromTensor | TensorFromScalar) or (
            isinstance(op, AND) and condition.type.ndim == 0
        )
        return inputs[::-1] if splits and all(x.type.dtype == "bool" for x in inputs) else None

    return [x for x in walk(conditions[::-1], operands, bfs=False) if operands(x) is None]


def _pad_scan(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """A scan that may stop early, as traces of a fixed length that are then trimmed."""
    op = PaddedScan(node.op)
    outputs = [variable.type() for variable in node.outputs]
    lengths = [pt.lscalar() for _ in op.traces]
    Apply(op, inputs, [*outputs, *lengths])
    for position, length in zip(op.traces, lengths, strict=True):
        outputs[position] = Trim()(outputs[position], length)
    return outputs


def _avoid_trim(op: Op, trim: Apply, rest: list[Variable]) -> Variable | None:
    """Read a stopped scan's trace without a shape that depends on the number of steps."""
    padded, length = trim.inputs
    if isinstance(op, Shape_i):
        return length if op.i == 0 else op(padded)
    if type(op) is not Subtensor or not op.idx_list:
        return None
    first, *others = unflatten_index_variables(rest, op.idx_list)
    if not isinstance(first, slice):
        row = pt.as_tensor_variable(first).astype("int64")
        row = _PAST_THE_END(pt.where(row < 0, row + length, row), row >= -length, row < length)
        return padded[(row, *others)]
    skipped = first.start
    if first.stop is None and first.step is None and isinstance(skipped, Constant) and skipped.data >= 0:
        return Trim()(padded[(first, *others)], pt.maximum(length - int(skipped.data), 0))
    return None
