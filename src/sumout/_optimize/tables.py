"""The program for the factors' values, in the forms in which it is run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sumout._base.arrays import Array
from sumout._graph.builder import LogValues
from sumout._ir.program import Program, trace
from sumout._ir.repeats import without_repeats
from sumout._optimize.derivatives import run_protected
from sumout._optimize.layout import laid_out_for_cpu


class TableProgram(NamedTuple):
    """From the log density's traced arguments to the leaves of `structure`.

    That is a pair: the factor graph's `LogValues`, and those of any observations that read no variable.
    """

    program: Program
    structure: Any

    @property
    def kinds(self) -> list[Any]:
        return [self.program.types[var] for var in self.program.inputs]

    def outputs(self) -> LogValues:
        """In place of each of the graph's values, its number in the program."""
        return self.structure.unflatten(self.program.outputs)[0]

    def protected(self) -> "TableProgram":
        """With the entries that no parameter changes kept out of derivatives."""
        return self._replace(program=trace(functools.partial(run_protected, self.program), self.kinds))

    def evaluate(self, inputs: Sequence[Array]) -> tuple[LogValues, list[Array]]:
        values, alone = self.structure.unflatten(laid_out_for_cpu(self.program)(*inputs))
        return values._replace(tables=[jnp.asarray(table) for table in values.tables]), alone

    def log_values(self) -> Program:
        """The part that gives the constant and then each table."""
        outputs = self.outputs()
        return self.program.computing([outputs.constant, *outputs.tables])

    def followed_by(self, change: Callable[[LogValues], LogValues]) -> "TableProgram":
        """The program whose values are what `change` makes of these."""
        return self.rebuilt(self.outputs(), [], lambda values, _: change(values))

    def rebuilt(
        self,
        kept: LogValues,
        sources: Sequence[int],
        complete: Callable[[LogValues, Mapping[int, Array]], LogValues],
    ) -> "TableProgram":
        """The program that computes only the `kept` outputs and the `sources`, and the rest from those.

        `kept` has None for the others. `complete` takes its values, and the arrays of the sources by number.
        """
        outputs, structures = (kept, self.structure.unflatten(self.program.outputs)[1]), []
        needed = [*jax.tree.leaves(outputs), *sources]

        def evaluate(*inputs: Array) -> list[Array]:
            arrays = dict(zip(needed, self.program.computing(needed)(*inputs), strict=True))
            values, alone = jax.tree.map(arrays.get, outputs)
            leaves, structure = jax.tree.flatten((complete(values, arrays), alone))
            structures.append(structure)
            return leaves

        return TableProgram(without_repeats(trace(evaluate, self.kinds)), structures[0])
