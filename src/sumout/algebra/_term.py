"""Terms: lazy, immutable arrays with named axes.

A term's operators and methods build its subclasses, whose modules import this one. So each of those modules
enters what it builds in `BUILDERS`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._graph.variables import DEFAULT_BUDGET, checked_budget
from sumout.algebra import _graph
from sumout.algebra._monoids import Monoid, widen
from sumout.algebra._names import Names, Sizes, abridged, align, as_names, listed, merge_sizes, require_known
from sumout.errors import AxisError

BUILDERS: dict[str, Callable[..., "Term"]] = {}
# One list for each open tape.
RECORDINGS: ContextVar[tuple[list["Term"], ...]] = ContextVar("recordings", default=())
_OWNER: ContextVar["Term | None"] = ContextVar("owner", default=None)


@contextmanager
def on_behalf_of(owner: "Term") -> Iterator[None]:
    """Terms built here live as long as the owner, so they belong to its trace, and go on no tape."""
    tokens = _OWNER.set(owner), RECORDINGS.set(())
    try:
        yield
    finally:
        _OWNER.reset(tokens[0])
        RECORDINGS.reset(tokens[1])


def derived[T](build: Callable[[Any], T]) -> cached_property[T]:
    """A property of a term that builds other terms, once."""

    @functools.wraps(build)
    def get(term: "Term") -> T:
        with on_behalf_of(term):
            return build(term)

    return cached_property(get)


class Rewrite(NamedTuple):
    """A cheaper term with the same value, and the terms beneath the original that it does without."""

    term: "Term"
    bypassed: Sequence["Term"]


def _operator(name: str, reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    def method(self: "Term", other: Any) -> "Term":
        return BUILDERS[name](other, self) if reflected else BUILDERS[name](self, other)

    return method


class Term:
    """An array with named axes that is computed when it is evaluated. Terms compare by identity.

    A subclass passes its operands and its sizes by name to `__init__`, and defines `compute`.
    """

    operands: tuple["Term", ...]
    sizes: Sizes
    names: tuple[str, ...]
    _trace: Any

    __array_ufunc__ = None  # NumPy then leaves `array * term` to the term.
    _value: Array = None
    _absorbs_factors = False  # Whether a sum of a product with this term is cheaper than the term itself.

    def __init__(self, operands: Iterable["Term"], sizes: Sizes) -> None:
        trace = get_opaque_trace_state() if (owner := _OWNER.get()) is None else owner._trace
        vars(self).update(
            operands=tuple(operands), sizes=MappingProxyType(dict(sizes)), names=tuple(sizes), _trace=trace
        )
        for recording in RECORDINGS.get():
            recording.append(self)

    def __init_subclass__(cls) -> None:
        # A term that crosses a JAX transformation is evaluated, and arrives as a Tensor.
        jax.tree_util.register_pytree_node(cls, _flatten, _unflatten)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            raise AttributeError(f"Terms are immutable, so `{name}` cannot be changed. Build a new term.")
        self.__dict__[name] = value

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"Terms are immutable, so `{name}` cannot be deleted.")

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        """A term is pickled as its value."""
        return Tensor, (self.evaluate(*self.names), self.names)

    def compute(self, *arrays: Array) -> Array:
        """The value from those of the operands. Every array has its axes in the order of its `names`."""
        raise NotImplementedError(f"{type(self).__name__} must define `compute`.")

    def is_batched_over(self, name: str) -> bool:
        """Whether each position along this axis reads only the same position of the operands."""
        return False

    @property
    def entries(self) -> int:
        return math.prod(self.sizes.values())

    def evaluate(self, *names: str, memory_budget: float = DEFAULT_BUDGET) -> jax.Array:
        """The array, with its axes in the order of `names`.

        Raises:
            AxisError: Unless `names` has each of the term's once.
            IntractableError: If a table would take more bytes than `memory_budget`.

        Examples:
            >>> from sumout.algebra import Tensor
            >>> (Tensor([1.0, 2.0], "i") * Tensor([1.0, 10.0], "j")).evaluate("j", "i").tolist()
            [[1.0, 2.0], [10.0, 20.0]]
        """
        require_known(as_names(names), self.sizes, "evaluate along", self.brief)
        if len(set(names)) != len(names) or len(names) != len(self.names):
            raise AxisError(
                f"To evaluate {self!r}, give each of its names once: {listed(self.names)}. "
                f"Got {listed(names)}."
            )
        values = align(_graph.value_of(self, checked_budget(memory_budget)), self.names, names)
        return values if isinstance(values, jax.Array) else jnp.asarray(values)

    def reduce(self, op: "Op", names: Names | None = None) -> "Term":
        """Combine the entries along `names`, or along all axes. A sum eliminates; a product is a plate.

        Raises:
            AxisError: If a name is unknown.

        Examples:
            >>> from sumout.algebra import Tensor, ops
            >>> Tensor([[1.0, 5.0], [3.0, 2.0]], ("i", "j")).reduce(ops.max, "j").evaluate("i").tolist()
            [5.0, 3.0]
        """
        return BUILDERS["reduce"](self, op, self.names if names is None else names)

    def __call__(self, /, **indices: Any) -> "Term":
        """Replace axes, all at once, each by a name, an integer, a slice or a term of integers.

        Raises:
            AxisError: If a name is unknown, or an index is out of range.

        Examples:
            >>> from sumout.algebra import Tensor
            >>> Tensor([[1.0, 5.0], [3.0, 2.0]], ("i", "j"))(i="k", j=0).evaluate("k").tolist()
            [1.0, 3.0]
        """
        return BUILDERS["substitute"](self, indices)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> "Term":
        """Apply an element-wise JAX function, such as `jnp.exp`.

        Examples:
            >>> import jax.numpy as jnp
            >>> from sumout.algebra import Tensor
            >>> Tensor([4.0, 9.0], "i").map(jnp.sqrt).evaluate("i").tolist()
            [2.0, 3.0]
        """
        return BUILDERS["map"](function, self)

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)

    def __neg__(self) -> "Term":
        return self.map(_negative)

    def __pos__(self) -> "Term":
        return self

    def __invert__(self) -> "Term":
        return self.map(jnp.logical_not)

    def __abs__(self) -> "Term":
        return self.map(jnp.abs)

    def __pow__(self, exponent: float) -> "Term":
        def power(values: Array) -> Array:
            return dtypes.as_float(values) ** exponent

        return NotImplemented if isinstance(exponent, Term) else self.map(power)

    def __rpow__(self, base: float) -> "Term":
        def exponential(values: Array) -> Array:
            return base ** dtypes.as_float(values)

        return self.map(exponential)

    def __bool__(self) -> bool:
        raise TypeError(f"{self!r} is lazy and has no truth value. Use `|` and `&`, or evaluate it first.")

    def __repr__(self) -> str:
        return _graph.nested(self)

    def __str__(self) -> str:
        return _graph.listing(self)

    @property
    def brief(self) -> "_Brief":
        """Formats as the term's `repr`, so a message costs nothing until it is needed."""
        return _Brief(self)

    def show(self, operands: Sequence[str]) -> str:
        """The term as text, given that of its operands."""
        return f"{type(self).__name__}({abridged(operands, 4)})"

    def show_sizes(self) -> str:
        return abridged([f"{name}={size}" for name, size in self.sizes.items()])

    def _inputs(self) -> Sequence["Term"]:
        """The terms whose values `compute` takes."""
        return self.operands

    def _rewritten(self, last: frozenset[str] = frozenset()) -> Rewrite | None:
        """A better way to the same value, in which the names in `last` are summed after all others."""
        return None

    def _with_operands(self, operands: Sequence["Term"]) -> Self:
        """The same operation on operands with the same names in the same order."""
        copy = object.__new__(type(self))
        for name, value in vars(self).items():
            if name != "_value" and not isinstance(getattr(type(self), name, None), cached_property):
                vars(copy)[name] = value
        vars(copy).update(operands=tuple(operands), _trace=get_opaque_trace_state())
        return copy


