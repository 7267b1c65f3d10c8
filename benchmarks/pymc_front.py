"""sumout beside pymc-extras and PyMC's default Gibbs-within-NUTS, on models that all three can run.

    python benchmarks/pymc_front.py [fresh] [gradient]

fresh:    for each model and engine, two processes that share empty disk caches for Numba and XLA. The first
          times the first gradient of a new model. The second times it again, and then samples.
gradient: one value and gradient, also beside the same model written as a plain JAX density.

pymc-extras pins an older PyMC, although it runs on this one: pip install --no-deps pymc-extras==0.15.1
"""

import json
import logging
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import nutpie  # noqa: F401 - imported before any clock starts, like PyTensor's backends
import pymc as pm
import pymc_extras as pmx
import pytensor.link.jax.dispatch
import pytensor.link.numba.dispatch  # noqa: F401
from jax.scipy import stats
from pymc_extras.distributions import DiscreteMarkovChain
from timing import CPU, afresh, least_milliseconds, print_table, timed

import sumout
import sumout.pymc

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore")
logging.getLogger("pymc").setLevel(logging.CRITICAL)

RUN = {"draws": 1000, "tune": 500, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
GIBBS_RUN = RUN | {"draws": 200, "tune": 100}  # Each sweep evaluates the density once for each label.


# Each gives a PyMC model, and the same as a plain density of `z` and the transformed parameters.


def mixture(n, states=3):
    rng = np.random.default_rng(0)
    y, centres = rng.normal(3.0 * rng.integers(states, size=n)), 3.0 * np.arange(states)
    with pm.Model() as model:
        mu = pm.Normal("mu", centres, 1)
        z = pm.Categorical("z", pm.Dirichlet("weights", np.ones(states)), shape=n)
        pm.Normal("y", mu[z], 1, observed=y)

    def logp(z, mu, free):
        log_weights = jax.nn.log_softmax(jnp.append(free, -free.sum()))
        prior = stats.norm.logpdf(mu, centres).sum() + log_weights.sum() + jax.lax.lgamma(states + 1.0)
        return prior + log_weights[z].sum() + stats.norm.logpdf(y, mu[z]).sum()

    return model, sumout.marginalize(logp, sumout.Discrete(states, n))


def occupancy(n, visits=4):
    rng = np.random.default_rng(0)
    forest = rng.normal(size=n)
    y = rng.binomial(visits, 0.4 * (rng.logistic(size=n) < forest))
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2, shape=2)
        z = pm.Bernoulli("z", logit_p=beta[0] + beta[1] * forest, shape=n)
        pm.Binomial("y", visits, z * pm.Beta("p", 2, 2), observed=y)

    def logp(z, beta, log_odds):
        p = jax.nn.sigmoid(log_odds)
        prior = stats.norm.logpdf(beta, 0, 2).sum() + stats.beta.logpdf(p, 2, 2) + jnp.log(p * (1 - p))
        present = stats.bernoulli.logpmf(z, jax.nn.sigmoid(beta[0] + beta[1] * forest)).sum()
        return prior + present + stats.binom.logpmf(y, visits, z * p).sum()

    return model, sumout.marginalize(logp, sumout.Discrete(2, n))


def chain(n, states=3):
    rng = np.random.default_rng(0)
    jumps = (rng.random(n) < 0.2) * rng.integers(states, size=n)
    y, centres = rng.normal(3.0 * (jumps.cumsum() % states)), 3.0 * np.arange(states)
    with pm.Model() as model:
        move = pm.math.softmax(pm.Normal("move", 2 * np.eye(states), 1), axis=-1)
        mu = pm.Normal("mu", centres, 1)
        z = DiscreteMarkovChain("z", P=move, init_dist=pm.Categorical.dist(np.ones(states) / states), shape=n)
        pm.Normal("y", mu[z], 1, observed=y)

    def logp(z, move, mu):
        prior = stats.norm.logpdf(move, 2 * np.eye(states)).sum() + stats.norm.logpdf(mu, centres).sum()
        path = jax.nn.log_softmax(move)[z[:-1], z[1:]].sum() - jnp.log(states)
        return prior + path + stats.norm.logpdf(y, mu[z]).sum()

    return model, sumout.marginalize(logp, sumout.Discrete(states, n))


