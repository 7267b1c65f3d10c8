"""The part of a traced model that reads its discrete sites, as a log density for `sumout.marginalize`."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout import dtypes
from sumout._frontend.supports import latents_of, with_families
from sumout._frontend.terms import Arrays, Settings, SummedTerms
from sumout.errors import IntractableError, SumoutError
from sumout.numpyro._barren import TERM, barren_sites
from sumout.numpyro._supports import BOUNDS, bound_ranges, find_bounds
from sumout.numpyro._tracing import RANDOM_KEY, Site, TracedModel


class Options(NamedTuple):
    var_names: tuple[str, ...] | None
    support: Mapping[str, Sequence[int]]
    settings: Settings
    windows: Mapping[str, range] | None = None  # of the unbounded sites, if a sampler has settled them


class SummedModel(SummedTerms):
    """The sites `names` are summed out. The parameters are a dict of the `inputs` that their terms read.

    `dependent` has the deterministic sites that read a summed one. The `barren` sites are not among the
    `latents`, unless they are `needed` (see `barren_sites`), and their terms are guards.
    """

    def __init__(
        self, traced: TracedModel, names: Sequence[str], options: Options, needed: Collection[str] | None = ()
    ) -> None:
        self.traced, self.names, self.needed = traced, frozenset(names), needed
        given = with_families(options.support, names)
        self.barren = barren_sites(traced, names, given, needed)
        names = [name for name in names if name not in self.barren]
        natural, bounds, self._uniform = find_bounds(traced, names, given)
        # The masked elements of a given support are spread over all of it, so its ends tell nothing.
        natural |= {
            x: bounds[x] for x in given if "mask" in traced.outputs[x] and not traced.sites[x].is_flat
        }
        kinds = {name: (traced.kinds[name].shape, dtypes.default_int()) for name in names}
        latents = latents_of(kinds, given, natural, bounds)
        self._bounds = {name: x.bounds for name, x in latents.items() if x.is_given or not x.limits}
        super().__init__(
            latents,
            [
                name
                for name in traced.sites
                if self.barren.get(name, name in names or self._depends(name, "log_prob", "other", *BOUNDS))
            ],
            {name: str(site) for name, site in traced.sites.items()},
            [name for name in self._bounds if name not in {*self._uniform, *given}],
            options.settings,
            options.windows,
        )
        self.dependent = [n for n in traced.outputs if n not in traced.sites and self._depends(n, "value")]
        self.inputs = self.read_by(self.coupled)
        self._refuse_the_inexact()

    def _depends(self, name: str, *fields: str) -> bool:
        return not self.names.isdisjoint(self.traced.reads(self.traced.fields([name], fields)))

    def read_by(self, sites: Iterable[str]) -> set[str]:
        """The inputs that these sites' terms need, besides the discrete sites."""
        return self.traced.reads(self._positions(sites)) - self.names

    def _positions(self, sites: Iterable[str]) -> dict[str, Any]:
        return {name: self.barren.get(name, own) for name, own in self.traced.fields(sites, TERM).items()}

    @property
    def weight(self) -> float:
        """The factor on the marginal under subsampling: the number of all rows over that of the subsample."""
        return self.traced.sites[self.coupled[0]].weight if self.coupled else 1

    def _refuse_the_inexact(self) -> None:
        sites = [self.traced.sites[name] for name in self.coupled]
        plates = frozenset().union(*(site.subsamples for site in self.traced.sites.values()))
        subsampled = (plates & self.inputs).union(*(site.subsamples for site in sites))
        for site in sites:
            if outside := sorted(subsampled - site.subsamples):
                raise SumoutError(
                    f"The plate `{outside[0]}` subsamples terms that read discrete sites, but {site} is "
                    "outside it. The marginal is then not a sum over rows, so a subsample would bias it. Use "
                    "the full data, or keep each discrete site and each term that reads one inside the plate."
                )
            if RANDOM_KEY in self.read_by([site.name]):
                raise SumoutError(
                    f"The term of {site} depends on random numbers that are not a site of the model: from "
                    "`prng_key`, a blocked site, a subsample in a scan, or a `param` with a random initial "
                    "value. Make them a sample site or an argument, or substitute the param's value."
                )
            if not site.is_observed and site.name not in self.names and self._depends(site.name, "other"):
                raise SumoutError(
                    f"The support of {site} depends on a site that is summed out, so a sampler has no fixed "
                    "space to move in. Draw it on a fixed support, and transform it afterwards."
                )
        for name in self.traced.outputs:
            if self._depends(name, "state"):
                raise SumoutError(f"The mutable state `{name}` depends on a site that is summed out.")

    @functools.cached_property
    def widened(self) -> dict[str, dict[str, float | None]]:
        """For each sampled site whose bounds read a summed one, their extremes, or None if unknown."""
        found: dict[str, dict[str, float | None]] = {}
        for name in self.coupled:
            if name in self.names or self.traced.sites[name].is_observed:
                continue
            for side, position in self.traced.fields([name], BOUNDS)[name].items():
                if self._depends(name, side):
                    found.setdefault(name, {})[side] = self._extreme(name, side, position)
        return found

    def _extreme(self, name: str, side: str, position: int) -> float | None:
        if self.traced.reads(position) <= self._bounds.keys():
            with contextlib.suppress(IntractableError):
                extremes = bound_ranges(self.traced, {name: {side: position}}, self._bounds)[name][side]
                if np.isfinite(extreme := extremes[BOUNDS.index(side)]):
                    return float(extreme)
        return None

    def how_to_sum_only(self, names: list[str]) -> str:
        return (
            f"Pass `var_names={names}` to `marginalize`, and step the others with NumPyro's "
            "`DiscreteHMCGibbs(NUTS(...))`."
        )

    def at_source(self, name: str) -> Any:
        return self.traced.sites[name].at_source()

    def terms(self, names: Sequence[str], z: Arrays, parameters: Mapping[str, Any]) -> Arrays:
        positions, found = self._positions(names), {}
        results = self.traced.evaluate(positions, {**parameters, **self.decoded(z)})
        for name in positions:
            site = self.traced.sites[name]
            with site.at_source():
                own = jax.tree.map(jnp.asarray, results[name])
                found[name] = sum(own, jnp.zeros(())) if name in self.barren else self._term(site, own)
        return found

    def _term(self, site: Site, own: dict[str, Array]) -> Array:
        """A site's log density from its traced results. It checks bounds, as NumPyro may not."""
        value, log_prob, event = own["value"], own["log_prob"], tuple(range(-site.event_dim, 0))
        is_summed = site.name in self.names
        bounded = site.name not in self._uniform if is_summed else self._depends(site.name, *BOUNDS)
        low, high = (own.get("low", -np.inf), own.get("high", np.inf)) if bounded else (-np.inf, np.inf)
        within = (low <= value) & (value <= high) if bounded else True
        if "mask" in own and not is_summed:
            within |= ~own["mask"]
        elif "mask" in own and site.name not in self._bounds:
            # A masked element is absent. Endless values cannot share a weight of one, so one of them has it.
            if not self._is_flat_prior(site):
                least, greatest = self.latents[site.name].limits or (0, 0)
                is_counted = own["mask"] | (value == int(np.clip(0, least, greatest)))
                log_prob += jnp.where(is_counted, 0, -np.inf).sum(event)
                within |= ~own["mask"]
        elif "mask" in own:
            # A masked element is absent from the model, so its values share a weight of one.
            values = self.latents[site.name].values
            count = jnp.minimum(high, values[-1]) - jnp.maximum(low, values[0]) + 1
            if self.latents[site.name].has_gaps:
                listed = np.reshape(values, (-1,) + (1,) * value.ndim)
                count = jnp.sum((low <= listed) & (listed <= high), 0)
            is_padding = ~own["mask"] & ~(count > 0)
            within |= is_padding
            if not self._is_flat_prior(site):
                share = jnp.where(own["mask"], 0, -jnp.log(jnp.where(count > 0, count, len(values))))
                log_prob += jnp.broadcast_to(share, value.shape).sum(event)
        if not bounded:
            return log_prob
        return jnp.where(jnp.all(within, event), log_prob, -np.inf)

    def _is_flat_prior(self, site: Site) -> bool:
        """Whether this is the idiom of a site under `mask(False)` whose density a `factor` supplies."""
        if not site.is_flat:
            return False
        others = self.traced.fields((name for name in self.traced.sites if name != site.name), ["log_prob"])
        return site.name in self.traced.reads(others)
