"""All marginals of irregular Bayesian networks of scalar variables, checked against `opt_einsum`.

    python benchmarks/network.py

The first call includes tracing, analysis and compilation, in a fresh process, imports aside.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
from timing import afresh, least_seconds, print_table, timed

import sumout

jax.config.update("jax_enable_x64", True)

NODES, OBSERVED = 70, 10


def network(seed):
    """Each node has 2 to 4 states and up to 3 parents among the 12 before it. A scope ends with its node."""
    rng = np.random.default_rng(seed)
    sizes, scopes = rng.integers(2, 5, NODES), []
    for node in range(NODES):
        parents = rng.permutation(np.arange(max(node - 12, 0), node))[: rng.integers(1, 4)]
        scopes.append([*parents.tolist(), node])
    tables = [rng.dirichlet(np.ones(sizes[scope[-1]]), sizes[scope[:-1]]) for scope in scopes]
    seen = rng.choice(NODES, OBSERVED, replace=False).tolist()
    return sizes.tolist(), [*scopes, *([i] for i in seen)], [*tables, *(rng.random(sizes[i]) for i in seen)]


def measure(seed):
    sizes, scopes, tables = network(seed)

    def logp(z, tables):
        return sum(jnp.log(x[tuple(z[i] for i in scope)]) for scope, x in zip(scopes, tables, strict=True))

    m, given = sumout.marginalize(logp, [sumout.Discrete(size) for size in sizes]), jax.device_put(tables)
    marginals, first = timed(lambda: m.marginals(given))
    operands = [x for pair in zip(tables, scopes, strict=True) for x in pair]
    for node in range(0, NODES, 10):
        weights = opt_einsum.contract(*operands, [node], optimize="greedy")
        np.testing.assert_allclose(marginals[node], weights / weights.sum(), rtol=1e-9)
    return first, 1e3 * least_seconds([lambda: m.marginals(given)], 1)[0]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(int(sys.argv[2]))))
    else:
        rows = {f"Seed {seed}": afresh(str(seed)) for seed in range(3)}
        print_table(f"All marginals of {NODES} variables", ["First call, s", "Later calls, ms"], rows)
