"""One stage compiled by JAX, with a bounded cache of its versions."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from operator import call
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import enable_x64
from pytensor.graph.basic import Apply, Variable

from sumout.pytensor._generators import advanced, as_generator, key_words, wrap_key
from sumout.pytensor._graph import Graph, conversion_of
from sumout.pytensor._link.outputs import reader_of
from sumout.pytensor._trace import NeedsHostError, Trace, numpy_semantics
from sumout.pytensor._values import Value, as_declared, is_concrete, is_generator

CACHE_SIZE = 64

_NO_ORIGIN = np.random.default_rng(0)  # It is never drawn from.

# What JAX raises for operands that it does not take.
_REFUSALS = (TypeError, ValueError, IndexError, ArithmeticError, NotImplementedError)


class CannotCompile(Exception):
    """JAX could not run this node with these inputs. The host may."""

    def __init__(self, node: Apply) -> None:
        super().__init__(node)
        self.node = node


class _Version:
    """The program for one choice of static values and input shapes."""

    def __init__(self, graph: Graph, signature: list[Any], arguments: list[Value]) -> None:
        static = {
            i: np.array(arguments[i]) for i in graph.static
        }  # Copies, for the caller may write to them.
        self.signature = signature
        self.failures: list[tuple[Apply, Callable[[], Exception]]] = []
        self.readers: list[Callable[[jax.Array], np.ndarray]] = []

        def sumout_graph(*dynamic: Value) -> list[Value]:
            given = iter(dynamic)
            values = [static[i] if i in static else next(given) for i in range(len(graph.inputs))]
            pairs = zip(graph.inputs, values, strict=True)
            trace = Trace(failures=self.failures)
            try:
                with numpy_semantics():
                    results = trace.run(
                        graph, [wrap_key(v) if is_generator(x) else as_declared(x, v) for x, v in pairs]
                    )
            except _REFUSALS as error:
                if trace.stack and all(conversion_of(node).falls_back for node in trace.stack):
                    raise CannotCompile(trace.stack[0]) from error
                raise
            outputs = zip(graph.outputs, results, strict=True)
            results = [jax.random.key_data(r) if is_generator(x) else r for x, r in outputs]
            self.readers = [reader_of(result) for result in results]
            # Without the copy, which costs nothing for a computed result, JAX may hand back an argument.
            results = [jnp.copy(result) for result in results]
            return results if is_concrete(trace.status) and not trace.status else [*results, trace.status]

        self.run = jax.jit(sumout_graph)

    def raise_failure(self, status: int) -> None:
        node, make_error = self.failures[status - 1]
        error = make_error()
        if isinstance(error, NeedsHostError):
            raise CannotCompile(node) from error
        raise copy.copy(error)  # The stored one must not collect tracebacks, and the arrays in them.


class CompiledStage:
    """`run` takes a list of NumPy values to another.

    `on_recompile` is told which inputs differ from the last compilation's, in value or in shape.
    """

    def __init__(self, graph: Graph, on_recompile: Callable[[list[Variable]], None]) -> None:
        self.graph, self._on_recompile = graph, on_recompile
        self.versions: OrderedDict[tuple[Any, ...], _Version] = OrderedDict()
        self._last_compiled: tuple[Any, ...] | None = None
        self._latest: _Version | None = None
        self._static = graph.static
        self._dynamic = [i for i in range(len(graph.inputs)) if i not in graph.static]
        self._generators = [i for i, x in enumerate(graph.inputs) if is_generator(x)]
        self._origins = {i: _origin(graph, x) for i, x in enumerate(graph.outputs) if is_generator(x)}
        self._count = len(graph.outputs)
        self.run = self._run_with_generators if self._generators or self._origins else self._run

    def _run_with_generators(self, values: list[Value]) -> list[Value]:
        """Generators go in as keys. One comes out as a copy if its key is unchanged, or else advanced."""
        generators = {i: as_generator(values[i]) for i in self._generators}
        values = [key_words(generators[i]) if i in generators else value for i, value in enumerate(values)]
        results = self._run(values)
        unused = {values[i].tobytes(): generator for i, generator in generators.items()}
        for i, origin in self._origins.items():
            if (same := unused.get(results[i].tobytes())) is not None:
                results[i] = copy.deepcopy(same)
            else:
                results[i] = advanced(_NO_ORIGIN if origin is None else generators[origin], results[i])
        return results

    def _run(self, values: list[Value]) -> list[Value]:
        try:
            signature = [value.shape for value in values]
        except AttributeError:  # With `trust_input`, Python numbers arrive as they are.
            return self._run([np.asarray(value) for value in values])
        dynamic = values
        if self._static:
            for i in self._static:
                signature[i] = signature[i], values[i].dtype, values[i].tobytes()
            dynamic = [values[i] for i in self._dynamic]
        version = self._latest
        if version is None or signature != version.signature:
            version = self.versions.get(tuple(signature)) or _Version(self.graph, signature, values)
        if enable_x64.value:
            results = version.run(*dynamic)
        else:
            with enable_x64(True):
                results = version.run(*dynamic)
        if version is not self._latest:
            self._remember(version)
        if len(results) > self._count and (status := np.asarray(results.pop()).item()):
            version.raise_failure(status)
        return [*map(call, version.readers, results)]

    def _remember(self, version: _Version) -> None:
        self._latest, key = version, tuple(version.signature)
        if key in self.versions:
            self.versions.move_to_end(key)
            return
        self.versions[key] = version
        if len(self.versions) > CACHE_SIZE:
            self.versions.popitem(last=False)
        previous, self._last_compiled = self._last_compiled, key
        if previous is not None:
            changes = zip(self.graph.inputs, previous, key, strict=True)
            self._on_recompile([x for x, before, now in changes if before != now])


def _origin(graph: Graph, generator: Variable) -> int | None:
    """The position of the input, if any, that a generator comes from and takes its kind from."""
    while generator not in graph.inputs:
        node, position = generator.owner, generator.index
        entering = [] if node is None else [x for x in node.inputs if is_generator(x)]
        if not entering:
            return None
        conversion = conversion_of(node)
        if conversion.condition is not None and conversion.inner:
            branch = conversion.inner[0]
            if (inner := _origin(branch, branch.outputs[position])) is None:
                return None
            generator = node.inputs[1 + inner]
        else:  # Generators leave a node in the order in which they enter it.
            generator = entering[sum(map(is_generator, node.outputs[:position])) % len(entering)]
    return graph.inputs.index(generator)
