"""Substitution: reading a term at other positions, or under other names."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._base.batching import all_in_batch
from sumout._base.indexing import take
from sumout.algebra._names import Layout, Sizes, align, lay_out, layout, merge_sizes, require_known
from sumout.algebra._pointwise import in_integers
from sumout.algebra._term import BUILDERS, Tensor, Term, is_concrete
from sumout.errors import AxisError

# A new name, one position, evenly spaced positions under the same name, or positions that are in range.
type Index = str | int | range | Tensor


class Substitution(Term):
    """`source` with each axis of `indices` replaced. Decoding reports the positions of those `declared`."""

    def __init__(self, source: Term, indices: Mapping[str, Index], declared: Sequence[str] = ()) -> None:
        self.indices, self.declared = dict(indices), declared
        parts = [index_sizes(source, name, self.index_for(name)) for name in source.names]
        if sum(map(len, parts)) == len(sizes := {name: n for part in parts for name, n in part.items()}):
            super().__init__((source,), sizes)
        else:
            owners = (_Axis(source, name, self.index_for(name)) for name in source.names)
            super().__init__((source,), merge_sizes(list(zip(parts, owners, strict=True))))

    def index_for(self, name: str) -> Index:
        return self.indices.get(name, name)

    def is_batched_over(self, name: str) -> bool:
        return name in self.operands[0].sizes and name not in self.indices

    def compute(self, *arrays: Array) -> Array:
        values, remaining = arrays[0], list[str | Tensor]()
        for name in self.operands[0].names:
            index, axis = self.index_for(name), len(remaining)
            if isinstance(index, int):
                values = _at_position(axis, values, index)
            elif isinstance(index, range):
                values = _sliced(values, axis, index)
                remaining.append(name)
            else:
                remaining.append(index)
        return _read(values, remaining, self.names)

    def show(self, operands: Sequence[str]) -> str:
        return f"{operands[0]}({', '.join(f'{name}={index!r}' for name, index in self.indices.items())})"


class _Axis:
    """Says in an error where an axis of a substitution came from."""

    def __init__(self, source: Term, name: str, index: Index) -> None:
        self.source, self.name, self.index = source, name, index

    def __repr__(self) -> str:
        return repr(self.source) + ("" if self.index == self.name else f"({self.name}={self.index!r})")


def index_sizes(source: Term, name: str, index: Index) -> Sizes:
    """The axes that take the place of the source's axis `name`."""
    if isinstance(index, str):
        return {index: source.sizes[name]}
    if isinstance(index, range):
        return {name: len(index)}
    return {} if isinstance(index, int) else index.sizes


def index_tensor(source: Term, name: str, index: Index) -> Tensor:
    """Any kind of index as a tensor of positions."""
    if isinstance(index, str):
        return positions(index, source.sizes[name])
    if isinstance(index, range):
        return Tensor._of(np.arange(index.start, index.stop, index.step), (name,))
    return Tensor._of(np.asarray(index)) if isinstance(index, int) else index


def positions(name: str, size: int) -> Tensor:
    return Tensor._of(np.arange(size), (name,))


@functools.partial(jax.jit, static_argnums=0)
def _at_position(axis: int, values: Array, position: Array) -> Array:
    # A dynamic position compiles once for all; under jit it is folded back into a constant.
    return lax.dynamic_index_in_dim(values, position, axis, keepdims=False, allow_negative_indices=False)


def _sliced(values: Array, axis: int, span: range) -> Array:
    if not span:
        return lax.slice_in_dim(values, 0, 0, axis=axis)
    if span.step < 0:
        return lax.rev(_sliced(values, axis, span[::-1]), [axis])
    if span.step == 1:
        return lax.dynamic_slice_in_dim(values, span.start, len(span), axis, allow_negative_indices=False)
    return lax.slice_in_dim(values, span.start, span[-1] + 1, span.step, axis)


def _read(values: Array, indices: Sequence[str | Tensor], names: Sequence[str]) -> Array:
    """Gather along the axes that have an index tensor or share a name. The others are only renamed."""
    uses = Counter(name for index in indices for name in ([index] if isinstance(index, str) else index.names))
    plain = {a: index for a, index in enumerate(indices) if isinstance(index, str) and uses[index] == 1}
    if len(plain) == len(indices):
        return values
    gathered = {
        axis: positions(index, values.shape[axis]) if isinstance(index, str) else index
        for axis, index in enumerate(indices)
        if axis not in plain
    }
    grid = [name for name in names if name not in plain.values()]
    flat = flat_positions([(index, values.shape[axis]) for axis, index in gathered.items()], grid)
    return _gather(tuple(gathered), layout([*plain.values(), *grid], names), values, flat)


