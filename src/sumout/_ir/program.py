"""A jaxpr as a flat list of steps, with calls inlined and dead code dropped."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from sumout import dtypes
from sumout._ir import views
from sumout._ir.source import is_from_user, is_stale
from sumout.errors import SumoutError


@dataclass(frozen=True, eq=False)
class Step:
    """An equation on numbered values. None marks an operand or a result that is not needed."""

    eqn: JaxprEqn
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    bodies: tuple["Program", ...] = ()  # of a scan, or the branches of a cond

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def operand_types(self) -> list[Any]:
        return [var.aval for var in self.eqn.invars]

    @property
    def result_types(self) -> list[Any]:
        return [var.aval for var in self.eqn.outvars]

    @property
    def wanted(self) -> list[int]:
        """The positions of the results that are needed."""
        return [i for i, var in enumerate(self.outputs) if var is not None]

    @property
    def is_real(self) -> bool:
        """Whether all the operands and results have elements, of real dtypes that NumPy has."""
        return all(
            dtypes.is_numpy_real(x.dtype) and x.size for x in [*self.operand_types, *self.result_types]
        )

    def with_fill(self, fill: int) -> "Step":
        """The same step, except that a gather gives this value where it is out of range."""
        if self.name != "gather":
            return self
        return replace(self, eqn=self.eqn.replace(params=self.eqn.params | {"fill_value": fill}))

    def at_source(self) -> AbstractContextManager:
        return views.at_source(self.eqn)

    def bind(self, *values: Any) -> list[Any]:
        return views.bind(self.eqn, values)

    def sources(self) -> list[frozenset[int]]:
        """For each result, the positions of the operands that it reads."""
        if self.name == "cond":
            by_result = zip(*(body.sources for body in self.bodies), strict=True)
            return [frozenset({0, *(1 + i for found in result for i in found)}) for result in by_result]
        if self.name == "scan":
            scan = views.scan_view(self.eqn.params)
            return through_carries(self.bodies[0].sources, scan.num_consts, scan.num_carry, keep_start=True)
        return [frozenset(range(len(self.inputs)))] * len(self.outputs)


def through_carries(
    sources: Sequence[frozenset[int]], first: int, count: int, keep_start: bool = False
) -> list[frozenset[int]]:
    """For each output of a loop's body, the inputs that it reads over any number of steps.

    `sources` has those of one step. The `count` carries are the first outputs, and the inputs from position
    `first` on. With `keep_start`, each carry also counts as reading its initial value.
    """
    found = [own | {first + i} if keep_start and i < count else own for i, own in enumerate(sources)]
    while True:
        wider = [own.union(*(found[i - first] for i in own if first <= i < first + count)) for own in found]
        if wider == found:
            return found
        found = wider


@dataclass(frozen=True, eq=False)
class Program:
    """Steps in order. `constants` and `types` are indexed by the numbers of the values."""

    inputs: tuple[int, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    constants: dict[int, Any]
    types: Sequence[Any]

    @functools.cached_property
    def sources(self) -> list[frozenset[int]]:
        """For each output, the positions of the inputs that it reads."""
        found: dict[int | None, frozenset[int]] = {var: frozenset({i}) for i, var in enumerate(self.inputs)}
        for step in self.steps:
            for var, operands in zip(step.outputs, step.sources(), strict=True):
                if var is not None:
                    found[var] = frozenset().union(*(found.get(step.inputs[i], ()) for i in operands))
        return [found.get(var, frozenset()) for var in self.outputs]

    def keeping(self, positions: Iterable[int]) -> "Program":
        """The part that computes the outputs at these positions."""
        return self.computing([self.outputs[i] for i in positions])

    def computing(self, outputs: Sequence[int]) -> "Program":
        """The part that computes these values, with dead steps, operands and constants dropped."""
        live: set[int | None] = set(outputs)
        steps = []
        for step in reversed(self.steps):
            results = tuple(var if var in live else None for var in step.outputs)
            used = [own for var, own in zip(results, step.sources(), strict=True) if var is not None]
            if used:
                needed = frozenset().union(*used)
                operands = tuple(var if i in needed else None for i, var in enumerate(step.inputs))
                steps.append(replace(step, inputs=operands, outputs=results))
                live.update(operands)
        constants = {var: value for var, value in self.constants.items() if var in live}
        return Program(self.inputs, tuple(steps[::-1]), tuple(outputs), constants, self.types)

    def given(self, values: Sequence[int]) -> "Program":
        """The same outputs, with these results of its steps as further inputs."""
        steps = (
            replace(x, outputs=tuple(None if var in values else var for var in x.outputs)) for x in self.steps
        )
        return replace(self, inputs=(*self.inputs, *values), steps=tuple(steps)).computing(self.outputs)

    def walk[T](
        self, inputs: Sequence[T], lift: Callable[[Any], T], apply: Callable[[Step, list[T]], Sequence[T]]
    ) -> list[T]:
        """Run `apply` on each step. `lift` turns a constant into a value."""
        env: dict[int | None, T] = {var: lift(value) for var, value in self.constants.items()}
        env.update(zip(self.inputs, inputs, strict=True))
        last_use: dict[int | None, Step | None] = {var: step for step in self.steps for var in step.inputs}
        last_use.update(dict.fromkeys(self.outputs))
        for step in self.steps:
            operands = [
                lift(zeros(kind)) if var is None else env[var]
                for var, kind in zip(step.inputs, step.operand_types, strict=True)
            ]
            with step.at_source():
                env.update(zip(step.outputs, apply(step, operands), strict=True))
            for var in step.inputs:
                if last_use[var] is step:
                    env.pop(var, None)
        return [env[var] for var in self.outputs]

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.walk(inputs, lambda value: value, lambda step, values: step.bind(*values))

    def without_branches(self, *inputs: Any) -> list[Any]:
        """Run with each cond as a select. Under vmap, JAX would also copy every operand to every lane."""
        return self.walk(inputs, lambda value: value, _bind_without_branches)

    @functools.cached_property
    def has_branches(self) -> bool:
        return any(step.name == "cond" or any(b.has_branches for b in step.bodies) for step in self.steps)


def _bind_without_branches(step: Step, values: list[Any]) -> list[Any]:
    if step.name == "cond":
        results = [body.without_branches(*values[1:]) for body in step.bodies]
        return [lax.select_n(values[0], *cases) for cases in zip(*results, strict=True)]
    if step.name == "scan" and step.bodies[0].has_branches:
        scan = views.scan_view(step.eqn.params)
        consts, start, xs = scan.split_inputs(values)

        def advance(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = step.bodies[0].without_branches(*consts, *carry, *x)
            return results[: scan.num_carry], results[scan.num_carry :]

        end, ys = lax.scan(advance, start, xs, scan.length, scan.reverse)
        return [*end, *ys]
    return step.bind(*values)


def substituted(values: Sequence[Any], positions: Iterable[int], others: Iterable[Any]) -> list[Any]:
    """The values, with others at these positions."""
    given = dict(zip(positions, others, strict=True))
    return [given.get(i, x) for i, x in enumerate(values)]


def zeros(kind: Any) -> Any:
    if dtypes.is_extended(kind.dtype):
        return jnp.zeros(kind.shape, kind.dtype)
    return np.broadcast_to(np.zeros((), kind.dtype), kind.shape)


def _constant(value: Any, kind: Any) -> Any:
    if isinstance(value, jax.core.Tracer) or dtypes.is_extended(kind.dtype):
        return value
    # A copy, because the user may change their array in place later.
    return np.array(value, kind.dtype)


def flatten(jaxpr: Jaxpr) -> Program:
    """The jaxpr's program. Equations inlined from JAX's own functions take their caller's source line."""
    types: list[Any] = []
    constants: dict[int, Any] = {}
    steps: list[Step] = []

    def new(kind: Any) -> int:
        if isinstance(kind, jax.ref.AbstractRef):
            raise SumoutError("sumout cannot analyse mutable `jax.Ref`s. Use `x.at[...]` updates instead.")
        types.append(kind)
        return len(types) - 1

    def constant(value: Any, kind: Any) -> int:
        constants[var := new(kind)] = _constant(value, kind)
        return var

    def inline(body: Jaxpr, inputs: Sequence[int], caller: Any) -> list[int]:
        env = dict(zip(body.invars, inputs, strict=True))
        env.update((var, constant(x, var.aval)) for var, x in zip(body.constvars, body.consts, strict=True))
        read = lambda var: constant(var.val, var.aval) if isinstance(var, Literal) else env[var]  # noqa: E731
        last = body.eqns[-1].source_info if body.eqns else None
        own_lines = last is not None and is_from_user(last) and not is_stale(body, last.traceback)
        for eqn in body.eqns:
            source, operands = eqn.source_info, [read(var) for var in eqn.invars]
            if caller is not None:
                source = source.replace(
                    traceback=(source if own_lines else caller).traceback,
                    name_stack=caller.name_stack + source.name_stack,
                )
            if (called := views.call_body(eqn)) is not None:
                results = inline(called, operands, source)
            elif (called := views.platform_branch(eqn)) is not None:
                results = inline(called, operands[1:], source)
            else:
                results = [new(var.aval) for var in eqn.outvars]
                bodies = tuple(map(flatten, views.loop_or_branch_bodies(eqn)))
                steps.append(Step(eqn.replace(source_info=source), tuple(operands), tuple(results), bodies))
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in body.outvars]

    inputs = tuple(new(var.aval) for var in jaxpr.invars)
    outputs = inline(jaxpr, inputs, None)
    return Program(inputs, tuple(steps), (), constants, types).computing(outputs)


def trace(function: Callable[..., Any], examples: Iterable[Any]) -> Program:
    """The program of a function, for arguments with the shapes and dtypes of the `examples`."""
    with source_info_util.reset_name_stack():
        return flatten(jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in examples)))


def eagerly(function: Callable[..., Sequence[Any]], values: Sequence[Any]) -> list[Any]:
    """Run on known values now, even while a program is being traced. Results come as NumPy arrays."""
    with jax.core.eval_context():
        results = function(*values)
    return [x if dtypes.is_extended(x.dtype) else np.asarray(x) for x in results]
