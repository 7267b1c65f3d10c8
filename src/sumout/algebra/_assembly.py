"""Terms that place entries: `cat`, `stack` and `scatter`."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sumout._base.arrays import Array, broadcast
from sumout._base.semiring import all_but_each, segment_logsumexp
from sumout.algebra import _monoids
from sumout.algebra._indexing import checked_positions, flat_positions, positions
from sumout.algebra._monoids import Monoid
from sumout.algebra._names import Sizes, align, as_names, merge_sizes, require_known, without
from sumout.algebra._pointwise import expand, require_op
from sumout.algebra._term import Op, Tensor, Term, as_term, as_terms, joint_sizes
from sumout.errors import AxisError

# The time to compile one concatenation grows with the square of its parts.
_MAX_PARTS = 32


class Cat(Term):
    """The parts end to end along `name`. A part without that axis takes one position."""

    def __init__(self, name: str, parts: Sequence[Term]) -> None:
        self.name, self.lengths = name, tuple(part.sizes.get(name, 1) for part in parts)
        others = merge_sizes([(without(part.sizes, [name]), part) for part in parts])
        super().__init__(parts, {name: sum(self.lengths), **others})

    def compute(self, *arrays: Array) -> Array:
        rest = tuple(self.sizes.values())[1:]
        parts = zip(arrays, self.operands, self.lengths, strict=True)
        laid = [broadcast(align(x, part.names, self.names), (n, *rest)) for x, part, n in parts]
        while len(laid) > _MAX_PARTS:
            laid = [jnp.concatenate(laid[i : i + _MAX_PARTS]) for i in range(0, len(laid), _MAX_PARTS)]
        return jnp.concatenate(laid)

    def is_batched_over(self, name: str) -> bool:
        return name != self.name

    def show(self, operands: Sequence[str]) -> str:
        verb = "cat" if self.name in self.operands[0].sizes else "stack"
        return verb + super().show([repr(self.name), *operands]).removeprefix("Cat")


def _parts(name: str, parts: Iterable[Any]) -> list[Term]:
    as_names([name])
    if not (terms := as_terms(parts, "parts")):
        raise ValueError(f"There are no parts to lay along {name!r}. Give at least one.")
    return terms


def cat(name: str, parts: Iterable[Term]) -> Term:
    """Join terms end to end along `name`, which each of the `parts` must have. Other axes broadcast.

    Returns:
        A term whose size along `name` is the sum of theirs.

    Raises:
        AxisError: If a part lacks `name`, or another name has two sizes.

    Examples:
        >>> from sumout.algebra import Tensor, cat
        >>> cat("t", [Tensor([1.0], "t"), Tensor([2.0, 3.0], "t")]).evaluate("t").tolist()
        [1.0, 2.0, 3.0]
    """
    terms = _parts(name, parts)
    for part in terms:
        require_known([name], part.sizes, "concatenate along", part.brief)
    return Cat(name, terms)


def stack(name: str, parts: Iterable[Term]) -> Term:
    """Lay the `parts` along a new axis `name`. Other axes broadcast.

    Returns:
        A term with all their names, and one position along `name` for each part.

    Raises:
        AxisError: If a part has `name`, or another name has two sizes.

    Examples:
        >>> from sumout.algebra import Tensor, stack
        >>> stack("k", [Tensor([1.0, 2.0], "i"), Tensor(0.0)]).evaluate("k", "i").tolist()
        [[1.0, 2.0], [0.0, 0.0]]
    """
    terms = _parts(name, parts)
    for part in terms:
        if name in part.sizes:
            raise AxisError(f"Cannot stack along {name!r}, which {part!r} has. Use a new name, or `cat`.")
    return Cat(name, terms)


class Scatter(Term):
    """Each entry of `source` goes to the positions `indices` along new axes, and the axes `over` vanish.

    Entries that meet are combined by `op`, and a position that gets none holds `fill`. The source has
    every axis of the indices, and the indices have every axis of `over` between them.
    """

    def __init__(
        self,
        op: Op,
        source: Term,
        indices: Mapping[str, Tensor],
        sizes: Sizes,
        over: Sequence[str],
        fill: float,
    ) -> None:
        self.op, self.indices, self.over, self.fill = op, dict(indices), tuple(over), fill
        self.grid = joint_sizes(indices.values())
        self.paired = without(self.grid, over)
        self.rest = without(source.sizes, self.grid)
        super().__init__((source,), {**{name: sizes[name] for name in indices}, **self.paired, **self.rest})

    def segments(self) -> Array:
        """The flat position in the result's leading axes, for each flat position in the indices."""
        indices = [(index, self.sizes[name]) for name, index in self.indices.items()]
        indices += [(positions(name, size), size) for name, size in self.paired.items()]
        return flat_positions(indices, list(self.grid)).reshape(-1)

    def rows(self, values: Array) -> Array:
        """The source's values, with the axes of the indices flattened at the front."""
        values = align(values, self.operands[0].names, [*self.grid, *self.rest])
        return values.reshape(math.prod(self.grid.values()), *self.rest.values())

    def compute(self, *arrays: Array) -> Array:
        count = math.prod(self.sizes[name] for name in (*self.indices, *self.paired))
        totals = _segment_reduce(self.op.monoid, count, self.fill, self.rows(arrays[0]), self.segments())
        return totals.reshape(tuple(self.sizes.values()))

    def is_batched_over(self, name: str) -> bool:
        return name not in self.indices

    def show(self, operands: Sequence[str]) -> str:
        indices = ", ".join(f"{name}={index!r}" for name, index in self.indices.items())
        return f"scatter({self.op}, {operands[0]}, {indices})"


