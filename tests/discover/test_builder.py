"""A rule can add variables and factors of its own."""

import jax
import jax.numpy as jnp
import numpy as np

from sumout import Discrete, marginalize
from sumout._discover import interpret
from sumout._discover.table import Slot, Table
from sumout._graph.factors import FactorGroup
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
