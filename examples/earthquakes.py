"""Three levels of seismic activity in a century of earthquake counts: a Poisson hidden Markov model.

`make demo` runs this. It prints the posterior and saves a plot in examples/output/.
"""

from pathlib import Path

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import norm, poisson
from numpyro.infer import MCMC, NUTS
from plots import save

import sumout

jax.config.update("jax_enable_x64", True)

DATA = Path(__file__).parent / "data"
YEARS, COUNTS = np.loadtxt(DATA / "earthquakes.csv", int, delimiter=",", skiprows=1).T
STATES = ["quiet", "moderate", "active"]
CHAINS = 4


def constrained(theta):
    # Each rate is the last plus a positive gap, so the labels cannot switch.
    return {"rate": jnp.cumsum(jnp.exp(theta["log_gap"])), "move": jax.nn.softmax(theta["logit"])}


def logp(state, theta):
    """The joint log density, with the state of every year in plain sight."""
    rate, move = constrained(theta)["rate"], constrained(theta)["move"]
    prior = norm.logpdf(theta["log_gap"], np.log(10), 0.5).sum()
    prior += norm.logpdf(theta["logit"], 2 * np.eye(3), 1).sum()
    path = np.log(1 / 3) + jnp.log(move[state[:-1], state[1:]]).sum()
    return prior + path + poisson.logpmf(COUNTS, rate[state]).sum()


def plot(rates, probabilities):
    figure, (top, bottom) = plt.subplots(
        2, sharex=True, figsize=(10, 5.5), height_ratios=[2, 1], layout="constrained"
    )
    colours = ["#4477aa", "#ddaa33", "#bb5566"]
    top.plot(YEARS, COUNTS, ".-", color="0.25", linewidth=0.6, label="count")
    top.step(
        YEARS, probabilities @ rates, where="mid", color="black", linewidth=1.5, label="posterior mean rate"
    )
    for rate, colour in zip(rates, colours, strict=True):
        top.axhline(rate, color=colour, linestyle="--", linewidth=1)
    top.set(title="Earthquakes of magnitude 7 or more, worldwide", ylabel="Earthquakes in the year", ylim=0)
    labels = [f"{name} ({rate:.1f} a year)" for name, rate in zip(STATES, rates, strict=True)]
    bottom.stackplot(YEARS, probabilities.T, colors=colours, labels=labels, step="mid")
    bottom.set(xlabel="Year", ylabel="State probability", xlim=YEARS[[0, -1]], ylim=(0, 1))
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    save(figure, "earthquakes")


def main():
    marginal = sumout.marginalize(logp, sumout.Discrete(3, COUNTS.shape))
    start = {"log_gap": np.log([10.0, 10, 10]), "logit": 2 * np.eye(3)}
    print(marginal.explain(start), end="\n\n")

    rng = np.random.default_rng(0)
    starts = {name: x + 0.2 * rng.normal(size=(CHAINS, *x.shape)) for name, x in start.items()}
    sampler = NUTS(potential_fn=lambda theta: -marginal(theta), target_accept_prob=0.9)
    mcmc = MCMC(sampler, num_warmup=500, num_samples=1000, num_chains=CHAINS, chain_method="vectorized")
    mcmc.run(jax.random.key(0), init_params=starts)

    posterior = jax.device_get(jax.vmap(jax.vmap(constrained))(mcmc.get_samples(group_by_chain=True)))
    coords, dims = dict.fromkeys(["state", "next"], STATES), {"rate": ["state"], "move": ["state", "next"]}
    print(az.summary(az.from_dict({"posterior": posterior}, coords=coords, dims=dims)))
    print(f"Divergences: {mcmc.get_extra_fields()['diverging'].sum()}")
    plot(posterior["rate"].mean((0, 1)), np.asarray(jax.vmap(marginal.marginals)(mcmc.get_samples()).mean(0)))


if __name__ == "__main__":
    main()
