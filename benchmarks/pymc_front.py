"""sumout beside pymc-extras and PyMC's default Gibbs-within-NUTS, on models that all three can run.

    python benchmarks/pymc_front.py [first] [sampling] [gradient] [--cached]

first:    seconds from a built model to its first gradient on the default backend.
sampling: the least bulk effective sample size of the continuous variables, per second of the whole call.
gradient: one value and gradient on chains, also beside the same model written as a plain JAX density.

The first two run each case in a process of its own, imports aside, as for a model that is new: Numba's disk
cache is off. With --cached it is on, and the better of two runs counts.

pymc-extras 0.12 fails on this PyTensor, and later releases pin an older PyMC although they run on this one:
    pip install --no-deps pymc-extras==0.15.1
"""

import logging
import multiprocessing
import sys
import time
import warnings

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import nutpie  # noqa: F401 - imported before any clock starts, like PyTensor's backends
import pymc as pm
import pymc_extras as pmx
import pytensor.link.jax.dispatch
import pytensor.link.numba.dispatch
from pymc_extras.distributions import DiscreteMarkovChain

import sumout
import sumout.pymc

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore")
logging.getLogger("pymc").setLevel(logging.CRITICAL)

CACHED = pytensor.config.numba__cache = "--cached" in sys.argv
CLOCK = time.process_time  # steadier than the wall clock on a shared machine; chains run one after another
RUN = {"draws": 1000, "tune": 500, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
GIBBS_RUN = RUN | {"draws": 200, "tune": 100}  # Each sweep evaluates the density once for each label.


def mixture(n=1000, states=3):
    rng = np.random.default_rng(0)
    y = rng.normal(3.0 * rng.integers(states, size=n))
    with pm.Model() as model:
        mu = pm.Normal("mu", 3.0 * np.arange(states), 1)
        z = pm.Categorical("z", pm.Dirichlet("weights", np.ones(states)), shape=n)
        pm.Normal("y", mu[z], 1, observed=y)
    return model


def occupancy(n=500, visits=4):
    rng = np.random.default_rng(0)
    forest = rng.normal(size=n)
    y = rng.binomial(visits, 0.4 * (rng.logistic(size=n) < forest))
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2, shape=2)
        z = pm.Bernoulli("z", logit_p=beta[0] + beta[1] * forest, shape=n)
        pm.Binomial("y", visits, z * pm.Beta("p", 2, 2), observed=y)
    return model


def series(n, states):
    rng = np.random.default_rng(0)
    jumps = (rng.random(n) < 0.2) * rng.integers(states, size=n)
    return rng.normal(3.0 * (jumps.cumsum() % states))


def chain(n=500, states=3):
    with pm.Model() as model:
        move = pm.math.softmax(pm.Normal("move", 2 * np.eye(states), 1), axis=-1)
        mu = pm.Normal("mu", 3.0 * np.arange(states), 1)
        z = DiscreteMarkovChain("z", P=move, init_dist=pm.Categorical.dist(np.ones(states) / states), shape=n)
        pm.Normal("y", mu[z], 1, observed=series(n, states))
    return model


def plain_chain(n, states):
    y, normal = series(n, states), jax.scipy.stats.norm.logpdf

    def logp(z, at):
        prior = normal(at["move"], 2 * np.eye(states)).sum() + normal(at["mu"], 3.0 * np.arange(states)).sum()
        path = jax.nn.log_softmax(at["move"])[z[:-1], z[1:]].sum() - jnp.log(states)
        return prior + path + normal(y, at["mu"][z]).sum()

    return jax.jit(jax.value_and_grad(sumout.marginalize(logp, sumout.Discrete(states, n))))


MODELS = {"mixture, 1,000 rows": mixture, "occupancy, 500 sites": occupancy, "chain, 500 steps": chain}
MARGINALIZE = {"sumout": sumout.pymc.marginalize, "pymc-extras": lambda model: pmx.marginalize(model, ["z"])}


def gradient_function(model):
    """What PyMC's NUTS calls at each step, and a point for it."""
    point = model.initial_point()
    function = model.logp_dlogp_function(ravel_inputs=True, initial_point=point)
    return function, np.concatenate([point[x.name] for x in model.continuous_value_vars], axis=None)


def first_gradient(engine, name):
    model = MODELS[name]()
    start = CLOCK()
    function, flat = gradient_function(MARGINALIZE.get(engine, lambda model: model)(model))
    function(flat)
    return CLOCK() - start


def effective_per_second(engine, name):
    model = MODELS[name]()
    start = CLOCK()
    if engine == "sumout":
        trace = sumout.pymc.sample(model=model, **RUN)
    elif engine == "pymc-extras":
        trace = pm.sample(model=MARGINALIZE[engine](model), **RUN)
    else:
        trace = pm.sample(
            model=model,
            initvals={"z": np.ones(model["z"].type.shape, int)} if "p" in model else None,
            **GIBBS_RUN,
        )
    seconds = CLOCK() - start
    sizes = az.ess(trace, var_names=[rv.name for rv in model.free_RVs if rv.name != "z"])
    return min(float(x.min()) for x in sizes.values()) / seconds


def compare_afresh(measure, unit, best):
    engines = ["sumout", "pymc-extras", "Gibbs"]
    print(f"\n{unit:<28}" + "".join(f"{engine:>13}" for engine in engines))
    for name in MODELS:
        found = {engine: [] for engine in engines}
        for engine in engines * (2 if CACHED else 1):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                found[engine].append(pool.apply(measure, (engine, name)))
        print(f"{name:<28}" + "".join(f"{best(own):>13.2f}" for own in found.values()), flush=True)


def gradients():
    print(f"\n{'Value and gradient, ms':<28}{'sumout':>13}{'pymc-extras':>13}{'plain density':>15}")
    for n, states in (1000, 3), (10_000, 3), (2000, 10):
        model = chain(n, states)
        ours, theirs = (gradient_function(marginalize(model)) for marginalize in MARGINALIZE.values())
        plain = plain_chain(n, states), {name: model.initial_point()[name] for name in ("move", "mu")}
        calls = [ours, theirs, plain]
        values = [float(function(point)[0]) for function, point in calls]
        np.testing.assert_allclose(values, values[0], rtol=1e-9)
        least = np.full(len(calls), np.inf)
        for _ in range(100):
            for i, (function, point) in enumerate(calls):
                start = time.perf_counter()
                jax.block_until_ready(function(point))
                least[i] = min(least[i], 1000 * (time.perf_counter() - start))
        label = f"{n:,} steps, {states} states"
        print(f"{label:<28}{least[0]:>13.3f}{least[1]:>13.3f}{least[2]:>15.3f}", flush=True)


# In this order, because a process that has run JAX cannot fork.
PARTS = {
    "first": lambda: compare_afresh(first_gradient, "First gradient, s", min),
    "sampling": lambda: compare_afresh(effective_per_second, "Effective samples / s", max),
    "gradient": gradients,
}

if __name__ == "__main__":
    for part in [name for name in PARTS if name in sys.argv] or PARTS:
        PARTS[part]()
