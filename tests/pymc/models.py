"""Small models of many kinds. Each gives, for its discrete variables, values that cover their supports."""

import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.sparse import structured_dot
from scipy.sparse import csr_matrix

Y = np.array([-1.2, 0.3, 2.1])


def mixture():
    with pm.Model(coords={"row": ["a", "b", "c"], "kind": ["low", "high"]}) as model:
        y = pm.Data("y_data", Y, dims="row")
        mu = pm.Normal("mu", [-1, 1], 2, dims="kind", initval=np.array([-0.5, 2.0]))
        sigma = pm.HalfNormal("sigma")
        pm.Deterministic("gap", mu[1] - mu[0])
        z = pm.Categorical("z", pm.math.softmax(mu / 3), dims="row", initval=np.ones(3, int))
        pm.Deterministic("centre", mu[z], dims="row")
        pm.Deterministic("count", z.sum())
        pm.Normal("y", mu[z], sigma, observed=y, dims="row")
    return model, {"z": range(2)}


def occupancy():
    with pm.Model() as model:
        site = pm.Data("site", [0, 0, 1, 2, 2])
        beta = pm.Normal("beta", shape=2)
        z = pm.Bernoulli("z", logit_p=beta[0], shape=3, initval=np.ones(3, int))
        pm.Bernoulli("y", z[site] * pm.math.invlogit(beta[1]), observed=pm.Data("seen", [1, 0, 0, 0, 0]))
    return model, {"z": range(2)}


def _chain(start, move, size):
    def step(previous, move):
        state = pm.Categorical.dist(p=move[previous])
        return state, pm.pytensorf.collect_default_updates([state])

    return pytensor.scan(step, outputs_info=[start], non_sequences=[move], n_steps=3)[0]


def chain_by_scan():
    with pm.Model() as model, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        move = pm.math.softmax(pm.Normal("move", shape=(2, 2)), axis=-1)
        mu = pm.Normal("mu", shape=2)
        z = pm.CustomDist("z", pm.Bernoulli("start", 0.4), move, dist=_chain, shape=3, dtype="int64")
        pm.Normal("y", mu[z], observed=Y)
    return model, {"start": range(2), "z": range(2)}


def survivors_by_scan():
    def survivors(start, p, size):
        def step(rng, alive, p):
            return pm.Binomial.dist(alive, p, rng=rng, return_next_rng=True)

        rng = pt.random.shared_rng(seed=0)
        return pytensor.scan(step, None, [rng, start], [p], n_steps=3, return_updates=False)[1]

    with pm.Model() as model:
        alive = pm.CustomDist(
            "alive", np.int64(2), pm.Beta("p", 2, 2), dist=survivors, shape=3, dtype="int64"
        )
        pm.Normal("y", alive, observed=Y[::-1])
    return model, {"alive": range(3)}


def two_change_points():
    t = np.arange(5)
    with pm.Model() as model:
        rate = pm.Exponential("rate", 1, shape=3)
        first = pm.DiscreteUniform("first", 1, 4)
        second = pm.DiscreteUniform("second", first + 1, 4)  # nothing is possible after `first = 4`
        pm.Poisson("y", rate[(t >= first).astype(int) + (t >= second)], observed=[3, 1, 0, 4, 2])
    return model, {"first": range(1, 5), "second": range(2, 5)}


def bounds_by_element():
    with pm.Model() as model:
        k = pm.DiscreteUniform("k", np.array([-2, 0]), pm.Data("top", [0, 3]))
        pm.Normal("y", pm.Normal("b") * k, observed=Y[:2])
    return model, {"k": range(-2, 4)}


def nested_counts():
    with pm.Model() as model:
        p = pm.Beta("p", 2, 2)
        total = pm.BetaBinomial("total", n=3, alpha=1 + p, beta=2)
        marked = pm.Binomial("marked", total, p)
        caught = pm.HyperGeometric("caught", N=5, k=marked, n=2)
        pm.Normal("y", p * caught + total - marked, observed=Y)
    return model, {"total": range(4), "marked": range(4), "caught": range(3)}


def truncated_and_ordered():
    with pm.Model() as model:
        eta = pm.Normal("eta")
        n = pm.Truncated("n", pm.Poisson.dist(pt.exp(eta)), lower=1, upper=3, shape=2)
        grade = pm.OrderedLogistic("grade", eta, cutpoints=[-1.0, 1.0])
        wait = pm.Truncated("wait", pm.Geometric.dist(0.3), upper=2, default_transform=None)  # a float
        pm.Binomial("y", n, pm.math.invlogit(grade - wait * eta), observed=[2, 0])
    return model, {"n": range(1, 4), "grade": range(3), "wait": [1.0, 2.0]}


def imputed():
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        x = pm.Bernoulli("x", pm.Beta("p", 2, 2), observed=np.array([1, np.nan, np.nan]))
        pm.Normal("y", pm.Normal("b") * x, observed=np.array([0.3, 1.0, np.nan]))
    return model, {"x_unobserved": range(2)}


