"""The handlers around a call of a marginal model, which cannot see the sites that the sum hides.

`condition` and `substitute` are applied to those sites here. Any other handler that needs them is refused.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpyro import distributions as dist
from numpyro import handlers, primitives
from numpyro.infer.hmc_gibbs import estimate_likelihood

from sumout.errors import SumoutError
from sumout.numpyro._handlers import Message
from sumout.numpyro._summed import SummedModel

_APPLY_BEFORE = "Apply it to the model before `marginalize`."


class Context:
    """The handlers that are active now, from the innermost out."""

    def __init__(self) -> None:
        # NumPyro has no public list of them. A message sent to ask would use up keys, and enter traces.
        self.handlers = primitives._PYRO_STACK[::-1]
        factor = {"type": "sample", "name": "summed_out", "fn": dist.Unit(0.0), "is_observed": True}
        factor |= {"value": np.zeros(0), "infer": {"is_auxiliary": True}, "cond_indep_stack": []}
        self._around_sum = [handler for handler, _ in self._reached_by(factor)]

    def _reached_by(self, msg: Message) -> Iterator[tuple[Any, Message]]:
        """Each handler that a message would reach, with the message as that one would see it."""
        seen = dict(msg)
        for handler in self.handlers:
            if isinstance(handler, handlers.block) and handler.hide_fn(seen):
                return
            if isinstance(handler, handlers.scope):
                handler.process_message(seen)
            yield handler, seen

    def applied_to(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """The model with the observations, deterministics and parameters that the handlers fix."""
        conditioned = handlers.condition(model, condition_fn=lambda msg: self._given(msg, handlers.condition))
        return handlers.substitute(conditioned, substitute_fn=self._substituted)

    def _substituted(self, msg: Message) -> Any:
        if msg["type"] == "sample":
            return self._given(msg, handlers.condition | handlers.substitute) if msg["is_observed"] else None
        return None if msg["type"] == "plate" else self._given(msg, handlers.substitute)

    def _given(self, msg: Message, kinds: Any) -> Any:
        """The value that the outermost handler of these kinds gives to a site, if any does."""
        value = None
        for handler, seen in self._reached_by(msg):
            if not isinstance(handler, kinds):
                continue
            if handler.data is not None:
                given = handler.data.get(seen["name"])
            elif isinstance(handler, handlers.condition):
                given = handler.condition_fn(seen)
            else:  # A parameter is an input of the sum, and the function may answer for it only once.
                given = None if msg["type"] in ("param", "mutable") else handler.substitute_fn(seen)
            value = value if given is None else given
        return value

    def check_sum(self, summed: SummedModel) -> None:
        """Refuse handlers that need the sum row by row: it is one scalar, outside every plate."""
        sites = summed.traced.sites
        shared_plates = set.intersection(*(set(site.plates) for site in sites.values()))
        has_latents = any(not site.is_observed and name not in summed.names for name, site in sites.items())
        for handler in self._around_sum:
            if hasattr(handler, "subsample_size"):
                raise SumoutError(
                    "A marginalized model cannot be called under a `plate`. Marginalize the outer model."
                )
            for kind in (handlers.mask, handlers.scale):
                if isinstance(handler, kind) and np.size(getattr(handler, kind.__name__)) != 1:
                    raise SumoutError(
                        f"A `{kind.__name__}` around a marginalized model must be a scalar. {_APPLY_BEFORE}"
                    )
            if isinstance(handler, estimate_likelihood) and handler.method and summed.weight != 1:
                raise SumoutError("HMCECS's `proxy` cannot see the terms that are summed. Use `proxy=None`.")
            # RenyiELBO shows itself only by this seed, which gives all its particles one subsample.
            is_renyi = isinstance(handler, handlers.seed) and "control_flow" in handler.hide_types
            if is_renyi and shared_plates and has_latents:
                raise SumoutError(
                    f"RenyiELBO weights each row of the plate `{min(shared_plates)}` apart, but the sum is "
                    "one term for all rows. Use Trace_ELBO."
                )

    def check_site(self, summed: SummedModel, msg: Message) -> None:
        """Refuse handlers that would change a site behind the back of the sum."""
        name, is_observed = msg["name"], msg["is_observed"]
        site, is_coupled = summed.traced.sites.get(name), name in summed.coupled or name in summed.barren
        if site is None or not (is_coupled or is_observed):
            return
        missed, reached = None, 0
        for handler, seen in self._reached_by(msg):
            reached += 1
            if isinstance(handler, handlers.do) and seen["name"] in handler.data:
                missed = "do"
            elif isinstance(handler, handlers.uncondition) and is_observed and is_coupled:
                missed = "uncondition"
            elif (
                isinstance(handler, handlers.replay)
                and name in summed.names
                and seen["name"] in handler.trace
            ):
                raise SumoutError(
                    f"The site {site} is summed out, but the guide or the replayed trace has it too. Remove "
                    "it there, or name only the other sites in `var_names`."
                )
        if is_observed and is_coupled and reached < len(self._around_sum):
            missed = "block"
        if missed:
            raise SumoutError(f"`{missed}` around a marginalized model cannot reach {site}. {_APPLY_BEFORE}")
