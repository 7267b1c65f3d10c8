"""Check random programs against brute force: `python -m tests.discover.fuzz [COUNT [FIRST SEED]]`.

Sizes that brute force can reach lie below most of sumout's thresholds, so every other program runs with some
thresholds moved below them, and every third with hidden variables whatever they cost. Negative seeds give
programs on whole numbers, of which three in four run with hidden variables.
"""

import argparse
import contextlib
import multiprocessing
import sys
import traceback
from unittest import mock

import jax
import numpy as np
from scipy.special import logsumexp

import sumout
from sumout._marginal.cheapest import Planner
from tests.discover import integers
from tests.discover.hazards import HAZARDS
from tests.discover.programs import OPERATIONS, SUPPORT, Density
from tests.support.brute import all_states, assert_posterior

LOWERED = {
    "_base.arrays._MIN_DOT_WORK": 0,
    "_discover.slots._CROWDED": 2,
    "_discover.align._LARGE": 4,
    "_discover.cancellation._MAX_FORCED_WIDTH": 0,
    "_discover.folds.MAX_IN_TURN": 1,
    "_discover.hidden.MAX_SHARE": 1,
    "_discover.rules.cancelling.pending.MAX_WRITTEN": 1,
    "_discover.rules.cumulative.MAX_SEPARATE_STEPS": 1,
    "_discover.rules.indexing._MAX_SELECTS": 0,
    "_discover.table.MAX_RUNS": 2,
    "_graph.builder._FEW_FACTORS": 0,
    "_marginal.cheapest.CARRY_SIZES": (4,),
    "_optimize.states.reduce.MAX_KEPT": 1,
    "_optimize.columns._MIN_SEARCHED": 0,
    "_optimize.distinct._MIN_POOLED": 0,
    "_optimize.layout.MIN_TUNED": 2,
    "_plan.copies._MIN_COMPONENTS": 0,
}


def check(seed, thresholds=LOWERED):
    """Raises unless the value is right; for some seeds also the gradient, or the marginals and the mode."""
    rng = np.random.default_rng(abs(seed))
    if seed < 0:
        logp, support, hides = integers.Density(-seed), integers.SUPPORT, seed % 8 > 1
    else:
        operations = [*rng.choice(OPERATIONS, rng.integers(1, 4)), *rng.choice(HAZARDS, rng.integers(0, 3))]
        logp, support, hides = Density(rng.permutation(operations), seed), SUPPORT, seed % 3 == 0
    theta, states = np.append(rng.normal(size=4), 0.0), all_states(support)
    score = jax.jit(jax.vmap(logp, (0, None)))
    scores = np.asarray(score(states, theta))
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        for name, lowered in thresholds.items():
            if seed % 2 and rng.random() < 0.5:
                stack.enter_context(mock.patch(f"sumout.{name}", lowered))
        if hides:
            stack.enter_context(mock.patch.object(Planner, "cheapest", Planner.with_hidden))
        marginal, want = (
            sumout.marginalize(logp, support, memory_budget=2**26 if seed < 0 else 2**32),
            logsumexp(scores),
        )
        if hides and seed < 0:  # So many hidden variables may form cycles, and would not be chosen then.
            stack.enter_context(contextlib.suppress(sumout.IntractableError))
        value, gradient = jax.value_and_grad(marginal)(theta) if seed % 5 == 0 else (marginal(theta), None)
        if not want < np.inf:
            # Behind a guard, a NaN counts only in a state that no other term rules out.
            if not (logp.has_guard and np.isclose(value, logsumexp(scores[scores < np.inf]), rtol=1e-9)):
                np.testing.assert_equal(bool(value < np.inf), False, f"{value} where brute force has {want}")
            return
        np.testing.assert_allclose(value, want, rtol=1e-9, atol=1e-9)
        if gradient is not None and abs(want) < 1e4:
            step = np.append(rng.normal(size=4), 0) * 1e-6
            ahead, behind = (logsumexp(score(states, theta + sign * step)) for sign in (1, -1))
            np.testing.assert_allclose(2 * gradient @ step, ahead - behind, rtol=1e-4, atol=1e-11)
        if seed % 25 == 1 and abs(want) < 1e4:
            assert_posterior(marginal.marginals(theta), marginal.mode(theta), support, states, scores)


def configure():
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)


def failure(seed):
    try:
        check(seed)
    except Exception as error:
        return f"seed {seed}: {' '.join(''.join(traceback.format_exception_only(error)).split())[:300]}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=4000)
    parser.add_argument("first", type=int, nargs="?", default=-1000)
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    seeds, failed = range(options.first, options.first + options.count), 0
    # New processes from time to time, since compiled programs pile up.
    with multiprocessing.get_context("spawn").Pool(options.processes, configure, maxtasksperchild=50) as pool:
        for report in filter(None, pool.imap_unordered(failure, seeds, 10)):
            failed += 1
            print(report, flush=True)
    print(f"{options.count - failed} programs passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
