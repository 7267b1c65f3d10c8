"""Turn a slice at a moving position into a window whose width alone is static."""

from collections import Counter
from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.scalar import Add, Cast, Mul, Neg, Sub
from pytensor.tensor.basic import Alloc, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape_i
from pytensor.tensor.subtensor import IncSubtensor, Subtensor, unflatten_index_variables

from sumout.pytensor._dependence import value_ancestors
from sumout.pytensor._lower.ops import GetWindow, SetWindow, WindowBounds

# A sum of multiples of variables; the key None holds the constant term.
type Affine = Counter[Variable | None]


def _is_integer(variable: Variable) -> bool:
    return "int" in variable.type.dtype


def _affine(variable: Variable, scale: int, total: Affine, depth: int = 8) -> None:
    """Add `scale * variable` to `total`."""
    if isinstance(variable, Constant):
        total[None] += scale * int(variable.data)
        return
    op, *inputs = variable.owner_op_and_inputs if depth else [None]
    op = op.scalar_op if isinstance(op, Elemwise) and all(map(_is_integer, inputs)) else op
    if isinstance(op, Add | Sub | Neg | Mul) and variable.type.dtype not in ("int32", "int64"):
        op = None  # It may wrap round: PyTensor writes `i - 1` as `i + 255` for an unsigned byte.
    unknown = [x for x in inputs if not isinstance(x, Constant)]
    terms: list[tuple[Variable, int]] = []
    if isinstance(op, ScalarFromTensor | TensorFromScalar | Add):
        terms = [(x, scale) for x in inputs]
    elif isinstance(op, Cast) and variable.type.dtype == "int64" and _is_integer(inputs[0]):
        terms = [(inputs[0], scale)]
    elif isinstance(op, Sub):
        terms = [(inputs[0], scale), (inputs[1], -scale)]
    elif isinstance(op, Neg):
        terms = [(inputs[0], -scale)]
    elif isinstance(op, Mul) and len(unknown) == 1:
        for factor in inputs:
            scale *= int(factor.data) if isinstance(factor, Constant) else 1
        terms = [(unknown[0], scale)]
    else:
        total[variable] += scale
    for term, factor in terms:
        _affine(term, factor, total, depth - 1)


def width_terms(start: Variable, stop: Variable) -> tuple[dict[Variable | None, int], bool]:
    """`stop - start` as multiples of variables, and whether any variable cancelled."""
    total: Affine = Counter()
    _affine(stop, 1, total)
    _affine(start, -1, total)
    cancelled = any(variable is not None and factor == 0 for variable, factor in total.items())
    return {variable: factor for variable, factor in total.items() if factor}, cancelled


def _as_int64(variable: Variable) -> Variable:
    return pt.as_tensor_variable(variable).astype("int64")


def _can_move(bound: Variable) -> bool:
    """Whether the bound depends on the value of an input, and not only on shapes."""
    return any(x.owner is None and not isinstance(x, Constant) for x in value_ancestors([bound], []))


def _length(x: Variable, axis: int) -> Variable:
    """The length of an axis, if possible without `x` itself, which the host would have to wait for."""
    while x.owner is not None and x.type.shape[axis] is None:
        op, *inputs = x.owner_op_and_inputs
        if isinstance(op, Alloc):
            return inputs[1 + axis]
        if isinstance(op, Elemwise):
            x = next((source for source in inputs if source.type.shape[axis] != 1), inputs[0])
        elif isinstance(op, IncSubtensor | SetWindow) or (isinstance(op, GetWindow) and op.axis != axis):
            x = inputs[0]
        else:
            break
    return Shape_i(axis)(x) if x.type.shape[axis] is None else _as_int64(x.type.shape[axis])


def _bounds(x: Variable, axis: int, index: slice, staged: bool) -> Sequence[Variable] | None:
    """The start and width of a moving slice, or None if its bounds should simply be static."""
    start, stop, step = index.start, index.stop, index.step
    if start is None or stop is None or not (_can_move(start) and _can_move(stop)):
        return None
    if step is not None and not (isinstance(step, Constant) and step.data >= 1):
        return None
    if staged:
        return WindowBounds()(_length(x, axis), start, stop)
    terms, cancelled = width_terms(start, stop)
    if not cancelled:
        return None
    width = _as_int64(terms.pop(None, 0))
    for variable, factor in terms.items():
        width = width + factor * _as_int64(variable)
    return _as_int64(start), width


def lower_windows(op: Subtensor | IncSubtensor, inputs: Sequence[Variable], staged: bool) -> Variable | None:
    """Rewrite a read or write through moving slices.

    In a staged graph the host clips the bounds before each call. Elsewhere the position is traced,
    so the width is the algebraic difference of the bounds, and the window is checked to fit.
    """
    reads = isinstance(op, Subtensor)
    indices = list(unflatten_index_variables(inputs[1 if reads else 2 :], op.idx_list))
    block, windows = inputs[0], []
    for axis, index in enumerate(indices):
        if isinstance(index, slice) and (bounds := _bounds(inputs[0], axis, index, staged)):
            windows.append((axis, block, bounds))
            block, indices[axis] = GetWindow(axis, staged)(block, *bounds), slice(None, None, index.step)
    if not windows:
        return None
    if reads:
        return block[tuple(indices)]
    view = block[(*indices,)]
    if view is block:
        view = Subtensor(())(block)
    block = view.set(inputs[1]) if op.set_instead_of_inc else view.inc(inputs[1])
    for axis, whole, bounds in reversed(windows):
        block = SetWindow(axis)(whole, block, *bounds)
    return block
