"""The log density of a marginal model as a JAX function of one vector, and points to start from."""

import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np
import pymc as pm
from jax import Array
from pymc.initial_point import PointType as Point
from pymc.initial_point import StartDict, convert_str_to_rv_dict, make_initial_point_expression
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.graph.basic import Variable

from sumout.errors import SumoutError
from sumout.pymc._evaluator import join, split
from sumout.pymc._graphs import ON_HOST, plain_graph
from sumout.pytensor._jaxify import trace_graph
from sumout.pytensor._rewrites import STANDALONE

_JITTERED_STARTS = 20


class Target:
    """A position is the transformed values of the free variables, flat, in the model's order."""

    def __init__(self, marginal: pm.Model, initvals: StartDict | None) -> None:
        self.marginal, self._initvals, self._lock = marginal, initvals, threading.Lock()
        self._jittered = _initial_values(marginal, initvals, set(marginal.free_RVs))
        self.shapes = [x.shape for x in self._jittered(0)]
        self.size = sum(int(np.prod(shape)) for shape in self.shapes)
        logp = marginal.logp()
        if find_rng_nodes([logp]):
            raise SumoutError(
                "NUTS needs the exact density, but this model uses a minibatch. Observe all the data."
            )
        self.log_density = self.as_function(logp)

    def as_function(self, output: Variable) -> Callable[[Array], Array]:
        """A graph of the model's value variables as a JAX function of the position."""
        rewrites = STANDALONE
        if not self.marginal.check_bounds:
            rewrites = rewrites.excluding("local_check_parameter_to_ninf_switch").including(
                "local_remove_check_parameter"
            )
        inputs, (output,) = plain_graph(self.marginal.value_vars, [output])
        function = trace_graph(inputs, output, rewrites=rewrites)
        return lambda position: function(*split(position, self.shapes))

    def as_point(self, position: np.ndarray) -> Point:
        parts = zip(self.marginal.value_vars, split(position, self.shapes), strict=True)
        return {x.name: part.astype(x.type.dtype) for x, part in parts}

    @functools.cached_property
    def initial_position(self) -> np.ndarray:
        return join(_initial_values(self.marginal, self._initvals, set())(0))

    def jittered_positions(self, seed: int) -> Iterator[np.ndarray]:
        """A few candidates for a chain's start. Any thread may ask."""
        for own in np.random.default_rng(seed).integers(2**30, size=_JITTERED_STARTS):
            with self._lock:
                position = join(self._jittered(int(own)))
            yield position


def _initial_values(
    model: pm.Model, initvals: StartDict | None, jittered: set[Variable]
) -> Callable[[int], list[np.ndarray]]:
    """From a seed to transformed values. PyMC's own function would first load, or compile, a C extension."""
    values = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values | convert_str_to_rv_dict(model, initvals or {}),
        jitter_rvs=jittered,
        return_transformed=True,
    )
    function = compile_function([], replace_rng_nodes(values), mode=ON_HOST)
    generators = find_rng_nodes(function.maker.fgraph.outputs)

    def at(seed: int) -> list[np.ndarray]:
        reseed_rngs(generators, seed)
        return function()

    return at
