"""sumout beside NumPyro's enumeration, on models that both can run.

    python benchmarks/numpyro_front.py [first] [gradient] [sampling]

first:    seconds to the first gradient in a fresh process, imports aside: as NUTS starts, and under one jit.
gradient: one value and gradient on chains, also beside the same model written as a plain density.
sampling: the least bulk effective sample size of a NUTS run, per second, warm-up and compilation included.
"""

import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib import funsor
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_value
from numpyro.infer.util import initialize_model, log_density

import sumout
import sumout.numpyro

jax.config.update("jax_enable_x64", True)
warnings.filterwarnings("ignore", "Some algorithms will automatically enumerate")

CLOCK = time.process_time  # steadier than the wall clock on a shared machine; pin to one core to match it


def means(states):
    return numpyro.sample("mu", dist.Normal(3.0 * jnp.arange(states), 1).to_event(1))


def mixture(n, states=3):
    rng = np.random.default_rng(0)
    y = jnp.asarray(rng.normal(3.0 * rng.integers(states, size=n)))

    def model():
        weights, mu = numpyro.sample("weights", dist.Dirichlet(jnp.ones(states))), means(states)
        with numpyro.plate("rows", n):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("y", dist.Normal(mu[z], 1), obs=y)

    return model, {"weights": jnp.ones(states) / states, "mu": 3.0 * jnp.arange(states)}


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

    return model, {"beta": jnp.array([0.0, 1.0]), "p": jnp.array(0.5)}


def series(n, states):
    rng = np.random.default_rng(0)
    jumps = (rng.random(n) < 0.2) * rng.integers(states, size=n)
    return jnp.asarray(rng.normal(3.0 * (jumps.cumsum() % states)))


def chain(n, states=3):
    y = series(n, states)

    def model():
        move, mu = (
            numpyro.sample("move", dist.Dirichlet(jnp.ones((states, states))).to_event(1)),
            means(states),
        )

        def step(z, y_t):
            z = numpyro.sample("z", dist.Categorical(move[z]))
            numpyro.sample("y", dist.Normal(mu[z], 1), obs=y_t)
            return z, None

        scan(step, 0, y)

    return model, {"move": 0.8 * jnp.eye(states) + 0.2 / states, "mu": 3.0 * jnp.arange(states)}


def plain_chain(n, states):
    y = series(n, states)

    def logp(z, at):
        move, mu = at["move"], at["mu"]
        prior = dist.Dirichlet(jnp.ones(states)).log_prob(move).sum()
        prior += dist.Normal(3.0 * jnp.arange(states), 1).log_prob(mu).sum()
        path = jnp.log(move[0, z[0]]) + jnp.log(move[z[:-1], z[1:]]).sum()
        return prior + path + jax.scipy.stats.norm.logpdf(y, mu[z]).sum()

    return sumout.marginalize(logp, sumout.Discrete(states, n))


MODELS = {
    "mixture, 5,000 rows": lambda: mixture(5000),
    "occupancy, 2,000 sites": lambda: occupancy(2000),
    "chain, 1,000 steps": lambda: chain(1000),
}


def density(engine, model):
    if engine == "sumout":
        marginal = sumout.numpyro.marginalize(model)
        return lambda at: log_density(marginal, (), {}, at)[0]
    return lambda at: funsor.log_density(funsor.enum(funsor.config_enumerate(model), -3), (), {}, at)[0]


def start_of_nuts(engine, name):
    model, point = MODELS[name]()
    start = CLOCK()
    model = sumout.numpyro.marginalize(model) if engine == "sumout" else model
    found = initialize_model(jax.random.key(0), model, init_strategy=init_to_value(values=point))
    jax.block_until_ready(found.param_info.z_grad)
    return CLOCK() - start


def first_gradient(engine, name):
    model, point = MODELS[name]()
    start = CLOCK()
    jax.block_until_ready(jax.jit(jax.value_and_grad(density(engine, model)))(point))
    return CLOCK() - start


def effective_per_second(engine, name):
    model, point = MODELS[name]()
    start = CLOCK()
    model = sumout.numpyro.marginalize(model) if engine == "sumout" else model
    kernel = NUTS(model, init_strategy=init_to_value(values=point))
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    samples = jax.device_get(mcmc.get_samples(group_by_chain=True))
    seconds = CLOCK() - start
    return min(effective_sample_size(x).min() for x in samples.values()) / seconds


def compare_afresh(measure, unit, repeats, best):
    print(f"\n{unit:<28}{'sumout':>10}{'enumeration':>13}")
    for name in MODELS:
        found = {"sumout": [], "enumeration": []}
        for engine in [*found] * repeats:
            command = [sys.executable, __file__, "--one", measure.__name__, engine, name]
            found[engine].append(float(subprocess.check_output(command)))
        print(f"{name:<28}{best(found['sumout']):>10.2f}{best(found['enumeration']):>13.2f}", flush=True)


def gradients():
    print(f"\n{'Value and gradient, ms':<28}{'sumout':>10}{'enumeration':>13}{'plain density':>15}")
    for n, states in (1000, 3), (10_000, 3), (2000, 10):
        model, point = chain(n, states)
        densities = [density("sumout", model), density("enumeration", model), plain_chain(n, states)]
        compiled = [jax.jit(jax.value_and_grad(f)) for f in densities]
        values = [f(point)[0] for f in compiled]
        np.testing.assert_allclose(values, values[0], rtol=1e-9)
        least = np.full(len(compiled), np.inf)
        for _ in range(200):
            for i, f in enumerate(compiled):
                start = time.perf_counter()
                jax.block_until_ready(f(point))
                least[i] = min(least[i], 1000 * (time.perf_counter() - start))
        label = f"{n:,} steps, {states} states"
        print(f"{label:<28}{least[0]:>10.3f}{least[1]:>13.3f}{least[2]:>15.3f}", flush=True)


def first_gradients():
    compare_afresh(start_of_nuts, "First gradient of NUTS, s", 2, min)
    compare_afresh(first_gradient, "First gradient under jit, s", 2, min)


PARTS = {
    "first": first_gradients,
    "gradient": gradients,
    "sampling": lambda: compare_afresh(effective_per_second, "Effective samples / s", 1, max),
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measures = {f.__name__: f for f in (start_of_nuts, first_gradient, effective_per_second)}
        print(measures[sys.argv[2]](*sys.argv[3:]))
    else:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
