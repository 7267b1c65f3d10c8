"""The ranges that a trace was sampled in: attributes of its posterior, in JSON so that files hold them."""

import json
from collections.abc import Mapping, MutableMapping
from typing import Any

from sumout._frontend.supports import Latent

_FOUND, _GIVEN = "sumout_ranges", "sumout_support"


def record_ranges(
    attrs: MutableMapping[Any, Any], latents: Mapping[str, Latent], windows: Mapping[str, range]
) -> None:
    """The least and greatest value of each window and each given support; or if it has gaps, all."""
    found = {name: [x[0], x[-1]] for name, x in windows.items() if not latents[name].is_given}
    given = {
        name: {"values": list(x.values)} if x.has_gaps else [x.values[0], x.values[-1]]
        for name, x in latents.items()
        if x.is_given
    }
    attrs.update({key: json.dumps(own) for key, own in [(_FOUND, found), (_GIVEN, given)] if own})


def recorded_ranges(attrs: Mapping[Any, Any], *, given: bool) -> dict[str, Any]:
    """Those that were `given` as a support, or else those that were found."""
    found = json.loads(attrs.get(_GIVEN if given else _FOUND, "{}"))
    return {name: x["values"] if isinstance(x, dict) else range(x[0], x[1] + 1) for name, x in found.items()}
