"""Conditions that stay lazy: conjunctions as counts of violations, selections, and guards."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._discover import linear, sparsity
from sumout._discover.align import apply, choose
from sumout._discover.lazy import (
    COUNT,
    All,
    Number,
    Part,
    Sum,
    Value,
    force,
    is_all,
    is_count,
    is_data,
    magnitude,
    number,
    violations,
)
from sumout._discover.slots import common_layout
from sumout._discover.table import Table, filled
from sumout._ir.elementwise import AND, NOT, SELECT, Elementwise


def select(which: Value, *cases: Value) -> Value:
    """`select_n`. Where one of two cases is an infinity, a condition that would be wide is a guard."""
    if is_data(which) and which.values.size == 1:
        return cases[int(np.clip(which.values.item(), 0, len(cases) - 1))]
    if not dtypes.is_numeric(cases[0].dtype) or dtypes.is_bool(cases[0].dtype):
        return _select_flags(force(which), cases)
    terms = [number(case) for case in cases]
    if len(terms) == 2 and (isinstance(which, All) or force(which).slots):
        for passes, term in enumerate(terms):
            other = terms[1 - passes]
            wide = not isinstance(which, Table) or linear.grows(which, term)
            is_energy = is_all(other, np.inf)
            if wide and (is_energy or is_all(other, -np.inf)):
                broken = violations(linear.cast(which, np.dtype(bool)), negated=not passes)
                return (
                    linear.negate(guarded(linear.negate(term), broken))
                    if is_energy
                    else guarded(term, broken)
                )
    chooser = force(which)
    return linear.chosen(chooser, [_as_tested(term, chooser) for term in terms])


def _as_tested(case: Number, chooser: Table) -> Number:
    """A condition on all of a sparse product's variables may guard its NaNs, and ties them anyway."""
    dense = case.with_all_slots if isinstance(case, Table) else None
    return dense if dense and len(common_layout([chooser, dense]).slots) == len(chooser.slots) else case


def _select_flags(which: Table, cases: Sequence[Value]) -> Value:
    lazy = next((case for case in cases if isinstance(case, All)), None)
    if lazy is None:
        return choose(which, *map(force, cases))
    return All(number(select(which, *(violations(case, lazy.negated) for case in cases))), lazy.negated)


def guarded(value: Number, broken: Number) -> Sum:
    """`where(broken == 0, value, -inf)`."""

    def build(table: Table, counts: Table) -> Table:
        return apply(SELECT, force(All(counts)), filled(-np.inf, table.dtype, table.shape), table)

    parts = [Part(value, lambda x: x.used(guarded=True)), Part(broken, lambda x: x.used(violation=True))]
    return Sum(value.shape, value.dtype, parts, [value, broken], build, is_linear=False)


def reset(total: Number) -> Sum:
    """A total in which minus infinity replaces the terms before it, and so guards their NaNs."""
    result = guarded(total, filled(0, COUNT, total.shape))

    def build(table: Table, _: Table) -> Table:
        if table.slots and not (table.known and np.isfinite(table.values).all()):
            sparsity.note_shortcut(table, jnp.isnan(table.values))
        return table

    result.build = build
    return result


def flags(counts: Number, negated: bool) -> Value:
    """True where the counts are zero, or, if negated, where they are not."""
    lazy = All(counts, negated)
    return lazy if isinstance(counts, Sum) else force(lazy)


def conjoin(left: Value, right: Value, negated: bool, op: Elementwise = AND) -> Value:
    """`left & right`, or, if negated, `left | right`."""
    if isinstance(left, Table) and isinstance(right, Table) and not linear.grows(left, right):
        return apply(op, left, right)
    return flags(linear.add(violations(left, negated), violations(right, negated)), negated)


def compare_with_zero(value: Value, is_equal: bool) -> All | None:
    """For flags, and for a count such as `(z[1:] < z[:-1]).sum()`, which is zero only if each term is."""
    if isinstance(value, All):
        return All(value.violations, value.negated != is_equal)
    if not isinstance(value, Sum) or not is_count(value):
        return None
    fits = magnitude(value) <= min(np.iinfo(value.dtype).max, 2**30)
    return All(number(linear.cast(value, COUNT)), not is_equal) if fits else None


def log_of_flags(value: All) -> Sum:
    return guarded(filled(0, value.dtype, value.shape), violations(linear.cast(value, np.dtype(bool))))


def invert(value: Value) -> Value:
    return All(value.violations, not value.negated) if isinstance(value, All) else apply(NOT, force(value))
