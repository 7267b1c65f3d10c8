"""Which values a variable depends on, as opposed to which shapes."""

from collections.abc import Iterable

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.shape import Shape, Shape_i

from sumout.pytensor._values import enters_jax


def reads_only_shape(node: Apply) -> bool:
    return isinstance(node.op, Shape | Shape_i) and enters_jax(node.inputs[0])


def value_ancestors(variables: Iterable[Variable], inputs: Iterable[Variable]) -> set[Variable]:
    """The variables, and all back to `inputs` whose values (not just shapes) go into them."""
    boundary = set(inputs)

    def parents(x: Variable) -> list[Variable]:
        return [] if x in boundary or x.owner is None or reads_only_shape(x.owner) else x.owner.inputs

    return set(walk(variables, parents))
