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

        def shown(parameters: Any, _: Array) -> tuple[Arrays, Array]:
            found = self.summed.marginal.marginals(parameters)
            return _unless_nan({name: found[name] for name in names})

        return self._map(shown, "Finding marginals")

    def leave_one_out(self, observed: Sequence[str]) -> Results:
        def scores(summed: SummedTerms) -> Results:
            pointwise = summed.leave_one_out(observed)
            return replace(self, summed=summed)._map(
                lambda x, _: _unless_nan(pointwise(x)), "Leaving one out", pointwise.explain, observed
            )

        return until_stable(self.summed, self.parameters, scores)

    def leave_groups_out(self, groups: Groups) -> np.ndarray:
        """The scores have a last axis over `groups.labels`."""

        def scores(summed: SummedTerms) -> Results:
            found = summed.leave_groups_out(groups)
            return replace(self, summed=summed)._map(
                lambda x, _: _unless_nan({"": found(x)}), "Leaving groups out", found.explain, list(groups.of)
            )

        return until_stable(self.summed, self.parameters, scores)[""]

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
            reason = summed.why_not_finite(
                self._one(first), list(dict.fromkeys([*summed.coupled, *observed]))
            )
            raise ImpossibleModelError(
                f"There is no posterior at {self.place(first)}: {reason or 'a term is not finite'}. Check "
                "that the draws are of this model and these data."
            )
        return results


def _everywhere(flags: Iterable[Array]) -> Array:
    return jnp.array([own.all() for own in flags], bool).all()


def _unless_nan(results: Arrays) -> tuple[Arrays, Array]:
    return results, _everywhere(~jnp.isnan(x) for x in results.values())
