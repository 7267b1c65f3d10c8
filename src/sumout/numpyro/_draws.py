"""A NumPyro model with the draws of its sites, in the form that the queries take."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sumout import dtypes
from sumout._frontend.batches import map_draws
from sumout._frontend.derived import with_derived
from sumout._frontend.posterior import AtEachDraw, Results
from sumout._frontend.terms import Arrays
from sumout._frontend.windows import covering
from sumout.errors import SumoutError
from sumout.numpyro._barren import TERM, draw_barren
from sumout.numpyro._handlers import FullData, ModelCall
from sumout.numpyro._model import MarginalModel
from sumout.numpyro._tracing import RANDOM_KEY, Input, survey


class SiteDraws:
    """A model's analysis on the full data, and the draws of its inputs, with their leading axes as one.

    If `samples` is one point, it is repeated to the leading axes `shape`. The `needed` sites stay in the
    sum even if they are barren; by default, all that are bounded do.
    """

    def __init__(
        self,
        model: MarginalModel,
        samples: Mapping[str, Any],
        args: Any,
        kwargs: Any,
        progress_bar: bool,
        shape: tuple[int, ...] | None = None,
        needed: Collection[str] | None = None,
    ) -> None:
        if not isinstance(samples, Mapping):
            raise TypeError(f"`samples` must be a dict such as `mcmc.get_samples()`, not {samples!r:.60}.")
        self.call, inputs = survey(ModelCall(FullData(model.model), args, kwargs))
        names = model.summed_names(inputs)
        inputs = {name: own for name, own in inputs.items() if own.is_required or name in samples}
        self.summed, held = model.summed(self.call, inputs, needed)
        if held:
            raise SumoutError(
                "This works through the draws in batches, so it cannot run under `jit` or `vmap`."
            )
        given = {
            name: jax.tree.map(_as_array, own.kind, samples[name])
            for name, own in inputs.items()
            if name in samples and name not in names
        }
        self.samples, self.shape = dict(samples), _leading_shape(given, inputs)
        self.progress_bar = progress_bar
        if shape not in (None, self.shape):
            if self.shape or min(shape) < 1:
                raise ValueError("`num_samples` must be positive, and `samples` then one point or empty.")
            self.shape, given = shape, jax.tree.map(lambda x: np.broadcast_to(x, shape + x.shape), given)
            self.samples = jax.tree.map(lambda x: jnp.broadcast_to(x, shape + np.shape(x)), self.samples)
        self.count = math.prod(self.shape)
        if not self.count:
            raise ValueError("`samples` holds no draws.")
        self.values = jax.tree.map(lambda x: x.reshape(self.count, *x.shape[len(self.shape) :]), given)

    def _read(self, names: set[str], key: Array) -> dict[str, Any]:
        """The draws of these inputs. `key` gives any random numbers that are not a site."""
        if missing := sorted(names.difference(self.values, [RANDOM_KEY])):
            raise ValueError(f"`samples` has no draws of {missing}. It has {sorted(self.samples)}.")
        return {
            name: jax.random.split(key, self.count) if name == RANDOM_KEY else self.values[name]
            for name in names
        }

    def parameters(self, observed: Iterable[str] = ()) -> dict[str, Any]:
        """The draws of all that the sum reads, and that the terms of these sites do."""
        return self._read(self.summed.inputs | self.summed.read_by(observed), jax.random.key(0))

    def at_each(self, observed: Iterable[str] = ()) -> AtEachDraw:
        def place(position: int) -> str:
            index = [int(i) for i in np.unravel_index(position, self.shape)]
            return f"draw {index}" if index else "this point"

        summed = covering(self.summed, self.parameters(), {})
        return AtEachDraw(summed, self.parameters(observed), self.count, place, self.progress_bar)

    def _from_least_values(self, names: Collection[str]) -> AtEachDraw:
        """For probabilities along an axis that has no labels, and so must start where the user expects."""
        found, windows = self.at_each(), {}
        for name, latent in found.summed.latents.items():
            if name in names and latent.limits and not latent.is_given:
                if (least := latent.unbounded.low) is None:
                    raise SumoutError(
                        f"{self.summed.places[name]} has no known least value for its probabilities to start "
                        f"from. Pass {latent.unbounded.declaration(name, latent.window)}, which covers them."
                    )
                windows[name] = range(least, latent.window.stop)
        return replace(found, summed=found.summed.within(windows)) if windows else found

    def at_each_of(self, names: Iterable[str] | None) -> tuple[AtEachDraw, list[str]]:
        """For the probabilities of these sites; and their names, in a list."""
        summed, traced = self.summed, self.summed.traced
        names = list(summed.latents if names is None else names)
        if unknown := sorted(set(names).difference(summed.latents, summed.dependent)):
            raise ValueError(
                f"`var_names` names {unknown}, but the summed sites, and the deterministic sites that read "
                f"them, are {[*summed.latents, *summed.dependent]}."
            )
        return self._from_least_values({*names, *traced.reads(traced.fields(names, ["value"]))}), names

    def with_derived(self, at_each: AtEachDraw, names: Collection[str]) -> AtEachDraw:
        """The draws in which the deterministic sites among these are variables too."""
        summed, traced = self.summed, self.summed.traced
        positions = {name: traced.outputs[name]["value"] for name in names if name in summed.dependent}
        if not positions:
            return at_each
        if RANDOM_KEY in (read := traced.reads(positions) - summed.names):
            raise ValueError(f"{list(positions)} read random numbers that are no site of the model.")
        given = self._read(read, jax.random.key(0))

        def compute(z: Arrays, given: Arrays) -> Arrays:
            return traced.evaluate(positions, z | given)

        found = with_derived(at_each, compute, given)
        free = {name: x.window for name, x in at_each.summed.latents.items() if x.limits and not x.is_given}
        if not traced.reads(positions).isdisjoint(free):
            wider = at_each.summed.within({name: range(x.start, x.stop + 1) for name, x in free.items()})
            other = with_derived(replace(at_each, summed=wider), compute, given).summed.latents
            for name in positions:
                if found.summed.latents[name].values[0] != other[name].values[0]:
                    raise SumoutError(
                        f"`{name}` has no least value for its probabilities to start from. Clip it from "
                        "below, pass a `support` for the counts that it reads, or draw it with `recover`."
                    )
        return found

    def drawn(self, key: Array) -> dict[str, Array]:
        """The samples, with draws of the summed sites, and then of the barren ones given those."""
        z, traced, barren = self.at_each().sample(key), self.summed.traced, self.summed.barren
        if barren:
            read = traced.reads(traced.fields(barren, TERM)) - self.summed.names
            keys = jax.random.split(jax.random.fold_in(key, self.count + 1), self.count)
            values = z | self._read(read - {RANDOM_KEY}, key), keys
            z = z | map_draws(lambda draw: draw_barren(self.call, barren, *draw), values)
        return self.with_states(z, key)

    def with_states(self, z: Results, key: Array) -> dict[str, Array]:
        """The samples, with these values of the summed sites and the deterministics that read them."""
        traced = self.summed.traced
        absent = self.summed.names - set(z)
        positions = {name: traced.outputs[name]["value"] for name in self.summed.dependent}
        if positions := {name: at for name, at in positions.items() if absent.isdisjoint(traced.reads(at))}:
            # The draws of `z` took the keys that `key` folds to below `count`.
            values = z | self._read(traced.reads(positions) - set(z), jax.random.fold_in(key, self.count))
            z = z | map_draws(lambda draw: traced.evaluate(positions, draw), values)
        return self.samples | self.shaped(z)

    def shaped(self, results: Results) -> dict[str, Array]:
        return jax.tree.map(lambda x: jnp.asarray(x.reshape(self.shape + x.shape[1:])), results)


def _as_array(kind: Any, value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(kind.dtype if dtypes.is_inexact(kind.dtype) else array.dtype, copy=False)


def _leading_shape(given: Mapping[str, Any], inputs: Mapping[str, Input]) -> tuple[int, ...]:
    found: dict[tuple[int, ...], str] = {}
    for name, value in given.items():
        for x, kind in zip(jax.tree.leaves(value), jax.tree.leaves(inputs[name].kind), strict=True):
            leading = x.shape[: max(x.ndim - kind.ndim, 0)]
            if leading + kind.shape != x.shape:
                raise ValueError(
                    f"The draws of `{name}` have shape {x.shape}, but at these arguments the site has shape "
                    f"{kind.shape}. Pass the arguments that the draws were made with."
                )
            found.setdefault(leading, name)
    if len(found) > 1:
        listed = " and ".join(f"`{name}` has {leading}" for leading, name in found.items())
        raise ValueError(f"All sites in `samples` need the same leading axes, but {listed}.")
    return next(iter(found), ())