class Op:
    """An associative and commutative operation.

    Args:
        name: Stands for it in printouts and errors.
        function: Combines two JAX arrays that broadcast.
        unit: The value that changes nothing.

    Raises:
        TypeError: If `function` cannot be called.

    Examples:
        >>> import jax.numpy as jnp
        >>> from sumout.algebra import Op, Tensor
        >>> float(Tensor([3.0, 4.0], "i").reduce(Op("length", jnp.hypot, 0.0)).evaluate().round(3))
        5.0
    """

    def __init__(self, name: str, function: Callable[[Array, Array], Array], unit: float) -> None:
        if not callable(function):
            raise TypeError(f"Op(name, function, unit) needs a function of two arrays, but got {function!r}.")
        self.monoid = Monoid(name, function, unit, lambda values: values.astype(dtypes.common(values, unit)))

    @classmethod
    def _of(cls, monoid: Monoid) -> "Op":
        op = object.__new__(cls)
        op.monoid = monoid
        return op

    @property
    def name(self) -> str:
        return self.monoid.name

    @property
    def unit(self) -> float:
        return self.monoid.unit

    def __call__(self, left: Any, right: Any) -> Term:
        """Combine two terms, or a term and a scalar. Axes match by name."""
        return BUILDERS["call"](self, as_term(left), as_term(right))

    def __repr__(self) -> str:
        return self.name


