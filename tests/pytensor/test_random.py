"""Draws against SciPy's distribution functions, and refusals against the Python backend."""

import itertools
import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor import random as ptr
from pytensor.tensor.random import basic
from scipy import special, stats

from sumout._ir import versions
from tests.pytensor.support import REFERENCE, compiled, explained, positive_definite

DRAWS = 40_000

# The Op, SciPy's distribution, and rows of parameters. All rows are drawn together, as one batch.
UNIVARIATE = {
    "uniform": (ptr.uniform, lambda a, b: stats.uniform(a, b - a), [(-1.5, 4)]),
    "triangular": (
        ptr.triangular,
        lambda a, c, b: stats.triang((c - a) / (b - a), a, b - a),
        [(0, 1, 4), (0, 0, 1)],
    ),
    "normal": (ptr.normal, stats.norm, [(1, 2)]),
    "halfnormal": (ptr.halfnormal, stats.halfnorm, [(1, 2)]),
    "lognormal": (ptr.lognormal, lambda m, s: stats.lognorm(s, scale=np.exp(m)), [(0.4, 0.7)]),
    "exponential": (ptr.exponential, lambda s: stats.expon(0, s), [(2.5,)]),
    "truncexpon": (ptr.truncexpon, stats.truncexpon, [(2, 1, 1.5), (1e-9, 0, 1)]),
    "weibull": (ptr.weibull, stats.weibull_min, [(1.7,), (0.1,)]),
    "pareto": (ptr.pareto, lambda b, s: stats.pareto(b, 0, s), [(3, 2)]),
    "gumbel": (ptr.gumbel, stats.gumbel_r, [(1, 2)]),
    "logistic": (ptr.logistic, stats.logistic, [(-1, 0.6)]),
    "laplace": (ptr.laplace, stats.laplace, [(1, 2)]),
    "cauchy": (ptr.cauchy, stats.cauchy, [(1, 0.5)]),
    "halfcauchy": (ptr.halfcauchy, stats.halfcauchy, [(1, 2)]),
    "gamma": (basic.GammaRV(), lambda a, s: stats.gamma(a, 0, s), [(0.02, 1), (1, 2), (2.5, 1), (1e14, 1)]),
    "invgamma": (ptr.invgamma, lambda a, s: stats.invgamma(a, 0, s), [(3, 2)]),
    "gengamma": (ptr.gengamma, lambda a, p, s: stats.gengamma(a / p, p, 0, s), [(3, 1.5, 2), (-1, -2, 1)]),
    "beta": (ptr.beta, stats.beta, [(0.7, 2.5), (0.02, 3), (1e6, 2e6)]),
    "t": (ptr.t, stats.t, [(4, 1, 2), (0.2, 0, 1), (np.inf, 0, 1)]),
    "wald": (ptr.wald, lambda m, s: stats.invgauss(m / s, 0, s), [(1.5, 3), (1e6, 1e-3)]),
    "vonmises": (ptr.vonmises, lambda m, k: stats.vonmises(k, m), [(0, 1e-12), (0, 0.3), (0, 5), (2, 1e9)]),
    "bernoulli": (ptr.bernoulli, stats.bernoulli, [(0.3,), (0,), (1,)]),
    "geometric": (ptr.geometric, stats.geom, [(0.3,), (1e-12,)]),
    "poisson": (ptr.poisson, stats.poisson, [(0,), (0.01,), (9.99,), (10,), (37.5,), (1e14,)]),
    "binomial": (
        ptr.binomial,
        stats.binom,
        [(0, 0.5), (5, 1), (19, 0.5), (20, 0.5), (99, 0.85), (10**12, 1e-12), (10**12, 0.3)],
    ),
    "negative_binomial": (ptr.negative_binomial, stats.nbinom, [(5, 0.4), (0.1, 0.01), (3, 1)]),
    "betabinom": (ptr.betabinom, stats.betabinom, [(12, 1.5, 3), (30, 0.01, 0.01)]),
    "hypergeometric": (
        ptr.hypergeometric,
        lambda good, bad, n: stats.hypergeom(good + bad, good, n),
        [(12, 8, 7), (1, 1, 1), (1, 900, 30), (5, 0, 2), (300, 500, 790), (3000, 5000, 2000)],
    ),
    "integers": (ptr.integers, stats.randint, [(-3, 8), (4, 5)]),
    "wide integers": (ptr.integers, stats.randint, [(-(2**61), 2**62), (0, 3)]),
}
COUNTS = {
    "binomial": [0],
    "betabinom": [0],
    "hypergeometric": [0, 1, 2],
    "integers": [0, 1],
    "wide integers": [0, 1],
}


def draw(op, *parameters, size=None, **options):
    rng = pytensor.shared(np.random.default_rng(0))
    return op(*parameters, size=size, rng=rng, return_next_rng=True, **options)[1]


def assert_follows(draws, distribution):
    """A Kolmogorov-Smirnov test. Spreading each atom over its jump makes it exact for counts too."""
    values, inverse = np.unique(draws, return_inverse=True)
    levels = distribution.cdf(values)[inverse]
    if draws.dtype.kind == "i":
        below = distribution.cdf(values - 1)[inverse]
        levels = below + np.random.default_rng(1).random(len(draws)) * (levels - below)
    assert stats.kstest(levels, "uniform").pvalue > 1e-4


