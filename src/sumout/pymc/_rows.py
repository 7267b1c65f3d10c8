"""Check that the rows of a minibatch are independent once the parameters are given."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sumout import dtypes
from sumout._discover.discover import discover
from sumout._graph.builder import GraphBuilder
from sumout._graph.support import Discrete, read_support
from sumout._ir.program import trace
from sumout.errors import TracedStructureError
from sumout.pymc._minibatch import biased
from sumout.pymc._summation import SummedJoint


def require_rows(summed: SummedJoint) -> None:
    """Refuse a minibatch whose rows do not each have variables of their own."""
    if not (summed.joint.minibatch and (observed := summed.joint.minibatch.observed)):
        return
    lengths = {shape[:1] for shape in summed.term_shapes(observed, summed.kinds).values()}
    if len(lengths) > 1 or () in lengths:
        raise biased(f"the terms of {', '.join(summed.places[x] for x in observed)} share no axis of rows")
    ((rows,),) = lengths
    for name, latent in summed.latents.items():
        if rows not in latent.shape:
            raise biased(f"{summed.places[name]} has the shape {latent.shape}, and a batch has {rows} rows")
    try:
        linked = _linked_rows(summed, observed, rows)
    except TracedStructureError as error:
        raise biased("the batch decides which of those variables a row reads") from error
    if linked:
        raise biased(f"those variables link the rows {linked[0]} and {linked[1]} of a batch")


def _linked_rows(summed: SummedJoint, names: Sequence[str], rows: int) -> list[int]:
    """Rows, along the first axis of the named terms, that summed variables link. Empty if there are none.

    Each row's terms are made to read a switch of their own. Linked rows have theirs in one component.
    """
    support = read_support([Discrete(2, rows), summed.states], "z")
    count = len(support.leaves)

    def logp(*inputs: Any) -> Any:
        switches, z = support.tree.unflatten(inputs[:count])
        terms = summed.terms(summed.coupled, z, list(inputs[count:]))
        for name in names:
            terms[name] = jnp.where(
                switches.reshape(rows, *[1] * (terms[name].ndim - 1)) == 1, terms[name], 0
            )
        return summed.total(terms)

    with summed.precision():
        states = [jax.ShapeDtypeStruct(x.shape, dtypes.default_int()) for x in support.leaves]
        graph = GraphBuilder(
            support.variables(int(min(summed.joint.settings.memory_budget, 2**62))), dtypes.default_float()
        )
        lows, program = [x.low for x in support.leaves], trace(logp, [*states, *summed.kinds])
        groups = discover(program, graph, lows, ["a batch"] * len(summed.kinds)).groups
    edges = [np.stack([x.scopes[:, :-1].ravel(), x.scopes[:, 1:].ravel()]) for x in groups]
    ends, size = np.concatenate([np.zeros((2, 0), int), *edges], 1), len(graph.variables)
    _, labels = connected_components(coo_array((np.ones(ends.shape[1]), tuple(ends)), (size, size)))
    found = np.flatnonzero(labels[:rows] == np.bincount(labels[:rows]).argmax())
    return found.tolist() if len(found) > 1 else []
