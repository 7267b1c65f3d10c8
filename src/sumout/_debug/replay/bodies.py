"""Find the bodies of any primitive, and replace them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental.hijax import HiPrim
from jax.extend import linear_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, primitives

from sumout._debug.replay.trace import Handler, Params, call_with
from sumout._ir.primitives import CALLS, COMBINERS, PLAIN_CALLS
from sumout._ir.source import is_stale, source_line

# A new body, and the values that it takes before the old body's operands.
type Replace = Callable[[Jaxpr], tuple[Jaxpr, list[Any]]]
type _Binding = tuple[list[Any], Params]


def evaluate(body: Jaxpr, values: Sequence[Any]) -> list[Any]:
    """Bind the body's equations. Those of JAX's own functions take the caller's source line."""
    last = body.eqns[-1].source_info.traceback if body.eqns else None
    has_lines = source_line([last]) is not None and not is_stale(body, last)
    results = jax.core.eval_jaxpr(body, body.consts, *values, propagate_source_info=has_lines)
    return [jax.numpy.asarray(x) if isinstance(x, int | float | complex) else x for x in results]


def retrace(body: Jaxpr, handler: Handler) -> tuple[Jaxpr, list[Any]]:
    """A `Replace` that runs the body under `handler`. What the handler closes over becomes operands."""
    bare, count = body.with_consts([]), len(body.consts)
    traced = jax.make_jaxpr(lambda *values: call_with(handler, jax.core.eval_jaxpr, bare, (), *values))(
        *bare.in_avals
    )
    new = traced.replace(
        constvars=traced.invars[:count],
        invars=[*traced.constvars, *traced.invars[count:]],
        consts=body.consts,
        debug_info=body.debug_info.with_unknown_names() if traced.consts else body.debug_info,
    )
    return new, list(traced.consts)


def body_to_inline(primitive: Primitive, params: Params, *, strip_calls: bool) -> Jaxpr | None:
    """The body of a call that should leave no trace, such as the `jit` around `jnp.sin`."""
    name = primitive.name
    if name == "remat_opt" or (strip_calls and name in PLAIN_CALLS):
        return params[CALLS[name]]
    if name == "jit" and params["inline"] is jax.Inline.JAX_EARLY and not any(params["donated_invars"]):
        placed = any(s is not _unspecified() for s in (*params["in_shardings"], *params["out_shardings"]))
        if not placed and not any((*params["in_layouts"], *params["out_layouts"])):
            return params["jaxpr"]
    return None


def without_donation(params: Params) -> Params:
    if "donated_invars" not in params:
        return params
    return dict(params, donated_invars=(False,) * len(params["donated_invars"]))


def is_combiner(primitive: Primitive) -> bool:
    """Whether the primitive does array work of its own, besides holding a body."""
    return primitive.name in COMBINERS


def has_body(primitive: Primitive, params: Params) -> bool:
    if primitive.name.startswith("scatter-"):  # Its body only spells out its name.
        return False
    kinds = (Jaxpr, HiPrim, linear_util.WrappedFun)
    return any(isinstance(item, kinds) for item in _items(tuple(params.values())))


def _jaxprs(params: Params) -> list[Jaxpr]:
    return [item for item in _items(tuple(params.values())) if isinstance(item, Jaxpr)]


def all_equations(jaxpr: Jaxpr, outer: tuple[JaxprEqn, ...] = ()) -> Iterator[tuple[JaxprEqn, ...]]:
    """Each equation at any depth, followed by those that enclose it, innermost first."""
    for eqn in jaxpr.eqns:
        yield (eqn, *outer)
        for body in _jaxprs(eqn.params):
            yield from all_equations(body, (eqn, *outer))


def closes_over_refs(params: Params) -> bool:
    return any(isinstance(const, jax.Ref) for body in _jaxprs(params) for const in body.consts)


def reads_the_outside(params: Params) -> bool:
    """Whether a body holds an `io_callback` with results, which may differ from run to run."""
    nested = (eqn for body in _jaxprs(params) if body.effects for eqn, *_ in all_equations(body))
    return any(eqn.primitive.name == "io_callback" and eqn.outvars for eqn in nested)


def as_call(fun: Callable[..., Sequence[Any]], values: list[Any]) -> tuple[Primitive, list[Any], Params]:
    """The primitive, operands and parameters of a call to `fun`, with all it closes over as operands."""
    staged = jax.make_jaxpr(lambda *operands: list(fun(*operands)))(*values)
    return primitives.closed_call_p, [*staged.consts, *values], {"call_jaxpr": staged.with_consts([])}


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _items(item)
    else:
        yield value


