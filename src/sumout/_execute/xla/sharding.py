"""Spread the paths of each batch, which are independent, over devices. XLA places the rest to match."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from sumout._base.arrays import Array


def automatic(mesh: Any) -> Mesh | None:
    """The same mesh, on which XLA may place arrays as it sees fit."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            f"`mesh` must be a `jax.sharding.Mesh`, not {mesh!r:.60}. For all devices, pass "
            "`jax.make_mesh((jax.device_count(),), ('data',))`."
        )
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def placed_by_xla[T](function: Callable[[Sequence[Array]], T], inputs: Sequence[Array]) -> T:
    """Call with explicit sharding switched off: tables have axes that the user's shardings do not cover."""
    for mesh in (jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in inputs)):
        if AxisType.Explicit in mesh.axis_types:
            whole = NamedSharding(mesh, PartitionSpec())
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(function, out_sharding=whole)(inputs)
    return function(inputs)


def share_count(mesh: Mesh | None, paths: int) -> int:
    """How many devices divide the work on this many paths."""
    return 1 if mesh is None or paths < mesh.size else mesh.size


def spread_last_axis(values: Array, mesh: Mesh | None) -> Array:
    if mesh is None or share_count(mesh, values.shape[-1]) == 1:
        return values
    spec = PartitionSpec(*[None] * (values.ndim - 1), mesh.axis_names)
    return lax.with_sharding_constraint(values, NamedSharding(mesh, spec))


def on_every_device[T](values: T, mesh: Mesh | None) -> T:
    """So that each process can read the whole result."""
    return (
        values if mesh is None else lax.with_sharding_constraint(values, NamedSharding(mesh, PartitionSpec()))
    )
