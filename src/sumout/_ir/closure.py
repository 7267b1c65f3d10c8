"""A jaxpr that can be kept and compared after the trace that made it has ended."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from sumout import dtypes


def detach(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr with copies of its data, and the tracers that it closed over, now its first inputs."""
    pairs = list(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    tracers = {var: x for var, x in pairs if isinstance(x, jax.core.Tracer)}
    data = {
        var: x if dtypes.is_key(jax.typeof(x).dtype) else np.array(x)
        for var, x in pairs
        if var not in tracers
    }
    detached = jaxpr.replace(
        constvars=list(data), consts=list(data.values()), invars=[*tracers, *jaxpr.invars]
    )
    return detached, list(tracers.values())