@pytest.mark.parametrize("name", UNIVARIATE)
def test_distribution_and_refusals(name):
    op, reference, rows = UNIVARIATE[name]
    dtypes = ["int64" if i in COUNTS.get(name, []) else "float64" for i in range(len(rows[0]))]
    inputs = [pt.vector(dtype=dtype) for dtype in dtypes]
    function = compiled(inputs, draw(op, *inputs, size=(DRAWS // 8, len(rows))))
    columns = [np.array(column, dtype) for column, dtype in zip(zip(*rows, strict=True), dtypes, strict=True)]
    for draws, row in zip(function(*columns).T, rows, strict=True):
        assert_follows(draws, reference(*row))
    assert not explained(function).host_ops

    in_numpy = compiled(inputs, draw(op, *inputs, size=(1, len(rows))), REFERENCE)
    for position, dtype in enumerate(dtypes):
        for value in [-1, 0, 2] + ([np.nan, np.inf] if dtype == "float64" else []):
            arguments = [column.copy() for column in columns]
            arguments[position][0] = value
            assert outcome(function, arguments) == outcome(in_numpy, arguments), arguments


def outcome(function, arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            function(*arguments)
    except Exception as error:
        return type(error)
    return None


def test_few_draws_from_a_rejection_sampler():
    rng = pytensor.shared(np.random.default_rng(0))
    following, draws = ptr.beta(0.5, 2.0, size=100, rng=rng, return_next_rng=True)
    function = compiled([], draws, updates={rng: following})
    assert_follows(np.concatenate([function() for _ in range(100)]), stats.beta(0.5, 2))


@pytest.mark.parametrize("count", [3, 50])
def test_categorical(count):
    p = np.random.default_rng(0).dirichlet(np.ones(count), 2) * (np.arange(count) > 0)
    p /= p.sum(1, keepdims=True)
    single, batch = compiled(
        [], [draw(ptr.categorical, p[0], size=DRAWS), draw(ptr.categorical, p, size=(DRAWS, 2))]
    )()
    for draws, weights in [(single, p[0]), (batch[:, 1], p[1])]:
        assert draws.min() > 0
        assert_follows(draws, stats.rv_discrete(values=(range(count), weights)))


def test_dirichlet_and_multinomial_marginals():
    alpha, p = np.array([[0.5, 2, 4], [1e-4, 1e-4, 1e-4]]), np.array([0.2, 0.0, 0.8, 0.0])
    outputs = [
        draw(ptr.dirichlet, alpha, size=(DRAWS, 2)),
        draw(ptr.multinomial, [9, 500], p, size=(DRAWS, 2)),
    ]
    shares, counts = compiled([], outputs)()
    np.testing.assert_allclose(shares.sum(-1), 1)
    assert_follows(shares[:, 0, 0], stats.beta(0.5, 6))
    assert (counts.sum(-1) == [9, 500]).all() and not counts[..., 1::2].any()
    assert_follows(counts[:, 1, 2], stats.binom(500, 0.8))


@pytest.mark.parametrize("method", ["cholesky", "svd", "eigh"])
def test_multivariate_normal(method):
    cov, mean, direction = pt.dmatrix("cov"), np.arange(3.0), np.array([1.0, -2.0, 0.5])
    function, value = (
        compiled([cov], draw(ptr.multivariate_normal, mean, cov, size=DRAWS, method=method)),
        positive_definite(3),
    )
    assert_follows(
        function(value) @ direction, stats.norm(mean @ direction, np.sqrt(direction @ value @ direction))
    )
    if method == "cholesky":
        with pytest.raises(np.linalg.LinAlgError):
            function(-value)


def test_permutations_and_choices():
    p, n = np.array([0.6, 0.3, 0.1, 0.0]), pt.lscalar("n")
    without_replacement = basic.ChoiceWithoutReplacement(signature="(a),(a),(1)->(s0)", dtype="int64")
    outputs = [draw(ptr.permutation, np.arange(3), size=DRAWS), draw(ptr.permutation, n)]
    outputs += [draw(without_replacement, np.arange(4), p, [2], size=DRAWS)]
    orders, numbers, pairs = compiled([n], outputs)(5)
    assert stats.chisquare(np.unique(orders, axis=0, return_counts=True)[1]).pvalue > 1e-4
    assert sorted(numbers) == list(range(5))
    expected = [p[i] * p[j] / (1 - p[i]) * DRAWS for i, j in itertools.permutations(range(3), 2)]
    assert stats.chisquare(np.unique(pairs, axis=0, return_counts=True)[1], expected).pvalue > 1e-4


def test_shapes_and_dtypes():
    loc, n = pt.dvector("loc"), pt.lscalar("n")
    outputs = [
        draw(ptr.normal, loc, np.ones((2, 1)), dtype="float32"),
        draw(ptr.poisson, loc, size=(n, 3), dtype="int16"),
    ]
    function = compiled([loc, n], outputs)
    assert [(x.shape, x.dtype) for x in function(np.ones(3), 0)] == [((2, 3), "float32"), ((0, 3), "int16")]
    for arguments in [(np.ones(2), 1), (np.ones(3), -1)]:
        with pytest.raises(ValueError):
            function(*arguments)


def test_the_quantile_of_a_log_probability_for_older_jax():
    log_p = -np.concatenate([np.logspace(-20, 12, 200), [0, 79.9, 80.1, np.inf]])
    np.testing.assert_allclose(versions._ndtri_exp(log_p), special.ndtri_exp(log_p), rtol=1e-11)
