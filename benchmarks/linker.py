"""The linker beside PyTensor's JAX and Numba modes.

Each figure is the minimum over interleaved rounds. A call includes getting its results as NumPy arrays,
since the JAX mode returns before it has computed them.
"""

import argparse
import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
from timing import least_seconds, print_table

import sumout.pytensor  # noqa: F401

MODES = {"SUMOUT": "SUMOUT", "JAX": "JAX mode", "NUMBA": "Numba mode"}
DRAWS = 500_000
PROBABILITIES = np.array([0.6, 0.3, 0.1])
data = np.random.default_rng(0)


def caller(inputs, outputs, arguments, mode, **options):
    function = pytensor.function(inputs, outputs, mode=mode, **options)
    return lambda: [np.asarray(result) for result in function(*arguments)]


def trivial():
    x = pt.dvector("x")
    return [x], [x * 2], [np.ones(3)]


def elementwise():
    x = pt.dvector("x")
    return [x], [pt.exp(-(x**2)) * pt.tanh(x) + x], [data.normal(size=1_000_000)]


def logistic_regression():
    x, y, w = pt.dmatrix("x"), pt.dvector("y"), pt.dvector("w")
    loss = (pt.softplus(x @ w) - y * (x @ w)).sum()
    arguments = [data.normal(size=(10_000, 50)), data.integers(2, size=10_000) * 1.0, data.normal(size=50)]
    return [x, y, w], [loss, pt.grad(loss, w)], arguments


def neural_network():
    x, first, second = pt.dmatrices("x", "first", "second")
    loss = -pt.special.log_softmax(pt.tanh(x @ first) @ second, axis=1)[:, 0].mean()
    arguments = [data.normal(size=shape) for shape in [(256, 200), (200, 200), (200, 10)]]
    return [x, first, second], [loss, *pt.grad(loss, [first, second])], arguments


def hierarchical():
    effects, groups, y = pt.dvector("effects"), pt.lvector("groups"), pt.dvector("y")
    loss = ((y - effects[groups]) ** 2).sum()
    arguments = [data.normal(size=100), data.integers(100, size=100_000), data.normal(size=100_000)]
    return [effects, groups, y], [loss, pt.grad(loss, effects)], arguments


def gaussian_process():
    x, y, scale = pt.dvector("x"), pt.dvector("y"), pt.dscalar("scale")
    factor = pt.linalg.cholesky(pt.exp(-((x[:, None] - x) ** 2) / scale) + pt.eye(300))
    white = pt.linalg.solve_triangular(factor, y, lower=True)
    loss = (white**2).sum() / 2 + pt.log(pt.diag(factor)).sum()
    return [x, y, scale], [loss, pt.grad(loss, scale)], [*data.normal(size=(2, 300)), 1.0]


def recurrent_network():
    x, w = pt.matrix("x", shape=(500, 20)), pt.matrix("w", shape=(20, 20))
    states = pytensor.scan(lambda u, h, w: pt.tanh(u + w @ h), [x], [pt.zeros(20)], [w], return_updates=False)
    loss = (states**2).sum()
    return [x, w], [loss, pt.grad(loss, w)], [data.normal(size=(500, 20)), data.normal(size=(20, 20)) / 9]


GRAPHS = [elementwise, logistic_regression, neural_network, hierarchical, gaussian_process, recurrent_network]

# The name in `pytensor.tensor.random`, its parameters, and NumPy's sampler where that is named otherwise.
SAMPLERS = [
    ("uniform", (0.0, 1.0), None),
    ("normal", (1.0, 2.0), None),
    ("exponential", (2.0,), None),
    ("lognormal", (0.0, 1.0), None),
    ("t", (4.0,), lambda df, size: data.standard_t(df, size)),
    ("gamma", (2.5,), None),
    ("gamma", (0.3,), None),
    ("beta", (2.0, 3.0), None),
    ("dirichlet", (np.array([0.5, 2.0, 4.0]),), None),
    ("bernoulli", (0.3,), lambda p, size: data.binomial(1, p, size)),
    ("binomial", (14, 0.35), None),
    ("binomial", (1000, 0.35), None),
    ("poisson", (4.5,), None),
    ("poisson", (100.0,), None),
    ("negative_binomial", (5, 0.4), None),
    ("geometric", (0.3,), None),
    ("integers", (0, 10), None),
    ("categorical", (PROBABILITIES,), lambda p, size: data.choice(len(p), size, p=p)),
    ("multinomial", (9, PROBABILITIES), None),
    ("multivariate_normal", (np.zeros(3), np.eye(3) + 1), None),
]


def print_claim(claim, ratios, worst):
    name = worst(ratios, key=ratios.get)
    print(f"- {claim}: {ratios[name]:.2f} ({name})")


def time_graphs():
    ratios, rows = {}, {}
    for build in [trivial, *GRAPHS]:
        graph, name = build(), build.__name__.replace("_", " ")
        *close, numba = (caller(*graph, mode) for mode in MODES)
        # The first two differ by less than the noise of a few rounds, so they get most of the time.
        times = [*least_seconds(close, 12, waits=False), *least_seconds([numba], 2, waits=False)]
        ratios[name] = times[0] / times[1]
        rows[name] = [*(1e6 * t for t in times), ratios[name]]
    print_table("Graph, microseconds per call", [*MODES.values(), "SUMOUT / JAX"], rows)
    print()
    print_claim("A call over the JAX mode's", {"trivial": ratios.pop("trivial")}, max)
    print_claim("The worst ordinary graph over the JAX mode's", ratios, max)


def sampler(name, parameters, mode):
    inputs = [pt.as_tensor(np.asarray(value)).type() for value in parameters]
    rng = pytensor.shared(np.random.default_rng(1))
    op = getattr(pt.random, name)
    arguments = {"scale": 1.0} if name == "gamma" else {}
    following, draws = op(*inputs, **arguments, size=DRAWS, rng=rng, return_next_rng=True)
    return caller(inputs, [draws], parameters, mode, updates={rng: following})


def time_draws():
    gains, costs, rows = {}, {}, {}
    for name, parameters, in_numpy in SAMPLERS:
        in_numpy = in_numpy or getattr(data, name)
        functions = [sampler(name, parameters, mode) for mode in MODES]
        times = least_seconds([*functions, lambda f=in_numpy, p=parameters: f(*p, size=DRAWS)], seconds=0.5)
        label = " ".join([name, *(str(p) for p in parameters if np.ndim(p) == 0)])
        gain, costs[label] = times[1] / times[0], times[0] / times[-1]
        if name in ("gamma", "beta", "dirichlet", "binomial"):
            gains[label] = gain
        rows[label] = [*(t * 1e9 / DRAWS for t in times), gain, costs[label]]
    columns = [*MODES.values(), "NumPy", "JAX / SUMOUT", "SUMOUT / NumPy"]
    print_table("Milliseconds per million draws", columns, rows)
    print()
    print_claim("The least gain on the JAX mode among gamma, beta, Dirichlet and binomial", gains, min)
    print_claim("The worst sampler over NumPy's", costs, max)


if __name__ == "__main__":
    parts = {"graphs": time_graphs, "draws": time_draws}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--no-numba", action="store_true")
    parser.add_argument("--draws", type=int, default=DRAWS, help="draws per call")
    options = parser.parse_args()
    DRAWS = options.draws
    if options.no_numba:
        del MODES["NUMBA"]
    warnings.simplefilter("ignore")
    for part in options.parts or parts:
        parts[part]()
