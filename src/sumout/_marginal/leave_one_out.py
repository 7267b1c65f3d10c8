"""Each observation's exact log density given all the others, with the discrete variables summed out."""

from collections.abc import Callable
from typing import Any

from sumout._graph.variables import DEFAULT_BUDGET
from sumout._marginal import queries
from sumout._marginal.density import Density
from sumout._marginal.explain import Explanation


class LeaveOneOutScores:
    """`logp(z, *args)` gives `(rest, pointwise)`: a scalar, and a pytree of observations' log densities.

    The joint is the sum of them all. A call gives a pytree like `pointwise`, of log p(y_i | the others).
    """

    def __init__(
        self,
        logp: Callable[..., Any],
        support: Any,
        *,
        memory_budget: float = DEFAULT_BUDGET,
        executor: str | None = None,
    ) -> None:
        self._density = Density(logp, support, memory_budget, pointwise=True, executor=executor)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._density.ask(queries.leave_one_out, args, kwargs)[1]

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return self._density.explain(args, kwargs)
