"""A call of a NumPyro model as one program, from its latent values to each site's term, bounds and value."""

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from sumout._base.paths import argument_paths
from sumout._ir.closure import detach
from sumout._ir.compare import same_program
from sumout._ir.program import Program, flatten
from sumout._ir.source import current_origin, describe
from sumout.numpyro._distributions import has_plain_bounds, is_zero_beyond_limits, limits, mask_of
from sumout.numpyro._handlers import (
    Message,
    ModelCall,
    Visitor,
    is_in_scan,
    is_replayed,
    is_subsample,
    latent_shape,
    run_apart,
    zeros_for,
)
from sumout.numpyro._mass import log_masses

RANDOM_KEY = "the random key"


class Input(NamedTuple):
    """A value that the model takes from outside: a latent site, a `param`, a `mutable` or a subsample."""

    kind: Any  # a pytree of shapes and dtypes
    is_discrete: bool = False
    is_required: bool = False  # the model has no value of its own for it


@dataclass(frozen=True)
class Site:
    """What is static about a sample site."""

    name: str
    event_dim: int
    is_observed: bool
    is_factor: bool
    is_flat: bool  # under `mask(False)`
    steps: int  # of the scan that draws it, or 1
    in_body: bool  # of a `scan` or a `cond`
    plates: Mapping[str, int]  # around it, each with its axis from the right
    subsamples: frozenset[str]  # those of them that subsample
    weight: float  # their full sizes over their subsamples' sizes
    origin: Any = field(compare=False)

    def at_source(self) -> Any:
        return _at_source(self.name, self.origin)

    def __str__(self) -> str:
        line = describe(self.origin.replace(name_stack=source_info_util.new_name_stack()))
        return f"`{self.name}`" + (f" ({line})" if line else "")


def _at_source(name: str, origin: Any) -> Any:
    return source_info_util.user_context(origin.traceback, name_stack=source_info_util.new_name_stack(name))


def kind_of(value: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), value)


def numbered(tree: Any) -> Any:
    """A pytree with each leaf's position in its place."""
    positions = itertools.count()
    return jax.tree.map(lambda _: next(positions), tree)


def survey(call: ModelCall) -> tuple[ModelCall, dict[str, Input]]:
    """The call in a form that can be traced, and its inputs in the model's order. Nothing is computed."""
    try:
        return call, _inputs(call)
    except jax.errors.TracerArrayConversionError:
        # A site may index a NumPy argument.
        with contextlib.suppress(TypeError, AttributeError):
            return (converted := call.with_jax_arrays()), _inputs(converted)
        raise


def _inputs(call: ModelCall) -> dict[str, Input]:
    found: dict[str, Input] = {}

    def visit(name: str, msg: Message) -> Any:
        if msg["type"] != "sample" or msg["value"] is not None:
            return None
        found[name] = Input(None, msg["fn"].support.is_discrete, is_required=True)
        return zeros_for(msg)

    def run() -> None:
        visitor = Visitor(visit)
        for name, site in run_apart(call, jax.random.key(0), visitor).items():
            is_latent = site["type"] == "sample" and not site["is_observed"]
            # A `param` in a scan is never visited, because NumPyro gives it no value from outside.
            is_stored = site["type"] in ("param", "mutable") and name in visitor.visited
            own = found.pop(name, Input(None))
            if (is_latent or is_stored or is_subsample(site)) and site["value"] is not None:
                found[name] = own._replace(kind=kind_of(site["value"]))

    jax.eval_shape(run)
    return {name: own for name, own in found.items() if own.kind is not None}


class TracedModel:
    """`outputs[name]` has the positions of a site's results in the program, by field.

    Every site has `value`. A sample site has `log_prob`, scaled as in the model but for subsampling, and
    where they apply `low`, `high`, `other` (see `limits`), `mask` and `log_masses`.
    """

    def __init__(self, jaxpr: Any, kinds: dict[str, Any], sites: dict[str, Site], results: Any) -> None:
        self._jaxpr, self.kinds, self.sites = jaxpr, kinds, sites
        self.outputs: dict[str, dict[str, Any]] = numbered(results)
        self.input_names = [name for name, kind in kinds.items() for _ in jax.tree.leaves(kind)]

    def same_as(self, other: "TracedModel") -> bool:
        return (
            list(self.kinds.items()) == list(other.kinds.items())
            and (self.sites, self.outputs) == (other.sites, other.outputs)
            and same_program(self._jaxpr, other._jaxpr, ignore_rules=True)
        )

    @functools.cached_property
    def program(self) -> Program:
        return flatten(self._jaxpr)

    def fields(self, names: Iterable[str], fields: Collection[str]) -> dict[str, dict[str, Any]]:
        return {name: {k: at for k, at in self.outputs[name].items() if k in fields} for name in names}

    def reads(self, positions: Any) -> set[str]:
        """The inputs that a pytree of results depends on."""
        return {self.input_names[i] for at in jax.tree.leaves(positions) for i in self.program.sources[at]}

    def evaluate(self, positions: Any, values: Mapping[str, Any]) -> Any:
        """A pytree of results, from the values of at least the inputs that they read."""
        wanted, tree = jax.tree.flatten(positions)
        inputs = [
            leaf
            for name, kind in self.kinds.items()
            for leaf in (
                jax.tree.leaves(values[name]) if name in values else [None] * len(jax.tree.leaves(kind))
            )
        ]
        return jax.tree.unflatten(tree, self.program.keeping(wanted)(*inputs))


