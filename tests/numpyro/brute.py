"""The sum of `exp(log_density)` over every state, with NumPyro alone."""

import itertools

import jax
import numpy as np
from numpyro.infer.util import log_density
from scipy.special import logsumexp

import sumout.numpyro


def all_states(supports):
    """`supports[name]` is the values and the shape. States are stacked along a first axis."""
    grids = [
        np.array(list(itertools.product(values, repeat=int(np.prod(shape))))).reshape(-1, *shape)
        for values, shape in supports.values()
    ]
    rows = np.indices([len(grid) for grid in grids]).reshape(len(grids), -1)
    return {name: grid[row] for name, grid, row in zip(supports, grids, rows, strict=True)}


def joint(model, args, point, states):
    return np.asarray(jax.jit(jax.vmap(lambda z: log_density(model, args, {}, point | z)[0]))(states))


def brute_force(model, args, point, supports):
    return logsumexp(joint(model, args, point, all_states(supports)))


def density(model, args, point):
    return float(jax.jit(lambda at: log_density(model, args, {}, at)[0])(point))


def summed(model, args, point, **options):
    return density(sumout.numpyro.marginalize(model, **options), args, point)
