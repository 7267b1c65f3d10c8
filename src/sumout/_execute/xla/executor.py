"""The executor protocol, on batches of paths that XLA compiles."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial

from sumout._base.text import counted, format_shape
from sumout._execute.protocol import Cost
from sumout._execute.xla import adjoints, sweeps
from sumout._execute.xla.batches import Step, make_plan
from sumout._execute.xla.sharding import share_count
from sumout._graph.factors import Variables
from sumout._plan.tree import EliminationTree


class XlaExecutor:
    """Raises IntractableError if the padded tables would not fit the budget."""

    name = "xla"

    def __init__(self, tree: EliminationTree, dtype: np.dtype, mesh: Mesh | None = None) -> None:
        self.tree, self.dtype, self.plan = tree, dtype, replace(make_plan(tree), mesh=mesh)

    def cost(self) -> Cost:
        plan = self.plan
        work, stored = (
            sum(
                getattr(step, field) // paths * math.ceil(paths / share_count(plan.mesh, paths))
                for step in plan.steps
                for paths in [step.chain.paths]
            )
            for field in ("work", "stored")
        )
        steps = [_step(plan.variables, step) for step in plan.steps]
        return Cost(
            plan.work, plan.stored, work, stored, None if plan.mesh is None else plan.mesh.size, steps
        )

    def total(self, tables: Sequence[Array], again: Partial | None = None) -> Array:
        return sweeps.log_total(self.plan, self.dtype, tables, again)

    def maximum(self, tables: Sequence[Array]) -> Array:
        factors = sweeps.from_factors(self.plan, self.dtype, tables)
        return sweeps.forward(self.plan, self.dtype, factors, maximize=True).total

    def marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        return sweeps.marginals(self.plan, self.dtype, tables)

    def factor_marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        return jax.value_and_grad(self.total)(list(tables))

    def adjoints(self, tables: Sequence[Array], wanted: Sequence[int]) -> tuple[Array, list[Array]]:
        return adjoints.adjoints(self.plan, self.dtype, tables, wanted)

    def mode(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        return sweeps.mode(self.plan, self.dtype, tables)

    def sample(self, tables: Sequence[Array], keys: Array) -> tuple[Array, list[Array]]:
        return sweeps.sample(self.plan, self.dtype, tables, keys)


def _step(variables: Variables, step: Step) -> str:
    chain = step.chain
    how = "side by side" if chain.paths > 1 else "alone"
    if chain.length > 1:
        at_most = "" if chain.active is None else "up to "
        how = f"as {counted(chain.paths, 'chain')} of {at_most}{chain.length:,}"
        how += ", scaled" if step.scaled else ", in log space"
    return f"sum out {variables.describe(step.variables.ravel())} {how}; tables of {format_shape(chain.axes)}"
