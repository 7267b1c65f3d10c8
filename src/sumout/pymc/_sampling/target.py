"""The log density of a marginal model as a JAX function of one vector, and points to start from."""

import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np
import pymc as pm
from jax import Array
from pymc.initial_point import PointType as Point
from pymc.initial_point import StartDict, make_initial_point_fn
from pymc.pytensorf import find_rng_nodes
from pytensor.graph.basic import Variable

from sumout.errors import SumoutError
from sumout.pymc._evaluator import join, split
from sumout.pymc._graphs import plain_graph
from sumout.pytensor._jaxify import trace_graph
from sumout.pytensor._rewrites import STANDALONE

_JITTERED_STARTS = 20


class Target:
    """A position is the transformed values of the free variables, flat, in the model's order."""

    def __init__(self, marginal: pm.Model, initvals: StartDict | None) -> None:
        self.marginal, self._initvals, self._lock = marginal, initvals, threading.Lock()
        self._jittered = make_initial_point_fn(
            model=marginal, overrides=initvals, jitter_rvs=set(marginal.free_RVs)
        )
        self.shapes = [x.shape for x in self._jittered(0).values()]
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
        return join(list(make_initial_point_fn(model=self.marginal, overrides=self._initvals)(0).values()))

    def jittered_positions(self, seed: int) -> Iterator[np.ndarray]:
        """A few candidates for a chain's start. Any thread may ask."""
        for own in np.random.default_rng(seed).integers(2**30, size=_JITTERED_STARTS):
            with self._lock:
                position = join(list(self._jittered(int(own)).values()))
            yield position
