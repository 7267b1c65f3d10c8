"""Value and gradient in float64 beside the peers, after checking that the answers agree.

    python benchmarks/core.py [PART-OF-A-MODEL-NAME ...]

Times are the least of interleaved calls. The first call includes building, tracing and compiling, with
JAX's caches cleared. Memory is the peak that XLA allocates for one call.
A full run redraws docs/benchmarks.png.
"""

import functools
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
from core_models import LARGE, MODELS
from timing import least_seconds, print_table, timed

jax.config.update("jax_enable_x64", True)

ENGINES = ["sumout", "by hand", "dynamax", "NumPyro", "pymc-extras"]
SECONDS_PER_MODEL = 5


class Figures(NamedTuple):
    milliseconds: float
    first_seconds: float
    megabytes: float


def first_call(build, theta):
    jax.clear_caches()
    compiled, building = timed(lambda: jax.jit(jax.value_and_grad(build())).lower(theta).compile())
    result, running = timed(lambda: compiled(theta))
    return compiled, result, building + running


def measure(theta, engines):
    theta = jax.device_put(theta)
    runs = {name: first_call(build, theta) for name, build in engines.items()}
    for name, (_, result, _) in runs.items():
        for got, want in zip(jax.tree.leaves(result), jax.tree.leaves(runs["sumout"][1]), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6, err_msg=name)
    calls = [functools.partial(compiled, theta) for compiled, _, _ in runs.values()]
    least = dict(zip(runs, least_seconds(calls, SECONDS_PER_MODEL), strict=True))
    return {
        name: Figures(1e3 * least[name], first, compiled.memory_analysis().temp_size_in_bytes / 1e6)
        for name, (compiled, _, first) in runs.items()
    }


def plot(results):
    figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
    for engine, marker in zip(ENGINES[1:], "os^D", strict=True):
        rows = [i for i, own in enumerate(results.values()) if engine in own]
        ratios = [own[engine][0] / own["sumout"][0] for own in results.values() if engine in own]
        axes.plot(ratios, rows, marker, label=engine)
    axes.axvline(1, color="black", label="sumout")
    axes.set(xscale="log", xlabel="Time for value and gradient, as a multiple of sumout's")
    axes.set_yticks(range(len(results)), results)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(Path(__file__).parents[1] / "docs" / "benchmarks.png", dpi=100)


def print_large(wanted):
    rows = {}
    for name, model in LARGE.items():
        if not wanted or any(part in name for part in wanted):
            theta, engines = model()
            ours, by_hand = measure(theta, {engine: engines[engine] for engine in ENGINES[:2]}).values()
            rows[name] = [ours.milliseconds, by_hand.milliseconds, ours.first_seconds, by_hand.first_seconds]
    if rows:
        print_table("A million variables", ["gradient, ms", "by hand", "first call, s", "by hand"], rows)


def main(wanted):
    results, growth = {}, {}
    for name, model in MODELS.items():
        if not wanted or any(part in name for part in wanted):
            print(name, file=sys.stderr)
            results[name] = measure(*model(1))
            theta, engines = model(10)
            larger = measure(theta, {engine: engines[engine] for engine in ENGINES[:2]})
            ours, by_hand = (np.divide(larger[engine], results[name][engine]) for engine in ENGINES[:2])
            growth[name] = [*ours, by_hand[0]]
    for i, title in enumerate(["Value and gradient, ms", "First call, s", "Peak memory, MB"]):
        rows = {name: [own[e][i] if e in own else None for e in ENGINES] for name, own in results.items()}
        print_table(title, ENGINES, rows)
    print_table("Cost of ten times the data", ["time", "first call", "memory", "time by hand"], growth)
    print_large(wanted)
    if not wanted:
        plot(results)


if __name__ == "__main__":
    main(sys.argv[1:])
