"""Integers that a model computes from its summed variables, as further variables with a posterior."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout import dtypes
from sumout._discover.discover import every_state
from sumout._discover.interpret import Interpreter
from sumout._discover.lazy import force
from sumout._discover.table import Table, plain
from sumout._frontend.batches import map_draws
from sumout._frontend.posterior import AtEachDraw
from sumout._frontend.supports import Latent
from sumout._frontend.terms import Arrays, Settings, SummedTerms
from sumout._graph.builder import GraphBuilder
from sumout._graph.support import read_support
from sumout._ir.program import flatten
from sumout.errors import IntractableError

# From the summed variables' values, and one draw of whatever else it reads.
type Compute = Callable[[Arrays, Any], Arrays]


def with_derived(draws: AtEachDraw, compute: Compute, given: Any) -> AtEachDraw:
    """The same draws of a model with a variable for each array of `compute`, and a term that ties it.

    `given` is a pytree with one leading axis of draws. Raises ValueError for an array that is not whole.
    """
    summed = _WithDerived(draws.summed, compute, _latents(draws, compute, given))
    return replace(draws, summed=summed, parameters=(draws.parameters, given))


class _WithDerived(SummedTerms):
    """The parameters are a pair: those of the `base`, and what `compute` reads."""

    def __init__(self, base: SummedTerms, compute: Compute, derived: Mapping[str, Latent]) -> None:
        self._base, self._compute, self._derived = base, compute, derived
        super().__init__(
            {**base.latents, **derived},
            [*base.coupled, *derived],
            {**base.places, **{name: f"`{name}`" for name in derived}},
            base.inferred,
            Settings(**base.off_mesh),
            windows={},
        )

    def terms(self, names: Sequence[str], z: Arrays, parameters: Any) -> Arrays:
        states = {name: z[name] for name in self._base.latents}
        found = self._base.terms([x for x in names if x not in self._derived], states, parameters[0])
        for name, value in self._compute(self._base.decoded(states), parameters[1]).items():
            with self.at_source(name):
                found[name] = jnp.where(self._derived[name].decoded(z[name]) == value, 0, -np.inf)
        return {name: found[name] for name in names}

    def total(self, terms: Arrays) -> Array:
        ties = sum(x.sum() for name, x in terms.items() if name in self._derived)
        return ties + self._base.total({name: x for name, x in terms.items() if name not in self._derived})

    def at_source(self, name: str) -> Any:
        return jax.named_scope(self.places[name]) if name in self._derived else self._base.at_source(name)

    def precision(self) -> Any:
        return self._base.precision()

    def fails_check(self, parameters: Any) -> Array | bool:
        return self._base.fails_check(parameters[0])

    def verify(self, parameters: Any) -> None:
        self._base.verify(parameters[0])


def _latents(draws: AtEachDraw, compute: Compute, given: Any) -> dict[str, Latent]:
    """Each array takes the values that some state gives it; if those vary by draw, all between them."""
    summed, known, kinds = draws.summed, dict[str, np.ndarray](), dict[str, Any]()

    @jax.jit
    def extremes(draw: tuple[Any, Array]) -> Arrays:
        found = _in_every_state(summed, compute, draw[0])
        kinds.update({name: (x.shape, x.dtype) for name, x in found.items()})
        known.update({name: np.unique(x.values) for name, x in found.items() if x.known})
        return {name: jnp.stack([x.values.min(), x.values.max()]) for name, x in found.items() if not x.known}

    with summed.precision():
        every = given, np.arange(draws.count)
        try:
            varying = extremes.eval_shape(jax.tree.map(lambda x: x[0], every))
        except IntractableError as error:
            error.add_note("This arose in a value that `var_names` names. `recover` can still draw it.")
            raise
        for name, (_, dtype) in kinds.items():
            if dtypes.is_inexact(dtype) and (name in varying or (known[name] % 1 != 0).any()):
                raise ValueError(
                    f"`{name}` has values that are not whole numbers, so it has no table of probabilities. "
                    "Round it to an integer type, or draw it with `recover`."
                )
        ranges = map_draws(extremes, every) if varying else {}
    values: dict[str, Sequence[int]] = {name: x.astype(int).tolist() or [0] for name, x in known.items()}
    values |= {name: range(int(x.min()), int(x.max()) + 1) for name, x in ranges.items()}
    return {name: Latent(values[name], *kind) for name, kind in kinds.items()}


def _in_every_state(summed: SummedTerms, compute: Compute, given: Any) -> dict[str, Table]:
    """The table of each array that `compute` gives."""
    support = read_support({name: latent.states for name, latent in summed.latents.items()}, "z")
    variables = support.variables(summed.marginal._density.budget)
    graph = GraphBuilder(variables, dtypes.default_float(), hides=True)
    z = support.tree.unflatten(jax.ShapeDtypeStruct(x.shape, dtypes.default_int()) for x in support.leaves)
    jaxpr, results = jax.make_jaxpr(lambda z, x: compute(summed.decoded(z), x), return_shape=True)(z, given)
    tables = [every_state(graph, i, leaf.low) for i, leaf in enumerate(support.leaves)]
    tables += map(plain, jax.tree.leaves(given))
    found = Interpreter(graph, keeps_rules=False).run(flatten(jaxpr), tables)
    return jax.tree.unflatten(jax.tree.structure(results), map(force, found))
