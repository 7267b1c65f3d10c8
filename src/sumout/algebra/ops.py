"""The operations that semirings are made of. Each is callable on two terms."""

from sumout.algebra._pointwise import add, and_, logaddexp, mul, or_
from sumout.algebra._pointwise import maximum as max
from sumout.algebra._pointwise import minimum as min

__all__ = ["add", "and_", "logaddexp", "max", "min", "mul", "or_"]
