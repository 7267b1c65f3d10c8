"""One call of the user's function, as a function from arrays to named arrays."""

import dataclasses
import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Primitive

from sumout import dtypes
from sumout._base.paths import argument_paths, result_paths
from sumout._debug.intercept.callback import callback_transform
from sumout._debug.replay.trace import Params, is_traced, results_of
from sumout._ir.source import SourceLine
from sumout.errors import TracedStructureError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outputs:
    """A result as named arrays."""

    arrays: OrderedDict[Any, Any]  # By path.
    # The tree and its other leaves. If None, two results are compared on the paths that they share.
    layout: str | None = dataclasses.field(default=None, metadata={"static": True})


class Finding(NamedTuple):
    """What is wrong with the output at `path`."""

    path: Any
    text: str
    line: SourceLine | None = None


class Tolerance(NamedTuple):
    """What the user asked for."""

    rtol: float | None
    atol: float


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """A function of arrays, with the `inputs` to check it at and their `names`."""

    run: Callable[..., Outputs]
    inputs: Sequence[jax.Array]
    names: Sequence[str]
    tolerance: Tolerance | None

    def call(self, fun: Callable[..., Any] | None = None, inputs: Sequence[Any] | None = None) -> Any:
        """Call `fun`, or else `run`, on copies, since it may donate its arguments."""
        return (fun or self.run)(*map(jnp.copy, self.inputs if inputs is None else inputs))

    def fresh(self) -> Callable[..., Outputs]:
        """`run` as a new object, so that JAX has no trace of it cached."""
        run = self.run
        return lambda *inputs: run(*inputs)

    def compiled(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """For what is called many times. A function that `jit` refuses is still checked in other ways."""
        return fun if self.program is None else jax.jit(fun)

    @functools.cached_property
    def expected(self) -> Outputs:
        return self.call()

    @functools.cached_property
    def program(self) -> Jaxpr | None:
        try:
            return jax.make_jaxpr(self.fresh())(*self.inputs)
        except Exception:
            return None

    @functools.cached_property
    def operations(self) -> set[tuple[str, Any, Any]]:
        """The name, first operand's dtype and result's dtype of each primitive, at any depth."""
        seen = set()

        def record(primitive: Primitive, values: list[Any], params: Params) -> Any:
            result = primitive.bind(*values, **params)
            for array in results_of(primitive, result):
                seen.add((primitive.name, _dtype(values[0]) if values else None, _dtype(array)))
            return result

        watched = callback_transform(self.run, record)
        self.call(watched if self.program is None else functools.partial(jax.eval_shape, watched))
        return seen

    def uses(self, *names: str, on: Callable[[Any], bool] = lambda dtype: True) -> bool:
        return any(name in names and on(dtype) for name, dtype, _ in self.operations)

    @functools.cached_property
    def eps(self) -> float:
        """The rounding error of the coarsest floating dtype that takes part."""
        found = [x.dtype for x in (*self.inputs, *self.expected.arrays.values())]
        found += [dtype for _, _, dtype in self.operations if dtype is not None]
        sizes = [float(jnp.finfo(dtype).eps) for dtype in found if dtypes.is_inexact(dtype)]
        return max(sizes, default=float(jnp.finfo(dtypes.default_float()).eps))


def _dtype(value: Any) -> Any:
    return getattr(jax.typeof(value), "dtype", None)


@dataclasses.dataclass(frozen=True)
class SplitCall:
    """The user's arguments, split into the arrays that transforms act on and the leaves that stay put."""

    fun: Callable[..., Any]
    structure: Any
    leaves: list[Any]
    names: list[str]
    moving: list[int]

    @classmethod
    def of(cls, fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> "SplitCall":
        leaves, structure = jax.tree.flatten((args, kwargs))
        if is_traced(leaves):
            raise TypeError("check_transforms needs concrete arguments, so call it outside any transform.")
        leaves = [_canonical(x) if _is_data(x) and type(x) not in (float, complex) else x for x in leaves]
        moving = [i for i, leaf in enumerate(leaves) if _is_data(leaf)]
        return cls(fun, structure, leaves, argument_paths(fun, args, kwargs), moving)

    def apply(self, fun: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        moved = dict(zip(self.moving, inputs, strict=True))
        leaves = [moved.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        return fun(*args, **kwargs)

    def case(self, tolerance: Tolerance | None = None) -> Case:
        inputs = [dtypes.convert(self.leaves[i]) for i in self.moving]
        names = [self.names[i] for i in self.moving]
        return Case(lambda *values: _outputs(self.apply(self.fun, values)), inputs, names, tolerance)

    def holding_floats(self) -> "SplitCall":
        return self._holding(lambda leaf: not isinstance(leaf, jax.Array))

    def holding_what_cannot_be_traced(self) -> "SplitCall":
        """A Python float beside arrays may be a setting, and integers may give a model its structure."""
        error = self._trace_error()
        if error is None or not self.holding_floats().moving:
            return self
        options = [self.holding_floats()]
        if isinstance(error, TracedStructureError):
            options += [call._holding(_holds_integers) for call in (self, *options)]
        return next(
            (call for call in options if call.moving != self.moving and not call._trace_error()), self
        )

    def _holding(self, is_held: Callable[[Any], bool]) -> "SplitCall":
        return dataclasses.replace(self, moving=[i for i in self.moving if not is_held(self.leaves[i])])

    def _trace_error(self) -> Exception | None:
        case = self.case()
        try:
            jax.eval_shape(case.run, *case.inputs)
        except Exception as error:
            return error
        return None


def _holds_integers(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and dtypes.is_integral(leaf.dtype)


def _canonical(leaf: Any) -> jax.Array:
    """A float64 array made while x64 was on is float32 to JAX once it is off."""
    array = dtypes.convert(leaf)
    return array if jax.typeof(array).weak_type else dtypes.convert(array, array.dtype)


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | float | complex):
        return True
    if isinstance(leaf, type | np.integer | np.bool_) or not hasattr(leaf, "dtype"):
        return False
    return hasattr(leaf, "__array__") and dtypes.is_numeric(np.asarray(leaf).dtype)


def as_numbers(array: Any) -> Any:
    is_key = isinstance(array, jax.Array) and dtypes.is_key(array.dtype)
    return jax.random.key_data(array) if is_key else array


def _outputs(result: Any) -> Outputs:
    leaves, structure = jax.tree.flatten(result)
    arrays, others = OrderedDict(), []
    for path, leaf in zip(result_paths(result), leaves, strict=True):
        if _is_data(leaf) or isinstance(leaf, int | np.integer | np.bool_):
            arrays[path] = as_numbers(dtypes.convert(leaf))
        else:
            others.append(f"{path} = {leaf!r}")
    return Outputs(arrays, re.sub(r" at 0x\w+", "", ", ".join([str(structure), *others])))
