"""Calls with derivative rules of their own. Dependence comes from body and rule, and the rule survives."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, usual_promotion
from sumout._discover import moves
from sumout._discover.lazy import Value, force
from sumout._discover.rebind import by_colour, everything, joint_slots, stand_in
from sumout._discover.rules.protocol import Interpreting
from sumout._discover.slots import Layout, common_layout
from sumout._discover.table import Table, require_room
from sumout._ir import rules
from sumout._ir.elementwise import is_elementwise
from sumout._ir.program import Program, Step, substituted
from sumout.errors import SumoutError


def call(interpreter: Interpreting, step: Step, values: list[Value]) -> Sequence[Value]:
    """A custom derivative, a linear solve, or any primitive that has no rule here."""
    found = rules.body_of(step)
    if found is None:
        tables = [force(value) for value in values]
        return by_colour(step.bind, tables, [everything(tables, kind.shape) for kind in step.result_types])
    body, taken = found
    active = [i for i in rules.differentiable_operands(step) if not force(values[i]).known]
    is_forward = step.name == "custom_jvp_call"
    if not active or not rules.inexact_results(step) or (is_forward and not interpreter.keeps_rules):
        return interpreter.values_only().run(body, [values[i] for i in taken])
    tables = [force(value) for value in values]
    if is_forward:
        return _forward_rule(interpreter, step, body, tables, active)

    without_rules = interpreter.values_only()
    unknown = [stand_in(table.slots, table.shape, table.dtype) for table in tables]
    reads = [[table] for table in without_rules.sketch(body, [unknown[i] for i in taken])]
    if interpreter.keeps_rules and (rule := rules.tangents_if_linear(step, active)) is not None:
        derivatives = without_rules.sketch(rule, [*unknown, *(unknown[i] for i in active)])
        for i, derivative in zip(rules.inexact_results(step), derivatives, strict=True):
            reads[i].append(derivative)
    elif interpreter.keeps_rules:
        for own in reads:
            own += [moves.stretch(t, own[0].shape) for t in unknown if t.shape in ((), own[0].shape)]
    return by_colour(step.bind, tables, [joint_slots(own) for own in reads])


def _forward_rule(
    interpreter: Interpreting, step: Step, body: Program, tables: list[Table], active: list[int]
) -> list[Table]:
    """A new `custom_jvp` on the tables' values, which runs the old body and rule on tables."""
    without_rules, inexact = interpreter.values_only(), rules.inexact_results(step)
    rule = rules.tangents_if_linear(step, active)
    staged = [i for i, table in enumerate(tables) if not table.known]
    if is_elementwise(body):
        tables = _lined_up(tables, staged, step.result_types[0].shape)
    with interpreter.graph.without_hiding():
        results = [force(value) for value in without_rules.run(body, tables)]
    derivatives = [results[i] for i in inexact]
    if rule is not None:
        derivatives = without_rules.sketch(rule, [*tables, *(tables[i] for i in active)])
    layouts = [
        common_layout([results[i], derivative]) for i, derivative in zip(inexact, derivatives, strict=True)
    ]
    for layout in layouts:
        require_room(layout.slots, layout.entries, is_traced=True)

    # JAX keeps the rule after this trace ends, so it must not hold the trace's values.
    hollow = [table if table.known else table.holding(None) for table in tables]

    def holding(values: Sequence[Array]) -> list[Table]:
        given = dict(zip(staged, values, strict=True))
        return [table.holding(given[i]) if i in given else table for i, table in enumerate(hollow)]

    @jax.custom_jvp
    def on_values(*values: Array) -> list[Array]:
        found = without_rules.sketch(body, holding(values))
        return [_fitted(found[i], layout) for i, layout in zip(inexact, layouts, strict=True)]

    @on_values.defjvp
    @usual_promotion()
    def _(values: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        inputs = [*holding(values), *(holding(tangents)[i] for i in active)]
        found = interpreter.sketch(rule or rules.tangent_program(step, active), inputs)
        return on_values(*values), [_fitted(*pair) for pair in zip(found, layouts, strict=True)]

    found = on_values(*(tables[i].values for i in staged))
    return substituted(results, inexact, map(Layout.table, layouts, found))


def _lined_up(tables: list[Table], staged: list[int], shape: tuple[int, ...]) -> list[Table]:
    """Give the staged operands the result's layout, so that the new call is element-wise too."""
    stretched = [moves.stretch(table, shape) for table in tables]
    layout = common_layout(stretched)
    require_room(layout.slots, layout.entries, is_traced=True)
    values = layout.values(stretched)
    return [
        layout.table(values[i]) if i in staged and table.shape == shape else table
        for i, table in enumerate(tables)
    ]


def _fitted(table: Table, layout: Layout) -> Any:
    wider = common_layout([Table(None, layout.shape, layout.slots, layout.runs), table])
    if len(wider.slots) != len(layout.slots) or any(
        not np.array_equal(a.ids, b.ids) for a, b in zip(wider.slots, layout.slots, strict=True)
    ):
        raise SumoutError(
            "A higher derivative of a `custom_jvp` reads discrete variables that its value and its first "
            "derivative do not. Pass those variables through the function's body as well."
        )
    values = wider._replace(places=wider.places[1:]).values([table])[0]
    for axis, (runs, finer) in enumerate(zip(layout.runs, wider.runs, strict=True), len(layout.slots)):
        if values.shape[axis] > len(runs):
            values = jnp.take(values, np.searchsorted(finer, runs), axis)
    return jnp.broadcast_to(values, layout.sizes)
