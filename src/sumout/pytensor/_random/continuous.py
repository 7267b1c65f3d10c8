"""Continuous distributions of one variable. Each refuses what its NumPy or SciPy sampler refuses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from pytensor.tensor.random import basic

from sumout._base.arrays import Shape
from sumout._ir.versions import ndtri_exp
from sumout.pytensor._random import standard
from sumout.pytensor._random.draw import Draw, Sampler, samplers, samples
from sumout.pytensor._random.rejection import sample_by_rejection
from sumout.pytensor._registry import Table
from sumout.pytensor._values import Value, namespace

_PYMC = "pymc.distributions.continuous."


# NumPy lets a NaN parameter through to the draws; SciPy does not.
def _numpy_scale(draw: Draw, scale: Value, name: str = "scale") -> None:
    draw.require(~(scale < 0), f"{name} < 0")


def _numpy_positive(draw: Draw, value: Value, name: str) -> None:
    draw.require(~(value <= 0), f"{name} <= 0")


def _scipy_scale(draw: Draw, scale: Value, *shapes: Value) -> None:
    draw.require(scale >= 0, "the scale must not be negative")
    for shape in shapes:
        draw.require(shape > 0, "a shape parameter must be positive")


type Standard = Callable[[jax.Array, Shape], Value]


def _location_scale(check: Callable[[Draw, Value], None], unit: Standard) -> Callable[..., Value]:
    def sample(draw: Draw, loc: Value, scale: Value) -> Value:
        check(draw, scale)
        return loc + scale * unit(draw.key, draw.shape)

    return sample


def _of(transform: Callable[[Value], Value], unit: Standard) -> Standard:
    return lambda key, shape: transform(unit(key, shape))


def _laplace_quantile(u: Value) -> Value:
    return -jnp.sign(2 * u - 1) * jnp.log1p(-jnp.abs(2 * u - 1))


_normal = _location_scale(_numpy_scale, standard.normal)
_LOCATION_SCALE: Table[Callable[..., Value]] = {
    basic.NormalRV: _normal,
    basic.LogisticRV: _location_scale(_numpy_scale, jax.random.logistic),
    basic.LaplaceRV: _location_scale(_numpy_scale, _of(_laplace_quantile, standard.uniform)),
    basic.HalfNormalRV: _location_scale(_scipy_scale, _of(jnp.abs, standard.normal)),
    basic.CauchyRV: _location_scale(_scipy_scale, jax.random.cauchy),
    basic.HalfCauchyRV: _location_scale(_scipy_scale, _of(jnp.abs, jax.random.cauchy)),
    basic.GumbelRV: _location_scale(_scipy_scale, _of(lambda e: -jnp.log(e), standard.exponential)),
    _PYMC + "MoyalRV": _location_scale(_scipy_scale, _of(lambda z: -jnp.log(z * z), standard.normal)),
}
samplers.update({cls: Sampler(sample) for cls, sample in _LOCATION_SCALE.items()})


@samples(basic.UniformRV)
def _uniform(draw: Draw, low: Value, high: Value) -> Value:
    draw.require(namespace(low, high).isfinite(high - low), "high - low is not finite", OverflowError)
    draw.require(~(high < low), "high - low < 0")
    return low + (high - low) * standard.uniform(draw.key, draw.shape)


@samples(basic.TriangularRV)
def _triangular(draw: Draw, left: Value, mode: Value, right: Value) -> Value:
    draw.require(
        ~((left > mode) | (mode > right) | (left == right)), "left <= mode <= right, left < right fails"
    )
    u, width = standard.uniform(draw.key, draw.shape), right - left
    rising = left + jnp.sqrt(u * width * (mode - left))
    return jnp.where(u * width <= mode - left, rising, right - jnp.sqrt((1 - u) * width * (right - mode)))


@samples(basic.LogNormalRV)
def _log_normal(draw: Draw, mean: Value, sigma: Value) -> Value:
    return jnp.exp(_normal(draw, mean, sigma))


@samples(basic.ExponentialRV)
def _exponential(draw: Draw, scale: Value) -> Value:
    _numpy_scale(draw, scale)
    return scale * standard.exponential(draw.key, draw.shape)


@samples(basic.TruncExponentialRV)
def _truncated_exponential(draw: Draw, bound: Value, loc: Value, scale: Value) -> Value:
    _scipy_scale(draw, scale, bound)
    return loc - scale * jnp.log1p(standard.uniform(draw.key, draw.shape) * jnp.expm1(-bound))


@samples(basic.WeibullRV)
def _weibull(draw: Draw, a: Value) -> Value:
    _numpy_scale(draw, a, "a")
    return jnp.where(a == 0, 0, jnp.exp(jnp.log(standard.exponential(draw.key, draw.shape)) / a))


@samples(basic.ParetoRV)
def _pareto(draw: Draw, b: Value, scale: Value) -> Value:
    _scipy_scale(draw, scale, b)
    return scale * jnp.exp(standard.exponential(draw.key, draw.shape) / b)


@samples(basic.GammaRV, basic.InvGammaRV)
def _gamma(draw: Draw, shape: Value, scale: Value) -> Value:
    _numpy_scale(draw, shape, "shape")
    _numpy_scale(draw, scale)
    unit = standard.gamma(draw.key, draw.shape, shape)
    return scale / unit if isinstance(draw.call.op, basic.InvGammaRV) else scale * unit


@samples(basic.GenGammaRV)
def _generalized_gamma(draw: Draw, alpha: Value, p: Value, scale: Value) -> Value:
    shape = jnp.divide(alpha, p)
    _scipy_scale(draw, scale, shape, abs(p))
    return scale * jnp.exp(standard.log_gamma(draw.key, draw.shape, shape) / p)


@samples(basic.BetaRV)
def _beta(draw: Draw, a: Value, b: Value) -> Value:
    _numpy_positive(draw, a, "a")
    _numpy_positive(draw, b, "b")
    return standard.beta(draw.key, draw.shape, a, b)


@samples(basic.StudentTRV)
def _student_t(draw: Draw, df: Value, loc: Value, scale: Value) -> Value:
    _scipy_scale(draw, scale, df)
    first, second = draw.keys(2)
    half = namespace(df).minimum(df, 1e30) / 2  # At infinity it is the normal distribution.
    widening = jnp.exp((jnp.log(half) - standard.log_gamma(first, draw.shape, half)) / 2)
    return loc + scale * widening * standard.normal(second, draw.shape)


@samples(basic.WaldRV)
def _wald(draw: Draw, mean: Value, scale: Value) -> Value:
    _numpy_positive(draw, mean, "mean")
    _numpy_positive(draw, scale, "scale")
    first, second = draw.keys(2)
    w = mean * standard.normal(first, draw.shape) ** 2 / (2 * scale)
    larger = 1 + w + jnp.sqrt(w) * jnp.sqrt(w + 2)  # The smaller root is its inverse, without cancellation.
    return mean * jnp.where(standard.uniform(second, draw.shape) * (1 + larger) <= larger, 1 / larger, larger)


def _propose_von_mises(key: jax.Array, shape: Shape, kappa: Value) -> tuple[Value, Value]:
    """Best and Fisher's wrapped Cauchy envelope, written in half angles so that it holds at any kappa."""
    u, v = standard.pair(standard.uniform, key, shape)
    root = jnp.hypot(1, 2 * kappa)
    gap = (1 + 1 / (root + 2 * kappa)) / 2  # kappa * (s - 1), where s = (1 + root) / (2 * kappa).
    tangent = jnp.sqrt(gap / (gap + 2 * kappa)) * jnp.tan(np.pi * (u - 0.5))
    y = gap + 2 * kappa * tangent**2 / (1 + tangent**2)
    return 2 * jnp.arctan(tangent), jnp.log(y / v) + 1 - y < 0


