"""Calm and turbulent regimes in daily returns: a hidden Markov model in NumPyro.

Run `python examples/regime_switching.py`. It prints an ArviZ summary and saves a plot in examples/output/.
"""

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS
from plots import save

import sumout.numpyro

numpyro.enable_x64()


def simulate(days=750):
    rng = np.random.default_rng(1)
    regime = np.zeros(days, int)
    for day in range(1, days):
        regime[day] = rng.random() < [0.015, 0.96][regime[day - 1]]
    return regime, rng.normal(0.03, np.array([0.7, 2.0])[regime])


def model(returns):
    stay = numpyro.sample("stay", dist.Beta(10, 1).expand([2]).to_event(1))
    drift = numpyro.sample("drift", dist.Normal(0, 0.5))
    # Regime 1 is the turbulent one by construction, so the labels cannot switch.
    calm = numpyro.sample("calm", dist.HalfNormal(2))
    extra = numpyro.sample("extra", dist.HalfNormal(2))
    volatility = numpyro.deterministic("volatility", jnp.stack([calm, calm + extra]))

    def day(regime, change):
        regime = numpyro.sample("regime", dist.Bernoulli(jnp.where(regime, stay[1], 1 - stay[0])))
        numpyro.sample("returns", dist.Normal(drift, volatility[regime]), obs=change)
        return regime, regime

    _, path = scan(day, 0, returns)
    numpyro.deterministic("turbulent_days", path.sum())


def plot(returns, truth, turbulent, likeliest):
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(10, 5), layout="constrained")
    days = np.arange(len(returns))
    top.plot(returns, color="black", linewidth=0.6)
    top.set(ylabel="Return (%)", title="Regimes in a simulated series of returns")
    bottom.fill_between(days, truth, step="mid", color="0.85", label="True regime")
    bottom.plot(turbulent, label="Posterior probability")
    bottom.step(days, likeliest, where="mid", linestyle=":", label="Likeliest path")
    bottom.set(xlabel="Day", ylabel="Turbulent")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    save(figure, "regime_switching")


def main():
    truth, returns = simulate()
    marginal = sumout.numpyro.marginalize(model)
    mcmc = MCMC(NUTS(marginal), num_warmup=500, num_samples=500, num_chains=2, chain_method="sequential")
    mcmc.run(jax.random.key(0), returns)

    samples = sumout.numpyro.recover(marginal, jax.random.key(1), mcmc.get_samples(True), returns)
    pointwise = sumout.numpyro.log_likelihood(marginal, samples, returns)
    trace = az.from_dict({"posterior": jax.device_get(samples), "log_likelihood": jax.device_get(pointwise)})
    print(az.summary(trace, var_names=["stay", "drift", "volatility", "turbulent_days"]))
    print(f"The simulation had {truth.sum()} turbulent days.\n\n{az.loo(trace)}")

    turbulent = sumout.numpyro.marginals(marginal, samples, returns)["regime"][..., 1].mean((0, 1))
    centre = {name: x.mean((0, 1)) for name, x in samples.items()}
    plot(returns, truth, turbulent, sumout.numpyro.mode(marginal, centre, returns)["regime"])


if __name__ == "__main__":
    main()
