"""Scalar Ops as functions of whole arrays."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from pytensor.scalar import basic, math

from sumout import dtypes
from sumout._ir.versions import special_function
from sumout.pytensor._registry import Rule, Table
from sumout.pytensor._rules.derivatives import with_graph_derivative
from sumout.pytensor._trace import Call, NeedsHostError
from sumout.pytensor._values import Value, cast, is_concrete

# Up to this, a known whole exponent becomes a few products, which are faster than `pow`.
_LARGEST_UNROLLED_POWER = 16

rules: Table[Rule] = {}
# The rules from `register_op`. The Op's own `impl` never runs in their place.
from_users: set[Rule] = set()


def _promoted(function: Callable[..., Value]) -> Rule:
    """A rule that computes in NumPy's common dtype, which is often wider than JAX's."""

    def rule(call: Call, *inputs: Value) -> Value:
        return function(*_promote(call, *inputs))

    return rule


def _promote(call: Call, *inputs: Value) -> list[Value]:
    common = dtypes.common_in_numpy(call.dtype, *(x.dtype for x in inputs))
    return [cast(x, common) for x in inputs]


def _variadic(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *inputs: reduce(function, inputs)


def _floor_divide(x: Value, y: Value) -> Value:
    return jnp.where(y == 0, jnp.divide(x, y) if dtypes.is_floating(x.dtype) else 0, jnp.floor_divide(x, y))


def _remainder(x: Value, y: Value) -> Value:
    return jnp.remainder(x, y) if dtypes.is_floating(x.dtype) else jnp.where(y == 0, 0, jnp.remainder(x, y))


def _power(call: Call, base: Value, exponent: Value) -> Value:
    base, exponent = _promote(call, base, exponent)
    if base.dtype.kind == "i":
        error = ValueError("Integers to negative integer powers are not allowed.")
        exponent = call.check(exponent, [exponent >= 0] if base.size else [], error)
    if base.dtype.kind in "iu":  # JAX reads six bits of the exponent, where NumPy's result wraps round.
        is_small = exponent < 64
        fits = is_small if is_concrete(is_small) and is_small.all() else is_small | (abs(base) <= 1)
        exponent = call.check(exponent, [fits], NeedsHostError("A power of integers overflows. Use floats."))
    if is_concrete(exponent) and exponent.size == 1 and exponent.item() in range(_LARGEST_UNROLLED_POWER + 1):
        return jax.lax.integer_pow(base, int(exponent.real.item()))
    return jnp.power(base, exponent)


def _round_half_away(x: Value) -> Value:
    return jnp.where(x > 0, jnp.floor(x + 0.5), jnp.ceil(x - 0.5))


def _softplus(x: Value) -> Value:
    # `where` rather than `maximum` and `abs`, whose derivatives at zero would not add up to a half.
    return jnp.where(x >= 0, x, 0) + jnp.log1p(jnp.exp(jnp.where(x >= 0, -x, x)))


def _log1mexp(x: Value) -> Value:
    far = x < np.log(0.5)
    return jnp.where(far, jnp.log1p(-jnp.exp(jnp.where(far, x, -1))), jnp.log(-jnp.expm1(x)))


def _trigamma(x: Value) -> Value:
    """JAX's is right for positive arguments only; the others follow by reflection."""
    positive = x > 0
    direct = special.polygamma(1, jnp.where(positive, x, 1 - x))
    offset = jnp.where(positive, 0.5, x - jnp.round(x))
    return jnp.where(positive, direct, (np.pi / jnp.sin(np.pi * offset)) ** 2 - direct)


def _polygamma(call: Call, order: Value, x: Value) -> Value:
    error = NeedsHostError("JAX computes polygamma for positive arguments only. Use mode='SUMOUT'.")
    x = call.check(x, [~(x <= 0)], error)
    return special.polygamma(cast(order, np.int64), cast(x, call.dtype))


