"""The marginal density against brute force, for each kind of site and handler."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density, potential_energy
from numpyro.ops.indexing import Vindex
from scipy import stats
from scipy.special import logsumexp

import sumout.numpyro
from tests.numpyro.brute import all_states, brute_force, density, joint, summed

Y = jnp.array([-0.7, 1.4, 0.3])
MOVE = jnp.array([[0.8, 0.2], [0.3, 0.7]])
BINARY = {"z": (range(2), (3,))}


def slope():
    return numpyro.sample("b", dist.Normal(0, 2))


def mixture(y=Y):
    b = slope()
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Bernoulli(0.3))
        numpyro.sample("y", dist.Normal(b * z, 1), obs=y)


def bounds_by_element():
    z = numpyro.sample(
        "z", dist.DiscreteUniform(jnp.array([-2, 0, 1]), jnp.array([0, 0, 2]), validate_args=False)
    )
    numpyro.factor(
        "inside", jnp.where((z >= jnp.array([-2, 0, 1])) & (z <= jnp.array([0, 0, 2])), 0, -jnp.inf)
    )
    numpyro.sample("y", dist.Normal(slope() * z, 1), obs=Y)


def nested_bounds():
    n = numpyro.sample("n", dist.DiscreteUniform(2, 4))
    k = numpyro.sample("k", dist.BetaBinomial(2.0, 3.0, n))
    last = numpyro.sample("last", dist.DiscreteUniform(k, 2 * n))
    numpyro.sample("y", dist.Normal(slope() * last, 1), obs=Y)


def bound_is_a_count():
    z = numpyro.sample("z", dist.Bernoulli(0.4).expand([3]).to_event(1))
    k = numpyro.sample("k", dist.Binomial(z.sum(), logits=slope()))
    numpyro.sample("y", dist.Poisson(1.0 + k), obs=2)


def ordered_and_inflated():
    b = slope()
    z = numpyro.sample("z", dist.OrderedLogistic(b * Y, jnp.array([-1.0, 1.0])))
    k = numpyro.sample("k", dist.ZeroInflatedDistribution(dist.Binomial(2, 0.6), gate=0.2))
    numpyro.sample("y", dist.Normal(z - k, 1), obs=Y)


def multinomial():
    z = numpyro.sample("z", dist.Multinomial(2, jnp.array([0.2, 0.3, 0.5])))
    numpyro.sample("y", dist.Normal(slope() * z, 1), obs=Y)


def annotated():
    means = slope() * jnp.arange(6.0).reshape(2, 3)

    def step(z, row):
        z = numpyro.sample("z", dist.Categorical(MOVE[z]), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(Vindex(means)[z, row[0]], 1), obs=row[1])
        return z, None

    scan(step, 0, (jnp.arange(3), Y), history=2)


def tempered_and_masked():
    b = slope()
    with numpyro.plate("rows", 3), handlers.scale(scale=jnp.array([0.5, 2.0, 3.0])):
        z = numpyro.sample("z", dist.Bernoulli(0.3))
        with handlers.mask(mask=jnp.array([True, False, True])):
            numpyro.sample("y", dist.Normal(b * z, 1), obs=Y.at[1].set(jnp.nan))


def walk(reverse=False, y=Y):
    b = slope()

    def step(carry, y_t):
        z = numpyro.sample("z", dist.Categorical(MOVE[carry[0]]))
        x = numpyro.sample("x", dist.Normal(carry[1] + b * z, 1))
        numpyro.sample("y", dist.Normal(x * (1 + z), 1), obs=y_t)
        return (z, x), None

    scan(step, (0, 0.0), y, length=3, reverse=reverse)


def branches():
    b, z = slope(), numpyro.sample("z", dist.Bernoulli(0.3))
    small = lambda _: numpyro.sample("k", dist.Binomial(1, 0.5, validate_args=True))
    large = lambda _: numpyro.sample("k", dist.Binomial(3, 0.4, validate_args=True))
    numpyro.sample("y", dist.Normal(b * cond(z == 1, small, large, None), 1), obs=Y)


def flat_prior():
    z = numpyro.sample("z", dist.Bernoulli(0.5).expand([3]).mask(False))
    numpyro.factor("prior", dist.Bernoulli(logits=slope() * Y).log_prob(z) + z)


def parameter():
    b = numpyro.param("b", 1.0)
    numpyro.sample(
        "y", dist.Normal(b * numpyro.sample("z", dist.Bernoulli(0.3), sample_shape=(3,)), 1), obs=Y
    )


def local_effect():
    z = numpyro.sample("z", dist.Bernoulli(0.3).expand([3]))
    x = numpyro.sample("x", dist.Normal(slope() * z, 1.0 + z))
    numpyro.sample("y", dist.Normal(x, 1), obs=Y)


def moving_support():
    z = numpyro.sample("z", dist.Bernoulli(0.3).expand([3]))
    numpyro.sample("x", dist.Uniform(-1.0 - z, slope() + z))


def censored():
    z, b = numpyro.sample("z", dist.Bernoulli(0.3).expand([3])), slope()
    numpyro.sample(
        "left", dist.LeftCensoredDistribution(dist.Uniform(0.0, 3 * b + z), 1), obs=jnp.full(3, 3.0)
    )
    numpyro.sample("right", dist.RightCensoredDistribution(dist.Uniform(b + z, 5.0), 1), obs=jnp.full(3, 1.5))


def mixed_supports():
    weights, b = dist.Categorical(jnp.array([0.4, 0.6])), slope()
    counts = [dist.DiscreteUniform(1, 2), dist.DiscreteUniform(0, 4)]
    k = numpyro.sample("k", dist.MixtureGeneral(weights, counts, validate_args=False))
    wide = dist.MixtureGeneral(weights, counts, support=dist.constraints.nonnegative_integer)
    n = numpyro.sample("n", wide)
    m = numpyro.sample("m", dist.ZeroInflatedDistribution(counts[0], gate=0.3, validate_args=False))
    widths = [dist.Uniform(-2.0, b + k - 1.45), dist.Uniform(-2.0, 3.0 + n + m)]
    numpyro.sample("y", dist.MixtureGeneral(weights, widths, validate_args=False), obs=Y)
    numpyro.sample("x", dist.MixtureGeneral(weights, widths, validate_args=False).expand([3]))


CASES = {
    "censored": (censored, BINARY),
    "mixed_supports": (mixed_supports, dict.fromkeys("knm", (range(5), ()))),
    "bounds_by_element": (bounds_by_element, {"z": (range(-2, 3), (3,))}),
    "nested_bounds": (nested_bounds, {"n": (range(2, 5), ()), "k": (range(5), ()), "last": (range(9), ())}),
    "bound_is_a_count": (bound_is_a_count, BINARY | {"k": (range(4), ())}),
    "ordered_and_inflated": (ordered_and_inflated, {"z": (range(3), (3,)), "k": (range(3), ())}),
    "multinomial": (multinomial, {"z": (range(3), (3,))}),
    "annotated": (annotated, BINARY),
    "tempered_and_masked": (tempered_and_masked, BINARY),
    "reverse_scan": (lambda: walk(reverse=True), BINARY),
    "conditioned_scaled_scan": (
        handlers.scale(handlers.condition(lambda: walk(y=None), {"y": Y}), 0.5),
        BINARY,
    ),
    "branches": (branches, {"z": (range(2), ()), "k": (range(4), ())}),
    "flat_prior": (flat_prior, BINARY),
    "parameter": (parameter, BINARY),
    "reparam": (handlers.reparam(local_effect, {"x": LocScaleReparam(0)}), BINARY),
    "moving_support": (moving_support, BINARY),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_match_brute_force(name):
    model, supports = CASES[name]
    others = {"x_decentered" if name == "reparam" else "x": jnp.array([-1.5, 0.2, 1.1])}
    states, marginal = all_states(supports), sumout.numpyro.marginalize(model)
    value, gradient = jax.jit(
        jax.value_and_grad(lambda b: log_density(marginal, (), {}, others | {"b": b})[0])
    )(0.8)
    table = jax.jit(jax.vmap(lambda z, b: log_density(model, (), {}, others | z | {"b": b})[0], (0, None)))
    # NumPyro gives NaN for some states that an earlier site has already ruled out.
    exact = lambda b: logsumexp(np.nan_to_num(table(states, b), nan=-np.inf, neginf=-np.inf))
    np.testing.assert_allclose(value, exact(0.8), rtol=1e-10)
    np.testing.assert_allclose(gradient, (exact(0.8 + 1e-6) - exact(0.8 - 1e-6)) / 2e-6, rtol=1e-6)


@settings(max_examples=4)
@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 3)), min_size=3, max_size=3))
def test_bounds_hold_where_numpyro_does_not_check_them(rows):
    low, width = np.array(rows).T

    def model():
        z = numpyro.sample("z", dist.DiscreteUniform(low, low + width, validate_args=False))
        numpyro.sample("y", dist.Normal(z, 1), obs=Y)

    exact = sum(
        np.log(stats.norm.pdf(y, np.arange(a, a + w + 1)).mean()) for y, (a, w) in zip(Y, rows, strict=True)
    )
    np.testing.assert_allclose(summed(model, (), {}), exact)


@pytest.mark.parametrize("kind", ["deaths", "steps"])
def test_bounds_that_follow_the_previous_step(kind):
    law = (
        (lambda z: dist.Binomial(z, 0.7))
        if kind == "deaths"
        else (lambda z: dist.DiscreteUniform(z - 1, z + 1))
    )

    def step(z, y):
        z = numpyro.sample("z", law(z))
        numpyro.sample("y", dist.Normal(z, 2), obs=y)
        return z, None

    values = np.arange(8)
    move = (
        stats.binom.pmf(values, values[:, None], 0.7)
        if kind == "deaths"
        else (abs(values - values[:, None]) < 2) / 3
    )
    forward = values == 3
    for y in Y:
        forward = forward @ move * stats.norm.pdf(y, values, 2)
    np.testing.assert_allclose(summed(lambda: scan(step, 3, Y), (), {}), np.log(forward.sum()))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_that_starts_from_none(reverse):
    def step(last, y, b, draw):
        z = draw("z", dist.Bernoulli(0.3) if last is None else dist.Categorical(MOVE[last]))
        x = draw("x", dist.LogNormal(b * z, 1))
        draw("y", dist.Normal(x + z, 1).mask(y < 1), obs=y)
        return z, z

    def scanned():
        b = slope()
        return scan(lambda last, y: step(last, y, b, numpyro.sample), None, Y, reverse=reverse)[1]

    def unrolled():
        b, z = slope(), None
        for t, y in enumerate(Y[::-1] if reverse else Y):
            z, _ = step(
                z, y, b, lambda name, *args, t=t, **kwargs: numpyro.sample(f"{name}{t}", *args, **kwargs)
            )

    x, states = jnp.array([0.5, 1.2, 2.0]), {f"z{t}": (range(2), ()) for t in range(3)}
    exact = brute_force(unrolled, (), {"b": 0.8} | {f"x{t}": x[t] for t in range(3)}, states)
    marginal = sumout.numpyro.marginalize(scanned)
    np.testing.assert_allclose(density(marginal, (), {"b": 0.8, "x": x}), exact)
    energy = jax.jit(lambda x: potential_energy(marginal, (), {}, {"b": 0.8, "x": x}))(jnp.log(x))
    np.testing.assert_allclose(-energy, exact + jnp.log(x).sum())
    assert sumout.numpyro.mode(marginal, {"b": 0.8, "x": x}, progress_bar=False)["z"].shape == (3,)


def test_a_second_order_scan_with_sites_that_its_first_steps_lack():
    def step(last, y):
        name, p = ("start", jnp.array([0.6, 0.4])) if last[0] is None else ("z", MOVE[last[0] ^ last[1]])
        z = numpyro.sample(name, dist.Categorical(p))
        numpyro.sample("y", dist.Normal(z, 1), obs=y)
        return (last[1], z), None

    y, z = np.r_[Y, Y], all_states({"z": (range(2), (6,))})["z"]
    prior = np.array([0.6, 0.4])[z[:, :2]].prod(1) * np.array(MOVE)[z[:, :-2] ^ z[:, 1:-1], z[:, 2:]].prod(1)
    exact = np.log(prior @ stats.norm.pdf(y, z).prod(1))
    np.testing.assert_allclose(summed(lambda: scan(step, (None, None), y, history=2), (), {}), exact)


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_the_terms_that_are_left_keep_their_validation():
    def model(late, y):
        n = numpyro.sample("n", dist.DiscreteUniform(0, 2))
        numpyro.factor("positive", jnp.where(n > 0, dist.Exponential(n * 1.0).log_prob(n - 0.5), -jnp.inf))
        numpyro.factor("wait", dist.Exponential(1.0).log_prob(jnp.asarray(1.0 - late)))
        numpyro.sample("y", dist.Exponential(1.0), obs=y)

    marginal = sumout.numpyro.marginalize(model)
    with warnings.catch_warnings(action="error"):
        assert np.isfinite(log_density(marginal, (0.0, 1.0), {}, {})[0])
    assert density(marginal, (2.0, 1.0), {}) == density(marginal, (0.0, -1.0), {}) == -np.inf


def test_an_observation_is_held_to_its_bounds_in_a_scan_where_numpyro_does_not_validate():
    def step(_, y):
        return None, numpyro.sample(
            "y", dist.Uniform(-1.0, 1.0 + numpyro.sample("z", dist.Bernoulli(0.5))), obs=y
        )

    exact = np.log((stats.uniform.pdf(Y, -1, 2) + stats.uniform.pdf(Y, -1, 3)) / 2).sum()
    np.testing.assert_allclose(summed(lambda: scan(step, None, Y), (), {}), exact)


def test_a_scan_under_a_scope():
    exact = brute_force(annotated, (), {"b": 0.8}, BINARY)
    np.testing.assert_allclose(summed(handlers.scope(annotated, "a"), (), {"a/b": 0.8}), exact)


def test_a_masked_latent_is_absent():
    def padded(y, valid):
        def step(z, row):
            with handlers.mask(mask=row[1]):
                z = numpyro.sample("z", dist.Categorical(MOVE[z]))
                numpyro.sample("y", dist.Normal(z, 1), obs=row[0])
            return z, None

        scan(step, 0, (y, valid))

    exact = brute_force(padded, (Y, np.ones(3, bool)), {}, BINARY)
    np.testing.assert_allclose(summed(padded, (np.r_[Y, np.nan, np.nan], np.arange(5) < 3), {}), exact)


def test_missing_values_under_obs_mask_are_summed_out():
    def model():
        with numpyro.plate("rows", 3):
            x = numpyro.sample(
                "x", dist.Bernoulli(0.3), obs=jnp.array([1, 0, 0]), obs_mask=np.array([True, False, True])
            )
            numpyro.sample("y", dist.Normal(x, 1), obs=Y)

    like = np.array([[0.7], [0.3]]) * stats.norm.pdf(Y, [[0], [1]])
    np.testing.assert_allclose(summed(model, (), {}), np.log(like[1, 0] * like[:, 1].sum() * like[0, 2]))


def test_an_unbounded_site_is_summed_over_the_given_support():
    def model():
        n = numpyro.sample("n", dist.Poisson(3.0).expand([2]))
        numpyro.sample("y", dist.Binomial(n, 0.4), obs=jnp.array([2, 0]))

    np.testing.assert_allclose(
        summed(model, (), {}, support={"n": range(40)}), stats.poisson.logpmf([2, 0], 1.2).sum()
    )


def test_a_support_with_gaps():
    def model(valid):
        with handlers.mask(mask=valid):
            n = numpyro.sample("n", dist.Poisson(3.0).expand([3]))
            numpyro.sample("y", dist.Normal(n), obs=Y)

    values = np.array([0, 2, 5])
    rows = stats.poisson.pmf(values, 3) * stats.norm.pdf(Y[:2, None], values)
    found = summed(model, (np.array([True, True, False]),), {}, support={"n": [5, 0, 2]})
    np.testing.assert_allclose(found, np.log(rows.sum(1)).sum())


def test_var_names_leaves_the_other_discrete_sites():
    point = {"b": 0.8, "k": 1}
    exact = brute_force(ordered_and_inflated, (), point, {"z": (range(3), (3,))})
    np.testing.assert_allclose(summed(ordered_and_inflated, (), point, var_names="z"), exact)


def test_handlers_around_the_marginal_model():
    marginal, exact = sumout.numpyro.marginalize(mixture), brute_force(mixture, (), {"b": 0.8}, BINARY)
    np.testing.assert_allclose(density(handlers.scope(marginal, "a"), (), {"a/b": 0.8}), exact)
    np.testing.assert_allclose(density(handlers.scale(marginal, 3.0), (), {"b": 0.8}), 3 * exact)
    np.testing.assert_allclose(density(handlers.do(marginal, {"b": 0.8}), (), {"b": -0.8}), exact)
    z = {"z": np.array([[1, 0, 1]])}
    fixed = handlers.condition(marginal, {"z": z["z"][0]})
    np.testing.assert_allclose(density(fixed, (), {"b": 0.8}), joint(mixture, (), {"b": 0.8}, z)[0])


def test_changed_data_give_the_new_answer_and_equal_data_reuse_the_analysis():
    data = {"shift": 0.0, "item": np.array([0, 0, 1])}

    def model(y):
        z = numpyro.sample("z", dist.Bernoulli(0.3).expand([3]))
        numpyro.sample("y", dist.Normal(z[data["item"][: len(y)]] + data["shift"], 1), obs=y)

    marginal, y = sumout.numpyro.marginalize(model), np.array(Y)

    def check(y, analyses):
        np.testing.assert_allclose(density(marginal, (y,), {}), brute_force(model, (y,), {}, BINARY))
        assert len(marginal._recent) == analyses

    check(y, 1)
    check(y.copy(), 1)
    y[0] = 5
    check(y, 2)
    data["item"][1] = 2
    check(y, 3)
    data["shift"] = 1.0
    check(y, 4)
    check(y[:2], 5)


def test_traced_data_are_parameters_and_traced_indices_are_named():
    marginal = sumout.numpyro.marginalize(mixture)
    at = jax.jit(lambda y: log_density(marginal, (y,), {}, {"b": 0.8})[0])
    np.testing.assert_allclose(at(2 * Y), brute_force(mixture, (2 * Y,), {"b": 0.8}, BINARY))

    def indexed(item):
        z = numpyro.sample("z", dist.Bernoulli(0.3).expand([60]))
        numpyro.sample("y", dist.Normal(z[item], 1), obs=Y)

    with pytest.raises(sumout.TracedStructureError, match=r"(?s)'item'.*jit_model_args"):
        jax.jit(lambda item: log_density(sumout.numpyro.marginalize(indexed), (item,), {}, {})[0])(
            jnp.arange(3)
        )


def test_subsampling_scales_the_marginal_or_is_refused():
    def minibatch(shared):
        z = numpyro.sample("z", dist.Bernoulli(0.3)) if shared else None
        b = slope()
        with numpyro.plate("rows", 3, subsample_size=2):
            z = z if shared else numpyro.sample("z", dist.Bernoulli(0.3))
            numpyro.sample("y", dist.Normal(b * z, 1), obs=numpyro.subsample(Y, 0))

    point, prior = {"b": 0.8, "rows": jnp.array([2, 0])}, stats.norm.logpdf(0.8, 0, 2)
    rows = brute_force(mixture, (Y[point["rows"]],), {"b": 0.8}, {"z": (range(2), (2,))}) - prior
    np.testing.assert_allclose(summed(minibatch, (False,), point), prior + 1.5 * rows)
    with pytest.raises(sumout.SumoutError, match=r"plate `rows` subsamples.*`z`"):
        summed(minibatch, (True,), point)


def test_a_site_may_index_a_numpy_argument():
    def model(means):
        numpyro.sample("y", dist.Normal(means[numpyro.sample("z", dist.Bernoulli(0.5))], 1), obs=0.0)

    np.testing.assert_allclose(
        summed(model, (np.array([1.0, 2.0]),), {}), np.log(stats.norm.pdf([1, 2]).mean())
    )


def test_float32(float32):
    y = np.array([-0.7, 1.4, 0.3])
    np.testing.assert_allclose(
        summed(mixture, (y,), {"b": 0.8}), brute_force(mixture, (y,), {"b": 0.8}, BINARY), rtol=1e-5
    )


def test_an_outer_condition_reaches_sites_under_a_scope():
    def part():
        numpyro.sample("y", dist.Bernoulli(0.2 + 0.5 * numpyro.sample("z", dist.Bernoulli(0.3))))

    marginal = sumout.numpyro.marginalize(part)
    outside = handlers.condition(handlers.scope(marginal, "a"), {"a/y": 1, "y": 0})
    inside = handlers.scope(handlers.condition(marginal, {"y": 1}), "a")
    for model in outside, inside:
        np.testing.assert_allclose(density(model, (), {}), np.log(0.35))
    assert list(handlers.trace(outside).get_trace()) == ["a/z_summed_out"]


@pytest.mark.parametrize("steps", [0, 2, 3])
def test_several_observations_at_each_step_of_a_scan(steps):
    counts = np.array([[0, 1, 2], [1, 0, 0], [3, 0, 1]])[:steps]

    def step(_, y):
        numpyro.sample("y", dist.Binomial(numpyro.sample("n", dist.DiscreteUniform(1, 3)), 0.4), obs=y)
        return None, None

    expected = stats.binom.pmf(counts, np.arange(1, 4)[:, None, None], 0.4).prod(-1).mean(0)
    np.testing.assert_allclose(summed(lambda: scan(step, None, counts), (), {}), np.log(expected).sum())