SMALL = {
    "Chain, 500 steps": lambda: chain(500),
    "Mixture, 1,000 rows": lambda: mixture(1000),
    "Occupancy, 500 sites": lambda: occupancy(500),
}
LARGE = {
    "Chain, 10,000 steps": lambda: chain(10_000),
    "Chain, 2,000 steps, 10 states": lambda: chain(2000, 10),
    "Mixture, 20,000 rows": lambda: mixture(20_000),
    "Occupancy, 10,000 sites": lambda: occupancy(10_000),
}
ENGINES = {
    "sumout": sumout.pymc.marginalize,
    "pymc-extras": lambda model: pmx.marginalize(model, ["z"]),
    "Gibbs": lambda model: model,
}


def gradient_call(model):
    """What PyMC's NUTS calls at each step."""
    point = model.initial_point()
    function = model.logp_dlogp_function(ravel_inputs=True, initial_point=point)
    flat = np.concatenate([point[x.name] for x in model.continuous_value_vars], axis=None)
    return lambda: function(flat)


def plain_call(model, density):
    """From NumPy to NumPy, as a sampler on the host needs it."""
    point = model.initial_point()
    parameters = [point[x.name] for x in model.continuous_value_vars]
    function = jax.jit(jax.value_and_grad(density, range(len(parameters))))
    return lambda: [np.asarray(x) for x in jax.tree.leaves(function(*parameters))]


def sample(engine, model):
    if engine == "sumout":
        return sumout.pymc.sample(model=model, **RUN)
    if engine == "pymc-extras":
        return pm.sample(model=ENGINES[engine](model), **RUN)
    occupied = {"z": np.ones(model["z"].type.shape, int)} if "p" in model else None
    return pm.sample(model=model, initvals=occupied, **GIBBS_RUN)


def effective_per_second(engine, model):
    trace, seconds = timed(lambda: sample(engine, model), CPU)
    sizes = az.ess(trace, var_names=[rv.name for rv in model.free_RVs if rv.name != "z"])
    return min(float(x.min()) for x in sizes.values()) / seconds


def in_this_process(engine, name, sampling=False):
    model, _ = SMALL[name]()
    _, seconds = timed(lambda: gradient_call(ENGINES[engine](model))(), CPU)
    return [seconds, *([effective_per_second(engine, model)] if sampling else [])]


def in_two_processes(case):
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            "PYTENSOR_FLAGS": f"base_compiledir={folder}",
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        return afresh(*case, **caches) + afresh(*case, "sampling", **caches)


def fresh():
    cases = [(engine, name) for name in SMALL for engine in ENGINES]
    with ThreadPoolExecutor(2) as pool:
        found = dict(zip(cases, pool.map(in_two_processes, cases), strict=True))
    titles = [
        "First gradient of a new model, s",
        "First gradient with warm caches, s",
        "Effective samples / s",
    ]
    for i, title in enumerate(titles):
        print_table(title, ENGINES, {name: [found[engine, name][i] for engine in ENGINES] for name in SMALL})


def gradient():
    rows = {}
    for name, build in (SMALL | LARGE).items():
        model, density = build()
        calls = [gradient_call(sumout.pymc.marginalize(model)), plain_call(model, density)]
        if name.startswith("Chain"):  # It compiles slowly.
            calls.append(gradient_call(ENGINES["pymc-extras"](model)))
        ours, plain, *theirs = least_milliseconds(calls)
        rows[name] = [ours, plain, ours / plain, *(theirs or [None])]
    print_table("Value and gradient, ms", ["sumout", "Plain density", "Ratio", "pymc-extras"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(in_this_process(*sys.argv[2:])))
    else:
        for part in sys.argv[1:] or ["fresh", "gradient"]:
            {"fresh": fresh, "gradient": gradient}[part]()
