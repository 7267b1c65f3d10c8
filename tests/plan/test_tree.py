"""Elimination trees: what they hold, and which graphs they refuse."""

import itertools

import numpy as np
import pytest
from hypothesis import given

from sumout import IntractableError
from sumout._graph.factors import FactorGroup
from sumout._graph.variables import Block, Variables
from sumout._plan import greedy, interaction
from sumout._plan.tree import elimination_tree
from tests.execute.graphs import build, graphs


def pairwise(edges, states=3, budget=2**32):
    group = FactorGroup(edges, np.zeros(len(edges), int), (states, states), 1)
    return elimination_tree(Variables((Block("z", states, (edges.max() + 1,)),), budget), [group])


def ring(count):
    return np.column_stack([np.arange(count), np.roll(np.arange(count), 1)])


@given(graphs())
def test_each_factor_and_message_lies_within_the_table_that_it_joins(graph):
    tree = build(*graph)[0].tree
    tables = [set(row) - {-1} for row in tree.scopes.tolist()]
    factors = [set(tree.node_of[scope].tolist()) for group in tree.groups for scope in group.scopes]
    for nodes in factors + [table - {node} for node, table in enumerate(tables) if len(table) > 1]:
        assert nodes <= tables[min(nodes)]
    assert (np.diff(tree.sizes[:, 1:]) <= 0).all()


def test_a_sparse_random_graph_is_refused_without_a_search(monkeypatch):
    monkeypatch.setattr(greedy, "_Record", None)
    edges = np.random.default_rng(0).integers(20_000, size=(40_000, 2))
    with pytest.raises(IntractableError, match=r"over [\d,]+ variables"):
        pairwise(edges[edges[:, 0] != edges[:, 1]])


def test_a_long_ring_is_not_taken_for_a_dense_graph():
    assert pairwise(ring(5000), budget=2**20).largest_table == 27


def test_a_dense_graph_is_refused_before_all_its_edges_are_read(monkeypatch):
    monkeypatch.setattr(interaction, "_CHUNK", 20_000)
    edges = np.random.default_rng(0).permutation(list(itertools.combinations(range(400), 2)))
    with pytest.raises(IntractableError, match=r"10\^25 bytes"):  # All the edges would show 3**200 entries.
        pairwise(edges)


@pytest.mark.parametrize(("edges", "message"), [(ring(100), 400), (ring(100)[1:], 20)], ids=["ring", "chain"])
def test_the_budget_must_hold_the_messages_but_not_every_table(edges, message):
    assert pairwise(edges, 20, budget=16 * 100 * message).largest_table == 20 * message
    with pytest.raises(IntractableError):
        pairwise(edges, 20, budget=16 * 90 * message)
