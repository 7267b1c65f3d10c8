"""Expectations, entropy, the likeliest states and filtering, against brute force."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson
from scipy import stats
from scipy.special import logsumexp, softmax

import sumout
from sumout import Discrete
from tests.support.brute import all_states

RNG = np.random.default_rng(0)
Y, PAIR = RNG.normal(size=(3, 6)), jnp.asarray(RNG.normal(size=(3, 3)))
MOVE = jnp.log(jnp.array([[0.7, 0.3, 0.0], [0.1, 0.6, 0.3], [0.25, 0.15, 0.6]]))
PARENT = np.array([0, 0, 1, 0, 2])

# Each model gives arrays of terms, with the time of the latest variable that each reads.


def chain(z, a):
    steps = np.arange(len(z))
    return [(MOVE[z[:-1], z[1:]], steps[1:]), (norm.logpdf(Y[0, : len(z)], a * z), steps)]


def unnormalised_second_order(z, a):
    return [*chain(z, a)[1:], (PAIR[z[:-2], z[2:]] * z[1:-1], np.arange(2, 6))]


def tree(z, a):
    return [*chain(z, a)[1:], (MOVE[z[PARENT], z[1:]], np.arange(1, 6))]


def mixture_with_label(z, a):
    return [(norm.logpdf(Y[0], a * z["x"] + z["label"]), np.arange(6)), (0.3 * z["label"], 0)]


def series_with_labels(z, a):
    x, label, steps = z["x"], z["label"][:, None], np.arange(3)
    return [(PAIR[x[:, :-1], x[:, 1:]] * label, steps[1:]), (norm.logpdf(Y[:2, :3], a * x), steps)]


def factorial(z, a):
    steps, pairs = np.arange(3), [PAIR[x[:-1] % 3, x[1:] % 3] for x in z]
    return [(norm.logpdf(Y[0, :3], a * z[0] - z[1] + z[2]), steps), *((x, steps[1:]) for x in pairs)]


def loop(z, a):
    terms = [(a * z[0], 0)]
    for t in range(1, 4):
        terms += [(poisson.logpmf(z[t], a + z[t - 1]), t), (norm.logpdf(Y[0, t], z[t]), t)]
    return terms


def normalised_in_place(z, a):
    logits = a * PAIR
    return [(logits[z[:-1], z[1:]] - jax.nn.logsumexp(logits, 1)[z[:-1]], np.arange(1, 6)), chain(z, a)[1]]


def increments(z, a):
    return [(jnp.where(z[1:] >= z[:-1], -a * (z[1:] - z[:-1]), -jnp.inf), np.arange(1, 6)), chain(z, a)[1]]


def running_total(z, a):
    return [(norm.logpdf(Y[1], a * jnp.cumsum(z)), np.arange(6)), (-0.2 * (z.sum() - 4) ** 2, 5)]


def running_mean(z, a):
    return [(norm.logpdf(Y[1], jnp.cumsum(a * z - 0.3) + jax.lax.cummax(a * z)), np.arange(6))]


MODELS = {
    chain: (Discrete(3, 6), 0),
    unnormalised_second_order: (Discrete(3, 6), -1),
    tree: (Discrete(3, 6), 0),
    mixture_with_label: ({"x": Discrete(2, 6, low=-1), "label": Discrete(3)}, 0),
    series_with_labels: ({"x": Discrete(3, (2, 3)), "label": Discrete(2, 2, low=1)}, 1),
    factorial: ([Discrete(2, 3), Discrete(3, 3), Discrete(1, 3, low=4)], 0),
    loop: (Discrete(3, 4), 0),
    normalised_in_place: (Discrete(3, 6), 0),
    increments: (Discrete(3, 6), 0),
    running_mean: (Discrete(2, 6), 0),
    running_total: (Discrete(3, 6), 0),
}


def summed(model, support=None, **options):
    def logp(z, a):
        return sum(terms.sum() for terms, _ in model(z, a))

    return sumout.marginalize(logp, support or MODELS[model][0], **options)


@functools.cache
def in_every_state(model):
    return jax.jit(jax.vmap(model, (0, None)))


def enumerated(model, a=0.8, until=np.inf):
    """Every joint state, and its log probability given the terms so far."""
    states = all_states(MODELS[model][0])
    pairs = jax.tree.map(np.asarray, in_every_state(model)(states, a))
    scores = sum(np.where(t[0] <= until, x, 0).reshape(len(x), -1).sum(1) for x, t in pairs)
    return states, scores - logsumexp(scores)


def mean(f, states, scores):
    possible = scores > -np.inf
    values = jax.jit(jax.vmap(f))(jax.tree.map(lambda x: x[possible], states))
    return jax.tree.map(lambda x: np.tensordot(np.exp(scores[possible]), x, 1), values)


def assert_close(got, want, tolerance=1e-10):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(x, y, atol=tolerance, rtol=tolerance)


def forward(y, a):
    belief, beliefs = np.ones(3), []
    for value in y:
        beliefs.append(softmax(np.log(belief) + stats.norm.logpdf(value, a * np.arange(3))))
        belief = beliefs[-1] @ np.exp(MOVE)
    return np.array(beliefs)


def assert_filtered(model, **options):
    support, axis = MODELS[model]
    found = summed(model, **options).filtered(axis, 0.8)
    for until in range(6):
        states, scores = enumerated(model, until=until)
        for kind, z, got in zip(*map(jax.tree.leaves, (support, states, found)), strict=True):
            want = np.tensordot(np.exp(scores), z[..., None] == kind.low + np.arange(kind.size), 1)
            if len(kind.shape) <= max(axis, 0):
                assert until < 5 or np.allclose(got, want, atol=1e-10)
            elif until < kind.shape[axis]:
                assert_close(*(np.asarray(x).take(until, axis % len(kind.shape)) for x in (got, want)))


@pytest.mark.parametrize("model", MODELS)
def test_filtered(model):
    assert_filtered(model)


@pytest.mark.parametrize("model", [chain, tree, mixture_with_label, factorial])
def test_entropy_and_top_k(model):
    m, (states, scores) = summed(model), enumerated(model)
    assert_close(m.entropy(0.8), stats.entropy(np.exp(scores)))
    best = np.argsort(-scores)[:40]
    assert_close(m.top_k(40, 0.8), (jax.tree.map(lambda x: x[best], states), scores[best]))


def test_queries_with_hidden_variables_on_the_other_executor(always_hiding):
    m, (states, scores) = summed(running_total, executor="xla"), enumerated(running_total)
    assert len(m._density.analysis((0.8,), {}).whole.executor.tree.variables) > 6
    assert_filtered(running_total, executor="xla")
    assert_close(m.entropy(0.8), stats.entropy(np.exp(scores)))
    best = np.argsort(-scores)[:5]
    assert_close(m.top_k(5, 0.8), (states[best], scores[best]))
    assert_close(m.expectation(lambda z: z[1:] * z[:-1], 0.8), mean(lambda z: z[1:] * z[:-1], states, scores))


def test_top_k_with_ties_and_too_few_states():
    m = sumout.marginalize(lambda z: jnp.where((z[1:] > z[:-1]).all(), 0, -jnp.inf), Discrete(4, 3, low=1))
    states, scores = m.top_k(6)
    assert sorted(states[:4].tolist()) == [[1, 2, 3], [1, 2, 4], [1, 3, 4], [2, 3, 4]]
    assert_close(scores, np.array([*[-np.log(4)] * 4, -np.inf, -np.inf]))
    assert not states[4:].any()


def test_filtering_keeps_apart_the_terms_of_a_weighted_total():
    def spins(z, a):
        return a * ((2 * z[1:] - 1) * (2 * z[:-1] - 1)).sum() + (Y[0, :4] * z).sum()

    def logp(z, a):
        total = Y[0, 0] * z[0]
        for t in range(1, 4):
            total -= -a * (2 * z[t] - 1) * (2 * z[t - 1] - 1)
            total += Y[0, t] * z[t]
        return total

    belief, want = np.ones(2), []
    for y in Y[0, :4]:
        want.append(softmax(np.log(belief) + y * np.arange(2)))
        belief = want[-1] @ np.exp(0.8 * (2 * np.eye(2) - 1))
    for density in (spins, logp):
        assert_close(sumout.marginalize(density, Discrete(2, 4)).filtered(0, 0.8), np.array(want))


def test_filtering_a_total_that_a_short_loop_carries():
    def logp(z, a):
        def step(carry, x):
            return (x[0], carry[1] + MOVE[carry[0], x[0]] * x[2] + norm.logpdf(x[1], a * x[0])), None

        return jax.lax.scan(step, (1, 0.0), (z, Y[0, :2], np.arange(2)))[0][1]

    assert_close(sumout.marginalize(logp, Discrete(3, 2)).filtered(0, 0.8)[0], forward(Y[0], 0.8)[0])


def test_chains_with_patterns():
    y = np.arange(90) / 2 + RNG.normal(size=90)

    def logp(z, stay):
        moves = jnp.log(jnp.where(z[1:] == z[:-1], stay, (z[1:] == z[:-1] + 1) * (1 - stay)))
        return moves.sum() + norm.logpdf(y, z, 3).sum()

    m, stay = sumout.marginalize(logp, Discrete(100, 90)), RNG.uniform(0.3, 0.7, 89)
    assert m._density.analysis((stay,), {}).whole.executor.tree.sparsity.terms
    belief, want = np.ones(100), []
    for value, chance in zip(y, [*stay, 0], strict=True):
        want.append((joint := belief * stats.norm.pdf(value, np.arange(100), 3)) / joint.sum())
        belief = chance * want[-1] + (1 - chance) * np.append(0, want[-1][:-1])
    assert_close(m.filtered(0, stay), np.array(want))
    states, scores = m.top_k(2, stay)
    moved = states[0] + np.concatenate([np.eye(90, dtype=int), -np.eye(90, dtype=int)])
    values = jax.vmap(logp, (0, None))(np.concatenate([states, moved[moved.min(1) >= 0]]), stay) - m(stay)
    assert_close(scores, values[:2])
    assert (states[0] != states[1]).any() and scores[0] >= scores[1] >= values[2:].max() - 1e-9


def test_expectation_over_change_points_that_were_replaced():
    t, y = np.arange(40)[:, None], RNG.normal(size=40)

    def logp(cut, a):
        return jnp.where(cut[0] < cut[1], norm.logpdf(y, a * (t >= cut).sum(1)).sum(), -jnp.inf)

    def f(cut):
        return (t >= cut).sum(1) == 1, cut[1] - cut[0]

    m, states = sumout.marginalize(logp, Discrete(40, 2)), all_states(Discrete(40, 2))
    assert m._density.analysis((0.3,), {}).readouts
    scores = jax.vmap(logp, (0, None))(states, 0.3)
    assert_close(m.expectation(f, 0.3), mean(f, states, np.asarray(scores) - logsumexp(scores)))


def test_expectation():
    def f(z):
        one = jax.nn.one_hot(z, 3)
        return {
            "pairs": one[:-1, :, None] * one[1:, None],
            "counts": (one[:-1].T @ one[1:], jnp.zeros((3, 3)).at[z[:-1], z[1:]].add(1)),
            "sums": [
                jnp.cumsum(z),
                z[0] * z[1:].sum(),
                jnp.where(z[0] > 0, (z - 1).sum(), 2),
                (z * Y).mean(1),
            ],
            "wide": (z[0] == z[-1], (z > 0).all(), z[:, None] == z, z.max()),
            "log density": (MOVE[z[:-1], z[1:]].sum(), (z[0] + 1) * MOVE[z[:-1], z[1:]].sum()),
            "infinite": (jnp.log(z[:2] * 1.0).sum(), jnp.where((z < 2).all(), z.sum(), -jnp.inf)),
            "constant": (2, np.zeros((0, 2)), jnp.concatenate([z[:2], jnp.array([7])])),
        }

    assert_close(summed(chain).expectation(f, 0.8), mean(f, *enumerated(chain)))


def test_expectation_over_arrays_of_several_sizes():
    def f(z):
        both = jnp.concatenate(z)
        return both, both[1:] * both[:-1]

    assert_close(summed(factorial).expectation(f, 0.8), mean(f, *enumerated(factorial)))


def test_expectation_of_pairs_that_no_tree_could_hold():
    y = RNG.normal(size=40)
    m = sumout.marginalize(lambda z, a: norm.logpdf(y, a * z).sum(), Discrete(3, 40))
    p = softmax(stats.norm.logpdf(y[:, None], np.arange(3)), 1)
    assert_close(m.expectation(lambda z: z[:, None] == z, 1.0), np.where(np.eye(40), 1, p @ p.T))


def test_under_jit_vmap_and_grad():
    m, values = summed(chain), np.array([0.8, -0.5])

    def ask(a):
        weighted = m.expectation(lambda z: a * MOVE[z[:-1], z[1:]].sum() + (a * z[0]) ** 2, a)
        return weighted, m.entropy(a), m.top_k(2, a)[1][1], m.filtered(0, a)[3, 1]

    def brute(a):
        states, scores = enumerated(chain, a)
        weighted = mean(lambda z: a * MOVE[z[:-1], z[1:]].sum() + (a * z[0]) ** 2, states, scores)
        return np.array(
            [weighted, stats.entropy(np.exp(scores)), np.sort(scores)[-2], forward(Y[0], a)[3, 1]]
        )

    assert_close(np.stack(jax.jit(jax.vmap(ask))(values), 1), np.stack([brute(a) for a in values]))
    slopes = jax.jit(jax.jacrev(lambda a: jnp.stack(ask(a))))(0.8)
    assert_close(slopes, (brute(0.8 + 1e-6) - brute(0.8 - 1e-6)) / 2e-6, 1e-6)


def test_long_filters_in_float32(float32):
    y = RNG.normal(size=3000)
    y[100] = 14  # The scaled sweep underflows here.

    def logp(z, a):
        moves = jnp.asarray(MOVE, float)[z["x"][:-1], z["x"][1:]].sum()
        return moves + norm.logpdf(y, a * z["x"]).sum() + norm.logpdf(y, 0.01 * z["label"] + z["w"]).sum()

    m = sumout.marginalize(logp, {"x": Discrete(3, 3000), "w": Discrete(2, 3000), "label": Discrete(2)})
    found = m.filtered(0, 3.0)
    assert found["x"].dtype == np.float32
    assert_close(found["x"], forward(y, 3.0), 1e-4)
    joint = stats.norm.logpdf(y[:, None, None], 0.01 * np.arange(2)[:, None] + np.arange(2))
    past = np.cumsum(logsumexp(joint, 2), 0) - logsumexp(joint, 2)
    assert_close(found["w"], softmax(logsumexp(joint + past[..., None], 1), 1), 1e-4)


def test_no_variables_and_no_posterior():
    empty = sumout.marginalize(lambda z, a: a + z.sum(), Discrete(3, 0))
    assert empty.entropy(1.0) == 0 and empty.filtered(0, 1.0).shape == (0, 3)
    assert_close(empty.top_k(2, 1.0), (np.zeros((2, 0)), np.array([0, -np.inf])))
    m = sumout.marginalize(lambda z, a: jnp.log(a * z).sum(), Discrete(2, 2))
    for query in (
        m.entropy,
        lambda a: m.top_k(2, a)[1],
        lambda a: m.filtered(0, a),
        lambda a: m.expectation(abs, a),
    ):
        with pytest.raises(sumout.ImpossibleModelError):
            query(0.0)
        assert np.isnan(jax.jit(query)(0.0)).all()


def test_bad_arguments():
    m = summed(chain)
    with pytest.raises(ValueError, match="at least 1"):
        m.top_k(0, 0.8)
    with pytest.raises(TypeError, match="concrete integer"):
        m.top_k(2.0, 0.8)
    with pytest.raises(sumout.IntractableError, match="Ask for fewer"):
        m.top_k(10**9, 0.8)
    with pytest.raises(ValueError, match="has the axis 1"):
        m.filtered(1, 0.8)
    with pytest.raises(TypeError, match="takes a function"):
        m.expectation(0.8)
    with pytest.raises(TypeError, match="real numbers"):
        m.expectation(lambda z: 1j * z, 0.8)