class _Brief(NamedTuple):
    term: Term

    def __str__(self) -> str:
        return repr(self.term)


def exceeds_signed(values: Array) -> bool:
    """Whether these are unsigned integers that the default integer may not hold."""
    return values.dtype.kind == "u" and values.dtype.itemsize >= dtypes.default_int().itemsize


def _negative(values: Array) -> Array:
    return -(dtypes.as_float(values) if exceeds_signed(values) else widen(values))


def _flatten(term: Term) -> tuple[list[Array], tuple[str, ...]]:
    return [term.data if isinstance(term, Tensor) else term.evaluate(*term.names)], term.names


def _unflatten(names: tuple[str, ...], leaves: Sequence[Any]) -> "Tensor":
    # JAX also rebuilds trees around placeholders and batched arrays, so the check waits for `sizes`.
    tensor = object.__new__(Tensor)
    vars(tensor).update(operands=(), names=names, data=leaves[0], _value=leaves[0], label=None, _trace=None)
    return tensor


class Tensor(Term):
    """An array with one name for each axis.

    Args:
        data: An array, a list or a scalar.
        names: A name, or a tuple of them in the order of the axes.
        label: Stands for it in printouts and errors.

    Raises:
        AxisError: Unless each axis has a name of its own.

    Examples:
        >>> import numpy as np
        >>> from sumout.algebra import Tensor
        >>> Tensor(np.zeros((2, 3)), ("state", "symbol"), label="emit")
        emit(state=2, symbol=3)
    """

    def __init__(self, data: Any, names: Names = (), *, label: str | None = None) -> None:
        if isinstance(names, set | frozenset) and len(names) > 1:
            raise TypeError(f"The names {listed(as_names(names))} need an order: pass a tuple, not a set.")
        self._hold(_as_array(data), as_names(names), label)

    @classmethod
    def _of(cls, data: Array, names: Sequence[str] = ()) -> Self:
        """Wrap an array as it is, even a NumPy one."""
        tensor = object.__new__(cls)
        tensor._hold(data, tuple(names), None)
        return tensor

    def _hold(self, data: Array, names: tuple[str, ...], label: str | None) -> None:
        self.data, self._value, self.label = data, data, label
        super().__init__((), _sizes_of(data, names))

    @cached_property
    def sizes(self) -> Sizes:  # type: ignore[override]
        return MappingProxyType(_sizes_of(self.data, self.names))

    def show(self, operands: Sequence[str]) -> str:
        if np.ndim(self.data) != len(self.names):
            return f"Tensor(shape={np.shape(self.data)}, names={self.names})"
        if self.label or self.names or not is_concrete(self.data):
            return f"{self.label or 'Tensor'}({self.show_sizes()})"
        return str(self.data)


def _sizes_of(data: Array, names: tuple[str, ...]) -> dict[str, int]:
    if len(names) != data.ndim:
        raise AxisError(
            f"A Tensor needs one name for each axis, but has the shape {data.shape} and the names "
            f"{listed(names)}. An axis that `vmap` adds has no name: return arrays from it, not terms."
        )
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise AxisError(
            f"A Tensor of shape {data.shape} has the name {listed(repeated)} twice. For a diagonal, give "
            "the axes different names and substitute one for the other."
        )
    return dict(zip(names, data.shape, strict=True))


def _as_array(data: Any) -> jax.Array:
    if isinstance(data, jax.Array):
        return data
    if isinstance(data, Term):
        raise TypeError(f"A Tensor takes an array, but got the term {data!r}. Evaluate or rename it.")
    # JAX may share a NumPy array's memory. Known data stay known under jit, so indices can be checked.
    with jax.ensure_compile_time_eval():
        return dtypes.convert(data.copy() if hasattr(data, "__array__") and hasattr(data, "copy") else data)


def is_concrete(values: Array) -> bool:
    return not isinstance(values, jax.core.Tracer)


def as_term(value: Any) -> Term:
    """A term as it is, and a scalar as a term without names."""
    if isinstance(value, Term):
        return value
    array = _as_array(value)
    if array.ndim:
        raise TypeError(f"An array of shape {array.shape} has no names. Wrap it in `Tensor(data, names)`.")
    return Tensor._of(array)


def as_terms(values: Iterable[Any], what: str) -> list[Term]:
    if isinstance(values, Term | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"Expected a list of terms for `{what}`, but got {values!r}.")
    return [as_term(value) for value in values]


def joint_sizes(terms: Iterable[Term]) -> dict[str, int]:
    return merge_sizes([(term.sizes, term) for term in terms])
