"""Bound the values of a random variable by interval arithmetic on the graph that draws it.

A range holds for every element, state and parameter. Where it is too wide the log density must rule the
extra values out. PyMC's own do, but a chain's indexes its matrix with them, so the rules for integers are as
tight as they can be. Intervals also cover parents that are continuous or unbounded, as in
`minimum(poisson, 5)`. An Op without a rule is left to the core's tables.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pytensor.scalar.basic as ps
from pymc.distributions.discrete import DiscreteUniformRV, DiscreteWeibullRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.multivariate import DirichletMultinomialRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor import math as reductions
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random import basic as random
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from sumout._discover.ranges import ranges
from sumout._graph.support import Discrete
from sumout._ir.program import trace
from sumout.errors import SumoutError
from sumout.pymc._graphs import is_discrete, plain_graph, shapes_of
from sumout.pytensor._host import HostNode
from sumout.pytensor._jaxify import trace_graph
from sumout.pytensor._values import is_array
from sumout.pytensor._versions import IfElse


class Range(NamedTuple):
    low: float
    high: float


ANYTHING, NOTHING = Range(-math.inf, math.inf), Range(math.inf, -math.inf)
_MAX_WIDENINGS = 2000  # of a scan's recurrent values, after which they count as unbounded
_MAX_TABULATED = 2**20  # states of one integer


def hull(parts: Iterable[Range]) -> Range:
    lows, highs = zip(NOTHING, *parts, strict=True)
    return Range(min(lows), max(highs))


def _spanning(values: Any) -> Range:
    values = np.asarray(values, float)
    if np.isnan(values).any():
        return ANYTHING
    return Range(float(values.min(initial=math.inf)), float(values.max(initial=-math.inf)))


def _product(left: Range, right: Range) -> Range:
    return _spanning([x * y if x and y else 0 for x in left for y in right])


def _quotient(left: Range, right: Range) -> Range:
    return ANYTHING if right.low <= 0 <= right.high else _spanning([x / y for x in left for y in right])


def _remainder(x: Range, divisor: Range, gap: int = 0) -> Range:
    """`gap` is how far a remainder stays below its divisor: 1 for integers."""
    if divisor.low <= 0:
        return ANYTHING
    return Range(0, min(divisor.high - gap, x.high if x.low >= 0 else math.inf))


def _rounded(x: Range) -> Range:
    return Range(float(np.floor(x.low)), float(np.ceil(x.high)))


def _ends(function: Callable[..., float]) -> Callable[..., Range]:
    """The rule of a function that falls in none of its arguments."""
    return lambda *xs: Range(*(float(function(*ends)) for ends in zip(*xs, strict=True)))


_ELEMENTWISE: dict[type, Callable[..., Range]] = {
    ps.Add: _ends(lambda *xs: sum(xs)),
    ps.Sub: lambda x, y: Range(x.low - y.high, x.high - y.low),
    ps.Neg: lambda x: Range(-x.high, -x.low),
    ps.Mul: lambda *xs: functools.reduce(_product, xs),
    ps.TrueDiv: _quotient,
    ps.IntDiv: lambda x, y: _ends(np.floor)(_quotient(x, y)),
    ps.Mod: _remainder,
    ps.Abs: lambda x: Range(max(0, x.low, -x.high), max(-x.low, x.high)),
    ps.Maximum: _ends(max),
    ps.Minimum: _ends(min),
    ps.Clip: lambda x, low, high: Range(
        min(max(x.low, low.low), high.low), max(min(x.high, high.high), low.high)
    ),
    ps.Floor: _ends(np.floor),
    ps.Ceil: _ends(np.ceil),
    ps.Switch: lambda _, x, y: hull([x, y]),
    ps.Second: lambda _, x: x,
    **dict.fromkeys([ps.Identity, ps.Cast], lambda x: x),
    **dict.fromkeys([ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.Trunc], _rounded),
}

# Ops whose result holds only values of the inputs at these positions.
_MOVES: dict[tuple[type, ...], slice] = {
    (DimShuffle, ViewOp, DeepCopyOp, CheckAndRaise, Reshape, SpecifyShape): slice(1),
    (basic.Alloc, basic.ScalarFromTensor, basic.TensorFromScalar, extra_ops.Repeat): slice(1),
    (subtensor.Subtensor, subtensor.AdvancedSubtensor, reductions.Max, reductions.Min): slice(1),
    (basic.MakeVector, basic.Join): slice(None),
    (IfElse,): slice(1, None),
    (basic.AllocEmpty,): slice(0),
}

# The ranges of a draw's least and greatest values, from those of its parameters.
_ZERO, _ONE, _ENDLESS = Range(0, 0), Range(1, 1), Range(math.inf, math.inf)
_DRAWS: dict[tuple[type[Any], ...], Any] = {
    (random.BernoulliRV, random.BetaRV): lambda of, *_: (_ZERO, _ONE),
    (DiscreteUniformRV, random.UniformRV): lambda of, low, high: (of(low), of(high)),
    (random.BinomialRV, random.BetaBinomialRV, random.MultinomialRV, DirichletMultinomialRV): (
        lambda of, n, *_: (_ZERO, of(n))
    ),
    (random.HyperGeometricRV,): lambda of, good, _, n: (_ZERO, _ends(min)(of(good), of(n))),
    (random.PoissonRV, random.NegBinomialRV, DiscreteWeibullRV): lambda of, *_: (_ZERO, _ENDLESS),
    (random.GeometricRV,): lambda of, *_: (_ONE, _ENDLESS),
}


class Ranges:
    """Ranges in a graph without inputs. `assumed` gives those of some variables outright."""

    def __init__(self, assumed: Mapping[Variable, Range]) -> None:
        self._ranges = dict(assumed)
        self._varies = dict.fromkeys(assumed, True)
        self._values: dict[Variable, Any] = {}
        self.ragged = False
        """Whether a draw has been met whose own bounds vary, by element or with other variables."""

    def of(self, variable: Variable) -> Range:
        if variable not in self._ranges:
            found = (
                self._inferred(variable) if self._is_varying(variable) else _spanning(self._value(variable))
            )
            found = ANYTHING if any(map(math.isnan, found)) else found
            if variable.type.dtype == "bool":
                found = found if set(found) <= {0, 1} else Range(0, 1)
            self._ranges[variable] = _rounded(found) if "int" in variable.type.dtype else found
        return self._ranges[variable]

    def _is_varying(self, variable: Variable) -> bool:
        for node in toposort([variable], blockers=self._varies):
            varies = not _reads_shape(node) and any(
                self._varies.get(x, x.owner is None and not isinstance(x, Constant)) for x in node.inputs
            )
            for output in node.outputs:
                self._varies.setdefault(
                    output, varies or isinstance(node.op, RNGConsumerOp | basic.AllocEmpty)
                )
        return self._varies.get(variable, not isinstance(variable, Constant))

    def _value(self, variable: Variable) -> Any:
        if isinstance(variable, Constant):
            return variable.data
        if variable not in self._values:
            node = variable.owner
            if _reads_shape(node):
                return np.array(shapes_of(node.inputs)[0])[getattr(node.op, "i", ...)]
            results = HostNode(node.clone())([self._value(x) for x in node.inputs])
            self._values.update(zip(node.outputs, results, strict=True))
        return self._values[variable]

    def _inferred(self, variable: Variable) -> Range:
        if (node := variable.owner) is None:
            return ANYTHING
        op, inputs = node.op, node.inputs
        if isinstance(op, RNGConsumerOp) and (drawn := self._of_draw(node)) is not None:
            return drawn
        if isinstance(op, OpFromGraph):
            return self.of(op.fgraph.bind(inputs)[variable.index])
        if isinstance(op, Scan):
            return hull([self._of_steps(node, variable), *map(self.of, _buffer_of(node, variable))])
        if _is_steps_of_scan(node):
            return self._of_steps(inputs[0].owner, inputs[0])
        if isinstance(op, Elemwise | ps.ScalarOp):
            kind = type(getattr(op, "scalar_op", op))
            if kind is ps.Clip and inputs[1] is inputs[0]:  # This is how Censored writes "no lower bound".
                kind, inputs = ps.Minimum, inputs[1:]
            if kind is ps.Mod and is_discrete(variable):
                return _remainder(self.of(inputs[0]), self.of(inputs[1]), gap=1)
            rule = _ELEMENTWISE.get(kind)
            return self._over_states(variable) if rule is None else rule(*map(self.of, inputs))
        if isinstance(op, reductions.Sum | reductions.Argmax | extra_ops.CumOp):
            return self._along_axes(node)
        moved = moved_inputs(node)
        return self._over_states(variable) if moved is None else hull(map(self.of, moved))

    def _over_states(self, variable: Variable) -> Range:
        """For an Op without a rule: its results in every state of the integers that it is computed from."""
        if variable.type.dtype == "bool" or isinstance(variable.owner.op, RNGConsumerOp):
            return ANYTHING

        def is_source(x: Variable) -> bool:
            return x is not variable and self._is_varying(x) and is_array(x) and is_discrete(x)

        def inputs(x: Variable) -> list[Variable]:
            return x.owner.inputs if x.owner and self._is_varying(x) and not is_source(x) else []

        ends = [x for x in walk([variable], inputs) if not inputs(x)]
        sources, fixed = (
            [x for x in ends if self._is_varying(x)],
            [x for x in ends if not self._is_varying(x)],
        )
        if not all(is_source(x) and 0 <= self.of(x).high - self.of(x).low < _MAX_TABULATED for x in sources):
            return ANYTHING  # It reads a continuous or an unbounded draw.
        spans = list(map(self.of, sources))
        supports = {
            i: Discrete(int(span.high - span.low) + 1, shape, int(span.low))
            for i, (span, shape) in enumerate(zip(spans, shapes_of(sources), strict=True))
        }
        arguments, (result,) = plain_graph(sources + fixed, [variable])
        function, data = (
            trace_graph(arguments, result, on_check=lambda x, _: x),
            list(map(self._value, fixed)),
        )

        def of_states(*states: Any) -> Any:
            return function(*(z.astype(x.dtype) for z, x in zip(states, sources, strict=True)), *data)

        with contextlib.suppress(SumoutError), jax.enable_x64(True):
            kinds = [jax.ShapeDtypeStruct(own.shape, int) for own in supports.values()]
            return Range(*map(float, ranges(trace(of_states, kinds), supports)[0]))
        return ANYTHING

    def _along_axes(self, node: Apply) -> Range:
        op, (x,) = node.op, node.inputs
        sizes = np.array(shapes_of([x])[0], int)
        count = int(np.prod(sizes if op.axis is None else sizes[np.array(op.axis, int)]))
        if isinstance(op, reductions.Argmax):
            return Range(0, count - 1)
        if isinstance(op, reductions.Sum):
            return _product(self.of(x), Range(count, count))
        return _product(self.of(x), Range(1, count)) if op.mode == "add" else ANYTHING

    def _of_draw(self, node: Apply) -> Range | None:
        op = node.op
        if isinstance(op, random.CategoricalRV):
            (p,) = op.dist_params(node)
            return Range(0, (p.type.shape[-1] or shapes_of([p])[0][-1]) - 1)
        if isinstance(op, MixtureRV):
            self.ragged = True
            return hull(map(self.of, node.inputs[2:]))
        if isinstance(op, TruncatedRV):
            base = self.of(truncated_base(node))
            least, greatest = self._between(*map(self.of, node.inputs[-2:]))
            return Range(float(np.ceil(max(base.low, least))), float(np.floor(min(base.high, greatest))))
        for classes, rule in _DRAWS.items():
            if isinstance(op, classes):
                return self._between(*rule(self.of, *op.dist_params(node)))
        return None

    def _between(self, least: Range, greatest: Range) -> Range:
        self.ragged |= least.low != least.high or greatest.low != greatest.high
        return Range(least.low, greatest.high)

    def _of_steps(self, node: Apply, output: Variable) -> Range:
        """The range of what a scan's steps give. Recurrent values widen until they hold still."""
        op, inputs, info = node.op, node.inputs, node.op.info
        if info.n_mit_mot or output.index >= info.n_mit_sot + info.n_sit_sot + info.n_nit_sot:
            return ANYTHING
        buffers = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
        rows, states = [x[0] for x in op.outer_seqs(inputs)], [x[0] for x in buffers]
        tapped = [x for x, taps in zip(states, info.tap_array, strict=True) for _ in taps]
        untraced = [x.type() for x in op.outer_untraced_sit_sot(inputs)]
        results = op.fgraph.bind([*rows, *tapped, *untraced, *op.outer_non_seqs(inputs)])
        fixed = dict(zip(rows, map(self.of, op.outer_seqs(inputs)), strict=True))
        known = {x: found for x, found in self._ranges.items() if self._varies.get(x)}
        recurrent, steps = list(map(self.of, buffers)), self.of(inputs[0]).high
        for step in range(1, _MAX_WIDENINGS + 2):
            recurrent = recurrent if step <= _MAX_WIDENINGS else [ANYTHING] * len(states)
            body = Ranges(known | fixed | dict(zip(states, recurrent, strict=True)))
            found = body.of(results[output.index])
            wider = [
                hull([old, body.of(new)]) if "int" in new.type.dtype or new.type.dtype == "bool" else ANYTHING
                for old, new in zip(recurrent, results, strict=False)
            ]
            if wider == recurrent or step >= steps:
                break
            recurrent = wider
        self.ragged |= body.ragged
        return found


