"""The ranges that a trace was sampled in: attributes of its posterior, in JSON so that files hold them."""

import json
from collections.abc import Mapping, MutableMapping
from typing import Any

from sumout._frontend.supports import Latent

_FOUND, _GIVEN = "sumout_ranges", "sumout_support"


def record_ranges(
    attrs: MutableMapping[Any, Any], latents: Mapping[str, Latent], windows: Mapping[str, range]
) -> None:
    """Each unbounded variable's least and greatest value."""
    for key, is_given in {_FOUND: False, _GIVEN: True}.items():
        own = [name for name, x in latents.items() if x.is_watched and x.is_given == is_given]
        if own:
            attrs[key] = json.dumps({name: [windows[name][0], windows[name][-1]] for name in own})


def recorded_ranges(attrs: Mapping[Any, Any], *, given: bool) -> dict[str, range]:
    """Those that were `given` as a support, or else those that were found."""
    found = json.loads(attrs.get(_GIVEN if given else _FOUND, "{}"))
    return {name: range(low, high + 1) for name, (low, high) in found.items()}
