"""Replay an equation with a hook at every array primitive, carrying a record through its loops.

The replay is traced, so a loop of any length is compiled once and runs at compiled speed.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, new_jaxpr_eqn, no_effects
from jax.sharding import PartitionSpec

from sumout._base.arrays import usual_promotion
from sumout._debug.replay import bodies
from sumout._debug.replay.trace import Params, has_python_bodies
from sumout._ir import views
from sumout._ir.primitives import CALLBACKS
from sumout._ir.source import SourceLine, is_stale, source_line

NEVER = np.iinfo(np.int32).max
_MAX_DEPTH = 16  # Of nested loops. A record is a loop's carry, so its `position` has a fixed length.


class Record(NamedTuple):
    """What a replay has seen. All fields are arrays, so that it can be a loop's carry."""

    clock: Any = np.int32(0)  # Orders events. Each subclass decides when it advances.
    site: Any = np.int32(-1)  # The first hit's position in `Sites.numbered`.
    element: Any = np.int32(0)  # The hit's flat index in its result.
    position: Any = np.zeros(_MAX_DEPTH, np.int32)  # The step of each loop around the hit, or the device.
    kept: Any = ()  # Further arrays, for a subclass's own use.

    @property
    def is_hit(self) -> Any:
        return self.site >= 0

    def earliest(self) -> "Record":
        """Of records stacked along a first axis, the one that was hit first."""
        first = jnp.argmin(jnp.where(self.is_hit, self.clock, NEVER))
        return jax.tree.map(lambda stacked: stacked[first], self)


class Place(NamedTuple):
    """Where the replay is."""

    equations: tuple[JaxprEqn, ...] = ()  # Outermost first.
    path: tuple[int, ...] = ()  # The same, as indices that are the same in every replay.
    position: tuple[Any, ...] = ()
    tick: int = 1  # The clock's step: the number of devices, so that each has times of its own.


@dataclass(frozen=True, eq=False)
class EquationResult:
    """One result of one equation."""

    equations: tuple[JaxprEqn, ...]
    path: tuple[int, ...]
    operands: tuple[Any, ...]
    shape: tuple[int, ...]
    label: Any

    def iteration(self, record: Record) -> tuple[int, ...]:
        levels = [eqn.primitive.name for eqn in self.equations[:-1]]
        levels = [name for name in levels if name in ("scan", "while", "shard_map")]
        steps = zip(levels, np.asarray(record.position).tolist(), strict=False)
        return tuple(step for name, step in steps if name != "shard_map")

    def index(self, element: Any) -> tuple[int, ...]:
        return tuple(int(i) for i in np.unravel_index(int(element), self.shape))

    def line(self, caller: Any, *, skip_libraries: bool) -> SourceLine | None:
        """`caller` is the source of the outermost equation."""
        return source_line(tracebacks(self.equations, caller), skip_libraries=skip_libraries)

    def is_backward(self, caller: Any) -> bool:
        stacks = [caller.name_stack, *(eqn.source_info.name_stack for eqn in self.equations[1:])]
        names = [entry.name for stack in stacks for entry in stack.stack]
        recomputed = "rematted_computation" in names
        return "transpose" in names and not recomputed


def tracebacks(equations: Sequence[JaxprEqn], caller: Any) -> list[Any]:
    """The tracebacks of nested equations, innermost first. `caller` is the source of the outermost."""
    found, call = [caller.traceback], None
    for outer, eqn in itertools.pairwise(equations):
        call = outer.params["jaxpr"] if outer.primitive.name == "jit" else call
        if call is None or not is_stale(call, eqn.source_info.traceback):
            found.append(eqn.source_info.traceback)
    return found[::-1]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Sites:
    """What a traced replay found out about the program. It can be returned from `jit`."""

    numbered: list[EquationResult]
    unentered: set[str]


def as_equation(primitive: Primitive, values: list[Any], params: Params) -> tuple[JaxprEqn, list[Any]]:
    """A bind in the form that `Walker.equation` takes, with its operands."""
    if has_python_bodies(params) or bodies.closes_over_refs(params):
        primitive, values, params = bodies.as_call(functools.partial(primitive.bind, **params), values)
    source = source_info_util.new_source_info()
    return new_jaxpr_eqn([], [], primitive, params, no_effects, source), values


@dataclass(frozen=True)
class _ByContent:
    """An equation as a cache key."""

    eqn: JaxprEqn = field(compare=False)
    content: Hashable


