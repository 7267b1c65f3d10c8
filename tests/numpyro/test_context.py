"""Handlers and ELBOs around a marginal model act as on the model summed by hand, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, infer
from numpyro.contrib.control_flow import scan

import sumout.numpyro
from tests.numpyro.brute import brute_force, density

KEY = jax.random.key(0)
Y = jnp.array([-0.7, 1.4, 0.3])
BINARY = {"z": (range(2), (3,))}


def model():
    w = numpyro.deterministic("w", 2 * numpyro.sample("b", dist.Normal()))
    with numpyro.plate("rows", 3):
        z = numpyro.sample("z", dist.Bernoulli(0.3))
        x = numpyro.sample("x", dist.Normal(numpyro.deterministic("mean", w * z)))
        numpyro.sample("y", dist.Normal(x + z), obs=Y)


@pytest.mark.parametrize("given", [{"w": 3.0}, {"mean": Y}, {"y": -Y}])
def test_substituted_deterministics_and_observations(given):
    point, marginal = {"b": 0.2, "x": Y / 2}, sumout.numpyro.marginalize(model)
    exact = brute_force(model, (), point | given, BINARY)
    np.testing.assert_allclose(density(marginal, (), point | given), exact)
    by_function = handlers.substitute(marginal, substitute_fn=lambda site: given.get(site["name"]))
    np.testing.assert_allclose(density(by_function, (), point), exact)


def test_marginalizing_twice():
    def pairs():
        with numpyro.plate("rows", 60):
            a, b = (numpyro.sample(name, dist.Bernoulli(0.5)) for name in "ab")
            numpyro.sample("y", dist.Bernoulli(0.1 + 0.4 * a * b), obs=1)

    twice = sumout.numpyro.marginalize(sumout.numpyro.marginalize(pairs, "a"), "b")
    np.testing.assert_allclose(density(twice, (), {}), 60 * np.log(0.2))


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (lambda m: handlers.do(m, {"z": jnp.ones(3, int)}), r"`do` .* reach `z`"),
        (lambda m: handlers.do(handlers.scope(m, "a"), {"a/x": Y}), r"`do` .* reach `x`"),
        (lambda m: handlers.block(m, hide=["y"]), r"`block` .* reach `y`"),
        (handlers.uncondition, r"`uncondition` .* reach `y`"),
        (lambda m: handlers.mask(m, Y > 0), "`mask` .* scalar"),
        (lambda m: handlers.scale(m, Y**2), "`scale` .* scalar"),
        (lambda m: handlers.replay(m, handlers.trace(handlers.seed(model, 0)).get_trace()), "`z` .* guide"),
    ],
)
def test_a_handler_that_cannot_reach_the_sum_is_refused(handler, message):
    with pytest.raises(sumout.SumoutError, match=message):
        density(handlers.seed(handler(sumout.numpyro.marginalize(model)), 0), (), {})


def rows(by_hand, subsample):
    b = numpyro.sample("b", dist.Normal())
    with numpyro.plate("rows", 3, subsample_size=subsample) as index:
        x = numpyro.sample("x", dist.Normal())
        if by_hand:
            weights = dist.Categorical(jnp.array([0.7, 0.3]))
            law = dist.MixtureSameFamily(weights, dist.Normal(x[:, None] + b * jnp.arange(2)))
            numpyro.sample("y", law, obs=Y[index])
        else:
            with numpyro.plate("copies", 1):
                numpyro.sample(
                    "y", dist.Normal(x + b * numpyro.sample("z", dist.Bernoulli(0.3))), obs=Y[index]
                )


def chain(by_hand, _):
    b = numpyro.sample("b", dist.Normal())
    if by_hand:
        likelihood = jnp.exp(dist.Normal(b * jnp.arange(2)).log_prob(Y[:, None]))
        forward = jnp.array([1.0, 0.0])
        for row in likelihood:
            forward = forward @ jnp.array([[0.8, 0.2], [0.3, 0.7]]) * row
        numpyro.factor("y", jnp.log(forward.sum()))
        return

    def step(z, y):
        z = numpyro.sample("z", dist.Bernoulli(0.2 + 0.5 * z))
        numpyro.sample("y", dist.Normal(b * z), obs=y)
        return z, None

    scan(step, 0, Y)


@pytest.mark.parametrize(
    ("elbo", "model", "subsample"),
    [
        ("Trace_ELBO", rows, 2),
        ("TraceMeanField_ELBO", rows, None),
        ("TraceGraph_ELBO", rows, 2),
        ("RenyiELBO", rows, None),
        ("TraceEnum_ELBO", rows, None),
        ("TraceEnum_ELBO", rows, 2),
        ("TraceEnum_ELBO", chain, None),
    ],
)
def test_each_elbo_is_that_of_the_model_summed_by_hand(elbo, model, subsample):
    if elbo == "TraceEnum_ELBO":
        pytest.importorskip("funsor")

    def guide(_, subsample):
        loc = numpyro.param("loc", 0.0)
        numpyro.sample("b", dist.Normal(loc, 0.5))
        if model is rows:
            with numpyro.plate("rows", 3, subsample_size=subsample):
                numpyro.sample("x", dist.Normal(-loc, 0.7))

    def loss(model, by_hand):
        at = lambda loc: getattr(infer, elbo)().loss(KEY, {"loc": loc}, model, guide, by_hand, subsample)
        return jax.jit(jax.value_and_grad(at))(0.4)

    np.testing.assert_allclose(loss(sumout.numpyro.marginalize(model), False), loss(model, True))


def test_an_enumerated_site_that_the_sum_reads_is_refused():
    pytest.importorskip("funsor")

    def pair():
        a = numpyro.sample("a", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Bernoulli(0.1 + 0.6 * a))), obs=0.0)

    def guide():
        numpyro.sample("a", dist.Bernoulli(0.8), infer={"enumerate": "parallel"})

    marginal = sumout.numpyro.marginalize(pair, "b")
    with pytest.raises(sumout.SumoutError, match=r"enumerates the site `a`.*`var_names`"):
        infer.TraceEnum_ELBO().loss(KEY, {}, marginal, guide)
    with pytest.warns(FutureWarning), pytest.raises(sumout.SumoutError, match="enumerates the site `a`"):
        infer.util.initialize_model(KEY, marginal)


def test_renyi_on_a_model_that_is_all_rows_is_refused():
    def local(is_guide=False):
        with numpyro.plate("rows", 3):
            x = numpyro.sample("x", dist.Normal())
            if not is_guide:
                numpyro.sample("y", dist.Normal(x * numpyro.sample("z", dist.Bernoulli(0.5))), obs=Y)

    with pytest.raises(sumout.SumoutError, match=r"RenyiELBO.*`rows`"):
        infer.RenyiELBO().loss(KEY, {}, sumout.numpyro.marginalize(local), lambda: local(True))
