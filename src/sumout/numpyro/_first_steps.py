"""A `scan` whose carry starts in another form, such as None, which NumPyro allows only when it enumerates.

Its first steps run apart, as they do there. Their sites are then stacked with those of the other steps.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.ops.pytree import PytreeTrace

from sumout.numpyro._distributions import Steps, stacked

STEP = "_scan_current_index"  # where `scan` tells a site its step
STEPS = "sumout_steps"  # where a site that a scan has stacked tells the step of each of its rows


def scan_from_any_start(
    scan: Callable[..., Any],
    body: Any,
    carry: Any,
    xs: Any,
    length: int | None,
    reverse: bool,
    **options: Any,
) -> Any:
    """Takes the place of NumPyro's function `scan` in a message, with its arguments and its result."""
    length = len(jax.tree.leaves(xs)[0]) if length is None else length
    with contextlib.suppress(TypeError):  # Any other cause of one shows again below.
        return _with_steps(scan(body, carry, xs, length, reverse, **options), range(length), reverse)
    apart, traces, results = min(max(2 * options["history"] - 1, 1), length), list[Any](), []

    def run(body: Any, carry: Any, steps: range) -> tuple[Any, Any]:
        rows = slice(length - steps.stop, length - steps.start) if reverse else slice(steps.start, steps.stop)
        stack = [
            (kind, _for_steps(kind, given, steps, length, tuple(traces)))
            for kind, given in options["substitute_stack"]
        ]
        key = None if options["rng_key"] is None else jax.random.fold_in(options["rng_key"], steps.start)
        part, changed = jax.tree.map(lambda x: x[rows], xs), {"substitute_stack": stack, "rng_key": key}
        (_, _, carry), (trace, ys) = _with_steps(
            scan(body, carry, part, len(steps), reverse, **options | changed), steps, reverse
        )
        traces.append(trace.trace)
        return carry, ys

    for step in range(apart):
        _, (carries, ys) = run(lambda _, x, carry=carry: (None, body(carry, x)), None, range(step, step + 1))
        carry = jax.tree.map(lambda x: x[0], carries)
        results.append(ys)
    if apart < length or not length:
        carry, ys = run(body, carry, range(apart, length))
        results.append(ys)
    order = -1 if reverse else 1
    names = dict.fromkeys(name for trace in traces for name in trace)
    joined = {name: _joined([trace[name] for trace in traces[::order] if name in trace]) for name in names}
    ys = jax.tree.map(lambda *parts: stacked(parts), *results[::order])
    return (length, options["rng_key"], carry), (PytreeTrace(joined), ys)


def _with_steps(result: Any, steps: range, reverse: bool) -> Any:
    for site in result[1][0].trace.values():
        site[STEPS] = (steps[::-1] if reverse else steps,)
    return result


def _for_steps(kind: str, given: Any, steps: range, length: int, earlier: Sequence[Any]) -> Any:
    """What a handler gives to the sites of the whole scan, cut down to these steps."""

    def count(name: str) -> int:
        return sum(name in trace for trace in earlier)  # The first steps may lack a site.

    def cut(name: str, series: Any) -> Any:
        return series[steps.start if len(series) == length else count(name) :][: len(steps)]

    def value_of(site: dict[str, Any]) -> Any:
        infer = site["infer"]
        site["infer"] = infer | ({STEP: infer[STEP] + count(site["name"])} if STEP in infer else {})
        value = given(site) if callable(given) else given.get(site["name"])
        site["infer"] = infer
        is_series = np.ndim(value) > len(site["fn"].shape(site["kwargs"]["sample_shape"]))
        return cut(site["name"], value) if is_series else value

    if kind != "replay":
        return value_of
    series = {
        name: site for name, site in given.items() if site["type"] == "sample" and np.ndim(site["value"])
    }
    return given | {name: site | {"value": cut(name, site["value"])} for name, site in series.items()}


def _joined(sites: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One site with all the steps of these, which have a leading axis of steps each."""
    last = sites[-1]
    if len(sites) == 1 or last["type"] not in ("sample", "deterministic"):
        return last
    joined = last | {"value": jnp.concatenate([site["value"] for site in sites])}
    joined[STEPS] = tuple(steps for site in sites for steps in site[STEPS])
    if last["type"] == "sample":
        joined["fn"] = Steps([site["fn"] for site in sites], tuple(len(site["value"]) for site in sites))
        extras = [site["intermediates"] for site in sites]
        are_alike = len({jax.tree.structure(extra) for extra in extras}) == 1
        stack = functools.partial(jax.tree.map, lambda *parts: stacked(parts))
        joined["intermediates"] = stack(*extras) if are_alike else {}
    return joined
