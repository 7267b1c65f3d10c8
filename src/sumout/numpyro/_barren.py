"""Find a traced model's barren sites and the guards that take the place of their terms, and draw them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.primitives import Messenger

from sumout import dtypes
from sumout._frontend.barren import find_barren
from sumout._ir.intervals import Interval, intervals
from sumout.numpyro._handlers import Message, ModelCall, Visitor, is_reverse_scan, run_apart, zeros_for
from sumout.numpyro._mass import normalized
from sumout.numpyro._tracing import TracedModel

TERM = ("value", "log_prob", "mask", "low", "high")


def barren_sites(
    traced: TracedModel, summed: Sequence[str], given: Collection[str], needed: Collection[str] | None
) -> dict[str, list[int]]:
    """For each barren site among the summed, the positions in the program of the terms of its guard.

    Those with a `given` support are not barren, nor are those that the `needed` sites and deterministics
    read. None stands for all the sites that are bounded.
    """
    if needed is None:
        kept = _bounded(traced, summed, given)
    else:
        kept = traced.reads(traced.fields((name for name in needed if name in traced.outputs), ["value"]))
    candidates = [name for name in summed if name not in kept and name not in given]
    reads = {name: traced.reads(traced.fields([name], (*TERM, "other"))) - {name} for name in traced.sites}
    guards: dict[str, list[int]] = {}

    def guard_reads(name: str) -> set[str] | None:
        own = traced.outputs[name]
        # The masked elements that another site reads are uniform, which is not how they would be drawn.
        if "log_masses" not in own or ("mask" in own and any(name in read for read in reads.values())):
            return None
        if not guards:
            found = _intervals(traced)
            for site in candidates:
                guards[site] = [
                    at for at in traced.outputs[site].get("log_masses", ()) if found[at] != (0, 0)
                ]
        return traced.reads(guards[name])

    barren = find_barren(candidates, reads, guard_reads)
    return {name: guards[name] for name in candidates if name in barren}


def _bounded(traced: TracedModel, summed: Sequence[str], given: Collection[str]) -> set[str]:
    bounds = traced.fields(summed, ("low", "high"))
    found = {name for name in summed if len(bounds[name]) == 2 or name in given}
    while lost := {name for name in found - set(given) if not traced.reads(bounds[name]) <= found}:
        found -= lost
    return found


def _intervals(traced: TracedModel) -> list[Interval]:
    """Bounds on the program's results, where each latent site is within its support."""
    inputs = [Interval()] * len(traced.input_names)
    found = intervals(traced.program, inputs)
    for i, name in enumerate(traced.input_names):
        own = traced.outputs.get(name, {})
        low, high = (found[own[side]] if side in own else Interval() for side in ("low", "high"))
        inputs[i] = Interval(low.low, high.high)
    return intervals(traced.program, inputs)


def draw_barren(
    call: ModelCall, names: Collection[str], values: Mapping[str, Any], key: Array
) -> dict[str, Array]:
    """A draw of these sites, given the `values` of all that they read."""

    def visit(name: str, msg: Message) -> Any:
        if name in names:
            msg["fn"] = normalized(msg["fn"])
        elif name in values and msg["type"] != "plate":
            return jax.tree.map(jnp.asarray, values[name])
        elif msg["type"] == "sample" and msg["value"] is None:
            return zeros_for(msg)
        return None

    backwards = _Backwards(call.model)
    trace = run_apart(call._replace(model=backwards), key, Visitor(visit))
    drawn = {name: jnp.asarray(trace[name]["value"], dtypes.default_int()) for name in names}
    return {name: x[::-1] if name in backwards.names else x for name, x in drawn.items()}


class _Backwards(Messenger):
    """Finds the sites of reverse scans, which take values in one order and stack them in the other."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__(model)
        self.names: set[str] = set()
        self._pending: set[int] = set()

    def postprocess_message(self, msg: Message) -> None:
        if is_reverse_scan(msg):
            self._pending.update(
                id(site["infer"]) for site in msg["value"][1][0].trace.values() if "infer" in site
            )
        elif id(msg.get("infer")) in self._pending:
            self.names.add(msg["name"])
