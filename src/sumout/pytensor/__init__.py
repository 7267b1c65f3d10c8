"""Run PyTensor graphs on JAX. Importing this registers `mode="SUMOUT"`."""

try:
    import pytensor  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "sumout.pytensor needs PyTensor. Install it with: pip install 'sumout[pytensor]'", name=error.name
    ) from error

from sumout.pytensor import _linker, _random, _rules  # noqa: F401
from sumout.pytensor._explain import explain
from sumout.pytensor._extend import register_op, register_random
from sumout.pytensor._jaxify import jaxify

__all__ = ["explain", "jaxify", "register_op", "register_random"]
