"""How many animals are there, when each visit counts only some? An N-mixture model in PyMC.

Run `python examples/abundance.py`. It prints an ArviZ summary and saves a plot in examples/output/.
"""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from plots import save
from scipy.special import expit

import sumout.pymc


def simulate(sites=80, visits=4):
    """Each site has its forest cover, and each visit its wind. A tenth of the visits were never made."""
    rng = np.random.default_rng(0)
    forest, wind = rng.normal(size=sites), rng.normal(size=(sites, visits))
    animals = rng.poisson(np.exp(2.0 + 0.6 * forest))
    counts = rng.binomial(animals[:, None], expit(-0.3 - 0.8 * wind))
    return animals, forest, wind, np.ma.masked_array(counts, rng.random(counts.shape) < 0.1)


def build(forest, wind, counts):
    coords = {"site": range(len(forest)), "visit": range(wind.shape[1]), "term": ["intercept", "slope"]}
    with pm.Model(coords=coords) as model:
        habitat = pm.Normal("habitat", [2, 0], 1, dims="term")
        detection = pm.Normal("detection", 0, 1, dims="term")
        animals = pm.Poisson("animals", pm.math.exp(habitat[0] + habitat[1] * forest), dims="site")
        pm.Deterministic("total", animals.sum())
        chance = pm.math.invlogit(detection[0] + detection[1] * wind)
        pm.Binomial("counts", animals[:, None], chance, observed=counts, dims=("site", "visit"))
    return model


def plot(posterior, truth, greatest):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.hist(posterior["total"].values.ravel(), 40, color="0.7", label="Posterior")
    left.axvline(truth.sum(), color="black", label="Simulated")
    left.axvline(greatest.sum(), color="tab:red", linestyle=":", label="Greatest counts")
    left.set(xlabel="Animals at all sites", ylabel="Draws", title="Counts understate abundance")
    left.legend(frameon=False, loc="center right")
    low, middle, high = posterior["animals"].quantile([0.05, 0.5, 0.95], ["chain", "draw"]).values
    right.errorbar(truth, middle, [middle - low, high - middle], fmt="o", markersize=4, linewidth=1)
    right.axline((0, 0), slope=1, color="0.7", zorder=0)
    right.set(xlabel="Simulated", ylabel="Median and 90% interval", title="Animals at each site")
    save(figure, "abundance")


def main():
    truth, forest, wind, counts = simulate()
    trace = sumout.pymc.sample(model=build(forest, wind, counts), random_seed=0)
    print(az.summary(trace, var_names=["habitat", "detection", "total"]))
    print(f"The simulation had {truth.sum()} animals. Summed over: {trace.posterior.attrs['sumout_ranges']}")
    plot(trace.posterior, truth, counts.max(1))


if __name__ == "__main__":
    main()
