"""One log density on one set of data: its factor graph, its plan, and the compiled functions on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from sumout import dtypes
from sumout._base.arrays import usual_promotion
from sumout._base.batching import all_in_batch
from sumout._base.semiring import logsumexp
from sumout._discover.discover import Discovered, discover
from sumout._discover.factors import Values
from sumout._execute.protocol import Executor
from sumout._execute.xla.executor import XlaExecutor
from sumout._execute.xla.sharding import on_every_device
from sumout._graph.factors import Variables
from sumout._ir.program import Program
from sumout._optimize.tables import TableProgram
from sumout._plan.copies import merge
from sumout._plan.tree import EliminationTree, elimination_tree
from sumout.errors import IntractableError

# With fewer components than this, looking for copies costs more than it can save.
_MIN_MERGED_COMPONENTS = 128
# The search holds index arrays that take this many times the room of the largest table.
_SEARCH_ROOM = 4


def _on_device(values: Values) -> Values:
    return values._replace(tables=[jnp.asarray(table) for table in values.tables])


def _reaches_marked(executor: Executor, tables: Sequence[Array], marked: Sequence[Any]) -> Array:
    """Whether a joint state that no table rules out includes a marked entry."""

    def search() -> Array:
        scores = [
            jnp.where(mark, 1, jnp.where(table == -jnp.inf, -jnp.inf, 0)).astype(table.dtype)
            for table, mark in zip(jax.lax.stop_gradient(tables), marked, strict=True)
        ]
        return executor.maximum(scores) > 0

    clear = ~jnp.stack([jnp.any(mark) for mark in marked]).any()
    return jax.lax.cond(all_in_batch(clear), lambda: False, search)


class Analysis:
    """Each method takes the traced arguments. Those for the posterior give the log normaliser first."""

    @usual_promotion()
    def __init__(
        self,
        program: Program,
        variables: Variables,
        lows: Sequence[int],
        names: Sequence[str],
        result: Any,
        mesh: Mesh | None,
    ) -> None:
        self.lows, self.result, self.mesh = lows, result, mesh
        try:
            self.found: Discovered = discover(program, variables, self.lows, names)
            self.tables = TableProgram(self.found.program, self.found.structure)
            self.executor = self._executor(elimination_tree(variables, self.found.groups))
        except IntractableError as error:
            kinds = [program.types[var] for var in program.inputs[len(self.lows) :]]
            if indices := [n for n, kind in zip(names, kinds, strict=True) if dtypes.is_integral(kind.dtype)]:
                error.add_note(
                    f"If {' or '.join(indices)} is an index or a mask, keep it concrete: it is traced."
                )
            raise
        self.reusable = not any(isinstance(x, jax.core.Tracer) for x in program.constants.values())
        self.value = self._compiled(self._value)
        self.marginals = self._compiled(self._marginals)
        self.leave_one_out = self._compiled(self._leave_one_out)
        self.mode = self._compiled(functools.partial(self._states, self.executor.mode))
        self.sample = self._compiled(functools.partial(self._states, self.executor.sample))

    def _compiled(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @usual_promotion()
        def marginalized(*inputs: Any) -> Any:
            return on_every_device(method(*inputs), self.mesh)

        return jax.jit(marginalized)

    def _executor(self, tree: EliminationTree) -> Executor:
        return XlaExecutor(tree, self.found.dtype, self.mesh)

    def _values(self, parameters: Sequence[Array]) -> Values:
        return _on_device(self.tables.evaluate(*parameters)[0])

    @functools.cached_property
    @usual_promotion()
    def merged(self) -> tuple[Executor, Callable[..., Values]] | None:
        """If many components are copies: a plan for one of each, and the function for its factors' values."""
        variables, program = self.executor.tree.variables, self.tables.program
        largest = max((kind.size for step in program.steps for kind in step.result_types), default=0)
        if self.executor.tree.components < _MIN_MERGED_COMPONENTS or not variables.fits(
            _SEARCH_ROOM * largest
        ):
            return None
        repeats = self.tables.repeats()
        if (found := merge(variables, self.found.groups, repeats.kinds())) is None:
            return None
        executor = self._executor(elimination_tree(variables, found.groups, found.copies))
        return executor, lambda parameters: _on_device(repeats.evaluate(found.columns, *parameters))

    def with_constant(self, values: Values, total: Array, executor: Executor | None = None) -> Array:
        """A guarded NaN counts only if a state that is otherwise possible has it."""
        total, spoilt = total + values.constant, jnp.asarray(False)
        if values.constant_marked is not None:
            spoilt |= values.constant_marked & (total > -np.inf)
        if any(marked is not None for marked in values.marked):
            marked = [np.asarray(False) if own is None else own for own in values.marked]
            reached = _reaches_marked(executor or self.executor, values.tables, marked)
            spoilt |= reached & (values.constant > -np.inf)
        elif values.constant_marked is None:
            return total
        return total * jnp.where(spoilt, np.nan, 1).astype(total.dtype)

    def _value(self, parameters: Sequence[Array]) -> Array:
        executor, evaluate = self.merged or (self.executor, self._values)
        values, again = evaluate(parameters), None
        if self.reusable:  # A custom derivative may not close over tracers.
            again = jax.tree_util.Partial(lambda own: evaluate(own).tables, jax.lax.stop_gradient(parameters))
        return self.with_constant(values, executor.total(values.tables, again), executor)

    def _marginals(self, parameters: Sequence[Array]) -> tuple[Array, list[Array]]:
        values = self._values(parameters)
        total, found = self.executor.marginals(values.tables)
        total = self.with_constant(values, total)
        return total, [jnp.where(jnp.isfinite(total), p, np.nan) for p in found]

    def _states(
        self, sweep: Callable[..., Any], parameters: Sequence[Array], *keys: Array
    ) -> tuple[Array, list[Array]]:
        values = self._values(jax.lax.stop_gradient(parameters))
        total, found = sweep(values.tables, *keys)
        total, kind = self.with_constant(values, total), dtypes.default_int()
        exists = jnp.isfinite(total)
        return total, [
            jnp.where(exists, z, -1).astype(kind) + low for z, low in zip(found, self.lows, strict=True)
        ]

    def _leave_one_out(self, parameters: Sequence[Array]) -> Any:
        found, (kinds, tree) = self.found, jax.tree.flatten(self.result[1])
        values, alone = self.tables.evaluate(*parameters)
        tables = [jnp.asarray(table) for table in values.tables]
        total, adjoints = self.executor.adjoints(tables, range(len(found.coupled)))
        is_nan = jnp.isnan(self.with_constant(values._replace(tables=tables), total))
        scores = [
            logsumexp(adjoint + table, states) - logsumexp(adjoint, states)
            for adjoint, table in zip(adjoints, tables, strict=False)
            for states in [tuple(range(table.ndim - 1))]
        ]
        results = [jnp.zeros(kind.size, found.dtype) for kind in kinds]
        for (i, elements), own in zip([*found.coupled, *found.alone], [*scores, *alone], strict=True):
            results[i] = results[i].at[elements].set(jnp.where(is_nan, np.nan, own), unique_indices=True)
        return jax.tree.unflatten(
            tree, [x.reshape(kind.shape) for x, kind in zip(results, kinds, strict=True)]
        )
