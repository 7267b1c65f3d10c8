"""Run a model for the handlers around it, showing them only what is left once its discrete sites are gone."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro.primitives import Messenger

from sumout import dtypes
from sumout.errors import SumoutError
from sumout.numpyro._distributions import interval, limits
from sumout.numpyro._handlers import (
    Call,
    Message,
    Visitor,
    is_replayed,
    is_reverse_scan,
    is_subsample,
    latent_shape,
)
from sumout.numpyro._summed import SummedModel
from sumout.numpyro._tracing import Input


def run_for_caller(call: Call, summed: SummedModel, inputs: Mapping[str, Input]) -> dict[str, Any]:
    """The values that the caller's handlers give to the inputs, the summed sites aside."""
    shown = _Remainder(summed, inputs)
    # A stand-in for a summed site may be a state that the model rules out, which must not raise.
    with numpyro.validation_enabled(False), shown, Visitor(shown.stand_in):
        call()
    return shown.values


class _Remainder(Messenger):
    """Hides the terms that the marginal holds. A sampled site among them is shown without its density."""

    def __init__(self, summed: SummedModel, inputs: Mapping[str, Input]) -> None:
        super().__init__()
        self.summed, self.inputs = summed, inputs
        self.values: dict[str, Any] = {}
        self._masked = {name for name in summed.coupled if name in inputs} - summed.names
        self._hidden = {*summed.coupled, *summed.dependent} - self._masked
        self._names: dict[int, str] = {}  # of messages on their way out, where they may be renamed
        self._reversed: set[str] = set()

    def stand_in(self, name: str, msg: Message) -> Any:
        """A value for a summed site. This also sees each step of a scan, where supports must be set."""
        if msg["type"] != "sample":
            return None
        if name in self.summed.widened:
            msg["fn"] = self._on_fixed_support(name, msg["fn"])
        if name not in self.summed.names:
            return None
        # If the caller is drawing a site that reads this one, the draw must follow the prior.
        if self._masked and (key := numpyro.prng_key()) is not None:
            with contextlib.suppress(NotImplementedError):
                return msg["fn"].sample(key, msg["kwargs"]["sample_shape"]).astype(dtypes.default_int())
        return jnp.full(latent_shape(msg), self.summed.supports[name].low, dtypes.default_int())

    def _on_fixed_support(self, name: str, fn: Any) -> Any:
        if fn.support.is_discrete:
            raise SumoutError(
                f"The bounds of {self.summed.traced.sites[name]} depend on a site that is summed out. Add it "
                "to `var_names`."
            )
        bounds = limits(fn, 0) | self.summed.widened[name]
        return dist.ImproperUniform(
            interval(bounds.get("low"), bounds.get("high")), fn.batch_shape, fn.event_shape
        )

    def process_message(self, msg: Message) -> None:
        name = msg.get("name", "")
        if msg["type"] in ("sample", "deterministic") and name in self._hidden:
            msg["stop"] = True
            return
        if msg["type"] == "sample" and name in self._masked:
            msg["fn"] = msg["fn"].mask(False)
        if name not in self.inputs or (msg["type"] == "plate" and not is_subsample(msg)):
            return
        if not is_replayed(msg):
            self._names[id(msg)] = name
        elif name in self._reversed:
            # A reverse scan takes its values in the order of its steps, and stacks them the other way.
            self._record(name, msg["value"][::-1])
        else:
            self._record(name, msg["value"])

    def postprocess_message(self, msg: Message) -> None:
        if (name := self._names.pop(id(msg), None)) is not None and msg["value"] is not None:
            self._record(name, msg["value"])
        elif is_reverse_scan(msg):
            self._reversed.update(msg["value"][1][0].trace)

    def _record(self, name: str, value: Any) -> None:
        self.values[name] = jax.tree.map(jnp.asarray, value)
