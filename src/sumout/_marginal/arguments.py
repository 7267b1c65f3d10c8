"""Split a log density's arguments into parameters, which are traced, and data, which key the analysis."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.keys import structure_key, value_key


class Arguments(NamedTuple):
    """`traced` and `data` are positions among the leaves: of the parameters, and of the integer arrays."""

    tree: Any
    leaves: list[Any]
    traced: list[int]
    data: list[int]
    structure: Hashable
    keys: tuple[Hashable, ...]  # one for each leaf

    @property
    def key(self) -> Hashable:
        return self.structure, self.keys

    def tracing(self, positions: Sequence[int]) -> "Arguments":
        """With these of the data as parameters too."""
        keys = tuple(
            (x.shape, x.dtype) if i in positions else self.keys[i] for i, x in enumerate(self.leaves)
        )
        data = [i for i in self.data if i not in positions]
        return self._replace(traced=sorted([*self.traced, *positions]), data=data, keys=keys)

    @property
    def parameters(self) -> list[Any]:
        return [self.leaves[i] for i in self.traced]

    @property
    def kinds(self) -> list[jax.ShapeDtypeStruct]:
        types = map(jax.typeof, self.parameters)
        return [jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type) for kind in types]

    def rebuilt(self, parameters: Sequence[Any], as_jax_arrays: bool) -> tuple[Any, Any]:
        """Positional and keyword arguments. Lists and NumPy data cannot be indexed by a traced value."""
        given = dict(zip(self.traced, parameters, strict=True))
        args, kwargs = self.tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(self.leaves))
        return (
            jax.tree.map(_as_jax_array, (args, kwargs), is_leaf=_is_number_list)
            if as_jax_arrays
            else (args, kwargs)
        )


def _is_number_list(value: Any) -> bool:
    def is_number(item: Any) -> bool:
        return isinstance(item, int | float | np.number | np.bool_ | jax.Array) and np.ndim(item) == 0

    return isinstance(value, list) and (all(map(is_number, value)) or all(map(_is_number_list, value)))


def _as_jax_array(value: Any) -> Any:
    is_data = isinstance(value, np.ndarray) and dtypes.is_numeric(value.dtype)
    return jnp.asarray(value) if is_data or isinstance(value, list) else value


def split_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)))
    traced, data, keys = [], [], list[Hashable]()
    for i, leaf in enumerate(leaves):
        if hasattr(leaf, "__array__") and not isinstance(leaf, np.ndarray | np.generic | jax.Array | type):
            leaves[i] = leaf = np.asarray(leaf)
        if isinstance(leaf, np.ma.MaskedArray):
            raise TypeError(
                "A masked array would lose its mask. Pass `x.filled(...)` and `x.mask` separately."
            )
        is_array = isinstance(leaf, np.ndarray | np.generic | jax.Array)
        if isinstance(leaf, float | complex | jax.core.Tracer) or (
            is_array and (dtypes.is_inexact(leaf.dtype) or dtypes.is_key(leaf.dtype))
        ):
            kind = jax.typeof(leaf)
            traced.append(i)
            keys.append((kind.shape, kind.dtype, kind.weak_type))
        elif is_array and leaf.dtype != object:
            keys.append((leaf.shape, leaf.dtype, np.asarray(leaf).tobytes()))
            data += [i] if dtypes.is_integral(leaf.dtype) else []
        elif isinstance(leaf, Hashable):
            keys.append(value_key(leaf))
        else:
            raise TypeError(
                f"An argument of the log density holds {type(leaf).__name__} {leaf!r:.60}, which is neither "
                "a numeric array nor hashable. Convert it to numbers, or close over it."
            )
    return Arguments(
        tree, leaves, traced, data, (structure_key(tree, leaves), dtypes.default_float()), tuple(keys)
    )
