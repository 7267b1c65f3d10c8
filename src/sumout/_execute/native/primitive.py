"""The JAX primitive for a native sweep.

Its operands are the draws' seeds and the tables, and its results are the total and then the query's own. All
start with `batch_axes` axes, on which an operand may have size 1. Other platforms, exported programs and
derivatives beyond the total's first get the same query from the XLA executor, which is built only then.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sumout._base.arrays import usual_promotion
from sumout._execute.native import library
from sumout._execute.native.plan import Plan
from sumout._execute.protocol import Executor


class Query(enum.IntEnum):
    TOTAL = 0
    MAXIMUM = 1
    FACTOR_MARGINALS = 2
    ADJOINTS = 3
    MARGINALS = 4
    MODE = 5
    SAMPLE = 6


@dataclass(frozen=True, eq=False, repr=False)
class Sweeps:
    """A plan and the type of its tables. Cached functions give its words and its XLA executor."""

    plan: Plan
    dtype: np.dtype
    words: Callable[[], np.ndarray]
    portable: Callable[[], Executor]

    def __repr__(self) -> str:
        return f"<{len(self.plan.variables)} variables>"


def sweep(
    sweeps: Sweeps, query: Query, tables: Sequence[Array], wanted: Sequence[int] = (), seeds: Any = None
) -> list[Array]:
    """`wanted` groups must be ascending, and `seeds` are of shape (draws, 2).

    Marginals and states come for all variables at once, along a last axis, in the order of their numbers.
    """
    seeds = np.zeros((0, 2), np.uint32) if seeds is None else seeds
    tables = [jnp.asarray(table, sweeps.dtype) for table in tables]
    return list(_sweep_p.bind(seeds, *tables, sweeps=sweeps, query=query, wanted=tuple(wanted), batch_axes=0))


def _result_types(
    seeds: Any, *tables: Any, sweeps: Sweeps, query: Query, wanted: tuple[int, ...], batch_axes: int
) -> list[ShapeDtypeStruct]:
    batch = np.broadcast_shapes(*(x.shape[:batch_axes] for x in (seeds, *tables)))
    variables = sweeps.plan.tree.variables
    results = [((), sweeps.dtype), *((tables[i].shape[batch_axes:], sweeps.dtype) for i in wanted)]
    if query is Query.MARGINALS:
        results.append(((int(variables.sizes[:-1].sum()),), sweeps.dtype))
    elif query in (Query.MODE, Query.SAMPLE):
        draws = seeds.shape[-2:-1] if query is Query.SAMPLE else ()
        results.append(((*draws, len(variables)), np.dtype(np.int32)))
    return [ShapeDtypeStruct((*batch, *shape), dtype) for shape, dtype in results]


def _call_library(*operands: Array, **params: Any) -> Sequence[Array]:
    plan, query, targets = params["sweeps"].plan, params["query"], np.array(params["wanted"], np.int32)
    if query is Query.MARGINALS:
        sizes = plan.tree.variables.sizes
        targets = (np.cumsum(sizes) - sizes)[plan.variables].astype(np.int32)
    elif query in (Query.MODE, Query.SAMPLE):
        targets = plan.variables
    call = jax.ffi.ffi_call(library.target(), _result_types(*operands, **params))
    return call(params["sweeps"].words(), targets, *operands, query=np.int32(query))


@usual_promotion()
def _call_xla(
    *operands: Array, sweeps: Sweeps, query: Query, wanted: tuple[int, ...], batch_axes: int
) -> list[Array]:
    executor = sweeps.portable()

    def joined(blocks: Sequence[Array], leading: tuple[int, ...], dtype: Any) -> Array:
        flat = [x.reshape(*leading, math.prod(x.shape[len(leading) :])).astype(dtype) for x in blocks]
        return jnp.concatenate([jnp.zeros((*leading, 0), dtype), *flat], -1)

    def answer(seeds: Array, *tables: Array) -> list[Array]:
        match query:
            case Query.TOTAL:
                return [executor.total(tables)]
            case Query.MAXIMUM:
                return [executor.maximum(tables)]
            case Query.FACTOR_MARGINALS:
                total, marginals = executor.factor_marginals(tables)
                return [total, *(marginals[i] for i in wanted)]
            case Query.ADJOINTS:
                total, adjoints = executor.adjoints(tables, wanted)
                return [total, *adjoints]
            case Query.MARGINALS:
                total, blocks = executor.marginals(tables)
                return [total, joined(blocks, (), sweeps.dtype)]
            case Query.MODE:
                total, blocks = executor.mode(tables)
                return [total, joined(blocks, (), np.int32)]
            case Query.SAMPLE:
                total, blocks = executor.sample(tables, jax.random.wrap_key_data(seeds, impl="threefry2x32"))
                return [total, joined(blocks, (len(seeds),), np.int32)]

    def over(axes: int, *arrays: Array) -> list[Array]:
        if not axes:
            return answer(*arrays)
        (size,) = np.broadcast_shapes(*(x.shape[:1] for x in arrays))
        in_axes = tuple(0 if len(x) == size else None for x in arrays)
        mapped = jax.vmap(functools.partial(over, axes - 1), in_axes)
        return mapped(*(x if len(x) == size else x[0] for x in arrays))

    return over(batch_axes, *operands)


def _lower_for_cpu(context: Any, *operands: Any, **params: Any) -> Any:
    # An exported program must run where sumout is not installed.
    call = _call_xla if context.module_context.lowering_parameters.for_export else _call_library
    return mlir.lower_fun(call, multiple_results=True)(context, *operands, **params)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, batch_axes: int, **params: Any) -> Any:
    leading = [
        lax.expand_dims(x, [0]) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    results = _sweep_p.bind(*leading, batch_axes=batch_axes + 1, **params)
    return results, [0] * len(results)


@usual_promotion()
def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    varying = tuple(i for i, tangent in enumerate(tangents[1:]) if not isinstance(tangent, ad.Zero))
    if params["query"] is Query.TOTAL:
        total, *marginals = _sweep_p.bind(
            *primals, **params | {"query": Query.FACTOR_MARGINALS, "wanted": varying}
        )
        terms = (
            (p * tangents[1 + i]).sum(tuple(range(total.ndim, p.ndim)))
            for i, p in zip(varying, marginals, strict=True)
        )
        return [total], [sum(terms, jnp.zeros_like(total))]

    def of_varying(*tables: Array) -> list[Array]:
        given = dict(zip(varying, tables, strict=True))
        return _call_xla(primals[0], *(given.get(i, x) for i, x in enumerate(primals[1:])), **params)

    return jax.jvp(of_varying, [primals[1 + i] for i in varying], [tangents[1 + i] for i in varying])


@functools.partial(jax.jit, static_argnames=("sweeps", "query", "wanted", "batch_axes"))
def _compiled(*operands: Array, **params: Any) -> Any:
    return _sweep_p.bind(*operands, **params)


def _run_eagerly(*operands: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


_sweep_p = Primitive("sumout_sweep")
_sweep_p.multiple_results = True
_sweep_p.def_impl(_run_eagerly)
_sweep_p.def_abstract_eval(
    lambda *operands, **params: [
        jax.core.ShapedArray(x.shape, x.dtype) for x in _result_types(*operands, **params)
    ]
)
mlir.register_lowering(_sweep_p, mlir.lower_fun(_call_xla, multiple_results=True))
mlir.register_lowering(_sweep_p, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_sweep_p] = _batch
ad.primitive_jvps[_sweep_p] = _jvp
