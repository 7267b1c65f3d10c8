"""`recover`, `marginals`, `mode` and `log_likelihood` against brute force."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from scipy import stats
from scipy.special import logsumexp, softmax

import sumout.numpyro
from tests.numpyro.brute import all_states, joint

Y = np.array([0.3, 2.4, 1.1, 0.9])
MOVE = jnp.array([[0.8, 0.2], [0.3, 0.7]])
STATES = all_states({"z": (range(1, 3), (4,))})
KEY, QUIET = jax.random.key(0), {"progress_bar": False}


def chain(y, keep=None):
    b = numpyro.sample("b", dist.Normal(0, 2))

    def step(previous, row):
        z = numpyro.sample("z", dist.DiscreteUniform(1, 2))
        numpyro.factor("move", jnp.log(MOVE[previous - 1, z - 1]))
        numpyro.sample("y", dist.Normal(b * z, 1).mask(True if keep is None else row[1]), obs=row[0])
        return z, z

    numpyro.deterministic("level", b * scan(step, 1, (y, keep), length=4)[1].sum())
    numpyro.deterministic("twice", 2 * b)


def test_draws_are_joint_and_ready_for_predictive():
    samples = {"b": np.full((2, 2000), 0.8)}
    found = sumout.numpyro.recover(chain, KEY, samples, Y, **QUIET)
    assert set(samples) == {"b"} and set(found) == {"b", "z", "level"} and found["z"].shape == (2, 2000, 4)
    shares = (np.asarray(found["z"]).reshape(-1, 1, 4) == STATES["z"]).all(-1).mean(0)
    np.testing.assert_allclose(shares, softmax(joint(chain, (Y,), {"b": 0.8}, STATES)), atol=0.03)
    np.testing.assert_allclose(found["level"], 0.8 * found["z"].sum(-1))
    noise = Predictive(chain, found, batch_ndims=2)(KEY, None)["y"] - 0.8 * found["z"]
    np.testing.assert_allclose([noise.mean(), noise.std()], [0, 1], atol=0.03)


def test_marginals_and_mode_follow_each_draw():
    samples = {"b": [0.3, 1.5]}
    tables = np.array([joint(chain, (Y,), {"b": b}, STATES) for b in samples["b"]])
    exact = np.tensordot(softmax(tables, 1), STATES["z"][..., None] == [1, 2], 1)
    marginal = sumout.numpyro.marginalize(chain)
    np.testing.assert_allclose(sumout.numpyro.marginals(marginal, samples, y=Y, **QUIET)["z"], exact)
    best = sumout.numpyro.mode(marginal, samples, Y, **QUIET)
    np.testing.assert_array_equal(best["z"], STATES["z"][tables.argmax(1)])


def test_a_model_with_discrete_sites_alone(capsys):
    def model():
        numpyro.sample("y", dist.Binomial(numpyro.sample("n", dist.Poisson(3.0)), 0.5), obs=2)

    found = sumout.numpyro.recover(
        model, jax.random.PRNGKey(0), {}, support={"n": range(30)}, num_samples=4000
    )
    np.testing.assert_allclose([found["n"].min(), found["n"].mean()], [2, 3.5], atol=0.08)
    assert "4000/4000" in capsys.readouterr().err


def labels(y, keep=True):
    """Shared labels, where a detection rules out a state."""
    z = numpyro.sample("z", dist.DiscreteUniform(1, 2).expand([4]))
    share = jax.nn.sigmoid(numpyro.sample("b", dist.Normal(0, 2)))
    numpyro.sample("y", dist.Binomial(z[np.array([0, 0, 0, 3])], share).mask(keep), obs=y)


@pytest.mark.parametrize(("model", "y"), [(chain, Y), (labels, np.array([2, 0, 1, 1]))])
def test_leave_one_out(model, y):
    whole, *without = (
        logsumexp(joint(model, (y, jnp.arange(4) != i), {"b": 0.8}, STATES)) for i in range(-1, 4)
    )
    found = sumout.numpyro.log_likelihood(model, {"b": np.array([0.8])}, y, **QUIET)
    assert set(found) == {"y"}
    np.testing.assert_allclose(found["y"], [whole - np.array(without)])


def lagged(y):
    z = numpyro.sample("z", dist.Bernoulli(0.5).expand([3]))
    numpyro.sample("y", dist.Poisson(1.0 + z * y[:-1]), obs=y[1:])


def carried(y):
    def step(previous, y_t):
        z = numpyro.sample("z", dist.Bernoulli(0.5))
        return numpyro.sample("y", dist.Normal(z * previous, 1), obs=y_t), None

    scan(step, 0.0, y)


def mediated(y):
    z = numpyro.sample("z", dist.Bernoulli(0.5).expand([4]))
    numpyro.sample("x", dist.Normal(z, 1), obs=y)
    numpyro.sample("y", dist.Normal(z + y, 1), obs=jnp.ones(4))


def closed_over(_):
    y = np.array([0, 1, 1, 0, 0, 0, 1, 0, 0, 1])
    z = numpyro.sample("z", dist.Bernoulli(0.5))
    numpyro.sample("y", dist.Bernoulli(logits=z * y[:-1]), obs=y[1:])


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (closed_over, None),
        (lagged, np.array([1, 0, 3, 2])),
        (lagged, np.array([1.0, 0, 3, 2])),
        (carried, Y),
        (mediated, Y),
    ],
)
def test_an_observation_that_feeds_another_term_is_refused(model, y):
    with pytest.raises(sumout.SumoutError, match=r"observations of `[xy]` \(.*also feed"):
        sumout.numpyro.log_likelihood(model, {}, y, **QUIET)


def test_observations_that_feed_nothing_can_still_be_left_out():
    found = sumout.numpyro.log_likelihood(mediated, {}, Y, var_names="y", **QUIET)
    weights, density = softmax(stats.norm.logpdf(Y, [[0], [1]]), 0), stats.norm.pdf(1 - Y, [[0], [1]])
    np.testing.assert_allclose(found["y"], np.log((weights * density).sum(0)))


@pytest.mark.parametrize("in_scan", [False, True])
def test_a_subsampled_model_is_recovered_on_the_full_data(in_scan):
    def rows(b, y):
        with numpyro.plate("rows", 4, subsample_size=2) as index:
            numpyro.sample("y", dist.Normal(b * numpyro.sample("z", dist.Bernoulli(0.5))), obs=y[index])
        return b, None

    def model(y):
        b = numpyro.sample("b", dist.Normal())
        scan(rows, b, y[None]) if in_scan else rows(b, y)

    table, samples = stats.norm.logpdf(Y[:, None], [0, 2]), {"b": 2.0}
    found = [
        own(model, samples, Y, **QUIET) for own in (sumout.numpyro.marginals, sumout.numpyro.log_likelihood)
    ]
    np.testing.assert_allclose(found[0]["z"].squeeze(), softmax(table, 1))
    np.testing.assert_allclose(found[1]["y"].squeeze(), logsumexp(table, 1) - np.log(2))
    assert sumout.numpyro.recover(model, KEY, samples, Y, **QUIET)["z"].size == 4


@pytest.mark.parametrize("dtype", [int, float])
def test_covariates_and_indices_beside_the_observations_are_not_feedback(dtype):
    def model(table, rows):
        z = numpyro.sample("z", dist.Bernoulli(0.5).expand([3]))
        with handlers.mask(mask=table[rows, 1] >= 0):
            numpyro.sample("y", dist.Poisson(1.0 + z[rows] * table[rows, 0]), obs=table[rows, 1])

    table = np.array([[0, 2], [0, 1], [4, -1]], dtype)
    found = sumout.numpyro.log_likelihood(model, {}, table, np.array([1, 0, 2]), **QUIET)
    np.testing.assert_allclose(found["y"], [-1, -1 - np.log(2), 0])


def test_an_event_that_reads_many_variables_gets_advice():
    def model():
        z = numpyro.sample("z", dist.Bernoulli(0.5).expand([80]))
        numpyro.sample("y", dist.Normal(z, 1).to_event(1), obs=np.sin(np.arange(80)))

    with pytest.raises(sumout.IntractableError, match=r"(?s)event of `y`.*`plate`"):
        sumout.numpyro.log_likelihood(model, {}, **QUIET)


def test_a_draw_without_a_posterior_is_named():
    y = np.array([1.0, 2.0, np.nan, 0.0])
    with pytest.raises(
        sumout.ImpossibleModelError, match=r"draw \[0\].*`y` .* log density nan .* at element \[2\]"
    ):
        sumout.numpyro.recover(chain, KEY, {"b": np.ones(2)}, y, **QUIET)


@pytest.mark.parametrize(
    ("key", "samples", "error", "message"),
    [
        (0, {"b": np.ones(2)}, TypeError, "one JAX key"),
        (KEY, {"c": np.ones(2)}, ValueError, r"no draws of \['b'\]"),
        (KEY, {"b": np.ones(0)}, ValueError, "holds no draws"),
        (KEY, np.ones(2), TypeError, "must be a dict"),
    ],
)
def test_bad_samples(key, samples, error, message):
    with pytest.raises(error, match=message):
        sumout.numpyro.recover(chain, key, samples, Y)


def test_threads_do_not_see_each_others_sites():
    def model(y):
        z = numpyro.sample("z", dist.Bernoulli(0.5))
        time.sleep(0.01)  # lets another thread in
        numpyro.sample("y", dist.Bernoulli(0.1 + 0.8 * z), obs=y)

    def probability(y):
        return sumout.numpyro.marginals(model, {}, y, progress_bar=False)["z"][1]

    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_allclose(list(pool.map(probability, [0, 1])), [0.1, 0.9])