def imputed_truncated():
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        x = pm.Truncated(
            "x", pm.Poisson.dist(pm.HalfNormal("rate")), upper=2, observed=np.array([1, np.nan, np.nan])
        )
        pm.Normal("y", x, observed=Y)
    return model, {"x_unobserved": range(3)}


def continuous_child():
    with pm.Model() as model:
        mu = pm.Normal("mu", [1, 3])
        z = pm.Bernoulli("z", 0.3, shape=3, initval=np.array([1, 0, 1]))
        x = pm.TruncatedNormal("x", mu[z], lower=-1, upper=6)
        pm.Normal("y", x, observed=Y)
    return model, {"z": range(2)}


def scale_of_zero():
    with pm.Model() as model:
        z = pm.DiscreteUniform("z", 0, 2, shape=3)
        pm.Normal("y", 0, z * pm.HalfNormal("scale"), observed=Y)
    return model, {"z": range(3)}


def multivariate():
    with pm.Model() as model:
        mu = pm.Normal("mu", shape=(2, 2))
        cov = pt.stack([np.eye(2), np.eye(2) + pm.HalfNormal("shared")])
        z = pm.Bernoulli("z", 0.4, shape=3)
        pm.MvNormal("y", mu[z], cov[z], observed=np.c_[Y, Y**2])
    return model, {"z": range(2)}


def nested_checks(n=3):
    """Parameter checks that read `z` inside a mixture, a censoring and a truncation."""
    y = np.resize(Y, n)
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", shape=2)
        z = pm.Bernoulli("z", 0.4, shape=n)
        pm.Mixture(
            "mixed", [0.3, 0.7], [pm.Normal.dist(0, sigma[z]), pm.Laplace.dist(1, sigma[z])], observed=y
        )
        pm.Censored("censored", pm.Normal.dist(0, sigma[z]), lower=None, upper=1, observed=y.clip(max=1))
        pm.Truncated("truncated", pm.Logistic.dist(0, sigma[z]), lower=-2, upper=3, observed=y)
        pm.NormalMixture("by_row", [0.3, 0.7], [0.0, 1.0], sigma[z][:, None], observed=y)
        pm.ZeroInflatedPoisson("inflated", 0.6, sigma[z], observed=np.resize([0, 2, 1], n))
    return model, {"z": range(2)}


def only_discrete():
    with pm.Model("inner") as model:
        counts = pm.Multinomial("counts", 2, [0.2, 0.3, 0.5])
        pm.Normal("y", counts, observed=Y)
    return model, {"inner::counts": range(3)}


def masks_and_shapes():
    """Shapes that data decide, which PyTensor's own JAX backend cannot trace."""
    with pm.Model() as model:
        y = pm.Data("y_data", Y)
        z = pm.Bernoulli("z", 0.5, shape=y.shape[0])
        mean = pm.Normal("b") * z * pt.arange(y.shape[0])
        pm.Potential("kept", pm.logp(pm.Normal.dist(mean[y > 0]), y[y > 0]))
        pm.Potential("runs", 0.5 * pt.eq(z[1:], z[:-1]).sum())
        pm.Potential("chosen", y[pt.eq(z, 1)].sum())
    return model, {"z": range(2)}


def named_axes():
    import pymc.dims as pmd

    with pm.Model(coords={"row": range(3), "kind": range(2)}) as model:
        y = pmd.Data("y_data", Y, dims="row")
        mu = pmd.Normal("mu", dims="kind")
        z = pmd.Categorical("z", p=pmd.math.softmax(mu, dim="kind"), core_dims="kind", dims="row")
        pmd.Normal("y", pmd.Normal("centre", mu.isel(kind=z)), pmd.HalfNormal("sigma"), observed=y)
    return model, {"z": range(2)}


def sparse_data():
    with pm.Model() as model:
        design = pytensor.shared(csr_matrix([[1.0, 0], [1, 1], [0, 2]]), "design")
        mean = structured_dot(design, pm.Normal("b", shape=(2, 1)))[:, 0]
        pm.Normal("y", mean * pm.Bernoulli("z", 0.4, shape=3), observed=Y)
    return model, {"z": range(2)}


def nothing_to_choose():
    """No elements, and one state."""
    with pm.Model() as model:
        none = pm.Bernoulli("none", pm.Beta("p", 2, 2), shape=0)
        pm.Normal("y", pm.Normal("b") * pm.DiscreteUniform("k", 3, 3) + none.sum(), observed=Y[:1])
    return model, {"none": range(2), "k": [3]}


MODELS = [
    mixture,
    occupancy,
    chain_by_scan,
    survivors_by_scan,
    two_change_points,
    bounds_by_element,
    nested_counts,
    truncated_and_ordered,
    imputed,
    imputed_truncated,
    continuous_child,
    scale_of_zero,
    multivariate,
    nested_checks,
    only_discrete,
    masks_and_shapes,
    named_axes,
    sparse_data,
    nothing_to_choose,
]
