"""Trace the terms of a `Joint` with JAX, with checks that do not tie the variables together."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort

from sumout.errors import TracedStructureError
from sumout.pymc._joint import Joint
from sumout.pytensor._graph import Graph
from sumout.pytensor._trace import PASSED, Check, Trace, numpy_semantics
from sumout.pytensor._values import Value, is_concrete


def _lined_up(condition: Value, shape: tuple[int, ...]) -> Value:
    """A parameter's condition for each element of a log density of this shape.

    The axes of one draw, such as a Categorical's categories, come last and are reduced.
    """
    xp = np if is_concrete(condition) else jnp
    while condition.ndim > len(shape) or any(
        own not in (1, size) and size != 1
        for own, size in zip(condition.shape[::-1], shape[::-1], strict=False)
    ):
        condition = xp.all(condition, axis=-1)
    wider = tuple(axis for axis in range(-condition.ndim, 0) if shape[axis] == 1 != condition.shape[axis])
    return xp.all(condition, axis=wider, keepdims=True) if wider else condition


class TermTrace(Trace):
    """A failed parameter check makes its own elements minus infinity. Any other sets the status."""

    def __init__(self, joint: Joint) -> None:
        super().__init__(standalone=True, hook=self._on_check)
        self._joint = joint
        self._graph = Graph.lowered(joint.inputs, joint.outputs)
        self._places: dict[Apply, str] = {}
        done: set[Variable] = set()
        for name, output in zip(joint.terms, self._graph.outputs, strict=True):
            for node in list(toposort([output], blockers=done)):
                self._places[node] = joint.places[name]
                done.update(node.outputs)

    def terms(self, arguments: Sequence[Value]) -> list[Value]:
        try:
            with numpy_semantics():
                return self.run(self._graph, arguments)
        except TracedStructureError as error:
            raise TracedStructureError(
                f"In {self._places[self.stack[0]]}, the shape of an array depends on the value of a random "
                "variable. A slice such as `x[:k]` can have no step, and can go only through element-wise "
                "work and matrix products into a sum, a mean, a Potential, `set` or `inc`. Otherwise keep "
                "shapes fixed, as `pt.where(pt.arange(n) < k, x, 0)` does."
            ) from error
        except Exception as error:
            if self.stack:
                error.add_note(f"This arose in the log density of {self._places[self.stack[0]]}.")
            raise

    def failure(self, status: int) -> tuple[str, Exception]:
        """The place and the error of the check that gave this status."""
        node, make_error = self.failures[status - 1]
        return self._places[node], make_error()

    def status_of(self, condition: Value) -> Value:
        return jnp.where(jnp.all(condition), PASSED, np.int32(len(self.failures)))

    def _evaluate(self, node: Apply, *arguments: Any) -> Sequence[Value]:
        if node not in self._places:
            return super()._evaluate(node, *arguments)
        with jax.named_scope(self._places[node]):
            return super()._evaluate(node, *arguments)

    def _on_check(self, value: Value, check: Check) -> Value:
        if isinstance(check.op, CheckParameterValue):
            if not self._joint.check_bounds:
                return value
            if check.op.can_be_replaced_by_ninf:
                # Each `where` may become a factor of its own, so conditions of one shape share one.
                by_shape: dict[tuple[int, ...], Value] = {}
                for condition in check.conditions:
                    condition = _lined_up(condition, np.shape(value))
                    by_shape[condition.shape] = by_shape.get(condition.shape, True) & condition
                for condition in by_shape.values():
                    value = jnp.where(condition, value, -np.inf)
                return value
        if len(self.stack) == 1 and any(map(is_concrete, check.conditions)):
            raise check.error
        self.failures.append((self.stack[0], lambda: check.error))
        for condition in check.conditions:
            self.record(self.status_of(condition))
        return value


class CountingTrace(TermTrace):
    """The status counts the elements that fail a check. As a sum, it couples no variables."""

    def status_of(self, condition: Value) -> Value:
        return jnp.sum(~condition, dtype=PASSED.dtype)

    def joined(self, earlier: Value | None, later: Value | None) -> Value:
        return earlier if later is None else later if earlier is None else earlier + later

    def pooled(self, statuses: Value) -> Value:
        return jnp.sum(statuses, dtype=PASSED.dtype)
