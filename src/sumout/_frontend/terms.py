"""A model's named terms with its discrete variables summed out, and which term is to blame for a NaN."""

import abc
import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from sumout import dtypes
from sumout._frontend.supports import Latent
from sumout._graph.support import Discrete
from sumout._graph.variables import DEFAULT_BUDGET
from sumout._marginal.marginal import Marginal
from sumout._marginal.partial import reword_what_fits
from sumout._marginal.unbounded.density import UnboundedDensity
from sumout.errors import IntractableError

type Arrays = dict[str, Array]


class Settings(NamedTuple):
    """The keywords of `sumout.marginalize` that a front end passes on."""

    memory_budget: float = DEFAULT_BUDGET
    mesh: Mesh | None = None
    executor: str | None = None


class SummedTerms(abc.ABC):
    """A front end says how to compute the terms. `parameters` is a pytree of all else that they read.

    Args:
        latents: the variables to sum out.
        coupled: the terms that read them, in the model's order. `marginal(parameters)` is their sum.
        places: for each term, its name and source line.
        inferred: the variables whose values were found from bounds that vary, and so may be too many.
        windows: if given, the sum is settled: it keeps to these or to the latents' values, and checks none.
    """

    def __init__(
        self,
        latents: Mapping[str, Latent],
        coupled: Sequence[str],
        places: Mapping[str, str],
        inferred: Collection[str],
        settings: Settings,
        windows: Mapping[str, range] | None = None,
    ) -> None:
        self.coupled, self.places, self.inferred, self._settings = coupled, places, inferred, settings
        self.off_mesh = {name: x for name, x in settings._asdict().items() if name != "mesh"}
        self._sum_over(latents, windows)

    def _sum_over(self, latents: Mapping[str, Latent], windows: Mapping[str, range] | None) -> None:
        self.is_settled, windows = windows is not None, windows or {}
        self.latents = {name: x._replace(values=windows.get(name, x.values)) for name, x in latents.items()}
        self.states = {name: latent.states for name, latent in self.latents.items()}
        watched = {name: x.unbounded for name, x in latents.items() if x.is_watched and not self.is_settled}
        self.marginal = Marginal(self._log_density, self.states | watched, **self._settings._asdict())

    def _log_density(self, z: Arrays, parameters: Any) -> Array:
        return self.total(self.terms(self.coupled, z, parameters))

    def within(self, windows: Mapping[str, range]) -> Self:
        """The same terms, settled in these windows."""
        other, kind = object.__new__(type(self)), type(self)
        derived = {
            name for name in vars(self) if isinstance(getattr(kind, name, None), functools.cached_property)
        }
        vars(other).update({name: x for name, x in vars(self).items() if name not in derived})
        other._sum_over(self.latents, windows)
        return other

    def prior(self) -> Self:
        """With only the summed variables' own terms."""
        other = self.within({})
        other.coupled = [name for name in self.coupled if name in self.latents]
        return other

    @functools.cached_property
    def unbounded(self) -> UnboundedDensity | None:
        """The density that checks the ends of every variable with `limits`, if there is one."""
        cut = {name: x for name, x in self.latents.items() if x.limits}
        if isinstance(own := self.marginal._density, UnboundedDensity) and len(own.leaves) == len(cut):
            return own
        support = self.states | {name: x.unbounded for name, x in cut.items()}
        return UnboundedDensity(self._log_density, support, *self._settings) if cut else None

    @property
    def can_widen(self) -> bool:
        return not self.is_settled and any(x.limits and not x.is_given for x in self.latents.values())

    @abc.abstractmethod
    def terms(self, names: Sequence[str], z: Arrays, parameters: Any) -> Arrays:
        """The log densities of these terms, element by element, in the states `z` (see `decoded`)."""

    @abc.abstractmethod
    def at_source(self, name: str) -> AbstractContextManager:
        """Within this, new equations carry the term's name and line."""

    def precision(self) -> AbstractContextManager:
        """The setting of JAX's floating type under which the terms are computed."""
        return contextlib.nullcontext()

    def fails_check(self, parameters: Any) -> Array | bool:
        """Whether a possible state fails a check for which the framework would raise."""
        return False

    def verify(self, parameters: Any) -> None:  # noqa: B027 - a framework may have no such checks
        """Raise the framework's error, if `fails_check`."""

    def how_to_sum_only(self, names: list[str]) -> str | None:
        """What to tell a user who should leave the other variables to a sampler."""
        return None

    def decoded(self, z: Arrays) -> Arrays:
        """The variables' values, from the states that the core sums over."""
        return {name: latent.decoded(z[name]) for name, latent in self.latents.items()}

    def total(self, terms: Arrays) -> Array:
        found = jnp.zeros(())
        for name, term in terms.items():
            with self.at_source(name):
                found += term.sum(dtype=found.dtype)
        return found

    def summed(self, logp: Callable[..., Array], **more: Discrete) -> Marginal:
        """Another density's sum over the same states, and over any `more`."""
        return Marginal(logp, self.states | more, **self.off_mesh)

    def apart(
        self, observed: Collection[str], without: Collection[str] = ()
    ) -> Callable[[Arrays, Any], tuple[Array, Arrays]]:
        """The log density as the total of the other terms, and the `observed` ones element by element."""
        names = [name for name in self.coupled_and(observed) if name not in without]

        def logp(z: Arrays, parameters: Any) -> tuple[Array, Arrays]:
            terms = self.terms(names, z, parameters)
            pointwise = {name: terms.pop(name) for name in observed}
            return self.total(terms), pointwise

        return logp

    def coupled_and(self, observed: Iterable[str]) -> list[str]:
        return list(dict.fromkeys([*self.coupled, *observed]))

    def term_shapes(self, names: Sequence[str], parameters: Any) -> dict[str, tuple[int, ...]]:
        with self.precision():
            z = {
                name: jax.ShapeDtypeStruct(x.shape, dtypes.default_int()) for name, x in self.latents.items()
            }
            kinds = jax.eval_shape(functools.partial(self.terms, names), z, parameters)
        return {name: kind.shape for name, kind in kinds.items()}

    def from_shapes[T](self, function: Callable[[Any], T], parameters: Any) -> T:
        """What a function such as `explain` finds with the parameters traced, which may be mere shapes."""
        found = []
        with self.precision(), self.advice_on_supports():
            jax.eval_shape(lambda traced: found.append(function(traced)), parameters)
        return found[0]

    @contextlib.contextmanager
    def advice_on_supports(self) -> Iterator[None]:
        """Adds to a refusal, where the front end and not the user chose the values to sum over."""
        try:
            yield
        except IntractableError as error:
            reword_what_fits(
                error, lambda names: self.how_to_sum_only([x for x in self.latents if x in names])
            )
            if inferred := [x for x in self.inferred if not error.refusal or x in error.refusal.arrays]:
                name = max(inferred, key=lambda name: len(self.latents[name].values))
                values = self.latents[name].values
                error.add_note(
                    f"From its bounds, `{name}` is summed over {values[0]} to {values[-1]}. If it can take "
                    f"fewer values, pass `support={{{name!r}: range(...)}}`."
                )
            raise

    def why_not_finite(self, parameters: Any, names: Sequence[str] | None = None) -> str | None:
        """Name the first element of these terms (by default `coupled`) that makes the sum not finite."""
        names = self.coupled if names is None else names

        def logp(z: Arrays, parameters: Any, counts: Array) -> Array:
            terms = self.terms(names, z, parameters).items()
            is_kept = lambda x, count: np.arange(x.size).reshape(x.shape) < count  # noqa: E731
            return self.total(
                {name: jnp.where(is_kept(x, counts[i]), x, 0) for i, (name, x) in enumerate(terms)}
            )

        shapes = self.term_shapes(names, parameters)
        with self.precision():
            starts, marginal = np.cumsum([0, *(math.prod(shapes[name]) for name in names)]), self.summed(logp)

            def through(element: int) -> float:
                return float(marginal(parameters, (element + 1.0 - starts[:-1])))

            first = bisect.bisect_left(range(starts[-1]), True, key=lambda i: not math.isfinite(through(i)))
            if first == starts[-1]:
                return None
            value, which = through(first), bisect.bisect_right(starts, first) - 1
        index = [int(i) for i in np.unravel_index(first - starts[which], shapes[names[which]])]
        states = " in every otherwise possible state" if value == -math.inf else " in a possible state"
        return (
            f"{self.places[names[which]]} has log density {value}"
            f"{states if names[which] in self.coupled else ''}{f', at element {index}' if index else ''}"
        )

    def without_gradient(self, parameters: Any, names: Sequence[str] | None = None) -> tuple[str, Any] | None:
        """The first of these terms whose derivative is not finite, and a flag for each parameter to blame."""
        names = self.coupled if names is None else names

        # Each term has its own copy of the parameters, so that one gradient tells the terms apart.
        def logp(z: Arrays, copies: list[Any]) -> Array:
            pairs = zip(names, copies, strict=True)
            return self.total({name: self.terms([name], z, copy)[name] for name, copy in pairs})

        with self.precision():
            gradients = jax.grad(self.summed(logp), allow_int=True)([parameters] * len(names))
        for name, gradient in zip(names, gradients, strict=True):
            flags = jax.tree.map(lambda x: dtypes.is_inexact(x.dtype) and not np.isfinite(x).all(), gradient)
            if any(jax.tree.leaves(flags)):
                return name, flags
        return None
