"""The models of `fits.py`, each in PyMC and JAGS with its discrete variables, and in Stan without them."""

from typing import ClassVar

import numpy as np
from scipy.special import expit


class Occupancy:
    title = "Occupancy"
    parameters = ("presence", "detection")
    start: ClassVar = {}

    def simulate(self, scale):
        rng, sites, visits = np.random.default_rng(1), round(500 * scale), 4
        forest, wind = rng.normal(size=sites), rng.normal(size=(sites, visits))
        occupied = rng.random(sites) < expit(0.4 + forest)
        seen = occupied[:, None] & (rng.random(wind.shape) < expit(-0.7 * wind))
        return {"sites": sites, "visits": visits, "forest": forest, "wind": wind, "seen": 1 * seen}

    def states(self, data):
        return {"occupied": np.ones(data["sites"], int)}

    def pymc(self, data):
        import pymc as pm

        presence, detection = (pm.Normal(name, 0, 2, shape=2) for name in self.parameters)
        occupied = pm.Bernoulli("occupied", logit_p=presence[0] + presence[1] * data["forest"])
        chance = pm.math.invlogit(detection[0] + detection[1] * data["wind"])
        pm.Bernoulli("seen", occupied[:, None] * chance, observed=data["seen"])

    jags = """model {
      for (k in 1:2) { presence[k] ~ dnorm(0, 0.25); detection[k] ~ dnorm(0, 0.25) }
      for (i in 1:sites) {
        occupied[i] ~ dbern(ilogit(presence[1] + presence[2] * forest[i]))
        for (j in 1:visits) {
          seen[i, j] ~ dbern(occupied[i] * ilogit(detection[1] + detection[2] * wind[i, j]))
        }
      }
    }"""

    stan = """
    data {
      int sites; int visits;
      vector[sites] forest; array[sites] vector[visits] wind; array[sites, visits] int seen;
    }
    parameters { vector[2] presence; vector[2] detection; }
    model {
      presence ~ normal(0, 2);
      detection ~ normal(0, 2);
      vector[sites] odds = presence[1] + presence[2] * forest;
      target += -sum(log1p_exp(odds));
      for (i in 1:sites) {
        real there = odds[i] + bernoulli_logit_lpmf(seen[i] | detection[1] + detection[2] * wind[i]);
        target += sum(seen[i]) > 0 ? there : log1p_exp(there);
      }
    }"""


class Recapture:
    """Cormack-Jolly-Seber: each animal is marked at time 0, and survives at a rate set by its weight."""

    title = "Capture-recapture"
    parameters = ("survival", "capture")
    start: ClassVar = {}

    def simulate(self, scale):
        rng, animals, years = np.random.default_rng(2), round(500 * scale), 10
        weight = rng.normal(size=animals)
        lifetime = rng.geometric(expit(-1.1 - 0.5 * weight)) - 1
        caught = (np.arange(years) < lifetime[:, None]) & (rng.random((animals, years)) < 0.55)
        return {"animals": animals, "years": years, "weight": weight, "caught": 1 * caught}

    def states(self, data):
        return {"alive": np.ones_like(data["caught"])}

    def pymc(self, data):
        import pymc as pm

        survival, capture = pm.Normal("survival", 0, 2, shape=2), pm.Beta("capture", 1, 1)
        chance, alive = pm.math.invlogit(survival[0] + survival[1] * data["weight"]), 1
        for year in range(data["years"]):
            alive = pm.Bernoulli(f"alive{year}", alive * chance)
            pm.Bernoulli(f"caught{year}", alive * capture, observed=data["caught"][:, year])

    jags = """model {
      for (k in 1:2) { survival[k] ~ dnorm(0, 0.25) }
      capture ~ dbeta(1, 1)
      for (i in 1:animals) {
        chance[i] <- ilogit(survival[1] + survival[2] * weight[i])
        alive[i, 1] ~ dbern(chance[i])
        for (t in 2:years) { alive[i, t] ~ dbern(alive[i, t - 1] * chance[i]) }
        for (t in 1:years) { caught[i, t] ~ dbern(alive[i, t] * capture) }
      }
    }"""

    stan = """
    data { int animals; int years; vector[animals] weight; array[animals, years] int caught; }
    transformed data {
      vector[animals] known = zeros_vector(animals);  // the years up to the last capture
      int captures = 0;
      for (i in 1:animals) for (t in 1:years) if (caught[i, t]) { known[i] = t; captures += 1; }
    }
    parameters { vector[2] survival; real<lower=0, upper=1> capture; }
    model {
      survival ~ normal(0, 2);
      vector[animals] chance = inv_logit(survival[1] + survival[2] * weight);
      vector[animals] missed = chance * (1 - capture);
      // Never being caught again is a geometric series over the year of death.
      vector[animals] outlived = pow(missed, years - known);
      target += log((1 - chance) .* (1 - outlived) ./ (1 - missed) + outlived);
      target += dot_product(known, log(chance));
      target += captures * log(capture) + (sum(known) - captures) * log1m(capture);
    }"""


class HiddenMarkov:
    title = "Hidden Markov"
    parameters = ("level", "noise", "move")
    start: ClassVar = {"level": [-3, 0, 3], "noise": 1, "move": np.full((3, 3), 0.125) + 0.625 * np.eye(3)}

    def simulate(self, scale):
        rng, steps = np.random.default_rng(3), round(1000 * scale)
        states = np.cumsum(rng.choice(3, steps, p=[0.88, 0.06, 0.06])) % 3
        centre = np.array([-3.0, 0.0, 3.0])
        return {"steps": steps, "centre": centre, "ones": np.ones(3), "y": rng.normal(centre[states], 1.2)}

    def states(self, data):
        return {"state": 1 + np.digitize(data["y"], [-1.5, 1.5])}

    def pymc(self, data):
        import pymc as pm

        level, noise = pm.Normal("level", data["centre"], 0.5), pm.HalfNormal("noise", 2)
        move = pm.Dirichlet("move", np.ones((3, 3)))
        state = pm.DiscreteUniform("state", 0, 2, shape=data["steps"])
        pm.Potential("moves", pm.math.log(move[state[:-1], state[1:]]))
        pm.Normal("y", level[state], noise, observed=data["y"])

    jags = """model {
      for (k in 1:3) { level[k] ~ dnorm(centre[k], 4); move[k, 1:3] ~ ddirch(ones) }
      noise ~ dnorm(0, 0.25) T(0, )
      state[1] ~ dcat(ones)
      for (t in 2:steps) { state[t] ~ dcat(move[state[t - 1], 1:3]) }
      for (t in 1:steps) { y[t] ~ dnorm(level[state[t]], 1 / noise^2) }
    }"""

    stan = """
    data { int steps; vector[3] centre; row_vector[steps] y; }
    parameters { vector[3] level; real<lower=0> noise; row_stochastic_matrix[3, 3] move; }
    model {
      level ~ normal(centre, 0.5);
      noise ~ normal(0, 2);
      matrix[3, steps] emitted;
      for (k in 1:3) emitted[k] = square(y - level[k]) * (-0.5 / square(noise));
      target += hmm_marginal(emitted, move, uniform_simplex(3)) - steps * log(noise);
    }"""


MODELS = {"occupancy": Occupancy(), "recapture": Recapture(), "hmm": HiddenMarkov()}
