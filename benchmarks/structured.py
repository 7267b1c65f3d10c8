"""Value and gradient in float64 of models as their textbooks write them, beside the same sums by hand.

    python benchmarks/structured.py [PART-OF-A-MODEL-NAME ...]

Values and gradients must agree. Times are the least of interleaved calls. The first call includes analysis,
tracing and compiling, with JAX's caches cleared. Memory is the peak that XLA allocates for one call. XLA does
not see the native executor's, so the tables that `explain` counts are added, and some are counted twice.
"""

import functools
import sys

import jax
import numpy as np
from published_models import PUBLISHED
from structured_models import STRUCTURED
from timing import least_seconds, print_table, timed

import sumout

jax.config.update("jax_enable_x64", True)

SECONDS_PER_MODEL = 1
COLUMNS = ["size", "sumout, ms", "by hand", "ratio", "first call, s", "by hand", "memory, MB", "by hand"]


def first_call(function, params):
    """The compiled call, its result, the seconds until that result, and XLA's bytes."""
    jax.clear_caches()
    compiled, building = timed(lambda: jax.jit(jax.value_and_grad(function)).lower(params).compile())
    call = functools.partial(compiled, params)
    result, running = timed(call)
    return call, result, building + running, compiled.memory_analysis().temp_size_in_bytes


def measure(model):
    params = jax.device_put(model.params)
    summed = sumout.marginalize(model.logp, model.variables)
    try:
        runs = [first_call(function, params) for function in (summed, model.by_hand)]
    except sumout.IntractableError:
        return [model.size, "refused"] + [None] * (len(COLUMNS) - 2)
    calls, results, firsts, (our_bytes, their_bytes) = zip(*runs, strict=True)
    for got, want in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6, equal_nan=False)
    plan = summed.explain(params)
    our_bytes += plan.memory if plan.executor == "native" else 0
    ours, theirs = 1e3 * least_seconds(calls, SECONDS_PER_MODEL)
    return [model.size, ours, theirs, ours / theirs, *firsts, our_bytes / 1e6, their_bytes / 1e6]


def main(wanted):
    rows = {}
    for build in STRUCTURED + PUBLISHED:
        name = build.__name__.replace("_", " ")
        if not wanted or any(part.replace("_", " ") in name for part in wanted):
            print(name, file=sys.stderr)
            rows[name] = measure(build(np.random.default_rng(0)))
    print_table("Model", COLUMNS, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
