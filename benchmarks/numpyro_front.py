"""sumout beside NumPyro's enumeration, on models that both can run.

    python benchmarks/numpyro_front.py [first] [start] [sampling] [gradient]

first:    seconds to the first gradient under one jit, in a fresh process, imports aside.
start:    the same as NUTS takes it, outside jit.
sampling: the least bulk effective sample size of a NUTS run, per second, warm-up and compilation included.
gradient: one value and gradient, also beside the same model written as a plain density.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy import stats
from numpyro.contrib import funsor
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_value
from numpyro.infer.util import initialize_model, log_density
from timing import CPU, afresh, least_milliseconds, print_table, timed

import sumout
import sumout.numpyro

jax.config.update("jax_enable_x64", True)
warnings.filterwarnings("ignore", "Some algorithms will automatically enumerate")


# Each gives a NumPyro model, a point, and the same model as a plain density of that point.


def mixture(n, states=3):
    rng = np.random.default_rng(0)
    y, centres = jnp.asarray(rng.normal(3.0 * rng.integers(states, size=n))), 3.0 * np.arange(states)

    def model():
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(states)))
        mu = numpyro.sample("mu", dist.Normal(centres, 1).to_event(1))
        with numpyro.plate("rows", n):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("y", dist.Normal(mu[z], 1), obs=y)

    def logp(z, at):
        prior = stats.dirichlet.logpdf(at["weights"], np.ones(states))
        prior += stats.norm.logpdf(at["mu"], centres).sum()
        return prior + jnp.log(at["weights"])[z].sum() + stats.norm.logpdf(y, at["mu"][z]).sum()

    point = {"weights": jnp.ones(states) / states, "mu": jnp.asarray(centres)}
    return model, point, sumout.marginalize(logp, sumout.Discrete(states, n))


def occupancy(n, visits=4):
    rng = np.random.default_rng(0)
    forest = rng.normal(size=n)
    y = jnp.asarray((rng.logistic(size=n) < forest) & (rng.random((visits, n)) < 0.5), int)

    def model():
        beta = numpyro.sample("beta", dist.Normal(jnp.zeros(2), 2).to_event(1))
        p = numpyro.sample("p", dist.Beta(2, 2))
        with numpyro.plate("sites", n):
            z = numpyro.sample("z", dist.Bernoulli(logits=beta[0] + beta[1] * forest))
            with numpyro.plate("visits", visits):
                numpyro.sample("y", dist.Bernoulli(z * p), obs=y)

    def logp(z, at):
        beta, p = at["beta"], at["p"]
        prior = stats.norm.logpdf(beta, 0, 2).sum() + stats.beta.logpdf(p, 2, 2)
        present = stats.bernoulli.logpmf(z, jax.nn.sigmoid(beta[0] + beta[1] * forest)).sum()
        return prior + present + stats.bernoulli.logpmf(y, z * p).sum()

    point = {"beta": jnp.array([0.0, 1.0]), "p": jnp.array(0.5)}
    return model, point, sumout.marginalize(logp, sumout.Discrete(2, n))


def chain(n, states=3):
    rng = np.random.default_rng(0)
    jumps = (rng.random(n) < 0.2) * rng.integers(states, size=n)
    y, centres = jnp.asarray(rng.normal(3.0 * (jumps.cumsum() % states))), 3.0 * np.arange(states)

    def model():
        move = numpyro.sample("move", dist.Dirichlet(jnp.ones((states, states))).to_event(1))
        mu = numpyro.sample("mu", dist.Normal(centres, 1).to_event(1))

        def step(z, y_t):
            z = numpyro.sample("z", dist.Categorical(move[z]))
            numpyro.sample("y", dist.Normal(mu[z], 1), obs=y_t)
            return z, None

        scan(step, 0, y)

    def logp(z, at):
        move, mu = at["move"], at["mu"]
        prior = dist.Dirichlet(jnp.ones(states)).log_prob(move).sum()
        prior += dist.Normal(centres, 1).log_prob(mu).sum()
        path = jnp.log(move[0, z[0]]) + jnp.log(move[z[:-1], z[1:]]).sum()
        return prior + path + stats.norm.logpdf(y, mu[z]).sum()

    point = {"move": 0.8 * jnp.eye(states) + 0.2 / states, "mu": jnp.asarray(centres)}
    return model, point, sumout.marginalize(logp, sumout.Discrete(states, n))


MODELS = {
    "Mixture, 5,000 rows": lambda: mixture(5000),
    "Occupancy, 2,000 sites": lambda: occupancy(2000),
    "Chain, 1,000 steps": lambda: chain(1000),
}
LONGER_CHAINS = {
    "Chain, 10,000 steps": lambda: chain(10_000),
    "Chain, 2,000 steps, 10 states": lambda: chain(2000, 10),
}
ENGINES = ["sumout", "Enumeration"]


def density(engine, model):
    if engine == "sumout":
        marginal = sumout.numpyro.marginalize(model)
        return lambda at: log_density(marginal, (), {}, at)[0]
    return lambda at: funsor.log_density(funsor.enum(funsor.config_enumerate(model), -3), (), {}, at)[0]


def gradient_call(function, point):
    compiled = jax.jit(jax.value_and_grad(function))
    return lambda: compiled(point)


def first_gradient(engine, model, point):
    return timed(lambda: gradient_call(density(engine, model), point)(), CPU)[1]


def for_nuts(engine, model):
    return sumout.numpyro.marginalize(model) if engine == "sumout" else model


def start_of_nuts(engine, model, point):
    def start():
        found = initialize_model(
            jax.random.key(0), for_nuts(engine, model), init_strategy=init_to_value(values=point)
        )
        return found.param_info.z_grad

    return timed(start, CPU)[1]


def effective_per_second(engine, model, point):
    def sample():
        kernel = NUTS(for_nuts(engine, model), init_strategy=init_to_value(values=point))
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=4000, progress_bar=False)
        mcmc.run(jax.random.key(0))
        return jax.device_get(mcmc.get_samples(group_by_chain=True))

    samples, seconds = timed(sample, CPU)
    return min(float(effective_sample_size(x).min()) for x in samples.values()) / seconds


def compare_afresh(title, measure, repeats, best):
    rows = {}
    for name in MODELS:
        runs = [[afresh(measure.__name__, engine, name) for engine in ENGINES] for _ in range(repeats)]
        rows[name] = best(runs, axis=0)
    print_table(title, ENGINES, rows)


def gradient():
    rows = {}
    for name, build in (MODELS | LONGER_CHAINS).items():
        model, point, plain = build()
        functions = [density("sumout", model), plain, density("Enumeration", model)]
        ours, plain, theirs = least_milliseconds([gradient_call(f, point) for f in functions])
        rows[name] = [ours, plain, ours / plain, theirs]
    print_table("Value and gradient, ms", ["sumout", "Plain density", "Ratio", "Enumeration"], rows)


PARTS = {
    "first": lambda: compare_afresh("First gradient under one `jit`, s", first_gradient, 2, np.min),
    "start": lambda: compare_afresh("First gradient as NUTS starts, s", start_of_nuts, 1, np.min),
    "sampling": lambda: compare_afresh("Effective samples / s", effective_per_second, 1, np.max),
    "gradient": gradient,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure, engine, name = sys.argv[2:]
        measures = {f.__name__: f for f in (first_gradient, start_of_nuts, effective_per_second)}
        print(measures[measure](engine, *MODELS[name]()[:2]))
    else:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
