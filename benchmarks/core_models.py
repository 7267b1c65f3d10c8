"""Each model as sumout takes it, and as each peer that can run it does. All map parameters to one number."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pymc_extras as pmx
import pytensor
import pytensor.tensor as pt
from dynamax.hidden_markov_model import hmm_filter
from jax import lax
from jax.nn import log_softmax, logsumexp, sigmoid, softmax
from jax.scipy.stats import bernoulli, norm
from numpyro.contrib import funsor
from numpyro.contrib.control_flow import scan
from pymc_extras.distributions import DiscreteMarkovChain

import sumout
from sumout import Discrete


def enumerated(model):
    wrapped = funsor.enum(funsor.config_enumerate(model), -3)
    return lambda theta: funsor.log_density(wrapped, (theta,), {}, {})[0]


def with_pymc_extras(story, theta):
    """Compiled to JAX like the others, so that only the way of summing differs."""
    with pm.Model() as model:
        story({name: pm.Flat(name, shape=x.shape) for name, x in theta.items()})
    marginal = pmx.marginalize(model, ["z"])
    function = pytensor.function(marginal.value_vars, marginal.logp(), mode="JAX").vm.jit_fn
    return lambda theta: function(*(theta[var.name] for var in marginal.value_vars))[0]


def scaled_forward(moves, fit):
    """The usual forward algorithm by hand, for log likelihoods of (step, sequence, state)."""
    top = lax.stop_gradient(fit.max(-1, keepdims=True))

    def step(belief, row):
        joint = belief * row[0]
        total = joint.sum(-1, keepdims=True)
        return (joint / total) @ (moves if row[1] is None else row[1]), total

    rows = jnp.exp(fit - top), moves if moves.ndim == 3 else None
    return jnp.log(lax.scan(step, jnp.full(fit.shape[1:], 1 / fit.shape[-1]), rows)[1]).sum() + top.sum()


def chains(states, count, length, varying=False):
    rng = np.random.default_rng(0)
    y, x, start = 2 * rng.normal(size=(count, length)), rng.normal(size=length), np.ones(states) / states
    theta = {"move": rng.normal(size=(states, states)), "mu": np.linspace(-3, 3, states)}

    def logits(theta, x=x[:, None, None]):
        return theta["move"] * x if varying else theta["move"]

    def logp(z, theta):
        steps = (np.arange(length - 1),) if varying else ()
        path = log_softmax(logits(theta))[(*steps, z[:, :-1], z[:, 1:])].sum() - count * np.log(states)
        return path + norm.logpdf(y, theta["mu"][z]).sum()

    def by_hand(theta):
        return scaled_forward(softmax(logits(theta)), norm.logpdf(y.T[..., None], theta["mu"]))

    def dynamax(theta):
        def one(row):
            return hmm_filter(
                start, softmax(logits(theta)), norm.logpdf(row[:, None], theta["mu"])
            ).marginal_loglik

        return one(y[0]) if count == 1 else jax.vmap(one)(y).sum()

    def in_numpyro(theta):
        def emit(probs, y_t):
            with numpyro.plate("sequences", count):
                z = numpyro.sample("z", dist.Categorical(probs))
                numpyro.sample("y", dist.Normal(theta["mu"][z]), obs=y_t)
            return z, None

        def step(z, row):
            t, x_before, y_t = row
            return emit(jnp.where(t == 0, start, softmax(logits(theta, x_before))[z]), y_t)

        scan(step, jnp.zeros(count, int), (jnp.arange(length), jnp.roll(x, 1), jnp.asarray(y.T)))

    def in_pymc(theta):
        moves, data = pt.special.softmax(theta["move"], -1), y[0] if count == 1 else y
        z = DiscreteMarkovChain("z", P=moves, init_dist=pm.Categorical.dist(start), shape=data.shape)
        pm.Normal("y", theta["mu"][z], observed=data)

    return theta, {
        "sumout": lambda: sumout.marginalize(logp, Discrete(states, y.shape)),
        "by hand": lambda: by_hand,
        "dynamax": lambda: dynamax,
        "NumPyro": lambda: enumerated(in_numpyro),
    } | ({} if varying else {"pymc-extras": lambda: with_pymc_extras(in_pymc, theta)})


def mixture(rows, states=5):
    y = 2 * np.random.default_rng(0).normal(size=rows)
    theta = {"w": np.linspace(0, 1, states), "mu": np.linspace(-3, 3, states)}

    def logp(z, theta):
        return (log_softmax(theta["w"])[z] + norm.logpdf(y, theta["mu"][z])).sum()

    def by_hand(theta):
        return logsumexp(log_softmax(theta["w"])[:, None] + norm.logpdf(y, theta["mu"][:, None]), 0).sum()

    def in_numpyro(theta):
        with numpyro.plate("rows", rows):
            z = numpyro.sample("z", dist.Categorical(softmax(theta["w"])))
            numpyro.sample("y", dist.Normal(theta["mu"][z]), obs=y)

    def in_pymc(theta):
        pm.Normal("y", theta["mu"][pm.Categorical("z", logit_p=theta["w"], shape=rows)], observed=y)

    return theta, {
        "sumout": lambda: sumout.marginalize(logp, Discrete(states, rows)),
        "by hand": lambda: by_hand,
        "NumPyro": lambda: enumerated(in_numpyro),
        "pymc-extras": lambda: with_pymc_extras(in_pymc, theta),
    }


def ratings(items):
    rng = np.random.default_rng(0)
    item, rater, rating = (rng.integers(n, size=5 * items) for n in (items, 20, 4))
    theta = {"w": rng.normal(size=4), "confusion": rng.normal(size=(20, 4, 4))}

    def logp(z, theta):
        return (
            log_softmax(theta["w"])[z].sum() + log_softmax(theta["confusion"])[rater, z[item], rating].sum()
        )

    def by_hand(theta):
        evidence = jax.ops.segment_sum(log_softmax(theta["confusion"])[rater, :, rating], item, items)
        return logsumexp(evidence + log_softmax(theta["w"]), 1).sum()

    return theta, {"sumout": lambda: sumout.marginalize(logp, Discrete(4, items)), "by hand": lambda: by_hand}


def capture_recapture(animals, occasions=10):
    rng = np.random.default_rng(0)
    living = np.cumprod(rng.random((occasions, animals)) < 0.85, 0)
    seen = living * (rng.random(living.shape) < 0.5)
    theta = {"survive": rng.normal(size=occasions), "detect": rng.normal(size=occasions)}

    def logp(alive, theta):
        survive, detect = (sigmoid(theta[name])[:, None] for name in ("survive", "detect"))
        before = jnp.concatenate([jnp.ones((1, animals), int), alive[:-1]])
        return bernoulli.logpmf(alive, survive * before).sum() + bernoulli.logpmf(seen, detect * alive).sum()

    def by_hand(theta):
        def step(belief, row):
            (dead, alive), (survive, detect, y) = belief, row
            return (
                (dead + alive * (1 - survive)) * (1 - y),
                alive * survive * jnp.where(y, detect, 1 - detect),
            ), None

        rows = sigmoid(theta["survive"]), sigmoid(theta["detect"]), seen
        return jnp.log(sum(lax.scan(step, (jnp.zeros(animals), jnp.ones(animals)), rows)[0])).sum()

    def in_numpyro(theta):
        def step(alive, row):  # Without a floor its gradient is NaN.
            with numpyro.plate("animals", animals):
                alive = numpyro.sample("alive", dist.Bernoulli(jnp.clip(row[0] * alive, 1e-100)))
                numpyro.sample("y", dist.Bernoulli(jnp.clip(row[1] * alive, 1e-100)), obs=row[2])
            return alive, None

        scan(
            step,
            jnp.ones(animals, int),
            (sigmoid(theta["survive"]), sigmoid(theta["detect"]), jnp.asarray(seen)),
        )

    return theta, {
        "sumout": lambda: sumout.marginalize(logp, Discrete(2, seen.shape)),
        "by hand": lambda: by_hand,
        "NumPyro": lambda: enumerated(in_numpyro),
    }


def tree(nodes, states=4):
    rng = np.random.default_rng(0)
    parent = (rng.random(nodes - 1) * np.arange(1, nodes)).astype(int)
    y, depth = rng.normal(size=nodes), np.zeros(nodes, int)
    for child, above in enumerate(parent, 1):
        depth[child] = depth[above] + 1
    theta = {"move": rng.normal(size=(states, states)), "mu": np.linspace(-3, 3, states)}

    def logp(z, theta):
        return log_softmax(theta["move"])[z[parent], z[1:]].sum() + norm.logpdf(y, theta["mu"][z]).sum()

    def by_hand(theta):
        """Pruning, a level at a time."""
        levels, below = [np.flatnonzero(depth == d) for d in range(depth.max() + 1)], 0
        for above, level in zip(levels[-2::-1], levels[:0:-1], strict=True):
            own = norm.logpdf(y[level, None], theta["mu"]) + below
            top = lax.stop_gradient(own.max(1, keepdims=True))
            message = jnp.log(jnp.exp(own - top) @ softmax(theta["move"]).T) + top
            below = jax.ops.segment_sum(message, np.searchsorted(above, parent[level - 1]), len(above))
        return logsumexp(norm.logpdf(y[0], theta["mu"]) + below)

    return theta, {
        "sumout": lambda: sumout.marginalize(logp, Discrete(states, nodes)),
        "by hand": lambda: by_hand,
    }


# Each takes a multiple of its usual size.
MODELS = {
    "Chain, 3 states, 1,000 steps": lambda times: chains(3, 1, 1_000 * times),
    "Chain, 3 states, 10,000 steps": lambda times: chains(3, 1, 10_000 * times),
    "Chain, 10 states, 10,000 steps": lambda times: chains(10, 1, 10_000 * times),
    "Chain, 50 states, 2,000 steps": lambda times: chains(50, 1, 2_000 * times),
    "1,000 chains, 4 states, 100 steps": lambda times: chains(4, 1_000 * times, 100),
    "Time-varying chain, 4 states, 10,000 steps": lambda times: chains(4, 1, 10_000 * times, varying=True),
    "Mixture, 5 states, 100,000 rows": lambda times: mixture(100_000 * times),
    "Ratings, 20,000 items, 100,000 rows": lambda times: ratings(20_000 * times),
    "Capture-recapture, 10,000 animals": lambda times: capture_recapture(10_000 * times),
    "Tree, 4 states, 20,000 nodes": lambda times: tree(20_000 * times),
}

# Only sumout and the code by hand run these.
LARGE = {
    "Chain, 3 states, 1,000,000 steps": lambda: chains(3, 1, 1_000_000),
    "Tree, 4 states, 1,000,000 nodes": lambda: tree(1_000_000),
}
