"""Map a JAX function over posterior draws, a batch at a time, in bounded memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

BATCH_BYTES = 256 * 2**20
_MAX_BATCH = 250  # larger batches are no faster, and the progress bar and Ctrl-C would wait for them


class _ProgressBar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the bar


def batch_size(count: int, bytes_per_draw: int) -> int:
    """The size that splits `count` draws most evenly into batches that fit `BATCH_BYTES`."""
    largest = min(max(BATCH_BYTES // max(bytes_per_draw, 1), 1), _MAX_BATCH)
    return math.ceil(count / math.ceil(count / largest))


def map_draws(
    function: Callable[[Any], Any],
    draws: Any,
    *,
    memory: int = 0,
    description: str = "",
    progress_bar: bool = False,
) -> Any:
    """`function` of each draw, stacked in NumPy arrays. It is compiled once; `draws` are not changed.

    Args:
        function: takes one draw and returns a pytree of arrays.
        draws: a pytree of NumPy or JAX arrays with one leading axis. Put a key for each draw among them,
            and the results do not depend on the size of a batch.
        memory: the bytes that one draw works in, which is `Marginal.explain(...).memory`.
        description: the progress bar's label.
        progress_bar: whether to show it.
    """
    counts = {len(leaf) for leaf in jax.tree.leaves(draws)}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(f"Each variable needs the same, positive number of draws, not {sorted(counts)}.")
    (count,) = counts
    compiled, first = jax.jit(function), jax.tree.map(lambda x: x[0], draws)
    shapes = compiled.eval_shape(first)
    results = jax.tree.map(lambda x: np.empty((count, *x.shape), x.dtype), shapes)
    size = batch_size(
        count, memory + sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((first, shapes)))
    )
    batched = jax.jit(jax.vmap(compiled))
    with _ProgressBar(total=count, desc=description, unit="draw", disable=not progress_bar) as bar:
        for start in range(0, count, size):
            # The last batch repeats its last draw, so that every batch has the compiled shape.
            rows, stop = np.arange(start, start + size).clip(max=count - 1), min(start + size, count)
            found = batched(jax.tree.map(lambda x, rows=rows: x[rows], draws))
            for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
                whole[start:stop] = np.asarray(part)[: stop - start]
            bar.update(stop - start)
    return results