class OthersInSegment(Term):
    """For each entry of a scatter's source, its operation over the other entries with the same target."""

    def __init__(self, scatter: Scatter) -> None:
        self.scatter = scatter
        super().__init__(scatter.operands, {**scatter.grid, **scatter.rest})

    def compute(self, *arrays: Array) -> Array:
        others = _segment_others(
            self.scatter.op.monoid, self.scatter.rows(arrays[0]), self.scatter.segments()
        )
        return others.reshape(tuple(self.sizes.values()))

    def is_batched_over(self, name: str) -> bool:
        return name in self.scatter.rest


def scatter(op: Op, source: Term, name: str, index_tensor: Term, size: int) -> Term:
    """Accumulate `source` into a new axis: `result[name=j]` is `op` over the entries whose index is `j`.

    Args:
        op: Combines the entries. A position that gets none holds its unit.
        source: The entries.
        name: The new axis.
        index_tensor: A term of integers from 0 to `size - 1`.
        size: The size of the new axis.

    Returns:
        A term with `name`, and the names of `source` that `index_tensor` lacks.

    Raises:
        AxisError: If an index is out of range, or `name` is one of the names that stay.

    Examples:
        >>> from sumout.algebra import Tensor, ops, scatter
        >>> source, index = Tensor([1.0, 2.0, 4.0], "i"), Tensor([0, 2, 0], "i")
        >>> scatter(ops.add, source, "j", index, 3).evaluate("j").tolist()
        [5.0, 0.0, 2.0]
    """
    require_op(op)
    as_names([name])
    source, size = as_term(source), operator.index(size)
    if size < 0:
        raise AxisError(f"The size of the axis {name!r} cannot be negative, but is {size}.")
    index = checked_positions(as_term(index_tensor), name, size, source)
    if name in without(joint_sizes([source, index]), index.names):
        raise AxisError(f"Cannot scatter into {name!r}, which {source!r} already has. Use a new name.")
    return Scatter(op, expand(source, index.sizes), {name: index}, {name: size}, index.names, op.unit)


_NATIVE = {
    _monoids.ADD: "add",
    _monoids.MAXIMUM: "max",
    _monoids.MINIMUM: "min",
    _monoids.OR: "max",
    _monoids.AND: "min",
}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _segment_reduce(monoid: Monoid, count: int, fill: float, values: Array, segments: Array) -> Array:
    values = monoid.cast(values)
    start = jnp.full((count, *values.shape[1:]), fill, values.dtype)
    if not values.size:
        return start
    if monoid in _NATIVE:
        return getattr(start.at[segments], _NATIVE[monoid])(values)
    if len(values) == 1:
        return start.at[segments].set(values, unique_indices=True)
    if monoid is _monoids.LOGADDEXP:
        return segment_logsumexp(values, segments, count)
    order = jnp.argsort(segments)
    last = jnp.full(count, -1).at[segments[order]].max(jnp.arange(len(order)))
    totals = _running(monoid, values[order], segments[order])[last]
    return jnp.where(_as_rows(last >= 0, values), totals, start)


@functools.partial(jax.jit, static_argnums=0)
def _segment_others(monoid: Monoid, values: Array, segments: Array) -> Array:
    return all_but_each(monoid.combine, monoid.unit, monoid.cast(values).T, segments).T


def _running(monoid: Monoid, values: Array, segments: Array) -> Array:
    """Running totals that restart with each run of equal segments."""

    def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        same = _as_rows(left[1] == right[1], values)
        return jnp.where(same, monoid.combine(left[0], right[0]), right[0]), right[1]

    return lax.associative_scan(join, (values, segments))[0]


def _as_rows(flags: Array, values: Array) -> Array:
    return flags.reshape(len(flags), *(1,) * (values.ndim - 1))