def compiled(replay: Callable[..., Any], eqn: JaxprEqn, *static: Hashable) -> Callable[..., Any]:
    """`replay` with its first arguments fixed, jitted once for all equal equations."""
    content: Hashable = (eqn.primitive, eqn.ctx, tuple(eqn.params.items()))
    try:
        hash(content)
    except TypeError:
        content = object()
    return _compiled(replay, _ByContent(eqn, content), *static)


@functools.lru_cache(maxsize=256)
def _compiled(replay: Callable[..., Any], key: _ByContent, *static: Hashable) -> Callable[..., Any]:
    return _with_default_settings()(jax.jit(functools.partial(replay, key.eqn, *static)))


@contextlib.contextmanager
def _with_default_settings() -> Iterator[None]:
    """The user's strictness is meant for the user's code."""
    with usual_promotion(), jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        yield


def is_ref(value: Any) -> bool:
    return isinstance(jax.typeof(value), jax.ref.AbstractRef)


def snapshot(values: Sequence[Any]) -> tuple[list[Any], tuple[bool, ...]]:
    """The values with each ref replaced by its contents now, and which were refs."""
    refs = tuple(map(is_ref, values))
    return [value[...] if ref else value for value, ref in zip(values, refs, strict=True)], refs


def restore(values: Sequence[Any], refs: Sequence[bool]) -> list[Any]:
    """Undo `snapshot` with new refs, so that a replay does not write to the user's."""
    return [jax.tree.map(jax.new_ref, x) if ref else x for x, ref in zip(values, refs, strict=True)]


