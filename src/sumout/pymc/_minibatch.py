"""Minibatches. Where each row has its own discrete variables, the marginal is a sum over rows."""

from collections.abc import Collection
from typing import NamedTuple

import pymc as pm
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.variational.minibatch_rv import MinibatchRandomVariable, get_scaling
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.type_other import NoneConst

from sumout.errors import SumoutError
from sumout.pymc._graphs import ON_HOST, described, shapes_of


class Minibatch(NamedTuple):
    """`arrays` has the random batches that the terms read, by their names among the sum's parameters.

    The terms of the `observed` variables have a first axis of rows. The sum is multiplied by the `weight`.
    """

    arrays: dict[str, Variable]
    observed: list[str]
    weight: Variable

    def inputs(self) -> dict[Variable, Variable]:
        return {x: x.type(name=name) for name, x in self.arrays.items()}

    def draws(self) -> dict[Variable, Variable]:
        """For each batch, a draw of its shape that could be anything, and that does not hold all the data."""
        arrays = list(self.arrays.values())
        return {
            x: x.type.filter_variable(pm.Normal.dist(shape=shape).astype(x.dtype))
            for x, shape in zip(arrays, shapes_of(arrays), strict=True)
        }


def biased(reason: str) -> SumoutError:
    return SumoutError(
        f"Terms that read summed-out variables use a minibatch or `total_size`, but {reason}. The log of "
        "the sum is then not a sum over rows, so a scaled batch does not estimate it. Give each row of the "
        "batch discrete variables of its own, or observe all the data."
    )


def read_minibatch(
    model: pm.Model, terms: dict[Variable, Variable], summed: Collection[Variable]
) -> tuple[Minibatch | None, dict[Variable, Variable]]:
    """The minibatch that the terms use, if any, and the terms without PyMC's own scaling."""
    batches = [x for x in ancestors(terms.values()) if x.owner and isinstance(x.owner.op, MinibatchOp)]
    sizes = {
        rv: rv.owner.inputs[1:]
        for rv in terms
        if rv.owner and isinstance(rv.owner.op, MinibatchRandomVariable)
    }
    if not (batches or sizes):
        return None, terms
    weights = {}
    for x in (x for x in terms if x not in summed):
        if x not in model.observed_RVs:
            raise biased(f"{described(x)} reads one and is no observation, so it has no `total_size`")
        if x in sizes and not all(map(NoneConst.equals, sizes[x][1:])):
            raise biased(f"the `total_size` of {described(x)} is not along its first axis alone")
        weights[x] = get_scaling(sizes[x], model.rvs_to_values[x].shape) if x in sizes else pt.ones(())
    first = next(iter(weights), None)
    for x, weight in weights.items():
        if x is not first and pt.neq(weight, weights[first]).eval(mode=ON_HOST):
            raise biased(f"{described(x)} is not scaled as {described(first)} is")
    arrays = {f"minibatch[{i}]": x for i, x in enumerate(batches)}
    found = Minibatch(arrays, [x.name for x in weights], weights.get(first, pt.ones(())))
    return found, terms | {x: terms[x] / weights[x] for x in sizes}
