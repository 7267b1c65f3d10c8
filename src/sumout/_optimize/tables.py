"""The program for the factors' values, in the forms in which it is run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sumout._base.arrays import Array
from sumout._graph.builder import Values
from sumout._ir.program import Program, trace
from sumout._ir.repeats import without_repeats
from sumout._optimize.derivatives import run_protected
from sumout._optimize.layout import laid_out_for_cpu


class TableProgram(NamedTuple):
    """From the log density's traced arguments to the leaves of `structure`.

    That is a pair: the factor graph's `Values`, and those of any observations that read no variable.
    """

    program: Program
    structure: Any

    @property
    def kinds(self) -> list[Any]:
        return [self.program.types[var] for var in self.program.inputs]

    def protected(self) -> "TableProgram":
        """With the entries that no parameter changes kept out of derivatives."""
        return self._replace(program=trace(functools.partial(run_protected, self.program), self.kinds))

    def evaluate(self, inputs: Sequence[Array]) -> tuple[Values, list[Array]]:
        values, alone = self.structure.unflatten(laid_out_for_cpu(self.program)(*inputs))
        return values._replace(tables=[jnp.asarray(table) for table in values.tables]), alone

    def log_values(self) -> Program:
        """The part that gives the constant and then each table."""
        positions = self.structure.unflatten(range(len(self.program.outputs)))[0]
        return self.program.keeping([positions.constant, *positions.tables])

    def followed_by(self, change: Callable[[Values], Values]) -> "TableProgram":
        """The program whose values are what `change` makes of these."""

        def evaluate(*inputs: Array) -> tuple[Values, list[Array]]:
            values, alone = self.structure.unflatten(self.program(*inputs))
            return change(values), alone

        return self.retraced(evaluate)

    def retraced(self, evaluate: Callable[..., tuple[Values, list[Array]]]) -> "TableProgram":
        """The program of a function that has the same inputs."""
        structures = []

        def flat(*inputs: Array) -> list[Array]:
            leaves, structure = jax.tree.flatten(evaluate(*inputs))
            structures.append(structure)
            return leaves

        return TableProgram(without_repeats(trace(flat, self.kinds)), structures[0])
