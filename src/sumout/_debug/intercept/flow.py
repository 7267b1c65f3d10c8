"""Which elements of a primitive's floating operands reach which elements of its results.

Each floating array has an int32 array of tags of the same shape, and the others have None. A result's tag
is the least tag among the elements that it is computed from; `NEVER` stands for no tag.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from sumout import dtypes
from sumout._debug.replay.walk import NEVER
from sumout._ir import primitives as p
from sumout._ir import views

_NO_TAG = np.int32(NEVER)
_MAX_PROBES = 64
_BY_ELEMENT = p.ELEMENTWISE | p.PASSIVE | {"layout_constraint", "pvary"}
# The primitive itself moves the tags, when it is given them in place of its floating operands.
_MOVE_TAGS = p.REARRANGING | p.MOVES | p.JOINS | p.REF_MOVES | p.DEVICE_MOVES
_MOVE_TAGS |= {"dynamic_slice", "dynamic_update_slice", "select_n"}


def is_elementwise(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _BY_ELEMENT and not eqn.primitive.multiple_results


def makes_no_nan(eqn: JaxprEqn, results: Sequence[Any]) -> bool:
    """Whether the one result is NaN just where an operand that reaches it is."""
    if eqn.primitive.name not in p.MAKE_NO_NAN:
        return False
    dtype = jax.typeof(results[0]).dtype
    return dtypes.is_floating(dtype) and dtype.itemsize > 1  # An 8-bit float may overflow to NaN.


def cause_of(eqn: JaxprEqn, operands: list[Any], causes: list[Any], result: Any) -> Any:
    """For an integer or Boolean result: the tags of the NaNs that decide it, if they are known."""
    name, present = eqn.primitive.name, [cause for cause in causes if cause is not None]
    if present and (name in p.ELEMENTWISE or is_retyping(eqn, operands, result)):
        return functools.reduce(jnp.minimum, present)
    if present and (name in p.REARRANGING or name in ("reduce_or", "reduce_and")):
        return result_tags(eqn, operands, causes, [result])[0]
    return None


def is_retyping(eqn: JaxprEqn, operands: list[Any], result: Any) -> bool:
    return eqn.primitive.name == "bitcast_convert_type" and jnp.shape(operands[0]) == jnp.shape(result)


def read_by(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """The operands that make the result. Those of an element-wise primitive are given at one element."""
    return [operands[1 + int(operands[0])]] if eqn.primitive.name == "select_n" else operands


def only_spreads_a_scalar(eqn: JaxprEqn, operands: Sequence[Any]) -> bool:
    return eqn.primitive.name in ("broadcast_in_dim", "convert_element_type") and not jnp.ndim(operands[0])


def result_tags(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    """The tags of each result, in a shape that broadcasts to it. They mean nothing unless it is floating."""
    name = eqn.primitive.name
    present = [tag for tag in tags if tag is not None]
    if not present:
        return [_NO_TAG] * len(results)
    if name in _RULES:
        return _RULES[name](eqn, operands, tags, results)
    if name in _BY_ELEMENT:
        return [functools.reduce(jnp.minimum, present)]
    batch = jnp.ndim(operands[0]) - 2 if name in p.FACTORIZATIONS else 0
    least = functools.reduce(jnp.minimum, (_least(tag, range(batch, tag.ndim)) for tag in present))
    return [jnp.expand_dims(least, tuple(range(batch, jnp.ndim(result)))) for result in results]


def _least(tags: Any, axes: Sequence[int]) -> Any:
    return lax.reduce_min(tags[...] if isinstance(tags, jax.Ref) else tags, tuple(axes))


def _move(eqn: JaxprEqn, operands: list[Any], tags: list[Any], *_: Any) -> list[Any]:
    return views.bind(eqn, [x if tag is None else tag for x, tag in zip(operands, tags, strict=True)])


def _unchanged(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    return tags


def _gather(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    return _move(eqn.replace(params=dict(eqn.params, fill_value=NEVER)), operands, tags)


def _scatter(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    params = eqn.params
    if params["update_jaxpr"] is None:
        return _move(eqn, operands, tags)
    return [lax.scatter_min(tags[0], operands[1], tags[2], params["dimension_numbers"], mode=params["mode"])]


def _add_to_ref(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    ref, indices, tree = tags[0], operands[2:], eqn.params["tree"]
    old = jax.extend.core.primitives.get_p.bind(ref, *indices, tree=tree)
    jax.extend.core.primitives.swap_p.bind(ref, jnp.minimum(old, tags[1]), *indices, tree=tree)
    return []


def _reduce(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    axes = eqn.params["axes" if "axes" in eqn.params else "dimensions"]
    reduced = [_least(tag, axes if jnp.ndim(tag) else ()) for tag in tags if tag is not None]
    return [functools.reduce(jnp.minimum, reduced)] * len(results)


def _cumulative(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    return [lax.cummin(tags[0], eqn.params["axis"], eqn.params["reverse"])]


def _window(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    keys = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    return [lax.reduce_window(tags[0], _NO_TAG, lax.min, *(eqn.params[key] for key in keys))]


def _dot(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    """The result's axes are (batch, left, right). Each side gives its least tag over the contracted axes."""
    contracted, batch = eqn.params["dimension_numbers"]
    shape, sides, start = jnp.shape(results[0]), [], len(batch[0])
    for operand, tag, summed, shared in zip(operands, tags, contracted, batch, strict=True):
        free = [axis for axis in range(jnp.ndim(operand)) if axis not in (*summed, *shared)]
        kept = [*range(len(shared)), *range(start, start + len(free))]
        start += len(free)
        if tag is not None:
            tag = jnp.transpose(tag, (*shared, *free, *summed))
            sides.append(lax.broadcast_in_dim(_least(tag, range(len(kept), tag.ndim)), shape, kept))
    return [functools.reduce(jnp.minimum, sides)]


