"""What the two front ends' benchmarks share: fresh processes, interleaved timing and Markdown tables."""

import json
import os
import subprocess
import sys
import time

import numpy as np

CLOCK = time.process_time  # steadier than the wall clock on a shared machine


def afresh(*arguments, **environment):
    """What the running script prints last, as JSON, when it is run again with `--one` and these arguments."""
    command = [sys.executable, sys.argv[0], "--one", *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | environment).splitlines()[-1])


def least_milliseconds(calls, rounds=50, in_a_row=10):
    """Each call gives a value and a gradient. The values must agree.

    Calls come several in a row, as from a sampler: the first after a slow peer finds the caches cold.
    """
    values = [float(call()[0]) for call in calls]
    np.testing.assert_allclose(values, values[0], rtol=1e-9)
    least = np.full(len(calls), np.inf)
    for i in np.tile(np.arange(len(calls)).repeat(in_a_row), rounds):
        start = time.perf_counter()
        calls[i]()
        least[i] = min(least[i], 1000 * (time.perf_counter() - start))
    return least


def print_table(title, columns, rows):
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name, row in rows.items():
        cells = ["" if x is None else f"{x:,.0f}" if x >= 100 else f"{x:#.3g}" for x in row]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
