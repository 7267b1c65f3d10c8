"""Refuse leave-one-out where an observation also feeds another term, as in an autoregression."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout import dtypes
from sumout._frontend.feedback import fed_by_copy, refuse_feedback
from sumout._ir.program import Program, flatten
from sumout.numpyro._handlers import Message, ModelCall, Visitor, run_apart
from sumout.numpyro._summed import SummedModel
from sumout.numpyro._tracing import RANDOM_KEY, numbered

_PROBED_STATES = 4


def check_leave_one_out(
    call: ModelCall, summed: SummedModel, draw: Mapping[str, Any], observed: Sequence[str]
) -> None:
    """An observation may feed a term through the result of its `sample`, its array, or a copy of that."""
    draw = {**draw, RANDOM_KEY: jax.random.key(0)}
    try:
        # NumPy would slice an argument unseen.
        flow = _Flow(call.with_jax_arrays(), summed, draw, observed)
    except (TypeError, AttributeError):
        flow = _Flow(call, summed, draw, observed)
    places = summed.places
    predictors = {name: flow.data_read_by(name) for name in places}
    series = summed.traced.evaluate(summed.traced.fields(observed, ["value"]), {**draw, **flow.states[0]})

    def reason(name: str) -> str | None:
        if fed := next(flow.fed_by(name), None):
            return "other elements of their own term" if fed == name else f"the term of {places[fed]}"
        return fed_by_copy(name, np.asarray(series[name]["value"]), predictors, places)

    refuse_feedback({name: reason(name) for name in observed}, places)


class _Flow:
    """The program from the model's data to its observations and to its distributions' parameters.

    Each observed site's result gains an input, its shift, by which the terms that use the result show.
    """

    def __init__(
        self, call: ModelCall, summed: SummedModel, draw: Mapping[str, Any], observed: Sequence[str]
    ) -> None:
        def run(shifts: list[Array], z: dict[str, Array]) -> Any:
            values = jax.tree.map(jnp.asarray, {**draw, **z})

            def visit(name: str, msg: Message) -> Any:
                if name in observed and msg["type"] == "sample":
                    value = jnp.asarray(msg["value"])
                    return value + shifts[observed.index(name)].astype(value.dtype)
                return None if msg["type"] == "plate" else values.get(name)

            trace = run_apart(call, draw[RANDOM_KEY], Visitor(visit))
            parameters = {name: jax.tree.leaves(trace[name]["fn"]) for name in summed.traced.sites}
            return {name: trace[name]["value"] for name in observed}, parameters

        rng, self.observed = np.random.default_rng(0), observed
        self.shifts = [np.zeros((), dtypes.default_int()) for _ in observed]
        self.states = [
            {name: rng.choice(latent.values, latent.shape) for name, latent in summed.latents.items()}
            for _ in range(_PROBED_STATES)
        ]
        jaxpr, results = jax.make_jaxpr(run, return_shape=True)(self.shifts, self.states[0])
        self.values, self.parameters = numbered(results)
        self.program, self._of_gaps = flatten(jaxpr), dict[int, set[str]]()

    def data_read_by(self, name: str) -> list[np.ndarray]:
        """The arrays of data behind a site's parameters, and the slices that are taken of them."""
        program = self.program.keeping(self.parameters[name])
        data: dict[Any, np.ndarray] = {
            var: x
            for var, x in program.constants.items()
            if isinstance(x, np.ndarray) and x.size > 1 and name not in self._reading_only_gaps(var)
        }
        for step in program.steps:
            if step.name in ("slice", "convert_element_type") and step.inputs[0] in data:
                data[step.outputs[0]] = np.asarray(step.bind(data[step.inputs[0]])[0])
        return list(data.values())

    def _reading_only_gaps(self, var: int) -> set[str]:
        """If an array marks missing values, the sites that read no more of it than that, as a mask does."""
        if var not in self._of_gaps:
            data, self._of_gaps[var] = self.program.constants[var], set()
            is_marked = (
                np.isnan(data)
                if dtypes.is_floating(data.dtype)
                else dtypes.is_integral(data.dtype) and data < 0
            )
            if np.any(is_marked):
                readers = self.program.keeping(jax.tree.leaves(self.parameters))
                self._of_gaps[var] = set(self.parameters).difference(
                    self._changed(readers, var, _others(data))
                )
        return self._of_gaps[var]

    def fed_by(self, source: str) -> Iterator[str]:
        """The sites whose parameters read this one's observations."""
        shift = self.observed.index(source)
        for name, positions in self.parameters.items():
            if any(shift in self.program.sources[at] for at in positions):
                yield name
        value = self.program.keeping([self.values[source]])
        readers = self.program.keeping(jax.tree.leaves(self.parameters))
        for var, data in value.constants.items():
            if var in readers.constants and np.size(data) > 1:
                moved = np.where(self._observed_elements(value, var), _others(data), data)
                yield from self._changed(readers, var, moved)

    def _run(self, program: Program, var: int, data: Any, state: int = 0) -> list[Any]:
        """The program's results with `data` in place of its constant `var`."""
        taking = Program(
            (var, *program.inputs), program.steps, program.outputs, program.constants, program.types
        )
        return taking(data, *jax.tree.leaves((self.shifts, self.states[state])))

    def _observed_elements(self, value: Program, var: int) -> np.ndarray:
        """Which elements of an array become observations; none, if it is an index or a mask."""
        data = value.constants[var]
        (before,) = self._run(value, var, data)
        if dtypes.is_floating(data.dtype) and dtypes.is_floating(before.dtype):
            return np.asarray(jax.grad(lambda x: self._run(value, var, x)[0].sum())(data) != 0)
        # Find where each observation comes from by sending its position through, one bit at a time.
        positions, found = np.arange(data.size).reshape(data.shape), np.zeros(before.shape, int)
        through = lambda flags: np.asarray(self._run(value, var, flags.astype(data.dtype))[0])  # noqa: E731
        copied = (through(positions < 0) == 0) & (through(positions >= 0) == 1)
        for bit in range(data.size.bit_length()):
            found |= (through(positions >> bit & 1) == 1) << bit
        sources = found[copied]
        own = data.take(sources, mode="clip")  # What marks a missing value may have been filled in.
        if (sources >= data.size).any() or ((own != np.asarray(before)[copied]) & (own >= 0)).any():
            return np.zeros(data.shape, bool)
        return np.isin(positions, sources)

    def _changed(self, readers: Program, var: int, moved: np.ndarray) -> Iterator[str]:
        """The sites whose parameters change, in a few random states, if the array `var` becomes `moved`."""
        tree = jax.tree.structure(self.parameters)
        for state in range(_PROBED_STATES):
            before, after = (self._run(readers, var, x, state) for x in (readers.constants[var], moved))
            same = jax.tree.unflatten(
                tree, [np.array_equal(a, b, equal_nan=True) for a, b in zip(before, after, strict=True)]
            )
            yield from (name for name, flags in same.items() if not all(flags))


def _others(data: np.ndarray) -> np.ndarray:
    """Different data that keep what marks a missing value: a NaN, or a negative integer."""
    if dtypes.is_floating(data.dtype):
        return 2 * data + np.random.default_rng(0).random(data.shape).astype(data.dtype)
    return np.where(data < 0, data, data == 0).astype(data.dtype)
