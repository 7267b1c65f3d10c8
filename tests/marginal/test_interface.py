"""`marginalize` as a function: transforms, caching, forms of input and bad input."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy.special import logsumexp

import sumout
from sumout import Discrete, marginalize
from tests.support.brute import all_states, assert_exact

Y = np.array([0.3, -1.2, 2.0, 0.7, 1.1])
MU = np.array([-1.0, 0.5, 2.0])


def chain(z, mu, y=Y):
    return -jnp.abs(jnp.diff(z)).sum() + norm.logpdf(y, mu[z]).sum()


def grouped(z, mu, item):
    return norm.logpdf(Y, mu[z[item]]).sum()


def by_brute_force(logp, support, *args):
    return jax.nn.logsumexp(jax.vmap(lambda z: logp(z, *map(jnp.asarray, args)))(all_states(support)))


def test_any_pytree_of_supports():
    support = {
        "a": [Discrete(3, (2, 1), low=-1), Discrete(1, 2, low=4)],
        "b": (Discrete(2), Discrete(5, (0, 3))),
    }

    def logp(z, mu):
        (a, one), (b, empty) = z["a"], z["b"]
        return jnp.sin(mu[a[:, 0]] * one + b).sum() + mu[empty].sum()

    marginal = assert_exact(logp, support, MU, posterior=True)
    draws = marginal.sample(jax.random.PRNGKey(0), MU, sample_shape=(4, 0))
    assert [z.shape for z in jax.tree.leaves(draws)] == [(4, 0, 2, 1), (4, 0, 2), (4, 0), (4, 0, 0, 3)]


@pytest.mark.parametrize("support", [{}, Discrete(3, 0), Discrete(1), Discrete(3, 4)])
def test_variables_that_nothing_reads_count_their_states(support):
    states = np.prod([d.size ** np.prod(d.shape) for d in jax.tree.leaves(support)])
    value, slope = jax.value_and_grad(marginalize(lambda z, a: a**2, support))(3.0)
    np.testing.assert_allclose([value, slope], [9 + np.log(states), 6])


def test_forward_mode_and_hessians():
    marginal = marginalize(chain, Discrete(3, 5))
    reference = lambda mu: by_brute_force(chain, Discrete(3, 5), mu)
    for transform in (jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))):
        np.testing.assert_allclose(jax.jit(transform(marginal))(MU), jax.jit(transform(reference))(MU))


def test_draws_are_joint():
    marginal, states = marginalize(chain, Discrete(3, 3, low=0)), all_states(Discrete(3, 3))
    draws = np.asarray(marginal.sample(jax.random.key(0), MU, y=Y[:3], sample_shape=20_000))
    scores = np.array([chain(z, MU, Y[:3]) for z in states])
    seen = np.bincount(draws @ [9, 3, 1], minlength=27) / len(draws)
    np.testing.assert_allclose(seen, np.exp(scores - logsumexp(scores)), atol=0.012)


def test_posterior_under_jit_and_vmap():
    marginal, batch = marginalize(chain, Discrete(3, 5)), np.stack([MU, -MU])
    keys = jax.random.split(jax.random.key(0))
    each = lambda key, mu: (marginal.marginals(mu), marginal.mode(mu), marginal.sample(key, mu))
    together = jax.jit(jax.vmap(each))(keys, batch)
    for got, want in zip(together, each(keys[1], batch[1]), strict=True):
        np.testing.assert_allclose(got[1], want)


def test_analysis_is_repeated_only_for_new_data():
    traces = []

    def logp(z, mu, item):
        traces.append(item.tolist())
        return grouped(z, mu, item)

    marginal, item = marginalize(logp, Discrete(3, 2)), np.array([0, 0, 1, 1, 1])
    first = marginal(MU, item)
    jax.jit(jax.grad(lambda mu: marginal(mu, item)))(2 * MU), marginal.mode(MU, item.copy())
    assert len(traces) == 1
    item[2] = 0
    np.testing.assert_allclose(marginal(MU, item), by_brute_force(grouped, Discrete(3, 2), MU, item))
    assert marginal(MU, np.array([0, 0, 1, 1, 1])) == first
    assert len(traces) == 2


def test_closed_over_data_are_read_once():
    y = Y.copy()
    marginal = marginalize(lambda z, mu: chain(z, mu, y), Discrete(3, 5))
    marginal(MU)
    y += 1
    np.testing.assert_allclose(jax.grad(marginal)(MU), jax.grad(marginalize(chain, Discrete(3, 5)))(MU))


def test_closing_over_a_tracer():
    def through_closure(mu):
        return marginalize(lambda z: chain(z, mu), Discrete(3, 5))()

    want = jax.grad(lambda mu: by_brute_force(chain, Discrete(3, 5), mu))(MU)
    np.testing.assert_allclose(jax.jit(jax.grad(through_closure))(MU), want)
    np.testing.assert_allclose(jax.grad(through_closure)(MU), want)


def test_marginalizing_in_two_stages():
    def logp(z, outer, mu):
        return chain(z, mu + outer)

    inner = marginalize(logp, Discrete(3, 5))
    nested = marginalize(lambda k, mu: inner(0.5 * k, mu), Discrete(2))
    want = jax.value_and_grad(lambda mu: jnp.logaddexp(inner(0.0, mu), inner(0.5, mu)))(MU)
    jax.tree.map(np.testing.assert_allclose, jax.value_and_grad(nested)(MU), want)


@pytest.mark.parametrize("form", [list, pd.Series, jnp.asarray, np.uint8, np.bool_])
def test_ordinary_forms_of_data(form):
    def logp(z, mu, item):
        return grouped(z, mu, item * 1)

    item = [0, 0, 1, 1, 1]
    got = marginalize(logp, Discrete(3, 2))(MU.tolist() if form is list else pd.Series(MU), form(item))
    np.testing.assert_allclose(got, by_brute_force(logp, Discrete(3, 2), MU, item))


def test_traced_integers_that_decide_no_structure():
    def logp(z, mu, counts):
        return mu[0] * (z * counts).sum() + mu[(z + counts) % 3].sum()

    counts = np.array([0, 2, 1] * 20)
    marginal = marginalize(logp, Discrete(3, 60))
    np.testing.assert_allclose(jax.jit(marginal)(MU, counts), marginal(MU, counts))


def test_threads_and_pickles():
    marginal = pickle.loads(pickle.dumps(marginalize(grouped, Discrete(3, 2))))
    items = [np.arange(5) // (3 + i % 2) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda item: marginal(MU, item), items))
    np.testing.assert_allclose(found, [by_brute_force(grouped, Discrete(3, 2), MU, item) for item in items])


def test_explain_shows_factors_lines_and_cost():
    report = marginalize(chain, Discrete(3, 200)).explain(MU, np.arange(200.0))
    assert (report.variables, report.factors, report.largest_table) == (200, 399, 9)
    for part in (
        "199 of shape 3 x 3, sharing 1 table",
        "test_interface.py:",
        "1 chain of 199, scaled",
        "Cost:",
    ):
        assert part in str(report)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Discrete(0), "at least one value"),
        (lambda: Discrete(2.0), "concrete integer"),
        (lambda: Discrete(2, (3, -1)), "negative"),
        (lambda: Discrete(2, 3, low=0.5), "`low`"),
        (lambda: marginalize(chain, {"z": (3, 5)}), r"z\[0\] is 3"),
        (lambda: marginalize(chain, None), "Discrete"),
        (lambda: marginalize(Discrete(3), chain), "must be a function"),
        (lambda: marginalize(chain, Discrete(3), memory_budget="4GB"), "bytes"),
        (lambda: marginalize(chain, Discrete(3), mesh=jax.devices()), "Mesh"),
        (lambda: marginalize(lambda z: z * 1.0, Discrete(3, 2))(), r"shape \(2,\).*sum"),
        (lambda: marginalize(lambda z: (z, z), Discrete(3))(), "tuple"),
        (lambda: marginalize(lambda z: z * 1j, Discrete(3))(), "real scalar"),
        (lambda: marginalize(lambda z: MU[z], Discrete(3))(), r"jnp.asarray\(x\)\[z\]"),
        (lambda: marginalize(lambda z: 1.0 if z else 0.0, Discrete(3))(), "jnp.where"),
        (lambda: marginalize(chain, Discrete(3, 5)).sample(0, MU), "JAX key"),
        (lambda: marginalize(chain, Discrete(3, 5))(MU, np.ma.masked_less(Y, 0)), "mask"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_traced_index_is_named():
    with pytest.raises(sumout.TracedStructureError, match=r"(?s)`item`.*test_interface.py.*sumout.jit"):
        jax.jit(marginalize(grouped, Discrete(3, 2)))(MU, np.array([0, 0, 1, 1, 1]))


@pytest.mark.parametrize("size", [1, 2])
def test_too_many_variables_are_refused_before_tracing(size):
    with pytest.raises(sumout.IntractableError, match="92 GiB"):
        marginalize(lambda z: pytest.fail("traced"), Discrete(size, 10**8))()


def test_memory_budget():
    with pytest.raises(sumout.IntractableError, match="the memory budget is 1000 bytes"):
        marginalize(lambda z: jnp.sin(z.sum()), Discrete(2, 10), memory_budget=1000)()
    with pytest.raises(sumout.IntractableError, match="z needs"):
        marginalize(lambda z: z.sum(), Discrete(2, (10**6, 10**6)))()


@pytest.mark.parametrize(
    ("value", "error"), [(-np.inf, sumout.ImpossibleModelError), (np.nan, FloatingPointError)]
)
def test_no_posterior(value, error):
    marginal = marginalize(chain, Discrete(3, 40))
    y = np.where(np.arange(40) == 7, -value, 0)
    np.testing.assert_equal(np.asarray(marginal(MU, y)), value)
    for method in (
        marginal.marginals,
        marginal.mode,
        lambda *args: marginal.sample(jax.random.key(0), *args),
    ):
        with pytest.raises(error, match="no posterior"):
            method(MU, y)
    assert np.isnan(jax.jit(marginal.marginals)(MU, y)).all()
    assert (jax.jit(marginal.mode)(MU, y) == -1).all()
