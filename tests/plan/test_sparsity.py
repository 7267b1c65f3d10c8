"""What patterns leave to visit: the orders that the planner finds, their work, and what it refuses."""

import jax.numpy as jnp
import numpy as np
import pytest

from sumout import Discrete, IntractableError, marginalize
from sumout._plan import greedy
from tests.execute.native.graphs import Graph, windows, with_factors
from tests.execute.native.test_terms import addition, band, chain, ordered, spells, stay_or_jump, totals


def shuffled(graph):
    """The same graph, with the variables of each size numbered at random."""
    sizes = np.array(graph.sizes)
    new = np.lexsort((np.random.default_rng(0).random(len(sizes)), np.cumsum(np.diff(sizes, prepend=0) != 0)))
    return Graph(graph.sizes, [(new[scopes], *rest) for scopes, *rest in graph.factors])


@pytest.mark.parametrize(
    ("graph", "per_step"),
    [
        (chain(200, 1, 100, band), 5 * 200),
        (chain(200, 1, 100, stay_or_jump), 7 * 200),
        (chain(200, 1, 100, ordered), 4 * 200),
        (totals(100), 5 * 101),
        (totals(100, is_markov=True), 11 * 101),
        (spells(100, 30), 12 * 90),
    ],
)
@pytest.mark.parametrize("numbering", [lambda graph: graph, shuffled])
def test_a_step_costs_a_few_times_its_message(graph, per_step, numbering, monkeypatch):
    monkeypatch.setattr(greedy, "_Record", None)
    assert numbering(graph).tree().work <= 100 * per_step


def test_a_sum_of_two_is_never_laid_out():
    tree = Graph([100, 100, 199], [([[0, 1, 2]], "own", addition)]).tree(budget=2**14)
    assert tree.largest_table < 500 and tree.work < 11_000


def test_two_totals_of_the_same_coins_need_a_search():
    one = totals(20)
    sums = one.factors[0][0] + [21, 0, 21]
    tree = with_factors(one, (sums, "shared", addition), sizes=[21] * 21).tree()
    assert tree.work <= 20 * 16 * 21**2


def test_the_budget_must_hold_the_messages():
    assert totals(100).tree(budget=16 * 10_500).work
    with pytest.raises(IntractableError):
        totals(100).tree(budget=16 * 9_500)


@pytest.mark.parametrize("graph", [chain(4, 1, 50, band), chain(20, 1, 50, stay_or_jump, "shared")])
def test_small_or_shared_tables_stay_full(graph):
    assert not graph.tree().sparsity.terms


def test_a_small_pattern_does_not_take_the_node_that_a_large_message_needs():
    graph, s = totals(100), 100 + np.arange(101)
    tree = with_factors(graph, (windows(s, [0, 1])[:1], "own", band)).tree()
    assert tree.work <= 100 * 5 * 101 + 3 * 101**2


def test_a_large_message_does_not_take_the_node_that_a_small_pattern_serves_better():
    def logp(z, theta):
        across, down = jnp.cumsum(z % 2), jnp.cumsum(z // 2)
        seen = jnp.where(z[1:] == 3, theta[0] * theta[across[1:] % 4] + theta[down[1:] % 4], 1.0)
        return jnp.log(seen * jnp.where(z[:-1] + z[1:] != 3, theta[z[:-1]], 0)).sum()

    assert marginalize(logp, Discrete(4, 30)).explain(np.ones(4)).work <= 30 * 8 * (4 * 31) ** 2
