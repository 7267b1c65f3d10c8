"""`marginalize`: a log density with its discrete variables summed out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from sumout import dtypes
from sumout._graph.support import as_shape
from sumout._graph.variables import DEFAULT_BUDGET
from sumout._marginal import queries
from sumout._marginal.density import Density
from sumout._marginal.explain import Explanation
from sumout._marginal.unbounded.density import UnboundedDensity, has_unbounded
from sumout.errors import ImpossibleModelError


def marginalize(
    logp: Callable[..., Any],
    support: Any,
    *,
    memory_budget: float = DEFAULT_BUDGET,
    mesh: Mesh | None = None,
    executor: str | None = None,
) -> "Marginal":
    """The log of the sum of `exp(logp(z, *args, **kwargs))` over every `z` in the support.

    Args:
        logp: a JAX function that returns a scalar. Its first argument holds the discrete variables.
        support: a `Discrete` or an `Unbounded`, or any pytree of them, shaped like that argument.
        memory_budget: in bytes. A model whose tables need more raises `IntractableError`.
        mesh: devices over which to spread independent rows, sites or sequences.
        executor: "native" or "xla", to force either. By default the native one runs on a CPU without a mesh.

    Returns:
        A `Marginal`: a function of the other arguments, with methods for the posterior of `z`.
    """
    return Marginal(logp, support, memory_budget=memory_budget, mesh=mesh, executor=executor)


class Marginal:
    """A log density with its discrete variables summed out. Every method takes its other arguments.

    Floating arguments are parameters. Concrete integer and boolean arguments are data, as is whatever the
    density closes over; it is analysed once for each set of data and of parameter shapes.
    """

    def __init__(
        self,
        logp: Callable[..., Any],
        support: Any,
        *,
        memory_budget: float = DEFAULT_BUDGET,
        mesh: Mesh | None = None,
        executor: str | None = None,
    ) -> None:
        kind = UnboundedDensity if has_unbounded(support) else Density
        self._density = kind(logp, support, memory_budget, mesh, executor=executor)
        self.__name__ = f"marginal_{getattr(logp, '__name__', 'density')}"

    def _posterior(self, total: Array, leaves: Sequence[Array]) -> Any:
        if not isinstance(total, jax.core.Tracer):
            if total == -np.inf:
                raise ImpossibleModelError(
                    "Every joint state has log density -inf at these arguments, so there is no posterior. "
                    "Look for data or parameters outside a distribution's support, or a contradiction."
                )
            if not np.isfinite(total):
                raise FloatingPointError(
                    f"The log density is {total} in a possible state, so there is no posterior. "
                    "`sumout.find_nan(m)(*args)` gives the line where a NaN arises."
                )
        return self._density.support.tree.unflatten(leaves)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Array:
        """The log of the sum over all states; minus infinity if none is possible."""
        return self._density.ask(queries.value, args, kwargs)[1]

    def marginals(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like `z`, with a last axis of each variable's posterior probabilities, from `low` up."""
        return self._posterior(*self._density.ask(queries.marginals, args, kwargs))

    def mode(self, /, *args: Any, **kwargs: Any) -> Any:
        """The jointly most probable `z`."""
        return self._posterior(*self._density.ask(queries.states, args, kwargs, None))

    def sample(self, key: Array, /, *args: Any, sample_shape: int | Sequence[int] = (), **kwargs: Any) -> Any:
        """Exact joint draws of `z` from its posterior, with leading axes of `sample_shape`."""
        shape = as_shape(sample_shape, "`sample_shape`")
        keys = jax.random.split(dtypes.require_key(key), math.prod(shape))
        total, draws = self._density.ask(queries.states, args, kwargs, keys)
        return self._posterior(total, [z.reshape((*shape, *z.shape[1:])) for z in draws])

    def support(self, /, *args: Any, **kwargs: Any) -> Any:
        """The support, with a `Discrete` for each `Unbounded`: the values that its posterior needs here.

        Programs that are compiled afterwards start from these ranges. Raises IntractableError if there are
        none within the memory budget.

        >>> import jax.scipy.stats as stats, sumout
        >>> m = sumout.marginalize(lambda n, rate: stats.poisson.logpmf(n, rate), sumout.Unbounded())
        >>> m.support(300.0).size > 400
        True
        """
        if isinstance(self._density, UnboundedDensity):
            return self._density.support_at(args, kwargs)
        return self._density.support.tree.unflatten(self._density.support.leaves)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The factors that were found, their source lines, the plan and its cost. Print it."""
        return self._density.explain(args, kwargs)
