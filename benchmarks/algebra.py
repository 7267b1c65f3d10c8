"""Time sumout.algebra beside funsor on JAX: a log total and the adjoint of every factor.

Run `python benchmarks/algebra.py`. It needs the `bench` extra.
"""

import functools
import time
from collections import OrderedDict

import funsor
import jax
import numpy as np
from funsor.adjoint import forward_backward
from funsor.interpretations import reflect
from funsor.optimizer import apply_optimizer
from funsor.sum_product import sum_product

from sumout import algebra
from sumout.algebra import ops

jax.config.update("jax_enable_x64", True)
funsor.set_backend("jax")


def chain(states, length=100):
    scopes = [(f"z{t}", f"z{t + 1}") for t in range(length)]
    return scopes, {name: states for scope in scopes for name in scope}, ()


def plated(groups, members):
    scopes = [("w",), ("w", "x", "i"), ("x", "i"), ("x", "y", "i", "j"), ("y", "i", "j")]
    return scopes, {"w": 3, "x": 4, "y": 5, "i": groups, "j": members}, ("i", "j")


def mixture(points):
    return [("w",), ("w", "x"), ("x", "i")], {"w": 3, "x": 5, "i": points}, ("i",)


MODELS = {
    "one plate of 100,000": mixture(100_000),
    "plates of 10 x 10": plated(10, 10),
    "plates of 100 x 100": plated(100, 100),
    "100 factors, 4 states": chain(4),
    "100 factors, 32 states": chain(32),
}


def with_sumout(model, arrays):
    scopes, sizes, plates = model
    factors = [algebra.Tensor(array, scope) for array, scope in zip(arrays, scopes, strict=True)]
    total = algebra.sum_product(ops.logaddexp, ops.add, factors, set(sizes), plates)
    value, adjoints = algebra.forward_backward(ops.logaddexp, ops.add, total)
    return value.evaluate(), [adjoints[factor].evaluate(*factor.names) for factor in factors]


def with_funsor(model, arrays):
    scopes, sizes, plates = model
    ring = funsor.ops.logaddexp, funsor.ops.add
    factors = [
        funsor.Tensor(array, OrderedDict((name, funsor.Bint[sizes[name]]) for name in scope))
        for array, scope in zip(arrays, scopes, strict=True)
    ]
    with reflect:
        total = apply_optimizer(sum_product(*ring, factors, frozenset(sizes), frozenset(plates)))
    value, adjoints = forward_backward(*ring, total)
    return value.data, [
        jax.numpy.broadcast_to(funsor.tensor.align_tensor(factor.inputs, adjoints[factor]), factor.data.shape)
        for factor in factors
    ]


def fastest(calls, rounds, clock=time.thread_time):
    """The least seconds for each call, taking turns. Tracing is timed by its thread's CPU time."""
    best = [np.inf] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            start = clock()
            call()
            best[i] = min(best[i], clock() - start)
    return best


def trace(library, model, arrays, cold=False):
    if cold:
        jax.clear_caches()
    return jax.jit(functools.partial(library, model)).trace(arrays)


def report(label, seconds):
    ours, theirs = seconds
    print(f"  {label:14} sumout {ours * 1e3:9.3f} ms   funsor {theirs * 1e3:9.3f} ms   {theirs / ours:6.1f}x")


def main():
    libraries = with_sumout, with_funsor
    for name, model in MODELS.items():
        print(name)
        rng = np.random.default_rng(0)
        arrays = [jax.numpy.asarray(rng.normal(size=[model[1][n] for n in scope])) for scope in model[0]]
        traces = [functools.partial(trace, library, model, arrays) for library in libraries]
        report("first trace", fastest([functools.partial(call, cold=True) for call in traces], 2))
        report("later trace", fastest(traces, 6))
        programs = [call().lower().compile() for call in traces]
        for ours, theirs in zip(*(jax.tree.leaves(program(arrays)) for program in programs), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9)
        runs = [lambda run=run, arrays=arrays: jax.block_until_ready(run(arrays)) for run in programs]
        report("compiled", fastest(runs, 200, time.perf_counter))


if __name__ == "__main__":
    main()
