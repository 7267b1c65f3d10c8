"""Which values a variable depends on, as opposed to which shapes."""

from collections.abc import Iterable

from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.shape import Shape, Shape_i

from sumout.pytensor._values import enters_jax


def reads_only_shape(node: Apply) -> bool:
    return isinstance(node.op, Shape | Shape_i) and enters_jax(node.inputs[0])


def value_ancestors(variables: Iterable[Variable], inputs: Iterable[Variable]) -> set[Variable]:
    """The variables, and all back to `inputs` whose values (not just shapes) go into them."""
    found: set[Variable] = set()
    pending, boundary = list(variables), set(inputs)
    while pending:
        variable = pending.pop()
        if variable not in found:
            found.add(variable)
            if variable not in boundary and variable.owner and not reads_only_shape(variable.owner):
                pending.extend(variable.owner.inputs)
    return found
