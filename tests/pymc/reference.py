"""Brute force over a model's discrete states, through PyMC's own density on the Python backend."""

import itertools

import numpy as np
import pymc as pm
from arviz_base import from_dict
from pytensor.compile.mode import Mode
from scipy.special import logsumexp

PYTHON = Mode(linker="py", optimizer="fast_compile")


def compiled(model, outputs):
    return model.compile_fn(outputs, inputs=model.value_vars, mode=PYTHON, on_unused_input="ignore")


def point_of(model, summed=None):
    """A point near the initial one, without the summed variables."""
    rng, start = np.random.default_rng(0), model.initial_point(0)
    summed = [x.name for x in model.discrete_value_vars] if summed is None else summed
    return {
        name: x + 0.3 * rng.normal(size=x.shape) if x.dtype.kind == "f" else x
        for name, x in start.items()
        if name not in summed
    }


class BruteForce:
    """`values` gives, for each summed variable, the values that its elements run over."""

    def __init__(self, model, values):
        start = model.initial_point(0)
        grids = [
            [np.reshape(x, start[name].shape) for x in itertools.product(own, repeat=start[name].size)]
            for name, own in values.items()
        ]
        self.model = model
        self.states = [dict(zip(values, state, strict=True)) for state in itertools.product(*grids)]
        self._logp = compiled(model, model.logp())

    def table(self, point):
        with np.errstate(all="ignore"):
            return np.array([self._logp(point | state) for state in self.states])

    def total(self, point):
        return logsumexp(self.table(point))

    def weights(self, point):
        table = self.table(point)
        return np.exp(table - logsumexp(table))

    def stacked(self, name):
        return np.stack([state[name] for state in self.states])

    def leave_one_out(self, point, name):
        """For each observation, the evidence less that of the model without its term."""
        model = self.model
        terms = dict(zip(model.basic_RVs + model.potentials, model.logp(sum=False), strict=True))
        own = terms.pop(model[name])
        function = compiled(model, [own, pm.math.sum([x.sum() for x in terms.values()])])
        with np.errstate(all="ignore"):
            pointwise, rest = map(np.array, zip(*(function(point | z) for z in self.states), strict=True))
        flat = pointwise.reshape(len(rest), -1)
        without = [logsumexp(rest + np.delete(flat, i, 1).sum(1)) for i in range(flat.shape[1])]
        return logsumexp(rest + flat.sum(1)) - np.reshape(without, pointwise.shape[1:])


def trace_at(model, point, draws=1, chains=1):
    """A trace in which every draw is this point."""
    rvs = [rv for rv in model.free_RVs if model.rvs_to_values[rv].name in point]
    inputs = [model.rvs_to_values[rv] for rv in rvs]
    values = model.compile_fn(model.replace_rvs_by_values(rvs), inputs=inputs, mode=PYTHON)(point)
    posterior = {
        rv.name: np.broadcast_to(x, (chains, draws, *x.shape)) for rv, x in zip(rvs, values, strict=True)
    }
    dims = {name: list(own) for name, own in model.named_vars_to_dims.items() if name in posterior}
    coords = {name: list(labels) for name, labels in model.coords.items() if labels is not None}
    return from_dict({"posterior": posterior}, dims=dims, coords=coords)