def _betainc(call: Call, *inputs: Value) -> Value:
    def forward(*values: Value) -> tuple[list[Value], None]:
        return [special.betainc(*_promote(call, *values))], None

    # JAX has no derivative with respect to the shapes.
    has_fixed_shapes = is_concrete(inputs[0]) and is_concrete(inputs[1])
    return (forward(*inputs) if has_fixed_shapes else with_graph_derivative(call, forward, inputs))[0][0]


def _cast(call: Call, x: Value) -> Value:
    return x.real if dtypes.is_complex(x.dtype) and call.dtype.kind not in "cb" else x


# The Bessel functions of real order, `hyp2f1`, `owens_t` and `betaincinv` are left to SciPy, because
# JAX lacks them or loses their tails.
_FUNCTIONS: Table[Callable[..., Value]] = {
    basic.Add: _variadic(jnp.add),
    basic.Mul: _variadic(jnp.multiply),
    basic.Maximum: _variadic(jnp.maximum),
    basic.Minimum: _variadic(jnp.minimum),
    basic.AND: _variadic(jnp.bitwise_and),
    basic.OR: _variadic(jnp.bitwise_or),
    basic.XOR: _variadic(jnp.bitwise_xor),
    basic.IntDiv: _floor_divide,
    basic.Mod: _remainder,
    basic.Clip: lambda x, low, high: jnp.where(x < low, low, jnp.where(x > high, high, x)),
    basic.Identity: lambda x: x,
    basic.RoundHalfAwayFromZero: _round_half_away,
    basic.Complex: lambda real, imaginary: jax.lax.complex(*jnp.broadcast_arrays(real.real, imaginary.real)),
    math.Softplus: _softplus,
    math.Log1mexp: _log1mexp,
    math.TriGamma: _trigamma,
    math.Psi: special.digamma,
    math.GammaInc: lambda k, x: jnp.where((k == 0) & (x > 0), 1, special.gammainc(k, x)),
    math.GammaIncC: lambda k, x: jnp.where((k == 0) & (x > 0), 0, special.gammaincc(k, x)),
    "pymc.distributions.dist_math.I0e": special.i0e,
    "pymc.distributions.dist_math.I1e": special.i1e,
}
# These are converted as PyTensor's JAX mode converts them: by the name of their NumPy or SciPy function.
_BY_NAME = [
    *(basic.LT, basic.GT, basic.LE, basic.GE, basic.EQ, basic.NEQ, basic.IsNan, basic.IsInf, basic.Invert),
    *(basic.Sub, basic.TrueDiv, basic.Neg, basic.Reciprocal, basic.Abs, basic.Sign, basic.Sqr, basic.Sqrt),
    *(basic.Ceil, basic.Floor, basic.Trunc, basic.RoundHalfToEven, basic.Real, basic.Imag, basic.Conj),
    *(basic.Log, basic.Log2, basic.Log10, basic.Log1p, basic.Exp, basic.Exp2, basic.Expm1),
    *(basic.Cos, basic.Sin, basic.Tan, basic.ArcCos, basic.ArcSin, basic.ArcTan, basic.ArcTan2),
    *(basic.Cosh, basic.Sinh, basic.Tanh, basic.ArcCosh, basic.ArcSinh, basic.ArcTanh),
    *(math.Erf, math.Erfc, math.Erfcx, math.Erfinv, math.Erfcinv, math.NdtriExp, math.Sigmoid),
    *(math.Gamma, math.GammaLn, math.GammaIncInv, math.GammaIncCInv, math.I0, math.I1),
]
for _cls in _BY_NAME:
    _package, _, _name = _cls.nfunc_spec[0].rpartition(".")
    if (_function := special_function(_name) if _package else getattr(jnp, _name)) is not None:
        _FUNCTIONS[_cls] = _function

rules |= {cls: _promoted(function) for cls, function in _FUNCTIONS.items()}
rules |= {
    basic.Switch: lambda call, test, *branches: jnp.where(cast(test, bool), *_promote(call, *branches)),
    basic.Second: lambda call, x, y: jnp.broadcast_to(y, np.broadcast_shapes(x.shape, y.shape)),
    basic.Cast: _cast,
    basic.Pow: _power,
    math.PolyGamma: _polygamma,
    math.BetaInc: _betainc,
}
