"""Run PyTensor graphs on JAX. Importing this registers `mode="SUMOUT"`."""

from sumout._base.extras import needs_extra

with needs_extra("pytensor"):
    import pytensor  # noqa: F401

from sumout.pytensor import _random, _rules  # noqa: F401
from sumout.pytensor._extend import register_op, register_random
from sumout.pytensor._jaxify import jaxify
from sumout.pytensor._link import mode as _mode  # noqa: F401
from sumout.pytensor._link.explain import explain

__all__ = ["explain", "jaxify", "register_op", "register_random"]
