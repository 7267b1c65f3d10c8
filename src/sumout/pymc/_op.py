"""The sum over states as PyTensor Ops: its value, its gradient, and its Hessian times a vector."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor import config
from pytensor.gradient import DisconnectedType, grad_undefined
from pytensor.graph.basic import Apply, Variable, clone_get_equiv
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.rewriting.basic import register_canonicalize, register_specialize
from pytensor.xtensor.basic import XOp

from sumout.pymc._evaluator import Evaluator, join, split
from sumout.pymc._graphs import as_plain, has_dims, is_discrete, listed
from sumout.pymc._joint import Joint, JointOp
from sumout.pymc._summation import SummedJoint
from sumout.pytensor._registry import Conversion, plans
from sumout.pytensor._trace import Call, NeedsHostError

_KEPT_DATA_SETS = 4


class Evaluators:
    """An `Evaluator` for each of the last few sets of data, found by value, so that none is ever stale."""

    def __init__(self, joint: Joint) -> None:
        self.joint = joint
        self._recent: list[Evaluator] = []
        self.compiled_nodes: list[Apply] = []  # kept alive here for Numba's code, which can hold no object

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.joint,)

    def for_data(self, data: Sequence[Any]) -> Evaluator:
        for evaluator in self._recent:
            if all(map(_is_same, evaluator.summation.data, data)):
                return evaluator
        evaluator = Evaluator(SummedJoint(self.joint, data))
        self._recent = [evaluator, *self._recent][:_KEPT_DATA_SETS]
        return evaluator

    def current(self) -> Evaluator:
        return self.for_data([x.get_value(borrow=True) for x in self.joint.data])


def _is_same(old: Any, new: Any) -> bool:
    if not isinstance(old, np.ndarray):  # A sparse matrix.
        return old.shape == new.shape and not (old != new).nnz
    new = np.asarray(new)
    return old.shape == new.shape and old.tobytes() == new.tobytes()


def register_backends() -> None:
    """Let Numba and PyTensor's JAX backend run the Ops. They are slow to load, and `sample` needs neither."""
    from sumout.pymc import _backends  # noqa: F401


def _unpickled(kind: type["SummedOut"], evaluators: Evaluators) -> "SummedOut":
    register_backends()
    return kind(evaluators)


