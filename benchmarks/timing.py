"""What all benchmarks share: one timing loop, fresh processes and Markdown tables."""

import json
import os
import subprocess
import sys
import time

import jax
import numpy as np

WALL = time.perf_counter
CPU = time.process_time  # Over all threads. Other work on the machine disturbs it less than the wall clock.

# Short calls are timed in a row for this long, as a sampler makes them: the first finds the caches cold.
BURST_SECONDS = 0.01


def timed(call, clock=WALL, repeats=1, waits=True):
    """The result of `call()`, once JAX has computed it, and the seconds that one call took.

    Waiting costs a microsecond or two. Without `waits`, only the last of the repeats is waited for.
    """
    start = clock()
    for _ in range(repeats):
        result = jax.block_until_ready(call()) if waits else call()
    jax.block_until_ready(result)
    return result, (clock() - start) / repeats


def least_seconds(calls, seconds=2.0, rounds=3, clock=WALL, waits=True):
    """The least time of each call, over at least this many seconds and rounds, after a call to warm up.

    The calls take turns in a shuffled order, so that a busy machine and cold caches slow all alike.
    """
    for call in calls:
        timed(call)
    repeats = [max(1, int(BURST_SECONDS / timed(call)[1])) for call in calls]
    least, order, end = np.full(len(calls), np.inf), np.random.default_rng(0), WALL() + seconds
    while rounds > 0 or WALL() < end:
        rounds -= 1
        for i in order.permutation(len(calls)):
            least[i] = min(least[i], timed(calls[i], clock, repeats[i], waits)[1])
    return least


def least_milliseconds(calls):
    """For calls that each give a value and a gradient. The values must agree."""
    values = [float(call()[0]) for call in calls]
    np.testing.assert_allclose(values, values[0], rtol=1e-9)
    return 1e3 * least_seconds(calls)


def afresh(*arguments, **environment):
    """What the running script prints last, as JSON, when it is run again with `--one` and these arguments."""
    command = [sys.executable, sys.argv[0], "--one", *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | environment).splitlines()[-1])


def print_table(title, columns, rows):
    """`rows` maps a name to its cells: numbers, text, or None for a blank."""
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(map(_cell, cells))} |", flush=True)


def _cell(x):
    if x is None or isinstance(x, str):
        return x or ""
    return f"{x:,.0f}" if x >= 99.95 else f"{x:#.3g}"
