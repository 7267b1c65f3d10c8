"""Random variables drawn in JAX. Importing a module registers its samplers."""

from sumout.pytensor._random import continuous, discrete, multivariate  # noqa: F401