@samples(basic.VonMisesRV)
def _von_mises(draw: Draw, mu: Value, kappa: Value) -> Value:
    _numpy_scale(draw, kappa, "kappa")
    angle = sample_by_rejection(_propose_von_mises, draw.key, draw.shape, [jnp.clip(kappa, 0, 1e300)])
    return (mu + angle + np.pi) % (2 * np.pi) - np.pi


@samples(_PYMC + "BetaClippedRV")
def _clipped_beta(draw: Draw, a: Value, b: Value) -> Value:
    _scipy_scale(draw, np.float64(1), a, b)
    limits = np.finfo(draw.call.dtype)
    return jnp.clip(standard.beta(draw.key, draw.shape, a, b), float(limits.tiny), 1 - float(limits.epsneg))


@samples(_PYMC + "WaldRV")
def _shifted_wald(draw: Draw, mean: Value, scale: Value, shift: Value) -> Value:
    return _wald(draw, mean, scale) + shift


@samples(_PYMC + "TruncatedNormalRV")
def _truncated_normal(draw: Draw, mu: Value, sigma: Value, lower: Value, upper: Value) -> Value:
    a, b = jnp.divide(lower - mu, sigma), jnp.divide(upper - mu, sigma)
    draw.require((sigma >= 0) & (a < b), "sigma must be positive and lower < upper")
    # Log probabilities are accurate in the left tail, so the interval is mirrored to lie there.
    mirrored = a > -b
    a, b = jnp.where(mirrored, -b, a), jnp.where(mirrored, -a, b)
    u = standard.uniform(draw.key, draw.shape)
    log_cdf = jnp.logaddexp(jnp.log1p(-u) + special.log_ndtr(a, 10), jnp.log(u) + special.log_ndtr(b, 10))
    z = ndtri_exp(log_cdf)
    return jnp.clip(mu + sigma * jnp.where(mirrored, -z, z), lower, upper)


@samples(_PYMC + "SkewNormalRV")
def _skew_normal(draw: Draw, mu: Value, sigma: Value, alpha: Value) -> Value:
    _scipy_scale(draw, sigma)
    draw.require(namespace(alpha).isfinite(alpha), "alpha must be finite")
    x, y = standard.pair(standard.normal, draw.key, draw.shape)
    return mu + sigma * (alpha * jnp.abs(x) + y) / jnp.hypot(1, alpha)


@samples(_PYMC + "SkewStudentTRV")
def _skew_student_t(draw: Draw, a: Value, b: Value, mu: Value, sigma: Value) -> Value:
    _scipy_scale(draw, sigma, a, b)
    return mu + sigma * jnp.sqrt(a + b) * jnp.sinh(standard.beta_log_odds(draw.key, draw.shape, a, b) / 2)


@samples(_PYMC + "RiceRV")
def _rice(draw: Draw, b: Value, sigma: Value) -> Value:
    _scipy_scale(draw, sigma)
    draw.require(b >= 0, "b must not be negative")
    x, y = standard.pair(standard.normal, draw.key, draw.shape)
    return sigma * jnp.hypot(x + b, y)
