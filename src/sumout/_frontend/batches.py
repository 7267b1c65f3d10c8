"""Map a JAX function over posterior draws, a batch at a time, in bounded memory."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

BATCH_BYTES = 256 * 2**20
_MAX_BATCH = 250  # larger batches are no faster, and the progress bar and Ctrl-C would wait for them


class _ProgressBar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the bar


def available_cores() -> int:
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1  # The first is new in Python 3.13.


def batch_size(count: int, bytes_per_draw: int) -> int:
    """The size that splits `count` draws most evenly into batches that fit `BATCH_BYTES`."""
    largest = min(max(BATCH_BYTES // max(bytes_per_draw, 1), 1), _MAX_BATCH)
    return math.ceil(count / math.ceil(count / largest))


def map_draws(
    function: Callable[[Any], Any],
    draws: Any,
    *,
    memory: int = 0,
    vectorized: bool = True,
    description: str = "",
    progress_bar: bool = False,
) -> Any:
    """`function` of each draw, stacked in NumPy arrays. It is compiled once; `draws` are not changed.

    Args:
        function: takes one draw and returns a pytree of arrays.
        draws: a pytree of NumPy or JAX arrays with one leading axis.
        memory: the bytes that one draw works in, which is `Marginal.explain(...).memory`.
        vectorized: if False, a batch is a loop over its draws and each core takes batches of its own. That
            compiles faster, and suits a function that is not made of many small steps.
        description: the progress bar's label.
        progress_bar: whether to show it.
    """
    counts = {len(leaf) for leaf in jax.tree.leaves(draws)}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(f"Each variable needs the same, positive number of draws, not {sorted(counts)}.")
    (count,) = counts
    traced, first = jax.jit(function), jax.tree.map(lambda x: x[0], draws)
    shapes = traced.eval_shape(first)
    results = jax.tree.map(lambda x: np.empty((count, *x.shape), x.dtype), shapes)
    passed = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((first, shapes)))
    threads = 1 if vectorized else max(min(available_cores(), BATCH_BYTES // max(memory + passed, 1)), 1)
    size = min(batch_size(count, memory + passed if vectorized else threads * passed), -(-count // threads))

    def batch(start: int) -> Any:
        # The last batch repeats its last draw, so that every batch has the compiled shape.
        return jax.tree.map(lambda x: x[np.arange(start, start + size).clip(max=count - 1)], draws)

    mapped = jax.vmap(traced) if vectorized else lambda draws: jax.lax.map(traced, draws)
    compiled, x64 = jax.jit(mapped).lower(batch(0)).compile(), jax.config.jax_enable_x64

    def run(start: int) -> int:
        with jax.enable_x64(x64):  # Each thread has its own setting.
            parts = jax.tree.leaves(compiled(batch(start)))
        done = min(size, count - start)
        for whole, part in zip(jax.tree.leaves(results), parts, strict=True):
            whole[start : start + done] = np.asarray(part)[:done]
        return done

    pool = ThreadPoolExecutor(threads)
    try:
        with _ProgressBar(total=count, desc=description, unit="draw", disable=not progress_bar) as bar:
            for done in (pool.map if threads > 1 else map)(run, range(0, count, size)):
                bar.update(done)
    finally:
        pool.shutdown(cancel_futures=True)
    return results