class Walker:
    """Replays equations unchanged, but for those that only print or call back.

    A subclass overrides `observe`, and may stand any pytree in for an array through `wrap` and `unwrap`.
    """

    stops_at_hit = True

    def __init__(self) -> None:
        self.sites = Sites([], set())

    def wrap(self, array: Any) -> Any:
        return array

    def unwrap(self, value: Any) -> Any:
        return value

    def observe(
        self, place: Place, operands: list[Any], results: list[Any], record: Record
    ) -> tuple[list[Any], Record]:
        """Given wrapped operands and bare results, return wrapped results and the new record."""
        return results, record

    def mark(
        self, place: Place, operands: list[Any], result: Any, hit: Any, record: Record, label: Any = None
    ) -> Record:
        """Record this result if `hit` holds and nothing was recorded before."""
        avals = tuple(jax.typeof(self.unwrap(operand)) for operand in operands)
        self.sites.numbered.append(
            EquationResult(place.equations, place.path, avals, np.shape(result), label)
        )
        number = np.int32(len(self.sites.numbered) - 1)
        return record._replace(site=lax.select(hit & ~record.is_hit, number, record.site))

    def equation(
        self, eqn: JaxprEqn, operands: list[Any], record: Record, place: Place | None = None
    ) -> tuple[list[Any], Record]:
        place = place or Place((eqn,))
        name = eqn.primitive.name
        if (branch := views.platform_branch(eqn)) is not None:
            return self.jaxpr(branch, operands[1:], record, place)
        if name in ("scan", "while", "cond", "shard_map"):
            return getattr(self, f"_{name}")(eqn.params, operands, record, place)
        arrays = [self.unwrap(operand) for operand in operands]
        if bodies.has_body(eqn.primitive, eqn.params):
            if (call := views.primal_call(eqn, [jax.typeof(x) for x in arrays])) is not None:
                return self.jaxpr(call[0], [operands[i] for i in call[1]], record, place)
            self.sites.unentered.add(name)
        return self.observe(place, operands, _bind(eqn, arrays), record)

    def jaxpr(
        self, jaxpr: Jaxpr, operands: Sequence[Any], record: Record, place: Place, branch: int = 0
    ) -> tuple[list[Any], Record]:
        env = dict(zip(jaxpr.all_invars, [*map(self.wrap, jaxpr.consts), *operands], strict=True))

        def read(atom: Any) -> Any:
            return self.wrap(atom.val) if isinstance(atom, Literal) else env[atom]

        for index, eqn in enumerate(jaxpr.eqns):
            inner = place._replace(equations=(*place.equations, eqn), path=(*place.path, branch, index))
            results, record = self.equation(eqn, [read(atom) for atom in eqn.invars], record, inner)
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars], record

    def _step(
        self, jaxpr: Jaxpr, operands: list[Any], record: Record, place: Place, step: Any, branch: int = 0
    ) -> tuple[list[Any], Record]:
        """Replay one step of a loop, and note the step if the first hit falls within it."""
        depth = len(place.position)
        if depth == _MAX_DEPTH:
            raise ValueError(f"Cannot search loops nested more than {_MAX_DEPTH} deep.")
        inside = place._replace(position=(*place.position, step))
        results, after = self.jaxpr(jaxpr, operands, record, inside, branch)
        here = (np.arange(_MAX_DEPTH) == depth) & after.is_hit & ~record.is_hit
        clock = jnp.where(record.clock < 0, record.clock, after.clock)  # An overflow stays visible.
        return results, after._replace(clock=clock, position=jnp.where(here, step, after.position))

    def _scan(self, params: Params, operands: list[Any], record: Record, place: Place) -> Any:
        scan = views.scan_view(params)
        consts, first, xs = scan.split_inputs(operands)

        def body(state: Any, x: list[Any]) -> Any:
            step, carry, record = state
            results, record = self._step(scan.body, [*consts, *carry, *x], record, place, step)
            step += -1 if scan.reverse else 1
            return (step, results[: scan.num_carry], record), results[scan.num_carry :]

        start = np.int32(scan.length - 1 if scan.reverse else 0)
        (_, carry, record), ys = lax.scan(body, (start, first, record), xs, scan.length, scan.reverse)
        return [*carry, *ys], record

    def _while(self, params: Params, operands: list[Any], record: Record, place: Place) -> Any:
        loop = views.while_view(params)
        predicate_consts, body_consts, first = loop.split_inputs(operands)
        has_lanes = bool(loop.predicate.out_avals[0].shape)

        def test(step: Any, carry: list[Any], record: Record) -> tuple[Any, Record]:
            (going,), record = self._step(loop.predicate, [*predicate_consts, *carry], record, place, step, 1)
            return self.unwrap(going), record

        def goes_on(state: Any) -> Any:
            _, going, _, _, record = state
            return jnp.any(going) & ~(record.is_hit & self.stops_at_hit)

        def body(state: Any) -> Any:
            step, going, carry, previous, record = state
            # A finished lane of a vmapped loop repeats its last step, which shows nothing new.
            fed = _by_lane(going, carry, previous) if has_lanes else carry
            results, record = self._step(loop.body, [*body_consts, *fed], record, place, step)
            carry, previous = (_by_lane(going, results, carry), fed) if has_lanes else (results, [])
            going, record = test(step + 1, carry, record)
            return step + 1, going, carry, previous, record

        going, record = test(np.int32(0), first, record)
        start = (np.int32(0), going, first, first if has_lanes else [], record)
        _, _, carry, _, record = lax.while_loop(goes_on, body, start)
        return carry, record

    def _cond(self, params: Params, operands: list[Any], record: Record, place: Place) -> Any:
        branches = [
            functools.partial(self.jaxpr, branch, operands[1:], place=place, branch=index)
            for index, branch in enumerate(params["branches"])
        ]
        return lax.switch(self.unwrap(operands[0]), branches, record)

    def _shard_map(self, params: Params, operands: list[Any], record: Record, place: Place) -> Any:
        mesh = params["mesh"]
        axes = tuple(name for name in mesh.axis_names if name in params["newly_manual_axes"])
        inside = place._replace(tick=place.tick * math.prod(mesh.shape[name] for name in axes))

        def body(operands: list[Any], record: Record) -> Any:
            device = lax.axis_index(axes)
            record = record._replace(clock=record.clock + place.tick * device)
            results, record = self._step(params["jaxpr"], operands, record, inside, device)
            records = jax.tree.map(lambda x: lax.all_gather(x, axes), record)
            return results, records.earliest()._replace(clock=records.clock.max())

        return jax.shard_map(
            body,
            mesh=mesh,
            in_specs=(list(params["in_specs"]), PartitionSpec()),
            out_specs=(list(params["out_specs"]), PartitionSpec()),
            axis_names=frozenset(axes),
            check_vma=False,
        )(operands, record)


def _bind(eqn: JaxprEqn, arrays: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if name in CALLBACKS and not eqn.outvars:
        return []
    # A replayed `shard_map` does not track which values vary between devices.
    if name == "pvary":
        return arrays
    if name == "psum_invariant":
        return lax.psum(arrays, eqn.params["axes"])
    with views.at_source(eqn):
        return views.bind(eqn, arrays)


def _by_lane(going: Any, ours: list[Any], theirs: list[Any]) -> list[Any]:
    """`ours` in the lanes where `going` holds, and `theirs` elsewhere. Lanes are the leading axes."""

    def select(a: Any, b: Any) -> Any:
        return lax.select(lax.broadcast_in_dim(going, jnp.shape(a), tuple(range(going.ndim))), a, b)

    return jax.tree.map(select, ours, theirs)
