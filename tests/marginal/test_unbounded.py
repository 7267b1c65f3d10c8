"""Sums over unbounded variables, against closed forms and sums far beyond any mass."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import binom, norm, poisson
from scipy import special, stats

import sumout

pytestmark = pytest.mark.filterwarnings("error::sumout.RangeWarning")

SEEN = np.array([0, 3, 7])


def thinned(n, rate, p):
    return (poisson.logpmf(n, rate) + binom.logpmf(SEEN, n, p)).sum()


def closed_form(rate, p):
    return poisson.logpmf(SEEN, rate * p).sum()


def marginal(**options):
    return sumout.marginalize(thinned, sumout.Unbounded(3, guess=range(32)), **options)


@pytest.mark.parametrize("executor", ["native", "xla"])
def test_a_compiled_gradient_is_exact_beyond_its_range(executor):
    function = jax.jit(jax.vmap(jax.value_and_grad(marginal(executor=executor), (0, 1))))
    points = np.array([4.0, 25.0]), np.array([0.5, 0.3])
    wanted = jax.vmap(jax.value_and_grad(closed_form, (0, 1)))(*points)
    np.testing.assert_allclose(jax.tree.leaves(function(*points)), jax.tree.leaves(wanted), rtol=1e-9)


def test_queries_widen_where_the_arguments_have_values():
    m = marginal()
    np.testing.assert_allclose(m(300.0, 0.1), closed_form(300.0, 0.1), atol=1e-9)
    probabilities = m.marginals(300.0, 0.1)
    values = np.arange(probabilities.shape[-1])
    np.testing.assert_allclose(probabilities, stats.poisson.pmf(values - SEEN[:, None], 270), atol=1e-11)
    assert m.support(300.0, 0.1).size == len(values)
    second = jax.grad(jax.grad(m))(300.0, 0.1)
    np.testing.assert_allclose(second, jax.grad(jax.grad(closed_form))(300.0, 0.1), rtol=1e-6)
    assert "n 0 to" in str(m.explain(300.0, 0.1))


@pytest.mark.parametrize(
    "query", [lambda m: m.mode, lambda m: jax.grad(jax.grad(m))], ids=["mode", "hessian"]
)
def test_other_compiled_results_warn_and_name_a_support_that_serves(query):
    function = jax.jit(query(marginal()))
    jax.block_until_ready(function(4.0, 0.5))
    with pytest.warns(sumout.RangeWarning, match=r"`n` from 0 to 31") as caught:
        jax.block_until_ready(function(60.0, 0.5))
        jax.effects_barrier()
    assert int(re.search(r"Discrete\((\d+)", str(caught[0].message))[1]) > 90


def test_the_memory_budget_ends_the_search():
    m = marginal(memory_budget=2**14)
    with pytest.warns(sumout.RangeWarning, match="`n`.*support"):
        jax.jit(m)(1e7, 1e-6).block_until_ready()
    with pytest.raises(sumout.IntractableError, match=r"`n` has no usable end within the memory budget"):
        m(1e7, 1e-6)


def test_a_range_in_which_no_state_is_possible():
    m = sumout.marginalize(
        lambda n, rate: poisson.logpmf(n, rate) + binom.logpmf(40, n, 0.9), sumout.Unbounded(guess=range(8))
    )
    np.testing.assert_allclose(jax.jit(m)(9.0), stats.poisson.logpmf(40, 8.1), atol=1e-9)
    np.testing.assert_allclose(m(9.0), stats.poisson.logpmf(40, 8.1), atol=1e-9)


@pytest.mark.parametrize("with_label", [False, True])
def test_one_element_with_a_second_mode_far_beyond_the_cut(with_label):
    """At the cut it is below the smallest float, and the other element falls."""
    rates = np.array([6.0, 900.0])

    def logp(z, p):
        if with_label:
            prior = np.log(0.5) + poisson.logpmf(z["n"], z["present"] * rates)
        else:
            prior = np.log(0.5) + jnp.logaddexp(
                jnp.where(z["n"] == 0, 0, -np.inf), poisson.logpmf(z["n"], rates)
            )
        return (prior + z["n"] * jnp.log1p(-p)).sum()

    support = {"n": sumout.Unbounded(2, guess=range(80))} | (
        {"present": sumout.Discrete(2, 2)} if with_label else {}
    )
    wanted = np.log(0.5 + 0.5 * np.exp(-rates * 1e-3)).sum()
    np.testing.assert_allclose(sumout.marginalize(logp, support)(1e-3), wanted, atol=1e-9)


def two_modes(n, far):
    prior = jnp.logaddexp(poisson.logpmf(n, 2.0), poisson.logpmf(n, far)) + np.log(0.5)
    return (prior + binom.logpmf(1, n, 1 / far)).sum()


def test_a_second_mode_beyond_a_valley():
    m = sumout.marginalize(two_modes, sumout.Unbounded(guess=range(24)))
    np.testing.assert_allclose(m(900.0), np.log(stats.poisson.pmf(1, [2 / 900, 1]).mean()), atol=1e-9)


@pytest.mark.parametrize(
    "nothing",
    [
        lambda n: 0.0 * (n**2 + n * n + 2 * abs(n - 3) + 2 * (n > 0)),
        lambda n: 0 * jnp.log(3000.0 - n),
        lambda n: jnp.zeros(3000)[n],
        lambda n: 0.0 * jax.lax.scan(lambda c, i: (c + 2 * i, None), 0, jnp.arange(3))[0],
    ],
)
def test_a_second_mode_is_seen_though_far_values_could_go_wrong(nothing):
    m = sumout.marginalize(lambda n, far: two_modes(n, far) + nothing(n), sumout.Unbounded(guess=range(24)))
    np.testing.assert_allclose(m(900.0), np.log(stats.poisson.pmf(1, [2 / 900, 1]).mean()), atol=1e-9)


def test_a_table_that_ends_before_the_far_values_is_no_mode():
    factorials = jnp.asarray(special.gammaln(np.arange(1000) + 1))
    m = sumout.marginalize(
        lambda n, r: n * jnp.log(r) - factorials[n], sumout.Unbounded(), memory_budget=2**24
    )
    np.testing.assert_allclose(m(5.0), 5)


def test_a_nan_at_far_values_alone_does_not_trip_debug_nans():
    m = sumout.marginalize(lambda n, r: jnp.log(r**n / jax.scipy.special.factorial(n)), sumout.Unbounded())
    with jax.debug_nans(True):
        np.testing.assert_allclose(m(5.0), 5)


def test_far_values_are_left_out_where_only_shared_work_fits():
    y, n = np.random.default_rng(0).integers(0, 2, (500, 2)), np.arange(60)

    def logp(n, r):
        prior = poisson.logpmf(n[:, 0], r) + poisson.logpmf(n[:, 1], 1 + n[:, 0] / 2)
        return prior.sum() + binom.logpmf(y, n, 0.5).sum()

    prior = stats.poisson.pmf(n, 3)[:, None] * stats.poisson.pmf(n, 1 + n[:, None] / 2)
    seen = stats.binom.pmf([[0], [1]], n, 0.5)
    wanted = np.log(seen @ prior @ seen.T)[*y.T].sum()
    np.testing.assert_allclose(sumout.marginalize(logp, sumout.Unbounded((500, 2)))(3.0), wanted)


def test_a_second_mode_beyond_the_budget():
    m = sumout.marginalize(two_modes, sumout.Unbounded(guess=range(24)), memory_budget=2**14)
    with pytest.raises(sumout.IntractableError, match="`n` has no usable end"):
        m(20_000.0)


def test_an_integer_that_overflows_far_out_is_no_mode():
    m = sumout.marginalize(lambda n, a: -a * n.astype(np.int32) ** 3, sumout.Unbounded())
    np.testing.assert_allclose(m(0.01), special.logsumexp(-0.01 * np.arange(99) ** 3))


def test_both_ends_follow_the_posterior():
    m = sumout.marginalize(lambda k, mean: norm.logpdf(k, mean, 30.0).sum(), sumout.Unbounded(2, low=None))
    np.testing.assert_allclose(m(-20_000.0), 0, atol=1e-9)
    window = m.support(-20_000.0)
    assert window.size < 2000
    np.testing.assert_allclose(m.marginals(-20_000.0) @ (window.low + np.arange(window.size)), -20_000)
    np.testing.assert_allclose(jax.jit(m)(window.low + 10.0), 0, atol=1e-9)


def test_a_tail_that_falls_slowly():
    m = sumout.marginalize(lambda k, a: -a * jnp.log(k), sumout.Unbounded(low=1))
    np.testing.assert_allclose(m(4.0), np.log(special.zeta(4)), atol=1e-9)


@pytest.mark.parametrize(("step", "rate"), [(10, 20.0), (7, 3.0), (25, 8.0)])
def test_values_with_gaps(step, rate):
    def logp(n, rate):
        return jnp.where(n % step == 0, poisson.logpmf(n // step, rate), -jnp.inf)

    np.testing.assert_allclose(sumout.marginalize(logp, sumout.Unbounded())(rate), 0, atol=1e-9)


def test_a_spike_at_zero_that_earlier_data_ruled_out():
    def logp(n, y):
        prior = jnp.logaddexp(jnp.log(0.4 * (n == 0)), np.log(0.6) + poisson.logpmf(n, 900.0))
        return (prior + binom.logpmf(y, n, 0.1)).sum()

    m, y = sumout.marginalize(logp, sumout.Unbounded(40, guess=range(4000))), np.arange(70.0, 110)
    assert m.support(y).low > 0
    y[0] = 0
    np.testing.assert_allclose(m(y), np.log(0.4 * (y == 0) + 0.6 * stats.poisson.pmf(y, 90)).sum())


def test_a_mean_that_lies_far_out_in_the_tail():
    m = sumout.marginalize(poisson.logpmf, sumout.Unbounded())
    np.testing.assert_allclose(m.expectation(lambda n: 4.0**n, 40.0), np.exp(120), rtol=1e-9)


def test_counts_whose_rate_reads_counts():
    y, k = np.array([20.0, 41.0, 70.0]), np.arange(400)

    def logp(n, growth):
        rates = jnp.append(20.0, growth * n[:-1] + 1)
        return (poisson.logpmf(n, rates) + norm.logpdf(y, n, 5.0)).sum()

    belief, move = stats.poisson.pmf(k, 20), stats.poisson.pmf(k, 1.8 * k[:, None] + 1)
    for fit in stats.norm.pdf(y[:, None], k, 5):
        total = belief @ fit
        belief = belief * fit @ move
    m = sumout.marginalize(logp, sumout.Unbounded(3, guess=range(40)))
    np.testing.assert_allclose(m(1.8), np.log(total), atol=1e-9)


def test_a_closed_over_parameter_and_a_pickle():
    def total(rate):
        return sumout.marginalize(lambda n: thinned(n, rate, 0.2), sumout.Unbounded(3, guess=range(48)))()

    np.testing.assert_allclose(jax.jit(jax.grad(total))(30.0), jax.grad(closed_form)(30.0, 0.2), rtol=1e-8)
    m = pickle.loads(pickle.dumps(sumout.marginalize(np.negative, sumout.Unbounded())))
    assert m._density.leaves == {0: sumout.Unbounded()}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"low": 3, "high": 2}, ValueError),
        ({"low": 0.5}, TypeError),
        ({"guess": 50}, TypeError),
        ({"guess": range(-1, 9)}, ValueError),
        ({"guess": range(0)}, ValueError),
    ],
)
def test_bad_declarations(options, error):
    with pytest.raises(error, match=r"`low`|`guess`"):
        sumout.Unbounded(**options)
