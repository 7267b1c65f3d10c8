"""A `Joint` on one set of data: its states, and its sum over them as a JAX function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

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

from sumout._frontend.supports import latents_of
from sumout._frontend.terms import Arrays, SummedTerms
from sumout._graph.support import Discrete
from sumout._marginal.explain import Explanation, with_left_out
from sumout.pymc._graphs import has_dims, like, shapes_of
from sumout.pymc._joint import Joint
from sumout.pymc._ranges import Range, Ranges
from sumout.pymc._terms import CountingTrace, TermTrace

# Outweighs any log prior in the search for a state that fails a check. What it finds is verified.
_FAILURE_WEIGHT = 1e15


class SummedJoint(SummedTerms):
    """The parameters are a list in the order of `joint.parameters`. `kinds` has their `shapes` and `dtypes`.

    Trace the terms and call `marginal` under `precision()`.
    """

    def __init__(self, joint: Joint, data: Sequence[Any]) -> None:
        self.joint, self.data = joint, [x.copy() if issparse(x) else np.array(x) for x in data]
        draws = self._draws()
        shapes = dict(zip(draws, shapes_of(list(draws.values())), strict=True))
        ranges = Ranges({draws[name]: Range(x[0], x[-1]) for name, x in joint.supports.items()})
        natural = Ranges({}) if joint.supports else ranges
        latents = latents_of(
            {name: (shapes[name], draws[name].type.dtype) for name in joint.summed},
            joint.supports,
            *({name: own.of(draws[name]) for name in joint.summed} for own in (natural, ranges)),
        )
        inferred = [name for name, x in latents.items() if ranges.ragged and not (x.is_given or x.limits)]
        super().__init__(latents, joint.terms, joint.places, inferred, joint.settings, joint.windows)
        self.shapes = [shapes[name] for name in joint.parameters]
        self.dtypes = [np.dtype(draws[name].type.dtype) for name in joint.parameters]
        self.kinds = list(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))
        self._ragged = ranges.ragged or any(
            x.is_given or -np.inf in (x.limits or ()) for x in latents.values()
        )
        self._traced = jax.jit(self._terms_and_failures)

    @classmethod
    def of_current_data(cls, joint: Joint) -> "SummedJoint":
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

    def _terms_and_failures(self, z: Arrays, parameters: list[Array]) -> tuple[list[Array], Array]:
        trace = CountingTrace(self.joint)
        return trace.terms([*self.decoded(z).values(), *parameters, *self.data]), trace.status

    def terms(self, names: Sequence[str], z: Arrays, parameters: list[Array]) -> Arrays:
        found = dict(zip(self.joint.terms, self._traced(z, parameters)[0], strict=True))
        return {name: found[name] for name in names}

    def at_source(self, name: str) -> Any:
        return jax.named_scope(self.places[name])

    def precision(self) -> Any:
        return jax.enable_x64(True)

    def how_to_sum_only(self, names: list[str]) -> str:
        return (
            f"Pass `summed_out={names}` to `sample`, or that list as `var_names` to `marginalize`. PyMC's "
            "own step methods then take the others."
        )

    def total(self, terms: Arrays) -> Array:
        total = super().total(terms)
        if not self._ragged:
            return total
        # Outside a variable's own bounds other terms may be NaN, which a guard makes harmless.
        priors = [terms[name] for name, latent in self.latents.items() if terms[name].shape == latent.shape]
        possible = functools.reduce(jnp.logical_and, [jnp.all(x != -np.inf) for x in priors], jnp.bool(True))
        return jnp.where(possible, total, -np.inf)

    def explain(self) -> Explanation:
        """Plan the sum, which refuses an intractable one."""
        return with_left_out(self.from_shapes(self.marginal.explain, self.kinds), self.joint.barren)

    # Checks that raise: indices out of range, and asserts.

    @functools.cached_property
    def may_fail(self) -> bool:
        """False if every state passes every check, whatever the parameters are."""

        # The extra variable makes a factor even of a count that reads no other.
        def failures(z: Arrays, parameters: list[Array]) -> Array:
            return z["/"] * self._traced({name: z[name] for name in self.latents}, parameters)[1]

        probe = self.summed(failures, **{"/": Discrete(2)})
        return self.from_shapes(probe.explain, self.kinds).factors > 0

    @functools.cached_property
    def worst_state(self) -> Callable[[list[Array]], tuple[Arrays, Array]]:
        """A function that searches for a state that the prior allows and that fails a check.

        It gives the state, and whether there is one.
        """

        def prior(z: Arrays, parameters: list[Array]) -> Array:
            return self.total(self.terms(self.joint.summed, z, parameters))

        search = self.summed(lambda z, x: prior(z, x) + _FAILURE_WEIGHT * self._traced(z, x)[1])

        def find(parameters: list[Array]) -> tuple[Arrays, Array]:
            z = search.mode(parameters)
            return z, jnp.isfinite(prior(z, parameters)) & (self._traced(z, parameters)[1] > 0)

        return jax.jit(find)

    def fails_check(self, parameters: list[Array]) -> Array | bool:
        return self.may_fail and self.worst_state(jax.lax.stop_gradient(parameters))[1]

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
            raise_if = functools.partial(_raise_if, list(self.places.values()))
            fails = self.fails_check(parameters)
            jax.lax.cond(fails, lambda: jax.debug.callback(raise_if, fails), lambda: None)  # Python is slow.
        return self.marginal(parameters)


def _raise_if(places: list[str], fails: Any) -> None:
    if fails:
        raise IndexError(
            f"A possible state indexes out of range or fails an assert, in one of {', '.join(places):.300}."
        )