class SummedOut(JointOp):
    """Inputs are the parameters, then the data, then whatever a subclass adds."""

    __props__ = ("evaluators",)

    def __init__(self, evaluators: Evaluators) -> None:
        self.evaluators = evaluators
        self.joint = joint = evaluators.joint
        self.data = slice(len(joint.parameters), len(joint.parameters) + len(joint.data))
        self.continuous = [i for i, name in enumerate(joint.parameters) if not is_discrete(joint.draws[name])]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), self.evaluators)

    def __str__(self) -> str:
        return f"{type(self).__name__}{{{listed(self.evaluators.joint.summed)}}}"

    def make_node(self, *inputs: Variable) -> Apply:
        inputs = tuple(as_plain(x) if has_dims(x) else x for x in inputs)
        return Apply(self, inputs, [x.type() for x in self.like_outputs(inputs)])

    def like_outputs(self, inputs: Sequence[Variable]) -> list[Variable]:
        raise NotImplementedError

    def on_host(self, evaluator: Evaluator, flat: np.ndarray, inputs: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def in_jax(self, summation: SummedJoint, inputs: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        for cell, result in zip(outputs, self.results(node, inputs), strict=True):
            cell[0] = result

    def results(self, node: Apply, inputs: Sequence[Any]) -> list[np.ndarray]:
        evaluator, parameters = self.evaluators.for_data(inputs[self.data]), inputs[: self.data.start]
        if (shapes := [x.shape for x in parameters]) != evaluator.summation.shapes:
            names = self.evaluators.joint.parameters
            for name, given, shape in zip(names, shapes, evaluator.summation.shapes, strict=True):
                if given != shape:
                    raise ValueError(
                        f"`{name}` has shape {shape} with the present data, but its value has shape {given}."
                    )
        results = self.on_host(evaluator, join(parameters), inputs)
        return [np.asarray(x, output.type.dtype) for x, output in zip(results, node.outputs, strict=True)]

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def _of_continuous(self, summation: SummedJoint, inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The sum as a JAX function of the continuous parameters, and their values."""
        # Under `jit` the discrete parameters are traced, so that their values do not key the analysis.
        total, parameters = jax.jit(summation.checked), list(inputs[: self.data.start])

        def function(continuous: list[Any]) -> Any:
            given = dict(zip(self.continuous, continuous, strict=True))
            return total([given.get(i, x) for i, x in enumerate(parameters)])

        return function, [jnp.asarray(parameters[i]) for i in self.continuous]

    def _spread(self, inputs: Sequence[Variable], derivatives: Sequence[Variable]) -> list[Variable]:
        """A cotangent for every input, from those of the continuous parameters."""
        given = dict(zip(self.continuous, derivatives, strict=True))
        return [
            given[i]
            if i in given
            else pt.zeros_like(x, dtype=config.floatX)
            if is_discrete(x)
            else grad_undefined(self, i, x, "Data are constants in a sum over states.")
            for i, x in enumerate(inputs)
        ]


class Sum(SummedOut):
    def like_outputs(self, inputs: Sequence[Variable]) -> list[Variable]:
        return [pt.scalar(dtype=config.floatX)]

    def on_host(self, evaluator: Evaluator, flat: np.ndarray, inputs: Sequence[Any]) -> list[Any]:
        return [evaluator.value_and_gradient(flat)[0]]  # A second program would cost more than it saves.

    def in_jax(self, summation: SummedJoint, inputs: Sequence[Any]) -> list[Any]:
        function, continuous = self._of_continuous(summation, inputs)
        return [function(continuous)]

    def pullback(self, inputs: Sequence[Variable], outputs: Any, cotangents: Any) -> list[Variable]:
        _, *derivatives = SumAndGradient(self.evaluators)(*inputs, return_list=True)
        return self._spread(inputs, [cotangents[0] * derivative for derivative in derivatives])


class SumAndGradient(SummedOut):
    def like_outputs(self, inputs: Sequence[Variable]) -> list[Variable]:
        return [pt.scalar(dtype=config.floatX), *(inputs[i] for i in self.continuous)]

    def on_host(self, evaluator: Evaluator, flat: np.ndarray, inputs: Sequence[Any]) -> list[Any]:
        value, *derivatives = split(evaluator.value_and_gradient(flat), [(), *evaluator.summation.shapes])
        return [value, *(derivatives[i] for i in self.continuous)]

    def in_jax(self, summation: SummedJoint, inputs: Sequence[Any]) -> list[Any]:
        function, continuous = self._of_continuous(summation, inputs)
        value, derivatives = jax.value_and_grad(function)(continuous)
        return [value, *derivatives]

    def pullback(self, inputs: Sequence[Variable], outputs: Any, cotangents: Any) -> list[Variable]:
        weight, *directions = (
            pt.zeros_like(x) if isinstance(given.type, DisconnectedType) else given
            for x, given in zip(outputs, cotangents, strict=True)
        )
        products = HessianProduct(self.evaluators)(*inputs, *directions, return_list=True)
        return self._spread(
            inputs, [weight * x + product for x, product in zip(outputs[1:], products, strict=True)]
        )


class HessianProduct(SummedOut):
    """The Hessian times a vector. The last inputs are a direction for each continuous parameter."""

    def like_outputs(self, inputs: Sequence[Variable]) -> list[Variable]:
        return [inputs[i] for i in self.continuous]

    def on_host(self, evaluator: Evaluator, flat: np.ndarray, inputs: Sequence[Any]) -> list[Any]:
        shapes, given = (
            evaluator.summation.shapes,
            dict(zip(self.continuous, inputs[self.data.stop :], strict=True)),
        )
        direction = join([given.get(i, np.zeros(shape)) for i, shape in enumerate(shapes)])
        products = split(evaluator.curvature(flat, direction), shapes)
        return [products[i] for i in self.continuous]

    def in_jax(self, summation: SummedJoint, inputs: Sequence[Any]) -> list[Any]:
        function, continuous = self._of_continuous(summation, inputs)
        directions = [
            jnp.asarray(v, x.dtype) for v, x in zip(inputs[self.data.stop :], continuous, strict=True)
        ]
        return jax.jvp(jax.grad(function), [continuous], [directions])[1]


@plans(Sum, SumAndGradient, HessianProduct)
def _for_sumout(node: Apply) -> Conversion:
    def rule(call: Call, *inputs: Any) -> list[Any]:
        summation = op.evaluators.for_data(inputs[op.data]).summation
        if on_host and not call.trace.standalone:
            raise NeedsHostError("The ranges of unbounded variables are chosen at the first point.")
        return op.in_jax(summation, inputs)

    op, on_host = node.op, node.op.evaluators.current().summation.can_widen
    return Conversion(rule, tuple(range(op.data.start, op.data.stop)), folds="never", falls_back=on_host)


@register_canonicalize
@node_rewriter([Sum])
def sumout_lower_transforms(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The transforms of `pymc.dims` have no gradient until lowered, which PyMC omits in a Potential."""
    upstream = list(ancestors(node.inputs))
    if any(isinstance(x.type, RandomType) for x in upstream):  # The model's own graph, not its density.
        return None
    if not any(x.owner and isinstance(x.owner.op, XOp) for x in upstream):
        return None
    copies = clone_get_equiv(
        list(graph_inputs(node.inputs)), node.inputs, copy_inputs=False, copy_orphans=False
    )
    return [node.op(*rewrite_graph([copies[x] for x in node.inputs], include=["lower_xtensor"]))]


@register_specialize
@node_rewriter([Sum])
def sumout_reuse_value_of_gradient(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Where a graph has the gradient too, sum once."""
    for client, _ in fgraph.clients[node.inputs[0]] if node.inputs else ():
        if client.op == SumAndGradient(node.op.evaluators) and client.inputs == node.inputs:
            return client.outputs[:1]
    return None
