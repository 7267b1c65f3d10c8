"""`find_nan`: the origin of the NaN that reaches the output.

The function runs once, as it would unwrapped, while a tape keeps each call that returns a NaN. Only if
the output holds one is the tape replayed with tags; see `tags.py`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from sumout import dtypes
from sumout._intercept import guards, tags
from sumout._intercept.origin import NanOrigin
from sumout._jaxpr import bodies, flow, trace, views, walk
from sumout._jaxpr.trace import Params
from sumout._jaxpr.walk import NEVER
from sumout._paths import argument_paths, result_paths

_NUMBERS = (jax.Array, np.ndarray, np.generic, float, complex)


def find_nan[**P](fun: Callable[P, Any]) -> Callable[P, NanOrigin | None]:
    """Wrap `fun` to return the origin of the NaN in its output, or None if the output holds none.

    NaNs that are masked, sliced away or left in an untaken branch are passed over, element by element.
    If several origins reach the output, the earliest is given. For a gradient, wrap `jax.grad(f)`.
    """
    guards.require_traceable(fun, "The function")

    @guards.named_like(fun)
    def find(*args: P.args, **kwargs: P.kwargs) -> NanOrigin | None:
        leaves, structure = jax.tree.flatten((args, kwargs))
        # NaNs are followed by the identity of their array, so each argument needs its own.
        suspects = {i: jnp.array(leaf) for i, leaf in enumerate(leaves) if _holds_nan(leaf)}
        names = argument_paths(fun, args, kwargs)
        if suspects:
            args, kwargs = jax.tree.unflatten(structure, [suspects.get(i, x) for i, x in enumerate(leaves)])
        tape = _Tape()
        with guards.reporting_compiled_calls():
            result = trace.call_with(tape, fun, *args, **kwargs)
        named = zip(result_paths(result), jax.tree.leaves(result), strict=True)
        outputs = {name: leaf for name, leaf in named if _holds_nan(leaf)}
        if not outputs:
            return None
        return _locate(tape.steps, [(names[i], array) for i, array in suspects.items()], outputs)

    return find


def _holds_nan(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            "find_nan needs concrete values, so it cannot run under jit, grad or vmap. "
            "Put it outermost: `find_nan(jax.grad(f))(x)`."
        )
    if not isinstance(value, _NUMBERS) or not dtypes.is_inexact(getattr(value, "dtype", type(value))):
        return False
    return bool(np.isnan(np.asarray(value)).any())


class _Step(NamedTuple):
    eqn: JaxprEqn
    source: Any
    inputs: list[Any]  # As they were passed, for their identity.
    outputs: list[Any]
    operands: list[Any]  # With the contents that refs had at the time.
    refs: tuple[bool, ...]
    results: list[Any]


class _Tape:
    def __init__(self) -> None:
        self.steps: list[_Step] = []

    def __call__(self, primitive: Primitive, values: list[Any], params: Params) -> Any:
        if primitive.name in views.CUSTOM_DERIVATIVES:
            return trace.call_with(self, trace.primal_function(params), *values)
        params = bodies.without_donation(params)
        eqn, inputs = walk.as_equation(primitive, values, params)
        operands, refs = walk.snapshot(inputs)
        result = primitive.bind(*values, **params)
        outputs = trace.results_of(primitive, result)
        results, _ = walk.snapshot(outputs)
        if any(refs) or any(map(_holds_nan, results)):
            self.steps.append(_Step(eqn, trace.current_source(), inputs, outputs, operands, refs, results))
        return result


class _Hit(NamedTuple):
    step: _Step
    site: walk.Site
    record: walk.Record
    is_opaque: bool


def _follow(steps: list[_Step], arguments: list[Any], target: int) -> tuple[dict[int, Any], _Hit | None]:
    """The tags of each array on the tape, by its id, and the place where the clock showed `target`."""
    tags_of: dict[int, Any] = {}
    for time, array in enumerate(arguments):
        others = time if target == tags.NO_TARGET else tags.OTHER
        seed = np.arange(array.size).reshape(array.shape) if time == target else others
        tags_of[id(array)] = np.where(np.isnan(np.asarray(array)), seed, NEVER).astype(np.int32)
    clock, hit = np.int32(len(arguments)), None
    for step in steps:
        replay = any(step.refs) or bodies.has_body(step.eqn.primitive, step.eqn.params)
        known = [tags_of.get(id(value)) for value in step.inputs]
        follow = walk.compiled(tags.follow, step.eqn, step.refs, replay)
        new, written, record, sites = follow(step.operands, known, step.results, clock, np.int32(target))
        for value, its_tags in zip([*step.inputs, *step.outputs], [*written, *new], strict=True):
            if its_tags is not None:
                tags_of[id(value)] = its_tags
        clock = np.int32(int(record.clock))
        if clock < 0:
            raise OverflowError("More than 2**31 results held new NaNs. Try find_nan on a shorter run.")
        if hit is None and (number := int(record.site)) >= 0:
            site = sites.numbered[number]
            hit = _Hit(step, site, record, site.equations[-1].primitive.name in sites.unentered)
    return tags_of, hit


def _least(outputs: dict[str, Any], tags_of: dict[int, Any]) -> tuple[int, str]:
    least = {name: int(np.asarray(tags_of.get(id(array), NEVER)).min()) for name, array in outputs.items()}
    name = min(least, key=least.__getitem__)
    return least[name], name


def _locate(steps: list[_Step], arguments: list[tuple[str, Any]], outputs: dict[str, Any]) -> NanOrigin:
    arrays = [array for _, array in arguments]
    time, output = _least(outputs, _follow(steps, arrays, tags.NO_TARGET)[0])
    if time == NEVER:
        return _made_outside(NanOrigin(output=output), arguments)
    tags_of, hit = _follow(steps, arrays, time)
    element, output = _least(outputs, tags_of)
    if hit is None:
        name, array = arguments[time]
        index = tuple(map(int, np.unravel_index(element, array.shape)))
        return NanOrigin(argument=name, element=index, output=output)
    return _describe(hit, hit.site.index(element), output)


def _made_outside(origin: NanOrigin, arguments: list[tuple[str, Any]]) -> NanOrigin:
    if not arguments:
        return origin
    names = ", ".join(name for name, _ in arguments)
    return dataclasses.replace(origin, notes=(f"It may have come through NumPy from {names}.",))


def _describe(hit: _Hit, element: tuple[int, ...], output: str) -> NanOrigin:
    step, site = hit.step, hit.site
    eqn, operands = site.equations[-1], step.operands
    if site.path:
        operands = walk.compiled(tags.read_operands, step.eqn, step.refs, site)(operands, hit.record.position)
    operands = [np.asarray(x) if dtypes.is_numeric(jax.typeof(x).dtype) else x for x in operands]
    if flow.is_elementwise(eqn):
        operands = [np.broadcast_to(x, site.shape)[element] for x in operands]
    line = site.line(step.source, skip_libraries=True)
    notes = []
    if (innermost := site.line(step.source, skip_libraries=False)) != line:
        notes.append(f"within {innermost}")
    if hit.is_opaque:
        notes.append(f"The body of `{eqn.primitive}` cannot be entered; the NaN comes from somewhere in it.")
    elif flow.is_elementwise(eqn) and any(map(_holds_nan, operands)):
        notes.append("The NaN operand is a constant, closed-over data, or a result of Python or NumPy.")
    return NanOrigin(
        primitive=eqn.primitive.name,
        filename=line.filename if line else None,
        lineno=line.lineno if line else None,
        iteration=site.iteration(hit.record),
        element=element,
        operands=tuple(operands),
        backward=site.is_backward(step.source),
        output=output,
        notes=tuple(notes),
    )
