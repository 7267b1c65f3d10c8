"""Run a model for the handlers around it, showing them only what is left once its discrete sites are gone."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro.primitives import Messenger

from sumout import dtypes
from sumout.errors import SumoutError
from sumout.numpyro._context import Context
from sumout.numpyro._distributions import interval, limits
from sumout.numpyro._handlers import (
    Message,
    ModelCall,
    Visitor,
    is_replayed,
    is_reverse_scan,
    is_subsample,
    latent_shape,
    plain_plates,
)
from sumout.numpyro._summed import SummedModel
from sumout.numpyro._tracing import Input


def run_for_caller(
    call: ModelCall, context: Context, summed: SummedModel, inputs: Mapping[str, Input]
) -> dict[str, Any]:
    """The values that the caller's handlers give to the inputs, the summed sites aside."""
    context.check_sum(summed)
    shown = _Remainder(context, summed, inputs)
    sites = summed.traced.sites.values()
    plates = {plate for site in sites if site.name not in shown.hidden for plate in site.plates}
    with _without_complaints(), plain_plates(but=plates), shown, Visitor(shown.stand_in):
        call()
    return shown.values


@contextlib.contextmanager
def _without_complaints() -> Iterator[None]:
    """A stand-in for a summed site may be a state that the model rules out, which must not raise or warn.

    Validation itself stays on: it is also what makes a density minus infinity outside its support.
    """
    with (
        mock.patch.object(dist.Distribution, "validate_args", lambda *_, **__: None),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Out-of-support values")
        yield


class _Remainder(Messenger):
    """Hides the terms that the marginal holds. A sampled site among them is shown without its density."""

    def __init__(self, context: Context, summed: SummedModel, inputs: Mapping[str, Input]) -> None:
        super().__init__()
        self.context, self.summed, self.inputs = context, summed, inputs
        self.values: dict[str, Any] = {}
        self._masked = {name for name in summed.coupled if name in inputs} - summed.names
        self.hidden = {*summed.coupled, *summed.barren, *summed.dependent} - self._masked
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
        least = 0 if name in self.summed.barren else self.summed.latents[name].values[0]
        return jnp.full(latent_shape(msg), least, dtypes.default_int())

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
        name, sites = msg.get("name", ""), self.summed.traced.sites
        if msg["type"] == "control_flow" and any(
            sites[own].in_body for own in (*self.summed.coupled, *self.summed.barren)
        ):
            msg["fn"] = functools.partial(self._without_enumeration, msg, msg["fn"])
        if msg["type"] == "sample":
            self.context.check_site(self.summed, msg)
        if msg["type"] in ("sample", "deterministic") and name in self.hidden:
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

    def _without_enumeration(self, msg: Message, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a `scan` or `cond` plainly. Enumeration would rename its sites, and so show the hidden ones."""
        if msg["kwargs"].pop("enum", False):
            for name, own in self.inputs.items():
                if (
                    own.is_discrete
                    and name not in self.summed.names
                    and self.summed.traced.sites[name].in_body
                ):
                    raise self._cannot_enumerate(name)
        return run(*args, **msg["kwargs"])

    def _cannot_enumerate(self, name: str) -> SumoutError:
        return SumoutError(
            f"NumPyro enumerates the site {self.summed.traced.sites[name]}, as NUTS and TraceEnum_ELBO do "
            "with discrete sites that are left, but the sum over the others takes one value of it. Add it to "
            "`var_names` and remove it from any guide, or use DiscreteHMCGibbs or TraceGraph_ELBO."
        )

    def postprocess_message(self, msg: Message) -> None:
        if (name := self._names.pop(id(msg), None)) is not None and msg["value"] is not None:
            if msg.get("done") and name in self.summed.inputs:  # the mark that enumeration leaves
                raise self._cannot_enumerate(name)
            self._record(name, msg["value"])
        elif is_reverse_scan(msg):
            self._reversed.update(msg["value"][1][0].trace)

    def _record(self, name: str, value: Any) -> None:
        self.values[name] = jax.tree.map(jnp.asarray, value)
