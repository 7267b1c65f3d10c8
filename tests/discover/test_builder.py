"""A rule can add variables and factors of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sumout import Discrete, IntractableError, marginalize
from sumout._discover import interpret
from sumout._discover.table import Slot, Table
from sumout._graph.factors import FactorGroup
from sumout._graph.refusals import Cause
from tests.support.brute import assert_exact


def sign_as_a_variable(step, table):
    """In place of `sign` of variables with the values 0 to 2: hidden variables that are tied to them."""
    (slot,) = table.slots
    ids = slot.graph.add_hidden("sign", 2, table.shape)
    tie = np.where(np.sign(table.values) == np.arange(2), 0, -np.inf)[..., None]
    slot.graph.add_factors(FactorGroup(np.stack([slot.ids, ids], 1), np.zeros(len(ids), int), (3, 2), 1), tie)
    return Table(np.arange(2)[:, None], table.shape, (Slot(ids, 2, slot.graph),), table.runs)


def test_hidden_variables_are_summed_out_and_show_in_no_result(monkeypatch):
    monkeypatch.setitem(interpret.RULES, "sign", sign_as_a_variable)

    def logp(z, a):
        return jnp.sin(a * jnp.sign(z).prod()) + a * z[0]

    marginal = assert_exact(logp, Discrete(3, 4), 0.7, posterior=True)
    assert marginal.sample(jax.random.key(0), 0.7).shape == (4,)
    assert (
        marginal.explain(0.7).largest_table
        == 2**4
        < marginalize(lambda z: jnp.sin(z.prod()), Discrete(3, 4)).explain().largest_table
    )


@pytest.mark.parametrize(
    ("logp", "cause", "arrays"),
    [
        (lambda z: jnp.sin(z["a"] @ np.sqrt(np.arange(40))), Cause.WIDE_TABLE, ["a"]),
        (lambda z: jnp.sin(z["b"][1:] - z["b"][:-1]).sum() + z["a"].sum(), Cause.MANY_TABLES, ["b"]),
    ],
)
def test_a_refusal_carries_its_cause_and_variables(logp, cause, arrays):
    support = {"a": Discrete(2, 40), "b": Discrete(30, 500)}
    with pytest.raises(IntractableError) as caught:
        marginalize(logp, support, memory_budget=260_000).explain()
    refusal = caught.value.refusal
    assert (refusal.cause, refusal.arrays) == (cause, arrays)
    assert refusal.needed > 260_000 and "jnp.sin" in refusal.lines[0]
