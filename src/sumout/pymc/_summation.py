"""A `Joint` on one set of data: its states, and its sum over them as a JAX function."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax import Array
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from scipy.sparse import issparse

from sumout._graph.support import Discrete
from sumout._marginal.leave_one_out import LeaveOneOut
from sumout._marginal.marginal import Marginal
from sumout.errors import SumoutError
from sumout.pymc._graphs import has_dims, like, shapes_of
from sumout.pymc._joint import Joint
from sumout.pymc._ranges import Range, Ranges
from sumout.pymc._terms import CountingTrace, TermTrace

type States = dict[str, Array]

_MAX_STATES = 2**28
# Outweighs any log prior in the search for a state that fails a check. What it finds is verified.
_FAILURE_WEIGHT = 1e15


class Latent(NamedTuple):
    values: np.ndarray
    """What each element can be, in rising order."""
    shape: tuple[int, ...]
    dtype: str

    @property
    def has_gaps(self) -> bool:
        return self.values[-1] - self.values[0] >= len(self.values)

    @property
    def support(self) -> Discrete:
        return Discrete(len(self.values), self.shape, 0 if self.has_gaps else self.values[0])

    def decoded(self, state: Any) -> Array:
        return (jnp.asarray(self.values)[state] if self.has_gaps else state).astype(self.dtype)


def _values_within(found: Range, name: str, place: str) -> np.ndarray:
    if found.low > found.high:  # The variable has no elements, or its own term rules every value out.
        return np.zeros(1, int)
    if found.high - found.low < _MAX_STATES:
        return np.arange(int(found.low), int(found.high) + 1)
    problem = "has no known bound" if math.isinf(found.high - found.low) else "has too many values"
    raise SumoutError(
        f"{place} {problem} ({found.low:g} to {found.high:g}), so it cannot be summed out. Truncate it with "
        f"`pm.Truncated`, pass `support={{{name!r}: range(...)}}`, or leave it to a sampler by naming "
        "the others in `var_names` (in `sample`, `summed_out`)."
    )


class Summation:
    """Functions take the parameters as a list, in the order of `joint.parameters`. Call them with x64 on."""

    def __init__(self, joint: Joint, data: Sequence[Any]) -> None:
        self.joint, self.data = joint, [x.copy() if issparse(x) else np.array(x) for x in data]
        draws = self._draws()
        shapes = dict(zip(draws, shapes_of(list(draws.values())), strict=True))
        ranges = Ranges({draws[name]: Range(x[0], x[-1]) for name, x in joint.supports.items()})
        self.latents: dict[str, Latent] = {}
        for name in joint.summed:
            values = joint.supports.get(name)
            if values is None:
                values = _values_within(ranges.of(draws[name]), name, joint.places[name])
            self.latents[name] = Latent(values, shapes[name], draws[name].type.dtype)
        self.shapes = [shapes[name] for name in joint.parameters]
        self.dtypes = [np.dtype(draws[name].type.dtype) for name in joint.parameters]
        self._ragged = ranges.ragged or bool(joint.supports)
        self._support = {name: latent.support for name, latent in self.latents.items()}
        self.inferred = {n: x for n, x in self._support.items() if ranges.ragged and n not in joint.supports}
        self._traced = jax.jit(self._terms_and_failures)
        self.marginal = Marginal(
            lambda z, parameters: self._total(self._terms(z, parameters)),
            self._support,
            memory_budget=joint.memory_budget,
            mesh=joint.mesh,
        )

    @classmethod
    def of_current_data(cls, joint: Joint) -> "Summation":
        return cls(joint, [x.get_value(borrow=True) for x in joint.data])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.joint, self.data)

    def _draws(self) -> dict[str, Variable]:
        constants = {
            x: like(x, value if issparse(value) else pt.constant(value))
            for x, value in zip(self.joint.data, self.data, strict=True)
        }
        draws = graph_replace(list(self.joint.draws.values()), constants, strict=False)
        if any(map(has_dims, ancestors(draws))):
            draws = rewrite_graph(draws, include=["lower_xtensor"], clone=True)
        return dict(zip(self.joint.draws, draws, strict=True))

    def _summed(self, logp: Callable[..., Array], **more: Discrete) -> Marginal:
        return Marginal(logp, self._support | more, memory_budget=self.joint.memory_budget)

    def decoded(self, z: States) -> States:
        """The variables' values, from the states that the core sums over."""
        return {name: latent.decoded(z[name]) for name, latent in self.latents.items()}

    def _terms_and_failures(self, z: States, parameters: list[Array]) -> tuple[list[Array], Array]:
        trace = CountingTrace(self.joint)
        return trace.terms([*self.decoded(z).values(), *parameters, *self.data]), trace.status

    def _terms(self, z: States, parameters: list[Array]) -> dict[str, Array]:
        return dict(zip(self.joint.terms, self._traced(z, parameters)[0], strict=True))

    def _total(self, terms: dict[str, Array], names: Sequence[str] | None = None) -> Array:
        sums = []
        for name in terms if names is None else names:
            with jax.named_scope(self.joint.places[name]):
                sums.append(jnp.sum(terms[name], dtype=float))
        total = sum(sums, jnp.zeros(()))
        if not self._ragged:
            return total
        # Outside a variable's own bounds other terms may be NaN, which a guard makes harmless.
        priors = [terms[name] for name, latent in self.latents.items() if terms[name].shape == latent.shape]
        possible = functools.reduce(jnp.logical_and, [jnp.all(x != -np.inf) for x in priors], jnp.bool(True))
        return jnp.where(possible, total, -np.inf)

    def leave_one_out(self, observed: Sequence[str]) -> LeaveOneOut:
        def logp(z: States, parameters: list[Array]) -> tuple[Array, dict[str, Array]]:
            terms = self._terms(z, parameters)
            rest = self._total(terms, [name for name in terms if name not in observed])
            return rest, {name: terms[name] for name in observed}

        return LeaveOneOut(logp, self._support, memory_budget=self.joint.memory_budget)

    def abstractly[T](self, function: Callable[[list[Array]], T]) -> T:
        """What a function finds out from the shapes of the parameters alone."""
        found = []
        kinds = list(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))
        with jax.enable_x64(True):
            jax.eval_shape(lambda parameters: found.append(function(parameters)), kinds)
        return found[0]

    # Checks that raise: indices out of range, and asserts.

    @functools.cached_property
    def may_fail(self) -> bool:
        """False if every state passes every check, whatever the parameters are."""
        # The extra variable makes a factor even of a count that reads no other.
        probe = self._summed(
            lambda z, parameters: z["/"] * self._traced(_without(z, "/"), parameters)[1], **{"/": Discrete(2)}
        )
        return self.abstractly(probe.explain).factors > 0

    @functools.cached_property
    def worst_state(self) -> Callable[[list[Array]], tuple[States, Array]]:
        """Gives a state, and whether the prior allows it and it fails a check. If any does, this one does."""

        def prior(z: States, parameters: list[Array]) -> Array:
            return self._total(self._terms(z, parameters), self.joint.summed)

        search = self._summed(lambda z, x: prior(z, x) + _FAILURE_WEIGHT * self._traced(z, x)[1])

        def find(parameters: list[Array]) -> tuple[States, Array]:
            z = search.mode(parameters)
            return z, jnp.isfinite(prior(z, parameters)) & (self._traced(z, parameters)[1] > 0)

        return jax.jit(find)

    def verify(self, parameters: Sequence[Any]) -> None:
        """Raise PyTensor's own error if a possible state fails a check."""
        with jax.enable_x64(True):
            if not self.may_fail:
                return
            z, fails = self.worst_state(list(parameters))
            if not fails:
                return
            trace, values = TermTrace(self.joint), self.decoded(z)
            trace.terms([*values.values(), *map(jnp.asarray, parameters), *self.data])
        place, error = trace.failure(int(trace.status))
        state = ", ".join(
            f"{name} = {np.array2string(np.asarray(x), threshold=12)}" for name, x in values.items()
        )
        raise type(error)(
            f"In {place}: {error}. This happens in a possible state, {state:.300}. "
            "Check the number of states against the arrays that they index."
        )

    def checked(self, parameters: list[Array]) -> Array:
        """The sum, for JAX code that cannot call `verify` first."""
        if self.may_fail:
            fails = self.worst_state(jax.lax.stop_gradient(parameters))[1]
            jax.debug.callback(functools.partial(_raise_if, list(self.joint.places.values())), fails)
        return self.marginal(parameters)

    def why_not_finite(self, parameters: Sequence[Any]) -> str | None:
        """Name the first term, in the model's order, with which the sum is not finite."""

        def logp(z: States, parameters: list[Array], count: Array) -> Array:
            terms = self._terms(z, parameters).items()
            return self._total({name: jnp.where(i < count, x, 0) for i, (name, x) in enumerate(terms)})

        first_terms = jax.jit(self._summed(logp))
        for count, name in enumerate(self.joint.terms, 1):
            with jax.enable_x64(True):
                total = float(first_terms(list(parameters), float(count)))
            if total == -np.inf:
                return f"{self.joint.places[name]} has log density -inf in every otherwise possible state"
            if not np.isfinite(total):
                return f"{self.joint.places[name]} has log density {total} in a possible state"
        return None


def _without(z: States, name: str) -> States:
    return {own: x for own, x in z.items() if own != name}


def _raise_if(places: list[str], fails: Any) -> None:
    if fails:
        raise IndexError(
            f"A possible state indexes out of range or fails an assert, in one of {', '.join(places):.300}."
        )
