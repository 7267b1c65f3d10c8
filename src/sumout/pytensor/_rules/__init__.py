"""How each Op runs under JAX. Importing a module registers its conversions."""

from sumout.pytensor._rules import (  # noqa: F401
    callback,
    control,
    elemwise,
    indexing,
    linalg,
    reductions,
    scan,
    shapes,
)