def flat_positions(indices: Sequence[tuple[Tensor, int]], grid: Sequence[str]) -> Array:
    """Row-major positions in axes of the given sizes, from an index for each, laid out along `grid`."""
    flat: Array = np.zeros((1,) * len(grid), int)
    for index, size in indices:
        flat = flat * size + align(index.data, index.names, grid)
    return flat


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gather(axes: Layout, places: Layout, values: Array, flat: Array) -> Array:
    values = jnp.moveaxis(values, axes, tuple(range(-len(axes), 0)))
    kept = values.shape[: -len(axes)]
    if not values.size:
        return lay_out(jnp.zeros((*kept, *flat.shape), values.dtype), places, len(places))
    return lay_out(take(values.reshape(*kept, -1), flat), places, len(places))


def substitute(source: Term, indices: Mapping[str, Any]) -> Term:
    require_known(indices, source.sizes, "substitute for", source.brief)
    return select(source, {name: _checked(source, name, index) for name, index in indices.items()})


BUILDERS.update(substitute=substitute)


def select(source: Term, indices: Mapping[str, Index]) -> Term:
    """Substitute indices that are known to be in range, for those of the names that the source has."""
    changed = {name: index for name, index in indices.items() if name in source.sizes and index != name}
    return Substitution(source, changed) if changed else source


def _checked(source: Term, name: str, index: Any) -> Index:
    size = source.sizes[name]
    if isinstance(index, str):
        return index
    if isinstance(index, slice):
        try:
            return range(size)[index]
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"A slice of the axis {name!r} of {source!r} needs integers that are not traced, and a step "
                f"that is not 0, but got {index!r}. For traced positions, pass `Tensor(positions, names)`."
            ) from None
    if isinstance(index, Term):
        return checked_positions(index, name, size, source)
    if not is_concrete(index) and not index.ndim:
        _require_integers(index.dtype, name, source)
        traced = dtypes.convert(index, dtypes.default_int())
        return checked_positions(Tensor(jnp.where(traced < 0, traced + size, traced)), name, size, source)
    if np.ndim(index) or not dtypes.is_numeric(np.asarray(index).dtype):
        raise TypeError(
            f"The axis {name!r} of {source!r} can be replaced by a name, an integer, a slice or "
            f"`Tensor(positions, names)`, but got {index!r}."
        )
    _require_integers(np.asarray(index).dtype, name, source)
    if not -size <= (position := int(index)) < size:
        raise AxisError(_out_of_range(f"The index {position}", name, size, source))
    return position % size


def checked_positions(index: Term, name: str, size: int, owner: Term) -> Tensor:
    """Evaluate an index for the axis `name`. Traced positions are checked when the program runs."""
    with jax.ensure_compile_time_eval():
        values = in_integers(index).evaluate(*index.names)
    if not values.size:
        return Tensor._of(np.zeros(values.shape, int), index.names)
    _require_integers(values.dtype, name, owner)
    if not is_concrete(values):
        message = _out_of_range(f"An entry of the index {index!r}", name, size, owner)
        return Tensor._of(_checked_at_run_time(message, size, values), index.names)
    known = np.asarray(values)
    if len(outside := known[(known < 0) | (known >= size)]):
        raise AxisError(_out_of_range(f"The entry {outside[0]} of the index {index!r}", name, size, owner))
    return Tensor._of(known.astype(int), index.names)


def _require_integers(dtype: Any, name: str, owner: Term) -> None:
    if not dtypes.is_integral(dtype):
        raise TypeError(
            f"The index for the axis {name!r} of {owner!r} must hold integers, but has the dtype {dtype}. "
            "If it does hold whole numbers, convert it with `.astype(int)`."
        )


def _out_of_range(subject: str, name: str, size: int, owner: Term) -> str:
    return f"{subject} is out of range for the axis {name!r} of size {size}, applied to {owner!r}."


@functools.partial(jax.jit, static_argnums=(0, 1))
def _checked_at_run_time(message: str, size: int, values: Array) -> Array:
    def fail(_: Array) -> Array:
        raise AxisError(message)

    values = dtypes.convert(values, dtypes.default_int())
    in_range = all_in_batch(((values >= 0) & (values < size)).all())
    shape = jax.ShapeDtypeStruct(values.shape, values.dtype)
    return lax.cond(
        in_range, lambda: values, lambda: jax.pure_callback(fail, shape, values, vmap_method="expand_dims")
    )
