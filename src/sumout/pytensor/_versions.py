"""What differs between the supported versions of PyTensor, 3.3 to 3.4."""

import sys
from collections.abc import Sequence
from typing import Any

import pytensor

# The module has moved, and its old name warns.
IfElse = sys.modules[pytensor.ifelse.__module__].IfElse
# By name, since PyTensor 3.3.0 has none. Without it, both branches of an `ifelse` are computed.
LAZY_IF_ELSE = "pytensor.conditional.op.LazyIfElse"


def axis_of(sort: Any, later_inputs: Sequence[Any]) -> int:
    """A sort's axis is an input in PyTensor 3.3.0, and a property of the Op later."""
    return int(later_inputs[0]) if later_inputs else sort.axis
