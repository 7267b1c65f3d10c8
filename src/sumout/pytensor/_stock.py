"""Conversions that other packages registered with PyTensor's own `jax_funcify`."""

import sys
from collections.abc import Callable
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from sumout.pytensor._registry import inherited


def _registered(op: Op) -> Callable[..., Any] | None:
    # Importing the dispatcher would set `jax_enable_x64`. Whoever registered with it has imported it.
    dispatch = sys.modules.get("pytensor.link.jax.dispatch.basic")
    if dispatch is None:
        return None
    converter = inherited(dict(dispatch.jax_funcify.registry), op)
    is_builtin = (getattr(converter, "__module__", None) or "").startswith("pytensor.")
    return None if is_builtin else converter


def has_stock_conversion(op: Op) -> bool:
    return _registered(op) is not None


def stock_conversion(op: Op, node: Apply) -> Callable[..., Any] | None:
    """A function of the node's inputs, if the Op has one."""
    converter = _registered(op)
    try:
        return None if converter is None else converter(op, node=node)
    except NotImplementedError:
        return None
