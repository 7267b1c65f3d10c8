"""`find_nan`: the origin of the NaN that reaches the output.

The function runs as it would unwrapped, while a tape keeps each call that returns a NaN. Only if
the output holds one is the tape replayed with tags; see `tags.py`.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from sumout import dtypes
from sumout._base.paths import argument_paths, result_paths
from sumout._debug.intercept import flow, guards, payload, solvers, tags
from sumout._debug.intercept.arguments import call_on_arrays, is_plain
from sumout._debug.intercept.origin import NanOrigin
from sumout._debug.intercept.transcript import Transcript
from sumout._debug.replay import bodies, trace, walk
from sumout._debug.replay.trace import Params
from sumout._debug.replay.walk import NEVER
from sumout._ir.primitives import CUSTOM_DERIVATIVES

_FROM_OUTSIDE = "A NaN operand is a constant, closed-over data, or a result of Python or NumPy."


def find_nan[**P](fun: Callable[P, Any]) -> Callable[P, NanOrigin | None]:
    """Wrap `fun` to return the origin of the NaN in its output, or None if the output holds none.

    NaNs that are masked, sliced away or left in an untaken branch are passed over, element by element.
    If several origins reach the output, the earliest is given. For a gradient, wrap `jax.grad(f)`.

    Args:
        fun: Any function that uses JAX. The wrapper needs values, so it cannot be under `jit` or `vmap`.

    Returns:
        A function with the arguments of `fun`, which gives a `NanOrigin` or None.

    Raises:
        TypeError: If `fun` is no function.

    Examples:
        >>> import jax.numpy as jnp, sumout
        >>> origin = sumout.find_nan(lambda x: jnp.sqrt(x).sum())(jnp.array([4.0, -1.0]))
        >>> origin.primitive, origin.element
        ('sqrt', (1,))
    """
    guards.require_traceable(fun, "The function")

    @guards.named_like(fun)
    def find(*args: P.args, **kwargs: P.kwargs) -> NanOrigin | None:
        origin = _search(fun, args, kwargs, on_arrays=False)
        if _is_unexplained(origin) and any(map(is_plain, jax.tree.leaves((args, kwargs)))):
            # Python or NumPy may have made it from the arguments. As JAX arrays they show where.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                again = _search(fun, args, kwargs, on_arrays=True)
                origin = origin if again is None or _is_unexplained(again) else again
        return origin

    return find


def _is_unexplained(origin: NanOrigin | None) -> bool:
    if origin is None or origin.argument is not None:
        return False
    return origin.primitive is None or _FROM_OUTSIDE in origin.notes


def _search(fun: Callable[..., Any], args: Any, kwargs: Any, *, on_arrays: bool) -> NanOrigin | None:
    leaves, structure = jax.tree.flatten((args, kwargs))
    positions = [i for i, leaf in enumerate(leaves) if _holds_nan(leaf)]
    suspects = {i: payload.marked(leaves[i], number) for number, i in enumerate(positions)}
    names = argument_paths(fun, args, kwargs)
    if suspects:
        args, kwargs = jax.tree.unflatten(structure, [suspects.get(i, x) for i, x in enumerate(leaves)])
    tape = _Tape()
    with guards.reporting_compiled_calls(), jax.debug_nans(False):
        if on_arrays:
            result = call_on_arrays(tape, fun, args, kwargs)
        else:
            result = trace.call_with(tape, fun, *args, **kwargs)
    named = zip(result_paths(result), jax.tree.leaves(result), strict=True)
    outputs = {name: leaf for name, leaf in named if _holds_nan(leaf)}
    return _locate(tape, {names[i]: leaf for i, leaf in suspects.items()}, outputs) if outputs else None


def _holds_nan(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            "find_nan needs concrete values, so it cannot run under jit, grad or vmap. "
            "Put it outermost: `find_nan(jax.grad(f))(x)`."
        )
    if isinstance(value, jax.Array):
        return dtypes.is_inexact(value.dtype) and bool(np.isnan(np.asarray(value)).any())
    if isinstance(value, type) or not (isinstance(value, float | complex) or hasattr(value, "__array__")):
        return False
    array = np.asarray(value)
    return dtypes.is_inexact(array.dtype) and bool(np.isnan(array).any())


class _TapeEntry(NamedTuple):
    eqn: JaxprEqn
    source: Any
    inputs: list[Any]  # As they were passed, for their identity.
    outputs: list[Any]
    operands: list[Any]  # With the contents that refs had at the time.
    refs: tuple[bool, ...]
    results: list[Any]


class _Tape:
    """A handler that keeps each primitive that returns a NaN or touches a ref."""

    def __init__(self) -> None:
        self.steps: list[_TapeEntry] = []
        self.transcript = Transcript()

    def __call__(self, primitive: Primitive, values: list[Any], params: Params) -> Any:
        if primitive.name in CUSTOM_DERIVATIVES:
            return trace.call_with(self, trace.primal_function(params), *values)
        params = bodies.without_donation(params)
        primitive, values, params = self.transcript.install(primitive, values, params)
        eqn, inputs = walk.as_equation(primitive, values, params)
        operands, refs = walk.snapshot(inputs)
        result = primitive.bind(*values, **params)
        outputs = trace.results_of(primitive, result)
        results, _ = walk.snapshot(outputs)
        if any(refs) or any(map(_holds_nan, results)):
            source = trace.current_source()
            self.steps.append(_TapeEntry(eqn, source, inputs, outputs, operands, refs, results))
        return result


class _Hit(NamedTuple):
    """The result at which a replay met its target. It `is_opaque` if its body could not be entered."""

    step: _TapeEntry
    site: walk.EquationResult
    record: walk.Record
    is_opaque: bool


def _follow(tape: _Tape, arguments: list[Any], target: int) -> tuple[dict[int, Any], _Hit | None]:
    """The tags of each array on the tape, by its id, and the place where the clock showed `target`."""
    tags_of: dict[int, Any] = {}
    for time, array in enumerate(arguments):
        others = time if target == tags.NO_TARGET else tags.OTHER
        seed = np.arange(np.size(array)).reshape(np.shape(array)) if time == target else others
        tags_of[id(array)] = np.where(np.isnan(np.asarray(array)), seed, NEVER).astype(np.int32)
    clock, hit = np.int32(len(arguments)), None
    tape.transcript.rewind()
    for step in tape.steps:
        replay = any(step.refs) or bodies.has_body(step.eqn.primitive, step.eqn.params)
        known = [tags_of.get(id(value)) for value in step.inputs]
        follow = walk.compiled(tags.follow, step.eqn, step.refs, replay)
        new, written, record, sites = follow(step.operands, known, step.results, clock, np.int32(target))
        for value, its_tags in zip([*step.inputs, *step.outputs], [*written, *new], strict=True):
            if its_tags is not None:
                tags_of[id(value)] = its_tags
        clock = np.int32(int(record.clock))
        if clock < 0:
            raise OverflowError("find_nan cannot follow more than 2**31 primitives. Try it on a shorter run.")
        if hit is None and (number := int(record.site)) >= 0:
            site = sites.numbered[number]
            hit = _Hit(step, site, record, site.equations[-1].primitive.name in sites.unentered)
    return tags_of, hit


def _least(outputs: dict[str, Any], tags_of: dict[int, Any]) -> tuple[int, str]:
    """The least tag among the outputs, and the name of the output that has it."""
    least = {name: int(np.asarray(tags_of.get(id(array), NEVER)).min()) for name, array in outputs.items()}
    name = min(least, key=least.__getitem__)
    return least[name], name


def _locate(tape: _Tape, arguments: dict[str, Any], outputs: dict[str, Any]) -> NanOrigin:
    """One replay finds when the earliest NaN that reaches an output was made, and a second finds where."""
    arrays = list(arguments.values())
    time, output = _least(outputs, _follow(tape, arrays, tags.NO_TARGET)[0])
    if time == NEVER:
        origin = _marked_argument([outputs[output]], arguments, output)
        return origin or _converted(tape, arguments, outputs, output)
    tags_of, hit = _follow(tape, arrays, time)
    flat_index, output = _least(outputs, tags_of)
    if hit is None:
        element = tuple(map(int, np.unravel_index(flat_index, np.shape(arrays[time]))))
        return NanOrigin(argument=list(arguments)[time], element=element, output=output)
    element = hit.site.index(flat_index)
    operands = _operands(tape, hit, element)
    read = flow.read_by(hit.site.equations[-1], operands)
    origin = _marked_argument(read, arguments, output)
    return origin or _handed_to_solver(tape, hit, output) or _describe(hit, element, operands, output)


def _handed_to_solver(tape: _Tape, hit: _Hit, output: str) -> NanOrigin | None:
    """If a solver's own arithmetic made the NaN: the infinity or NaN that the user's function gave it."""
    step = hit.step
    if (call := solvers.call_around(hit.site, step.source)) is None:
        return None
    follow = walk.compiled(solvers.follow, step.eqn, step.refs, solvers.Solver(call, step.source))
    tape.transcript.rewind()
    time = int(follow(step.operands, np.int32(tags.NO_TARGET))[0].kept[0])
    if time >= tags.OTHER:
        return None
    tape.transcript.rewind()
    record, sites = follow(step.operands, np.int32(time))
    cause = _Hit(step, sites.numbered[int(record.site)], record, False)
    element = cause.site.index(record.kept[0])
    origin = _describe(cause, element, _operands(tape, cause, element), output)
    note = f"From it `{hit.site.equations[-1].primitive}` made the NaN, within {call}"
    return dataclasses.replace(origin, notes=(*origin.notes, note), infinite=bool(record.kept[1]))


def _converted(tape: _Tape, arguments: dict[str, Any], outputs: dict[str, Any], output: str) -> NanOrigin:
    """The origin for an output that Python or NumPy converted from a JAX array, such as `float(loss)`."""
    made = (x for step in reversed(tape.steps) for x in step.outputs if not walk.is_ref(x) and _holds_nan(x))
    last = next((x for x in made if np.shape(x) == np.shape(outputs[output])), None)
    if last is None or isinstance(outputs[output], jax.Array):
        return NanOrigin(output=output)
    origin = _locate(tape, arguments, {output: last})
    note = "The output is not a JAX array, so this follows the last one of its shape with a NaN."
    return dataclasses.replace(origin, notes=(*origin.notes, note))


def _marked_argument(values: list[Any], arguments: dict[str, Any], output: str) -> NanOrigin | None:
    found = payload.read(filter(_holds_nan, values), list(arguments.values()))
    return found and NanOrigin(argument=list(arguments)[found[0]], element=found[1], output=output)


def _operands(tape: _Tape, hit: _Hit, element: tuple[int, ...]) -> list[Any]:
    """The operands of the hit's primitive, or their values at `element` if it is element-wise."""
    step, site, operands = hit.step, hit.site, hit.step.operands
    if site.path:
        tape.transcript.rewind()
        operands = walk.compiled(tags.read_operands, step.eqn, step.refs, site)(operands, hit.record.position)
    operands = [np.asarray(x) if dtypes.is_numeric(jax.typeof(x).dtype) else x for x in operands]
    if flow.is_elementwise(site.equations[-1]):
        return [np.broadcast_to(x, site.shape)[element] for x in operands]
    return operands


def _describe(hit: _Hit, element: tuple[int, ...], operands: list[Any], output: str) -> NanOrigin:
    step, site, eqn = hit.step, hit.site, hit.site.equations[-1]
    line = site.line(step.source, skip_libraries=True)
    notes = []
    if (innermost := site.line(step.source, skip_libraries=False)) != line:
        notes.append(f"within {innermost}")
    if hit.is_opaque:
        notes.append(f"The body of `{eqn.primitive}` cannot be entered; the NaN comes from somewhere in it.")
    elif any(map(_holds_nan, flow.read_by(eqn, operands))):
        notes.append(_FROM_OUTSIDE)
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
