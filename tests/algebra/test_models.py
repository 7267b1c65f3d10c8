"""Plated models and chains: totals, marginals, the argmax and draws, against enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from sumout import ImpossibleModelError, IntractableError, algebra
from sumout.algebra import Tensor, ops
from sumout.errors import MissingRuleError
from tests.algebra.reference import RINGS, assignments, log, weights

LOG, MAX = (ops.logaddexp, ops.add), (ops.max, ops.add)
SIZES = {"i": 2, "j": 2, "x": 2, "y": 2, "z": 3}
# Each factor's names. The plates are i and j.
PLATED = {
    "nested": ["z", "zxi", "xyij"],
    "side by side": ["zxi", "zyj", "zij"],
    "crossed": ["z", "zxi", "yj", "xyij"],
}


class Enumerated:
    """Every joint state of a plated model: one column for each copy of each variable."""

    def __init__(self, scopes, tables):
        self.scopes, self.tables = scopes, tables
        self.plates = {v: [p for p in "ij" if all(p in s for s in scopes if v in s)] for v in "xyz"}
        self.copies = [
            (v, at) for v, ps in self.plates.items() for at in assignments({p: SIZES[p] for p in ps})
        ]
        self.states = np.array(list(itertools.product(*(range(SIZES[v]) for v, _ in self.copies))))

    def scores(self, tables):
        total = 0
        for scope, table in zip(self.scopes, tables, strict=True):
            for at in assignments({p: SIZES[p] for p in scope if p in "ij"}):
                mine = {
                    v: self.states[:, n]
                    for n, (v, own) in enumerate(self.copies)
                    if own.items() <= at.items()
                }
                total = total + table[tuple((at | mine)[name] for name in scope)]
        return total

    def rows(self, states, *axes):
        columns = [states[v](**at).evaluate(*axes) for v, at in self.copies]
        return jnp.ravel_multi_index(columns, [SIZES[v] for v, _ in self.copies], mode="clip")

    def term(self, ring, tables):
        factors = [Tensor(table, tuple(scope)) for scope, table in zip(self.scopes, tables, strict=True)]
        return factors, algebra.sum_product(*ring, factors, set("xyzij"), set("ij"))


def assert_drawn_from(rows, scores):
    probabilities = np.exp(scores - logsumexp(scores))
    counts, expected = np.bincount(rows, minlength=len(scores)), len(rows) * probabilities
    assert not counts[probabilities == 0].any()
    often = expected >= 5
    counts, expected = (np.append(x[often], x[~often].sum()) for x in (counts, expected))
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("name", PLATED)
def test_plated_models(name):
    rng = np.random.default_rng(1)
    tables = [log(weights(rng, [SIZES[n] for n in scope], 0.1).round()) for scope in PLATED[name]]
    tables[-1] = tables[-1] + rng.integers(2, size=tables[-1].shape)  # Whole numbers, so there are ties.
    model = Enumerated(PLATED[name], tables)
    scores = model.scores(tables)

    @jax.jit
    def run(tables):
        factors, total = model.term(LOG, tables)
        shares = algebra.marginals(*LOG, total)
        draws = algebra.sample(*LOG, total, jax.random.key(0), {"draw": 20_000})
        best = algebra.argmax(*MAX, model.term(MAX, tables)[1])
        want = jax.grad(lambda t: jax.nn.logsumexp(model.scores(t)))(tables)
        return (
            total,
            [shares[f].evaluate(*f.names) for f in factors],
            want,
            model.rows(draws, "draw"),
            model.rows(best),
        )

    total, shares, want, draws, best = run(tables)
    np.testing.assert_allclose(total.evaluate(), logsumexp(scores))
    np.testing.assert_allclose(np.concatenate(shares, None), np.concatenate(want, None), atol=1e-12)
    assert scores[best] == scores.max()
    assert_drawn_from(draws, scores)


def test_plates_that_cross_beyond_the_budget():
    shapes = {("x", "i"): (2, 60), ("y", "j"): (2, 70), ("x", "y", "i", "j"): (2, 2, 60, 70)}
    factors = [Tensor(np.zeros(shape), names) for names, shape in shapes.items()]
    with pytest.raises(IntractableError, match=r"plates 'i', 'j' cross.*'x' lies in 'i'.*Tensor\(x=2, y=2"):
        algebra.sum_product(*LOG, factors, set("xyij"), set("ij"))


def test_a_plate_that_is_not_eliminated_stays():
    prior, data = np.array([0.25, 0.75]), np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    term = algebra.sum_product(ops.add, ops.mul, [Tensor(prior, "z"), Tensor(data, ("z", "i"))], "z", "i")
    np.testing.assert_allclose(term.evaluate("i"), prior @ data)


def hmm(sum_op, prod_op, init, trans, emit):
    factors = Tensor(init, "prev"), Tensor(trans, ("prev", "curr")), Tensor(emit, ("t", "curr"))
    chain = algebra.markov_product(sum_op, prod_op, prod_op(*factors[1:]), "t", {"prev": "curr"})
    return factors, prod_op(factors[0], chain).reduce(sum_op)


def path_of(states, *axes):
    first, rest = states["prev"](t=slice(1)), states["curr"]
    return algebra.cat("t", [first, rest]).evaluate("t", *axes)


@pytest.mark.parametrize("name", RINGS)
def test_chains_decode_in_every_semiring(name):
    ring, rng = RINGS[name], np.random.default_rng(3)
    init, trans, emit = (weights(rng, shape) for shape in [3, (3, 3), (4, 3)])
    paths = np.array(list(itertools.product(range(3), repeat=5)))
    scores = log(
        init[paths[:, 0]] * (trans[paths[:, :-1], paths[:, 1:]] * emit[range(4), paths[:, 1:]]).prod(1)
    )
    total = hmm(*ring[:2], *map(ring.encode, (init, trans, emit)))[1]
    if name in ("real", "log"):
        draws = path_of(algebra.sample(*ring[:2], total, jax.random.key(0), {"n": 20_000}), "n")
        assert_drawn_from(np.ravel_multi_index(draws, [3] * 5), scores)
    else:
        score = scores[np.ravel_multi_index(path_of(algebra.argmax(*ring[:2], total)), [3] * 5)]
        assert score > -np.inf if name == "boolean" else score == scores.max()


def test_a_long_chain_does_not_underflow():
    init, trans = log(np.array([1.0, 0.0])), log(np.array([[0.99, 0.01], [0.0, 1.0]]))
    emit = np.repeat([[-1.0, 0.0], [0.0, -1.0]], [800, 1600], 0)
    alpha = init
    for row in emit:
        alpha = logsumexp(alpha[:, None] + trans, 0) + row
    factors, total = hmm(*LOG, init, trans, emit)
    np.testing.assert_allclose(total.evaluate(), logsumexp(alpha))
    through = (factors[2] + algebra.adjoint(*LOG, total)[factors[2]]).reduce(ops.logaddexp, "curr")
    np.testing.assert_allclose(through.evaluate("t"), logsumexp(alpha))


def test_float32_marginals_of_a_long_chain():
    rng = np.random.default_rng(0)
    tables = [rng.normal(size=shape) - 5 for shape in [3, (3, 3), (20_000, 3)]]
    want = jax.grad(lambda emit: hmm(*LOG, *tables[:2], emit)[1].evaluate())(tables[2])
    with jax.enable_x64(False):
        factors, total = hmm(*LOG, *tables)
        found = algebra.marginals(*LOG, total)[factors[2]].evaluate("t", "curr")
    np.testing.assert_allclose(found, want, atol=1e-4)


def test_a_batch_of_factorial_chains():
    rng = np.random.default_rng(0)
    a, b, emit = rng.normal(size=(2, 2)), rng.normal(size=(3, 3)), rng.normal(size=(2, 40, 2, 3))
    trans = Tensor(a, ("a", "A")) + Tensor(b, ("b", "B")) + Tensor(emit, ("n", "t", "A", "B"))
    chain = algebra.markov_product(*LOG, trans, "t", {"a": "A", "b": "B"})
    steps = np.kron(np.exp(a), np.exp(b)) * np.exp(emit).reshape(2, 40, 1, 6)
    want = np.array([np.linalg.multi_dot(matrices) for matrices in steps])
    np.testing.assert_allclose(chain.evaluate(*"nabAB").reshape(2, 6, 6), np.log(want))
    np.testing.assert_allclose(
        chain.reduce(ops.logaddexp, set("abAB")).evaluate("n"), np.log(want.sum((1, 2)))
    )


@pytest.mark.parametrize("gap", [0, 900])
def test_an_open_chain_with_many_states(gap):
    tables = np.random.default_rng(0).normal(size=(2, 12, 12))
    tables[0, :, 1:] -= gap
    tables[1, 0] -= gap
    trans = Tensor(tables, ("t", "a", "b"))
    chain = algebra.markov_product(*LOG, trans, "t", {"a": "b"})
    np.testing.assert_allclose(chain.evaluate("a", "b"), logsumexp(tables[0, :, :, None] + tables[1], 1))
    found = algebra.adjoint(*LOG, chain(b="a").reduce(ops.logaddexp))[trans].evaluate("t", "b", "a")
    np.testing.assert_allclose(found, tables[::-1], atol=1e-10)


@pytest.mark.parametrize(("length", "states"), [(0, 2), (1, 2), (3, 1)])
def test_short_and_narrow_chains(length, states):
    (init, _, _), total = hmm(*LOG, np.zeros(states), np.zeros((states, states)), np.zeros((length, states)))
    value, adjoints = algebra.forward_backward(*LOG, total)
    np.testing.assert_allclose(np.exp(value.evaluate()), states ** (length + 1))
    np.testing.assert_allclose(np.exp(adjoints[init].evaluate("prev")), states**length)
    assert algebra.sample(*LOG, total, jax.random.key(0))["curr"].sizes == {"t": length}


def test_ties_in_a_loop_with_reused_names():
    differ, message, sums = Tensor([[0.0, 1.0], [1.0, 0.0]], ("old", "new")), Tensor([0.0, 0.0], "old"), []
    for _ in range(5):
        sums.append((message + differ).reduce(ops.max, "old"))
        message = sums[-1](new="old")
    root = message.reduce(ops.max)
    best = algebra.argmax(*MAX, root)
    path = [best["old", term].evaluate() for term in [*sums, root]]
    assert np.abs(np.diff(path)).sum() == 5
    with pytest.raises(KeyError, match="6 places"):
        best["old"]


def test_decoding_through_branches_and_indices():
    inner = Tensor([[1.0, 5.0], [7.0, 2.0], [0.0, 3.0]], ("k", "h")).reduce(ops.max, "h")
    other = Tensor([[0.0, 6.0], [1.0, 0.0]], ("g", "e")).reduce(ops.max, "e")
    grouped = algebra.scatter(ops.max, inner, "g", Tensor([1, 0, 1], "k"), 2)
    best = algebra.argmax(*MAX, algebra.cat("g", [ops.max(grouped + -2.0, other), inner(k="g")]))
    found = {name: best[name].evaluate("g").tolist() for name in best}
    assert found == {"e": [1, -1, -1, -1, -1], "k": [-1, 0, -1, -1, -1], "h": [-1, 1, 1, 0, 1]}


def test_a_sum_used_twice_has_no_single_state():
    inner = Tensor([[1.0, 5.0], [7.0, 2.0]], ("i", "h")).reduce(ops.max, "h")
    best = algebra.argmax(*MAX, (inner + inner).reduce(ops.max))
    assert {name: best[name].evaluate() for name in best} == {"i": 1}
    with pytest.raises(KeyError, match="several times"):
        best["h"]


def test_a_normaliser_counts_as_data():
    x = Tensor(np.log([1.0, 3.0]), "z")
    root = (x - x.reduce(ops.logaddexp)).reduce(ops.logaddexp)
    np.testing.assert_allclose(algebra.marginals(*LOG, root)[x].evaluate("z"), [0.25, 0.75])


def test_an_impossible_model_has_no_posterior():
    total = lambda values: Tensor(values, "z").reduce(ops.max)
    for ask in (algebra.argmax, algebra.marginals):
        with pytest.raises(ImpossibleModelError):
            ask(*MAX, total([-np.inf, -np.inf]))
    best = jax.vmap(lambda values: algebra.argmax(*MAX, total(values))["z"].evaluate())
    np.testing.assert_array_equal(best(log(np.array([[0.0, 0.0], [0.0, 1.0]]))), [-1, 1])


def test_a_leaf_inside_data_has_no_marginals():
    x = Tensor([1.0, 2.0], "z")
    root = (2 * x).reduce(ops.logaddexp)
    for targets in ([x], None):
        with pytest.raises(MissingRuleError, match="counts as data"):
            algebra.marginals(*LOG, root, targets=targets)[x]


def test_an_empty_position_has_no_share_in_max_mul():
    spread = algebra.scatter(ops.max, Tensor([1.0, 2.0], "i"), "g", Tensor([0, 2], "i"), 3)
    shares = algebra.marginals(ops.max, ops.mul, spread.reduce(ops.max))
    np.testing.assert_array_equal(shares[spread].evaluate("g"), [0.5, 0, 1])


@pytest.mark.parametrize("weight", [np.float32(-1e7), jnp.bfloat16(0)])
def test_draws_are_fair_at_low_precision(weight):
    total = Tensor(jnp.full(3, weight), "z").reduce(ops.logaddexp)
    draws = algebra.sample(*LOG, total, jax.random.key(0), {"n": 400_000})["z"].evaluate("n")
    assert_drawn_from(draws, np.zeros(3))


def test_states_leave_jit_as_a_dict():
    best = jax.jit(lambda x: algebra.argmax(*MAX, Tensor(x, "z").reduce(ops.max)))(np.array([0.0, 2.0, 1.0]))
    assert {name: state.evaluate() for name, state in best.items()} == {"z": 1}


def test_states_are_found_by_terms_that_a_contraction_bypasses():
    emit = Tensor([[0.0, 1.0], [1.0, 0.0]], ("t", "b"))
    chain = algebra.markov_product(*MAX, Tensor(np.zeros((2, 2)), ("a", "b")) + emit, "t", {"a": "b"})
    other = Tensor([0.0, 0.0, 1.0], "b").reduce(ops.max)
    root = (chain + other).reduce(ops.max)
    best = algebra.argmax(*MAX, root)
    assert best["b", chain].evaluate("t").tolist() == best["b", root].evaluate("t").tolist() == [1, 0]
    assert best["b", other].evaluate() == 2

    rows, columns = Tensor(np.arange(300.0), "i"), Tensor(np.arange(300.0), "j")
    inner = (rows + columns + Tensor([0.0, 1.0], "k")).reduce(ops.max, "k")
    assert algebra.argmax(*MAX, inner.reduce(ops.max))["k", inner].evaluate() == 1


def test_strict_promotion_modes_allow_mixed_factors():
    def run(init, trans, emit):
        factors, total = hmm(*LOG, init, trans, emit)
        draws = algebra.sample(*LOG, total, jax.random.key(0))
        return total.evaluate(), algebra.marginals(*LOG, total)[factors[0]], draws["curr"]

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = jax.eval_shape(run, np.zeros(2, int), np.zeros((2, 2), "float32"), np.zeros((3, 2)))
    assert [leaf.shape for leaf in jax.tree.leaves(found)] == [(), (2,), (3,)]
