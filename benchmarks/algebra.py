"""Time sumout.algebra beside funsor on JAX, and check that the two agree.

Run `python benchmarks/algebra.py`; part of a model's name selects it. It needs the `bench` extra.
"""

import functools
import gc
import multiprocessing
import sys
import time
from collections import OrderedDict
from typing import NamedTuple

import funsor
import jax
import jax.numpy as jnp
import numpy as np
from funsor.adjoint import forward_backward
from funsor.interpretations import reflect
from funsor.optimizer import apply_optimizer
from funsor.sum_product import sequential_sum_product, sum_product
from timing import least_seconds, print_table, timed

from sumout import algebra
from sumout.algebra import ops

jax.config.update("jax_enable_x64", True)
funsor.set_backend("jax")
OURS, THEIRS = (ops.logaddexp, ops.add), (funsor.ops.logaddexp, funsor.ops.add)


class Model(NamedTuple):
    """Each factor's names. With a time axis "t", the factors are the step of a chain from "a" to "b"."""

    scopes: list
    sizes: dict
    plates: tuple = ()
    is_open: bool = False

    def arrays(self):
        rng = np.random.default_rng(0)
        return [jnp.asarray(rng.normal(size=[self.sizes[name] for name in scope])) for scope in self.scopes]


def mixture(points):
    return Model([("w",), ("w", "x"), ("x", "i")], {"w": 3, "x": 5, "i": points}, ("i",))


def nested(groups, members):
    scopes = [("w",), ("w", "x", "i"), ("x", "i"), ("x", "y", "i", "j"), ("y", "i", "j")]
    return Model(scopes, {"w": 3, "x": 4, "y": 5, "i": groups, "j": members}, ("i", "j"))


def looped(states, points):
    scopes = [("w",), ("w", "x", "i"), ("x", "y", "i"), ("w", "y", "i")]
    return Model(scopes, {"w": states, "x": states, "y": states, "i": points}, ("i",))


def factors(states, length=100):
    scopes = [(f"z{t}", f"z{t + 1}") for t in range(length)]
    return Model(scopes, {name: states for scope in scopes for name in scope})


def markov(length, states, is_open=False):
    scopes = [("t", "a", "b")] if is_open else [("a", "b"), ("t", "b")]
    return Model(scopes, {"t": length, "a": states, "b": states}, is_open=is_open)


MODELS = {
    "One plate of 100,000": mixture(100_000),
    "Nested plates of 10 x 10": nested(10, 10),
    "Nested plates of 100 x 100": nested(100, 100),
    "A loop in a plate of 1,000, 5 states": looped(5, 1000),
    "A loop in a plate of 100, 16 states": looped(16, 100),
    "Chain of 100 factors, 4 states": factors(4),
    "Chain of 100 factors, 32 states": factors(32),
    "`markov_product`, 1,000 steps, 10 states": markov(1000, 10),
    "Open chain, 1,000 steps, 10 states": markov(1000, 10, is_open=True),
    "Open chain, 1,000 steps, 50 states": markov(1000, 50, is_open=True),
}


def with_sumout(model, arrays):
    terms = [algebra.Tensor(array, scope) for array, scope in zip(arrays, model.scopes, strict=True)]
    if "t" in model.sizes:
        chain = algebra.markov_product(*OURS, functools.reduce(ops.add, terms), "t", {"a": "b"})
        if model.is_open:
            return chain.evaluate("a", "b")
        total = chain.reduce(ops.logaddexp)
    else:
        total = algebra.sum_product(*OURS, terms, set(model.sizes), model.plates)
    value, adjoints = algebra.forward_backward(*OURS, total)
    return value.evaluate(), [adjoints[term].evaluate(*term.names) for term in terms]


def with_funsor(model, arrays):
    terms = [
        funsor.Tensor(array, OrderedDict((name, funsor.Bint[model.sizes[name]]) for name in scope))
        for array, scope in zip(arrays, model.scopes, strict=True)
    ]
    if "t" in model.sizes:
        return funsor_chain(model, terms)
    with reflect:
        total = apply_optimizer(sum_product(*THEIRS, terms, frozenset(model.sizes), frozenset(model.plates)))
    value, adjoints = forward_backward(*THEIRS, total)
    return value.data, [
        jnp.broadcast_to(funsor.tensor.align_tensor(term.inputs, adjoints[term]), term.data.shape)
        for term in terms
    ]


def funsor_chain(model, terms):
    """funsor's adjoint of a Markov product is wrong, so its adjoints come from `jax.grad` of the total."""

    def product(arrays):
        trans = sum(funsor.Tensor(array, term.inputs) for array, term in zip(arrays, terms, strict=True))
        time_axis = funsor.Variable("t", trans.inputs["t"])
        return sequential_sum_product(*THEIRS, trans, time_axis, {"a": "b"}).align(("a", "b")).data

    arrays = [term.data for term in terms]
    if model.is_open:
        return product(arrays)
    total, shares = jax.value_and_grad(lambda arrays: jax.nn.logsumexp(product(arrays)))(arrays)
    return total, [jnp.log(share) + total - array for share, array in zip(shares, arrays, strict=True)]


LIBRARIES = with_sumout, with_funsor


def traced(library, model, arrays):
    return jax.jit(functools.partial(library, model)).trace(arrays)


def first_use(library, model):
    """CPU seconds to trace, and to lower as well, in a process that has traced only a sum before."""
    arrays = model.arrays()
    jax.jit(lambda x: x + x).lower(arrays[0])
    gc.collect()
    program, tracing = timed(lambda: traced(library, model, arrays), time.thread_time)
    return tracing, tracing + timed(program.lower, time.thread_time)[1]


def in_new_process(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def cell(ours, theirs):
    shown = (f"{x * 1e3:,.0f}" if x >= 0.01 else f"{x * 1e3:.2g}" for x in (ours, theirs))
    return f"{' / '.join(shown)} ({theirs / ours:.1f}x)"


def main(only=""):
    models = {name: model for name, model in MODELS.items() if only in name}
    # These come first, since a process cannot fork once it has started JAX.
    firsts = {
        name: np.min([[in_new_process(first_use, each, model) for each in LIBRARIES] for _ in range(3)], 0)
        for name, model in models.items()
    }
    rows = {}
    for name, model in models.items():
        arrays = model.arrays()
        traces = [functools.partial(traced, library, model, arrays) for library in LIBRARIES]
        later = least_seconds(traces, seconds=0, rounds=4, clock=time.thread_time)
        programs = [trace().lower().compile() for trace in traces]
        for ours, theirs in zip(*(jax.tree.leaves(program(arrays)) for program in programs), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9)
        runs = [functools.partial(run, arrays) for run in programs]
        columns = firsts[name][:, 0], later, firsts[name][:, 1], least_seconds(runs)
        rows[name] = [cell(*column) for column in columns]
    print_table("Model", ["First trace", "Later trace", "First trace and lowering", "Compiled"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