def replace_bodies(
    primitive: Primitive, values: list[Any], params: Params, replace: Replace, handler: Handler
) -> _Binding | None:
    """Operands and parameters for the same primitive with other bodies, or None if it is not known.

    Rules that JAX will call later run under `handler`.
    """
    name = primitive.name
    if name in _REPLACERS:
        return _REPLACERS[name](values, params, replace)
    key = "jaxpr" if name == "scan" else CALLS.get(name) or COMBINERS.get(name)
    if key is None:
        return None
    body, extra = replace(params[key])
    params = params | {key: body} | (_for_more_operands(name, params, len(extra)) if extra else {})
    if name == "custom_vmap_call":
        params["rule"] = functools.partial(call_with, handler, params["rule"])
    if name == "linear_call":
        params["transpose_thunk"] = functools.partial(_transposed, params["transpose_thunk"], replace)
    return [*extra, *values], params


def _for_more_operands(name: str, params: Params, count: int) -> Params:
    """The parameters that change when a primitive with one body takes `count` new operands first."""
    if name == "jit":
        blanks = {"in_shardings": _unspecified(), "in_layouts": None, "donated_invars": False}
        return {key: (blank,) * count + tuple(params[key]) for key, blank in blanks.items()}
    if name == "scan":
        group, (consts, carry, xs) = type(params["ft_in"]), params["ft_in"].unpack()
        return {"ft_in": group(group(*[_one_operand()] * count, consts), carry, xs)}
    if name == "remat2" and isinstance(params["prevent_cse"], tuple):
        return {"prevent_cse": (False,) * count + params["prevent_cse"]}
    if name in PLAIN_CALLS:
        return {}
    raise TypeError(
        f"Inside `{name}`, a rule cannot use an array or a traced value from outside: "
        "JAX has no way to pass it in. Use Python scalars there."
    )


def _transposed(thunk: Callable[[], tuple[Jaxpr, list[Any]]], replace: Replace) -> tuple[Jaxpr, list[Any]]:
    body, consts = thunk()
    body, extra = replace(body)
    return body, [*extra, *consts]


@functools.cache
def _unspecified() -> Any:
    """JAX's marker for a sharding left open, which has no public name."""
    return jax.make_jaxpr(jax.jit(lambda x: -x))(0.0).eqns[0].params["in_shardings"][0]


@functools.cache
def _one_operand() -> Any:
    """The entry for a single array in a scan's operand layout, which has no public constructor."""
    scan = jax.make_jaxpr(lambda x: jax.lax.scan(lambda c, _: (-c, None), x, length=2))(0.0).eqns[0]
    return scan.params["ft_in"].unpack()[1]


def _replace_while(values: list[Any], params: Params, replace: Replace) -> _Binding:
    predicate, for_predicate = replace(params["cond_jaxpr"])
    body, for_body = replace(params["body_jaxpr"])
    split = params["cond_nconsts"]
    return [*for_predicate, *values[:split], *for_body, *values[split:]], dict(
        params,
        cond_jaxpr=predicate,
        body_jaxpr=body,
        cond_nconsts=split + len(for_predicate),
        body_nconsts=params["body_nconsts"] + len(for_body),
    )


def _replace_cond(values: list[Any], params: Params, replace: Replace) -> _Binding:
    replaced = [replace(branch) for branch in params["branches"]]
    extra = [value for _, own in replaced for value in own]
    branches, start = [], 0
    for branch, own in replaced:
        if len(own) < len(extra):  # Every branch takes every operand.
            unused = [jax.extend.core.Var(jax.typeof(value)) for value in extra]
            unused[start : start + len(own)] = branch.invars[: len(own)]
            branch = branch.replace(invars=[*unused, *branch.invars[len(own) :]])
        branches.append(branch)
        start += len(own)
    return [values[0], *extra, *values[1:]], dict(params, branches=tuple(branches))


def _replace_linear_solve(values: list[Any], params: Params, replace: Replace) -> _Binding:
    bodies, lengths, operands = [], [], []
    for body, length in zip(params["jaxprs"], params["const_lengths"], strict=True):
        body, extra = (None, []) if body is None else replace(body)
        bodies.append(body)
        lengths.append(len(extra) + length)
        operands += [*extra, *values[:length]]
        values = values[length:]
    group = params["jaxprs"]._make
    return [*operands, *values], dict(params, jaxprs=group(bodies), const_lengths=group(lengths))


# The primitives with several bodies.
_REPLACERS = {"while": _replace_while, "cond": _replace_cond, "custom_linear_solve": _replace_linear_solve}