def trace_model(call: ModelCall, kinds: Mapping[str, Any]) -> tuple[TracedModel, dict[str, Any]]:
    """The program with inputs of these kinds, and by name the further inputs: tracers that the call holds."""
    sites: dict[str, Site] = {}

    def run(*inputs: Any) -> dict[str, Any]:
        values, origins = dict(zip(kinds, inputs, strict=False)), {}
        seen: dict[str, list[dict[str, Any]]] = {}  # each site's limits, in every branch that has the site

        def visit(name: str, msg: Message) -> Any:
            if msg["type"] != "sample":
                return None if msg["type"] == "plate" and not is_subsample(msg) else values.get(name)
            origins[name] = current_origin()
            is_bounded = not msg["is_observed"] or is_zero_beyond_limits(msg["fn"])
            bounds = (
                limits(msg["fn"], max(len(latent_shape(msg)), np.ndim(msg["value"]))) if is_bounded else {}
            )
            msg["intermediates"] = bounds  # A scan stacks this field with the steps, unlike a support.
            seen.setdefault(name, []).append(bounds)
            return None if msg["is_observed"] else values.get(name)

        results, visitor = {}, Visitor(visit)
        for name, site in run_apart(call, inputs[-1], visitor).items():
            if site["type"] == "sample":
                sites[name] = _describe(site, origins[name], visitor.full_sizes)
                with sites[name].at_source():
                    results[name] = _sample_results(site, sites[name]) | _fixed(seen[name])
            elif site["type"] in ("deterministic", "mutable"):
                results[name] = {"value" if site["type"] == "deterministic" else "state": site["value"]}
        return results

    all_kinds = {**kinds, RANDOM_KEY: kind_of(jax.eval_shape(jax.random.key, 0))}
    with source_info_util.reset_name_stack():
        jaxpr, results = jax.make_jaxpr(run, return_shape=True)(*all_kinds.values())
    jaxpr, tracers = detach(jaxpr)
    held = _by_name(call, tracers, all_kinds)
    held_kinds = {name: kind_of(tracer) for name, tracer in held.items()}
    return TracedModel(jaxpr, held_kinds | all_kinds, sites, results), held


def _fixed(seen: list[dict[str, Any]]) -> dict[str, Any]:
    """The limits that are the same constants each time, and so need not come out of a loop or a branch."""

    def is_fixed(side: str, first: Any) -> bool:
        return all(isinstance(own.get(side), np.ndarray) and np.array_equal(own[side], first) for own in seen)

    return {side: first for side, first in seen[0].items() if is_fixed(side, first)}


def _by_name(call: ModelCall, tracers: list[Any], taken: Collection[str]) -> dict[str, Any]:
    leaves = jax.tree.leaves((tuple(call.args), dict(call.kwargs)))
    paths = dict(zip(map(id, leaves), argument_paths(call.model, call.args, call.kwargs), strict=True))
    found: dict[str, Any] = {}
    for tracer in tracers:
        name = paths.get(id(tracer), "closed-over array")
        while name in found or name in taken:
            name += "'"
        found[name] = tracer
    return found


def _describe(site: Message, origin: Any, full_sizes: Mapping[str, int]) -> Site:
    frames = [frame for frame in site["cond_indep_stack"] if frame.name in full_sizes]
    return Site(
        name=site["name"],
        event_dim=site["fn"].event_dim,
        is_observed=site["is_observed"],
        is_factor=bool(site["infer"].get("is_auxiliary")) and site["is_observed"],
        is_flat=mask_of(site["fn"]) is False,
        steps=len(site["value"]) if is_in_scan(site) else 1,
        in_body=is_replayed(site),
        plates={frame.name: frame.dim for frame in site["cond_indep_stack"]},
        subsamples=frozenset(frame.name for frame in frames),
        weight=math.prod(full_sizes[frame.name] / frame.size for frame in frames),
        origin=origin,
    )


def _sample_results(site: Message, static: Site) -> dict[str, Any]:
    fn, value, mask = site["fn"], jnp.asarray(site["value"]), mask_of(site["fn"])
    log_prob = fn.log_prob(value)
    if site["scale"] is not None:
        log_prob = site["scale"] / static.weight * log_prob
    if not static.is_observed and fn.support.is_discrete and not has_plain_bounds(fn):
        counts = jnp.broadcast_to(mask, np.shape(value)).any(tuple(range(-fn.event_dim, 0)))
        log_prob = jnp.where(fn.support(value) | ~counts, log_prob, -np.inf)
    masked = {} if mask is True else {"mask": np.asarray(False) if mask is False else mask}
    results = {"value": value, "log_prob": log_prob, **dict(site["intermediates"]), **masked}
    scale = 1 if site["scale"] is None else site["scale"]
    is_tempered = not isinstance(scale, int | float) or not math.isclose(scale, static.weight)
    if not (static.is_observed or is_tempered) and fn.support.is_discrete and (masses := log_masses(fn)):
        results["log_masses"] = [jnp.broadcast_to(x, np.shape(log_prob)) for x in masses]
    return results
