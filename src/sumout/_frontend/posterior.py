"""The summed variables' posterior, and leave-one-out densities, at each draw of the parameters."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout._frontend.batches import map_draws
from sumout._frontend.groups import Groups
from sumout._frontend.terms import Arrays, SummedTerms
from sumout._frontend.windows import until_stable
from sumout._marginal.leave_groups_out import LeaveGroupsOut
from sumout._marginal.leave_one_out import LeaveOneOutScores
from sumout.errors import ImpossibleModelError

type Results = dict[str, np.ndarray]


@dataclass(frozen=True)
class AtEachDraw:
    """The `parameters` and all results have one leading axis, of `count` draws. `place(i)` names draw i.

    Any unbounded variables must be in windows that hold the posterior at these draws: see `covering`.
    """

    summed: SummedTerms
    parameters: Any
    count: int
    place: Callable[[int], str]
    progress_bar: bool

    def sample(self, key: Array, keep: Callable[[Arrays, Array], Arrays] = lambda z, index: z) -> Results:
        """`keep(z, index)` gives what is stored of each draw."""

        def draw(parameters: Any, index: Array) -> tuple[Arrays, Array]:
            z, exists = self._decoded(self.summed.marginal.sample(jax.random.fold_in(key, index), parameters))
            return keep(z, index), exists

        return self._map(draw, "Recovering")

    def mode(self) -> Results:
        return self._map(lambda x, _: self._decoded(self.summed.marginal.mode(x)), "Finding modes")

    def marginals(self, names: Sequence[str]) -> Results:
        """The probabilities have a last axis over each variable's `Latent.values`."""

        def shown(parameters: Any) -> Arrays:
            found = self.summed.marginal.marginals(parameters)
            return {name: found[name] for name in names}

        return self.map(shown, "Finding marginals")

    def scores(self, observed: Sequence[str], groups: Groups | None = None) -> Results:
        """Like these terms: each observation's log density given all the others.

        With `groups` there is one result, under their name, with a last axis over their labels.
        """

        def within(summed: SummedTerms) -> Results:
            draws, logp = replace(self, summed=summed), summed.apart(observed)
            if groups is None:
                each = LeaveOneOutScores(logp, summed.states, **summed.off_mesh)
                return draws.map(each, "Leaving one out", each.explain, observed)
            joint = LeaveGroupsOut(logp, summed.states, groups.of, len(groups.labels), **summed.off_mesh)
            return draws.map(lambda x: {groups.name: joint(x)}, "Leaving groups out", joint.explain, observed)

        return until_stable(self.summed, self.parameters, within)

    def map(
        self,
        query: Callable[[Any], Arrays],
        description: str,
        explain: Callable[[Any], Any] | None = None,
        observed: Sequence[str] = (),
    ) -> Results:
        """A query of the parameters at each draw. It must give NaN where there is no posterior.

        `explain` is that of the query's own sum, if it has one, which also holds the `observed` terms.
        """

        def flagged(parameters: Any, _: Array) -> tuple[Arrays, Array]:
            results = query(parameters)
            return results, _everywhere(~jnp.isnan(x) for x in results.values())

        return self._map(flagged, description, explain, observed)

    def term_shapes(self, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
        return self.summed.term_shapes(names, self._one(0))

    def _decoded(self, z: Arrays) -> tuple[Arrays, Array]:
        """Where there is no posterior, the core puts every state below its support, so one tells."""
        latents = self.summed.latents.items()
        firsts = [z[name].ravel()[0] >= latent.states.low for name, latent in latents if z[name].size]
        return self.summed.decoded(z), _everywhere(firsts[:1])

    def _one(self, index: int) -> Any:
        return jax.tree.map(lambda x: x[index], self.parameters)

    def _map(
        self,
        query: Callable[[Any, Array], tuple[Arrays, Array]],
        description: str,
        explain: Callable[[Any], Any] | None = None,
        observed: Sequence[str] = (),
    ) -> Results:
        """`query(parameters, index)` gives one draw's results, and whether it has a posterior."""
        summed = self.summed

        def checked(draw: tuple[Any, Array]) -> tuple[Arrays, Array]:
            results, exists = query(*draw)
            return results, exists & jnp.logical_not(summed.fails_check(draw[0]))

        plan = summed.from_shapes(explain or summed.marginal.explain, self._one(0))
        draws = self.parameters, np.arange(self.count, dtype=np.uint32)
        with summed.precision():
            results, exists = map_draws(
                checked,
                draws,
                memory=plan.memory,
                vectorized=plan.executor != "native",
                description=description,
                progress_bar=self.progress_bar,
            )
        if not exists.all():
            first = int(np.argmin(exists))
            summed.verify(self._one(first))
            reason = summed.why_not_finite(self._one(first), summed.coupled_and(observed))
            raise ImpossibleModelError(
                f"There is no posterior at {self.place(first)}: {reason or 'a term is not finite'}. Check "
                "that the draws are of this model and these data."
            )
        return results


def _everywhere(flags: Iterable[Array]) -> Array:
    return jnp.array([own.all() for own in flags], bool).all()