def moved_inputs(node: Apply) -> list[Variable] | None:
    """If the node only rearranges values, the inputs that they come from."""
    op = node.op
    if isinstance(op, subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor) and op.set_instead_of_inc:
        return node.inputs[:2]
    return next((node.inputs[where] for classes, where in _MOVES.items() if isinstance(op, classes)), None)


def truncated_base(node: Apply) -> Variable:
    """A draw of the distribution that a Truncated cuts."""
    return node.op.base_rv_op.make_node(*node.inputs[:-2]).default_output()


def _reads_shape(node: Apply) -> bool:
    return isinstance(node.op, Shape | Shape_i)


def _buffer_of(node: Apply, output: Variable) -> list[Variable]:
    """The input that holds the initial rows of a scan's output, if it has any."""
    buffers = [*node.op.outer_mitsot(node.inputs), *node.op.outer_sitsot(node.inputs)]
    return buffers[output.index : output.index + 1]


def _is_steps_of_scan(node: Apply) -> bool:
    """Whether this is `scan` cutting the initial rows from one of its outputs."""
    if not isinstance(node.op, subtensor.Subtensor) or not node.inputs[0].owner:
        return False
    output, *indices = node.inputs
    if not isinstance(output.owner.op, Scan) or output.index >= len(taps := output.owner.op.info.tap_array):
        return False
    rows, *_ = subtensor.unflatten_index_variables(indices, node.op.idx_list)
    is_tail = isinstance(rows, slice) and rows.step is None and isinstance(rows.start, Constant)
    return is_tail and rows.start.data >= -min(taps[output.index])
