"""A model's variables and terms along time, and at each draw their filtered posterior and scores."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sumout._frontend.groups import Groups
from sumout._frontend.posterior import AtEachDraw, Results
from sumout._frontend.terms import Arrays, SummedTerms
from sumout._frontend.windows import until_stable
from sumout._marginal.so_far import Evidence, SoFar
from sumout.errors import IntractableError, SumoutError

type Ask = Callable[[SoFar], Callable[[Any], Arrays]]


@dataclass(frozen=True)
class Timeline:
    """The terms that are neither `evidence` nor `unread` are the prior. Results have a first axis of draws.

    `steps` has the step of each element of the summed variables that lie along time. `unread` has the drawn
    variables that no other term reads, such as imputed observations. Their draws are informed by the future,
    so they are integrated out instead, which leaves nothing of their terms.
    """

    draws: AtEachDraw
    steps: Mapping[str, np.ndarray]
    evidence: Mapping[str, Evidence]
    unread: Collection[str]

    def _filtered(self, names: Sequence[str]) -> Results:
        summed = self.draws.summed
        others = [summed.places[x] for x in summed.coupled if x not in (*summed.latents, *self.unread)]
        if others and not self.evidence:
            raise SumoutError(
                f"The discrete variables reach no observation, only {', '.join(others):.300}, which would "
                "count whole at every step. Give it an element for each step, along the dim or in the scan."
            )
        return self._map(lambda model: model.marginals(names), "Filtering", summed)

    def scores(self, observed: Sequence[str], groups: Groups | None = None) -> Results:
        """As `AtEachDraw.scores`, but given only the evidence of earlier steps."""

        def ask(model: SoFar) -> Callable[[Any], Arrays]:
            if groups is None:
                return model.scores(observed)
            joint = model.group_scores(groups.of, len(groups.labels))
            return lambda parameters: {groups.name: joint(parameters)}

        return until_stable(
            self.draws.summed, self.draws.parameters, functools.partial(self._map, ask, "Scoring each step")
        )

    def _map(self, ask: Ask, description: str, summed: SummedTerms) -> Results:
        logp = summed.apart(self.evidence, without=self.unread)
        model = SoFar(logp, summed.states, self.steps, self.evidence, **summed.off_mesh)
        try:
            return replace(self.draws, summed=summed).map(
                ask(model), description, model.explain, [*self.evidence]
            )
        except IntractableError as error:
            if events := [term.place for term in self.evidence.values() if term.has_events]:
                error.add_note(
                    f"Each event of {', '.join(events)} is observed at once. If one spans the steps, give "
                    "each step a distribution of its own."
                )
            raise


def filtered_at(
    draws: AtEachDraw, along: Callable[[AtEachDraw], Timeline], names: Sequence[str]
) -> tuple[Results, dict[str, np.ndarray]]:
    """Filtered probabilities, and the values along their last axes. `along` may add derived variables."""

    def compute(summed: SummedTerms) -> tuple[Results, dict[str, np.ndarray]]:
        own = along(replace(draws, summed=summed))
        return own._filtered(names), {x: np.array(own.draws.summed.latents[x].values) for x in names}

    # The greatest probability has one shape in all windows, and moves by the share that they cut off.
    return until_stable(
        draws.summed,
        draws.parameters,
        compute,
        lambda found: {name: np.log(x.max(-1)) for name, x in found[0].items()},
    )
