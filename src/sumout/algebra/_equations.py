"""The algebra's commonest kernels, written straight down as JAX equations.

Most of the time to trace an operation goes on inferring its type, which named axes already give. The
result is an ordinary call of ordinary primitives, so every transformation sees through it.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import DebugInfo, Jaxpr, JaxprEqn, Literal, Primitive, Var, new_jaxpr_eqn, no_effects
from jax.extend.core import primitives as p

from sumout._base.arrays import Array, Shape
from sumout._base.semiring import ADD, LOGADDEXP, MAXIMUM, MINIMUM, MUL, Monoid

COMBINES = {ADD: p.add_p, MUL: p.mul_p, MAXIMUM: p.max_p, MINIMUM: p.min_p}
REDUCES = {ADD, MUL, MAXIMUM, MINIMUM, LOGADDEXP}
_REDUCTIONS = {ADD: p.reduce_sum_p, MUL: p.reduce_prod_p, MAXIMUM: p.reduce_max_p, MINIMUM: p.reduce_min_p}
# The parameters that `lax` gives when it is asked for nothing special.
_DEFAULTS: dict[Primitive, dict[str, Any]] = {
    p.broadcast_in_dim_p: {"sharding": None},
    p.convert_element_type_p: {"weak_type": False, "sharding": None},
    p.exp_p: {"accuracy": None},
    p.log_p: {"accuracy": None},
    p.mul_p: {"out_dtype": None},
    p.reduce_max_p: {"out_sharding": None},
    p.reduce_min_p: {"out_sharding": None},
    p.reduce_sum_p: {"out_sharding": None},
    p.reshape_p: {"dimensions": None, "sharding": None},
}
_FLOATS = (np.dtype("float32"), np.dtype("float64"))
_type_of = functools.lru_cache(maxsize=4096)(ShapedArray)


class Value(NamedTuple):
    atom: Any
    shape: Shape


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def suit(*arrays: Array) -> bool:
    """Whether these are being traced, and are floats of one dtype that are not empty, weak or sharded."""
    dtype, traced = arrays[0].dtype, False
    for values in arrays:
        if values.dtype != dtype or 0 in values.shape:
            return False
        if isinstance(values, jax.core.Tracer):
            traced = True
            if jax.typeof(values) != _type_of(values.shape, dtype):
                return False
    return traced and dtype in _FLOATS


def call(kernel: Callable[..., Value], options: tuple[Hashable, ...], *arrays: Array) -> Array:
    """`kernel(equations, *options, *arrays)`, for arrays that `suit`."""
    program = _program(kernel, options, arrays[0].dtype, *(values.shape for values in arrays))
    return p.closed_call_p.bind(*arrays, call_jaxpr=program)[0]


@functools.lru_cache(maxsize=4096)
def _program(kernel: Callable[..., Value], options: tuple, dtype: np.dtype, *shapes: Shape) -> Jaxpr:
    equations = Equations(dtype)
    operands = [Value(Var(_type_of(shape, dtype)), shape) for shape in shapes]
    result = kernel(equations, *options, *operands)
    about = DebugInfo("sumout.algebra", kernel.__name__, None, ("result",))
    return Jaxpr(
        (), [operand.atom for operand in operands], [result.atom], equations.written, no_effects, about
    )


class Equations:
    """Each method appends the equations for one array operation."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.written = dtype, list[JaxprEqn]()

    def _apply(self, primitive: Primitive, shape: Shape, /, *operands: Value | float, **params: Any) -> Value:
        result = Var(_type_of(shape, np.dtype(bool) if primitive is p.eq_p else self.dtype))
        atoms = [
            x.atom if isinstance(x, Value) else Literal(self.dtype.type(x), _type_of((), self.dtype))
            for x in operands
        ]
        params.update(_DEFAULTS.get(primitive, {}))
        self.written.append(new_jaxpr_eqn(atoms, [result], primitive, params, no_effects))
        return Value(result, shape)

    def reshape(self, values: Value, shape: Shape) -> Value:
        return values if shape == values.shape else self._apply(p.reshape_p, shape, values, new_sizes=shape)

    def transpose(self, values: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return values
        shape = tuple(values.shape[axis] for axis in order)
        return self._apply(p.transpose_p, shape, values, permutation=tuple(order))

    def lay_out(self, values: Value, places: Sequence[int], ndim: int) -> Value:
        order = sorted(range(len(places)), key=places.__getitem__)
        sizes = dict(zip(places, values.shape, strict=True))
        return self.reshape(self.transpose(values, order), tuple(sizes.get(axis, 1) for axis in range(ndim)))

    def cut(self, values: Value, axis: int, start: int, stop: int) -> Value:
        if stop - start == (shape := values.shape)[axis]:
            return values
        low, high = resized((0,) * len(shape), axis, start), resized(shape, axis, stop)
        bounds = {"start_indices": low, "limit_indices": high, "strides": None}
        return self._apply(p.slice_p, resized(shape, axis, stop - start), values, **bounds)

    def join(self, first: Value, second: Value, axis: int) -> Value:
        shape = resized(first.shape, axis, first.shape[axis] + second.shape[axis])
        return self._apply(p.concatenate_p, shape, first, second, dimension=axis)

    def unit(self, monoid: Monoid, shape: Shape) -> Value:
        return self._apply(p.broadcast_in_dim_p, shape, monoid.unit, shape=shape, broadcast_dimensions=())

    def combine(self, monoid: Monoid, left: Value, right: Value) -> Value:
        return self._apply(COMBINES[monoid], tuple(map(max, left.shape, right.shape)), left, right)

    def reduce(self, monoid: Monoid, values: Value, axes: Sequence[int]) -> Value:
        rest = tuple(size for axis, size in enumerate(values.shape) if axis not in axes)
        if monoid is not LOGADDEXP:
            return self._apply(_REDUCTIONS[monoid], rest, values, axes=tuple(sorted(axes)))
        top = self.reduce(MAXIMUM, self._apply(p.stop_gradient_p, values.shape, values), axes)
        largest = float(np.finfo(self.dtype).max)
        shift = self._apply(p.clamp_p, rest, -largest, top, largest)
        shift = self.reshape(shift, tuple(1 if axis in axes else n for axis, n in enumerate(values.shape)))
        weights = self._apply(p.exp_p, values.shape, self._apply(p.sub_p, values.shape, values, shift))
        # Where all terms are minus infinity `top` is the answer, and a total of 1 keeps derivatives zero.
        empty = self._apply(p.eq_p, rest, top, -math.inf)
        empty = self._apply(p.convert_element_type_p, rest, empty, new_dtype=self.dtype)
        total = self.combine(ADD, self.reduce(ADD, weights, axes), empty)
        return self.combine(ADD, self._apply(p.log_p, rest, total), top)
