"""Branches and while loops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from sumout import dtypes
from sumout._base.arrays import Array
from sumout._discover import logic, moves
from sumout._discover.lazy import Value, force, is_data, reads_variables
from sumout._discover.rebind import by_colour
from sumout._discover.rules.protocol import Interpreting
from sumout._discover.rules.scans import settle
from sumout._discover.table import Table
from sumout._ir import views
from sumout._ir.program import Program, Step, eagerly, flatten, substituted, through_carries, trace


def cond(interpreter: Interpreting, step: Step, values: list[Value]) -> list[Any]:
    which, *operands = values
    branches = [body.keeping(step.wanted) for body in step.bodies]
    if is_data(which):
        found = interpreter.run(branches[min(max(which.values.item(), 0), len(branches) - 1)], operands)
    else:
        given = ([_if_taken(x, which, i) for x in operands] for i in range(len(branches)))
        results = zip(*map(interpreter.run, branches, given), strict=True)
        found = [logic.select(moves.stretch(which, cases[0].shape), *cases) for cases in results]
    return substituted([None] * len(step.outputs), step.wanted, found)


def _if_taken(operand: Value, which: Value, branch: int) -> Value:
    """Every branch runs, so one that the parameters do not choose must pass them no infinite derivative."""
    if reads_variables(which) or not isinstance(operand, Table):
        return operand
    if operand.known or not dtypes.is_inexact(operand.dtype):
        return operand
    taken = force(which).values == branch
    return replace(operand, values=jnp.where(taken, operand.values, lax.stop_gradient(operand.values)))


def while_loop(interpreter: Interpreting, step: Step, values: list[Value]) -> Sequence[Value]:
    """A scan if the data decide the trip count; otherwise the loop runs as it is in each state."""
    view = views.while_view(step.eqn.params)
    predicate, body, first = flatten(view.predicate), flatten(view.body), sum(view[2:])

    def goes_on(*inputs: Array) -> Array:
        own, _, carry = view.split_inputs(inputs)
        return predicate(*own, *carry)[0]

    def advance(*inputs: Array) -> list[Array]:
        return body(*inputs[view.num_predicate_consts :])

    def advance_if_going(*inputs: Array) -> list[Array]:
        going = goes_on(*inputs)
        return [
            lax.select(lax.broadcast_in_dim(going, jnp.shape(old), range(jnp.ndim(going))), new, old)
            for new, old in zip(advance(*inputs), inputs[first:], strict=True)
        ]

    test, masked = trace(goes_on, values), trace(advance_if_going, values)
    sources = through_carries([*masked.sources, *test.sources], first, len(values) - first)[-1]
    if not all(is_data(values[i]) for i in sources):
        tables = [force(value) for value in values]
        settled = settle(interpreter, masked, tables, range(first, len(values)), tables[first:])
        return by_colour(step.bind, tables, [table.slots for table in settled])

    length = _trip_count(test, masked, {i: force(values[i]).dense() for i in sources}, first)
    # After vmap the predicate is a vector, and lanes that have finished must stand still.
    each = advance_if_going if test.types[test.outputs[0]].shape else advance

    def as_scan(*inputs: Array) -> list[Array]:
        consts, start = inputs[:first], list(inputs[first:])
        return lax.scan(lambda carry, _: (each(*consts, *carry), None), start, length=length)[0]

    found = interpreter.run(trace(as_scan, values).keeping(step.wanted), values)
    return substituted([None] * len(step.outputs), step.wanted, found)


def _trip_count(test: Program, body: Program, data: dict[int, Array], first: int) -> int:
    carried = [i for i in data if i >= first]
    body = body.keeping([i - first for i in carried])

    def inputs(state: tuple[Array, list[Array]]) -> list[Any]:
        given = data | dict(zip(carried, state[1], strict=True))
        return [given.get(i) for i in range(len(test.inputs))]

    def count() -> Sequence[Array]:
        return lax.while_loop(
            lambda state: jnp.any(test(*inputs(state))[0]),
            lambda state: (state[0] + 1, body(*inputs(state))),
            (0, [data[i] for i in carried]),
        )[:1]

    return int(eagerly(count, [])[0])
