"""`marginalize`: a log density with its discrete variables summed out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from sumout import dtypes
from sumout._graph.support import as_shape, whole_number
from sumout._graph.variables import DEFAULT_BUDGET
from sumout._marginal import queries
from sumout._marginal.density import Density
from sumout._marginal.expectation import trace_statistic
from sumout._marginal.explain import Explanation
from sumout._marginal.unbounded.density import UnboundedDensity, has_unbounded
from sumout.errors import ImpossibleModelError, SumoutError


def marginalize(
    logp: Callable[..., Any],
    support: Any,
    *,
    memory_budget: float = DEFAULT_BUDGET,
    mesh: Mesh | None = None,
    executor: str | None = None,
) -> "Marginal":
    """The log of the sum of `exp(logp(z, *args, **kwargs))` over every `z` in the support.

    Nothing is traced until the result is first called.

    Args:
        logp: a JAX function that returns a scalar. Its first argument holds the discrete variables.
        support: a `Discrete` or an `Unbounded`, or any pytree of them, shaped like that argument.
        memory_budget: in bytes, by default 4 GiB. A model whose tables need more is refused.
        mesh: devices over which to spread independent rows, sites or sequences.
        executor: "native" or "xla", to force either. By default the native one runs on a CPU without a mesh.

    Returns:
        A function of the other arguments, with methods for the posterior of `z`.

    Raises:
        TypeError: if `logp` is no function, or `support` has other leaves.

    Examples:
        >>> import sumout
        >>> m = sumout.marginalize(lambda z, w: w * z.sum(), sumout.Discrete(2, 100))
        >>> round(float(m(0.0)), 2)  # 100 log 2
        69.31
    """
    return Marginal(logp, support, memory_budget=memory_budget, mesh=mesh, executor=executor)


class Marginal:
    """A log density with its discrete variables summed out, as `marginalize` returns it.

    Every method takes the density's other arguments, as `*args` and `**kwargs`. Floating arguments are
    parameters. Concrete integer and boolean arguments are data, as is whatever the density closes over; it is
    analysed once for each set of data and of parameter shapes. Each method can raise these errors.

    Raises:
        IntractableError: if the sum needs more than the memory budget.
        TracedStructureError: if a value that decides which variables meet is traced.
        FloatingPointError: if a posterior is asked for and the density is NaN or infinite in a possible
            state. Under `jit` nothing can raise that, and the result is as if no state were possible.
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
        return self._density.support.tree.unflatten(self._checked(total, leaves))

    def _checked[T](self, total: Array, answer: T) -> T:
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
        return answer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Array:
        """The log of the sum over all states.

        Returns:
            A scalar that JAX can differentiate; minus infinity if no state is possible.

        Examples:
            >>> import jax, sumout
            >>> m = sumout.marginalize(lambda z, w: w * z.sum(), sumout.Discrete(2, 4))
            >>> round(float(jax.grad(m)(0.0)), 3)  # the posterior mean of z.sum()
            2.0
        """
        return self._density.ask(queries.value, args, kwargs)[1]

    def marginals(self, /, *args: Any, **kwargs: Any) -> Any:
        """Each variable's posterior probabilities.

        Returns:
            Like `z`, with a last axis over the values from `low` up: `(*shape, size)` for each array.

        Raises:
            ImpossibleModelError: if no state is possible. Under `jit` the result is then NaN.

        Examples:
            >>> import numpy as np, sumout
            >>> m = sumout.marginalize(lambda z, w: (w * z).sum(), sumout.Discrete(2, 2))
            >>> np.round(m.marginals(np.log([3.0, 1.0])).tolist(), 2).tolist()
            [[0.25, 0.75], [0.5, 0.5]]
        """
        return self._posterior(*self._density.ask(queries.marginals, args, kwargs))

    def mode(self, /, *args: Any, **kwargs: Any) -> Any:
        """The jointly most probable `z`.

        Returns:
            Integers in the structure and the shapes of `z`. Of tied states, any one.

        Raises:
            ImpossibleModelError: if no state is possible. Under `jit` the result is then `low - 1`.

        Examples:
            >>> import numpy as np, sumout
            >>> m = sumout.marginalize(lambda z, w: (w * z).sum(), sumout.Discrete(3, 2))
            >>> m.mode(np.array([2.0, -1.0])).tolist()
            [2, 0]
        """
        return self._posterior(*self._density.ask(queries.states, args, kwargs, None))

    def sample(self, key: Array, /, *args: Any, sample_shape: int | Sequence[int] = (), **kwargs: Any) -> Any:
        """Exact joint draws of `z` from its posterior.

        Args:
            key: a JAX random key.
            sample_shape: the leading axes of independent draws.

        Returns:
            Like `z`, with integers of `(*sample_shape, *shape)` for each array.

        Raises:
            ImpossibleModelError: if no state is possible. Under `jit` the result is then `low - 1`.

        Examples:
            >>> import jax, sumout
            >>> m = sumout.marginalize(lambda z, w: w * z.sum(), sumout.Discrete(2, 4))
            >>> m.sample(jax.random.key(0), 0.5, sample_shape=1000).shape
            (1000, 4)
        """
        shape = as_shape(sample_shape, "`sample_shape`")
        keys = jax.random.split(dtypes.require_key(key), math.prod(shape))
        total, draws = self._density.ask(queries.states, args, kwargs, keys)
        return self._posterior(total, [z.reshape((*shape, *z.shape[1:])) for z in draws])

    def support(self, /, *args: Any, **kwargs: Any) -> Any:
        """The values that are summed over at these arguments.

        Programs that are compiled afterwards start from these ranges.

        Returns:
            The support, with a `Discrete` for each `Unbounded`: the values that its posterior needs here.

        Raises:
            IntractableError: if no range within the memory budget holds the posterior.

        Examples:
            >>> import jax.scipy.stats as stats, sumout
            >>> m = sumout.marginalize(lambda n, rate: stats.poisson.logpmf(n, rate), sumout.Unbounded())
            >>> m.support(300.0).size > 400
            True
        """
        if isinstance(self._density, UnboundedDensity):
            return self._density.support_at(args, kwargs)
        return self._density.support.tree.unflatten(self._density.support.leaves)

    def expectation(self, f: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
        """The posterior mean of `f(z)`, such as pairwise marginals or the counts for EM.

        Args:
            f: a JAX function of `z` that gives any pytree of arrays. Each element must read a few variables,
                or add up terms that do. Its value in an impossible state does not matter.

        Returns:
            Floating arrays in the structure and the shapes of `f(z)`.

        Raises:
            IntractableError: if an element reads too many variables at once.
            ImpossibleModelError: if no state is possible. Under `jit` the result is then NaN.

        Examples:
            >>> import sumout
            >>> m = sumout.marginalize(lambda z, w: w * z.sum(), sumout.Discrete(2, 4))
            >>> round(float(m.expectation(lambda z: (z[1:] != z[:-1]).sum(), 0.0)), 3)
            1.5
        """
        statistic, closed_over, tree = trace_statistic(f, self._density.support)
        found = self._density.ask(queries.expectation, args, kwargs, statistic, closed_over)
        return tree.unflatten(self._checked(*found))

    def entropy(self, /, *args: Any, **kwargs: Any) -> Array:
        """The entropy of the joint posterior of `z`.

        Returns:
            A scalar, in nats.

        Raises:
            ImpossibleModelError: if no state is possible. Under `jit` the result is then NaN.

        Examples:
            >>> import sumout
            >>> m = sumout.marginalize(lambda z, w: w * z.sum(), sumout.Discrete(2, 4))
            >>> round(float(m.entropy(0.0)), 3)  # 4 log 2
            2.773
        """
        return self._checked(*self._density.ask(queries.entropy, args, kwargs))

    def top_k(self, k: int, /, *args: Any, **kwargs: Any) -> tuple[Any, Array]:
        """The `k` likeliest joint states, from the mode down. They cost about `k` times as much as the mode.

        Args:
            k: a concrete, positive integer.

        Returns:
            The states, like `z` with a leading axis of `k`, and their log posterior probabilities, of `(k,)`.
            Ties come in any order. Rows past the last possible state have minus infinity, and `low - 1`.

        Raises:
            IntractableError: if so many states would exceed the memory budget.
            ImpossibleModelError: if no state is possible. Under `jit` the probabilities are then NaN.

        Examples:
            >>> import numpy as np, sumout
            >>> m = sumout.marginalize(lambda z, w: (w * z).sum(), sumout.Discrete(2, 2))
            >>> m.top_k(3, np.array([2.0, -1.0]))[0].tolist()
            [[1, 0], [1, 1], [0, 0]]
        """
        if (count := whole_number(k, "`k`, the number of states,")) < 1:
            raise ValueError(f"`k`, the number of states, must be at least 1, not {count}.")
        total, (leaves, scores) = self._density.ask(queries.top_k, args, kwargs, queries.Static(count))
        return self._posterior(total, leaves), scores

    def filtered(self, axis: int, /, *args: Any, **kwargs: Any) -> Any:
        """Like `marginals`, but each variable is given only the terms whose variables lie no later on `axis`.

        Args:
            axis: the axis of time in each array of `z`; if negative, counted from its end. An array that has
                no such axis, such as a label that all steps share, is there from the first step on, and its
                own result is given all the terms.

        Returns:
            Like `z`, with a last axis of each variable's probabilities, from `low` up.

        Raises:
            ValueError: if no array has the axis.
            SumoutError: if the support has an `Unbounded`.
            IntractableError: if terms join so many distant steps that the memory budget is exceeded.
            ImpossibleModelError: if no state is possible. Under `jit` the result is then NaN.

        Examples:
            >>> import jax.numpy as jnp, sumout
            >>> def logp(z, w):
            ...     return jnp.where(z[0] == z[1], 0, -jnp.inf) + w * z[1]
            >>> m = sumout.marginalize(logp, sumout.Discrete(2, 2))
            >>> [round(float(p), 2) for p in m.filtered(0, 1.0)[:, 1]]
            [0.5, 0.73]
        """
        axis, shapes = whole_number(axis, "`axis`"), [leaf.shape for leaf in self._density.support.leaves]
        if not any(-len(shape) <= axis < len(shape) for shape in shapes):
            raise ValueError(f"No array of variables has the axis {axis}. Their shapes are {shapes!s:.200}.")
        if isinstance(self._density, UnboundedDensity):
            raise SumoutError(
                "The range of an `Unbounded` is chosen for its posterior given all the terms, and a "
                "filtered one is wider. Give it a `Discrete` with all the values that are likely on the way."
            )
        return self._posterior(*self._density.ask(queries.filtered, args, kwargs, queries.Static(axis)))

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The factors that were found, their source lines, the plan and its cost.

        Returns:
            A report to print, with the counts as attributes.

        Examples:
            >>> import sumout
            >>> m = sumout.marginalize(lambda z, w: w * (z[1:] == z[:-1]).sum(), sumout.Discrete(3, 100))
            >>> report = m.explain(0.5)
            >>> report.variables, report.factors, report.largest_table
            (100, 99, 9)
        """
        return self._density.explain(args, kwargs)
