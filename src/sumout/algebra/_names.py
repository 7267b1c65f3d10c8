"""Names of axes: checking them, and lining arrays up by them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sumout._base.arrays import Array, reshape, transpose
from sumout.errors import AxisError

type Sizes = Mapping[str, int]
type Names = str | Iterable[str]
type Layout = tuple[int, ...]


class Fresh(str):
    """A name that is equal only to itself, so it can never collide with a user's."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


def as_names(names: Names) -> tuple[str, ...]:
    """A string is one name. Sets are sorted, so that a program does not change from run to run."""
    if isinstance(names, str):
        return (names,)
    if not isinstance(names, Iterable):
        raise TypeError(f"Expected a name or a collection of names, but got {names!r}.")
    given = tuple(names)
    for name in given:
        if not isinstance(name, str):
            raise TypeError(f"The name of an axis must be a string, but got {name!r}.")
    return tuple(sorted(given)) if isinstance(names, set | frozenset) else given


def listed(names: Iterable[str]) -> str:
    return abridged([repr(name) for name in names]) or "none"


def abridged(items: Sequence[str], most: int = 12) -> str:
    if len(items) > most:
        items = [*items[: most - 1], f"... {len(items) - most} more", items[-1]]
    return ", ".join(items)


def require_known(names: Iterable[str], sizes: Sizes, action: str, owner: object) -> None:
    if unknown := [name for name in names if name not in sizes]:
        raise AxisError(f"Cannot {action} {listed(unknown)}: the names of {owner} are {listed(sizes)}.")


def merge_sizes(parts: Sequence[tuple[Sizes, Any]]) -> dict[str, int]:
    """The union of the sizes. Each comes with its owner, to be named if two disagree."""
    merged: dict[str, int] = {}
    for sizes, owner in parts:
        for name, size in sizes.items():
            if merged.setdefault(name, size) != size:
                first = next(other for earlier, other in parts if name in earlier)
                raise AxisError(
                    f"The axis {name!r} has size {merged[name]} in {first!r} but size {size} in {owner!r}. "
                    "If these are different axes, rename one of them."
                )
    return merged


def without(sizes: Sizes, names: Iterable[str]) -> dict[str, int]:
    rest = dict(sizes)
    for name in names:
        rest.pop(name, None)
    return rest


def layout(names: Iterable[str], within: Sequence[str]) -> Layout:
    """Where each name stands among others."""
    return tuple(map(within.index, names))


def lay_out(values: Array, places: Layout, ndim: int) -> Array:
    """Move each axis to its place among `ndim` axes. The others get size 1."""
    if places == tuple(range(ndim)):
        return values
    sizes = dict(zip(places, values.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(ndim))
    order = sorted(range(len(places)), key=places.__getitem__)
    return reshape(transpose(values, order), shape)


def align(values: Array, names: Iterable[str], within: Sequence[str]) -> Array:
    return lay_out(values, layout(names, within), len(within))
