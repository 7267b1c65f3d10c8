"""What differs between the supported versions of PyTensor, 3.3 to 3.4."""

import sys

import pytensor

# The module has moved, and its old name warns.
IfElse = sys.modules[pytensor.ifelse.__module__].IfElse
# By name, since PyTensor 3.3.0 has none. Without it, both branches of an `ifelse` are computed.
LAZY_IF_ELSE = "pytensor.conditional.op.LazyIfElse"
