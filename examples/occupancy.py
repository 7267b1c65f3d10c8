"""How many sites are occupied, when a visit can miss the species? A site-occupancy model in PyMC.

Run `python examples/occupancy.py`. It prints an ArviZ summary and saves a plot in examples/output/.
"""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from plots import save
from scipy.special import expit

import sumout.pymc


def simulate(sites=250):
    """Each site has its forest cover, and one to four visits, each with its own wind."""
    rng = np.random.default_rng(0)
    forest = rng.normal(size=sites)
    occupied = rng.random(sites) < expit(0.3 + 1.2 * forest)
    site = np.repeat(np.arange(sites), rng.integers(1, 5, sites))
    wind = rng.normal(size=len(site))
    seen = occupied[site] & (rng.random(len(site)) < expit(-0.2 - 0.8 * wind))
    return occupied, forest, site, wind, seen.astype(int)


def build(forest, site, wind, seen):
    coords = {"site": range(len(forest)), "visit": range(len(site)), "term": ["intercept", "slope"]}
    with pm.Model(coords=coords) as model:
        habitat = pm.Normal("habitat", 0, 1.5, dims="term")
        detection = pm.Normal("detection", 0, 1.5, dims="term")
        occupied = pm.Bernoulli("occupied", logit_p=habitat[0] + habitat[1] * forest, dims="site")
        pm.Deterministic("occupied_sites", occupied.sum())
        chance = pm.math.invlogit(detection[0] + detection[1] * wind)
        pm.Bernoulli("seen", occupied[site] * chance, observed=seen, dims="visit")
    return model


def plot(counts, probability, truth, forest, visits, found):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.hist(counts, np.arange(counts.min(), counts.max() + 3, 2), color="0.7", label="Posterior")
    left.axvline(truth.sum(), color="black", label="Simulated")
    left.axvline(found.sum(), color="tab:red", linestyle=":", label="Sites with a sighting")
    left.set(xlabel="Occupied sites", ylabel="Draws", title="Sightings understate occupancy")
    left.legend(frameon=False, loc=(0.07, 0.75))
    for count in np.unique(visits):
        shown = ~found & (visits == count)
        right.plot(forest[shown], probability[shown], "o", markersize=4, label=count)
    right.set(xlabel="Forest cover", ylabel="Probability of being occupied", title="Sites with no sighting")
    right.legend(title="Visits", frameon=False)
    save(figure, "occupancy")


def main():
    truth, forest, site, wind, seen = simulate()
    with build(forest, site, wind, seen):
        trace = sumout.pymc.sample(random_seed=0)
        probability = sumout.pymc.marginals(trace)["occupied"].sel(occupied_state=1).mean(["chain", "draw"])
    print(az.summary(trace, var_names=["habitat", "detection", "occupied_sites"]))

    found = np.bincount(site, seen) > 0
    print(f"The species was seen at {found.sum()} sites, and the simulation had it at {truth.sum()}.")
    counts = trace.posterior["occupied_sites"].values.ravel()
    plot(counts, probability.values, truth, forest, np.bincount(site), found)


if __name__ == "__main__":
    main()
