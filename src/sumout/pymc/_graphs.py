"""Small questions about PyTensor graphs and the variables of a model."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable, clone_get_equiv
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.subtensor import AdvancedSubtensor
from pytensor.tensor.variable import TensorVariable

from sumout._ir.source import is_installed, is_machinery

ON_HOST = Mode(linker="py", optimizer="fast_compile")


def as_plain(variable: Variable) -> TensorVariable:
    """A tensor with positional axes, also for a variable of `pymc.dims`."""
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def has_dims(variable: Variable) -> bool:
    return hasattr(variable.type, "dims")


def like(variable: Variable, tensor: Variable) -> Variable:
    """The tensor in the variable's own type."""
    return variable.type.filter_variable(tensor)


def plain_graph(
    inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """A copy of a graph on new inputs, whose axes are positional."""
    fresh = [as_plain(x).type(name=x.name) if has_dims(x) else x.type(name=x.name) for x in inputs]
    memo = {x: like(x, own) for x, own in zip(inputs, fresh, strict=True)}
    copies = clone_get_equiv(inputs, outputs, copy_orphans=False, memo=memo)
    return fresh, [copies[x] for x in outputs]


def is_discrete(variable: Variable) -> bool:
    return np.dtype(variable.type.dtype).kind in "biu"


def readers(
    outputs: Sequence[Variable], sources: Iterable[Variable], opaque: Collection[Variable] = ()
) -> set[Variable]:
    """The sources, and all on the way to `outputs` that is computed from one, except through `opaque`."""
    found = set(sources)
    for node in toposort(outputs):
        if any(x in found for x in node.inputs):
            found.update(x for x in node.outputs if x not in opaque)
    return found


def select_among_candidates(
    graph: FunctionGraph, states: Sequence[Variable], parameters: Sequence[Variable]
) -> None:
    """Write `x[rows, k]` as a choice among `x[rows, 0]`, `x[rows, 1]` and so on.

    That is done where `x` reads the states and `k` a parameter. JAX joins the two indices in one array, which
    would hide that `rows` is known.
    """

    def selected(x: Variable, indices: list[Variable]) -> Variable:
        axis = next((i for i, index in enumerate(indices) if index in free), None)
        if axis is None:
            return x[tuple(indices)]
        places, index = pt.arange(x.shape[axis]), indices[axis]
        options = pt.shape_padright(places, max(own.ndim for own in indices))
        hit = pt.shape_padright(pt.eq(options, places[index]), x.ndim - len(indices))
        return pt.where(hit, selected(x, [*indices[:axis], options, *indices[axis + 1 :]]), 0).sum(0)

    summed, free = readers(graph.outputs, states), readers(graph.outputs, parameters)
    for node in reversed(graph.toposort()):
        if isinstance(node.op, AdvancedSubtensor) and node.inputs[0] in summed:
            (x, *indices), (old,) = node.inputs, node.outputs
            has_no_slices = list(node.op.idx_list) == list(range(len(indices)))
            are_integers = all(index.dtype != "bool" for index in indices)
            if len(indices) > 1 and has_no_slices and are_integers and not free.isdisjoint(indices):
                graph.replace(old, like(old, selected(x, indices).astype(old.dtype)))


def shapes_of(variables: Sequence[Variable]) -> list[tuple[int, ...]]:
    """The shapes of variables whose graphs have no inputs. Nothing is drawn where PyTensor can infer them."""
    unknown = [x for x in variables if None in x.type.shape]
    folded = constant_fold([as_plain(x).shape for x in unknown], raise_not_constant=False) if unknown else ()
    found = {
        x: shape.eval(mode=ON_HOST) if isinstance(shape, Variable) else shape
        for x, shape in zip(unknown, folded, strict=True)
    }
    return [tuple(map(int, found.get(x, x.type.shape))) for x in variables]


def described(variable: Variable) -> str:
    """The variable's name, with the line of the user's code that made it if PyTensor kept that."""
    for filename, lineno, *_ in reversed(next(iter(getattr(variable.tag, "trace", [])), [])):
        if not (is_installed(filename) or is_machinery(filename)):
            return f"`{variable.name}` ({Path(filename).name}:{lineno})"
    return f"`{variable.name}`"


def listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names if len(names) <= most else [*names[: most - 1], "...", names[-1]])