def _sort(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    axis, keys = eqn.params["dimension"], operands[: eqn.params["num_keys"]]
    order = lax.sort([*keys, lax.broadcasted_iota(np.int32, keys[0].shape, axis)], axis, num_keys=len(keys))
    return [None if tag is None else jnp.take_along_axis(tag, order[-1], axis) for tag in tags]


def _top_k(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    return [jnp.take_along_axis(tags[0], results[1], eqn.params["axis"]), None]


def _fft(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    axes = range(tags[0].ndim - len(eqn.params["fft_lengths"]), tags[0].ndim)
    return [jnp.expand_dims(_least(tags[0], axes), tuple(axes))]


def _across_devices(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    return [None if tag is None else lax.pmin(tag, eqn.params["axes"]) for tag in tags]


def _by_probing(eqn: JaxprEqn, operands: list[Any], tags: list[Any], results: list[Any]) -> list[Any]:
    """For a primitive that is linear in its data: let the NaNs in tag by tag, and see where each arrives."""
    present = [tag for tag in tags if tag is not None]

    def next_above(level: Any) -> Any:
        above = [jnp.min(jnp.where(tag > level, tag, NEVER), initial=NEVER) for tag in present]
        return functools.reduce(jnp.minimum, above)

    def nan_up_to(level: Any) -> Any:
        inputs = [
            x if tag is None else jnp.where((tag > level) & (tag != NEVER), jnp.ones_like(x), x)
            for x, tag in zip(operands, tags, strict=True)
        ]
        return jnp.isnan(views.bind(eqn, inputs)[0])

    def probe(state: Any) -> Any:
        count, level, found = state
        found = jnp.where((found == NEVER) & nan_up_to(level), level, found)
        return count + 1, next_above(level), found

    start = (0, next_above(-1), jnp.full(jnp.shape(results[0]), _NO_TAG))
    _, level, found = lax.while_loop(lambda s: (s[0] < _MAX_PROBES) & (s[1] != NEVER), probe, start)
    return [jnp.where(nan_up_to(-1), NEVER, jnp.minimum(found, level))]


_RULES: dict[str, Callable[[JaxprEqn, list[Any], list[Any], list[Any]], list[Any]]] = {
    **dict.fromkeys(_MOVE_TAGS, _move),
    **dict.fromkeys(["device_put", "optimization_barrier"], _unchanged),
    "gather": _gather,
    **dict.fromkeys(p.SCATTERS, _scatter),
    "addupdate": _add_to_ref,
    **dict.fromkeys(p.REDUCTIONS | {"reduce"}, _reduce),
    **dict.fromkeys(p.CUMULATIVE, _cumulative),
    **dict.fromkeys(p.WINDOWS, _window),
    "dot_general": _dot,
    "sort": _sort,
    "top_k": _top_k,
    "fft": _fft,
    **dict.fromkeys(p.DEVICE_REDUCTIONS, _across_devices),
    **dict.fromkeys(
        ["conv_general_dilated", "select_and_scatter_add", "triangular_solve", "tridiagonal_solve"],
        _by_probing,
    ),
}
